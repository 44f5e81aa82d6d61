"""The result of a search: the table of scores, and the explanation of the selection."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from gramfit.utils.formatting import format_score

if TYPE_CHECKING:
    from gramfit.model_selection.search import SearchRound
    from gramfit.model_selection.search_space import Candidate, SearchSpace

_KERNEL_DISPLAY_NAMES = {"linear": "linear model", "rbf": "radial kernel", "poly": "polynomial kernel"}


class ResultEntry(NamedTuple):
    """One row of `cv_results_`."""

    params: dict[str, Any]
    score: float = math.nan
    fold_scores: Sequence[float] = ()  # of the last folds, which a round with fewer folds uses
    round_index: int = 0
    train_count: int = 0  # in a typical fold


@dataclass(frozen=True)
class SearchSummary:
    """The scores of a search, and the candidate that it selected."""

    entries: list[ResultEntry]
    best_index: int
    fold_count: int
    reason: str
    linear_score: float = math.nan
    nonlinear_score: float = math.nan

    @property
    def best_params(self) -> dict[str, Any]:
        return dict(self.entries[self.best_index].params)

    @property
    def best_score(self) -> float:
        """NaN if there was no search."""
        return self.entries[self.best_index].score

    @cached_property
    def cv_results(self) -> dict[str, Any]:
        """The entries in `GridSearchCV`'s format. Later rounds rank first, as scores compare only within a round."""
        entries = self.entries
        scores = np.array([entry.score for entry in entries])
        round_indices = np.array([entry.round_index for entry in entries])
        fold_counts = np.array([len(entry.fold_scores) for entry in entries])
        fold_scores = np.full((len(entries), self.fold_count), np.nan)
        for row, entry in zip(fold_scores, entries, strict=True):
            row[self.fold_count - len(entry.fold_scores) :] = entry.fold_scores
        standard_deviations = np.full(len(entries), np.nan)
        for fold_count in set(fold_counts.tolist()) - {0}:
            is_selected = fold_counts == fold_count
            standard_deviations[is_selected] = fold_scores[is_selected, -fold_count:].std(axis=1)
        score_ranks = rankdata(-np.nan_to_num(scores, nan=-np.inf), method="min")
        parameter_names = sorted({name for entry in entries for name in entry.params})
        return {
            **{f"param_{name}": _create_parameter_column(entries, name) for name in parameter_names},
            "params": [entry.params for entry in entries],
            **{f"split{fold}_test_score": column for fold, column in enumerate(fold_scores.T.copy())},
            "mean_test_score": scores,
            "std_test_score": standard_deviations,
            "rank_test_score": rankdata(score_ranks - len(entries) * round_indices, method="min").astype(np.int32),
            "round": round_indices,
            "n_rows": np.array([entry.train_count for entry in entries]),
            "n_folds": fold_counts,
        }


def _create_parameter_column(entries: Sequence[ResultEntry], name: str) -> np.ma.MaskedArray[Any, Any]:
    values = np.fromiter((entry.params.get(name) for entry in entries), object, len(entries))
    missing_mask = np.array([name not in entry.params for entry in entries])
    if all(isinstance(value, int | float | np.number) for value in values[~missing_mask]):
        values = np.array(np.where(missing_mask, 0, values).tolist())
    return np.ma.MaskedArray(values, missing_mask)


class _KernelComparison(NamedTuple):
    """The best linear and the best nonlinear candidate of one round."""

    search_round: SearchRound
    linear: Candidate | None
    nonlinear: Candidate | None

    def get_score(self, candidate: Candidate | None) -> float:
        return self.search_round.scores[candidate].value if candidate else math.nan


