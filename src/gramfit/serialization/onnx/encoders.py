"""The inputs of a graph, and their transformation by an encoder or a scikit-learn scaler."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn import preprocessing

from gramfit.preprocessing.column_encoders import CYCLE_DAYS, NumericColumnEncoder, OneHotColumnEncoder
from gramfit.preprocessing.encoders import Encoder, MatrixEncoder, TableEncoder
from gramfit.serialization.onnx.graph import Graph, Tensor
from gramfit.tables.missing_values import EXPORTED_MISSING_TOKENS
from gramfit.tables.table import Column
from gramfit.utils.typing import Floats

_UNSEEN_CATEGORY = "(unseen)"
_DESCRIPTIONS_BY_KIND = {
    "boolean": "1 for true, 0 for false",
    "date": "days since 1970-01-01",
    "time": "a fraction of a day",
}


def add_matrix_input(graph: Graph, model: Any, feature_count: int) -> Tensor:
    """Add the input X, and list the feature names of `model` in its description."""
    names = ", ".join(map(str, getattr(model, "feature_names_in_", ())))
    return graph.add_input("X", np.float64, feature_count, f"rows × features: {names}" if names else "rows × features")


def apply_encoder(graph: Graph, model: Any, encoder: Encoder, X: Tensor | None) -> Tensor:
    """Return the encoded features. If X is None, add the inputs that `model`, the encoder's owner, expects."""
    if isinstance(encoder, MatrixEncoder):
        if X is None:
            X = add_matrix_input(graph, model, len(encoder.means))
        imputed = X.apply_operator("IsNaN").where(encoder.means, X)
        return (imputed - encoder.scaling.shift) / encoder.scaling.scale
    if X is not None:
        raise TypeError("A model of named columns scales them itself. Export it without the preceding pipeline steps.")
    blocks: list[Tensor] = []
    for column_encoder, unseen_features in zip(encoder.column_encoders, _encode_unseen_row(encoder), strict=True):
        if isinstance(column_encoder, NumericColumnEncoder):
            blocks.extend(_encode_numeric_column(graph, column_encoder))
        else:
            blocks.append(_encode_categorical_column(graph, column_encoder, unseen_features))
    return graph.add_node("Concat", *blocks, axis=1)


def _encode_unseen_row(encoder: TableEncoder) -> list[Floats]:
    """Return each column's features for a row in which every category is new."""
    import polars as pl

    cells = {
        column.name: [None if isinstance(column, NumericColumnEncoder) else _UNSEEN_CATEGORY * 2]
        for column in encoder.column_encoders
    }
    features = encoder.encode(pl.DataFrame(cells, schema=dict.fromkeys(cells, pl.String)))
    row = features[0] if isinstance(features, np.ndarray) else features.toarray()[0]
    return np.split(row, np.cumsum([len(column.feature_names) for column in encoder.column_encoders])[:-1])


def _encode_numeric_column(graph: Graph, encoder: NumericColumnEncoder) -> Iterator[Tensor]:
    unit = encoder.format.unit
    description = _DESCRIPTIONS_BY_KIND.get(encoder.format.kind, f"a number in {unit}" if unit else "a number")
    values = graph.add_input(encoder.name, np.float64, None, f"{description}; NaN if missing").expand_dims(1)
    is_missing = values.apply_operator("IsNaN").apply_operator("Or", values.apply_operator("IsInf"))
    for code in encoder.format.missing_codes:
        is_missing = is_missing.apply_operator("Or", abs(values - float(code)).apply_operator("LessOrEqual", 0.0))
    if encoder.has_value_feature:
        imputed = is_missing.where(encoder.mean, values)
        yield imputed if encoder.scale is None else (imputed - encoder.mean) / encoder.scale
    for cycle in encoder.cycles:
        angle = values.apply_operator("Mod", CYCLE_DAYS[cycle], fmod=1) * (2 * math.pi / CYCLE_DAYS[cycle])
        for phase in 0.0, math.pi / 2:  # every runtime has a float64 sine, but some lack the cosine
            yield is_missing.where(0.0, (angle + phase).apply_operator("Sin"))
    if encoder.has_missing_indicator:
        yield is_missing.cast_to_float()


def _encode_categorical_column(graph: Graph, encoder: OneHotColumnEncoder, unseen_features: Floats) -> Tensor:
    """ONNX compares strings bytewise, so it cannot distinguish a new category from a new spelling. Both are errors."""
    import polars as pl

    unseen_code = len(encoder.labels)
    reserved_tokens = [*EXPORTED_MISSING_TOKENS, *encoder.format.missing_tokens, _UNSEEN_CATEGORY]
    case_conversions = (str, str.lower, str.upper, str.capitalize, str.title)
    spellings = [convert_case(label) for convert_case in case_conversions for label in encoder.labels]
    texts = list(dict.fromkeys([*spellings, *reserved_tokens]))
    text_codes = encoder.extract_values(Column(encoder.name, pl.Series(texts), format=encoder.format)).tolist()
    code_by_text = {
        text: code if code >= 0 else unseen_code
        for text, code in zip(texts, text_codes, strict=True)
        if code >= 0 or text in reserved_tokens
    }
    values = graph.add_input(encoder.name, object, None, f"a category as spelled in training, or {_UNSEEN_CATEGORY}")
    codes = values.apply_operator(
        "LabelEncoder",
        domain="ai.onnx.ml",
        keys_strings=list(code_by_text),
        values_int64s=list(code_by_text.values()),
        default_int64=unseen_code + 1,
    )
    # The default code is out of range for this identity lookup, and the runtime's error quotes the node's name.
    message = f"column {encoder.name!r} has an unknown text. Spell it as in training, or pass {_UNSEEN_CATEGORY}"
    codes = graph.add_node("Gather", np.arange(unseen_code + 1), codes, name=message).expand_dims(1)
    first_code = 1 if encoder.drop_first else 0
    one_hot = codes.apply_operator("Equal", np.arange(first_code, unseen_code)).cast_to_float()
    return codes.apply_operator("Equal", unseen_code).where(unseen_features, one_hot)


def _shift_and_scale(X: Tensor, shift: Floats | None, scale: Floats | None) -> Tensor:
    if shift is not None:
        X -= shift.astype(float)
    return X if scale is None else X / scale.astype(float)


def apply_scaler(scaler: Any, X: Tensor) -> Tensor:
    """Return X after one of scikit-learn's scalers. Raise TypeError for any other pipeline step."""
    match scaler:
        case preprocessing.StandardScaler():
            return _shift_and_scale(X, scaler.mean_ if scaler.with_mean else None, scaler.scale_)
        case preprocessing.RobustScaler():
            return _shift_and_scale(X, scaler.center_, scaler.scale_)
        case preprocessing.MinMaxScaler():
            X = X * scaler.scale_.astype(float) + scaler.min_.astype(float)
            return X.apply_operator("Clip", *map(float, scaler.feature_range)) if scaler.clip else X
        case preprocessing.MaxAbsScaler():
            X = _shift_and_scale(X, None, scaler.scale_)
            return X.apply_operator("Clip", -1.0, 1.0) if scaler.clip else X
    raise TypeError(
        f"The pipeline step {type(scaler).__name__} cannot be exported. Expected StandardScaler, MinMaxScaler, "
        "MaxAbsScaler or RobustScaler. Export the last step alone, or use AutoSVC or AutoSVR."
    )
