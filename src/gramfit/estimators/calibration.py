"""From out-of-fold values to class probabilities (Platt scaling, pairwise coupling) and to conformal intervals."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import NotFittedError

from gramfit.estimators.kernel_model import KernelModelState
from gramfit.solvers.svm.out_of_fold import OutOfFoldValues
from gramfit.utils.jit import jit_nogil
from gramfit.utils.threads import generate_row_slices
from gramfit.utils.typing import Floats
from gramfit.utils.validation import check_confidence_level

# Slopes are in log-odds per standard deviation of f. A Gaussian prior with the weight of two samples stabilizes
# the fit for very small classes.
_PRIOR_SLOPE = 2.0
_PRIOR_PRECISION = 0.5
_MIN_SLOPE = 1e-3
_MAX_NEWTON_STEPS = 100
MAX_LOG_ODDS = 30.0


def is_probability_enabled(probability: object) -> bool:
    """Return the meaning of a `probability` parameter. scikit-learn's default, "deprecated", means False."""
    return bool(probability) and str(probability) != "deprecated"


def check_probability_enabled(estimator: Any) -> bool:
    """The condition for `available_if` on the methods that predict probabilities."""
    if not is_probability_enabled(estimator.probability):
        raise AttributeError("predict_proba is not available when probability=False")
    return True


def get_platt_parameters(state: KernelModelState) -> Floats:
    """Return the Platt parameters, or raise NotFittedError if the fit computed none."""
    if not len(state.platt_parameters):
        raise NotFittedError(
            "predict_proba is not available when fitted with probability=False. Fit again with probability=True."
        )
    return state.platt_parameters


class _PlattObjective(NamedTuple):
    """The cross-entropy plus the prior, with its gradient and Hessian in the slope and the offset."""

    value: float
    slope_gradient: float
    offset_gradient: float
    slope_curvature: float
    cross_curvature: float
    offset_curvature: float


@jit_nogil
def _evaluate_platt_objective(
    values: Floats, target_probabilities: Floats, weights: Floats, slope: float, offset: float
) -> tuple[float, float, float, float, float, float]:
    """Return the fields of `_PlattObjective`."""
    objective = _PRIOR_PRECISION * (slope - _PRIOR_SLOPE) ** 2 / 2
    slope_gradient = _PRIOR_PRECISION * (slope - _PRIOR_SLOPE)
    offset_gradient = 0.0
    slope_curvature = _PRIOR_PRECISION
    cross_curvature = 0.0
    offset_curvature = 1e-12
    for i in range(len(values)):
        log_odds = slope * values[i] + offset
        smaller_odds = math.exp(-abs(log_odds))
        probability = (1.0 if log_odds > 0 else smaller_odds) / (1 + smaller_odds)
        first_derivative = weights[i] * (probability - target_probabilities[i])
        second_derivative = weights[i] * smaller_odds / (1 + smaller_odds) ** 2
        objective += weights[i] * (max(log_odds, 0.0) + math.log1p(smaller_odds) - target_probabilities[i] * log_odds)
        slope_gradient += first_derivative * values[i]
        offset_gradient += first_derivative
        slope_curvature += second_derivative * values[i] ** 2
        cross_curvature += second_derivative * values[i]
        offset_curvature += second_derivative
    return objective, slope_gradient, offset_gradient, slope_curvature, cross_curvature, offset_curvature


def _compute_newton_step(objective: _PlattObjective, slope: float) -> tuple[float, float]:
    """Return the amounts to subtract from the slope and the offset. The slope stays at or above its minimum."""
    reduced_gradient = (
        objective.slope_gradient - objective.cross_curvature * objective.offset_gradient / objective.offset_curvature
    )
    reduced_curvature = objective.slope_curvature - objective.cross_curvature**2 / objective.offset_curvature
    slope_step = min(reduced_gradient / max(reduced_curvature, _PRIOR_PRECISION), slope - _MIN_SLOPE)
    offset_step = (objective.offset_gradient - objective.cross_curvature * slope_step) / objective.offset_curvature
    return slope_step, offset_step


