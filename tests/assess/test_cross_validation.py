import pickle
from typing import ClassVar

import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracle import make_noisy_plane
from scipy import sparse, stats
from sklearn import config_context, svm
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, LeaveOneOut, ShuffleSplit, TimeSeriesSplit
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from gramfit import SVC, AutoSVC, NonFiniteInputError, NotSeparableError, assess
from gramfit.exceptions import Remedy, get_message
from gramfit.tables.table import InvalidCellError

X, y, targets = make_noisy_plane()


class RecordingRegressor(RegressorMixin, BaseEstimator):
    """Records the arguments of every fit. The first column holds the row index."""

    fits: ClassVar[list] = []

    def fit(self, X, y, sample_weight=None, groups=None):
        self.fits.append({"rows": X[:, 0].astype(int), "weights": sample_weight, "groups": groups})
        self.n_features_in_ = X.shape[1]
        return self

    def predict(self, X):
        self.fits[-1]["predicted_rows"] = X[:, 0].astype(int)
        return np.zeros(len(X))


def record_fits(row_count, **options):
    RecordingRegressor.fits.clear()
    result = assess.errors(
        RecordingRegressor(), np.arange(float(row_count))[:, None], np.sin(np.arange(row_count)), **options
    )
    return result, RecordingRegressor.fits


def test_errors_match_their_definitions():
    model = LinearRegression().fit(X[:40], targets[:40])
    result = assess.errors(LinearRegression(), X[:40], targets[:40], test=(X[40:], targets[40:]))
    mse = np.mean((model.predict(X[40:]) - targets[40:]) ** 2)
    assert result.training.error == pytest.approx(np.mean((model.predict(X[:40]) - targets[:40]) ** 2) / 2)
    assert (result.test.error, result.test.rmse) == pytest.approx((mse / 2, mse**0.5))
    assert result.test.score == pytest.approx(model.score(X[40:], targets[40:]))
    assert result.baseline.error == pytest.approx(np.mean((targets[:40].mean() - targets[40:]) ** 2) / 2)
    assert result.beats_baseline
    assert "½·MSE" in str(result)
    predictions = targets[:40], model.predict(X[:40]), targets[40:], model.predict(X[40:])
    assert str(assess.errors_from_predictions(*predictions, classifying=False)) == str(result)


def test_leave_one_out_pools_its_predictions():
    assert assess.errors(LinearRegression(), X, targets, cv=LeaveOneOut()).test.score == pytest.approx(
        0.99903, abs=5e-6
    )
    assert assess.errors(LinearRegression(), X, np.roll(targets, 7), cv=LeaveOneOut()).test.score < 0


def test_leave_one_out_does_not_make_the_baseline_always_wrong():
    result = assess.errors(KNeighborsClassifier(1), X, np.arange(60) % 2, cv=LeaveOneOut())
    assert result.baseline.error == 0.5
    assert not result.beats_baseline


@pytest.mark.parametrize("cv", [None, 3, KFold(5, shuffle=True, random_state=0), ShuffleSplit(5, random_state=0)])
@pytest.mark.parametrize("convert", [np.asarray, sparse.coo_array, pd.DataFrame, pl.DataFrame, np.ndarray.tolist])
def test_duplicate_rows_do_not_make_noise_look_learnable(cv, convert):
    noise = np.random.default_rng(1).random(60) > 0.5
    result = assess.errors(SVC(gamma=100, C=10), convert(np.tile(X, (3, 1))), np.tile(noise, 3), cv=cv)
    assert result.training.error < 0.05
    assert result.test.error > 0.3
    assert not result.beats_baseline


def test_duplicates_of_training_rows_are_not_tested():
    result = assess.errors(SVC(), X[:40], y[:40], test=(sparse.csr_array(X[30:]), y[30:]))
    assert result.tested.tolist() == list(range(10, 30))
    assert "10 test rows were left out" in str(result)


