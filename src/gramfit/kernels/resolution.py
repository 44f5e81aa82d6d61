"""From an estimator's `kernel`, `degree`, `gamma` and `coef0` to a kernel object."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from gramfit.kernels.custom import Custom, Precomputed
from gramfit.kernels.standard import DEGREE, Kernel, Laplacian, Linear, Polynomial, Radial, Sigmoid
from gramfit.utils.typing import Floats, Matrix
from gramfit.utils.validation import FINITE_NUMBER, NON_NEGATIVE, Rule, combine_rules, create_options_rule

type KernelName = Literal["linear", "poly", "rbf", "laplacian", "sigmoid", "precomputed"]
type KernelLike = KernelName | Kernel | Callable[[Any, Any], Any]
type GammaLike = float | Literal["scale", "auto"]

KERNEL_RULES = {
    "kernel": combine_rules(
        create_options_rule("linear", "poly", "rbf", "laplacian", "sigmoid", "precomputed"),
        Rule(lambda value: callable(value) and not isinstance(value, type), "a function or a Kernel instance"),
    ),
    "degree": DEGREE,
    "gamma": combine_rules(create_options_rule("scale", "auto"), NON_NEGATIVE),
    "coef0": FINITE_NUMBER,
}


class ValueMoments(NamedTuple):
    """The total weight of some rows, and the weighted mean and variance of all their values."""

    total_weight: float
    mean: float
    variance: float

    def merge(self, other: ValueMoments) -> ValueMoments:
        """Return the moments of the rows of both."""
        if not (self.total_weight and other.total_weight):
            return self if self.total_weight else other
        total_weight = self.total_weight + other.total_weight
        fraction = other.total_weight / total_weight
        shift = other.mean - self.mean
        variance = (1 - fraction) * (self.variance + fraction * shift * shift) + fraction * other.variance
        return ValueMoments(total_weight, self.mean + fraction * shift, variance)


def compute_value_moments(X: Matrix, weights: Floats) -> ValueMoments:
    """Return the moments of rows on the host. They are not finite on overflow, which the caller must report."""
    total_weight = float(weights.sum())
    if not total_weight:
        return ValueMoments(0.0, 0.0, 0.0)
    value_weights = weights / (total_weight * X.shape[1])
    with np.errstate(over="ignore", invalid="ignore"):
        if isinstance(X, np.ndarray):
            origin = X[weights.argmax(), 0]  # so that constant input has a variance of exactly zero
            deviations = X - origin
            mean_offset = (value_weights @ deviations).sum()
            deviations -= mean_offset
            variance = value_weights @ np.einsum("ij,ij->i", deviations, deviations)
            return ValueMoments(total_weight, float(origin + mean_offset), float(variance))
        stored_counts = np.diff(X.indptr)
        stored_weights = value_weights.repeat(stored_counts)
        mean = stored_weights @ X.data
        variance = stored_weights @ (X.data - mean) ** 2 + value_weights @ (X.shape[1] - stored_counts) * mean**2
        return ValueMoments(total_weight, float(mean), float(variance))


def is_precomputed(kernel: object) -> bool:
    """Return whether a `kernel` parameter says that X holds kernel values."""
    return isinstance(kernel, Precomputed) or kernel == "precomputed"


def accepts_objects(kernel: object) -> bool:
    """Return whether a `kernel` parameter is a user's function, whose samples need not be numeric vectors."""
    return isinstance(kernel, Custom) or (callable(kernel) and not isinstance(kernel, Kernel))


class KernelParameters(NamedTuple):
    """The four parameters that select a kernel. With a `Kernel` or a function, the other three are ignored."""

    kernel: KernelLike = "rbf"
    degree: int = 3
    gamma: GammaLike = "scale"
    coef0: float = 0.0


class ResolvedKernel(NamedTuple):
    kernel: Kernel
    gamma: float  # an estimator's `gamma_`; "linear" resolves it too, as in scikit-learn


def resolve_gamma(gamma: GammaLike, kernel: KernelLike, variance: float, feature_count: int) -> float:
    """Return the number that `gamma` stands for. `variance` is that of all values of X."""
    if gamma == "auto":
        return 1 / feature_count
    if gamma != "scale":
        return float(gamma)
    dispersion = variance**0.5 if kernel == "laplacian" else variance  # in the units of the kernel's distance
    return min(1 / (feature_count * dispersion), 1e308) if dispersion > 0 else 1.0


def resolve_kernel(parameters: KernelParameters, variance: float, feature_count: int) -> ResolvedKernel:
    """Return the kernel object for input with `feature_count` columns whose values have this `variance`."""
    kernel = parameters.kernel
    if isinstance(kernel, Kernel):
        return ResolvedKernel(kernel, getattr(kernel, "gamma", 0.0))
    if callable(kernel):
        return ResolvedKernel(Custom(kernel), 0.0)
    if kernel == "precomputed":
        return ResolvedKernel(Precomputed(), 0.0)
    gamma = resolve_gamma(parameters.gamma, kernel, variance, feature_count)
    match kernel:
        case "linear":
            return ResolvedKernel(Linear(), gamma)
        case "poly":
            return ResolvedKernel(Polynomial(parameters.degree, gamma=gamma, coef0=parameters.coef0), gamma)
        case "sigmoid":
            return ResolvedKernel(Sigmoid(gamma, parameters.coef0), gamma)
        case "laplacian":
            return ResolvedKernel(Laplacian(gamma), gamma)
    return ResolvedKernel(Radial(gamma), gamma)
