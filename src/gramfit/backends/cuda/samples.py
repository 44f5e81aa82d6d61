"""Dense input on the device, in the data type that it came in."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gramfit.backends.cuda.device import Device, download
from gramfit.utils.hashing import SPLITMIX_INCREMENT, SPLITMIX_LAST_SHIFT, SPLITMIX_ROUNDS
from gramfit.utils.matrices import DeviceMatrix, is_framework_array
from gramfit.utils.threads import generate_slices
from gramfit.utils.typing import Array, Floats, Indices

# Temporary tensors hold at most this many values.
_CHUNK_VALUES = 2**24
_UPLOADED_DTYPES = np.float64, np.float32, np.float16, np.int64, np.int32, np.int16, np.int8, np.uint8, np.bool_
# A fit holds a centered float64 copy and eight float16 parts of each value, and the solver's state of each row.
_FIT_BYTES_PER_VALUE = 24
_FIT_BYTES_PER_ROW = 512


def estimate_fit_bytes(row_count: int, feature_count: int) -> int:
    """Return the device memory for a fit on a dense matrix, apart from the matrix itself."""
    return row_count * (_FIT_BYTES_PER_ROW + _FIT_BYTES_PER_VALUE * feature_count)


def generate_chunks(row_count: int, values_per_row: int) -> list[slice]:
    """Split rows into slices whose temporary tensors are small."""
    return generate_slices(row_count, max(_CHUNK_VALUES // max(values_per_row, 1), 1))


def _as_signed(bits: int) -> int:
    """PyTorch has no uint64 arithmetic, but int64 wraps around in the same way."""
    return bits - 2**64 if bits >= 2**63 else bits


def _xor_with_shifted(bits: Tensor, shift: int) -> Tensor:
    return bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))


def _hash_entries(values: Tensor, column_indices: Tensor) -> Tensor:
    bits = values.view(torch.int64) + column_indices * _as_signed(SPLITMIX_INCREMENT)
    for shift, multiplier in SPLITMIX_ROUNDS:
        bits = _xor_with_shifted(bits, shift) * _as_signed(multiplier)
    return torch.where(values != 0, _xor_with_shifted(bits, SPLITMIX_LAST_SHIFT), 0)


class CudaSamples(DeviceMatrix):
    """A matrix on a CUDA device. `host_values` is the same matrix, if it came from the host."""

    def __init__(self, device: Device, values: Tensor, host_values: Array | None = None) -> None:
        self.device = device
        self.values = values
        self.shape = (values.shape[0], values.shape[1])
        self._host_values = host_values

    def __getitem__(self, row_indices: Any) -> Floats:
        if self._host_values is not None:
            return np.ascontiguousarray(self._host_values[row_indices], np.float64)
        with self.device.activate():
            if isinstance(row_indices, np.ndarray):
                row_indices = self.device.upload(row_indices)
            return download(self.values[row_indices].double().contiguous())

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self[:],)

    def is_finite(self) -> bool:
        with self.device.activate():
            return all(bool(self.values[chunk].isfinite().all()) for chunk in generate_chunks(*self.shape))

    def compute_sample_hashes(self, targets: Floats) -> Array:
        feature_count = self.shape[1]
        with self.device.activate():
            column_indices = torch.arange(feature_count + 1, device=self.values.device)
            hashes = _hash_entries(self.device.upload(targets), column_indices[-1])
            for chunk in generate_chunks(*self.shape):
                hashes[chunk] += _hash_entries(self.values[chunk].double(), column_indices[:-1]).sum(dim=1)
            return download(hashes).view(np.uint64)

    def project_rows(self, center: Floats, weights: Floats) -> Floats:
        with self.device.activate():
            device_center = self.device.upload(center)
            device_weights = self.device.upload(weights)
            chunks = generate_chunks(len(self), self.shape[1] + len(weights))
            products = (device_weights @ (self.values[chunk].double() - device_center).T for chunk in chunks)
            return np.hstack([download(product) for product in products])

    def compare_rows(self, left_indices: Indices, right_indices: Indices) -> Indices:
        with self.device.activate():
            left = self.values[self.device.upload(left_indices)]
            right = self.values[self.device.upload(right_indices)]
            return np.flatnonzero(download((left != right).any(dim=1)))


def load_samples(device: Device, X: Any) -> Any:
    """Return a nonempty real matrix as `CudaSamples`. Anything else is left for validation on the host."""
    is_host_array = type(X) is np.ndarray and X.dtype in _UPLOADED_DTYPES
    if not (is_host_array or is_framework_array(X)) or X.ndim != 2 or 0 in X.shape:
        return X
    with device.activate():
        if is_host_array:
            device.check_memory(X.nbytes + estimate_fit_bytes(*X.shape), X.shape)
            values = device.upload(X.T).T if X.flags.f_contiguous else device.upload(X)
            return CudaSamples(device, values, X)
        device.synchronize()  # another stream may still be writing X
        values = X.detach() if isinstance(X, Tensor) else torch.from_dlpack(X)
        if values.is_complex() or values.layout != torch.strided:
            return X
        device.check_memory(estimate_fit_bytes(*X.shape), tuple(X.shape))
        return CudaSamples(device, values.to(device.torch_device))
