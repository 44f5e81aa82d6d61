"""The fitted state of every kernel model, and the evaluation of its decision functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gramfit.backends.base import Backend, GroupedCoefficients, KernelMatrix
from gramfit.backends.centering import UncenteredKernelMatrix
from gramfit.backends.registry import get_backend
from gramfit.estimators.multiclass import OneVsOneLayout
from gramfit.kernels import Kernel, Linear, Polynomial, Precomputed
from gramfit.kernels.standard import compute_centered_features
from gramfit.solvers.certificate import Certificate
from gramfit.utils.matrices import DeviceMatrix, center_rows, convert_to_host, estimate_values_per_row
from gramfit.utils.progress import ProgressBar
from gramfit.utils.threads import generate_row_slices, generate_slices, get_thread_count, map_in_threads
from gramfit.utils.typing import Array, Floats, Indices, Matrix

# Limits on one prediction batch: its input, its outputs, and the work between two progress updates.
_MAX_BATCH_INPUT_VALUES = 2**21
_MAX_BATCH_OUTPUT_VALUES = 2**22
_MAX_BATCH_FLOPS = 2e10
# A batched back end needs few and large calls, so only memory limits its batches.
_MAX_DEVICE_BATCH_VALUES = 2**26
_MIN_ROWS_PER_TASK = 256
_MAX_OUTPUT_VALUES_PER_TASK = 2**17


@dataclass(frozen=True, eq=False)
class KernelExpansion:
    """One or more functions f(x) = Σ coef_j·k(x, vectors_j) + intercept, with k centered at `center`.

    Attributes
    ----------
    kernel : Kernel
        The kernel k.
    center : ndarray of shape (n_features,)
        The point c that is subtracted from all samples. Polynomial kernels are centered at φ(c) in feature space.
    vectors : {ndarray, CSR matrix} of shape (n_vectors, n_features)
        The support vectors or landmarks. For a precomputed kernel, one column with their training indices.
    coef : ndarray of shape (n_outputs, n_vectors) or (n_classes - 1, n_vectors)
        The coefficients. With `class_counts`, they have the layout of `OneVsOneLayout`.
    intercepts : ndarray of shape (n_outputs,)
        The intercepts for the centered kernel.
    primal_weights : ndarray of shape (n_outputs, n_kernel_features) or None, default=None
        If present, predictions use f(x) = primal_weights·(φ(x) − φ(c)) + intercept: the same function, computed
        faster or more accurately.
    class_counts : ndarray of shape (n_classes,) or None, default=None
        The number of support vectors of each class, in a one-vs-one classifier.
    coef_sum : float, default=0.0
        Σ coef of a one-class model, which needs the part of k that centering removes.
    is_centered : bool, default=True
        False for a model without an intercept, whose coefficients belong to the uncentered kernel.
    """

    kernel: Kernel
    center: Floats
    vectors: Matrix
    coef: Floats
    intercepts: Floats
    primal_weights: Floats | None = None
    class_counts: Indices | None = None
    coef_sum: float = 0.0
    is_centered: bool = True

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties, which depend on the processor or the device."""
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}

    @property
    def output_count(self) -> int:
        return len(self.intercepts)

    @property
    def vector_count(self) -> int:
        return int(self.vectors.shape[0])

    @cached_property
    def _matrix_by_device(self) -> dict[str, KernelMatrix]:
        return {}

    @cached_property
    def _product_coefficients(self) -> Floats | GroupedCoefficients:
        """The coefficients in the form that `KernelMatrix.compute_product` multiplies fastest."""
        if self.coef_sum:
            return self.coef[0].copy()
        if self.class_counts is not None:
            return OneVsOneLayout(len(self.class_counts)).create_grouped_coefficients(self.coef, self.class_counts)
        if self.output_count == 1 and self.is_centered:
            group_starts = np.array([0, self.vector_count], np.intp)
            return GroupedCoefficients(np.ascontiguousarray(self.coef), group_starts, np.zeros((1, 1), np.intp), 1)
        return self.coef.T

    def get_kernel_matrix(self, backend: Backend) -> KernelMatrix:
        """Return the centered kernel matrix of `vectors`, which is created once for each device."""
        matrix = self._matrix_by_device.get(backend.device)
        if matrix is None:
            if isinstance(self.kernel, Precomputed):
                matrix = backend.create_kernel_matrix(self.kernel, None, self.vectors[:, 0].astype(np.intp))
            else:
                row_indices = np.arange(self.vector_count)
                matrix = backend.create_kernel_matrix(self.kernel, self.vectors, row_indices, self.center)
            self._matrix_by_device[backend.device] = matrix
        return matrix

    def _compute_center_features(self) -> Floats:
        assert isinstance(self.kernel, Polynomial)
        return compute_centered_features(self.kernel, np.empty((0, len(self.center))), self.center)[1]

    def with_coef_sum(self, coef_sum: float) -> KernelExpansion:
        """Return the expansion of a one-class model, whose coefficients sum to `coef_sum` and not to zero."""
        if self.primal_weights is None:
            return replace(self, coef_sum=coef_sum)
        primal_weights = self.primal_weights + coef_sum * self._compute_center_features()
        return replace(self, primal_weights=primal_weights, coef_sum=coef_sum)

    def compute_output_indices(self) -> Indices:
        """Return the output that each entry of `coef` belongs to, in an array of the same shape."""
        if self.class_counts is None:
            return np.broadcast_to(np.arange(self.output_count)[:, None], self.coef.shape)
        return OneVsOneLayout(len(self.class_counts)).output_indices.repeat(self.class_counts, axis=0).T

    def compute_dense_coef(self) -> Floats:
        """Return the coefficients with shape (n_outputs, n_vectors)."""
        dense_coef = np.zeros((self.output_count, self.vector_count))
        dense_coef[self.compute_output_indices(), np.arange(self.vector_count)] = self.coef
        return dense_coef

    def compute_uncentered_intercepts(self) -> Floats:
        """Return the intercepts for the uncentered kernel, which scikit-learn and LIBSVM report."""
        if not self.is_centered:
            return np.zeros(self.output_count)
        if self.primal_weights is not None and not self.coef_sum:
            return self.intercepts - self.primal_weights @ self._compute_center_features()
        row_terms, constant = self.get_kernel_matrix(get_backend()).get_centering_terms()
        # Transposed, so that each output's terms are added in the order of the vectors.
        terms = (self.coef * row_terms).T.ravel()
        offsets = np.bincount(self.compute_output_indices().T.ravel(), terms, self.output_count)
        return self.intercepts - offsets - self.coef_sum * constant

    def compute_diagonal(self, X: Matrix, backend: Backend) -> Floats:
        """Return k(x, x) for each row, under the centered kernel."""
        return self.get_kernel_matrix(backend).bind_rows(X, np.arange(X.shape[0])).compute_diagonal()

    def compute_outputs(
        self,
        X: Matrix,
        backend: Backend,
        transform: Callable[[Floats], Array] = np.transpose,
        progress_bar: ProgressBar | None = None,
    ) -> Array:
        """Return the concatenation of `transform(values)` over consecutive slices of the validated rows X.

        `values` is C-ordered, with shape (n_outputs, n_rows), and `transform` must put the rows first.
        """

        def finish_outputs(values: Floats, row_offset: int) -> Array:
            values += self.intercepts[:, None]
            if not math.isfinite(values.sum()):
                row_index = row_offset + int(np.argmin(np.isfinite(values).all(axis=0)))
                raise ValueError(
                    f"The decision value overflows at row index {row_index}. "
                    "Check that this row has the same units as the training data."
                )
            if progress_bar is not None:
                progress_bar.advance(values.shape[1])
            return transform(values)

        if isinstance(X, DeviceMatrix) and self.primal_weights is not None and isinstance(self.kernel, Linear):
            results = _map_column_slices(finish_outputs, X.project_rows(self.center, self.primal_weights), 0)
        elif self.primal_weights is not None or not self.coef.size:
            if X.shape[0] == 1:
                return finish_outputs(self._compute_primal_outputs(convert_to_host(X)), 0)
            results = map_in_threads(
                lambda rows: finish_outputs(self._compute_primal_outputs(X[rows]), rows.start),
                self._split_primal_rows(X),
            )
        elif X.shape[0] <= _MIN_ROWS_PER_TASK:
            return finish_outputs(self._compute_dual_outputs(X, slice(0, X.shape[0]), backend), 0)
        else:
            results = []
            for batch in generate_slices(X.shape[0], self._choose_batch_size(X, backend)):
                values = self._compute_dual_outputs(X, batch, backend)
                results += _map_column_slices(finish_outputs, values, batch.start)
        return results[0] if len(results) == 1 else np.concatenate(results)

    def _split_primal_rows(self, X: Matrix) -> list[slice]:
        extra_feature_count = 0 if self.primal_weights is None else max(self.primal_weights.shape[1] - X.shape[1], 0)
        return generate_row_slices(X.shape[0], self.output_count + estimate_values_per_row(X) + extra_feature_count)

    def _compute_primal_outputs(self, X: Matrix) -> Floats:
        if self.primal_weights is None or not isinstance(self.kernel, Polynomial):  # there are no support vectors
            return np.zeros((self.output_count, X.shape[0]))
        with np.errstate(over="ignore", invalid="ignore"):
            features, _ = compute_centered_features(self.kernel, center_rows(X, self.center), self.center)
            return np.ascontiguousarray((features @ self.primal_weights.T).T)

    def _choose_batch_size(self, X: Matrix, backend: Backend) -> int:
        values_per_row = estimate_values_per_row(X)
        min_size = _MIN_ROWS_PER_TASK * get_thread_count()
        if backend.cost_model.is_batched:
            return max(_MAX_DEVICE_BATCH_VALUES // (values_per_row + self.output_count), _MIN_ROWS_PER_TASK)
        row_flops = self.vector_count * self.get_kernel_matrix(backend).entry_cost
        size = max(min(_MAX_BATCH_INPUT_VALUES // values_per_row, int(_MAX_BATCH_FLOPS / row_flops)), 2 * min_size)
        return min(size, max(_MAX_BATCH_OUTPUT_VALUES // self.output_count, min_size))

    def _compute_dual_outputs(self, X: Matrix, batch: slice, backend: Backend) -> Floats:
        """Return the outputs of the rows `X[batch]` without their intercepts, with shape (n_outputs, n_rows)."""
        columns = self.get_kernel_matrix(backend)
        if not self.is_centered:
            columns = UncenteredKernelMatrix(columns)
        rows = columns.bind_rows(X, np.arange(batch.start, batch.stop))
        product = rows.compute_product(columns, self._product_coefficients)
        if self.coef_sum:
            return (self.coef_sum * rows.get_centering_terms()[0] + product)[None, :]
        return product.T


def _map_column_slices(function: Callable[[Floats, int], Array], values: Floats, offset: int) -> list[Array]:
    """Return `function(columns, offset of their first)` for contiguous blocks of the columns of `values`.

    Votes and probabilities of many outputs are expensive enough to compute in threads.
    """
    output_count, column_count = values.shape
    if output_count == 1:
        return [function(values, offset)]
    size = min(math.ceil(column_count / get_thread_count()), _MAX_OUTPUT_VALUES_PER_TASK // output_count)
    return map_in_threads(
        lambda columns: function(np.ascontiguousarray(values[:, columns]), offset + columns.start),
        generate_slices(column_count, max(size, _MIN_ROWS_PER_TASK)),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class KernelModelState:
    """Everything that the fit of a support vector machine, `KernelRidge` or a Nyström model computes.

    A field that does not apply to a model keeps its default.

    Attributes
    ----------
    expansion : KernelExpansion
        The decision functions.
    certificate : Certificate
        The optimality check.
    gamma : float
        The numeric value of the `gamma` parameter.
    feature_count : int or None
        The number of input features, or None if the samples are arbitrary objects.
    feature_names : ndarray of shape (n_features,) or None, default=None
        The names of the input features.
    support_indices : ndarray of shape (n_vectors,) or None, default=None
        The training row of each vector of the expansion.
    training_shape : tuple of int, default=()
        The shape of the training matrix of a support vector machine.
    iteration_counts : ndarray of shape (n_outputs,) or (1,), default=empty
        The solver steps for each output of a support vector machine, or the passes of a Nyström model.
    squared_weight_norms : ndarray of shape (n_outputs,), default=empty
        ‖w‖² of each output of a support vector machine.
    upper_bounds : ndarray of shape (n_outputs,), default=empty
        For each output of a support vector machine, the upper bound on α for a sample of weight 1.
    classes : ndarray of shape (n_classes,) or None, default=None
        The class labels.
    class_weight : ndarray of shape (n_classes,) or None, default=None
        The multiplier of C for each class.
    platt_parameters : ndarray of shape (n_outputs, 2) or (0, 2), default=empty
        The slope and the offset of each output, with which its log-odds are slope·f + offset.
    conformal_residuals : ndarray of shape (2, n_residuals), default=empty
        Sorted absolute out-of-fold residuals, and the coverage of each.
    epsilon : float, default=nan
        The half-width of the tube in support vector regression.
    target_shape : tuple of int, default=()
        The shape of one sample's target: () if y had one dimension, otherwise (n_targets,).
    alpha : float, default=nan
        The penalty of `KernelRidge`.
    alpha_search : tuple of two ndarrays or None, default=None
        The penalties that `KernelRidge` compared, and their leave-one-out errors.
    """

    expansion: KernelExpansion
    certificate: Certificate
    gamma: float
    feature_count: int | None
    feature_names: Array | None = None
    support_indices: Array | None = None
    training_shape: tuple[int, ...] = ()
    iteration_counts: Array = field(default_factory=partial(np.empty, 0, np.int64))
    squared_weight_norms: Floats = field(default_factory=partial(np.empty, 0))
    upper_bounds: Floats = field(default_factory=partial(np.empty, 0))
    classes: Array | None = None
    class_weight: Floats | None = None
    platt_parameters: Floats = field(default_factory=partial(np.empty, (0, 2)))
    conformal_residuals: Floats = field(default_factory=partial(np.empty, (2, 0)))
    epsilon: float = math.nan
    target_shape: tuple[int, ...] = ()
    alpha: float = math.nan
    alpha_search: tuple[Floats, Floats] | None = None

    @property
    def is_calibrated(self) -> bool:
        """Whether the model can predict probabilities or intervals."""
        return bool(self.platt_parameters.size or self.conformal_residuals.size)
