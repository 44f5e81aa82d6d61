import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from gramfit import SVC, SVR, assess

TRUTH = assess.LinearTruth([2, -3e-4], bias=1, noise=0.5, mean=[5, 1e5], covariance=[[1, 6e3], [6e3, 1e8]])
X, y = TRUTH(12, np.random.default_rng(0))


def test_linear_model_gets_the_exact_error():
    model = make_pipeline(StandardScaler(), LinearRegression()).fit(X, y)
    scaler, regressor = model
    coef_error = regressor.coef_ / scaler.scale_ - TRUTH.weights
    offset = model.predict([TRUTH.mean])[0] - TRUTH.weights @ TRUTH.mean - 1
    exact = assess.generalisation_error(model, TRUTH)
    assert exact.exact
    assert exact.error == pytest.approx((0.25 + coef_error @ TRUTH.covariance @ coef_error + offset**2) / 2, rel=1e-10)
    sampled = assess.generalisation_error(model, lambda row_count, rng: TRUTH(row_count, rng), samples=25_000)
    assert abs(sampled.error - exact.error) < 3 * sampled.standard_error < 0.03 * exact.error


@pytest.mark.parametrize("steps", [(SVR(),), (PolynomialFeatures(2), LinearRegression())])
def test_nonlinear_model_is_sampled(steps):
    assert not assess.generalisation_error(make_pipeline(StandardScaler(), *steps).fit(X, y), TRUTH, samples=99).exact


def test_error_rate_of_a_threshold_classifier():
    def draw_sample(row_count, rng):
        labels = rng.choice([-1, 1], row_count)
        return rng.normal(labels)[:, None], labels

    result = assess.generalisation_error(SVC(kernel="linear").fit([[-1], [1]], [-1, 1]), draw_sample)
    assert result.interval.low < stats.norm.cdf(-1) < result.interval.high
    assert result.standard_error == pytest.approx(0.00116, abs=2e-5)


def test_samples_differ_from_the_training_rows():
    sampled_rows = []

    def record_sample(row_count, rng):
        X_sample, y_sample = TRUTH(row_count, rng)
        sampled_rows.append(X_sample)
        return X_sample, y_sample

    assess.generalisation_error(SVR().fit(X, y), record_sample, samples=12)
    assert not np.isin(sampled_rows[0], X).any()


@pytest.mark.parametrize("options", [{"mean": [1]}, {"covariance": [[1, 2], [2, 1]]}, {"noise": -1}])
def test_invalid_distribution_is_rejected(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        assess.LinearTruth([1, 2], **options)
