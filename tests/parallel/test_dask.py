"""Results from a real cluster of worker processes on the loopback interface must equal local results."""

import os
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier

import gramfit
from gramfit import SVC, SVR, AutoSVC, AutoSVR, KernelRidge, LinearNeuron, NystroemRidge, NystroemSVC, NystroemSVR
from gramfit.kernels import Radial
from gramfit.parallel.dask import Deadline, RemoteTask, cluster, is_on_cluster

distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

MODELS = [LinearNeuron(), NystroemRidge(n_components=20), NystroemSVR(n_components=20), NystroemSVC(n_components=20)]


@pytest.fixture(scope="module")
def client():
    loopback_options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **loopback_options) as workers,
        distributed.Client(workers, set_as_default=False) as client,
    ):
        yield client


def make_dataset(model, row_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 3))
    target = np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * rng.normal(size=row_count)
    if is_classifier(model):
        return X, np.array(list("abcd"))[np.digitize(target, [-1, 0, 1])]
    return X, target


def compute_outputs(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def create_crashing_identity(directory, crash_call_number):
    """Return an identity function that terminates its worker process once, on call `crash_call_number`."""
    client_pid = os.getpid()

    def return_or_crash(value):
        if os.getpid() != client_pid:
            with (directory / "calls").open("a") as calls:
                print(os.getpid(), file=calls)
            call_count = len((directory / "calls").read_text().split())
            if call_count >= crash_call_number and not (directory / "killed").exists():
                (directory / "killed").touch()
                os._exit(1)
        return value

    return return_or_crash


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_dask_array_fit_matches_local_fit(client, model):
    X, y = make_dataset(model, 20_000)
    weights = np.where(np.arange(len(y)) < 3000, 0.0, np.where(X[:, 0] > 1, 2.0, 1.0))
    with cluster(client):
        actual = clone(model).fit(da.from_array(X, ((3000, 0, 8000, 9000), 2)), da.from_array(y, 7000), weights)
    np.testing.assert_allclose(
        compute_outputs(actual, X), compute_outputs(clone(model).fit(X, y, weights), X), atol=1e-7
    )


def test_dask_array_calibration_matches_local_calibration(client):
    model = NystroemSVC(n_components=10, probability=True)
    X, y = make_dataset(model, 1000)
    with cluster(client):
        actual = clone(model).fit(da.from_array(X, 600), y)
    np.testing.assert_allclose(actual.predict_proba(X), model.fit(X, y).predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("model", [MODELS[0], MODELS[3]], ids=repr)
def test_filtered_frames_from_files(client, model, tmp_path):
    X, y = make_dataset(model, 3000)
    table = pd.DataFrame(X, columns=list("pqr")).assign(y=y)
    for start in range(0, 3000, 300):
        table[start : start + 300].assign(file_offset=start).to_parquet(tmp_path / f"{start:04}.parquet")
    frame = dd.read_parquet(tmp_path)
    frame = frame[frame.file_offset > 0]
    table = table[300:]
    with cluster(client):
        actual = clone(model).fit(frame[list("pqr")], frame["y"])
        predicted = compute_outputs(actual, frame[list("pqr")]).compute()
        with pytest.raises(ValueError, match="feature names should match"):
            actual.predict(frame[list("qpr")])
    expected = clone(model).fit(table[list("pqr")], table["y"])
    np.testing.assert_allclose(predicted, compute_outputs(expected, table[list("pqr")]), atol=1e-7)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (SVC(), "predict"),
        (SVC(probability=True), "predict_proba"),
        (SVR(intervals=True), "predict_interval"),
        (gramfit.OneClassSVM(), "score_samples"),
        (KernelRidge(), "predict"),
        (LinearNeuron(), "predict_interval"),
    ],
    ids=str,
)
def test_prediction_maps_over_partitions(client, model, method):
    X, y = make_dataset(model, 200)
    predict = getattr(model.fit(X, y), method)
    lazy = predict(da.from_array(X, ((0, 120, 80), 3)))
    expected = predict(X)
    assert (lazy.chunks[0], lazy.shape, lazy.dtype) == ((120, 80), expected.shape, expected.dtype)
    assert_matches = np.testing.assert_array_equal if expected.dtype.kind == "U" else np.testing.assert_allclose
    assert_matches(lazy.compute(scheduler=client), expected)


@pytest.mark.parametrize("model", [SVC(probability=True), SVC(kernel="precomputed"), gramfit.NuSVC(nu=0.3)], ids=repr)
def test_class_pairs_on_workers(client, model):
    X, y = make_dataset(model, 500)
    X = Radial(0.3)(X) if model.kernel == "precomputed" else X
    with distributed.get_task_stream(client) as stream, cluster(client.scheduler.address):
        actual = clone(model).fit(X, y)
    assert sum("_call" in str(task["key"]) for task in stream.data) == 6
    np.testing.assert_allclose(compute_outputs(actual, X), compute_outputs(clone(model).fit(X, y), X), atol=1e-9)


