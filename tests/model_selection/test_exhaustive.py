"""With the same `param_grid` and folds, the exhaustive search gives the scores of `GridSearchCV`."""

import tracemalloc

import numpy as np
import pytest
from oracle import make_noisy_plane
from scipy import sparse
from sklearn import svm
from sklearn.datasets import make_blobs
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, LeaveOneOut, ShuffleSplit, TimeSeriesSplit

import gramfit
from gramfit import AutoSVC, AutoSVR

GRID = {"C": [0.1, 1, 10], "gamma": [0.05, 0.5]}


def make_data(task, row_count=200):
    X, labels, targets = make_noisy_plane(row_count, 3)
    if task == "multiclass":
        return X, np.array(list("abcd"))[np.digitize(targets + 2 * X[:, 2], [-2, 1, 4])]
    return X, labels if task == "binary" else np.sin(targets)


def assert_matches_grid_search(X, y, grid=GRID, atol=None, reference_class=None, fit_params=None, **parameters):
    is_regression = y.dtype.kind == "f"
    fixed = {name: parameters.pop(name) for name in ("class_weight", "kernel") if name in parameters}
    parameters = {"cv": KFold(4)} | parameters
    auto_class = AutoSVR if is_regression else AutoSVC
    reference_class = reference_class or (svm.SVR if is_regression else svm.SVC)
    actual = auto_class(param_grid=grid, search="exhaustive", scale=False, **parameters, **fixed)
    expected = GridSearchCV(reference_class(**fixed, tol=1e-6), grid, **parameters)
    actual.fit(X, y, **fit_params or {})
    expected.fit(X, y, **fit_params or {})
    assert actual.cv_results_["params"] == expected.cv_results_["params"]
    atol = atol or (0.002 if is_regression else 1.01 / len(y))  # one row may lie on the decision boundary
    np.testing.assert_allclose(
        actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"], atol=atol
    )
    return actual, expected


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_results_match_grid_search(task):
    X, y = make_data(task, 150)
    actual, expected = assert_matches_grid_search(X, y, cv=5)
    for name in ["split0_test_score", "split4_test_score", "std_test_score", "param_C", "param_gamma"]:
        np.testing.assert_allclose(actual.cv_results_[name], expected.cv_results_[name], atol=0.002)
    np.testing.assert_array_equal(actual.cv_results_["rank_test_score"], expected.cv_results_["rank_test_score"])
    assert (actual.best_params_, actual.best_index_, actual.n_splits_) == (
        expected.best_params_,
        expected.best_index_,
        5,
    )
    assert actual.best_score_ == pytest.approx(expected.best_score_, abs=0.002)
    assert actual.best_estimator_.score(X, y) == pytest.approx(expected.score(X, y), abs=0.002)


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_every_kernel_in_a_list_of_grids(task):
    grid = [
        {"kernel": ["linear"], "C": [10, 0.1]},
        {"kernel": ["poly"], "degree": [2, 3], "coef0": [1], "gamma": ["auto"]},
        {"kernel": ["sigmoid"], "gamma": [0.01]},
    ]
    actual, expected = assert_matches_grid_search(*make_data(task), grid)
    np.testing.assert_array_equal(actual.cv_results_["param_degree"].mask, expected.cv_results_["param_degree"].mask)


@pytest.mark.parametrize(
    "cv", [TimeSeriesSplit(3), ShuffleSplit(3, random_state=0), [(np.r_[:99, :30], np.r_[99:200])]]
)
def test_any_splitter_or_list_of_folds(cv):
    assert_matches_grid_search(*make_data("regression"), {"epsilon": [0, 0.3], "C": [1, 5], "gamma": [0.5]}, cv=cv)


