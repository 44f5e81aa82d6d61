import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.inspection import permutation_importance

from gramfit import SVC, AutoSVC, LinearNeuron
from gramfit.assess import importance

rng = np.random.default_rng(0)
X = rng.normal(size=(600, 3))
targets = X @ [1, -3, 0] + rng.normal(size=600) / 2


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, np.ndarray.tolist])
def test_error_increase_is_squared_coefficient_times_variance(convert):
    result = importance(LinearNeuron().fit(X[:300], targets[:300]), convert(X[300:]), targets[300:], repeats=30)
    assert result.names == ("x1", "x0", "x2")
    assert result.error_increase == pytest.approx([9 * X[300:, 1].var(), X[300:, 0].var(), 0], rel=0.1, abs=0.01)
    assert result.is_significant.tolist() == [True, True, False]


def test_error_increase_agrees_with_scikit_learn():
    labels = targets > 0
    model = SVC().fit(X[:300], labels[:300])
    expected = permutation_importance(model, X[300:], labels[300:], n_repeats=30, random_state=0).importances_mean
    result = importance(model, X[300:], labels[300:], repeats=30)
    assert result.error_increase == pytest.approx(expected[[1, 0, 2]], abs=0.02)


def test_features_with_the_same_name_are_permuted_together():
    X_correlated = np.column_stack([X[:, 0] + 50 * X[:, 1], 50 * X[:, 1]])
    y = X[:, 0]
    model = LinearNeuron().fit(X_correlated, y)
    assert importance(model, X_correlated, y, names=["a", "a"]).error_increase == pytest.approx([y.var()], rel=0.1)
    assert importance(model, X_correlated, y).error_increase.min() > 1000


@pytest.mark.parametrize(
    "create_frame", [pl.DataFrame, lambda columns: pd.DataFrame(columns, index=np.arange(600)[::-1])]
)
def test_text_column_of_a_frame_has_one_importance(create_frame):
    colors = np.array(["red", "green", "blue"])[np.digitize(X[:, 0], [-0.5, 0.5])]
    frame = create_frame({"noise": X[:, 2], "color": colors})
    y = np.abs(X[:, 0]) < 0.5
    result = importance(AutoSVC(kernel="linear", C=1).fit(frame, y), frame, y)
    assert result.names == ("color", "noise")
    assert result.error_increase == pytest.approx([2 * y.mean() * (1 - y.mean()), 0], abs=0.03)


def test_invalid_input_is_rejected():
    model = LinearNeuron().fit(X, targets)
    with pytest.raises(ValueError, match="1 names for 3 columns"):
        importance(model, X, targets, names=["a"])
    with pytest.raises(ValueError, match="two rows or more"):
        importance(model, X[:1], targets[:1])
    with pytest.raises(ValueError, match="repeats must be a positive integer"):
        importance(model, X, targets, repeats=0)
