"""Minimizes ½‖w‖² + C·Σ weight·slack on a basis, for each output, in few passes.

A pass computes the exact gradient and both objectives, and retains a bounded importance sample: every row that is very
near the breakpoint of its loss, and of the others fewer with increasing distance. Newton's method then runs on those
rows in memory.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gramfit.parallel.chunks import BottomKSample, Chunk
from gramfit.solvers.nystroem.newton import (
    ExactEvaluation,
    NewtonSolver,
    RetainedRows,
    compute_loss_derivative,
    compute_signed_slack,
)
from gramfit.solvers.nystroem.problem import (
    TINY,
    ConvergenceMonitor,
    Landmarks,
    NystroemBasis,
    NystroemProblem,
    NystroemSolution,
)
from gramfit.utils.hashing import compute_splitmix64
from gramfit.utils.jit import jit_fastmath
from gramfit.utils.threads import get_thread_count, map_in_threads
from gramfit.utils.typing import Array, Floats, Indices, Mask, Matrix

_MIN_RETAINED_ROWS = 8192
# Sums over rows, for one output. β is a dual coefficient, and s a signed slack.
_LOSS_TOTALS = np.dtype(
    [
        ("coef", np.float64),  # Σ β
        ("abs_coef", np.float64),  # Σ |β|
        ("coef_times_slack", np.float64),  # Σ β·s
        ("abs_coef_times_slack", np.float64),  # Σ |β|·s
        ("loss", np.float64),
        ("smoothed_loss", np.float64),
    ]
)


def get_positive_classes(class_count: int) -> Indices:
    """Return the class code that each one-vs-rest output treats as positive. Two classes share one output."""
    return np.array([1]) if class_count == 2 else np.arange(class_count)


class HingeLoss(NamedTuple):
    """The ε-insensitive loss or, with `class_weights`, the hinge loss of each class against the rest."""

    C: float
    epsilon: float = 0.0
    class_weights: Floats | None = None

    @property
    def is_classification(self) -> bool:
        return self.class_weights is not None

    @property
    def positive_classes(self) -> Indices:
        """One class code for each output. Regression has one output, and ignores its code."""
        return get_positive_classes(1 if self.class_weights is None else len(self.class_weights))

    def compute_targets(self, y: Array, output: int) -> Floats:
        if self.is_classification:
            return np.where(y == self.positive_classes[output], 1.0, -1.0)
        return y.ravel()

    def compute_row_penalties(self, rows: Chunk) -> Floats:
        penalties = self.C * rows.weights
        return penalties if self.class_weights is None else penalties * self.class_weights[rows.y]


@jit_fastmath
def _evaluate_rows(
    values: Floats,
    row_offset: int,
    y: Floats,
    penalties: Floats,
    is_classification: bool,
    positive_classes: Floats,
    epsilon: float,
    smoothing_widths: Floats,
    sampling_radii: Floats,
    totals: Array,
    proximities: Floats,
) -> Floats:
    """Return β for each output, then |β|, given the decision values (outputs × rows) of the rows from `row_offset`.

    Sets each output's `totals`, and increases each row's proximity to a quadratic region, which is at most 1.
    """
    output_count, row_count = values.shape
    dual_coef = np.empty((2 * output_count, row_count))
    row_targets = y[row_offset:]
    row_penalties = penalties[row_offset:]
    row_proximities = proximities[row_offset:]
    for output in range(output_count):
        positive_class = positive_classes[output]
        width = smoothing_widths[output]
        radius = sampling_radii[output]
        coef = abs_coef = coef_times_slack = abs_coef_times_slack = loss = smoothed_loss = 0.0
        for i in range(row_count):
            sign = (1.0 if row_targets[i] == positive_class else -1.0) if is_classification else 0.0
            residual = (sign if is_classification else row_targets[i]) - values[output, i]
            slack = compute_signed_slack(residual, sign, epsilon)
            derivative = compute_loss_derivative(residual, slack, width)
            beta = row_penalties[i] * derivative
            abs_beta = row_penalties[i] * abs(derivative)
            dual_coef[output, i] = beta
            dual_coef[output_count + output, i] = abs_beta
            coef += beta
            abs_coef += abs_beta
            coef_times_slack += beta * slack
            abs_coef_times_slack += abs_beta * slack
            loss += row_penalties[i] * max(slack, 0.0)
            smoothed_loss += abs_beta * (slack - abs(derivative) * width / 2)
            row_proximities[i] = max(row_proximities[i], radius / (radius + max(-slack, slack - width, 0.0)))
        totals[output]["coef"] = coef
        totals[output]["abs_coef"] = abs_coef
        totals[output]["coef_times_slack"] = coef_times_slack
        totals[output]["abs_coef_times_slack"] = abs_coef_times_slack
        totals[output]["loss"] = loss
        totals[output]["smoothed_loss"] = smoothed_loss
    return dual_coef


def _sum_totals(totals: list[Array]) -> Array:
    return np.sum([records.view(np.float64) for records in totals], axis=0).view(_LOSS_TOTALS)


@dataclass(frozen=True)
class _PassResult:
    kernel_sums: Floats  # Σ β·k(landmarks, x) for each output, then Σ |β|·k(landmarks, x)
    totals: Array  # a `_LOSS_TOTALS` record for each output
    retained: BottomKSample  # its weights are the importances, and its y has the columns target and penalty

    def __add__(self, other: _PassResult) -> _PassResult:
        totals = _sum_totals([self.totals, other.totals])
        return _PassResult(self.kernel_sums + other.kernel_sums, totals, self.retained + other.retained)


@dataclass(frozen=True)
class _PassTask:
    """Evaluates the trial points of some outputs on a chunk. The arrays have one entry or row per output."""

    landmarks: Landmarks
    loss: HingeLoss
    outputs: Indices
    coef: Floats  # [a, b]
    smoothing_widths: Floats
    sampling_radii: Floats  # the distance from the quadratic region at which a row's proximity is ½
    retained_count: int
    seed: int

    def __call__(self, chunk: Chunk) -> _PassResult:
        loss = self.loss
        y = chunk.y.astype(np.float64).ravel()
        penalties = loss.compute_row_penalties(chunk)
        is_classification = loss.is_classification
        positive_classes = loss.positive_classes[self.outputs].astype(np.float64)
        intercepts = self.coef[:, -1:]
        proximities = np.zeros(len(y))
        totals_by_row_offset: dict[int, Array] = {}

        def compute_dual_coef(row_slice: slice, values: Floats) -> Floats:
            totals = totals_by_row_offset[row_slice.start] = np.empty(len(intercepts), _LOSS_TOTALS)
            return _evaluate_rows(
                np.add(values.T, intercepts, order="C"),
                row_slice.start,
                y,
                penalties,
                is_classification,
                positive_classes,
                loss.epsilon,
                self.smoothing_widths,
                self.sampling_radii,
                totals,
                proximities,
            ).T

        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            kernel_sums = self.landmarks.compute_forward_backward_product(chunk.X, self.coef[:, :-1], compute_dual_coef)
            # Threads finish in any order. Summing in row order keeps the result reproducible.
            totals = _sum_totals([totals_by_row_offset[offset] for offset in sorted(totals_by_row_offset)])
            # Priority sampling: a key is uniform / importance, and a row's inclusion probability is its importance
            # times the smallest excluded key. One more row than needed is retained, to provide that key.
            importances = penalties / loss.C * np.maximum(proximities, 1e-6) ** 1.5
            keys = compute_splitmix64(chunk.row_offset + np.arange(len(y)), self.seed) / 2.0**64 / importances
        rows = Chunk(chunk.X, np.column_stack([y, penalties]), importances)
        return _PassResult(kernel_sums, totals, BottomKSample.from_chunk(rows, keys, self.retained_count + 1))


class _Objectives(NamedTuple):
    """The values at the trial points, with one entry or row per output."""

    primal: Floats
    smoothed_primal: Floats
    dual: Floats
    negative_loss_gradient: Floats  # Σ β·[φ(x), 1]

    def select_outputs(self, mask: Mask) -> _Objectives:
        return _Objectives(*(values[mask] for values in self))


def _compute_objectives(basis: NystroemBasis, result: _PassResult, points: Floats) -> _Objectives:
    """The dual requires Σβ = 0, so the sign with the larger sum is scaled down: β becomes β·scale − |β|·shift."""
    totals = result.totals
    kernel_sums = np.column_stack([result.kernel_sums, np.append(totals["coef"], totals["abs_coef"])])
    feature_sums, abs_feature_sums = np.split(basis.whiten_sums(kernel_sums), 2)
    shift = totals["coef"] / np.maximum(totals["abs_coef"] + np.abs(totals["coef"]), TINY)
    scale = 1 - np.abs(shift)
    weights = points[:, :-1]
    weight_errors = weights - (scale[:, None] * feature_sums - shift[:, None] * abs_feature_sums)[:, :-1]
    regularizer = np.vecdot(weights, weights) / 2
    lagrangian = regularizer + scale * totals["abs_coef_times_slack"] - shift * totals["coef_times_slack"]
    return _Objectives(
        primal=regularizer + totals["loss"],
        smoothed_primal=regularizer + totals["smoothed_loss"],
        dual=lagrangian - np.vecdot(weight_errors, weight_errors) / 2,
        negative_loss_gradient=feature_sums,
    )


class _HingeSolver:
    """Holds each output's accepted point, and the trial point that the next pass evaluates."""

    def __init__(self, problem: NystroemProblem, loss: HingeLoss) -> None:
        self._problem = problem
        self._loss = loss
        landmark_count = len(problem.basis)
        affordable_count = problem.memory_budget // (8 * landmark_count)
        self._max_retained_count = max(
            4 * landmark_count, min(64 * landmark_count, affordable_count), _MIN_RETAINED_ROWS
        )
        # The features of this many rows cost as much as one pass.
        break_even_count = int(problem.row_count * problem.basis.entry_cost / landmark_count)
        self._retained_count = min(
            max(8 * landmark_count, _MIN_RETAINED_ROWS, break_even_count), self._max_retained_count
        )
        self._feature_buffer: Floats | None = None

        sample, weight_scale = problem.select_sample(self._retained_count)
        output_count = len(loss.positive_classes)
        self._points = np.zeros((output_count, landmark_count + 1))
        self._target_scale = 1.0
        if not loss.is_classification:
            median_target = np.sort(sample.rows.y[:, 0])[len(sample) // 2]
            self._points[:, -1] = median_target
            self._target_scale = np.abs(sample.rows.y - median_target).mean() or 1.0
        self._trials = self._points.copy()
        self._gradients = np.zeros_like(self._points)
        self._smoothing_widths = np.full(output_count, self._target_scale)
        self._sampling_radii = self._smoothing_widths.copy()
        # A trial is accepted if its smoothed objective does not exceed its threshold.
        self._acceptance_thresholds = np.full(output_count, np.inf)
        self._is_width_unchanged = np.zeros(output_count, bool)  # since the threshold was measured
        self._dampings = np.zeros(output_count)
        self._is_backtracking = np.zeros(output_count, bool)

        rows = RetainedRows(
            self._compute_features(sample.rows.X),
            weight_scale * loss.compute_row_penalties(sample.rows),
            is_sampled=np.full(len(sample), not sample.is_complete),
            is_complete=sample.is_complete,
        )
        self._update_trials(rows, sample.rows.y, dict.fromkeys(range(output_count)))

    def run_passes(self) -> NystroemSolution:
        problem = self._problem
        output_errors = 1e-13 * (self._target_scale + np.abs(self._points[:, -1]))
        rounding_errors = output_errors * min(self._loss.C * problem.total_weight, self._target_scale)
        monitor = ConvergenceMonitor(problem, self._trials, rounding_errors)
        outputs = np.arange(len(self._trials))
        seed = 0
        while True:
            trials = self._trials[outputs]
            task = _PassTask(
                problem.basis.landmarks,
                self._loss,
                outputs,
                problem.basis.compute_kernel_coefficients(trials),
                self._smoothing_widths[outputs],
                self._sampling_radii[outputs],
                self._retained_count,
                seed,
            )
            result = problem.run_pass(task)
            with np.errstate(over="ignore", invalid="ignore"):
                objectives = _compute_objectives(problem.basis, result, trials)
            solution = monitor.record_pass(outputs, trials, objectives.primal, objectives.dual)
            if solution is not None:
                return solution
            is_unconverged = monitor.violations[outputs] > problem.tol
            outputs = outputs[is_unconverged]
            self._advance_outputs(outputs, objectives.select_outputs(is_unconverged), result.retained)
            seed += 1

    def _compute_features(self, X: Matrix) -> Floats:
        if self._feature_buffer is None or len(self._feature_buffer) < X.shape[0]:
            self._feature_buffer = None  # released first, so that two buffers never coexist
            self._feature_buffer = self._problem.basis.allocate_features(X.shape[0])
        return self._problem.basis.compute_features(X, self._feature_buffer)

    def _update_trials(self, rows: RetainedRows, y: Array, evaluations: Mapping[int, ExactEvaluation | None]) -> None:
        """Run Newton's method from the accepted point of each output in `evaluations`."""
        problem = self._problem
        loss = self._loss

        def update_trial(output: int) -> None:
            targets = loss.compute_targets(y, output)
            signs = targets if loss.is_classification else np.zeros(len(targets))
            start = self._points[output]
            result = NewtonSolver(rows, targets, signs, loss.epsilon, len(start)).minimize_objective(
                start,
                self._smoothing_widths[output],
                evaluations[output],
                self._dampings[output],
                problem.tol,
                problem.deadline,
            )
            self._trials[output] = result.point
            self._smoothing_widths[output] = result.smoothing_width
            self._sampling_radii[output] = max(result.smoothing_width, 3 * result.output_uncertainty)

        # Each solver holds about four square matrices.
        affordable_count = max(problem.memory_budget // (32 * rows.features.shape[1] ** 2), 1)
        map_in_threads(update_trial, list(evaluations), min(get_thread_count(), affordable_count))

    def _accept_or_backtrack(self, output: int, smoothed_primal: float, gradient: Floats) -> bool:
        """Move to the trial point and return True, or else shorten the step.

        Curvature that the sample missed is added to the damping of later steps.
        """
        step = self._trials[output] - self._points[output]
        initial_slope = self._gradients[output] @ step
        final_slope = gradient @ step
        if initial_slope < 0 < final_slope:
            self._dampings[output] += final_slope / (step @ step)
        if final_slope < -0.3 * initial_slope and not self._is_backtracking[output]:
            self._dampings[output] /= 3
        self._is_backtracking[output] = smoothed_primal > self._acceptance_thresholds[output] * (1 + 1e-12)
        if self._is_backtracking[output]:
            step_length = 1.0
            if self._is_width_unchanged[output] and initial_slope < min(final_slope, 0):
                step_length = initial_slope / (initial_slope - final_slope)  # the secant's root
            self._trials[output] = self._points[output] + np.clip(step_length, 0.1, 0.4) * step
            return False
        self._points[output] = self._trials[output]
        self._gradients[output] = gradient
        return True

    def _advance_outputs(self, outputs: Indices, objectives: _Objectives, retained: BottomKSample) -> None:
        """Choose the next trial point of each output."""
        gradients = self._trials[outputs]
        gradients[:, -1] = 0  # the intercept is not regularized
        gradients -= objectives.negative_loss_gradient
        is_accepted = np.array(list(map(self._accept_or_backtrack, outputs, objectives.smoothed_primal, gradients)))
        if is_accepted.any():
            self._advance_accepted_outputs(outputs[is_accepted], objectives.select_outputs(is_accepted), retained)
        if not is_accepted.all():
            self._retained_count = min(self._retained_count * 3 // 2, self._max_retained_count)

    def _advance_accepted_outputs(self, outputs: Indices, objectives: _Objectives, retained: BottomKSample) -> None:
        is_complete = len(retained) <= self._retained_count
        chunk = retained.select_smallest(self._retained_count).rows
        probabilities = np.ones(len(retained)) if is_complete else np.minimum(chunk.weights * retained.keys[-1], 1)
        y, penalties = chunk.y.T
        rows = RetainedRows(self._compute_features(chunk.X), penalties / probabilities, probabilities < 1, is_complete)
        evaluations = map(ExactEvaluation, objectives.negative_loss_gradient, objectives.primal)
        previous_widths = self._smoothing_widths[outputs]
        self._update_trials(rows, y, dict(zip(outputs.tolist(), evaluations, strict=True)))
        self._is_width_unchanged[outputs] = self._smoothing_widths[outputs] == previous_widths
        self._acceptance_thresholds[outputs] = np.where(
            self._is_width_unchanged[outputs], objectives.smoothed_primal, objectives.primal
        )


def solve_hinge(problem: NystroemProblem, loss: HingeLoss) -> NystroemSolution:
    """Solve support vector classification or regression on the basis."""
    return _HingeSolver(problem, loss).run_passes()
