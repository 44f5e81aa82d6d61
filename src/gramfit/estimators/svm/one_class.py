"""Support vector machines that describe one set of unlabeled samples."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from gramfit.backends.registry import get_backend
from gramfit.estimators.kernel_model import KernelModelState
from gramfit.estimators.svm.base import SVM_RULES, BaseSVM
from gramfit.estimators.svm.training import FitConfig, fit_enclosing_ball, fit_one_class
from gramfit.kernels import Linear
from gramfit.kernels.resolution import GammaLike, KernelLike, is_precomputed
from gramfit.utils.resources import resolve_n_jobs
from gramfit.utils.threads import use_threads
from gramfit.utils.typing import Array, Floats, Matrix, MatrixLike, VectorLike
from gramfit.utils.validation import FRACTION


class BaseUnsupervisedSVM(BaseSVM):
    """Base class of `OneClassSVM` and `EnclosingBall`."""

    def fit(self, X: MatrixLike, y: VectorLike | None = None, sample_weight: VectorLike | None = None) -> Self:
        """Fit the model.

        If this method raises, the estimator is unchanged.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training samples. With ``kernel="precomputed"``, their kernel matrix, of shape (n_samples, n_samples).
        y : Ignored
            Not used. It exists for compatibility with scikit-learn.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. A weight of k gives the same model as k duplicates of the sample.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        return self._fit(X, y, sample_weight)


@dataclass(kw_only=True, eq=False, repr=False)
class OneClassSVM(OutlierMixin, BaseUnsupervisedSVM):
    """Novelty detection, with the interface of :class:`sklearn.svm.OneClassSVM`.

    It separates the samples from the origin of the feature space with the largest margin.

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
        Largest violation of the KKT conditions that counts as converged. If nu · n_samples · k(x, x) is below 1, it
        shrinks in proportion, as the decision values do.
    nu : float, default=0.5
        Upper bound on the fraction of outliers, and lower bound on the fraction of support vectors. Must be in (0, 1].
    shrinking : bool, default=True
        Whether to use the shrinking heuristic. The final optimality check covers all samples in either case.
    cache_size : float, default=None
        Memory for kernel values, in megabytes. None is a quarter of the memory that the process may use, up to 4096.
    verbose : bool, default=False
        Whether to show progress on standard error.
    max_iter : int, default=-1
        Maximum number of solver steps, or -1 for no limit.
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
    offset_ : ndarray of shape (1,)
        The negative of `intercept_`: ``decision_function = score_samples - offset_``.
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
    EnclosingBall : The smallest ball that contains every sample.

    Examples
    --------
    >>> OneClassSVM(nu=0.1, gamma=1).fit([[0.0], [0.1], [0.2], [0.3]]).predict([[0.15], [9.0]]).tolist()
    [1, -1]
    """

    kernel: KernelLike = "rbf"
    degree: int = 3
    gamma: GammaLike = "scale"
    coef0: float = 0.0
    tol: float = 1e-3
    nu: float = 0.5
    shrinking: bool = True
    cache_size: float | None = None
    verbose: bool = False
    max_iter: int = -1
    max_time: float | None = None
    warm_start: bool = False
    n_jobs: int | None = None
    device: str = "cpu"

    _parameter_rules = SVM_RULES | {"nu": FRACTION}

    def _compute_state(self, X: Matrix, y: VectorLike, weights: Floats, config: FitConfig) -> KernelModelState:
        return fit_one_class(X, weights, config, nu=self.nu)

    @property
    def offset_(self) -> Floats:
        """The negative of `intercept_`."""
        return -self.intercept_

    def decision_function(self, X: MatrixLike) -> Floats:
        """Evaluate the decision function.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples. With ``kernel="precomputed"``, the shape is (n_samples, n_training_samples).

        Returns
        -------
        ndarray of shape (n_samples,)
            The values f(x), which are negative for outliers.
        """
        return self._compute_outputs(X, lambda values: values[0])

    def score_samples(self, X: MatrixLike) -> Floats:
        """Evaluate the decision function without its intercept.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples. With ``kernel="precomputed"``, the shape is (n_samples, n_training_samples).

        Returns
        -------
        ndarray of shape (n_samples,)
            The values Σ α_j·k(x, x_j), which equal the decision values plus `offset_`.
        """
        return self.decision_function(X) + self.offset_

    def predict(self, X: MatrixLike) -> Array:
        """Classify samples as inliers or outliers.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples. With ``kernel="precomputed"``, the shape is (n_samples, n_training_samples).

        Returns
        -------
        ndarray of shape (n_samples,)
            1 for a sample inside or on the boundary, and -1 for an outlier.
        """
        return self._compute_outputs(X, lambda values: np.where(values[0] >= 0, 1, -1))

    def _compute_constraint_violations(self, X: MatrixLike, y: Any) -> Floats:
        return -self.decision_function(X)[:, None]


