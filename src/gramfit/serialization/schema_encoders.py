"""The format-1 records of encoders, of targets, and of `TableModel`."""

import math
from typing import Any

import numpy as np

from gramfit.estimators.table_model import TableModel
from gramfit.preprocessing.column_encoders import CYCLE_DAYS, ColumnEncoder, NumericColumnEncoder, OneHotColumnEncoder
from gramfit.preprocessing.encoders import Encoder, MatrixEncoder
from gramfit.preprocessing.scaling import Scaling, TargetTransform
from gramfit.preprocessing.target import ClassificationTarget, RegressionTarget, Target
from gramfit.serialization.model_file import read_model, write_model
from gramfit.serialization.schema_fields import Arrays, Record, read_array, read_strings, require
from gramfit.tables.table import ColumnFormat


def _read_finite_number(value: Any, lower_bound: float = -math.inf) -> float:
    require(lower_bound < float(value) < math.inf, "number")
    return float(value)


def _write_column(name: str, column_format: ColumnFormat) -> Record:
    return {
        "name": name,
        "style": {
            "kind": column_format.kind,
            "decimal": column_format.decimal_separator,
            "thousands": column_format.thousands_separator,
            "order": column_format.date_order,
            "unit": column_format.unit,
            "missing": list(column_format.missing_tokens),
            "codes": list(column_format.missing_codes),
        },
    }


def _read_column(record: Record) -> tuple[str, ColumnFormat]:
    style = record["style"]
    require(isinstance(record["name"], str) and isinstance(style["unit"], str), "column name or unit")
    require(style["kind"] in ("", "number", "boolean", "date", "time", "text"), "column type")
    require(style["order"] in ("", "dmy", "mdy"), "date order")
    require(style["decimal"] in ("", ".", ",") and style["thousands"] in ("", ".", ","), "number format")
    column_format = ColumnFormat(
        kind=style["kind"],
        decimal_separator=style["decimal"],
        thousands_separator=style["thousands"],
        date_order=style["order"],
        unit=style["unit"],
        missing_tokens=tuple(read_strings(style["missing"])),
        missing_codes=tuple(map(_read_finite_number, style["codes"])),
    )
    return record["name"], column_format


def _write_column_encoder(encoder: ColumnEncoder) -> Record:
    record = _write_column(encoder.name, encoder.format)
    if isinstance(encoder, OneHotColumnEncoder):
        return record | {
            "labels": list(encoder.labels),
            "shares": list(encoder.frequencies),
            "baseline": encoder.drop_first,
        }
    return record | {
        "mean": encoder.mean,
        "scale": encoder.scale,
        "valued": encoder.has_value_feature,
        "flagged": encoder.has_missing_indicator,
        "cycles": list(encoder.cycles),
    }


def _read_column_encoder(record: Record) -> ColumnEncoder:
    name, column_format = _read_column(record)
    require((column_format.kind == "text") == ("labels" in record), "column")
    if "labels" in record:
        labels = read_strings(record["labels"])
        frequencies = list(map(_read_finite_number, record["shares"]))
        require(len(labels) == len(frequencies), "categories")
        return OneHotColumnEncoder(name, column_format, labels, frequencies, drop_first=bool(record["baseline"]))
    cycles = tuple(record["cycles"])
    require(set(cycles) <= CYCLE_DAYS.keys(), "cycles")
    return NumericColumnEncoder(
        name,
        column_format,
        mean=_read_finite_number(record["mean"]),
        scale=None if record["scale"] is None else _read_finite_number(record["scale"], lower_bound=0),
        has_value_feature=bool(record["valued"]),
        has_missing_indicator=bool(record["flagged"]),
        cycles=cycles,
    )


def write_encoder(encoder: Encoder, arrays: Arrays, prefix: str) -> Record:
    """Return the encoder's record, and add its arrays to `arrays` under names that start with `prefix`."""
    if isinstance(encoder, MatrixEncoder):
        arrays[f"{prefix}.shift"] = encoder.scaling.shift
        arrays[f"{prefix}.scale"] = encoder.scaling.scale
        arrays[f"{prefix}.means"] = encoder.means
        return {
            "arrays": prefix,
            "base": encoder.index_base,
            "dense": encoder.is_dense,
            "decisions": list(encoder.decisions),
        }
    return {
        "features": list(map(_write_column_encoder, encoder.column_encoders)),
        "decisions": list(encoder.decisions),
        "inputs": list(encoder.input_names),
    }


def read_encoder(record: Record, arrays: Arrays) -> Encoder:
    decisions = read_strings(record["decisions"])
    if "features" in record:
        from gramfit.preprocessing.encoders import TableEncoder

        column_encoders = list(map(_read_column_encoder, record["features"]))
        return TableEncoder(column_encoders, decisions, read_strings(record["inputs"]))
    prefix = record["arrays"]
    feature_count = len(arrays[f"{prefix}.means"])
    scaling = Scaling(
        shift=read_array(arrays, f"{prefix}.shift", feature_count),
        scale=read_array(arrays, f"{prefix}.scale", feature_count),
    )
    require((scaling.scale > 0).all(), "scale")
    require(record["base"] in (0, 1), "index base")
    means = read_array(arrays, f"{prefix}.means", feature_count)
    return MatrixEncoder(int(record["base"]), bool(record["dense"]), scaling, means, decisions)


def _write_target(target: Target) -> Record:
    record = _write_column(target.name, target.format)
    if isinstance(target, ClassificationTarget):
        return record | {"labels": list(target.labels)}
    return record | {"shift": target.transform.shift, "scale": target.transform.scale}


def _read_target(record: Record) -> Target:
    name, column_format = _read_column(record)
    if "labels" in record:
        return ClassificationTarget(name, column_format, read_strings(record["labels"]))
    shift = _read_finite_number(record["shift"])
    scale = _read_finite_number(record["scale"], lower_bound=0)
    return RegressionTarget(name, column_format, TargetTransform(shift, scale))


def write_table_model(model: TableModel, arrays: Arrays) -> Record:
    return {
        "estimator": write_model(model.estimator, arrays),
        "encoder": write_encoder(model.encoder, arrays, "table"),
        "target": _write_target(model.target),
        "unnamed": model.unnamed,
        "about": list(model.about),
    }


def read_table_model(record: Record, arrays: Arrays) -> TableModel:
    estimator = read_model(record["estimator"], arrays)
    encoder = read_encoder(record["encoder"], arrays)
    require(len(encoder.feature_names) == estimator.n_features_in_, "columns")
    target = _read_target(record["target"])
    if isinstance(target, ClassificationTarget):
        require(np.array_equal(estimator.classes_, np.arange(len(target.labels))), "labels")
    return TableModel(encoder, target, estimator, int(record["unnamed"]), read_strings(record["about"]))
