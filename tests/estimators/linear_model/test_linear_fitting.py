"""Any input, in any units, at once or in chunks."""

import dataclasses
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from oracle import make_noisy_plane
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, Ridge

import gramfit
from gramfit import LinearNeuron, ParameterError, exact_steps
from gramfit.estimators.linear_model.estimator import fit_linear_model_from_statistics
from gramfit.solvers.least_squares.system import NormalEquations

X, _, Y = make_noisy_plane()
POWERS = np.linspace(0, 1, 60)[:, None] ** np.arange(1, 9)


@pytest.mark.parametrize("shape", [(50, 3), (7, 12), (3000, 30), (700, 300), (150, 400)])
@pytest.mark.parametrize(("fit_intercept", "alpha"), [(True, 0.0), (False, 0.0), (True, 2.0), (False, 2.0)])
def test_matches_scikit_learn(shape, fit_intercept, alpha):
    rng = np.random.default_rng(0)
    A = rng.normal(1, 1, shape)
    B = rng.normal(size=(shape[0], 2))
    weights = rng.integers(0, 9, shape[0])
    reference = Ridge(alpha, fit_intercept=fit_intercept) if alpha else LinearRegression(fit_intercept=fit_intercept)
    for y, sample_weight in [(B[:, 0], None), (B, weights)]:
        model = LinearNeuron(**reference.get_params()).fit(A, y, sample_weight)
        reference.fit(A, y, sample_weight)
        assert_allclose(model.coef_, reference.coef_, atol=1e-9, strict=True)
        assert_allclose(model.intercept_, reference.intercept_, atol=1e-9)
        assert_allclose(model.predict(A), reference.predict(A), atol=1e-8, strict=True)
        assert model.certificate_.converged
        if not alpha:
            assert model.rank_ == reference.rank_
            assert_allclose(model.singular_, reference.singular_[: len(model.singular_)], atol=1e-9)


@pytest.mark.parametrize("reference", [LinearRegression(positive=True), Ridge(5.0, positive=True, tol=1e-12)])
def test_non_negative_coefficients(reference):
    model = LinearNeuron(**reference.get_params()).fit(X, Y)
    assert_allclose(model.coef_, reference.fit(X, Y).coef_, atol=1e-6)
    assert model.coef_[1] == 0
    with pytest.raises(ValueError, match="positive=False"):
        model.summary()


CONTAINERS = [np.asfortranarray, sparse.csr_array, sparse.csc_matrix, pd.DataFrame, pl.DataFrame, np.float32, np.int64]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("density", [1, 0.05])
def test_every_input_container_gives_the_same_fit(container, density):
    rng = np.random.default_rng(0)
    A = rng.integers(1, 9, (4000, 37)) * (rng.random((4000, 37)) < density) * 1.0
    y = rng.normal(size=4000)
    weights = rng.random(4000)
    expected = LinearRegression().fit(A, y, weights)
    model = LinearNeuron().fit(container(A), y, weights)
    assert_allclose(model.coef_, expected.coef_, atol=1e-13)
    assert_allclose(model.predict(container(A)), expected.predict(A), atol=1e-12)
    assert model.certificate_.passes == 1


@pytest.mark.parametrize("order", "CF")
def test_well_conditioned_samples_take_one_pass_and_no_copy(order):
    A, _, y = make_noisy_plane(200_000, 30)
    A = np.asarray(A * np.geomspace(1, 1e6, 30) + 1e7, order=order)
    LinearNeuron().fit(A[:999], y[:999])
    tracemalloc.start()
    model = LinearNeuron(n_jobs=2).fit(A, y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < A.nbytes / 10
    assert model.certificate_.passes == 1
    assert len(pickle.dumps(model)) < 40_000
    assert_array_equal(model.coef_, LinearNeuron(n_jobs=1).fit(A, y).coef_)


@pytest.mark.parametrize("repeat_count", [1, 500])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "A", [X * [1e7, 1], X * [1e-9, 1e9], (X + 1e6).astype(np.float32), X + 1e8, X + 1e12, POWERS], ids=range(6)
)
def test_units_offsets_and_precision_do_not_reduce_accuracy(A, container, repeat_count):
    exact = exact_steps([[f"{a}/{b}" for a, b in map(float.as_integer_ratio, row)] for row in A.tolist()], Y)
    model = LinearNeuron().fit(container(np.tile(A, (repeat_count, 1))), np.tile(Y, repeat_count))
    assert_allclose(model.weights_, exact.weights.astype(float), rtol=1e-11)
    assert model.error() == pytest.approx(exact.error, rel=1e-9)
    assert model.predict(container(A)).dtype == np.float64


