"""Closed-form results of statistical learning theory."""

import math
from fractions import Fraction

from scipy import special

from gramfit.utils.validation import check_positive_integers

__all__ = ["cover_count", "cover_fraction", "expected_errors", "vapnik_term", "vc_dimension"]

# R²‖w‖² comes from two iterative fits. This relative excess over an integer is their error, not another dimension.
_RELATIVE_TOLERANCE = 1e-6
_MAX_EXACT_COVER_ROWS = 1000


def check_risk(risk: float) -> None:
    """Raise ValueError unless `risk` is a probability strictly between 0 and 1."""
    if not 0 < risk < 1:
        raise ValueError(f"risk must be between 0 and 1, such as 0.05. Got {risk!r}.")


def vc_dimension(radius_squared: float, norm_squared: float, dimension: float = math.inf) -> int:
    """Bound the VC dimension of hyperplanes with margin 1/‖w‖ on points in a ball of radius R.

    h ≤ min(⌈R²‖w‖²⌉, dimension) + 1.

    Parameters
    ----------
    radius_squared : float
        R², of a ball that contains the points in feature space.
    norm_squared : float
        ‖w‖², the inverse square of the margin.
    dimension : float, default=math.inf
        Dimension of the feature space.

    Returns
    -------
    int
        The upper bound on h.

    See Also
    --------
    vapnik_term : The capacity term for a given VC dimension.

    Examples
    --------
    >>> vc_dimension(0.75, 4.0), vc_dimension(25.0, 4.0, dimension=2)
    (4, 3)
    """
    product = radius_squared * norm_squared
    tolerance = min(_RELATIVE_TOLERANCE * product, 0.5)
    return int(min(math.ceil(product - tolerance), dimension)) + 1


def vapnik_term(rows: int, capacity: float, risk: float = 0.05) -> float:
    """Compute the capacity term of Vapnik's bound, √((h·(ln(2N/h) + 1) − ln(η/4)) / N).

    With probability 1 − η, the error rate on new samples exceeds the training error rate by at most this term.

    Parameters
    ----------
    rows : int
        N, the number of training samples.
    capacity : float
        The VC dimension h. Must be positive.
    risk : float, default=0.05
        The probability η that the bound fails. Must be in (0, 1).

    Returns
    -------
    float
        The capacity term. It is infinite for h ≥ N, where the model may fit any labeling.

    See Also
    --------
    vc_dimension : The VC dimension that a radius and a margin allow.
    gramfit.assess.structural_risk : This and other bounds for a fitted SVM.

    Examples
    --------
    >>> round(vapnik_term(1000, 10), 6)
    0.259548
    """
    check_positive_integers(rows=rows)
    if not capacity > 0:
        raise ValueError(f"capacity must be positive. Got {capacity!r}.")
    check_risk(risk)
    if capacity >= rows:
        return math.inf
    return math.sqrt((capacity * (math.log(2 * rows / capacity) + 1) - math.log(risk / 4)) / rows)


def cover_count(rows: int, parameters: int) -> int:
    """Count the linearly separable labelings of N points in general position, 2·Σ_{k<P} binom(N − 1, k).

    Parameters
    ----------
    rows : int
        N, the number of points.
    parameters : int
        P: the dimension for hyperplanes through the origin, and one more with an intercept.

    Returns
    -------
    int
        The number of separable labelings, of 2^N.

    See Also
    --------
    cover_fraction : The same as a fraction of all labelings.

    Examples
    --------
    >>> cover_count(4, 2), cover_count(6, 3), cover_count(5, 3)
    (8, 32, 22)
    """
    check_positive_integers(rows=rows, parameters=parameters)
    total = 0
    binomial = 1
    for k in range(min(parameters, rows)):
        total += binomial
        binomial = binomial * (int(rows) - 1 - k) // (k + 1)
    return 2 * total


def cover_fraction(rows: int, parameters: int) -> float:
    """Compute the fraction of the 2^N labelings of N points in general position that are linearly separable.

    Parameters
    ----------
    rows : int
        N, the number of points.
    parameters : int
        P: the dimension for hyperplanes through the origin, and one more with an intercept.

    Returns
    -------
    float
        The fraction. It is 1 for N ≤ P, and ½ at N = 2P.

    See Also
    --------
    cover_count : The number of those labelings.
    gramfit.assess.cover_experiment : Measure the fraction on random points.

    Examples
    --------
    >>> cover_fraction(6, 3)
    0.5
    """
    check_positive_integers(rows=rows, parameters=parameters)
    if rows <= _MAX_EXACT_COVER_ROWS:
        return float(Fraction(cover_count(rows, parameters), 2 ** int(rows)))
    return 1.0 if parameters >= rows else float(special.betainc(rows - parameters, parameters, 0.5))


def expected_errors(rows: int, inputs: int, noise: float = 1.0, *, bias: bool = True) -> tuple[float, float]:
    """Compute the training and generalization ½·MSE of least squares, averaged over training sets.

    The true function is linear, and the features are Gaussian (with mean zero if there is no intercept).
    Both errors tend to s²/2 as N grows.

    Parameters
    ----------
    rows : int
        N, the number of training samples. Must be at least the number of parameters P.
    inputs : int
        The number of features.
    noise : float, default=1.0
        The standard deviation s of the noise in the target.
    bias : bool, default=True
        Whether the model has an intercept, which adds 1 to P.

    Returns
    -------
    training_error : float
        The expected ½·MSE on the training samples.
    generalization_error : float
        The expected ½·MSE on new samples. It is infinite for N ≤ P + 1.

    See Also
    --------
    gramfit.assess.generalisation_error : The error of one fitted model on a known distribution.

    Examples
    --------
    >>> expected_errors(20, 5, bias=False) == (3 / 8, 19 / 28)
    True
    """
    check_positive_integers(rows=rows, inputs=inputs)
    intercept_count = 1 if bias else 0
    parameter_count = inputs + intercept_count
    if rows < parameter_count:
        raise ValueError(
            f"rows={rows} is less than the {parameter_count} parameters, so the error depends on the true weights. "
            f"Pass rows >= {parameter_count}."
        )
    irreducible_error = noise**2 / 2
    training_error = irreducible_error * (rows - parameter_count) / rows
    if not irreducible_error:
        return training_error, 0.0
    degrees_of_freedom = rows - parameter_count - 1
    if degrees_of_freedom <= 0:
        return training_error, math.inf
    inflation = (rows + intercept_count) * (degrees_of_freedom + inputs) / (rows * degrees_of_freedom)
    return training_error, irreducible_error * inflation
