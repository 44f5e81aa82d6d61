"""Confidence intervals have their nominal coverage, and accumulated errors are exact."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import r2_score, root_mean_squared_error

from gramfit import metrics
from gramfit.metrics import (
    ErrorAccumulator,
    compute_grouped_interval,
    compute_losses,
    compute_mean_interval,
    estimate_serial_dependence,
)

# A sampler for each noise distribution, and its mean square.
NOISE_DISTRIBUTIONS = {
    "gaussian": (lambda rng, size: rng.normal(size=size), 1),
    "laplace": (lambda rng, size: rng.laplace(size=size), 2),
    "t3": (lambda rng, size: rng.standard_t(3, size), 3),
    "outliers": (lambda rng, size: rng.normal(size=size) * np.where(rng.random(size) < 0.05, 5, 1), 2.2),
}


def compute_coverage(intervals, true_value):
    return np.mean([interval.low <= true_value <= interval.high for interval in intervals])


def accumulate_chunks(y_true, y_pred, class_count):
    accumulator = ErrorAccumulator(class_count)
    for true_chunk, predicted_chunk in zip(np.array_split(y_true, 7), np.array_split(y_pred, 7), strict=True):
        accumulator.add_chunk(true_chunk, predicted_chunk)
    return accumulator.summarize_errors()


@pytest.fixture(params=["retained_rows", "batch_sums"])
def accumulator_storage(request, monkeypatch):
    if request.param == "batch_sums":
        monkeypatch.setattr(metrics, "_MAX_RETAINED_ROWS", 5000)


@pytest.mark.parametrize(("error_count", "row_count"), [(0, 1), (1, 1), (0, 12), (3, 12), (12, 12), (150, 4000)])
@pytest.mark.parametrize("level", [0.8, 0.99])
def test_an_error_rate_gets_the_exact_binomial_interval(error_count, row_count, level):
    losses = (np.arange(row_count) < error_count).astype(float)
    interval = compute_mean_interval(losses, level, value_range=(0, 1))
    expected = stats.binomtest(error_count, row_count).proportion_ci(level)
    assert (interval.low, interval.high) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("distribution", NOISE_DISTRIBUTIONS)
@pytest.mark.parametrize("row_count", [5, 12, 40, 500])
def test_mean_square_coverage_with_few_rows_and_heavy_tails(distribution, row_count):
    sample_noise, mean_square = NOISE_DISTRIBUTIONS[distribution]
    rng = np.random.default_rng(0)
    intervals = [compute_mean_interval(sample_noise(rng, row_count) ** 2, 0.95) for _ in range(600)]
    assert compute_coverage(intervals, mean_square) >= 0.932  # two standard errors of the simulation below 0.95


def test_the_interval_is_close_to_the_asymptotic_width():
    squares = np.random.default_rng(0).normal(size=5000) ** 2
    interval = compute_mean_interval(squares, 0.95)
    assert interval.high - interval.low < 1.3 * 2 * 1.96 * np.sqrt(2 / 5000)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_interval_is_scale_equivariant(scale):
    squares = np.random.default_rng(0).normal(size=50) ** 2
    expected_high = compute_mean_interval(squares, 0.9).high
    assert compute_mean_interval(scale * squares, 0.9).high / scale == pytest.approx(expected_high)


def test_serial_dependence_restores_coverage():
    rng = np.random.default_rng(0)
    all_series = [(rng.random(60) < 0.3).repeat(10).astype(float) for _ in range(400)]
    uncorrected = [compute_mean_interval(series, 0.95, value_range=(0, 1)) for series in all_series]
    corrected = [
        compute_mean_interval(series, 0.95, value_range=(0, 1), dependence=estimate_serial_dependence(series, 0.95))
        for series in all_series
    ]
    assert compute_coverage(uncorrected, 0.3) < 0.6
    assert compute_coverage(corrected, 0.3) >= 0.93


def test_a_group_counts_as_one_observation():
    losses = (np.arange(12) < 3).astype(float).repeat(10)
    interval = compute_grouped_interval(losses, np.ones(120), np.arange(120) // 10, 0.9, value_range=(0, 1))
    assert (interval.low, interval.high) == pytest.approx(stats.binomtest(3, 12).proportion_ci(0.9), abs=1e-9)


def test_invalid_predictions_raise():
    with pytest.raises(ValueError, match="no finite squared error"):
        compute_losses(np.zeros(2), np.array([1, np.nan]), False)
    with pytest.raises(ValueError, match="one for each"):
        compute_losses(np.zeros(2), np.zeros((2, 2)), True)


@pytest.mark.usefixtures("accumulator_storage")
def test_accumulated_regression_errors_are_exact():
    rng = np.random.default_rng(0)
    y_true = 1e8 + 3 * rng.normal(size=20_000)
    y_pred = y_true + rng.normal(size=20_000)
    summary = accumulate_chunks(y_true, y_pred, 0)
    assert summary.test.rows == 20_000
    assert summary.test.score == pytest.approx(r2_score(y_true, y_pred), rel=1e-9)
    assert summary.test.rmse == pytest.approx(root_mean_squared_error(y_true, y_pred), rel=1e-9)
    assert summary.baseline.rmse == pytest.approx(y_true.std(), rel=1e-9)
    assert 0.47 < summary.generalization.low < summary.test.error < summary.generalization.high < 0.53
    assert summary.gain.value == pytest.approx(summary.baseline.error - summary.test.error, rel=1e-9)


@pytest.mark.usefixtures("accumulator_storage")
def test_accumulated_classification_errors_count_unknown_labels():
    y_true = np.repeat([0, 1, -1], [5000, 14_000, 1000])
    summary = accumulate_chunks(y_true, np.maximum(y_true, 0), 2)
    assert (summary.test.error, summary.baseline.error) == pytest.approx((0.05, 0.3))
    assert summary.test.rmse is None
    error_free = accumulate_chunks(y_true[:19_000], y_true[:19_000], 2)
    assert error_free.generalization.high >= stats.binomtest(0, 19_000).proportion_ci(0.95).high - 1e-9