def _compare_kernels(rounds: Sequence[SearchRound]) -> _KernelComparison:
    """Use the last round that scored both kinds of kernel, or else the last round."""
    comparisons = []
    for search_round in reversed(rounds):
        nonlinear_kernels = {candidate.kernel for candidate in search_round.scores} - {"linear"}
        linear = search_round.get_best_candidate(["linear"])
        comparisons.append(_KernelComparison(search_round, linear, search_round.get_best_candidate(nonlinear_kernels)))
    complete = (comparison for comparison in comparisons if comparison.linear and comparison.nonlinear)
    return next(complete, comparisons[0])


def _describe_candidate(candidate: Candidate) -> str:
    kernel_name = _KERNEL_DISPLAY_NAMES.get(candidate.kernel, f"{candidate.kernel} kernel")
    values = ", ".join(f"{name}={value:.5g}" for name, value in candidate.parameters.items() if name != "kernel")
    return f"the {kernel_name} with {values}"


def _explain_selection(
    rounds: Sequence[SearchRound], selected: Candidate, comparison: _KernelComparison, metric_name: str
) -> str:
    last_round = rounds[-1]
    best = last_round.get_best_candidate() or selected
    score = last_round.scores[selected].value
    best_score = last_round.scores[best].value
    text = f"Chose {_describe_candidate(selected)}: its cross-validated {metric_name} of {format_score(score)} is "
    if best_score > score:
        text += f"within the noise of the best, {format_score(best_score)} for {_describe_candidate(best)}"
        text += ", and it is simpler"
    else:
        candidate_count = len({candidate for search_round in rounds for candidate in search_round.scores})
        text += f"the best of {candidate_count} settings tried"
    if comparison.linear and comparison.nonlinear and (selected.kernel != "linear" or best.kernel == "linear"):
        linear_score = format_score(comparison.get_score(comparison.linear))
        nonlinear_score = format_score(comparison.get_score(comparison.nonlinear))
        if comparison.search_round is not last_round:
            text += f"; on {comparison.search_round.train_count:,} rows the linear model reached {linear_score}"
            text += f" against {nonlinear_score}, and was dropped"
        elif selected.kernel == "linear":
            text += f"; no nonlinear model did better than {nonlinear_score}"
        else:
            text += f"; the best linear model reached {linear_score}"
    return f"{text}. The folds were pooled and scored once." if last_round.is_pooled else f"{text}."


def summarize_skipped_search(space: SearchSpace, cause: str) -> SearchSummary:
    """Return a summary that selects the default candidate, with no score."""
    default = space.default_candidate
    entry = ResultEntry(space.user_points[0] if space.user_points else default.parameters)
    return SearchSummary([entry], 0, 0, f"Took {_describe_candidate(default)}, with no search: {cause}.")


def summarize_search(
    space: SearchSpace, rounds: Sequence[SearchRound], selected: Candidate, metric_name: str
) -> SearchSummary:
    """With a `param_grid`, the first round lists all of its points, in their order and as the user wrote them."""
    entries: list[ResultEntry] = []
    best_index = -1
    for round_index, search_round in enumerate(rounds):
        if space.user_points:
            points = list(zip(space.candidates, space.user_points, strict=True))
        else:
            by_complexity = sorted(search_round.scores, key=lambda candidate: candidate.complexity)
            points = [(candidate, candidate.parameters) for candidate in by_complexity]
        best_index = -1  # the entry of the last round counts
        for candidate, params in points:
            if candidate == selected and best_index < 0:
                best_index = len(entries)
            if score := search_round.scores.get(candidate):
                fold_scores = score.fold_scores.tolist()
                entries.append(ResultEntry(params, score.value, fold_scores, round_index, search_round.train_count))
            elif round_index == 0:
                entries.append(ResultEntry(params))
    comparison = _compare_kernels(rounds)
    return SearchSummary(
        entries=entries,
        best_index=best_index,
        fold_count=len(rounds[0].folds),
        reason=_explain_selection(rounds, selected, comparison, metric_name),
        linear_score=comparison.get_score(comparison.linear),
        nonlinear_score=comparison.get_score(comparison.nonlinear),
    )
