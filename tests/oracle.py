"""Independent references for the tests. Nothing here uses gramfit's arithmetic."""

import os
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

DATA_DIRECTORY = Path(os.environ.get("GRAMFIT_DATA", Path(__file__).parents[2] / "shared" / "data"))


def get_data_path(name):
    """Skip if the public data sets are absent, but fail if GRAMFIT_DATA names a directory that lacks this one."""
    if not (DATA_DIRECTORY / name).exists():
        assert "GRAMFIT_DATA" not in os.environ, f"GRAMFIT_DATA={DATA_DIRECTORY} does not contain {name}"
        pytest.skip(f"needs the public data set {name}; set GRAMFIT_DATA to its directory")
    return DATA_DIRECTORY / name


def to_dense(X):
    return X.toarray() if sparse.issparse(X) else np.asarray(X, float)


def make_noisy_plane(row_count=60, feature_count=2, seed=0):
    """Rows, labels that a line nearly separates, and a nearly linear target."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, feature_count))
    noise = rng.normal(size=row_count)
    return X, (X[:, 0] + X[:, 1] + noise / 2 > 0).astype(int), X[:, :2] @ [2, -3] + 1 + noise / 10


def compute_kernel_matrix(model, A, B):
    A, B = to_dense(A), to_dense(B)
    if model.kernel == "laplacian":
        return np.exp(-model.gamma_ * cdist(A, B, "cityblock"))
    if model.kernel == "rbf":
        return np.exp(-model.gamma_ * cdist(A, B, "sqeuclidean"))
    if model.kernel == "linear":
        return A @ B.T
    inner = model.gamma_ * (A @ B.T) + model.coef0
    return inner**model.degree if model.kernel == "poly" else np.tanh(inner)


def iterate_binary_problems(model, X, y, weights):
    """For each binary problem, from public attributes alone: its rows, targets, β, bounds, ε and intercept."""
    coef = to_dense(model.dual_coef_)
    bounds = model.C * weights
    if not hasattr(model, "classes_"):
        beta = np.zeros(len(y))
        beta[model.support_] = coef[0]
        rows = np.flatnonzero(weights)
        yield rows, y[rows], beta[rows], -bounds[rows], bounds[rows], model.epsilon, model.intercept_[0]
        return
    for pair, (i, j) in enumerate(combinations(range(len(model.classes_)), 2)):
        first, second = y == model.classes_[i], y == model.classes_[j]
        beta = np.zeros(len(y))
        beta[model.support_] = np.where(first[model.support_], coef[j - 1], coef[i])
        signs = np.where(first, 1.0, -1.0) * (-1 if len(model.classes_) == 2 else 1)
        signed_bounds = signs * bounds * np.where(first, model.class_weight_[i], model.class_weight_[j])
        rows = np.flatnonzero((first | second) & (weights > 0))
        lower, upper = np.minimum(signed_bounds, 0)[rows], np.maximum(signed_bounds, 0)[rows]
        yield rows, signs[rows], beta[rows], lower, upper, 0.0, model.intercept_[pair]


def recompute_certificate(model, X, y, weights=None):
    """The violation, primal and dual by their definitions. Also asserts that β is feasible."""
    weights = np.ones(len(y)) if weights is None else weights
    violation = primal = dual = 0.0
    for rows, target, beta, lower, upper, epsilon, intercept in iterate_binary_problems(model, X, y, weights):
        slack = 1e-11 * (upper - lower)
        assert ((lower - slack <= beta) & (beta <= upper + slack)).all()
        assert abs(beta.sum()) <= 1e-9 * np.abs(beta).sum()
        outputs = compute_kernel_matrix(model, X[rows], X[rows[beta != 0]]) @ beta[beta != 0]
        residual = target - outputs - intercept
        # Where β could increase, the residual may not exceed its threshold; likewise where it could decrease.
        above = (residual - np.where(beta >= 0, epsilon, -epsilon))[beta < upper - slack].max()
        below = (residual - np.where(beta > 0, epsilon, -epsilon))[beta > lower + slack].min()
        violation = max(violation, above - below, above, -below)
        loss = upper * np.maximum(residual - epsilon, 0) + lower * np.minimum(residual + epsilon, 0)
        primal += beta @ outputs / 2 + loss.sum()
        dual += target @ beta - epsilon * np.abs(beta).sum() - beta @ outputs / 2
    return violation, primal, dual


def assert_optimal(model, X, y, weights=None, rounding=1e-7):
    """The model meets the optimality conditions, and its certificate matches the recomputed values."""
    violation, primal, dual = recompute_certificate(model, X, y, weights)
    certificate = model.certificate_
    assert certificate.converged
    assert violation <= model.tol + rounding
    assert certificate.violation == pytest.approx(violation, abs=rounding)
    assert certificate.dual == pytest.approx(dual, rel=rounding, abs=rounding)
    assert certificate.primal == pytest.approx(primal, rel=rounding, abs=rounding * max(model.C, 1))


def compute_outputs(model, X):
    """Return the model's most informative continuous output."""
    for name in "predict_proba", "decision_function", "distances", "predict":
        if hasattr(model, name):
            return getattr(model, name)(X)
    raise AssertionError(f"{model} has no outputs")
