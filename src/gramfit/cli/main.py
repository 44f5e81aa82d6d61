"""The entry point. It dispatches the arguments, and converts an expected exception to one line and an exit status."""

import atexit
import gc
import signal
import sys
import warnings
from importlib import import_module
from typing import NoReturn

from gramfit.cli.console import LIBSVM_COMMAND_HELP, add_flag_advice, print_message
from gramfit.exceptions import DeviceError, InvalidCellsWarning

_SIGNAL_EXIT_BASE = 128  # a shell reports signal N as the status 128 + N
_GC_THRESHOLD = 1_000_000


def _dispatch_command(arguments: list[str]) -> None:
    if arguments and arguments[0] in LIBSVM_COMMAND_HELP:
        run_command = getattr(import_module("gramfit.cli.libsvm"), arguments[0].replace("-", "_"))
        run_command(arguments[1:])
        sys.exit(0)
    from gramfit.cli.app import app

    app(arguments, prog_name="gramfit")


def _exit_with_error(text: str) -> NoReturn:
    print_message(f"error: {text}")
    sys.exit(1)


def _exit_on_signal(signal_number: int, _: object) -> NoReturn:
    sys.exit(_SIGNAL_EXIT_BASE + signal_number)


def main() -> None:
    """Run the command in `sys.argv`."""
    # Imports create many objects that live until exit. Scanning them for cycles, also at exit, takes half a second.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    # Raised as an exception, SIGTERM runs the cleanup that removes a partially written temporary file.
    previous_handler = signal.signal(signal.SIGTERM, _exit_on_signal)
    reported_keys: set[str] = set()

    def print_warning_once(message: Warning | str, *_: object, **__: object) -> None:
        # Each chunk of a file warns again about a column, with other counts.
        key = message.column_name if isinstance(message, InvalidCellsWarning) else str(message)
        if key not in reported_keys:
            reported_keys.add(key)
            print_message(f"warning: {add_flag_advice(message)}")

    with warnings.catch_warnings():
        warnings.showwarning = print_warning_once
        try:
            _dispatch_command(sys.argv[1:])
        except KeyboardInterrupt:
            sys.exit(_SIGNAL_EXIT_BASE + signal.SIGINT)
        except MemoryError:
            _exit_with_error("There is not enough memory. Pass --stream to fit, or use fewer rows or columns.")
        except (ValueError, OSError, DeviceError) as error:
            if isinstance(error, OSError) and error.filename is not None:
                _exit_with_error(f"Cannot open {error.filename}: {error.strerror}. Check the path.")
            _exit_with_error(add_flag_advice(error))
        finally:
            signal.signal(signal.SIGTERM, previous_handler)
