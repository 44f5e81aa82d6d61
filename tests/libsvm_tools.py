"""Runs LIBSVM's own programs, and reads and writes their files without gramfit."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from oracle import make_noisy_plane, to_dense

# The values of svm-train's -s.
C_SVC, NU_SVC, ONE_CLASS, EPSILON_SVR, NU_SVR = SVM_TYPES = range(5)
CLASSIFICATION_TYPES = (C_SVC, NU_SVC)
REGRESSION_TYPES = (EPSILON_SVR, NU_SVR)


def run_libsvm(program, *arguments):
    """Return the standard output of one of LIBSVM's programs."""
    if not shutil.which(program):
        pytest.skip(f"needs LIBSVM's {program}; on Debian, install libsvm-tools")
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, check=True).stdout


def write_data_file(path, X, y, index_base=1):
    rows = (
        " ".join(f"{index}:{value!r}" for index, value in enumerate(row, index_base) if value)
        for row in to_dense(X).tolist()
    )
    Path(path).write_text("".join(f"{label} {row}\n" for label, row in zip(y, rows, strict=True)))
    return path


def make_dataset(svm_type, class_count=2, row_count=120, seed=0):
    """Return X and y for `svm-train -s svm_type`. The order in which the labels first appear is not sorted."""
    X, _, y_regression = make_noisy_plane(row_count, 3, seed)
    if svm_type in REGRESSION_TYPES:
        return X, y_regression
    scores = X[:, 0] + X[:, 1] + np.random.default_rng(seed + 1).normal(size=row_count) / 2
    class_codes = np.digitize(scores, np.quantile(scores, np.arange(1, class_count) / class_count))
    class_codes[:class_count] = np.arange(class_count)
    return X, np.array([7, -2, 40, 3])[class_codes]


def parse_named_values(text):
    """Return each `name = number` of a program's output, in order."""
    return [(name, float(value)) for name, value in re.findall(r"(\w+) = ([-\d.e]+)", text)]
