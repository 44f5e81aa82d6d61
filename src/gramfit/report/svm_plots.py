"""Plots of a fitted SVM with its samples."""

from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation
from scipy import sparse
from scipy.spatial import KDTree
from sklearn.base import BaseEstimator
from sklearn.utils import check_array

from gramfit.assess.dual_problems import SUPPORT_VECTOR_TOLERANCE, compare_support_vectors, unwrap_svm
from gramfit.assess.inputs import validate_y_true
from gramfit.backends import get_backend
from gramfit.estimators.base import validate_prediction_input
from gramfit.estimators.multiclass import OneVsOneLayout
from gramfit.estimators.svm.classification import BaseSVC
from gramfit.estimators.svm.one_class import OneClassSVM
from gramfit.estimators.svm.regression import BaseSVR
from gramfit.estimators.table_model import UnwrappedEstimator, unwrap_estimator
from gramfit.report import style
from gramfit.utils.resources import resolve_n_jobs
from gramfit.utils.threads import use_threads
from gramfit.utils.typing import Floats, Indices, Mask, MatrixLike, VectorLike

_GRID_SIZE = 200
_HISTOGRAM_BIN_COUNT = 40
_BOUNDARY_STYLE: dict[str, Any] = {"color": style.TEXT_COLOR, "linewidth": 1.4}
_MARGIN_STYLE: dict[str, Any] = {"color": style.TEXT_COLOR, "linewidth": 0.9, "linestyle": "--"}
_SLACK_STYLE: dict[str, Any] = {"color": style.RED, "linewidth": 1.2}


def _compute_decision_values(unwrapped: UnwrappedEstimator, X: Any) -> Floats:
    """Return the uncalibrated outputs of shape (row_count, output_count), in the target's units."""
    estimator = unwrapped.estimator
    X_encoded = unwrapped.encode(X)
    with use_threads(resolve_n_jobs(estimator.n_jobs)):
        rows = validate_prediction_input(estimator, X_encoded)
        values = estimator.get_fitted_state().expansion.compute_outputs(rows, get_backend(estimator.device))
    return unwrapped.target_transform.invert(values)


def _encode_labels(estimator: BaseSVC, y: Any, row_count: int) -> Indices:
    labels = validate_y_true(y, row_count, classifying=True).tolist()
    code_by_label = {label: code for code, label in enumerate(estimator.classes_.tolist())}
    try:
        return np.array([code_by_label[label] for label in labels])
    except KeyError as error:
        raise ValueError(f"y contains {error.args[0]!r}, which is not in model.classes_. Drop those rows.") from None


