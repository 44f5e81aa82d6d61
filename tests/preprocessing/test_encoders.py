import json
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.preprocessing import StandardScaler

from gramfit.preprocessing.dataset import create_dataset
from gramfit.preprocessing.encoders import fit_encoder
from gramfit.preprocessing.scaling import LINEAR_POLICY, EncodingPolicy
from gramfit.preprocessing.statistics import MAX_CATEGORIES
from gramfit.serialization.schema_encoders import read_encoder, write_encoder
from gramfit.tables.conversion import convert_frame

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "row": np.arange(60),
        "size": np.where(np.arange(60) % 4 == 0, np.nan, RNG.normal(5, 2, 60)),
        "colour": ["Red", "red", "blue", None, "Red", "NA"] * 10,
        "sold": [True, False, False] * 20,
        "when": pd.date_range("2020-01-01", periods=60, freq="14D"),
        "name": [f"person {index}" for index in range(60)],
        "customer_id": RNG.permutation(60) + 1000,
        "planet": "Earth",
    }
)


def test_features_of_each_kind_of_column():
    encoder = fit_encoder(FRAME)
    X = dict(zip(encoder.feature_names, encoder.encode(FRAME).T, strict=True))
    assert list(X) == [
        *["size", "size (missing)", "colour=Red", "colour=(missing)", "colour=blue", "colour=NA", "sold"],
        *["when (days from 1970)", "when (sin year)", "when (cos year)"],
    ]
    size = FRAME["size"]
    np.testing.assert_allclose(X["size"], ((size - size.mean()) / size.std(ddof=0)).fillna(0))
    assert X["colour=Red"][:6].tolist() == [1, 1, 0, 0, 1, 0]
    assert X["when (cos year)"][[0, 13]] == pytest.approx([1, -1], abs=1e-3)
    assert encoder.decisions[:4] == [
        "Left out 'row': row numbers.",
        "Left out 'name': names or identifiers.",
        "Left out 'customer_id': identifiers.",
        "Left out 'planet': one value only.",
    ]


def test_frames_of_any_library_order_and_length_agree():
    encoder = fit_encoder(FRAME)
    X = encoder.encode(FRAME)
    as_text = FRAME.astype(object).where(FRAME.notna(), "").astype(str)
    for other in pl.from_pandas(FRAME), FRAME.convert_dtypes(), as_text:
        np.testing.assert_allclose(fit_encoder(other).encode(other), X, atol=1e-12)
    np.testing.assert_array_equal(
        encoder.encode(FRAME.iloc[3:4, ::-1].rename(columns=str.upper).assign(more=1)), X[3:4]
    )
    with pytest.raises(ValueError, match="no column 'size'"):
        encoder.encode(FRAME.drop(columns="size"))


def test_missing_values_and_unseen_categories_get_the_training_mean():
    encoder = fit_encoder(
        pd.DataFrame({"a": [1.0, 2, 3, 6], "c": ["x", "x", "x", "y"]}), policy=EncodingPolicy(standardize=False)
    )
    assert encoder.encode(pd.DataFrame({"a": [None], "c": ["z"]})).tolist() == [[3, 0.75, 0.25]]


def test_the_linear_policy_keeps_units_and_drops_the_most_frequent_category():
    frame = pd.DataFrame({"a": [1.0, 2, 3, 6], "c": ["y", "x", "x", "x"]})
    encoder = fit_encoder(frame, policy=LINEAR_POLICY)
    assert encoder.feature_names == ["a", "c=y"]
    assert encoder.encode(frame).tolist() == [[1, 1], [2, 0], [3, 0], [6, 0]]


def test_array_encoding_and_the_record_types_need_no_polars():
    script = """
import sys
sys.modules.update(dict.fromkeys(["polars", "chardet", "fastexcel"]))  # makes their import fail
from scipy import sparse
from gramfit.preprocessing import column_encoders, dataset, target
from gramfit.preprocessing.encoders import fit_encoder
print(fit_encoder([[1.0], [3.0]]).encode([[5.0]]), fit_encoder(2 * sparse.eye(9)).encode(sparse.eye(9)).max())
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout == "[[3.]] 0.5\n", process.stderr


def test_genotypes_and_numbered_categories_stay_distinct():
    frame = pd.DataFrame({"gene": ["AA", "Aa", "aa"] * 3, "zone": pd.Categorical([7, 8, 9] * 3)})
    assert fit_encoder(frame).feature_names == ["gene=AA", "gene=Aa", "gene=aa", "zone=7", "zone=8", "zone=9"]


def test_row_numbers_are_kept_if_no_other_feature_remains():
    assert fit_encoder(FRAME[["row", "name"]]).feature_names == ["row"]
    assert fit_encoder(FRAME[["row", "sold"]].rename(columns={"row": "day"})).feature_names == ["day", "sold"]
    with pytest.raises(ValueError, match=r"no column to predict from\. Left out 'name'"):
        fit_encoder(FRAME[["name", "planet"]])


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, pd.DataFrame])
def test_weights_count_copies(convert):
    X = RNG.normal(size=(30, 3))
    counts = np.arange(30) % 3
    expected = StandardScaler().fit(X.repeat(counts, axis=0)).transform(X)
    np.testing.assert_allclose(fit_encoder(convert(X), counts.astype(float)).encode(convert(X)), expected)


def test_many_categories_give_sparse_rows_up_to_a_limit():
    frame = pd.DataFrame({"town": [f"t{index % 500}" for index in range(3000)]})
    X = fit_encoder(frame).encode(frame)
    assert (X.shape, X.nnz) == ((3000, 500), 3000)
    assert (X @ X[[7]].T).nonzero()[0].tolist() == list(range(7, 3000, 500))
    with pytest.raises(ValueError, match="limit for categories is 10,000"):
        fit_encoder(pd.DataFrame({"town": [f"t{index}" for index in range(MAX_CATEGORIES + 1)] * 3}))


@pytest.mark.parametrize("X", [FRAME, RNG.normal(size=(9, 2)), sparse.random(20, 30, 0.1, random_state=0)])
def test_an_encoder_survives_serialization(X):
    encoder = fit_encoder(X)
    arrays = {}
    copy = read_encoder(json.loads(json.dumps(write_encoder(encoder, arrays, "encoder"))), arrays)
    assert (copy.feature_names, copy.decisions) == (encoder.feature_names, encoder.decisions)
    assert abs(copy.encode(X) - encoder.encode(X)).max() == 0


@pytest.mark.parametrize(
    ("name", "counts", "task"),
    [
        ("y", [30, 216, 2138, 2836, 1079, 193, 5], "regression"),
        ("class", [30, 216, 2138, 2836, 1079, 193, 5], "classification"),
        ("y", [100] * 10, "classification"),
        ("y", [2118, 2833, 357, 27, 94, 173, 205], "classification"),
        ("y", [10, 500, 10], "classification"),
        ("y", [3] * 28, "regression"),
    ],
)
def test_integers_are_classes_unless_distributed_like_a_rating(name, counts, task):
    y = np.arange(len(counts)).repeat(counts)
    assert create_dataset(convert_frame(pd.DataFrame({"x": y / 3, name: y}))).task == task
