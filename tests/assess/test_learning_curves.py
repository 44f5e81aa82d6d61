import numpy as np
import pytest
from oracle import make_noisy_plane
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsClassifier
from threadpoolctl import threadpool_limits

from gramfit import SVC, assess


def compute_least_squares_curve(row_count, feature_count, *, bias=False, seed=0, **options):
    X, y = assess.LinearTruth(np.ones(feature_count), bias=3.0 if bias else 0.0)(row_count, np.random.default_rng(seed))
    X = np.column_stack([X, np.ones(row_count)]) if bias else X

    def fit_predict(train, test):
        coef = np.linalg.lstsq(X[train], y[train])[0]
        return X[train] @ coef, X[test] @ coef

    with threadpool_limits(1):  # threads only slow such small solves
        return assess.learning_curve_by_rows(fit_predict, y, classifying=False, parameters=X.shape[1], **options)


@pytest.mark.parametrize(("bias", "expected"), [(False, (3 / 8, 19 / 28)), (True, (7 / 20, 189 / 260))])
def test_twenty_gaussian_rows_give_the_theoretical_errors(bias, expected):
    curve = compute_least_squares_curve(8000, 5, bias=bias, sizes=[20], repeats=500)
    assert (curve.training.mean[0], curve.test.mean[0]) == pytest.approx(expected, rel=0.05)


def test_test_error_peaks_where_rows_equal_parameters():
    curve = compute_least_squares_curve(500, 20, sizes=[5, 10, 15, 20, 25, 40, 100, 400])
    assert curve.ratios[curve.test.mean.argmax()] == 1
    assert not curve.training.mean[:4].any()
    assert (np.diff(curve.training.mean[3:]) > 0).all()
    assert ((curve.test.low <= curve.test.mean) & (curve.test.mean <= curve.test.high)).all()


def test_floor_is_half_the_noise_variance_before_the_curve_converges():
    curves = [compute_least_squares_curve(250, 50, seed=seed) for seed in range(20)]
    assert np.mean([curve.test.mean[-1] for curve in curves]) > 0.62
    assert np.mean([curve.floor for curve in curves]) == pytest.approx(0.5, abs=0.05)
    assert np.mean([curve.doubled for curve in curves]) == pytest.approx(assess.expected_errors(400, 50)[1], abs=0.05)


@pytest.mark.parametrize(
    ("row_count", "feature_count", "expected"), [(30, 20, True), (200, 30, True), (2000, 3, False)]
)
def test_more_data_helps_only_with_few_rows_per_parameter(row_count, feature_count, expected):
    assert {compute_least_squares_curve(row_count, feature_count, seed=seed).more_data_helps for seed in range(4)} == {
        expected
    }


def test_pure_noise_predicts_no_gain():
    rng = np.random.default_rng(0)
    curve = assess.learning_curve(SVC(), rng.normal(size=(500, 3)), rng.random(500) > 0.5)
    assert not curve.more_data_helps
    assert curve.floor > 0.9 * curve.test.mean[-1]


def test_rows_sorted_by_class_give_a_finite_decreasing_curve():
    X, y, _ = make_noisy_plane()
    curve = assess.learning_curve(SVC(), X[y.argsort()], np.sort(y))
    assert curve.sizes[0] == 5
    assert curve.test.mean[0] < 0.45
    assert curve.test.mean[-1] < 0.2
    assert curve.parameters is curve.ratios is None


def test_every_subset_is_stratified_and_excludes_test_groups():
    y = np.repeat([0, 1, 2], [150, 46, 4])
    groups = np.arange(200) // 2

    def fit_predict(train, test):
        assert not set(groups[train]) & set(groups[test])
        assert set(y[train]) == {0, 1, 2}
        assert abs(np.sum(y[train] == 0) - 0.75 * len(train)) <= 4
        return y[train], y[test]

    curve = assess.learning_curve_by_rows(fit_predict, y, classifying=True, groups=groups)
    assert "no error" in curve.verdict


def test_duplicates_do_not_leak():
    X, _, _ = make_noisy_plane()
    curve = assess.learning_curve(SVC(gamma=100, C=10), np.tile(X, (3, 1)), np.arange(180) % 2, sizes=[1.0])
    assert curve.test.mean[0] > 0.35


def test_time_ordered_fits_use_the_most_recent_earlier_rows():
    def fit_predict(train, test):
        assert train.tolist() == list(range(test[0] - len(train), test[0]))
        return train * 0, test * 0

    assert assess.learning_curve_by_rows(fit_predict, np.arange(100), classifying=False, ordered=True).sizes[-1] == 80


def test_parameter_count_is_read_from_the_model():
    X, y, targets = make_noisy_plane()
    curve = assess.learning_curve(LinearRegression(), X, targets, repeats=1)
    assert "N/P" in str(curve)
    assert curve.parameters == 3
    assert assess.learning_curve(SVC(kernel="linear"), X, y, repeats=1).parameters == 3
    assert assess.learning_curve(SVC(kernel="poly", degree=2, coef0=1), X, y, repeats=1).parameters == 6


def test_default_sizes_too_small_for_the_estimator_are_dropped():
    X, y, _ = make_noisy_plane()
    assert assess.learning_curve(KNeighborsClassifier(12), X, y, repeats=2).sizes[0] == 13
    with pytest.raises(ValueError, match="fit on 5 rows"):
        assess.learning_curve(KNeighborsClassifier(12), X, y, sizes=[5, 40])


@pytest.mark.parametrize("options", [{"sizes": []}, {"sizes": [1]}, {"sizes": [49]}, {"sizes": [7.5]}, {"repeats": 0}])
def test_invalid_options_are_rejected(options):
    with pytest.raises(ValueError, match=r"must be (a positive integer|integers)"):
        assess.learning_curve(SVC(), *make_noisy_plane()[:2], **options)


def test_three_rows_give_no_conclusion():
    X, _, targets = make_noisy_plane(3)
    assert assess.learning_curve(KNeighborsClassifier(1), X, [0, 0, 1]).more_data_helps in (None, False)
    assert assess.learning_curve(LinearRegression(), X, targets).floor is None