@pytest.mark.parametrize("scales", [(1e200, 1, 1), (1e-200, 1, 1), (1e-170, 1e-170, 1e-170), (1e170, 1e160, 1e170)])
def test_squares_may_overflow_or_underflow(scales):
    model = LinearNeuron().fit(X * scales[:2], Y * scales[2])
    unscaled = LinearNeuron().fit(X, Y)
    assert_allclose(model.coef_ * scales[:2] / scales[2], unscaled.coef_)
    assert_allclose(model.statistics().t_values, unscaled.statistics().t_values)


@given(st.integers(0, 999), st.sampled_from([3, 12, 200, 3000]), st.booleans(), st.booleans())
def test_rank_and_outputs_ignore_units_and_offsets(seed, row_count, is_shifted, one_hot):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(row_count, 4))
    y = rng.normal(size=row_count)
    dependent_columns = np.eye(3)[np.arange(row_count) % 3] if one_hot else np.full((row_count, 1), 0.1)
    A = np.c_[A, A[:, 0] - 0.7 * A[:, 2], dependent_columns]
    offsets = 10.0 ** rng.integers(0, 9, A.shape[1])
    B = (A + offsets if is_shifted else A) * 10.0 ** rng.integers(-9, 9, A.shape[1])
    model = LinearNeuron().fit(B, y)
    assert model.rank_ == min(row_count - 1, 6 if one_hot else 4)
    assert_allclose(model.predict(B), LinearRegression().fit(A, y).predict(A), atol=1e-4 if is_shifted else 1e-9)
    if row_count > 3:
        assert model.uniqueness().dependent == ("x0", "x2", "x4", "x5", "x6", "x7")[: 6 if one_hot else 4]


def test_dependent_columns_are_named():
    frame = pd.DataFrame({"c": X[:, 0], "other": X[:, 1], "f": 1.8 * X[:, 0] + 32, "same": 7.0})
    uniqueness = LinearNeuron().fit(frame, Y).uniqueness()
    assert sorted(uniqueness.relations) == ["f = 32 + 1.8*c", "same = 7"]
    assert "columns c, f and same are dependent" in str(uniqueness)
    assert not uniqueness


def test_a_vanishing_penalty_tends_to_the_minimum_norm_and_a_huge_one_stays_accurate():
    A = np.c_[X, 3 * X[:, 0]]
    assert_allclose(LinearNeuron(alpha=1e-40).fit(A, Y).coef_, LinearNeuron().fit(A, Y).coef_)
    assert_allclose(LinearNeuron(alpha=1e40).fit(A, Y).coef_ * 1e40, (A - A.mean(axis=0)).T @ Y)


@pytest.mark.parametrize(("A", "rtol"), [(X, 1e-12), (X + 1e9, 1e-12), (POWERS, 1e-8), (X[:, [0, 1, 0]], 1e-12)])
@pytest.mark.parametrize("chunk_size", [1, 7, 25])
@pytest.mark.parametrize("options", [{}, {"fit_intercept": False, "alpha": 0.1}])
def test_chunked_fits_equal_one_fit(A, rtol, chunk_size, options):
    weights = 1.0 + np.arange(60) % 3
    expected = LinearNeuron(**options).fit(A, Y, weights)
    streamed = LinearNeuron(**options)
    chunks = [
        (A[i : i + chunk_size], Y[i : i + chunk_size], weights[i : i + chunk_size]) for i in range(0, 60, chunk_size)
    ]
    for chunk in chunks:
        streamed.partial_fit(*chunk)
    chunk_models = [pickle.loads(pickle.dumps(LinearNeuron().fit(*chunk))) for chunk in reversed(chunks)]
    rtol = max(rtol, 1e-14 * expected.certificate_.condition if options and expected.rank_ == 2 else 0)
    for model in streamed, LinearNeuron(**options).merge(*chunk_models):
        assert_allclose(model.weights_, expected.weights_, rtol=rtol)
        assert_allclose(model.statistics().standard_errors, expected.statistics().standard_errors, rtol=10 * rtol)
        assert model.rank_ == expected.rank_


