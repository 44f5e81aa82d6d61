"""Threads, forks, Ctrl-C, memory and read-only installs."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from oracle import make_noisy_plane
from threadpoolctl import threadpool_info, threadpool_limits

import gramfit
from gramfit import SVC, SVR
from gramfit.utils.threads import use_threads

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")


def compute_fingerprint(feature_count=5, class_count=2, kernel="rbf", n_jobs=2):
    X, _, y_regression = make_noisy_plane(3000, feature_count)
    model = SVC(kernel=kernel, n_jobs=n_jobs).fit(X, y_regression.argsort().argsort() * class_count // 3000)
    return model.dual_coef_.tobytes() + model.decision_function(X).tobytes()


@pytest.mark.parametrize("shape", [(5, 2, "rbf"), (5, 6, "rbf"), (120, 2, "rbf"), (120, 4, "rbf"), (5, 2, "linear")])
def test_the_model_is_the_same_on_any_number_of_threads(shape):
    assert len({compute_fingerprint(*shape, n_jobs) for n_jobs in (1, 2, 2, 5)}) == 1


def test_concurrent_fits_agree_and_restore_blas_threads():
    expected = compute_fingerprint(120)
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        original_threads = threadpool_info()
        assert set(pool.map(compute_fingerprint, [120] * 6)) == {expected}
        assert threadpool_info() == original_threads


def test_blas_limit_is_set_by_one_thread_and_restored_by_another():
    def get_blas_thread_counts():
        return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        original_threads = get_blas_thread_counts()
        worker_scope = use_threads(1)
        pool.submit(worker_scope.__enter__).result()
        limited_counts = get_blas_thread_counts()
        with use_threads(1):  # ends last, so this thread restores the limit that the worker set
            pool.submit(worker_scope.__exit__, None, None, None).result()
            assert get_blas_thread_counts() == {1}
        assert (limited_counts, get_blas_thread_counts()) == ({1}, original_threads)


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_fits_the_same_model():
    expected = compute_fingerprint(120)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(compute_fingerprint, [120]).get(60) == expected


LONG_RUNNING_SCRIPT = """
import signal, sys, time, numpy as np, gramfit
signal.signal(signal.SIGINT, signal.default_int_handler)
rng = np.random.default_rng(0)
X = rng.normal(size=(300_000, 20))
y = rng.integers(0, int(sys.argv[2]), 300_000)
model = gramfit.SVC().fit(X[:20_000], y[:20_000])
X_test = np.tile(X, (5, 1))
model.predict(X_test[:1000])
try:
    print("started", flush=True)
    model.fit(X, y) if sys.argv[1] == "fit" else model.predict(X_test)
except KeyboardInterrupt:
    print("interrupted", flush=True)
"""


@posix_only
@pytest.mark.parametrize(("method", "class_count"), [("fit", 2), ("fit", 5), ("predict", 2), ("predict", 3)])
def test_ctrl_c_stops_every_thread(method, class_count):
    with subprocess.Popen(
        [sys.executable, "-c", LONG_RUNNING_SCRIPT, method, str(class_count)], stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout.readline() == "started\n"
            time.sleep(0.5)
            child.send_signal(signal.SIGINT)
            # The interpreter exits only once its worker threads are idle.
            assert child.communicate(timeout=5)[0] == "interrupted\n"
        finally:
            child.kill()


def test_memory_stays_within_the_budget():
    X, y, _ = make_noisy_plane(8000, 100)
    SVC(cache_size=10).fit(X[:600], y[:600]).predict(X[:600])
    tracemalloc.start()
    try:
        SVC(cache_size=10, n_jobs=2).fit(X, y).predict(X)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * X.nbytes + 10 * 2**20


def run_python(code, **environment):
    process = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


COUNT_COMPILATIONS = """
import gramfit
from numba.core import event
with event.install_recorder("numba:compile") as recorder:
    print(gramfit.SVC().fit([[0], [1]], [3, 4]).predict([[1]]), len(recorder.buffer) > 0)
"""


def test_a_second_process_compiles_nothing():
    SVC().fit([[0], [1]], [3, 4]).predict([[1]])
    assert run_python(COUNT_COMPILATIONS) == "[4] False"


def test_fit_works_without_a_writable_cache_directory(tmp_path):
    # Regular files at the paths of the cache directories block them even for the superuser.
    package = shutil.copytree(
        Path(gramfit.__file__).parent, tmp_path / "gramfit", ignore=shutil.ignore_patterns("__pycache__")
    )
    for source in package.rglob("__init__.py"):
        source.with_name("__pycache__").touch()
    blocked_directory = str(package / "__pycache__" / "home")
    cache_variables = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], blocked_directory)
    assert run_python(COUNT_COMPILATIONS, PYTHONPATH=str(tmp_path), **cache_variables) == "[4] True"


LIST_MODULES_AFTER_COMMAND = """
import contextlib, runpy, sys
sys.argv = ["gramfit", *{arguments!r}]
with contextlib.suppress(SystemExit):
    runpy.run_module("gramfit", run_name="__main__")
print(*sys.modules)
"""


@pytest.mark.parametrize("arguments", [["--help"], ["fit", "--help"], ["predict", "--help"]], ids=" ".join)
def test_help_imports_no_numerical_library(arguments):
    help_text, _, module_names = run_python(LIST_MODULES_AFTER_COMMAND.format(arguments=arguments)).rpartition("\n")
    assert "Usage" in help_text
    assert "gramfit.cli.app" in module_names.split()
    assert {"numpy", "scipy", "sklearn", "numba", "polars"} & set(module_names.split()) == set()


LIST_MODULES_AFTER_ROUND_TRIP = """
import sys, numpy as np, gramfit
X = np.random.default_rng(0).normal(size=(40, 2))
for name in "SVC", "NuSVR", "LinearNeuron", "KernelRidge", "NystroemRidge", "AutoSVC":
    gramfit.save(getattr(gramfit, name)().fit(X, X[:, 0] > 0), {path!r})
    gramfit.load({path!r}).predict(X)
print(*sys.modules)
"""


def test_fitting_saving_and_loading_import_no_table_or_cluster_library(tmp_path):
    module_names = run_python(LIST_MODULES_AFTER_ROUND_TRIP.format(path=str(tmp_path / "model"))).split()
    assert "gramfit.serialization.schema_search" in module_names
    assert {"polars", "fastexcel", "chardet", "dask", "matplotlib"} & set(module_names) == set()


def test_only_a_verbose_fit_shows_progress(capsys):
    X, _, y_regression = make_noisy_plane()
    SVR().fit(X, y_regression)
    assert capsys.readouterr() == ("", "")
    SVR(verbose=True).fit(X, y_regression)
    out, err = capsys.readouterr()
    assert out == ""
    assert "Fitting SVR 100%" in err
    assert np.isfinite(float(err.split("violation")[-1]))
