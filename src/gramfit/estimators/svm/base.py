"""The fit and the fitted attributes that all support vector machines share, and the margin of any hyperplane."""

import math
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from gramfit.backends.registry import get_backend
from gramfit.estimators.base import (
    KERNEL_ESTIMATOR_RULES,
    SOLVER_RULES,
    BaseKernelEstimator,
    compute_deadline,
    warn_if_not_converged,
)
from gramfit.estimators.kernel_model import KernelModelState
from gramfit.estimators.svm.training import FitConfig
from gramfit.kernels import Linear, Polynomial, Precomputed
from gramfit.kernels.resolution import is_precomputed
from gramfit.qp.options import SolverOptions
from gramfit.utils.jit import as_read_only
from gramfit.utils.resources import get_memory_budget
from gramfit.utils.typing import Array, Floats, Matrix, MatrixLike, VectorLike
from gramfit.utils.validation import BOOLEAN, validate_labels, validate_matrix, validate_sample_weight

SVM_RULES = {**KERNEL_ESTIMATOR_RULES, **SOLVER_RULES, "shrinking": BOOLEAN, "warm_start": BOOLEAN}


def squeeze_outputs(values: Array, axis: int = 0) -> Any:
    """Drop the axis of the outputs if the model has only one."""
    return values.take(0, axis) if values.shape[axis] == 1 else values


