"""The dual solver: it runs the method that is expected to be cheapest, until the float64 KKT check passes.

SMO is the fastest method on most problems and the slowest on a few, which cannot be identified in advance.
So SMO runs until it has spent what Newton's method would cost, and then Newton's method takes over.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gramfit.backends.base import Decomposition, KernelMatrix, OutputEstimate, RowLayout
from gramfit.backends.cholesky import compute_low_rank_factor
from gramfit.kernels import Polynomial
from gramfit.kernels.standard import compute_centered_features, count_centered_features
from gramfit.linalg.lapack import compute_principal_axes
from gramfit.qp.kkt import KKTResult, check_optimality
from gramfit.qp.options import LimitName, SolverOptions, SolverProgress
from gramfit.qp.problem import DualProblem, get_free_mask
from gramfit.qp.tasks import DecompositionTask
from gramfit.solvers.certificate import Certificate
from gramfit.solvers.svm.proximal_newton import FeatureSpace, KernelSpace, NewtonSpace, run_proximal_newton
from gramfit.utils.typing import Floats, FloatType, Indices

# Limits on the size of Newton's linear systems.
_MAX_EXPLICIT_FEATURES = 3000
_MIN_LOW_RANK = 128
_MAX_LOW_RANK = 1024
_MAX_QUADRATIC_SAMPLES = 8192
# A well-conditioned problem takes a few SMO steps for each sample. This many indicate slow convergence.
_SLOW_STEPS_PER_SAMPLE = 30
# Above this C·k(x, x), the float32 rounding error in Kβ is far larger than the usual `tol`.
_MAX_FLOAT32_TERM = 2e4
# A problem this small gains nothing from float32, and in float64 a worked example keeps its round numbers.
_MAX_FLOAT64_ONLY_SAMPLES = 32
# Work before the first check for a stall: about two seconds, or fifty times the whole kernel matrix.
_MIN_STALL_FLOPS = 2e11
_STALL_MATRIX_EVALUATIONS = 50
# The violation must fall to this fraction to count as progress.
_PROGRESS_RATIO = 0.7
_MAX_STALLED_FLOAT32_PASSES = 5
_MAX_STALLED_FLOAT64_PASSES = 30
# The expected numbers of Newton steps, whose cost SMO may spend first.
_FEATURE_NEWTON_STEPS = 30
_KERNEL_NEWTON_STEPS = 35
_NEWTON_STEP_FLOPS = 1e7  # the Python overhead
# Above this C·k(x, x), polynomial features are treated as nearly collinear.
_MIN_COLLINEAR_TERM = 1e15

type _StopRule = Callable[[int], bool]


class DualSolution(NamedTuple):
    dual_coef: Floats
    intercept: float  # for the kernel as `KernelMatrix` evaluates it, which may be centered
    primal_weights: Floats | None  # w itself, if it is more accurate than Σ β_j φ(x_j)
    step_count: int
    certificate: Certificate
    # f − intercept for every sample. Where β = 0 and the sample is far from the margin, it may have float32 precision.
    outputs: Floats
    squared_weight_norm: float  # ‖w‖²
    epsilon: float  # with two sign groups, half the difference of their intercepts
    upper_bound: float = math.inf  # on |β| for a sample of weight 1; the formulation sets it


class WarmStart(NamedTuple):
    dual_coef: Floats
    upper_bound: float  # under which `dual_coef` was found, for a sample of weight 1


def create_certificate(kkt: KKTResult, tol: float, reached_limit: LimitName | None, *, is_convex: bool) -> Certificate:
    """A solution that is not within `tol`, and has reached no limit, has stalled."""
    is_converged = kkt.violation <= tol
    reason = "converged" if is_converged else reached_limit or "stall"
    return Certificate(is_converged, kkt.violation, kkt.primal_objective, kkt.dual_objective, is_convex, reason)


class _Iterate(NamedTuple):
    dual_coef: Floats
    outputs: Floats
    kkt: KKTResult
    primal_weights: Floats | None = None
    has_exact_outputs: bool = True  # whether every output is Kβ in float64


class _FeatureMap(NamedTuple):
    """An explicit feature map that Newton's method can afford."""

    kernel: Polynomial
    layout: RowLayout
    indices: Indices
    feature_count: int


