"""Kernel ridge regression: in the primal if the kernel has few explicit features, and otherwise in the dual."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin

from gramfit.backends.centering import UncenteredKernelMatrix
from gramfit.backends.registry import get_backend
from gramfit.estimators.base import KERNEL_ESTIMATOR_RULES, BaseKernelEstimator, warn_if_not_converged
from gramfit.estimators.kernel_model import KernelExpansion, KernelModelState
from gramfit.estimators.training_set import TrainingSet, create_training_set
from gramfit.kernels import Polynomial
from gramfit.kernels.resolution import GammaLike, KernelLike, KernelParameters
from gramfit.kernels.standard import compute_centered_features, count_centered_features
from gramfit.linalg.design_matrix import DesignMatrix
from gramfit.linalg.scatter import compute_scatter_statistics
from gramfit.solvers.certificate import LinearCertificate
from gramfit.solvers.least_squares.kernel_ridge import KernelRidgeSystem
from gramfit.solvers.least_squares.leave_one_out import (
    Alpha,
    AlphaSearchResult,
    LeaveOneOutPath,
    check_leave_one_out_row_count,
    evaluate_candidates,
    is_fixed_alpha,
    search_by_brent,
    search_grid,
)
from gramfit.solvers.least_squares.solve import LeastSquaresOptions, solve_least_squares
from gramfit.solvers.least_squares.system import NormalEquations
from gramfit.utils.jit import as_read_only
from gramfit.utils.matrices import center_rows, convert_to_host
from gramfit.utils.resources import resolve_n_jobs
from gramfit.utils.threads import use_threads
from gramfit.utils.typing import Floats, Indices, Matrix, MatrixLike, VectorLike
from gramfit.utils.validation import (
    BOOLEAN,
    NONE,
    RIDGE_ALPHA,
    Rule,
    check_finite_targets,
    combine_rules,
    validate_multioutput_targets,
    validate_sample_weight,
    warn_if_alpha_is_ambiguous,
)

_MAX_EXPLICIT_FEATURE_VALUES = 2**26


class _RidgeFit(NamedTuple):
    dual_coef: Floats  # (unique_sample_count, target_count)
    intercepts: Floats
    center: Floats
    primal_weights: Floats | None  # (target_count, explicit_feature_count)
    certificate: LinearCertificate
    alpha: float
    alpha_search: AlphaSearchResult | None


class _RidgeProblem(ABC):
    """The samples of a fit. Duplicates of a row form one unique sample, with their total weight and mean target."""

    def __init__(self, training_set: TrainingSet, Y: Floats, weights: Floats, fit_intercept: bool) -> None:
        self._training_set = training_set
        self._samples = training_set.samples
        self._Y = Y
        self._weights = weights
        self._fit_intercept = fit_intercept

    @abstractmethod
    def fit_coefficients(self, alpha: Alpha) -> _RidgeFit: ...

    @abstractmethod
    def compute_loo_residuals(self, alpha: float) -> Floats:
        """Return each row's leave-one-out residuals. Those of rows with zero weight are undefined."""

    def _sum_over_duplicates(self, values: Floats) -> Floats:
        """Return the weighted sum of the rows of `values` for each unique sample."""
        samples = self._samples
        return np.add.reduceat(values[samples.duplicate_indices] * samples.duplicate_weights[:, None], samples.starts)


