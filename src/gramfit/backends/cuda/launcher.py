"""Compiles a kernel to the tile program and constants of `tiles`, and launches the tile kernels."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
import triton
from torch import Tensor

from gramfit.backends.cuda import tiles
from gramfit.backends.cuda.layout import CudaRowLayout
from gramfit.backends.kernel_scale import needs_exact_differences
from gramfit.kernels import Kernel, Product, Scaled, Sum
from gramfit.kernels.standard import KernelFamily, StandardKernel
from gramfit.utils.typing import Floats, FloatType

_DIFFERENCE_FAMILIES = {tiles.RADIAL_BY_DIFFERENCES.value, tiles.LAPLACIAN.value}
_MAX_NARROW_BYTES = 128
# The estimated time for one feature's difference, which cannot use the tensor cores, in multiply-adds of the host.
_DIFFERENCE_COST = 0.04


class _Term(NamedTuple):
    multiplier: float
    factors: tuple[StandardKernel, ...]
    is_centered: bool


def _expand_kernel(kernel: Kernel) -> list[_Term]:
    """Return the kernel as a sum of products. A polynomial is centered unless it is inside a product."""
    match kernel:
        case StandardKernel():
            return [_Term(1.0, (kernel,), is_centered=True)]
        case Scaled():
            return [term._replace(multiplier=kernel.factor * term.multiplier) for term in _expand_kernel(kernel.kernel)]
        case Sum():
            return _expand_kernel(kernel.left) + _expand_kernel(kernel.right)
        case Product():
            return [
                _Term(left.multiplier * right.multiplier, left.factors + right.factors, is_centered=False)
                for left, right in product(_expand_kernel(kernel.left), _expand_kernel(kernel.right))
            ]
    raise ValueError(
        f"A {type(kernel).__name__} kernel cannot run on a GPU, which evaluates only the built-in kernels and their "
        "sums and products. Pass one of those, or device='cpu'."
    )


def check_kernel(kernel: Kernel) -> None:
    """Raise ValueError if the tile kernels cannot evaluate `kernel`."""
    _expand_kernel(kernel)


class Structure(NamedTuple):
    """What is compiled. Kernels of equal structure can share a launch."""

    families: tuple[int, ...]
    degrees: tuple[int, ...]
    starts_term: tuple[bool, ...]

    def estimate_entry_cost(self, layout: CudaRowLayout) -> float:
        if layout.is_sparse or _DIFFERENCE_FAMILIES.isdisjoint(self.families):
            return layout.entry_cost
        return layout.entry_cost + _DIFFERENCE_COST * len(layout.center)


class KernelProgram(NamedTuple):
    structure: Structure
    constants: Floats  # (factor_count, tiles.CONSTANTS_PER_FACTOR)

    def get_constants(self, value_scale: float) -> Floats:
        """Return the constants for operands that were multiplied by `value_scale`."""
        constants = self.constants.copy()
        constants[:, 1] /= value_scale**2
        for factor_constants, family in zip(constants, self.structure.families, strict=True):
            if family == tiles.LAPLACIAN.value:
                factor_constants[2] /= value_scale
            elif family in (tiles.RADIAL.value, tiles.RADIAL_BY_DIFFERENCES.value):
                factor_constants[2] /= value_scale**2
        return constants.ravel()


def _choose_family(kernel: StandardKernel, family: KernelFamily, layout: CudaRowLayout, *, is_centered: bool) -> int:
    match family:
        case KernelFamily.RADIAL if needs_exact_differences(kernel, layout.squared_norms):
            return int(tiles.RADIAL_BY_DIFFERENCES.value)
        case KernelFamily.POLYNOMIAL if is_centered:
            return int(tiles.CENTERED_POLYNOMIAL.value)
    return int(getattr(tiles, family.name).value)


def compile_kernel(kernel: Kernel, layout: CudaRowLayout) -> KernelProgram:
    """Return the program that evaluates `kernel` around the layout's center."""
    descriptions = []
    constants = []
    for term in _expand_kernel(kernel):
        for index, factor in enumerate(term.factors):
            formula = factor.create_centered_formula(layout.center)
            family = _choose_family(factor, formula.family, layout, is_centered=term.is_centered)
            descriptions.append((family, formula.degree, index == 0))
            constants.append([term.multiplier, formula.scale, formula.term_weight, formula.constant])
    return KernelProgram(Structure(*zip(*descriptions, strict=True)), np.array(constants))


