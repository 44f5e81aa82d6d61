"""A CUDA device: access to it, its memory, and copies to and from the host."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from gramfit.exceptions import DeviceError
from gramfit.utils.resources import MEGABYTE
from gramfit.utils.typing import Array, FloatType

# Float64 matrix instructions first appear in compute capability 8.0.
_MIN_CAPABILITY = (8, 0)
_MAX_UNCHECKED_BYTES = 64 * MEGABYTE
_INTERPRETER_MEMORY = 4096 * MEGABYTE
# Triton's compiler and interpreter are not thread-safe, and all work goes to one stream in any case.
_lock = threading.RLock()


def get_torch_dtype(dtype: FloatType) -> torch.dtype:
    return torch.float32 if dtype is np.float32 else torch.float64


@dataclass(frozen=True)
class Device:
    """A GPU, or the host if Triton's interpreter runs the kernels."""

    name: str  # the `device` parameter
    torch_device: torch.device
    total_memory: int

    @property
    def is_interpreted(self) -> bool:
        return self.torch_device.type == "cpu"

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Send the block's work to this device's default stream, whatever the thread has selected."""
        with _lock, ExitStack() as stack:
            if self.is_interpreted:
                stack.enter_context(np.errstate(all="ignore"))  # as on a GPU, masked lanes may overflow
            else:
                stack.enter_context(torch.cuda.device(self.torch_device))
                if torch.cuda.current_stream() != torch.cuda.default_stream():
                    stack.enter_context(torch.cuda.stream(torch.cuda.default_stream()))
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise DeviceError(
                    f"device={self.name!r} ran out of memory. Free some, lower cache_size, or pass device='cpu'."
                ) from error

    def synchronize(self) -> None:
        if not self.is_interpreted:
            torch.cuda.synchronize(self.torch_device)

    def get_available_memory(self) -> int:
        if self.is_interpreted:
            return self.total_memory
        cached_bytes = torch.cuda.memory_reserved(self.torch_device) - torch.cuda.memory_allocated(self.torch_device)
        return int(torch.cuda.mem_get_info(self.torch_device)[0] + cached_bytes)

    def check_memory(self, required_bytes: int, shape: tuple[int, ...]) -> None:
        """Raise DeviceError unless the work on an X of that shape fits."""
        if required_bytes > _MAX_UNCHECKED_BYTES and required_bytes > (available := self.get_available_memory()):
            raise DeviceError(
                f"X of shape {shape} needs about {required_bytes / MEGABYTE:,.0f} MB on device={self.name!r}, "
                f"which has {available / MEGABYTE:,.0f} MB available. Pass fewer samples or features, or device='cpu'."
            )

    def upload(self, array: Array, dtype: Any = None) -> Tensor:
        """Return a contiguous copy of a host array, converted to the NumPy `dtype`."""
        array = np.ascontiguousarray(array, dtype)
        if min(array.strides) < 0:  # possible along an axis of length 1
            array = array.copy()
        if not array.flags.writeable:  # PyTorch has no read-only tensors, and this one is only read
            array = np.asarray(_WritableAlias(array))
        return torch.from_numpy(array).to(self.torch_device, copy=True)

    def allocate(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.torch_device)

    def allocate_zeros(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.torch_device)


class _WritableAlias:
    def __init__(self, array: Array) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def download(tensor: Tensor) -> Array:
    """Return a host copy."""
    return tensor.to("cpu", copy=True).numpy()


def open_device(name: str) -> Device:
    """Return the device "cuda" or "cuda:N", or raise DeviceError."""
    index = int(name.partition(":")[2] or 0)
    is_interpreted = triton.knobs.runtime.interpret
    device_count = 1 if is_interpreted else torch.cuda.device_count()
    if not (is_interpreted or torch.cuda.is_available()):
        raise DeviceError(
            f"device={name!r} needs an NVIDIA GPU, and PyTorch {torch.__version__} finds none. "
            "Check the driver with nvidia-smi, or pass device='cpu'."
        )
    if index >= device_count:
        raise DeviceError(
            f"device={name!r} does not exist: the last GPU is 'cuda:{device_count - 1}'. Pass a lower index."
        )
    if is_interpreted:
        return Device(name, torch.device("cpu"), _INTERPRETER_MEMORY)
    properties = torch.cuda.get_device_properties(index)
    if (properties.major, properties.minor) < _MIN_CAPABILITY:
        raise DeviceError(
            f"device={name!r} ({properties.name}) has compute capability {properties.major}.{properties.minor}, "
            "and 8.0 or later is required. Pass device='cpu'."
        )
    return Device(name, torch.device("cuda", index), properties.total_memory)