class _SamplePlot:
    """A plot of an SVM with samples of one or two columns, in the caller's units."""

    def __init__(self, unwrapped: UnwrappedEstimator, X: Any, ax: Axes | None, max_column_count: int) -> None:
        self.unwrapped = unwrapped
        self.X_encoded = unwrapped.encode(X)
        column_count = np.shape(X)[1]
        if not 1 <= column_count <= max_column_count:
            raise ValueError(
                f"X has {column_count} columns, and this plot can show at most {max_column_count}. "
                "Fit a model to that many, or use plot_margins, which takes any number."
            )
        self.points = check_array(X.toarray() if sparse.issparse(X) else X, dtype=np.float64, input_name="X")
        frame = nw.from_native(X, eager_only=True, pass_through=True)
        self._frame = frame if isinstance(frame, nw.DataFrame) else None
        default_names = ["x1", "x2"] if column_count > 1 else ["x"]
        self.column_labels = [*map(style.escape_label, default_names if self._frame is None else self._frame.columns)]
        low = self.points.min(axis=0)
        high = self.points.max(axis=0)
        padding = np.where(high == low, 1.0, (0.25 if len(self.points) < 10 else 0.08) * (high - low))
        self.grid_axes = np.linspace(low - padding, high + padding, _GRID_SIZE).T  # (column_count, _GRID_SIZE)
        self.ax = style.prepare_axes(ax, grid="")
        self.legend_entries: list[style.LegendEntry] = []

    def convert_to_input_type(self, points: Floats) -> Any:
        if self._frame is None:
            return points
        columns = dict(zip(self._frame.columns, points.T, strict=True))
        return nw.from_dict(columns, backend=self._frame.implementation).to_native()

    def compute_values(self, points: Floats) -> Floats:
        """Return the first output of the model."""
        return _compute_decision_values(self.unwrapped, self.convert_to_input_type(points))[:, 0]

    def _find_support_indices(self) -> Indices:
        """There are none if X is not the training data."""
        estimator = self.unwrapped.estimator
        state = estimator.get_fitted_state()
        X = validate_prediction_input(estimator, self.X_encoded)
        if X.shape[0] == state.training_shape[0] and compare_support_vectors(X, state) <= SUPPORT_VECTOR_TOLERANCE:
            return estimator.support_
        return np.empty(0, np.intp)

    def draw_samples(self, positions: Floats, class_codes: Indices, class_labels: list[str]) -> None:
        options = style.get_scatter_options(len(positions))
        for code, label in enumerate(class_labels):
            color = style.COLORS[code % len(style.COLORS)]
            marker = style.MARKERS[code % len(style.MARKERS)]
            self.ax.scatter(*positions[class_codes == code].T, color=color, marker=marker, zorder=3, **options)
            if 1 < len(class_labels) <= len(style.COLORS):
                self.legend_entries.append((Line2D([], [], color=color, marker=marker, linestyle=""), label))
        support_indices = self._find_support_indices()
        if len(support_indices):
            options |= {"s": 4 * options["s"], "linewidths": 0.8, "facecolors": "none", "edgecolors": style.TEXT_COLOR}
            rings = self.ax.scatter(*positions[support_indices].T, zorder=4, **options)
            self.legend_entries.append((rings, "support vector"))

    def draw_slacks(self, starts: Floats, ends: Floats) -> None:
        if len(starts):
            segments = LineCollection(list(np.stack([starts, ends], axis=1)), label="slack", **_SLACK_STYLE)
            self.legend_entries.append((self.ax.add_collection(segments, autolim=False), "slack"))

    def draw_function(self) -> Floats:
        """Draw f over the one column, and return its values on the grid."""
        [grid] = self.grid_axes
        values = self.compute_values(grid[:, None])
        [line] = self.ax.plot(grid, values, **_BOUNDARY_STYLE)
        self.legend_entries.append((line, "f"))
        return values

    def finalize_axes(self, y_label: str) -> Axes:
        ax = self.ax
        ax.set(xlim=self.grid_axes[0, [0, -1]], xlabel=self.column_labels[0], ylabel=y_label)
        style.set_compact_ticks(ax.xaxis, ax.yaxis)
        below_axes = ax.transAxes + ScaledTranslation(0, -0.5, ax.figure.dpi_scale_trans)
        style.add_legend(
            ax, self.legend_entries, "upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below_axes, ncols=3
        )
        return ax


def _draw_boundary_1d(plot: _SamplePlot, signs: Floats, has_slack: Mask) -> Floats:
    """Return the samples' positions. Each is at the height of its margin, so that its slack is a vertical line."""
    plot.draw_function()
    plot.legend_entries.append((plot.ax.axhline(1, **_MARGIN_STYLE), "margins"))
    plot.ax.axhline(-1, **_MARGIN_STYLE)
    plot.ax.axhline(0, color=style.GRAY, linewidth=0.7)
    positions = np.column_stack([plot.points, signs])
    function_points = np.column_stack([plot.points, plot.compute_values(plot.points)])
    plot.draw_slacks(positions[has_slack], function_points[has_slack])
    return positions


def _draw_boundary_2d(plot: _SamplePlot, grid: Floats, signs: Floats, has_slack: Mask, *, has_margins: bool) -> None:
    """A slack is drawn from its sample to the nearest point of that sample's margin."""
    ax = plot.ax
    values = plot.compute_values(grid).reshape(_GRID_SIZE, _GRID_SIZE)
    fill_levels = [values.min(initial=0) - 1, 0, values.max(initial=0) + 1]
    fill_colors = style.COLORS[:2] if has_margins else ("white", style.BLUE)
    ax.contourf(*plot.grid_axes, values, fill_levels, colors=fill_colors, alpha=0.09)
    plot.legend_entries.append((Line2D([], [], **_BOUNDARY_STYLE), "boundary"))
    if has_margins:
        plot.legend_entries.append((Line2D([], [], **_MARGIN_STYLE), "margins"))
    axis_scales = np.ptp(plot.grid_axes, axis=1) if ax.get_aspect() == "auto" else np.ones(2)
    slack_starts = [plot.points[:0]]
    slack_ends = [plot.points[:0]]
    for level in (0, -1, 1) if has_margins else (0,):
        if not values.min() < level < values.max():
            continue
        line_style = _MARGIN_STYLE if level else _BOUNDARY_STYLE
        contour_style = {f"{name}s": value for name, value in line_style.items()}  # `contour` takes plural names
        vertices = np.vstack(ax.contour(*plot.grid_axes, values, [level], **contour_style).allsegs[0])
        starts = plot.points[has_slack & (signs == level)]
        if len(starts):
            _, nearest_indices = KDTree(vertices / axis_scales).query(starts / axis_scales)
            slack_starts.append(starts)
            slack_ends.append(vertices[nearest_indices])
    plot.draw_slacks(np.vstack(slack_starts), np.vstack(slack_ends))


