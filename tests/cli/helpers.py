"""Data and helper functions for the tests of the commands."""

import io
import json

import pandas as pd
from oracle import make_noisy_plane

X, y, y_regression = make_noisy_plane(300)
X_RAW = X * [1e4, 1e-3] + [1e6, 5]
FIXED_PARAMETERS = ("--kernel", "rbf", "-C", 1, "--gamma", 0.5)


def write_table(path, **columns):
    frame = pd.DataFrame({"a": X_RAW[:, 0], "b": X_RAW[:, 1]} | columns)
    frame.to_csv(path, index=False)
    return frame


def run_json(run_cli, *arguments):
    result = run_cli(*arguments, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def run_fit(run_cli, *arguments):
    return run_json(run_cli, "fit", *arguments)


def run_predict(run_cli, *arguments):
    result = run_cli("predict", *arguments)
    assert result.code == 0, result.err
    return pd.read_csv(io.StringIO(result.out))
