"""Exact leave-one-out against scikit-learn's refits without a warm start."""

import numpy as np
import pandas as pd
import pytest
from oracle import make_noisy_plane
from scipy import sparse
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gramfit import SVC, SVR, NuSVC, NuSVR, assess
from gramfit.kernels import Linear, Radial
from gramfit.solvers.svm import leave_one_out
from gramfit.solvers.svm.solver import DualSolver

X, y, targets = make_noisy_plane(70, 3)
THREE_CLASS_LABELS = np.array(["a", "b", "c"])[np.digitize(targets + np.roll(targets, 1) / 2, [-1, 3])]


def predict_by_refits(reference, X, y, weights=None, groups=None):
    weights = np.ones(len(y)) if weights is None else weights
    groups = np.arange(len(y)) if groups is None else groups
    y_pred = y.copy()
    for group in np.unique(groups):
        test = groups == group
        train = ~test & (weights > 0)
        y_pred[test] = reference.set_params(tol=1e-7).fit(X[train], y[train], weights[train]).predict(X[test])
    return y_pred


SETTINGS = [
    {"C": 10, "gamma": 0.5},
    {"C": 0.02, "gamma": 0.5},
    {"C": 1, "kernel": "linear"},
    {"C": 0.5, "kernel": "poly", "degree": 2, "gamma": 0.5, "coef0": 1},
]


@pytest.mark.parametrize("settings", [*SETTINGS, {"gamma": 1, "break_ties": True}])
@pytest.mark.parametrize("labels", [y, THREE_CLASS_LABELS])
def test_classification_matches_refits(settings, labels):
    result = assess.leave_one_out(SVC(**settings).fit(X, labels), X, labels)
    assert np.array_equal(result.predicted, expected := predict_by_refits(svm.SVC(**settings), X, labels))
    assert result.error == pytest.approx(np.mean(expected != labels))
    assert result.violation < 1e-7


@pytest.mark.parametrize("settings", [*SETTINGS, {"C": 5, "gamma": 1, "epsilon": 0}])
def test_regression_matches_refits(settings):
    result = assess.leave_one_out(SVR(**settings).fit(X, targets + 1e6), X, targets + 1e6)
    assert result.predicted - 1e6 == pytest.approx(
        expected := predict_by_refits(svm.SVR(**settings), X, targets), abs=1e-4
    )
    assert result.error == pytest.approx(np.mean((expected - targets) ** 2) / 2, rel=1e-4)


def test_without_free_vectors_other_rows_also_move_the_intercept():
    X = np.array([[0.0], [1], [2], [3], [4]])
    targets = np.array([-2, 0.05, 0, 0.02, 2])
    model = SVR(C=0.01, gamma=0.5).fit(X, targets)
    assert model.support_.tolist() == [0, 4]
    assert assess.leave_one_out(model, X, targets).predicted == pytest.approx(
        predict_by_refits(svm.SVR(C=0.01, gamma=0.5), X, targets)
    )


def test_sample_and_class_weights_match_refits():
    weights = np.arange(70) % 4 / 2
    settings = {"C": 5, "gamma": 0.5, "class_weight": {0: 3}}
    result = assess.leave_one_out(SVC(**settings).fit(X, y, weights), X, y, weights)
    assert np.array_equal(result.predicted, expected := predict_by_refits(svm.SVC(**settings), X, y, weights))
    assert result.error == pytest.approx(np.average(expected != y, weights=weights))


def test_duplicates_are_removed_together():
    row_indices = np.random.default_rng(0).integers(0, 70, 120)
    result = assess.leave_one_out(
        SVR(gamma=2, C=3).fit(X[row_indices], targets[row_indices]), X[row_indices], targets[row_indices]
    )
    assert result.predicted == pytest.approx(
        predict_by_refits(svm.SVR(gamma=2, C=3), X[row_indices], targets[row_indices], groups=row_indices), abs=1e-4
    )
    assert "duplicates of others" in result.notes[0]
    K = Radial(2)(X)[np.ix_(row_indices, row_indices)]
    precomputed_result = assess.leave_one_out(
        SVR(kernel="precomputed", C=3).fit(K, targets[row_indices]), K, targets[row_indices]
    )
    assert precomputed_result.predicted == pytest.approx(result.predicted, abs=1e-6)


def test_expected_duplicates_are_removed_one_at_a_time():
    X_discrete = np.sign(X)
    target = np.round(targets / 3)
    weights = 1.0 + np.arange(70) % 2
    result = assess.leave_one_out(SVR(gamma=0.3, C=0.37).fit(X_discrete, target, weights), X_discrete, target, weights)
    assert result.predicted == pytest.approx(
        predict_by_refits(svm.SVR(gamma=0.3, C=0.37), X_discrete, target, weights), abs=1e-4
    )


