"""Blocks and products of a kernel matrix on the device. No kernel value is cached."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from gramfit.backends.base import GroupedCoefficients, KernelMatrix, KernelScale, RowLayout
from gramfit.backends.cuda.device import download, get_torch_dtype
from gramfit.backends.cuda.launcher import KernelProgram, Launcher
from gramfit.backends.cuda.layout import CudaRowLayout
from gramfit.kernels import Kernel, Polynomial, Scaled, Sum
from gramfit.kernels.standard import StandardKernel, compute_centering_terms
from gramfit.utils.threads import generate_slices, raise_if_cancelled
from gramfit.utils.typing import Floats, FloatType, Indices, Matrix

if TYPE_CHECKING:
    from gramfit.backends.cuda.backend import CudaBackend

# The work of one launch, in multiply-adds of the host: an estimated quarter of a second, so that Ctrl-C is prompt.
_MAX_LAUNCH_FLOPS = 1e10
# A product with fewer rows than this is split along its columns too, to occupy every multiprocessor.
_MIN_LAUNCH_ROWS = 2**16
_MIN_SEGMENT_COLUMNS = 256
_MAX_BLOCK_VALUES = 2**24
_MAX_BLOCK_COLUMNS = 2**14
_DIAGONAL_TILE = 32


@dataclass(eq=False)
class CudaKernelMatrix(KernelMatrix):
    backend: CudaBackend
    kernel: Kernel
    scale: KernelScale
    entry_cost: float
    program: KernelProgram
    layout: CudaRowLayout
    indices: Indices  # into the layout

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def device_indices(self) -> Tensor:
        return self.layout.device.upload(self.indices, np.int32)

    def select_rows(self, indices: Indices | slice) -> Self:
        return replace(self, indices=self.indices[indices])

    def bind_rows(self, X: Matrix, row_indices: Indices) -> Self:
        layout = self.layout.bind_rows(X, row_indices)
        return replace(self, layout=layout, indices=np.arange(len(layout)))

    def get_centering_terms(self) -> tuple[Floats, float]:
        match self.kernel:
            case Polynomial():
                return compute_centering_terms(
                    self.kernel, self.layout.center, self.layout.center_products[self.indices]
                )
            case Scaled(factor, operand):
                row_terms, constant = replace(self, kernel=operand).get_centering_terms()
                return factor * row_terms, factor * constant
            case Sum(left, right):
                left_terms, left_constant = replace(self, kernel=left).get_centering_terms()
                right_terms, right_constant = replace(self, kernel=right).get_centering_terms()
                return left_terms + right_terms, left_constant + right_constant
        return super().get_centering_terms()

    def get_layout(self) -> tuple[RowLayout, Indices] | None:
        return (self.layout, self.indices) if isinstance(self.kernel, StandardKernel) else None

    def get_constants(self, dtype: FloatType) -> Floats:
        value_scale = self.layout.float32_scale if dtype is np.float32 else 1.0
        return self.program.get_constants(value_scale).astype(dtype)

    def upload_constants(self, dtype: FloatType, problem_count: int) -> Tensor:
        return self.layout.device.upload(np.tile(self.get_constants(dtype), (problem_count, 1)))

    def create_launcher(self, columns: Self, dtype: FloatType) -> Launcher:
        return Launcher(self.program.structure, self.layout, columns.layout, dtype)

    def _choose_dtype(self, columns: Self, dtype: FloatType) -> FloatType:
        """The float32 operands of two layouts have different scales, so they cannot be combined."""
        return dtype if columns.layout is self.layout and self.scale.is_float32_safe else np.float64

    def _compute_device_blocks(self, columns: Self, row_indices: Tensor, column_indices: Tensor) -> Tensor:
        """Return a float64 block for each row of `row_indices` and of `column_indices`."""
        device = self.layout.device
        block_count = len(row_indices)
        blocks = device.allocate(block_count, row_indices.shape[1], column_indices.shape[1])
        is_running = device.allocate(1).fill_(1)
        constants = self.upload_constants(np.float64, 1)
        # Copies are aligned, whereas a slice could need another compilation.
        self.create_launcher(columns, np.float64).write_blocks(
            row_indices.clone(), column_indices.clone(), constants, is_running, blocks
        )
        return blocks

    def _generate_blocks(self, columns: Self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield float64 blocks of bounded size that cover K(self, columns)."""
        column_count = min(max(len(columns), 1), max(_MAX_BLOCK_COLUMNS, _MAX_BLOCK_VALUES // max(len(self), 1)))
        for row_slice in generate_slices(len(self), _MAX_BLOCK_VALUES // min(column_count, _MAX_BLOCK_VALUES)):
            for column_slice in generate_slices(len(columns), column_count):
                raise_if_cancelled()
                row_indices = self.device_indices[None, row_slice]
                [block] = self._compute_device_blocks(columns, row_indices, columns.device_indices[None, column_slice])
                yield row_slice, column_slice, block

    def compute_block(self, columns: Self, dtype: FloatType = np.float64, out: Floats | None = None) -> Floats:
        result = (
            np.empty((len(self), len(columns)), dtype, order="F") if out is None else out[: len(self), : len(columns)]
        )
        transposed = torch.from_numpy(result.T)
        with self.layout.device.activate():
            for column_slice, row_slice, block in columns._generate_blocks(self):
                transposed[column_slice, row_slice] = block.to(get_torch_dtype(dtype))
        return result

    def compute_diagonal(self) -> Floats:
        diagonals = [np.empty(0)]
        with self.layout.device.activate():
            for chunk in generate_slices(len(self), _MAX_BLOCK_VALUES // _DIAGONAL_TILE):
                indices = self.device_indices[chunk]
                tiled = torch.nn.functional.pad(indices, (0, -len(indices) % _DIAGONAL_TILE)).view(-1, _DIAGONAL_TILE)
                blocks = self._compute_device_blocks(self, tiled, tiled)
                diagonals.append(download(blocks.diagonal(dim1=1, dim2=2).ravel()[: len(indices)]))
        return np.concatenate(diagonals)

    def compute_product(
        self, columns: Self, coef: Floats | GroupedCoefficients, dtype: FloatType = np.float64
    ) -> Floats:
        with self.layout.device.activate():
            if isinstance(coef, GroupedCoefficients):
                return download(self._multiply_groups(columns, coef, dtype)).T
            if coef.ndim == 1:
                return download(self._multiply_vector(columns, coef, dtype))
            return download(self._multiply_matrix(columns, coef.T, dtype)).T

    def _multiply_vector(self, columns: Self, coef: Floats, dtype: FloatType) -> Tensor:
        device = self.layout.device
        outputs = device.allocate_zeros(len(self))
        if not len(self) or not len(columns):
            return outputs
        dtype = self._choose_dtype(columns, dtype)
        launcher = self.create_launcher(columns, dtype)
        segment_count = max(min(_MIN_LAUNCH_ROWS // len(self), len(columns) // _MIN_SEGMENT_COLUMNS, 256), 1)
        column_edges = np.linspace(0, len(columns), segment_count + 1).astype(np.int64)
        column_offsets = device.upload(column_edges)
        column_counts = device.upload(np.diff(column_edges), np.int32)
        coefficients = device.upload(coef, dtype)
        constants = self.upload_constants(dtype, segment_count)
        rows_per_launch = max(int(_MAX_LAUNCH_FLOPS / (len(columns) * self.entry_cost)), 2**13)
        for row_slice in generate_slices(len(self), rows_per_launch):
            if row_slice.start:
                device.synchronize()
            raise_if_cancelled()
            row_count = row_slice.stop - row_slice.start
            sums = device.allocate_zeros(segment_count, row_count)
            launcher.accumulate_products(
                self.device_indices[row_slice].repeat(segment_count),
                torch.arange(0, (segment_count + 1) * row_count, row_count, device=device.torch_device),
                row_count,
                columns.device_indices,
                column_offsets,
                column_counts,
                coefficients,
                constants,
                sums,
            )
            torch.sum(sums, dim=0, out=outputs[row_slice])
        return outputs

    def _multiply_matrix(self, columns: Self, coef_by_output: Floats, dtype: FloatType) -> Tensor:
        """Return the product with shape (output_count, len(self))."""
        if len(coef_by_output) == 1:
            return self._multiply_vector(columns, coef_by_output[0], dtype)[None]
        coefficients = self.layout.device.upload(coef_by_output, np.float64)
        outputs = self.layout.device.allocate_zeros(len(coefficients), len(self))
        for row_slice, column_slice, block in self._generate_blocks(columns):
            outputs[:, row_slice].addmm_(coefficients[:, column_slice], block.T)
        return outputs

    def _multiply_groups(self, columns: Self, coef: GroupedCoefficients, dtype: FloatType) -> Tensor:
        if coef.output_count == 1:
            return self._multiply_matrix(columns, coef.values, dtype)
        device = self.layout.device
        coefficients = device.upload(coef.values, np.float64)
        output_indices = device.upload(coef.output_indices)
        outputs = device.allocate_zeros(coef.output_count, len(self))
        for row_slice, column_slice, block in self._generate_blocks(columns):
            starts = np.clip(coef.group_starts, column_slice.start, column_slice.stop)
            for group in np.flatnonzero(np.diff(starts)).tolist():
                start, stop = starts[group : group + 2].tolist()
                values = block[:, start - column_slice.start : stop - column_slice.start]
                outputs[:, row_slice].index_add_(0, output_indices[group], coefficients[:, start:stop] @ values.T)
        return outputs
