"""The optimum without each of some samples, from the optimum with them (Cauwenberghs and Poggio's decremental method).

While no sample enters or leaves the free set, the free samples stay on their margins and Σβ is constant, so everything
changes linearly. With residuals g = f − y, the matrix M = [[K_FF, 1], [1ᵀ, 0]] of the free set F, and v_j = (K_Fj, 1):

    increasing β_j by 1 decreases (β_F, b) by M⁻¹v_j, and increases g_i by K_ij − v_iᵀM⁻¹v_j.

The tableau holds these rates. A sample that enters or leaves F is a pivot, which is a rank-one update of the tableau.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from gramfit.backends.base import KernelMatrix
from gramfit.linalg.lapack import factorize_pivoted_cholesky
from gramfit.qp.kkt import INFEASIBLE_SLOPE, check_optimality, get_slope_offsets
from gramfit.qp.options import SolverOptions
from gramfit.qp.problem import DualProblem
from gramfit.solvers.svm.solver import DualSolution, DualSolver
from gramfit.utils.jit import jit_fastmath, jit_inline, jit_nogil
from gramfit.utils.threads import generate_slices, map_in_threads
from gramfit.utils.typing import Floats, Indices

# A free sample this close to the span of the others, relative to the kernel's magnitude, is linearly dependent.
_RANK_TOL = 1e-12
_MAX_PIVOTS = 400
# A residual may exceed its limit by this much, so that rounding errors alone cause no pivot.
_RESIDUAL_TOL = 1e-11
_INDEX_MASK = 0xFFFF  # at least any tableau's size
_MAX_TABLEAU_SAMPLES = 6000
_MAX_BATCH_SIZE = 32
_MAX_BATCH_VALUES = 2**22
_MIN_RELIABLE_FREE_COUNT = 16  # more than rounding errors alone would leave free


def _compute_c_ordered_block(rows: KernelMatrix, columns: KernelMatrix) -> Floats:
    return columns.compute_block(rows).T


class KKTSystem:
    """The factorized matrix M of a maximal linearly independent subset of `free_indices`, which must not be empty."""

    def __init__(self, matrix: KernelMatrix, free_indices: Indices) -> None:
        self.matrix = matrix
        free_matrix = matrix.select_rows(free_indices)
        K = _compute_c_ordered_block(free_matrix, free_matrix)
        # The border of M has the kernel's magnitude. K plus a constant is singular if and only if M is.
        self._border = float(K.diagonal().max()) or 1.0
        pivots = factorize_pivoted_cholesky(K + self._border, _RANK_TOL * self._border, lower=False).pivots
        self.basis_indices: Indices = free_indices[pivots]
        self._basis_matrix = matrix.select_rows(self.basis_indices)
        M = np.pad(K[np.ix_(pivots, pivots)], (0, 1), constant_values=self._border)
        M[-1, -1] = 0
        self._lu_factors, self._lu_pivots = linalg.lu_factor(M, overwrite_a=True, check_finite=False)

    def solve(self, V: Floats) -> Floats:
        """Return M⁻¹v for each row v."""
        # SciPy's wrapper modifies the pivots during the call, and threads share them.
        return linalg.lu_solve((self._lu_factors, self._lu_pivots.copy()), V.T, check_finite=False).T

    def compute_bordered_rows(self, samples: KernelMatrix) -> Floats:
        """Return v for each sample."""
        K = _compute_c_ordered_block(samples, self._basis_matrix)
        return np.column_stack([K, np.full(len(samples), self._border)])

    def compute_inverse(self) -> Floats:
        """Return M⁻¹ without its border."""
        return self.solve(np.eye(len(self.basis_indices) + 1))[:-1, :-1]

    def compute_squared_spans(self, indices: Indices) -> Floats:
        """Return each sample's squared distance from the affine hull of the other basis samples, which must be two."""
        squared_spans = np.empty(len(self.matrix))

        def compute_chunk(chunk: slice) -> None:
            samples = self.matrix.select_rows(indices[chunk])
            V = self.compute_bordered_rows(samples)
            squared_spans[indices[chunk]] = samples.compute_diagonal() - np.einsum("ij,ij->i", V, self.solve(V))

        map_in_threads(compute_chunk, generate_slices(len(indices), 256))
        squared_spans[self.basis_indices] = 1 / self.compute_inverse().diagonal()
        return np.maximum(squared_spans[indices], 0)


