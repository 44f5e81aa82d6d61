"""Bounds and estimates of a fitted SVM's generalization error, from its training data alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from gramfit.assess.dual_problems import (
    MAX_SMALL_PROBLEM_SAMPLES,
    FittedDualProblems,
    Subproblem,
    rebuild_dual_problems,
)
from gramfit.assess.loo import (
    compute_leave_one_out,
    find_refit_indices,
    has_single_sample,
    merge_group_values,
    predict_class_codes,
)
from gramfit.backends.base import KernelMatrix
from gramfit.bounds import check_risk, vapnik_term, vc_dimension
from gramfit.estimators.svm.one_class import EnclosingBall
from gramfit.kernels import Laplacian, Polynomial, Radial
from gramfit.metrics import compute_losses, get_metric_name
from gramfit.solvers.svm.leave_one_out import KKTSystem
from gramfit.utils.formatting import TextReprMixin, format_number, format_paragraphs, format_table
from gramfit.utils.threads import generate_slices, map_in_threads, use_threads
from gramfit.utils.typing import Mask, MatrixLike, VectorLike

type EstimateKind = Literal["bound", "conditional bound", "estimate", "withheld"]

# Up to this many refits × samples, exact leave-one-out runs by default.
_MAX_DEFAULT_REFIT_COST = 3e7
# Up to this many kernel values, their minimum is computed. Beyond it, a bound is used.
_MAX_SCANNED_KERNEL_VALUES = 4e8
_TILE_SIZE = 512
_KKT_BYTES_PER_ENTRY = 40

_CLASSIFICATION_ONLY_NOTE = "it counts wrong labels, and this model predicts numbers"


class WithheldReason(Enum):
    """Why an `ErrorEstimate` has no value."""

    CLASSIFICATION_ONLY = auto()  # the model is a regressor
    NOT_COMPUTED = auto()  # `exact=True` would compute it
    REQUIREMENT_NOT_MET = auto()  # the note names the requirement


@dataclass(frozen=True)
class ErrorEstimate:
    """One bound on an error, or one estimate of it.

    Attributes
    ----------
    kind : {"bound", "conditional bound", "estimate", "withheld"}
        A conditional bound holds under the condition in `note`. A withheld value does not apply or was not computed.
    error : float or None
        A weighted fraction of the rows, which may exceed 1, or in regression ½·MSE. None if it is withheld.
    count : float or None
        The same as a weighted number of rows. None if it is withheld, and in regression.
    note : str
        The formula or condition, or why it is withheld.
    withheld_reason : WithheldReason or None
        The category of that reason, or None if it is not withheld.

    See Also
    --------
    Risk : Holds six of these.
    """

    kind: EstimateKind
    error: float | None
    count: float | None
    note: str
    withheld_reason: WithheldReason | None = None


_TITLE_BY_FIELD = {
    "vapnik": "Vapnik",
    "support_vectors": "support vectors",
    "radius_margin": "radius-margin",
    "xi_alpha": "xi-alpha",
    "span": "span",
    "leave_one_out": "leave-one-out",
}


@dataclass(frozen=True, repr=False)
class Risk(TextReprMixin):
    """The structural risk of a fitted SVM. It prints as a table.

    Attributes
    ----------
    classifying : bool
        True if the errors are misclassification rates, and False if they are ½·MSE.
    rows : int
        The number of training rows with nonzero weight.
    radius : float or None
        R, of the smallest ball around the training rows in feature space. None if all estimates are withheld.
    margin : float or None
        1/‖w‖, for the class pair with the narrowest margin. None in regression.
    vc_dimension : int or None
        The bound h ≤ min(⌈R²‖w‖²⌉, features) + 1. None unless there are two classes.
    vapnik : ErrorEstimate
        Vapnik's bound on the generalization error of this model.
    support_vectors : ErrorEstimate
        The fraction of support vectors, which bounds the leave-one-out error.
    radius_margin : ErrorEstimate
        The bound 4R²‖w‖² on the number of leave-one-out errors, for a hard margin.
    xi_alpha : ErrorEstimate
        The ξα bound on the leave-one-out error.
    span : ErrorEstimate
        The span estimate of the leave-one-out error.
    leave_one_out : ErrorEstimate
        The exact leave-one-out error, a nearly unbiased estimate of the generalization error.
    notes : tuple of str
        Caveats about the results.

    See Also
    --------
    structural_risk : Compute this record.
    gramfit.report.plot_bounds : Plot it.
    """

    classifying: bool
    rows: int
    radius: float | None
    margin: float | None
    vc_dimension: int | None
    vapnik: ErrorEstimate
    support_vectors: ErrorEstimate
    radius_margin: ErrorEstimate
    xi_alpha: ErrorEstimate
    span: ErrorEstimate
    leave_one_out: ErrorEstimate
    notes: tuple[str, ...]

    @property
    def metric_name(self) -> str:
        """The name of the error: "error rate" or "½·MSE"."""
        return get_metric_name(self.classifying)

    @property
    def estimates_by_title(self) -> dict[str, ErrorEstimate]:
        """The six bounds and estimates, by their titles in the printed table."""
        return {title: getattr(self, field) for field, title in _TITLE_BY_FIELD.items()}

    def __str__(self) -> str:
        header = (
            f"{self.rows:,} rows, radius {format_number(self.radius)}, margin {format_number(self.margin)}, "
            f"VC dimension {format_number(self.vc_dimension)}"
        )
        rows = [["", "rows", self.metric_name, "kind"]]
        titles_by_note: dict[str, list[str]] = {}
        for title, estimate in self.estimates_by_title.items():
            rows.append([title, format_number(estimate.count), format_number(estimate.error), estimate.kind])
            titles_by_note.setdefault(estimate.note, []).append(title)
        notes = [f"{', '.join(titles)}: {note}." for note, titles in titles_by_note.items()]
        return f"{header}\n{format_table(rows, left_columns=(0, 3))}\n{format_paragraphs([*notes, *self.notes])}"


def _create_withheld(note: str, reason: WithheldReason = WithheldReason.REQUIREMENT_NOT_MET) -> ErrorEstimate:
    return ErrorEstimate("withheld", None, None, note, reason)


def _create_from_count(fitted: FittedDualProblems, kind: EstimateKind, count: float, note: str) -> ErrorEstimate:
    error = float(count / fitted.weights.sum())
    return ErrorEstimate(kind, error, float(count), f"{note}; above 1 it says nothing" if error > 1 else note)


def _sum_flagged_weights(fitted: FittedDualProblems, subproblems: Sequence[Subproblem], masks: Sequence[Mask]) -> float:
    """A row wins the vote if it wins all its class pairs, so a bound counts the rows that any pair flags."""
    flagged_groups = [
        subproblem.group_indices[mask | subproblem.is_last_of_class]
        for subproblem, mask in zip(subproblems, masks, strict=True)
    ]
    return float(fitted.groups.weights[np.unique(np.concatenate(flagged_groups))].sum())


class VapnikBound(NamedTuple):
    """For a binary classifier: error rate on new rows ≤ training_error + capacity_term."""

    vc_dimension: int
    is_margin_based: bool  # whether the margin determines the VC dimension, and not the number of features
    training_error: float  # if `is_margin_based`, rows inside the margin count as errors
    capacity_term: float


def compute_squared_radius(fitted: FittedDualProblems) -> float:
    """Return R² of the smallest ball around the training rows in feature space, rounded up."""
    ball = EnclosingBall(
        kernel=fitted.kernel,
        tol=1e-9 if len(fitted.y) <= MAX_SMALL_PROBLEM_SAMPLES else 1e-5,
        cache_size=fitted.estimator.cache_size,
        n_jobs=fitted.estimator.n_jobs,
        device=fitted.estimator.device,
    )
    return float(ball.fit(fitted.X, sample_weight=(fitted.weights > 0).astype(np.float64)).radius_ ** 2)


def find_violated_vapnik_assumption(fitted: FittedDualProblems) -> str | None:
    """Return why Vapnik's bound does not apply, or None if it does."""
    if not fitted.classifying:
        return _CLASSIFICATION_ONLY_NOTE
    if len(fitted.classes) > 2:
        return "it holds for two classes"
    if not fitted.has_equal_weights:
        return "it needs rows of equal weight"
    return None


