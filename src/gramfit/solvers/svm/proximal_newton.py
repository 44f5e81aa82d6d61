"""The second-order method, for problems on which SMO converges slowly: large C, unscaled features, low rank.

It is the proximal point method on the dual. In the primal, each proximal problem is an SVM with a Huber-smoothed
hinge loss, which semismooth Newton solves in a few steps whatever the conditioning. With residuals r = y − f,

    β = clip(soft_threshold(proximal_center + σ·r, σ·ε), lower, upper),

so the coefficients reach zero and their bounds exactly. The proximal center then moves to β, and σ grows.
The weight vector w has two representations: explicit features, or Σ a_j φ(x_j).
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from scipy import linalg

from gramfit.backends.base import KernelMatrix
from gramfit.linalg.lapack import compute_stacked_r_factor, retry_with_jitter
from gramfit.qp.kkt import KKTResult, check_optimality
from gramfit.qp.options import SolverOptions, SolverProgress
from gramfit.qp.problem import DualProblem
from gramfit.utils.jit import jit_fastmath, jit_inline, jit_nogil
from gramfit.utils.threads import generate_slices, map_in_threads
from gramfit.utils.typing import Floats, Indices, Mask, Matrix

_RELATIVE_JITTERS = 10.0 ** np.arange(-15, 1)
# The proximal center moves once the Newton decrement is below this fraction of the proximal term.
_INNER_RELATIVE_TOL = 0.01
_MAX_STEPS = 1000
# Steps allowed once the proximal center moves by less than `tol`. Any further progress would be rounding noise.
_MAX_FINAL_STEPS = 40
_MAX_LINE_SEARCH_STEPS = 100


class NewtonDirection(NamedTuple):
    """A change d of w, together with a change of each sign group's intercept."""

    weights: Floats  # d
    outputs: Floats  # Φd
    decision_values: Floats  # Φd plus the change of the intercept
    squared_norm: float  # d·d
    decrement: float  # minus the objective's directional derivative


class QuadraticRegion(NamedTuple):
    """The samples on the quadratic piece of the smoothed loss. Their β changes by −σ_i·Δf_i."""

    indices: Indices
    sigma: Floats
    sign_groups: Indices  # of all samples
    sum_excess: Floats  # by how much each sign group's Σβ exceeds its constraint

    def get_group_indicators(self) -> Floats:
        """Return sign groups × samples of the region, with 1 where the sample is in that group."""
        return (self.sign_groups[self.indices] == np.arange(len(self.sum_excess))[:, None]).astype(np.float64)

    def create_direction(
        self, weights: Floats, outputs: Floats, intercepts: Floats, squared_norm: float
    ) -> NewtonDirection:
        decision_values = outputs + (intercepts[0] if len(intercepts) == 1 else intercepts[self.sign_groups])
        # For a Newton step the decrement equals the curvature, a sum of squares in which nothing cancels.
        decrement = squared_norm + float(self.sigma @ decision_values[self.indices] ** 2)
        return NewtonDirection(weights, outputs, decision_values, squared_norm, decrement)


class NewtonSpace(ABC):
    weights: Floats  # w, in this space's representation
    outputs: Floats  # Φw
    initial_sigma: float  # small enough that the first proximal problem is easy
    max_sigma = math.inf  # the largest σ that float64 can handle
    max_quadratic_count = math.inf

    @abstractmethod
    def compute_direction(self, dual_coef: Floats, region: QuadraticRegion) -> NewtonDirection:
        """Return the Newton step toward w = Φᵀβ and the equality constraints."""

    @abstractmethod
    def check_optimality(self, problem: DualProblem, dual_coef: Floats) -> KKTResult:
        """Check the model that would be returned now."""

    def apply_step(self, direction: NewtonDirection, step_size: float) -> None:
        self.weights = self.weights + step_size * direction.weights
        self.outputs = self.outputs + step_size * direction.outputs


