"""The kernel interface, the built-in kernels and their combinations, and the polynomial feature map."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from enum import IntEnum
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import safe_sparse_dot

from gramfit.exceptions import ParameterError
from gramfit.utils.typing import Floats, Indices, Matrix, MatrixLike
from gramfit.utils.validation import (
    FINITE_NUMBER,
    NON_NEGATIVE,
    Rule,
    check_parameter_values,
    check_parameters,
    is_finite_number,
    is_integer,
    validate_matrix,
)

DEGREE = Rule(lambda value: is_integer(value) and 0 <= value <= 100, "an integer from 0 to 100")
_PARAMETER_RULES = {"gamma": NON_NEGATIVE, "coef0": FINITE_NUMBER, "degree": DEGREE}
_MAX_FEATURE_VALUES = 2**28


class Kernel(ABC):
    """Base class of kernels, k(x, z) = φ(x)·φ(z).

    Kernels can be added and multiplied, with each other and with non-negative numbers. A subclass implements
    `compute_block`, and overrides `semidefinite` unless it is positive semidefinite.

    See Also
    --------
    Custom : A kernel defined by a function.

    Examples
    --------
    >>> from gramfit.kernels import Linear, Radial
    >>> (2 * Radial(width=1) + Linear())([[0.0], [2.0]]).round(3)
    array([[2.   , 0.271],
           [0.271, 6.   ]])
    """

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to these operators
    _is_composable: ClassVar[bool] = True

    def __call__(self, X: MatrixLike, Z: MatrixLike | None = None) -> Floats:
        """Compute the kernel matrix.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples_X, n_features)
            Samples for the rows of the result.
        Z : {array-like, sparse matrix} of shape (n_samples_Z, n_features), default=None
            Samples for the columns of the result. None means `X`.

        Returns
        -------
        ndarray of shape (n_samples_X, n_samples_Z)
            The values k(X[i], Z[j]).
        """
        rows = validate_matrix(X)
        columns = rows if Z is None else validate_matrix(Z)
        if rows.shape[1] != columns.shape[1]:
            raise ValueError(
                f"X has {rows.shape[1]} columns but Z has {columns.shape[1]}. Pass samples with the same features."
            )
        return self.compute_block(rows, columns)

    @abstractmethod
    def compute_block(self, X: Matrix, Z: Matrix) -> Floats:
        """Evaluate the kernel's formula on validated input.

        Estimators evaluate built-in kernels in their back end instead.

        Parameters
        ----------
        X : {ndarray, CSR matrix} of shape (n_samples_X, n_features)
            Samples for the rows of the result, in float64.
        Z : {ndarray, CSR matrix} of shape (n_samples_Z, n_features)
            Samples for the columns of the result, in float64.

        Returns
        -------
        ndarray of shape (n_samples_X, n_samples_Z)
            The values k(X[i], Z[j]).
        """

    @property
    def semidefinite(self) -> bool | None:
        """Whether every kernel matrix is positive semidefinite, which makes the dual convex. None if unknown."""
        return True

    def dimension(self, feature_count: int) -> float:
        """Return the dimension of the feature space.

        Parameters
        ----------
        feature_count : int
            Number of input features.

        Returns
        -------
        int or float
            The length of φ(x), which may be ``inf``. For a sum or a product, it is an upper bound.
        """
        return math.inf

    def __add__(self, other: Kernel | float) -> Kernel:
        if isinstance(other, Kernel):
            return Sum(self, other)
        return Sum(self, Polynomial(0) * other) if is_finite_number(other) else NotImplemented

    def __mul__(self, other: Kernel | float) -> Kernel:
        if isinstance(other, Kernel):
            return Product(self, other)
        return Scaled(float(other), self) if is_finite_number(other) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__


def _check_operands(*operands: object) -> None:
    for operand in operands:
        if not (isinstance(operand, Kernel) and operand._is_composable):
            raise ParameterError(
                f"Only kernels on samples can be combined. Got {operand!r}. Wrap a function in "
                "gramfit.kernels.Custom, and combine precomputed matrices with NumPy."
            )


@dataclass(frozen=True)
class BinaryKernel(Kernel):
    """A combination of two kernels, which is semidefinite if both are."""

    left: Kernel
    right: Kernel

    def __post_init__(self) -> None:
        _check_operands(self.left, self.right)

    @property
    def semidefinite(self) -> bool | None:
        """True if both operands are semidefinite, False if either is not, and otherwise None."""
        operand_results = {self.left.semidefinite, self.right.semidefinite}
        if False in operand_results:
            return False
        return None if None in operand_results else True


class Sum(BinaryKernel):
    """Sum of two kernels, k(x, z) = left(x, z) + right(x, z).

    Its features are those of both operands. ``left + right`` creates it.

    Parameters
    ----------
    left : Kernel
        First term.
    right : Kernel
        Second term.

    See Also
    --------
    Product : Product of two kernels.
    """

    def compute_block(self, X: Matrix, Z: Matrix) -> Floats:
        return self.left.compute_block(X, Z) + self.right.compute_block(X, Z)

    def dimension(self, feature_count: int) -> float:
        return self.left.dimension(feature_count) + self.right.dimension(feature_count)


class Product(BinaryKernel):
    """Product of two kernels, k(x, z) = left(x, z) · right(x, z).

    Its features are the products of one feature of each operand. ``left * right`` creates it.

    Parameters
    ----------
    left : Kernel
        First factor.
    right : Kernel
        Second factor.

    See Also
    --------
    Scaled : Product of a number and a kernel.
    """

    def compute_block(self, X: Matrix, Z: Matrix) -> Floats:
        return self.left.compute_block(X, Z) * self.right.compute_block(X, Z)

    def dimension(self, feature_count: int) -> float:
        return self.left.dimension(feature_count) * self.right.dimension(feature_count)


@dataclass(frozen=True)
class Scaled(Kernel):
    """Multiple of a kernel, k(x, z) = factor · kernel(x, z).

    ``factor * kernel`` creates it.

    Parameters
    ----------
    factor : float
        Multiplier. Must be finite and non-negative.
    kernel : Kernel
        Kernel to multiply.

    See Also
    --------
    Product : Product of two kernels.
    """

    factor: float
    kernel: Kernel

    def __post_init__(self) -> None:
        check_parameters(self, {"factor": NON_NEGATIVE})
        _check_operands(self.kernel)

    def compute_block(self, X: Matrix, Z: Matrix) -> Floats:
        return self.factor * self.kernel.compute_block(X, Z)

    @property
    def semidefinite(self) -> bool | None:
        """Whether `kernel` is semidefinite. None if unknown."""
        return self.kernel.semidefinite

    def dimension(self, feature_count: int) -> float:
        return self.kernel.dimension(feature_count)


class KernelFamily(IntEnum):
    RADIAL = 0
    LAPLACIAN = 1
    POLYNOMIAL = 2
    SIGMOID = 3


class CenteredFormula(NamedTuple):
    """A built-in kernel in terms of the centered samples u = x − c and v = z − c.

    With t = scale·(u·v), and the row terms a = term_weight·m(u) and b = term_weight·m(v):

    - RADIAL: m(u) = u·u, and k = 2^(t + a + b).
    - LAPLACIAN: m(u) = Σ|u_i|, and k = 2^(t + a + b), with Σ(|u_i| + |v_i| − |u_i − v_i|) in place of u·v.
    - SIGMOID: m(u) = u·c, and k = tanh(t + a + b + constant).
    - POLYNOMIAL: m(u) = u·c, and k = (t + a + b + constant)^degree. Back ends evaluate it centered in feature
      space, as k(x, z) − k(x, c) − k(c, z) + k(c, c).
    """

    family: KernelFamily
    degree: int
    constant: float
    scale: float
    term_weight: float


class StandardKernel(Kernel):
    """A built-in kernel, which back ends evaluate in compiled code."""

    gamma: float

    def __post_init__(self) -> None:
        check_parameter_values(type(self).__name__, vars(self), _PARAMETER_RULES)
        for name, value in vars(self).items():  # compiled loops are specialized on these types
            object.__setattr__(self, name, int(value) if name == "degree" else float(value))

    @abstractmethod
    def create_centered_formula(self, center: Floats) -> CenteredFormula:
        """Return the kernel's constants for samples from which `center` was subtracted."""


