"""LIBSVM's flags. They precede the files, and -w1 contains its label, so standard parsers cannot read them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

# Maps the text of a flag's value, and the flag's name for an error message, to the value.
type ValueParser = Callable[[str, str], Any]

_WEIGHT_FLAG = "-w"


class UsageError(ValueError):
    """The arguments do not match the command's syntax."""


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    svm_type: int = 0
    kernel_type: int = 2
    degree: int = 3
    gamma: float | None = None
    coef0: float = 0.0
    C: float = 1.0
    nu: float = 0.5
    epsilon: float = 0.1
    cache_size: float | None = None
    tol: float = 1e-3
    shrinking: bool = True
    probability: bool = False
    class_weight: Mapping[float, float] = field(default_factory=dict)
    fold_count: int | None = None
    quiet: bool = False
    device: str = "cpu"


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    probability: bool = False
    quiet: bool = False
    any_scale: bool = False
    device: str = "cpu"


@dataclass(frozen=True, kw_only=True)
class ScaleOptions:
    lower: float = -1.0
    upper: float = 1.0
    target_limits: tuple[float, float] | None = None
    save_path: Path | None = None
    restore_path: Path | None = None


def _create_number_parser(
    is_valid: Callable[[float], bool], description: str, convert: Callable[[float], float] = float
) -> ValueParser:
    def parse_number(text: str, flag_name: str) -> float:
        try:
            value = math.nan if "_" in text else float(text)
        except ValueError:
            value = math.nan
        if not is_valid(value):
            raise ValueError(f"{flag_name} must be {description}. Got {text!r}.")
        return convert(value)

    return parse_number


def _create_integer_parser(minimum: int, maximum: float = math.inf) -> ValueParser:
    description = f"an integer from {minimum} to {maximum}" if maximum < math.inf else f"an integer, {minimum} or more"
    return _create_number_parser(lambda value: value.is_integer() and minimum <= value <= maximum, description, int)


def _parse_path(text: str, _: str) -> Path:
    return Path(text)


def _parse_string(text: str, _: str) -> str:
    return text


_parse_finite = _create_number_parser(math.isfinite, "a finite number")
_parse_positive = _create_number_parser(lambda value: 0 < value < math.inf, "a finite number above 0")
_parse_positive_or_infinity = _create_number_parser(lambda value: value > 0, "above 0")
_parse_non_negative = _create_number_parser(lambda value: 0 <= value < math.inf, "a finite number, 0 or more")
_parse_fraction = _create_number_parser(lambda value: 0 < value <= 1, "above 0 and at most 1")
_parse_boolean = _create_number_parser(lambda value: value in (0, 1), "0 or 1", bool)


class Flag(NamedTuple):
    field_name: str  # in the command's options
    help: str
    metavar: str = ""  # one word for each value; a flag without values sets its field to True
    parse_value: ValueParser = _parse_string


@dataclass(frozen=True)
class Command[Options]:
    """The syntax of svm-`name`, which the module `name` implements."""

    name: str
    file_arguments: str  # an optional one is in brackets
    create_options: Callable[..., Options]
    flags: Mapping[str, Flag]

    def format_usage(self) -> str:
        defaults = self.create_options()
        lines = [f"Usage: gramfit svm-{self.name} [options] {self.file_arguments}", "options:"]
        for name, flag in self.flags.items():
            syntax = f"{'-wi' if name == _WEIGHT_FLAG else name} {flag.metavar}".rstrip()
            default = getattr(defaults, flag.field_name)
            suffix = f" (default {default:g})" if flag.metavar and isinstance(default, int | float) else ""
            lines.append(f"{syntax} : {flag.help}{suffix}")
        return "\n".join(lines)

    def parse_arguments(self, arguments: Sequence[str]) -> tuple[Options, list[Path]]:
        fields: dict[str, Any] = {}
        remaining = list(arguments)
        while remaining and remaining[0].startswith("-") and remaining[0] != "-":
            name = remaining.pop(0)
            is_weight = name.startswith(_WEIGHT_FLAG)
            flag = self.flags.get(_WEIGHT_FLAG if is_weight else name)
            if flag is None:
                raise UsageError(f"Unknown option: {name}")
            value_count = len(flag.metavar.split())
            if len(remaining) < value_count:
                raise UsageError(f"{name} needs a value.")
            values = tuple(flag.parse_value(remaining.pop(0), f"{name} ({flag.metavar})") for _ in range(value_count))
            if is_weight:
                label = _parse_finite(name.removeprefix(_WEIGHT_FLAG), "The label after -w, as in -w1 or -w-1,")
                weights = fields.setdefault(flag.field_name, {})
                weights[label] = weights.get(label, 1.0) * values[0]
            elif value_count == 0:
                fields[flag.field_name] = True
            else:
                fields[flag.field_name] = values[0] if value_count == 1 else values
        max_file_count = len(self.file_arguments.split())
        min_file_count = max_file_count - self.file_arguments.count("[")
        if not min_file_count <= len(remaining) <= max_file_count:
            raise UsageError(f"Pass the options first, and then {self.file_arguments}.")
        return self.create_options(**fields), list(map(Path, remaining))