def _draw_class_regions(plot: _SamplePlot, predicted_codes: Indices) -> None:
    codes = predicted_codes.reshape(_GRID_SIZE, _GRID_SIZE)
    for code in np.unique(codes):
        color = style.COLORS[code % len(style.COLORS)]
        plot.ax.contourf(*plot.grid_axes, codes == code, [0.5, 2], colors=color, alpha=0.12)


def plot_boundary(model: BaseEstimator, X: MatrixLike, y: VectorLike | None = None, ax: Axes | None = None) -> Axes:
    """Plot the decision boundary with the samples, margins, support vectors and slacks.

    With three or more classes, it shows the region of each class.

    Parameters
    ----------
    model : estimator
        A fitted support vector classifier, optionally in a pipeline or a search, or a fitted `OneClassSVM`.
    X : {array-like, sparse matrix, data frame} of shape (n_samples, 1) or (n_samples, 2)
        The samples, in the units that `model` takes. One column needs two classes. Support vectors are marked only if
        this is the training data.
    y : array-like of shape (n_samples,), default=None
        Their labels. A `OneClassSVM` needs none.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default those of a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    See Also
    --------
    plot_tube : The same for a regressor.
    plot_margins : A histogram, for any number of columns.
    """
    unwrapped = unwrap_estimator(model) if isinstance(model, OneClassSVM) else unwrap_svm(model)
    estimator = unwrapped.estimator
    if isinstance(estimator, BaseSVR):
        raise ValueError("model is a regressor, which has no decision boundary. Use plot_tube.")
    plot = _SamplePlot(unwrapped, X, ax, max_column_count=2)
    row_count = len(plot.points)
    class_labels = [""]
    class_codes = np.zeros(row_count, np.intp)
    has_slack = np.zeros(row_count, bool)
    if isinstance(estimator, BaseSVC):
        class_labels = [style.escape_label(label, 20) for label in estimator.classes_]
        class_codes = _encode_labels(estimator, y, row_count)
        if len(class_labels) == 2:
            has_slack = estimator.roles(plot.X_encoded, y) == "inside"
    signs = 2.0 * class_codes - 1

    if len(plot.grid_axes) == 1:
        if len(class_labels) != 2:
            raise ValueError("X has one column, so model must have two classes. Fit a model to two columns.")
        plot.draw_samples(_draw_boundary_1d(plot, signs, has_slack), class_codes, class_labels)
        return plot.finalize_axes("decision value")
    grid = np.stack(np.meshgrid(*plot.grid_axes), axis=-1).reshape(-1, 2)
    axis_ranges = np.ptp(plot.grid_axes, axis=1)
    if axis_ranges.max() < 2.5 * axis_ranges.min():  # this preserves right angles
        plot.ax.set_aspect("equal")
    if len(class_labels) > 2:
        _draw_class_regions(plot, np.searchsorted(estimator.classes_, model.predict(plot.convert_to_input_type(grid))))
    else:
        _draw_boundary_2d(plot, grid, signs, has_slack, has_margins=isinstance(estimator, BaseSVC))
    plot.draw_samples(plot.points, class_codes, class_labels)
    return plot.finalize_axes(plot.column_labels[1])


def plot_tube(model: BaseEstimator, X: MatrixLike, y: VectorLike, ax: Axes | None = None) -> Axes:
    """Plot a support vector regressor's function of one column, with its tube, support vectors and slacks.

    Parameters
    ----------
    model : estimator
        A fitted support vector regressor, optionally in a pipeline or a search.
    X : {array-like, sparse matrix, data frame} of shape (n_samples, 1)
        The samples, in the units that `model` takes. Support vectors are marked only if this is the training data.
    y : array-like of shape (n_samples,)
        Their targets.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default those of a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    See Also
    --------
    plot_boundary : The same for a classifier.
    plot_margins : A histogram, for any number of columns.
    """
    unwrapped = unwrap_svm(model)
    estimator = unwrapped.estimator
    if not isinstance(estimator, BaseSVR):
        raise ValueError("model is a classifier, which has no tube. Use plot_boundary.")
    plot = _SamplePlot(unwrapped, X, ax, max_column_count=1)
    y_true = validate_y_true(y, len(plot.points), classifying=False)
    epsilon = estimator.epsilon_ * unwrapped.target_transform.scale
    values = plot.draw_function()
    tube = plot.ax.fill_between(
        plot.grid_axes[0], values - epsilon, values + epsilon, color=style.BLUE, alpha=0.15, linewidth=0
    )
    plot.legend_entries.append((tube, "tube, f ± ε"))
    y_pred = plot.compute_values(plot.points)
    positions = np.column_stack([plot.points, y_true])
    tube_points = np.column_stack([plot.points, y_pred + np.sign(y_true - y_pred) * epsilon])
    has_slack = estimator.roles(plot.X_encoded, unwrapped.target_transform.apply(y_true)) == "outside"
    plot.draw_slacks(positions[has_slack], tube_points[has_slack])
    plot.draw_samples(positions, np.zeros(len(y_true), np.intp), [""])
    return plot.finalize_axes("y")


