"""Plots of how well a model predicts held-out rows."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from gramfit.assess.classification import Confusion, Roc, confusion
from gramfit.assess.cross_validation import Errors
from gramfit.report import style

_MAX_LABELED_CLASSES = 40
_MAX_ANNOTATED_CLASSES = 12
_MAX_HORIZONTAL_LABEL_CHARACTERS = 36
_MAX_ROC_CURVES = 6


def plot_errors(errors: Errors, ax: Axes | None = None) -> Axes:
    """Plot the training, test, generalization and baseline error as bars, with the confidence interval.

    Parameters
    ----------
    errors : Errors
        The result of `gramfit.assess.errors`.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default those of a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    See Also
    --------
    plot_confusion : The errors of a classifier, by class.
    plot_residuals : The errors of a regressor, by row.
    """
    style.check_record_type(errors, Errors, "assess.errors")
    ax = style.prepare_axes(ax, grid="x")
    interval = errors.generalisation
    values = [errors.training.error, errors.test.error, interval.value, errors.baseline.error]
    label_positions = [errors.training.error, errors.test.error, interval.high, errors.baseline.error]
    ax.barh(range(len(values)), values, 0.6, color=[style.ORANGE, style.BLUE, style.BLUE, style.GRAY])
    ax.plot([interval.low, interval.high], [2, 2], "|-", color=style.TEXT_COLOR)
    for row, (value, position) in enumerate(zip(values, label_positions, strict=True)):
        text = style.format_error(value, errors.classifying)
        ax.annotate(text, (position, row), (5, 0), textcoords="offset points", va="center")
    style.set_row_labels(ax, ["training", "test", "generalisation", "baseline"])
    ax.set(xlabel=errors.metric_name, xlim=(0, 1.25 * max(*values, interval.high) or 1))
    style.set_compact_ticks(ax.xaxis, percent=errors.classifying)
    return ax


def plot_confusion(record: Confusion | Errors, ax: Axes | None = None) -> Axes:
    """Plot a confusion matrix. A cell's color shows its fraction of the actual class.

    Parameters
    ----------
    record : Confusion or Errors
        The result of `gramfit.assess.confusion`, or of `gramfit.assess.errors` for a classifier.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default those of a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    See Also
    --------
    plot_roc : The errors at every threshold.
    """
    if isinstance(record, Errors):
        if not record.classifying:
            raise ValueError("record holds a regressor's errors, which have no classes. Use plot_residuals.")
        record = confusion(record.truth, record.predicted)
    style.check_record_type(record, Confusion, "assess.errors or assess.confusion")
    ax = style.prepare_axes(ax, grid="")
    fractions = record.fractions
    class_count = len(record.labels)
    ax.imshow(fractions, style.COLORMAP, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    if class_count <= _MAX_ANNOTATED_CLASSES:
        font_size = "small" if class_count > 6 else None
        for row, column in np.argwhere(record.counts):
            color = "white" if fractions[row, column] > 0.5 else style.TEXT_COLOR
            text = f"{record.counts[row, column]:,}"
            ax.text(column, row, text, ha="center", va="center", color=color, size=font_size)
    ticks = range(0, class_count, math.ceil(class_count / _MAX_LABELED_CLASSES))
    labels = [style.escape_label(record.labels[index], 20) for index in ticks]
    label_options: dict[str, Any] = {}
    if len(labels) * max(map(len, labels)) > _MAX_HORIZONTAL_LABEL_CHARACTERS:
        label_options = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(ticks, labels, **label_options)
    ax.set_yticks(ticks, labels)
    ax.set(xlabel="predicted", ylabel="actual")
    style.hide_frame(ax)
    return ax


def plot_roc(roc: Roc, ax: Axes | None = None) -> Axes:
    """Plot each class's ROC curve, with its area. Of more than six classes, it shows the six with the least area.

    Parameters
    ----------
    roc : Roc
        The result of `gramfit.assess.roc`.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default those of a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    See Also
    --------
    plot_confusion : The errors at the model's own threshold.
    """
    style.check_record_type(roc, Roc, "assess.roc")
    ax = style.prepare_axes(ax, grid="xy")
    ax.plot([0, 1], [0, 1], color=style.GRAY, linestyle=":", linewidth=1)
    curve_indices = sorted(range(len(roc.curves)), key=lambda index: roc.curves[index].area)[:_MAX_ROC_CURVES]
    legend_entries: list[style.LegendEntry] = []
    for series_index, curve_index in enumerate(sorted(curve_indices)):
        curve = roc.curves[curve_index]
        color = style.COLORS[series_index]
        line_style = style.LINE_STYLES[series_index % len(style.LINE_STYLES)]
        [line] = ax.plot(curve.false_positive_rate, curve.true_positive_rate, color=color, linestyle=line_style)
        legend_entries.append((line, f"area {curve.area:.3f} for {style.escape_label(curve.label, 20)}"))
    title = f"the lowest {len(curve_indices)} of {len(roc.curves)}" if len(roc.curves) > len(curve_indices) else None
    style.add_legend(ax, legend_entries, "lower right", title=title, title_fontsize="small", alignment="left")
    ax.set(xlabel="other rows taken for the class", ylabel="rows of the class found")
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    style.set_compact_ticks(ax.xaxis, ax.yaxis, percent=True)
    return ax


def _prepare_regression_axes(errors: Errors, ax: Axes | None) -> Axes:
    style.check_record_type(errors, Errors, "assess.errors")
    if errors.classifying:
        raise ValueError("errors holds a classifier's errors, which have no residuals. Use plot_confusion.")
    ax = style.prepare_axes(ax, grid="xy")
    style.set_compact_ticks(ax.xaxis, ax.yaxis)
    return ax


def plot_predictions(errors: Errors, ax: Axes | None = None) -> Axes:
    """Plot each held-out row's target against its prediction. A perfect model stays on the diagonal.

    Parameters
    ----------
    errors : Errors
        The result of `gramfit.assess.errors` for a regressor.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default those of a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    See Also
    --------
    plot_residuals : The differences against the predictions.
    """
    ax = _prepare_regression_axes(errors, ax)
    ax.scatter(errors.predicted, errors.truth, color=style.BLUE, **style.get_scatter_options(len(errors.truth)))
    limits = [min(errors.predicted.min(), errors.truth.min()), max(errors.predicted.max(), errors.truth.max())]
    ax.plot(limits, limits, color=style.TEXT_COLOR, linewidth=1)
    ax.set(xlabel="predicted", ylabel="actual")
    return ax


def plot_residuals(errors: Errors, ax: Axes | None = None) -> Axes:
    """Plot each held-out row's residual against its prediction. A pattern shows structure that the model lacks.

    Parameters
    ----------
    errors : Errors
        The result of `gramfit.assess.errors` for a regressor.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default those of a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    See Also
    --------
    plot_predictions : The targets against the predictions.
    """
    ax = _prepare_regression_axes(errors, ax)
    residuals = errors.truth - errors.predicted
    ax.scatter(errors.predicted, residuals, color=style.BLUE, **style.get_scatter_options(len(residuals)))
    ax.axhline(0, color=style.TEXT_COLOR, linewidth=1)
    ax.set(xlabel="predicted", ylabel="actual − predicted")
    return ax