def _find_feature_map(matrix: KernelMatrix, memory_budget: int) -> _FeatureMap | None:
    kernel = matrix.kernel
    if not (isinstance(kernel, Polynomial) and kernel.degree) or (samples := matrix.get_layout()) is None:
        return None
    layout, indices = samples
    feature_count = count_centered_features(kernel, len(layout.center))
    required_bytes = 8 * 6 * feature_count**2
    if kernel.degree > 1:  # linear features are the samples themselves; computing others takes four times their size
        required_bytes += 8 * 4 * feature_count * len(matrix)
    if feature_count > _MAX_EXPLICIT_FEATURES or required_bytes > max(memory_budget, 2**24):
        return None
    return _FeatureMap(kernel, layout, indices, feature_count)


def _refine_outputs(matrix: KernelMatrix, problem: DualProblem, dual_coef: Floats, estimate: OutputEstimate) -> Floats:
    """Return the estimated outputs, with float64 values wherever their error could affect the KKT check.

    A sample with β = 0 that is far from the margin adds nothing to the violation, the intercept or either objective.
    If the error bound proves that of a sample, it needs no float64 value.
    """
    outputs, error_bounds = estimate
    support = dual_coef.nonzero()[0]
    support_matrix = matrix.select_rows(support)
    outputs[support] = support_matrix.compute_product(support_matrix, dual_coef[support])
    gradient = outputs - problem.y
    needs_float64 = dual_coef == 0
    is_free = get_free_mask(dual_coef, problem.lower, problem.upper)
    if is_free.any():
        free_slopes = gradient[is_free] + problem.epsilon * np.sign(dual_coef[is_free])
        may_increase = (problem.upper > 0) & (gradient + problem.epsilon - error_bounds <= free_slopes.max())
        may_decrease = (problem.lower < 0) & (gradient - problem.epsilon + error_bounds >= free_slopes.min())
        needs_float64 &= may_increase | may_decrease
    indices = needs_float64.nonzero()[0]
    outputs[indices] = matrix.select_rows(indices).compute_product(support_matrix, dual_coef[support])
    return outputs


