"""Plots are checked by what they draw: the artists' data against known answers."""

import io
import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from scipy import sparse
from sklearn.datasets import load_iris, make_moons
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gramfit import SVC, SVR, AutoSVC, AutoSVR, LinearNeuron, OneClassSVM, assess, report
from gramfit.assess import confusion, importance, roc

X, y = make_moons(80, noise=0.25, random_state=0)
targets = X @ [2, -3] + np.random.default_rng(0).normal(size=80)
MARKUP_NAMES = [r"$\bad{$", "_<b>&$5 or $6"]


@pytest.fixture
def ax():
    return Figure().add_subplot()


def render_svg(ax):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        buffer = io.StringIO()
        ax.figure.savefig(buffer, format="svg")
    return buffer.getvalue()


def get_slack_segments(ax):
    return np.array(next(artist for artist in ax.collections if artist.get_label() == "slack").get_segments())


def get_last_scatter_points(ax):
    return ax.collections[-1].get_offsets().data


def get_contour_vertices(ax, level):
    lines = (artist for artist in ax.collections if isinstance(artist, ContourSet) and not artist.filled)
    return np.vstack(next(artist for artist in lines if artist.levels[0] == level).allsegs[0])


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, pd.DataFrame])
def test_boundary_margins_support_vectors_and_slacks_are_at_their_positions(ax, convert):
    model = SVC(kernel="linear", probability=True).fit(convert(X), y)
    assert report.plot_boundary(model, convert(X), y, ax) is ax
    coef = np.ravel(sparse.csr_array(model.coef_).toarray())
    for level in -1, 0, 1:
        assert get_contour_vertices(ax, level) @ coef + model.intercept_[0] == pytest.approx(level, abs=1e-6)
    assert (get_last_scatter_points(ax) == X[model.support_]).all()
    lengths = np.linalg.norm(np.diff(get_slack_segments(ax), axis=1)[:, 0], axis=1)
    slacks = model.slacks(convert(X), y)[model.roles(convert(X), y) == "inside"]
    assert np.sort(lengths) == pytest.approx(np.sort(slacks) * model.margin_, abs=0.02)


@pytest.mark.parametrize("model", [make_pipeline(StandardScaler(), SVC()), AutoSVC(kernel="rbf", C=1, gamma=1)])
def test_scaled_model_is_drawn_in_the_callers_units(ax, model):
    rows = X * [1000, 0.01] + 5
    report.plot_boundary(model.fit(rows, y), rows, y, ax)
    assert model.decision_function(get_contour_vertices(ax, 1)) == pytest.approx(1, abs=0.01)
    assert set(map(tuple, get_last_scatter_points(ax))) < set(map(tuple, rows))


def test_other_rows_are_not_marked_as_support_vectors(ax):
    report.plot_boundary(SVC().fit(X, y), X[::-1], y[::-1], ax)
    assert "support vector" not in render_svg(ax)


def test_one_column_slacks_have_their_exact_lengths(ax):
    X_1d = np.arange(6.0)[:, None]
    labels = [0, 0, 1, 0, 1, 1]
    report.plot_boundary(SVC(kernel="linear").fit(X_1d, labels), X_1d, labels, ax)
    assert get_slack_segments(ax) == pytest.approx(np.array([[[2, 1], [2, -1 / 3]], [[3, -1], [3, 1 / 3]]]), abs=1e-3)


def test_multiclass_gets_a_region_per_class_and_one_class_a_boundary(ax):
    rows, labels = load_iris(return_X_y=True)
    report.plot_boundary(SVC().fit(rows[:, 2:], labels), rows[:, 2:], labels, ax)
    regions = [artist.get_paths()[0] for artist in ax.collections if isinstance(artist, ContourSet)]
    centroids = [rows[labels == label, 2:].mean(axis=0) for label in range(3)]
    assert (np.array([region.contains_points(centroids) for region in regions]) == np.eye(3)).all()
    model = OneClassSVM(nu=0.2).fit(X)
    ax = report.plot_boundary(model, X, ax=Figure().add_subplot())
    assert model.decision_function(get_contour_vertices(ax, 0)) == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(("model", "scale"), [(SVR(epsilon=0.5), 1), (AutoSVR(kernel="rbf", C=1, epsilon=0.2), 1000)])
