"""Statistics against statsmodels, and leave-one-out against refits."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracle import make_noisy_plane
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import RidgeCV

from gramfit import LinearNeuron

X, _, Y = make_noisy_plane(40, 4)
X_NEW = np.random.default_rng(1).normal(size=(7, 4)) * 3
WEIGHTS = np.random.default_rng(2).uniform(0.2, 3, 40)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_statistics_match_statsmodels(fit_intercept, weights):
    design, new_design = (sm.add_constant(rows) if fit_intercept else rows for rows in (X + 2, X_NEW))
    reference = sm.WLS(Y, design, weights=1.0 if weights is None else weights).fit()
    model = LinearNeuron(fit_intercept).fit(X + 2, Y, weights)
    actual = model.statistics(0.9)
    expected_by_name = {
        "weights": reference.params,
        "standard_errors": reference.bse,
        "t_values": reference.tvalues,
        "p_values": reference.pvalues,
        "intervals": reference.conf_int(0.1),
        "degrees_of_freedom": reference.df_resid,
        "sigma": reference.scale**0.5,
        "r_squared": reference.rsquared,
        "adjusted_r_squared": reference.rsquared_adj,
        "f_value": reference.fvalue,
        "f_p_value": reference.f_pvalue,
    }
    for name, expected in expected_by_name.items():
        assert_allclose(getattr(actual, name), expected, rtol=1e-9, err_msg=name)
    assert_allclose(model.covariance(), reference.cov_params(), rtol=1e-9)
    predicted = reference.get_prediction(new_design, weights=WEIGHTS[:7])
    assert_allclose(model.predict_interval(X_NEW, 0.8, "confidence"), predicted.conf_int(alpha=0.2))
    assert_allclose(model.predict_interval(X_NEW, sample_weight=WEIGHTS[:7]), predicted.conf_int(obs=True))
    whitened = sm.OLS(reference.model.wendog, reference.model.wexog).fit()
    assert_allclose(model.leverages(X + 2, weights), whitened.get_influence().hat_matrix_diag)


def test_frequency_weights_count_as_duplicates():
    counts = np.arange(40) % 4
    duplicates = np.repeat(X, counts, axis=0), np.repeat(Y, counts)
    weighted = LinearNeuron(frequency_weights=True).fit(X, Y, counts)
    repeated = LinearNeuron().fit(*duplicates)
    assert_allclose(weighted.statistics().intervals, repeated.statistics().intervals)
    assert weighted.loo_error(X, Y, counts) == pytest.approx(repeated.loo_error(*duplicates))


def test_dependent_columns_keep_the_statistics_that_the_data_determines():
    full_rank = LinearNeuron().fit(X, Y)
    model = LinearNeuron().fit(np.c_[X, X[:, 0] - X[:, 1]], Y)
    errors = model.statistics().standard_errors
    assert np.isnan(errors[[1, 2, 5]]).all()
    assert_allclose(errors[[0, 3, 4]], full_rank.statistics().standard_errors[[0, 3, 4]])
    assert_allclose(model.predict_interval(np.c_[X_NEW, X_NEW[:, 0] - X_NEW[:, 1]]), full_rank.predict_interval(X_NEW))
    assert model.predict_interval([[0, 0, 0, 0, 1]]).tolist() == [[-np.inf, np.inf]]


@pytest.mark.parametrize("row_count", [4, 40])
def test_ridge_covariance_is_the_posterior(row_count):
    model = LinearNeuron(alpha=3.0).fit(X[:row_count], Y[:row_count])
    inverse = np.linalg.inv(model.C_ + np.diag([0, 3, 3, 3, 3]))
    variance = 2 * row_count * model.error() / (row_count - np.trace(inverse @ model.C_))
    assert_allclose(model.covariance(), variance * inverse)
    assert_allclose(model.statistics().standard_errors ** 2, variance * inverse.diagonal())


def test_each_target_has_the_statistics_of_its_own_fit():
    multioutput = LinearNeuron().fit(X, np.c_[X[:, 0] ** 2, Y])
    single = LinearNeuron().fit(X, Y)
    assert_allclose(multioutput.statistics(target=1).intervals, single.statistics().intervals)
    assert_allclose(multioutput.predict_interval(X_NEW)[:, 1], single.predict_interval(X_NEW))
    assert_allclose(multioutput.loo_residuals(X, np.c_[X[:, 0] ** 2, Y])[:, 1], single.loo_residuals(X, Y))
    assert len(multioutput.summary(target=["a", "b"]).sections) == 2
    with pytest.raises(ValueError, match="target=0 to 1"):
        multioutput.statistics()


MATRICES = {
    "tall": X[:15],
    "wide": np.random.default_rng(3).normal(size=(6, 9)),
    "dependent": np.c_[X, 2 * X[:, 0]][:15],
    "a singleton category": np.c_[X, np.eye(40, 2)][:15],
    "a far outlier": np.r_[X[:14], [[1e9, 1, 1, 1]]],
    "an outlier and a singleton category": np.c_[np.r_[X[:14], [[1e7, 1, 1, 1]]], np.eye(15, 1)],
    "a repeated row among few": np.random.default_rng(3).normal(size=(5, 9))[[0, 1, 2, 3, 4, 4]],
    "constant": np.ones((5, 2)),
    "units": X[:15] * [1e8, 1, 1e-6, 1],
}


@pytest.mark.parametrize("name", MATRICES)
@pytest.mark.parametrize(
    ("fit_intercept", "alpha", "weighted"),
    [(True, 0, False), (False, 0, True), (True, 1e-12, True), (True, 2, True), (False, 2, False)],
)
def test_leave_one_out_equals_refits(name, fit_intercept, alpha, weighted):
    A = MATRICES[name]
    y = Y[: len(A)]
    weights = WEIGHTS[: len(A)] if weighted else np.ones(len(A))
    model = LinearNeuron(fit_intercept, alpha).fit(A, y, weights)
    refits = [clone(model).fit(A, y, weights * (np.arange(len(A)) != i)) for i in range(len(A))]
    expected = y - [refit.predict(A)[i] for i, refit in enumerate(refits)]
    assert_allclose(model.loo_residuals(A, y, weights), expected, rtol=1e-7)
    assert_allclose(model.loo_residuals(sparse.csr_array(A), y, weights), expected, rtol=1e-7)


@pytest.mark.parametrize("other_data", [(X[:30], Y[:30]), (X + 1, Y), (X, Y[::-1]), (X, Y, WEIGHTS)])
def test_leave_one_out_rejects_other_data(other_data):
    with pytest.raises(ValueError, match="do not match the training data"):
        LinearNeuron().fit(X, Y).loo_error(*other_data)


@pytest.mark.parametrize("shape", [(50, 20), (20, 50)])
def test_alpha_by_leave_one_out(shape):
    rng = np.random.default_rng(0)
    alphas = np.geomspace(1e-3, 1e3, 200)
    A = rng.normal(size=shape)
    y = A @ rng.normal(size=shape[1]) + 3 * rng.normal(size=shape[0])
    reference = RidgeCV(alphas, store_cv_results=True).fit(A, y)
    actual = LinearNeuron(alpha=alphas).fit(A, y)
    assert actual.alpha_ == reference.alpha_
    assert_allclose(actual.loo_errors_, reference.cv_results_.mean(axis=0) / 2)
    assert_allclose(actual.coef_, reference.coef_)
    from_search = LinearNeuron(alpha="loo").fit(A, y)
    assert from_search.loo_error(A, y) <= 1.001 * actual.loo_errors_.min()
    assert LinearNeuron(alpha="loo").fit(A * 1e6, y).alpha_ == pytest.approx(from_search.alpha_ * 1e12)


def test_summary_shows_names_and_warns_of_few_samples():
    summary = LinearNeuron().fit(X, Y).summary(list("abcd"), "price", X=X, y=Y)
    for text in str(summary), summary._repr_html_():
        assert all(fragment in text for fragment in ["price", "(bias)", "is unique", "N/P is only 8", "Leave-one-out"])
    assert "N/P" not in str(LinearNeuron().fit(X[:, :2], Y).summary())


def test_summary_escapes_names():
    summary = LinearNeuron().fit(X[:, [0, 0]], Y).summary(["<b>&", "\x1b[2J\n"], "<i>")
    assert not any(markup in summary._repr_html_() for markup in ["<b>", "<i>"])
    assert "\x1b" not in str(summary)
    assert "<b>&" in str(summary)


def test_no_intervals_without_degrees_of_freedom():
    model = LinearNeuron().fit(X[:5], Y[:5])
    assert "No examples are left" in str(model.summary())
    with pytest.raises(ValueError, match="no degrees of freedom"):
        model.predict_interval(X_NEW)


@pytest.mark.parametrize(("options", "message"), [({"level": 95}, "between 0 and 1"), ({"kind": "mean"}, "confidence")])
def test_invalid_interval_options(options, message):
    with pytest.raises(ValueError, match=message):
        LinearNeuron().fit(X, Y).predict_interval(X_NEW, **options)