def test_table_model_predicts_frames_by_partition(run_cli, client):
    X, y = make_dataset(SVC(), 200)
    table = pd.DataFrame(X, columns=list("pqr")).assign(kind=np.where(X[:, 2] > 0, "up", "down"), y=y)
    table.to_csv("rows.csv", index=False)
    assert run_cli("fit", "rows.csv", "--target", "y", "-C", 1, "--gamma", 1, "-o", "model").code == 0
    model = gramfit.load("model")
    np.testing.assert_array_equal(
        model.predict(dd.from_pandas(table, 3)).compute(scheduler=client), model.predict(table)
    )


def test_remote_tasks_preserve_order_and_propagate_errors(client):
    results_by_index = {}
    with cluster(client):
        assert RemoteTask(partial(pow, 2)).map_items(range(5), results_by_index.__setitem__) == [1, 2, 4, 8, 16]
        assert os.getpid() not in RemoteTask(lambda _: os.getpid()).map_items("ab")
        get_remaining_seconds = RemoteTask(lambda deadline: deadline - time.monotonic())
        assert 90 < get_remaining_seconds.map_items([Deadline(time.monotonic() + 100)])[0] < 100
        with pytest.raises(ZeroDivisionError):
            RemoteTask(lambda x: 1 / x).map_items([1, 0])
    assert results_by_index == {0: 1, 1: 2, 2: 4, 3: 8, 4: 16}
    assert not is_on_cluster()


def assert_same_search(actual, expected):
    assert actual.cv_results_["params"] == expected.cv_results_["params"]
    np.testing.assert_allclose(
        actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"], atol=1e-9
    )
    assert actual.reason_ == expected.reason_


@pytest.mark.parametrize(
    ("model", "row_count"),
    [(AutoSVR(), 2500), (AutoSVC(param_grid={"C": [1, 4]}, search="exhaustive"), 4000)],
    ids=repr,
)
def test_tuning_on_workers_sends_each_round_once(client, model, row_count, tmp_path):
    X, y = make_dataset(model, row_count)
    with distributed.get_task_stream(client) as stream, cluster(client):
        actual = clone(model).set_params(checkpoint=tmp_path).fit(X, y)
    assert_same_search(actual, clone(model).fit(X, y))
    task_names = [str(task["key"]).split("-")[0] for task in stream.data]
    # The final fit of a classifier sends one more payload, and a task for each class pair.
    final_payload_count = 1 if is_classifier(model) else 0
    pair_count = 6 if is_classifier(model) else 0
    assert task_names.count("_store_payload") == len(set(actual.cv_results_["round"])) + final_payload_count
    assert task_names.count("_call_with_payload") - pair_count == len(list(tmp_path.iterdir())) >= 5


def test_search_recovers_from_worker_crash(client, tmp_path):
    X, y = make_dataset(SVR(), 200)
    return_or_crash = create_crashing_identity(tmp_path, 12)
    model = AutoSVR(kernel=lambda A, B: return_or_crash(1 + A @ B.T) ** 2, param_grid={"epsilon": [0.1, 0.2, 0.3, 0.4]})
    with cluster(client):
        actual = clone(model).fit(X, y)
    assert (tmp_path / "killed").exists()
    assert_same_search(actual, model.fit(X, y))


def test_nystroem_passes_recover_from_worker_crash(client, tmp_path):
    X, y = make_dataset(SVR(), 20_000)
    X_dask = da.from_array(X, 2500).map_blocks(create_crashing_identity(tmp_path, 13), meta=X[:0])
    with cluster(client):
        actual = clone(MODELS[2]).fit(X_dask, y)
    assert (tmp_path / "killed").exists()
    np.testing.assert_allclose(actual.predict(X), clone(MODELS[2]).fit(X, y).predict(X), atol=1e-7)


def test_class_pairs_recover_from_worker_crash(client, tmp_path):
    X, y = make_dataset(SVC(), 300)
    return_or_crash = create_crashing_identity(tmp_path, 6)
    model = SVC(kernel=lambda A, B: return_or_crash(A @ B.T))
    with cluster(client):
        actual = clone(model).fit(X, y)
    assert (tmp_path / "killed").exists()
    np.testing.assert_allclose(compute_outputs(actual, X), compute_outputs(model.fit(X, y), X), atol=1e-9)


@pytest.mark.parametrize("model", MODELS[:2], ids=repr)
def test_invalid_partitions_are_reported(model):
    X, y = make_dataset(model, 100)
    X[70, 1] = np.nan
    with pytest.raises(ValueError, match=r"In the partition at index 1: .* NaN at row index 20, column index 1"):
        clone(model).fit(da.from_array(X, 50), y)
    with pytest.raises(ValueError, match="X has 100 rows, but y has shape"):
        clone(model).fit(da.from_array(X, 50), y[1:])
    with pytest.raises(ValueError, match="X has 2 partitions, but y has 4"):
        clone(model).fit(da.from_array(X, 50), dd.from_pandas(pd.Series(y), 4))


def test_missing_dask_and_invalid_scheduler_are_reported(monkeypatch):
    with pytest.raises(TypeError, match="Expected scheduler to be an address"), cluster(None):
        pass
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ImportError, match=r"pip install 'gramfit\[dask\]'"), cluster(None):
        pass
