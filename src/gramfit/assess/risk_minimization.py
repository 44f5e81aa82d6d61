"""Structural risk minimization: among nested models, select the least training error plus capacity term."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import ParameterGrid

from gramfit.assess.cross_validation import CrossValidation, errors
from gramfit.assess.dual_problems import rebuild_dual_problems
from gramfit.assess.risk_bounds import compute_squared_radius, compute_vapnik_bound, find_violated_vapnik_assumption
from gramfit.bounds import check_risk
from gramfit.exceptions import NotSeparableError
from gramfit.splitting import DEFAULT_FOLD_COUNT
from gramfit.utils.formatting import TextReprMixin, format_number, format_paragraphs, format_table
from gramfit.utils.progress import ProgressBar
from gramfit.utils.typing import MatrixLike, VectorLike

type _Grid = Mapping[str, VectorLike]


@dataclass(frozen=True)
class RiskCandidate:
    """One parameter setting in a `RiskTable`.

    Attributes
    ----------
    settings : dict
        The parameters that were set on the estimator.
    vc_dimension : int
        The bound on the VC dimension.
    training : float
        The training error rate. If the margin determines the VC dimension, rows inside the margin count as errors.
    capacity : float
        The capacity term of Vapnik's bound. It is infinite once the VC dimension reaches the number of rows.
    cross_validated : float
        The cross-validated error rate.
    """

    settings: dict[str, Any]
    vc_dimension: int
    training: float
    capacity: float
    cross_validated: float

    @property
    def total(self) -> float:
        """Vapnik's bound: the sum of `training` and `capacity`."""
        return self.training + self.capacity


def _format_settings(settings: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}" for name, value in settings.items()
    )


@dataclass(frozen=True, repr=False)
class RiskTable(TextReprMixin):
    """Candidates compared by Vapnik's bound and by cross-validation. It prints as a table.

    Attributes
    ----------
    candidates : tuple of RiskCandidate
        The candidates, in the order of the grid.
    notes : tuple of str
        Which settings were skipped, and why.

    See Also
    --------
    minimise_risk : Compute this record.
    gramfit.report.plot_risk_table : Plot it.
    """

    candidates: tuple[RiskCandidate, ...]
    notes: tuple[str, ...]

    @property
    def by_risk(self) -> RiskCandidate | None:
        """The candidate with the least bound, or None if no bound is finite. Ties go to the lower VC dimension."""
        best = min(self.candidates, key=lambda candidate: (candidate.total, candidate.vc_dimension))
        return best if math.isfinite(best.total) else None

    @property
    def by_cross_validation(self) -> RiskCandidate:
        """The candidate with the least cross-validated error. Ties go to the lower VC dimension."""
        return min(self.candidates, key=lambda candidate: (candidate.cross_validated, candidate.vc_dimension))

    def __str__(self) -> str:
        selections = {"risk": self.by_risk, "cross-validation": self.by_cross_validation}
        rows = [["", "VC dimension", "training", "capacity", "sum", "cross-validated", "picked by"]]
        for candidate in self.candidates:
            errors = [candidate.training, candidate.capacity, candidate.total, candidate.cross_validated]
            values = map(format_number, [candidate.vc_dimension, *errors])
            methods = ", ".join(method for method, selected in selections.items() if selected is candidate)
            rows.append([_format_settings(candidate.settings), *values, methods])
        if self.by_risk:
            caveat = "These figures served to choose, so none is a test error."
        else:
            caveat = (
                "Every VC dimension reaches the number of rows, so the risk picks nothing. Try smaller values of C."
            )
        return f"{format_table(rows, left_columns=(0, 6))}\n{format_paragraphs([caveat, *self.notes])}"


def minimise_risk(
    estimator: BaseEstimator,
    X: MatrixLike,
    y: VectorLike,
    grid: _Grid | Sequence[_Grid],
    *,
    risk: float = 0.05,
    cv: CrossValidation = DEFAULT_FOLD_COUNT,
    groups: VectorLike | None = None,
) -> RiskTable:
    """Compute Vapnik's bound and the cross-validated error of a binary SVM for each setting in a grid.

    Parameters
    ----------
    estimator : estimator
        An `SVC` or `NuSVC`, or a pipeline that ends in one. It need not be fitted.
    X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
        Training data.
    y : array-like of shape (n_samples,)
        Labels, of two classes.
    grid : dict of lists, or list of such dicts
        The settings, as for `GridSearchCV`: for example ``{"degree": [1, 2, 3]}``, or values of C or gamma.
    risk : float, default=0.05
        The probability η that the bound fails. Must be in (0, 1).
    cv : int, cross-validation splitter or iterable of (train, test) indices, default=5
        The splits for the cross-validated error, as in `errors`.
    groups : array-like of shape (n_samples,), default=None
        Rows of one group are never on both sides of a split, as in `errors`.

    Returns
    -------
    RiskTable
        Both criteria for each setting, and the setting that each selects.

    See Also
    --------
    structural_risk : More bounds, for one fitted model.
    gramfit.AutoSVC : Hyperparameter search by cross-validation.
    """
    check_risk(risk)
    all_settings = [settings for settings in ParameterGrid(grid) if settings]
    if not all_settings:
        raise ValueError('grid is empty. Pass values to compare, such as {"C": [0.1, 1, 10]}.')
    candidates = []
    notes = []
    with ProgressBar("Comparing", len(all_settings), verbose=False) as progress:
        for settings in all_settings:
            model = clone(estimator).set_params(**settings)
            try:
                model.fit(X, y)
            except NotSeparableError:
                notes.append(f"{_format_settings(settings)} is left out, as it cannot separate the classes.")
                continue
            with rebuild_dual_problems(model, X, y, None) as fitted:
                if reason := find_violated_vapnik_assumption(fitted):
                    raise ValueError(f"Vapnik's bound does not apply: {reason}. Use AutoSVC or AutoSVR to choose.")
                if fitted.non_optimality_reason:
                    notes.append(f"{_format_settings(settings)} is left out, as {fitted.non_optimality_reason}.")
                    continue
                [subproblem] = fitted.solve_subproblems()
                bound = compute_vapnik_bound(fitted, subproblem, compute_squared_radius(fitted), risk)
            cv_error = errors(model, X, y, cv=cv, groups=groups).test.error
            candidates.append(
                RiskCandidate(settings, bound.vc_dimension, bound.training_error, bound.capacity_term, cv_error)
            )
            progress.advance(1)
    if not candidates:
        raise ValueError(f"No setting in grid could be compared. {notes[0]} Try other settings.")
    return RiskTable(tuple(candidates), tuple(notes))
