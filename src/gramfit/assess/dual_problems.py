"""The dual problems of a fitted SVM, rebuilt from its training data and solved to a tighter tolerance."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gramfit.assess.inputs import group_duplicate_rows, validate_y_true
from gramfit.backends import get_backend
from gramfit.backends.base import KernelMatrix
from gramfit.estimators.base import validate_prediction_input
from gramfit.estimators.kernel_model import KernelModelState
from gramfit.estimators.multiclass import OneVsOneLayout
from gramfit.estimators.nystroem.base import BaseNystroem
from gramfit.estimators.svm.classification import BaseSVC, NuSVC
from gramfit.estimators.svm.regression import BaseSVR, NuSVR
from gramfit.estimators.table_model import TableModel, UnwrappedEstimator, unwrap_estimator
from gramfit.estimators.training_set import create_training_set
from gramfit.kernels import Precomputed, check_semidefinite
from gramfit.kernels.resolution import KernelParameters
from gramfit.qp.kkt import check_optimality
from gramfit.qp.options import SolverOptions
from gramfit.qp.problem import DualProblem, create_classification_problem, create_regression_problem
from gramfit.solvers.svm.solver import DualSolution, DualSolver
from gramfit.utils.hashing import UniqueSamples, deduplicate_samples
from gramfit.utils.resources import get_memory_budget, resolve_n_jobs
from gramfit.utils.threads import use_threads
from gramfit.utils.typing import Floats, Indices, Mask, Matrix
from gramfit.utils.validation import validate_sample_weight

# Small problems have exact ties and integer results that must come out right, and a tight tolerance is cheap for them.
MAX_SMALL_PROBLEM_SAMPLES = 200
_SMALL_PROBLEM_TOLERANCE = 1e-10
_LARGE_PROBLEM_TOLERANCE = 1e-6
_MAX_DEFINITENESS_SAMPLES = 1000
_OUTPUT_ROUNDING = 1e-14  # in Kβ, as a fraction of k(x, x)·Σ|β|
SUPPORT_VECTOR_TOLERANCE = 1e-6  # a pipeline's transform may round differently from its fit_transform


def unwrap_svm(model: Any) -> UnwrappedEstimator:
    """Return `unwrap_estimator(model)`. Raise TypeError unless it holds a support vector classifier or regressor."""
    # The estimator of a TableModel has class codes in place of the caller's labels.
    unwrapped = UnwrappedEstimator(model) if isinstance(model, TableModel) else unwrap_estimator(model)
    if isinstance(unwrapped.estimator, BaseNystroem):
        raise TypeError(
            "model must have support vectors, and a Nyström model has none. Fit an exact model, with no max_time or on "
            "fewer rows, or assess this one with errors(...)."
        )
    if not isinstance(unwrapped.estimator, (BaseSVC, BaseSVR)):
        estimator_type = type(unwrapped.estimator)
        raise TypeError(
            "model must be a fitted gramfit SVC or SVR, optionally inside a pipeline or a search. Got "
            f"{estimator_type.__module__}.{estimator_type.__name__}. "
            "For other models, use errors(..., cv=LeaveOneOut())."
        )
    return unwrapped


def compare_support_vectors(X: Matrix, state: KernelModelState) -> float:
    """Return the relative difference between a model's support vectors and the rows of X at their indices."""
    vectors = state.expansion.vectors
    if isinstance(state.expansion.kernel, Precomputed) or X.dtype == object or not vectors.shape[0]:
        return 0.0
    rows = X[state.support_indices]
    if sparse.issparse(rows) or sparse.issparse(vectors):
        rows = sparse.csr_array(rows)
        vectors = sparse.csr_array(vectors)
    difference = float(abs(rows - vectors).max())
    return difference / float(max(abs(rows).max(), abs(vectors).max())) if difference else 0.0


class LeaveOneOutGroups(NamedTuple):
    """What leave-one-out removes at a time: a sample with its duplicates, or one row if duplicates are expected.

    In the second case, the rows of one sample that have equal weights give the same refit, so they share a group.
    """

    sample_indices: Indices  # into the unique samples
    retained_fractions: Floats  # of the sample's weight, which stays in training
    weights: Floats  # the total of the rows that the group represents
    observation_counts: Indices  # how many independent observations those rows are
    index_by_row: Indices  # each row's group; -1 for a row of zero weight


