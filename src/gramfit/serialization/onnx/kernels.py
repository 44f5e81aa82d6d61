"""The decision values of a kernel expansion as a graph. As in `KernelExpansion`, its center c is subtracted first."""

import math
from typing import NamedTuple

import numpy as np

from gramfit.estimators.kernel_model import KernelExpansion
from gramfit.estimators.multiclass import OneVsOneLayout
from gramfit.kernels import Kernel, Laplacian, Polynomial, Precomputed, Product, Radial, Scaled, Sigmoid, Sum
from gramfit.kernels.standard import generate_monomial_steps
from gramfit.serialization.onnx.graph import Tensor, check_model_size
from gramfit.utils.matrices import center_rows
from gramfit.utils.typing import Floats, Indices

_MAX_BATCH_VECTORS = 256
_MAX_BATCH_DIFFERENCES = 2048  # for each input row
# Up to this γ‖v‖², computing ‖u − v‖² from u·v leaves an error of about 1e-12 in the exponent.
_MAX_EXPANDED_EXPONENT = 1e4


class _KernelOperands:
    """The rows u = x − c and the support vectors v = z − c. Without z, each row is paired with itself."""

    def __init__(self, center: Floats, x: Tensor, z: Tensor | None = None, *, uses_differences: bool = False) -> None:
        """With `uses_differences`, distances are computed from x − z, and not from inner products."""
        self.center = center
        self._x = x
        self._z = z
        self._uses_differences = uses_differences
        self._u = x - center
        self._v = None if z is None else z - center

    def compute_inner_products(self) -> Tensor:
        return (self._u * self._u).sum(1) if self._v is None else self._u @ self._v.transpose(1, 0)

    def compute_center_products(self) -> tuple[Tensor, Tensor]:
        """Return u·c as a column, and v·c as a row."""
        row_products = (self._u * self.center).sum(1)
        return row_products, row_products if self._v is None else (self._v * self.center).sum(1).transpose(1, 0)

    def compute_distances(self, *, squared: bool) -> Tensor:
        """Return squared Euclidean distances, or L1 distances, which require `uses_differences`."""
        u = self._u
        v = self._v
        if v is None:
            return (u * 0.0).sum(1)
        if self._uses_differences:
            differences = self._x.expand_dims(1) - self._z
            return (differences * differences if squared else abs(differences)).sum(2, keepdims=False)
        return (u * u).sum(1) + (u * -2.0) @ v.transpose(1, 0) + (v * v).sum(1).transpose(1, 0)


class _CenteredKernel(NamedTuple):
    """Kernel values as the back ends compute them, and the three terms that centering in feature space removes."""

    values: Tensor
    row_terms: Tensor | float = 0.0
    vector_terms: Tensor | float = 0.0
    constant: float = 0.0

    def add_centering_terms(self) -> Tensor:
        return self.values + self.row_terms + self.vector_terms + self.constant


def _evaluate_kernel(kernel: Kernel, operands: _KernelOperands) -> _CenteredKernel:
    match kernel:
        case Radial() | Laplacian():
            distances = operands.compute_distances(squared=isinstance(kernel, Radial))
            return _CenteredKernel((distances * -kernel.gamma).apply_operator("Exp"))
        case Sigmoid():
            row_products, vector_products = operands.compute_center_products()
            products = operands.compute_inner_products() + row_products + vector_products
            constant = kernel.create_centered_formula(operands.center).constant
            return _CenteredKernel((products * kernel.gamma + constant).apply_operator("Tanh"))
        case Polynomial():
            return _evaluate_polynomial(kernel, operands)
        case Scaled():
            inner = _evaluate_kernel(kernel.kernel, operands)
            return _CenteredKernel(
                inner.values * kernel.factor,
                inner.row_terms * kernel.factor,
                inner.vector_terms * kernel.factor,
                inner.constant * kernel.factor,
            )
        case Sum():
            left = _evaluate_kernel(kernel.left, operands)
            right = _evaluate_kernel(kernel.right, operands)
            return _CenteredKernel(
                left.values + right.values,
                left.row_terms + right.row_terms,
                left.vector_terms + right.vector_terms,
                left.constant + right.constant,
            )
        case Product():
            left_values = _evaluate_kernel(kernel.left, operands).add_centering_terms()
            right_values = _evaluate_kernel(kernel.right, operands).add_centering_terms()
            return _CenteredKernel(left_values * right_values)
    raise TypeError(
        "ONNX cannot evaluate this model's kernel, which is a function. "
        "Compose the kernel from gramfit.kernels, or use kernel='precomputed'."
    )


