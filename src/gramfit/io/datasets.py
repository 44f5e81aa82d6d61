"""The real datasets that scikit-learn ships, as CSV."""

from typing import NamedTuple

import numpy as np
import polars as pl


class _Example(NamedTuple):
    loader_name: str  # in sklearn.datasets
    loader_options: dict[str, bool]
    target_name: str


_EXAMPLES = {
    "cancer": _Example("load_breast_cancer", {}, "diagnosis"),
    "diabetes": _Example("load_diabetes", {"scaled": False}, "progression"),
    "digits": _Example("load_digits", {}, "digit"),
    "iris": _Example("load_iris", {}, "species"),
    "wine": _Example("load_wine", {}, "cultivar"),
}


def create_example_csv(name: str) -> bytes:
    from sklearn import datasets

    example = _EXAMPLES[name]
    bunch = getattr(datasets, example.loader_name)(**example.loader_options)
    y = np.asarray(bunch.target_names)[bunch.target] if "target_names" in bunch else bunch.target
    frame = pl.from_numpy(bunch.data, list(map(str, bunch.feature_names)), orient="row")
    return frame.with_columns(pl.Series(example.target_name, y)).write_csv().encode()
