"""Generalization error on a known distribution."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from gramfit.assess.inputs import count_rows, get_final_estimator, is_classification_estimator, validate_y_true
from gramfit.metrics import Interval, compute_losses, compute_mean_interval, get_metric_name
from gramfit.utils.formatting import TextReprMixin, format_number
from gramfit.utils.typing import Floats, MatrixLike, VectorLike
from gramfit.utils.validation import FINITE_NUMBER, NON_NEGATIVE, check_parameters, is_integer

# (row count, random generator) → X, y
type Sampler = Callable[[int, np.random.Generator], tuple[MatrixLike, VectorLike]]

_BATCH_ROWS = 10_000
_LINEARITY_PROBE_COUNT = 64


class LinearTruth:
    """The distribution y = weights·x + bias + noise, with Gaussian x and Gaussian noise.

    An instance is a sampler: ``truth(rows, rng)`` returns X and y.

    Parameters
    ----------
    weights : array-like of shape (n_features,)
        The true coefficients.
    bias : float, default=0.0
        The true intercept.
    noise : float, default=1.0
        Standard deviation of the noise. Must be non-negative.
    mean : array-like of shape (n_features,), default=None
        Mean of x. By default zero.
    covariance : array-like of shape (n_features, n_features), default=None
        Covariance of x, symmetric and positive semidefinite. By default the identity.

    See Also
    --------
    generalisation_error : A fitted model's expected loss on this distribution.
    gramfit.bounds.expected_errors : The errors of least squares, averaged over training sets.
    """

    def __init__(
        self,
        weights: ArrayLike,
        bias: float = 0.0,
        noise: float = 1.0,
        mean: ArrayLike | None = None,
        covariance: ArrayLike | None = None,
    ) -> None:
        self.weights = np.array(weights, np.float64, ndmin=1)
        self.bias = bias
        self.noise = noise
        check_parameters(self, {"bias": FINITE_NUMBER, "noise": NON_NEGATIVE})
        feature_count = len(self.weights)
        self.mean = np.zeros(feature_count) if mean is None else np.array(mean, np.float64, ndmin=1)
        self.covariance = np.eye(feature_count) if covariance is None else np.array(covariance, np.float64, ndmin=2)
        for name, values, expected_shape in (
            ("weights", self.weights, (feature_count,)),
            ("mean", self.mean, (feature_count,)),
            ("covariance", self.covariance, (feature_count, feature_count)),
        ):
            if values.shape != expected_shape or not np.isfinite(values).all():
                raise ValueError(
                    f"{name} must contain finite numbers in the shape {expected_shape}, for {feature_count} features."
                )
        # The correlation matrix is factorized, so that the units of the features do not matter.
        standard_deviations = np.sqrt(np.abs(self.covariance.diagonal()))
        divisors = np.where(standard_deviations == 0, 1.0, standard_deviations)
        correlation = self.covariance / np.outer(divisors, divisors)
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        if eigenvalues[0] < -1e-9 or not np.allclose(correlation, correlation.T):
            raise ValueError("covariance must be symmetric, with no negative eigenvalue.")
        # x = mean + z @ factor, for standard normal z
        self._factor = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T * standard_deviations

    def __call__(self, rows: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Draw a sample.

        Parameters
        ----------
        rows : int
            The number of rows.
        rng : numpy.random.Generator
            The source of randomness.

        Returns
        -------
        X : ndarray of shape (rows, n_features)
            The features.
        y : ndarray of shape (rows,)
            The noisy targets.
        """
        X = self.mean + rng.standard_normal((rows, len(self.mean))) @ self._factor
        return X, X @ self.weights + self.bias + self.noise * rng.standard_normal(rows)

    def compute_exact_error(self, predict: Callable[[Floats], Floats]) -> float | None:
        """Compute the expected ½·MSE of a linear function, ½·(noise² + δᵀΣδ + e²).

        δ is the error of its weights, Σ the covariance, and e its error at the mean.

        Parameters
        ----------
        predict : callable
            Maps an array of shape (n_samples, n_features) to predictions of shape (n_samples,).

        Returns
        -------
        float or None
            The expected ½·MSE, or None if `predict` is not linear at 64 random points.
        """
        feature_count = len(self.mean)
        probes = 3 * np.random.default_rng(0).standard_normal((_LINEARITY_PROBE_COUNT, feature_count))
        X = self.mean + np.vstack([np.zeros(feature_count), np.eye(feature_count), probes]) @ self._factor
        y_pred = predict(X)
        residuals = y_pred - (X @ self.weights + self.bias)
        slopes = residuals[1 : feature_count + 1] - residuals[0]
        nonlinearity = residuals[feature_count + 1 :] - residuals[0] - probes @ slopes
        tolerance = 1e-9 * np.ptp(y_pred) + 1e-12 * (np.abs(y_pred).max() + np.abs(residuals).max())
        if np.abs(nonlinearity).max() > tolerance:
            return None
        return float(self.noise**2 + slopes @ slopes + residuals[0] ** 2) / 2


