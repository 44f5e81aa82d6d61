"""One plain function for each support vector machine, from validated X and weights to its fitted state.

Call the `fit_*` functions inside `use_threads`. They issue no warning: the state's certificate reports convergence.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gramfit.backends.base import Backend
from gramfit.estimators.base import ViolationTracker
from gramfit.estimators.calibration import fit_platt_parameters, rank_residuals
from gramfit.estimators.kernel_model import KernelExpansion, KernelModelState
from gramfit.estimators.multiclass import ClassWeightLike, OneVsOneLayout, WeightedClasses, select_classes
from gramfit.estimators.training_set import TrainingSet, create_training_set
from gramfit.exceptions import ConflictingLabelsError
from gramfit.kernels import Linear, Polynomial
from gramfit.kernels.resolution import KernelParameters
from gramfit.kernels.standard import compute_centered_features, count_centered_features
from gramfit.parallel.dask import Deadline, RemoteTask, is_on_cluster
from gramfit.qp.options import SolverOptions, SolverProgress
from gramfit.qp.problem import MAX_TARGET_RANGE
from gramfit.solvers.certificate import combine_certificates
from gramfit.solvers.svm.formulations import (
    Formulation,
    solve_c_svc,
    solve_epsilon_svr,
    solve_nu_svc,
    solve_nu_svr,
    solve_one_class,
    solve_small_class_pairs,
    solve_svdd,
)
from gramfit.solvers.svm.out_of_fold import OutOfFoldFunction, OutOfFoldValues, compute_out_of_fold_values
from gramfit.solvers.svm.solver import DualSolution, DualSolver, WarmStart
from gramfit.utils.hashing import compute_row_hashes
from gramfit.utils.matrices import center_rows, estimate_values_per_row
from gramfit.utils.progress import ProgressBar
from gramfit.utils.resources import get_memory_budget
from gramfit.utils.threads import generate_row_slices, use_threads
from gramfit.utils.typing import Floats, Indices, Matrix, VectorLike
from gramfit.utils.validation import check_penalty, validate_labels, validate_targets


@dataclass(frozen=True)
class FitConfig:
    """The settings of a fit that do not depend on the formulation."""

    kernel_parameters: KernelParameters
    tol: float
    options: SolverOptions
    backend: Backend
    calibrate: bool = False  # whether to compute out-of-fold values, for probabilities or intervals
    previous_state: KernelModelState | None = None  # for a warm start
    name: str = ""  # of the estimator, for the progress bar
    verbose: bool = False

    def create_progress_bar(self, subproblem_count: int) -> ProgressBar:
        return ProgressBar(f"Fitting {self.name}", subproblem_count, verbose=self.verbose, persistent=True)


class _Subproblem(NamedTuple):
    """The input of one binary classifier, or of the only output of another model."""

    sample_indices: Indices  # into the unique samples of the training set
    targets: Floats
    weights: Floats
    warm_start: WarmStart | None


class _SubproblemResult(NamedTuple):
    """A solution that is restricted to its support vectors."""

    sample_indices: Indices
    solution: DualSolution
    out_of_fold: OutOfFoldValues | None = None

    def compute_unit_bounds(self, weights: Floats, class_factors: Floats | None = None) -> Floats:
        """Return each support vector's upper bound per unit of sample weight. Both arguments cover all samples.

        Without a finite bound, duplicates share the coefficient in proportion to their weights.
        """
        upper_bound = self.solution.upper_bound
        if not math.isfinite(upper_bound):
            return np.abs(self.solution.dual_coef) / weights[self.sample_indices]
        if class_factors is None:
            return np.full(len(self.sample_indices), float(upper_bound))
        return upper_bound * class_factors[self.sample_indices]


def _transfer_coefficients(
    previous_state: KernelModelState | None, training_set: TrainingSet, class_codes: Indices
) -> Floats | None:
    """Return a previous fit's `dual_coef_` with one column for each unique sample, matched by row and class.

    Return None if there is no previous fit, or if its shape does not match.
    """
    if previous_state is None:
        return None
    expansion = previous_state.expansion
    vectors = expansion.vectors
    class_counts = np.array([expansion.vector_count]) if expansion.class_counts is None else expansion.class_counts
    if vectors.dtype == object or not expansion.vector_count:
        return None
    if vectors.shape[1] != training_set.keys.shape[1] or len(class_counts) != class_codes.max() + 1:
        return None
    previous_keys = compute_row_hashes(vectors) + np.arange(len(class_counts), dtype=np.uint64).repeat(class_counts)
    current_keys = training_set.compute_row_hashes() + class_codes.astype(np.uint64)
    key_codes = np.unique(np.concatenate([previous_keys, current_keys]), return_inverse=True)[1]
    previous_codes = key_codes[: len(previous_keys)]
    current_codes = key_codes[len(previous_keys) :]
    return np.array([np.bincount(previous_codes, row, len(key_codes))[current_codes] for row in expansion.coef])


def _solve_subproblems(
    training_set: TrainingSet,
    subproblem_ids: Sequence[int],
    create_subproblem: Callable[[int], _Subproblem],
    formulation: Formulation,
    compute_out_of_fold: OutOfFoldFunction | None,
    tol: float,
    options: SolverOptions,
    progress_bar: ProgressBar,
) -> list[_SubproblemResult]:
    """Solve independent subproblems as one batch of the back end, or on the Dask cluster if there is one."""
    row_hashes = None if compute_out_of_fold is None else training_set.compute_row_hashes()

    def solve_subproblem(
        subproblem_id: int, local_options: SolverOptions, progress: SolverProgress
    ) -> _SubproblemResult:
        sample_indices, targets, weights, warm_start = create_subproblem(subproblem_id)
        solver = DualSolver(training_set.matrix.select_rows(sample_indices), local_options, progress)
        solution = formulation(solver, targets, weights, tol, warm_start)
        out_of_fold = None
        if compute_out_of_fold is not None and row_hashes is not None:
            solution, out_of_fold = compute_out_of_fold(
                solver, targets, weights, row_hashes[sample_indices], solution, tol
            )
        support = solution.dual_coef.nonzero()[0]
        solution = solution._replace(dual_coef=solution.dual_coef[support], outputs=solution.outputs[support])
        return _SubproblemResult(sample_indices[support], solution, out_of_fold)

    def solve_locally(subproblem_id: int, memory_budget: int) -> _SubproblemResult:
        tracker = ViolationTracker(progress_bar, tol)
        has_whole_budget = memory_budget == options.memory_budget
        local_options = options if has_whole_budget else replace(options, memory_budget=memory_budget)
        result = solve_subproblem(subproblem_id, local_options, SolverProgress(on_violation=tracker))
        tracker.finish(result.solution.certificate.violation)
        return result

    if len(subproblem_ids) > 1 and is_on_cluster():
        remote_options = replace(options, deadline=Deadline(options.deadline))

        def solve_on_worker(subproblem_id: int) -> _SubproblemResult:
            memory_budget = min(remote_options.memory_budget, get_memory_budget(None))
            with use_threads(1):
                worker_options = replace(remote_options, memory_budget=memory_budget)
                return solve_subproblem(subproblem_id, worker_options, SolverProgress())

        return RemoteTask(solve_on_worker).map_items(subproblem_ids, lambda *_: progress_bar.advance(1))

    matrix = training_set.matrix
    # With k classes of equal size, there are about k²/2 pairs of 2n/k samples each.
    typical_sample_count = len(matrix) * math.sqrt(2 / max(len(subproblem_ids), 2))
    return matrix.backend.map_problems(
        solve_locally,
        subproblem_ids,
        options.memory_budget,
        sample_count=typical_sample_count,
        entry_cost=matrix.entry_cost,
    )


def _compute_primal_weights(training_set: TrainingSet, results: Sequence[_SubproblemResult]) -> Floats | None:
    """Return w for each subproblem, if the model should predict from it."""
    kernel = training_set.matrix.kernel
    if not isinstance(kernel, Polynomial):
        return None
    if not isinstance(kernel, Linear) and all(result.solution.primal_weights is None for result in results):
        return None
    X = training_set.X
    center = training_set.center
    primal_weights = np.zeros((len(results), count_centered_features(kernel, len(center))))
    for w, (sample_indices, solution, _) in zip(primal_weights, results, strict=True):
        if solution.primal_weights is not None:
            w[:] = solution.primal_weights
            continue
        values_per_row = estimate_values_per_row(X) if kernel.degree == 1 else len(w)
        for row_slice in generate_row_slices(len(sample_indices), values_per_row):
            centered_rows = center_rows(X[training_set.samples.row_indices[sample_indices[row_slice]]], center)
            w += solution.dual_coef[row_slice] @ compute_centered_features(kernel, centered_rows, center)[0]
    return primal_weights


def _assemble_state(
    training_set: TrainingSet,
    results: Sequence[_SubproblemResult],
    support_indices: Indices,
    coef: Floats,
    class_counts: Indices | None = None,
    **task_fields: Any,
) -> KernelModelState:
    """Return the fitted state. `task_fields` are the fields that only a classifier or a regressor has."""
    solutions = [result.solution for result in results]
    expansion = KernelExpansion(
        kernel=training_set.matrix.kernel,
        center=training_set.center,
        vectors=training_set.select_vectors(support_indices),
        coef=coef,
        intercepts=np.array([solution.intercept for solution in solutions]),
        primal_weights=_compute_primal_weights(training_set, results),
        class_counts=class_counts,
    )
    return KernelModelState(
        expansion=expansion,
        certificate=combine_certificates([solution.certificate for solution in solutions]),
        gamma=training_set.gamma,
        feature_count=training_set.feature_count,
        support_indices=support_indices.astype(np.int32),
        training_shape=tuple(training_set.X.shape),
        iteration_counts=np.array([solution.step_count for solution in solutions], np.int64),
        squared_weight_norms=np.array([solution.squared_weight_norm for solution in solutions], np.float64),
        upper_bounds=np.array([solution.upper_bound for solution in solutions], np.float64),
        **task_fields,
    )


class _ClassificationData(NamedTuple):
    training_set: TrainingSet
    classes: WeightedClasses  # its `class_codes` cover all rows of X
    class_codes: Indices  # of the unique samples
    weights: Floats  # of the unique samples, times their class weights


def _prepare_classification(
    X: Matrix, y: VectorLike, weights: Floats, class_weight: ClassWeightLike, config: FitConfig
) -> _ClassificationData:
    classes = select_classes(*validate_labels(y, len(weights)), weights, class_weight)
    targets = classes.class_codes.astype(np.float64)
    training_set = create_training_set(X, targets, weights, config.kernel_parameters, config.backend)
    class_codes = classes.class_codes[training_set.samples.row_indices]
    sample_weights = training_set.samples.weights * classes.class_weight[class_codes]
    return _ClassificationData(training_set, classes, class_codes, sample_weights)


def _check_no_conflicting_labels(training_set: TrainingSet) -> None:
    row_hashes = training_set.compute_row_hashes()
    order = np.argsort(row_hashes, kind="stable")
    conflicts = np.flatnonzero(row_hashes[order[1:]] == row_hashes[order[:-1]])
    if len(conflicts):
        first, second = sorted(training_set.samples.row_indices[order[conflicts[0] : conflicts[0] + 2]])
        raise ConflictingLabelsError(int(first), int(second))


def fit_svc(
    X: Matrix, y: VectorLike, weights: Floats, config: FitConfig, *, C: float, class_weight: ClassWeightLike = None
) -> KernelModelState:
    """Fit the model of `SVC`."""
    data = _prepare_classification(X, y, weights, class_weight, config)
    if math.isinf(C):
        _check_no_conflicting_labels(data.training_set)
    C = check_penalty(C, data.weights)
    return _fit_one_vs_one(data, partial(solve_c_svc, C=C), config, C=C)


def fit_nu_svc(
    X: Matrix, y: VectorLike, weights: Floats, config: FitConfig, *, nu: float, class_weight: ClassWeightLike = None
) -> KernelModelState:
    """Fit the model of `NuSVC`."""
    data = _prepare_classification(X, y, weights, class_weight, config)
    class_totals = np.bincount(data.class_codes, data.weights)
    max_nu = 2 * class_totals.min() / (class_totals.min() + class_totals.max())
    if nu > max_nu * (1 + 1e-12):
        minority, majority = data.classes.classes[[class_totals.argmin(), class_totals.argmax()]].tolist()
        raise ValueError(
            f"The specified nu is infeasible: class {minority!r} has a total weight of {class_totals.min():g} and "
            f"class {majority!r} of {class_totals.max():g}, so nu can be at most {max_nu:.6g}. "
            "Lower nu, or set class_weight='balanced'."
        )
    return _fit_one_vs_one(data, partial(solve_nu_svc, nu=float(nu)), config, C=None)


def _fit_one_vs_one(
    data: _ClassificationData, formulation: Formulation, config: FitConfig, *, C: float | None
) -> KernelModelState:
    """Solve every class pair. If their common bound `C` is known, small pairs are solved together."""
    training_set, classes, class_codes, weights = data
    layout = OneVsOneLayout(len(classes.classes))
    class_indices = [(class_codes == code).nonzero()[0] for code in range(layout.class_count)]
    previous_coef = _transfer_coefficients(config.previous_state, training_set, class_codes)
    previous_bounds = np.empty(0) if config.previous_state is None else config.previous_state.upper_bounds

    def create_subproblem(pair_index: int) -> _Subproblem:
        first, second = layout.pairs[pair_index]
        sample_indices = np.concatenate([class_indices[first], class_indices[second]])
        sample_indices.sort(kind="stable")
        is_first = class_codes[sample_indices] == first
        warm_start = None
        if previous_coef is not None:
            coef_rows = np.where(is_first, second - 1, first)
            warm_start = WarmStart(previous_coef[coef_rows, sample_indices], float(previous_bounds[pair_index]))
        signs = np.where(is_first, layout.first_class_sign, -layout.first_class_sign)
        return _Subproblem(sample_indices, signs, weights[sample_indices], warm_start)

    compute_out_of_fold = partial(compute_out_of_fold_values, is_regression=False) if config.calibrate else None
    result_by_pair: dict[tuple[int, int], _SubproblemResult] = {}
    with config.create_progress_bar(layout.pair_count) as progress_bar:
        if C is not None and layout.pair_count > 1 and not config.calibrate and previous_coef is None:
            solved = solve_small_class_pairs(training_set.matrix, class_indices, weights, C, config.tol, config.options)
            result_by_pair = {pair: _SubproblemResult(*result) for pair, result in solved.items()}
            progress_bar.advance(len(result_by_pair))
        if remaining := [index for index, pair in enumerate(layout.pairs) if pair not in result_by_pair]:
            remaining_results = _solve_subproblems(
                training_set,
                remaining,
                create_subproblem,
                formulation,
                compute_out_of_fold,
                config.tol,
                config.options,
                progress_bar,
            )
            result_by_pair.update(zip((layout.pairs[index] for index in remaining), remaining_results, strict=True))
    results = [result_by_pair[pair] for pair in layout.pairs]

    support_indices, coef = _collect_pair_coefficients(data, layout, results)
    class_counts = np.bincount(classes.class_codes[support_indices], minlength=layout.class_count)
    platt_parameters = [fit_platt_parameters(result.out_of_fold) for result in results if result.out_of_fold]
    return _assemble_state(
        training_set,
        results,
        support_indices,
        coef,
        class_counts,
        classes=classes.classes,
        class_weight=classes.class_weight,
        platt_parameters=np.array(platt_parameters).reshape(-1, 2),
    )


def _collect_pair_coefficients(
    data: _ClassificationData, layout: OneVsOneLayout, results: Sequence[_SubproblemResult]
) -> tuple[Indices, Floats]:
    """Return `support_` and `dual_coef_` from the solutions of all pairs."""
    samples = data.training_set.samples
    row_classes = data.classes.class_codes
    class_factors = data.classes.class_weight[data.class_codes]
    row_indices, source_indices, row_coef = samples.distribute_coefficients(
        np.concatenate([result.sample_indices for result in results]),
        np.concatenate([result.solution.dual_coef for result in results]),
        np.concatenate([result.compute_unit_bounds(samples.weights, class_factors) for result in results]),
    )
    # A pair's other class is the sum of both class codes minus the row's.
    code_sums = np.array(layout.pairs).sum(axis=1).repeat([len(result.sample_indices) for result in results])
    own_classes = row_classes[row_indices]
    other_classes = code_sums[source_indices] - own_classes

    is_support = np.zeros(len(row_classes), bool)
    is_support[row_indices] = True
    support_indices = is_support.nonzero()[0]
    support_indices = support_indices[np.argsort(row_classes[support_indices], kind="stable")]
    column_by_row = np.empty(len(row_classes), np.intp)
    column_by_row[support_indices] = np.arange(len(support_indices))
    coef = np.zeros((layout.class_count - 1, len(support_indices)))
    coef_rows = np.where(other_classes > own_classes, other_classes - 1, other_classes)
    coef[coef_rows, column_by_row[row_indices]] = row_coef
    return support_indices, coef


def _solve_single_output(
    training_set: TrainingSet,
    targets: Floats,
    formulation: Formulation,
    config: FitConfig,
    tol: float,
    compute_out_of_fold: OutOfFoldFunction | None = None,
) -> _SubproblemResult:
    """Solve one problem on all unique samples."""
    warm_start = None
    if (previous_state := config.previous_state) is not None:
        previous_coef = _transfer_coefficients(previous_state, training_set, np.zeros(len(targets), np.intp))
        if previous_coef is not None:
            warm_start = WarmStart(previous_coef[0], float(previous_state.upper_bounds[0]))
    subproblem = _Subproblem(np.arange(len(targets)), targets, training_set.samples.weights, warm_start)
    with config.create_progress_bar(1) as progress_bar:
        [result] = _solve_subproblems(
            training_set,
            [0],
            lambda _: subproblem,
            formulation,
            compute_out_of_fold,
            tol,
            config.options,
            progress_bar,
        )
    return result


def _assemble_single_output_state(
    training_set: TrainingSet, result: _SubproblemResult, intercept: float, **task_fields: Any
) -> KernelModelState:
    samples = training_set.samples
    result = result._replace(solution=result.solution._replace(intercept=intercept))
    row_indices, _, row_coef = samples.distribute_coefficients(
        result.sample_indices, result.solution.dual_coef, result.compute_unit_bounds(samples.weights)
    )
    order = np.argsort(row_indices)
    return _assemble_state(training_set, [result], row_indices[order], row_coef[None, order], **task_fields)


def _fit_regression(
    X: Matrix, y: VectorLike, weights: Floats, config: FitConfig, formulation: Formulation, C: float
) -> KernelModelState:
    row_targets = validate_targets(y, len(weights))
    training_set = create_training_set(X, row_targets, weights, config.kernel_parameters, config.backend)
    check_penalty(C, training_set.samples.weights)
    targets = row_targets[training_set.samples.row_indices]
    minimum, median, maximum = np.sort(targets)[[0, len(targets) // 2, -1]].tolist()
    if not maximum - minimum < MAX_TARGET_RANGE:
        raise ValueError(
            f"y ranges from {minimum:g} to {maximum:g}, and the limit is a range of {MAX_TARGET_RANGE:g}. "
            "Divide it by a constant, or use sklearn.compose.TransformedTargetRegressor."
        )
    # `tol` is in the units of y, so it shrinks with a target range below 2.
    tol = config.tol * (min(1.0, (maximum - minimum) / 2) or 1.0)
    compute_out_of_fold = partial(compute_out_of_fold_values, is_regression=True) if config.calibrate else None
    # The intercept absorbs the target's offset, so that the solver keeps its precision for the rest.
    result = _solve_single_output(training_set, targets - median, formulation, config, tol, compute_out_of_fold)

    conformal_residuals: Floats = np.empty((2, 0))
    if (out_of_fold := result.out_of_fold) is not None:
        residuals = np.abs(out_of_fold.values - out_of_fold.targets) if len(targets) > 1 else np.full(1, np.inf)
        conformal_residuals = rank_residuals(residuals, out_of_fold.weights)
    return _assemble_single_output_state(
        training_set,
        result,
        result.solution.intercept + median,
        epsilon=result.solution.epsilon,
        conformal_residuals=conformal_residuals,
    )


def fit_svr(
    X: Matrix, y: VectorLike, weights: Floats, config: FitConfig, *, C: float, epsilon: float
) -> KernelModelState:
    """Fit the model of `SVR`."""
    return _fit_regression(X, y, weights, config, partial(solve_epsilon_svr, C=float(C), epsilon=float(epsilon)), C)


def fit_nu_svr(
    X: Matrix, y: VectorLike, weights: Floats, config: FitConfig, *, C: float, nu: float
) -> KernelModelState:
    """Fit the model of `NuSVR`."""
    return _fit_regression(X, y, weights, config, partial(solve_nu_svr, C=float(C), nu=float(nu)), C)


def _solve_unsupervised(
    X: Matrix, weights: Floats, config: FitConfig, formulation: Formulation
) -> tuple[TrainingSet, _SubproblemResult]:
    training_set = create_training_set(X, np.zeros(len(weights)), weights, config.kernel_parameters, config.backend)
    targets = np.zeros(len(training_set.matrix))
    return training_set, _solve_single_output(training_set, targets, formulation, config, config.tol)


def fit_one_class(X: Matrix, weights: Floats, config: FitConfig, *, nu: float) -> KernelModelState:
    """Fit the model of `OneClassSVM`."""
    training_set, result = _solve_unsupervised(X, weights, config, partial(solve_one_class, nu=float(nu)))
    state = _assemble_single_output_state(training_set, result, result.solution.intercept)
    return replace(state, expansion=state.expansion.with_coef_sum(float(nu) * float(weights.sum())))


def fit_enclosing_ball(X: Matrix, weights: Floats, config: FitConfig) -> KernelModelState:
    """Fit the model of `EnclosingBall`."""
    training_set, result = _solve_unsupervised(X, weights, config, solve_svdd)
    # ‖φ(x) − w‖² = k(x, x) − 2·f(x), where f(x) = w·φ(x) − ½‖w‖²
    return _assemble_single_output_state(training_set, result, -result.solution.squared_weight_norm / 2)
