"""Plots of learning theory: the error surface, separability and structural risk."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gramfit.assess.risk_bounds import Risk
from gramfit.assess.risk_minimization import RiskCandidate, RiskTable
from gramfit.assess.separability import CoverExperiment
from gramfit.estimators.linear_model.estimator import LinearNeuron
from gramfit.estimators.linear_model.summary import validate_names
from gramfit.report import style

_SURFACE_GRID_SIZE = 301
_SINGULAR_EIGENVALUE = 1e-12  # of the Hessian, scaled to a unit diagonal
_CONTOUR_MULTIPLES = np.array([0.25, 1, 3, 10, 30, 100])


def _get_weight_labels(neuron: LinearNeuron, names: Sequence[str] | None) -> list[str]:
    state = neuron.get_fitted_state()
    default_names = state.feature_names
    if default_names is None:
        default_names = np.array([f"x{index}" for index in range(state.feature_count)])
    column_names = validate_names(default_names if names is None else names, state.feature_count, "columns")
    labels = [f"weight of {name}" for name in column_names]
    return ["bias", *labels] if len(neuron.weights_) > state.feature_count else labels


def plot_error_surface(
    neuron: LinearNeuron,
    ax: Axes | None = None,
    *,
    weights: tuple[int, int] | None = None,
    names: Sequence[str] | None = None,
) -> Axes:
    """Plot contours of the training error ε over two weights, with the others at their fitted values.

    If the minimum is not unique, the line of minima is dashed.

    Parameters
    ----------
    neuron : LinearNeuron
        A model fitted to one target.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default those of a new pyplot figure.
    weights : tuple of two int, default=None
        Indices into ``neuron.weights_``, where the intercept comes first. By default the last two.
    names : sequence of str of length n_features, default=None
        Column names. By default those of the training data frame, or "x0", "x1" and so on.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    See Also
    --------
    gramfit.LinearNeuron.uniqueness : Diagnose a minimum that is not unique.
    """
    style.check_record_type(neuron, LinearNeuron, "LinearNeuron().fit")
    weight_count = len(neuron.weights_)
    indices = [weight_count - 2, weight_count - 1] if weights is None else list(weights)
    if neuron.weights_.ndim != 1 or len(set(indices)) != 2 or not all(i in range(weight_count) for i in indices):
        raise ValueError(
            f"The surface needs one target and two different weights. Got weights={weights!r}, and weights_ has shape "
            f"{neuron.weights_.shape}. Pass two indices, such as weights=(0, 1), where the intercept comes first."
        )
    labels = _get_weight_labels(neuron, names)
    optimum = neuron.weights_[indices]
    hessian = neuron.hessian()[np.ix_(indices, indices)]
    gradient = neuron.gradient()[indices]
    min_error = float(neuron.error())
    scales = np.sqrt(hessian.diagonal())
    scales[scales == 0] = 1.0
    eigenvalues, eigenvectors = np.linalg.eigh(hessian / np.outer(scales, scales))

    # The window shows the error increase to a few times its minimum, but a narrow valley does not shrink to a line.
    error_increase = 3 * min_error
    if min_error < 1e-20 * np.sum(neuron.u_**2):  # an exact fit
        error_increase += 1e-3 * float(np.sum((scales * optimum) ** 2))
    error_increase = error_increase or 1.0
    curvature = max(eigenvalues[0], 0.002) if eigenvalues[0] > _SINGULAR_EIGENVALUE else 0.05
    half_widths = math.sqrt(2 * error_increase / curvature) / scales
    grid_axes = [np.linspace(-half_width, half_width, _SURFACE_GRID_SIZE) for half_width in half_widths]
    steps = np.stack(np.meshgrid(*grid_axes), axis=-1)
    # ε(w + δ) = ε(w) + ∇ε·δ + ½ δᵀ(C/N)δ
    errors = min_error + steps @ gradient + np.vecdot(steps @ hessian, steps) / 2
    x, y = np.moveaxis(optimum + steps, -1, 0)

    ax = style.prepare_axes(ax, grid="")
    levels = min_error + error_increase * _CONTOUR_MULTIPLES
    fill_colors = style.COLORMAP(np.linspace(0.5, 0.05, len(levels)))
    ax.contourf(x, y, errors, [errors.min() - error_increase, *levels], colors=fill_colors)
    contours = ax.contour(x, y, errors, levels, colors=style.BLUE, linewidths=0.6)
    ax.clabel(contours, levels[2:], fmt=style.format_value, fontsize="x-small", colors=style.TEXT_COLOR)
    [marker] = ax.plot(*optimum, "o", color=style.ORANGE)
    legend_entries: list[style.LegendEntry] = [(marker, f"fit, ε = {style.format_value(min_error)}")]
    if eigenvalues[0] < _SINGULAR_EIGENVALUE:
        endpoints = optimum + np.outer([-2, 2], eigenvectors[:, 0] * half_widths)
        [line] = ax.plot(*endpoints.T, "--", color=style.ORANGE, linewidth=1)
        legend_entries.append((line, "equally good weights"))
    ax.set(xlim=(x.min(), x.max()), ylim=(y.min(), y.max()))
    ax.set(xlabel=style.escape_label(labels[indices[0]], 44), ylabel=style.escape_label(labels[indices[1]], 44))
    style.set_compact_ticks(ax.xaxis, ax.yaxis)
    style.add_legend(ax, legend_entries, "upper right")
    return ax


def plot_separability(experiment: CoverExperiment, ax: Axes | None = None) -> Axes:
    """Plot the fraction of random labelings that are linearly separable against the dimension, with Cover's formula.

    Parameters
    ----------
    experiment : CoverExperiment
        The result of `gramfit.assess.cover_experiment`.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default those of a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    See Also
    --------
    gramfit.bounds.cover_fraction : Cover's formula.
    """
    style.check_record_type(experiment, CoverExperiment, "assess.cover_experiment")
    ax = style.prepare_axes(ax)
    [expected] = ax.plot(experiment.dimensions, experiment.expected, color=style.BLUE)
    [observed] = ax.plot(experiment.dimensions, experiment.observed, "o", color=style.ORANGE)
    ax.set(xlabel=f"dimension, for {experiment.rows:,} points", ylabel="labellings that a plane separates")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    style.set_compact_ticks(ax.yaxis, percent=True)
    style.add_legend(ax, [(expected, "Cover's formula"), (observed, f"{experiment.trials:,} trials")], "lower right")
    return ax


def plot_bounds(risk: Risk, ax: Axes | None = None) -> Axes:
    """Plot the bounds and estimates of an SVM's error as bars. A bound above 100% is vacuous, and is clipped there.

    Parameters
    ----------
    risk : Risk
        The result of `gramfit.assess.structural_risk`.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default those of a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    See Also
    --------
    plot_risk_table : Vapnik's bound for several candidates.
    """
    style.check_record_type(risk, Risk, "assess.structural_risk")
    ax = style.prepare_axes(ax, grid="x")
    estimates = list(risk.estimates_by_title.values())
    max_length = 1.0 if risk.classifying else math.inf
    lengths = [min(estimate.error or 0.0, max_length) for estimate in estimates]
    colors = [style.BLUE if estimate.kind == "estimate" else style.GRAY for estimate in estimates]
    ax.barh(range(len(estimates)), lengths, 0.6, color=colors)
    for row, (estimate, length) in enumerate(zip(estimates, lengths, strict=True)):
        prefix = "" if estimate.error is None else f"{style.format_error(estimate.error, risk.classifying)}, "
        text = prefix + estimate.kind
        ax.annotate(text, (length, row), (5, 0), textcoords="offset points", va="center", size="small")
    style.set_row_labels(ax, list(risk.estimates_by_title))
    ax.set(xlabel=risk.metric_name, xlim=(0, 1.9 * max(lengths) or 1))
    style.set_compact_ticks(ax.xaxis, percent=risk.classifying)
    return ax


def _format_setting_values(candidate: RiskCandidate) -> str:
    values = candidate.settings.values()
    return ", ".join(style.format_value(value) if isinstance(value, float) else str(value) for value in values)


def plot_risk_table(table: RiskTable, ax: Axes | None = None) -> Axes:
    """Plot each candidate's training error, capacity term and their sum, with its cross-validated error.

    Parameters
    ----------
    table : RiskTable
        The result of `gramfit.assess.minimise_risk`.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default those of a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    See Also
    --------
    plot_bounds : All bounds for one model.
    """
    style.check_record_type(table, RiskTable, "assess.minimise_risk")
    ax = style.prepare_axes(ax)
    candidates = table.candidates
    legend_entries: list[style.LegendEntry] = []
    for field, label, line_format, color, selected in (
        ("training", "training", "s-", style.ORANGE, None),
        ("capacity", "capacity", "^-", style.GRAY, None),
        ("total", "their sum", "o-", style.TEXT_COLOR, table.by_risk),
        ("cross_validated", "cross-validated", "D-", style.BLUE, table.by_cross_validation),
    ):
        values = [getattr(candidate, field) for candidate in candidates]
        [line] = ax.plot(values, line_format, color=color, markersize=4)
        legend_entries.append((line, label))
        if selected is not None:
            index = candidates.index(selected)
            ax.plot(index, values[index], "o", color=color, markersize=12, fillstyle="none")
    tick_labels = [*map(_format_setting_values, candidates)]
    rotation = 90 if sum(map(len, tick_labels)) > 40 else 0
    ax.set_xticks(range(len(tick_labels)), map(style.escape_label, tick_labels), rotation=rotation)
    parameter_names = max((", ".join(candidate.settings) for candidate in candidates), key=len)
    ax.set(xlabel=style.escape_label(parameter_names), ylabel="error rate; each method's pick is ringed")
    style.set_compact_ticks(ax.yaxis, percent=True)
    style.add_legend(ax, legend_entries)
    return ax
