"""The demo, and the table in docs/lectures.md that maps each idea of the lectures to its calls."""

import contextlib
import doctest
import io
import math
import re
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import pytest
from matplotlib import image, pyplot
from scipy.spatial.distance import cdist

from gramfit.cli.demo.run import run_demo

PAGE = (Path(__file__).parents[2] / "docs" / "lectures.md").read_text(encoding="utf-8")
# The cells of each row that is not a section title. The first two lines are the header and its separator.
TABLE_ROWS = [
    line.strip("| ").split(" | ")
    for line in PAGE[PAGE.index("| Idea |") :].partition("\n\n")[0].splitlines()[2:]
    if not line.startswith("| **")
]
CALLS_BY_IDEA = {cells[0]: re.findall("`(.*?)`", cells[-1]) for cells in TABLE_ROWS}

# The worked example, with its leading column of ones, and its solution by NumPy.
DESIGN = np.array([[1, 700, 100], [1, 680, 95], [1, 740, 88], [1, 640, 80]])
TARGETS = np.array([90, 87, 96, 70])
WEIGHTS = np.linalg.lstsq(DESIGN, TARGETS)[0]
COSTS = (DESIGN @ WEIGHTS - TARGETS) ** 2 / 2
TRIAL_RESIDUALS = DESIGN @ [-100, 0.2, 0.4] - TARGETS
GRAM_WITHOUT_BIAS = DESIGN[:, 1:].T @ DESIGN[:, 1:]
# The hard-margin solution for these points is w = (2/3, 2/3) and b = −5/3, with the support vectors 1, 2 and 3.
POINTS = np.array([[0, 0], [1, 0], [0, 1], [2, 2], [3, 2], [2, 3]])
LABELS = [-1, -1, -1, 1, 1, 1]
WEIGHT_NORM = math.sqrt(8) / 3


def expect_value(expected, tolerance=1e-8):
    def check_value(actual):
        assert np.asarray(actual, float) == pytest.approx(np.asarray(expected, float), rel=tolerance, abs=tolerance)

    return check_value


def expect_condition(predicate):
    def check_condition(actual):
        assert predicate(actual), actual

    return check_condition


def expect_plot(x_label):
    return expect_condition(lambda ax: ax.has_data() and x_label in ax.get_xlabel())


# One check for each call of the table, in order. The values follow from the definitions, without gramfit.
CHECKS_BY_IDEA = {
    "The output": [expect_value(DESIGN @ WEIGHTS), expect_value(WEIGHTS)],
    "The cost and the error": [
        expect_value(COSTS),
        expect_value(COSTS.mean()),
        expect_value(np.mean(TRIAL_RESIDUALS**2) / 2),
    ],
    "Convexity": [
        expect_value(DESIGN.T @ TRIAL_RESIDUALS / 4),
        expect_value(DESIGN.T @ DESIGN / 4),
        expect_plot("weight of x0"),
    ],
    "The normal equations": [expect_value(DESIGN.T @ DESIGN), expect_value(DESIGN.T @ TARGETS)],
    "Inverting a small matrix": [
        expect_value(np.linalg.det(GRAM_WITHOUT_BIAS)),
        expect_value(np.linalg.inv(GRAM_WITHOUT_BIAS), 1e-12),
    ],
    "Uniqueness": [
        expect_condition(lambda uniqueness: uniqueness.unique),
        expect_value(2),
        expect_condition(lambda basis: basis.shape == (3, 0)),
    ],
    "The bias": [expect_value(WEIGHTS[0]), expect_value(GRAM_WITHOUT_BIAS)],
    "The worked example": [expect_condition(lambda steps: list(map(float, steps.weights)) == pytest.approx(WEIGHTS))],
    # The noise has the standard deviation 0.5, so the optimal ½·MSE is 0.125. That of the mean is about 6.6.
    "Training and test error": [expect_condition(lambda errors: 0.1 < errors.training.error < errors.test.error < 0.2)],
    "Generalisation error": [
        expect_condition(
            lambda result: result.error == pytest.approx((0.5**2 + np.sum((WEIGHTS - [1, 2, -3]) ** 2)) / 2)
        ),
        expect_condition(lambda result: 0.125 < result.error < 3 and 0 < result.standard_error < 0.05),
    ],
    "Errors against N/P": [expect_value([(1 - 6 / 20) / 2, (1 + 1 / 20) * (1 + 5 / 13) / 2]), expect_plot("N/P")],
    "Separability in high dimension": [
        expect_value(2 * (1 + 5 + 10)),
        expect_value(0.5),
        expect_condition(lambda is_separable: is_separable is True),
        expect_condition(lambda experiment: experiment.observed == pytest.approx(experiment.expected, abs=0.1)),
    ],
    "Feature maps": [
        expect_condition(lambda features: features @ features.T == pytest.approx((POINTS @ POINTS.T + 1) ** 2)),
        expect_value(math.comb(256 + 3, 3)),
        expect_value(math.inf),
    ],
    "The widest margin": [expect_value(0.5), expect_plot("x1")],
    "Structural risk": [
        expect_condition(lambda risk: risk.vc_dimension == 3 and risk.margin == pytest.approx(1 / WEIGHT_NORM)),
        expect_condition(lambda table: re.findall(r"C=(\S+) +3 +0 ", str(table)) == ["0.1", "10"]),
    ],
    "The hard margin": [expect_value(WEIGHT_NORM)],
    "The margin and its width": [expect_value(1 / WEIGHT_NORM), expect_value(2 / WEIGHT_NORM)],
    "The kernel trick": [
        expect_value(np.exp(-cdist(POINTS, POINTS, "sqeuclidean"))),
        expect_condition(lambda model: model.predict(np.exp(-cdist(POINTS, POINTS, "sqeuclidean"))).tolist() == LABELS),
        expect_condition(lambda spectrum: not spectrum.semidefinite and spectrum.smallest < 0),
    ],
    "The cubic map": [
        expect_value([[a**3, math.sqrt(3) * a**2 * b, math.sqrt(3) * a * b**2, b**3] for a, b in [(1, 2), (3, 4)]]),
        expect_value([[11**3]]),
    ],
    "The polynomial kernel": [expect_condition(lambda model: model.predict(POINTS).tolist() == LABELS)],
    "The radial kernel": [expect_value(0.5), expect_value(1)],
    "The Lagrangian": [
        expect_value([2 / 9, 2 / 9, 4 / 9]),
        expect_value([2 / 3, 2 / 3]),
        expect_value(0),
        expect_value(0),
    ],
    "The dual": [expect_value(WEIGHT_NORM**2 / 2), expect_value(WEIGHT_NORM**2 / 2), expect_value(0)],
    "The decision function": [expect_value([1, 2, 3]), expect_value([1 / 3]), expect_value([[-2 / 9, -4 / 9, 8 / 3]])],
    "Slack": [
        expect_value([0, 0, 4 / 3, 4 / 3, 0, 0], 1e-6),
        expect_condition(lambda roles: roles.tolist() == ["outside", "on", "inside", "inside", "on", "outside"]),
        expect_plot("x"),
    ],
    "Fitting functions": [
        expect_value([[-4 / 9, 1, -1, 4 / 9]], 1e-6),
        expect_value([0, 0, 2 / 3, 2 / 3, 0, 0], 1e-6),
        expect_plot("x"),
    ],
}


