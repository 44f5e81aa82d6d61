"""The entry point of the ONNX export. Importing it does not import the optional package onnx."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from gramfit.utils.files import check_writable, write_atomically

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

    from gramfit.estimators.table_model import TableModel


def export_onnx(model: BaseEstimator | TableModel, path: str | os.PathLike[str]) -> None:
    """Write a fitted model, with its scaling and encoding, as an ONNX file.

    The graph's input is `X`, of shape (n_samples, n_features) and type float64. A model of named columns has one
    input for each column instead. Classifiers output `label`, `scores` and, if they are calibrated, `probabilities`.
    Regressors output `prediction`. `OneClassSVM` outputs `label` and `scores`, and `EnclosingBall` outputs `distance`.

    Parameters
    ----------
    model : estimator, TableModel or sklearn.pipeline.Pipeline
        A fitted gramfit model. In a pipeline, it may follow `StandardScaler`, `MinMaxScaler`, `MaxAbsScaler` and
        `RobustScaler` steps.
    path : str or path-like
        The file to write. An existing file is replaced atomically.

    Raises
    ------
    ImportError
        If the extra ``gramfit[onnx]`` is not installed.
    TypeError
        If ONNX cannot represent the model, for example because its kernel is a function.
    ValueError
        If the file would exceed the format's limit of 2 GB.

    See Also
    --------
    save : Write a model in gramfit's own format.
    save_libsvm : Write an SVM in LIBSVM's format.
    """
    if find_spec("onnx") is None:
        raise ImportError("Export to ONNX requires the package onnx. Install it with: pip install 'gramfit[onnx]'")
    from gramfit.serialization.onnx.estimators import serialize_model

    check_writable(Path(path))
    write_atomically(Path(path), serialize_model(model))
