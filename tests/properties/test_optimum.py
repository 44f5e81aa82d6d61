"""Every estimator's result against its optimality conditions, checked in float64 from public attributes alone."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_optimal, compute_kernel_matrix, recompute_certificate
from properties.cases import clone_with_parameters, parametrize_cases
from scipy import sparse

import gramfit
from gramfit import SVC, SVR


@settings(max_examples=250)
@given(
    seed=st.integers(0, 10_000),
    row_count=st.sampled_from([6, 40, 200, 900]),
    feature_count=st.sampled_from([1, 2, 9, 120]),
    distribution=st.sampled_from(["normal", "integers", "mostly zeros", "duplicates"]),
    kernel=st.sampled_from(["rbf", "linear", "poly", "sigmoid"]),
    C=st.sampled_from([0.01, 1, 30]),
    tol=st.sampled_from([1e-3, 1e-6]),
    class_count=st.sampled_from([0, 2, 3]),
    is_weighted=st.booleans(),
    container=st.sampled_from([np.array, sparse.csr_array]),
)
def test_random_problems(
    seed, row_count, feature_count, distribution, kernel, C, tol, class_count, is_weighted, container
):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, feature_count))
    X = {
        "normal": X,
        "integers": X.round(),
        "mostly zeros": X * (rng.random(X.shape) < 0.2),
        "duplicates": X[rng.integers(0, row_count // 2, row_count)],
    }[distribution]
    y = np.sin(2 * X[:, 0]) + X.mean(axis=1) + rng.normal(size=row_count) / 3
    weights = rng.integers(0, 4, row_count) * 0.7 if is_weighted and row_count > 6 else None
    parameters = {"kernel": kernel, "C": C, "tol": tol, "degree": 2, "coef0": seed % 2}
    model = SVC(**parameters, class_weight={0: 2}) if class_count else SVR(**parameters, epsilon=seed % 3 / 10)
    y = y.argsort().argsort() * class_count // row_count if class_count else y
    assert_optimal(model.fit(container(X), y, weights), X, y, weights)


def get_dense_coef(model, row_count):
    coef = np.zeros(row_count)
    coef[model.support_] = np.ravel(model.dual_coef_)
    return coef


def create_equivalent_model(model, **constants):
    """Return a ν model as the equivalent C-SVC or ε-SVR."""
    names = ["kernel", "gamma_", "degree", "coef0", "support_", "dual_coef_", "intercept_", "classes_", "class_weight_"]
    return SimpleNamespace(**{name: getattr(model, name) for name in names if hasattr(model, name)}, **constants)


@parametrize_cases(["SVC", "SVR"])
def test_c_svc_and_epsilon_svr(case):
    assert_optimal(case.fit(weights=case.weights), case.X, case.y, case.weights)


@parametrize_cases(["NuSVC"])
def test_nu_classifier(case):
    y = case.y > 0
    model = case.fit(y=y, weights=case.weights)
    assert recompute_certificate(create_equivalent_model(model, C=model.C_), case.X, y, case.weights)[0] < 2 * model.tol
    total_weight = case.weights @ model.class_weight_[y.astype(int)]
    assert model.alpha_.sum() == pytest.approx(model.C_ * model.nu * total_weight)


@parametrize_cases(["NuSVR"])
def test_nu_regressor(case):
    model = case.fit(weights=case.weights)
    equivalent = create_equivalent_model(model, C=model.C, epsilon=model.epsilon_)
    max_alpha_sum = model.C * model.nu * case.weights.sum()
    assert recompute_certificate(equivalent, case.X, case.y, case.weights)[0] < 2 * model.tol
    assert model.alpha_.sum() <= max_alpha_sum * (1 + 1e-9)
    assert model.epsilon_ < model.tol or model.alpha_.sum() == pytest.approx(max_alpha_sum)


@parametrize_cases(["OneClassSVM"])
def test_one_class(case):
    weights = case.weights
    model = case.fit(case.X + 1, weights=weights)
    alpha = get_dense_coef(model, len(weights))
    values = compute_kernel_matrix(model, case.X + 1, case.X + 1) @ alpha + model.intercept_
    assert ((alpha >= 0) & (alpha <= weights * (1 + 1e-12))).all()
    assert alpha.sum() == pytest.approx(model.nu * weights.sum())
    assert values[alpha > 0].max() < 2 * model.tol
    assert values[alpha < weights * (1 - 1e-12)].min() > -2 * model.tol


@parametrize_cases(["EnclosingBall"])
def test_enclosing_ball(case):
    model = case.fit(weights=case.weights)
    alpha = get_dense_coef(model, len(case.X))
    K = compute_kernel_matrix(model, case.X, case.X)
    squared_distances = K.diagonal() - 2 * K @ alpha + alpha @ K @ alpha
    assert alpha.min() >= 0
    assert alpha.sum() == pytest.approx(1)
    # The α-weighted mean squared distance is a lower bound for R², and the maximum is an upper bound.
    assert [alpha @ squared_distances, squared_distances[case.weights > 0].max()] == pytest.approx(
        [model.radius_**2] * 2, rel=1e-6
    )


@parametrize_cases(["LinearNeuron"])
def test_linear_neuron(case):
    model = case.fit(weights=case.weights)
    weighted_residuals = case.weights * (case.y - case.X @ model.coef_ - model.intercept_)
    negative_gradient = case.X.T @ weighted_residuals - model.alpha_ * model.coef_
    is_at_bound = model.positive & (model.coef_ == 0)
    assert np.abs([weighted_residuals.sum(), *negative_gradient[~is_at_bound]]).max() < 1e-9
    assert (negative_gradient[is_at_bound] < 1e-9).all()


@parametrize_cases(["KernelRidge"])
def test_kernel_ridge(case):
    model = case.fit(weights=case.weights)
    K = compute_kernel_matrix(model, case.X, case.X)
    weighted_residuals = case.weights * (case.y - model.predict(case.X))
    assert abs(weighted_residuals.sum()) < 1e-6
    np.testing.assert_allclose(
        K @ weighted_residuals / model.alpha_ + model.intercept_, model.predict(case.X), atol=1e-5
    )


@parametrize_cases(["NystroemSVC", "NystroemSVR", "NystroemRidge"], range(4))
def test_basis_of_all_rows_reaches_the_exact_optimum(case):
    name = type(case.model).__name__.removeprefix("Nystroem")
    X = case.X[:40]
    y = case.y[:40] > 0 if name == "SVC" else case.y[:40]
    weights = case.weights[:40]
    exact = clone_with_parameters(getattr(gramfit, name.replace("Ridge", "KernelRidge"))(), case.model.get_params())
    approximate = clone_with_parameters(case.model, {"n_components": 40}).fit(X, y, weights)
    optimum = exact.fit(X, y, weights).certificate_.primal
    assert [approximate.certificate_.dual, approximate.certificate_.primal] == pytest.approx([optimum] * 2, rel=1e-4)


@parametrize_cases(["AutoSVC", "AutoSVR"])
def test_best_estimator_of_a_search(case):
    model = case.fit()
    y = model.target_scaling_.apply(case.y) if isinstance(model, gramfit.AutoSVR) else case.y
    assert_optimal(model.best_estimator_, model.encoder_.encode(case.X), y)