class FeatureSpace(NewtonSpace):
    """A step costs at most O(n·d²), and does not depend on the units of the features."""

    def __init__(self, features: Matrix) -> None:
        sample_count, feature_count = features.shape
        self._features = features
        self._transposed = features.T
        self.weights = np.zeros(feature_count)
        self.outputs = np.zeros(sample_count)
        values = features.ravel() if isinstance(features, np.ndarray) else features.data
        self.initial_sigma = 10 / (float(values @ values) / sample_count or 1.0)

    def compute_direction(self, dual_coef: Floats, region: QuadraticRegion) -> NewtonDirection:
        # Centering each sign group's samples at their σ-weighted mean m eliminates the intercepts from the system:
        # (I + Φ̃ᵀσΦ̃) d = Φᵀβ − w − Σ m·sum_excess
        features = self._features[region.indices]
        group_sigma = region.get_group_indicators() * region.sigma
        sigma_sums = group_sigma.sum(axis=1)
        means = group_sigma @ features / sigma_sums[:, None]
        negative_gradient = self._transposed @ dual_coef - self.weights - region.sum_excess @ means
        R = _factorize_hessian(features, means, region.sign_groups[region.indices], np.sqrt(region.sigma))
        d = linalg.cho_solve((R, False), negative_gradient, check_finite=False)
        return region.create_direction(d, self._features @ d, region.sum_excess / sigma_sums - means @ d, d @ d)

    @np.errstate(over="ignore", invalid="ignore")
    def check_optimality(self, problem: DualProblem, dual_coef: Floats, outputs: Floats | None = None) -> KKTResult:
        w = self.weights
        implied_weights = self._transposed @ dual_coef
        if outputs is None:
            outputs = self._features @ w
        kkt = check_optimality(problem, dual_coef, outputs, (float(w @ w), float(implied_weights @ implied_weights)))
        # w = Φᵀβ is a KKT condition too. Its violation adds ½‖w − Φᵀβ‖² to the objective.
        difference = w - implied_weights
        objective_scale = max(2 * abs(kkt.primal_objective), kkt.squared_weight_norm, 1e-300)
        stationarity_violation = float(np.sqrt(difference @ difference / objective_scale))
        return kkt._replace(violation=max(kkt.violation, stationarity_violation))