def compute_vapnik_bound(
    fitted: FittedDualProblems, subproblem: Subproblem, squared_radius: float, risk: float
) -> VapnikBound:
    feature_count = fitted.kernel.dimension(fitted.X.shape[-1])
    if isinstance(fitted.kernel, Polynomial) and fitted.kernel.coef0:
        feature_count -= 1  # the constant feature duplicates the intercept
    dimension = vc_dimension(squared_radius, max(subproblem.optimum.squared_weight_norm, 0.0), feature_count)
    is_margin_based = dimension <= feature_count
    margins = subproblem.compute_margins()
    is_error = margins < 1 - 10 * subproblem.tol if is_margin_based else margins <= subproblem.tol
    training_error = float(np.average(is_error, weights=fitted.groups.observation_counts))
    capacity_term = vapnik_term(fitted.observation_count, dimension, risk)
    return VapnikBound(dimension, is_margin_based, training_error, capacity_term)


def _create_vapnik_estimate(fitted: FittedDualProblems, bound: VapnikBound | None, risk: float) -> ErrorEstimate:
    if violated_assumption := find_violated_vapnik_assumption(fitted):
        return _create_withheld(violated_assumption)
    assert bound is not None  # there are two classes
    if math.isinf(bound.capacity_term):
        return _create_withheld("it needs more rows than the VC dimension")
    count = (bound.training_error + bound.capacity_term) * float(fitted.weights.sum())
    training_error = format_number(bound.training_error)
    capacity_term = format_number(bound.capacity_term)
    if bound.is_margin_based:
        note = (
            f"{training_error} of rows inside the margin + {capacity_term} for capacity; a heuristic, as the theorem "
            "needs the margin fixed before the fit"
        )
        return _create_from_count(fitted, "estimate", count, note)
    note = f"{training_error} of rows wrong + {capacity_term} for capacity, with probability {1 - risk:g}"
    return _create_from_count(fitted, "conditional bound" if fitted.is_tuned else "bound", count, note)