def _evaluate_polynomial(kernel: Polynomial, operands: _KernelOperands) -> _CenteredKernel:
    """Compute (s + a + b + t)^d − (s + a)^d − (s + b)^d + s^d by a recurrence in d, which avoids cancellation.

    Here t = γ u·v, a = γ u·c, b = γ v·c and s = γ c·c + coef0.
    """
    t = operands.compute_inner_products() * kernel.gamma
    if not kernel.degree:
        return _CenteredKernel(t * 0.0, constant=1.0)
    s = kernel.create_centered_formula(operands.center).constant
    a, b = (products * kernel.gamma for products in operands.compute_center_products())
    values = t
    row_terms = a
    vector_terms = b
    power = s
    for _ in range(kernel.degree - 1):
        values = (t + a + b + s) * values + t * (row_terms + vector_terms + power) + b * row_terms + a * vector_terms
        row_terms = row_terms * (a + s) + a * power
        vector_terms = vector_terms * (b + s) + b * power
        power *= s
    return _CenteredKernel(values, row_terms, vector_terms, power)


def _requires_differences(kernel: Kernel, max_squared_norm: float) -> bool:
    if isinstance(kernel, Radial):
        return kernel.gamma * max_squared_norm > _MAX_EXPANDED_EXPONENT
    operands = [value for value in vars(kernel).values() if isinstance(value, Kernel)]
    return isinstance(kernel, Laplacian) or any(_requires_differences(inner, max_squared_norm) for inner in operands)


def _compute_centered_features(kernel: Polynomial, u: Tensor, center: Floats) -> Tensor:
    """Follow `kernels.standard.compute_centered_features`: return φ(c + u) − φ(c)."""
    scale = math.sqrt(kernel.gamma)
    u = u * np.full(len(center), scale)
    center = scale * center
    if kernel.degree == 1:
        return u
    if kernel.coef0 > 0:
        u = u.apply_operator("Pad", [0, 0, 0, 1])
        center = np.append(center, math.sqrt(kernel.coef0))
    x = u + center
    differences = u.take([0]) * 0.0
    center_monomials = np.ones(1)
    for parents, variables, factors in generate_monomial_steps(len(center), kernel.degree):
        parent_monomials = center_monomials[parents]
        differences = (differences.take(parents) * x.take(variables) + u.take(variables) * parent_monomials) * factors
        center_monomials = factors * parent_monomials * center[variables]
    return differences


class _VectorBatches(NamedTuple):
    """The support vectors in batches of equal size. In a one-vs-one model, each batch is from one class.

    A batch is padded by repeating its last vector with coefficients of zero.
    """

    vector_indices: Indices  # (batch_count, batch_size)
    coef: Floats  # (batch_count, batch_size, coefficients_per_vector + 1); the last column is zero
    coef_columns: Indices  # (batch_count, output_count): each output's column of `coef`