class _Series(NamedTuple):
    label: str
    mask: Mask
    color: str


class _Histogram(NamedTuple):
    values: Floats
    half_width: float  # of the margin or the tube
    axis_label: str
    series: list[_Series]  # disjoint, from the bottom of the stack


def _create_margin_histogram(estimator: BaseSVC, decision_values: Floats, y: Any) -> _Histogram:
    class_codes = _encode_labels(estimator, y, len(decision_values))
    signs = OneVsOneLayout(len(estimator.classes_)).compute_signs(class_codes)
    margins = np.nanmin(signs * decision_values, axis=1)
    is_inactive = 1 - margins < -estimator.tol
    series = [
        _Series("wrong side", margins <= 0, style.RED),
        _Series("on or in the margin", (margins > 0) & ~is_inactive, style.ORANGE),
        _Series("clear", is_inactive, style.BLUE),
    ]
    return _Histogram(margins, 1.0, "distance from the boundary, in margins", series)


def _create_residual_histogram(estimator: BaseSVR, y_pred: Floats, y: Any, target_scale: float) -> _Histogram:
    residuals = validate_y_true(y, len(y_pred), classifying=False) - y_pred
    epsilon = estimator.epsilon_ * target_scale
    is_inactive = np.abs(residuals) < epsilon - estimator.tol * target_scale
    series = [_Series("on or outside the tube", ~is_inactive, style.ORANGE), _Series("inside", is_inactive, style.BLUE)]
    return _Histogram(residuals, epsilon, "actual − fitted", series)


def plot_margins(model: BaseEstimator, X: MatrixLike, y: VectorLike, ax: Axes | None = None) -> Axes:
    """Plot a histogram of the samples' signed decision values with the margin, or of their residuals with the tube.

    With three or more classes, a sample has the least value over its class pairs.

    Parameters
    ----------
    model : estimator
        A fitted support vector classifier or regressor, optionally in a pipeline or a search.
    X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
        The samples.
    y : array-like of shape (n_samples,)
        Their labels or targets.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default those of a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    See Also
    --------
    plot_boundary : A classifier of one or two columns.
    plot_tube : A regressor of one column.
    """
    unwrapped = unwrap_svm(model)
    ax = style.prepare_axes(ax)
    outputs = _compute_decision_values(unwrapped, X)
    if isinstance(unwrapped.estimator, BaseSVC):
        histogram = _create_margin_histogram(unwrapped.estimator, outputs, y)
    else:
        histogram = _create_residual_histogram(unwrapped.estimator, outputs[:, 0], y, unwrapped.target_transform.scale)
    half_width = histogram.half_width
    # The most extreme 1% go into the outer bins, so that they do not compress the rest.
    low, high = np.quantile(histogram.values, [0.005, 0.995], method="nearest")
    bins = np.histogram_bin_edges([min(low, -half_width), max(high, half_width)], _HISTOGRAM_BIN_COUNT)
    stack_heights = np.zeros(_HISTOGRAM_BIN_COUNT)
    legend_entries: list[style.LegendEntry] = []
    for series in histogram.series:
        counts, _ = np.histogram(histogram.values[series.mask].clip(bins[0], bins[-1]), bins)
        patch = ax.stairs(
            stack_heights + counts, bins, baseline=stack_heights, fill=True, color=series.color, linewidth=0
        )
        legend_entries.append((patch, series.label))
        stack_heights = stack_heights + counts
    for position, line_style in (0, _BOUNDARY_STYLE), (half_width, _MARGIN_STYLE), (-half_width, _MARGIN_STYLE):
        ax.axvline(position, ymax=0.85, **line_style | {"linewidth": 0.8})
    ax.set(xlabel=histogram.axis_label, ylabel="rows", ylim=(0, 1.25 * stack_heights.max()))
    style.set_compact_ticks(ax.xaxis, ax.yaxis)
    style.add_legend(ax, legend_entries, "upper center", ncols=3, borderaxespad=0, handlelength=0.9, handletextpad=0.4)
    return ax