def _create_leave_one_out_groups(samples: UniqueSamples, duplicate_groups: Indices) -> LeaveOneOutGroups:
    sample_count = len(samples.row_indices)
    member_samples = np.arange(sample_count).repeat(samples.counts)
    index_by_row = np.full(len(duplicate_groups), -1)
    if (duplicate_groups[samples.duplicate_indices] == duplicate_groups[samples.row_indices][member_samples]).all():
        index_by_row[samples.duplicate_indices] = member_samples
        return LeaveOneOutGroups(
            sample_indices=np.arange(sample_count),
            retained_fractions=np.zeros(sample_count),
            weights=samples.weights,
            observation_counts=np.ones(sample_count, np.intp),
            index_by_row=index_by_row,
        )
    pair_keys = member_samples + 1j * samples.duplicate_weights  # a complex number sorts as a pair
    _, first_members, member_groups = np.unique(pair_keys, return_index=True, return_inverse=True)
    index_by_row[samples.duplicate_indices] = member_groups
    sample_indices = member_samples[first_members]
    row_weights = samples.duplicate_weights[first_members]
    row_counts = np.bincount(member_groups)
    return LeaveOneOutGroups(
        sample_indices=sample_indices,
        retained_fractions=1 - row_weights / samples.weights[sample_indices],
        weights=row_weights * row_counts,
        observation_counts=row_counts,
        index_by_row=index_by_row,
    )


@dataclass(frozen=True)
class Subproblem:
    """One binary or regression problem at its optimum. Each array has an entry for each of its leave-one-out groups."""

    matrix: KernelMatrix
    problem: DualProblem
    optimum: DualSolution
    tol: float  # for refits; margins closer than this count as equal
    group_indices: Indices  # into `LeaveOneOutGroups`
    sample_indices: Indices  # into `problem`
    retained_fractions: Floats
    removed_coef: Floats  # the part of |β| that is removed with the group; if it is 0, the solution does not change
    is_last_of_class: Mask

    def compute_decision_values(self) -> Floats:
        return self.optimum.outputs[self.sample_indices] + self.optimum.intercept

    def compute_margins(self) -> Floats:
        return self.problem.y[self.sample_indices] * self.compute_decision_values()

    def find_free_indices(self) -> Indices:
        return self.problem.find_free_indices(self.optimum.dual_coef)


def compute_retained_bounds(problem: DualProblem, sample_indices: Indices, retained_fractions: Floats) -> Floats:
    """Return the bound on |β| of each sample after its leave-one-out group is removed."""
    return retained_fractions * np.maximum(problem.upper, -problem.lower)[sample_indices]