def _create_batches(expansion: KernelExpansion, max_batch_size: int) -> _VectorBatches:
    output_count = expansion.output_count
    if expansion.class_counts is None:
        group_sizes = np.array([expansion.vector_count])
        output_indices = np.arange(output_count)[None]
    else:
        group_sizes = expansion.class_counts
        output_indices = OneVsOneLayout(len(group_sizes)).output_indices
    batch_size = min(max_batch_size, math.ceil(expansion.vector_count / len(group_sizes)))
    group_ends = group_sizes.cumsum()
    batch_starts = [np.arange(end - size, end, batch_size) for size, end in zip(group_sizes, group_ends, strict=True)]
    batch_groups = np.arange(len(group_sizes)).repeat([len(starts) for starts in batch_starts])
    values_per_vector = expansion.vectors.shape[1] + len(expansion.coef)
    check_model_size(len(batch_groups) * (batch_size * values_per_vector + output_count))

    unclipped_indices = np.concatenate(batch_starts)[:, None] + np.arange(batch_size)
    vector_indices = np.minimum(unclipped_indices, group_ends[batch_groups, None] - 1)
    coef = np.pad(expansion.coef.T, [(0, 0), (0, 1)])[vector_indices]
    coef[unclipped_indices != vector_indices] = 0
    coef_columns = np.full((len(group_sizes), output_count), len(expansion.coef))
    np.put_along_axis(coef_columns, output_indices, np.arange(output_indices.shape[1]), axis=1)
    return _VectorBatches(vector_indices, coef, coef_columns[batch_groups])


def _add_precomputed_products(expansion: KernelExpansion, X: Tensor, values: Tensor) -> Tensor:
    def add_batch(values: Tensor, training_indices: Tensor, coef: Tensor, coef_columns: Tensor) -> Tensor:
        return values + (X.take(training_indices) @ coef).take(coef_columns)

    batches = _create_batches(expansion, _MAX_BATCH_VECTORS)
    training_indices = np.asarray(expansion.vectors)[batches.vector_indices, 0].astype(np.int64)
    return X.graph.add_scan(add_batch, values, training_indices, batches.coef, batches.coef_columns)


def _add_kernel_products(expansion: KernelExpansion, X: Tensor, values: Tensor) -> Tensor:
    kernel = expansion.kernel
    center = expansion.center
    centered_vectors = center_rows(expansion.vectors, center)
    uses_differences = _requires_differences(kernel, float((centered_vectors * centered_vectors).sum(axis=1).max()))
    max_batch_size = _MAX_BATCH_VECTORS
    if uses_differences:
        max_batch_size = min(max_batch_size, max(_MAX_BATCH_DIFFERENCES // len(center), 1))
    batches = _create_batches(expansion, max_batch_size)
    vectors = expansion.vectors if isinstance(expansion.vectors, np.ndarray) else expansion.vectors.toarray()
    if expansion.coef_sum:
        values += _evaluate_kernel(kernel, _KernelOperands(center, X)).row_terms * expansion.coef_sum

    def add_batch(values: Tensor, z: Tensor, coef: Tensor, coef_columns: Tensor) -> Tensor:
        block = _evaluate_kernel(kernel, _KernelOperands(center, X, z, uses_differences=uses_differences))
        K = block.values if expansion.is_centered else block.add_centering_terms()
        return values + (K @ coef).take(coef_columns)

    return X.graph.add_scan(add_batch, values, vectors[batches.vector_indices], batches.coef, batches.coef_columns)


def compute_decision_values(expansion: KernelExpansion, X: Tensor) -> Tensor:
    """Follow `KernelExpansion.compute_outputs`: return rows × outputs."""
    if expansion.primal_weights is not None and isinstance(expansion.kernel, Polynomial):
        features = _compute_centered_features(expansion.kernel, X - expansion.center, expansion.center)
        return features @ expansion.primal_weights.T + expansion.intercepts
    intercepts = X.take([0]) * 0.0 + expansion.intercepts  # broadcast to the rows of X
    if not expansion.vector_count:
        return intercepts
    if isinstance(expansion.kernel, Precomputed):
        return _add_precomputed_products(expansion, X, intercepts)
    return _add_kernel_products(expansion, X, intercepts)


def compute_kernel_diagonal(expansion: KernelExpansion, X: Tensor) -> Tensor:
    """Follow `KernelExpansion.compute_diagonal`, but return a column."""
    return _evaluate_kernel(expansion.kernel, _KernelOperands(expansion.center, X)).values