def _compute_distances(X: Matrix, Z: Matrix, metric: str) -> Floats:
    if sparse.issparse(X) or sparse.issparse(Z):
        from sklearn.metrics import pairwise

        # scikit-learn sorts the indices in place.
        if metric == "sqeuclidean":
            return pairwise.euclidean_distances(X.copy(), Z.copy(), squared=True)
        return pairwise.manhattan_distances(X.copy(), Z.copy())
    from scipy.spatial.distance import cdist

    return cdist(X, Z, metric)


@dataclass(frozen=True, init=False)
class Radial(StandardKernel):
    """Radial basis function (Gaussian) kernel, k(x, z) = exp(−γ‖x − z‖²).

    Parameters
    ----------
    gamma : float, default=None
        The coefficient γ. Must be non-negative. A larger value gives a more local fit. None means 1, unless
        `width` is passed.
    width : float, default=None
        The length scale ρ, as an alternative to `gamma`: γ = 1 / (2ρ²). Must be positive.

    See Also
    --------
    Laplacian : The same form with the L1 distance.

    Examples
    --------
    >>> Radial(width=1)([[0.0]], [[0.0], [2.0]]).round(3)
    array([[1.   , 0.135]])
    """

    gamma: float

    def __init__(self, gamma: float | None = None, *, width: float | None = None) -> None:
        if width is not None:
            if gamma is not None or not (is_finite_number(width) and 1e-150 < width < 1e150):
                raise ParameterError(f"Radial expects either gamma or a width > 0. Got {gamma=}, {width=}.")
            gamma = 0.5 / width**2
        object.__setattr__(self, "gamma", 1.0 if gamma is None else gamma)
        self.__post_init__()

    @property
    def width(self) -> float:
        """The length scale ρ = 1 / √(2γ)."""
        return math.sqrt(0.5 / self.gamma) if self.gamma else math.inf

    def compute_block(self, X: Matrix, Z: Matrix) -> Floats:
        return np.exp(-self.gamma * _compute_distances(X, Z, "sqeuclidean"))

    def create_centered_formula(self, center: Floats) -> CenteredFormula:
        # −γ‖u − v‖² = 2γ u·v − γ‖u‖² − γ‖v‖², as an exponent of 2
        rate = self.gamma / math.log(2)
        return CenteredFormula(KernelFamily.RADIAL, degree=0, constant=0.0, scale=2 * rate, term_weight=-rate)


