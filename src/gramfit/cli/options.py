"""The arguments and options that several commands share."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, is_dataclass
from enum import StrEnum
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

TaskName = StrEnum("TaskName", "classification regression")
ModelFamily = StrEnum("ModelFamily", "auto linear svm nystroem")
KernelName = StrEnum("KernelName", "rbf linear poly laplacian sigmoid")
DecimalSeparator = StrEnum("DecimalSeparator", "point comma")
DateOrder = StrEnum("DateOrder", "dmy mdy")

DataPath = Annotated[
    Path,
    Argument(
        metavar="DATA",
        help="CSV or other text, a workbook, Parquet or LIBSVM text; gzipped, a directory of parts, or - for a pipe.",
    ),
]
ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A file written by `gramfit fit` or gramfit.save.")]
JsonFlag = Annotated[bool, Option("--json", help="Print one JSON object instead of the summary.")]
Jobs = Annotated[int | None, Option("--jobs", "-j", min=1, metavar="N", help="Threads.  [default: all cores]")]
Device = Annotated[
    str,
    Option("--device", metavar="cpu|cuda[:N]", help="Where kernel values are computed. cuda needs gramfit[cuda]."),
]
SchedulerAddress = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster, such as tcp://10.0.0.5:8786.")
]
IgnoreExtraFeatures = Annotated[
    bool, Option("--ignore-extra-features", help="In LIBSVM text, skip indices that training did not have.")
]

CONNECT_TIMEOUT_SECONDS = 5


def create_output_option(help_text: str) -> Any:
    return Option("--output", "-o", metavar="FILE", help=help_text)


def _create_choice_option(help_text: str) -> Any:
    return Option(case_sensitive=False, help=help_text)


# Typer derives each flag from its field's name, so the field names below are released.
@dataclass(frozen=True)
class ColumnOptions:
    """The target, the features, and how rows are split."""

    target: Annotated[
        str | None,
        Option("--target", "-t", metavar="COLUMN", help="What to predict, by name or number.  [default: the last]"),
    ] = None
    task: Annotated[TaskName | None, _create_choice_option("[default: inferred]")] = None
    features: Annotated[list[str] | None, Option(metavar="A,B", help="Use only these columns, and all of them.")] = None
    drop: Annotated[list[str] | None, Option(metavar="A,B", help="Exclude these columns.")] = None
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Test only on values of this column that training did not have.")
    ] = None
    ordered: Annotated[bool, Option("--ordered", help="The rows are in time order: test on the later ones.")] = False


@dataclass(frozen=True)
class ModelOptions:
    """The model family and its hyperparameters. Those that are None are tuned."""

    model: Annotated[
        ModelFamily, _create_choice_option("auto compares the linear model with SVMs; nystroem approximates an SVM.")
    ] = ModelFamily.auto
    basis: Annotated[
        int | None, Option(min=1, metavar="N", help="Landmarks of a Nyström model; more fit closer.  [default: 1000]")
    ] = None
    kernel: Annotated[KernelName | None, _create_choice_option("[default: tuned]")] = None
    c: Annotated[float | None, Option("-C", help="The penalty on errors; smaller is smoother.  [default: tuned]")] = (
        None
    )
    gamma: Annotated[float | None, Option(help="The kernel coefficient, on scaled features.  [default: tuned]")] = None
    degree: Annotated[int | None, Option(help="The degree of the polynomial kernel.  [default: tuned]")] = None
    coef0: Annotated[float | None, Option(help="The constant in the polynomial and sigmoid kernels.")] = None
    epsilon: Annotated[
        float | None, Option(help="Unpenalized error in regression, in standard deviations.  [default: tuned]")
    ] = None
    alpha: Annotated[
        str | None,
        Option(
            metavar="X|loo",
            help="Ridge penalty; for the linear neuron, loo chooses it.  [default: 0, or for nystroem tuned]",
        ),
    ] = None
    jobs: Jobs = None
    device: Device = "cpu"


@dataclass(frozen=True)
class FormatOptions:
    """How to read DATA, where its content is ambiguous."""

    sheet: Annotated[str | None, Option(metavar="NAME", help="A workbook's sheet, by name or number.")] = None
    missing: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A text or number that denotes a missing value. May be repeated.")
    ] = None
    header: Annotated[int | None, Option(min=0, metavar="LINE", help="The header's line; 0 if there is none.")] = None
    separator: Annotated[str | None, Option(metavar="X", help="A character, or tab or space.")] = None
    decimal: Annotated[DecimalSeparator | None, _create_choice_option("The decimal separator.")] = None
    dates: Annotated[DateOrder | None, _create_choice_option("Whether day or month comes first.")] = None
    encoding: Annotated[str | None, Option(metavar="NAME", help="The text encoding, such as utf-8 or cp1255.")] = None


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let `command` take the dataclasses above as parameters, while Typer sees their fields."""
    parameters = inspect.signature(command).parameters
    group_types: dict[str, Any] = {
        name: parameter.annotation for name, parameter in parameters.items() if is_dataclass(parameter.annotation)
    }

    @wraps(command)
    def call_command(**arguments: Any) -> None:
        for name, group_type in group_types.items():
            arguments[name] = group_type(**{field.name: arguments.pop(field.name) for field in fields(group_type)})
        command(**arguments)

    expanded_parameters: list[inspect.Parameter] = []
    for name, parameter in parameters.items():
        members = inspect.signature(group_types[name]).parameters.values() if name in group_types else [parameter]
        expanded_parameters += [member.replace(kind=member.KEYWORD_ONLY) for member in members]
    call_command.__dict__["__signature__"] = inspect.Signature(expanded_parameters)
    call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in expanded_parameters}
    return call_command


@contextmanager
def connect_to_scheduler(address: str | None) -> Iterator[None]:
    """Inside this block, work runs on the cluster at `address`, or locally if that is None."""
    if address is None:
        yield
        return
    from gramfit.parallel.dask import cluster  # imported late, as the help needs no NumPy

    try:
        dask = import_module("dask")
        import_module("distributed")
    except ImportError:
        raise ValueError("--scheduler needs Dask. Install it with: pip install 'gramfit[dask]'") from None
    if not address.strip():
        raise ValueError("--scheduler is empty. Pass an address such as tcp://10.0.0.5:8786.")
    with ExitStack() as stack:
        with dask.config.set({"distributed.comm.timeouts.connect": CONNECT_TIMEOUT_SECONDS}):
            client = stack.enter_context(cluster(address))
        try:
            client.wait_for_workers(1, CONNECT_TIMEOUT_SECONDS)
        except TimeoutError:
            raise ValueError(f"The scheduler has no workers. Start some with: dask worker {address}") from None
        yield
