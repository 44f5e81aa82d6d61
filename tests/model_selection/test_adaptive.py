"""The adaptive search: what it selects, and how it handles unusual input."""

import pickle
import time

import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracle import make_noisy_plane
from scipy import sparse
from sklearn.datasets import make_blobs, make_circles
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss, recall_score
from sklearn.model_selection import KFold, TimeSeriesSplit

import gramfit
from gramfit import AutoSVC, AutoSVR
from gramfit.kernels import Linear, Radial
from gramfit.model_selection.fold_evaluation import FoldEvaluator


def make_checkerboard(row_count, square_count, seed=0):
    X = np.random.default_rng(seed).uniform(0, square_count, (row_count, 2))
    return X, X.astype(int).sum(axis=1) % 2


def test_linear_kernel_is_selected_for_a_plane_but_not_for_circles():
    X, y, targets = make_noisy_plane(400)
    for model in AutoSVC().fit(X, y), AutoSVR().fit(X, targets):
        assert model.best_params_["kernel"] == "linear"
        assert model.reason_.startswith("Chose the linear model")
    model = AutoSVC().fit(*make_circles(300, noise=0.1, factor=0.5, random_state=0))
    assert model.best_params_["kernel"] != "linear"
    assert model.linear_score_ < 0.7 < 0.95 < model.nonlinear_score_


def test_polynomial_kernel_is_selected_for_a_polynomial_target():
    X = np.random.default_rng(0).standard_t(4, (300, 12))
    model = AutoSVR().fit(X[:200], (X[:, 0] * X[:, 1] + X[:, 2] ** 2)[:200])
    assert (model.best_params_["kernel"], model.best_params_["degree"]) == ("poly", 2)
    assert model.score(X[200:], (X[:, 0] * X[:, 1] + X[:, 2] ** 2)[200:]) > 0.98


def test_local_search_leaves_the_initial_grid():
    model = AutoSVC().fit(*make_checkerboard(3000, 10))
    results = model.cv_results_
    assert results["param_gamma"].max() > model.best_params_["gamma"] >= 8  # the initial grid ends at 2
    assert model.score(*make_checkerboard(3000, 10, seed=1)) > 0.88
    # Scores of an earlier round use fewer rows, record that, and rank below those of the last.
    is_first_round = results["round"] == 0
    assert results["n_rows"][is_first_round].max() < results["n_rows"][model.best_index_] == 2400
    assert results["rank_test_score"][is_first_round].min() > results["rank_test_score"][~is_first_round].max()
    assert results["params"][model.best_index_] == model.best_params_
    assert len(pd.DataFrame(results)) == len(results["params"])


def test_noiseless_target_gets_a_small_epsilon():
    X = np.random.default_rng(0).uniform(-2, 2, (600, 2))
    y = np.sin(2 * X[:, 0]) * X[:, 1]
    model = AutoSVR().fit(X[:400], y[:400])
    assert model.best_params_["epsilon"] < 0.02
    assert model.score(X[400:], y[400:]) > 0.999


def test_subsample_retains_a_rare_class():
    X = np.random.default_rng(0).normal(size=(12_000, 3))
    y = (np.hypot(X[:, 0] - 1, X[:, 1]) < 0.2) * 1
    assert y.mean() < 0.015
    assert recall_score(y[6000:], AutoSVC().fit(X[:6000], y[:6000]).predict(X[6000:])) > 0.6


def test_many_classes():
    X, y = make_blobs(1200, n_features=5, centers=20, random_state=0)
    assert AutoSVC().fit(X[:900], y[:900]).score(X[900:], y[900:]) > 0.97


def test_param_grid_uses_successive_halving():
    grid = {"C": [0.01, 1, 100], "gamma": [0.001, 0.1, 3]}
    model = AutoSVC(param_grid=grid).fit(*make_checkerboard(2500, 4))
    assert model.best_params_ == {"C": 100, "gamma": 3}
    assert np.bincount(model.cv_results_["round"]).tolist() == [9, 3]