@dataclass(frozen=True)
class Laplacian(StandardKernel):
    """Laplacian kernel, k(x, z) = exp(−γ Σ|x_i − z_i|).

    Parameters
    ----------
    gamma : float, default=1.0
        The coefficient γ. Must be non-negative. A larger value gives a more local fit.

    See Also
    --------
    Radial : The same form with the squared Euclidean distance.
    """

    gamma: float = 1.0

    def compute_block(self, X: Matrix, Z: Matrix) -> Floats:
        return np.exp(-self.gamma * _compute_distances(X, Z, "cityblock"))

    def create_centered_formula(self, center: Floats) -> CenteredFormula:
        # Like u_i·v_i, the term |u_i| + |v_i| − |u_i − v_i| vanishes where either value is zero.
        rate = self.gamma / math.log(2)
        return CenteredFormula(KernelFamily.LAPLACIAN, degree=0, constant=0.0, scale=rate, term_weight=-rate)


@dataclass(frozen=True)
class Polynomial(StandardKernel):
    """Polynomial kernel, k(x, z) = (γ x·z + coef0)^degree.

    Estimators evaluate it centered in feature space, as (φ(x) − φ(c))·(φ(z) − φ(c)), so that large offsets in the
    features cause no loss of precision.

    Parameters
    ----------
    degree : int, default=3
        Exponent, from 0 to 100.
    gamma : float, default=1.0
        The coefficient γ. Must be non-negative.
    coef0 : float, default=1.0
        Constant term. If it is negative and `degree` exceeds 1, the kernel is not semidefinite.

    See Also
    --------
    Linear : The special case x·z.

    Examples
    --------
    >>> cubic = Polynomial(3, coef0=0)
    >>> cubic([[1, 2]], [[3, 4]]), (cubic.features([[1, 2]]) @ cubic.features([[3, 4]]).T).round(9)
    (array([[1331.]]), array([[1331.]]))
    """

    degree: int = 3
    _: KW_ONLY
    gamma: float = 1.0
    coef0: float = 1.0

    def compute_block(self, X: Matrix, Z: Matrix) -> Floats:
        return np.asarray(self.gamma * safe_sparse_dot(X, Z.T, dense_output=True) + self.coef0) ** self.degree

    def create_centered_formula(self, center: Floats) -> CenteredFormula:
        constant = self.gamma * float(center @ center) + self.coef0
        scale = self.gamma if self.degree else 0.0  # a constant kernel is zero after centering
        return CenteredFormula(KernelFamily.POLYNOMIAL, self.degree, constant, scale=scale, term_weight=scale)

    @property
    def semidefinite(self) -> bool:
        """Whether every kernel matrix is positive semidefinite, at least after centering."""
        return self.coef0 >= 0 or self.degree <= 1

    def dimension(self, feature_count: int) -> int:
        variable_count = feature_count + 1 if self.coef0 != 0 else feature_count
        return math.comb(variable_count + self.degree - 1, self.degree)

    def features(self, X: MatrixLike) -> Matrix:
        """Compute the explicit feature map φ(X).

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples to map.

        Returns
        -------
        {ndarray, sparse matrix} of shape (n_samples, dimension(n_features))
            One column for each monomial, in lexicographic order, with the constant as the last variable. It is
            sparse only if `X` is sparse, `degree` is 1 and `coef0` is 0.
        """
        rows = validate_matrix(X)
        if self.coef0 < 0:
            raise ValueError(f"With coef0={self.coef0:g} the kernel has no real feature map. Pass a coef0 >= 0.")
        if self.degree == 1 and not self.coef0:
            return math.sqrt(self.gamma) * rows
        dimension = self.dimension(rows.shape[1])
        if dimension * rows.shape[0] > _MAX_FEATURE_VALUES:
            raise ValueError(
                f"The feature map has {dimension:,} features, and the limit for all rows together is "
                f"{_MAX_FEATURE_VALUES:,} values. Lower degree, or call the kernel, which does not compute them."
            )
        centered_features, center_features = _compute_centered_monomials(self, rows, np.zeros(rows.shape[1]))
        return centered_features + center_features


