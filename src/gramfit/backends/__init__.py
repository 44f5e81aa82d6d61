"""Kernel values, kernel products and decomposition, on the CPU or a CUDA device."""

from gramfit.backends.registry import get_backend

__all__ = ["get_backend"]
