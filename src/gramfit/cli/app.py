"""The commands and their help. Each command imports its implementation when it runs, so that help starts quickly."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import gramfit
from gramfit.cli.console import LIBSVM_COMMAND_HELP
from gramfit.cli.options import (
    ColumnOptions,
    DataPath,
    Device,
    FormatOptions,
    IgnoreExtraFeatures,
    Jobs,
    JsonFlag,
    ModelOptions,
    ModelPath,
    SchedulerAddress,
    connect_to_scheduler,
    create_output_option,
    expand_option_groups,
)

_DEFAULT_INTERVAL_LEVEL = 0.95

app = typer.Typer(
    rich_markup_mode=None,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)

ExampleName = StrEnum("ExampleName", "cancer diabetes digits iris wine")
CsvOutputPath = Annotated[Path | None, create_output_option("The CSV file to write.  [default: standard output]")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"gramfit {gramfit.__version__}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """From a table to a tuned model, its error on held-out rows, and predictions.

    \b
    gramfit example cancer -o cancer.csv
    gramfit fit cancer.csv --target diagnosis --report cancer.html
    gramfit predict cancer.gramfit cancer.csv -o predictions.csv
    """


@app.command("fit")
@expand_option_groups
def handle_fit(
    data: DataPath,
    *,
    column_options: ColumnOptions,
    output: Annotated[
        Path | None, create_output_option("The model file.  [default: DATA's name with .gramfit, here]")
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE", help="Also write a report, as one HTML page.")] = None,
    json: JsonFlag = False,
    model_options: ModelOptions,
    steps: Annotated[bool, Option("--steps", help="With --model linear, solve a small table in fractions.")] = False,
    calibration: Annotated[bool, Option(help="Calibrate probabilities or intervals, which takes time.")] = True,
    max_time: Annotated[float | None, Option(metavar="SECONDS", help="Time limit for all tuning and fitting.")] = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="DIR", help="Store finished candidates here, and resume from them.")
    ] = None,
    stream: Annotated[
        bool | None, Option(help="Read DATA in chunks.  [default: if it does not fit in memory]", show_default=False)
    ] = None,
    scheduler: SchedulerAddress = None,
    format_options: FormatOptions,
) -> None:
    """Tune a model, measure its error and save it.

    The errors come from rows that neither encoding, tuning nor fitting saw. The saved model is fitted on all rows.

    \b
    gramfit fit sales.xlsx --target price --drop notes --report sales.html
    gramfit fit sales.csv --target price --model linear
    gramfit fit train.libsvm --kernel rbf -C 10 --gamma 0.1
    gramfit fit parts/ --target price --model nystroem --basis 500 --stream
    """
    from gramfit.cli.training_commands import FitOutputs, create_training_config, run_fit

    outputs = FitOutputs(output, report, steps, json)
    config = create_training_config(column_options, model_options, calibration, max_time, checkpoint)
    with connect_to_scheduler(scheduler):
        run_fit(data, column_options, config, format_options, outputs, stream)


@app.command("predict")
@expand_option_groups
def handle_predict(
    model: ModelPath,
    data: DataPath,
    *,
    output: CsvOutputPath = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Add each class's probability.")] = False,
    intervals: Annotated[bool, Option("--intervals", help="Add the bounds of a prediction interval.")] = False,
    level: Annotated[float | None, Option(help="The coverage of the interval.  [default: 0.95]")] = None,
    keep: Annotated[list[str] | None, Option(metavar="A,B", help="Copy these columns to the output.")] = None,
    ignore_extra_features: IgnoreExtraFeatures = False,
    jobs: Jobs = None,
    device: Device = "cpu",
    scheduler: SchedulerAddress = None,
    format_options: FormatOptions,
) -> None:
    """Write a header, then one prediction for each row.

    \b
    gramfit predict sales.gramfit new.csv --intervals --keep id -o prices.csv
    gramfit predict cancer.gramfit - --probabilities < new.csv
    """
    from gramfit.cli.model_commands import PredictionInputs, run_predict

    if intervals and level is None:
        level = _DEFAULT_INTERVAL_LEVEL
    inputs = PredictionInputs(model, data, format_options, jobs, device, ignore_extra_features)
    with connect_to_scheduler(scheduler):
        run_predict(inputs, output, keep or [], level, with_probabilities=probabilities)


@app.command("evaluate")
@expand_option_groups
def handle_evaluate(
    model: ModelPath,
    data: DataPath,
    *,
    target: Annotated[str | None, Option(metavar="COLUMN", help="The true values.  [default: as in training]")] = None,
    json: JsonFlag = False,
    ignore_extra_features: IgnoreExtraFeatures = False,
    jobs: Jobs = None,
    device: Device = "cpu",
    format_options: FormatOptions,
) -> None:
    """Score a model on rows whose target is known.

    \b
    gramfit evaluate sales.gramfit last-month.csv
    """
    from gramfit.cli.model_commands import PredictionInputs, run_evaluate

    inputs = PredictionInputs(model, data, format_options, jobs, device, ignore_extra_features, target)
    run_evaluate(inputs, as_json=json)


@app.command("curve")
@expand_option_groups
def handle_curve(
    data: DataPath,
    *,
    column_options: ColumnOptions,
    sizes: Annotated[
        str | None, Option(metavar="N,N", help="Training set sizes, as rows or fractions.  [default: eight sizes]")
    ] = None,
    repeats: Annotated[int | None, Option(min=1, metavar="N", help="Fits at each size.  [default: 5 or more]")] = None,
    json: JsonFlag = False,
    model_options: ModelOptions,
    format_options: FormatOptions,
) -> None:
    """Show errors against the number of rows, and whether more would help.

    \b
    gramfit curve sales.csv --target price
    gramfit curve sales.csv --target price --model linear --sizes 10,30,100
    """
    from gramfit.cli.training_commands import create_training_config, run_curve

    config = create_training_config(column_options, model_options)
    run_curve(data, column_options, config, format_options, sizes, repeats, as_json=json)


@app.command("inspect")
def handle_inspect(model: ModelPath, json: JsonFlag = False) -> None:
    """Describe a saved model: its columns, settings, errors and certificate.

    \b
    gramfit inspect sales.gramfit
    """
    from gramfit.cli.model_commands import run_inspect

    run_inspect(model, as_json=json)


@app.command("export")
def handle_export(
    model: ModelPath,
    output: Annotated[Path, create_output_option("The file to write: ONNX if it ends in .onnx, else a LIBSVM model.")],
) -> None:
    """Write a model in a format that other programs run.

    \b
    gramfit export sales.gramfit -o sales.onnx
    """
    from gramfit.cli.model_commands import run_export

    run_export(model, output)


@app.command("demo")
def handle_demo(
    directory: Annotated[Path, Argument(metavar="[DIRECTORY]", help="For the figures.")] = Path("gramfit-demo"),
) -> None:
    """Walk through the linear neuron and kernel machines, with numbers and figures."""
    from gramfit.cli.demo.run import run_demo

    run_demo(directory)


@app.command("example")
def handle_example(
    name: Annotated[ExampleName, Argument(metavar="NAME", help=", ".join(ExampleName))], output: CsvOutputPath = None
) -> None:
    """Write one of scikit-learn's real data sets as CSV.

    \b
    gramfit example iris -o iris.csv
    """
    from gramfit.cli.files import check_output_paths, write_csv_output
    from gramfit.io.datasets import create_example_csv

    check_output_paths([output], [])
    write_csv_output([create_example_csv(name.value)], output)


# `main` dispatches these before Typer starts, so they are registered only to appear in the help.
for _name, _help_text in LIBSVM_COMMAND_HELP.items():
    app.command(_name, help=_help_text)(lambda: None)