def test_slacks_end_on_the_tube_in_the_targets_units(ax, model, scale):
    report.plot_tube(model.fit(X[:, :1], scale * targets), X[:, :1], scale * targets, ax)
    endpoints = get_slack_segments(ax)[:, 1]
    epsilon = 0.5 if scale == 1 else 0.2 * (scale * targets).std()
    assert np.abs(endpoints[:, 1] - model.predict(endpoints[:, :1])) == pytest.approx(epsilon)
    assert ax.lines[0].get_ydata() == pytest.approx(model.predict(ax.lines[0].get_xdata()[:, None]))


def test_histogram_counts_errors_support_vectors_and_all_rows(ax):
    model = SVC(tol=1e-6).fit(X, y)
    totals = [patch.get_data().values.sum() for patch in report.plot_margins(model, X, y, ax).patches]
    assert totals == [(model.predict(X) != y).sum(), len(model.support_), len(X)]


def test_error_surface_contours_have_their_level(ax):
    neuron = LinearNeuron().fit(X, targets)
    report.plot_error_surface(neuron, ax, weights=(0, 2))
    lines = next(artist for artist in ax.collections if not artist.filled)
    for level, (path, *_) in zip(lines.levels[:2], lines.allsegs, strict=False):
        errors = [neuron.error([intercept, neuron.coef_[0], weight]) for intercept, weight in path[::20]]
        assert errors == pytest.approx([level] * len(errors), rel=1e-3)
    assert (ax.get_xlabel(), len(ax.lines)) == ("bias", 1)


def test_singular_error_surface_shows_its_line_of_minima(ax):
    neuron = LinearNeuron().fit([[1, 2], [2, 4], [3, 6]], [2, 3, 5])
    endpoints = report.plot_error_surface(neuron, ax).lines[1].get_xydata()
    assert [neuron.error([1 / 3, *end]) for end in endpoints] == pytest.approx([1 / 36] * 2)


def test_errors_and_residuals_show_the_values_of_the_record(ax):
    errors = assess.errors(LinearNeuron(), X, targets)
    widths = [bar.get_width() for bar in report.plot_errors(errors, ax).patches]
    assert widths == [errors.training.error, errors.test.error, errors.generalisation.value, errors.baseline.error]
    points = get_last_scatter_points(report.plot_residuals(errors, Figure().add_subplot()))
    assert points.sum(axis=1) == pytest.approx(errors.truth)
    assert (
        get_last_scatter_points(report.plot_predictions(errors, Figure().add_subplot()))[:, 1] == errors.truth
    ).all()


def test_learning_curve_can_be_plotted_against_rows_per_parameter(ax):
    curve = assess.learning_curve(LinearNeuron(), X, targets, sizes=[6, 30, 60], repeats=3)
    test, training, floor, *_ = report.plot_learning_curve(curve, ax, per_parameter=True).lines
    assert test.get_xdata().tolist() == [2, 10, 20]
    assert (training.get_ydata() == curve.training.mean).all()
    assert floor.get_ydata()[0] == curve.floor


@pytest.mark.parametrize(
    "create_search", [lambda grid: GridSearchCV(SVC(), grid), lambda grid: AutoSVC(param_grid=grid)]
)
def test_tuning_map_frames_the_selected_candidate(ax, create_search):
    search = create_search({"C": [0.25, 4, 64], "gamma": [0.125, 2]}).fit(X, y)
    report.plot_tuning(search, ax)
    [frame] = [patch for patch in ax.patches if not patch.get_fill()]
    column, row = np.round(frame.get_center()).astype(int)
    assert [[0.25, 4, 64][column], [0.125, 2][row]] == [search.best_params_[name] for name in ("C", "gamma")]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["1/4", "4", "64"]
    cells = {text.get_position(): float(text.get_text()) for text in ax.texts}
    assert cells[column, row] == pytest.approx(search.best_score_, abs=5.1e-4)


