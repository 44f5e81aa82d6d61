"""Support vector regression."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from gramfit.estimators.calibration import compute_interval_offsets
from gramfit.estimators.kernel_model import KernelModelState
from gramfit.estimators.svm.base import SVM_RULES, BaseSVM
from gramfit.estimators.svm.training import FitConfig, fit_nu_svr, fit_svr
from gramfit.kernels.resolution import GammaLike, KernelLike
from gramfit.utils.typing import Floats, Matrix, MatrixLike, VectorLike
from gramfit.utils.validation import BOOLEAN, FRACTION, NON_NEGATIVE, POSITIVE, POSITIVE_OR_INFINITY, validate_targets


class BaseSVR(RegressorMixin, BaseSVM):
    """Base class of `SVR` and `NuSVR`."""

    C: float
    intervals: bool

    epsilon_: float

    def _is_calibration_enabled(self) -> bool:
        return bool(self.intervals)

    def _set_state(self, state: KernelModelState) -> None:
        super()._set_state(state)
        self.epsilon_ = state.epsilon

    def predict(self, X: MatrixLike) -> Floats:
        """Predict the target.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples. With ``kernel="precomputed"``, the shape is (n_samples, n_training_samples).

        Returns
        -------
        ndarray of shape (n_samples,)
            The values f(x).
        """
        return self._compute_outputs(X, lambda values: values[0])

    def predict_interval(self, X: MatrixLike, level: float = 0.95) -> Floats:
        """Predict conformal intervals for the target.

        This method requires a fit with ``intervals=True``.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples. With ``kernel="precomputed"``, the shape is (n_samples, n_training_samples).
        level : float, default=0.95
            Approximate probability that an interval contains a new target. Must be in (0, 1).

        Returns
        -------
        ndarray of shape (n_samples, 2)
            Lower and upper ends. They are infinite after a fit on fewer than level / (1 − level) samples.
        """
        offsets = compute_interval_offsets(self._get_state().conformal_residuals, level)
        return self.predict(X)[:, None] + offsets

    def _compute_constraint_violations(self, X: MatrixLike, y: Any) -> Floats:
        predictions = self.predict(X)
        return np.abs(validate_targets(y, len(predictions)) - predictions)[:, None] - self.epsilon_


@dataclass(kw_only=True, eq=False, repr=False)
class SVR(BaseSVR):
    """Epsilon-support vector regression, with the interface of :class:`sklearn.svm.SVR`.

    It minimizes ½‖w‖² + C·Σ max(0, |y − f(x)| − ε).

    Parameters
    ----------
    kernel : {"rbf", "linear", "poly", "laplacian", "sigmoid", "precomputed"}, Kernel or callable, default="rbf"
        Kernel function. An object from `gramfit.kernels` or a callable ignores `degree`, `gamma` and `coef0`.
    degree : int, default=3
        Degree of the polynomial kernel, (gamma·x·z + coef0)^degree. Must be from 0 to 100.
    gamma : {"scale", "auto"} or float, default="scale"
        Kernel coefficient. "scale" is 1 / (n_features · X.var()), or 1 / (n_features · X.std()) for the Laplacian
        kernel. "auto" is 1 / n_features. A number must be non-negative.
    coef0 : float, default=0.0
        Constant term of the polynomial and sigmoid kernels.
    tol : float, default=1e-3
        Largest violation of the KKT conditions that counts as converged, in the units of `y`. If the range of `y` is
        below 2, it shrinks in proportion, so that a target in small units is fitted equally well.
    C : float, default=1.0
        Penalty per unit of slack. Must be positive. ``inf`` allows no slack, and raises `NotSeparableError` if no
        function keeps every sample inside the tube.
    epsilon : float, default=0.1
        Half-width of the tube inside which residuals are not penalized, in the units of `y`. Must be non-negative.
    shrinking : bool, default=True
        Whether to use the shrinking heuristic. The final optimality check covers all samples in either case.
    cache_size : float, default=None
        Memory for kernel values, in megabytes. None is a quarter of the memory that the process may use, up to 4096.
    verbose : bool, default=False
        Whether to show progress on standard error.
    max_iter : int, default=-1
        Maximum number of solver steps, or -1 for no limit.
    intervals : bool, default=False
        Whether to compute residuals by five-fold cross-validation, for `predict_interval`.
    max_time : float, default=None
        Time limit of the solver, in seconds. The final optimality check still runs. None is no limit.
    warm_start : bool, default=False
        Whether to start from the previous fit's coefficients, for the samples that are still present.
    n_jobs : int, default=None
        Number of threads. None and -1 mean every CPU that the process may use, -2 all but one, and so on.
    device : str, default="cpu"
        Where kernel values are computed. "cuda" needs the extra ``gramfit[cuda]``.

    Attributes
    ----------
    epsilon_ : float
        Half-width of the fitted tube, in the units of `y`.
    certificate_ : Certificate
        KKT violation and duality gap, computed in float64.
    kernel_ : Kernel
        The kernel, as an object.
    gamma_ : float
        The numeric value of `gamma`.
    support_ : ndarray of shape (n_support_vectors,)
        Row indices of the support vectors.
    support_vectors_ : {ndarray, sparse matrix} of shape (n_support_vectors, n_features)
        The support vectors. Empty for a precomputed kernel.
    n_support_ : ndarray of shape (1,)
        Number of support vectors.
    dual_coef_ : {ndarray, sparse matrix} of shape (1, n_support_vectors)
        Coefficients of the support vectors in the decision function.
    alpha_ : ndarray of shape (n_support_vectors,)
        Lagrange multipliers of the support vectors.
    intercept_ : ndarray of shape (1,)
        Constant term of the decision function.
    coef_ : {ndarray, sparse matrix} of shape (1, n_features)
        Weights of the features. Only available for the linear kernel.
    feature_weights_ : ndarray of shape (n_kernel_features,)
        The vector w in the feature space of a linear or polynomial kernel.
    weight_norm_ : float
        The norm ‖w‖.
    n_iter_ : int
        Number of solver steps.
    fit_status_ : int
        0 if the solver converged, and 1 otherwise.
    shape_fit_ : tuple of int
        Shape of the training matrix.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of the features seen during `fit`. Defined only if they are all strings.

    See Also
    --------
    NuSVR : The same model, parameterized by the fraction of samples outside the tube.
    AutoSVR : Selects the kernel and its parameters by cross-validation.
    NystroemSVR : An approximation for many samples.
    KernelRidge : Kernel regression with the squared loss.

    Examples
    --------
    >>> model = SVR(kernel="linear", epsilon=0.5).fit([[0], [1], [2]], [0, 1, 2])
    >>> model.predict([[4]]), model.dual_coef_, model.support_.tolist()
    (array([2.5]), array([[-0.25,  0.25]]), [0, 2])
    """

    kernel: KernelLike = "rbf"
    degree: int = 3
    gamma: GammaLike = "scale"
    coef0: float = 0.0
    tol: float = 1e-3
    C: float = 1.0
    epsilon: float = 0.1
    shrinking: bool = True
    cache_size: float | None = None
    verbose: bool = False
    max_iter: int = -1
    intervals: bool = False
    max_time: float | None = None
    warm_start: bool = False
    n_jobs: int | None = None
    device: str = "cpu"

    _parameter_rules = SVM_RULES | {"C": POSITIVE_OR_INFINITY, "epsilon": NON_NEGATIVE, "intervals": BOOLEAN}

    def _compute_state(self, X: Matrix, y: VectorLike, weights: Floats, config: FitConfig) -> KernelModelState:
        return fit_svr(X, y, weights, config, C=self.C, epsilon=self.epsilon)


@dataclass(kw_only=True, eq=False, repr=False)
class NuSVR(BaseSVR):
    """Nu-support vector regression, with the interface of :class:`sklearn.svm.NuSVR`.

    Equivalent to :class:`SVR`, except that `nu` determines `epsilon` during `fit`.

    Parameters
    ----------
    nu : float, default=0.5
        Upper bound on the fraction of samples outside the epsilon-tube, and lower bound on the fraction of support
        vectors. Must be in (0, 1].
    C : float, default=1.0
        Penalty per unit of slack. Must be positive and finite.
    kernel : {"rbf", "linear", "poly", "laplacian", "sigmoid", "precomputed"}, Kernel or callable, default="rbf"
        Kernel function. An object from `gramfit.kernels` or a callable ignores `degree`, `gamma` and `coef0`.
    degree : int, default=3
        Degree of the polynomial kernel, (gamma·x·z + coef0)^degree. Must be from 0 to 100.
    gamma : {"scale", "auto"} or float, default="scale"
        Kernel coefficient. "scale" is 1 / (n_features · X.var()), or 1 / (n_features · X.std()) for the Laplacian
        kernel. "auto" is 1 / n_features. A number must be non-negative.
    coef0 : float, default=0.0
        Constant term of the polynomial and sigmoid kernels.
    shrinking : bool, default=True
        Whether to use the shrinking heuristic. The final optimality check covers all samples in either case.
    tol : float, default=1e-3
        Largest violation of the KKT conditions that counts as converged, in the units of `y`. If the range of `y` is
        below 2, it shrinks in proportion, so that a target in small units is fitted equally well.
    cache_size : float, default=None
        Memory for kernel values, in megabytes. None is a quarter of the memory that the process may use, up to 4096.
    verbose : bool, default=False
        Whether to show progress on standard error.
    max_iter : int, default=-1
        Maximum number of solver steps, or -1 for no limit.
    intervals : bool, default=False
        Whether to compute residuals by five-fold cross-validation, for `predict_interval`.
    max_time : float, default=None
        Time limit of the solver, in seconds. The final optimality check still runs. None is no limit.
    warm_start : bool, default=False
        Whether to start from the previous fit's coefficients, for the samples that are still present.
    n_jobs : int, default=None
        Number of threads. None and -1 mean every CPU that the process may use, -2 all but one, and so on.
    device : str, default="cpu"
        Where kernel values are computed. "cuda" needs the extra ``gramfit[cuda]``.

    Attributes
    ----------
    epsilon_ : float
        Half-width of the fitted tube, in the units of `y`.
    certificate_ : Certificate
        KKT violation and duality gap, computed in float64.
    kernel_ : Kernel
        The kernel, as an object.
    gamma_ : float
        The numeric value of `gamma`.
    support_ : ndarray of shape (n_support_vectors,)
        Row indices of the support vectors.
    support_vectors_ : {ndarray, sparse matrix} of shape (n_support_vectors, n_features)
        The support vectors. Empty for a precomputed kernel.
    n_support_ : ndarray of shape (1,)
        Number of support vectors.
    dual_coef_ : {ndarray, sparse matrix} of shape (1, n_support_vectors)
        Coefficients of the support vectors in the decision function.
    alpha_ : ndarray of shape (n_support_vectors,)
        Lagrange multipliers of the support vectors.
    intercept_ : ndarray of shape (1,)
        Constant term of the decision function.
    coef_ : {ndarray, sparse matrix} of shape (1, n_features)
        Weights of the features. Only available for the linear kernel.
    feature_weights_ : ndarray of shape (n_kernel_features,)
        The vector w in the feature space of a linear or polynomial kernel.
    weight_norm_ : float
        The norm ‖w‖.
    n_iter_ : int
        Number of solver steps.
    fit_status_ : int
        0 if the solver converged, and 1 otherwise.
    shape_fit_ : tuple of int
        Shape of the training matrix.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of the features seen during `fit`. Defined only if they are all strings.

    See Also
    --------
    SVR : Support vector regression with a fixed `epsilon`.
    """

    nu: float = 0.5
    C: float = 1.0
    kernel: KernelLike = "rbf"
    degree: int = 3
    gamma: GammaLike = "scale"
    coef0: float = 0.0
    shrinking: bool = True
    tol: float = 1e-3
    cache_size: float | None = None
    verbose: bool = False
    max_iter: int = -1
    intervals: bool = False
    max_time: float | None = None
    warm_start: bool = False
    n_jobs: int | None = None
    device: str = "cpu"

    _parameter_rules = SVM_RULES | {"C": POSITIVE, "nu": FRACTION, "intervals": BOOLEAN}

    def _compute_state(self, X: Matrix, y: VectorLike, weights: Floats, config: FitConfig) -> KernelModelState:
        return fit_nu_svr(X, y, weights, config, C=self.C, nu=self.nu)
