"""BLAS and LAPACK calls: triangular factors, QR updates, and pivoted or jittered Cholesky factorizations.

SciPy's high-level functions validate for longer than a small fit takes, and its low-level wrappers neither release the
GIL nor work in place on submatrices. `call_lapack` does both.
"""

import ctypes
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba.extending import get_cython_function_address
from scipy.linalg import cython_blas, lapack

from gramfit.utils.threads import generate_slices, get_thread_count, map_in_threads
from gramfit.utils.typing import Floats, Indices

_MIN_BAND_WIDTH = 256
_MIN_BAND_FLOPS = 10**7

EPSILON = float(np.finfo(np.float64).eps)
# Outside this range, a sum of squares may have overflowed, or lost digits to underflow.
_MIN_SAFE_SQUARE = 1e-280
_MAX_SAFE_SQUARE = 1e280
_QR_BLOCK_ROWS = 2048

_RELATIVE_JITTERS = (0.0, *10.0 ** np.arange(-13, 2, 2))


@cache
def _load_routine(name: str, argument_count: int) -> Any:
    library = "cython_blas" if name in cython_blas.__pyx_capi__ else "cython_lapack"
    address = get_cython_function_address(f"scipy.linalg.{library}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)(address)


def call_lapack(name: str, *arguments: Any) -> None:
    """Call the Fortran BLAS or LAPACK routine `name`. The arguments are not validated.

    A matrix must have contiguous columns, and expands to two arguments: its address and its leading dimension.
    """
    pointers: list[Any] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            pointers.append(argument.__array_interface__["data"][0])
            if argument.ndim == 2:
                leading_dimension = max(argument.strides[1] // argument.itemsize, len(argument), 1)
                pointers.append(ctypes.byref(ctypes.c_int(leading_dimension)))
        elif isinstance(argument, np.float32):
            pointers.append(ctypes.byref(ctypes.c_float(float(argument))))
        elif isinstance(argument, bytes):
            pointers.append(argument)
        elif isinstance(argument, float):
            pointers.append(ctypes.byref(ctypes.c_double(argument)))
        else:
            pointers.append(ctypes.byref(ctypes.c_int(argument)))
    _load_routine(name, len(pointers))(*pointers)


def add_cross_product(Z: Floats, total: Floats, sign: float = 1.0) -> None:
    """Add sign·ZᵀZ to the lower triangle of the Fortran-ordered `total`, in threads. Z has contiguous rows."""
    row_count, column_count = Z.shape
    if not row_count:
        return
    transposed = Z.T

    def add_band(band: slice) -> None:
        band_width = band.stop - band.start
        band_rows = transposed[band]
        call_lapack("dsyrk", b"L", b"N", band_width, row_count, sign, band_rows, 1.0, total[band, band])
        if band.stop < column_count:
            later_rows = transposed[band.stop :]
            block = total[band.stop :, band]
            call_lapack("dgemm", b"N", b"T", *block.shape, row_count, sign, later_rows, band_rows, 1.0, block)

    # Each thread gets one band of columns, and the bands have equal areas.
    band_count = min(
        get_thread_count(),
        math.ceil(column_count / _MIN_BAND_WIDTH),
        1 + row_count * column_count**2 // _MIN_BAND_FLOPS,
    )
    edges = [round(column_count * (1 - math.sqrt(1 - index / band_count))) for index in range(band_count + 1)]
    map_in_threads(add_band, list(map(slice, edges, edges[1:])))


def compute_column_norms(A: Floats) -> Floats:
    """Return the Euclidean norm of each column, also where its square would overflow or underflow."""
    if A.shape[1] == 1:  # a fast path for one target in a small fit
        squared_norm = float(np.vdot(A, A))
        if _MIN_SAFE_SQUARE < squared_norm < _MAX_SAFE_SQUARE:
            return np.array([squared_norm**0.5])
    squared_norms = np.einsum("ij,ij->j", A, A)
    norms: Floats = np.sqrt(squared_norms)
    is_unsafe = ~((squared_norms > _MIN_SAFE_SQUARE) & (squared_norms < _MAX_SAFE_SQUARE))
    if is_unsafe.any():
        norms[is_unsafe] = np.hypot.reduce(A[:, is_unsafe], axis=0, initial=0.0)
    return norms


def solve_triangular(R: Floats, B: Floats, *, transposed: bool = False) -> Floats:
    """Return R⁻¹B, or R⁻ᵀB, for an upper triangular R."""
    if not B.size:
        return np.zeros(B.shape)
    if R.flags.c_contiguous:
        return lapack.dtrtrs(R.T, B, lower=True, trans=not transposed)[0]
    return lapack.dtrtrs(R, B, trans=transposed)[0]


def solve_cholesky(R: Floats, B: Floats) -> Floats:
    """Return (RᵀR)⁻¹B for an upper triangular R."""
    return solve_triangular(R, solve_triangular(R, B, transposed=True))


def invert_upper_triangular(R: Floats) -> Floats:
    return lapack.dtrtri(R)[0] if len(R) else R


def invert_lower_triangular_in_place(L: Floats) -> None:
    """Invert the lower triangle of L, which has contiguous columns, and set the upper triangle to zero.

    Two threads invert the halves: [[A, 0], [B, C]] becomes [[A⁻¹, 0], [−C⁻¹BA⁻¹, C⁻¹]].
    """

    def invert_block(block: Floats) -> None:
        call_lapack("dtrtri", b"L", b"N", len(block), block, np.zeros(1, np.intc))

    call_lapack("dlaset", b"U", len(L) - 1, len(L) - 1, 0.0, 0.0, L[:, 1:])
    half = len(L) // 2
    if not half:
        invert_block(L)
        return
    A = L[:half, :half]
    B = L[half:, :half]
    C = L[half:, half:]
    map_in_threads(invert_block, [A, C])
    call_lapack("dtrmm", b"R", b"L", b"N", b"N", *B.shape, -1.0, A, B)
    call_lapack("dtrmm", b"L", b"L", b"N", b"N", *B.shape, 1.0, C, B)


def estimate_inverse_norm(R: Floats) -> float:
    """Return a lower estimate of ‖R⁻¹‖₂, by inverse iteration. LAPACK's 1-norm estimate grows with the dimension."""
    if not R.diagonal().all():
        return np.inf
    estimate = 1.0
    if not len(R):
        return estimate
    # The initial vector is deterministic, and not orthogonal to any regular pattern of columns.
    vector = np.sin(np.arange(1.0, len(R) + 1) ** 2)[:, None]
    for _ in range(2):
        vector = solve_cholesky(R, vector / np.sqrt(np.vdot(vector, vector)))
        estimate = float(np.vdot(vector, vector)) ** 0.25
        if not 0 < estimate < 1e70:
            return np.inf
    return estimate


def compute_r_factor(A: Floats) -> Floats:
    """Return R with RᵀR = AᵀA and no more rows than columns, by Householder QR."""
    if not A.size:
        return A
    # NumPy's QR is unblocked, and so slow, below 128 columns.
    reflectors, _, _ = lapack.dgeqrt(min(32, *A.shape), A)
    return np.triu(reflectors[: A.shape[1]])


def update_qr_factor(R: Floats, rows: Floats, *, is_triangular: bool = False) -> None:
    """Replace a square R by the R factor of [R; rows]. Both are Fortran-ordered, and both are overwritten.

    `is_triangular` says that `rows` is upper triangular too.
    """
    size = len(R)
    if size < 48:
        block_size = min(size, 4)
    elif size < 256:
        block_size = 8
    else:
        block_size = 32
    block_reflectors = np.empty((block_size, size), order="F")
    workspace = np.empty(block_size * size)
    triangular_row_count = len(rows) if is_triangular else 0
    call_lapack("dtpqrt", len(rows), size, triangular_row_count, block_size, R, rows, block_reflectors, workspace, 0)


def append_rows_to_factor(R: Floats, rows: Floats, *, is_triangular: bool = False) -> Floats:
    """Return the result of `update_qr_factor`, leaving the arguments unchanged."""
    R = np.array(R, np.float64, order="F")
    if rows.size:
        update_qr_factor(R, np.array(rows, np.float64, order="F"), is_triangular=is_triangular)
    return R


def compute_stacked_r_factor(R: Floats, blocks: Iterable[Floats]) -> Floats:
    """Return the R factor of the blocks of rows stacked on R, which need not be square."""
    for block in blocks:
        R = np.asarray(np.linalg.qr(np.vstack([block, R]), mode="r"))
    return R


def compute_principal_axes(A: Floats) -> Floats:
    """Return the right singular vectors of A as columns. In that basis, the columns of A are orthogonal."""
    R = compute_stacked_r_factor(A[:0], (A[row_slice] for row_slice in generate_slices(len(A), _QR_BLOCK_ROWS)))
    return np.linalg.svd(R, full_matrices=False).Vh.T


class PivotedCholesky(NamedTuple):
    """A[pivots][:, pivots] = LLᵀ on the leading `rank` pivots."""

    factor: Floats  # Fortran-ordered; its leading rank × rank block holds L in one triangle, and A in the other
    permutation: Indices  # of all rows, from 0; the pivots come first
    rank: int

    @property
    def pivots(self) -> Indices:
        return self.permutation[: self.rank]

    @property
    def leading_block(self) -> Floats:
        return self.factor[: self.rank, : self.rank]


def factorize_pivoted_cholesky(
    A: Floats, tol: float, *, lower: bool = True, overwrite: bool = False
) -> PivotedCholesky:
    """Factorize a positive semidefinite float64 matrix until no remaining diagonal entry exceeds `tol`.

    Only one triangle of A is read. With `overwrite`, A must have contiguous columns, and becomes the factor.
    """
    factor = A if overwrite else np.array(A, np.float64, order="F")
    size = len(factor)
    permutation = np.zeros(size, np.intc)
    rank = np.zeros(1, np.intc)
    info = np.zeros(1, np.intc)
    call_lapack(
        "dpstrf", b"L" if lower else b"U", size, factor, permutation, rank, float(tol), np.empty(2 * size), info
    )
    return PivotedCholesky(factor, permutation.astype(np.intp) - 1, int(rank[0]))


def retry_with_jitter[Result](factorize: Callable[[float], Result], relative_jitters: Iterable[float]) -> Result:
    """Return the first `factorize(relative_jitter)` that does not raise LinAlgError, or else raise LinAlgError."""
    for relative_jitter in relative_jitters:
        with suppress(np.linalg.LinAlgError):
            return factorize(relative_jitter)
    raise np.linalg.LinAlgError("The matrix is not positive semidefinite.")


def factorize_cholesky_with_jitter(A: Floats, scale: float, diagonal_shift: Floats) -> Floats:
    """Return L with LLᵀ = scale·A + diag(diagonal_shift), from A's lower triangle. L's upper triangle is undefined.

    If rounding makes the sum indefinite, a growing fraction of the largest diagonal entry is added to the diagonal.
    Raises LinAlgError if that does not help, as when A has overflowed.
    """
    info = np.zeros(1, np.intc)

    def factorize_shifted_matrix(relative_jitter: float) -> Floats:
        L = np.multiply(A, scale, order="F")
        L[np.diag_indices(len(L))] += diagonal_shift + relative_jitter * np.abs(L.diagonal()).max(initial=0)
        call_lapack("dpotrf", b"L", len(L), L, info)
        if info[0]:
            raise np.linalg.LinAlgError(f"The leading minor of order {info[0]} is not positive definite.")
        return L

    return retry_with_jitter(factorize_shifted_matrix, _RELATIVE_JITTERS)
