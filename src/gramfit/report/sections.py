"""The report's text, in plain words: the verdict with its next steps, the fitted model, and the bounds."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from gramfit.assess.classification import Confusion
from gramfit.assess.cross_validation import Errors
from gramfit.assess.learning_curves import LearningCurve
from gramfit.assess.risk_bounds import Risk, WithheldReason
from gramfit.bounds import expected_errors
from gramfit.estimators.linear_model.estimator import LinearNeuron
from gramfit.estimators.nystroem.base import BaseNystroem
from gramfit.estimators.nystroem.estimators import NystroemRidge
from gramfit.estimators.svm.classification import BaseSVC
from gramfit.estimators.svm.regression import BaseSVR
from gramfit.estimators.table_model import TableModel
from gramfit.exceptions import Message, Remedy
from gramfit.preprocessing.target import ClassificationTarget
from gramfit.report.style import format_percent, format_value, get_kernel_display_name
from gramfit.utils.formatting import format_conjunction, format_count, quote_text
from gramfit.workflow.diagnostics import Diagnostics
from gramfit.workflow.training import TrainingResult

type Status = Literal["good", "uncertain", "poor"]

_MAX_NEXT_STEPS = 4
_MIN_ROWS_FOR_RECALL = 5
_MIN_ROWS_FOR_OUTLIERS = 30
# Below this fraction of the baseline's error, the report suggests no improvement.
_NEGLIGIBLE_ERROR_FRACTION = 0.02

_MAX_EQUATION_TERMS = 30
# The title and description for each field of `Risk`, in the order of display.
_BOUND_TEXTS = {
    "leave_one_out": ("Leave-one-out", "Each row in turn, predicted by a fit to all the others."),
    "span": ("Span estimate", "Leave-one-out, worked out from the one fit."),
    "xi_alpha": ("Xi-alpha", "A limit on the leave-one-out error, from the rows that weigh most."),
    "support_vectors": ("Support vectors", "A limit on the leave-one-out error: no other row can be a mistake."),
    "radius_margin": ("Radius and margin", "A limit on the leave-one-out error, if the classes do not overlap."),
    "vapnik": ("Vapnik's bound", "The training error, plus an allowance for how much the model could learn by heart."),
}


class Card(NamedTuple):
    title: str
    value: str
    detail: str


class Verdict(NamedTuple):
    """User-supplied names are quoted in the sentences. Cautions and next steps may be `Message` objects."""

    status: Status
    headline: str
    summary: str
    cards: list[Card]
    cautions: list[str]
    next_steps: list[str]


class _AccuracyText(NamedTuple):
    headline: str
    baseline_clause: str  # without a final period
    detail: str
    cards: list[Card]


def compute_rmse(result: TrainingResult, half_mse: float) -> float:
    """Return the root mean squared error, which the report calls the typical miss. Rounding errors count as zero."""
    rmse = math.sqrt(2 * max(half_mse, 0.0))
    return 0.0 if rmse < 1e-10 * result.y.std() else rmse


def _describe_classification(result: TrainingResult, errors: Errors, target: ClassificationTarget) -> _AccuracyText:
    accuracy = format_percent(errors.test.score)
    baseline_accuracy = format_percent(errors.baseline.score)
    # For time-ordered rows, the baseline predicts the majority class of the earlier rows, which may be another one.
    majority_class = np.bincount(result.y).argmax()
    is_baseline_class = math.isclose(np.mean(errors.truth == majority_class), errors.baseline.score or 0.0)
    baseline_answer = quote_text(target.labels[majority_class]) if is_baseline_class else "the most common class"
    interval = errors.generalisation
    accuracy_range = f"likely {format_percent(1 - interval.high)} to {format_percent(1 - interval.low)}"
    error_count = np.count_nonzero(errors.truth != errors.predicted)
    return _AccuracyText(
        headline=f"The model gets {quote_text(target.name)} right for {accuracy} of rows that it has not seen.",
        baseline_clause=f"Always answering {baseline_answer} would be right for {baseline_accuracy}",
        detail="",
        cards=[
            Card("Correct on unseen rows", accuracy, accuracy_range),
            Card("Correct with a simple guess", baseline_accuracy, f"always answering {baseline_answer}"),
            Card("Mistakes", f"{error_count:,}", f"in {format_count(len(errors.truth), 'tested row')}"),
        ],
    )


def _describe_regression(result: TrainingResult, errors: Errors) -> _AccuracyText:
    def format_rmse(half_mse: float) -> str:
        return format_value(compute_rmse(result, half_mse))

    name = quote_text(result.model.target.name)
    rmse = format_rmse(errors.test.error)
    if compute_rmse(result, errors.test.error) == 0:
        headline = f"The model predicts {name} exactly, also on rows that it has not seen."
        detail = f"It seems that {name} is simply calculated from other columns."
        rmse_detail = "but for rounding"
    else:
        headline = f"The model predicts {name} with a typical miss of {rmse} on rows that it has not seen."
        percentile_90 = np.quantile(np.abs(errors.truth - errors.predicted), 0.9, method="higher")
        detail = f"Nine in ten of its predictions were off by {format_value(percentile_90)} or less."
        rmse_detail = f"likely {format_rmse(errors.generalisation.low)} to {format_rmse(errors.generalisation.high)}"
    baseline_rmse = format_rmse(errors.baseline.error)
    r2 = None if errors.test.score is None else max(errors.test.score, 0)
    return _AccuracyText(
        headline=headline,
        baseline_clause=f"Always answering the average would typically miss by {baseline_rmse}",
        detail=detail,
        cards=[
            Card("Typical miss on unseen rows", rmse, rmse_detail),
            Card("Typical miss of a simple guess", baseline_rmse, "always answering the average"),
            Card("Variation explained", format_percent(r2), f"in {format_count(errors.test.rows, 'tested row')}"),
        ],
    )


def _generate_recall_advice(result: TrainingResult, errors: Errors, confusion: Confusion) -> Iterator[str]:
    """Name the class with the lowest recall, if that is well below the overall accuracy."""
    has_enough_rows = confusion.counts.sum(axis=1) >= _MIN_ROWS_FOR_RECALL
    recalls = np.where(has_enough_rows, confusion.fractions.diagonal(), 1)
    class_index = int(recalls.argmin())
    if recalls[class_index] < min(0.75, (errors.test.score or 0) - 0.1):
        statement = (
            f"The model finds only {format_percent(recalls[class_index])} of the rows where "
            f"{quote_text(result.model.target.name)} is {quote_text(confusion.labels[class_index])}."
        )
        if result.config.calibrate:
            yield Message(
                statement, Remedy.RANK_BY_PROBABILITY, "If those matter most, pick them by their probability."
            )
        else:
            yield f"{statement} If those matter most, add more of them."


def _generate_outlier_advice(result: TrainingResult, errors: Errors) -> Iterator[str]:
    """Name the largest residual, if the largest 1% account for over half of the squared error."""
    squared_residuals = (errors.truth - errors.predicted) ** 2
    if len(squared_residuals) < _MIN_ROWS_FOR_OUTLIERS or not compute_rmse(result, errors.test.error):
        return
    largest_indices = np.argsort(-squared_residuals)[: max(len(squared_residuals) // 100, 1)]
    if squared_residuals[largest_indices].sum() > squared_residuals.sum() / 2:
        index = largest_indices[0]
        location = result.dataset.target.get_location(int(errors.tested[index]))
        # In a directory of partitions, the location also needs its file's name.
        position = location.position if location.source == result.dataset.features.source else str(location)
        yield (
            f"Check the largest misses: over half of the error comes from {format_count(len(largest_indices), 'row')}. "
            f"The worst is at {position}, with {format_value(errors.truth[index])} against a predicted "
            f"{format_value(errors.predicted[index])}."
        )


def describe_doubling_gain(curve: LearningCurve) -> str:
    """Return the end of a sentence about more rows, with its period."""
    current_error = curve.test.mean[-1]
    if not (curve.doubled and current_error):
        return "."
    error_ratio = curve.doubled / current_error
    remaining_fraction = error_ratio if curve.classifying else error_ratio**0.5
    if remaining_fraction > 0.99:
        return "."
    metric = "mistakes" if curve.classifying else "typical miss"
    return f": twice as many should cut the {metric} by about {1 - remaining_fraction:.0%}."


def _generate_budget_advice(result: TrainingResult, can_improve: bool) -> Iterator[str]:
    if not result.model.certificate_.converged and result.config.max_time is not None:
        yield Message("", Remedy.EXTEND_TIME_FOR_CONVERGENCE, "Allow more time, as the fit was cut short.")
    elif can_improve and result.model.is_approximate:
        if result.config.model_family == "nystroem":
            yield Message("", Remedy.INCREASE_COMPONENTS, "Raise n_components, as the model is approximate.")
        else:
            yield Message("", Remedy.EXTEND_TIME_FOR_EXACT_MODEL, "Allow more time, as the model is approximate.")


def _is_caution_about(caution: str, column_name: str) -> bool:
    column_names = caution.values.get("column_names") if isinstance(caution, Message) else None
    return isinstance(column_names, list) and column_name in column_names


def _generate_next_steps(diagnostics: Diagnostics, errors: Errors) -> Iterator[str]:
    """Yield the most promising step first."""
    result = diagnostics.result
    can_improve = errors.test.error >= _NEGLIGIBLE_ERROR_FRACTION * errors.baseline.error
    yield from _generate_budget_advice(result, can_improve)
    if diagnostics.confusion is None:
        yield from _generate_outlier_advice(result, errors)
    else:
        yield from _generate_recall_advice(result, errors, diagnostics.confusion)
    if can_improve and result.config.model_family == "linear":
        yield Message("", Remedy.ALLOW_NONLINEAR_MODELS, "Allow nonlinear models, to see whether one does better.")
    elif can_improve and result.config.fixed_parameters:
        yield "Leave out the settings that you fixed, to see whether another model does better."
    if not errors.beats_baseline:
        if errors.test.rows < 100:
            yield "Collect more rows, as so few cannot tell skill from luck."
        yield "Look for columns that bear more on the answer."
        return
    curve = diagnostics.learning_curve
    if curve is not None and curve.more_data_helps:
        yield f"Collect more rows{describe_doubling_gain(curve)}"
    elif curve is not None and curve.more_data_helps is False and can_improve:
        yield "To do better, add columns with new information. More rows of the same kind would help little."
    importance = diagnostics.importance
    if importance is not None and len(importance.names) > 1 and importance.is_significant[0]:
        top_column = importance.names[0]
        if not any(_is_caution_about(caution, top_column) for caution in result.cautions):
            yield f"Make sure that {quote_text(top_column)} is known when you predict, as the model leans on it most."
    yield Message("", Remedy.EVALUATE_ON_NEW_ROWS, "Try it on newer rows. The figures hold only for rows like these.")


def _describe_columns(diagnostics: Diagnostics) -> str:
    column_names = diagnostics.column_names
    if len(column_names) == 1:
        return f"The model uses one column, {quote_text(column_names[0])}."
    clause = f"The model uses {format_count(len(column_names), 'column')}"
    importance = diagnostics.importance
    if importance is None or not importance.is_significant[0]:
        return f"{clause}."
    is_dominant = importance.is_significant & (importance.error_increase > importance.error_increase[0] / 5)
    top_columns = [quote_text(importance.names[index]) for index in np.flatnonzero(is_dominant)[:3]]
    return f"{clause}, above all {format_conjunction(top_columns)}."


def create_verdict(diagnostics: Diagnostics) -> Verdict:
    result = diagnostics.result
    errors = result.errors
    target = result.model.target
    name = quote_text(target.name)
    cautions = list(result.cautions)
    if not result.model.certificate_.converged:
        cautions.append("The fit stopped before it reached the best model for its settings.")
    if errors is None:
        headline = f"A model of {name} was fitted, but could not be tested."
        summary = f"Nothing here says how well it will do on new rows. {_describe_columns(diagnostics)}"
        return Verdict("uncertain", headline, summary, [], cautions, ["Collect more rows, so that some can test it."])
    if not result.is_classification and np.ptp(result.y) == 0:
        headline = f"There is nothing to predict: {name} is {format_value(result.y[0], 6)} in every row."
        next_step = Message("", Remedy.CHOOSE_ANOTHER_TARGET, "Choose another target column.")
        return Verdict("poor", headline, "", [], cautions, [next_step])

    if isinstance(target, ClassificationTarget):
        text = _describe_classification(result, errors, target)
    else:
        text = _describe_regression(result, errors)
    status: Status
    if errors.beats_baseline:
        status = "uncertain" if cautions else "good"
        headline = text.headline
        comparison = "so the model is clearly better"
    elif errors.gain.high < 0:
        status = "poor"
        headline = f"The model predicts {name} worse than a simple guess does."
        comparison = "which beats the model"
    else:
        status = "uncertain" if errors.gain.value > 0 else "poor"
        headline = f"The model does not predict {name} clearly better than a simple guess does."
        comparison = "and the model is within chance of that"
    sentences = [f"{text.baseline_clause}, {comparison}.", text.detail, _describe_columns(diagnostics)]
    if result.model.is_approximate:
        sentences.append("It is an approximate model, and the figures are its own.")
    next_steps = list(_generate_next_steps(diagnostics, errors))[:_MAX_NEXT_STEPS]
    return Verdict(status, headline, " ".join(filter(None, sentences)), text.cards, cautions, next_steps)


class TableRow(NamedTuple):
    title: str
    description: str
    value: str
    kind: str = ""  # in the table of bounds


class EquationTerm(NamedTuple):
    name: str
    coefficient: float
    confidence_interval: tuple[float, float] | None  # at 95%


class Equation(NamedTuple):
    intercept: float
    terms: list[EquationTerm]
    omitted_count: int  # of the terms whose contributions vary least


class BoundsSection(NamedTuple):
    rows: list[TableRow]
    omissions: list[str]  # which bounds do not apply, and why


def _has_normal_equations(estimator: object) -> bool:
    """Return whether `estimator` is a least-squares model that can give standard errors and a rank diagnosis."""
    return isinstance(estimator, LinearNeuron) and estimator.get_fitted_state().equations is not None


def describe_non_uniqueness(model: TableModel) -> str:
    """Return why the coefficients of a least-squares model are not unique, or an empty string."""
    if not _has_normal_equations(model.estimator):
        return ""
    uniqueness = model.estimator.uniqueness([*map(repr, model.encoder.feature_names)])
    return "" if uniqueness else str(uniqueness)


def create_equation(diagnostics: Diagnostics) -> Equation | None:
    """Return the model's largest terms in the table's units, or None if it is not a single linear function."""
    model = diagnostics.result.model
    linear_terms = model.compute_linear_terms()
    if linear_terms is None:
        return None
    intercept, coef = linear_terms
    names = model.encoder.feature_names
    intervals = np.full((len(names), 2), np.nan)
    if _has_normal_equations(model.estimator):
        intervals = model.estimator.statistics().intervals[1:]
    X = diagnostics.X
    standard_deviations = np.sqrt(np.maximum((X * X).mean(axis=0) - X.mean(axis=0) ** 2, 0))
    contributions = np.abs(coef) * (standard_deviations * model.encoder.scaling.scale)
    terms = []
    for index in np.sort(np.argsort(-contributions, kind="stable")[:_MAX_EQUATION_TERMS]):
        interval = tuple(intervals[index]) if np.isfinite(intervals[index]).all() else None
        terms.append(EquationTerm(names[index], coef[index], interval))
    return Equation(intercept, terms, len(names) - len(terms))


def _generate_linear_model_rows(estimator: LinearNeuron, row_count: int) -> Iterator[TableRow]:
    yield TableRow("Kind", "Least squares: a weighted sum of the columns.", "linear neuron")
    if estimator.alpha_:
        yield TableRow("Penalty", "A higher one shrinks the weights more.", format_value(estimator.alpha_))
    parameter_count = estimator.n_features_in_ + 1
    description = f"For {format_count(parameter_count, 'weight')}. Aim for ten or more."
    yield TableRow("Rows per weight", description, format_value(row_count / parameter_count))


def _generate_kernel_rows(estimator: Any) -> Iterator[TableRow]:
    """`estimator` is an SVC, an SVR or a Nyström model, whose kernel is a name."""
    shape = {"poly": f"degree {estimator.degree}", "linear": "straight"}.get(estimator.kernel, "curved")
    description = f"The shapes that this kernel machine can fit: {shape}."
    yield TableRow("Kernel", description, get_kernel_display_name(estimator.kernel))
    if isinstance(estimator, NystroemRidge):
        yield TableRow("Penalty", "A higher one follows the rows less closely.", format_value(estimator.alpha, 4))
    else:
        yield TableRow("C", "A higher one follows the rows more closely.", format_value(estimator.C, 4))
    if estimator.kernel != "linear":
        yield TableRow("γ", "A higher one allows tighter bends.", format_value(estimator.gamma_, 4))


def _generate_nystroem_rows(estimator: BaseNystroem) -> Iterator[TableRow]:
    description = "A Nyström model: the best fit that its basis allows. An exact one may do better."
    yield TableRow("Kind", description, "approximate")
    yield from _generate_kernel_rows(estimator)
    description = Message("The rows that the model is built on.", Remedy.ALLOW_MORE_COMPONENTS)
    yield TableRow("Basis", description, f"{estimator.certificate_.basis:,}")


def _generate_svm_rows(estimator: BaseSVC | BaseSVR, row_count: int, target_scale: float) -> Iterator[TableRow]:
    yield from _generate_kernel_rows(estimator)
    support_count = len(estimator.support_)
    description = f"The rows that shape the model: {format_percent(support_count / row_count)} of all."
    yield TableRow("Support vectors", description, f"{support_count:,}")
    if isinstance(estimator, BaseSVC):
        classes = "the two closest classes" if len(estimator.classes_) > 2 else "the classes"
        margin = float(np.min(estimator.margin_))
        yield TableRow("Margin", f"Half the gap between {classes}, in scaled units.", format_value(margin))
    else:
        epsilon = format_value(estimator.epsilon_ * target_scale)
        yield TableRow("Tube, ε", "Misses up to this size cost nothing in the fit.", f"±{epsilon}")


def generate_model_rows(result: TrainingResult) -> Iterator[TableRow]:
    """Yield the model's type, hyperparameters and optimality check."""
    model = result.model
    if isinstance(model.estimator, LinearNeuron):
        yield from _generate_linear_model_rows(model.estimator, len(result.y))
    elif isinstance(model.estimator, BaseNystroem):
        yield from _generate_nystroem_rows(model.estimator)
    else:
        target_scale = model.get_wrapped_estimator().target_transform.scale
        yield from _generate_svm_rows(model.estimator, len(result.y), target_scale)
    certificate = model.certificate_
    description = f"The conditions for the best fit hold to within {format_value(certificate.violation, 1)}."
    yield TableRow("Final check", description, "passed" if certificate.converged else "failed")


