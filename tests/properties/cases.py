"""A seeded random problem for each estimator."""

from typing import Any, NamedTuple

import numpy as np
import pytest
from sklearn.base import BaseEstimator, clone, is_classifier

import gramfit

ESTIMATOR_NAMES = [
    name
    for name in gramfit.__all__
    if isinstance(attribute := getattr(gramfit, name), type) and issubclass(attribute, BaseEstimator)
]
KERNELS = ["rbf", "linear", "poly", "laplacian"]
OUTPUT_METHODS = ["predict", "decision_function", "predict_proba", "distances"]


class Case(NamedTuple):
    model: Any
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    X_test: np.ndarray

    def fit(self, X=None, y=None, weights=None):
        return clone(self.model).fit(self.X if X is None else X, self.y if y is None else y, sample_weight=weights)


def clone_with_parameters(model, parameters):
    """Return a clone with those of the parameters that it accepts."""
    return clone(model).set_params(**{key: value for key, value in parameters.items() if key in model.get_params()})


def generate_case(name, seed):
    """The seed cycles through the kernels, and then through the other parameters."""
    rng = np.random.default_rng([seed, *name.encode()])
    model = getattr(gramfit, name)()
    row_count = int(rng.choice([40, 150, 400]))
    feature_count = int(rng.choice([2, 5, 30]))
    if name.startswith("Auto"):
        row_count = 60
        feature_count = 3
    shape = (row_count + 30, feature_count)
    # Multiples of 2⁻¹⁰ can be shifted without rounding.
    all_rows = (rng.normal(size=shape) * 1024).round() / 1024 * (rng.random(shape) < 0.7)
    X, X_test = np.split(all_rows, [row_count])
    y = 2 * X[:, 0] + np.sin(2 * X[:, 1]) + rng.normal(size=row_count) / 4
    if is_classifier(model):
        y = y.argsort().argsort() * rng.integers(2, 4) // row_count
    is_odd_cycle = seed // len(KERNELS) % 2 == 1
    parameters = {
        "kernel": KERNELS[seed % len(KERNELS)],
        "degree": 2,
        "coef0": 1.0,
        "C": rng.choice([0.3, 3.0]),
        "alpha": rng.choice([0.1, 2.0]),
        "nu": 0.6,
        "tol": 1e-5 if name.startswith("Nystroem") else 1e-7,
        "n_components": 20,
        "frequency_weights": True,
        "probability": is_odd_cycle,
        "intervals": is_odd_cycle,
        "class_weight": "balanced" if is_odd_cycle else None,
    }
    if name.startswith("Auto"):
        parameters = {key: parameters[key] for key in ("probability", "intervals")}
    if name == "LinearNeuron":
        parameters |= {"alpha": [0.0, 2.0, "loo"][seed % 3], "positive": seed == 4}
    return Case(clone_with_parameters(model, parameters), X, y, rng.integers(0, 4, row_count), X_test)


def parametrize_cases(names=ESTIMATOR_NAMES, seeds=range(8), *, condition=lambda case: True):
    """Parametrize a test by `case`. A search runs many fits, so it gets only two seeds."""
    cases = {
        f"{name}-{seed}": generate_case(name, seed)
        for name in names
        for seed in seeds
        if not name.startswith("Auto") or seed % len(KERNELS) == 0
    }
    return pytest.mark.parametrize(
        "case", [pytest.param(case, id=key) for key, case in cases.items() if condition(case)]
    )


def compute_outputs(model, X):
    """Return the result of each of the model's prediction methods."""
    outputs = {name: getattr(model, name)(X) for name in OUTPUT_METHODS if hasattr(model, name)}
    if getattr(model, "intervals", False):
        outputs["predict_interval"] = model.predict_interval(X, 0.8)
    return outputs


def assert_outputs_close(actual, expected, tolerance):
    """`tolerance` is relative to each output's largest magnitude."""
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        # Labels follow from the decision values, and may differ where those are a rounding error from a tie.
        if name != "predict" or "decision_function" not in expected or not tolerance:
            atol = tolerance * max(np.abs(values).max(), 1)
            np.testing.assert_allclose(actual[name], values, rtol=0, atol=atol, err_msg=name)