class _PrimalProblem(_RidgeProblem):
    """Linear least squares on φ(x). It needs no kernel matrix, and is accurate in any units."""

    def __init__(self, training_set: TrainingSet, Y: Floats, weights: Floats, fit_intercept: bool) -> None:
        super().__init__(training_set, Y, weights, fit_intercept)
        kernel = training_set.matrix.kernel
        assert isinstance(kernel, Polynomial)
        self._center = training_set.center if fit_intercept else np.zeros(len(training_set.center))
        X = convert_to_host(training_set.X)
        rows = center_rows(X, self._center) if self._center.any() else X
        features, self._center_features = compute_centered_features(kernel, rows, self._center)
        if not fit_intercept and self._center_features.any():  # no intercept can absorb φ(center)
            features = features + self._center_features
        if not isinstance(features, np.ndarray):
            features.sum_duplicates()
        self._design = DesignMatrix(features, Y, weights)

    def fit_coefficients(self, alpha: Alpha) -> _RidgeFit:
        result = solve_least_squares(self._design, LeastSquaresOptions(self._fit_intercept, alpha))
        solution = result.solution
        primal_weights = solution.coef.T.copy()
        residuals = self._Y - (self._design.X @ primal_weights.T + solution.intercept)
        return _RidgeFit(
            # β = weight·e/α. Without a penalty, w does not determine β.
            dual_coef=self._sum_over_duplicates(residuals) / (result.alpha or np.inf),
            intercepts=solution.intercept if self._fit_intercept else primal_weights @ self._center_features,
            center=self._center,
            primal_weights=primal_weights,
            certificate=solution.certificate,
            alpha=result.alpha,
            alpha_search=result.alpha_search,
        )

    def compute_loo_residuals(self, alpha: float) -> Floats:
        equations = NormalEquations(compute_scatter_statistics(self._design).statistics, self._fit_intercept, alpha)
        return LeaveOneOutPath(equations, self._design).compute_residuals(alpha)


class _DualProblem(_RidgeProblem):
    """A linear system in the kernel matrix of the unique samples."""

    def __init__(self, training_set: TrainingSet, Y: Floats, weights: Floats, fit_intercept: bool) -> None:
        super().__init__(training_set, Y, weights, fit_intercept)
        samples = self._samples
        matrix = training_set.matrix if fit_intercept else UncenteredKernelMatrix(training_set.matrix)
        # The index of the unique sample for each of `samples.duplicate_indices`.
        self._sample_indices = np.repeat(np.arange(len(matrix)), samples.counts)
        # Measured from the first duplicate, the mean of a single row is exact.
        first_targets = Y[samples.row_indices]
        differences = np.zeros(Y.shape)
        differences[samples.duplicate_indices] = Y[samples.duplicate_indices] - first_targets[self._sample_indices]
        mean_differences = self._sum_over_duplicates(differences) / samples.weights[:, None]
        self._deviations = differences[samples.duplicate_indices] - mean_differences[self._sample_indices]
        self._system = KernelRidgeSystem(matrix, samples.weights, first_targets + mean_differences, fit_intercept)

    def compute_loo_residuals(self, alpha: float, *, is_search: bool = False) -> Floats:
        samples = self._samples
        check_leave_one_out_row_count(len(samples.duplicate_indices))
        terms = self._system.compute_leave_one_out_terms(alpha, is_search=is_search)
        # A duplicate's leverage is its fraction of the unique sample's.
        fractions = samples.duplicate_weights / samples.weights[self._sample_indices]
        one_minus_leverages = 1 - fractions + fractions * terms.one_minus_leverages[self._sample_indices]
        training_residuals = self._deviations + terms.residuals[self._sample_indices]
        residuals = np.zeros(self._Y.shape)
        residuals[samples.duplicate_indices] = training_residuals / one_minus_leverages[:, None]
        return residuals

    def _compute_loo_errors(self, alphas: Floats) -> Floats:
        errors = np.empty(len(alphas))
        for index, alpha in enumerate(alphas):
            residuals = self.compute_loo_residuals(alpha, is_search=len(alphas) != 1)
            errors[index] = np.average((residuals**2).mean(axis=1), weights=self._weights) / 2
        return errors

    def _search_alpha(self, alpha: Alpha) -> AlphaSearchResult:
        if not isinstance(alpha, str):
            return evaluate_candidates(self._compute_loo_errors, alpha)
        search = search_grid if self._system.has_cheap_eigendecomposition else search_by_brent
        return search(self._compute_loo_errors, 1e-11 * self._system.trace, 1e2 * self._system.trace)

    def fit_coefficients(self, alpha: Alpha) -> _RidgeFit:
        alpha_search = None
        if is_fixed_alpha(alpha):
            selected_alpha = float(alpha)
        else:
            alpha_search = self._search_alpha(alpha)
            selected_alpha = alpha_search.best_alpha
        dual_coef, intercepts, certificate = self._system.solve_system(selected_alpha)
        # The scatter of the targets among duplicates is part of the objective, though no model can change it.
        irreducible_loss = float((self._samples.duplicate_weights @ self._deviations**2).sum()) / 2
        certificate = replace(
            certificate,
            primal=certificate.primal + irreducible_loss,
            dual=certificate.dual + irreducible_loss,
            convex=bool(self._training_set.matrix.kernel.semidefinite),
        )
        center = self._training_set.center
        return _RidgeFit(dual_coef, intercepts, center, None, certificate, selected_alpha, alpha_search)