def _compute_support_vector_bound(fitted: FittedDualProblems, subproblems: Sequence[Subproblem]) -> ErrorEstimate:
    masks = [
        (subproblem.removed_coef > 0) | (subproblem.compute_margins() <= subproblem.tol) for subproblem in subproblems
    ]
    count = _sum_flagged_weights(fitted, subproblems, masks)
    return _create_from_count(fitted, "bound", count, "only support vectors can be errors")


def _is_hard_margin_in_all_refits(subproblem: Subproblem) -> bool:
    """α ≤ ½‖w‖², and ‖w‖ decreases as samples are removed. So no bound above that is active in any refit."""
    problem = subproblem.problem
    fractions = np.where(subproblem.retained_fractions > 0, subproblem.retained_fractions, 1)
    bounds = (problem.upper - problem.lower)[subproblem.sample_indices] * fractions
    return bool(bounds.min() > np.abs(subproblem.optimum.dual_coef).sum() / 2)


def _compute_radius_margin_bound(
    fitted: FittedDualProblems, subproblems: Sequence[Subproblem], squared_radius: float
) -> ErrorEstimate:
    """An error needs α ≥ 1/(4R²), and Σα = ‖w‖². So there are at most 4R²‖w‖² errors."""
    for subproblem in subproblems:
        if (np.abs(subproblem.optimum.dual_coef) >= subproblem.problem.upper - subproblem.problem.lower).any():
            return _create_withheld("it needs a hard margin, and some coefficients have reached C")
    weighted_coef_sum = sum(
        float(subproblem.removed_coef @ fitted.groups.weights[subproblem.group_indices]) for subproblem in subproblems
    )
    count = 4 * squared_radius * weighted_coef_sum
    if all(map(_is_hard_margin_in_all_refits, subproblems)):
        return _create_from_count(fitted, "bound", count, "4R²‖w‖², for a hard margin")
    note = "4R²‖w‖², if no coefficient reaches C in a refit either"
    return _create_from_count(fitted, "conditional bound", count, note)


