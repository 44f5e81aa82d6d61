"""Prints the lessons of both lectures, and writes them as an HTML page with figures."""

import io
import textwrap
from pathlib import Path

from matplotlib.figure import Figure

from gramfit.cli.console import print_line
from gramfit.cli.demo import least_squares, svm
from gramfit.report.rendering import Drawing, LessonPart, Listing, render_lessons
from gramfit.utils.files import check_writable, write_atomically

_LECTURES = {"The linear neuron": least_squares.LESSONS, "Kernels and support vector machines": svm.LESSONS}
_LINE_WIDTH = 100


def _render_png(drawing: Drawing) -> bytes:
    figure = Figure(figsize=(5.6, 4.4), layout="constrained")
    drawing.draw(figure.add_subplot())
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150, bbox_inches="tight")
    return buffer.getvalue()


def _print_heading(title: str, underline: str) -> None:
    print_line(title)
    print_line(underline * len(title))


def _output_part(part: LessonPart, output_directory: Path) -> None:
    """Print `part`. For a drawing, write its file, and print the path and the caption."""
    if isinstance(part, Drawing):
        image_path = output_directory / part.file_name
        write_atomically(image_path, _render_png(part))
        lines = [f"Figure: {image_path}", *textwrap.wrap(part.caption, _LINE_WIDTH)]
    elif isinstance(part, Listing):
        lines = textwrap.indent(part.text, "    ").splitlines()
    else:
        lines = textwrap.wrap(part, _LINE_WIDTH)
    for line in [*lines, ""]:
        print_line(line)


def run_demo(output_directory: Path) -> None:
    """Print the lessons, and write their figures and lectures.html to `output_directory`."""
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(
            f"Cannot create the directory {output_directory}: {error.strerror}. Choose another path."
        ) from error
    page_path = output_directory / "lectures.html"
    check_writable(page_path)
    parts_by_lecture: dict[str, dict[str, list[LessonPart]]] = {}
    for lecture_title, lessons in _LECTURES.items():
        _print_heading(lecture_title, "=")
        print_line("")
        parts_by_lecture[lecture_title] = {}
        for lesson_title, generate_parts in lessons.items():
            _print_heading(lesson_title, "-")
            parts = list(generate_parts())
            parts_by_lecture[lecture_title][lesson_title] = parts
            for part in parts:
                _output_part(part, output_directory)
    write_atomically(page_path, render_lessons(parts_by_lecture).encode())
    print_line(f"All of this, with the figures: {page_path}")
