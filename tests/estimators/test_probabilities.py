"""Probabilities and prediction intervals."""

import numpy as np
import pytest
from oracle import make_noisy_plane
from scipy.special import expit
from sklearn import datasets, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import log_loss

from gramfit import SVC, SVR, NuSVC, NuSVR
from gramfit.estimators.calibration import couple_probabilities

X, y, y_regression = make_noisy_plane()


@pytest.mark.parametrize("model", [SVC(), SVC(C=0.05), SVC(C=1e-4), NuSVC(nu=0.3), SVC(C=np.inf, gamma=20)], ids=repr)
@pytest.mark.parametrize("labels", [y, np.digitize(X[:, 0], [-0.5, 0.5])], ids=["two", "three"])
def test_predict_and_decision_function_follow_the_probabilities(model, labels):
    model.set_params(probability=True).fit(X, labels)
    X_test = make_noisy_plane(500, seed=1)[0]
    probabilities = model.predict_proba(X_test)
    decision_values = model.decision_function(X_test)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_allclose(np.exp(model.predict_log_proba(X_test)), probabilities)
    np.testing.assert_array_equal(model.predict(X_test), probabilities.argmax(axis=1))
    np.testing.assert_array_equal(
        model.predict(X_test), decision_values > 0 if decision_values.ndim == 1 else decision_values.argmax(axis=1)
    )


@pytest.mark.parametrize("sample_count", [2, 3, 7, 60])
@pytest.mark.parametrize("seed", range(4))
def test_probability_is_monotonic_in_the_decision_value(sample_count, seed):
    labels = (
        np.random.default_rng(seed).permutation(sample_count) % 2
        if seed
        else np.append(y[: sample_count - 1], 1 - y[0])
    )
    order = np.argsort(SVC().fit(X[:sample_count], labels).decision_function(X))
    probabilities = SVC(probability=True).fit(X[:sample_count], labels).predict_proba(X)[order, 1]
    assert (np.diff(probabilities) >= 0).all()
    assert probabilities[-1] > probabilities[0]


def test_probabilities_are_close_to_the_true_ones():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 2))
    true_probabilities = expit(X @ [2, -1] - 1)
    model = SVC(kernel="linear", probability=True).fit(X, rng.random(4000) < true_probabilities)
    assert np.abs(model.predict_proba(X)[:, 1] - true_probabilities).mean() < 0.015


def test_overfitted_model_is_not_confident_despite_duplicate_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 2)).repeat(3, axis=0)
    y = rng.integers(2, size=300).repeat(3)
    assert np.abs(SVC(gamma=1000, C=10, probability=True).fit(X, y).predict_proba(X)[:, 1] - 0.5).mean() < 0.2


def test_rows_with_conflicting_labels_give_their_class_frequencies():
    X = [[0], [0], [1], [1]]
    y = [0, 1, 0, 1]
    counts = [800, 200, 100, 900]
    probabilities = SVC(probability=True).fit(X, y, sample_weight=counts).predict_proba([[0], [1]])[:, 1]
    np.testing.assert_allclose(probabilities, [0.2, 0.9], atol=0.01)


@pytest.mark.parametrize("class_weight", [None, {1: 9}])
def test_calibration_follows_the_weights(class_weight):
    weights = None if class_weight else 1 + 8 * y
    model = SVC(gamma=0.5, probability=True, class_weight=class_weight).fit(X, y, sample_weight=weights)
    assert model.predict_proba(X)[:, 1].mean() > 0.62


def test_multiclass_log_loss_is_close_to_scikit_learns():
    X, y = datasets.load_digits(return_X_y=True)
    loss, reference_loss = (
        log_loss(y[1::2], model.fit(X[::2], y[::2]).predict_proba(X[1::2]))
        for model in (SVC(probability=True), CalibratedClassifierCV(svm.SVC(), ensemble=False))
    )
    assert loss < 1.1 * reference_loss


def test_coupling_recovers_probabilities_from_their_ratios():
    probabilities = np.random.default_rng(0).dirichlet(np.ones(5), 20)
    first, second = np.triu_indices(5, 1)
    np.testing.assert_allclose(
        couple_probabilities(np.log(probabilities[:, first] / probabilities[:, second]).T, 5), probabilities, atol=1e-10
    )


def test_class_with_zero_weight_has_no_column():
    labels = np.digitize(X[:, 0], [-0.5, 0.5])
    model = SVC(probability=True).fit(X, labels, sample_weight=labels > 0)
    assert (model.classes_.tolist(), model.predict_proba(X).shape) == ([1, 2], (60, 2))


def test_probabilities_and_intervals_must_be_enabled_before_fit():
    assert not hasattr(SVC(), "predict_proba")
    with pytest.raises(NotFittedError, match="probability=True"):
        SVC().fit(X, y).set_params(probability=True).predict_proba(X)
    with pytest.raises(ValueError, match="intervals=True"):
        SVR().fit(X, y_regression).predict_interval(X)


def test_fold_that_reaches_max_iter_issues_a_warning():
    model = SVC(probability=True, warm_start=True).fit(X, y).set_params(max_iter=1)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model.fit(X, y)


def test_calibrated_classifier_cv_accepts_nu_svc():
    assert CalibratedClassifierCV(NuSVC(), ensemble=False).fit(X, y).score(X, y) > 0.8


@pytest.mark.parametrize("model", [SVR(C=100, gamma=2), NuSVR(kernel="linear")], ids=repr)
def test_intervals_have_nominal_coverage_under_heavy_tails(model):
    coverages = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(600, 2))
        y_regression = np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * rng.standard_t(3, 600)
        low, high = model.set_params(intervals=True).fit(X[:100], y_regression[:100]).predict_interval(X[100:], 0.9).T
        coverages.append(((low <= y_regression[100:]) & (y_regression[100:] <= high)).mean())
    assert 0.885 <= np.mean(coverages) <= 0.93


def test_too_few_rows_give_an_infinite_interval():
    model = SVR(intervals=True).fit(X[:10], y_regression[:10])
    assert np.isinf(model.predict_interval(X, 0.95)).all()
    assert np.isfinite(model.predict_interval(X, 0.9)).all()