class _Optimization:
    """One problem's best iterate so far, and the methods that improve it."""

    def __init__(
        self, solver: DualSolver, problem: DualProblem, tol: float, options: SolverOptions, initial_coef: Floats | None
    ) -> None:
        matrix = solver.matrix
        self.solver = solver
        self.matrix = matrix
        self.problem = problem
        self.tol = tol
        self.options = options
        self.progress = solver.progress
        # Of earlier problems on the same solver.
        self._initial_step_count = self.progress.step_count
        self._initial_flop_count = self.progress.flop_count

        zeros = np.zeros(len(matrix))
        self.iterate = _Iterate(zeros, zeros, check_optimality(problem, zeros, zeros))
        if initial_coef is not None:
            self.iterate = self._evaluate_coefficients(initial_coef)
        typical_term = matrix.scale.mean_diagonal * float((problem.upper - problem.lower).sum()) / len(matrix)
        allows_float32 = (
            typical_term <= _MAX_FLOAT32_TERM
            and matrix.scale.is_float32_safe
            and len(matrix) > _MAX_FLOAT64_ONLY_SAMPLES
        )
        self._decomposition = solver.get_decomposition(np.float32 if allows_float32 else np.float64)

    @property
    def is_converged(self) -> bool:
        return self.iterate.kkt.violation <= self.tol

    @property
    def is_finished(self) -> bool:
        return self.is_converged or self.progress.get_reached_limit(self.options) is not None

    def _switch_to_float64(self) -> None:
        """This also frees the kernel cache, whose share of the memory budget another method may need."""
        self._decomposition = self.solver.reset_decomposition(np.float64)

    def _evaluate_coefficients(self, dual_coef: Floats) -> _Iterate:
        current = self.iterate
        coef_norms = float(np.abs(current.dual_coef).sum() + np.abs(dual_coef).sum())
        rounding_error = 1e-16 * self.matrix.scale.mean_diagonal * coef_norms
        # An incremental update would hide the rounding error from the check, so it needs that error to be negligible.
        outputs: Floats
        if current.has_exact_outputs and rounding_error < 1e-3 * self.tol:
            outputs = current.outputs + self.matrix.compute_matvec(dual_coef - current.dual_coef)
        else:
            outputs = self.matrix.compute_matvec(dual_coef)
        return _Iterate(dual_coef, outputs, check_optimality(self.problem, dual_coef, outputs))

    def _accept_if_better(self, candidate: _Iterate) -> None:
        if candidate.kkt.violation <= self.tol or candidate.kkt.duality_gap < self.iterate.kkt.duality_gap:
            self.iterate = candidate

    def _run_decomposition_pass(self, tol: float, should_stop: _StopRule) -> _Iterate:
        problem = self.problem
        decomposition = self._decomposition

        def run_from(dual_coef: Floats, outputs: Floats) -> Floats:
            task = DecompositionTask(problem, dual_coef, outputs, 0.8 * tol, self.options, self.progress, should_stop)
            return problem.snap_to_bounds(decomposition.run(task))

        dual_coef = run_from(self.iterate.dual_coef, self.iterate.outputs)
        estimate = decomposition.estimate_outputs(dual_coef) if len(problem.equality_rhs) == 1 else None
        # The estimate is nearly free, so it is the first to look for samples that were shrunk too early.
        if estimate is not None and check_optimality(problem, dual_coef, estimate.outputs).violation > 0.9 * tol:
            dual_coef = run_from(dual_coef, estimate.outputs)
            estimate = decomposition.estimate_outputs(dual_coef)
        if estimate is None:
            return self._evaluate_coefficients(dual_coef)
        outputs = _refine_outputs(self.matrix, problem, dual_coef, estimate)
        return _Iterate(dual_coef, outputs, check_optimality(problem, dual_coef, outputs), has_exact_outputs=False)

    def _run_smo(self, should_stop: _StopRule) -> None:
        """Run decomposition passes, each followed by the KKT check, until convergence, a limit or a stall.

        `should_stop(free_count)` ends the loop early, so that the caller can switch to Newton's method.
        A stall in float32 restarts in float64; a stall in float64 returns.
        """
        min_violation = self.iterate.kkt.violation
        stalled_pass_count = 0
        while not self.is_finished and self.iterate.primal_weights is None:
            previous = self.iterate.kkt
            if should_stop(previous.free_count):
                return
            candidate = self._run_decomposition_pass(self.tol, should_stop)
            violation = candidate.kkt.violation
            has_improved = candidate.kkt.dual_objective > previous.dual_objective or violation < previous.violation
            if has_improved:
                self.iterate = candidate
            # Samples that were shrunk too early may increase the violation for a few passes.
            stalled_pass_count = 0 if violation < _PROGRESS_RATIO * min_violation else stalled_pass_count + 1
            min_violation = min(min_violation, violation)
            is_float32 = self._decomposition.dtype is np.float32
            max_stalled_passes = _MAX_STALLED_FLOAT32_PASSES if is_float32 else _MAX_STALLED_FLOAT64_PASSES
            if not has_improved or stalled_pass_count > max_stalled_passes:
                if not is_float32:
                    return
                self._switch_to_float64()
                stalled_pass_count = 0

    def _run_smo_within_budget(self, min_steps: int, get_flop_budget: Callable[[int], float]) -> None:
        """Run SMO until this problem has used `min_steps` steps and `get_flop_budget(free_count)` multiply-adds."""

        def is_budget_exhausted(free_count: int) -> bool:
            if self.progress.step_count - self._initial_step_count < min_steps:
                return False
            return self.progress.flop_count - self._initial_flop_count >= get_flop_budget(free_count)

        self._run_smo(is_budget_exhausted)

    def _run_smo_until_flop_count(self, flop_count: float) -> None:
        self._run_smo(lambda _: self.progress.flop_count >= flop_count)

    def run_smo_until_stall(self) -> None:
        """Run SMO for as long as doubling its work makes progress."""
        matrix = self.matrix
        flop_budget = max(_MIN_STALL_FLOPS, _STALL_MATRIX_EVALUATIONS * len(matrix) ** 2 * matrix.entry_cost)
        while not self.is_finished:
            before = self.iterate.kkt
            flop_limit = self.progress.flop_count + flop_budget
            self._run_smo_until_flop_count(flop_limit)
            after = self.iterate.kkt
            has_progressed = (
                after.violation < _PROGRESS_RATIO * before.violation
                or after.dual_objective - before.dual_objective > 0.1 * abs(after.duality_gap) > 0
            )
            if self.progress.flop_count < flop_limit or not has_progressed:
                return
            flop_budget = self.progress.flop_count - self._initial_flop_count

    def reduce_duality_gap(self) -> None:
        """Continue below `tol` if the duality gap is large, for at most as much work again."""
        kkt = self.iterate.kkt
        if kkt.has_small_gap or self.iterate.primal_weights is not None:
            return
        flop_limit = 2 * self.progress.flop_count - self._initial_flop_count + 1e8
        self._switch_to_float64()
        tol = max(0.01 * kkt.violation * abs(kkt.dual_objective) / kkt.duality_gap, 1e-14)
        candidate = self._run_decomposition_pass(tol, lambda _: self.progress.flop_count > flop_limit)
        if candidate.kkt.violation <= kkt.violation:
            self.iterate = candidate

    def _run_newton(self, space: NewtonSpace, start: _Iterate | None = None) -> Floats:
        dual_coef = np.zeros(len(self.matrix)) if start is None else start.dual_coef
        intercept, epsilon = (0.0, 0.0) if start is None else (start.kkt.intercept, start.kkt.epsilon)
        return run_proximal_newton(
            space, self.problem, dual_coef, intercept, epsilon, self.tol, self.options, self.progress
        )

    def _run_feature_newton(self, feature_map: _FeatureMap) -> None:
        kernel, layout, indices, _ = feature_map
        features, _ = compute_centered_features(kernel, layout.get_centered_rows(indices), layout.center)
        axes = None
        max_term = self.matrix.scale.mean_diagonal * float(self.problem.upper.max())
        if kernel.degree > 1 and max_term > _MIN_COLLINEAR_TERM:
            # Powers of samples far from the origin are nearly collinear. Along their principal axes,
            # rounding errors in the long directions cannot contaminate the short ones.
            axes = compute_principal_axes(np.asarray(features))
        space = FeatureSpace(features if axes is None else features @ axes)
        dual_coef = self._run_newton(space)
        primal_weights = space.weights if axes is None else axes @ space.weights
        outputs = features @ primal_weights
        kkt = space.check_optimality(self.problem, dual_coef, outputs)
        self._accept_if_better(_Iterate(dual_coef, outputs, kkt, primal_weights, has_exact_outputs=False))

    def _run_low_rank_newton(self, max_rank: int) -> None:
        factor = compute_low_rank_factor(self.matrix, self.matrix.scale.max_abs_value, max_rank)
        if factor is not None:
            self._accept_if_better(self._evaluate_coefficients(self._run_newton(FeatureSpace(factor))))

    def _run_kernel_newton(self) -> None:
        self._switch_to_float64()
        max_quadratic_count = min(_MAX_QUADRATIC_SAMPLES, max(math.isqrt(self.options.memory_budget // 10), 1024))
        space = KernelSpace(self.matrix, self.iterate.dual_coef, self.iterate.outputs, max_quadratic_count)
        self._accept_if_better(self._evaluate_coefficients(self._run_newton(space, self.iterate)))

    def run_convex_methods(self) -> None:
        """Alternate SMO with Newton's method on explicit features, on a low-rank factor and on the kernel matrix."""
        if self.is_finished:
            return
        sample_count = len(self.matrix)
        entry_cost = self.matrix.entry_cost
        if feature_map := _find_feature_map(self.matrix, self.options.memory_budget):
            size = feature_map.feature_count
            step_flops = _NEWTON_STEP_FLOPS + size * (size**2 + sample_count * (size / 8 + 100))
            newton_flops = _FEATURE_NEWTON_STEPS * step_flops
            # Even at its best, SMO computes about a quarter of the kernel matrix.
            is_newton_cheaper = newton_flops < sample_count * sample_count * entry_cost / 4
            if not is_newton_cheaper:
                self._run_smo_within_budget(0, lambda _: newton_flops)
            if is_newton_cheaper or not self.is_finished:
                self._run_feature_newton(feature_map)
            if self.is_finished or self.iterate.primal_weights is not None:
                return

        min_smo_steps = _SLOW_STEPS_PER_SAMPLE * sample_count
        newton_step_count = _KERNEL_NEWTON_STEPS
        max_rank = min(_MAX_LOW_RANK, sample_count // 3, self.options.memory_budget // (24 * sample_count))
        if self.solver.smo_converged_slowly:
            # That was on a fold or a neighbor of this problem, so the start is close and SMO will be slow again.
            min_smo_steps //= 10
            newton_step_count //= 10
        elif max_rank >= _MIN_LOW_RANK:
            self._run_smo_within_budget(min_smo_steps, lambda _: 4.0 * sample_count * max_rank**2)
            if self.is_finished:
                return
            self._run_low_rank_newton(max_rank)

        def estimate_kernel_newton_flops(free_count: int) -> float:
            factorization_flops = (1.5 * free_count) ** 3 / 3
            product_flops = 6 * sample_count * free_count * entry_cost
            return newton_step_count * (_NEWTON_STEP_FLOPS + factorization_flops + product_flops)

        self._run_smo_within_budget(min_smo_steps, estimate_kernel_newton_flops)
        if not self.is_finished:
            self._run_kernel_newton()
            self.solver.smo_converged_slowly = self.is_converged


class DualSolver:
    """Solves problems on one kernel matrix in sequence. They share its kernel cache and `progress`."""

    def __init__(self, matrix: KernelMatrix, options: SolverOptions, progress: SolverProgress | None = None) -> None:
        self.matrix = matrix
        self.options = options
        self.progress = SolverProgress() if progress is None else progress
        self.smo_converged_slowly = False  # whether a problem has needed Newton's method on the kernel matrix
        self._decomposition: Decomposition | None = None

    def create_independent_copy(self, memory_budget: int) -> DualSolver:
        """Return a solver in the same state, but with no kernel cache, that can run concurrently with this one."""
        copy = DualSolver(self.matrix, replace(self.options, memory_budget=memory_budget), replace(self.progress))
        copy.smo_converged_slowly = self.smo_converged_slowly
        return copy

    def get_decomposition(self, dtype: FloatType) -> Decomposition:
        """Return the previous problem's decomposition, with its cache, if it has this precision."""
        if self._decomposition is None or self._decomposition.dtype is not dtype:
            return self.reset_decomposition(dtype)
        return self._decomposition

    def reset_decomposition(self, dtype: FloatType) -> Decomposition:
        self._decomposition = self.matrix.backend.create_decomposition(self.matrix, dtype, self.options.memory_budget)
        return self._decomposition

    def solve(
        self, problem: DualProblem, tol: float, initial_coef: Floats | None = None, *, max_steps: float = math.inf
    ) -> DualSolution:
        """Solve to a KKT violation of `tol`.

        `initial_coef` must be feasible (see `DualProblem.make_feasible`), and is required if β = 0 is not.
        `max_steps` lowers the limit of `options` for this call.
        """
        options = self.options if max_steps >= self.options.max_steps else replace(self.options, max_steps=max_steps)
        optimization = _Optimization(self, problem, tol, options, initial_coef)
        semidefinite = self.matrix.kernel.semidefinite
        is_convex = semidefinite is True
        if semidefinite is not False:
            # A user's kernel is assumed to be convex. If it is not, a factorization fails or the check rejects.
            with suppress(np.linalg.LinAlgError):
                optimization.run_convex_methods()
        if not optimization.is_finished:
            optimization.run_smo_until_stall()
        if is_convex and optimization.is_converged:
            optimization.reduce_duality_gap()
        iterate = optimization.iterate
        kkt = iterate.kkt
        return DualSolution(
            dual_coef=iterate.dual_coef,
            intercept=kkt.intercept,
            primal_weights=iterate.primal_weights,
            step_count=self.progress.step_count,
            certificate=create_certificate(kkt, tol, self.progress.get_reached_limit(options), is_convex=is_convex),
            outputs=iterate.outputs,
            squared_weight_norm=kkt.squared_weight_norm,
            epsilon=kkt.epsilon,
        )
