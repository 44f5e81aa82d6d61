"""The fit that all Nyström estimators share: on the first pass's sample if it is complete, or else in more passes."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from gramfit.backends.registry import get_backend
from gramfit.estimators.base import (
    KERNEL_ESTIMATOR_RULES,
    SOLVER_RULES,
    BaseKernelEstimator,
    ViolationTracker,
    compute_deadline,
    warn_if_not_converged,
)
from gramfit.estimators.kernel_model import KernelExpansion, KernelModelState
from gramfit.estimators.multiclass import WeightedClasses
from gramfit.estimators.nystroem.sampling import (
    FirstPassStatistics,
    FirstPassTask,
    HashHoldout,
    SourceWithoutHoldout,
    TrainingSource,
    compute_cross_validated_values,
    encode_labels,
)
from gramfit.kernels.resolution import is_precomputed, resolve_kernel
from gramfit.parallel.chunks import BottomKSample, Chunk, ChunkSource, LocalSource, check_chunk_weights
from gramfit.parallel.partitions import DaskSource, is_dask_collection
from gramfit.solvers.certificate import ApproximateCertificate
from gramfit.solvers.nystroem.problem import NystroemBasis, NystroemProblem, NystroemSolution
from gramfit.solvers.svm.out_of_fold import OutOfFoldValues
from gramfit.utils.progress import ProgressBar
from gramfit.utils.resources import check_memory, get_memory_budget
from gramfit.utils.typing import Array, Matrix, MatrixLike, VectorLike
from gramfit.utils.validation import POSITIVE_INTEGER, RANDOM_STATE, validate_features, validate_sample_weight

# If a larger fraction of the rows was held out, a second fit includes them.
_MAX_UNUSED_FRACTION = 0.05

type Solver = Callable[[NystroemProblem], NystroemSolution]

type RandomStateLike = int | np.random.RandomState | np.random.Generator | None
type ChunkLike = tuple[MatrixLike, VectorLike] | tuple[MatrixLike, VectorLike, VectorLike | None]

NYSTROEM_RULES = {
    **KERNEL_ESTIMATOR_RULES,
    **SOLVER_RULES,
    "n_components": POSITIVE_INTEGER,
    "random_state": RANDOM_STATE,
}
# A fit holds at least nine float64 matrices of shape (n_components, n_components).
_BYTES_PER_LANDMARK_PAIR = 9 * 8
STALL_REMEDY = "Scale the columns and the target, regularize more, or raise tol."


class _TrainingOutcome(NamedTuple):
    solution: NystroemSolution
    out_of_fold: OutOfFoldValues | None  # if the model is to be calibrated
    read_count: int  # passes over the source, including the first


def _create_expansion(basis: NystroemBasis, solution: NystroemSolution) -> KernelExpansion:
    coef = basis.compute_kernel_coefficients(solution.weights)
    landmarks = basis.landmarks
    return KernelExpansion(landmarks.kernel, landmarks.center, landmarks.X, coef[:, :-1].copy(), coef[:, -1].copy())


def _create_certificate(problem: NystroemProblem, outcome: _TrainingOutcome) -> ApproximateCertificate:
    solution = outcome.solution
    return ApproximateCertificate(
        converged=solution.reason == "converged",
        violation=solution.violation,
        primal=float(solution.primal.sum()),
        dual=float(solution.dual.sum()),
        convex=True,
        reason=solution.reason,
        basis=len(problem.basis),
        rows=problem.row_count,
        passes=outcome.read_count,
    )


def _train_on_sample(
    solve: Solver, problem: NystroemProblem, classes: Array | None, *, calibrate: bool
) -> _TrainingOutcome:
    """Solve a problem whose sample is complete, without reading the source again."""

    def solve_on_sample(sample: BottomKSample) -> NystroemSolution:
        source = LocalSource.from_chunk(sample.rows)
        total_weight = float(sample.rows.weights.sum())
        return solve(replace(problem, source=source, sample=sample, row_count=len(sample), total_weight=total_weight))

    def fit_fold(sample: BottomKSample) -> KernelExpansion:
        return _create_expansion(problem.basis, solve_on_sample(sample))

    solution = solve_on_sample(problem.sample)
    out_of_fold = None
    if calibrate:
        out_of_fold = compute_cross_validated_values(problem.sample, classes, fit_fold, problem.basis.landmarks.backend)
    return _TrainingOutcome(solution, out_of_fold, read_count=1)


def _train_in_passes(
    solve: Solver, problem: NystroemProblem, classes: Array | None, statistics: FirstPassStatistics, *, calibrate: bool
) -> _TrainingOutcome:
    """Solve a problem whose sample is incomplete."""
    out_of_fold = None
    read_count = 1
    if calibrate:
        labels = [None] if classes is None else classes
        holdout = HashHoldout.from_row_counts(np.array([statistics.class_row_counts[label] for label in labels]))
        solution = solve(replace(problem, source=SourceWithoutHoldout(problem.source, holdout)))
        expansion = _create_expansion(problem.basis, solution)
        out_of_fold = holdout.compute_values(problem.source, expansion, problem.basis.landmarks.backend)
        read_count += solution.pass_count + 1
        if holdout.fraction <= _MAX_UNUSED_FRACTION or time.monotonic() >= problem.deadline:
            return _TrainingOutcome(solution, out_of_fold, read_count)
    solution = solve(problem)
    return _TrainingOutcome(solution, out_of_fold, read_count + solution.pass_count)


def get_max_components(memory_bytes: float) -> int:
    """Return the largest `n_components` whose square matrices fit in `memory_bytes`."""
    return math.isqrt(int(memory_bytes // _BYTES_PER_LANDMARK_PAIR))


def _resolve_seed(random_state: RandomStateLike) -> int:
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(4))
    return int(random_state or 0)


class BaseNystroem(BaseKernelEstimator):
    """Base class of the estimators whose weight vector is confined to the span of `n_components` training samples."""

    n_components: int
    tol: float
    cache_size: float | None
    verbose: bool
    max_iter: int
    max_time: float | None
    random_state: RandomStateLike

    certificate_: ApproximateCertificate
    n_iter_: int

    def fit(self, X: MatrixLike, y: VectorLike, sample_weight: VectorLike | None = None) -> Self:
        """Fit the model to samples in memory or in Dask.

        If this raises, the estimator is unchanged.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask array or data frame} of shape (n_samples, n_features)
            Training samples.
        y : array-like or Dask collection of shape (n_samples,)
            Class labels or regression targets. `NystroemRidge` also accepts the shape (n_samples, n_targets).
        sample_weight : array-like or Dask collection of shape (n_samples,), default=None
            Non-negative weights. An integer weight is equivalent to repeating the sample.

        Returns
        -------
        self : object
            The fitted estimator.

        See Also
        --------
        fit_chunks : Fit to samples that are read in chunks.
        """
        with self._fit_context():
            if is_dask_collection(X):
                self._fit_source(DaskSource(self._validate_chunk, X, y, sample_weight))
            else:
                chunk = self._validate_chunk(X, y, sample_weight, reset=True)
                validate_sample_weight(chunk.weights, len(chunk.y))  # rejects weights that are all zero
                self._fit_source(LocalSource.from_chunk(chunk), max_row_count=len(chunk.y))
        warn_if_not_converged(self, self.certificate_, stall_remedy=STALL_REMEDY)
        return self

    def fit_chunks(self, chunks: Callable[[], Iterable[ChunkLike]]) -> Self:
        """Fit the model to samples that are read in chunks, with the result of `fit` on all of them.

        Parameters
        ----------
        chunks : callable
            Returns an iterable of ``(X, y)`` or ``(X, y, sample_weight)`` tuples, each as in `fit`. It is called
            once for each pass, and must return the same samples each time.

        Returns
        -------
        self : object
            The fitted estimator.

        See Also
        --------
        fit : Fit to samples in memory or in Dask.
        """
        if not callable(chunks):
            raise TypeError(
                "Expected chunks to be a function that returns the chunks, because fit_chunks reads them several "
                f"times. Got a {type(chunks).__name__}. For a list, pass `lambda: chunks`."
            )
        is_first_chunk = True

        def read_chunks() -> Iterator[Chunk]:
            nonlocal is_first_chunk
            for chunk_index, (X, y, *sample_weight) in enumerate(chunks()):
                if not np.shape(X)[0]:  # type: ignore[arg-type]  # it also reads the `shape` of other containers
                    continue
                try:
                    chunk = self._validate_chunk(X, y, *sample_weight, reset=is_first_chunk)
                except ValueError as error:
                    raise ValueError(f"In the chunk at index {chunk_index}: {error}") from None
                is_first_chunk = False
                yield chunk

        with self._fit_context():
            self._fit_source(LocalSource(read_chunks))
        warn_if_not_converged(self, self.certificate_, stall_remedy=STALL_REMEDY)
        return self

    @property
    def components_(self) -> Matrix:
        """The landmarks: up to `n_components` training samples, of shape (n_landmarks, n_features)."""
        return self._get_state().expansion.vectors

    @contextmanager
    def _fit_context(self) -> Iterator[None]:
        """Also reject an unsupported kernel, before any sample is read."""
        with super()._fit_context():
            if is_precomputed(self.kernel):
                raise ValueError(
                    f"{type(self).__name__} avoids computing the kernel matrix, so it does not accept a precomputed "
                    "one. Pass the samples and a kernel, or use the exact estimator."
                )
            kernel = resolve_kernel(self._get_kernel_parameters(), variance=1.0, feature_count=1).kernel
            get_backend(self.device).check_kernel(kernel)
            yield

    def _validate_features(self, X: Any, *, reset: bool) -> Matrix:
        """Samples are hashed, so they must be numeric even if the kernel is a function."""
        return validate_features(self, X, reset=reset)

    def _validate_targets(self, y: Any, row_count: int, *, reset: bool) -> Array:
        """Return labels of shape (row_count,), or targets of shape (row_count, target_count)."""
        raise NotImplementedError

    def _validate_chunk(self, X: Any, y: Any, sample_weight: Any = None, *, reset: bool) -> Chunk:
        X = self._validate_features(X, reset=reset)
        row_count = X.shape[0]
        return Chunk(
            X, self._validate_targets(y, row_count, reset=reset), check_chunk_weights(sample_weight, row_count)
        )

    def _create_first_pass_task(self, memory_budget: int, seed: int) -> FirstPassTask:
        return FirstPassTask(int(self.n_components), memory_budget, seed, is_classification=False)

    def _select_classes(self, statistics: FirstPassStatistics) -> WeightedClasses | None:
        return None

    def _solve_problem(self, classes: WeightedClasses | None, problem: NystroemProblem) -> NystroemSolution:
        raise NotImplementedError

    @property
    def _is_calibration_enabled(self) -> bool:
        return False

    def _complete_state(self, state: KernelModelState, out_of_fold: OutOfFoldValues | None) -> KernelModelState:
        """Add the subclass's own fields. `out_of_fold` is None unless calibration is enabled."""
        raise NotImplementedError

    def _set_state(self, state: KernelModelState) -> None:
        super()._set_state(state)
        self.n_iter_ = int(state.iteration_counts[0])

    def _fit_source(
        self,
        source: ChunkSource,
        *,
        max_row_count: float = math.inf,
        landmarks: Matrix | None = None,
        is_file_backed: bool = False,
    ) -> None:
        backend = get_backend(self.device)
        deadline = compute_deadline(self.max_time)
        memory_budget = get_memory_budget(self.cache_size)
        landmark_count = int(min(self.n_components, max_row_count))
        check_memory(
            _BYTES_PER_LANDMARK_PAIR * landmark_count**2,
            f"A basis of {landmark_count:,} landmarks",
            lambda usable_bytes: f"Decrease n_components to {get_max_components(usable_bytes):,} or less.",
        )
        title = f"Fitting {type(self).__name__}"
        with ProgressBar(title, 1, verbose=bool(self.verbose), persistent=True) as progress_bar:
            statistics = source.map_reduce(
                self._create_first_pass_task(memory_budget, _resolve_seed(self.random_state))
            )
            if statistics is None or not (statistics.moments.total_weight or any(statistics.class_totals.values())):
                raise ValueError("There are no rows with a weight above zero. Pass at least one.")
            weighted_classes = self._select_classes(statistics)
            classes = None if weighted_classes is None else weighted_classes.classes
            sample = statistics.sample
            if classes is not None:
                sample = replace(sample, rows=encode_labels(classes, sample.rows))
            kernel, gamma = resolve_kernel(self._get_kernel_parameters(), statistics.variance, self.n_features_in_)
            if landmarks is None:
                landmarks = statistics.landmarks.rows.X
            tracker = ViolationTracker(progress_bar, self.tol)
            problem = NystroemProblem(
                source=TrainingSource(source, statistics.row_count, classes),
                basis=NystroemBasis.from_candidates(backend, kernel, landmarks),
                sample=sample,
                row_count=statistics.row_count,
                total_weight=statistics.moments.total_weight,
                tol=float(self.tol),
                memory_budget=memory_budget,
                max_passes=math.inf if self.max_iter == -1 else self.max_iter,
                deadline=deadline,
                callback=tracker,
                is_file_backed=is_file_backed,
            )
            solve = partial(self._solve_problem, weighted_classes)
            if sample.is_complete:
                outcome = _train_on_sample(solve, problem, classes, calibrate=self._is_calibration_enabled)
            else:
                outcome = _train_in_passes(solve, problem, classes, statistics, calibrate=self._is_calibration_enabled)
            tracker.finish(outcome.solution.violation)
        state = KernelModelState(
            expansion=_create_expansion(problem.basis, outcome.solution),
            certificate=_create_certificate(problem, outcome),
            gamma=gamma,
            feature_count=self.n_features_in_,
            feature_names=getattr(self, "feature_names_in_", None),
            iteration_counts=np.array([outcome.solution.pass_count]),
            classes=classes,
            class_weight=None if weighted_classes is None else weighted_classes.class_weight,
        )
        self._set_state(self._complete_state(state, outcome.out_of_fold))


def fit_from_source[Estimator: BaseNystroem](
    estimator: Estimator, source: ChunkSource, X: Any, y: Any, landmarks: Matrix | None = None
) -> Estimator:
    """Fit `estimator` to a source that parses files into chunks, which are not validated again.

    X and y are some of the source's rows, and define the feature count and the target shape. `landmarks`, if passed,
    replace those that the first pass would sample.
    """
    with estimator._fit_context():
        estimator._validate_chunk(X, y, reset=True)
        estimator._fit_source(source, landmarks=landmarks, is_file_backed=True)
    warn_if_not_converged(estimator, estimator.certificate_, stall_remedy=STALL_REMEDY)
    return estimator
