"""`max_time`: when the final estimator is approximate, and that it then supports everything that was requested."""

import time
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from sklearn.base import clone

import gramfit
from gramfit import SVR, AutoSVC, AutoSVR, NystroemSVC, NystroemSVR
from gramfit.assess import structural_risk
from gramfit.io.reader import read_table
from gramfit.model_selection import time_budget
from gramfit.model_selection.fold_data import SearchDataset
from gramfit.preprocessing.dataset import create_dataset
from gramfit.report.html import render_report
from gramfit.workflow.selection import TrainingConfig
from gramfit.workflow.training import train_and_evaluate

FIXED_PARAMETERS = {"kernel": "rbf", "C": 1.0, "gamma": 0.25}


def make_wave(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (row_count, 2))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * rng.normal(size=row_count)


def convert_to_labels(targets, class_count):
    return np.array(list("abc"))[np.digitize(targets, [-1, 1][: class_count - 1])]


@pytest.fixture
def one_day_forecast(monkeypatch):
    monkeypatch.setattr(time_budget, "forecast_fit_time", lambda *_: 86_400.0)


@pytest.fixture
def simulated_clock(monkeypatch):
    """Only fits take time: (n / 1000)² s for an `SVR` on n rows, and 10 s for a `NystroemSVR`."""
    clock = SimpleNamespace(seconds=0.0)

    def add_fit_time(estimator_class, get_seconds):
        original_fit = estimator_class.fit

        def fit_and_advance_clock(estimator, X, y, sample_weight=None):
            original_fit(estimator, X, y, sample_weight)
            clock.seconds += get_seconds(len(y))
            return estimator

        monkeypatch.setattr(estimator_class, "fit", fit_and_advance_clock)

    add_fit_time(SVR, lambda row_count: (row_count / 1000) ** 2)
    add_fit_time(NystroemSVR, lambda _: 10.0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.seconds)
    return clock


@pytest.mark.parametrize(("available_seconds", "expected_sizes"), [(100, [500, 1000, 2000]), (1e9, [500])])
def test_forecast_extrapolates_the_trial_times(monkeypatch, available_seconds, expected_sizes):
    X, targets = make_wave(100_000)
    trial_sizes = []

    def simulate_quadratic_time(model, X, y, weights):
        model.fit(X[:10], y[:10])
        trial_sizes.append(len(y))
        return (len(y) / 1000) ** 2

    monkeypatch.setattr(time_budget, "measure_fit_time", simulate_quadratic_time)
    dataset = SearchDataset(X, np.arange(len(X)), targets, np.ones(len(X)), 0, [])
    assert time_budget.forecast_fit_time(SVR(), dataset, targets, available_seconds) == pytest.approx(10_000)
    assert trial_sizes == expected_sizes


@pytest.mark.parametrize(("max_time", "expected_class"), [(20, NystroemSVR), (100, SVR)])
def test_trial_fits_select_the_estimator_that_meets_max_time(simulated_clock, max_time, expected_class):
    X, targets = make_wave(8000)  # the exact fit takes 64 s
    model = AutoSVR(**FIXED_PARAMETERS, epsilon=0.1, max_time=max_time).fit(X, targets)
    assert type(model.best_estimator_) is expected_class
    assert ("forecast to take about 64 s" in model.reason_) == (expected_class is NystroemSVR)
    assert simulated_clock.seconds < max_time


@pytest.mark.usefixtures("one_day_forecast")
def test_only_a_nonlinear_model_with_max_time_is_approximated():
    X, targets = make_wave(200)
    for model in AutoSVR(**FIXED_PARAMETERS), AutoSVR(kernel="linear", max_time=100):
        assert type(model.fit(X, targets).best_estimator_) is SVR
        assert "approximate" not in model.reason_


