"""What all estimators share: parameter checks, rollback of a failed fit, warnings, and kernel prediction."""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Self

from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from gramfit.backends.registry import get_backend
from gramfit.estimators.kernel_model import KernelModelState
from gramfit.exceptions import DeviceError
from gramfit.kernels import Kernel
from gramfit.kernels.resolution import (
    KERNEL_RULES,
    GammaLike,
    KernelLike,
    KernelParameters,
    accepts_objects,
    is_precomputed,
    resolve_kernel,
)
from gramfit.parallel.partitions import support_dask_input
from gramfit.solvers.certificate import Certificate, LinearCertificate
from gramfit.utils.matrices import is_framework_array
from gramfit.utils.progress import ProgressBar
from gramfit.utils.resources import resolve_n_jobs
from gramfit.utils.threads import use_threads
from gramfit.utils.typing import Array, Floats, Matrix, MatrixLike
from gramfit.utils.validation import (
    DEVICE,
    MAX_ITER,
    N_JOBS,
    POSITIVE,
    POSITIVE_OR_NONE,
    VERBOSE,
    Rule,
    check_parameters,
    convert_to_objects,
    validate_features,
)

KERNEL_ESTIMATOR_RULES = {**KERNEL_RULES, "n_jobs": N_JOBS, "device": DEVICE}
SOLVER_RULES = {
    "tol": POSITIVE,
    "cache_size": POSITIVE_OR_NONE,
    "verbose": VERBOSE,
    "max_iter": MAX_ITER,
    "max_time": POSITIVE_OR_NONE,
}


class BaseGramfitEstimator(BaseEstimator):
    """Base class of all estimators."""

    _parameter_rules: ClassVar[Mapping[str, Rule]]

    n_jobs: int | None

    n_features_in_: int
    feature_names_in_: Array

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Fitted state is on the host, so a model that was pickled on a GPU can predict where there is none."""
        super().__setstate__(state)
        if state.get("device", "cpu") != "cpu" and "_state" in state:
            try:
                get_backend(state["device"])
            except DeviceError as error:
                warnings.warn(f"The unpickled {type(self).__name__} now has device='cpu'. {error}", stacklevel=2)
                self.__dict__["device"] = "cpu"

    @contextmanager
    def _fit_context(self) -> Iterator[None]:
        """Check the parameters and provide the threads of a fit. If it raises, the estimator is unchanged."""
        check_parameters(self, self._parameter_rules)
        previous_attributes = vars(self).copy()
        try:
            with use_threads(resolve_n_jobs(self.n_jobs)):
                yield
        except BaseException:
            self.__dict__ = previous_attributes
            raise


def check_estimator_parameters(estimator: BaseGramfitEstimator) -> None:
    """Raise ParameterError if a parameter of `estimator` is invalid."""
    check_parameters(estimator, estimator._parameter_rules)


def compute_deadline(max_time: float | None) -> float:
    """Return the time on the monotonic clock that is `max_time` seconds from now."""
    return math.inf if max_time is None else time.monotonic() + max_time


def warn_if_not_converged(
    estimator: Any,
    certificate: Certificate,
    *,
    stall_remedy: str = "Scale the columns and the target, lower C, or raise tol.",
    stacklevel: int = 3,
) -> None:
    """Issue a ConvergenceWarning with the reason. The default `stacklevel` is for a call from `fit`."""
    if certificate.converged:
        return
    is_iterative = not isinstance(certificate, LinearCertificate)
    if is_iterative and certificate.reason == "max_iter":
        # The first two sentences are scikit-learn's, because programs filter warnings by that text.
        explanation = (
            f"Solver terminated early (max_iter={estimator.max_iter}).  Consider pre-processing your data with "
            "StandardScaler or MinMaxScaler. Or raise max_iter, or set it to -1."
        )
    elif is_iterative and certificate.reason == "max_time":
        explanation = f"Solver terminated early (max_time={estimator.max_time} s). Raise max_time, or set it to None."
    else:
        explanation = f"The solver stalled, because the problem is too ill-conditioned. {stall_remedy}"
    comparison = f", above tol={estimator.tol:g}" if is_iterative else f" and a gap of {certificate.gap:.3g}"
    warnings.warn(
        f"{explanation} {type(estimator).__name__} stopped with a violation of {certificate.violation:.3g}"
        f"{comparison}.",
        ConvergenceWarning,
        stacklevel=stacklevel,
    )


class ViolationTracker:
    """Advances a progress bar by one unit as the logarithm of one problem's violation falls to that of `tol`."""

    def __init__(self, progress_bar: ProgressBar, tol: float) -> None:
        self._progress_bar = progress_bar
        self._tol = tol
        self._initial_violation = 0.0
        self._completed_fraction = 0.0

    def __call__(self, violation: float) -> None:
        if self._progress_bar.is_visible and self._tol < violation < math.inf:
            self._initial_violation = self._initial_violation or violation
            fraction = math.log(self._initial_violation / violation) / math.log(self._initial_violation / self._tol)
            self._advance_to(0.95 * fraction, violation)

    def finish(self, violation: float) -> None:
        self._advance_to(1.0, violation)

    def _advance_to(self, fraction: float, violation: float) -> None:
        increment = max(fraction - self._completed_fraction, 0.0)
        self._completed_fraction += increment
        self._progress_bar.advance(increment, f"violation {violation:.2g}")


