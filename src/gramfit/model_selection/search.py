"""The two search strategies: exhaustive, and successive halving with a local search in each round.

A round scores candidates on the same samples and folds.
"""

import itertools
import math
import time
from collections.abc import Container, Iterable
from dataclasses import dataclass
from statistics import median_high
from typing import NamedTuple

import numpy as np

from gramfit.backends.base import Backend
from gramfit.estimators.multiclass import compute_class_weights
from gramfit.kernels.resolution import KernelParameters
from gramfit.model_selection.fold_data import Fold, SearchDataset
from gramfit.model_selection.fold_evaluation import FoldEvaluator, PathTask
from gramfit.model_selection.scoring import RoundScorer, Score, ScoringConfig
from gramfit.model_selection.search_space import Candidate, LogGrid, SearchSpace
from gramfit.model_selection.task_runner import Checkpoint, TaskRunner
from gramfit.parallel.dask import count_worker_threads
from gramfit.qp.options import SolverOptions
from gramfit.qp.tasks import StoppingCriteria
from gramfit.utils.progress import ProgressBar
from gramfit.utils.threads import generate_slices

# The most out-of-fold values that are held before they are scored.
_MAX_PENDING_VALUES = 2**25
# SMO steps for each sample. After them, an exact round uses the full solver, and an approximate one scores the iterate.
_EXACT_STEPS_PER_SAMPLE = 300
_APPROXIMATE_STEPS_PER_SAMPLE = 25

type _Path = list[Candidate]  # candidates that differ only in C, in increasing order

# Samples for one binary problem in the first round, and the largest factor between two rounds.
_FIRST_ROUND_SAMPLES = 600
_MIN_SAMPLES_PER_CLASS = 30
_MAX_ROUND_GROWTH = 9
# Beyond this many samples, the best parameters change too slowly to justify a round on all samples.
_LAST_ROUND_SAMPLES = 20_000
# A round tests up to this multiple of its training samples, and uses enough folds to test about the target count.
_TEST_TO_TRAIN_RATIO = 6
_TARGET_TEST_COUNT = 2500

_MIN_TOL = 1e-3
_MAX_EXHAUSTIVE_TOL = 0.05
_MAX_TOL_SAMPLES = 5000
_HALVING_TOL = 0.1
_MAX_LATE_LOCAL_STEPS = 3  # moves of the best candidate in a round after the first

# Thresholds, in standard errors of the difference between two scores.
_ELIMINATION_THRESHOLD = 2.0  # too far behind for the next round
_KERNEL_TIE_THRESHOLD = 1.0  # as good as a more complex kernel
_PARAMETER_TIE_THRESHOLD = 0.5  # as good as more complex parameters of the same kernel
_SIGNAL_THRESHOLD = 3.0  # on pure noise, the best of about thirty candidates exceeds the baseline by less


@dataclass(frozen=True, eq=False)
class SearchContext:
    """What all rounds of a search share."""

    dataset: SearchDataset
    scoring: ScoringConfig
    options: SolverOptions
    backend: Backend
    progress: ProgressBar
    checkpoint: Checkpoint | None


