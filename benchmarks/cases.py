"""The benchmark's data sets, prepared the same way for every library."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets

TRAIN_FRACTION = 0.8


@dataclass(frozen=True)
class Case:
    name: str
    source: str  # a path relative to the data directory, or "wide" for `generate_wide_dataset`
    parameters: dict
    standardize: bool = True
    estimator_name: str = "SVC"
    is_sparse: bool = False
    peers: tuple = ()  # the libraries that implement this estimator; empty means all

    @property
    def is_regression(self):
        return self.estimator_name.endswith("SVR")


HEADLINE_CASES = [
    Case("a9a", "libsvm/a9a.gz", {"C": 1}, standardize=False),
    Case("w8a", "libsvm/w8a.gz", {"C": 10}, standardize=False),
    Case("ijcnn1", "libsvm/ijcnn1.gz", {"C": 10}, standardize=False),
    Case("cod-rna", "libsvm/cod-rna.gz", {"C": 10}),
    Case("usps", "libsvm/usps.gz", {"C": 10}, standardize=False),
    Case("magic", "tables/magic.csv.gz", {"C": 10}),
    Case("covertype", "tables/covertype.csv.gz", {"C": 10}),
    Case("skin", "tables/skin.csv.gz", {"C": 10}),
    Case("california", "tables/california.csv.gz", {"C": 10}, estimator_name="SVR"),
    Case("protein", "tables/protein.csv.gz", {"C": 1}, estimator_name="SVR"),
]

EXTRA_CASES = [
    Case("pendigits", "tables/pendigits.csv.gz", {"C": 10}),
    Case("kin40k", "tables/kin40k.csv.gz", {"C": 1}, estimator_name="SVR"),
    Case("power_plant", "tables/power_plant.csv.gz", {"C": 10}, estimator_name="SVR"),
    Case("wine_quality", "tables/wine_quality.csv.gz", {"C": 10}),
    Case("wide", "wide", {"C": 10}),
    Case("magic, C=1000", "tables/magic.csv.gz", {"C": 1000}),
    Case("magic, polynomial", "tables/magic.csv.gz", {"C": 1, "kernel": "poly", "coef0": 1}),
    Case("cod-rna, linear", "libsvm/cod-rna.gz", {"C": 1, "kernel": "linear"}),
]


CASES_BY_NAME = {case.name: case for case in HEADLINE_CASES + EXTRA_CASES}


def generate_wide_dataset():
    """Return 12,000 dense rows of 784 features: noisy mixtures of 20 latent variables, three of which set the class."""
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(12_000, 20))
    X = latent @ rng.normal(size=(20, 784)) + 2 * rng.normal(size=(12_000, 784))
    y = (latent[:, 0] * latent[:, 1] + latent[:, 2] > 0).astype(int)
    return X, y


def standardize(values):
    standard_deviation = values.std(axis=0)
    return (values - values.mean(axis=0)) / np.where(standard_deviation > 0, standard_deviation, 1)


def read_dataset(case, data_directory):
    if case.source == "wide":
        return generate_wide_dataset()
    path = Path(data_directory) / case.source
    if case.source.startswith("libsvm"):
        X, y = datasets.load_svmlight_file(str(path))
        return X.toarray(), y
    table = pd.read_csv(path, float_precision="round_trip")
    X = table.iloc[:, :-1].to_numpy(float)
    y = table.iloc[:, -1].to_numpy()
    if case.is_regression:
        return X, y.astype(float)
    return X, np.unique(y, return_inverse=True)[1]


def load_case(case, data_directory):
    """Return X_train, y_train, X_test and y_test, split after a shuffle with seed 0."""
    X, y = read_dataset(case, data_directory)
    if case.standardize:
        X = standardize(X)
    if case.is_regression:
        y = standardize(y)
    permutation = np.random.default_rng(0).permutation(len(y))
    train, test = np.split(permutation, [int(TRAIN_FRACTION * len(y))])
    return np.ascontiguousarray(X[train]), y[train], np.ascontiguousarray(X[test]), y[test]
