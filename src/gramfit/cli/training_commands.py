"""The commands that learn from a table: fit and curve."""

import shlex
import sys
import warnings
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, cast

from gramfit.backends.registry import get_backend
from gramfit.cli import summary
from gramfit.cli.console import FLAG_ADVICE, SummaryLine, print_json, print_paragraph, print_summary, show_progress
from gramfit.cli.files import MODEL_SUFFIX, check_output_paths, create_table_reader
from gramfit.cli.options import ColumnOptions, FormatOptions, ModelOptions
from gramfit.estimators.linear_model.estimator import LinearNeuron
from gramfit.estimators.linear_model.rational import exact_steps
from gramfit.exceptions import InvalidCellsWarning
from gramfit.io.decoding import STANDARD_INPUT
from gramfit.io.reader import TableReader
from gramfit.model_selection.nystroem_search import DEFAULT_LANDMARK_COUNT, has_epsilon_loss
from gramfit.preprocessing.dataset import Dataset, create_dataset
from gramfit.preprocessing.scaling import KERNEL_POLICY, LINEAR_POLICY
from gramfit.preprocessing.target import ClassificationTarget, RegressionTarget
from gramfit.serialization.model_file import save
from gramfit.tables.table import Table
from gramfit.utils.files import write_atomically
from gramfit.utils.formatting import format_count, quote_text
from gramfit.utils.resources import describe_memory_shortage
from gramfit.workflow.selection import ModelFamily, TrainingConfig, fit_dataset_encoder
from gramfit.workflow.streaming import OversizedTable, load_table_if_it_fits, scan_table, train_and_evaluate_streamed
from gramfit.workflow.training import TrainingResult, compute_tuned_learning_curve, train_and_evaluate

_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz")


@dataclass(frozen=True)
class FitOutputs:
    model_path: Path | None
    report_path: Path | None
    with_steps: bool
    as_json: bool


