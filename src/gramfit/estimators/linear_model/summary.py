"""A fitted linear model as text: the diagnosis of its rank, and a table of statistics for a terminal or a notebook."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Literal

import numpy as np

from gramfit.solvers.certificate import LinearCertificate
from gramfit.solvers.least_squares.inference import Statistics
from gramfit.solvers.least_squares.system import NormalEquations
from gramfit.utils.formatting import (
    escape_control_characters,
    format_conjunction,
    format_linear_function,
    format_significant,
    format_table,
)

INTERCEPT_LABEL = "(bias)"
_MAX_RELATIONS = 5
_MAX_RELATION_TERMS = 12
_MIN_SAMPLES_PER_PARAMETER = 10
_MAX_UNREPORTED_CONDITION = 1e3

type UniquenessReason = Literal["unique", "too few examples", "dependent columns"]


def validate_names(names: Any, count: int, subject: str) -> list[str]:
    """Return `count` names that are safe to print. A single string is one name."""
    name_list = [names] if isinstance(names, str) else list(names)
    if len(name_list) != count:
        raise ValueError(f"Got {len(name_list)} names for {count} {subject}. Pass one name for each.")
    return list(map(escape_control_characters, name_list))


@dataclass(frozen=True)
class Uniqueness:
    """Whether exactly one set of weights minimizes the error and, if not, why.

    The record is truthy if the solution is unique, and ``str`` gives a sentence.

    Attributes
    ----------
    unique : bool
        Whether C = XᵀX is invertible.
    reason : {"unique", "too few examples", "dependent columns"}
        Why the solution is unique or not.
    rank : int
        Rank of C, including the intercept.
    parameters : int
        Number of weights, P, including the intercept.
    examples : int
        Number of training samples with a positive weight, N.
    dependent : tuple of str
        Names of the columns whose coefficients the data does not determine.
    relations : tuple of str
        Up to five linear equations between the columns.
    penalised : bool
        Whether a penalty selects the solution, instead of the minimum norm.

    See Also
    --------
    LinearNeuron.uniqueness : Computes this record.
    LinearNeuron.null_space : The directions in which the weights are not determined.
    """

    unique: bool
    reason: UniquenessReason
    rank: int
    parameters: int
    examples: int
    dependent: tuple[str, ...]
    relations: tuple[str, ...]
    penalised: bool

    def __bool__(self) -> bool:
        return self.unique

    def _format_cause(self) -> str:
        if self.reason == "too few examples":
            return f"there are more parameters ({self.parameters}) than examples ({self.examples})"
        omitted_count = self.parameters - self.rank - len(self.relations)
        relations = "; ".join(self.relations) + (f"; and {omitted_count} more" if omitted_count else "")
        if len(self.dependent) == 1:
            return f"column {self.dependent[0]} is dependent ({relations})"
        return f"columns {format_conjunction(self.dependent)} are dependent ({relations})"

    def __str__(self) -> str:
        if self.unique:
            return f"The solution is unique: C has full rank, {self.rank}."
        explanation = f"{self._format_cause()}, so C has rank {self.rank} of {self.parameters}"
        if self.penalised:
            return f"Only the penalty makes the solution unique: {explanation}."
        return f"The solution is not unique: {explanation}. These are the weights of least norm."


def _format_relation(equations: NormalEquations, position: int, names: Sequence[str]) -> str:
    """Format the equation of the dependent column at `position` in the basis, solved for its last column."""
    basis = equations.basis
    null_vector = np.zeros(len(names))
    null_vector[basis.independent_indices] = -basis.T[:, position]
    null_vector[basis.dependent_indices[position]] = 1.0
    *other_indices, last_index = np.flatnonzero(null_vector).tolist()
    center = equations.feature_center
    magnitudes = np.abs(center) + basis.column_norms / equations.statistics.total_weight**0.5
    constant = float(null_vector @ center)
    if abs(constant) <= 1e-10 * np.abs(null_vector) @ magnitudes:
        constant = 0.0
    shown_indices = other_indices[:_MAX_RELATION_TERMS]
    pivot = null_vector[last_index]
    shown_names = [names[index] for index in shown_indices]
    expression = format_linear_function(constant / pivot, -null_vector[shown_indices] / pivot, shown_names, 6)
    ellipsis = " + ..." if len(other_indices) > len(shown_indices) else ""
    return f"{names[last_index]} = {expression}{ellipsis}"


def diagnose_rank(equations: NormalEquations, names: Sequence[str]) -> Uniqueness:
    basis = equations.basis
    sample_count = equations.statistics.row_count
    parameter_count = len(names) + equations.intercept_count
    relations: tuple[str, ...] = ()
    reason: UniquenessReason
    if basis.is_full_rank:
        reason = "unique"
    elif parameter_count > sample_count:
        reason = "too few examples"
    else:
        reason = "dependent columns"
        positions = np.argsort(basis.dependent_indices)[:_MAX_RELATIONS]
        relations = tuple(_format_relation(equations, position, names) for position in positions)
    involved_indices = np.union1d(basis.dependent_indices, basis.independent_indices[basis.T.any(axis=1)])
    return Uniqueness(
        unique=basis.is_full_rank,
        reason=reason,
        rank=basis.rank + equations.intercept_count,
        parameters=parameter_count,
        examples=sample_count,
        dependent=tuple(names[index] for index in involved_indices.tolist()),
        relations=relations,
        penalised=equations.alpha > 0,
    )


@dataclass(frozen=True)
class SummarySection:
    """The formatted statistics of one target.

    Attributes
    ----------
    title : str
        The heading.
    facts : list of (str, str)
        Labels and values of the statistics of the whole fit.
    table : list of list of str
        A header row, then one row for each weight.
    """

    title: str
    facts: list[tuple[str, str]]
    table: list[list[str]]


def _format_html_row(cells: Sequence[str], tag: str = "td") -> str:
    value_cells = "".join(f'<{tag} style="text-align:right">{escape(cell)}</{tag}>' for cell in cells[1:])
    return f'<tr><th style="text-align:left"><bdi>{escape(cells[0])}</bdi></th>{value_cells}</tr>'


def _format_html_section(section: SummarySection) -> str:
    header, *rows = section.table
    return (
        f"<table><caption>{escape(section.title)}</caption><thead>{_format_html_row(header, 'th')}</thead>"
        f"<tbody>{''.join(map(_format_html_row, rows))}</tbody></table>"
        f"<table>{''.join(map(_format_html_row, section.facts))}</table>"
    )


@dataclass(frozen=True, repr=False)
class Summary:
    """The statistics of a :class:`LinearNeuron`, which print as text and display as HTML in a notebook.

    Attributes
    ----------
    sections : list of SummarySection
        One section for each target.
    notes : list of str
        Whether the solution is unique, and any warnings.

    See Also
    --------
    LinearNeuron.summary : Computes this record.
    Statistics : The same values as numbers.
    """

    sections: list[SummarySection]
    notes: list[str]

    def __repr__(self) -> str:
        blocks = []
        for section in self.sections:
            blocks += [section.title, format_table(section.table), format_table(section.facts, left_columns=(0, 1))]
        # Equations between columns must not be broken inside a name.
        notes = (textwrap.fill(note, 100, break_long_words=False, break_on_hyphens=False) for note in self.notes)
        return "\n\n".join([*blocks, "\n".join(notes)])

    def _repr_html_(self) -> str:
        paragraphs = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        return f"<div>{''.join(map(_format_html_section, self.sections))}{paragraphs}</div>"


def _format_p_value(p_value: float) -> str:
    return "<1e-300" if p_value < 1e-300 else format_significant(p_value, 3)


def create_section(
    target_name: str, weight_names: Sequence[str], statistics: Statistics, alpha: float, loo_error: float | None
) -> SummarySection:
    tail_percent = 50 * (1 - statistics.level)
    table = [["", "weight", "std. error", "t", "p", f"{tail_percent:g}%", f"{100 - tail_percent:g}%"]]
    for index, name in enumerate(weight_names):
        table.append(
            [
                name,
                format_significant(statistics.weights[index]),
                format_significant(statistics.standard_errors[index], 4),
                format_significant(statistics.t_values[index], 4),
                _format_p_value(statistics.p_values[index]),
                *map(format_significant, statistics.intervals[index]),
            ]
        )
    adjusted_r_squared = format_significant(statistics.adjusted_r_squared)
    facts = [
        ("Examples N", format_significant(statistics.examples, 15)),
        ("Effective parameters" if alpha else "Independent parameters", format_significant(statistics.parameters)),
        ("Training error (half the MSE)", format_significant(statistics.error)),
        *([] if loo_error is None else [("Leave-one-out error", format_significant(loo_error))]),
        ("Residual standard deviation", format_significant(statistics.sigma)),
        ("R-squared", f"{format_significant(statistics.r_squared)} (adjusted {adjusted_r_squared})"),
        ("F", f"{format_significant(statistics.f_value)} (p {_format_p_value(statistics.f_p_value)})"),
    ]
    penalty = f", with alpha = {format_significant(alpha)}" if alpha else ""
    return SummarySection(f"Linear neuron for {target_name}{penalty}", facts, table)


def create_notes(uniqueness: Uniqueness, statistics: Statistics, certificate: LinearCertificate) -> list[str]:
    notes = [str(uniqueness)]
    if not statistics.degrees_of_freedom:
        notes.append("No examples are left over to estimate the noise from, so there are no standard errors.")
    elif not uniqueness and np.isnan(statistics.standard_errors).any():
        notes.append("A weight that the data does not determine has no standard error.")
    samples_per_parameter = statistics.examples / max(statistics.parameters, 1)
    if samples_per_parameter < _MIN_SAMPLES_PER_PARAMETER:
        notes.append(
            f"Warning: N/P is only {samples_per_parameter:.3g}, too small to generalise well: expect a larger error on "
            f"new examples than on these. Aim for {_MIN_SAMPLES_PER_PARAMETER} or more examples for each parameter."
        )
    if uniqueness.penalised:
        notes.append("The penalty shrinks the weights, so errors and intervals are Bayesian and p values approximate.")
    elif certificate.condition > _MAX_UNREPORTED_CONDITION:
        notes.append(
            f"Some columns are nearly dependent (condition number {certificate.condition:.2g}), so small changes "
            "in the data move their weights far. Predictions near the examples are not affected."
        )
    return notes