@dataclass(frozen=True)
class Linear(Polynomial):
    """Linear kernel, k(x, z) = x·z.

    See Also
    --------
    Polynomial : The general form, (γ x·z + coef0)^degree.
    """

    degree: int = field(default=1, init=False, repr=False)
    gamma: float = field(default=1.0, init=False, repr=False)
    coef0: float = field(default=0.0, init=False, repr=False)


@dataclass(frozen=True)
class Sigmoid(StandardKernel):
    """Sigmoid kernel, k(x, z) = tanh(γ x·z + coef0).

    It is not positive semidefinite.

    Parameters
    ----------
    gamma : float, default=1.0
        The coefficient γ. Must be non-negative.
    coef0 : float, default=0.0
        Constant term.

    See Also
    --------
    check_semidefinite : Test a kernel on given samples.
    """

    gamma: float = 1.0
    coef0: float = 0.0

    def compute_block(self, X: Matrix, Z: Matrix) -> Floats:
        return np.tanh(self.gamma * safe_sparse_dot(X, Z.T, dense_output=True) + self.coef0)

    def create_centered_formula(self, center: Floats) -> CenteredFormula:
        constant = self.gamma * float(center @ center) + self.coef0
        return CenteredFormula(KernelFamily.SIGMOID, 0, constant, scale=self.gamma, term_weight=self.gamma)

    @property
    def semidefinite(self) -> bool:
        """Always False."""
        return False


