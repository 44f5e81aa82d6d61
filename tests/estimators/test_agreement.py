"""Agreement with scikit-learn, and with the results in the LIBSVM guide."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import get_data_path, to_dense
from scipy import sparse
from sklearn import datasets, svm
from sklearn.preprocessing import MinMaxScaler

import gramfit

KERNELS = [
    {},
    {"kernel": "linear"},
    {"kernel": "poly", "coef0": 1},
    {"kernel": "sigmoid", "gamma": 0.01},
    {"gamma": "auto"},
]


def make_train_test_blobs(class_count):
    X, y = datasets.make_blobs(240, n_features=8, centers=class_count, cluster_std=7, random_state=3)
    return X[:200] / 8 + 0.3, y[:200], X[200:] / 8 + 0.3


def assert_same_attributes(model, reference):
    for name in "support_", "n_support_", "shape_fit_", "fit_status_", "n_features_in_":
        assert_array_equal(getattr(model, name), getattr(reference, name), strict=True)
    linear_attributes = ["coef_"] if model.kernel == "linear" else []
    for name in "support_vectors_", "dual_coef_", "intercept_", *linear_attributes:
        assert sparse.issparse(getattr(model, name)) == sparse.issparse(getattr(reference, name))
        assert_allclose(to_dense(getattr(model, name)), to_dense(getattr(reference, name)), atol=5e-3, strict=True)
    assert hasattr(model, "coef_") == hasattr(reference, "coef_")
    assert (type(model.n_iter_), np.shape(model.n_iter_)) == (type(reference.n_iter_), np.shape(reference.n_iter_))


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix])
def test_svc_matches_scikit_learn(kernel, class_count, container):
    X, y, X_test = make_train_test_blobs(class_count)
    model, reference = (module.SVC(tol=1e-8, **kernel).fit(container(X), y) for module in (gramfit, svm))
    assert_same_attributes(model, reference)
    for options in {}, {"break_ties": True}, {"break_ties": False, "decision_function_shape": "ovo"}:
        model.set_params(**options)
        reference.set_params(**options)
        for rows in X_test, X_test[:1]:
            assert_allclose(model.decision_function(rows), reference.decision_function(rows), atol=1e-4, strict=True)
            assert_array_equal(model.predict(container(rows)), reference.predict(rows), strict=True)


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_svr_matches_scikit_learn(kernel):
    X, _, X_test = make_train_test_blobs(3)
    y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 5
    model, reference = (module.SVR(tol=1e-8, **kernel).fit(X, y) for module in (gramfit, svm))
    assert_same_attributes(model, reference)
    assert_allclose(model.predict(X_test), reference.predict(X_test), atol=1e-4, strict=True)


@pytest.mark.parametrize(("class_weight", "weighted"), [("balanced", False), ({0: 3, 2: 0.5}, True), (None, True)])
def test_weighted_svc_matches_scikit_learn(class_weight, weighted):
    X, y, X_test = make_train_test_blobs(3)
    weights = np.linspace(0.2, 3, 200) if weighted else None
    options = {"tol": 1e-8, "gamma": 0.2, "class_weight": class_weight}
    model, reference = (module.SVC(**options).fit(X, y, weights) for module in (gramfit, svm))
    assert_same_attributes(model, reference)
    assert_allclose(model.class_weight_, reference.class_weight_)
    assert_allclose(model.decision_function(X_test), reference.decision_function(X_test), atol=1e-4)


def test_predictions_on_many_features_do_not_depend_on_batch_size():
    X, y = datasets.load_digits(return_X_y=True)
    X = np.tile(X, 3) + np.random.default_rng(0).normal(size=(len(X), 192))
    model, reference = (module.SVC(decision_function_shape="ovo").fit(X[:1200], y[:1200]) for module in (gramfit, svm))
    values = model.decision_function(X)
    assert_allclose(values, reference.decision_function(X), atol=5e-3)
    assert_allclose(model.decision_function(X[:3]), values[:3], atol=1e-12)


@pytest.mark.parametrize(
    ("train", "test", "C", "gamma", "correct_count"),
    [("svmguide1", "svmguide1.t.gz", 2, 2, 3875), ("svmguide3.gz", "svmguide3.t", 128, 0.125, 36)],
)
def test_accuracy_matches_libsvm_guide(train, test, C, gamma, correct_count):
    """96.875% of 4,000 rows and 87.805% of 41."""
    X, y, X_test, y_test = datasets.load_svmlight_files([get_data_path(f"libsvm/{name}") for name in (train, test)])
    scaler = MinMaxScaler((-1, 1)).fit(X.toarray())
    model = gramfit.SVC(C=C, gamma=gamma).fit(scaler.transform(X.toarray()), y)
    assert (model.predict(scaler.transform(X_test.toarray())) == y_test).sum() == correct_count
