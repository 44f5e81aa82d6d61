"""Fits that are small enough for Triton's interpreter, against the CPU back end."""

import pickle

import numpy as np
import pytest
from devices import HAS_GPU, requires_cuda
from oracle import assert_optimal, compute_outputs, make_noisy_plane
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import gramfit
from gramfit.kernels import Linear, Radial
from gramfit.solvers.least_squares import kernel_ridge
from gramfit.utils.hashing import deduplicate_samples

pytestmark = requires_cuda

X, LABELS, TARGETS = make_noisy_plane(36, 3)
NEW_X = make_noisy_plane(10, 3, seed=1)[0]
THREE_CLASSES = TARGETS.argsort().argsort() // 12


def assert_matches_cpu(model, X, y, new_X=NEW_X, atol=1e-2, **fit_arguments):
    expected = clone(model).fit(X, y, **fit_arguments)
    actual = clone(model).set_params(device="cuda").fit(X, y, **fit_arguments)
    assert actual.certificate_.converged
    assert actual.certificate_.dual == pytest.approx(expected.certificate_.dual, rel=2e-3)
    np.testing.assert_allclose(compute_outputs(actual, new_X), compute_outputs(expected, new_X), atol=atol)
    return actual


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of problems in each batch that reaches the device."""
    from gramfit.backends.cuda import decomposition

    sizes = []
    run_batch = decomposition._Batch.run

    def record_and_run(batch):
        sizes.append(len(batch._active_counts))
        run_batch(batch)

    monkeypatch.setattr(decomposition._Batch, "run", record_and_run)
    return sizes


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (gramfit.SVC(class_weight={1: 2}), LABELS),
        (gramfit.NuSVC(nu=0.7), LABELS),
        (gramfit.SVR(C=0.3, kernel="laplacian"), TARGETS),
        (gramfit.NuSVR(C=0.3, nu=0.3), TARGETS),
        (gramfit.OneClassSVM(nu=0.3, kernel="poly", degree=2, gamma=0.05, coef0=1), None),
        (gramfit.EnclosingBall(tol=1e-4), None),
        (gramfit.SVC(C=0.1, kernel=Radial(0.5) * (Linear() + 1)), LABELS),
        (gramfit.KernelRidge(), np.column_stack([TARGETS, LABELS])),
        (gramfit.NystroemRidge(n_components=8), TARGETS),
        (gramfit.NystroemSVC(n_components=8), THREE_CLASSES),
        (gramfit.NystroemSVR(n_components=8), TARGETS),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_weighted_fit_matches_the_cpu(model, y):
    assert_matches_cpu(model, X, y, sample_weight=np.arange(36) % 3 / 2 + 0.5)


def test_class_pairs_and_their_calibration_folds_run_as_batches(batch_sizes):
    assert_matches_cpu(gramfit.SVC(probability=True), X[:15], np.arange(15) % 3, atol=2e-2)
    assert batch_sizes[:2] == [3, 15]


def test_a_grid_runs_as_one_batch(batch_sizes):
    search = gramfit.AutoSVC(param_grid={"C": [0.03, 0.1], "gamma": [0.1, 1.0]}, search="exhaustive", cv=2)
    expected = clone(search).fit(X[:12], LABELS[:12])
    actual = search.set_params(device="cuda").fit(X[:12], LABELS[:12])
    assert batch_sizes[0] == 8
    assert actual.best_estimator_.device == "cuda"
    np.testing.assert_allclose(actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])


def test_several_working_sets_and_shrinking_reach_the_optimum(monkeypatch):
    from gramfit.backends.cuda import decomposition

    monkeypatch.setattr(decomposition, "WORKING_SET_WARPS", {128: 1})
    monkeypatch.setattr(decomposition, "_MIN_SAMPLES_PER_SLOT", 1)
    monkeypatch.setattr(decomposition, "_ITERATIONS_PER_CHECK", 2)
    X, labels, _ = make_noisy_plane(260)
    assert_optimal(gramfit.SVC(C=0.3, gamma=0.1, tol=1e-2, device="cuda").fit(X, labels), X, labels)


def test_wide_sparse_input_matches_the_cpu():
    wide = sparse.hstack([sparse.csr_array(X[:20]), sparse.eye_array(20, 3000)], format="csr")
    model = assert_matches_cpu(gramfit.SVC(gamma=0.3, C=0.3), wide, LABELS[:20], wide)
    np.testing.assert_allclose(model.decision_function(wide.toarray()), model.decision_function(wide), atol=1e-12)


def test_conjugate_gradients_solve_kernel_ridge_without_a_factorization(monkeypatch):
    X, labels, targets = make_noisy_plane(64)
    expected = gramfit.KernelRidge(alpha=3).fit(X, np.column_stack([targets, labels]))
    monkeypatch.setattr(kernel_ridge, "_MIN_ITERATIVE_ROWS", 10)
    monkeypatch.setattr(kernel_ridge.KernelRidgeSystem, "_factorize_system", None)
    actual = gramfit.KernelRidge(alpha=3, device="cuda").fit(X, np.column_stack([targets, labels]))
    assert actual.certificate_.converged
    np.testing.assert_allclose(actual.dual_coef_, expected.dual_coef_, atol=1e-10)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32])
def test_the_device_merges_duplicates_like_the_host(dtype):
    from gramfit.backends import get_backend

    rows = np.asfortranarray(np.round(X[:, :2]).astype(dtype))
    expected = deduplicate_samples(np.ascontiguousarray(rows, float), LABELS.astype(float), np.ones(36))
    actual = deduplicate_samples(get_backend("cuda").load_samples(rows), LABELS.astype(float), np.ones(36))
    assert len(expected.row_indices) < 36
    np.testing.assert_array_equal(actual.duplicate_indices, expected.duplicate_indices)
    np.testing.assert_array_equal(actual.weights, expected.weights)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_tensors_give_the_model_of_numpy_arrays(kernel):
    import torch

    rows = X[:16].astype(np.float32)
    tensor_device = "cuda" if HAS_GPU else "cpu"
    tensor = torch.tensor(rows, device=tensor_device, requires_grad=True)
    labels, weights = (torch.tensor(values, device=tensor_device) for values in (LABELS[:16], np.ones(16)))
    expected = gramfit.SVC(C=0.1, kernel=kernel, device="cuda").fit(rows, LABELS[:16])
    actual = clone(expected).fit(tensor, labels, weights)
    np.testing.assert_array_equal(actual.dual_coef_, expected.dual_coef_)
    np.testing.assert_array_equal(actual.support_vectors_, expected.support_vectors_)
    np.testing.assert_allclose(actual.decision_function(tensor), expected.decision_function(rows), atol=1e-13)
    np.testing.assert_allclose(actual.decision_function(tensor > 0), expected.decision_function(rows > 0), atol=1e-13)
    np.testing.assert_allclose(actual.decision_function(X[::-1][:1]), expected.decision_function(X[-1:]), atol=1e-13)
    assert actual.score(tensor, labels) == expected.score(rows, LABELS[:16])
    with pytest.raises(ValueError, match="X has 2 features, but SVC is expecting 3"):
        actual.predict(tensor[:, :2])
    with pytest.raises(gramfit.NonFiniteInputError, match="row index 0"):
        actual.fit(tensor / 0, labels)


def test_a_saved_or_pickled_model_predicts_without_a_gpu(tmp_path, monkeypatch):
    model = gramfit.SVC(C=0.1, device="cuda").fit(X[:12], LABELS[:12])
    expected = model.decision_function(NEW_X)
    gramfit.save(model, tmp_path / "model")
    pickled = pickle.dumps(model)
    assert b"torch" not in pickled
    assert pickle.loads(pickled).device == "cuda"

    def raise_device_error(device):
        raise gramfit.DeviceError(f"{device} is absent")

    monkeypatch.setattr("gramfit.backends.registry._create_cuda_backend", raise_device_error)
    np.testing.assert_allclose(gramfit.load(tmp_path / "model").decision_function(NEW_X), expected, atol=1e-13)
    with pytest.warns(UserWarning, match="now has device='cpu'"):
        unpickled = pickle.loads(pickled)
    np.testing.assert_allclose(unpickled.decision_function(NEW_X), expected, atol=1e-13)


@pytest.mark.parametrize(("parameters", "reason"), [({"max_iter": 2}, "max_iter"), ({"max_time": 1e-9}, "max_time")])
def test_limits_stop_the_fit(parameters, reason):
    with pytest.warns(ConvergenceWarning, match=reason):
        model = gramfit.SVC(device="cuda", **parameters).fit(X, LABELS)
    assert model.certificate_.reason == reason
    assert model.n_iter_[0] <= 2


@pytest.mark.parametrize("estimator_class", [gramfit.SVC, gramfit.KernelRidge, gramfit.NystroemSVC, gramfit.AutoSVC])
def test_a_kernel_function_is_refused(estimator_class):
    with pytest.raises(ValueError, match="Custom kernel cannot run on a GPU"):
        estimator_class(kernel=lambda A, B: A @ B.T, device="cuda").fit(X, LABELS)


def test_a_precomputed_kernel_is_refused():
    with pytest.raises(ValueError, match="Precomputed kernel cannot run on a GPU"):
        gramfit.SVC(kernel="precomputed", device="cuda").fit(X @ X.T, LABELS)


def test_input_that_exceeds_the_device_memory_is_refused_before_it_is_copied():
    huge = np.broadcast_to(0.0, (10**6, 10**5))
    with pytest.raises(gramfit.DeviceError, match=r"X of shape \(1000000, 100000\) needs about"):
        gramfit.OneClassSVM(device="cuda").fit(huge)
