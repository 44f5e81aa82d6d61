"""Plots for choosing the number of rows, the hyperparameters and the columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from sklearn.base import BaseEstimator

from gramfit.assess.learning_curves import LearningCurve
from gramfit.assess.permutation_importance import Importance
from gramfit.model_selection.results import SearchSummary
from gramfit.report import style
from gramfit.utils.typing import Array

_MAX_ANNOTATED_COLUMNS = 12


def _set_size_ticks(ax: Axes, sizes: Array) -> None:
    """Use fewer ticks per decade on a wider range, or with longer labels."""
    size_ratio = sizes[-1] / sizes[0]
    if size_ratio < (60 if sizes[-1] < 5000 else 20):
        multiples = [1, 2, 5]
    elif size_ratio < 200:
        multiples = [1, 3]
    else:
        multiples = [1]
    ax.xaxis.set_major_locator(LogLocator(subs=multiples))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: style.format_value(value)))
    ax.xaxis.set_minor_locator(NullLocator())


def plot_learning_curve(curve: LearningCurve, ax: Axes | None = None, *, per_parameter: bool = False) -> Axes:
    """Plot training and test error against the number of training rows, with their bands and floor.

    Parameters
    ----------
    curve : LearningCurve
        The result of `gramfit.assess.learning_curve`.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default those of a new pyplot figure.
    per_parameter : bool, default=False
        Whether the horizontal axis is N/P, the rows per parameter, and not N.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    See Also
    --------
    plot_errors : The errors at one size.
    """
    style.check_record_type(curve, LearningCurve, "assess.learning_curve")
    sizes = curve.ratios if per_parameter else curve.sizes
    if sizes is None:
        raise ValueError(
            "per_parameter=True needs a number of parameters, and curve.parameters is None. "
            "Pass `parameters` to learning_curve."
        )
    ax = style.prepare_axes(ax)
    legend_entries: list[style.LegendEntry] = []
    for name, band, color, line_format in (
        ("test", curve.test, style.BLUE, "o-"),
        ("training", curve.training, style.ORANGE, "s-"),
    ):
        ax.fill_between(sizes, band.low, band.high, color=color, alpha=0.15, linewidth=0)
        [line] = ax.plot(sizes, band.mean, line_format, color=color, markersize=4)
        legend_entries.append((line, name))
    # The peak near N = P is unbounded, and must not flatten the rest.
    max_error = min(curve.test.high.max(), max(1.5 * curve.baseline, 2 * curve.test.high[-1]))
    max_error = max(max_error, curve.training.high.max()) or curve.baseline or 1.0
    if curve.floor is not None:
        legend_entries.append((ax.axhline(curve.floor, color=style.TEXT_COLOR, linestyle=":", linewidth=1), "floor"))
    if curve.baseline <= 1.5 * max_error:
        legend_entries.append((ax.axhline(curve.baseline, color=style.GRAY, linestyle="--", linewidth=1), "baseline"))
        max_error = max(max_error, curve.baseline)
    ax.set(xscale="log", ylim=(-0.02 * max_error, 1.25 * max_error), ylabel=curve.metric_name)
    ax.set_xlabel("training rows per parameter, N/P" if per_parameter else "training rows")
    _set_size_ticks(ax, sizes)
    style.set_compact_ticks(ax.yaxis, percent=curve.classifying)
    style.add_legend(ax, legend_entries, "upper right", ncols=len(legend_entries), borderaxespad=0)
    return ax


class _KernelRow(NamedTuple):
    """A row of the tuning map. Rows sort from the simplest kernel, and no string is compared with a number."""

    is_nonlinear: bool
    kernel: str
    degree: int  # 0 if it does not apply
    is_gamma_string: bool
    gamma: float | str  # "" if it does not apply


class _Cell(NamedTuple):
    row: _KernelRow
    C: float


def _locate_candidate(parameters: Mapping[str, Any]) -> _Cell:
    unprefixed = {name.rpartition("__")[2]: value for name, value in parameters.items()}
    kernel = str(unprefixed.get("kernel", ""))
    gamma = "" if kernel in ("linear", "poly") else unprefixed.get("gamma", "")
    degree = unprefixed.get("degree", 0) if kernel in ("poly", "") else 0
    row = _KernelRow(kernel != "linear", kernel, degree, isinstance(gamma, str), gamma)
    return _Cell(row, float(unprefixed.get("C", np.nan)))


def _format_hyperparameter(value: float) -> str:
    """Negative powers of two are shown as fractions."""
    if 1e-6 < value < 1 and np.log2(value) % 1 == 0:
        return f"1/{1 / value:.0f}"
    return style.format_value(value, 2).replace(",", "")


def _format_kernel_row(row: _KernelRow) -> str:
    if row.degree:
        return f"degree {row.degree}"
    name = style.escape_label(style.get_kernel_display_name(row.kernel), 20)
    if row.gamma == "":
        return name
    gamma = row.gamma if isinstance(row.gamma, str) else _format_hyperparameter(row.gamma)
    return f"{name} γ={gamma}".strip()


def _format_cell_score(score: float, column_count: int) -> str:
    if abs(score) >= 1:
        return style.format_value(score, 2)
    decimal_count = 3 if column_count < 10 else 2
    return f"{score:.{decimal_count}f}".replace("0.", ".", 1).replace("-", "−")


def _get_search_results(search: Any) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Return `cv_results_` and `best_params_`."""
    if isinstance(search, SearchSummary):
        return search.cv_results, search.best_params
    if not hasattr(search, "cv_results_"):  # scikit-learn's searches have no public base class
        raise TypeError(f"search must be a fitted search, such as AutoSVC. Got a {type(search).__name__}.")
    return search.cv_results_, search.best_params_