class _TableauState(NamedTuple):
    """One entry for each sample of the tableau."""

    variables: Floats  # −β for a free sample, and the residual for any other
    min_values: Floats  # the range within which a variable causes no pivot
    max_values: Floats
    dual_coef: Floats
    residuals: Floats
    lower: Floats
    upper: Floats


@jit_fastmath
def _apply_step(
    variables: Floats, rates: Floats, min_values: Floats, max_values: Floats, step: float, max_steps: Floats
) -> int:
    """Add step·rates to the variables, and return which reaches a limit next. `max_steps` receives all distances."""
    min_key = np.int64(2**63 - 1)
    for j in range(len(variables)):
        variables[j] += step * rates[j]
        distance = max_values[j] - variables[j] if rates[j] > 0 else variables[j] - min_values[j]
        max_steps[j] = (max(distance, 0.0) + 1e-200) / (abs(rates[j]) + 1e-250)
        # Positive floats order like their bits, so the low bits can carry the index through a vectorized minimum.
        min_key = min(min_key, np.float64(max_steps[j]).view(np.int64) & ~np.int64(_INDEX_MASK) | j)
    return int(min_key & _INDEX_MASK)


@jit_fastmath
def _subtract_multiple(out: Floats, factor: float, row: Floats) -> None:
    for j in range(len(out)):
        out[j] -= factor * row[j]


@jit_inline
def _get_residual_range(coef: float, lower: float, upper: float, epsilon: float) -> tuple[float, float]:
    up_offset, down_offset = get_slope_offsets(coef, lower, upper, epsilon)
    return -up_offset - _RESIDUAL_TOL, -down_offset + _RESIDUAL_TOL


@jit_nogil
def _compute_residual_ranges(
    dual_coef: Floats, lower: Floats, upper: Floats, epsilon: float, min_values: Floats, max_values: Floats
) -> None:
    for j in range(len(dual_coef)):
        min_values[j], max_values[j] = _get_residual_range(dual_coef[j], lower[j], upper[j], epsilon)


@jit_nogil
def _follow_path(
    T: Floats,
    state: _TableauState,
    basis_size: int,
    epsilon: float,
    forced: int,
    rates: Floats,
    distance: float,
    U: Floats,
) -> None:
    """Change one coefficient by `distance` along `rates`, and pivot wherever a sample enters or leaves the free set.

    Initially the first `basis_size` samples are free. `forced` is the coefficient's index in T, or -1 if it has none.
    After k pivots the tableau is T − Σ U[t]·U[t]ᵀ/pivots[t], except on its diagonal.
    """
    variables, min_values, max_values, dual_coef, residuals, lower, upper = state
    is_free = np.empty(len(variables), np.bool_)
    for j in range(len(variables)):
        is_free[j] = j < basis_size
    pivots = np.empty(len(U))
    max_steps = np.empty(len(variables))
    free_count = basis_size
    step = 0.0
    for pivot_index in range(len(U)):
        if forced >= 0 and not is_free[forced]:
            min_values[forced] = -INFEASIBLE_SLOPE
            max_values[forced] = INFEASIBLE_SLOPE
        j = _apply_step(variables, rates, min_values, max_values, step, max_steps)
        step = max_steps[j]
        if forced >= 0 and is_free[forced]:
            j = forced
            step = 0.0
        if step >= distance:
            _apply_step(variables, rates, min_values, max_values, distance, max_steps)
            break

        u = U[pivot_index]
        for t in range(len(u)):
            u[t] = T[j, t]
        for earlier in range(pivot_index):
            _subtract_multiple(u, U[earlier, j] / pivots[earlier], U[earlier])
        free_count_change = -1 if is_free[j] else 1
        has_pivoted = is_free[j] != (j < basis_size)
        pivot = u[j] + 2 * free_count_change if has_pivoted else u[j]
        pivots[pivot_index] = pivot
        free_count += free_count_change
        if not (free_count and free_count_change * pivot > 0):
            break  # the intercept is undetermined, or the sample is linearly dependent on the free ones

        is_increasing = rates[j] > 0
        _apply_step(variables, rates, min_values, max_values, step, max_steps)
        distance -= step
        step = 0.0
        if is_free[j]:
            if j != forced:
                dual_coef[j] = -(max_values[j] if is_increasing else min_values[j])
            variables[j] = residuals[j]
            min_values[j], max_values[j] = _get_residual_range(dual_coef[j], lower[j], upper[j], epsilon)
        else:
            is_positive = dual_coef[j] > 0 if is_increasing else dual_coef[j] >= 0  # an increasing residual lowers β
            residuals[j] = variables[j]
            variables[j] = -dual_coef[j]
            min_values[j] = -upper[j] if is_positive else -min(upper[j], 0.0)
            max_values[j] = -max(lower[j], 0.0) if is_positive else -lower[j]
        is_free[j] = not is_free[j]
        u[j] = pivot - free_count_change
        _subtract_multiple(rates, rates[j] / pivot, u)
    for j in range(len(variables)):
        if is_free[j]:
            dual_coef[j] = -variables[j]


