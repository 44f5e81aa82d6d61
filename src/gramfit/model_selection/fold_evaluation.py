"""The task of an SVM search: out-of-fold decision values of one kernel, along a path of C."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gramfit.backends.base import Backend, GroupedCoefficients, KernelMatrix, RowLayout
from gramfit.estimators.multiclass import OneVsOneLayout
from gramfit.estimators.svm.training import FitConfig, fit_svc, fit_svr
from gramfit.kernels.resolution import KernelParameters, resolve_kernel
from gramfit.model_selection.fold_data import Fold
from gramfit.model_selection.task_runner import TaskResult
from gramfit.qp.options import SolverOptions
from gramfit.qp.problem import create_classification_problem, create_regression_problem
from gramfit.qp.tasks import PathProblem, StoppingCriteria
from gramfit.utils.threads import generate_slices
from gramfit.utils.typing import Floats, FloatType, Indices, Matrix

# Up to this value of k(x, x)·‖β‖, float32 leaves an error of about 0.001 in a decision value.
_MAX_FLOAT32_MAGNITUDE = 1e4
# Decision values of class pairs in one product. A batched back end needs larger calls to stay busy.
_MAX_PAIR_VALUES = 2**21
_MAX_BATCHED_PAIR_VALUES = 2**24
_MIN_BATCH_ROWS = 16
_MAX_FALLBACK_TOL = 0.01


class PathTask(NamedTuple):
    """SVMs that differ only in C, on some folds."""

    kernel_parameters: KernelParameters  # with a number for gamma, if the kernel has one
    epsilon: float  # 0 in classification
    C_values: tuple[float, ...]  # increasing
    criteria: StoppingCriteria
    folds: Sequence[Fold]


class _PathCoefficients(NamedTuple):
    dual_coef: Floats  # (fold_count, C_count, coefficients_per_sample, train_count), in LIBSVM's layout
    intercepts: Floats  # (fold_count, C_count, pair_count); NaN where SMO failed


class FoldEvaluator:
    """Evaluates `PathTask`s on one subsample, whose first `train_count` samples are sorted by class.

    A result holds, for each fold, values of shape (C_count, output_count, test_count). Regression and two classes have
    one output. More classes have a score each or, with `returns_pair_values`, a value for each class pair.
    """

    def __init__(
        self,
        X: Matrix,
        targets: Floats,
        train_count: int,
        class_count: int,
        returns_pair_values: bool,
        backend: Backend,
    ) -> None:
        self.X = X
        self.targets = targets
        self.train_count = train_count
        self.class_count = class_count  # 0 in regression
        self.returns_pair_values = returns_pair_values
        self.backend = backend
        self._pairs = OneVsOneLayout(max(class_count, 2))  # regression has one output too
        self._class_starts = np.searchsorted(targets[:train_count], np.arange(class_count + 1))
        self._row_layout: RowLayout | None = None
        self._layout_lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A Dask worker creates the row layout for its own device."""
        arguments = self.X, self.targets, self.train_count, self.class_count, self.returns_pair_values, self.backend
        return type(self), arguments

    def get_row_layout(self) -> RowLayout:
        """All tasks share one layout, which the first caller creates."""
        with self._layout_lock:
            if self._row_layout is None:
                self._row_layout = self.backend.create_row_layout(self.X, np.arange(len(self.targets)))
            return self._row_layout

    def get_data_key(self) -> object:
        X = self.X
        arrays = X if isinstance(X, np.ndarray) else (X.shape, X.data, X.indices, X.indptr)
        return arrays, self.targets, self.train_count, self.class_count, self.returns_pair_values

    def get_task_key(self, task: PathTask) -> object:
        return repr(task._replace(folds=())), [list(fold) for fold in task.folds]

    def evaluate_task(self, task: PathTask, options: SolverOptions) -> TaskResult:
        if options.is_past_deadline():
            return None
        kernel = resolve_kernel(task.kernel_parameters, 1.0, self.X.shape[1]).kernel
        matrix = self.get_row_layout().create_kernel_matrix(kernel)
        # A quarter of the budget holds coefficients, and the rest holds kernel values.
        bytes_per_fold = 8 * len(task.C_values) * max(self.class_count, 2) * self.train_count
        folds_per_batch = max(options.memory_budget // 4 // bytes_per_fold, 1)
        path_options = replace(options, memory_budget=options.memory_budget * 3 // 4)
        results = []
        for fold_slice in generate_slices(len(task.folds), folds_per_batch):
            folds = task.folds[fold_slice]
            solution = self._solve_paths(matrix, task, folds, path_options)
            for fold, dual_coef, intercepts in zip(folds, solution.dual_coef, solution.intercepts, strict=True):
                values = self._compute_test_values(matrix, dual_coef, intercepts, fold.test_indices)
                for C_index in np.flatnonzero(np.isnan(intercepts).any(axis=1)):
                    if not options.is_past_deadline():
                        values[C_index] = self._evaluate_with_full_solver(task, task.C_values[C_index], fold, options)
                    if options.is_past_deadline():
                        return None
                results.append(values)
        return results

    def _solve_paths(
        self, matrix: KernelMatrix, task: PathTask, folds: Sequence[Fold], options: SolverOptions
    ) -> _PathCoefficients:
        backend = self.backend
        fold_weights = np.array([fold.train_weights for fold in folds])
        C_values = np.array(task.C_values)
        if not self.class_count:
            train_slice = slice(0, self.train_count)
            problem = create_regression_problem(self.targets[train_slice], np.ones(self.train_count), task.epsilon)
            path = PathProblem(problem, fold_weights, C_values, task.criteria)
            solution = backend.solve_path(matrix.select_rows(train_slice), path, options)
            return _PathCoefficients(solution.dual_coef[:, :, None], solution.intercepts[:, :, None])

        pairs = self._pairs.pairs
        first_class_sign = self._pairs.first_class_sign
        class_slices = [slice(start, stop) for start, stop in pairwise(self._class_starts.tolist())]
        train_indices = np.arange(self.train_count)
        dual_coef = np.empty((len(folds), len(C_values), self.class_count - 1, self.train_count))
        intercepts = np.empty((len(folds), len(C_values), len(pairs)))

        def solve_pair(pair_index: int, memory_budget: int) -> None:
            first, second = pairs[pair_index]
            first_slice = class_slices[first]
            second_slice = class_slices[second]
            first_count = first_slice.stop - first_slice.start
            indices = np.concatenate([train_indices[first_slice], train_indices[second_slice]])
            signs = np.full(len(indices), -first_class_sign)
            signs[:first_count] = first_class_sign
            problem = create_classification_problem(signs, np.ones(len(indices)))
            path = PathProblem(problem, fold_weights.take(indices, axis=1), C_values, task.criteria)
            pair_options = options
            if memory_budget != options.memory_budget:
                pair_options = replace(options, memory_budget=memory_budget)
            solution = backend.solve_path(matrix.select_rows(indices), path, pair_options)
            intercepts[:, :, pair_index] = solution.intercepts
            dual_coef[:, :, second - 1, first_slice] = solution.dual_coef[:, :, :first_count]
            dual_coef[:, :, first, second_slice] = solution.dual_coef[:, :, first_count:]

        backend.map_problems(solve_pair, range(len(pairs)), options.memory_budget)
        return _PathCoefficients(dual_coef, intercepts)

    @np.errstate(over="ignore", invalid="ignore")  # such values have a NaN intercept, and are replaced
    def _compute_test_values(
        self, matrix: KernelMatrix, dual_coef: Floats, intercepts: Floats, test_indices: Indices
    ) -> Floats:
        """Return one fold's outputs. Each kernel value serves every C and every class pair."""
        C_count, pair_count = intercepts.shape
        coef = dual_coef.reshape(-1, self.train_count)
        support_indices = np.flatnonzero(coef.any(axis=0))
        coef = coef.take(support_indices, axis=1)
        magnitude = matrix.scale.mean_diagonal * np.vecdot(coef, coef).max() ** 0.5
        dtype: FloatType = (
            np.float32 if matrix.scale.is_float32_safe and magnitude < _MAX_FLOAT32_MAGNITUDE else np.float64
        )
        support_vectors = matrix.select_rows(support_indices)
        if pair_count == 1:
            products = matrix.select_rows(test_indices).compute_product(support_vectors, coef.T, dtype)
            return (products.T + intercepts)[:, None]

        # The output index is pair_index * C_count + C_index, so that a product reshapes to pairs × everything else.
        output_indices = self._pairs.output_indices[:, None, :] * C_count + np.arange(C_count)[:, None]
        grouped_coef = GroupedCoefficients(
            values=coef,
            group_starts=np.searchsorted(support_indices, self._class_starts),
            output_indices=output_indices.reshape(self.class_count, -1),
            output_count=pair_count * C_count,
        )
        max_values = _MAX_BATCHED_PAIR_VALUES if self.backend.cost_model.is_batched else _MAX_PAIR_VALUES
        output_count = pair_count if self.returns_pair_values else self.class_count
        values = np.empty((C_count, output_count, len(test_indices)), np.float32)
        for rows in generate_slices(len(test_indices), max(max_values // grouped_coef.output_count, _MIN_BATCH_ROWS)):
            pair_values = matrix.select_rows(test_indices[rows]).compute_product(support_vectors, grouped_coef, dtype).T
            pair_values += intercepts.T.reshape(-1, 1)
            outputs = self._convert_pair_values(pair_values.reshape(pair_count, -1))
            values[:, :, rows] = outputs.reshape(output_count, C_count, -1).swapaxes(0, 1)
        return values

    def _convert_pair_values(self, pair_values: Floats) -> Floats:
        if self.returns_pair_values or len(pair_values) == 1:
            return pair_values
        return self._pairs.compute_class_scores(pair_values, break_ties=True)

    def _evaluate_with_full_solver(self, task: PathTask, C: float, fold: Fold, options: SolverOptions) -> Floats:
        """Return the outputs of a separate fit, where SMO alone did not converge. A stall here issues no warning."""
        train_indices = fold.train_weights.nonzero()[0]
        X = self.X[train_indices]
        y = self.targets[train_indices]
        weights = fold.train_weights[train_indices]
        X_test = self.X[fold.test_indices]
        config = FitConfig(task.kernel_parameters, min(task.criteria.tol, _MAX_FALLBACK_TOL), options, self.backend)
        if not self.class_count:
            state = fit_svr(X, y, weights, config, C=C, epsilon=task.epsilon)
            return state.expansion.compute_outputs(X_test, self.backend).T

        # Until the last line, a positive value favors the first class of a pair. A class that the fold lacks loses.
        has_first, has_second = np.isin(self._pairs.pairs, y).T
        constant_values = np.where(has_first, 1.0, 0.0) - np.where(has_second, 1.0, 0.0)
        pair_values = constant_values[:, None].repeat(len(fold.test_indices), axis=1)
        if (is_fitted := has_first & has_second).any():
            outputs = fit_svc(X, y, weights, config, C=C).expansion.compute_outputs(X_test, self.backend).T
            pair_values[is_fitted] = OneVsOneLayout(len(np.unique(y))).first_class_sign * outputs
        return self._convert_pair_values(self._pairs.first_class_sign * pair_values)