def test_result_is_invariant_to_threads_row_order_and_repetition():
    X, y = make_checkerboard(2000, 3)
    weights = np.arange(2000) % 3
    order = np.random.default_rng(0).permutation(2000)
    first = AutoSVC(n_jobs=1).fit(X, y, weights)
    for other in (
        AutoSVC(n_jobs=3).fit(X[order], y[order], weights[order]),
        AutoSVC().fit(X.repeat(weights, 0), y.repeat(weights)),
    ):
        np.testing.assert_array_equal(other.cv_results_["mean_test_score"], first.cv_results_["mean_test_score"])
        np.testing.assert_allclose(other.decision_function(X), first.decision_function(X), atol=1e-9)


def test_result_is_invariant_to_weight_scale():
    X, y = make_checkerboard(300, 2)
    unweighted = AutoSVC().fit(X, y)
    np.testing.assert_array_equal(AutoSVC().fit(X, y, np.full(300, 2.0**-20)).predict(X), unweighted.predict(X))


def test_fixed_parameters_are_unchanged_and_fixing_all_skips_the_search():
    X, _, targets = make_noisy_plane()
    searched = AutoSVR(kernel="rbf", C=3).fit(X, targets)
    assert {(params["kernel"], params["C"]) for params in searched.cv_results_["params"]} == {("rbf", 3)}
    refitted = AutoSVR(**searched.best_params_).fit(X, targets)
    assert refitted.cv_results_["n_folds"].tolist() == [0]
    assert np.isnan(refitted.best_score_)
    np.testing.assert_array_equal(refitted.predict(X), searched.predict(X))


@pytest.mark.parametrize("cv", [None, KFold(5, shuffle=True, random_state=0)])
def test_duplicate_rows_do_not_inflate_the_score(cv):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 2)).repeat(3, axis=0)
    y = rng.integers(2, size=100).repeat(3)
    assert AutoSVC(cv=cv).fit(X, y).best_score_ < 0.7


def test_rows_of_a_group_share_a_fold():
    rng = np.random.default_rng(0)
    groups = np.arange(300) // 5
    X = rng.normal(size=(60, 3))[groups] + rng.normal(size=(300, 3)) / 100
    y = rng.integers(2, size=60)[groups]
    assert AutoSVC().fit(X, y).best_score_ > 0.95
    assert AutoSVC().fit(X, y, groups=groups).best_score_ < 0.75


def test_time_order_is_preserved_in_subsamples():
    X = np.arange(3000.0)[:, None]
    y = np.random.default_rng(0).normal(size=3000).cumsum()  # easy to interpolate, impossible to extrapolate
    assert AutoSVR(cv=TimeSeriesSplit(3), kernel="rbf").fit(X, y).best_score_ < 0.3


@pytest.mark.parametrize(("factor", "offset"), [(1e-3, 0), (1e5, 0), (1, 1e9)])
@pytest.mark.parametrize("scale", [True, False])
def test_fit_is_robust_to_target_scale_and_offset(factor, offset, scale):
    X, _, targets = make_noisy_plane()
    assert AutoSVR(scale=scale).fit(X, targets * factor + offset).score(X, targets * factor + offset) > 0.99


def test_scores_are_in_the_units_of_the_target():
    X, _, targets = make_noisy_plane()
    assert -1.3e4 < AutoSVR(scoring="neg_root_mean_squared_error").fit(X, 1e5 * targets).best_score_ < -0.7e4


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_fit_is_robust_to_feature_scale_and_offset(convert):
    X, y, _ = make_noisy_plane()
    for transformed in X + np.array([1e3, 0]), X * [1e-6, 1e6]:
        assert AutoSVC(kernel="rbf").fit(convert(transformed), y).score(convert(transformed), y) >= 0.85


def make_frame(library):
    X, y, _ = make_noisy_plane(200)
    days = np.datetime64("2020-01-01") + (100 * X[:, 1]).astype(int)
    size = np.where(np.arange(200) % 20 == 0, np.nan, X[:, 0])
    return library.DataFrame({"size": size, "day": days, "town": np.array(["a", "b"])[np.arange(200) % 2]}), y


