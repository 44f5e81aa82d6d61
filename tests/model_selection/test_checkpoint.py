"""A search resumes from its checkpoint directory, and never reuses the results of a different search."""

import errno
import signal
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest
from oracle import make_noisy_plane
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import KFold

import gramfit
from gramfit import AutoSVC, AutoSVR
from gramfit.kernels import Custom, Linear, Radial
from gramfit.model_selection.fold_evaluation import FoldEvaluator
from gramfit.model_selection.task_runner import get_code_version
from gramfit.utils import files

KILL_AT_TENTH_TASK = """
import itertools, os, signal, sys
import numpy as np
from gramfit import AutoSVR
from gramfit.model_selection.fold_evaluation import FoldEvaluator

task_numbers = itertools.count(1)
evaluate_task = FoldEvaluator.evaluate_task

def evaluate_or_kill(*arguments):
    if next(task_numbers) == 10:
        os.kill(os.getpid(), signal.SIGKILL)
    return evaluate_task(*arguments)

FoldEvaluator.evaluate_task = evaluate_or_kill
AutoSVR(checkpoint=sys.argv[2], n_jobs=1).fit(*np.load(sys.argv[1]).values())
"""


@pytest.fixture
def fit_and_count_tasks(monkeypatch):
    """A function that returns a fitted clone of a model, and the number of tasks that it computed."""
    tasks = []
    evaluate_task = FoldEvaluator.evaluate_task

    def record_and_evaluate(evaluator, task, options):
        tasks.append(task)
        return evaluate_task(evaluator, task, options)

    def fit_clone(model, *data):
        tasks.clear()
        return clone(model).fit(*data), len(tasks)

    monkeypatch.setattr(FoldEvaluator, "evaluate_task", record_and_evaluate)
    return fit_clone


def assert_same_search(actual, expected, X):
    assert actual.cv_results_["params"] == expected.cv_results_["params"]
    np.testing.assert_array_equal(actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])
    np.testing.assert_array_equal(actual.predict(X), expected.predict(X))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_killed_search_resumes(tmp_path, fit_and_count_tasks):
    X = np.random.default_rng(0).normal(size=(1500, 3))
    y = np.sin(2 * X[:, 0]) + X[:, 1] ** 2
    np.savez(tmp_path / "data.npz", X, y)
    directory = tmp_path / "checkpoint"
    child = subprocess.run([sys.executable, "-c", KILL_AT_TENTH_TASK, tmp_path / "data.npz", directory], check=False)
    assert child.returncode == -signal.SIGKILL
    uninterrupted, total_count = fit_and_count_tasks(AutoSVR(), X, y)
    resumed, remaining_count = fit_and_count_tasks(AutoSVR(checkpoint=directory), X, y)
    assert remaining_count == total_count - 9 > 0
    assert_same_search(resumed, uninterrupted, X)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_corrupt_entries_are_recomputed(tmp_path, fit_and_count_tasks, convert):
    X, _, targets = make_noisy_plane(150)
    X = convert(X)
    y = np.digitize(targets, [-1, 1])
    model = AutoSVC(checkpoint=tmp_path)
    original, total_count = fit_and_count_tasks(model, X, y)
    truncated, modified, emptied, replaced, intact, *_ = sorted(tmp_path.iterdir())
    truncated.write_bytes(truncated.read_bytes()[:-1])
    modified.write_bytes(modified.read_bytes()[:-4] + b"junk")
    emptied.write_bytes(b"")
    replaced.write_bytes(intact.read_bytes())
    for expected_count in 4, 0:
        resumed, task_count = fit_and_count_tasks(model, X, y)
        assert task_count == expected_count
        assert_same_search(resumed, original, X)
    assert len(list(tmp_path.iterdir())) == total_count


def test_different_data_folds_or_parameters_reuse_nothing(tmp_path, fit_and_count_tasks):
    X, y, targets = make_noisy_plane(80)
    perturbed = X.copy()
    perturbed[5, 1] += 1e-3
    weights = np.ones(80)
    weights[3] = 2
    grid = {"param_grid": {"C": [1, 2]}, "search": "exhaustive", "scale": False, "gamma": 0.5}
    searches = [
        (AutoSVR(**grid), X, targets),
        (AutoSVR(**grid), perturbed, targets),
        (AutoSVR(**grid), X, -targets),
        (AutoSVR(**grid), X, targets, weights),
        (AutoSVR(**grid, cv=KFold(5)), X, targets),
        (AutoSVR(**grid, epsilon=0.3), X, targets),
        (AutoSVR(**grid | {"param_grid": {"C": [1, 3]}}), X, targets),
        (AutoSVR(**grid, kernel=Linear() + Radial(0.5)), X, targets),
        (AutoSVR(**grid, kernel=Linear() * Radial(0.5)), X, targets),
        (AutoSVR(**grid, kernel=Linear() * Radial(0.6)), X, targets),
        (AutoSVC(**grid), X, y),
        (AutoSVC(**grid, class_weight={y[0]: 3}), X, y),
    ]
    for expected_count in 1, 0:
        for model, *data in searches:
            fitted, task_count = fit_and_count_tasks(clone(model).set_params(checkpoint=tmp_path), *data)
            assert task_count == expected_count, model
            assert_same_search(fitted, clone(model).fit(*data), X)


def test_checkpoint_works_without_package_metadata(tmp_path, fit_and_count_tasks, monkeypatch, request):
    def raise_not_found(name):
        raise metadata.PackageNotFoundError(name)

    X, y, _ = make_noisy_plane()
    model = AutoSVC(checkpoint=tmp_path)
    _, total_count = fit_and_count_tasks(model, X, y)
    monkeypatch.setattr(metadata, "version", raise_not_found)
    get_code_version.cache_clear()
    request.addfinalizer(get_code_version.cache_clear)
    assert [fit_and_count_tasks(model, X, y)[1] for _ in range(2)] == [total_count, 0]


def test_full_disk_only_warns(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    X, y, _ = make_noisy_plane()
    monkeypatch.setattr(files, "_write_all", raise_disk_full)
    with pytest.warns(UserWarning, match="No space left on device. The search continues"):
        model = AutoSVC(checkpoint=tmp_path).fit(X, y)
    assert_same_search(model, AutoSVC().fit(X, y), X)
    assert not list(tmp_path.iterdir())


def test_invalid_checkpoints_raise_and_a_saved_model_has_no_path(tmp_path):
    X, y, _ = make_noisy_plane()
    gramfit.save(AutoSVC(checkpoint=tmp_path / "a" / "b").fit(X, y), tmp_path / "model")
    assert gramfit.load(tmp_path / "model").checkpoint is None
    with pytest.raises(OSError, match="Cannot store a checkpoint"):
        AutoSVC(checkpoint=tmp_path / "model").fit(X, y)
    with pytest.raises(ValueError, match="checkpoint"):
        AutoSVC(checkpoint=True).fit(X, y)
    for kernel in np.inner, Linear() + Custom(np.inner):
        with pytest.raises(ValueError, match="whether a kernel function has changed"):
            AutoSVC(kernel=kernel, checkpoint=tmp_path).fit(X, y)
