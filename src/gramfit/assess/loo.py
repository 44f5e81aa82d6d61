"""Exact leave-one-out for SVMs, with refits only for the samples whose prediction could change."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.base import BaseEstimator

from gramfit.assess.dual_problems import FittedDualProblems, Subproblem, compute_retained_bounds, rebuild_dual_problems
from gramfit.estimators.multiclass import OneVsOneLayout
from gramfit.metrics import compute_losses, get_metric_name
from gramfit.solvers.svm.leave_one_out import solve_leave_one_out
from gramfit.utils.formatting import TextReprMixin, format_number, format_paragraphs
from gramfit.utils.progress import ProgressBar
from gramfit.utils.typing import Array, Floats, Indices, Mask, MatrixLike, VectorLike


@dataclass(frozen=True, eq=False, repr=False)
class LeaveOneOut(TextReprMixin):
    """Each row's prediction by the SVM that is fitted to the other rows.

    Attributes
    ----------
    classifying : bool
        True if the error is a misclassification rate, and False if it is ½·MSE.
    error : float
        The weighted mean loss. A row exactly on the decision boundary counts as misclassified.
    predicted : ndarray of shape (n_samples,)
        The leave-one-out predictions.
    refits : int
        The number of refits that were needed.
    violation : float
        The largest KKT violation of any refit, computed in float64 on all rows.
    notes : tuple of str
        Caveats about the result.

    See Also
    --------
    leave_one_out : Compute this record.
    """

    classifying: bool
    error: float
    predicted: Array
    refits: int
    violation: float
    notes: tuple[str, ...]

    @property
    def metric_name(self) -> str:
        """The name of the error: "error rate" or "½·MSE"."""
        return get_metric_name(self.classifying)

    def __str__(self) -> str:
        method = f"exact, from {self.refits:,} refits for {len(self.predicted):,} rows"
        summary = f"Leave-one-out {self.metric_name}: {format_number(self.error)} ({method})."
        return format_paragraphs([summary, *self.notes])


def _find_intercept_constraints(subproblem: Subproblem) -> Mask:
    """Return the groups whose removal can move the intercept without changing any coefficient.

    With no free sample, the intercept is the midpoint of an interval, which a removal can widen.
    """
    problem = subproblem.problem
    dual_coef = subproblem.optimum.dual_coef
    sample_indices = subproblem.sample_indices
    bounds = compute_retained_bounds(problem, sample_indices, subproblem.retained_fractions)
    # The last free sample may reach its reduced bound.
    is_constraint = (bounds > 0) & np.isclose(np.abs(dual_coef[sample_indices]), bounds, rtol=1e-9, atol=0)
    if not len(subproblem.find_free_indices()):
        negative_gradient = problem.y - subproblem.optimum.outputs
        for direction, signed_bounds in (1, problem.upper), (-1, problem.lower):
            slopes = np.where((dual_coef == 0) & (signed_bounds != 0), direction * negative_gradient, -np.inf)
            is_constraint |= (sample_indices == slopes.argmax()) & (slopes.max() > -np.inf)
    return is_constraint


def find_refit_indices(fitted: FittedDualProblems, subproblem: Subproblem) -> Indices:
    """Return the subproblem's groups that need a refit."""
    changes_solution = (subproblem.removed_coef > 0) | _find_intercept_constraints(subproblem)
    needs_refit = changes_solution & ~subproblem.is_last_of_class
    needs_exact_values = not fitted.classifying or (fitted.breaks_ties and len(fitted.classes) > 2)
    if not needs_exact_values:  # a sample that is misclassified in training stays so when it is removed
        needs_refit &= subproblem.compute_margins() > -subproblem.tol
    return np.flatnonzero(needs_refit)


def merge_group_values(
    fitted: FittedDualProblems, subproblems: Sequence[Subproblem], subproblem_values: Sequence[Floats]
) -> Floats:
    """Return the decision values of shape (output_count, group_count), from those of each subproblem's groups.

    A group keeps its fitted value in the class pairs that it is not part of. A tie, and the last sample of a class,
    count as misclassified.
    """
    row_indices = fitted.samples.row_indices[fitted.groups.sample_indices]
    merged = np.ascontiguousarray(fitted.decision_values[row_indices].T)
    for output_values, subproblem, values in zip(merged, subproblems, subproblem_values, strict=True):
        if fitted.classifying:
            signs = subproblem.problem.y[subproblem.sample_indices]
            margins = signs * values
            margins = np.where(margins > subproblem.tol, margins, np.minimum(margins, -subproblem.tol))
            output_values[subproblem.group_indices] = signs * np.where(subproblem.is_last_of_class, -1.0, margins)
        else:
            output_values[subproblem.group_indices] = values + fitted.target_offset
    return merged