def test_theory_plots_show_their_records(ax):
    risk = assess.structural_risk(SVC().fit(X, y), X, y)
    assert report.plot_bounds(risk, ax).patches[-1].get_width() == risk.leave_one_out.error
    assert ax.texts[2].get_text() == "withheld"
    experiment = assess.cover_experiment(6, trials=10)
    assert (
        report.plot_separability(experiment, Figure().add_subplot()).lines[1].get_ydata() == experiment.observed
    ).all()
    table = assess.minimise_risk(SVC(kernel="poly", coef0=1), X, y, {"degree": [1, 3]})
    totals = report.plot_risk_table(table, Figure().add_subplot()).lines[2].get_ydata()
    assert list(totals) == [candidate.total for candidate in table.candidates]


def test_user_supplied_names_stay_literal_text():
    frame = pd.DataFrame(X, columns=MARKUP_NAMES)
    labels = np.array(MARKUP_NAMES)[y]
    model = SVC().fit(frame, labels)
    neuron = LinearNeuron().fit(frame, targets)
    for draw, names in [
        (lambda ax: report.plot_boundary(model, frame, labels, ax), MARKUP_NAMES * 2),
        (lambda ax: report.plot_confusion(confusion(labels, labels), ax), MARKUP_NAMES * 2),
        (lambda ax: report.plot_roc(roc(model, frame, labels), ax), MARKUP_NAMES[1:]),
        (lambda ax: report.plot_importance(importance(model, frame, labels), ax), MARKUP_NAMES),
        (lambda ax: report.plot_error_surface(neuron, ax), MARKUP_NAMES),
    ]:
        text = render_svg(draw(Figure().add_subplot()))
        for name in names:
            assert text.count(name.replace("&", "&amp;").replace("<b>", "&lt;b&gt;")) == names.count(name)


def test_wrong_record_or_model_names_the_matching_plot(ax):
    X_wide = np.hstack([X, X])
    classifier_errors = assess.errors(SVC(), X, y)
    regressor_errors = assess.errors(SVR(), X, targets)
    for call, message in [
        (lambda: report.plot_boundary(SVC().fit(X_wide, y), X_wide, y, ax), "4 columns.*plot_margins"),
        (lambda: report.plot_boundary(SVR().fit(X, targets), X, targets, ax), "plot_tube"),
        (lambda: report.plot_boundary(SVC(), X, y, ax), "not fitted"),
        (lambda: report.plot_margins(SVC().fit(X, y), X, y + 5, ax), "y contains [56], which is not in model.classes_"),
        (lambda: report.plot_tube(SVC().fit(X, y), X, y, ax), "plot_boundary"),
        (lambda: report.plot_residuals(classifier_errors, ax), "plot_confusion"),
        (lambda: report.plot_confusion(regressor_errors, ax), "plot_residuals"),
        (lambda: report.plot_learning_curve(regressor_errors, ax), "assess.learning_curve"),
        (lambda: report.plot_errors(regressor_errors, [ax]), "one Matplotlib Axes"),
        (lambda: report.plot_tuning(SVC(), ax), "fitted search"),
        (
            lambda: report.plot_error_surface(LinearNeuron().fit(X, targets), ax, weights=(1, 1)),
            "two different weights",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_matplotlib_is_imported_lazily_and_pyplot_only_without_an_ax():
    script = """
import sys, gramfit
names = dir(gramfit.report)
assert "matplotlib" not in sys.modules
from matplotlib.figure import Figure
assert all(callable(getattr(gramfit.report, name)) for name in names)
gramfit.report.plot_separability(gramfit.assess.cover_experiment(4, trials=2), Figure().add_subplot())
assert "matplotlib.pyplot" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
