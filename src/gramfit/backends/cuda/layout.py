"""Centered samples on the device, dense or CSR, and the operands that the tile kernels read."""

from __future__ import annotations

import math
from abc import abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from gramfit.backends.base import RowLayout
from gramfit.backends.cuda.device import download, get_torch_dtype
from gramfit.backends.cuda.samples import CudaSamples, estimate_fit_bytes, generate_chunks, load_samples
from gramfit.backends.cuda.tiles import Operands
from gramfit.kernels import Kernel
from gramfit.kernels.resolution import ValueMoments, compute_value_moments
from gramfit.utils.matrices import center_rows
from gramfit.utils.typing import Floats, FloatType, Indices, Matrix

if TYPE_CHECKING:
    from gramfit.backends.cuda.backend import CudaBackend
    from gramfit.backends.cuda.kernel_matrix import CudaKernelMatrix

type Side = Literal["left", "right"]

# Estimated times for a kernel value on an H100, in multiply-adds of the host: the exponential, one feature on the
# tensor cores, and one stored value of a sparse merge.
_BASE_COST = 0.1
_FEATURE_COST = 0.003
_STORED_VALUE_COST = 0.3
_FLOAT64_DEPTH = 16
# Values are scaled to just below 2^14, where both float16 parts keep all their digits.
_FLOAT16_EXPONENT = 14


def _estimate_densified_bytes(row_count: int, feature_count: int) -> int:
    return 8 * row_count * feature_count + estimate_fit_bytes(row_count, feature_count)