class TileShape(NamedTuple):
    rows: int
    columns: int
    warp_count: int
    stage_count: int


TILE_SHAPES = {
    ("narrow", np.float32): TileShape(128, 32, 4, 3),
    ("wide", np.float32): TileShape(128, 128, 8, 3),
    ("differences", np.float32): TileShape(64, 64, 4, 1),
    ("sparse", np.float32): TileShape(32, 32, 8, 1),
    ("narrow", np.float64): TileShape(64, 32, 4, 3),
    ("wide", np.float64): TileShape(64, 64, 4, 3),
    ("differences", np.float64): TileShape(64, 32, 4, 1),
    ("sparse", np.float64): TileShape(32, 32, 8, 1),
}


class Launcher:
    """Launches tile kernels for rows of one layout against columns of another, in one precision."""

    def __init__(self, structure: Structure, rows: CudaRowLayout, columns: CudaRowLayout, dtype: FloatType) -> None:
        needs_products = not _DIFFERENCE_FAMILIES.issuperset(structure.families)
        needs_differences = not _DIFFERENCE_FAMILIES.isdisjoint(structure.families)
        self._left = rows.get_operands(dtype, "left", products=needs_products, differences=needs_differences)
        self._right = columns.get_operands(dtype, "right", products=needs_products, differences=needs_differences)
        factors = self._left.factors
        self._factor_width = factors.shape[1] if factors.ndim == 2 else 16
        self._value_width = len(rows.center)
        depth = math.gcd(self._factor_width, _MAX_NARROW_BYTES // factors.element_size())
        is_narrow = self._factor_width == depth
        self._program = tiles.TileProgram(
            *structure, len(structure.families), needs_products, needs_differences, rows.is_sparse, depth, is_narrow
        )
        if rows.is_sparse:
            kind = "sparse"
        elif needs_differences:
            kind = "differences"
        else:
            kind = "narrow" if is_narrow else "wide"
        self._shape = TILE_SHAPES[kind, dtype]

    def _get_launch_arguments(self) -> dict[str, object]:
        return {
            "factor_width": self._factor_width,
            "value_width": self._value_width,
            "PROGRAM": self._program,
            "ROWS": self._shape.rows,
            "COLUMNS": self._shape.columns,
            "num_warps": self._shape.warp_count,
            "num_stages": self._shape.stage_count,
        }

    def write_blocks(
        self, row_indices: Tensor, column_indices: Tensor, constants: Tensor, is_running: Tensor, blocks: Tensor
    ) -> None:
        """Fill `blocks`, of shape (block_count, row_count, column_count). Each problem has equally many."""
        block_count, row_count, column_count = blocks.shape
        tile_count = triton.cdiv(row_count, self._shape.rows) * triton.cdiv(column_count, self._shape.columns)
        tiles.write_blocks[tile_count, block_count](
            self._left,
            self._right,
            row_indices,
            column_indices,
            constants,
            is_running,
            blocks,
            row_count,
            column_count,
            block_count // len(constants),
            **self._get_launch_arguments(),
        )

    def accumulate_products(
        self,
        row_indices: Tensor,
        row_offsets: Tensor,
        max_row_count: int,
        column_indices: Tensor,
        column_offsets: Tensor,
        column_counts: Tensor,
        coefficients: Tensor,
        constants: Tensor,
        outputs: Tensor,
    ) -> None:
        """Add each problem's product to its part of `outputs`."""
        tiles.accumulate_products[triton.cdiv(max_row_count, self._shape.rows), len(constants)](
            self._left,
            self._right,
            row_indices,
            row_offsets,
            column_indices,
            column_offsets,
            column_counts,
            coefficients,
            constants,
            outputs,
            len(column_counts) // len(constants),
            **self._get_launch_arguments(),
        )