class Tableau:
    """The rates among at most `max_size` samples: the basis, and then those closest to becoming free."""

    def __init__(
        self, system: KKTSystem, problem: DualProblem, dual_coef: Floats, residuals: Floats, max_size: int
    ) -> None:
        basis = system.basis_indices
        min_values, max_values = np.empty((2, len(dual_coef)))
        _compute_residual_ranges(dual_coef, problem.lower, problem.upper, problem.epsilon, min_values, max_values)
        residuals = np.clip(residuals, min_values + _RESIDUAL_TOL, max_values - _RESIDUAL_TOL)
        distances = np.minimum(residuals - min_values, max_values - residuals)
        distances[basis] = np.arange(-len(basis), 0)  # the basis comes first, in its order
        variables = residuals.copy()
        variables[basis] = -dual_coef[basis]
        is_positive = dual_coef[basis] > 0
        min_values[basis] = np.where(is_positive, -problem.upper[basis], 0.0)
        max_values[basis] = np.where(is_positive, 0.0, -problem.lower[basis])
        state = _TableauState(variables, min_values, max_values, dual_coef, residuals, problem.lower, problem.upper)

        self.indices: Indices = distances.argsort()[:max_size]
        self._system = system
        self._epsilon = problem.epsilon
        self._matrix = system.matrix.select_rows(self.indices)
        self._state = _TableauState(*[values[self.indices] for values in state])
        self._positions = np.full(len(dual_coef), -1)  # of each sample in `indices`
        self._positions[self.indices] = np.arange(len(self.indices))
        self._solutions = self._solve_bordered_rows()
        self._rates = self._compute_all_rates()

    def _solve_bordered_rows(self) -> Floats:
        """Return M⁻¹v for each sample of the tableau."""
        system = self._system
        solutions = np.empty((len(self.indices), len(system.basis_indices) + 1))

        def solve_chunk(chunk: slice) -> None:
            solutions[chunk] = system.solve(system.compute_bordered_rows(self._matrix.select_rows(chunk)))

        map_in_threads(solve_chunk, generate_slices(len(self.indices), 256))
        return solutions

    def _compute_all_rates(self) -> Floats:
        basis_size = len(self._system.basis_indices)
        other_indices = self.indices[basis_size:]
        rates = np.empty((len(self.indices), len(self.indices)))

        def compute_chunk(chunk: slice) -> None:
            rates[basis_size:][chunk] = self._compute_rates(other_indices[chunk])

        map_in_threads(compute_chunk, generate_slices(len(other_indices), 128))
        rates[:basis_size, :basis_size] = -self._system.compute_inverse()
        rates[:basis_size, basis_size:] = self._solutions[basis_size:, :basis_size].T
        return rates

    def _compute_rates(self, forced_indices: Indices) -> Floats:
        """Return the derivatives of the variables with respect to each forced coefficient."""
        system = self._system
        basis_size = len(system.basis_indices)
        forced = system.matrix.select_rows(forced_indices)
        V = system.compute_bordered_rows(forced)
        rates = _compute_c_ordered_block(forced, self._matrix) - V @ self._solutions.T
        rates[:, :basis_size] = system.solve(V)[:, :basis_size]
        return rates

    def compute_new_coefficients(self, forced_indices: Indices, changes: Floats) -> Floats:
        """Return, for each forced change, the coefficients of `indices` afterward, except for the forced one.

        The caller must check them: samples outside the tableau are ignored, and a path may stop early.
        """
        basis_size = len(self._system.basis_indices)
        dual_coefs = np.empty((len(forced_indices), len(self.indices)))
        scratch = np.empty((_MAX_PIVOTS, len(self.indices)))
        all_rates = self._compute_rates(forced_indices) * np.sign(changes)[:, None]
        for row, forced in enumerate(self._positions[forced_indices]):
            state = _TableauState(*[values.copy() for values in self._state])
            distance = abs(changes[row])
            _follow_path(self._rates, state, basis_size, self._epsilon, forced, all_rates[row], distance, scratch)
            dual_coefs[row] = state.dual_coef
        return dual_coefs