@dataclass(frozen=True, repr=False)
class Generalisation(TextReprMixin):
    """A model's expected loss on a known distribution.

    Attributes
    ----------
    classifying : bool
        True if the error is a misclassification rate, and False if it is ½·MSE.
    error : float
        The expected loss.
    standard_error : float
        The standard error of `error`, or 0 if it is exact.
    interval : Interval
        A confidence interval for `error`.
    samples : int
        The number of rows that were drawn, or 0 if `error` is exact.

    See Also
    --------
    generalisation_error : Compute this record.
    """

    classifying: bool
    error: float
    standard_error: float
    interval: Interval
    samples: int

    @property
    def exact(self) -> bool:
        """Whether `error` comes from a formula, and not from sampling."""
        return not self.samples

    @property
    def metric_name(self) -> str:
        """The name of the error: "error rate" or "½·MSE"."""
        return get_metric_name(self.classifying)

    def __str__(self) -> str:
        method = "exact" if self.exact else f"standard error {self.standard_error:.2g}, from {self.samples:,} samples"
        return f"Generalisation {self.metric_name}: {format_number(self.error)} ({method})"


def generalisation_error(
    model: BaseEstimator, truth: Sampler, *, samples: int = 100_000, seed: int = 0, level: float = 0.95
) -> Generalisation:
    """Compute the expected loss of a fitted model on a known distribution.

    It is exact for a linear model and a `LinearTruth`, and otherwise a Monte Carlo estimate.

    Parameters
    ----------
    model : estimator
        A fitted classifier or regressor.
    truth : LinearTruth or callable
        ``truth(rows, rng)`` returns X and y with that number of rows.
    samples : int, default=100_000
        The number of rows for a Monte Carlo estimate. Must be at least 2.
    seed : int, default=0
        Seed of the generator. Its stream differs from that of ``default_rng(seed)``, which may have drawn the
        training rows.
    level : float, default=0.95
        Confidence level of the interval. Must be in (0, 1).

    Returns
    -------
    Generalisation
        The expected loss, with its standard error.

    See Also
    --------
    errors : An estimate from held-out rows, for an unknown distribution.
    """
    classifying = is_classification_estimator(model)
    if not callable(truth):
        raise TypeError(f"truth must be a LinearTruth, or a function (rows, rng) that returns X and y. Got {truth!r}.")
    if not (is_integer(samples) and samples >= 2):
        raise ValueError(f"samples must be an integer of at least 2. Got {samples!r}.")
    if isinstance(truth, LinearTruth):
        if classifying:
            raise ValueError("A LinearTruth has a numeric target, but model is a classifier. Pass a sampler of labels.")
        if hasattr(get_final_estimator(model), "coef_"):  # scikit-learn's convention for a linear model of any library
            error = truth.compute_exact_error(lambda X: np.ravel(model.predict(X)))
            if error is not None:
                return Generalisation(False, error, 0.0, Interval(error, error, error, level), 0)

    [rng] = np.random.default_rng([seed, 2**32 - 1]).spawn(1)
    batch_losses = []
    for start in range(0, samples, _BATCH_ROWS):
        row_count = min(_BATCH_ROWS, samples - start)
        X, y = truth(row_count, rng)
        if count_rows(X) != row_count:
            raise ValueError(f"truth({row_count}, rng) returned {count_rows(X)} rows. Expected {row_count}.")
        y_true = validate_y_true(y, row_count, classifying)
        batch_losses.append(compute_losses(y_true, np.asarray(model.predict(X)), classifying))
    losses = np.concatenate(batch_losses)
    interval = compute_mean_interval(losses, level, value_range=(0, 1) if classifying else None)
    standard_error = float(losses.std(ddof=1)) / math.sqrt(samples)
    return Generalisation(classifying, interval.value, standard_error, interval, samples)
