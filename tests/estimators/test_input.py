"""Labels, sample weights, and invalid input."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from oracle import make_noisy_plane
from scipy import sparse

from gramfit import SVC, SVR, NonFiniteInputError, ParameterError

X, y, y_regression = make_noisy_plane()


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["no", "yes"]),
        np.array([False, True]),
        np.array([-7, 2**62]),
        np.array([3.0, 4.0], np.float32),
        np.array([b"a", b"b"]),
        np.array([1, 2], object),
        np.array(["2020-01-01", "2021-01-01"], "M8[D]"),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_predictions_have_the_dtype_of_the_labels(labels):
    assert_array_equal(SVC().fit(X, labels[y]).predict(X), labels[SVC().fit(X, y).predict(X)], strict=True)


def test_pandas_categorical_labels():
    labels = pd.Series(np.array(["g", "h"])[y], dtype="category")
    assert_array_equal(SVC().fit(pd.DataFrame(X), labels).predict(X) == "h", SVC().fit(X, y).predict(X))


@pytest.mark.parametrize("model", [SVC(class_weight="balanced"), SVR()], ids=repr)
def test_weights_and_row_order_give_exactly_the_model_of_repeated_rows(model):
    weights = np.arange(60) % 4
    order = np.random.default_rng(0).permutation(90)
    compute_outputs = model.predict if isinstance(model, SVR) else model.decision_function
    model.fit(X, y, weights)
    weighted = compute_outputs(X)
    certificate = model.certificate_
    assert weights[model.support_].min() > 0
    assert_array_equal(model.support_vectors_, X[model.support_])
    model.fit(X.repeat(weights, axis=0)[order], y.repeat(weights)[order])
    assert model.certificate_ == certificate
    np.testing.assert_allclose(compute_outputs(X), weighted, atol=1e-12)


def test_class_with_zero_weight_is_dropped():
    labels = np.digitize(X[:, 0], [-0.5, 0.5])
    weighted = SVC().fit(X, labels, labels > 0)
    removed = SVC().fit(X[labels > 0], labels[labels > 0])
    assert weighted.classes_.tolist() == [1, 2]
    assert_array_equal(weighted.decision_function(X), removed.decision_function(X))


def test_non_canonical_sparse_input_is_summed_and_not_modified():
    X_duplicated_entries = sparse.csr_array(
        (np.tile(X[:, ::-1] / 2, 2).ravel(), np.tile([1, 0], 120), np.arange(0, 241, 4))
    )
    original_indices = X_duplicated_entries.indices.copy()
    assert_array_equal(
        SVC().fit(X_duplicated_entries, y).decision_function(X_duplicated_entries), SVC().fit(X, y).decision_function(X)
    )
    assert_array_equal(X_duplicated_entries.indices, original_indices)


def test_a_wide_tube_needs_no_support_vectors():
    model = SVR(epsilon=100).fit(X, y_regression)
    assert model.support_vectors_.shape == (0, 2)
    assert model.predict(X[:3]) == pytest.approx([(y_regression.min() + y_regression.max()) / 2] * 3)


def replace_entry(values, index, value):
    values = np.array(values, object if value is None else float)
    values[index] = value
    return values


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((replace_entry(X, (7, 1), np.nan), y), "NaN at row index 7, column index 1"),
        ((sparse.csr_array(replace_entry(X, (7, 1), np.inf)), y), "infinity at row index 7, column index 1"),
        ((pd.DataFrame(replace_entry(X, (7, 1), np.nan), columns=["a", "b"]), y), "row index 7, column 'b'"),
        ((X, replace_entry(y, 5, np.nan)), "NaN at row index 5"),
        ((X, replace_entry(y, 5, None)), "missing labels"),
        ((np.ones((60, 5)), np.zeros(60)), "got 1 class"),
        ((X, y, y), "1 class with a weight above zero"),
        ((X, y_regression), "Use SVR"),
        ((X, y[:-1]), "60 rows but y has 59"),
        ((X, y, replace_entry(np.ones(60), 3, -1)), "first at row index 3"),
        ((X * 1e200, y), "Scale the columns"),
        ((np.ones((2001, 1)), np.arange(2001)), "limit is 2000"),
    ],
)
def test_invalid_input_is_reported_and_leaves_the_model_unchanged(arguments, message):
    model = SVC().fit(X, y)
    expected = model.decision_function(X)
    with pytest.raises(ValueError, match=message):
        model.fit(*arguments)
    assert_array_equal(model.decision_function(X), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"C": 0},
        {"C": np.nan},
        {"C": True},
        {"degree": True},
        {"device": "gpu"},
        {"gamma": -1},
        {"kernel": "cubic"},
        {"n_jobs": 0},
        {"probability": "yes"},
        {"random_state": "x"},
        {"shrinking": 7},
        {"tol": "0"},
    ],
    ids=str,
)
def test_invalid_parameters_are_named(options):
    with pytest.raises(ParameterError, match=f"The '{next(iter(options))}' parameter of SVC must be"):
        SVC(**options).fit(X, y)


@pytest.mark.parametrize(
    "options",
    [{"shrinking": 0}, {"probability": 1}, {"break_ties": np.True_}, {"verbose": 2}, {"C": np.int64(2)}],
    ids=str,
)
def test_integer_and_numpy_spellings_of_parameters_are_accepted(options):
    assert SVC(**options).fit(X, y).certificate_.converged


@pytest.mark.parametrize(
    ("arguments", "indices"),
    [((replace_entry(X, (7, 1), np.inf), y), (7, 1)), ((X, replace_entry(y, 5, np.nan)), (5, None))],
)
def test_non_finite_input_error_carries_the_indices(arguments, indices):
    with pytest.raises(NonFiniteInputError) as error:
        SVC().fit(*arguments)
    assert (error.value.row_index, error.value.column_index) == indices


def test_distant_rows_give_the_intercept_or_an_overflow_error():
    X_distant = np.full((1, 2), 1e200)
    radial = SVC().fit(X, y)
    assert radial.decision_function(X_distant) == pytest.approx(radial.intercept_)
    with pytest.raises(ValueError, match="overflows at row index 0"):
        SVC(kernel="poly").fit(X, y).predict(X_distant)
