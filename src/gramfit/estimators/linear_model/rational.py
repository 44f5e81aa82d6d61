"""Least squares in rational arithmetic, step by step, for checking a small table by hand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from html import escape
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gramfit.estimators.linear_model.summary import INTERCEPT_LABEL, validate_names
from gramfit.utils.formatting import format_significant, format_table_lines
from gramfit.utils.typing import Array, MatrixLike, VectorLike

MAX_ROWS = 1000
MAX_COLUMNS = 12
_MAX_PRINTED_ROWS = 30
_MAX_EXPONENT = 30
_MAX_CELL_LENGTH = 60
_MAX_DENOMINATOR_DIGITS = 50


class _Elimination(NamedTuple):
    reduced_matrix: Array
    solutions: Array
    pivot_indices: list[int]
    determinant: Fraction


def _parse_fraction(text: str) -> Fraction | None:
    """Return None unless `text` is a finite number in the supported range."""
    if len(text) > _MAX_CELL_LENGTH:
        return None
    try:
        if "/" in text:
            return Fraction(text)
        # The range is tested in floating point, as `Fraction` would expand an exponent of any size.
        magnitude = abs(float(text))
        if magnitude == 0:
            return Fraction(0)
        return Fraction(text) if abs(np.log10(magnitude)) < _MAX_EXPONENT else None
    except (ValueError, ZeroDivisionError):
        return None


def _convert_to_fraction(value: Any) -> Fraction:
    """A float counts as the decimal that it prints as, so 0.1 is 1/10."""
    text = str(int(value) if isinstance(value, bool | np.bool_) else value)
    fraction = _parse_fraction(text)
    if fraction is None:
        raise ValueError(
            f"The exact mode needs finite numbers of magnitude 1e-{_MAX_EXPONENT} to 1e{_MAX_EXPONENT}, or 0, and got "
            f"{text!r}. Pass a number or a string such as '2/3' in every cell."
        )
    return fraction


def _convert_to_array(values: Any) -> Array:
    # Lists may mix fractions, strings and floats. Arrays keep their dtype, as float32 prints shorter than float64.
    if isinstance(values, list | tuple):
        return np.array(values, object)
    return np.asarray(values.toarray() if sparse.issparse(values) else values)


def _convert_to_fractions(cells: Array) -> Array:
    fractions = [_convert_to_fraction(value) for value in cells.flat]
    common_denominators = accumulate((fraction.denominator for fraction in fractions), math.lcm)
    if any(denominator > 10**_MAX_DENOMINATOR_DIGITS for denominator in common_denominators):
        raise ValueError(
            f"The cells' common denominator has over {_MAX_DENOMINATOR_DIGITS} digits. "
            "Round them, or use the floating-point fit."
        )
    return np.array(fractions, object).reshape(cells.shape)


def _create_identity(size: int) -> Array:
    return np.eye(size, dtype=object) * Fraction(1)


def _run_gauss_jordan(A: Array, right_hand_sides: Array) -> _Elimination:
    """A must be positive semidefinite, so that a zero pivot implies a row of zeros."""
    augmented = np.column_stack([A, right_hand_sides])
    pivot_indices = []
    determinant = Fraction(1)
    for j in range(len(A)):
        pivot = augmented[j, j]
        determinant *= pivot
        if pivot:
            pivot_row = augmented[j] / pivot
            augmented -= np.outer(augmented[:, j], pivot_row)
            augmented[j] = pivot_row
            pivot_indices.append(j)
    return _Elimination(augmented[:, : len(A)], augmented[:, len(A) :], pivot_indices, determinant)


def _solve_min_norm(C: Array, u: Array, intercept_count: int) -> tuple[Array, Array]:
    """Return the solution of Cw = u of minimum norm excluding the intercept, and the null space of C as columns."""
    reduced_matrix, weights, pivot_indices, _ = _run_gauss_jordan(C, u)
    null_space = np.delete(_create_identity(len(C)) - reduced_matrix, pivot_indices, axis=1)
    if null_space.size:
        coef_rows = null_space[intercept_count:]
        projection = _run_gauss_jordan(coef_rows.T @ coef_rows, coef_rows.T @ weights[intercept_count:]).solutions
        weights = weights - null_space @ projection
    return weights[:, 0], null_space


def _format_matrix(values: Array) -> list[str]:
    rows = [[str(value) for value in row] for row in values.reshape(len(values), -1)]
    lines = [f"  [ {line} ]" for line in format_table_lines(rows[:_MAX_PRINTED_ROWS], left_columns=())]
    if len(rows) > _MAX_PRINTED_ROWS:
        lines.append(f"  and {len(rows) - _MAX_PRINTED_ROWS} more rows")
    return lines


def _format_operand(value: Fraction) -> str:
    return str(value) if value >= 0 and value.denominator == 1 else f"({value})"


@dataclass(frozen=True, eq=False, repr=False)
class ExactSteps:
    """Every step of a least-squares solution, as object arrays of `Fraction`. Print it to read the steps in order.

    Attributes
    ----------
    X : ndarray of shape (n_samples, n_weights)
        The design matrix. With an intercept, its first column is all ones.
    y : ndarray of shape (n_samples,)
        The targets.
    C : ndarray of shape (n_weights, n_weights)
        XᵀX.
    u : ndarray of shape (n_weights,)
        Xᵀy.
    determinant : Fraction
        The determinant of C.
    inverse : ndarray of shape (n_weights, n_weights) or None
        The inverse of C, or None if C is singular.
    null_space : ndarray of shape (n_weights, nullity)
        Columns that can be added to `weights` without changing the error.
    weights : ndarray of shape (n_weights,)
        C⁻¹u, or else the solution of Cw = u of minimum norm, excluding the intercept from the norm.
    error : Fraction
        Half the mean squared error.
    fit_intercept : bool
        Whether the first weight is an intercept.
    names : list of str
        The name of each weight.

    See Also
    --------
    exact_steps : Computes this record.
    """

    X: Array
    y: Array
    C: Array
    u: Array
    determinant: Fraction
    inverse: Array | None
    null_space: Array
    weights: Array
    error: Fraction
    fit_intercept: bool
    names: list[str]

    def _format_determinant(self) -> str:
        if len(self.C) != 2:
            return f"det C = {self.determinant}"
        a, b, c, d = map(_format_operand, self.C.flat)
        return f"det C = {a}*{d} - {b}*{c} = {self.determinant}"

    def _format_inversion(self) -> list[str]:
        if self.inverse is not None:
            adjugate = _format_matrix(self.inverse * self.determinant)
            return ["C^-1 = adj C / det C, where adj C =", *adjugate, "so C^-1 =", *_format_matrix(self.inverse)]
        row_count, weight_count = self.X.shape
        cause = "columns of X are dependent"
        if weight_count > row_count:
            cause = f"there are more parameters ({weight_count}) than examples ({row_count})"
        heading = f"C has no inverse, as {cause}. Adding a column of this matrix to w leaves the error as it is:"
        return [heading, *_format_matrix(self.null_space)]

    def _format_weights(self) -> list[str]:
        if self.inverse is not None:
            heading = "w = C^-1 u:"
        elif self.fit_intercept:
            heading = "Of all w with C w = u, the shortest (not counting the bias):"
        else:
            heading = "Of all w with C w = u, the shortest:"
        rows = [
            [name, f"= {weight}", f"= {format_significant(float(weight))}"]
            for name, weight in zip(self.names, self.weights, strict=True)
        ]
        return [heading, *(f"  {line}" for line in format_table_lines(rows, left_columns=range(3)))]

    def __repr__(self) -> str:
        outputs = self.X @ self.weights
        error = f"{self.error} = {format_significant(float(self.error))}"
        steps = [
            [f"X, with the columns {', '.join(self.names)}:", *_format_matrix(self.X), "y:", *_format_matrix(self.y)],
            ["C = X^T X =", *_format_matrix(self.C)],
            ["u = X^T y =", *_format_matrix(self.u)],
            [self._format_determinant()],
            self._format_inversion(),
            self._format_weights(),
            ["Outputs X w, and residuals y - X w:", *_format_matrix(np.column_stack([outputs, self.y - outputs]))],
            [f"Error = sum of squared residuals / (2*{len(self.y)}) = {error}"],
        ]
        return "\n\n".join(f"{number}. " + "\n".join(lines) for number, lines in enumerate(steps, 1))

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"


def exact_steps(
    X: MatrixLike, y: VectorLike, fit_intercept: bool = True, *, names: Sequence[str] | None = None
) -> ExactSteps:
    """Solve a small least-squares problem in rational arithmetic.

    Parameters
    ----------
    X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
        At most 1,000 rows and 12 columns. A cell is a number, a `Fraction` or a string such as "2/3". A float counts
        as the decimal that it prints as.
    y : array-like of shape (n_samples,) or (n_samples, 1)
        The targets, with cells as in `X`.
    fit_intercept : bool, default=True
        Whether to fit an intercept.
    names : sequence of str, default=None
        The name of each feature. By default, a data frame's column names, or else x0, x1 and so on.

    Returns
    -------
    ExactSteps
        The normal equations, their solution and its error.

    See Also
    --------
    LinearNeuron : The same model in floating point, for data of any size.

    Examples
    --------
    >>> steps = exact_steps([[1], [2], [3]], [2, 3, 5])
    >>> steps.weights.tolist(), steps.error
    ([Fraction(1, 3), Fraction(3, 2)], Fraction(1, 36))
    """
    cells = _convert_to_array(X)
    target_cells = _convert_to_array(y)
    if cells.ndim != 2 or not cells.size or target_cells.shape not in [(len(cells),), (len(cells), 1)]:
        raise ValueError(
            f"X has shape {cells.shape} and y {target_cells.shape}. Pass rows of equal length, and one y for each row."
        )
    row_count, feature_count = cells.shape
    if row_count > MAX_ROWS or feature_count > MAX_COLUMNS:
        raise ValueError(
            f"The exact mode takes up to {MAX_ROWS} rows and {MAX_COLUMNS} columns, and this table has "
            f"{row_count} and {feature_count}. Use a subset, or the floating-point fit."
        )
    if names is None:
        names = getattr(X, "columns", [f"x{j}" for j in range(feature_count)])
    weight_names = validate_names(list(names), feature_count, "columns")
    design = _convert_to_fractions(cells)
    targets = _convert_to_fractions(target_cells.ravel())
    if fit_intercept:
        design = np.hstack([np.full((row_count, 1), Fraction(1)), design])
        weight_names.insert(0, INTERCEPT_LABEL)
    C = design.T @ design
    u = design.T @ targets
    inversion = _run_gauss_jordan(C, _create_identity(len(C)))
    weights, null_space = _solve_min_norm(C, u, len(C) - feature_count)
    return ExactSteps(
        X=design,
        y=targets,
        C=C,
        u=u,
        determinant=inversion.determinant,
        inverse=inversion.solutions if inversion.determinant else None,
        null_space=null_space,
        weights=weights,
        error=(targets @ targets - u @ weights) / (2 * row_count),
        fit_intercept=bool(fit_intercept),
        names=weight_names,
    )
