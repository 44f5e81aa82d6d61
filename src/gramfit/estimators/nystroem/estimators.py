"""Classification, ε-insensitive regression and ridge regression on a Nyström basis."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from scipy.special import log_expit, log_softmax, softmax
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

from gramfit.estimators.calibration import (
    check_probability_enabled,
    compute_interval_offsets,
    compute_log_odds,
    fit_platt_parameters,
    get_platt_parameters,
    is_probability_enabled,
    rank_residuals,
)
from gramfit.estimators.kernel_model import KernelModelState
from gramfit.estimators.multiclass import WeightedClasses, select_classes
from gramfit.estimators.nystroem.base import NYSTROEM_RULES, BaseNystroem, RandomStateLike
from gramfit.estimators.nystroem.sampling import FirstPassStatistics, FirstPassTask
from gramfit.kernels.resolution import GammaLike, KernelLike
from gramfit.solvers.nystroem.hinge import HingeLoss, get_positive_classes, solve_hinge
from gramfit.solvers.nystroem.problem import NystroemProblem, NystroemSolution
from gramfit.solvers.nystroem.ridge import solve_ridge
from gramfit.solvers.svm.out_of_fold import OutOfFoldValues
from gramfit.utils.typing import Array, Floats, MatrixLike
from gramfit.utils.validation import (
    BOOLEAN,
    CLASS_WEIGHT,
    NON_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    check_finite_targets,
    check_penalty,
    validate_labels,
    validate_multioutput_targets,
    validate_targets,
)


def _get_label_dtype(label: Any) -> Any:
    return label.dtype if isinstance(label, np.generic) else np.dtype(object)


class NystroemSVC(ClassifierMixin, BaseNystroem):
    """Approximate support vector classification for many samples.

    It minimizes the objective of :class:`SVC`, ½‖w‖² + C·Σ slack, with w confined to the span of `n_components`
    training samples. With three or more classes, it fits each class against the rest.

    Parameters
    ----------
    n_components : int, default=1000
        Maximum number of landmarks, sampled uniformly from the unique rows of X. More landmarks approximate the exact
        model more closely. Memory grows with its square, and is independent of the number of samples.
    C : float, default=1.0
        Penalty per unit of slack. Must be positive and finite.
    kernel : {"rbf", "linear", "poly", "laplacian", "sigmoid"}, Kernel or callable, default="rbf"
        Kernel function. A callable maps two matrices of samples to their kernel matrix. Precomputed kernels are not
        supported.
    degree : int, default=3
        Degree of the "poly" kernel.
    gamma : {"scale", "auto"} or float, default="scale"
        Kernel coefficient. "scale" is 1 / (n_features * X.var()), with the standard deviation in place of the
        variance for "laplacian". "auto" is 1 / n_features.
    coef0 : float, default=0.0
        Constant term of the "poly" and "sigmoid" kernels.
    probability : bool, default=False
        Whether to calibrate `predict_proba` on held-out samples.
    tol : float, default=1e-3
        The fit has converged when the duality gap is at most this fraction of the objective.
    cache_size : float, default=None
        Megabytes for the sampled rows and their features. None is a quarter of the memory limit, and at most 4096.
    class_weight : dict or "balanced", default=None
        Multiplies `C` for each class. "balanced" is inversely proportional to the total sample weight of the class. A
        class of weight 0 is excluded.
    verbose : bool, default=False
        Whether to show a progress bar on standard error.
    max_iter : int, default=-1
        Maximum number of passes over the samples, after the first. -1 is unlimited.
    random_state : int, RandomState or Generator, default=None
        Seeds the sampling of the landmarks. None is the same as 0.
    max_time : float, default=None
        Seconds after which the fit stops, at the end of the current pass. None is unlimited.
    n_jobs : int, default=None
        Number of threads. None and -1 use every available CPU, -2 all but one, and so on.
    device : str, default="cpu"
        Where kernel values are computed. "cuda" needs the extra ``gramfit[cuda]``.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels of positive total weight.
    class_weight_ : ndarray of shape (n_classes,)
        The multiplier of `C` for each class.
    components_ : {ndarray, sparse matrix} of shape (n_landmarks, n_features)
        The landmarks. Linearly dependent ones are dropped, so there may be fewer than `n_components`.
    certificate_ : ApproximateCertificate
        The duality gap on the basis, computed in float64, and the size of that basis.
    kernel_ : Kernel
        The kernel, with its parameters resolved.
    gamma_ : float
        The resolved value of `gamma`.
    n_iter_ : int
        Number of passes that the solver made.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Feature names seen during `fit`. Defined only if X has string column names.

    See Also
    --------
    SVC : The exact model, whose training time is quadratic in the number of samples.
    NystroemSVR : The same approximation for regression.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(5000, 2))
    >>> model = NystroemSVC(n_components=30).fit(X, X[:, 0] * X[:, 1] > 0)
    >>> model.predict([[1, 1], [1, -1]]).tolist(), model.certificate_.approximate, model.certificate_.basis
    ([True, False], True, 30)
    """

    _parameter_rules = NYSTROEM_RULES | {"C": POSITIVE, "class_weight": CLASS_WEIGHT, "probability": PROBABILITY}

    classes_: Array
    class_weight_: Floats

    def __init__(
        self,
        *,
        n_components: int = 1000,
        C: float = 1.0,
        kernel: KernelLike = "rbf",
        degree: int = 3,
        gamma: GammaLike = "scale",
        coef0: float = 0.0,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float | None = None,
        class_weight: dict[Any, float] | Literal["balanced"] | None = None,
        verbose: bool = False,
        max_iter: int = -1,
        random_state: RandomStateLike = None,
        max_time: float | None = None,
        n_jobs: int | None = None,
        device: str = "cpu",
    ) -> None:
        self.n_components = n_components
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.random_state = random_state
        self.max_time = max_time
        self.n_jobs = n_jobs
        self.device = device

    def decision_function(self, X: MatrixLike) -> Floats:
        """Compute the one-vs-rest decision values.

        After a fit with ``probability=True``, they are the calibrated log-odds of each class against the rest.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask array or data frame} of shape (n_samples, n_features)
            Samples to evaluate. For a Dask collection, the result is a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            For two classes, one value per sample, which is positive for ``classes_[1]``. Otherwise one column for
            each class.
        """
        return self._compute_scores(X, lambda scores: scores[0] if len(scores) == 1 else np.ascontiguousarray(scores.T))

    def predict(self, X: MatrixLike) -> Array:
        """Predict the class with the largest decision value.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask array or data frame} of shape (n_samples, n_features)
            Samples to evaluate. For a Dask collection, the result is a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from `classes_`.
        """

        def select_labels(scores: Floats) -> Array:
            return self.classes_.take(scores[0] > 0 if len(scores) == 1 else scores.argmax(axis=0))

        return self._compute_scores(X, select_labels)

    @available_if(check_probability_enabled)
    def predict_proba(self, X: MatrixLike) -> Floats:
        """Predict class probabilities. This requires a fit with ``probability=True``.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask array or data frame} of shape (n_samples, n_features)
            Samples to evaluate. For a Dask collection, the result is a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Each class's probability against the rest, normalized to sum to 1, in the order of `classes_`.
        """
        return self._compute_probabilities(X, softmax)

    @available_if(check_probability_enabled)
    def predict_log_proba(self, X: MatrixLike) -> Floats:
        """Predict the natural logarithms of the class probabilities. This requires a fit with ``probability=True``.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask array or data frame} of shape (n_samples, n_features)
            Samples to evaluate. For a Dask collection, the result is a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The logarithms of `predict_proba`, in the order of `classes_`.
        """
        return self._compute_probabilities(X, log_softmax)

    def _compute_probabilities(self, X: MatrixLike, normalize: Callable[..., Floats]) -> Floats:
        """Apply `normalize`, which is `softmax` or `log_softmax`, to the one-vs-rest log-probabilities."""
        platt_parameters = get_platt_parameters(self._get_state())

        def convert_values(values: Floats) -> Floats:
            log_odds = compute_log_odds(platt_parameters, values).T
            return normalize(log_expit(log_odds * [-1, 1] if len(values) == 1 else log_odds), axis=1)

        return self._compute_outputs(X, convert_values)

    def _compute_scores(self, X: MatrixLike, transform: Callable[[Floats], Array]) -> Array:
        """Apply `transform` to the log-odds if the model is calibrated, and else to the decision values."""
        platt_parameters = self._get_state().platt_parameters
        if not len(platt_parameters):
            return self._compute_outputs(X, transform)
        return self._compute_outputs(X, lambda values: transform(compute_log_odds(platt_parameters, values)))

    def _validate_targets(self, y: Any, row_count: int, *, reset: bool) -> Array:
        if type(y) is np.ndarray and y.shape == (row_count,) and y.dtype.kind in "biuSU":  # always valid labels
            return y
        labels, codes = validate_labels(y, row_count)
        return labels[codes]

    def _create_first_pass_task(self, memory_budget: int, seed: int) -> FirstPassTask:
        class_weight = self.class_weight if isinstance(self.class_weight, dict) else {}
        ignored_classes = tuple(label for label, weight in class_weight.items() if weight == 0)
        return FirstPassTask(
            int(self.n_components), memory_budget, seed, is_classification=True, ignored_classes=ignored_classes
        )

    def _select_classes(self, statistics: FirstPassStatistics) -> WeightedClasses:
        labels, codes = validate_labels(np.fromiter(statistics.class_totals, object), len(statistics.class_totals))
        labels = labels.astype(np.result_type(*set(map(_get_label_dtype, labels))))
        return select_classes(labels, codes, np.array(list(statistics.class_totals.values())), self.class_weight)

    def _solve_problem(self, classes: WeightedClasses | None, problem: NystroemProblem) -> NystroemSolution:
        assert classes is not None
        C = check_penalty(self.C, problem.sample.rows.weights)
        return solve_hinge(problem, HingeLoss(C, class_weights=classes.class_weight))

    @property
    def _is_calibration_enabled(self) -> bool:
        return is_probability_enabled(self.probability)

    def _complete_state(self, state: KernelModelState, out_of_fold: OutOfFoldValues | None) -> KernelModelState:
        if out_of_fold is None:
            return state
        assert state.class_weight is not None
        weights = out_of_fold.weights * state.class_weight[out_of_fold.targets.astype(np.intp)]
        platt_parameters = [
            fit_platt_parameters(OutOfFoldValues(values, np.where(out_of_fold.targets == code, 1.0, -1.0), weights))
            for values, code in zip(out_of_fold.values, get_positive_classes(len(state.class_weight)), strict=True)
        ]
        return replace(state, platt_parameters=np.array(platt_parameters))


class NystroemSVR(RegressorMixin, BaseNystroem):
    """Approximate ε-support vector regression for many samples.

    It minimizes the objective of :class:`SVR`, ½‖w‖² + C·Σ max(0, |y − f(x)| − ε), with w confined to the span of
    `n_components` training samples.

    Parameters
    ----------
    n_components : int, default=1000
        Maximum number of landmarks, sampled uniformly from the unique rows of X. More landmarks approximate the exact
        model more closely. Memory grows with its square, and is independent of the number of samples.
    kernel : {"rbf", "linear", "poly", "laplacian", "sigmoid"}, Kernel or callable, default="rbf"
        Kernel function. A callable maps two matrices of samples to their kernel matrix. Precomputed kernels are not
        supported.
    degree : int, default=3
        Degree of the "poly" kernel.
    gamma : {"scale", "auto"} or float, default="scale"
        Kernel coefficient. "scale" is 1 / (n_features * X.var()), with the standard deviation in place of the
        variance for "laplacian". "auto" is 1 / n_features.
    coef0 : float, default=0.0
        Constant term of the "poly" and "sigmoid" kernels.
    tol : float, default=1e-3
        The fit has converged when the duality gap is at most this fraction of the objective.
    C : float, default=1.0
        Penalty per unit of slack. Must be positive and finite.
    epsilon : float, default=0.1
        Half-width of the tube within which residuals are not penalized, in the units of `y`. Must be non-negative.
    cache_size : float, default=None
        Megabytes for the sampled rows and their features. None is a quarter of the memory limit, and at most 4096.
    verbose : bool, default=False
        Whether to show a progress bar on standard error.
    max_iter : int, default=-1
        Maximum number of passes over the samples, after the first. -1 is unlimited.
    random_state : int, RandomState or Generator, default=None
        Seeds the sampling of the landmarks. None is the same as 0.
    intervals : bool, default=False
        Whether to calibrate `predict_interval` on held-out samples.
    max_time : float, default=None
        Seconds after which the fit stops, at the end of the current pass. None is unlimited.
    n_jobs : int, default=None
        Number of threads. None and -1 use every available CPU, -2 all but one, and so on.
    device : str, default="cpu"
        Where kernel values are computed. "cuda" needs the extra ``gramfit[cuda]``.

    Attributes
    ----------
    components_ : {ndarray, sparse matrix} of shape (n_landmarks, n_features)
        The landmarks. Linearly dependent ones are dropped, so there may be fewer than `n_components`.
    certificate_ : ApproximateCertificate
        The duality gap on the basis, computed in float64, and the size of that basis.
    kernel_ : Kernel
        The kernel, with its parameters resolved.
    gamma_ : float
        The resolved value of `gamma`.
    n_iter_ : int
        Number of passes that the solver made.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Feature names seen during `fit`. Defined only if X has string column names.

    See Also
    --------
    SVR : The exact model, whose training time is quadratic in the number of samples.
    NystroemRidge : The same approximation with the squared loss, which is faster.

    Examples
    --------
    >>> X = np.random.default_rng(0).uniform(0, 6, size=(5000, 1))
    >>> NystroemSVR(n_components=20, epsilon=0.01).fit(X, np.sin(X[:, 0])).predict([[np.pi / 2]]).round(1)
    array([1.])
    """

    _parameter_rules = NYSTROEM_RULES | {"C": POSITIVE, "epsilon": NON_NEGATIVE, "intervals": BOOLEAN}

    def __init__(
        self,
        *,
        n_components: int = 1000,
        kernel: KernelLike = "rbf",
        degree: int = 3,
        gamma: GammaLike = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        C: float = 1.0,
        epsilon: float = 0.1,
        cache_size: float | None = None,
        verbose: bool = False,
        max_iter: int = -1,
        random_state: RandomStateLike = None,
        intervals: bool = False,
        max_time: float | None = None,
        n_jobs: int | None = None,
        device: str = "cpu",
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.C = C
        self.epsilon = epsilon
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.random_state = random_state
        self.intervals = intervals
        self.max_time = max_time
        self.n_jobs = n_jobs
        self.device = device

    def predict(self, X: MatrixLike) -> Floats:
        """Predict the target.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask array or data frame} of shape (n_samples, n_features)
            Samples to evaluate. For a Dask collection, the result is a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples,)
            The values f(x).
        """
        return self._compute_outputs(X, lambda values: values[0])

    def predict_interval(self, X: MatrixLike, level: float = 0.95) -> Floats:
        """Predict conformal intervals for the target. This requires a fit with ``intervals=True``.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask array or data frame} of shape (n_samples, n_features)
            Samples to evaluate. For a Dask collection, the result is a lazy Dask array.
        level : float, default=0.95
            The approximate probability with which an interval contains a new target. Must be in (0, 1).

        Returns
        -------
        ndarray of shape (n_samples, 2)
            The lower and upper bounds.
        """
        offsets = compute_interval_offsets(self._get_state().conformal_residuals, level)
        return self.predict(X)[:, None] + offsets

    def _validate_targets(self, y: Any, row_count: int, *, reset: bool) -> Array:
        return validate_targets(y, row_count)[:, None]

    def _solve_problem(self, classes: WeightedClasses | None, problem: NystroemProblem) -> NystroemSolution:
        C = check_penalty(self.C, problem.sample.rows.weights)
        return solve_hinge(problem, HingeLoss(C, float(self.epsilon)))

    @property
    def _is_calibration_enabled(self) -> bool:
        return bool(self.intervals)

    def _complete_state(self, state: KernelModelState, out_of_fold: OutOfFoldValues | None) -> KernelModelState:
        if out_of_fold is None:
            return state
        residuals = np.abs(out_of_fold.values[0] - out_of_fold.targets)
        return replace(state, conformal_residuals=rank_residuals(residuals, out_of_fold.weights))


class NystroemRidge(MultiOutputMixin, RegressorMixin, BaseNystroem):
    """Approximate kernel ridge regression for many samples, and the fastest of the Nyström models.

    It minimizes Σ weight·(y − w·φ(x) − b)² + α‖w‖², as scikit-learn's `Nystroem` followed by `Ridge` does. y may have
    several columns.

    Parameters
    ----------
    n_components : int, default=1000
        Maximum number of landmarks, sampled uniformly from the unique rows of X. More landmarks approximate the exact
        model more closely. Memory grows with its square, and is independent of the number of samples.
    alpha : float, default=1.0
        The penalty α on the squared weight norm. Must be positive.
    kernel : {"rbf", "linear", "poly", "laplacian", "sigmoid"}, Kernel or callable, default="rbf"
        Kernel function. A callable maps two matrices of samples to their kernel matrix. Precomputed kernels are not
        supported.
    gamma : {"scale", "auto"} or float, default="scale"
        Kernel coefficient. "scale" is 1 / (n_features * X.var()), with the standard deviation in place of the
        variance for "laplacian". "auto" is 1 / n_features.
    degree : int, default=3
        Degree of the "poly" kernel.
    coef0 : float, default=0.0
        Constant term of the "poly" and "sigmoid" kernels.
    tol : float, default=1e-3
        The fit has converged when the duality gap is at most this fraction of the objective.
    cache_size : float, default=None
        Megabytes for the sampled rows and their features. None is a quarter of the memory limit, and at most 4096.
    verbose : bool, default=False
        Whether to show a progress bar on standard error.
    max_iter : int, default=-1
        Maximum number of passes over the samples, after the first. -1 is unlimited.
    random_state : int, RandomState or Generator, default=None
        Seeds the sampling of the landmarks. None is the same as 0.
    max_time : float, default=None
        Seconds after which the fit stops, at the end of the current pass. None is unlimited.
    n_jobs : int, default=None
        Number of threads. None and -1 use every available CPU, -2 all but one, and so on.
    device : str, default="cpu"
        Where kernel values are computed. "cuda" needs the extra ``gramfit[cuda]``.

    Attributes
    ----------
    components_ : {ndarray, sparse matrix} of shape (n_landmarks, n_features)
        The landmarks. Linearly dependent ones are dropped, so there may be fewer than `n_components`.
    certificate_ : ApproximateCertificate
        The duality gap on the basis, computed in float64, and the size of that basis.
    kernel_ : Kernel
        The kernel, with its parameters resolved.
    gamma_ : float
        The resolved value of `gamma`.
    n_iter_ : int
        Number of passes that the solver made.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Feature names seen during `fit`. Defined only if X has string column names.

    See Also
    --------
    KernelRidge : The exact model.
    NystroemSVR : The same approximation with the ε-insensitive loss.

    Examples
    --------
    >>> X = np.random.default_rng(0).uniform(0, 6, size=(5000, 1))
    >>> def read_chunks():
    ...     return ((chunk, np.sin(chunk[:, 0])) for chunk in np.split(X, 10))
    >>> NystroemRidge(n_components=20, alpha=0.01).fit_chunks(read_chunks).predict([[np.pi / 2]]).round(2)
    array([1.])
    """

    _parameter_rules = NYSTROEM_RULES | {"alpha": POSITIVE}

    _first_chunk_target_shape: tuple[int, ...]

    def __init__(
        self,
        *,
        n_components: int = 1000,
        alpha: float = 1.0,
        kernel: KernelLike = "rbf",
        gamma: GammaLike = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        tol: float = 1e-3,
        cache_size: float | None = None,
        verbose: bool = False,
        max_iter: int = -1,
        random_state: RandomStateLike = None,
        max_time: float | None = None,
        n_jobs: int | None = None,
        device: str = "cpu",
    ) -> None:
        self.n_components = n_components
        self.alpha = alpha
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.tol = tol
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.random_state = random_state
        self.max_time = max_time
        self.n_jobs = n_jobs
        self.device = device

    def predict(self, X: MatrixLike) -> Floats:
        """Predict the targets.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask array or data frame} of shape (n_samples, n_features)
            Samples to evaluate. For a Dask collection, the result is a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The values f(x), with as many dimensions as the training targets.
        """
        if self._get_state().target_shape:
            return self._compute_outputs(X, lambda values: np.ascontiguousarray(values.T))
        return self._compute_outputs(X, lambda values: values[0])

    def _validate_targets(self, y: Any, row_count: int, *, reset: bool) -> Array:
        Y, is_1d_target = validate_multioutput_targets(y, row_count)
        check_finite_targets(Y)
        target_shape = () if is_1d_target else Y.shape[1:]
        if reset:
            self._first_chunk_target_shape = target_shape
        elif target_shape != self._first_chunk_target_shape:
            expected_shape = (row_count, *self._first_chunk_target_shape)
            raise ValueError(
                f"y has shape {np.shape(y)}, but the first chunk implies {expected_shape}. "
                "Pass the same target columns in every chunk."
            )
        return Y

    def _solve_problem(self, classes: WeightedClasses | None, problem: NystroemProblem) -> NystroemSolution:
        return solve_ridge(problem, float(self.alpha))

    def _complete_state(self, state: KernelModelState, out_of_fold: OutOfFoldValues | None) -> KernelModelState:
        return replace(state, target_shape=self._first_chunk_target_shape)