def fit_platt_parameters(out_of_fold: OutOfFoldValues) -> tuple[float, float]:
    """Return the positive slope and the offset with which the log-odds are slope·f + offset (Platt, 1999)."""
    weights = out_of_fold.weights
    is_positive = out_of_fold.targets > 0
    positive_weight = float(weights @ is_positive)
    negative_weight = float(weights @ ~is_positive)
    total_weight = positive_weight + negative_weight
    target_probabilities = np.where(
        is_positive, (positive_weight + 1) / (positive_weight + 2), 1 / (negative_weight + 2)
    )
    mean = float(weights @ out_of_fold.values) / total_weight
    deviations = out_of_fold.values - mean
    standard_deviation = math.sqrt(weights @ deviations**2 / total_weight)
    if not standard_deviation > 1e-12 * abs(mean):
        standard_deviation = 1.0
    evaluate_at = partial(_evaluate_platt_objective, deviations / standard_deviation, target_probabilities, weights)

    slope = _PRIOR_SLOPE
    offset = math.log((positive_weight + 1) / (negative_weight + 1))
    for _ in range(_MAX_NEWTON_STEPS):
        objective = _PlattObjective(*evaluate_at(slope, offset))
        slope_step, offset_step = _compute_newton_step(objective, slope)
        if slope_step * objective.slope_gradient + offset_step * objective.offset_gradient < 1e-20 * total_weight:
            break
        max_value = objective.value * (1 + 1e-13)
        while _PlattObjective(*evaluate_at(slope - slope_step, offset - offset_step)).value > max_value:
            slope_step /= 2
            offset_step /= 2
        slope -= slope_step
        offset -= offset_step
    return slope / standard_deviation, offset - slope * mean / standard_deviation


def compute_log_odds(platt_parameters: Floats, values: Floats) -> Floats:
    """Map decision values of shape (n_outputs, n_samples) to log-odds."""
    return platt_parameters[:, :1] * values + platt_parameters[:, 1:]


@jit_nogil
def _fill_coupling_systems(log_odds: Floats, start: int, systems: Floats) -> None:
    """Write Q + 11ᵀ for the samples from `start`. Q may be singular, and 11ᵀ only changes the multiplier of Σp = 1."""
    for sample_index in range(len(systems)):
        system = systems[sample_index]
        for i in range(len(system)):
            system[i, i] = 1
        pair_index = 0
        for i in range(len(system)):
            for j in range(i + 1, len(system)):
                odds = math.exp(min(max(log_odds[pair_index, start + sample_index], -MAX_LOG_ODDS), MAX_LOG_ODDS))
                first_probability = odds / (1 + odds)
                second_probability = 1 / (1 + odds)
                system[i, j] = system[j, i] = 1 - first_probability * second_probability
                system[i, i] += second_probability**2
                system[j, j] += first_probability**2
                pair_index += 1


def couple_probabilities(log_odds: Floats, class_count: int) -> Floats:
    """Return probabilities (n_samples, n_classes) from the log-odds (n_pairs, n_samples) of each pair's first class.

    p minimizes Σ (r_ji·p_i − r_ij·p_j)² subject to Σp = 1 (Wu, Lin and Weng, 2004), which is one linear system.
    """
    log_odds = np.ascontiguousarray(log_odds)
    solutions = np.empty((log_odds.shape[1], class_count))
    for row_slice in generate_row_slices(len(solutions), class_count**2):
        systems = np.empty((row_slice.stop - row_slice.start, class_count, class_count))
        _fill_coupling_systems(log_odds, row_slice.start, systems)
        solutions[row_slice] = np.linalg.solve(systems, np.ones(class_count))
    solutions = np.maximum(solutions, 1e-16 * solutions.max(axis=1, keepdims=True))
    return solutions / solutions.sum(axis=1, keepdims=True)


def rank_residuals(residuals: Floats, weights: Floats) -> Floats:
    """Return two rows: the finite absolute residuals in ascending order, and the conformal coverage of each."""
    order = np.argsort(residuals, kind="stable")[: np.isfinite(residuals).sum()]
    coverages = weights[order].cumsum() / (weights.sum() + 1)
    return np.array([np.append(0.0, residuals[order]), np.append(0.0, coverages)])


def compute_interval_offsets(conformal_residuals: Floats, level: float) -> list[float]:
    """Return the offsets from a prediction to the two ends of its interval."""
    residuals, coverages = conformal_residuals
    if not len(residuals):
        raise ValueError("This model was fitted with intervals=False. Fit it again with intervals=True.")
    check_confidence_level(level)
    half_width = np.append(residuals, np.inf)[np.searchsorted(coverages, level * (1 - 1e-12))]
    return [-half_width, half_width]
