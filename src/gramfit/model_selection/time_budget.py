"""The final fit under a time limit: exact if trial fits predict that it will finish, and otherwise a Nyström model."""

import inspect
import math
import time
import warnings
from typing import Any, NamedTuple

from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from gramfit.estimators.base import warn_if_not_converged
from gramfit.estimators.nystroem.base import STALL_REMEDY, get_max_components
from gramfit.estimators.nystroem.estimators import NystroemSVC, NystroemSVR
from gramfit.estimators.svm.classification import SVC
from gramfit.estimators.svm.regression import SVR
from gramfit.kernels import Linear
from gramfit.model_selection.fold_data import SearchDataset
from gramfit.utils.resources import get_memory_budget
from gramfit.utils.typing import Array, Floats, Matrix

type FinalEstimator = SVC | SVR | NystroemSVC | NystroemSVR

_PLANNED_FRACTION = 0.8  # of the remaining time, because forecasts are imprecise
_FIRST_TRIAL_SAMPLES = 500  # for one class pair
_MIN_EXTRAPOLATION_RATIO = 8  # trials end once the data have fewer than this multiple of their samples
_LAST_TRIAL_FRACTION = 0.02  # a trial that takes this fraction of the time is the last
_WORST_CASE_EXPONENT = 2.5  # of the fit time as a power of the sample count, or of the landmark count
_FIRST_LANDMARK_COUNT = 100
_MIN_LANDMARK_GROWTH = 1.25
_MAX_LANDMARK_GROWTH = 3.0
_MIN_RELATIVE_GAIN = 0.003  # in the objective; after a smaller one, more landmarks do not justify their time


class BudgetedFit(NamedTuple):
    estimator: FinalEstimator
    explanation: str  # why the estimator is approximate; empty if it is exact


class _TimedFit(NamedTuple):
    estimator: NystroemSVC | NystroemSVR
    seconds: float


def measure_fit_time(estimator: Any, X: Matrix, y: Array, weights: Floats) -> float:
    """Fit without a ConvergenceWarning, and return the seconds that it took."""
    start_time = time.monotonic()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        estimator.fit(X, y, weights)
    return max(time.monotonic() - start_time, 1e-6)


def forecast_fit_time(estimator: SVC | SVR, dataset: SearchDataset, y: Array, available_seconds: float) -> float:
    """Extrapolate the seconds of an exact fit from growing subsamples. Return 0 for a small dataset.

    `y` has a value for each sample of `dataset`.
    """
    trial_size = round(_FIRST_TRIAL_SAMPLES * math.sqrt(max(dataset.class_count, 2) / 2))
    if len(dataset) < _MIN_EXTRAPOLATION_RATIO * trial_size:
        return 0.0
    trial = clone(estimator).set_params(max_time=5 * _LAST_TRIAL_FRACTION * available_seconds, verbose=False)
    previous_seconds = None
    while True:
        indices = dataset.compute_sampling_weights(trial_size).nonzero()[0]
        seconds = measure_fit_time(trial, dataset.X[dataset.row_indices[indices]], y[indices], dataset.weights[indices])
        ratio = len(dataset) / len(indices)
        fits_in_worst_case = seconds * ratio**_WORST_CASE_EXPONENT < _PLANNED_FRACTION * available_seconds
        # The first trial may include the time to load compiled code, so it cannot rule out the exact fit.
        is_last_trial = previous_seconds is not None and (
            ratio < _MIN_EXTRAPOLATION_RATIO or seconds > _LAST_TRIAL_FRACTION * available_seconds
        )
        if fits_in_worst_case or is_last_trial:
            exponent = 2.0
            if previous_seconds is not None and trial.certificate_.reason != "max_time":
                exponent = min(max(math.log2(seconds / previous_seconds), 1.5), 2.2)
            return float(seconds * ratio**exponent)
        previous_seconds = seconds
        trial_size *= 2


def _fit_nystroem_until(
    exact: SVC | SVR, X: Matrix, y: Array, weights: Floats, deadline: float
) -> NystroemSVC | NystroemSVR:
    """Fit with more and more landmarks, sized from the previous times, so that a finished model always exists."""
    estimator_class = NystroemSVC if isinstance(exact, SVC) else NystroemSVR
    shared_names = inspect.signature(estimator_class).parameters.keys() - {"tol", "max_time"}
    parameters = {name: value for name, value in exact.get_params(deep=False).items() if name in shared_names}
    max_landmark_count = get_max_components(get_memory_budget(exact.cache_size))
    landmark_count = _FIRST_LANDMARK_COUNT
    previous: _TimedFit | None = None
    while True:
        max_time = max(deadline - time.monotonic(), 1e-9)
        estimator = estimator_class(**parameters, n_components=landmark_count, max_time=max_time)
        seconds = measure_fit_time(estimator, X, y, weights)
        certificate = estimator.certificate_
        exponent = _WORST_CASE_EXPONENT
        if previous is not None:
            previous_certificate = previous.estimator.certificate_
            if previous_certificate.converged and not certificate.converged:
                return previous.estimator
            if certificate.primal > previous_certificate.primal * (1 - _MIN_RELATIVE_GAIN):
                return estimator
            # A pass is linear in the landmark count, and the work between passes is cubic.
            measured_exponent = math.log(seconds / previous.seconds, landmark_count / previous.estimator.n_components)
            exponent = min(max(1 + measured_exponent, 2), 3)
        if certificate.basis < landmark_count / 2:  # most landmarks are linearly dependent already
            return estimator
        affordable_growth = (_PLANNED_FRACTION * max(deadline - time.monotonic(), 0) / seconds) ** (1 / exponent)
        growth = min(affordable_growth, _MAX_LANDMARK_GROWTH, max_landmark_count / landmark_count)
        if growth < _MIN_LANDMARK_GROWTH:
            return estimator
        previous = _TimedFit(estimator, seconds)
        landmark_count = round(landmark_count * growth / 10) * 10


def fit_within_budget(
    estimator: SVC | SVR, dataset: SearchDataset, y: Array, weights: Floats, available_seconds: float
) -> BudgetedFit:
    """Fit `estimator` or its Nyström approximation to all rows of `dataset.X`."""
    deadline = time.monotonic() + available_seconds
    forecast_seconds = 0.0
    # A linear SVM's fit time is already about linear in the sample count.
    if not (estimator.kernel == "linear" or isinstance(estimator.kernel, Linear)):
        forecast_seconds = forecast_fit_time(estimator, dataset, y[dataset.row_indices], available_seconds)
    remaining_seconds = max(deadline - time.monotonic(), available_seconds / 2)
    if forecast_seconds <= _PLANNED_FRACTION * remaining_seconds:
        return BudgetedFit(estimator.set_params(max_time=remaining_seconds).fit(dataset.X, y, weights), "")
    approximation = _fit_nystroem_until(estimator, dataset.X, y, weights, time.monotonic() + remaining_seconds)
    warn_if_not_converged(approximation, approximation.certificate_, stall_remedy=STALL_REMEDY)
    rounded_forecast = float(f"{forecast_seconds:.2g}")
    return BudgetedFit(
        approximation,
        f"The model is approximate, on a Nyström basis of {approximation.certificate_.basis:,} rows: an exact fit was "
        f"forecast to take about {rounded_forecast:,g} s, and max_time left {remaining_seconds:.3g} s.",
    )
