"""Fits at sizes that need a real GPU."""

import os
import signal
import threading

import numpy as np
import pytest
from devices import requires_gpu
from oracle import assert_optimal, compute_outputs, make_noisy_plane
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, make_classification, make_friedman1
from sklearn.exceptions import ConvergenceWarning

import gramfit
from gramfit.kernels import Laplacian, Linear, Radial
from gramfit.solvers.svm import solver

pytestmark = requires_gpu

X, TARGETS = make_friedman1(12_000, noise=1, random_state=0)
TARGETS = (TARGETS - TARGETS.mean()) / TARGETS.std()
LABELS = (TARGETS > 0).astype(int)
FIVE_CLASSES = TARGETS.argsort().argsort() // 2400


def assert_matches_cpu(model, X, y, atol=1e-2):
    expected = clone(model).fit(X, y)
    actual = clone(model).set_params(device="cuda").fit(X, y)
    assert actual.certificate_.converged
    # The optimum lies between the two objectives of each fit.
    slack = 1e-9 * abs(expected.certificate_.primal)
    if isinstance(model, gramfit.NuSVC):  # each fit reports the objectives of its own equivalent C
        assert actual.certificate_.primal == pytest.approx(expected.certificate_.primal, rel=1e-3)
    else:
        assert actual.certificate_.dual <= expected.certificate_.primal + slack
        assert expected.certificate_.dual <= actual.certificate_.primal + slack
    outputs = compute_outputs(actual, X[:2000])
    np.testing.assert_allclose(outputs, compute_outputs(expected, X[:2000]), atol=atol)
    np.testing.assert_array_equal(compute_outputs(clone(actual).fit(X, y), X[:2000]), outputs)
    np.testing.assert_allclose(compute_outputs(actual.set_params(device="cpu"), X[:2000]), outputs, atol=1e-7)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (gramfit.SVC(C=10, class_weight={1: 2}), LABELS),
        (gramfit.SVC(shrinking=False), LABELS),
        (gramfit.SVC(decision_function_shape="ovo"), FIVE_CLASSES),
        (gramfit.SVC(probability=True), FIVE_CLASSES),
        (gramfit.SVC(kernel="poly", coef0=1), LABELS),
        (gramfit.SVC(kernel="linear"), LABELS),
        (gramfit.SVC(kernel=Radial(1) * (Linear() + 1) + Laplacian(0.3)), LABELS),
        (gramfit.NuSVC(nu=0.4), LABELS),
        (gramfit.SVR(kernel="laplacian"), TARGETS),
        (gramfit.SVR(gamma=30), TARGETS),
        (gramfit.NuSVR(), TARGETS),
        (gramfit.OneClassSVM(nu=0.1), None),
        (gramfit.EnclosingBall(kernel="rbf"), None),
        (gramfit.KernelRidge(alpha=0.1), TARGETS),
        (gramfit.NystroemRidge(n_components=300, tol=1e-6), TARGETS),
        (gramfit.NystroemSVR(n_components=300, tol=1e-6), TARGETS),
    ],
    ids=lambda value: repr(value) if hasattr(value, "fit") else "",
)
def test_a_fit_matches_the_cpu_and_repeats_exactly(model, y):
    assert_matches_cpu(model, X, y)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "poly", "sigmoid"])
@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (100, 1e6)])
def test_the_certificate_matches_an_independent_check(kernel, offset, unit):
    rows = (X[:4000] + (offset if kernel in ("rbf", "laplacian") else -0.5)) * unit
    model = gramfit.SVC(kernel=kernel, device="cuda").fit(rows, LABELS[:4000])
    assert_optimal(model, rows, LABELS[:4000])


def test_wide_dense_input_matches_the_cpu():
    X, y = make_classification(5000, 700, n_informative=30, n_classes=3, random_state=0)
    assert_matches_cpu(gramfit.SVC(C=3, decision_function_shape="ovo"), X.astype(np.float32), y)