@pytest.mark.parametrize("library", [pd, pl])
def test_frames_are_encoded_and_matched_by_name(library):
    X, y = make_frame(library)
    model = AutoSVC().fit(X, y)
    assert model.score(X, y) > 0.8
    assert model.feature_names_in_.tolist() == ["size", "day", "town"]
    np.testing.assert_array_equal(model.predict(X[["town", "size", "day"]]), model.predict(X))


@pytest.mark.parametrize(
    "model",
    [
        AutoSVC(class_weight={1: 2}, cv=KFold(3)),
        AutoSVR(param_grid={"C": np.array([1, 3])}, scoring="r2"),
        AutoSVR(kernel=Radial(0.5) + Linear()),
    ],
)
@pytest.mark.parametrize("use_frame", [True, False])
def test_save_and_pickle_round_trip(model, use_frame, tmp_path):
    X, y = make_frame(pl) if use_frame else make_noisy_plane()[:2]
    gramfit.save(model.fit(X, y), tmp_path / "model")
    for loaded in gramfit.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
        pd.testing.assert_frame_equal(pd.DataFrame(loaded.cv_results_), pd.DataFrame(model.cv_results_))
        assert (loaded.best_params_, loaded.reason_) == (model.best_params_, model.reason_)


@pytest.mark.parametrize("row_count", [2, 3, 4, 7])
def test_very_few_rows(row_count):
    X = np.arange(row_count, dtype=float)[:, None]
    y = np.arange(row_count) >= row_count / 2
    assert AutoSVC().fit(X, y).predict([[0], [row_count - 1]]).tolist() == [False, True]
    assert np.ptp(AutoSVR().fit(X, X[:, 0]).predict(X)) > (row_count - 1) / 2


@pytest.mark.parametrize("scoring", [None, "balanced_accuracy"])
@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_classes_smaller_than_the_number_of_folds(scoring):
    X, y = make_blobs([40, 40, 2, 1], centers=[[0, 0], [9, 0], [0, 9], [9, 9]], random_state=0)
    model = AutoSVC(scoring=scoring).fit(X, y)
    assert model.classes_.tolist() == [0, 1, 2, 3]
    assert model.best_score_ > 0.97
    assert model.score(X, y) > 0.97


def test_constant_target_skips_the_search():
    X = make_noisy_plane()[0]
    model = AutoSVR().fit(X, np.full(60, 7.5))
    np.testing.assert_array_equal(model.predict(X + 1), 7.5)
    assert "constant" in model.reason_
    with pytest.raises(ValueError, match="greater than one"):
        AutoSVC().fit(X, np.ones(60))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"param_grid": {}}, "param_grid is empty"),
        ({"param_grid": []}, "param_grid is empty"),
        ({"param_grid": {"C": []}}, "non-empty"),
        ({"param_grid": {"svc__C": [1]}}, "cannot vary"),
        ({"param_grid": {"C": [-1]}}, "number > 0"),
        ({"cv": 1}, "integer >= 2"),
        ({"cv": []}, "no folds"),
        ({"cv": [([0, 1], [99])]}, "row indices below 60"),
        ({"cv": [([], [1])]}, "no training rows"),
        ({"scoring": "best"}, "not a valid scoring"),
        ({"scoring": ["f1", "accuracy"]}, "name of one"),
        ({"scoring": lambda *_: np.nan}, "NaN for every candidate"),
        ({"scoring": lambda model, X, y: model.score(X[::-1], y[::-1])}, "X that it is given"),
        ({"kernel": "precomputed"}, "kernel"),
    ],
)
def test_invalid_parameters_raise_and_leave_the_model_unfitted(parameters, message):
    model = AutoSVC(**parameters)
    with pytest.raises(ValueError, match=message):
        model.fit(*make_noisy_plane()[:2])
    assert not [name for name in vars(model) if name.endswith("_")]