class FittedDualProblems:
    """A fitted SVM with its training data, as leave-one-out groups and as dual problems."""

    def __init__(self, unwrapped: UnwrappedEstimator, X: Any, y: Any, sample_weight: Any) -> None:
        self.estimator: BaseSVC | BaseSVR = unwrapped.estimator
        self.state = self.estimator.get_fitted_state()
        self.kernel = self.state.expansion.kernel
        self.is_tuned = unwrapped.is_tuned
        self.target_transform = unwrapped.target_transform
        self.classifying = isinstance(self.estimator, BaseSVC)
        self.classes = np.empty(0) if self.state.classes is None else self.state.classes
        self.breaks_ties = isinstance(self.estimator, BaseSVC) and bool(self.estimator.break_ties)
        self.backend = get_backend(self.estimator.device)
        self.options = SolverOptions(get_memory_budget(self.estimator.cache_size))

        self.X = validate_prediction_input(self.estimator, X)
        self._check_training_rows()
        row_count = self.X.shape[0]
        self.y = validate_y_true(y, row_count, self.classifying)
        row_targets, self.weights = self._encode_targets(validate_sample_weight(sample_weight, row_count))
        duplicate_groups = group_duplicate_rows(self.X)
        self.samples, self.matrix = self._create_samples(row_targets, duplicate_groups)
        self.targets = row_targets[self.samples.row_indices]
        self.groups = _create_leave_one_out_groups(self.samples, duplicate_groups)
        # A duplicate that stays in training and helps has another numeric target, or is one of a user's objects.
        duplicate_keys = duplicate_groups + 1j * row_targets if self.classifying else duplicate_groups
        self._has_retained_duplicates = (
            len(np.unique(duplicate_keys[self.samples.duplicate_indices])) < self.observation_count
        )
        self.decision_values: Floats = self.state.expansion.compute_outputs(self.X, self.backend)  # rows × outputs

        # Regression is solved for targets minus this offset, which the intercept absorbs.
        self.target_offset = 0.0 if self.classifying else float(np.median(self.targets))
        self.class_weights: Floats = np.ones(len(self.targets))  # for each unique sample
        if self.state.class_weight is not None:
            self.class_weights = self.state.class_weight[self.targets.astype(np.intp)]

    @property
    def observation_count(self) -> int:
        return int(self.groups.observation_counts.sum())

    @property
    def has_equal_weights(self) -> bool:
        return not np.ptp(self.weights[self.weights > 0])

    def _create_mismatch_error(self, reason: str) -> ValueError:
        return ValueError(
            f"The arguments do not match the training data of {type(self.estimator).__name__}: {reason}. "
            "Pass the X, y and sample_weight that were passed to fit, in the same row order."
        )

    def _check_training_rows(self) -> None:
        expected_row_count = self.state.training_shape[0]
        if self.X.shape[0] != expected_row_count:
            raise self._create_mismatch_error(f"X has {self.X.shape[0]:,} rows, not {expected_row_count:,}")
        difference = compare_support_vectors(self.X, self.state)
        if difference > SUPPORT_VECTOR_TOLERANCE:
            raise self._create_mismatch_error(
                f"X[model.support_] differs from model.support_vectors_ (relative difference {difference:.2g}, "
                f"tolerance {SUPPORT_VECTOR_TOLERANCE:g})"
            )

    def _encode_targets(self, weights: Floats) -> tuple[Floats, Floats]:
        """Return each row's target and weight as the solver received them."""
        if not self.classifying:
            return self.target_transform.apply(self.y), weights
        labels, label_indices = np.unique(self.y, return_inverse=True)
        code_by_label = {label: code for code, label in enumerate(self.classes.tolist())}
        codes = np.array([code_by_label.get(label, -1) for label in labels.tolist()])[label_indices]
        if len(np.unique(codes[(codes >= 0) & (weights > 0)])) < len(self.classes):
            raise self._create_mismatch_error("y lacks some of model.classes_")
        return codes.astype(np.float64), np.where(codes >= 0, weights, 0.0)  # class_weight can exclude a class

    def _create_samples(self, row_targets: Floats, duplicate_groups: Indices) -> tuple[UniqueSamples, KernelMatrix]:
        kernel_parameters = KernelParameters(self.kernel)
        training_set = create_training_set(self.X, row_targets, self.weights, kernel_parameters, self.backend)
        if not isinstance(self.kernel, Precomputed):
            return training_set.samples, training_set.matrix
        # A fit does not deduplicate the rows of a precomputed matrix.
        merged = deduplicate_samples(duplicate_groups[:, None].astype(np.float64), row_targets, self.weights)
        row_indices = training_set.samples.row_indices
        sample_indices = row_indices.argsort()[np.searchsorted(np.sort(row_indices), merged.row_indices)]
        return merged, training_set.matrix.select_rows(sample_indices)

    def _is_kernel_semidefinite(self) -> bool:
        """A user's kernel is tested on the training samples, or on a random subset of them."""
        if self.kernel.semidefinite is not None:
            return bool(self.kernel.semidefinite)
        indices = np.random.default_rng(0).permutation(len(self.matrix))[:_MAX_DEFINITENESS_SAMPLES]
        subset = self.matrix.select_rows(indices)
        return bool(check_semidefinite("precomputed", subset.compute_block(subset).T))

    @cached_property
    def non_optimality_reason(self) -> str | None:
        """Why the model is not the unique optimum of a convex problem, or None if it is."""
        if not self._is_kernel_semidefinite():
            return "the kernel is not positive semidefinite, so there is no feature space and no single optimum"
        if not self.state.certificate.converged:
            return "the fit stopped short of its optimum; fit it again without that limit"
        return None

    def generate_notes(self) -> Iterator[str]:
        if self.is_tuned:
            yield "The settings were chosen on these same rows, so the figures lean low. For a fair test, use errors()."
        if duplicate_count := np.count_nonzero(self.weights) - self.observation_count:
            yield f"{duplicate_count:,} rows are duplicates of others, and are left out together with them."
        if self._has_retained_duplicates:
            yield "Some rows have a duplicate that stays in training, so the figures may lean low."
        if isinstance(self.estimator, (NuSVC, NuSVR)):
            yield "Refits keep the C and epsilon that nu led to."
        if len(self.state.platt_parameters):
            yield "Labels are those of the decision values, not of the probabilities."

    def solve_subproblems(self) -> list[Subproblem]:
        """Return the problem of each class pair, or the one regression problem."""
        dense_coef = self.state.expansion.compute_dense_coef()
        sample_by_row = np.zeros(len(self.y), np.intp)
        sample_by_row[self.samples.duplicate_indices] = np.arange(len(self.targets)).repeat(self.samples.counts)
        support_samples = sample_by_row[self.state.support_indices]

        def solve_output(output_index: int, memory_budget: int) -> Subproblem:
            dual_coef = np.bincount(support_samples, dense_coef[output_index], len(self.targets)).astype(np.float64)
            indices, problem = self._create_problem(output_index, dual_coef)
            outputs = self.decision_values[self.samples.row_indices[indices], output_index] - self.target_offset
            return self._refine_solution(indices, problem, dual_coef[indices], outputs, memory_budget)

        output_count = len(dense_coef)
        return self.backend.map_problems(
            solve_output,
            range(output_count),
            self.options.memory_budget,
            sample_count=len(self.matrix) * math.sqrt(2 / max(output_count, 2)),
            entry_cost=self.matrix.entry_cost,
        )

    def _create_problem(self, output_index: int, dual_coef: Floats) -> tuple[Indices, DualProblem]:
        """Return the unique samples of one output, and its problem."""
        unit_bound = self.state.upper_bounds[output_index]
        if math.isinf(unit_bound):  # Σα = ‖w‖², which can only decrease as samples are removed
            bounds = np.full(len(dual_coef), 100 * np.abs(dual_coef).sum() or 1.0)
        else:
            bounds = unit_bound * self.samples.weights * self.class_weights
        if not self.classifying:
            problem = create_regression_problem(self.targets - self.target_offset, bounds, float(self.state.epsilon))
            return np.arange(len(dual_coef)), problem
        layout = OneVsOneLayout(len(self.classes))
        first_class, second_class = layout.pairs[output_index]
        indices = np.flatnonzero((self.targets == first_class) | (self.targets == second_class))
        signs = np.where(self.targets[indices] == layout.get_positive_class(output_index), 1.0, -1.0)
        return indices, create_classification_problem(signs, bounds[indices])

    def _refine_solution(
        self, indices: Indices, problem: DualProblem, dual_coef: Floats, outputs: Floats, memory_budget: int
    ) -> Subproblem:
        matrix = self.matrix.select_rows(indices)
        target_scale = float(np.ptp(problem.y)) / 2 or 1.0
        fit_tolerance = 2 * self.state.certificate.violation + 1e-6 * target_scale
        coef_norm = float(np.abs(dual_coef).sum())
        initial_coef = problem.snap_to_bounds(problem.make_feasible(dual_coef))
        is_infeasible = np.abs(initial_coef - dual_coef).sum() > 1e-8 * coef_norm
        if is_infeasible or check_optimality(problem, initial_coef, outputs).violation > fit_tolerance:
            raise self._create_mismatch_error("the model is not optimal for this y and sample_weight")

        is_small = len(matrix) <= MAX_SMALL_PROBLEM_SAMPLES
        tol = (_SMALL_PROBLEM_TOLERANCE if is_small else _LARGE_PROBLEM_TOLERANCE) * target_scale
        tol = min(max(tol, _OUTPUT_ROUNDING * matrix.scale.mean_diagonal * coef_norm), fit_tolerance)
        solver = DualSolver(matrix, replace(self.options, memory_budget=memory_budget))
        optimum = solver.solve(problem, tol, initial_coef)
        if optimum.primal_weights is None:
            optimum = optimum._replace(outputs=matrix.compute_matvec(optimum.dual_coef))

        group_indices = np.flatnonzero(np.isin(self.groups.sample_indices, indices))
        sample_indices = np.searchsorted(indices, self.groups.sample_indices[group_indices])
        retained_fractions = self.groups.retained_fractions[group_indices]
        if np.isinf(self.state.upper_bounds).any():  # under a hard margin, any remaining weight keeps the constraint
            retained_fractions = np.ceil(retained_fractions)
        retained_bounds = compute_retained_bounds(problem, sample_indices, retained_fractions)
        is_positive = problem.y > 0 if self.classifying else np.ones(len(matrix), bool)
        class_sizes = np.where(is_positive, is_positive.sum(), (~is_positive).sum())
        return Subproblem(
            matrix=matrix,
            problem=problem,
            optimum=optimum,
            tol=10 * max(tol, optimum.certificate.violation),
            group_indices=group_indices,
            sample_indices=sample_indices,
            retained_fractions=retained_fractions,
            removed_coef=np.maximum(np.abs(optimum.dual_coef[sample_indices]) - retained_bounds, 0),
            is_last_of_class=(class_sizes[sample_indices] == 1) & (retained_fractions == 0),
        )


@contextmanager
def rebuild_dual_problems(model: Any, X: Any, y: Any, sample_weight: Any) -> Iterator[FittedDualProblems]:
    """The block runs with the threads of the model's `n_jobs`."""
    unwrapped = unwrap_svm(model)
    X_encoded = unwrapped.encode(X)
    with use_threads(resolve_n_jobs(unwrapped.estimator.n_jobs)):
        yield FittedDualProblems(unwrapped, X_encoded, y, sample_weight)
