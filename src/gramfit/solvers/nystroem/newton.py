"""Newton's method on rows in memory, for the hinge or ε-insensitive loss with Huber smoothing of width δ.

With the residual r = y − f(x), a row has the dual coefficient β = penalty·clip((|r| − ε) / δ, 0, 1), signed as r.
Only rows in the quadratic region, where the clip is inactive, contribute to the Hessian. As δ decreases, the
smoothed loss approaches the exact one.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve
from scipy.optimize import brentq

from gramfit.linalg.lapack import add_cross_product
from gramfit.solvers.nystroem.problem import TINY, factorize_hessian
from gramfit.utils.jit import jit_fastmath, jit_inline
from gramfit.utils.threads import generate_slices, map_in_threads
from gramfit.utils.typing import Floats, Indices, Mask

_MAX_STEPS = 400
_VALUES_PER_TASK = 2**20
_HESSIAN_BATCH_ROWS = 2048
_MAX_STEP_LENGTH = 1e100
_MAX_WIDTH_REDUCTION = 3.0


@jit_inline
def compute_signed_slack(residual: float, sign: float, epsilon: float) -> float:
    """Return the slack, continued below 0. `sign` is ±1 if only residuals of that sign are penalized, and else 0."""
    return (abs(residual) if sign == 0 else sign * residual) - epsilon


@jit_inline
def compute_loss_derivative(residual: float, slack: float, smoothing_width: float) -> float:
    """Return the derivative of the smoothed loss with respect to the residual."""
    return math.copysign(min(max(slack * (1 / smoothing_width), 0.0), 1.0), residual)


@jit_fastmath
def _evaluate_loss(
    residuals: Floats,
    signs: Floats,
    penalties: Floats,
    epsilon: float,
    smoothing_width: float,
    dual_coef: Floats,
    is_quadratic: Mask,
) -> tuple[float, float]:
    """Set `dual_coef` and `is_quadratic`. Return Σ penalty·slack, and the part of the duality gap due to smoothing."""
    loss = smoothing_gap = 0.0
    for i in range(len(dual_coef)):
        slack = compute_signed_slack(residuals[i], signs[i], epsilon)
        derivative = compute_loss_derivative(residuals[i], slack, smoothing_width)
        dual_coef[i] = penalties[i] * derivative
        is_quadratic[i] = 0 < slack < smoothing_width
        loss += penalties[i] * max(slack, 0.0)
        smoothing_gap += penalties[i] * max(slack, 0.0) * (1 - abs(derivative))
    return loss, smoothing_gap


@jit_fastmath
def _compute_loss_descent(
    step_length: float,
    output_changes: Floats,
    residuals: Floats,
    signs: Floats,
    penalties: Floats,
    epsilon: float,
    smoothing_width: float,
) -> float:
    """Return Σ β·output_change after a step of `step_length`: the negative directional derivative of the loss."""
    total = 0.0
    for i in range(len(output_changes)):
        residual = residuals[i] - step_length * output_changes[i]
        slack = compute_signed_slack(residual, signs[i], epsilon)
        total += penalties[i] * output_changes[i] * compute_loss_derivative(residual, slack, smoothing_width)
    return total


@jit_fastmath
def _combine_rows(Z: Floats, coef: Floats) -> Floats:
    """Return coef @ Z, without reading the rows whose coefficient is zero."""
    total = np.zeros(Z.shape[1])
    for i in range(len(coef)):
        factor = coef[i]
        if factor != 0:
            row = Z[i]
            for j in range(len(total)):
                total[j] += factor * row[j]
    return total


def _evaluate_function(argument: float, function: Callable[[float], float]) -> float:
    return function(argument)


def _find_step_length(compute_slope: Callable[[float], float]) -> float:
    """Return the root of an increasing function that is negative at 0, or 1 if it has none."""
    lower = 0.0
    upper = 1.0
    while (slope := compute_slope(upper)) < 0 and upper < _MAX_STEP_LENGTH:
        lower = upper
        upper *= 4
    if not slope >= 0:
        return 1.0
    # brentq puts its first argument in a reference cycle. A closure there would keep the features alive.
    return float(brentq(_evaluate_function, lower, upper, (compute_slope,), xtol=TINY, rtol=1e-10, disp=False))


class RetainedRows(NamedTuple):
    """An importance sample of the training rows. Each penalty is divided by its row's inclusion probability."""

    features: Floats  # [φ(x), 1], followed by zeros
    penalties: Floats
    is_sampled: Mask  # whether a row's inclusion probability was below 1
    is_complete: bool


class ExactEvaluation(NamedTuple):
    """The result of a pass over all rows at the starting point."""

    negative_loss_gradient: Floats  # Σ β·[φ(x), 1]
    primal: float


