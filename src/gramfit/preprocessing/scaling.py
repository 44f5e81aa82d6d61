"""Affine scaling of the features and of a regression target, and the `EncodingPolicy` that selects it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from gramfit.utils.typing import Floats, Matrix


@dataclass(frozen=True)
class EncodingPolicy:
    """How features and a regression target are encoded.

    Attributes
    ----------
    standardize : bool, default=True
        Whether numbers are scaled to mean 0 and standard deviation 1, or else keep their units.
    drop_first_category : bool, default=False
        Whether the most frequent category has no feature, so that the others are independent of the intercept.
    """

    standardize: bool = True
    drop_first_category: bool = False


# Distances need comparable scales, and must treat all categories alike.
KERNEL_POLICY = EncodingPolicy(standardize=True, drop_first_category=False)
# Least-squares coefficients should be unique, and in the units of the table.
LINEAR_POLICY = EncodingPolicy(standardize=False, drop_first_category=True)


def compute_mean_and_std(values: Floats, weights: Floats | None = None) -> tuple[Floats, Floats]:
    """Return the mean and standard deviation along axis 0, ignoring NaN. Both are exact for a constant column."""
    minimum = np.fmin.reduce(values)
    maximum = np.fmax.reduce(values)
    # Dividing by a power of two near each column's magnitude prevents overflow of the squares, without rounding.
    magnitude = np.ldexp(1.0, np.frexp(np.fmax(-minimum, maximum))[1] - 1)
    scaled = values / magnitude
    missing_mask = np.isnan(values)
    has_missing = missing_mask.any()
    total_weight: float | np.floating | Floats = len(values) if weights is None else weights.sum()
    if has_missing:
        missing_weight = missing_mask.sum(axis=0) if weights is None else weights @ missing_mask
        total_weight = np.fmax(total_weight - missing_weight, 1e-300)

    def compute_average(terms: Floats) -> Floats:
        if has_missing:
            terms[missing_mask] = 0
        return (terms.sum(axis=0) if weights is None else weights @ terms) / total_weight

    mean = compute_average(scaled)
    scaled -= mean
    std = np.sqrt(compute_average(np.square(scaled, out=scaled)))
    varies = minimum < maximum
    return np.where(varies, mean * magnitude, np.nan_to_num(minimum)), np.where(varies, std * magnitude, 0.0)


@dataclass(frozen=True, eq=False)
class Scaling:
    """The map x → (x − shift) / scale for each feature.

    Attributes
    ----------
    shift : ndarray of shape (n_features,)
        The value that is subtracted from each feature.
    scale : ndarray of shape (n_features,)
        The positive value by which it is then divided.
    """

    shift: Floats
    scale: Floats

    @classmethod
    def create_identity(cls, feature_count: int) -> Self:
        """Return the scaling that changes nothing."""
        return cls(np.zeros(feature_count), np.ones(feature_count))

    @classmethod
    def from_moments(cls, mean: Floats, std: Floats) -> Self:
        """Return the scaling to mean 0 and standard deviation 1. A constant feature is only shifted."""
        return cls(mean, np.where(std > 0, std, 1.0))

    @classmethod
    def fit_sparse(cls, X: sparse.csr_array) -> Self:
        """Return the scaling to a range of 1. It preserves zeros, so only a column without any is shifted."""
        row_count, feature_count = X.shape
        with np.errstate(over="ignore"):
            squared_norms = X.multiply(X).sum(axis=1)
        # Rows of norm 1, such as tf-idf, are already scaled, and the magnitudes of their columns are meaningful.
        if np.allclose(squared_norms[squared_norms > 0], 1, rtol=0.01):
            return cls.create_identity(feature_count)
        minimum = X.min(axis=0).toarray().ravel()
        maximum = X.max(axis=0).toarray().ravel()
        has_no_zeros = np.bincount(X.indices, X.data != 0, feature_count) == row_count
        return cls(np.where(has_no_zeros, minimum, 0.0), np.where(maximum > minimum, maximum - minimum, 1.0))

    def apply(self, X: Matrix) -> Matrix:
        """Scale the features.

        Parameters
        ----------
        X : ndarray or CSR array of shape (n_samples, n_features)
            The values in their original units.

        Returns
        -------
        ndarray or CSR array of shape (n_samples, n_features)
            A scaled copy.
        """
        if isinstance(X, np.ndarray):
            return (X - self.shift) / self.scale
        shifts = sparse.csr_array(np.ones((X.shape[0], 1))) @ sparse.csr_array(self.shift[None, :])
        scaled = sparse.csr_array(X) - shifts
        scaled.sort_indices()
        scaled.data /= self.scale[scaled.indices]
        return scaled


@dataclass(frozen=True)
class TargetTransform:
    """The map y → (y − shift) / scale, from a regression target to the values that the estimator is fitted on.

    Attributes
    ----------
    shift : float, default=0.0
        The value that is subtracted.
    scale : float, default=1.0
        The positive value by which the difference is divided.

    Examples
    --------
    >>> transform = TargetTransform.fit(np.array([1.0, 5.0]))
    >>> transform.apply(np.array([7.0])), transform.invert(np.array([2.0]))
    (array([2.]), array([7.]))
    """

    shift: float = 0.0
    scale: float = 1.0

    @classmethod
    def from_moments(cls, mean: float, std: float) -> Self:
        """Return the transform to mean 0 and standard deviation 1. A constant target is only shifted."""
        return cls(mean, std or 1.0)

    @classmethod
    def fit(cls, y: Floats, weights: Floats | None = None) -> Self:
        """Return the transform of `y` to mean 0 and standard deviation 1.

        Parameters
        ----------
        y : ndarray of shape (n_samples,)
            The target values.
        weights : ndarray of shape (n_samples,), default=None
            The sample weights.

        Returns
        -------
        TargetTransform
            The fitted transform.
        """
        mean, std = compute_mean_and_std(y[:, None], weights)
        return cls.from_moments(float(mean[0]), float(std[0]))

    def apply(self, y: Floats) -> Floats:
        """Scale target values.

        Parameters
        ----------
        y : array-like
            Values in the units of the target.

        Returns
        -------
        ndarray
            The scaled values, in the same shape.
        """
        return (np.asarray(y) - self.shift) / self.scale

    def invert(self, values: Floats) -> Floats:
        """Convert scaled values to the units of the target.

        Parameters
        ----------
        values : ndarray
            Scaled values, such as the estimator's predictions.

        Returns
        -------
        ndarray
            The values in the units of the target, in the same shape.
        """
        return values * self.scale + self.shift
