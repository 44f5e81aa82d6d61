"""Numba decorators that compile small loops once per installation."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba

from gramfit.utils.typing import Array

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# Compiled functions in other files call into these, and Numba only detects edits to a function's own file.
INLINED_FILES = (
    "utils/jit.py",
    "utils/simd.py",
    "qp/kkt.py",
    "backends/cpu/layout.py",
    "backends/cpu/smo.py",
    "solvers/nystroem/newton.py",
)
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_FASTMATH_FLAGS = {"contract", "reassoc", "nsz", "arcp"}


@cache
def _get_cache_directory() -> str:
    digest = hashlib.sha256(b"".join((_PACKAGE_DIRECTORY / name).read_bytes() for name in INLINED_FILES))
    return str(Path(numba.config.CACHE_DIR or _PACKAGE_DIRECTORY / "__pycache__") / digest.hexdigest()[:12])


def _compile_with_cache[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    dispatcher = numba.njit(**_OPTIONS, **options)(function)
    configured_directory = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = _get_cache_directory()
    try:
        # Numba falls back on the user's cache directory, and raises if that is read-only too.
        with suppress(RuntimeError):
            dispatcher.enable_caching()
    finally:
        numba.config.CACHE_DIR = configured_directory
    return cast(Function, dispatcher)


def jit_nogil[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a loop that Python calls. It releases the GIL and rounds exactly as written."""
    # Left unset, the flag would be inherited from whichever caller happens to be compiled first.
    return _compile_with_cache(function, fastmath=False)


def jit_fastmath[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit_nogil`, but sums may be reordered, so that they vectorize."""
    return _compile_with_cache(function, fastmath=_FASTMATH_FLAGS)


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper that only compiled functions call."""
    return cast(Function, numba.njit(**_OPTIONS, forceinline=True, no_cpython_wrapper=True)(function))


def as_read_only(array: Array) -> Array:
    """Return a read-only view. Numba would compile a function twice to serve writable and read-only input."""
    view = array.view()
    view.flags.writeable = False
    return view
