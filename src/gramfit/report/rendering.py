"""HTML from templates, and plots as inline SVG, for the report and the lessons of `gramfit demo`.

Every value is escaped, and user-supplied names are isolated from the text direction.
"""

import ast
import io
import operator
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from gramfit.report.style import GRAY, TEXT_COLOR, format_aligned, format_name, format_percent, format_value
from gramfit.utils.formatting import escape_control_characters

_REPR_ESCAPE = r"""\\(?:[\\'nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})"""
_QUOTED_NAME = rf"""'(?:[^'\\]|{_REPR_ESCAPE})*'|"(?:[^"\\]|{_REPR_ESCAPE})*\""""
_COMMAND_OR_OPTION = "--model linear|--[a-z][a-z-]*(?:[= ]-?[0-9]+)?|gramfit (?:predict|evaluate|curve)"
# The spans of a sentence that get their own markup. This affects only their appearance.
_MARKED_SPAN = re.compile(rf"(?<!\w)({_QUOTED_NAME}|{_COMMAND_OR_OPTION})(?!\w)")
_SHELL_ARGUMENT = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")

# In points. A phone shows the plot at about this size, and a desktop somewhat larger.
_WIDTH = 330
_HEIGHT = 232
_FONT_SIZE = 10
_CHARACTER_WIDTH = 0.62  # as a fraction of the font size
_RC_PARAMS: dict[Any, Any] = {
    **{name: value for name, value in matplotlib.rcParamsDefault.items() if name != "backend"},
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], TEXT_COLOR),
    **dict.fromkeys(["axes.edgecolor", "xtick.color", "ytick.color"], GRAY),
    "svg.fonttype": "none",
    "font.size": _FONT_SIZE,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.titley": 1.0,  # skips the automatic placement of the title
}


class Listing(NamedTuple):
    """Preformatted text."""

    text: str


class Drawing(NamedTuple):
    """A plot, which `draw` renders on the given axes."""

    name: str
    caption: str
    draw: Callable[[Axes], object]

    @property
    def file_name(self) -> str:
        return f"{self.name}.png"


type LessonPart = str | Listing | Drawing


def _render_name(name: object, max_length: int = 120) -> Markup:
    return Markup("<bdi>{}</bdi>").format(format_name(name, max_length))


def _render_marked_span(span: str) -> Markup:
    if span[0] not in "'\"":
        return Markup("<code>{}</code>").format(span)
    name = ast.literal_eval(span)
    # A name of only punctuation keeps its quotes.
    return Markup("<b>{}</b>").format(_render_name(name if any(map(str.isalnum, name)) else span))


def _render_sentence(sentence: str) -> Markup:
    """Render a plain-text message, with its quoted names in bold and its commands and options as code."""
    spans = _MARKED_SPAN.split(escape_control_characters(sentence))
    return Markup().join(_render_marked_span(span) if index % 2 else escape(span) for index, span in enumerate(spans))


def _render_command(command: str) -> Markup:
    """Isolate each argument, so that right-to-left text does not reorder them, and a copy equals the original."""
    arguments = _SHELL_ARGUMENT.findall(escape_control_characters(command))
    return Markup(" ").join(map(Markup('<bdi dir="ltr">{}</bdi>').format, arguments))


def render_template(template_name: str, **context: object) -> str:
    loader = FileSystemLoader(Path(__file__).parent / "templates")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "render_name": _render_name,
        "render_sentence": _render_sentence,
        "render_command": _render_command,
        "format_name": format_name,
        "format_integer": "{:,}".format,
        "format_value": format_value,
        "format_percent": format_percent,
        "format_aligned": format_aligned,
    }
    environment.tests["containing"] = operator.contains
    return environment.get_template(template_name).render(context)


def render_lessons(lectures: Mapping[str, Mapping[str, Sequence[LessonPart]]]) -> str:
    """Render lectures by title, each with its lessons by title. The drawings' files must be in the page's directory."""
    return render_template("lessons.html", lectures=lectures)


def _estimate_max_width(labels: list[Text]) -> float:
    return max((_CHARACTER_WIDTH * len(label.get_text()) * float(label.get_fontsize()) for label in labels), default=0)


def _set_margins(ax: Axes) -> None:
    """Estimate the margins from the lengths of the labels. Matplotlib's layout engine would draw the plot twice."""
    left = 12 + _estimate_max_width(ax.get_yticklabels())
    if ax.get_ylabel():
        left += 1.5 * _FONT_SIZE
    x_labels = ax.get_xticklabels()
    x_label_width = _estimate_max_width(x_labels)
    is_rotated = bool(x_labels) and x_labels[0].get_rotation() == 90
    bottom = 14 + 1.3 * _FONT_SIZE + (x_label_width if is_rotated else _FONT_SIZE)
    right = 4 if is_rotated else 4 + x_label_width / 2
    top = 6
    ax.set_position((left / _WIDTH, bottom / _HEIGHT, 1 - (left + right) / _WIDTH, 1 - (bottom + top) / _HEIGHT))


def render_inline_svg(drawing: Drawing) -> Markup:
    """Render a plot whose text stays text, which the browser lays out in any writing system.

    The caption is for screen readers. It also salts the element ids, so that two plots' ids differ.
    """
    description = drawing.caption
    buffer = io.StringIO()
    with matplotlib.rc_context(_RC_PARAMS | {"svg.hashsalt": description}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the browser has its own fonts
        figure = Figure(figsize=(_WIDTH / 72, _HEIGHT / 72))
        ax = figure.add_axes((0.15, 0.15, 0.8, 0.8))
        drawing.draw(ax)
        _set_margins(ax)
        figure.savefig(buffer, format="svg", dpi=170, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    # Matplotlib has escaped the text. Its style sheet would apply to the whole page, and its group ids are not unique.
    body = re.sub(r"\A.*?</style>\s*</defs>", "", buffer.getvalue(), count=1, flags=re.DOTALL)
    body = re.sub(r'<g id="[^"]*"', "<g", body)
    body = re.sub(r"\s*\n\s*", " ", body)
    opening_tag = Markup('<svg viewBox="0 0 {} {}" role="img" aria-label="{}">').format(_WIDTH, _HEIGHT, description)
    return opening_tag + Markup(body)
