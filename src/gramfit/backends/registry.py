"""Selects the back end for a `device` parameter."""

from functools import cache

from gramfit.backends.base import Backend
from gramfit.backends.cpu.backend import CPU_BACKEND
from gramfit.exceptions import DeviceError
from gramfit.utils.validation import DEVICE, check_parameter_values


@cache
def _create_cuda_backend(device: str) -> Backend:
    try:
        from gramfit.backends.cuda.backend import CudaBackend
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "triton"):
            raise
        raise DeviceError(
            f"device={device!r} needs the package {error.name}. Install gramfit with its extra: pip install '.[cuda]'."
        ) from None
    return CudaBackend(device)


def get_backend(device: str = "cpu") -> Backend:
    """Return the back end for "cpu", "cuda" or "cuda:N", or raise DeviceError if that device cannot be used."""
    if device == "cpu":
        return CPU_BACKEND
    check_parameter_values("gramfit", {"device": device}, {"device": DEVICE})
    return _create_cuda_backend(device)
