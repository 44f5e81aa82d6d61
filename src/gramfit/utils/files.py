"""Atomic file writes: a failure leaves the previous file intact."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe or a device, such as /dev/stdout, which must not be replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


def check_writable(path: Path) -> None:
    """Raise the OSError that writing `path` would raise, so that it comes before a long fit."""
    directory = path.resolve().parent
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a directory. Pass a file name.")
    if _is_stream(path):
        return
    if not directory.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no directory {directory}. Create it first.")
    if not os.access(directory, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(f"Cannot write {path}: permission denied. Choose another path.")


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Cannot write {path}: {error.strerror}. Any previous file is unchanged; free space or choose another path."
        ) from error


def _write_all(file: FileIO, block: bytes) -> None:
    remaining = memoryview(block)
    while remaining:
        remaining = remaining[file.write(remaining) :]


def write_atomically(path: Path, content: bytes | Iterable[bytes], *, sync: bool = True) -> None:
    """Write `content` to a temporary file, and rename that to `path`.

    If an iterator of blocks raises, the previous file remains too. With `sync`, the data reach the disk before the
    rename. The OSError for a failed write has the operating system's error as its `__cause__`.
    """
    check_writable(path)
    blocks = [content] if isinstance(content, bytes) else content
    if _is_stream(path):
        with path.open("wb") as stream:
            stream.writelines(blocks)
        return
    target_path = path.resolve()  # a symbolic link keeps pointing to its file
    temporary_path = target_path.with_name(f".gramfit-{secrets.token_hex(8)}.tmp")
    try:
        with _translate_write_errors(path):
            file = temporary_path.open("xb", buffering=0)
        with file:
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            for block in blocks:
                with _translate_write_errors(path):
                    _write_all(file, block)
            if sync:
                with _translate_write_errors(path):
                    os.fsync(file.fileno())
        with _translate_write_errors(path):
            temporary_path.replace(target_path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()
