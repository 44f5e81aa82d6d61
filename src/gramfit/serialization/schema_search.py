"""The format-1 records of `AutoSVC` and `AutoSVR`: the selected estimator, its encoder, and the search's scores."""

from typing import Any

import numpy as np

from gramfit.estimators.base import check_estimator_parameters
from gramfit.estimators.nystroem.estimators import NystroemSVC, NystroemSVR
from gramfit.estimators.svm.classification import SVC
from gramfit.estimators.svm.regression import SVR
from gramfit.model_selection.auto import AutoState, AutoSVC, AutoSVR
from gramfit.model_selection.results import ResultEntry, SearchSummary
from gramfit.preprocessing.scaling import TargetTransform
from gramfit.serialization.model_file import read_model, write_model
from gramfit.serialization.schema_encoders import read_encoder, write_encoder
from gramfit.serialization.schema_fields import (
    Arrays,
    Record,
    convert_legacy_value,
    read_array,
    read_kernel,
    require,
    to_json_scalar,
    write_kernel,
)

_MODEL_CLASSES: dict[str, type[AutoSVC] | type[AutoSVR]] = {"AutoSVC": AutoSVC, "AutoSVR": AutoSVR}
_COMMON_PARAMETER_KEYS = (
    "C",
    "cache_size",
    "checkpoint",
    "coef0",
    "cv",
    "degree",
    "gamma",
    "kernel",
    "max_time",
    "n_jobs",
    "param_grid",
    "scale",
    "scoring",
    "search",
    "verbose",
)
_CLASSIFIER_PARAMETER_KEYS = sorted([*_COMMON_PARAMETER_KEYS, "class_weight", "probability"])
_REGRESSOR_PARAMETER_KEYS = sorted([*_COMMON_PARAMETER_KEYS, "epsilon", "intervals"])
# Missing fold scores take memory in `cv_results_` but no space in the file, so a small file could exhaust memory.
_MAX_MISSING_FOLD_SCORES = 10**7


def _write_value(value: Any) -> Any:
    """Convert a parameter to JSON. A dict becomes pairs, because its keys may be labels of any type."""
    if isinstance(value, dict):
        return {"pairs": [[to_json_scalar(key, "a key"), _write_value(item)] for key, item in value.items()]}
    if callable(value):
        return {"kernel": write_kernel(value)}
    if isinstance(value, list | tuple | range | np.ndarray):
        return [_write_value(item) for item in value]
    return to_json_scalar(value, "a parameter")


def _read_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_read_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "kernel" in value:
        return read_kernel(value["kernel"])
    return {key: _read_value(item) for key, item in value["pairs"]}


def _write_parameters(model: AutoSVC | AutoSVR) -> Any:
    keys = _REGRESSOR_PARAMETER_KEYS if isinstance(model, AutoSVR) else _CLASSIFIER_PARAMETER_KEYS
    parameters = {key: getattr(model, key) for key in keys}
    parameters["checkpoint"] = None  # model files are shared, so they contain no local path
    # Splitters and scorers are code, and row indices apply to one dataset only. Prediction needs neither.
    for key in "cv", "scoring":
        if not isinstance(parameters[key], str | int | np.integer):
            parameters[key] = None
    return _write_value(parameters)


def _write_summary(summary: SearchSummary) -> Record:
    return {
        "entries": [
            [_write_value(entry.params), entry.score, list(entry.fold_scores), entry.round_index, entry.train_count]
            for entry in summary.entries
        ],
        "best": summary.best_index,
        "folds": summary.fold_count,
        "reason": summary.reason,
        "linear_score": summary.linear_score,
        "nonlinear_score": summary.nonlinear_score,
    }


def _read_summary(record: Record) -> SearchSummary:
    entries = [
        ResultEntry(_read_value(params), score, fold_scores, round_index, train_count)
        for params, score, fold_scores, round_index, train_count in record["entries"]
    ]
    stored_score_count = sum(len(entry.fold_scores) for entry in entries)
    require(record["folds"] * len(entries) <= _MAX_MISSING_FOLD_SCORES + stored_score_count, "folds")
    return SearchSummary(
        entries=entries,
        best_index=record["best"],
        fold_count=record["folds"],
        reason=record["reason"],
        linear_score=record["linear_score"],
        nonlinear_score=record["nonlinear_score"],
    )


def write_search_model(model: AutoSVC | AutoSVR, arrays: Arrays) -> Record:
    state = model.get_fitted_state()
    check_estimator_parameters(model)
    if isinstance(model, AutoSVR):
        arrays["tuned.shift"] = np.array([state.target_transform.shift], np.float64)
        arrays["tuned.scale"] = np.array([state.target_transform.scale], np.float64)
    return {
        "parameters": _write_parameters(model),
        "width": state.feature_count,
        "encoder": write_encoder(state.encoder, arrays, "tuned.encoder"),
        "estimator": write_model(state.estimator, arrays),
        "search": _write_summary(state.summary),
    }


def read_search_model(record: Record, arrays: Arrays) -> AutoSVC | AutoSVR:
    model_class = _MODEL_CLASSES[record["model"]]
    estimator: Any = read_model(record["estimator"], arrays)
    encoder = read_encoder(record["encoder"], arrays)
    require(type(estimator) in ((SVR, NystroemSVR) if model_class is AutoSVR else (SVC, NystroemSVC)), "estimator")
    require(len(encoder.feature_names) == estimator.n_features_in_, "columns")
    target_transform = TargetTransform()
    if model_class is AutoSVR:
        shift = read_array(arrays, "tuned.shift", 1).item()
        scale = read_array(arrays, "tuned.scale", 1).item()
        target_transform = TargetTransform(shift, scale)
    state = AutoState(
        encoder=encoder,
        estimator=estimator,
        summary=_read_summary(record["search"]),
        target_transform=target_transform,
        feature_count=int(record["width"]),
    )
    parameters = {name: convert_legacy_value(name, value) for name, value in _read_value(record["parameters"]).items()}
    model = model_class.from_fitted_state(state, **parameters)
    check_estimator_parameters(model)
    return model