class DemoResult(NamedTuple):
    output_directory: Path
    text: str  # standard output, with single spaces for all whitespace


@pytest.fixture(scope="module")
def demo_result(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("demo") / "new" / "directory"
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        run_demo(output_directory)
    return DemoResult(output_directory, " ".join(stdout.getvalue().split()))


@pytest.fixture(scope="module")
def page_namespace():
    """The variables that the page's example defines."""
    namespace = {}
    for example in doctest.DocTestParser().get_examples(PAGE):
        exec(example.source, namespace)
    matplotlib.use("agg")
    yield namespace
    pyplot.close("all")


@pytest.mark.parametrize(
    "expected_text",
    [
        "(bias) = -500056/4883",
        "14641/19532",
        "more parameters (4) than examples (2)",
        "least norm 2 -1 1 0 0",
        "x2 = 2*x1",
        "least norm 1/3 3/10 3/5 1/36",
        "524,288 of the 1,048,576",
        "φ(x)·φ(z) 1331 (x·z)³ 1331",
        "Can a line separate them? No. Can a plane, with the kernel (x·z + 1)²? Yes.",
        "(1, 1) -1 (1, 1, 1, 9) 1/8 -1 The bias is 0 and the dual objective 1/4. At (2, 3), f is -6",
        "1 -1 5/9 0 on the margin 2 1 1 4/3 inside the margin",
        "w = 2/3 and b = -5/3",
        "26/9",
    ],
)
def test_demo_prints_the_known_solutions(demo_result, expected_text):
    assert expected_text in demo_result.text


def test_measured_errors_match_the_theory(demo_result):
    rows = re.findall(r"\d+ \d+\.\d (\d\.\d{3}) (\d\.\d{3}) (\d\.\d{3}) (\d\.\d{3})", demo_result.text)
    assert len(rows) == 4
    for row in rows:
        training, expected_training, generalization, expected_generalization = map(float, row)
        assert [training, generalization] == pytest.approx([expected_training, expected_generalization], rel=0.1)


def test_guessed_planes_separate_with_smaller_margins(demo_result):
    match = re.search(r"one guess .*? -2.2 (\S+) another .*? -2.2 (\S+) the widest \(.*?\) \S+ (\S+)", demo_result.text)
    *guessed_margins, max_margin = map(float, match.groups())
    assert 0 < min(guessed_margins) <= max(guessed_margins) < max_margin


def test_every_figure_is_drawn_and_on_the_page(demo_result):
    directory = demo_result.output_directory
    file_names = re.findall(r'<img src="(.*?)"', (directory / "lectures.html").read_text(encoding="utf-8"))
    assert sorted(file_names) == sorted(path.name for path in directory.glob("*.png"))
    assert len(file_names) == 10
    for file_name in file_names:
        assert str(directory / file_name) in demo_result.text
        assert image.imread(directory / file_name)[..., :3].std() > 0.05


def test_file_at_the_output_path_raises_and_is_preserved(tmp_path):
    path = tmp_path / "existing"
    path.write_text("previous")
    with pytest.raises(OSError, match=r"Cannot create the directory.*Choose another"):
        run_demo(path)
    assert path.read_text() == "previous"


def test_table_lists_exactly_the_checked_ideas():
    assert list(CALLS_BY_IDEA) == list(CHECKS_BY_IDEA)


@pytest.mark.parametrize("idea", CHECKS_BY_IDEA)
def test_calls_of_the_table_return_the_expected_values(page_namespace, idea):
    for call, check_result in zip(CALLS_BY_IDEA[idea], CHECKS_BY_IDEA[idea], strict=True):
        check_result(eval(call, page_namespace))