def predict_class_codes(fitted: FittedDualProblems, values: Floats) -> Indices:
    """`values` are decision values of shape (pair_count, row_count)."""
    if len(values) == 1:
        return (values[0] >= 0).astype(np.intp)
    layout = OneVsOneLayout(len(fitted.classes))
    return layout.compute_class_scores(values, break_ties=fitted.breaks_ties).argmax(axis=0)


def has_single_sample(fitted: FittedDualProblems, subproblems: Sequence[Subproblem]) -> bool:
    """Return whether a refit of a regressor would have no training sample."""
    return not fitted.classifying and bool(subproblems[0].is_last_of_class.any())


def compute_leave_one_out(fitted: FittedDualProblems, subproblems: Sequence[Subproblem]) -> LeaveOneOut:
    if has_single_sample(fitted, subproblems):
        raise ValueError("Leave-one-out needs at least two distinct rows. Pass more rows.")
    refit_indices = [find_refit_indices(fitted, subproblem) for subproblem in subproblems]
    refit_count = sum(map(len, refit_indices))
    subproblem_values = []
    max_violation = 0.0
    with ProgressBar("Leave-one-out", refit_count, verbose=bool(fitted.estimator.verbose)) as progress:
        # One subproblem at a time: its refits run on the host, and use all threads and the whole memory budget.
        for subproblem, indices in zip(subproblems, refit_indices, strict=True):
            values = subproblem.compute_decision_values()
            values[indices], violation = solve_leave_one_out(
                subproblem.matrix,
                subproblem.problem,
                subproblem.optimum,
                subproblem.sample_indices[indices],
                subproblem.retained_fractions[indices],
                subproblem.tol,
                fitted.options,
                progress.advance,
            )
            subproblem_values.append(values)
            max_violation = max(max_violation, violation)

    group_values = merge_group_values(fitted, subproblems, subproblem_values)
    group_by_row = fitted.groups.index_by_row
    row_values = np.where(group_by_row >= 0, group_values[:, group_by_row], fitted.decision_values.T)
    if fitted.classifying:
        y_pred = fitted.classes[predict_class_codes(fitted, np.ascontiguousarray(row_values))]
    else:
        y_pred = fitted.target_transform.invert(row_values[0])
    error = float(np.average(compute_losses(fitted.y, y_pred, fitted.classifying), weights=fitted.weights))
    notes = list(fitted.generate_notes())
    if max_violation > max(fitted.estimator.tol, *(subproblem.tol for subproblem in subproblems)):
        notes.append(f"A refit stalled at a violation of {max_violation:.2g}. Scale the columns, or lower C.")
    return LeaveOneOut(fitted.classifying, error, y_pred, refit_count, max_violation, tuple(notes))


def leave_one_out(
    model: BaseEstimator, X: MatrixLike, y: VectorLike, sample_weight: VectorLike | None = None
) -> LeaveOneOut:
    """Compute the exact leave-one-out predictions of a fitted support vector classifier or regressor.

    The kernel, C, the class weights and any scaling keep their fitted values. Duplicates of a row are removed together.

    Parameters
    ----------
    model : estimator
        A fitted `SVC`, `SVR`, `NuSVC`, `NuSVR`, `AutoSVC` or `AutoSVR`, or a pipeline or search that ends in one.
        It must have converged, and its kernel must be positive semidefinite.
    X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
        The X that was passed to `fit`, in the same row order.
    y : array-like of shape (n_samples,)
        The y that was passed to `fit`.
    sample_weight : array-like of shape (n_samples,), default=None
        The weights that were passed to `fit`.

    Returns
    -------
    LeaveOneOut
        The predictions and their error.

    See Also
    --------
    structural_risk : Bounds on this error that need no refit.
    errors : Cross-validation for any estimator.

    Examples
    --------
    >>> from gramfit import SVC
    >>> X, y = [[0], [1], [2], [3], [4], [5]], [0, 0, 1, 0, 1, 1]
    >>> leave_one_out(SVC(kernel="linear").fit(X, y), X, y)
    Leave-one-out error rate: 0.3333 (exact, from 2 refits for 6 rows).
    """
    with rebuild_dual_problems(model, X, y, sample_weight) as fitted:
        if fitted.non_optimality_reason:
            raise ValueError(f"Leave-one-out is not defined for this model, as {fitted.non_optimality_reason}.")
        return compute_leave_one_out(fitted, fitted.solve_subproblems())
