"""The magnitude of kernel values, and the choices of precision that follow from it, for every back end."""

import math
from collections.abc import Sequence

import numpy as np

from gramfit.backends.base import KernelMatrix, KernelScale
from gramfit.kernels import Kernel, Laplacian, Polynomial, Product, Radial
from gramfit.kernels.standard import CenteredFormula
from gramfit.qp.tasks import PathProblem
from gramfit.utils.typing import Floats, FloatType

# The largest intermediate values at which float32 can still make progress.
MAX_FLOAT32_VALUE = 1e12
_MAX_FLOAT32_EXPONENT = 3e4
MIN_FLOAT32_DIAGONAL = 1e-10
# Up to this γ‖u‖², float64 leaves an error of about 1e-11 in a radial kernel's expanded exponent.
_MAX_EXPANDED_EXPONENT = 1e5


def needs_exact_differences(kernel: Kernel, squared_norms: Floats) -> bool:
    """Return whether a radial kernel's ‖u‖² + ‖v‖² − 2u·v would cancel on centered samples with these norms."""
    return isinstance(kernel, Radial) and kernel.gamma * float(squared_norms.max(initial=0)) > _MAX_EXPANDED_EXPONENT


def compute_builtin_scale(
    kernel: Kernel, formula: CenteredFormula, squared_norms: Floats, row_terms: Floats
) -> KernelScale:
    """Return the scale of a built-in kernel on centered samples. Call it with NumPy's overflow warnings disabled."""
    max_product = 0 if isinstance(kernel, Laplacian) else formula.scale * squared_norms.max(initial=0)
    max_abs_value = max_product + 2 * np.abs(row_terms).max(initial=0) + abs(formula.constant)
    mean_diagonal = 1.0
    if isinstance(kernel, Polynomial):
        max_abs_value = max(max_abs_value, max_abs_value**formula.degree)
        mean_product = formula.scale * squared_norms.sum() / max(len(squared_norms), 1)
        mean_diagonal = float(mean_product * (mean_product + abs(formula.constant)) ** max(formula.degree - 1, 0))
    float32_limit = _MAX_FLOAT32_EXPONENT if isinstance(kernel, Radial | Laplacian) else MAX_FLOAT32_VALUE
    is_float32_safe = 1e-3 < max_abs_value < float32_limit and 1e-20 < formula.scale < 1e20
    return KernelScale(float(max_abs_value), mean_diagonal or 1.0, bool(is_float32_safe))


def _get_max_centering_shift(matrix: KernelMatrix) -> float:
    row_terms, constant = matrix.get_centering_terms()
    return 2 * float(np.abs(row_terms).max(initial=0)) + abs(constant)


def compute_composite_scale(kernel: Kernel, operands: Sequence[KernelMatrix], factor: float) -> KernelScale:
    """Return the scale of `factor` times the operands' sum or, for a `Product`, their uncentered product."""
    if isinstance(kernel, Product):
        max_abs_value = mean_diagonal = 1.0
        for operand in operands:
            shift = _get_max_centering_shift(operand)
            max_abs_value *= operand.scale.max_abs_value + shift
            mean_diagonal *= operand.scale.mean_diagonal + shift
    else:
        max_abs_value = sum(operand.scale.max_abs_value for operand in operands)
        mean_diagonal = sum(operand.scale.mean_diagonal for operand in operands)
    is_in_range = factor * mean_diagonal > MIN_FLOAT32_DIAGONAL and factor * max_abs_value < MAX_FLOAT32_VALUE
    is_float32_safe = is_in_range and all(
        operand.scale.is_float32_safe or _is_constant(operand.kernel) for operand in operands
    )
    return KernelScale(max(factor, 1) * max_abs_value, factor * mean_diagonal or 1.0, is_float32_safe)


def _is_constant(kernel: Kernel) -> bool:
    return isinstance(kernel, Polynomial) and kernel.degree == 0


def select_path_dtype(matrix: KernelMatrix, path: PathProblem) -> FloatType | None:
    """Return the cheapest precision whose rounding error in Kβ stays below the path's `tol`, if there is one."""
    max_bound = path.C_values[-1] * path.fold_weights.sum() / max(np.count_nonzero(path.fold_weights), 1)
    magnitude = max_bound * matrix.scale.mean_diagonal * math.sqrt(len(matrix))
    if matrix.scale.is_float32_safe and 6e-8 * magnitude < path.criteria.tol:
        return np.float32
    if matrix.scale.max_abs_value < 1e150 and 1e-14 * magnitude < path.criteria.tol:
        return np.float64
    return None