def _prefers_primal(training_set: TrainingSet, fit_intercept: bool) -> bool:
    kernel = training_set.matrix.kernel
    if not (isinstance(kernel, Polynomial) and kernel.semidefinite and kernel.degree > 0):
        return False
    row_count, feature_count = training_set.X.shape
    explicit_count = count_centered_features(kernel, feature_count)
    if kernel.degree == 1:
        if kernel.coef0 and not fit_intercept:  # the features lack the constant, which only an intercept can replace
            return False
        return isinstance(training_set.X, np.ndarray) or explicit_count <= row_count
    is_small = explicit_count <= max(len(training_set.matrix) // 2, 512)
    return is_small and explicit_count * row_count <= _MAX_EXPLICIT_FEATURE_VALUES


def _create_problem(training_set: TrainingSet, Y: Floats, weights: Floats, fit_intercept: bool) -> _RidgeProblem:
    problem_type = _PrimalProblem if _prefers_primal(training_set, fit_intercept) else _DualProblem
    return problem_type(training_set, Y, weights, fit_intercept)


def _validate_targets_and_weights(y: Any, sample_weight: Any, row_count: int) -> tuple[Floats, bool, Floats]:
    Y, is_1d_target = validate_multioutput_targets(y, row_count)
    check_finite_targets(Y)
    return Y, is_1d_target, validate_sample_weight(sample_weight, row_count)


class KernelRidge(MultiOutputMixin, RegressorMixin, BaseKernelEstimator):
    """Kernel ridge regression: f(x) = Σ β_j·k(x, x_j) + b.

    It minimizes Σ weight·(y − f(x))² + α‖w‖², where w = Σ β_j·φ(x_j). The intercept b is not penalized.

    Parameters
    ----------
    alpha : float, "loo" or sequence of float, default=1.0
        The penalty α. "loo" searches for the lowest leave-one-out error, and a sequence lists the candidates.
    kernel : {"rbf", "linear", "poly", "laplacian", "sigmoid", "precomputed"}, Kernel or callable, default="rbf"
        Kernel function. A callable takes two sets of samples and returns their kernel matrix.
    gamma : {"scale", "auto"}, float or None, default="scale"
        Coefficient of the "rbf", "poly", "laplacian" and "sigmoid" kernels, as in :class:`SVC`. None means "auto",
        1 / n_features, as in scikit-learn's `KernelRidge`.
    degree : int, default=3
        Degree of the "poly" kernel.
    coef0 : float, default=1.0
        Constant term of the "poly" and "sigmoid" kernels.
    fit_intercept : bool, default=True
        Whether to fit the intercept b. scikit-learn's `KernelRidge` has none.
    n_jobs : int, default=None
        Number of threads. None and -1 mean every available CPU.
    device : str, default="cpu"
        Where kernel values are computed. "cuda" needs the extra ``gramfit[cuda]``.

    Attributes
    ----------
    X_fit_ : {ndarray, sparse matrix} of shape (n_unique_samples, n_features)
        The unique training rows of positive weight.
    support_ : ndarray of shape (n_unique_samples,)
        Their indices in the training data.
    dual_coef_ : ndarray of shape (n_unique_samples,) or (n_unique_samples, n_targets)
        Their coefficients β.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept b.
    alpha_ : float
        The penalty that was used.
    alphas_ : ndarray of shape (n_alphas,)
        The penalties that were evaluated. Defined only if `alpha` is "loo" or a sequence.
    loo_errors_ : ndarray of shape (n_alphas,)
        Half the mean squared leave-one-out error for each of `alphas_`.
    kernel_ : Kernel
        The kernel that was used.
    gamma_ : float
        The value of `gamma` that was used.
    certificate_ : LinearCertificate
        The result of the optimality check.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of the features seen during `fit`. Defined only if X has column names that are all strings.

    See Also
    --------
    LinearNeuron : The same model without a kernel, with statistics.
    NystroemRidge : An approximation for many samples.
    SVR : Kernel regression that does not store the kernel matrix.

    Examples
    --------
    >>> model = KernelRidge(alpha=0, kernel="poly", degree=2).fit([[0], [1], [2], [3]], [1, 2, 5, 10])
    >>> model.predict([[4]]).round(9)
    array([17.])
    """

    _parameter_rules: ClassVar[Mapping[str, Rule]] = {
        **KERNEL_ESTIMATOR_RULES,
        "gamma": combine_rules(KERNEL_ESTIMATOR_RULES["gamma"], NONE),
        "alpha": RIDGE_ALPHA,
        "fit_intercept": BOOLEAN,
    }

    gamma: GammaLike | None  # type: ignore[assignment]  # `_get_kernel_parameters` replaces None

    support_: Indices
    alpha_: float
    alphas_: Floats
    loo_errors_: Floats
    certificate_: LinearCertificate

    def __init__(
        self,
        alpha: Alpha = 1.0,
        *,
        kernel: KernelLike = "rbf",
        gamma: GammaLike | None = "scale",
        degree: int = 3,
        coef0: float = 1.0,
        fit_intercept: bool = True,
        n_jobs: int | None = None,
        device: str = "cpu",
    ) -> None:
        self.alpha = alpha
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.fit_intercept = fit_intercept
        self.n_jobs = n_jobs
        self.device = device

    def _get_kernel_parameters(self) -> KernelParameters:
        return KernelParameters(self.kernel, self.degree, "auto" if self.gamma is None else self.gamma, self.coef0)

    def _set_state(self, state: KernelModelState) -> None:
        super()._set_state(state)
        assert state.support_indices is not None
        self.support_ = state.support_indices
        self.alpha_ = state.alpha
        if state.alpha_search is None:
            self.__dict__.pop("alphas_", None)
            self.__dict__.pop("loo_errors_", None)
        else:
            self.alphas_, self.loo_errors_ = state.alpha_search

    def fit(self, X: MatrixLike, y: MatrixLike, sample_weight: VectorLike | None = None) -> Self:
        """Fit the model. If this raises, the estimator is unchanged.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            Training samples. For ``kernel="precomputed"``, their kernel matrix, of shape (n_samples, n_samples).
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Targets.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Non-negative weight of each sample, equivalent to a count of duplicates. By default, all are 1.

        Returns
        -------
        self : KernelRidge
            The fitted estimator.
        """
        with self._fit_context():
            backend = get_backend(self.device)
            fit_intercept = bool(self.fit_intercept)
            features = self._validate_features(X, reset=True)
            Y, is_1d_target, weights = _validate_targets_and_weights(y, sample_weight, features.shape[0])
            # Equal rows are duplicates whatever their targets.
            training_set = create_training_set(
                features, np.zeros(len(Y)), weights, self._get_kernel_parameters(), backend
            )
            result = _create_problem(training_set, Y, weights, fit_intercept).fit_coefficients(self.alpha)
            order = np.argsort(training_set.samples.row_indices)
            support_indices = training_set.samples.row_indices[order]
            expansion = KernelExpansion(
                kernel=training_set.matrix.kernel,
                center=result.center,
                vectors=training_set.select_vectors(support_indices),
                coef=np.ascontiguousarray(result.dual_coef[order].T),
                intercepts=result.intercepts,
                primal_weights=result.primal_weights,
                is_centered=fit_intercept,
            )
            state = KernelModelState(
                expansion=expansion,
                certificate=result.certificate,
                gamma=training_set.gamma,
                feature_count=getattr(self, "n_features_in_", None),
                feature_names=getattr(self, "feature_names_in_", None),
                support_indices=support_indices,
                target_shape=() if is_1d_target else (Y.shape[1],),
                alpha=result.alpha,
                alpha_search=result.alpha_search,
            )
            self._set_state(state)
        if result.alpha_search is not None:
            warn_if_alpha_is_ambiguous(self.alpha, Y.shape[1])
        warn_if_not_converged(self, result.certificate, stall_remedy="Raise alpha, or scale the columns.")
        return self

    def _select_targets(self, values: Floats) -> Any:
        """Move the first axis of `values`, the target axis, to the end, or drop it if y had one dimension."""
        return values.T if self._get_state().target_shape else values[0]

    def predict(self, X: MatrixLike) -> Floats:
        """Compute f(x) for each sample.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            Samples. For ``kernel="precomputed"``, their kernel values with all the training samples. A Dask array or
            data frame gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions.
        """
        return self._compute_outputs(X, self._select_targets)

    def _compute_leave_one_out(
        self, X: MatrixLike, y: MatrixLike, sample_weight: VectorLike | None
    ) -> tuple[Floats, Floats]:
        """Return the residuals and the errors, both with the target axis first."""
        expansion = self._get_state().expansion
        features = self._validate_features(X, reset=False)
        Y, _, weights = _validate_targets_and_weights(y, sample_weight, features.shape[0])
        with use_threads(resolve_n_jobs(self.n_jobs)):
            training_set = create_training_set(
                features, np.zeros(len(Y)), weights, KernelParameters(expansion.kernel), get_backend(self.device)
            )
            residuals = _create_problem(training_set, Y, weights, expansion.is_centered).compute_loo_residuals(
                self.alpha_
            )
        if not weights.all():  # such rows are left out of the fit already
            residuals[weights == 0] = (Y - self.predict(X).reshape(len(Y), -1))[weights == 0]
        return residuals.T, np.average(residuals**2, axis=0, weights=weights) / 2

    def loo_residuals(self, X: MatrixLike, y: MatrixLike, sample_weight: VectorLike | None = None) -> Floats:
        """Compute the exact leave-one-out residuals, for the fitted `kernel_` and `alpha_`.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            The samples that were passed to `fit`.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The targets that were passed to `fit`.
        sample_weight : float or array-like of shape (n_samples,), default=None
            The weights that were passed to `fit`.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            y − f(x) for each sample, with f fitted to the other samples.
        """
        residuals, _ = self._compute_leave_one_out(X, y, sample_weight)
        return self._select_targets(residuals)

    def loo_error(self, X: MatrixLike, y: MatrixLike, sample_weight: VectorLike | None = None) -> float | Floats:
        """Compute half the weighted mean square of `loo_residuals`, an estimate of that error on new samples.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            The samples that were passed to `fit`.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The targets that were passed to `fit`.
        sample_weight : float or array-like of shape (n_samples,), default=None
            The weights that were passed to `fit`.

        Returns
        -------
        float or ndarray of shape (n_targets,)
            The error of each target.
        """
        _, errors = self._compute_leave_one_out(X, y, sample_weight)
        return self._select_targets(errors)

    @property
    def X_fit_(self) -> Matrix:
        """The unique training rows of positive weight, of shape (n_unique_samples, n_features)."""
        vectors = self._get_state().expansion.vectors
        return as_read_only(vectors) if isinstance(vectors, np.ndarray) else vectors

    @property
    def dual_coef_(self) -> Floats:
        """The coefficients β, of shape (n_unique_samples,) or (n_unique_samples, n_targets)."""
        expansion = self._get_state().expansion
        if expansion.primal_weights is not None and not self.alpha_:
            raise AttributeError("With alpha=0 and a polynomial kernel, many dual coefficients give the same model.")
        return as_read_only(self._select_targets(expansion.coef))

    @property
    def intercept_(self) -> float | Floats:
        """The intercept b: a float, or of shape (n_targets,)."""
        return self._select_targets(as_read_only(self._get_state().expansion.compute_uncentered_intercepts()))