@pytest.mark.parametrize("feature_count", [300, 100_000])
def test_sparse_input_matches_the_cpu(feature_count):
    noise = sparse.random_array((3000, feature_count), density=20 / feature_count, rng=np.random.default_rng(0))
    rows = sparse.hstack([sparse.csr_array(X[:3000]), noise / 4], format="csr")
    assert_matches_cpu(gramfit.SVC(gamma=0.3), rows, LABELS[:3000])


def test_a_hard_margin_matches_the_cpu():
    assert_matches_cpu(gramfit.SVC(C=np.inf, gamma=3), X[:3000], X[:3000, 0] > 0.5)


def test_an_ill_conditioned_problem_passes_to_newtons_method(monkeypatch):
    calls = []
    run_newton = solver.run_proximal_newton

    def record_and_run(*arguments):
        calls.append(arguments)
        return run_newton(*arguments)

    monkeypatch.setattr(solver, "run_proximal_newton", record_and_run)
    raw_X, y = load_breast_cancer(return_X_y=True)
    assert gramfit.SVC(kernel="linear", C=100, device="cuda").fit(raw_X, y).certificate_.converged
    assert len(calls) == 1
    plane_X, labels, _ = make_noisy_plane(3000)
    assert gramfit.SVC(C=1e6, device="cuda").fit(plane_X, labels).certificate_.converged
    assert len(calls) > 1


@pytest.mark.parametrize(("search", "y"), [(gramfit.AutoSVC(), FIVE_CLASSES), (gramfit.AutoSVR(), TARGETS)])
def test_the_default_search_scores_like_the_cpu(search, y):
    expected = clone(search).fit(X[:6000], y[:6000]).score(X[6000:], y[6000:])
    actual = clone(search).set_params(device="cuda").fit(X[:6000], y[:6000]).score(X[6000:], y[6000:])
    assert actual == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_device_arrays_stay_on_the_device(library, monkeypatch):
    from gramfit.backends.cuda.samples import CudaSamples

    module = pytest.importorskip(library)
    rows, labels = (module.asarray(values) for values in (X, LABELS))
    if library == "torch":
        rows, labels = rows.cuda(), labels.cuda()
    copied_counts = []
    copy_rows = CudaSamples.__getitem__

    def record_and_copy(samples, indices):
        host_rows = copy_rows(samples, indices)
        copied_counts.append(len(host_rows))
        return host_rows

    expected = gramfit.SVC(device="cuda").fit(X, LABELS)
    monkeypatch.setattr(CudaSamples, "__getitem__", record_and_copy)
    actual = clone(expected).fit(rows, labels)
    np.testing.assert_array_equal(actual.decision_function(rows), expected.decision_function(X))
    assert sum(copied_counts) <= len(actual.support_) + 255  # the rows from which the center is found


def test_memory_is_linear_in_the_samples():
    import torch

    X, y = make_friedman1(100_000, noise=1, random_state=0)
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_allocated()
    gramfit.SVC(cache_size=100, device="cuda").fit(X, y.argsort().argsort() // 10_000)
    assert torch.cuda.max_memory_allocated() - baseline < 200 * 2**20


@pytest.mark.parametrize("class_count", [2, 4])
def test_ctrl_c_and_max_time_stop_a_long_fit(class_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400_000, 10))
    y = rng.integers(class_count, size=len(X))
    model = gramfit.SVC(device="cuda").fit(X[:5000], y[:5000]).set_params(C=1000, max_time=3)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        assert len(model.fit(X, y).support_)
    timer = threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            model.set_params(max_time=None).fit(X, y)
    finally:
        timer.cancel()
    assert gramfit.SVC(device="cuda").fit(X[:100], y[:100]).certificate_.converged


def test_an_absent_device_index_is_named():
    with pytest.raises(gramfit.DeviceError, match="'cuda:99' does not exist"):
        gramfit.SVC(device="cuda:99").fit(X[:10], LABELS[:10])