def replace_value(values, index, value):
    values = np.array(values)
    values[index] = value
    return values


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        ((replace_value(X, (3, 1), np.nan), Y), "NaN at row index 3, column index 1"),
        ((replace_value(X, (1, 0), np.inf)[:2], Y[:2]), "infinity at row index 1"),
        ((replace_value(X, (1, 0), np.nan)[:3], Y[:3], [1, 0, 1]), "NaN at row index 1"),
        ((replace_value(X, 1, np.nan), Y, replace_value(np.ones(60), 1, 0)), "NaN at row index 1"),
        ((X, replace_value(Y, 5, -np.inf)), "y contains infinity at row index 5"),
        ((X[:0], Y[:0]), "0 sample"),
        ((X, Y[1:]), "60 rows but y has 59"),
        ((X, Y, np.arange(60) - 1), "Negative"),
        ((X, ["a"] * 60), "real numbers"),
        ((np.sign(X) * 1.7e308, Y), "overflow"),
    ],
)
def test_invalid_input_leaves_the_model_unchanged(method, chunk, message):
    model = LinearNeuron().fit(X[:30], Y[:30])
    pickled_before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        getattr(model, method)(*chunk)
    assert pickle.dumps(model) == pickled_before


def test_chunks_must_have_the_same_columns():
    model = LinearNeuron().fit(X, Y)
    named = LinearNeuron().fit(pd.DataFrame(X, columns=["a", "b"]), Y)
    pickled_before = pickle.dumps(model)
    for call, message in [
        (lambda: model.partial_fit(X[:, :1], Y), "expecting 2 features"),
        (lambda: model.partial_fit(X, X), "same features and targets"),
        (lambda: model.merge(LinearNeuron().fit(POWERS, Y)), "same features and targets"),
        (lambda: model.merge(named), "names differ"),
        (lambda: model.merge(LinearNeuron()), "not fitted"),
        (lambda: model.predict([[0, np.nan]]), "NaN at row index 0, column index 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert pickle.dumps(model.partial_fit(X + 1, Y, np.zeros(60))) == pickled_before


@pytest.mark.parametrize("alpha", [0.0, "loo", np.array([0.1, 1, 10])])
@pytest.mark.parametrize("y", [Y, np.c_[Y, Y**2]])
def test_a_loaded_model_supports_statistics_and_partial_fit(tmp_path, alpha, y):
    frame = pd.DataFrame(np.c_[X, X[:, 0]], columns=["a", "b", "c"])
    model = LinearNeuron(alpha=alpha).fit(frame, y)
    gramfit.save(model, tmp_path / "model")
    loaded = gramfit.load(tmp_path / "model")
    assert_array_equal(loaded.predict(frame), model.predict(frame))
    assert_allclose(loaded.predict_interval(frame), model.predict_interval(frame), rtol=1e-13)
    assert (str(loaded.summary()), loaded.certificate_) == (str(model.summary()), model.certificate_)
    updated_coefs = [
        estimator.set_params(alpha=estimator.alpha_).partial_fit(frame[:9], y[:9]).coef_
        for estimator in (model, loaded)
    ]
    assert_allclose(*updated_coefs, rtol=1e-13)


def test_sparse_ridge_with_very_many_columns_needs_no_factor(tmp_path):
    rng = np.random.default_rng(0)
    A = sparse.hstack([sparse.random_array((300, 60_000), density=5e-4, rng=rng), rng.normal(size=(300, 1))]).tocsr()
    y = rng.normal(size=(300, 2))
    weights = rng.random(300)
    expected = Ridge(0.5).fit(A[:, np.unique(A.indices)].toarray(), y, weights)
    A.data[A.indices == 60_000] += 1e6
    gramfit.save(LinearNeuron(alpha=0.5).fit(A, y, weights), tmp_path / "model")
    model = gramfit.load(tmp_path / "model")
    assert_allclose(model.coef_[:, np.unique(A.indices)], expected.coef_, atol=1e-9)
    assert_allclose(weights @ (model.predict(A) - y), 0, atol=1e-8)
    assert model.certificate_.gap < 1e-12
    with pytest.raises(ValueError, match="without XᵀX"):
        model.summary()


def test_a_factor_over_the_memory_limit_raises_immediately():
    with pytest.raises(ValueError, match=r"needs about .* MB"):
        LinearNeuron().fit(sparse.eye_array(10**6, format="csr"), np.ones(10**6))


def test_certificate_bounds_the_objective_and_detects_wrong_coefficients(monkeypatch):
    model = LinearNeuron(alpha=2.0).fit(X, Y)
    min_objective = (((model.predict(X) - Y) ** 2).sum() + 2 * model.coef_ @ model.coef_) / 2
    assert (model.certificate_.primal, model.certificate_.dual) == pytest.approx(
        (min_objective, min_objective), rel=1e-13
    )
    solve_coordinates = NormalEquations.solve_coordinates
    monkeypatch.setattr(NormalEquations, "solve_coordinates", lambda equations: 1.01 * solve_coordinates(equations))
    with pytest.warns(ConvergenceWarning):
        wrong_certificate = LinearNeuron(alpha=2.0).merge(model).certificate_
    assert not wrong_certificate.converged
    assert wrong_certificate.primal > 1.001 * min_objective
    assert wrong_certificate.dual == pytest.approx(min_objective, rel=1e-13)


@pytest.mark.parametrize("row_count", [120, 5000])
def test_many_duplicate_columns(row_count):
    rng = np.random.default_rng(0)
    A = (rng.random((row_count, 60)) < 0.1)[:, np.sort(np.r_[:60, [3] * 30, 5:15])]
    y = rng.normal(size=row_count)
    model = LinearNeuron().fit(A, y)
    assert model.rank_ == 60
    assert_allclose(model.coef_, np.linalg.lstsq(A - A.mean(axis=0), y)[0], atol=1e-10)


@pytest.mark.parametrize("y", [Y, np.c_[Y, Y**2]], ids=["1-d target", "two targets"])
def test_fitted_state_round_trip(y):
    frame = pd.DataFrame(X, columns=["a", "b"])
    model = LinearNeuron(alpha="loo").fit(frame, y)
    state = model.get_fitted_state()
    assert state.coef.shape == (2, y.size // len(y))
    restored = LinearNeuron.from_fitted_state(state, **model.get_params())
    assert_array_equal(restored.predict_interval(frame), model.predict_interval(frame), strict=True)
    for name in ["coef_", "intercept_", "alpha_", "alphas_", "loo_errors_", "feature_names_in_", "C_"]:
        assert_array_equal(getattr(restored, name), getattr(model, name), err_msg=name, strict=True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.alpha = 0.0


def test_fitted_state_follows_assigned_coefficients():
    model = LinearNeuron().fit(X, Y)
    model.coef_ = np.array([1.0, 2.0])
    model.intercept_ = 3.0
    assert LinearNeuron.from_fitted_state(model.get_fitted_state()).predict([[1, 1]]).tolist() == [6.0]


def test_a_fit_from_statistics_equals_a_fit_to_the_rows():
    statistics = LinearNeuron().fit(X[:25], Y[:25]).sums_ + LinearNeuron().fit(X[25:], Y[25:]).sums_
    model = fit_linear_model_from_statistics(statistics, alpha=0.5)
    assert model.alpha == 0.5
    assert_allclose(model.predict(X), LinearNeuron(alpha=0.5).fit(X, Y).predict(X), rtol=1e-12, strict=True)


def test_a_positional_penalty_is_rejected_with_a_hint():
    with pytest.raises(ParameterError, match=r"by name: alpha="):
        LinearNeuron(0.5).fit(X, Y)