def _generate_linear_model_estimates(result: TrainingResult, loo_error: float) -> Iterator[TableRow]:
    yield TableRow(*_BOUND_TEXTS["leave_one_out"], format_value(compute_rmse(result, loo_error)), "estimate")
    estimator = result.model.estimator
    row_count = len(result.y)
    if not estimator.alpha_ and 0 < estimator.rank_ < row_count - 2:
        training_error, generalization_error = expected_errors(row_count, estimator.rank_)
        rmse = compute_rmse(result, estimator.error() * generalization_error / training_error)
        description = "The training error, raised for N/P. It takes the truth as linear and the columns as bell-shaped."
        yield TableRow("Rows per weight", description, format_value(rmse), "estimate")


def _create_svm_bounds_section(result: TrainingResult, risk: Risk) -> BoundsSection:
    rows = []
    titles_by_reason: dict[str, list[str]] = {}
    for field, (title, description) in _BOUND_TEXTS.items():
        estimate = getattr(risk, field)
        if estimate.withheld_reason is WithheldReason.NOT_COMPUTED:
            titles_by_reason.setdefault("it would take long", []).append(title)
        elif estimate.withheld_reason is WithheldReason.REQUIREMENT_NOT_MET:
            titles_by_reason.setdefault(estimate.note, []).append(title)
        elif estimate.withheld_reason is None:
            if result.is_classification:
                value = format_percent(estimate.error) if estimate.error <= 1 else "over 100%"
            else:
                value = format_value(compute_rmse(result, estimate.error))
            rows.append(TableRow(title, description, value, estimate.kind))
    omissions = [f"{format_conjunction(titles)}, as {reason}." for reason, titles in titles_by_reason.items()]
    return BoundsSection(rows, omissions)


def create_bounds_section(diagnostics: Diagnostics) -> BoundsSection:
    """Return the bounds and estimates that apply, as misclassification rates or root mean squared errors."""
    if diagnostics.loo_error is not None:
        return BoundsSection(list(_generate_linear_model_estimates(diagnostics.result, diagnostics.loo_error)), [])
    if diagnostics.risk is not None:
        return _create_svm_bounds_section(diagnostics.result, diagnostics.risk)
    return BoundsSection([], [])
