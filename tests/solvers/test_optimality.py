"""Fitted models against an independent float64 check of the optimality conditions."""

import numpy as np
import pytest
from oracle import assert_optimal, make_noisy_plane, recompute_certificate
from sklearn.exceptions import ConvergenceWarning

from gramfit import SVC, SVR
from gramfit.qp.kkt import check_optimality
from gramfit.qp.problem import create_classification_problem


@pytest.mark.parametrize("options", [{}, {"cache_size": 1.5}, {"cache_size": 0.01}, {"shrinking": False}], ids=str)
@pytest.mark.parametrize("feature_count", [4, 100])
def test_any_budget_and_shrinking_reach_the_optimum(options, feature_count):
    X, y, targets = make_noisy_plane(2500, feature_count)
    X[:, 2:] /= 10
    assert_optimal(SVC(C=10, **options).fit(X, y), X, y)
    assert_optimal(SVR(epsilon=0.5, **options).fit(X, targets), X, targets)


def test_smo_does_not_pair_a_sample_with_itself_in_regression_with_duplicates():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(66, 1))[rng.integers(0, 66, 200)]
        y = X[:, 0] + np.sin(2 * X[:, 0])
        assert_optimal(SVR(C=0.1, tol=1e-6, epsilon=0).fit(X, y), X, y)


@pytest.mark.parametrize("dual_coef", [[0.5, -0.4], [2.0, -2.0], [np.nan, -0.5]], ids=["unbalanced", "outside", "NaN"])
def test_kkt_check_rejects_infeasible_coefficients(dual_coef):
    problem = create_classification_problem(np.array([1.0, -1.0]), np.ones(2))
    assert check_optimality(problem, np.array([0.5, -0.5]), problem.y).violation == 0
    assert check_optimality(problem, np.array(dual_coef), problem.y).violation == np.inf


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize(("limit", "value"), [("max_iter", 0), ("max_iter", 3), ("max_time", 1e-9)])
def test_certificate_names_the_limit_that_stopped_the_fit(kernel, limit, value):
    X, y, _ = make_noisy_plane(300)
    with pytest.warns(ConvergenceWarning, match=limit):
        model = SVC(kernel=kernel, **{limit: value}).fit(X, y)
    certificate = model.certificate_
    assert (certificate.converged, certificate.reason, model.fit_status_) == (False, limit, 1)
    assert model.n_iter_[0] <= value
    expected = recompute_certificate(model, X, y)
    assert (certificate.violation, certificate.primal, certificate.dual) == pytest.approx(expected)
    assert set(model.predict(X)) <= {0, 1}


def test_interrupted_newton_still_brackets_the_optimum():
    X, y, _ = make_noisy_plane(30_000)
    best = SVC(kernel="linear").fit(X, y).certificate_
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        early = SVC(kernel="linear", max_iter=4).fit(X, y).certificate_
    assert early.dual < best.dual <= best.primal < early.primal


def test_tolerance_below_rounding_error_reports_a_stall():
    X, y, _ = make_noisy_plane()
    with pytest.warns(ConvergenceWarning, match="stalled"):
        model = SVC(tol=1e-30).fit(X, y)
    assert model.certificate_.reason == "stall"
    assert recompute_certificate(model, X, y)[0] < 1e-9


@pytest.mark.parametrize(
    "parameters", [{}, {"kernel": "linear", "C": 300}, {"kernel": "poly", "class_weight": "balanced"}]
)
def test_many_small_classes_are_each_solved(parameters):
    rng = np.random.default_rng(0)
    y = np.minimum(rng.integers(45, size=1500), rng.integers(45, size=1500))
    X = rng.normal(size=(45, 3))[y] + rng.normal(size=(1500, 3))
    weights = rng.integers(3, size=1500)
    assert_optimal(SVC(**parameters).fit(X, y, sample_weight=weights), X, y, weights)
