"""The searches as plain functions, the fitted state of the estimators, and what reaches the back end."""

from dataclasses import FrozenInstanceError, replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from oracle import make_noisy_plane
from sklearn.datasets import make_blobs
from sklearn.exceptions import NotFittedError

from gramfit import AutoSVC, AutoSVR, NystroemRidge, NystroemSVC, NystroemSVR, ParameterError
from gramfit.backends.registry import get_backend
from gramfit.model_selection import fold_evaluation
from gramfit.model_selection.nystroem_search import NystroemSearchConfig, tune_nystroem
from gramfit.model_selection.search_space import infer_kernel
from gramfit.model_selection.svm_search import SearchConfig, tune_svm


def run_nystroem_search(X, y, total_row_count=400, **options):
    config = NystroemSearchConfig(n_components=20, **options)
    is_classification = y.dtype.kind == "i"
    return tune_nystroem(
        X, y, config, is_classification=is_classification, groups=None, total_row_count=total_row_count
    )


@pytest.mark.parametrize("estimator_class", [AutoSVC, AutoSVR])
def test_tune_svm_matches_the_estimator_without_scaling(estimator_class):
    X, labels, targets = make_noisy_plane(120)
    y = labels if estimator_class is AutoSVC else targets
    expected = estimator_class(scale=False, kernel="rbf").fit(X, y)
    config = SearchConfig(fixed_parameters={"kernel": "rbf"})
    result = tune_svm(X, y, config, is_classification=estimator_class is AutoSVC)
    assert (result.summary.best_params, result.summary.reason) == (expected.best_params_, expected.reason_)
    np.testing.assert_array_equal(result.summary.cv_results["mean_test_score"], expected.cv_results_["mean_test_score"])
    np.testing.assert_array_equal(result.estimator.predict(X), expected.predict(X))


@pytest.mark.parametrize(
    ("config", "name"), [(SearchConfig(fixed_parameters={"C": -1}), "C"), (SearchConfig(max_time=0), "max_time")]
)
def test_tune_svm_validates_its_config(config, name):
    with pytest.raises(ParameterError, match=f"'{name}' parameter"):
        tune_svm(*make_noisy_plane()[:2], config, is_classification=True)


@pytest.mark.parametrize("estimator_class", [AutoSVC, AutoSVR])
def test_fitted_state_round_trip(estimator_class):
    X, labels, targets = make_noisy_plane()
    frame = pd.DataFrame(X, columns=["a", "b"])
    model = estimator_class(kernel="linear")
    with pytest.raises(NotFittedError):
        model.get_fitted_state()
    state = model.fit(frame, labels if estimator_class is AutoSVC else 100 * targets).get_fitted_state()
    restored = estimator_class.from_fitted_state(state, **model.get_params())
    assert vars(restored).keys() == vars(model).keys()
    assert restored.feature_names_in_.tolist() == ["a", "b"]
    np.testing.assert_array_equal(restored.predict(frame), model.predict(frame))
    with pytest.raises(FrozenInstanceError):
        state.feature_count = 3


def test_batched_back_end_receives_all_folds_of_a_path_together(monkeypatch):
    backend_class = type(get_backend("cpu"))
    solve_path = backend_class.solve_path
    fold_counts = []

    def record_and_solve(backend, matrix, path, options):
        fold_counts.append(len(path.fold_weights))
        return solve_path(backend, matrix, path, options)

    monkeypatch.setattr(backend_class, "solve_path", record_and_solve)
    X, y, _ = make_noisy_plane(1500)
    model = AutoSVC(param_grid={"C": [1, 2], "gamma": [0.5, 1]}, search="exhaustive")
    expected_scores = model.fit(X, y).cv_results_["mean_test_score"]
    assert fold_counts == [1] * 10
    fold_counts.clear()
    monkeypatch.setattr(backend_class, "cost_model", replace(backend_class.cost_model, is_batched=True))
    np.testing.assert_array_equal(model.fit(X, y).cv_results_["mean_test_score"], expected_scores)
    assert fold_counts == [5, 5]


@pytest.mark.parametrize("estimator_class", [AutoSVC, AutoSVR])
@pytest.mark.parametrize("parameters", [{"kernel": np.inner}, {"param_grid": [{"C": [1]}, {"kernel": [np.inner]}]}])
def test_unsupported_kernel_is_rejected_before_the_input_is_read(estimator_class, parameters, monkeypatch):
    def reject_kernel(kernel):
        raise ValueError(f"unsupported {type(kernel).__name__}")

    backend = SimpleNamespace(check_kernel=reject_kernel)
    monkeypatch.setattr("gramfit.model_selection.svm_search.get_backend", lambda device: backend)
    with pytest.raises(ValueError, match="unsupported Custom"):
        estimator_class(**parameters, device="cuda").fit(None, None)


def test_row_batches_do_not_change_multiclass_scores(monkeypatch):
    X, y = make_blobs(400, centers=4, cluster_std=2, random_state=0)
    model = AutoSVC(param_grid={"C": [0.01, 1, 100]}, search="exhaustive")
    expected_scores = model.fit(X, y).cv_results_["mean_test_score"]
    monkeypatch.setattr(fold_evaluation, "_MAX_PAIR_VALUES", 1)
    np.testing.assert_array_equal(model.fit(X, y).cv_results_["mean_test_score"], expected_scores)


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"C": 1}, None),
        ({"gamma": 1}, "rbf"),
        ({"gamma": 1, "coef0": 0}, "poly"),
        ({"kernel": "rbf", "degree": 2}, "rbf"),
    ],
)
def test_kernel_is_inferred_from_fixed_parameters(parameters, expected):
    assert infer_kernel(parameters) == expected
    assert infer_kernel(parameters, linear=True) == "linear"


@pytest.mark.parametrize(
    ("fixed_parameters", "expected_class"), [({}, NystroemSVC), ({}, NystroemRidge), ({"epsilon": 0.1}, NystroemSVR)]
)
def test_nystroem_search_selects_an_accurate_estimator(fixed_parameters, expected_class):
    X, _, _ = make_noisy_plane(800)
    y = np.sin(2 * X[:, 0]) + X[:, 1]
    if expected_class is NystroemSVC:
        y = (y > 0).astype(int)
    estimator = run_nystroem_search(X[:400], y[:400], fixed_parameters=fixed_parameters).estimator
    assert type(estimator) is expected_class
    assert estimator.fit(X[:400], y[:400]).score(X[400:], y[400:]) > 0.9


def test_nystroem_search_resumes_from_a_checkpoint(tmp_path, monkeypatch):
    X, _, targets = make_noisy_plane(400)
    expected = run_nystroem_search(X, targets, checkpoint=tmp_path)
    monkeypatch.setattr(NystroemRidge, "fit", lambda *_: pytest.fail("a stored loss was recomputed"))
    resumed = run_nystroem_search(X, targets, checkpoint=tmp_path)
    assert (resumed.estimator.get_params(), resumed.reason) == (expected.estimator.get_params(), expected.reason)


def test_nystroem_search_scores_one_candidate_after_a_timeout_and_stores_nothing(tmp_path):
    X, _, targets = make_noisy_plane(400)
    assert "best of 1 candidate," in run_nystroem_search(X, targets, max_time=1e-9, checkpoint=tmp_path).reason
    assert not list(tmp_path.iterdir())
