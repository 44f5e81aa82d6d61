"""Operations that treat dense and CSR matrices alike, and the interface of samples that stay on a GPU."""

import math
import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from scipy import sparse

from gramfit.utils.typing import Array, Floats, Indices, Matrix


def estimate_values_per_row(X: Matrix) -> int:
    """Return approximately how many values a row stores."""
    if sparse.issparse(X):
        return int(X.nnz // X.shape[0] + 1)  # type: ignore[union-attr]
    return int(math.prod(X.shape[1:]))


def center_rows(X: Matrix, center: Floats) -> Matrix:
    """Return X − center. Only columns that are at least half nonzero have a center, so sparse rows stay sparse."""
    if isinstance(X, np.ndarray):
        return X - center
    if not center.any():
        return X
    return sparse.csr_array(X) - sparse.csr_array(np.ones((X.shape[0], 1))) @ sparse.csr_array(center[None, :])


class DeviceMatrix(ABC):
    """A dense matrix on a device. Indexing copies only the selected rows to the host, in float64."""

    dtype = np.dtype(np.float64)
    ndim = 2
    shape: tuple[int, int]

    @abstractmethod
    def __getitem__(self, row_indices: Any) -> Floats: ...

    @abstractmethod
    def is_finite(self) -> bool:
        """Return whether no value is NaN or infinite."""

    @abstractmethod
    def compute_sample_hashes(self, targets: Floats) -> Array:
        """Return the hash of each row with its target: the same as `hashing` computes on the host."""

    @abstractmethod
    def project_rows(self, center: Floats, weights: Floats) -> Floats:
        """Return weights @ (X − center)ᵀ."""

    @abstractmethod
    def compare_rows(self, left_indices: Indices, right_indices: Indices) -> Indices:
        """Return the indices i at which the rows `left_indices[i]` and `right_indices[i]` differ."""

    def __len__(self) -> int:
        return self.shape[0]


def is_framework_array(values: object) -> bool:
    """Return whether `values` is a PyTorch tensor or a CuPy array, without importing either library."""
    torch = sys.modules.get("torch")
    cupy = sys.modules.get("cupy")
    return (torch is not None and isinstance(values, torch.Tensor)) or (
        cupy is not None and isinstance(values, cupy.ndarray)
    )


def convert_to_host(values: Any) -> Any:
    """Return a `DeviceMatrix`, a PyTorch tensor or a CuPy array as a NumPy array, and anything else unchanged."""
    if isinstance(values, DeviceMatrix):
        return values[:]
    if type(values) is np.ndarray or not is_framework_array(values):
        return values
    if hasattr(values, "get"):
        return values.get()
    return (values.double() if values.is_floating_point() else values).numpy(force=True)
