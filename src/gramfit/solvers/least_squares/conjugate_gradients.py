"""Solves (K + D)·x = b from kernel products alone, for a back end on which they are cheaper than storing K.

The preconditioner is BBᵀ + D, where BBᵀ is the Nyström approximation of K on its first samples, which are in no
meaningful order. B = K(all, landmarks)·L⁻ᵀ is never stored.
"""

import numpy as np
from scipy import linalg

from gramfit.backends.base import KernelMatrix
from gramfit.linalg.lapack import (
    add_cross_product,
    factorize_cholesky_with_jitter,
    factorize_pivoted_cholesky,
    invert_lower_triangular_in_place,
)
from gramfit.utils.threads import generate_slices
from gramfit.utils.typing import Floats

_MAX_LANDMARKS = 2048
_SAMPLES_PER_LANDMARK = 16
_RELATIVE_PIVOT_TOL = 1e-10
_CHUNK_ROWS = 8192
_RELATIVE_TOL = 1e-12
# The residual must halve within this many iterations.
_STALL_ITERATIONS = 100


class ConjugateGradients:
    """For a positive semidefinite `matrix` and a positive `diagonal_shift`."""

    def __init__(self, matrix: KernelMatrix, diagonal_shift: Floats) -> None:
        self._matrix = matrix
        self._shift = diagonal_shift[:, None]
        candidates = matrix.select_rows(slice(min(len(matrix) // _SAMPLES_PER_LANDMARK + 1, _MAX_LANDMARKS)))
        K = candidates.compute_block(candidates)
        cholesky = factorize_pivoted_cholesky(K, _RELATIVE_PIVOT_TOL * float(K.diagonal().max()), overwrite=True)
        if not cholesky.rank:
            raise np.linalg.LinAlgError("The kernel is zero on the landmarks.")
        self._landmarks = candidates.select_rows(cholesky.pivots)
        self._inverse_factor = np.asfortranarray(cholesky.leading_block)
        invert_lower_triangular_in_place(self._inverse_factor)
        cross_product = np.zeros((cholesky.rank, cholesky.rank), order="F")
        for rows in generate_slices(len(matrix), _CHUNK_ROWS):
            B = matrix.select_rows(rows).compute_product(self._landmarks, self._inverse_factor.T)
            add_cross_product(np.divide(B, np.sqrt(self._shift[rows]), order="C"), cross_product)
        self._capacitance_factor = factorize_cholesky_with_jitter(cross_product, 1.0, np.ones(cholesky.rank))

    def _apply_preconditioner(self, residuals: Floats) -> Floats:
        """(BBᵀ + D)⁻¹ = D⁻¹ − D⁻¹B(I + BᵀD⁻¹B)⁻¹BᵀD⁻¹."""
        projection = self._inverse_factor @ self._landmarks.compute_product(self._matrix, residuals / self._shift)
        weights = linalg.cho_solve((self._capacitance_factor, True), projection, check_finite=False)
        return (
            residuals - self._matrix.compute_product(self._landmarks, self._inverse_factor.T @ weights)
        ) / self._shift

    def solve(self, right_hand_sides: Floats) -> Floats:
        """Return the solution for a vector or a matrix, as accurately as the iteration gets before it stalls."""
        residuals = right_hand_sides.reshape(len(right_hand_sides), -1).copy()
        scales = np.abs(residuals).max(axis=0) + np.finfo(np.float64).tiny
        residuals /= scales
        solution = np.zeros_like(residuals)
        direction = np.zeros_like(residuals)
        previous_products = np.ones(len(scales))
        checkpoint_error = np.inf
        stalled_count = 0
        while (error := np.abs(residuals).max()) > _RELATIVE_TOL and stalled_count < _STALL_ITERATIONS:
            stalled_count += 1
            if error < checkpoint_error / 2:
                checkpoint_error = error
                stalled_count = 0
            preconditioned = self._apply_preconditioner(residuals)
            products = np.vecdot(residuals.T, preconditioned.T)
            direction = preconditioned + _divide_if_positive(products, previous_products) * direction
            image = self._matrix.compute_product(self._matrix, direction) + self._shift * direction
            step = _divide_if_positive(products, np.vecdot(direction.T, image.T))
            solution += step * direction
            residuals -= step * image
            previous_products = products
        return (solution * scales).reshape(right_hand_sides.shape)


def _divide_if_positive(numerators: Floats, denominators: Floats) -> Floats:
    """A column that is solved exactly has a zero denominator, and stays as it is."""
    return np.divide(numerators, denominators, out=np.zeros_like(numerators), where=denominators > 0)