def test_groups_reach_the_splitter():
    assert_matches_grid_search(*make_data("binary"), cv=GroupKFold(3), fit_params={"groups": np.arange(200) // 7})


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_weights_count_in_training_and_scoring(task):
    assert_matches_grid_search(
        *make_data(task), fit_params={"sample_weight": np.random.default_rng(0).uniform(0.1, 3, 200)}
    )


@pytest.mark.parametrize("class_weight", ["balanced", {"a": 5, "c": 0.5}])
def test_class_weights(class_weight):
    assert_matches_grid_search(*make_data("multiclass"), class_weight=class_weight)
    assert_matches_grid_search(*make_data("multiclass"), {"class_weight": [None, class_weight], "gamma": [0.5]})


@pytest.mark.parametrize(
    ("task", "scoring"),
    [
        ("binary", "roc_auc"),
        ("multiclass", "balanced_accuracy"),
        ("multiclass", lambda model, X, y: f1_score(y, model.predict(X), average="macro")),
        ("regression", "neg_mean_absolute_error"),
    ],
)
def test_scorers(task, scoring):
    X, y = make_data(task)
    assert_matches_grid_search(np.vstack([X, X[:50]]), np.r_[y, y[:50]], scoring=scoring)


def test_sparse_rows():
    X, y = make_data("multiclass")
    assert_matches_grid_search(sparse.csr_matrix(np.where(abs(X) > 0.7, X, 0)), y)


def test_class_missing_from_a_training_set():
    X, y = make_blobs(120, centers=4, cluster_std=2, shuffle=False, random_state=0)
    assert_matches_grid_search(X, y, cv=KFold(4))
    assert_matches_grid_search(X * 1e4, y, {"kernel": ["linear"], "C": [100]}, reference_class=gramfit.SVC, cv=KFold(4))


@pytest.mark.parametrize(("task", "feature_count"), [("binary", 3), ("regression", 3), ("binary", 100)])
def test_problems_above_the_dense_path_limit(task, feature_count):
    X, labels, targets = make_noisy_plane(1500, feature_count)
    y = labels if task == "binary" else np.sin(targets)
    assert_matches_grid_search(
        X, y, {"C": [0.5, 4], "gamma": [1 / feature_count]}, 0.002, gramfit.SVC if task == "binary" else gramfit.SVR
    )


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_unscaled_features_fall_back_to_the_full_solver(task):
    X, y = make_data(task, 100)
    reference_class = gramfit.SVR if task == "regression" else gramfit.SVC
    assert_matches_grid_search(X * [1, 1e3, 1e5], y, {"C": [1, 100]}, reference_class=reference_class, kernel="linear")


def test_leave_one_out_is_pooled():
    X, _, targets = make_noisy_plane()
    grid = {"C": [0.001, 10], "kernel": ["linear"]}
    model = AutoSVR(param_grid=grid, search="exhaustive", scale=False, cv=LeaveOneOut()).fit(X, targets)
    out_of_fold = [
        svm.SVR(kernel="linear", C=10).fit(X[train], targets[train]).predict(X[test])[0]
        for train, test in LeaveOneOut().split(X)
    ]
    assert model.best_params_["C"] == 10
    assert model.best_score_ == pytest.approx(1 - np.mean((targets - out_of_fold) ** 2) / targets.var(), abs=1e-5)
    assert "pooled" in model.reason_
    noise = np.random.default_rng(1).normal(size=60)
    assert model.set_params(scoring="explained_variance").fit(X, noise).best_score_ < 0.1


def test_memory_stays_within_the_budget():
    X, y, _ = make_noisy_plane(5000, 70)  # a kernel of 100 MB in float32, and worth caching
    model = AutoSVC(param_grid={"C": [0.5, 1]}, search="exhaustive", scale=False, cv=2, cache_size=8, n_jobs=2)
    peak_bytes = []
    for estimator in model, model, gramfit.SVC(cache_size=8, n_jobs=2):  # the first fit loads compiled code
        tracemalloc.start()
        estimator.fit(X, y)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < peak_bytes[2] + 4 * X.nbytes < 50 * 2**20
    unconstrained = AutoSVC(**model.get_params() | {"cache_size": None}).fit(X, y)
    np.testing.assert_allclose(
        model.cv_results_["mean_test_score"], unconstrained.cv_results_["mean_test_score"], atol=0.002
    )
