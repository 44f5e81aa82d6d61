"""Progress bars on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

_is_enabled = ContextVar("gramfit_progress_enabled", default=False)
_DELAY_SECONDS = 0.5


@contextmanager
def enable_progress_bars() -> Iterator[None]:
    """Inside this block, a long operation shows a bar even if its estimator is not verbose."""
    token = _is_enabled.set(True)
    try:
        yield
    finally:
        _is_enabled.reset(token)


class ProgressBar:
    """A bar over `total` units of work. A persistent bar appears at once and remains; others appear after a delay."""

    def __init__(self, title: str, total: float, *, verbose: bool, persistent: bool = False) -> None:
        self._bar: Any = None
        if verbose or _is_enabled.get():
            from tqdm import tqdm

            is_persistent = verbose and persistent
            self._bar = tqdm(
                desc=title,
                total=total,
                leave=is_persistent,
                delay=0 if is_persistent else _DELAY_SECONDS,
                miniters=0,
                bar_format="{desc} {percentage:3.0f}%|{bar:24}| {elapsed}{postfix}",
            )

    @property
    def is_visible(self) -> bool:
        return self._bar is not None

    def advance(self, amount: float, postfix: str = "") -> None:
        if self._bar is not None:
            with self._bar.get_lock():
                self._bar.set_postfix_str(postfix, refresh=False)
                self._bar.update(max(min(amount, self._bar.total - self._bar.n), 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
