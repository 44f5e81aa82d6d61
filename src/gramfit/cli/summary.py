"""Results as labeled summary lines, and as records for JSON."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from gramfit.cli.console import SummaryLine, add_flag_advice
from gramfit.estimators.base import BaseKernelEstimator
from gramfit.estimators.kernel_ridge import KernelRidge
from gramfit.estimators.linear_model.estimator import LinearNeuron
from gramfit.preprocessing.encoders import TableEncoder
from gramfit.preprocessing.target import ClassificationTarget
from gramfit.solvers.certificate import ApproximateCertificate
from gramfit.tables.table import IndexedTable, Table
from gramfit.utils.formatting import format_count, format_number, format_quoted_list, quote_text

if TYPE_CHECKING:
    from gramfit.assess.cross_validation import Errors
    from gramfit.metrics import Error, Interval
    from gramfit.preprocessing.dataset import Dataset
    from gramfit.preprocessing.encoders import Encoder
    from gramfit.workflow.training import TrainingResult

_MAX_EQUATION_TERMS = 200
_KERNEL_PARAMETER_NAMES = {
    "linear": (),
    "precomputed": (),
    "poly": ("gamma", "degree", "coef0"),
    "sigmoid": ("gamma", "coef0"),
}


def create_labeled_lines(label: str, texts: Iterable[str]) -> list[SummaryLine]:
    """Return one line for each text, with `label` on the first."""
    return [SummaryLine(label if index == 0 else "", text) for index, text in enumerate(texts)]


def describe_table_width(table: Table) -> str:
    if isinstance(table, IndexedTable):
        return format_count(table.matrix.shape[1] - table.index_base, "feature")
    return format_count(len(table.columns), "column")


def format_notes(dataset: Dataset) -> list[str]:
    return [add_flag_advice(note.message) for note in dataset.notes]


def summarize_dataset(
    dataset: Dataset,
    row_count: int,
    width_description: str,
    *,
    is_task_inferred: bool,
    classes: ClassificationTarget | None = None,
) -> list[SummaryLine]:
    """`classes` are those of the whole table, if `dataset` is a sample of it."""
    task = f"{dataset.task} of {quote_text(dataset.target.name)}"
    if dataset.task == ClassificationTarget.task:
        task += f" into {format_quoted_list((classes or ClassificationTarget.fit(dataset.target)).labels)}"
    if is_task_inferred:
        task += " (inferred; --task overrides)"
    size = f"{dataset.features.source}: {format_count(row_count, 'row')}, {width_description}"
    return [*create_labeled_lines("Data", [size, *format_notes(dataset)]), SummaryLine("Task", task)]


def summarize_streaming(reason: str) -> list[SummaryLine]:
    limitations = "There is then no exact kernel machine, report or leave-one-out error."
    return create_labeled_lines("Streamed", [f"{reason}, so it is read in chunks.", limitations])


def summarize_encoder(encoder: Encoder) -> list[SummaryLine]:
    features = f"{len(encoder.feature_names):,}"
    if isinstance(encoder, TableEncoder):
        features += f" from {format_quoted_list(encoder.column_names)}"
    return create_labeled_lines("Features", [features, *encoder.decisions])


def _format_error(error: Error) -> str:
    if error.rmse is None:
        return f"accuracy {error.score:.4f}, error {error.error:.2%}"
    r_squared = "undefined" if error.score is None else f"{error.score:z.4f}"
    return f"R² {r_squared}, RMSE {format_number(error.rmse)}, ½·MSE {format_number(error.error)}"


def _get_generalization_error(errors: Errors) -> Interval:
    """Return the interval of the error rate or, for regression, of the RMSE."""
    interval = errors.generalisation
    if errors.classifying:
        return interval
    value, low, high = (math.sqrt(2 * half_mse) for half_mse in (interval.value, interval.low, interval.high))
    return replace(interval, value=value, low=low, high=high)


def summarize_test_errors(errors: Errors) -> list[SummaryLine]:
    interval = _get_generalization_error(errors)
    if errors.classifying:
        estimate = f"error {interval.value:.2%}, from {interval.low:.2%} to {interval.high:.2%}"
    else:
        value, low, high = map(format_number, (interval.value, interval.low, interval.high))
        estimate = f"RMSE {value}, from {low} to {high}"
    return [
        SummaryLine("Test", f"{_format_error(errors.test)} on {format_count(errors.test.rows, 'row')}"),
        SummaryLine("Generalisation", f"{estimate} with {100 * interval.level:g}% confidence"),
        SummaryLine("Baseline", f"{_format_error(errors.baseline)}. {errors.verdict}"),
    ]


def _summarize_errors(errors: Errors) -> list[SummaryLine]:
    training = f"{_format_error(errors.training)} on {format_count(errors.training.rows, 'row')}"
    return [SummaryLine("Training", training), *summarize_test_errors(errors)]


def get_hyperparameters(estimator: Any) -> dict[str, Any]:
    """Return the hyperparameters that determine the fitted model, with `gamma` and `alpha` as they were resolved."""
    if isinstance(estimator, LinearNeuron):
        return {"alpha": estimator.alpha_}
    parameters = estimator.get_params(deep=False)
    parameters["gamma"] = estimator.gamma_
    if isinstance(estimator, KernelRidge):
        parameters["alpha"] = estimator.alpha_
    kernel = parameters["kernel"]
    names = ["C", "nu", "epsilon", "alpha", "n_components"]
    if isinstance(kernel, str):
        names += _KERNEL_PARAMETER_NAMES.get(kernel, ("gamma",))
    return {"kernel": str(kernel)} | {name: parameters[name] for name in names if parameters.get(name) is not None}


def count_support_vectors(estimator: object) -> int | None:
    """Return None for a linear or Nyström model, which has none."""
    if not isinstance(estimator, BaseKernelEstimator):
        return None
    support_indices = estimator.get_fitted_state().support_indices
    return None if support_indices is None else len(support_indices)


def summarize_estimator(estimator: Any, equation: str | None) -> Iterator[SummaryLine]:
    assignments = [
        f"{name}={value if isinstance(value, str) else format(value, '.4g')}"
        for name, value in get_hyperparameters(estimator).items()
    ]
    description = f"{type(estimator).__name__} with {', '.join(assignments)}"
    support_vector_count = count_support_vectors(estimator)
    if support_vector_count is not None:
        description += f": {format_count(support_vector_count, 'support vector')}"
    yield SummaryLine("Model", description)

    certificate = estimator.certificate_
    if isinstance(certificate, ApproximateCertificate):
        landmarks = format_count(certificate.basis, "landmark")
        yield SummaryLine("Approximate", f"The best model on a basis of {landmarks}, which an exact one may beat.")
    if equation and estimator.n_features_in_ <= _MAX_EQUATION_TERMS:
        yield SummaryLine("Equation", equation)
    status = "converged" if certificate.converged else f"NOT converged ({certificate.reason})"
    objectives = f"primal {certificate.primal:.7g}, dual {certificate.dual:.7g}"
    yield SummaryLine("Certificate", f"{status}: violation {certificate.violation:.2g}, {objectives}")


def summarize_training(result: TrainingResult) -> list[SummaryLine]:
    model = result.model
    lines = [
        *summarize_encoder(model.encoder),
        SummaryLine("Choice", add_flag_advice(result.selection.reason)),
        *summarize_estimator(model.estimator, model.equation()),
    ]
    if result.errors is not None:
        lines += [SummaryLine("Held out", result.errors.method), *_summarize_errors(result.errors)]
    return lines + [SummaryLine("Caution", add_flag_advice(caution)) for caution in result.cautions]


def describe_provenance(result: TrainingResult) -> list[str]:
    """Return the sentences for `TableModel.about`. They name no path, as model files are shared."""
    error_lines = [] if result.errors is None else _summarize_errors(result.errors)
    return [
        f"Fitted on {format_count(result.row_count, 'row')}{', streamed' if result.streaming else ''}.",
        add_flag_advice(result.selection.reason),
        *(f"{line.label}: {line.text}" for line in error_lines),
        *map(add_flag_advice, result.cautions),
    ]


def _create_error_record(prefix: str, error: Error | None, *, with_row_count: bool = True) -> dict[str, Any]:
    """The "error" is the fraction of misclassified rows, or the root mean squared error."""
    record: dict[str, Any] = {"rows": 0, "score": None, "error": None}
    if error is not None:
        record = {"rows": error.rows, "score": error.score, "error": error.error if error.rmse is None else error.rmse}
    if not with_row_count:
        del record["rows"]
    return {f"{prefix}_{key}": value for key, value in record.items()}


def create_score_record(errors: Errors | None, task: str, *, with_training: bool = True) -> dict[str, Any]:
    record: dict[str, Any] = {"metric": "accuracy" if task == ClassificationTarget.task else "r2"}
    if with_training:
        record |= _create_error_record("train", errors.training if errors else None)
    record |= _create_error_record("test", errors.test if errors else None)
    record |= _create_error_record("baseline", errors.baseline if errors else None, with_row_count=False)
    record["generalisation_error"] = asdict(_get_generalization_error(errors)) if errors else None
    record["beats_baseline"] = errors.beats_baseline if errors else None
    return record


def create_training_record(result: TrainingResult, file_row_count: int, streaming_reason: str | None) -> dict[str, Any]:
    model = result.model
    estimator = model.estimator
    record = {
        "rows": file_row_count,
        "rows_used": result.row_count,
        "streamed": {"reason": streaming_reason, "passes": result.streaming.pass_count} if result.streaming else None,
        "columns": model.encoder.column_names if isinstance(model.encoder, TableEncoder) else None,
        "features": estimator.n_features_in_,
        "task": result.dataset.task,
        "target": model.target.name,
        "notes": format_notes(result.dataset),
        "decisions": model.encoder.decisions,
        "cautions": list(map(add_flag_advice, result.cautions)),
        "estimator": type(estimator).__name__,
        "settings": get_hyperparameters(estimator),
        "approximate": model.is_approximate,
        "reason": add_flag_advice(result.selection.reason),
        "held_out": result.errors.method if result.errors else None,
        **create_score_record(result.errors, result.dataset.task),
        "support_vectors": count_support_vectors(estimator),
        "equation": model.equation(),
        "certificate": asdict(model.certificate_),
    }
    if isinstance(estimator, LinearNeuron):
        feature_names = model.encoder.feature_names
        uniqueness = estimator.uniqueness(feature_names)
        record["intercept"] = estimator.intercept_
        record["weights"] = dict(zip(feature_names, estimator.coef_, strict=True))
        record["unique"] = bool(uniqueness)
        record["uniqueness"] = str(uniqueness)
    return record