def _compute_kernel_range(matrix: KernelMatrix) -> float:
    """Return R_Δ² = max K_ii − min K_ij of the uncentered kernel, or for very many samples an upper bound on it."""
    centering_terms, centering_constant = matrix.get_centering_terms()
    max_diagonal = float((matrix.compute_diagonal() + 2 * centering_terms).max()) + centering_constant
    if len(matrix) ** 2 > _MAX_SCANNED_KERNEL_VALUES:
        is_non_negative = isinstance(matrix.kernel, (Radial, Laplacian))
        return max_diagonal if is_non_negative else 2 * max_diagonal

    # A minimum is not a kernel product, so it takes the blocks of the lower triangle.
    def compute_tile_minimum(tile: tuple[slice, slice]) -> float:
        rows, columns = tile
        with use_threads(1):
            block = matrix.select_rows(rows).compute_block(matrix.select_rows(columns))
        return float(((block + centering_terms[rows, None]).min(axis=0) + centering_terms[columns]).min())

    slices = generate_slices(len(matrix), _TILE_SIZE)
    tiles = [(rows, columns) for index, rows in enumerate(slices) for columns in slices[: index + 1]]
    return max_diagonal - centering_constant - min(map_in_threads(compute_tile_minimum, tiles))


def _compute_xi_alpha_bound(fitted: FittedDualProblems, subproblems: Sequence[Subproblem]) -> ErrorEstimate:
    """An error needs 2·α·R_Δ² + ξ ≥ 1."""
    is_hard_margin = all(map(_is_hard_margin_in_all_refits, subproblems))
    if not is_hard_margin and (not fitted.has_equal_weights or np.ptp(fitted.class_weights)):
        return _create_withheld("it needs one C for all rows, and these have weights")
    if not all(len(subproblem.find_free_indices()) for subproblem in subproblems):
        return _create_withheld("it needs a free support vector, and every coefficient is 0 or C")
    kernel_range = _compute_kernel_range(fitted.matrix)
    # The theorem is about single rows, so every support vector that is removed with its duplicates counts.
    row_counts = np.bincount(fitted.groups.index_by_row[fitted.weights > 0])
    removes_duplicates = row_counts > fitted.groups.observation_counts
    masks = []
    for subproblem in subproblems:
        slacks = np.maximum(1 - subproblem.compute_margins(), 0)
        may_be_error = 2 * subproblem.removed_coef * kernel_range + slacks >= 1 - subproblem.tol
        masks.append(may_be_error | (removes_duplicates[subproblem.group_indices] & (subproblem.removed_coef > 0)))
    count = _sum_flagged_weights(fitted, subproblems, masks)
    criterion = "rows with 2·α·R_Δ² + ξ ≥ 1"
    if is_hard_margin:
        return _create_from_count(fitted, "bound", count, criterion)
    note = f"{criterion}, if every refit has a free support vector too"
    return _create_from_count(fitted, "conditional bound", count, note)


def _compute_span_estimate(fitted: FittedDualProblems, subproblems: Sequence[Subproblem]) -> ErrorEstimate:
    """If the set of free support vectors does not change otherwise, removing a sample lowers its margin by α·S²."""
    subproblem_values = []
    for subproblem in subproblems:
        free_indices = subproblem.find_free_indices()
        free_count = len(free_indices)
        if free_count < 2:
            return _create_withheld("it needs two free support vectors")
        if _KKT_BYTES_PER_ENTRY * free_count**2 > fitted.options.memory_budget:
            return _create_withheld(f"the kernel of {free_count:,} free support vectors does not fit in cache_size")
        system = KKTSystem(subproblem.matrix, free_indices)
        if len(system.basis_indices) < free_count:
            return _create_withheld("the free support vectors depend on each other in feature space")
        changed_groups = np.flatnonzero(subproblem.removed_coef)
        sample_indices = subproblem.sample_indices[changed_groups]
        removed_coef = np.sign(subproblem.optimum.dual_coef[sample_indices]) * subproblem.removed_coef[changed_groups]
        values = subproblem.compute_decision_values()
        values[changed_groups] -= removed_coef * system.compute_squared_spans(sample_indices)
        subproblem_values.append(values)

    group_values = merge_group_values(fitted, subproblems, subproblem_values)
    y_true = fitted.targets[fitted.groups.sample_indices]
    note = "exact if leaving a row out changes no other row's role"
    if fitted.classifying:
        count = fitted.groups.weights @ (predict_class_codes(fitted, group_values) != y_true)
        return _create_from_count(fitted, "estimate", count, note)
    scaled_error = np.average(compute_losses(y_true, group_values[0], False), weights=fitted.groups.weights)
    return ErrorEstimate("estimate", float(scaled_error * fitted.target_transform.scale**2), None, note)