def test_frames_with_text_and_lists_of_documents():
    frame = pd.DataFrame({"x": X[:, 0], "kind": np.where(X[:, 1] > 0, "high", None), "day": pd.Timestamp("2020")})
    encoder = make_column_transformer((OneHotEncoder(), ["kind"]), (StandardScaler(), ["x"]))
    labels = pd.Series(np.array(["no", "yes"])[y], index=range(100, 160))
    assert assess.errors(make_pipeline(encoder, SVC()), frame, labels).test.error < 0.3
    documents = [f"word{row} other{row}" for row in range(60)] * 2
    assert assess.errors(make_pipeline(CountVectorizer(), SVC(C=100)), documents, [*y, *y]).test.error > 0.3


def test_precomputed_kernel_is_indexed_on_both_axes():
    split = [(np.arange(40), np.arange(40, 60))]
    result = assess.errors(svm.SVC(kernel="precomputed"), X @ X.T, y, cv=split)
    assert np.array_equal(result.predicted, svm.SVC(kernel="linear").fit(X[:40], y[:40]).predict(X[40:]))


def test_groups_are_not_split_and_reach_the_estimator_with_the_weights():
    groups = np.arange(60) // 4
    weights = np.arange(60) % 3
    result, fits = record_fits(60, groups=groups, sample_weight=weights)
    assert sorted(result.tested) == np.flatnonzero(weights).tolist()
    assert result.test.error == pytest.approx(np.average(np.sin(np.arange(60)) ** 2 / 2, weights=weights))
    for fit in fits:
        assert not set(groups[fit["rows"]]) & set(groups[fit["predicted_rows"]])
        assert np.array_equal(fit["groups"], groups[fit["rows"]])
        assert np.array_equal(fit["weights"], weights[fit["rows"]])


