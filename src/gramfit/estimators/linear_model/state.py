"""The fitted state of a linear model, and the quantities that follow from it without the training rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gramfit.linalg.design_matrix import DesignMatrix
from gramfit.linalg.lapack import compute_column_norms
from gramfit.solvers.certificate import LinearCertificate
from gramfit.solvers.least_squares.leave_one_out import AlphaSearchResult
from gramfit.solvers.least_squares.solve import LinearSolution
from gramfit.solvers.least_squares.system import NormalEquations
from gramfit.utils.threads import generate_row_slices
from gramfit.utils.typing import Array, Floats


class MissingStatisticsError(ValueError, AttributeError):
    """The model was fitted without scatter statistics. It is both kinds of error, as properties raise it too."""


@dataclass(frozen=True, eq=False)
class LinearModelState:
    """Everything that a fitted :class:`LinearNeuron` has learned.

    "Weights" are the intercept, if there is one, followed by the coefficients, with one column for each target.

    Attributes
    ----------
    solution : LinearSolution
        The coefficients, intercepts, residual norms and certificate.
    alpha : float
        The penalty that was used.
    is_1d_target : bool
        Whether y had one dimension.
    equations : NormalEquations or None
        The normal equations with their scatter statistics. None after a fit by conjugate gradients.
    alpha_search : AlphaSearchResult or None, default=None
        The penalties that were evaluated, with their leave-one-out errors.
    feature_names : ndarray of shape (n_features,) or None, default=None
        The column names of the training data frame.
    """

    solution: LinearSolution
    alpha: float
    is_1d_target: bool
    equations: NormalEquations | None
    alpha_search: AlphaSearchResult | None = None
    feature_names: Array | None = None

    @property
    def coef(self) -> Floats:
        """The coefficients, of shape (n_features, n_targets)."""
        return self.solution.coef

    @property
    def intercept(self) -> Floats:
        """The intercepts, of shape (n_targets,)."""
        return self.solution.intercept

    @property
    def certificate(self) -> LinearCertificate:
        """The result of the optimality check."""
        return self.solution.certificate

    @property
    def feature_count(self) -> int:
        """The number of features."""
        return len(self.solution.coef)

    @property
    def target_count(self) -> int:
        """The number of targets."""
        return len(self.solution.intercept)

    def get_equations(self) -> NormalEquations:
        """Return `equations`, or raise `MissingStatisticsError` if there are none."""
        if self.equations is None:
            raise MissingStatisticsError(
                "This model has so many sparse features that it was fitted without XᵀX, so it has only coefficients "
                "and a certificate. To compute XᵀX as well, if memory allows, fit it with partial_fit."
            )
        return self.equations

    def squeeze_targets(self, values: Floats) -> Any:
        """Drop the last axis of `values`, the target axis, if y had one dimension."""
        return values[..., 0][()] if self.is_1d_target else values


def get_weight_slice(state: LinearModelState) -> slice:
    """Return the entries of [1, x] that have a weight."""
    return slice(0 if state.get_equations().fit_intercept else 1, 1 + state.feature_count)


def stack_weights(state: LinearModelState, intercept: Floats, coef: Floats) -> Floats:
    """Return the arguments in the layout of `LinearNeuron.weights_`."""
    return state.squeeze_targets(np.vstack([intercept, coef])[get_weight_slice(state)])


def split_weights(state: LinearModelState, weights: Any) -> tuple[Floats, Floats]:
    """Validate `weights`, and return the intercepts and coefficients in it. None means the fitted weights."""
    fitted_weights = stack_weights(state, state.intercept, state.coef)
    fit_intercept = state.get_equations().fit_intercept
    values = fitted_weights if weights is None else np.asarray(weights, np.float64)
    if values.shape != fitted_weights.shape or not np.isfinite(values).all():
        raise ValueError(
            f"weights must be finite and of shape {fitted_weights.shape}, but has shape {values.shape}. "
            f"Pass {'the intercept, then ' if fit_intercept else ''}one coefficient for each feature."
        )
    values = values.reshape(len(values), -1)
    return (values[0], values[1:]) if fit_intercept else (np.zeros(state.target_count), values)


def compute_moments(state: LinearModelState, columns: slice) -> Floats:
    """Return some columns of [1, X]ᵀ[1, X, Y], with a row for each weight."""
    statistics = state.get_equations().statistics
    factor = np.pad(statistics.factor, [(0, 0), (1, 0)])
    mean = np.append(1.0, statistics.mean)
    rows = get_weight_slice(state)
    return factor[:, rows].T @ factor[:, columns] + statistics.total_weight * np.outer(mean[rows], mean[columns])


def _decompose_errors(state: LinearModelState, weights: Any) -> tuple[Floats, Floats]:
    """Return the mean of f(x) − y, and its centered part in the coordinates of the scatter factor."""
    intercept, coef = split_weights(state, weights)
    statistics = state.get_equations().statistics
    error_map = np.vstack([coef, -np.eye(state.target_count)])
    return statistics.origin @ error_map + intercept + statistics.offset @ error_map, statistics.factor @ error_map


def compute_training_error(state: LinearModelState, weights: Any) -> Floats:
    """Return half the mean squared error of each target."""
    total_weight = state.get_equations().statistics.total_weight
    if weights is None:
        return state.solution.residual_norms**2 / (2 * total_weight)
    mean_errors, centered_errors = _decompose_errors(state, weights)
    return (mean_errors**2 + (centered_errors**2).sum(axis=0) / total_weight) / 2


def compute_error_gradient(state: LinearModelState, weights: Any) -> Floats:
    mean_errors, centered_errors = _decompose_errors(state, weights)
    statistics = state.get_equations().statistics
    features = slice(state.feature_count)
    covariances = statistics.factor[:, features].T @ centered_errors / statistics.total_weight
    return stack_weights(state, mean_errors, covariances + np.outer(statistics.mean[features], mean_errors))


def check_training_data(state: LinearModelState, design: DesignMatrix, predictions: Floats) -> None:
    """Raise ValueError unless `design` has the total weight, means and error of the training data.

    Leave-one-out formulas give meaningless results for other rows.
    """
    statistics = state.get_equations().statistics
    weights = np.array(design.get_weights())
    fractions = weights / weights.sum()
    root_total_weight = statistics.total_weight**0.5
    row_slices = generate_row_slices(len(design), design.column_count)
    mean = np.sum([fractions[row_slice] @ design.copy_augmented_rows(row_slice) for row_slice in row_slices], axis=0)
    mean_tolerances = 1e-9 * (compute_column_norms(statistics.factor) / root_total_weight + np.abs(statistics.mean))
    feature_tolerances, target_tolerances = np.split(mean_tolerances, [state.feature_count])
    rms_errors = compute_column_norms((predictions.reshape(design.Y.shape) - design.Y) * np.sqrt(fractions)[:, None])
    error_tolerances = 1e2 * target_tolerances + feature_tolerances @ np.abs(state.coef)
    if (
        abs(weights.sum() / statistics.total_weight - 1) > 1e-9
        or (abs(mean - statistics.mean) > mean_tolerances).any()
        or (abs(rms_errors - state.solution.residual_norms / root_total_weight) > error_tolerances).any()
    ):
        raise ValueError(
            "X, y and sample_weight do not match the training data: their total weight, means or error differ. "
            "Pass the arguments that were passed to fit; for other samples, use costs(X, y)."
        )