def _compute_exact_estimate(
    fitted: FittedDualProblems, subproblems: Sequence[Subproblem], exact: bool | None
) -> ErrorEstimate:
    if exact is None:
        cost = sum(len(find_refit_indices(fitted, subproblem)) * len(subproblem.matrix) for subproblem in subproblems)
        if cost > _MAX_DEFAULT_REFIT_COST:
            return _create_withheld("it would take long; pass exact=True", WithheldReason.NOT_COMPUTED)
    elif not exact:
        return _create_withheld("it was not asked for; pass exact=True", WithheldReason.NOT_COMPUTED)
    if has_single_sample(fitted, subproblems):
        return _create_withheld("it needs two different rows")
    result = compute_leave_one_out(fitted, subproblems)
    note = f"exact, from {result.refits:,} refits; nearly unbiased for the error on new rows"
    if fitted.classifying:
        return _create_from_count(fitted, "estimate", fitted.weights @ (result.predicted != fitted.y), note)
    return ErrorEstimate("estimate", result.error, None, note)


def structural_risk(
    model: BaseEstimator,
    X: MatrixLike,
    y: VectorLike,
    sample_weight: VectorLike | None = None,
    *,
    risk: float = 0.05,
    exact: bool | None = None,
) -> Risk:
    """Compute bounds and estimates of a fitted SVM's error from its training data.

    Parameters
    ----------
    model : estimator
        A fitted `SVC`, `SVR`, `NuSVC`, `NuSVR`, `AutoSVC` or `AutoSVR`, or a pipeline or search that ends in one.
    X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
        The X that was passed to `fit`, in the same row order.
    y : array-like of shape (n_samples,)
        The y that was passed to `fit`.
    sample_weight : array-like of shape (n_samples,), default=None
        The weights that were passed to `fit`.
    risk : float, default=0.05
        The probability η that Vapnik's bound fails. Must be in (0, 1).
    exact : bool, default=None
        Whether to run exact leave-one-out. By default it runs if it takes no more than a few seconds.

    Returns
    -------
    Risk
        The radius, margin and VC dimension, and six bounds and estimates. Those that do not apply are withheld.

    See Also
    --------
    leave_one_out : The exact leave-one-out prediction of each row.
    minimise_risk : Compare hyperparameters by Vapnik's bound.
    """
    check_risk(risk)
    with rebuild_dual_problems(model, X, y, sample_weight) as fitted:
        row_count = int(np.count_nonzero(fitted.weights))
        notes = tuple(fitted.generate_notes())
        if fitted.non_optimality_reason:
            estimates = dict.fromkeys(_TITLE_BY_FIELD, _create_withheld(fitted.non_optimality_reason))
            return Risk(fitted.classifying, row_count, None, None, None, **estimates, notes=notes)

        subproblems = fitted.solve_subproblems()
        squared_radius = compute_squared_radius(fitted)
        margin = None
        dimension = None
        if fitted.classifying:
            squared_weight_norm = max(subproblem.optimum.squared_weight_norm for subproblem in subproblems)
            margin = squared_weight_norm**-0.5 if squared_weight_norm > 0 else math.inf
            vapnik_bound = None
            if len(subproblems) == 1:
                vapnik_bound = compute_vapnik_bound(fitted, subproblems[0], squared_radius, risk)
                dimension = vapnik_bound.vc_dimension
            estimates = {
                "vapnik": _create_vapnik_estimate(fitted, vapnik_bound, risk),
                "support_vectors": _compute_support_vector_bound(fitted, subproblems),
                "radius_margin": _compute_radius_margin_bound(fitted, subproblems, squared_radius),
                "xi_alpha": _compute_xi_alpha_bound(fitted, subproblems),
            }
        else:
            withheld = _create_withheld(_CLASSIFICATION_ONLY_NOTE, WithheldReason.CLASSIFICATION_ONLY)
            estimates = dict.fromkeys(_TITLE_BY_FIELD, withheld)
        estimates["span"] = _compute_span_estimate(fitted, subproblems)
        estimates["leave_one_out"] = _compute_exact_estimate(fitted, subproblems, exact)
        radius = math.sqrt(squared_radius)
        return Risk(fitted.classifying, row_count, radius, margin, dimension, **estimates, notes=notes)
