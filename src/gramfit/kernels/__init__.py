"""Kernel functions. Any of them, and their sums and products, can be an estimator's `kernel`."""

from gramfit.kernels.custom import Custom, Precomputed, Spectrum, check_semidefinite
from gramfit.kernels.standard import Kernel, Laplacian, Linear, Polynomial, Product, Radial, Scaled, Sigmoid, Sum

__all__ = [
    "Custom",
    "Kernel",
    "Laplacian",
    "Linear",
    "Polynomial",
    "Precomputed",
    "Product",
    "Radial",
    "Scaled",
    "Sigmoid",
    "Spectrum",
    "Sum",
    "check_semidefinite",
]
