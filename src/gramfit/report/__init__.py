"""Figures of records and fitted models. Each draws on the Matplotlib `ax` that it is given, and returns it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gramfit.report.accuracy import plot_confusion, plot_errors, plot_predictions, plot_residuals, plot_roc
    from gramfit.report.choices import plot_importance, plot_learning_curve, plot_tuning
    from gramfit.report.machines import plot_boundary, plot_margins, plot_tube
    from gramfit.report.theory import plot_bounds, plot_error_surface, plot_risk_table, plot_separability

__all__ = [
    "plot_boundary",
    "plot_bounds",
    "plot_confusion",
    "plot_error_surface",
    "plot_errors",
    "plot_importance",
    "plot_learning_curve",
    "plot_margins",
    "plot_predictions",
    "plot_residuals",
    "plot_risk_table",
    "plot_roc",
    "plot_separability",
    "plot_tube",
    "plot_tuning",
]


def __getattr__(name: str) -> Any:
    """Matplotlib is imported on first use."""
    if name in __all__:
        for module in "accuracy", "choices", "theory", "machines":
            if function := getattr(import_module(f"gramfit.report.{module}"), name, None):
                return function
    raise AttributeError(f"module 'gramfit.report' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
