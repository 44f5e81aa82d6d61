"""The contract of every kernel, when called directly and inside an estimator."""

import pickle

import numpy as np
import pytest
from oracle import make_noisy_plane
from scipy import sparse
from sklearn import svm
from sklearn.metrics import pairwise

import gramfit
from gramfit.kernels import Custom, Laplacian, Linear, Polynomial, Radial, Sigmoid, check_semidefinite

# Each kernel, with an independent formula for it.
KERNELS = [
    (Linear(), pairwise.linear_kernel),
    (Polynomial(2), lambda X, Z: (X @ Z.T + 1) ** 2),
    (Polynomial(3, gamma=0.2, coef0=0), lambda X, Z: (0.2 * X @ Z.T) ** 3),
    (Radial(0.3), lambda X, Z: pairwise.rbf_kernel(X, Z, 0.3)),
    (Radial(width=2), lambda X, Z: pairwise.rbf_kernel(X, Z, 1 / 8)),
    (Laplacian(0.4), lambda X, Z: pairwise.laplacian_kernel(X, Z, 0.4)),
    (Sigmoid(0.01, -0.5), lambda X, Z: np.tanh(0.01 * X @ Z.T - 0.5)),
    (Radial(0.3) + np.float64(0.5) * Linear() + 2, lambda X, Z: pairwise.rbf_kernel(X, Z, 0.3) + 0.5 * X @ Z.T + 2),
    (Radial(0.1) * Polynomial(2), lambda X, Z: pairwise.rbf_kernel(X, Z, 0.1) * (X @ Z.T + 1) ** 2),
    ((Linear() + 1) * Laplacian(0.2) * 3, lambda X, Z: 3 * (X @ Z.T + 1) * pairwise.laplacian_kernel(X, Z, 0.2)),
    (
        Custom(pairwise.cosine_similarity) + Radial(1),
        lambda X, Z: pairwise.cosine_similarity(X, Z) + pairwise.rbf_kernel(X, Z, 1),
    ),
]
parametrize_kernels = pytest.mark.parametrize(("kernel", "formula"), KERNELS, ids=[f"{k!r:.40}" for k, _ in KERNELS])


def make_sparse_samples(sample_count=400, feature_count=4):
    X, y, y_regression = make_noisy_plane(sample_count, feature_count)
    return (X + 0.7) * (np.random.default_rng(1).random(X.shape) < np.linspace(1, 0.3, feature_count)), y, y_regression


@parametrize_kernels
def test_values_are_the_formula_and_symmetric(kernel, formula):
    X = make_sparse_samples(30)[0]
    for container in np.array, sparse.csc_matrix:
        np.testing.assert_allclose(kernel(container(X), X[:7]), formula(X, X[:7]), atol=1e-12)
    spectrum = check_semidefinite(kernel, X)
    assert spectrum.symmetric
    assert bool(spectrum) == (kernel.semidefinite is not False)


@parametrize_kernels
@pytest.mark.parametrize("estimator_name", ["SVC", "NuSVR", "OneClassSVM"])
@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_estimators_agree_with_scikit_learn_on_the_same_matrix(kernel, formula, estimator_name, container):
    X, y, y_regression = make_sparse_samples()
    y = y_regression if estimator_name == "NuSVR" else y
    model = getattr(gramfit, estimator_name)(kernel=kernel, tol=1e-6).fit(container(X[:300]), y[:300])
    reference = getattr(svm, estimator_name)(kernel="precomputed", tol=1e-6).fit(formula(X[:300], X[:300]), y[:300])
    method = "predict" if estimator_name == "NuSVR" else "decision_function"
    K = formula(X, X[:300])
    expected = getattr(reference, method)(K)
    tolerance = 2e-3 * max(np.abs(expected).max(), 1)
    assert model.certificate_.convex == (kernel.semidefinite is True)
    for row_slice in slice(None), slice(3):
        np.testing.assert_allclose(getattr(model, method)(X[row_slice]), expected[row_slice], atol=tolerance)
    np.testing.assert_allclose(model.contributions(X).sum(axis=1) + model.intercept_, expected, atol=tolerance)


@parametrize_kernels
def test_models_can_be_saved_unless_the_kernel_is_a_function(kernel, formula, tmp_path):
    X, y, _ = make_sparse_samples(80)
    model = gramfit.SVC(kernel=kernel).fit(X, np.where(X[:, 1] > 1.5, y + 1, y))
    if kernel.semidefinite is None:
        with pytest.raises(TypeError, match="kernel is a function"):
            gramfit.save(model, tmp_path / "m")
        loaded = pickle.loads(pickle.dumps(model))
    else:
        gramfit.save(model, tmp_path / "m")
        loaded = gramfit.load(tmp_path / "m")
    assert loaded.kernel == loaded.kernel_ == kernel
    np.testing.assert_array_equal(loaded.decision_function(X), model.decision_function(X))