def _parse_number(text: str, flag: str, expected: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{flag} has {quote_text(text)}. Pass {expected}.") from None


def _parse_alpha(text: str | None) -> float | Literal["loo"] | None:
    if text is None:
        return None
    return "loo" if text == "loo" else _parse_number(text, "--alpha", "a number, or loo")


def create_training_config(
    column_options: ColumnOptions,
    model_options: ModelOptions,
    calibrate: bool = True,
    max_time: float | None = None,
    checkpoint: Path | None = None,
) -> TrainingConfig:
    """Convert the options, and raise if the device is not available."""
    get_backend(model_options.device)
    alpha = _parse_alpha(model_options.alpha)
    model_family = cast(ModelFamily, model_options.model.value)
    if model_options.basis:
        if model_family not in ("auto", "nystroem"):
            raise ValueError(f"--basis applies to a Nyström model only. Omit it, or omit --model {model_family}.")
        model_family = "nystroem"
    parameters = {
        "C": model_options.c,
        "gamma": model_options.gamma,
        "degree": model_options.degree,
        "coef0": model_options.coef0,
        "epsilon": model_options.epsilon,
        "kernel": None if model_options.kernel is None else model_options.kernel.value,
    }
    return TrainingConfig(
        model_family=model_family,
        fixed_parameters={name: value for name, value in parameters.items() if value is not None},
        alpha=alpha,
        time_ordered=column_options.ordered,
        calibrate=calibrate,
        max_time=max_time,
        n_jobs=model_options.jobs,
        checkpoint=checkpoint,
        n_components=model_options.basis or DEFAULT_LANDMARK_COUNT,
        device=model_options.device,
    )


def _check_options_for_task(config: TrainingConfig, task: str) -> None:
    """Raise if an option does not apply to `task`, which is known only once the table has been read."""
    is_classification = task == ClassificationTarget.task
    fixed_names = set(config.fixed_parameters)
    if config.alpha is not None and config.model_family == "nystroem":
        is_positive = config.alpha != "loo" and config.alpha > 0
        if is_classification or not is_positive or has_epsilon_loss(config.fixed_parameters):
            raise ValueError(
                "With a Nyström model, --alpha is a number above 0, for regression without -C and --epsilon. "
                "Omit it to have it tuned."
            )
        return
    if is_classification and "epsilon" in fixed_names:
        raise ValueError("--epsilon is for regression only. Omit it, or pass --task regression.")
    if config.alpha is not None and (is_classification or config.model_family != "linear"):
        raise ValueError("--alpha is the linear neuron's penalty. Use it with --model linear, for regression.")
    unused_names = fixed_names - {"C"} if is_classification else fixed_names
    if config.model_family == "linear" and unused_names:
        name = min(unused_names)
        flag = "-C" if name == "C" else f"--{name}"
        raise ValueError(f"{flag} is a kernel machine's hyperparameter. Omit it, or omit --model linear.")


def _create_dataset(options: ColumnOptions, config: TrainingConfig, table: Table) -> Dataset:
    return create_dataset(
        table,
        target=options.target,
        task=None if options.task is None else options.task.value,
        features=options.features or (),
        drop=options.drop or (),
        group=options.group,
        prefer_regression=config.model_family == "linear" or "epsilon" in config.fixed_parameters,
    )


def _create_reader(data_path: Path, column_options: ColumnOptions, format_options: FormatOptions) -> TableReader:
    return create_table_reader(data_path, format_options, [column_options.target] if column_options.target else [])


def _get_default_model_path(data_path: Path) -> Path:
    if data_path == STANDARD_INPUT:
        stem = "model"
    elif data_path.is_dir():
        stem = data_path.resolve().name
    elif data_path.suffix.lower() in _COMPRESSION_SUFFIXES:
        stem = Path(data_path.stem).stem
    else:
        stem = data_path.stem
    return Path(stem + MODEL_SUFFIX)


def _find_streaming_conflict(
    reader: TableReader, options: ColumnOptions, config: TrainingConfig, outputs: FitOutputs
) -> str | None:
    """Return why this command cannot be streamed, or None if it can."""
    if not reader.is_rereadable:
        return "A pipe cannot be streamed, as a fit reads it several times. Save it as a file."
    if config.model_family == "svm":
        return "An exact machine needs all rows at once. Pass --model nystroem or --model linear."
    if outputs.report_path is not None:
        return "A streamed fit has no --report. Omit it, or make one from a sample of the rows."
    if outputs.with_steps:
        return "A streamed fit has no --steps. Omit it."
    if config.alpha == "loo":
        return "A streamed fit has no --alpha loo. Pass a number."
    if options.ordered and options.group:
        return "A streamed fit takes --ordered or --group, not both."
    return None


def _format_exact_steps(dataset: Dataset, config: TrainingConfig) -> str:
    if config.model_family != "linear" or dataset.task != RegressionTarget.task or config.alpha:
        raise ValueError(
            "--steps shows ordinary least squares. Use it with --model linear, for regression, without --alpha."
        )
    encoder = fit_dataset_encoder(dataset, LINEAR_POLICY)
    return str(exact_steps(encoder.encode(dataset.features), dataset.target.numbers, names=encoder.feature_names))


def _format_linear_statistics(result: TrainingResult) -> str | None:
    model = result.model
    if not isinstance(model.estimator, LinearNeuron):
        return None
    feature_names = model.encoder.feature_names
    if result.streaming:
        return str(model.estimator.summary(feature_names, model.target.name))
    X = model.encode(result.dataset.features)
    return str(model.estimator.summary(feature_names, model.target.name, X=X, y=result.y))


def _get_command_line() -> str:
    return shlex.join(["gramfit", *sys.argv[1:]])


class _FitRun(NamedTuple):
    result: TrainingResult
    file_row_count: int
    steps_text: str | None = None
    streaming_reason: str | None = None


def _train_in_memory(table: Table, options: ColumnOptions, config: TrainingConfig, outputs: FitOutputs) -> _FitRun:
    dataset = _create_dataset(options, config, table)
    steps_text = _format_exact_steps(dataset, config) if outputs.with_steps else None
    if not outputs.as_json:
        width = summary.describe_table_width(table)
        print_summary(summary.summarize_dataset(dataset, len(table), width, is_task_inferred=options.task is None))
    _check_options_for_task(config, dataset.task)
    return _FitRun(train_and_evaluate(dataset, config, _get_command_line()), len(table), steps_text)


def _train_streamed(
    reader: TableReader, reason: str, options: ColumnOptions, config: TrainingConfig, outputs: FitOutputs
) -> _FitRun:
    conflict = _find_streaming_conflict(reader, options, config, outputs)
    if conflict is not None:
        raise ValueError(f"{reason}. {conflict}")
    table = scan_table(reader, partial(_create_dataset, options, config), options.group, config)
    if not outputs.as_json:
        width = format_count(table.column_count, "column")
        dataset_lines = summary.summarize_dataset(
            table.sample, reader.row_count, width, is_task_inferred=options.task is None, classes=table.classes
        )
        print_summary([*dataset_lines, *summary.summarize_streaming(reason)])
    _check_options_for_task(config, table.sample.task)
    result = train_and_evaluate_streamed(table, config, _get_command_line())
    return _FitRun(result, reader.row_count, streaming_reason=reason)


def _train_model(
    reader: TableReader, options: ColumnOptions, config: TrainingConfig, outputs: FitOutputs, stream: bool | None
) -> _FitRun:
    """If `stream` is None, the table is streamed only if it is too large for memory."""
    if stream:
        return _train_streamed(reader, "--stream was given", options, config, outputs)
    table = load_table_if_it_fits(reader) if stream is None else reader.read_all()
    if isinstance(table, OversizedTable):
        reason = f"Held whole, {reader.source} {describe_memory_shortage(table.required_bytes)}"
        return _train_streamed(reader, reason, options, config, outputs)
    return _train_in_memory(table, options, config, outputs)


def run_fit(
    data_path: Path,
    column_options: ColumnOptions,
    config: TrainingConfig,
    format_options: FormatOptions,
    outputs: FitOutputs,
    stream: bool | None,
) -> None:
    model_path = outputs.model_path or _get_default_model_path(data_path)
    report_path = outputs.report_path
    check_output_paths([model_path, report_path], [data_path])
    reader = _create_reader(data_path, column_options, format_options)
    # The dataset's notes already name the cells that were treated as missing.
    with show_progress(), warnings.catch_warnings(action="ignore", category=InvalidCellsWarning):
        run = _train_model(reader, column_options, config, outputs, stream)
        result = run.result
        save(replace(result.model, about=summary.describe_provenance(result)), model_path)
        if not outputs.as_json:
            print_summary([*summary.summarize_training(result), SummaryLine("Saved", str(model_path))])
        if report_path is not None:
            from gramfit.report.html import render_report

            write_atomically(report_path, render_report(result, FLAG_ADVICE).encode())

    if outputs.as_json:
        record = summary.create_training_record(result, run.file_row_count, run.streaming_reason)
        record["model"] = str(model_path)
        record["report"] = None if report_path is None else str(report_path)
        record["steps"] = run.steps_text
        print_json(record)
        return
    if report_path is not None:
        print_summary([SummaryLine("Report", str(report_path))])
    for text in _format_linear_statistics(result), run.steps_text:
        if text:
            print_paragraph(text)


def run_curve(
    data_path: Path,
    column_options: ColumnOptions,
    config: TrainingConfig,
    format_options: FormatOptions,
    sizes_text: str | None,
    repeats: int | None,
    *,
    as_json: bool,
) -> None:
    sizes = None
    if sizes_text:
        sizes = [_parse_number(text, "--sizes", "numbers such as 50,100,200") for text in sizes_text.split(",")]
    reader = _create_reader(data_path, column_options, format_options)
    table = load_table_if_it_fits(reader)
    if isinstance(table, OversizedTable):
        shortage = describe_memory_shortage(table.required_bytes)
        raise ValueError(f"A curve of {reader.source} {shortage}. Pass a sample of its rows.")
    dataset = _create_dataset(column_options, config, table)
    if not as_json:
        width = summary.describe_table_width(table)
        lines = summary.summarize_dataset(dataset, len(table), width, is_task_inferred=column_options.task is None)
        print_summary(lines + summary.summarize_encoder(fit_dataset_encoder(dataset, KERNEL_POLICY)))
    _check_options_for_task(config, dataset.task)
    with show_progress():
        curve = compute_tuned_learning_curve(dataset, config, sizes, repeats)
    if as_json:
        record = {"task": dataset.task, "target": dataset.target.name, "measure": curve.metric_name}
        print_json({**record, "ratios": curve.ratios, **asdict(curve), "notes": summary.format_notes(dataset)})
    else:
        print_paragraph(str(curve))