def _create_tableau(
    matrix: KernelMatrix, problem: DualProblem, optimum: DualSolution, memory_budget: int
) -> Tableau | None:
    free_indices = problem.find_free_indices(optimum.dual_coef)
    max_size = min(_MAX_TABLEAU_SAMPLES, math.isqrt(memory_budget // 40))
    if not 1 < len(free_indices) <= max_size:
        return None
    residuals = optimum.outputs + optimum.intercept - problem.y
    return Tableau(KKTSystem(matrix, free_indices), problem, optimum.dual_coef, residuals, max_size)


def _compute_outputs(matrix: KernelMatrix, optimum: DualSolution, dual_coefs: Floats) -> Floats:
    """Return Kβ for each row of `dual_coefs`. They change mostly the same coefficients, so one product serves all."""
    changes = dual_coefs - optimum.dual_coef
    changed_indices = np.flatnonzero(changes.any(axis=0))
    increments = matrix.compute_product(matrix.select_rows(changed_indices), changes[:, changed_indices].T)
    return increments.T + optimum.outputs


def _scale_sample_bounds(problem: DualProblem, index: int, factor: float) -> DualProblem:
    lower = problem.lower.copy()
    upper = problem.upper.copy()
    lower[index] *= factor
    upper[index] *= factor
    return replace(problem, lower=lower, upper=upper)


def _finish_refit(
    solver: DualSolver, problem: DualProblem, index: int, dual_coef: Floats, outputs: Floats, tol: float
) -> tuple[float, float]:
    """Return f at sample `index` and the KKT violation, after solving `problem` further if `dual_coef` needs it."""
    kkt = check_optimality(problem, dual_coef, outputs)
    if kkt.free_count < _MIN_RELIABLE_FREE_COUNT:
        kkt = check_optimality(problem, problem.snap_to_bounds(dual_coef), outputs)
    if kkt.violation <= tol:
        return outputs[index] + kkt.intercept, kkt.violation
    solution = solver.solve(problem, tol, problem.snap_to_bounds(problem.make_feasible(dual_coef)))
    return solution.outputs[index] + solution.intercept, solution.certificate.violation


def solve_leave_one_out(
    matrix: KernelMatrix,
    problem: DualProblem,
    optimum: DualSolution,
    sample_indices: Indices,
    retained_fractions: Floats,
    tol: float,
    options: SolverOptions,
    on_progress: Callable[[float], object],
) -> tuple[Floats, float]:
    """Return f at each sample after its bounds are multiplied by its retained fraction, and the largest violation.

    Each refit follows the optimum through a tableau, and is then checked on all samples in float64. If the check fails,
    the solver continues from there. `optimum.outputs` must be exact.
    """
    if not len(sample_indices):
        return np.empty(0), 0.0
    tableau = _create_tableau(matrix, problem, optimum, options.memory_budget)
    final_coef = np.clip(
        optimum.dual_coef[sample_indices],
        retained_fractions * problem.lower[sample_indices],
        retained_fractions * problem.upper[sample_indices],
    )

    def solve_batch(batch: slice, memory_budget: int) -> list[tuple[float, float]]:
        indices = sample_indices[batch]
        dual_coefs = np.tile(optimum.dual_coef, (len(indices), 1))
        if tableau is not None:
            changes = final_coef[batch] - optimum.dual_coef[indices]
            dual_coefs[:, tableau.indices] = tableau.compute_new_coefficients(indices, changes)
        dual_coefs[np.arange(len(indices)), indices] = final_coef[batch]
        np.copyto(dual_coefs, optimum.dual_coef, where=~np.isfinite(dual_coefs))
        all_outputs = _compute_outputs(matrix, optimum, dual_coefs)
        solver = DualSolver(matrix, replace(options, memory_budget=memory_budget))
        refits = zip(indices, retained_fractions[batch], dual_coefs, all_outputs, strict=True)
        results = [
            _finish_refit(solver, _scale_sample_bounds(problem, index, fraction), index, dual_coef, outputs, tol)
            for index, fraction, dual_coef, outputs in refits
        ]
        on_progress(len(indices))
        return results

    batches = generate_slices(len(sample_indices), max(min(_MAX_BATCH_SIZE, _MAX_BATCH_VALUES // len(matrix)), 1))
    # The other half of the budget is for the tableau.
    values, violations = np.concatenate(matrix.backend.map_problems(solve_batch, batches, options.memory_budget // 2)).T
    return values, float(violations.max())
