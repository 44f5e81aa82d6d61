"""The second lecture: separability, margins, kernels, slack and function fitting."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from sklearn.datasets import make_blobs, make_moons

from gramfit import assess, report
from gramfit.estimators.svm.base import plane_margin
from gramfit.estimators.svm.classification import SVC
from gramfit.estimators.svm.regression import SVR
from gramfit.kernels import Polynomial, Radial
from gramfit.report import style
from gramfit.report.rendering import Drawing, LessonPart, Listing
from gramfit.utils.formatting import format_number, format_table
from gramfit.utils.typing import Floats

# Tight enough that `_format_fraction` recognizes the rational solutions of small problems.
_TIGHT_TOL = 1e-10


def _format_fraction(value: float) -> str:
    fraction = Fraction(float(value)).limit_denominator(100)
    return str(fraction) if abs(fraction - value) < 1e-7 else format_number(value)


def _format_vector(values: Iterable[float]) -> str:
    return f"({', '.join(map(_format_fraction, values))})"


def _get_alpha_by_sample(model: SVC) -> Floats:
    """Return α for every training sample, with zeros outside the support."""
    return np.bincount(model.support_, model.alpha_, model.shape_fit_[0]).astype(float)


def explain_separability() -> Iterator[LessonPart]:
    point_count = 20
    yield (
        f"Label {point_count} points at random. In few dimensions hardly any labelling can be separated by a plane "
        "through the origin, and in many almost all can. Cover counted them: in half as many dimensions as points "
        f"there are {assess.cover_count(point_count, point_count // 2):,} of the {2**point_count:,} labellings."
    )
    experiment = assess.cover_experiment(point_count)
    yield Listing(str(experiment))
    yield Drawing(
        "separability", "The separable fraction rises steeply near N/2.", partial(report.plot_separability, experiment)
    )


def explain_maximum_margin() -> Iterator[LessonPart]:
    X, y = make_blobs(24, centers=[[0, 0], [3, 3]], cluster_std=0.7, random_state=4)
    model = SVC(kernel="linear", C=math.inf, tol=_TIGHT_TOL).fit(X, y)
    yield (
        "Many planes separate these two groups. The one farthest from both should do best on new points. It minimises "
        "‖w‖²/2 while every point has d·(w·x + b) ≥ 1, where d = ±1 is its label."
    )
    guessed_planes = {"one guess": (np.array([1.0, 0.4]), -2.2), "another": (np.array([0.4, 1.0]), -2.2)}
    planes = {**guessed_planes, "the widest": (model.coef_[0], model.intercept_[0])}
    rows = [["plane", "w", "b", "margin"]]
    for name, (normal, intercept) in planes.items():
        margin = plane_margin(X, y, normal, intercept)
        rows.append([name, _format_vector(normal.round(3)), format_number(intercept), format_number(margin)])
    yield Listing(format_table(rows))
    yield (
        f"The planes f = ±1 lie 1/‖w‖ = {format_number(float(model.margin_))} from the boundary, and 2/‖w‖ = "
        f"{format_number(float(model.margin_width_))} apart. Only {len(model.support_)} of the {len(X)} points have "
        "α > 0. These support vectors determine the plane. The primal and dual objectives are equal: "
        f"{model.certificate_.primal:.6f} and {model.certificate_.dual:.6f}."
    )

    def draw_planes(ax: Axes) -> None:
        report.plot_boundary(model, X, y, ax).set_autoscale_on(False)
        for normal, intercept in guessed_planes.values():
            ax.axline((0, -intercept / normal[1]), slope=-normal[0] / normal[1], color=style.GRAY, linewidth=0.8)

    yield Drawing("widest-margin", "The widest margin, and in grey the two guesses.", draw_planes)


def explain_cubic_map() -> Iterator[LessonPart]:
    kernel = Polynomial(3, coef0=0)
    x = [1, 2]
    z = [3, 4]
    x_features, z_features = kernel.features([x, z])
    yield (
        "A feature map φ takes points to more dimensions, where a plane can separate them. Training needs only the "
        "inner products φ(x)·φ(z), and a kernel gives those without φ. For φ(x) = (x1³, √3·x1²x2, √3·x1x2², x2³) it is "
        "(x·z)³."
    )
    rows = [
        [f"φ{_format_vector(x)}", _format_vector(x_features)],
        [f"φ{_format_vector(z)}", _format_vector(z_features)],
        ["φ(x)·φ(z)", _format_fraction(x_features @ z_features)],
        ["(x·z)³", _format_fraction(kernel([x], [z])[0, 0])],
    ]
    yield Listing(format_table(rows, left_columns=(0, 1)))
    yield (
        f"The saving grows fast. On 256 inputs, (x·z + 1)³ stands for {Polynomial(3).dimension(256):,} features and "
        f"(x·z + 1)⁵ for {Polynomial(5).dimension(256):,}. The radial kernel stands for infinitely many."
    )


def explain_xor() -> Iterator[LessonPart]:
    X = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
    y = -X.prod(axis=1)
    kernel = Polynomial(2)
    linear_answer = "Yes" if assess.separable(X, y, kernel="linear") else "No"
    kernel_answer = "Yes" if assess.separable(X, y, kernel=kernel) else "No"
    yield (
        f"Give the corners (±1, ±1) the labels d = −x1·x2. Can a line separate them? {linear_answer}. Can a plane, "
        f"with the kernel (x·z + 1)²? {kernel_answer}. The method: solve the dual for α, and classify by the sign of "
        "f(x) = Σ α·d·K(x, x_i) + b."
    )
    model = SVC(kernel=kernel, C=math.inf, tol=_TIGHT_TOL).fit(X, y)
    samples = zip(X, y, kernel(X), _get_alpha_by_sample(model), model.decision_function(X), strict=True)
    rows = [["x", "d", "K(x, x_i)", "α", "f(x)"]]
    for x, label, kernel_row, alpha, value in samples:
        rows.append(
            [
                _format_vector(x),
                str(label),
                _format_vector(kernel_row),
                _format_fraction(alpha),
                _format_fraction(value),
            ]
        )
    yield Listing(format_table(rows))
    yield (
        f"The bias is {_format_fraction(model.intercept_[0])} and the dual objective "
        f"{_format_fraction(model.certificate_.dual)}. At (2, 3), f is "
        f"{_format_fraction(model.decision_function([[2, 3]])[0])}: it is −x1·x2 everywhere."
    )
    yield Drawing("xor", "The plane in feature space is the two axes here.", partial(report.plot_boundary, model, X, y))


def explain_slack() -> Iterator[LessonPart]:
    X = np.arange(6.0)[:, None]
    y = [-1, -1, 1, -1, 1, 1]
    model = SVC(kernel="linear", C=1, tol=_TIGHT_TOL).fit(X, y)
    yield (
        "Where classes overlap, a point may fall short of its margin by a slack ξ, at a cost of C for each unit. The "
        "dual only gains the bound α ≤ C. Here are six points on a line, with C = 1."
    )
    samples = zip(X[:, 0], y, _get_alpha_by_sample(model), model.slacks(X, y), model.roles(X, y), strict=True)
    rows = [["x", "d", "α", "ξ", "where"]]
    for x, label, alpha, slack, role in samples:
        rows.append(
            [_format_fraction(x), str(label), _format_fraction(alpha), _format_fraction(slack), f"{role} the margin"]
        )
    yield Listing(format_table(rows, left_columns=(4,)))
    yield (
        f"Points on the margin determine w = {_format_fraction(model.coef_[0, 0])} and b = "
        f"{_format_fraction(model.intercept_[0])}. Those inside it have α = C. The dual objective is "
        f"{_format_fraction(model.certificate_.dual)}."
    )
    yield Drawing("slack", "Each slack runs from a point's margin to f.", partial(report.plot_boundary, model, X, y))
    yield from _compare_penalties()


def _compare_penalties() -> Iterator[LessonPart]:
    X, y = make_moons(80, noise=0.25, random_state=0)
    yield "A lower C gives a wider margin with more slack. Here the kernel is radial, of width 0.7."
    model_by_C = {C: SVC(kernel=Radial(width=0.7), C=C).fit(X, y) for C in (0.3, 3, 3000)}
    rows = [["C", "margin", "support vectors", "total slack", "leave-one-out error"]]
    for C, model in model_by_C.items():
        loo_error = assess.leave_one_out(model, X, y).error
        values = [C, float(model.margin_), len(model.support_), float(model.slacks(X, y).sum()), loo_error]
        rows.append(list(map(format_number, values)))
    yield Listing(format_table(rows, left_columns=()))
    yield Drawing("soft-margin", "The classifier with C = 3.", partial(report.plot_boundary, model_by_C[3], X, y))


def explain_structural_risk() -> Iterator[LessonPart]:
    X, y = make_moons(1000, noise=0.15, random_state=0)
    yield (
        "A more flexible model fits better, but has a higher VC dimension, and so can do worse on new points. Vapnik's "
        "bound adds a capacity term to the training error, and the smallest sum selects the model."
    )
    risk_table = assess.minimise_risk(SVC(kernel="poly", gamma=1, coef0=1, C=10), X, y, {"degree": [1, 2, 3, 4, 5]})
    yield Listing(str(risk_table))
    yield Drawing(
        "structural-risk",
        "The bound is loose, but has a minimum. Cross-validation measures the error itself.",
        partial(report.plot_risk_table, risk_table),
    )


def explain_function_fitting() -> Iterator[LessonPart]:
    rng = np.random.default_rng(0)
    X = np.sort(rng.uniform(0, 2 * np.pi, (50, 1)), axis=0)
    y_noiseless = np.sin(X[:, 0])
    y = y_noiseless + 0.15 * rng.standard_normal(len(X))
    yield (
        "Support vectors also fit functions. A residual of up to ε costs nothing, and the excess costs C for each "
        f"unit. Only points on or outside that tube are support vectors. Here are {len(X)} noisy values of a sine."
    )
    model_by_epsilon = {
        epsilon: SVR(kernel=Radial(width=1), C=10, epsilon=epsilon).fit(X, y) for epsilon in (0.05, 0.2, 0.5)
    }
    rows = [["ε", "support vectors", "outside the tube", "RMS distance from the sine"]]
    for epsilon, model in model_by_epsilon.items():
        outside_count = int(np.count_nonzero(model.roles(X, y) == "outside"))
        rms_distance = np.sqrt(np.mean((model.predict(X) - y_noiseless) ** 2))
        rows.append(list(map(format_number, [epsilon, len(model.support_), outside_count, rms_distance])))
    yield Listing(format_table(rows, left_columns=()))
    yield Drawing("tube", "The fit with ε = 0.2.", partial(report.plot_tube, model_by_epsilon[0.2], X, y))


LESSONS = {
    "Separability in high dimension": explain_separability,
    "The widest margin": explain_maximum_margin,
    "The cubic map": explain_cubic_map,
    "XOR": explain_xor,
    "Slack": explain_slack,
    "Structural risk": explain_structural_risk,
    "Function fitting": explain_function_fitting,
}