def _factorize_hessian(features: Matrix, means: Floats, sign_groups: Indices, sqrt_sigma: Floats) -> Floats:
    """Return the upper triangular R with RᵀR = I + Φ̃ᵀσΦ̃."""
    feature_count = means.shape[1]

    def compute_scaled_rows(chunk: slice) -> Floats:
        rows = features[chunk] if isinstance(features, np.ndarray) else features[chunk].toarray()
        return (rows - (means if len(means) == 1 else means[sign_groups[chunk]])) * sqrt_sigma[chunk, None]

    def compute_cross_product(chunk: slice) -> Floats:
        A = compute_scaled_rows(chunk)
        return A.T @ A

    chunks = generate_slices(len(sqrt_sigma), max(1024, 2**17 // feature_count))
    hessian = np.eye(feature_count)
    for batch in generate_slices(len(chunks), 4):
        hessian += sum(map_in_threads(compute_cross_product, chunks[batch]))
    R, info = linalg.lapack.dpotrf(hessian)
    if info or (R.diagonal() ** 2 < 1e-11 * hessian.diagonal()).any():
        # Forming the cross product of nearly dependent columns lost too many digits.
        return compute_stacked_r_factor(np.eye(feature_count), map(compute_scaled_rows, chunks))
    return R


class KernelSpace(NewtonSpace):
    """A step factorizes the kernel matrix of the quadratic region."""

    def __init__(self, matrix: KernelMatrix, dual_coef: Floats, outputs: Floats, max_quadratic_count: int) -> None:
        self._matrix = matrix
        self.weights = dual_coef
        self.outputs = outputs
        self.initial_sigma = 1e3 / matrix.scale.mean_diagonal
        self.max_sigma = 1e13 / matrix.scale.mean_diagonal
        self.max_quadratic_count = max_quadratic_count
        self._last_dual_coef = dual_coef
        self._last_dual_outputs = outputs

    def _compute_dual_outputs(self, dual_coef: Floats) -> Floats:
        """Return Kβ, by an incremental update of the previous result."""
        increments = self._matrix.compute_matvec(dual_coef - self._last_dual_coef)
        self._last_dual_outputs = self._last_dual_outputs + increments
        self._last_dual_coef = dual_coef
        return self._last_dual_outputs

    def compute_direction(self, dual_coef: Floats, region: QuadraticRegion) -> NewtonDirection:
        # With u the change of β in the region: (K + 1/σ) u + Δb = −K(β − a), and in each sign group Σu = −sum_excess
        outputs = self._compute_dual_outputs(dual_coef) - self.outputs
        indicators = region.get_group_indicators()
        region_matrix = self._matrix.select_rows(region.indices)
        factor = retry_with_jitter(
            lambda jitter: self._matrix.backend.factorize_cholesky(region_matrix, 1 / region.sigma, np.float64, jitter),
            _RELATIVE_JITTERS,
        )
        solutions = factor.solve(np.vstack([outputs[region.indices], indicators]).T)
        output_solution = solutions[:, 0]
        indicator_solutions = solutions[:, 1:]
        intercepts = np.linalg.solve(indicators @ indicator_solutions, region.sum_excess - indicators @ output_solution)
        u = -output_solution - indicator_solutions @ intercepts
        outputs += self._matrix.compute_product(region_matrix, u)
        d = dual_coef - self.weights
        d[region.indices] += u
        return region.create_direction(d, outputs, intercepts, max(float(d @ outputs), 0.0))

    def check_optimality(self, problem: DualProblem, dual_coef: Floats) -> KKTResult:
        return check_optimality(problem, dual_coef, self._compute_dual_outputs(dual_coef))


class _SmoothedLoss(NamedTuple):
    """The terms of the formula for β, for each sample."""

    arguments: Floats  # proximal_center + σ·r
    thresholds: Floats  # σ·ε
    lower: Floats
    upper: Floats
    sigma: Floats


@jit_inline
def _apply_proximal_operator(argument: float, threshold: float, lower: float, upper: float) -> tuple[float, bool]:
    """Return a coefficient, and whether it is in the quadratic region, where it follows the residual."""
    shrunk = argument - min(max(argument, -threshold), threshold)
    return min(max(shrunk, lower), upper), (lower < shrunk) & (shrunk < upper) & (abs(argument) >= threshold)


@jit_nogil
def _compute_coefficients(loss: _SmoothedLoss, dual_coef: Floats, is_quadratic: Mask) -> None:
    arguments, thresholds, lower, upper, _ = loss
    for i in range(len(arguments)):
        dual_coef[i], is_quadratic[i] = _apply_proximal_operator(arguments[i], thresholds[i], lower[i], upper[i])


@jit_fastmath
def _compute_loss_derivatives(
    loss: _SmoothedLoss, dual_coef: Floats, changes: Floats, step_size: float
) -> tuple[float, float]:
    """Return the increase of the loss's slope after `step_size` times `changes` of f, and its curvature there."""
    arguments, thresholds, lower, upper, sigma = loss
    slope_increase = curvature = 0.0
    for i in range(len(arguments)):
        argument = arguments[i] - step_size * sigma[i] * changes[i]
        coef, is_quadratic = _apply_proximal_operator(argument, thresholds[i], lower[i], upper[i])
        slope_increase += (dual_coef[i] - coef) * changes[i]
        curvature += sigma[i] * changes[i] * changes[i] if is_quadratic else 0.0
    return slope_increase, curvature


def _find_step_size(direction: NewtonDirection, loss: _SmoothedLoss, dual_coef: Floats) -> float:
    """Return the minimum along the line, by safeguarded Newton iteration on its piecewise linear slope."""
    min_step = 0.0
    max_step = math.inf
    step_size = 1.0
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        slope_increase, curvature = _compute_loss_derivatives(loss, dual_coef, direction.decision_values, step_size)
        slope = slope_increase + step_size * direction.squared_norm - direction.decrement
        curvature += direction.squared_norm
        if slope < 0:
            min_step = step_size
        else:
            max_step = step_size
        if abs(slope) <= 1e-3 * direction.decrement or max_step - min_step <= 1e-9 * min_step:
            break
        step_size = step_size - slope / curvature if curvature > 0 else math.inf
        if min_step < step_size < max_step:
            continue
        if max_step == math.inf:
            step_size = 4 * min_step
        elif min_step:
            step_size = (min_step * max_step) ** 0.5
        else:
            step_size = max_step / 4
    return step_size


class _ProximalProblem:
    """The current proximal problem, and the coefficients that the current residuals imply in it."""

    def __init__(
        self, problem: DualProblem, space: NewtonSpace, center: Floats, intercept: float, epsilon: float
    ) -> None:
        self._problem = problem
        self._group_indices = problem.get_sign_groups()
        self._equality_rhs = np.array(problem.equality_rhs)
        self.sign_groups = np.zeros(len(problem.y), np.intp)
        if len(problem.equality_rhs) == 2:
            self.sign_groups[problem.lower < 0] = 1
        # σ is proportional to the bounds, so that a sample of weight 3 behaves like three samples.
        widths = problem.upper - problem.lower
        self._relative_sigma = np.maximum(widths / widths.mean(), 1e-100)
        # At this σ, the quadratic region is as wide as the range of the targets.
        natural_sigma = float(widths.mean()) / (float(np.ptp(problem.y)) / 2 or 1.0)
        self._sigma = min(natural_sigma, space.initial_sigma)
        self._max_sigma = min(1e8 * natural_sigma, space.max_sigma)
        self.center = center
        self._residuals = problem.y - space.outputs - intercept - np.where(self.sign_groups, -epsilon, epsilon)
        self._update_coefficients()

    def _update_coefficients(self) -> None:
        problem = self._problem
        sigma = self._sigma * self._relative_sigma
        arguments = self.center + sigma * self._residuals
        self.loss = _SmoothedLoss(arguments, sigma * problem.epsilon, problem.lower, problem.upper, sigma)
        self.dual_coef: Floats = np.empty(len(sigma))
        self.is_quadratic = np.empty(len(sigma), bool)
        _compute_coefficients(self.loss, self.dual_coef, self.is_quadratic)

    def apply_step(self, direction: NewtonDirection, step_size: float) -> None:
        self._residuals -= step_size * direction.decision_values
        self._update_coefficients()

    def move_center(self, sigma_growth: float) -> None:
        self.center = self.dual_coef
        self._sigma = min(self._sigma * sigma_growth, self._max_sigma)
        self._update_coefficients()

    def compute_sum_excess(self) -> Floats:
        return np.array([self.dual_coef[group].sum() for group in self._group_indices]) - self._equality_rhs

    def find_quadratic_indices(self) -> Indices:
        """A sign group with no sample in the region would have an undetermined intercept, so it gets the nearest."""
        problem = self._problem
        indices = self.is_quadratic.nonzero()[0]
        for group in np.flatnonzero(np.bincount(self.sign_groups[indices], minlength=len(self._equality_rhs)) == 0):
            is_movable = (self.sign_groups == group) & (problem.lower < problem.upper)
            distances = np.where(is_movable, np.abs(np.abs(self._residuals) - problem.epsilon), np.inf)
            indices = np.append(indices, distances.argmin())
        return indices


def _get_sigma_growth(inner_step_count: int) -> float:
    """σ grows faster after a proximal problem that was easy."""
    if inner_step_count <= 3:
        return 10
    return 3 if inner_step_count <= 10 else 1.5


@np.errstate(over="ignore", invalid="ignore")  # beyond float64's precision steps may diverge, which the check reports
def run_proximal_newton(
    space: NewtonSpace,
    problem: DualProblem,
    initial_coef: Floats,
    initial_intercept: float,
    initial_epsilon: float,
    tol: float,
    options: SolverOptions,
    progress: SolverProgress,
) -> Floats:
    """Return the best feasible coefficients that were found, and leave their w in `space`.

    `initial_intercept` is the mean of the sign groups' intercepts, and `initial_epsilon` is half their difference.
    """
    proximal = _ProximalProblem(problem, space, initial_coef, initial_intercept, initial_epsilon)
    inner_step_count = final_step_count = 0
    for _ in range(_MAX_STEPS):
        indices = proximal.find_quadratic_indices()
        is_too_large = len(indices) > space.max_quadratic_count
        if progress.get_reached_limit(options) or is_too_large or final_step_count > _MAX_FINAL_STEPS:
            break
        sigma = proximal.loss.sigma
        region = QuadraticRegion(indices, sigma[indices], proximal.sign_groups, proximal.compute_sum_excess())
        direction = space.compute_direction(proximal.dual_coef, region)
        if not math.isfinite(direction.decrement):
            break
        step_size = _find_step_size(direction, proximal.loss, proximal.dual_coef)
        was_quadratic = proximal.is_quadratic
        space.apply_step(direction, step_size)
        proximal.apply_step(direction, step_size)
        progress.step_count += 1
        inner_step_count += 1

        dual_coef = proximal.dual_coef
        violations = np.abs(dual_coef - proximal.center) / sigma  # exact once this proximal problem is solved
        max_violation = float(violations.max())
        is_within_tol = max_violation < 0.3 * tol
        if is_within_tol:
            final_step_count += 1
        # The objective is piecewise quadratic, so a full step that stays on one piece reaches its minimum.
        is_solved = np.array_equal(was_quadratic, proximal.is_quadratic) and (abs(step_size - 1) < 0.1 or is_within_tol)
        if is_solved and np.abs(proximal.compute_sum_excess()).max() <= 1e-11 * np.abs(dual_coef).sum():
            kkt = space.check_optimality(problem, dual_coef)
            if kkt.violation < 0.8 * tol and (kkt.has_small_gap or final_step_count > _MAX_FINAL_STEPS // 4):
                return problem.snap_to_bounds(dual_coef)
        if is_solved or (
            not is_within_tol and direction.decrement <= _INNER_RELATIVE_TOL * (violations * violations) @ sigma
        ):
            progress.report_violation(max_violation)
            proximal.move_center(1 if is_within_tol else _get_sigma_growth(inner_step_count))
            inner_step_count = 0
    is_usable = final_step_count > 0 and np.isfinite(proximal.dual_coef).all()
    return problem.make_feasible(proximal.dual_coef if is_usable else proximal.center)