class BaseKernelEstimator(BaseGramfitEstimator):
    """Base class of the estimators whose fitted state is a `KernelModelState`."""

    kernel: KernelLike
    degree: int
    gamma: GammaLike
    coef0: float
    device: str

    gamma_: float
    certificate_: Certificate
    _state: KernelModelState

    def _get_kernel_parameters(self) -> KernelParameters:
        return KernelParameters(self.kernel, self.degree, self.gamma, self.coef0)

    def _validate_features(self, X: MatrixLike, *, reset: bool) -> Matrix:
        """Return a validated matrix, or an object array if the kernel is a function of other objects."""
        # A fit needs all of X on the device. Prediction copies host arrays there in batches.
        if self.device != "cpu" and (reset or is_framework_array(X)):
            backend = get_backend(self.device)
            backend.check_kernel(resolve_kernel(self._get_kernel_parameters(), variance=1.0, feature_count=1).kernel)
            X = backend.load_samples(X)
        if accepts_objects(self.kernel):
            objects = convert_to_objects(X)
            if objects is not None and (reset or self._state.expansion.vectors.dtype == object):
                self.__dict__.pop("n_features_in_", None)
                return objects
        return validate_features(self, X, reset=reset)

    @support_dask_input
    def _compute_outputs(self, X: MatrixLike, transform: Callable[[Floats], Array]) -> Array:
        """Validate X, and return `KernelExpansion.compute_outputs` on the estimator's device."""
        expansion = self._get_state().expansion
        backend = get_backend(self.device)
        with use_threads(resolve_n_jobs(self.n_jobs)):
            rows = self._validate_features(X, reset=False)
            if rows.shape[0] == 1:  # there is no progress to show
                return expansion.compute_outputs(rows, backend, transform)
            # KernelRidge has no `verbose`.
            with ProgressBar("Predicting", rows.shape[0], verbose=bool(getattr(self, "verbose", False))) as bar:
                return expansion.compute_outputs(rows, backend, transform, bar)

    def _get_state(self) -> KernelModelState:
        if "_state" not in self.__dict__:
            check_is_fitted(self)
        return self._state

    def _set_state(self, state: KernelModelState) -> None:
        """Store the state, and set the fitted attributes that are not properties."""
        self._state = state
        self.gamma_ = state.gamma
        self.certificate_ = state.certificate
        if state.feature_count is not None:
            self.n_features_in_ = state.feature_count
        if state.feature_names is not None:
            self.feature_names_in_ = state.feature_names
        if state.classes is not None and state.class_weight is not None:
            self.classes_ = state.classes
            self.class_weight_ = state.class_weight

    def get_fitted_state(self) -> KernelModelState:
        """Return everything that `fit` computed.

        Returns
        -------
        KernelModelState
            A frozen record of host arrays, which it shares with the estimator.

        See Also
        --------
        from_fitted_state : Create an estimator from the record.
        """
        state = self._get_state()
        # These two attributes are writable, and predictions follow them.
        return replace(
            state,
            feature_names=getattr(self, "feature_names_in_", None),
            classes=None if state.classes is None else self.classes_,
        )

    @classmethod
    def from_fitted_state(cls, state: KernelModelState, **parameters: Any) -> Self:
        """Create a fitted estimator without calling `fit`.

        Parameters
        ----------
        state : KernelModelState
            The result of `get_fitted_state` for an estimator of this class.
        **parameters : dict
            Constructor parameters.

        Returns
        -------
        estimator
            A fitted instance of this class.

        See Also
        --------
        get_fitted_state : Return the record of a fitted estimator.
        """
        estimator = cls(**parameters)
        estimator._set_state(state)
        return estimator

    @property
    def kernel_(self) -> Kernel:
        """The fitted model's kernel, as an object from `gramfit.kernels`."""
        return self._get_state().expansion.kernel

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = is_precomputed(self.kernel)
        return tags


def validate_prediction_input(estimator: BaseKernelEstimator, X: MatrixLike) -> Matrix:
    """Return X as the fitted `estimator` validates it in `predict`."""
    estimator._get_state()
    return estimator._validate_features(X, reset=False)