class NewtonResult(NamedTuple):
    point: Floats  # [w, b]
    smoothing_width: float
    output_uncertainty: float  # an estimate of the remaining distance between f(x) and its optimal value


class NewtonSolver:
    """Minimizes ½‖w‖² + Σ penalty·smoothed slack for one output, on the retained rows."""

    def __init__(self, rows: RetainedRows, targets: Floats, signs: Floats, epsilon: float, size: int) -> None:
        """`signs` is as in `compute_signed_slack`, and `size` is the length of [w, b]."""
        self._rows = rows
        self._targets = targets
        self._signs = signs
        self._epsilon = epsilon
        self._size = size
        self._row_slices = generate_slices(len(targets), max(_VALUES_PER_TASK // size, 1))
        self._cross_product: Floats | None = None  # Σ penalty·zᵀz over the rows of `_is_accumulated`
        self._is_accumulated: Mask = np.zeros(len(targets), bool)

    def _compute_outputs(self, point: Floats) -> Floats:
        Z = self._rows.features
        return np.concatenate(map_in_threads(lambda rows: Z[rows, : self._size] @ point, self._row_slices))

    def _sum_features(self, coef: Floats) -> Floats:
        Z = self._rows.features
        partial_sums = map_in_threads(lambda rows: _combine_rows(Z[rows], coef[rows]), self._row_slices)
        return np.sum(partial_sums, axis=0)[: self._size]

    def _gather_scaled_features(self, indices: Indices) -> Floats:
        Z = self._rows.features.take(indices, axis=0)
        Z *= np.sqrt(self._rows.penalties[indices, None])
        return Z[:, : self._size]

    def _update_cross_product(self, is_quadratic: Mask) -> Floats:
        """Return Σ penalty·zᵀz over the quadratic region, updating the last result if that takes fewer rows."""
        changed_count = np.count_nonzero(is_quadratic != self._is_accumulated)
        if self._cross_product is None or changed_count >= np.count_nonzero(is_quadratic):
            self._cross_product = np.zeros((self._size, self._size), order="F")
            self._is_accumulated = np.zeros_like(is_quadratic)
        added_indices = np.flatnonzero(is_quadratic & ~self._is_accumulated)
        removed_indices = np.flatnonzero(~is_quadratic & self._is_accumulated)
        for sign, indices in (1.0, added_indices), (-1.0, removed_indices):
            for batch in generate_slices(len(indices), _HESSIAN_BATCH_ROWS):
                add_cross_product(self._gather_scaled_features(indices[batch]), self._cross_product, sign)
        self._is_accumulated = is_quadratic.copy()
        return self._cross_product

    def _compute_direction(self, gradient: Floats, is_quadratic: Mask, width: float, diagonal: Floats) -> Floats:
        """Return −(diag(diagonal) + ZᵀZ / width)⁻¹·gradient, where Z holds the scaled rows of the quadratic region."""
        indices = np.flatnonzero(is_quadratic)
        # Normalize, so that the diagonal is 1 for every component of w.
        scale = diagonal[0]
        gradient = gradient / scale
        width = width * scale
        diagonal = diagonal / scale
        if 2 * len(indices) > self._size:
            factor = factorize_hessian(self._update_cross_product(is_quadratic), 1 / width, diagonal)
            return -cho_solve((factor, True), gradient, check_finite=False)
        if not len(indices):
            return -gradient / np.append(diagonal[:-1], 1.0)
        # For few rows, use the Woodbury identity. The intercept is eliminated, as its diagonal entry may be zero.
        Z = self._gather_scaled_features(indices)
        features = Z[:, :-1]
        root_penalties = Z[:, -1]
        factor = factorize_hessian((features @ features.T).T, 1.0, np.full(len(indices), width))
        right_hand_sides = np.column_stack([features @ gradient[:-1], root_penalties])
        gradient_solution, intercept_solution = cho_solve((factor, True), right_hand_sides, check_finite=False).T
        schur_complement = root_penalties @ intercept_solution + diagonal[-1]
        intercept_step = (root_penalties @ gradient_solution - gradient[-1]) / schur_complement
        weight_step = (gradient_solution - intercept_step * intercept_solution) @ features - gradient[:-1]
        return np.append(weight_step, intercept_step)

    def _search_line(
        self, output_changes: Floats, residuals: Floats, width: float, slope: float, curvature: float
    ) -> float | None:
        """Return the step length that minimizes the objective, or None if the direction does not descend.

        `slope` and `curvature` are the directional derivatives of the terms other than the loss.
        """

        def compute_slope(step_length: float) -> float:
            loss_descent = _compute_loss_descent(
                step_length, output_changes, residuals, self._signs, self._rows.penalties, self._epsilon, width
            )
            return slope + step_length * curvature - loss_descent

        return _find_step_length(compute_slope) if compute_slope(0.0) < 0 else None

    def minimize_objective(
        self, start: Floats, width: float, exact: ExactEvaluation | None, damping: float, tol: float, deadline: float
    ) -> NewtonResult:
        """Improve the point `start`, beginning with the smoothing width `width`.

        With `exact`, a linear correction makes the gradient at `start` that of all rows. ½·damping·‖w − start‖²
        replaces the curvature of the rows outside the sample, without which the correction could move w far away.
        """
        rows = self._rows
        size = self._size
        row_count = len(rows.penalties)
        point = start.copy()
        residuals = self._targets - self._compute_outputs(start)
        initial_residuals = residuals.copy()
        # A sample may lack the rows that determine the intercept, so the intercept is regularized toward its start.
        diagonal = np.append(np.ones(size - 1), 0.0) if rows.is_complete else np.full(size, 1 + damping)
        proximal_center = np.append(start[:-1] * (1 - 1 / diagonal[0]), start[-1])
        is_quadratic = np.zeros(row_count, bool)
        dual_coef = np.zeros(row_count)
        negative_loss_gradient = np.zeros(size)
        correction = np.zeros(size)
        correction_weight = 1.0
        last_reweighting_step = -1
        reduction_count = 0
        max_reduction_count = 3 if exact is None else 2
        initial_decrement = 0.0  # the first Newton decrement at the current width

        for step in range(_MAX_STEPS):
            previous_coef = dual_coef
            dual_coef = np.empty(row_count)
            loss, smoothing_gap = _evaluate_loss(
                residuals, self._signs, rows.penalties, self._epsilon, width, dual_coef, is_quadratic
            )
            negative_loss_gradient += self._sum_features(dual_coef - previous_coef)
            if step == 0:
                initial_sampled_coef = dual_coef * rows.is_sampled
                if exact is not None and not rows.is_complete:
                    correction = exact.negative_loss_gradient - negative_loss_gradient
            if step <= last_reweighting_step and initial_sampled_coef.any():
                # The initial sampling error predicts the current one only as far as the coefficients correlate.
                projection = initial_sampled_coef @ dual_coef / (initial_sampled_coef @ initial_sampled_coef)
                correction_weight = min(max(float(projection), 0.0), 1.0)
            if exact is not None and not rows.is_complete:
                allowed_gap = tol * exact.primal
            else:
                allowed_gap = tol * (float(point[:-1] @ point[:-1]) / 2 + loss)

            regularizer_gradient = diagonal * (point - proximal_center) - correction_weight * correction
            gradient = regularizer_gradient - negative_loss_gradient
            direction = self._compute_direction(gradient, is_quadratic, width, diagonal)
            decrement = float(-gradient @ direction)
            initial_decrement = initial_decrement or decrement
            mean_slack = loss / (np.abs(dual_coef).sum() or 1.0)
            if exact is None:
                uncertainty = mean_slack * math.sqrt(size / row_count)
            else:
                uncertainty = 0.5 * np.abs(residuals - initial_residuals).mean()

            # A quadratic region narrower than the uncertainty of f would only fit sampling noise.
            can_reduce_width = rows.is_complete or (width > uncertainty and reduction_count < max_reduction_count)
            if not (smoothing_gap > 0.5 * allowed_gap and can_reduce_width):
                gradient_gap = gradient[:-1] @ gradient[:-1] + abs(gradient[-1]) * mean_slack
                is_below_noise = decrement < 3e-3 * initial_decrement and rows.is_sampled[is_quadratic].any()
                if max(gradient_gap, decrement) <= 0.02 * allowed_gap or is_below_noise:
                    break
            elif decrement < 2 * smoothing_gap:
                reduced_width = width / min(math.sqrt(smoothing_gap / (0.25 * allowed_gap)), _MAX_WIDTH_REDUCTION)
                # The first step retains the quadratic region, as if its dual coefficients were unbounded.
                gradient -= self._sum_features(dual_coef * is_quadratic * (width / reduced_width - 1))
                width = reduced_width
                reduction_count += 1
                initial_decrement = 0.0
                last_reweighting_step = step + 3
                direction = self._compute_direction(gradient, is_quadratic, width, diagonal)

            output_changes = self._compute_outputs(direction)
            step_length = self._search_line(
                output_changes, residuals, width, regularizer_gradient @ direction, direction**2 @ diagonal
            )
            if step_length is not None:
                point += step_length * direction
                residuals -= step_length * output_changes
            elif initial_decrement:  # a true Newton direction does not descend, so only rounding error remains
                break
            if time.monotonic() >= deadline:
                break
        return NewtonResult(point, width, float(uncertainty))
