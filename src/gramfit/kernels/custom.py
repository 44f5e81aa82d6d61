"""Kernels whose values come from the user, and a test of whether a kernel is positive semidefinite."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from scipy import linalg, sparse

from gramfit.kernels.standard import Kernel
from gramfit.utils.typing import Floats, Matrix, MatrixLike

_MAX_SPECTRUM_SAMPLES = 10_000


def _convert_to_dense(values: Any) -> Floats:
    return np.asarray(values.toarray() if sparse.issparse(values) else values, np.float64)


@dataclass(frozen=True)
class Custom(Kernel):
    """Kernel defined by a function.

    Parameters
    ----------
    function : callable
        ``function(X, Z)`` returns the kernel values, with shape (len(X), len(Z)). Estimators call it on blocks of
        samples, one call at a time. The samples may be arbitrary objects, such as strings.

    See Also
    --------
    Precomputed : Pass the kernel values themselves.
    """

    function: Callable[[Any, Any], Any]

    def __call__(self, X: Any, Z: Any = None) -> Floats:
        return self.compute_block(X, X if Z is None else Z)

    def compute_block(self, X: Matrix, Z: Matrix) -> Floats:
        K = _convert_to_dense(self.function(X, Z))
        expected_shape = tuple(samples.shape[0] if sparse.issparse(samples) else len(samples) for samples in (X, Z))
        if K.shape != expected_shape:
            raise ValueError(
                f"The kernel function returned shape {K.shape} for {expected_shape[0]} and {expected_shape[1]} "
                f"samples. Expected the values of all pairs, with shape {expected_shape}."
            )
        if not np.isfinite(K).all():
            raise ValueError("The kernel function returned NaN or infinity. Expected a finite value for every pair.")
        return K

    @property
    def semidefinite(self) -> None:
        """Always None, which means unknown."""
        return None


@dataclass(frozen=True)
class Precomputed(Kernel):
    """Marker for input that already holds the kernel values, with one column for each training sample.

    It is equivalent to ``kernel="precomputed"``.

    See Also
    --------
    Custom : A kernel defined by a function.
    """

    _is_composable: ClassVar[bool] = False

    def compute_block(self, X: Matrix, Z: Matrix) -> Floats:
        return _convert_to_dense(X)

    @property
    def semidefinite(self) -> None:
        """Always None, which means unknown."""
        return None


@dataclass(frozen=True)
class Spectrum:
    """The extreme eigenvalues of a kernel matrix.

    Its truth value is `semidefinite`.

    Attributes
    ----------
    semidefinite : bool
        Whether the matrix is symmetric and has no negative eigenvalue, up to rounding.
    symmetric : bool
        Whether the matrix is symmetric, up to rounding.
    smallest : float
        Smallest eigenvalue of (K + Kᵀ) / 2.
    largest : float
        Largest eigenvalue of (K + Kᵀ) / 2.

    See Also
    --------
    check_semidefinite : Returns this record.
    """

    semidefinite: bool
    symmetric: bool
    smallest: float
    largest: float

    def __bool__(self) -> bool:
        return self.semidefinite


def _convert_to_kernel(kernel: object) -> Kernel:
    if isinstance(kernel, Kernel):
        return kernel
    if callable(kernel):
        return Custom(kernel)
    if kernel == "precomputed":
        return Precomputed()
    raise ValueError(f"kernel must be an object from gramfit.kernels, a function or 'precomputed'. Got {kernel!r}.")


def check_semidefinite(kernel: Kernel | Callable[..., Any] | Literal["precomputed"], X: MatrixLike) -> Spectrum:
    """Test whether a kernel matrix is symmetric and positive semidefinite, up to rounding.

    A failure proves that the kernel has no feature map. A pass applies to these samples only.

    Parameters
    ----------
    kernel : Kernel, callable or "precomputed"
        Kernel to test.
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        At most 10,000 samples. With "precomputed", the kernel matrix, of shape (n_samples, n_samples).

    Returns
    -------
    Spectrum
        The result, which is true if the test passed, and the extreme eigenvalues.

    See Also
    --------
    Kernel.semidefinite : What is known about a kernel on all inputs.

    Examples
    --------
    >>> from gramfit.kernels import Radial, Sigmoid
    >>> X = [[1.0], [2.0], [3.0]]
    >>> bool(check_semidefinite(Radial(), X)), bool(check_semidefinite(Sigmoid(), X))
    (True, False)
    """
    samples: Any = X
    sample_count = samples.shape[0] if hasattr(samples, "shape") else len(samples)
    if sample_count > _MAX_SPECTRUM_SAMPLES:
        raise ValueError(f"X has {sample_count:,} rows, and the limit is {_MAX_SPECTRUM_SAMPLES:,}. Pass a subsample.")
    K = _convert_to_kernel(kernel)(samples)
    if K.shape != (sample_count, sample_count):
        raise ValueError(f"A precomputed kernel matrix must be square. Got shape {K.shape}.")
    smallest, largest = linalg.eigvalsh((K + K.T) / 2)[[0, -1]].tolist()
    was_computed_in_float32 = bool((K.astype(np.float32) == K).all() and (K % 1).any())
    relative_error = np.finfo(np.float32).eps if was_computed_in_float32 else sample_count * np.finfo(float).eps
    tolerance = 10 * relative_error * max(largest, -smallest)
    is_symmetric = bool(np.abs(K - K.T).max() <= tolerance)
    return Spectrum(is_symmetric and smallest >= -float(tolerance), is_symmetric, smallest, largest)
