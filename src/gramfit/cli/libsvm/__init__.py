"""LIBSVM's three commands. Each takes its raw arguments, and exits on failure."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from gramfit.cli.console import add_flag_advice, print_line
from gramfit.cli.libsvm.arguments import PREDICT, SCALE, TRAIN, Command, UsageError
from gramfit.exceptions import DeviceError

_BROKEN_PIPE_EXIT_STATUS = 141  # 128 + SIGPIPE


def execute_command(command: Command[Any], arguments: Sequence[str]) -> None:
    """Run `command` without handling its exceptions. Numerical libraries are imported only for valid arguments."""
    options, paths = command.parse_arguments(arguments)
    import_module(f"{__name__}.{command.name}").run_command(options, *paths)


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print_line(f"WARNING: {add_flag_advice(message)}", sys.stderr)


def _run_with_error_reporting(command: Command[Any], arguments: Sequence[str]) -> None:
    if list(arguments) == ["--help"]:
        print(command.format_usage())
        return
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = _print_warning
            execute_command(command, arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_BROKEN_PIPE_EXIT_STATUS)
    except (ValueError, OSError, DeviceError) as error:
        if isinstance(error, UsageError):
            print(command.format_usage(), flush=True)
        if isinstance(error, OSError) and error.filename is not None:
            print_line(f"can't open file {error.filename}: {error.strerror}", sys.stderr)
        else:
            print_line(f"ERROR: {add_flag_advice(error)}", sys.stderr)
        sys.exit(1)


def svm_train(arguments: Sequence[str]) -> None:
    """Train a model with the flags and files of LIBSVM's svm-train."""
    _run_with_error_reporting(TRAIN, arguments)


def svm_predict(arguments: Sequence[str]) -> None:
    """Predict with the flags and files of LIBSVM's svm-predict."""
    _run_with_error_reporting(PREDICT, arguments)


def svm_scale(arguments: Sequence[str]) -> None:
    """Scale features with the flags and files of LIBSVM's svm-scale."""
    _run_with_error_reporting(SCALE, arguments)
