"""Fast, certified kernel machines and least squares, with scikit-learn's interface."""

from typing import Any

import lazy_loader

# Names are imported on first use, so that `gramfit --help` loads neither NumPy nor scikit-learn.
_get_export, _, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version("gramfit")
    return _get_export(name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