class BaseSVM(BaseKernelEstimator):
    """Base class of the six support vector machines.

    Each subclass is a dataclass that lists all its parameters, in scikit-learn's order.
    """

    # The result of `roles` for a sample whose constraint is inactive, active without slack, and violated.
    _role_names: ClassVar[tuple[str, str, str]] = ("inside", "on", "outside")

    tol: float
    shrinking: bool
    cache_size: float | None
    verbose: bool
    max_iter: int
    max_time: float | None
    warm_start: bool

    support_: Array
    shape_fit_: tuple[int, ...]
    n_iter_: int | Array

    def fit(self, X: MatrixLike, y: VectorLike, sample_weight: VectorLike | None = None) -> Self:
        """Fit the model.

        If this method raises, the estimator is unchanged.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training samples. With ``kernel="precomputed"``, their kernel matrix, of shape (n_samples, n_samples).
        y : array-like of shape (n_samples,)
            Class labels in classification, real numbers in regression.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. A weight of k gives the same model as k duplicates of the sample.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        return self._fit(X, y, sample_weight)

    def _fit(self, X: MatrixLike, y: Any, sample_weight: VectorLike | None) -> Self:
        with self._fit_context():
            config = self._create_fit_config()
            rows = self._validate_features(X, reset=True)
            weights = validate_sample_weight(sample_weight, rows.shape[0])
            self._set_state(self._compute_state(rows, y, weights, config))
        warn_if_not_converged(self, self.certificate_, stacklevel=4)
        return self

    def _create_fit_config(self) -> FitConfig:
        backend = get_backend(self.device)
        options = SolverOptions(
            memory_budget=get_memory_budget(self.cache_size),
            shrinking=bool(self.shrinking),
            max_steps=math.inf if self.max_iter == -1 else self.max_iter,
            deadline=compute_deadline(self.max_time),
        )
        return FitConfig(
            kernel_parameters=self._get_kernel_parameters(),
            tol=float(self.tol),
            options=options,
            backend=backend,
            calibrate=self._is_calibration_enabled(),
            previous_state=self._state if self.warm_start and self.__sklearn_is_fitted__() else None,
            name=type(self).__name__,
            verbose=bool(self.verbose),
        )

    def _is_calibration_enabled(self) -> bool:
        return False

    def _compute_state(self, X: Matrix, y: VectorLike, weights: Floats, config: FitConfig) -> KernelModelState:
        raise NotImplementedError

    def _set_state(self, state: KernelModelState) -> None:
        super()._set_state(state)
        assert state.support_indices is not None
        self.support_ = state.support_indices
        self.shape_fit_ = state.training_shape
        self.n_iter_ = int(state.iteration_counts[0])

    def _match_input_format(self, values: Floats) -> Matrix:
        """Return a sparse matrix after a sparse fit, as scikit-learn does, and otherwise a read-only view.

        Writing to the array would have no effect on predictions.
        """
        vectors = self._state.expansion.vectors
        return type(vectors)(values) if sparse.issparse(vectors) else as_read_only(values)  # type: ignore[arg-type]

    @property
    def support_vectors_(self) -> Matrix:
        """The support vectors, of shape (n_support_vectors, n_features). Empty for a precomputed kernel."""
        expansion = self._get_state().expansion
        vectors = np.empty((0, 0)) if isinstance(expansion.kernel, Precomputed) else expansion.vectors
        return as_read_only(vectors) if isinstance(vectors, np.ndarray) else vectors

    @property
    def n_support_(self) -> Array:
        """The number of support vectors of each class, or one count if the model has no classes."""
        expansion = self._get_state().expansion
        return np.array(
            [expansion.vector_count] if expansion.class_counts is None else expansion.class_counts, np.int32
        )

    @property
    def dual_coef_(self) -> Matrix:
        """The coefficients of the support vectors, of shape (n_classes - 1, n_support_vectors), or with one row."""
        return self._match_input_format(self._get_state().expansion.coef)

    @property
    def intercept_(self) -> Floats:
        """The constant of each decision function, of shape (n_outputs,)."""
        return as_read_only(self._get_state().expansion.compute_uncentered_intercepts())

    @property
    def coef_(self) -> Matrix:
        """The weights of the features, of shape (n_outputs, n_features). Only available for the linear kernel."""
        if self.kernel == "linear" or isinstance(self.kernel, Linear):
            expansion = self._get_state().expansion
            if expansion.primal_weights is not None and isinstance(expansion.kernel, Linear):
                return self._match_input_format(expansion.primal_weights)
        raise AttributeError("coef_ is only available when using a linear kernel")

    @property
    def fit_status_(self) -> int:
        """0 if the solver converged, and 1 otherwise."""
        self._get_state()
        return 0 if self.certificate_.converged else 1

    @property
    def alpha_(self) -> Floats:
        """The Lagrange multiplier α of each sample in `support_`, with one row for each pair if there are several."""
        return squeeze_outputs(np.abs(self._get_state().expansion.compute_dense_coef()))

    @property
    def feature_weights_(self) -> Floats:
        """The vector w with f(x) = w·φ(x) + `intercept_`, where φ is ``kernel_.features``.

        Only available for a linear or polynomial kernel. It has one row for each pair if there are several.
        """
        expansion = self._get_state().expansion
        kernel = expansion.kernel
        if not isinstance(kernel, Polynomial) or kernel.coef0 < 0:
            raise AttributeError("feature_weights_ is only available for a kernel with an explicit feature map")
        dimension = kernel.dimension(len(expansion.center))
        if expansion.primal_weights is not None and expansion.primal_weights.shape[1] == dimension:
            return squeeze_outputs(expansion.primal_weights.copy())
        if not expansion.vector_count:
            return np.zeros(dimension)
        return squeeze_outputs(expansion.compute_dense_coef() @ kernel.features(expansion.vectors))

    @property
    def weight_norm_(self) -> float | Floats:
        """‖w‖, with one entry for each pair if there are several. NaN if an indefinite kernel makes ‖w‖² negative."""
        squared_norms = self._get_state().squared_weight_norms
        if self.certificate_.convex:
            squared_norms = np.maximum(squared_norms, 0)
        return squeeze_outputs(np.sqrt(np.where(squared_norms < 0, np.nan, squared_norms)))

    def contributions(self, X: MatrixLike) -> Floats:
        """Compute each support vector's term in the decision function.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples. With ``kernel="precomputed"``, the shape is (n_samples, n_training_samples).

        Returns
        -------
        ndarray of shape (n_samples, n_support_vectors) or (n_samples, n_pairs, n_support_vectors)
            The terms dual_coef_j·k(x, x_j). Their sum over the last axis, plus `intercept_`, is f(x). The second
            shape is for three or more classes.
        """
        expansion = self._get_state().expansion
        rows = self._validate_features(X, reset=False)
        if not expansion.vector_count:
            return np.zeros((rows.shape[0], 0))
        if is_precomputed(self.kernel):
            rows = rows[:, self.support_]
        K = expansion.kernel.compute_block(rows, expansion.vectors)
        return squeeze_outputs(K[:, None, :] * expansion.compute_dense_coef(), axis=1)

    def _compute_constraint_violations(self, X: MatrixLike, y: Any) -> Floats:
        """Return shape (n_samples, n_outputs): negative for an inactive constraint, NaN where there is none."""
        raise NotImplementedError

    def _get_constraint_tolerance(self) -> float:
        """Return how far from zero the violation of an active constraint may be."""
        return min(2 * self.certificate_.violation, self.tol)

    def slacks(self, X: MatrixLike, y: VectorLike | None = None) -> Floats:
        """Compute the slack ξ: how far each sample is on the wrong side of its margin, tube or boundary.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples. With ``kernel="precomputed"``, the shape is (n_samples, n_training_samples).
        y : array-like of shape (n_samples,), default=None
            Their labels or targets. Only `OneClassSVM` and `EnclosingBall` do not need them.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_pairs)
            Non-negative slacks. With three or more classes, a pair without the sample's class has NaN.

        See Also
        --------
        roles : The position of each sample relative to the margin, tube or boundary.
        """
        return squeeze_outputs(np.maximum(self._compute_constraint_violations(X, y), 0), axis=1)

    def roles(self, X: MatrixLike, y: VectorLike | None = None) -> Array:
        """Report whether each sample is outside, on or inside the margin, tube or boundary.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples. With ``kernel="precomputed"``, the shape is (n_samples, n_training_samples).
        y : array-like of shape (n_samples,), default=None
            Their labels or targets. Only `OneClassSVM` and `EnclosingBall` do not need them.

        Returns
        -------
        ndarray of str, of shape (n_samples,) or (n_samples, n_pairs)
            "outside", "on" or "inside". With three or more classes, a pair without the sample's class has "".

        See Also
        --------
        slacks : The size of each violation.
        """
        violations = self._compute_constraint_violations(X, y)
        tolerance = self._get_constraint_tolerance() + 1e-9 * np.nanmax(np.abs(violations))
        conditions = [violations < -tolerance, violations <= tolerance, violations > tolerance]
        return squeeze_outputs(np.select(conditions, self._role_names, default=""), axis=1)


def plane_margin(X: MatrixLike, y: VectorLike, w: VectorLike, b: float = 0.0) -> float:
    """Compute the geometric margin of the hyperplane w·x + b = 0 on labeled samples.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        Samples.
    y : array-like of shape (n_samples,)
        Labels of exactly two classes. The larger label belongs on the positive side.
    w : array-like of shape (n_features,)
        Normal vector. Must be finite and not zero.
    b : float, default=0.0
        Intercept.

    Returns
    -------
    float
        The smallest signed distance ±(w·x + b) / ‖w‖ of any sample. It is negative if the hyperplane does not
        separate the classes.

    See Also
    --------
    SVC : With ``kernel="linear"`` and ``C=inf``, finds the hyperplane with the largest margin.

    Examples
    --------
    >>> plane_margin([[0, 0], [2, 2]], [-1, 1], w=[1, 0], b=-1)
    1.0
    """
    rows = validate_matrix(X)
    normal = np.ravel(np.asarray(w, np.float64))
    classes, class_codes = validate_labels(y, rows.shape[0])
    if len(classes) != 2:
        raise ValueError(f"A hyperplane separates two classes, and y has {len(classes)}. Pass samples of two classes.")
    norm = np.linalg.norm(normal)
    if len(normal) != rows.shape[1] or not 0 < norm < np.inf or np.size(b) != 1 or not np.isfinite(b):
        raise ValueError(f"w must be {rows.shape[1]} finite numbers that are not all zero, and b one finite number.")
    signs = 2 * class_codes - 1
    return float((signs * (rows @ normal + b)).min() / norm)