def compute_centering_terms(kernel: Polynomial, center: Floats, center_products: Floats) -> tuple[Floats, float]:
    """Return k(z, c) − k(c, c) for each `center_products` value (z − c)·c, and k(c, c). Centering removes both."""
    constant = kernel.create_centered_formula(center).constant
    row_terms = kernel.gamma * center_products
    differences = 0 * row_terms
    power = 1.0
    for _ in range(kernel.degree):
        differences = differences * (constant + row_terms) + power * row_terms
        power *= constant
    return differences, power


def count_centered_features(kernel: Polynomial, feature_count: int) -> int:
    """Return the column count of `compute_centered_features`. Degree 1 omits the constant, which centers to zero."""
    return feature_count if kernel.degree == 1 else kernel.dimension(feature_count)


def compute_centered_features(kernel: Polynomial, centered_rows: Matrix, center: Floats) -> tuple[Matrix, Floats]:
    """Return φ(c + u) − φ(c) for each centered row u, and φ(c). The kernel must be semidefinite."""
    if kernel.degree != 1:
        return _compute_centered_monomials(kernel, centered_rows, center)
    scale = math.sqrt(kernel.gamma)
    return (centered_rows if scale == 1 else scale * centered_rows), scale * center


class MonomialStep(NamedTuple):
    """The monomials of one degree: each is `factors` times a monomial of the previous degree times a variable."""

    parent_indices: Indices
    variable_indices: Indices
    factors: Floats


def generate_monomial_steps(variable_count: int, degree: int) -> Iterator[MonomialStep]:
    """Yield the steps from the constant 1 to the monomials of `degree`, in lexicographic order.

    A monomial is extended only by its last variable or a later one. Its factors multiply to the square root of its
    multinomial coefficient, degree! / Π exponent!.
    """
    last_variables = np.zeros(1, np.intp)
    last_exponents = np.zeros(1)
    for current_degree in range(1, degree + 1):
        parent_indices, variable_indices = np.nonzero(last_variables[:, None] <= np.arange(variable_count))
        is_repeated = variable_indices == last_variables[parent_indices]
        last_exponents = np.where(is_repeated, last_exponents[parent_indices] + 1, 1)
        last_variables = variable_indices
        yield MonomialStep(parent_indices, variable_indices, np.sqrt(current_degree / last_exponents))


def _compute_centered_monomials(kernel: Polynomial, centered_rows: Matrix, center: Floats) -> tuple[Floats, Floats]:
    """Like `compute_centered_features`, but always dense and with the constant."""
    scale = math.sqrt(kernel.gamma)
    U = scale * (centered_rows if isinstance(centered_rows, np.ndarray) else centered_rows.toarray())
    center = scale * center
    if kernel.coef0 > 0:
        U = np.pad(U, [(0, 0), (0, 1)])
        center = np.append(center, math.sqrt(kernel.coef0))
    X = U + center
    differences = np.zeros((len(U), 1))
    center_monomials = np.ones(1)
    for parents, variables, factors in generate_monomial_steps(len(center), kernel.degree):
        # m(x)·x_k − m(c)·c_k = (m(x) − m(c))·x_k + m(c)·u_k, which avoids cancellation
        differences = factors * (
            differences[:, parents] * X[:, variables] + center_monomials[parents] * U[:, variables]
        )
        center_monomials = factors * center_monomials[parents] * center[variables]
    return differences, center_monomials