class SearchRound:
    """`train_count` and `test_count` are the approximate sizes of the subsample, over all folds."""

    def __init__(
        self,
        context: SearchContext,
        train_count: int,
        test_count: int,
        fold_count: int,
        tol: float,
        *,
        is_approximate: bool,
    ) -> None:
        dataset = context.dataset
        subsample = dataset.create_subsample(train_count, test_count, fold_count)
        self.context = context
        self.folds = subsample.folds
        self.scores: dict[Candidate, Score] = {}
        # In a typical fold.
        self.train_count = round(sum(np.count_nonzero(fold.train_weights) for fold in self.folds) / len(self.folds))
        self._tol = tol
        self._is_approximate = is_approximate
        self._scorer = RoundScorer(context.scoring, dataset, subsample.test_subsets)
        self._evaluator = FoldEvaluator(
            subsample.X,
            subsample.targets,
            subsample.train_count,
            dataset.class_count,
            context.scoring.is_calibrated,
            context.backend,
        )
        self._runner = TaskRunner(self._evaluator, context.options, context.checkpoint, context.backend)

    @property
    def is_pooled(self) -> bool:
        return self._scorer.is_pooled

    def get_best_candidate(self, kernels: Container[object] | None = None) -> Candidate | None:
        """Return the candidate with the highest score among `kernels`, and among equal ones the simplest."""
        values = {
            candidate: score.value
            for candidate, score in self.scores.items()
            if (kernels is None or candidate.kernel in kernels) and not math.isnan(score.value)
        }
        if not values:
            return None
        max_value = max(values.values())
        tied = [candidate for candidate, value in values.items() if value >= max_value - 1e-12 * abs(max_value)]
        return min(tied or values, key=lambda candidate: candidate.complexity)  # nothing ties with an infinite score

    def get_best_candidate_per_kernel(self) -> list[Candidate]:
        kernels = dict.fromkeys(candidate.kernel for candidate in self.scores)
        return [best for kernel in kernels if (best := self.get_best_candidate([kernel]))]

    def exceeds_baseline(self, threshold: float) -> bool:
        """Return whether the best candidate is better than a constant by `threshold` standard errors."""
        best = self.get_best_candidate()
        return best is not None and self._scorer.score_baseline().is_significantly_worse(self.scores[best], threshold)

    def score_candidates(self, candidates: Iterable[Candidate], progress_fraction: float = 0.0) -> None:
        """Score the new candidates until the deadline, and advance the progress bar by `progress_fraction`."""
        paths_by_key: dict[Candidate, _Path] = {}
        for candidate in dict.fromkeys(candidates):
            if candidate not in self.scores:
                paths_by_key.setdefault(candidate._replace(C=0.0), []).append(candidate)
        if not paths_by_key:
            return
        paths = [sorted(path, key=lambda candidate: candidate.C) for path in paths_by_key.values()]
        # The most expensive start first, so that the threads finish together.
        paths.sort(key=lambda path: path[-1].effective_penalty, reverse=True)
        max_output_count = max(self._evaluator.class_count, 1)
        if self._evaluator.returns_pair_values:
            max_output_count **= 2
        test_count = sum(len(fold.test_indices) for fold in self.folds)
        values_per_path = test_count * max_output_count * max(map(len, paths))
        for batch in generate_slices(len(paths), max(_MAX_PENDING_VALUES // values_per_path, 1)):
            self._score_paths(paths[batch], progress_fraction / len(paths))

    def _should_split_folds(self, path_count: int) -> bool:
        """Return whether each fold gets its own task, for more parallelism. Folds in one task share kernel values."""
        evaluator = self._evaluator
        cost_model = self.context.backend.cost_model
        typical_pair_size = 2 * evaluator.train_count / max(evaluator.class_count, 2)
        if cost_model.is_batched or typical_pair_size <= cost_model.max_dense_path_samples:
            return False
        if evaluator.class_count <= 2 and evaluator.get_row_layout().entry_cost < cost_model.min_cached_entry_cost:
            return True
        return count_worker_threads() > path_count

    def _score_paths(self, paths: list[_Path], progress_per_path: float) -> None:
        progress = self.context.progress
        folds_per_task = 1 if self._should_split_folds(len(paths)) else len(self.folds)
        fold_slices = generate_slices(len(self.folds), folds_per_task)
        tasks = []
        for path in paths:
            task = self._create_task(path)
            tasks += [task._replace(folds=task.folds[fold_slice]) for fold_slice in fold_slices]
        postfix = f"{self.train_count:,} rows"
        results = self._runner.run_tasks(tasks, lambda: progress.advance(progress_per_path / len(fold_slices), postfix))
        for path, task_slice in zip(paths, generate_slices(len(tasks), len(fold_slices)), strict=True):
            fold_values = [values for result in results[task_slice] if result is not None for values in result]
            if len(fold_values) == len(self.folds):
                self.scores |= zip(path, self._scorer.score_path(np.concatenate(fold_values, axis=2)), strict=True)

    def _create_task(self, path: _Path) -> PathTask:
        first = path[0]
        kernel_values = {name: value for name, value in first.parameters.items() if name in KernelParameters._fields}
        return PathTask(
            kernel_parameters=KernelParameters(**kernel_values),
            epsilon=first.epsilon or 0.0,
            C_values=tuple(candidate.C for candidate in path),
            criteria=self._get_stopping_criteria(first),
            folds=self._apply_class_weight(first),
        )

    def _get_stopping_criteria(self, candidate: Candidate) -> StoppingCriteria:
        target_scale = self.context.dataset.target_std or 1.0
        tol = self._tol
        if candidate.epsilon is not None:
            # A narrow tube needs an accurate solution, so the tolerance shrinks with epsilon.
            tol = max(tol * min(target_scale, 15 * candidate.epsilon), 1e-3 * min(target_scale, 1))
        if not self._is_approximate:
            return StoppingCriteria(tol, _EXACT_STEPS_PER_SAMPLE, tol)
        # Only a linear model on unscaled features is both too slow for SMO and cheap for Newton's method.
        acceptable_violation = target_scale if candidate.kernel == "linear" else 1e6 * target_scale
        return StoppingCriteria(tol, _APPROXIMATE_STEPS_PER_SAMPLE, acceptable_violation)

    def _apply_class_weight(self, candidate: Candidate) -> list[Fold]:
        """Return the folds with the class weights multiplied in. "balanced" uses each fold's own training samples."""
        classes = self.context.scoring.classes
        if candidate.class_weight is None or classes is None:
            return self.folds
        class_weight = (
            dict(candidate.class_weight) if isinstance(candidate.class_weight, tuple) else candidate.class_weight
        )
        codes = self._evaluator.targets[: self._evaluator.train_count].astype(np.intp)
        folds = []
        for fold in self.folds:
            factors = compute_class_weights(class_weight, classes, np.bincount(codes, fold.train_weights, len(classes)))
            folds.append(Fold(fold.train_weights * factors[codes], fold.test_indices))
        return folds


class SearchHistory(NamedTuple):
    rounds: list[SearchRound]
    selected: Candidate | None  # None if no candidate has a score
    is_timed_out: bool


def run_exhaustive_search(context: SearchContext, space: SearchSpace) -> SearchHistory:
    """Score every candidate on all samples and folds, and select the first with the highest score."""
    dataset = context.dataset
    tol = _MIN_TOL
    if context.scoring.scorer is None:
        # A loose tolerance changes accuracy or R² as a few rows would, so it grows with the sample count.
        # Other scores may depend on ranks, which need the tight one.
        tol = min(max(_MAX_EXHAUSTIVE_TOL * len(dataset) / _MAX_TOL_SAMPLES, _MIN_TOL), _MAX_EXHAUSTIVE_TOL)
    only_round = SearchRound(context, len(dataset), len(dataset), len(dataset.folds), tol, is_approximate=False)
    only_round.score_candidates(space.candidates, progress_fraction=1.0)
    scores = only_round.scores
    scored = [
        candidate for candidate in space.candidates if candidate in scores and not math.isnan(scores[candidate].value)
    ]
    selected = max(scored, key=lambda candidate: scores[candidate].value, default=None)
    return SearchHistory([only_round], selected, context.options.is_past_deadline())


def run_successive_halving(context: SearchContext, space: SearchSpace) -> SearchHistory:
    """Score the candidates on a subsample, and the competitive ones on larger ones. Explore `space.grid`, if any."""
    dataset = context.dataset
    options = context.options
    grid = space.grid
    candidates = space.candidates
    round_sizes = _compute_round_sizes(len(dataset), dataset.class_count)
    tol = _HALVING_TOL if context.scoring.scorer is None else _HALVING_TOL / 10
    rounds: list[SearchRound] = []
    seconds_per_work_unit = 0.0  # measured from the second round on
    skipped_round = False
    for size in round_sizes:
        is_first = not rounds
        test_count = _TEST_TO_TRAIN_RATIO * size
        fold_count = len(dataset.folds)
        if not is_first:
            fold_count = min(fold_count, math.ceil(_TARGET_TEST_COUNT * fold_count / min(test_count, len(dataset))))
        work_units = fold_count * size**1.5
        start_time = time.monotonic()
        if not is_first and start_time + seconds_per_work_unit * work_units > options.deadline:
            skipped_round = True  # it would not finish, so the final fit gets its time
            break

        current = SearchRound(context, size, test_count, fold_count, tol, is_approximate=True)
        progress_fraction = size / sum(round_sizes) / 2
        current.score_candidates(candidates, progress_fraction)
        if not is_first:
            seconds_per_work_unit = (time.monotonic() - start_time) / work_units
            if not all(candidate in current.scores for candidate in candidates):
                break  # timed out, so the previous round is more reliable
        rounds.append(current)
        if grid is not None:
            if is_first and not current.exceeds_baseline(_SIGNAL_THRESHOLD):
                current.score_candidates(grid.get_extended_candidates())
            _run_local_search(current, grid, progress_fraction, is_first_round=is_first)

        best = current.get_best_candidate()
        if best is None or options.is_past_deadline() or size == round_sizes[-1]:
            break
        if grid is None:
            candidates = _select_top_candidates(current, best)
        else:
            candidates = _select_next_candidates(current, best, grid)
            if not current.exceeds_baseline(_SIGNAL_THRESHOLD):
                candidates += _select_inconclusive_candidates(current, is_first_round=is_first)
    selected = _select_final_candidate(rounds[-1], len(dataset))
    return SearchHistory(rounds, selected, skipped_round or options.is_past_deadline())


def _compute_round_sizes(sample_count: int, class_count: int) -> list[int]:
    """Return each round's sample count. More classes get more samples, as a class pair trains on its own only."""
    class_factor = math.sqrt(max(class_count, 2) / 2)
    first = max(_FIRST_ROUND_SAMPLES * class_factor, _MIN_SAMPLES_PER_CLASS * class_count)
    last = min(sample_count, max(_LAST_ROUND_SAMPLES * class_factor, sample_count / 2))
    if last < 1.75 * first:
        return [round(last)]
    step_count = math.ceil(math.log(last / first, _MAX_ROUND_GROWTH))
    return [round(first * (last / first) ** (step / step_count)) for step in range(step_count + 1)]


def _is_worth_exploring(
    current: SearchRound, candidate: Candidate, kernel_bests: list[Candidate], best: Candidate, *, is_first_round: bool
) -> bool:
    """Return whether to score the neighbors of `candidate`, which is the best of its kernel."""
    scores = current.scores
    if candidate.kernel == "poly":  # expensive, and seldom better than the radial kernel
        return not any(
            scores[other].is_within_tolerance(scores[candidate], _KERNEL_TIE_THRESHOLD)
            for other in kernel_bests
            if other != candidate
        )
    if candidate.kernel == "linear":
        threshold = _ELIMINATION_THRESHOLD if is_first_round else 0
        return not scores[candidate].is_significantly_worse(scores[best], threshold)
    return True


def _get_tied_candidates(current: SearchRound, reference: Candidate) -> list[Candidate]:
    reference_score = current.scores[reference]
    return [
        candidate
        for candidate, score in current.scores.items()
        if not score.is_significantly_worse(reference_score, _KERNEL_TIE_THRESHOLD)
    ]


def _run_local_search(current: SearchRound, grid: LogGrid, progress_fraction: float, *, is_first_round: bool) -> None:
    """Score the neighbors of each kernel's best candidate, for as long as the best improves significantly."""
    scores = current.scores
    centers: dict[object, Candidate] = {}  # by kernel
    for step in itertools.count():
        best = current.get_best_candidate()
        if best is None or current.context.options.is_past_deadline():
            return
        is_error_negligible = max(1 - scores[best].value, 0) < scores[best].min_difference
        if not is_first_round and (step == _MAX_LATE_LOCAL_STEPS or is_error_negligible):
            return
        kernel_bests = current.get_best_candidate_per_kernel()
        neighbors = []
        for candidate in kernel_bests:
            if not _is_worth_exploring(current, candidate, kernel_bests, best, is_first_round=is_first_round):
                continue
            center = centers.get(candidate.kernel)
            if center is None or scores[center].is_significantly_worse(scores[candidate], _PARAMETER_TIE_THRESHOLD):
                centers[candidate.kernel] = candidate
                # Fits in later rounds are expensive, so only a significant slope is followed there.
                plateau = [] if is_first_round else _get_tied_candidates(current, candidate)
                gamma_factor = 4 if is_first_round else 2
                neighbors += grid.get_neighbors(candidate, gamma_factor, scores[candidate].mean_absolute_error, plateau)
        if all(neighbor in scores for neighbor in neighbors):
            return
        progress_fraction /= 2
        current.score_candidates(neighbors, progress_fraction)


def _select_simplest(current: SearchRound, best: Candidate, candidates: Iterable[Candidate]) -> Candidate:
    scores = current.scores
    tied = [other for other in candidates if scores[other].is_within_tolerance(scores[best], _PARAMETER_TIE_THRESHOLD)]
    return min([best, *tied], key=lambda candidate: candidate.complexity)


def _get_path_candidates(current: SearchRound, candidate: Candidate) -> list[Candidate]:
    """Return the scored candidates that equal `candidate` except in C."""
    return [other for other in current.scores if other._replace(C=candidate.C) == candidate]


def _select_top_candidates(current: SearchRound, best: Candidate) -> list[Candidate]:
    """Return the points of a `param_grid` for the next round: the best quarter, and others close to the best."""
    scores = current.scores
    ranked = [candidate for candidate, score in scores.items() if not math.isnan(score.value)]
    ranked.sort(key=lambda candidate: -scores[candidate].value)
    top_count = len(ranked) // 4 + 1
    return ranked[:top_count] + [
        candidate
        for candidate in ranked[top_count:]
        if not scores[candidate].is_significantly_worse(scores[best], 2 * _ELIMINATION_THRESHOLD)
    ]


def _select_next_candidates(current: SearchRound, best: Candidate, grid: LogGrid) -> list[Candidate]:
    """Return the initial candidates of the next round, for each kernel that is still competitive."""
    scores = current.scores
    candidates = []
    for kernel_best in current.get_best_candidate_per_kernel():
        if kernel_best.kernel == "linear":
            if not scores[kernel_best].is_significantly_worse(scores[best], _ELIMINATION_THRESHOLD):
                candidates += grid.get_successors(kernel_best)
        elif kernel_best.kernel == "poly":
            if kernel_best == best:
                candidates.append(kernel_best)
        else:
            # More samples favor a narrower kernel, so the narrowest of the tied candidates continues.
            tied = [other for other in _get_tied_candidates(current, kernel_best) if other.kernel == kernel_best.kernel]
            narrowest = max(tied, key=lambda candidate: (candidate.gamma or 0, scores[candidate].value))
            simplest = _select_simplest(current, narrowest, _get_path_candidates(current, narrowest))
            candidates += grid.get_successors(simplest)
    return candidates


def _select_inconclusive_candidates(current: SearchRound, *, is_first_round: bool) -> list[Candidate]:
    """Return further candidates to retain after a round that found no signal, and so ruled nothing out."""
    candidates = [best for best in current.get_best_candidate_per_kernel() if best.kernel == "linear"]
    if is_first_round:
        candidates += [
            candidate
            for candidate in current.scores
            if candidate.kernel == "rbf"
            and median_high(other.C for other in _get_path_candidates(current, candidate)) == candidate.C
        ]
    return candidates


def _select_final_candidate(last_round: SearchRound, sample_count: int) -> Candidate | None:
    """Return the simplest kernel that ties with the best, with its simplest parameters that tie."""
    best = last_round.get_best_candidate()
    if best is None:
        return None
    scores = last_round.scores
    threshold = _KERNEL_TIE_THRESHOLD if last_round.exceeds_baseline(_SIGNAL_THRESHOLD) else _SIGNAL_THRESHOLD
    tied = [
        candidate
        for candidate in last_round.get_best_candidate_per_kernel()
        if candidate == best or scores[candidate].is_within_tolerance(scores[best], threshold)
    ]
    simplest = min(tied, key=lambda candidate: candidate.complexity)
    if 2 * last_round.train_count < sample_count:
        return simplest  # the final fit has many more samples, which support less regularization
    return _select_simplest(last_round, simplest, (other for other in scores if other.kernel == simplest.kernel))
