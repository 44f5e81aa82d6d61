"""Least squares in a kernel's feature space: f(x) = Σ β_j·k(x, x_j) + b, where

    (K + α·W⁻¹)·β + b = y,    Σβ = 0.

Without an intercept, b = 0 and Σβ is unconstrained.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from gramfit.backends.base import KernelMatrix
from gramfit.backends.cholesky import CholeskyFactor
from gramfit.linalg.lapack import EPSILON, compute_column_norms
from gramfit.solvers.certificate import LinearCertificate
from gramfit.solvers.least_squares.conjugate_gradients import ConjugateGradients
from gramfit.solvers.least_squares.solve import compute_half_squared_norm, compute_max_ratio, create_certificate
from gramfit.utils.resources import check_memory
from gramfit.utils.typing import Floats, FloatType

# Up to this many rows, an eigendecomposition serves a search for α faster than a factorization for each candidate.
_MAX_EIGEN_SEARCH_ROWS = 1500
# Float32 is faster from this many rows, if α is at least this fraction of the weighted diagonal.
_MIN_FLOAT32_ROWS = 2500
_MIN_FLOAT32_RELATIVE_ALPHA = 2e-4
# An eigenvalue below this fraction of the trace is a rounding error.
_MIN_RELATIVE_EIGENVALUE = 1e-14
_MAX_PASSES = 29
# From this many rows, a GPU iterates on kernel products instead of factorizing the matrix on the host.
_MIN_ITERATIVE_ROWS = 4000


class KernelRidgeSolution(NamedTuple):
    dual_coef: Floats  # (row_count, target_count)
    intercept: Floats
    certificate: LinearCertificate


class LeaveOneOutTerms(NamedTuple):
    residuals: Floats  # e = αβ/weight
    one_minus_leverages: Floats


class _Spectrum(NamedTuple):
    """The eigendecomposition of √W·K·√W; with an intercept, on the orthogonal complement of √W·1."""

    eigenvalues: Floats
    eigenvectors: Floats


class _Iterate(NamedTuple):
    dual_coef: Floats
    outputs: Floats  # Kβ
    intercept: Floats  # for the centered targets
    equation_residuals: Floats


def _check_matrix_memory(row_count: int, matrix_count: float) -> None:
    def get_remedy(usable_bytes: float) -> str:
        max_rows = math.sqrt(usable_bytes / 8 / matrix_count)
        return f"Fit at most {max_rows:,.0f} rows, or use SVR, which does not store the matrix."

    subject = f"The kernel matrix of {row_count:,} unique rows"
    check_memory(matrix_count * 8 * row_count**2, subject, get_remedy, usable_fraction=0.9)


class _BorderedInverse[Factor: CholeskyFactor | ConjugateGradients]:
    """The inverse of the whole system from a factor of K + αW⁻¹, with the intercept eliminated."""

    def __init__(self, factor: Factor, size: int, fit_intercept: bool) -> None:
        self._factor = factor
        self._ones_solution = factor.solve(np.ones(size)) if fit_intercept else None

    def solve(self, right_hand_sides: Floats) -> Floats:
        solution = self._factor.solve(right_hand_sides)
        if self._ones_solution is None:
            return solution
        return solution - np.outer(self._ones_solution, solution.sum(axis=0) / self._ones_solution.sum())

    def compute_diagonal(self: _BorderedInverse[CholeskyFactor]) -> Floats:
        diagonal = self._factor.compute_inverse_diagonal()
        if self._ones_solution is None:
            return diagonal
        return diagonal - self._ones_solution**2 / self._ones_solution.sum()


class KernelRidgeSystem:
    """The equations for unique rows with their weights and targets. Without an intercept, `matrix` is uncentered."""

    def __init__(self, matrix: KernelMatrix, weights: Floats, Y: Floats, fit_intercept: bool) -> None:
        self._matrix = matrix
        self._weights = weights
        self._root_weights = np.sqrt(weights)[:, None]
        self._fit_intercept = fit_intercept
        self._averaging_weights = weights * (1 / weights.sum()) if fit_intercept else np.zeros(len(weights))
        self._target_means = self._averaging_weights @ Y
        self._Y = Y - self._target_means
        self._target_magnitudes = np.abs(self._Y).max(axis=0)
        self._diagonal = np.abs(matrix.compute_diagonal())
        self._spectrum: _Spectrum | None = None
        self.trace = float(weights @ self._diagonal) or 1.0

    @property
    def has_cheap_eigendecomposition(self) -> bool:
        return len(self._matrix) <= _MAX_EIGEN_SEARCH_ROWS

    def _compute_spectrum(self) -> _Spectrum:
        _check_matrix_memory(len(self._matrix), 4.1)
        root_weights = self._root_weights[:, 0]
        A = self._matrix.compute_block(self._matrix).T
        A *= root_weights
        A *= root_weights[:, None]
        if not self._fit_intercept:
            return _Spectrum(*linalg.eigh(A, overwrite_a=True, driver="evd"))
        # The reflection I − vvᵀ maps √W·1 to the first axis.
        v = root_weights / np.linalg.norm(root_weights)
        v[0] += 1
        v /= math.sqrt(v[0])
        update = A @ v - (v @ A @ v / 2) * v
        A -= np.outer(v, update)
        A -= np.outer(update, v)
        eigenvalues, eigenvectors = linalg.eigh(A[1:, 1:], overwrite_a=True, driver="evd")
        eigenvectors = np.pad(eigenvectors, [(1, 0), (0, 0)])
        eigenvectors -= np.outer(v, v @ eigenvectors)
        return _Spectrum(eigenvalues, eigenvectors)

    def _compute_pseudoinverse(self, alpha: float) -> _Spectrum:
        """Return the eigenvectors with 1/(λ + α), or with 0 where λ + α is a rounding error."""
        if self._spectrum is None:
            self._spectrum = self._compute_spectrum()
        shifted = self._spectrum.eigenvalues + alpha
        is_significant = np.abs(shifted) > _MIN_RELATIVE_EIGENVALUE * self.trace
        return _Spectrum(1 / np.where(is_significant, shifted, np.inf), self._spectrum.eigenvectors)

    def _apply_spectral_filter(self, eigenvectors: Floats, factors: Floats, values: Floats) -> Floats:
        """Return V·diag(factors)·Vᵀ·√W·values."""
        return eigenvectors @ (factors[:, None] * (eigenvectors.T @ (self._root_weights * values)))

    def _factorize_system(self, alpha: float, dtype: FloatType = np.float64) -> _BorderedInverse[CholeskyFactor] | None:
        """Return None if K + αW⁻¹ is not positive definite in precision `dtype`."""
        _check_matrix_memory(len(self._matrix), 0.55)
        try:
            factor = self._matrix.backend.factorize_cholesky(self._matrix, alpha / self._weights, dtype)
        except np.linalg.LinAlgError:
            return None
        return _BorderedInverse(factor, len(self._matrix), self._fit_intercept)

    def _evaluate_iterate(self, dual_coef: Floats, alpha: float) -> _Iterate:
        # With a vector of coefficients, a back end may exploit the symmetry of K.
        coef = dual_coef[:, 0].copy() if dual_coef.shape[1] == 1 else dual_coef
        outputs = self._matrix.compute_product(self._matrix, coef).reshape(dual_coef.shape)
        residuals = self._Y - outputs - dual_coef * (alpha / self._weights[:, None])
        intercept = self._averaging_weights @ residuals
        return _Iterate(dual_coef, outputs, intercept, residuals - intercept)

    def _certify_iterate(self, iterate: _Iterate, alpha: float, pass_count: int) -> KernelRidgeSolution:
        dual_coef, outputs, intercept, equation_residuals = iterate
        weighted_targets = self._root_weights * self._Y
        weighted_residuals = self._root_weights * equation_residuals
        term_magnitudes = self._target_magnitudes + 1e-6 * self._diagonal.max() * np.abs(dual_coef).sum(axis=0)
        loss = compute_half_squared_norm(self._root_weights * (self._Y - outputs - intercept))
        relative_residual = compute_max_ratio(
            compute_column_norms(weighted_residuals), compute_column_norms(weighted_targets)
        )
        certificate = create_certificate(
            violation=compute_max_ratio(np.abs(equation_residuals), term_magnitudes),
            primal=loss + alpha * float(np.vdot(dual_coef, outputs)) / 2,
            gap=compute_half_squared_norm(weighted_residuals),
            null_objective=compute_half_squared_norm(weighted_targets),
            condition=math.sqrt(1 + self.trace / max(alpha, _MIN_RELATIVE_EIGENVALUE * self.trace)),
            rounding_error=max(relative_residual, EPSILON),
            pass_count=pass_count,
        )
        return KernelRidgeSolution(dual_coef, intercept + self._target_means, certificate)

    def _solve_by_cholesky(self, alpha: float, dtype: FloatType, max_error: float) -> KernelRidgeSolution | None:
        inverse = self._factorize_system(alpha, dtype)
        return None if inverse is None else self._solve_with_refinement(inverse, alpha, max_error)

    def _solve_by_conjugate_gradients(self, alpha: float) -> KernelRidgeSolution | None:
        try:
            solver = ConjugateGradients(self._matrix, alpha / self._weights)
        except np.linalg.LinAlgError:
            return None
        inverse = _BorderedInverse(solver, len(self._matrix), self._fit_intercept)
        return self._solve_with_refinement(inverse, alpha, max_error=1e-5)

    def _solve_with_refinement(
        self, inverse: _BorderedInverse[Any], alpha: float, max_error: float
    ) -> KernelRidgeSolution | None:
        """Refine β with float64 residuals until they are rounding errors. Return None if they exceed `max_error`."""
        dual_coef: Floats = np.zeros(self._Y.shape)
        residuals: Floats = self._Y
        previous_error = 1.0
        for pass_count in range(2, _MAX_PASSES + 1):
            dual_coef = dual_coef + inverse.solve(residuals)
            iterate = self._evaluate_iterate(dual_coef, alpha)
            residuals = iterate.equation_residuals
            error = compute_max_ratio(np.abs(residuals), self._target_magnitudes)
            if error < 1e-11 or not error < previous_error / 4:
                return self._certify_iterate(iterate, alpha, pass_count) if error < max_error else None
            previous_error = error
        return None

    def _solve_by_eigendecomposition(self, alpha: float) -> KernelRidgeSolution:
        inverse_eigenvalues, eigenvectors = self._compute_pseudoinverse(alpha)
        dual_coef = self._root_weights * self._apply_spectral_filter(eigenvectors, inverse_eigenvalues, self._Y)
        iterate = self._evaluate_iterate(dual_coef, alpha)
        if not alpha:  # no β can change the residual in the null space of the kernel matrix
            range_indicator = np.where(inverse_eigenvalues != 0, 1.0, 0.0)
            projected = self._apply_spectral_filter(eigenvectors, range_indicator, iterate.equation_residuals)
            iterate = iterate._replace(equation_residuals=projected / self._root_weights)
        return self._certify_iterate(iterate, alpha, 2)

    def solve_system(self, alpha: float) -> KernelRidgeSolution:
        """Use the fastest method that converges: conjugate gradients, Cholesky, or an eigendecomposition."""
        solution = None
        if (
            self._matrix.backend.cost_model.is_batched
            and len(self._matrix) >= _MIN_ITERATIVE_ROWS
            and self._matrix.kernel.semidefinite
            and alpha > _MIN_RELATIVE_EIGENVALUE * self.trace
        ):
            solution = self._solve_by_conjugate_gradients(alpha)
        if solution is None and self._spectrum is None:
            if (
                len(self._matrix) >= _MIN_FLOAT32_ROWS
                and self._matrix.scale.is_float32_safe
                and alpha > _MIN_FLOAT32_RELATIVE_ALPHA * (self._weights * self._diagonal).max()
            ):
                solution = self._solve_by_cholesky(alpha, np.float32, max_error=1e-9)
            if solution is None:
                solution = self._solve_by_cholesky(alpha, np.float64, max_error=1e-5)
        return self._solve_by_eigendecomposition(alpha) if solution is None else solution

    def compute_leave_one_out_terms(self, alpha: float, *, is_search: bool = False) -> LeaveOneOutTerms:
        """`is_search` says that calls for other penalties will follow."""
        # α cancels in e/(1 − h), unless it is exactly 0.
        alpha = max(alpha, 1e-3 * _MIN_RELATIVE_EIGENVALUE * self.trace)
        prefers_cholesky = self._spectrum is None and len(self._matrix) > (_MAX_EIGEN_SEARCH_ROWS if is_search else 1)
        if prefers_cholesky and alpha > 1e2 * _MIN_RELATIVE_EIGENVALUE * self.trace:
            inverse = self._factorize_system(alpha)
            if inverse is not None:
                ridge = alpha / self._weights
                return LeaveOneOutTerms(ridge[:, None] * inverse.solve(self._Y), ridge * inverse.compute_diagonal())
        inverse_eigenvalues, eigenvectors = self._compute_pseudoinverse(alpha)
        shrinkage = np.where(inverse_eigenvalues != 0, alpha * inverse_eigenvalues, 1.0)
        residuals = self._apply_spectral_filter(eigenvectors, shrinkage, self._Y) / self._root_weights
        return LeaveOneOutTerms(residuals, np.einsum("ij,j,ij->i", eigenvectors, shrinkage, eigenvectors))