def test_groups_and_weights_reach_a_search_inside_a_pipeline():
    search = make_pipeline(StandardScaler(), GridSearchCV(SVC(), {"C": [1, 10]}, cv=GroupKFold(2)))
    result = assess.errors(search, X, y, groups=np.arange(60) // 3, sample_weight=np.where(y, 1000, 0.001), cv=2)
    assert result.predicted.mean() > 0.9


def test_weighted_pipeline_with_metadata_routing_matches_the_result_without_it():
    weights = np.where(y, 30.0, 0.1)
    pipeline = make_pipeline(StandardScaler(), SVC())
    expected = assess.errors(pipeline, X, y, sample_weight=weights)
    expected_curve = assess.learning_curve(pipeline, X, y, sample_weight=weights, repeats=1)
    assert expected.predicted.mean() > assess.errors(pipeline, X, y).predicted.mean()
    with config_context(enable_metadata_routing=True):
        for step in pipeline:
            step.set_fit_request(sample_weight=True)
        result = assess.errors(pipeline, X, y, sample_weight=weights)
        curve = assess.learning_curve(pipeline, X, y, sample_weight=weights, repeats=1)
    assert np.array_equal(result.predicted, expected.predicted)
    assert np.array_equal(curve.test.mean, expected_curve.test.mean)


def test_metadata_routing_follows_the_requests_of_each_step():
    row_indices = np.arange(60.0)[:, None]
    groups = np.arange(60) // 4
    weights = 1 + np.arange(60) % 3
    RecordingRegressor.fits.clear()
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(RecordingRegressor().set_fit_request(sample_weight=True, groups=False))
        assess.errors(pipeline, row_indices, targets, groups=groups, sample_weight=weights)
        with pytest.raises(UnsetMetadataPassedError, match="groups"):
            assess.errors(make_pipeline(RecordingRegressor()), row_indices, targets, groups=groups)
    assert len(RecordingRegressor.fits) == 5
    for fit in RecordingRegressor.fits:
        assert np.array_equal(fit["weights"], weights[fit["rows"]])
        assert fit["groups"] is None


def test_metadata_routing_passes_groups_to_the_splitter_of_a_search():
    search = make_pipeline(StandardScaler(), GridSearchCV(SVC(), {"C": [1, 10]}, cv=GroupKFold(2)))
    expected = assess.errors(search, X, y, groups=np.arange(60) // 3, cv=2)
    with config_context(enable_metadata_routing=True):
        result = assess.errors(search, X, y, groups=np.arange(60) // 3, cv=2)
    assert np.array_equal(result.predicted, expected.predicted)


@pytest.mark.parametrize("options", [{"ordered": True}, {"ordered": True, "cv": 3}, {"cv": TimeSeriesSplit(3)}])
def test_time_ordered_test_rows_follow_the_training_rows(options):
    _, fits = record_fits(50, **options)
    assert all(fit["rows"].max() < fit["predicted_rows"].min() for fit in fits)
    assert fits[-1]["predicted_rows"].max() == 49


def test_many_rows_need_one_fit():
    result, fits = record_fits(3000)
    assert (len(fits), result.training.rows, result.test.rows) == (1, 2400, 600)


def test_classes_with_one_row_count_as_errors():
    labels = np.where(np.arange(60) < 20, np.arange(60) + 2, y)
    result = assess.errors(SVC(), X, labels)
    assert result.test.rows == 60
    assert result.test.error >= 1 / 3
    assert assess.errors(SVC(), X, np.where(np.arange(60) == 9, 2, y)).test.rows == 60
    assert "no test row" in assess.errors(SVC(), X, np.arange(60) == 9).notes[0]


@pytest.mark.parametrize("row_index", [27, 57], ids=["training row", "test row"])
@pytest.mark.parametrize(("convert", "column"), [(np.asarray, "index 1"), (pl.DataFrame, "'column_1'")])
@pytest.mark.parametrize(("value", "description"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_non_finite_value_is_reported_by_its_index_in_all_rows(row_index, convert, column, value, description):
    X_invalid = X.copy()
    X_invalid[row_index, 1] = value
    expected_message = f"contains {description} at row index {row_index}, column {column}"
    with pytest.raises(NonFiniteInputError, match=expected_message) as info:
        assess.errors(SVC(), convert(X_invalid), y, cv=[(np.arange(10, 40), np.arange(40, 60))])
    assert (info.value.row_index, info.value.column_index) == (row_index, 1)
    np.testing.assert_equal(info.value.value, value)


@pytest.mark.parametrize("row_index", [27, 57], ids=["training row", "test row"])
def test_invalid_cell_is_reported_by_its_index_in_all_rows(row_index):
    frame = pl.DataFrame({"x": ["3 oz" if index == row_index else f"{index} kg" for index in range(60)]})
    with pytest.raises(InvalidCellError, match=f"^Row index {row_index}: column 'x' contains '3 oz'") as info:
        assess.errors(AutoSVC(kernel="linear", C=1), frame, y, cv=[(np.arange(10, 40), np.arange(40, 60))])
    unpickled = pickle.loads(pickle.dumps(info.value))
    assert (unpickled.row_index, str(unpickled)) == (row_index, str(info.value))
    assert get_message(unpickled).remedy is Remedy.UNIFY_UNITS


def test_conflicting_rows_are_reported_by_their_indices_in_all_rows():
    X_conflicting = X.copy()
    X_conflicting[35] = X[20]
    labels = np.where(np.arange(60) == 35, 1 - y[20], y)
    with pytest.raises(NotSeparableError, match="indices 20 and 35 are equal"):
        assess.errors(SVC(C=np.inf), X_conflicting, labels, cv=[(np.arange(10, 40), np.arange(40, 60))])


def compute_least_squares_interval(X, y, *, classifying):
    """Return the generalization interval of least squares. As a classifier, it predicts the sign."""

    def fit_predict(train, test):
        y_pred = X @ np.linalg.lstsq(X[train], y[train])[0]
        y_pred = np.sign(y_pred) if classifying else y_pred
        return y_pred[train], y_pred[test]

    return assess.errors_by_rows(fit_predict, y, classifying=classifying).generalisation


@pytest.mark.parametrize(("row_count", "feature_count", "signal"), [(15, 2, 1), (60, 20, 0), (60, 20, 1), (300, 5, 1)])
def test_cross_validated_intervals_cover_the_error_of_the_model_fitted_to_all_rows(row_count, feature_count, signal):
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(200):
        X = rng.normal(size=(row_count, feature_count))
        targets = signal * X[:, 0] + rng.standard_t(5, row_count)
        labels = np.sign(signal * X[:, 0] + rng.normal(size=row_count))
        target_coef, label_coef = np.linalg.lstsq(X, np.column_stack([targets, labels]))[0].T
        half_mse = (5 / 3 + np.sum((target_coef - signal * np.eye(feature_count)[0]) ** 2)) / 2
        error_rate = np.arccos(signal * label_coef[0] / np.linalg.norm(label_coef) / np.hypot(signal, 1)) / np.pi
        regression = compute_least_squares_interval(X, targets, classifying=False)
        classification = compute_least_squares_interval(X, labels, classifying=True)
        is_covered.append(
            [regression.low <= half_mse <= regression.high, classification.low <= error_rate <= classification.high]
        )
    assert np.mean(is_covered, axis=0).min() >= 0.92  # two standard errors of the simulation below 0.95


def test_intervals_cover_when_errors_cluster_in_groups():
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(300):
        groups = np.arange(25).repeat(rng.integers(1, 40, 25))
        y_pred = rng.random(len(groups)) < stats.beta.ppf(rng.random(25), 0.2, 0.8)[groups]
        y_true = np.zeros(len(groups), bool)
        results = [
            assess.errors_from_predictions(y_true, y_true, y_true, y_pred, classifying=True, groups=test_groups)
            for test_groups in (groups, None)
        ]
        is_covered.append([result.generalisation.low <= 0.2 <= result.generalisation.high for result in results])
    with_groups, without_groups = np.mean(is_covered, axis=0)
    assert with_groups >= 0.95
    assert without_groups < 0.6


def test_constant_target_and_three_rows_add_notes():
    constant = assess.errors(LinearRegression(), X, np.full(60, 0.1))
    assert constant.test.score is None
    assert not constant.beats_baseline
    assert "R² is not defined" in constant.notes[0]
    assert "Only 3 independent rows" in str(assess.errors(LinearRegression(), X[:3], targets[:3]))


@pytest.mark.parametrize(
    ("estimator", "row_count", "options", "message"),
    [
        (SVC(), 1, {}, "can be held out"),
        (SVC(), 0, {}, "no rows"),
        (SVC(), 60, {"cv": 1}, "2 folds or more"),
        (SVC(), 60, {"cv": []}, "no test rows"),
        (SVC(), 60, {"level": 95}, "between 0 and 1"),
        (SVC(), 60, {"groups": [1, 2]}, "one group for each row"),
        (SVC(), 60, {"groups": np.zeros(60)}, "can be held out"),
        (SVC(), 60, {"test": (X, y)}, "duplicate of a training row"),
        (SVC(), 60, {"test": (X + 1, y.astype(str))}, "none of the training labels"),
        (SVC(), 60, {"test": (X[:, :1], y)}, "same columns"),
        (KMeans(), 60, {}, "neither a classifier"),
        (KNeighborsClassifier(), 60, {"sample_weight": np.ones(60)}, "takes no sample_weight"),
        (FrozenEstimator(svm.SVC().fit(X, y)), 60, {}, "may have learned"),
    ],
)
def test_invalid_input_is_rejected(estimator, row_count, options, message):
    with pytest.raises(ValueError, match=message):
        assess.errors(estimator, X[:row_count], y[:row_count], **options)