def test_every_input_format_gives_the_same_result():
    kernel = Radial(0.5) + Linear()
    expected = assess.leave_one_out(SVR(kernel=kernel).fit(X, targets), X, targets).predicted
    for kernel_argument, X_argument in [
        (kernel, sparse.csr_array(X)),
        (kernel, pd.DataFrame(X, columns=list("abc"))),
        ("precomputed", kernel(X)),
        (lambda A, B: kernel(A, B), X),
        (kernel, X.tolist()),
    ]:
        model = SVR(kernel=kernel_argument).fit(X_argument, targets)
        assert assess.leave_one_out(model, X_argument, targets).predicted == pytest.approx(expected, abs=1e-6)


def test_unscaled_and_shifted_features_match_refits():
    X_unscaled = 1000 * X + 1e7
    result = assess.leave_one_out(SVC(kernel="linear", C=2e-6).fit(X_unscaled, y), X_unscaled, y)
    assert np.array_equal(result.predicted, predict_by_refits(svm.SVC(kernel="linear", C=2), X, y))


def test_pipelines_and_nu_formulations_match_refits():
    X_scaled = StandardScaler().fit_transform(X)
    pipeline_result = assess.leave_one_out(make_pipeline(StandardScaler(), SVR()).fit(X, targets), X, targets)
    assert pipeline_result.error == pytest.approx(
        assess.leave_one_out(SVR().fit(X_scaled, targets), X_scaled, targets).error
    )
    nu_model = NuSVR(gamma=0.5).fit(X, targets)
    expected = predict_by_refits(svm.SVR(gamma=0.5, epsilon=nu_model.epsilon_), X, targets)
    assert assess.leave_one_out(nu_model, X, targets).predicted == pytest.approx(expected, abs=1e-4)
    nu_model = NuSVC(gamma=0.5).fit(X, y)
    assert np.array_equal(
        assess.leave_one_out(nu_model, X, y).predicted,
        predict_by_refits(svm.SVC(gamma=0.5, C=nu_model.alpha_.max()), X, y),
    )


def test_last_row_of_a_class_is_misclassified():
    labels = np.where(np.arange(70) == 5, 2, y)
    assert assess.leave_one_out(SVC(C=100, gamma=3).fit(X, labels), X, labels).predicted[5] != 2


def test_tableau_rarely_needs_the_solver_and_a_small_one_gives_the_same_result(monkeypatch):
    X, y, targets = make_noisy_plane(300, 3)
    solver_calls = []
    original_solve = DualSolver.solve

    def record_solve(*arguments, **options):
        solver_calls.append(arguments)
        return original_solve(*arguments, **options)

    models = [
        (SVC(C=10).fit(X, y), y),
        (SVR(C=1).fit(X, targets), targets),
        (SVR(kernel="linear").fit(X, targets), targets),
    ]
    monkeypatch.setattr(DualSolver, "solve", record_solve)
    full_tableau_results = [assess.leave_one_out(model, X, target) for model, target in models]
    assert len(solver_calls) < 0.05 * sum(result.refits for result in full_tableau_results)
    monkeypatch.setattr(leave_one_out, "_MAX_TABLEAU_SAMPLES", 60)
    for (model, target), expected in zip(models, full_tableau_results, strict=True):
        assert assess.leave_one_out(model, X, target).predicted == pytest.approx(expected.predicted, abs=1e-3)


@pytest.mark.parametrize(
    "arguments", [(X[1:], y[1:]), (X[::-1], y[::-1]), (X + 1, y), (X, 1 - y), (X, y + 5), (X, y, np.full(70, 2))]
)
def test_data_other_than_the_training_data_is_rejected(arguments):
    with pytest.raises(ValueError, match="do not match the training data of SVC"):
        assess.leave_one_out(SVC().fit(X, y), *arguments)


def test_models_without_a_unique_optimum_are_rejected():
    with pytest.raises(NotFittedError):
        assess.leave_one_out(SVC(), X, y)
    with pytest.raises(TypeError, match="fitted gramfit SVC"):
        assess.leave_one_out(svm.SVC().fit(X, y), X, y)
    with pytest.raises(ValueError, match="semidefinite"):
        assess.leave_one_out(SVC(kernel="sigmoid").fit(X, y), X, y)
    with pytest.warns(ConvergenceWarning):
        unconverged = SVC(max_iter=3).fit(X, y)
    with pytest.raises(ValueError, match="stopped short"):
        assess.leave_one_out(unconverged, X, y)