def _pad_width(width: int, multiple: int) -> int:
    return -(-width // multiple) * multiple


class CudaRowLayout(RowLayout):
    """Float32 operands are multiplied by `float32_scale`, a power of two. Their center products are not."""

    is_sparse: bool
    squared_norms: Floats
    center_products: Floats
    manhattan_norms: Floats
    float32_scale: float

    def __init__(self, backend: CudaBackend, center: Floats) -> None:
        self.backend = backend
        self.device = backend.cuda_device
        self.center = center
        self._operands: dict[tuple[object, ...], Operands] = {}

    def __len__(self) -> int:
        return len(self.squared_norms)

    def bind_rows(self, X: Matrix, row_indices: Indices) -> CudaRowLayout:
        """Return a layout of the same kind and center for other samples."""
        layout_class = SparseLayout if self.is_sparse else DenseLayout
        with self.device.activate():
            return layout_class(self.backend, X, row_indices, self.center)

    def create_kernel_matrix(self, kernel: Kernel) -> CudaKernelMatrix:
        return self.backend.create_layout_matrix(self, kernel)

    def _set_float32_scale(self, max_abs_value: float) -> None:
        exponent = _FLOAT16_EXPONENT - math.frexp(max_abs_value)[1]
        self.float32_scale = 2.0 ** min(max(exponent, -400), 400)

    def get_operands(self, dtype: FloatType, side: Side, *, products: bool, differences: bool) -> Operands:
        """Return the arrays for inner products, for differences, or for both. They are built on first use."""
        key = dtype, side if dtype is np.float32 else None, products, differences
        if key not in self._operands:
            scale = self.float32_scale if dtype is np.float32 else 1.0
            with np.errstate(over="ignore"):
                squared_norms = self.device.upload(self.squared_norms * scale * scale, dtype)
                center_products = self.device.upload(self.center_products, dtype)
            placeholders = Operands._make([squared_norms] * len(Operands._fields))
            placeholders = placeholders._replace(center_products=center_products)
            self._operands[key] = self._fill_operands(placeholders, dtype, side, products, differences)
        return self._operands[key]

    @abstractmethod
    def _fill_operands(
        self, operands: Operands, dtype: FloatType, side: Side, products: bool, differences: bool
    ) -> Operands: ...


class DenseLayout(CudaRowLayout):
    is_sparse = False

    def __init__(self, backend: CudaBackend, X: Matrix, row_indices: Indices, center: Floats) -> None:
        super().__init__(backend, center)
        self.entry_cost = _BASE_COST + _FEATURE_COST * len(center)
        if not isinstance(X, CudaSamples):
            X = self._load_rows(X if np.array_equal(row_indices, np.arange(X.shape[0])) else X[row_indices])
            row_indices = np.arange(len(row_indices))
        self._source = X.values
        self._source_indices = self.device.upload(row_indices)
        self._centered = self.device.allocate_zeros(len(row_indices), _pad_width(len(center), _FLOAT64_DEPTH))
        device_center = self.device.upload(center)
        moments = self.device.allocate(4, len(row_indices))
        for chunk in generate_chunks(len(row_indices), len(center)):
            rows = self._source[self._source_indices[chunk]].double().sub_(device_center)
            self._centered[chunk, : len(center)] = rows
            moments[0, chunk] = rows.square().sum(dim=1)
            moments[1, chunk] = (rows * device_center).sum(dim=1)
            moments[2, chunk] = rows.abs_().sum(dim=1)
            moments[3, chunk] = rows.amax(dim=1)
        self.squared_norms, self.center_products, self.manhattan_norms, max_abs_values = download(moments)
        self._set_float32_scale(float(max_abs_values.max(initial=0)))

    def _load_rows(self, rows: Matrix) -> CudaSamples:
        if isinstance(rows, np.ndarray):
            return load_samples(self.device, rows) if len(rows) else CudaSamples(self.device, self.device.upload(rows))
        self.device.check_memory(_estimate_densified_bytes(*rows.shape), rows.shape)
        values = self.device.allocate_zeros(*rows.shape)
        entries = rows.tocoo()
        indices = tuple(self.device.upload(coordinates, np.int64) for coordinates in entries.coords)
        values[indices] = self.device.upload(entries.data)
        return CudaSamples(self.device, values)

    def compute_moments(self, weights: Floats) -> ValueMoments:
        if not math.isfinite(self.squared_norms.max()):
            return ValueMoments(float(weights.sum()), math.nan, math.nan)
        # Relative to one value, so that constant input has a variance of exactly zero.
        origin = float(self.center[0])
        with self.device.activate():
            offsets = self.device.upload(self.center - origin)
            moments = self.device.allocate(2, len(self))
            for chunk in generate_chunks(len(self), len(self.center)):
                rows = self._centered[chunk, : len(self.center)] + offsets
                moments[0, chunk], moments[1, chunk] = torch.var_mean(rows, dim=1, correction=0)
            variances, means = download(moments)
        with np.errstate(over="ignore", invalid="ignore"):
            fractions = weights / weights.sum()
            mean = float(fractions @ means)
            return ValueMoments(
                float(weights.sum()), origin + mean, float(fractions @ (variances + (means - mean) ** 2))
            )

    def get_centered_rows(self, indices: Indices) -> Matrix:
        with self.device.activate():
            return download(self._centered[self.device.upload(indices), : len(self.center)])

    @cached_property
    def _float16_parts(self) -> list[Tensor]:
        """High and low parts, which together have 22 bits. The low part is omitted if it is zero, as for pixels."""
        high, low = self.device.allocate(2, len(self), len(self.center), dtype=torch.float16)
        for chunk in generate_chunks(len(self), len(self.center)):
            scaled = self._centered[chunk, : len(self.center)] * self.float32_scale
            high[chunk] = scaled
            low[chunk] = scaled - high[chunk]
        return [high, low] if low.any() else [high]

    def _create_float16_factors(self, side: Side) -> Tensor:
        """u·v ≈ high·high + high·low + low·high, as one product of concatenated parts."""
        parts = self._float16_parts
        if len(parts) == 2:
            high, low = parts
            parts = [low, high, high] if side == "left" else [high, low, high]
        width = len(parts) * len(self.center)
        padded_width = _pad_width(width, 64) if width > 32 else _pad_width(width, 16)
        padding = self.device.allocate_zeros(len(self), padded_width - width, dtype=torch.float16)
        return torch.cat([*parts, padding], dim=1)

    def _fill_operands(
        self, operands: Operands, dtype: FloatType, side: Side, products: bool, differences: bool
    ) -> Operands:
        if products:
            factors = self._centered if dtype is np.float64 else self._create_float16_factors(side)
            operands = operands._replace(factors=factors)
        if differences and dtype is np.float64:
            # Subtracting a distant center would round away small differences.
            operands = operands._replace(entries=self._source[self._source_indices].double().contiguous())
        elif differences:
            operands = operands._replace(entries=(self._centered[:, : len(self.center)] * self.float32_scale).float())
        return operands


class SparseLayout(CudaRowLayout):
    is_sparse = True

    def __init__(self, backend: CudaBackend, X: Matrix, row_indices: Indices, center: Floats) -> None:
        super().__init__(backend, center)
        self._rows = sparse.csr_array(X[row_indices])
        self._centered = centered = sparse.csr_array(center_rows(self._rows, center))
        centered.sort_indices()
        self.device.check_memory(20 * centered.nnz, centered.shape)
        self.entry_cost = _BASE_COST + _STORED_VALUE_COST * centered.nnz / max(len(row_indices), 1)
        with np.errstate(over="ignore", invalid="ignore"):  # the kernel's range check reports it
            self.squared_norms = centered.power(2).sum(axis=1)
            self.center_products = centered @ center
            self.manhattan_norms = abs(centered).sum(axis=1)
        self._set_float32_scale(float(np.abs(centered.data).max(initial=0)))
        self._row_starts = self.device.upload(centered.indptr, np.int64)
        # One more value, so that a matrix of zeros has an address.
        self._column_indices = self.device.upload(np.append(centered.indices, 0), np.int32)
        self._values = self.device.upload(np.append(centered.data, 0.0))

    def compute_moments(self, weights: Floats) -> ValueMoments:
        return compute_value_moments(self._rows, weights)

    def get_centered_rows(self, indices: Indices) -> Matrix:
        return self._centered[indices]

    def _fill_operands(
        self, operands: Operands, dtype: FloatType, side: Side, products: bool, differences: bool
    ) -> Operands:
        values = self._values if dtype is np.float64 else (self._values * self.float32_scale).to(get_torch_dtype(dtype))
        return operands._replace(entries=values, row_starts=self._row_starts, column_indices=self._column_indices)


def choose_layout_class(X: Matrix, row_count: int, total_memory: int) -> type[DenseLayout | SparseLayout]:
    """Sparse input is made dense if the tensor cores are then faster than merging, and it takes little memory."""
    if not sparse.issparse(X):
        return DenseLayout
    feature_count = X.shape[1]
    is_faster = _FEATURE_COST * feature_count <= _STORED_VALUE_COST * max(X.nnz / X.shape[0], 8)  # type: ignore[union-attr]
    return (
        DenseLayout
        if is_faster and _estimate_densified_bytes(row_count, feature_count) <= total_memory // 8
        else SparseLayout
    )