@pytest.mark.filterwarnings("ignore:.*SVC stopped")
def test_immediate_timeout_still_gives_a_model():
    X, y, _ = make_noisy_plane()
    model = AutoSVC(max_time=1e-9).fit(X, y)
    assert "max_time" in model.reason_
    assert len(model.predict(X)) == 60


def test_exhaustive_search_warns_of_unscored_candidates_after_a_timeout(monkeypatch):
    finished_tasks = []
    evaluate_task = FoldEvaluator.evaluate_task

    def evaluate_and_record(evaluator, task, options):
        result = evaluate_task(evaluator, task, options)
        finished_tasks.append(task)
        return result

    monkeypatch.setattr(FoldEvaluator, "evaluate_task", evaluate_and_record)
    # Only tasks take time, 60 s for one, and the search may use 50 s.
    monkeypatch.setattr(time, "monotonic", lambda: 60.0 * len(finished_tasks))
    X, _, targets = make_noisy_plane()
    model = AutoSVR(param_grid=[{"C": [1, 2, 4], "gamma": [1, 2]}], search="exhaustive", max_time=100, n_jobs=1)
    with pytest.warns(ConvergenceWarning, match="left 3 of 6 candidates unscored"):
        model.fit(X, targets)
    assert len(finished_tasks) == 1
    assert np.isnan(model.cv_results_["mean_test_score"]).sum() == 3
    assert model.best_score_ == np.nanmax(model.cv_results_["mean_test_score"])
    assert "cut short by max_time" in model.reason_
    assert model.certificate_.converged


def test_a_scorer_can_request_log_probabilities():
    def score_log_likelihood(estimator, X, y):
        return estimator.predict_log_proba(X)[np.arange(len(y)), y].mean()

    X, y = make_blobs(150, centers=3, cluster_std=2.5, random_state=0)
    model = AutoSVC(probability=True, param_grid={"C": [1]})
    expected = model.set_params(scoring="neg_log_loss").fit(X, y).best_score_
    assert model.set_params(scoring=score_log_likelihood).fit(X, y).best_score_ == pytest.approx(expected)


@pytest.mark.parametrize("class_count", [2, 3])
def test_probabilities_and_scores_that_need_them(class_count):
    X, y = make_blobs(900, centers=class_count, cluster_std=2.5, random_state=0)
    model = AutoSVC(probability=True, scoring="neg_log_loss").fit(X[:400], y[:400])
    assert -model.best_score_ == pytest.approx(log_loss(y[400:], model.predict_proba(X[400:])), abs=0.08)
    np.testing.assert_allclose(np.exp(model.predict_log_proba(X[400:])), model.predict_proba(X[400:]))
    assert not hasattr(AutoSVC(), "predict_proba")
    assert not hasattr(AutoSVC(), "predict_log_proba")
    with pytest.raises(ValueError, match="probability=True"):
        AutoSVC(scoring="neg_log_loss").fit(X, y)


def test_intervals_are_in_the_units_of_the_target():
    X, _, targets = make_noisy_plane(1500)
    targets = 1e4 * targets + 1e6
    low, high = AutoSVR(intervals=True).fit(X[:500], targets[:500]).predict_interval(X[500:], 0.9).T
    assert np.mean((low <= targets[500:]) & (targets[500:] <= high)) == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("kernel", ["laplacian", Radial(1.0) + Linear(), lambda A, B: (A @ B.T + 1) ** 2])
def test_fixed_non_default_kernel_is_tuned(kernel):
    X, y = make_circles(200, noise=0.05, factor=0.5, random_state=0)
    model = AutoSVC(kernel=kernel).fit(X, y)
    assert model.best_params_["kernel"] is kernel
    assert model.best_score_ > 0.98


def test_pure_noise_gets_the_linear_model():
    rng = np.random.default_rng(0)
    assert AutoSVC().fit(rng.normal(size=(1500, 5)), rng.integers(2, size=1500)).best_params_["kernel"] == "linear"
