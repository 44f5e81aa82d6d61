"""The base class of the CPU's row layouts, and the SIMD formulas of the built-in kernels, which they all inline.

`CenteredFormula` defines the t, a and b of the formulas.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from gramfit.backends.base import KernelMatrix, RowLayout
from gramfit.kernels import Kernel
from gramfit.kernels.resolution import ValueMoments
from gramfit.kernels.standard import CenteredFormula, KernelFamily
from gramfit.utils.jit import jit_inline
from gramfit.utils.simd import compute_exp2
from gramfit.utils.typing import Floats, FloatType, Indices, Matrix

LAPLACIAN = int(KernelFamily.LAPLACIAN)
_RADIAL = int(KernelFamily.RADIAL)
_SIGMOID = int(KernelFamily.SIGMOID)
_TWO_LOG2_E = 2 / math.log(2)
type MatrixFactory = Callable[[Kernel, CpuLayout], KernelMatrix]


class FormulaConstants(NamedTuple):
    """A `CenteredFormula` with plain numbers, on which Numba dispatches much faster than on an enum."""

    family: int
    degree: int
    constant: float
    scale: float


def create_formula_constants(formula: CenteredFormula) -> FormulaConstants:
    return FormulaConstants(int(formula.family), formula.degree, formula.constant, formula.scale)


@jit_inline
def evaluate_kernel(constants: FormulaConstants, t: Any, a: Any, b: float) -> Any:
    """Return the kernel values for a vector of scaled products t, their row terms a, and one column's term b."""
    if constants.family == _RADIAL or constants.family == LAPLACIAN:
        return compute_exp2(t + a + b, 0.0)
    s = constants.constant
    argument = t + a + b + s  # γ x·z + coef0
    if constants.family == _SIGMOID:
        return 1.0 - 2.0 / (compute_exp2(_TWO_LOG2_E * argument, 60.0) + 1.0)
    # k(x,z) − k(x,c) − k(c,z) + k(c,c), raised one degree at a time so that no large terms cancel.
    centered = t
    a_term = a  # (s + a)^k − s^k
    b_term = b
    s_power = s
    for _ in range(constants.degree - 1):
        centered = centered * argument + a_term * (t + b) + b_term * (t + a) + s_power * t
        a_term = a_term * (a + s) + s_power * a
        b_term = b_term * (b + s) + s_power * b
        s_power *= s
    return centered


class CpuLayout(RowLayout):
    """The samples u = x − c. They do not depend on the kernel, so one copy serves every γ.

    In the methods, `indices` selects samples, whereas `terms` holds the row terms of all samples.
    """

    # For each sample, what the kernels and `gamma="scale"` need.
    squared_norms: Floats  # u·u
    center_products: Floats  # u·c
    row_sums: Floats  # u·1
    deviation_products: Floats  # u·(c − mean(c))

    tile_shape: tuple[int, int]  # rows and columns of one task
    is_fused = False  # whether a task may be taller than a tile, because it stores no kernel values

    def __init__(self, X: Matrix, row_indices: Indices, center: Floats, matrix_factory: MatrixFactory) -> None:
        self.X = X
        self.row_indices = row_indices
        self.center = center
        self._matrix_factory = matrix_factory

    def __len__(self) -> int:
        return len(self.row_indices)

    def bind_rows(self, X: Matrix, row_indices: Indices) -> Self:
        """Return other samples in the same layout, with the same center."""
        return type(self)(X, row_indices, self.center, self._matrix_factory)

    def convert_to(self, layout_type: type[CpuLayout]) -> CpuLayout:
        """Return the same samples in another layout."""
        return layout_type(self.X, self.row_indices, self.center, self._matrix_factory)

    def create_kernel_matrix(self, kernel: Kernel) -> KernelMatrix:
        return self._matrix_factory(kernel, self)

    def compute_moments(self, weights: Floats) -> ValueMoments:
        feature_count = len(self.center)
        total_weight = float(weights.sum())
        value_count = total_weight * feature_count
        with np.errstate(over="ignore", invalid="ignore"):
            origin = self.center.sum() / feature_count
            deviations = self.center - origin  # x − origin = u + deviations
            mean_square = weights @ (self.squared_norms + 2 * self.deviation_products) / value_count
            mean_square += deviations @ deviations / feature_count
            mean_offset = weights @ self.row_sums / value_count + deviations.sum() / feature_count
            variance = max(float(mean_square - mean_offset**2), 0.0)
            return ValueMoments(total_weight, float(origin + mean_offset), variance)

    def compute_row_terms(self, formula: CenteredFormula) -> Floats:
        """Return each sample's term a of `formula`."""
        moments = self.squared_norms if formula.family is KernelFamily.RADIAL else self.center_products
        return formula.term_weight * moments

    @abstractmethod
    def prepare_columns(self, indices: Indices, terms: Floats, dtype: FloatType) -> Any:
        """Return samples in the form in which they serve as the `columns` of many tiles."""

    @abstractmethod
    def fill_tile(
        self, constants: FormulaConstants, indices: Indices, terms: Floats, columns: Any, out: Floats, offset: int
    ) -> None:
        """Set out[j, offset + i] = k(indices[i], columns[j]). The padding after the last one may be overwritten."""

    @abstractmethod
    def add_tile_product(
        self, constants: FormulaConstants, indices: Indices, terms: Floats, columns: Any, coef: Floats, out: Floats
    ) -> None:
        """Add Σ_j k(indices[i], columns[j])·coef[j] to out[i], with kernel values in the precision of `coef`."""

    @abstractmethod
    def combine_rows(self, indices: Indices, coef: Floats) -> Floats:
        """Return coef @ U[indices]."""

    @abstractmethod
    def add_projections(self, indices: Indices, direction: Floats, out: Floats) -> None:
        """Add U[indices] @ direction to `out`."""
