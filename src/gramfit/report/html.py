"""The report: one HTML page that needs no other file, no script and no network."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import PurePath

import numpy as np

from gramfit import __version__
from gramfit.assess.classification import Confusion
from gramfit.estimators.linear_model.estimator import LinearNeuron
from gramfit.estimators.svm.base import BaseSVM
from gramfit.estimators.table_model import UnwrappedEstimator
from gramfit.exceptions import Remedy, format_message
from gramfit.report.metric_plots import plot_predictions, plot_residuals, plot_roc
from gramfit.report.rendering import Drawing, render_inline_svg, render_template
from gramfit.report.sections import (
    compute_rmse,
    create_bounds_section,
    create_equation,
    create_verdict,
    describe_doubling_gain,
    describe_non_uniqueness,
    generate_model_rows,
)
from gramfit.report.selection_plots import plot_learning_curve, plot_tuning
from gramfit.report.svm_plots import plot_margins
from gramfit.workflow.diagnostics import Diagnostics, compute_diagnostics
from gramfit.workflow.training import TrainingResult

_MAX_LISTED_CONFUSIONS = 10


def _generate_plots(diagnostics: Diagnostics) -> Iterator[Drawing]:
    """Results that consist mostly of user-supplied names are HTML tables instead."""
    result = diagnostics.result
    if diagnostics.learning_curve is not None:
        description = "Training and test error against the number of rows"
        yield Drawing("learning_curve", description, partial(plot_learning_curve, diagnostics.learning_curve))
    search = result.selection.search
    if search is not None and np.isfinite(search.best_score):
        yield Drawing("tuning", "The score of each kernel and C that was tried", partial(plot_tuning, search))
    if diagnostics.roc is not None:
        yield Drawing("roc", "Rows found against false alarms", partial(plot_roc, diagnostics.roc))
    if result.errors is not None and not result.is_classification:
        yield Drawing("predictions", "Actual against predicted values", partial(plot_predictions, result.errors))
        yield Drawing("residuals", "Misses against predicted values", partial(plot_residuals, result.errors))
    if isinstance(result.model.estimator, BaseSVM):
        target_transform = result.model.get_wrapped_estimator().target_transform
        unwrapped = UnwrappedEstimator(result.model.estimator, target_transform=target_transform)
        description = "How far the rows lie from the boundary or the fit"
        yield Drawing("margins", description, partial(plot_margins, unwrapped, diagnostics.X, diagnostics.y))


def _find_top_confusions(confusion: Confusion | None) -> list[list[int]]:
    """Return the row and column index of the largest nonzero off-diagonal counts."""
    if confusion is None:
        return []
    error_counts = confusion.counts.copy()
    np.fill_diagonal(error_counts, 0)
    order = np.argsort(-error_counts[error_counts > 0], kind="stable")
    return np.argwhere(error_counts)[order[:_MAX_LISTED_CONFUSIONS]].tolist()


def render_report(result: TrainingResult, advice_templates: Mapping[Remedy, str]) -> str:
    """Return the HTML report of an in-memory fit. `advice_templates` are those of `exceptions.format_message`."""
    diagnostics = compute_diagnostics(result)
    return render_template(
        "report.html",
        result=result,
        diagnostics=diagnostics,
        source_name=PurePath(result.dataset.features.source).name,
        is_linear_model=isinstance(result.model.estimator, LinearNeuron),
        verdict=create_verdict(diagnostics),
        plots={plot.name: render_inline_svg(plot) for plot in _generate_plots(diagnostics)},
        top_confusions=_find_top_confusions(diagnostics.confusion),
        equation=create_equation(diagnostics),
        non_uniqueness=describe_non_uniqueness(result.model),
        model_rows=list(generate_model_rows(result)),
        bounds=create_bounds_section(diagnostics),
        compute_rmse=partial(compute_rmse, result),
        describe_doubling_gain=describe_doubling_gain,
        format_message=partial(format_message, advice_templates=advice_templates),
        version=__version__,
    )
