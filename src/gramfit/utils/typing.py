"""Type aliases for the arrays that pass between the layers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from scipy import sparse


class DataFrame(Protocol):
    """A pandas, Polars, Arrow or Dask table."""

    @property
    def columns(self) -> Any: ...


type Array = NDArray[Any]
type Floats = NDArray[np.floating[Any]]
type Indices = NDArray[np.intp]
type Mask = NDArray[np.bool_]
type FloatType = type[np.float32] | type[np.float64]
# Validated features: a C-ordered float64 array, or a float64 CSR array with sorted, unique column indices.
type Matrix = Floats | sparse.csr_array | sparse.csr_matrix
# What public methods accept, before validation.
type MatrixLike = ArrayLike | sparse.sparray | sparse.spmatrix | DataFrame | Sequence[Any]
type VectorLike = ArrayLike | DataFrame | Sequence[Any]