def _collect_cell_scores(cv_results: Mapping[str, Any]) -> dict[_Cell, float]:
    """Return the best score of each cell, in the round with the most scored candidates."""
    scores = np.asarray(cv_results["mean_test_score"], np.float64)
    is_scored = np.isfinite(scores)
    if not is_scored.any():
        raise ValueError(
            "search scored no candidate, because all parameters were fixed or there were too few rows. "
            "Leave some parameters unset."
        )
    rounds = np.asarray(cv_results.get("round", np.zeros(len(scores), int)))
    widest_round = np.bincount(rounds, is_scored).argmax()
    cell_scores: dict[_Cell, float] = {}
    for index in np.flatnonzero((rounds == widest_round) & is_scored):
        cell = _locate_candidate(cv_results["params"][index])
        cell_scores[cell] = max(float(scores[index]), cell_scores.get(cell, -np.inf))
    return cell_scores


def _add_cell_rectangle(ax: Axes, x: int, y: int, **options: Any) -> None:
    ax.add_artist(Rectangle((x - 0.48, y - 0.46), 0.96, 0.92, **options))


def plot_tuning(search: BaseEstimator | SearchSummary, ax: Axes | None = None) -> Axes:
    """Plot the cross-validated score of each kernel and C as a heat map, with a frame around the selected candidate.

    Scores are comparable only within a round, so this shows the round with the most candidates. A cell holds the best
    score over any other parameters, such as epsilon.

    Parameters
    ----------
    search : estimator
        A fitted `AutoSVC`, `AutoSVR` or `GridSearchCV` whose candidates have a value of C.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default those of a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    See Also
    --------
    plot_risk_table : Candidates compared by Vapnik's bound.
    """
    cv_results, best_params = _get_search_results(search)
    cell_scores = _collect_cell_scores(cv_results)
    selected = _locate_candidate(best_params)
    if np.isnan(selected.C):
        raise ValueError("The map has a column for each C, and search.best_params_ has no C. Add C to its grid.")
    rows = sorted({cell.row for cell in (selected, *cell_scores)})
    C_values = sorted({cell.C for cell in (selected, *cell_scores)})
    ax = style.prepare_axes(ax, grid="")
    best_score = max(cell_scores.values())
    # The colors distinguish the better candidates. The worst quarter all get the same one.
    score_range = best_score - np.quantile(list(cell_scores.values()), 0.25) or 1.0
    font_size = "x-small" if len(C_values) > 6 else "small"
    for cell, score in cell_scores.items():
        x = C_values.index(cell.C)
        y = rows.index(cell.row)
        intensity = max(1 - (best_score - score) / score_range, 0) ** 2
        _add_cell_rectangle(ax, x, y, color=style.COLORMAP(0.08 + 0.6 * intensity), linewidth=0)
        if len(C_values) <= _MAX_ANNOTATED_COLUMNS:
            text = _format_cell_score(score, len(C_values))
            color = "white" if intensity > 0.75 else style.TEXT_COLOR
            ax.text(x, y, text, ha="center", va="center", size=font_size, color=color)
    _add_cell_rectangle(
        ax, C_values.index(selected.C), rows.index(selected.row), fill=False, edgecolor=style.ORANGE, linewidth=2.2
    )
    rotation = 90 if len(C_values) > 7 else 0
    ax.set_xticks(range(len(C_values)), map(_format_hyperparameter, C_values), size="small", rotation=rotation)
    ax.set_yticks(range(len(rows)), map(_format_kernel_row, rows), size="small")
    ax.set(xlabel="C", xlim=(-0.6, len(C_values) - 0.4), ylim=(len(rows) - 0.4, -0.6))
    style.hide_frame(ax)
    return ax


def plot_importance(importance: Importance, ax: Axes | None = None, *, most: int = 15) -> Axes:
    """Plot the permutation importance of the top columns, with 95% intervals. Gray bars are not significant.

    Parameters
    ----------
    importance : Importance
        The result of `gramfit.assess.importance`.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default those of a new pyplot figure.
    most : int, default=15
        The maximum number of columns to show.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    See Also
    --------
    gramfit.assess.importance : Compute the record.
    """
    style.check_record_type(importance, Importance, "assess.importance")
    ax = style.prepare_axes(ax, grid="x")
    increases = importance.error_increase[:most]
    half_widths = importance.confidence_half_width[:most]
    colors = np.where(importance.is_significant[:most], style.BLUE, style.GRAY)
    ax.barh(range(len(increases)), increases, 0.65, color=colors, xerr=half_widths, error_kw={"linewidth": 1})
    style.set_row_labels(ax, [style.escape_label(name) for name in importance.names[:most]])
    ax.set_xlabel(f"rise in {importance.metric_name} when shuffled")
    style.set_compact_ticks(ax.xaxis, percent=importance.classifying)
    return ax