@pytest.mark.parametrize(
    "kernel", [Linear(), Polynomial(0), Polynomial(1), Polynomial(4, gamma=0.3, coef0=2)], ids=repr
)
def test_explicit_features_give_the_kernel(kernel):
    X = make_sparse_samples(20)[0]
    features = kernel.features(X)
    assert features.shape[1] == kernel.dimension(4)
    np.testing.assert_allclose(features @ features.T, kernel(X), atol=1e-11)


def test_the_cubic_map_and_dimensions():
    np.testing.assert_allclose(Polynomial(3, coef0=0).features([[1, 2]]), [[1, 2 * 3**0.5, 4 * 3**0.5, 8]])
    assert [Polynomial(4).dimension(256), Radial().dimension(2)] == [186_043_585, np.inf]
    with pytest.raises(ValueError, match="186,043,585 features"):
        Polynomial(4).features(np.ones((2, 256)))


@pytest.mark.parametrize(
    "create_kernel",
    [lambda: Radial(-1), lambda: Radial(1, width=1), lambda: Polynomial(1.5), lambda: -1 * Linear()],
)
def test_invalid_kernel_parameters_are_rejected(create_kernel):
    with pytest.raises(ValueError, match=r"must be|either"):
        create_kernel()


def test_laplacian_kernel_on_many_features_with_an_offset():
    X, y, _ = make_noisy_plane(300, 200)
    model = gramfit.SVC(kernel="laplacian", tol=1e-6).fit(X + 1e6, y)
    K = pairwise.laplacian_kernel(X, gamma=model.gamma_)
    expected = svm.SVC(kernel="precomputed", tol=1e-6).fit(K, y).decision_function(K)
    np.testing.assert_allclose(model.decision_function(X + 1e6), expected, atol=1e-4)


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_precomputed_and_callable_kernels_with_three_classes(container, tmp_path):
    X, y, _ = make_sparse_samples(700)
    y[X[:, 1] > 1.5] += 1
    K = pairwise.rbf_kernel(X, X[:600], 0.5)
    expected = gramfit.SVC(gamma=0.5, tol=1e-6).fit(X[:600], y[:600])
    gramfit.save(gramfit.SVC(kernel="precomputed", tol=1e-6).fit(container(K[:600]), y[:600]), tmp_path / "m")
    callable_model = gramfit.SVC(kernel=lambda A, B: pairwise.rbf_kernel(A, B, 0.5), tol=1e-6).fit(
        container(X[:600]), y[:600]
    )
    for model, X_test in (gramfit.load(tmp_path / "m"), K), (callable_model, X):
        for row_slice in slice(None), slice(650, 652):
            values = model.decision_function(container(X_test[row_slice]))
            np.testing.assert_allclose(values, expected.decision_function(X[row_slice]), atol=1e-4)


def test_a_kernel_on_strings():
    def count_shared_letters(A, B):
        return [[len(set(a) & set(b)) for b in B] for a in A]

    model = gramfit.SVC(kernel=count_shared_letters, C=10).fit(["aab", "abc", "xyz", "zzy"], [0, 0, 1, 1])
    assert model.predict(["cab", "yy"]).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("kernel", "X", "message"),
    [
        ("precomputed", np.ones((4, 3)), "square"),
        ("precomputed", np.tri(4), "not symmetric"),
        (lambda A, B: 1.0, np.eye(4), "returned shape"),
        (lambda A, B: np.nan * A @ B.T, np.eye(4), "NaN"),
    ],
)
def test_invalid_kernel_values_are_rejected(kernel, X, message):
    with pytest.raises(ValueError, match=message):
        gramfit.SVC(kernel=kernel).fit(X, [0, 1, 0, 1])


def test_an_indefinite_matrix_ends_at_a_stationary_point():
    rng = np.random.default_rng(0)
    A = rng.normal(size=(400, 400))
    K = A + A.T
    y = rng.integers(2, size=400)
    certificate = gramfit.SVC(kernel="precomputed", C=100).fit(K, y).certificate_
    assert not check_semidefinite("precomputed", K)
    assert certificate.converged
    assert not certificate.convex


def test_a_subclass_of_kernel_fits_like_the_builtin_kernel():
    class InnerProduct(gramfit.kernels.Kernel):
        def compute_block(self, X, Z):
            return X @ Z.T

    rows = np.random.default_rng(0).normal(size=(40, 3))
    labels = rows[:, 0] > rows[:, 1]
    expected = gramfit.SVC(kernel="linear", tol=1e-9).fit(rows, labels).decision_function(rows)
    actual = gramfit.SVC(kernel=InnerProduct(), tol=1e-9).fit(rows, labels).decision_function(rows)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