@pytest.mark.usefixtures("one_day_forecast")
@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_approximate_model_is_reported_and_saved_completely(tmp_path, class_count):
    X, targets = make_wave(3000)
    X_test, test_targets = make_wave(3000, seed=1)
    if class_count:
        y = convert_to_labels(targets, class_count)
        y_test = convert_to_labels(test_targets, class_count)
        model = AutoSVC(**FIXED_PARAMETERS, probability=True)
        method = "predict_proba"
    else:
        y = 100 * targets
        y_test = 100 * test_targets
        model = AutoSVR(**FIXED_PARAMETERS, epsilon=0.1, intervals=True)
        method = "predict_interval"
    exact = clone(model).fit(X, y)
    model.set_params(max_time=100).fit(X, y)
    assert (model.certificate_.approximate, model.certificate_.converged) == (True, True)
    assert f"approximate, on a Nyström basis of {model.certificate_.basis} rows" in model.reason_
    assert model.score(X_test, y_test) == pytest.approx(exact.score(X_test, y_test), abs=0.01)
    gramfit.save(model, tmp_path / "model")
    loaded = gramfit.load(tmp_path / "model")
    assert (loaded.reason_, loaded.certificate_) == (model.reason_, model.certificate_)
    predictions = getattr(loaded, method)(X_test)
    np.testing.assert_array_equal(predictions, getattr(model, method)(X_test))
    assert np.abs(predictions - getattr(exact, method)(X_test)).mean() < (0.02 if class_count else 6)
    with pytest.raises(TypeError, match="a Nyström model has none"):
        structural_risk(model, X, y)


@pytest.mark.usefixtures("one_day_forecast")
@pytest.mark.parametrize("class_count", [0, 3])
def test_report_identifies_an_approximate_model(tmp_path, class_count):
    X, targets = make_wave(1200)
    y = convert_to_labels(targets, class_count) if class_count else targets
    pl.DataFrame({"p": X[:, 0], "q": X[:, 1], "y": y}).write_csv(tmp_path / "table.csv")
    parameters = FIXED_PARAMETERS if class_count else FIXED_PARAMETERS | {"epsilon": 0.1}
    dataset = create_dataset(read_table(tmp_path / "table.csv"), "y")
    result = train_and_evaluate(dataset, TrainingConfig(fixed_parameters=parameters, max_time=1000))
    assert result.model.is_approximate
    assert result.errors.test.score > 0.8
    page = render_report(result, {})
    assert "A Nyström model: the best fit that its basis allows" in page
    assert "this one is approximate" in page


def test_nystroem_intervals_have_nominal_coverage():
    X, targets = make_wave(120_000)
    X_test, y_test = make_wave(20_000, seed=1)
    model = NystroemSVR(n_components=30, intervals=True).fit(X, targets)
    low, high = model.predict_interval(X_test, 0.9).T
    assert np.mean((low <= y_test) & (y_test <= high)) == pytest.approx(0.9, abs=0.015)
    streamed = clone(model).fit_chunks(lambda: zip(np.split(X, 3), np.split(targets, 3), strict=True))
    np.testing.assert_allclose(streamed.predict_interval(X_test, 0.9).T, [low, high], atol=1e-6)
    assert np.isinf(clone(model).fit(X[:2], targets[:2]).predict_interval(X_test[:1])).all()
    with pytest.raises(ValueError, match="intervals=False"):
        NystroemSVR().fit(X[:9], targets[:9]).predict_interval(X_test)


def test_nystroem_probabilities_are_calibrated_and_retain_a_rare_class():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 1))
    true_probabilities = 1 / (1 + np.exp(1 - 2 * X[:, 0]))
    y = rng.random(len(X)) < true_probabilities
    model = NystroemSVC(n_components=5, kernel="linear", probability=True).fit(X, y)
    assert np.abs(model.predict_proba(X)[:, 1] - true_probabilities).mean() < 0.02
    for rare_count in 3, 40:
        y = np.arange(len(X)) < rare_count
        separated = np.where(y[:, None], X + 12, X)
        np.testing.assert_array_equal(clone(model).fit(separated, y).predict(separated), y)
