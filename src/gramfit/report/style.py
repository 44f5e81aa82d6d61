"""What the plots and the report share: colors, axes, ticks, legends, and the formats of numbers and names."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import FuncFormatter, MaxNLocator

from gramfit.utils.formatting import escape_control_characters, truncate_text

type LegendEntry = tuple[Artist, str]

TEXT_COLOR = "#1c2733"
GRID_COLOR = "#e4e8ec"
GRAY = "#7b8794"
BLUE = "#1f6bb0"
ORANGE = "#d9730d"
RED = "#c0262d"
# After Okabe and Ito's colorblind-safe palette. Markers and line styles distinguish the series in grayscale.
COLORS = (BLUE, ORANGE, "#009e73", "#cc79a7", "#56b4e9", "#b59b00", "#6a4c93", TEXT_COLOR)
MARKERS = "os^DvPX"
LINE_STYLES = ("-", "--", "-.", ":")
COLORMAP = LinearSegmentedColormap.from_list("gramfit", ["#f4f8fc", "#9cc3e6", BLUE, "#123f69"])

# A scatter plot of more points is rasterized in a vector file.
_MAX_VECTOR_POINTS = 400
_TICK_SUFFIXES = {1e9: "bn", 1e6: "M", 1e3: "k"}

_KERNEL_DISPLAY_NAMES = {"rbf": "radial", "poly": "polynomial"}
_MISSING_VALUE = "–"


def prepare_axes(ax: Axes | None, *, grid: str = "y") -> Axes:
    """Style `ax`, or the axes of a new pyplot figure. `grid` names the axes that get grid lines."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=(5.6, 4.2), layout="constrained").add_subplot()
    elif not isinstance(ax, Axes):
        raise TypeError(f"ax must be one Matplotlib Axes, or None. Got a {type(ax).__name__}.")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    for name, axis in ("x", ax.xaxis), ("y", ax.yaxis):
        if name in grid:
            axis.grid(color=GRID_COLOR, linewidth=0.7)
    return ax


def hide_frame(ax: Axes) -> None:
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def check_record_type(record: object, expected_type: type, source: str) -> None:
    if not isinstance(record, expected_type):
        raise TypeError(f"This plot takes the result of {source}. Got a {type(record).__name__}.")


def escape_label(name: object, max_length: int = 32) -> str:
    """Format user-supplied text, so that Matplotlib does not parse it as mathtext."""
    return format_name(name, max_length).replace("$", r"\$")


def add_legend(ax: Axes, entries: Sequence[LegendEntry], loc: Any = "best", **options: Any) -> None:
    """Labels are passed explicitly, as Matplotlib skips an artist whose own label starts with an underscore."""
    handles, labels = zip(*entries, strict=True)
    defaults = {"fontsize": "small", "framealpha": 0.85, "edgecolor": "none", "handlelength": 1.6, "columnspacing": 1.0}
    ax.legend(handles, labels, loc=loc, **defaults | options)


def get_scatter_options(point_count: int) -> dict[str, Any]:
    """Return the marker size and opacity with which `point_count` points remain distinguishable."""
    return {
        "s": min(max(300 / point_count**0.5, 3), 36),
        "alpha": min(max(14 / point_count**0.5, 0.25), 0.9),
        "linewidths": 0,
        "rasterized": point_count > _MAX_VECTOR_POINTS,
    }


def _format_tick(axis: Axis, percent: bool, value: float, _position: int) -> str:
    axis_range = np.ptp(axis.get_view_interval())
    if abs(value) < 1e-9 * axis_range:
        return "0%" if percent else "0"
    if percent:
        unit = 0.01
        suffix = "%"
    else:
        unit = next((unit for unit in _TICK_SUFFIXES if 3 <= axis_range / unit < 3e3), 1)
        suffix = _TICK_SUFFIXES.get(unit, "")
    digits = 10 if abs(value / unit) < 1e7 else 4
    return f"{value / unit:,.{digits}g}{suffix}".replace("-", "−")


def set_compact_ticks(*axes: Axis, percent: bool = False) -> None:
    for axis in axes:
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(partial(_format_tick, axis, percent)))


def set_row_labels(ax: Axes, labels: Sequence[str]) -> None:
    """Label y = 0, 1, 2, … from the top down."""
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)


def get_kernel_display_name(kernel: str) -> str:
    return _KERNEL_DISPLAY_NAMES.get(kernel, kernel)


def format_name(name: object, max_length: int = 120) -> str:
    """Format user-supplied text as one truncated line, with control characters escaped.

    >>> format_name("two\\nlines, and more", 12)
    'two lines, …'
    """
    return truncate_text(escape_control_characters(" ".join(str(name).split())), max_length)


def format_value(value: float | None, digits: int = 3) -> str:
    """Format `value` with `digits` significant digits, or with all digits of its integer part.

    >>> format_value(0.012345), format_value(54321.9), format_value(-3e-9), format_value(None)
    ('0.0123', '54,322', '−3e−09', '–')
    """
    if value is None or math.isnan(value):
        return _MISSING_VALUE
    text = f"{value:,.0f}" if 10**digits - 0.5 <= abs(value) < 1e12 else f"{value + 0.0:,.{digits}g}"
    return text.replace("inf", "∞").replace("-", "−")


def format_aligned(value: float, max_value: float) -> str:
    """Format `value` with the decimals that give `max_value` three digits, so that a column is aligned.

    >>> format_aligned(4.0, 27.6), format_aligned(-0.001, 27.6)
    ('4.0', '0.0')
    """
    if not 1e-4 < max_value < 1e12:
        return format_value(value, 2)
    decimal_count = max(2 - math.floor(math.log10(max_value)), 0)
    return f"{value:z,.{decimal_count}f}".replace("-", "−")


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage, which is 0% or 100% only if it is exactly that.

    >>> format_percent(0.8531), format_percent(0.99996), format_percent(1.0), format_percent(1e-5)
    ('85.3%', '>99.9%', '100%', '<0.1%')
    """
    if fraction is None or math.isnan(fraction):
        return _MISSING_VALUE
    text = f"{100 * fraction:z,.1f}".removesuffix(".0")
    if 1e-12 < fraction < 1 - 1e-12:
        text = {"0": "<0.1", "100": ">99.9"}.get(text, text)
    return text.replace("-", "−") + "%"


def format_error(error: float, classifying: bool) -> str:
    """Format a misclassification rate as a percentage, and ½·MSE as a number."""
    return format_percent(error) if classifying else format_value(error)