_DEVICE_FLAG = Flag("device", "where kernel values are computed: cpu, cuda or cuda:N (default cpu)", "device")

TRAIN = Command(
    "train",
    "training_set_file [model_file]",
    TrainOptions,
    {
        "-s": Flag(
            "svm_type",
            "0 C-SVC, 1 nu-SVC, 2 one-class SVM, 3 epsilon-SVR, 4 nu-SVR",
            "svm_type",
            _create_integer_parser(0, 4),
        ),
        "-t": Flag(
            "kernel_type",
            "0 linear, 1 polynomial, 2 radial, 3 sigmoid, 4 precomputed",
            "kernel_type",
            _create_integer_parser(0, 4),
        ),
        "-d": Flag(
            "degree", "of the polynomial kernel, (gamma*u'*v + coef0)^degree", "degree", _create_integer_parser(0, 100)
        ),
        "-g": Flag("gamma", "in the kernel (default 1/num_features)", "gamma", _parse_non_negative),
        "-r": Flag("coef0", "in the polynomial and sigmoid kernels", "coef0", _parse_finite),
        "-c": Flag("C", "C of C-SVC, epsilon-SVR and nu-SVR", "cost", _parse_positive_or_infinity),
        "-n": Flag("nu", "of nu-SVC, one-class, nu-SVR", "nu", _parse_fraction),
        "-p": Flag("epsilon", "in the loss function of epsilon-SVR", "epsilon", _parse_non_negative),
        "-m": Flag(
            "cache_size", "megabytes for kernel values (default: by the machine's memory)", "cachesize", _parse_positive
        ),
        "-e": Flag("tol", "of the optimality conditions", "tolerance", _parse_positive),
        "-h": Flag("shrinking", "whether to use the shrinking heuristic, 0 or 1", "shrinking", _parse_boolean),
        "-b": Flag("probability", "whether to also fit probabilities, 0 or 1", "probability_estimates", _parse_boolean),
        _WEIGHT_FLAG: Flag("class_weight", "multiplies C for class i (default 1)", "weight", _parse_non_negative),
        "-v": Flag("fold_count", "n-fold cross validation; no model", "n", _create_integer_parser(2)),
        "-q": Flag("quiet", "print only results of cross validation, warnings and errors"),
        "--device": _DEVICE_FLAG,
    },
)
PREDICT = Command(
    "predict",
    "test_file model_file output_file",
    PredictOptions,
    {
        "-b": Flag(
            "probability", "whether to also write probabilities, 0 or 1", "probability_estimates", _parse_boolean
        ),
        "-q": Flag("quiet", "print only warnings and errors"),
        "--any-scale": Flag("any_scale", "predict even if the rows seem to be scaled unlike the model's"),
        "--device": _DEVICE_FLAG,
    },
)
SCALE = Command(
    "scale",
    "data_filename",
    ScaleOptions,
    {
        "-l": Flag("lower", "the features' lower limit", "lower", _parse_finite),
        "-u": Flag("upper", "the features' upper limit", "upper", _parse_finite),
        "-y": Flag("target_limits", "the target's limits (default: not scaled)", "y_lower y_upper", _parse_finite),
        "-s": Flag("save_path", "write the ranges to this file", "save_filename", _parse_path),
        "-r": Flag("restore_path", "take the limits and ranges from this file", "restore_filename", _parse_path),
    },
)
