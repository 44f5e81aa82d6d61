"""`KernelModelState`, `KernelExpansion`, `OneVsOneLayout`, and fitting without an estimator."""

import pickle
from dataclasses import FrozenInstanceError

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import make_noisy_plane
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import gramfit
from gramfit.backends.registry import get_backend
from gramfit.estimators import kernel_model
from gramfit.estimators.kernel_model import KernelExpansion
from gramfit.estimators.multiclass import OneVsOneLayout
from gramfit.estimators.svm.training import FitConfig, fit_svc
from gramfit.kernels import Polynomial, Radial
from gramfit.kernels.resolution import KernelParameters, ValueMoments, compute_value_moments
from gramfit.qp.options import SolverOptions
from gramfit.utils.threads import use_threads

X, _, y_regression = make_noisy_plane(90, 3)
y = np.digitize(y_regression, [-1, 2])


@pytest.mark.parametrize(
    "estimator",
    [
        gramfit.SVC(probability=True),
        gramfit.NuSVC(nu=0.3, kernel="poly"),
        gramfit.SVR(kernel="linear", intervals=True),
        gramfit.OneClassSVM(),
        gramfit.KernelRidge(alpha=[0.1, 1], fit_intercept=False),
        gramfit.NystroemSVC(n_components=20),
    ],
    ids=repr,
)
def test_fitted_state_restores_the_estimator(estimator):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    model = clone(estimator).fit(frame, y)
    restored = type(model).from_fitted_state(model.get_fitted_state(), **model.get_params())
    assert vars(restored).keys() == vars(model).keys()
    assert_array_equal(restored.predict(frame), model.predict(frame), strict=True)


def test_fitted_state_is_frozen_and_requires_a_fit():
    with pytest.raises(NotFittedError):
        gramfit.SVC().get_fitted_state()
    with pytest.raises(FrozenInstanceError):
        gramfit.SVC().fit(X, y).get_fitted_state().gamma = 1.0


def test_kernel_matrix_is_cached_but_not_pickled():
    model = gramfit.SVC().fit(X, y)
    expected = pickle.dumps(model)
    model.predict(X)
    expansion = model.get_fitted_state().expansion
    assert expansion.get_kernel_matrix(get_backend()) is expansion.get_kernel_matrix(get_backend())
    assert pickle.dumps(model) == expected


@pytest.mark.parametrize("kernel", [Radial(0.3), Polynomial(2)], ids=repr)
@pytest.mark.parametrize("is_centered", [True, False])
@pytest.mark.parametrize("output_count", [1, 3])
def test_expansion_equals_its_formula_in_several_batches(kernel, is_centered, output_count, monkeypatch):
    monkeypatch.setattr(kernel_model, "_MAX_BATCH_INPUT_VALUES", 1)
    rng = np.random.default_rng(0)
    coef = rng.normal(size=(output_count, len(X)))
    intercepts = np.zeros(output_count)
    if is_centered:  # an intercept constrains the coefficients to sum to zero
        coef -= coef.mean(axis=1, keepdims=True)
        intercepts = rng.normal(size=output_count)
    expansion = KernelExpansion(kernel, np.full(3, 0.5), X, coef, intercepts, is_centered=is_centered)
    X_test = rng.normal(size=(2500, 3))
    with use_threads(2):
        outputs = expansion.compute_outputs(X_test, get_backend())
    assert_allclose(outputs, kernel(X_test, X) @ coef.T + expansion.compute_uncentered_intercepts(), atol=1e-9)


def test_overflow_error_reports_the_row_index_in_a_later_batch(monkeypatch):
    monkeypatch.setattr(kernel_model, "_MAX_BATCH_INPUT_VALUES", 1)
    X_test = np.zeros((3000, 3))
    X_test[2900] = 1e200
    with pytest.raises(ValueError, match="row index 2900"):
        gramfit.SVC(kernel="poly", n_jobs=2).fit(X, y).predict(X_test)


def test_one_vs_one_signs_follow_scikit_learn():
    assert OneVsOneLayout(2).compute_signs(np.arange(2)).tolist() == [[-1], [1]]
    assert OneVsOneLayout(2).get_positive_class(0) == 1
    layout = OneVsOneLayout(3)
    assert_array_equal(layout.compute_signs(np.arange(3)), [[1, 1, np.nan], [-1, np.nan, 1], [np.nan, -1, -1]])
    assert [layout.get_positive_class(pair_index) for pair_index in range(layout.pair_count)] == [0, 0, 1]
    assert layout.output_indices.tolist() == [[0, 1], [0, 2], [1, 2]]


def test_fit_without_an_estimator_gives_the_same_model():
    config = FitConfig(KernelParameters(gamma=0.5), 1e-3, SolverOptions(2**26), get_backend())
    with use_threads(1):
        state = fit_svc(X, y, np.ones(len(y)), config, C=2.0)
    expected = gramfit.SVC(C=2, gamma=0.5, decision_function_shape="ovo").fit(X, y).decision_function(X)
    assert_array_equal(state.expansion.compute_outputs(X, get_backend()), expected)


def test_value_moments_merge_to_those_of_all_rows():
    weights = np.arange(len(X)) % 4.0
    merged = compute_value_moments(X[:20], weights[:20]).merge(compute_value_moments(X[20:], weights[20:]))
    repeated = X.repeat(weights.astype(int), axis=0)
    assert merged == pytest.approx(ValueMoments(len(repeated), repeated.mean(), repeated.var()))
