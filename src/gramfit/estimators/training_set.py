"""The first step of every exact kernel fit: deduplicate the samples, resolve the kernel, and create its matrix."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gramfit.backends.base import Backend, KernelMatrix
from gramfit.kernels import Kernel, Precomputed
from gramfit.kernels.resolution import KernelParameters, is_precomputed, resolve_kernel
from gramfit.utils.hashing import UniqueSamples, compute_row_hashes, deduplicate_samples
from gramfit.utils.matrices import convert_to_host
from gramfit.utils.typing import Array, Floats, Indices, Matrix
from gramfit.utils.validation import check_symmetric

_MAX_KERNEL_VALUE = 1e150


@dataclass(frozen=True, slots=True)
class TrainingSet:
    """The unique samples of a fit, under their kernel."""

    X: Matrix
    samples: UniqueSamples
    matrix: KernelMatrix  # its rows are `X[samples.row_indices]`
    center: Floats
    keys: Matrix  # what identifies a row: X itself, or the row index if X does not hold feature vectors
    gamma: float

    def __reduce__(self) -> tuple[Any, ...]:
        """A Dask worker creates the kernel matrix again, in the layout for its own processor."""
        matrix = self.matrix
        return _restore_training_set, (
            self.X,
            self.samples,
            matrix.kernel,
            matrix.backend,
            self.center,
            self.keys,
            self.gamma,
        )

    @property
    def feature_count(self) -> int | None:
        """The number of columns of X, or None if it holds arbitrary objects."""
        return None if self.X.dtype == object else int(self.X.shape[1])

    def compute_row_hashes(self) -> Array:
        """Return a hash of each unique sample's row. Samples that differ only in their target have the same one."""
        return compute_row_hashes(self.keys)[self.samples.row_indices]

    def select_vectors(self, row_indices: Indices) -> Matrix:
        """Return rows of X as a `KernelExpansion` stores them."""
        return (self.keys if isinstance(self.matrix.kernel, Precomputed) else self.X)[row_indices]


def _restore_training_set(
    X: Matrix, samples: UniqueSamples, kernel: Kernel, backend: Backend, center: Floats, keys: Matrix, gamma: float
) -> TrainingSet:
    matrix = backend.create_kernel_matrix(kernel, X, samples.row_indices, center)
    return TrainingSet(X, samples, matrix, center, keys, gamma)


def create_training_set(
    X: Matrix, targets: Floats, weights: Floats, kernel_parameters: KernelParameters, backend: Backend
) -> TrainingSet:
    """Prepare validated input for a fit. Raise ValueError if the kernel's values overflow or are not symmetric."""
    holds_kernel_values = is_precomputed(kernel_parameters.kernel)
    if holds_kernel_values:
        check_symmetric(X)
    if holds_kernel_values or X.dtype == object:
        keys = np.arange(len(targets), dtype=np.float64)[:, None]
        samples = deduplicate_samples(keys, targets, weights)
        # Such a kernel has no `gamma` to resolve, so it needs neither the variance nor the feature count.
        kernel, gamma = resolve_kernel(kernel_parameters, variance=0.0, feature_count=1)
        matrix = backend.create_kernel_matrix(kernel, X, samples.row_indices)
        return TrainingSet(X, samples, matrix, np.zeros(1), keys, gamma)

    samples = deduplicate_samples(X, targets, weights)
    layout = backend.create_row_layout(X, samples.row_indices)
    variance = layout.compute_moments(samples.weights).variance
    kernel, gamma = resolve_kernel(kernel_parameters, variance, X.shape[1])
    matrix = layout.create_kernel_matrix(kernel)
    if not (math.isfinite(variance) and matrix.scale.max_abs_value < _MAX_KERNEL_VALUE):
        raise ValueError(
            f"The kernel's values overflow: X contains values as large as {float(abs(convert_to_host(X)).max()):.3g}. "
            "Scale the columns, for example with sklearn.preprocessing.StandardScaler, or lower gamma or degree."
        )
    return TrainingSet(X, samples, matrix, layout.center, X, gamma)
