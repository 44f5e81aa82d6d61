"""Separability of labeled points, and Cover's experiment on random labelings."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, sparse

from gramfit.assess.inputs import count_rows
from gramfit.bounds import cover_fraction
from gramfit.estimators.svm.classification import SVC
from gramfit.exceptions import NotSeparableError
from gramfit.kernels import Kernel
from gramfit.utils.formatting import TextReprMixin, format_table
from gramfit.utils.typing import Floats, Indices, Matrix, MatrixLike, VectorLike
from gramfit.utils.validation import check_positive_integers, validate_labels, validate_matrix


def _normalize_columns(X: Matrix, *, allow_shift: bool) -> Matrix:
    """Linear separability depends neither on the units of the columns nor, with an intercept, on their origins."""
    if not isinstance(X, np.ndarray):
        magnitudes = abs(X).max(axis=0).toarray().ravel()
        return X @ sparse.diags_array(1 / np.where(magnitudes == 0, 1.0, magnitudes))
    shifted = X - X[0] if allow_shift else X
    magnitudes = np.abs(shifted).max(axis=0)
    return shifted / np.where(magnitudes == 0, 1.0, magnitudes)


def separable(
    X: MatrixLike, y: VectorLike, *, kernel: str | Kernel | Callable[..., Any] = "linear", bias: bool = True
) -> bool:
    """Test whether a hyperplane in the kernel's feature space separates each pair of classes.

    A gap below a millionth of the extent of the data may count as no gap.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        The points.
    y : array-like of shape (n_samples,)
        Their labels.
    kernel : str, Kernel or callable, default="linear"
        The kernel, as for `SVC`.
    bias : bool, default=True
        Whether the hyperplane has an intercept. False needs the linear kernel and at most two classes.

    Returns
    -------
    bool
        Whether a hard-margin SVM exists.

    See Also
    --------
    cover_experiment : How often random labelings are separable.

    Examples
    --------
    >>> from gramfit.kernels import Polynomial
    >>> X, xor = [[-1, -1], [-1, 1], [1, -1], [1, 1]], [0, 1, 1, 0]
    >>> separable(X, xor), separable(X, xor, kernel=Polynomial(2))
    (False, True)
    """
    classes, codes = validate_labels(y, count_rows(X))
    points: Any = _normalize_columns(validate_matrix(X), allow_shift=bias) if kernel == "linear" else X
    if not bias:
        if kernel != "linear" or len(classes) > 2:
            raise ValueError(
                f"bias=False needs the linear kernel and two classes. Got kernel={kernel!r} and {len(classes)} "
                "classes. Pass bias=True."
            )
        # A hyperplane that also separates the points' reflections through the origin can be moved to the origin.
        points = sparse.vstack([points, -points]) if sparse.issparse(points) else np.vstack([points, -points])
        codes = np.append(codes, 1 - codes)
    if not codes.any():
        return True
    try:
        SVC(C=math.inf, kernel=kernel).fit(points, codes)  # type: ignore[arg-type]
    except NotSeparableError:
        return False
    return True


@dataclass(frozen=True, eq=False, repr=False)
class CoverExperiment(TextReprMixin):
    """The fraction of random labelings that are linearly separable, by dimension. It prints as a table.

    Attributes
    ----------
    rows : int
        The number of points in each trial.
    trials : int
        The number of trials in each dimension.
    dimensions : ndarray of shape (n_dimensions,)
        The dimensions.
    observed : ndarray of shape (n_dimensions,)
        The fraction of the trials that were separable.
    expected : ndarray of shape (n_dimensions,)
        The fraction that Cover's formula predicts.

    See Also
    --------
    cover_experiment : Compute this record.
    gramfit.report.plot_separability : Plot it.
    """

    rows: int
    trials: int
    dimensions: Indices
    observed: Floats
    expected: Floats

    def __str__(self) -> str:
        results = zip(self.dimensions, self.observed, self.expected, strict=True)
        rows = [[str(dimension), f"{observed:.3f}", f"{expected:.3f}"] for dimension, observed, expected in results]
        title = f"Share of {self.trials:,} random labellings of {self.rows:,} points that a plane separates"
        return f"{title}\n{format_table([['dimension', 'observed', 'Cover'], *rows], left_columns=())}"


def _is_origin_outside_hull(points: Floats) -> bool:
    """A hyperplane through the origin has all the points on one side, unless the origin is in their convex hull."""
    constraints = np.vstack([points.T, np.ones(len(points))])
    right_hand_side = np.append(np.zeros(points.shape[1]), 1)
    _, residual_norm = optimize.nnls(constraints, right_hand_side, maxiter=30 * len(points))
    return bool(residual_norm > 1e-9)


def cover_experiment(
    rows: int = 20, dimensions: ArrayLike | None = None, *, trials: int = 200, bias: bool = False, seed: int = 0
) -> CoverExperiment:
    """Label Gaussian points at random, and count how often a hyperplane separates them.

    Parameters
    ----------
    rows : int, default=20
        The number of points in each trial.
    dimensions : int or array-like of int, default=None
        The dimensions to try. By default up to eleven, evenly spaced from 1 to `rows`.
    trials : int, default=200
        The number of trials in each dimension.
    bias : bool, default=False
        Whether the hyperplane has an intercept.
    seed : int, default=0
        Seed of the points and labels.

    Returns
    -------
    CoverExperiment
        The observed and the predicted fraction in each dimension.

    See Also
    --------
    gramfit.bounds.cover_fraction : Cover's formula.
    separable : Test given points and labels.
    """
    check_positive_integers(rows=rows, trials=trials)
    if dimensions is None:
        dimensions = np.unique(np.linspace(0, rows, 11).round().clip(1)).astype(np.intp)
    dimensions = np.atleast_1d(dimensions)
    if dimensions.dtype.kind not in "iu" or dimensions.min() < 1:
        raise ValueError(f"dimensions must be positive integers. Got {dimensions.tolist()}.")
    rng = np.random.default_rng(seed)
    intercept_count = 1 if bias else 0

    def run_trial(dimension: int) -> bool:
        points = np.column_stack([rng.standard_normal((rows, dimension)), np.ones((rows, intercept_count))])
        signs: Floats = rng.choice(np.array([-1.0, 1.0]), (rows, 1))
        return _is_origin_outside_hull(signs * points)

    observed = np.array([np.mean([run_trial(dimension) for _ in range(trials)]) for dimension in dimensions])
    expected = np.array([cover_fraction(rows, int(dimension) + intercept_count) for dimension in dimensions])
    return CoverExperiment(rows, trials, dimensions, observed, expected)
