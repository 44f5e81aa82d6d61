"""One Dask worker against two, each a single-threaded process on this machine."""

from harness import MEGABYTE, measure_best_time, print_table, read_memory_usage, run_in_subprocess

ROW_COUNT = 1_000_000
PARTITION_COUNT = 16


def create_persisted_dataset(client, row_count, feature_count):
    """Return Dask arrays X and y that are already in the workers' memory."""
    import dask.array as da
    from distributed import wait

    chunk_shape = (row_count // PARTITION_COUNT, feature_count)
    X = da.random.default_rng(0).normal(size=(row_count, feature_count), chunks=chunk_shape)
    noise = da.random.default_rng(1).normal(size=row_count, chunks=X.chunks[:1]) / 2
    y = da.sin(X[:, 0]) * X[:, 1] + X[:, 2] + noise
    arrays = client.persist([X, y])
    wait(arrays)
    return arrays


def create_jobs(client):
    from sklearn.datasets import make_classification

    import gramfit

    X, y = create_persisted_dataset(client, ROW_COUNT, 10)
    wide_dataset = create_persisted_dataset(client, ROW_COUNT // 2, 200)
    multiclass_dataset = make_classification(20_000, 20, n_informative=10, n_classes=10, random_state=0)
    model = gramfit.SVR().fit(X[:5000].compute(), y[:5000].compute())
    X_search = X[:8000].compute()
    y_search = y[:8000].compute()
    search = gramfit.AutoSVR(param_grid={"C": [0.25, 1, 4], "gamma": [0.01, 0.03, 0.1, 0.3]}, search="exhaustive")
    return {
        "LinearNeuron, 500,000 × 200": lambda: gramfit.LinearNeuron().fit(*wide_dataset),
        "NystroemRidge, 1,000,000 × 10, basis 500": lambda: gramfit.NystroemRidge(n_components=500).fit(X, y),
        "NystroemSVR, 1,000,000 × 10, basis 250": lambda: gramfit.NystroemSVR(n_components=250).fit(X, y),
        "SVC, 20,000 × 20, 45 class pairs": lambda: gramfit.SVC(C=10).fit(*multiclass_dataset),
        "AutoSVR, 8,000 × 10, 12 settings on 5 folds": lambda: search.fit(X_search, y_search),
        "SVR predicts 1,000,000 rows": lambda: model.predict(X).compute(),
    }


def measure_jobs(worker_count):
    """Return the seconds for each job, and the peak bytes of the client and of the largest worker."""
    from distributed import LocalCluster

    import gramfit

    loopback_options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        LocalCluster(n_workers=worker_count, threads_per_worker=1, **loopback_options) as local_cluster,
        gramfit.cluster(local_cluster) as client,
    ):
        seconds = {}
        for name, job in create_jobs(client).items():
            job()  # loads the compiled code in each worker
            seconds[name] = measure_best_time(job)
        peak_bytes = {
            "client": read_memory_usage("VmHWM"),
            "largest worker, with its data": max(client.run(read_memory_usage, "VmHWM").values()),
        }
        return seconds, peak_bytes


def run_benchmark(data_directory, selected_names):
    one_worker_seconds, one_worker_peaks = run_in_subprocess(measure_jobs, worker_count=1)
    two_worker_seconds, two_worker_peaks = run_in_subprocess(measure_jobs, worker_count=2)
    rows = []
    for name, seconds in one_worker_seconds.items():
        ratio = seconds / two_worker_seconds[name]
        rows.append([name, f"{seconds:.2f}", f"{two_worker_seconds[name]:.2f}", f"{ratio:.2f}"])
    for name in one_worker_peaks:
        cells = [f"{peaks[name] / MEGABYTE:,.0f}" for peaks in (one_worker_peaks, two_worker_peaks)]
        rows.append([f"Peak MB of the {name}", *cells, ""])
    print_table("Dask: seconds on one worker and on two", ["Job", "One worker", "Two workers", "Ratio"], rows)