@dataclass(kw_only=True, eq=False, repr=False)
class EnclosingBall(BaseUnsupervisedSVM):
    """Smallest ball in feature space that contains every sample.

    This is hard-margin support vector data description. The center is Σ dual_coef_j·φ(x_j), and the certificate's
    `dual` and `primal` enclose the true squared radius.

    Parameters
    ----------
    kernel : {"rbf", "linear", "poly", "laplacian", "sigmoid", "precomputed"}, Kernel or callable, default="linear"
        Kernel function. An object from `gramfit.kernels` or a callable ignores `degree`, `gamma` and `coef0`.
    degree : int, default=3
        Degree of the polynomial kernel, (gamma·x·z + coef0)^degree. Must be from 0 to 100.
    gamma : {"scale", "auto"} or float, default="scale"
        Kernel coefficient. "scale" is 1 / (n_features · X.var()), or 1 / (n_features · X.std()) for the Laplacian
        kernel. "auto" is 1 / n_features. A number must be non-negative.
    coef0 : float, default=0.0
        Constant term of the polynomial and sigmoid kernels.
    tol : float, default=1e-6
        Largest violation of the KKT conditions that counts as converged, as a fraction of the squared radius.
    shrinking : bool, default=True
        Whether to use the shrinking heuristic. The final optimality check covers all samples in either case.
    cache_size : float, default=None
        Memory for kernel values, in megabytes. None is a quarter of the memory that the process may use, up to 4096.
    verbose : bool, default=False
        Whether to show progress on standard error.
    max_iter : int, default=-1
        Maximum number of solver steps, or -1 for no limit.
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
    radius_ : float
        Radius of the ball.
    centre_ : ndarray of shape (n_features,)
        Center of the ball. Only available for the linear kernel.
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
    OneClassSVM : A boundary that may exclude a fraction of the samples.

    Examples
    --------
    >>> ball = EnclosingBall().fit([[0], [1], [10]])
    >>> ball.radius_, ball.centre_, ball.distances([[7]])
    (5.0, array([5.]), array([2.]))
    """

    kernel: KernelLike = "linear"
    degree: int = 3
    gamma: GammaLike = "scale"
    coef0: float = 0.0
    tol: float = 1e-6
    shrinking: bool = True
    cache_size: float | None = None
    verbose: bool = False
    max_iter: int = -1
    max_time: float | None = None
    warm_start: bool = False
    n_jobs: int | None = None
    device: str = "cpu"

    _parameter_rules = SVM_RULES

    def _compute_state(self, X: Matrix, y: VectorLike, weights: Floats, config: FitConfig) -> KernelModelState:
        return fit_enclosing_ball(X, weights, config)

    @property
    def radius_(self) -> float:
        """The radius of the ball."""
        return math.sqrt(self._get_state().certificate.primal)

    @property
    def centre_(self) -> Floats:
        """The center of the ball, of shape (n_features,). Only available for the linear kernel."""
        expansion = self._get_state().expansion
        if expansion.primal_weights is None or not isinstance(expansion.kernel, Linear):
            raise AttributeError("centre_ is only available when using a linear kernel")
        return expansion.center + expansion.primal_weights[0]

    def distances(self, X: MatrixLike) -> Floats:
        """Compute the distance from each sample to the center, in feature space.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples. A precomputed kernel is not supported.

        Returns
        -------
        ndarray of shape (n_samples,)
            The distances ‖φ(x) − center‖.
        """
        if is_precomputed(self.kernel):
            raise ValueError("Distances need k(x, x), which a precomputed matrix lacks. Pass the kernel as a function.")
        values = self._compute_outputs(X, lambda values: values[0])
        with use_threads(resolve_n_jobs(self.n_jobs)):
            rows = self._validate_features(X, reset=False)
            diagonal = self._state.expansion.compute_diagonal(rows, get_backend(self.device))
        return np.sqrt(np.maximum(diagonal - 2 * values, 0))

    def _compute_constraint_violations(self, X: MatrixLike, y: Any) -> Floats:
        return self.distances(X)[:, None] ** 2 - self.certificate_.primal

    def _get_constraint_tolerance(self) -> float:
        return 2 * self.certificate_.violation + 1e-9 * self.certificate_.primal
