"""The commands that use a saved model: predict, evaluate, inspect and export."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import polars as pl
from sklearn.base import is_classifier

from gramfit.backends.registry import get_backend
from gramfit.cli import summary
from gramfit.cli.console import (
    SummaryLine,
    add_flag_advice,
    print_json,
    print_message,
    print_paragraph,
    print_summary,
    show_progress,
)
from gramfit.cli.files import check_output_paths, create_table_reader, write_csv_output
from gramfit.cli.options import FormatOptions
from gramfit.estimators.linear_model.estimator import LinearNeuron
from gramfit.estimators.svm.one_class import EnclosingBall, OneClassSVM
from gramfit.estimators.table_model import TableModel, unwrap_estimator
from gramfit.io.csv import format_csv
from gramfit.preprocessing.dataset import create_label_table, select_columns
from gramfit.preprocessing.target import ClassificationTarget, Target
from gramfit.serialization.model_file import load
from gramfit.solvers.certificate import ApproximateCertificate
from gramfit.tables.table import Column, IndexedTable, Table
from gramfit.utils.formatting import format_count, format_quoted_list, quote_text
from gramfit.workflow.prediction import (
    PredictionRequest,
    Predictions,
    TablePredictor,
    evaluate_model,
    get_column_names,
    get_expected_header_names,
    get_inner_encoder,
)

_MAX_LISTED_COLUMNS = 200
_MAX_LISTED_LABELS = 50


@dataclass(frozen=True)
class PredictionInputs:
    model_path: Path
    data_path: Path
    format_options: FormatOptions
    n_jobs: int | None
    device: str
    ignore_extra_features: bool
    target_name: str | None = None


def _create_predictor(inputs: PredictionInputs, request: PredictionRequest) -> TablePredictor:
    get_backend(inputs.device)  # raises before any file is read
    saved_model = load(inputs.model_path)
    return TablePredictor(
        saved_model,
        create_table_reader(inputs.data_path, inputs.format_options, get_expected_header_names(saved_model)),
        request,
        target_name=inputs.target_name,
        ignore_extra_features=inputs.ignore_extra_features,
        n_jobs=inputs.n_jobs,
        device=inputs.device,
    )


def _print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print_message(f"note: {add_flag_advice(note)}")


def _create_output_columns(target: Target, predictions: Predictions) -> Iterator[tuple[str, pl.Series]]:
    if isinstance(target, ClassificationTarget):
        yield target.name, pl.Series(target.labels).gather(predictions.values)
        if predictions.probabilities is not None:
            for label, probabilities in zip(target.labels, predictions.probabilities.T, strict=True):
                yield f"P({label})", pl.Series(probabilities)
        return
    row_count = len(predictions.values)
    values = predictions.values.reshape(row_count, -1)
    for target_index, target_values in enumerate(values.T):
        name = target.name if values.shape[1] == 1 else f"{target.name} {target_index + 1}"
        yield name, pl.Series(target_values)
        if predictions.interval_bounds is not None:
            lower, upper = predictions.interval_bounds.reshape(row_count, -1, 2)[:, target_index].T
            yield f"{name} low", pl.Series(lower)
            yield f"{name} high", pl.Series(upper)


def _select_copied_columns(table: Table, names: Sequence[str]) -> list[Column]:
    if not names:
        return []
    if isinstance(table, IndexedTable):
        table = create_label_table(table)
    return select_columns(table, names, "which --keep names")


def run_predict(
    inputs: PredictionInputs,
    output_path: Path | None,
    copied_names: Sequence[str],
    interval_level: float | None,
    *,
    with_probabilities: bool,
) -> None:
    check_output_paths([output_path], [inputs.model_path, inputs.data_path])
    predictor = _create_predictor(inputs, PredictionRequest(with_probabilities, interval_level))

    def generate_csv_chunks() -> Iterator[bytes]:
        include_header = True
        for table in predictor.iterate_tables():
            copied_columns = _select_copied_columns(table, copied_names)
            for row_slice, predictions in predictor.predict_batches(table):
                columns = [(column.name, column.cells[row_slice]) for column in copied_columns]
                columns += _create_output_columns(predictor.model.target, predictions)
                yield format_csv(columns, include_header=include_header)
                include_header = False

    with show_progress():
        write_csv_output(generate_csv_chunks(), output_path)
    _print_notes(predictor.create_notes())


def run_evaluate(inputs: PredictionInputs, *, as_json: bool) -> None:
    predictor = _create_predictor(inputs, PredictionRequest())
    with show_progress():
        errors, notes = evaluate_model(predictor)
    _print_notes(notes)
    target = predictor.model.target
    row_count = errors.test.rows
    if as_json:
        scores = summary.create_score_record(errors, target.task, with_training=False)
        print_json({"rows": row_count, "task": target.task, "target": target.name, **scores})
    else:
        data_line = SummaryLine("Data", f"{predictor.reader.source}: {format_count(row_count, 'row')}")
        print_summary([data_line, *summary.summarize_test_errors(errors)])


def _create_model_record(model: Any, estimator: Any) -> dict[str, Any]:
    """`estimator` is the innermost estimator of the saved `model`."""
    if isinstance(model, TableModel):
        target_name = model.target.name
        labels = model.target.labels if isinstance(model.target, ClassificationTarget) else None
        equation = model.equation()
        about = list(model.about)
    else:
        target_name = None
        labels = model.classes_ if is_classifier(model) else None
        equation = model.equation() if isinstance(model, LinearNeuron) else None
        about = [] if model is estimator else [model.reason_]  # the only other wrappers are AutoSVC and AutoSVR
    encoder = get_inner_encoder(model)
    return {
        "estimator": type(estimator if isinstance(model, TableModel) else model).__name__,
        "target": target_name,
        "labels": labels,
        "columns": get_column_names(model) or None,
        "features": estimator.n_features_in_,
        "decisions": [] if encoder is None else encoder.decisions,
        "settings": summary.get_hyperparameters(estimator),
        "approximate": isinstance(estimator.certificate_, ApproximateCertificate),
        "support_vectors": summary.count_support_vectors(estimator),
        "equation": equation,
        "about": about,
        "certificate": asdict(estimator.certificate_),
    }


def _summarize_model(record: dict[str, Any], estimator: Any) -> list[SummaryLine]:
    if record["labels"] is not None:
        output = f"one of {format_quoted_list(record['labels'], _MAX_LISTED_LABELS)}"
    elif isinstance(estimator, OneClassSVM | EnclosingBall):
        output = "how unusual a row is"
    else:
        output = "a quantity"
    if record["target"]:
        output = f"{quote_text(record['target'])}, {output}"
    features = f"{record['features']:,}"
    if record["columns"]:
        features += f" from {format_quoted_list(record['columns'], _MAX_LISTED_COLUMNS)}"
    else:
        features += ", in their training order"
    return [
        SummaryLine("Predicts", output),
        *summary.create_labeled_lines("Features", [features, *record["decisions"]]),
        *summary.summarize_estimator(estimator, record["equation"]),
        *summary.create_labeled_lines("History", record["about"]),
    ]


def run_inspect(model_path: Path, *, as_json: bool) -> None:
    model = load(model_path)
    estimator = unwrap_estimator(model).estimator
    record = _create_model_record(model, estimator)
    if as_json:
        print_json(record)
        return
    print_summary(_summarize_model(record, estimator))
    if isinstance(estimator, LinearNeuron) and not estimator.positive:
        if isinstance(model, TableModel):
            print_paragraph(str(estimator.summary(model.encoder.feature_names, model.target.name)))
        else:
            print_paragraph(str(estimator.summary()))


def run_export(model_path: Path, output_path: Path) -> None:
    check_output_paths([output_path], [model_path])
    model: Any = load(model_path)  # each exporter checks the type
    try:
        if output_path.suffix.lower() == ".onnx":
            from gramfit.serialization.onnx.export import export_onnx

            export_onnx(model, output_path)
        else:
            from gramfit.serialization.libsvm.conversion import save_libsvm

            save_libsvm(model, output_path)
    except (TypeError, ImportError) as error:  # the format cannot hold this model, or its package is not installed
        raise ValueError(add_flag_advice(error)) from None
