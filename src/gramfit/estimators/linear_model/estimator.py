"""`LinearNeuron`: least squares and ridge regression, fitted at once, in chunks or by merging."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from scipy import linalg
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from gramfit.estimators.base import BaseGramfitEstimator, warn_if_not_converged
from gramfit.estimators.linear_model.state import (
    LinearModelState,
    check_training_data,
    compute_error_gradient,
    compute_moments,
    compute_training_error,
    get_weight_slice,
    split_weights,
    stack_weights,
)
from gramfit.estimators.linear_model.summary import (
    INTERCEPT_LABEL,
    Summary,
    Uniqueness,
    create_notes,
    create_section,
    diagnose_rank,
    validate_names,
)
from gramfit.linalg.design_matrix import DesignMatrix, get_dense_rows
from gramfit.linalg.scatter import NonFiniteScatterError, ScatterResult, ScatterStatistics, compute_scatter_statistics
from gramfit.parallel.chunks import Chunk, check_chunk_weights
from gramfit.parallel.partitions import DaskSource, is_dask_collection, support_dask_input
from gramfit.solvers.certificate import LinearCertificate
from gramfit.solvers.least_squares.inference import LinearInference, Statistics
from gramfit.solvers.least_squares.leave_one_out import Alpha, LeaveOneOutPath, is_fixed_alpha
from gramfit.solvers.least_squares.solve import (
    LeastSquaresOptions,
    LeastSquaresResult,
    solve_from_scatter,
    solve_least_squares,
    uses_conjugate_gradients,
)
from gramfit.utils.formatting import format_linear_function
from gramfit.utils.resources import resolve_n_jobs
from gramfit.utils.threads import generate_row_slices, map_in_threads, use_threads
from gramfit.utils.typing import Array, Floats, MatrixLike, VectorLike
from gramfit.utils.validation import (
    BOOLEAN,
    N_JOBS,
    RIDGE_ALPHA,
    ZERO_WEIGHTS_MESSAGE,
    Rule,
    check_finite_features,
    check_finite_targets,
    validate_features_without_copy,
    validate_multioutput_targets,
    validate_sample_weight,
    warn_if_alpha_is_ambiguous,
)

_STALL_REMEDY = "Rescale the columns, increase alpha, or drop columns that are nearly dependent on others."


def _check_fixed_alpha(model: LinearNeuron) -> bool:
    if not is_fixed_alpha(model.alpha):
        raise AttributeError("Leave-one-out needs all the rows at once. To fit in chunks, set alpha to a number.")
    return True


def _compute_chunk_scatter(chunk: Chunk) -> ScatterResult | None:
    if not chunk.weights.any():
        return None
    weights = chunk.weights[:0] if (chunk.weights == 1).all() else chunk.weights
    return compute_scatter_statistics(DesignMatrix(chunk.X, chunk.y, weights))


class LinearNeuron(MultiOutputMixin, RegressorMixin, BaseGramfitEstimator):
    """Linear least squares, in place of scikit-learn's `LinearRegression`, `Ridge` and `RidgeCV`.

    It minimizes Σ weight·(y − b − w·x)² + α‖w‖². If the minimizer is not unique, it returns the w of minimum norm.

    Parameters
    ----------
    fit_intercept : bool, default=True
        Whether to fit the intercept b, which is never penalized.
    alpha : float, "loo" or sequence of float, default=0.0
        The penalty α. "loo" searches for the lowest leave-one-out error, and a sequence lists the candidates.
    positive : bool, default=False
        Whether to constrain the coefficients to be non-negative. Such a model has no statistics.
    frequency_weights : bool, default=False
        How statistics interpret sample weights: as precisions, like statsmodels' ``WLS``, or as counts of
        duplicates. For a fixed `alpha`, the fit is the same.
    n_jobs : int, default=None
        Number of threads. None and -1 mean every available CPU.
    copy_X : bool, default=True
        Ignored, as X is never modified. Accepted for compatibility with scikit-learn.
    tol : float, default=None
        Ignored, as the solver is direct. Accepted for compatibility with scikit-learn.
    solver : str, default="auto"
        Ignored, as the method follows from the data. Accepted for compatibility with scikit-learn.
    max_iter : int, default=None
        Ignored, as the solver is direct. Accepted for compatibility with scikit-learn.
    random_state : int or RandomState instance, default=None
        Ignored, as the solver is deterministic. Accepted for compatibility with scikit-learn.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients w.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept b; 0 if ``fit_intercept=False``.
    weights_ : ndarray of shape (n_weights,) or (n_weights, n_targets)
        The intercept, if there is one, then the coefficients. Without a penalty, they solve ``C_ @ weights_ = u_``.
    C_ : ndarray of shape (n_weights, n_weights)
        XᵀX, with a leading column of ones in X if there is an intercept.
    u_ : ndarray of shape (n_weights,) or (n_weights, n_targets)
        Xᵀy, for the same X.
    rank_ : int
        Rank of X, centered if there is an intercept.
    singular_ : ndarray of shape (min(n_samples, n_features),)
        Singular values of X, centered if there is an intercept.
    alpha_ : float
        The penalty that was used.
    alphas_ : ndarray of shape (n_alphas,)
        The penalties that were evaluated. Defined only if `alpha` is "loo" or a sequence.
    loo_errors_ : ndarray of shape (n_alphas,)
        Half the mean squared leave-one-out error for each of `alphas_`.
    certificate_ : LinearCertificate
        The result of the optimality check.
    sums_ : ScatterStatistics
        The mean and scatter of the training rows: all that the model stores of them.
    n_iter_ : int
        Number of passes over the training rows.
    n_features_in_ : int
        Number of features seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Names of the features seen during `fit`. Defined only if X has column names that are all strings.

    See Also
    --------
    KernelRidge : The same model in a kernel's feature space.
    exact_steps : The solution for a small table in rational arithmetic, step by step.

    Examples
    --------
    >>> model = LinearNeuron().fit([[1, 2], [2, 4], [3, 6]], [2, 3, 5])
    >>> model.equation(["a", "b"])
    'y = 0.333333 + 0.3*a + 0.6*b'
    >>> model.uniqueness(["a", "b"]).relations
    ('b = 2*a',)
    """

    _parameter_rules: ClassVar[Mapping[str, Rule]] = {
        # The first positional parameter of scikit-learn's Ridge is alpha.
        "fit_intercept": Rule(BOOLEAN.accepts, f"{BOOLEAN.description} (pass a penalty by name: alpha=...)"),
        "alpha": RIDGE_ALPHA,
        "positive": BOOLEAN,
        "frequency_weights": BOOLEAN,
        "n_jobs": N_JOBS,
    }

    coef_: Floats
    intercept_: float | Floats
    alpha_: float
    alphas_: Floats
    loo_errors_: Floats
    certificate_: LinearCertificate
    n_features_in_: int
    feature_names_in_: Array
    _state: LinearModelState

    def __init__(
        self,
        fit_intercept: bool = True,
        alpha: Alpha = 0.0,
        *,
        positive: bool = False,
        frequency_weights: bool = False,
        n_jobs: int | None = None,
        copy_X: bool = True,
        tol: float | None = None,
        solver: str = "auto",
        max_iter: int | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.alpha = alpha
        self.positive = positive
        self.frequency_weights = frequency_weights
        self.n_jobs = n_jobs
        self.copy_X = copy_X
        self.tol = tol
        self.solver = solver
        self.max_iter = max_iter
        self.random_state = random_state

    def __sklearn_is_fitted__(self) -> bool:
        return "coef_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _check_is_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():  # scikit-learn's check takes longer than a one-row prediction
            check_is_fitted(self)

    def _get_state(self) -> LinearModelState:
        self._check_is_fitted()
        return self._state

    def _set_state(self, state: LinearModelState) -> None:
        self._state = state
        self.coef_ = state.squeeze_targets(state.coef).T.copy()
        self.intercept_ = state.intercept[0] if state.is_1d_target else state.intercept.copy()
        self.alpha_ = state.alpha
        self.certificate_ = state.certificate
        self.n_features_in_ = state.feature_count
        if state.feature_names is not None:
            self.feature_names_in_ = state.feature_names
        if state.alpha_search is None:
            self.__dict__.pop("alphas_", None)
            self.__dict__.pop("loo_errors_", None)
        else:
            self.alphas_, self.loo_errors_ = state.alpha_search

    def get_fitted_state(self) -> LinearModelState:
        """Return everything that the fit has learned, including any later assignment to `coef_` or `intercept_`.

        Returns
        -------
        LinearModelState
            A frozen record, which shares its arrays with the estimator.

        See Also
        --------
        from_fitted_state : Builds an estimator from the record.
        """
        state = self._get_state()
        coef = np.reshape(self.coef_, (state.target_count, -1)).T
        solution = replace(state.solution, coef=coef, intercept=np.zeros(state.target_count) + self.intercept_)
        return replace(state, solution=solution, feature_names=getattr(self, "feature_names_in_", None))

    @classmethod
    def from_fitted_state(cls, state: LinearModelState, **parameters: Any) -> Self:
        """Build a fitted estimator without fitting.

        Parameters
        ----------
        state : LinearModelState
            The result of `get_fitted_state`.
        **parameters : dict
            The constructor's parameters.

        Returns
        -------
        LinearNeuron
            The fitted estimator.
        """
        model = cls(**parameters)
        model._set_state(state)
        return model

    def _use_threads(self) -> AbstractContextManager[None]:
        return use_threads(resolve_n_jobs(self.n_jobs))

    def _get_options(self) -> LeastSquaresOptions:
        return LeastSquaresOptions(
            bool(self.fit_intercept), self.alpha, bool(self.positive), bool(self.frequency_weights)
        )

    def _validate_design(
        self, X: MatrixLike, y: MatrixLike, sample_weight: VectorLike | None, *, reset: bool
    ) -> tuple[DesignMatrix, bool]:
        """Return the input, whose values are not read yet, and whether y has one dimension."""
        features = validate_features_without_copy(self, X, reset=reset)
        Y, is_1d_target = validate_multioutput_targets(y, features.shape[0])
        weights = np.empty(0) if sample_weight is None else validate_sample_weight(sample_weight, len(Y))
        return DesignMatrix(features, Y, weights), is_1d_target

    def _check_finite(self, design: DesignMatrix) -> None:
        check_finite_features(self, design.X)
        check_finite_targets(design.Y)

    @contextmanager
    def _locate_non_finite_input(self, design: DesignMatrix) -> Iterator[None]:
        """If the block finds a sum that is not finite, raise the error that names the responsible value, if any."""
        try:
            yield
        except NonFiniteScatterError:
            self._check_finite(design)
            raise

    def _validate_chunk(
        self, X: MatrixLike, y: MatrixLike, sample_weight: VectorLike | None = None, *, reset: bool
    ) -> Chunk:
        design, _ = self._validate_design(X, y, None, reset=reset)
        self._check_finite(design)
        return Chunk(design.X, design.Y, check_chunk_weights(sample_weight, len(design)))

    def _store_result(self, result: LeastSquaresResult, is_1d_target: bool) -> None:
        self._set_state(
            LinearModelState(result.solution, result.alpha, is_1d_target, result.equations, result.alpha_search)
        )

    def _fit_partitions(self, X: MatrixLike, y: Any, sample_weight: VectorLike | None) -> None:
        if not is_fixed_alpha(self.alpha):
            raise ValueError("Leave-one-out needs all the rows at once. To fit from Dask, set alpha to a number.")
        scatter = DaskSource(self._validate_chunk, X, y, sample_weight).map_reduce(_compute_chunk_scatter)
        if scatter is None:
            raise ValueError(ZERO_WEIGHTS_MESSAGE)
        self._store_result(solve_from_scatter(scatter, self._get_options()), np.ndim(y) == 1)

    def fit(self, X: MatrixLike, y: MatrixLike, sample_weight: VectorLike | None = None) -> Self:
        """Fit the model. If this raises, the estimator is unchanged.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            Training samples. With a fixed `alpha`, they may be a Dask array or data frame.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Targets.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Non-negative weight of each sample. By default, all are 1.

        Returns
        -------
        self : LinearNeuron
            The fitted estimator.

        See Also
        --------
        partial_fit : Adds samples to those already fitted.
        """
        with self._fit_context():
            if is_dask_collection(X):
                self._fit_partitions(X, y, sample_weight)
            else:
                design, is_1d_target = self._validate_design(X, y, sample_weight, reset=True)
                options = self._get_options()
                if uses_conjugate_gradients(design, options):
                    self._check_finite(design)
                with self._locate_non_finite_input(design):
                    result = solve_least_squares(design, options)
                if result.alpha_search is not None:
                    warn_if_alpha_is_ambiguous(self.alpha, design.Y.shape[1])
                self._store_result(result, is_1d_target)
        warn_if_not_converged(self, self.certificate_, stall_remedy=_STALL_REMEDY)
        return self

    @available_if(_check_fixed_alpha)
    def partial_fit(self, X: MatrixLike, y: MatrixLike, sample_weight: VectorLike | None = None) -> Self:
        """Add samples to those already fitted, with the result of one fit to all of them. Memory does not grow.

        Available only if `alpha` is a number. If this raises, the estimator is unchanged.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            The new samples.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Their targets.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Non-negative weight of each sample. After the first chunk, all may be zero.

        Returns
        -------
        self : LinearNeuron
            The updated estimator.

        See Also
        --------
        merge : Adds the samples that other models were fitted to.
        """
        with self._fit_context():
            if self.__sklearn_is_fitted__():
                self._add_chunk(X, y, sample_weight)
            else:
                design, is_1d_target = self._validate_design(X, y, sample_weight, reset=True)
                with self._locate_non_finite_input(design):
                    scatter = compute_scatter_statistics(design)
                self._store_result(solve_from_scatter(scatter, self._get_options(), design), is_1d_target)
        warn_if_not_converged(self, self.certificate_, stall_remedy=_STALL_REMEDY)
        return self

    def _add_chunk(self, X: MatrixLike, y: MatrixLike, sample_weight: VectorLike | None) -> None:
        design, _ = self._validate_design(X, y, None, reset=False)
        has_weight = True
        if sample_weight is not None:
            weights = check_chunk_weights(sample_weight, len(design))
            has_weight = bool(weights.any())
            if has_weight:
                design = replace(design, weights=weights)
        # A chunk without weight is read too, so that NaN and infinity are always reported.
        with self._locate_non_finite_input(design):
            scatter = compute_scatter_statistics(design)
        if has_weight:
            scatter = replace(scatter, statistics=self.sums_ + scatter.statistics)
            self._store_result(solve_from_scatter(scatter, self._get_options()), self._state.is_1d_target)

    @available_if(_check_fixed_alpha)
    def merge(self, *others: LinearNeuron) -> Self:
        """Add the samples that other models were fitted to, and solve with this model's parameters.

        Available only if `alpha` is a number. This model need not be fitted.

        Parameters
        ----------
        *others : LinearNeuron
            Fitted models with the same features and targets. They are not modified.

        Returns
        -------
        self : LinearNeuron
            The updated estimator.

        See Also
        --------
        partial_fit : Adds samples.
        """
        models: list[LinearNeuron] = [self, *others] if self.__sklearn_is_fitted__() else list(others)
        if not models or not all(isinstance(model, LinearNeuron) for model in models):
            raise TypeError("merge takes fitted LinearNeuron models as separate arguments: model.merge(*others).")
        first, *rest = models
        statistics = sum((model.sums_ for model in rest), first.sums_)
        names, *other_names = (vars(model).get("feature_names_in_", ()) for model in models)
        if not all(np.array_equal(names, other) for other in other_names):
            raise ValueError("The models' column names differ. Fit every model to the same columns, in the same order.")
        with self._fit_context():
            result = solve_from_scatter(ScatterResult(statistics), self._get_options())
            self._store_result(result, first._get_state().is_1d_target)
            if len(names):
                self.feature_names_in_ = names
        warn_if_not_converged(self, self.certificate_, stall_remedy=_STALL_REMEDY)
        return self

    def _compute_predictions(self, X: Any) -> Floats:
        coef = np.transpose(self.coef_)
        if not isinstance(X, np.ndarray):
            return X @ coef + self.intercept_
        predictions = np.empty((len(X), *coef.shape[1:]))

        def predict_rows(row_slice: slice) -> bool:
            """Return whether the rows are finite."""
            rows = X[row_slice]
            out = predictions[row_slice]
            with np.errstate(all="ignore"):
                np.matmul(rows.astype(np.float64, copy=False), coef, out=out)
                out += self.intercept_
                # NaN and infinity in X reach the predictions, unless BLAS skips a zero coefficient.
                return bool(np.isfinite(out.sum() if coef.all() else rows.sum()))

        row_slices = generate_row_slices(*X.shape)
        if len(row_slices) == 1:
            is_finite = predict_rows(row_slices[0])
        else:
            with self._use_threads():
                is_finite = all(map_in_threads(predict_rows, row_slices))
        if not is_finite:
            check_finite_features(self, X)
        return predictions

    @support_dask_input
    def predict(self, X: MatrixLike) -> Floats:
        """Compute b + w·x for each sample, in float64.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            Samples. A Dask array or data frame gives a lazy Dask array.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions.

        See Also
        --------
        predict_interval : Confidence and prediction intervals.
        """
        self._check_is_fitted()
        return self._compute_predictions(validate_features_without_copy(self, X, reset=False))

    @property
    def sums_(self) -> ScatterStatistics:
        """The mean and scatter of the training rows: all that the model stores of them."""
        return self._get_state().get_equations().statistics

    @property
    def n_iter_(self) -> int:
        """Number of passes over the training rows."""
        return self._get_state().certificate.passes

    @property
    def rank_(self) -> int:
        """Rank of X, centered if there is an intercept. As in scikit-learn, the intercept is not counted."""
        return self._get_state().get_equations().basis.rank

    @property
    def singular_(self) -> Floats:
        """Singular values of X, centered if there is an intercept, of shape (min(n_samples, n_features),)."""
        values = linalg.svdvals(self._get_state().get_equations().factor[:, : self.n_features_in_])
        return np.append(values, np.zeros(min(self.sums_.row_count, self.n_features_in_) - len(values)))

    @property
    def weights_(self) -> Floats:
        """The intercept, if there is one, then the coefficients, of shape (n_weights,) or (n_weights, n_targets)."""
        state = self._get_state()
        return stack_weights(state, state.intercept, state.coef)

    @property
    def C_(self) -> Floats:
        """XᵀX, of shape (n_weights, n_weights), with a leading column of ones in X if there is an intercept."""
        state = self._get_state()
        return compute_moments(state, get_weight_slice(state))

    @property
    def u_(self) -> Floats:
        """Xᵀy for the same X as in `C_`, of the shape of `weights_`."""
        state = self._get_state()
        return state.squeeze_targets(compute_moments(state, slice(1 + state.feature_count, None)))

    def error(self, weights: VectorLike | None = None) -> float | Floats:
        """Compute ε, half the weighted mean squared error on the training samples, without the penalty.

        Parameters
        ----------
        weights : array-like of the shape of `weights_`, default=None
            The weights to evaluate. By default, the fitted ones.

        Returns
        -------
        float or ndarray of shape (n_targets,)
            The error of each target.

        See Also
        --------
        costs : The error of each sample, also for new samples.
        """
        state = self._get_state()
        return state.squeeze_targets(compute_training_error(state, weights))

    def gradient(self, weights: VectorLike | None = None) -> Floats:
        """Compute the gradient of `error`, (Cw − u)/N.

        Parameters
        ----------
        weights : array-like of the shape of `weights_`, default=None
            The weights at which to evaluate it. By default, the fitted ones.

        Returns
        -------
        ndarray of the shape of `weights_`
            The gradient.
        """
        return compute_error_gradient(self._get_state(), weights)

    def hessian(self) -> Floats:
        """Compute the Hessian of `error`, C/N, which is the same for all weights.

        Returns
        -------
        ndarray of shape (n_weights, n_weights)
            The Hessian. It is positive semidefinite, so every minimum is global.
        """
        return self.C_ / self.sums_.total_weight

    def _validate_labeled_samples(self, X: MatrixLike, y: MatrixLike, sample_weight: VectorLike | None) -> DesignMatrix:
        target_count = self.sums_.target_count
        design, _ = self._validate_design(X, y, sample_weight, reset=False)
        self._check_finite(design)
        if design.Y.shape[1] != target_count:
            raise ValueError(
                f"y has {design.Y.shape[1]} targets, but the model has {target_count}. Pass the same targets as in fit."
            )
        return design

    def costs(self, X: MatrixLike, y: MatrixLike, weights: VectorLike | None = None) -> Floats:
        """Compute (f(x) − y)²/2 for each sample.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            Samples.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Their targets.
        weights : array-like of the shape of `weights_`, default=None
            The weights of f. By default, the fitted ones.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The costs. On new samples, their mean is the test error.
        """
        state = self._get_state()
        design = self._validate_labeled_samples(X, y, None)
        intercept, coef = split_weights(state, weights)
        return state.squeeze_targets((design.X @ coef + intercept - design.Y) ** 2 / 2)

    def null_space(self) -> Floats:
        """Compute the changes of `weights_` that change no training prediction.

        Returns
        -------
        ndarray of shape (n_weights, nullity)
            Orthonormal columns that span those changes.

        See Also
        --------
        uniqueness : The same information in terms of named columns.
        """
        equations = self._get_state().get_equations()
        null_space = equations.basis.compute_null_space()
        if equations.fit_intercept:
            null_space = np.vstack([-equations.feature_center @ null_space, null_space])
        return np.linalg.qr(null_space).Q

    def _resolve_feature_names(self, names: Sequence[str] | None) -> list[str]:
        count = self._get_state().feature_count
        if names is None:
            names = getattr(self, "feature_names_in_", None)
        return validate_names([f"x{j}" for j in range(count)] if names is None else names, count, "columns")

    def _resolve_target_names(self, names: str | Sequence[str] | None) -> list[str]:
        count = self._get_state().target_count
        if names is None:
            names = "y" if count == 1 else [f"y{j}" for j in range(count)]
        return validate_names(names, count, "targets")

    def uniqueness(self, names: Sequence[str] | None = None) -> Uniqueness:
        """Determine whether the solution is unique and, if not, why.

        Parameters
        ----------
        names : sequence of str, default=None
            The name of each feature. By default `feature_names_in_`, or else x0, x1 and so on.

        Returns
        -------
        Uniqueness
            A record that is truthy if the solution is unique, and prints as a sentence.
        """
        return diagnose_rank(self._get_state().get_equations(), self._resolve_feature_names(names))

    def equation(
        self, names: Sequence[str] | None = None, target: str | Sequence[str] | None = None, *, digits: int = 6
    ) -> str:
        """Format the model as an equation.

        Parameters
        ----------
        names : sequence of str, default=None
            The name of each feature. By default `feature_names_in_`, or else x0, x1 and so on.
        target : str or sequence of str, default=None
            The name of each target. By default y, or y0, y1 and so on.
        digits : int, default=6
            Number of significant digits.

        Returns
        -------
        str
            One line for each target.
        """
        state = self._get_state()
        feature_names = self._resolve_feature_names(names)
        return "\n".join(
            f"{name} = {format_linear_function(state.intercept[index], state.coef[:, index], feature_names, digits)}"
            for index, name in enumerate(self._resolve_target_names(target))
        )

    def _create_inference(self) -> LinearInference:
        state = self._get_state()
        equations = state.get_equations()
        if self.positive:
            raise ValueError("These statistics do not hold for non-negative least squares. Set positive=False.")
        statistics = equations.statistics
        sample_count = statistics.total_weight if self.frequency_weights else statistics.row_count
        return LinearInference(equations, state.solution, sample_count)

    def _resolve_target_index(self, target: int | None) -> int:
        count = self._get_state().target_count
        if target not in range(count) and not (target is None and count == 1):
            raise ValueError(f"The model has {count} targets. Select one with target=0 to {count - 1}.")
        return target or 0

    def statistics(self, level: float = 0.95, *, target: int | None = None) -> Statistics:
        """Compute standard errors, t and p values, confidence intervals, R² and F.

        Parameters
        ----------
        level : float, default=0.95
            Confidence level of the intervals, in (0, 1).
        target : int, default=None
            Index of the target. Required if there are several.

        Returns
        -------
        Statistics
            The statistics of that target.

        See Also
        --------
        summary : The same values as a table.
        """
        with self._use_threads():
            return self._create_inference().compute_statistics(self._resolve_target_index(target), level)

    def covariance(self, *, target: int | None = None) -> Floats:
        """Compute the covariance of `weights_`, σ²(C + αI)⁻¹.

        Parameters
        ----------
        target : int, default=None
            Index of the target. Required if there are several.

        Returns
        -------
        ndarray of shape (n_weights, n_weights)
            The covariance, with NaN for weights that the data does not determine.
        """
        return self._create_inference().compute_covariance(self._resolve_target_index(target))

    def _compute_prediction_std(self, X: Any) -> Floats:
        equations = self._get_state().get_equations()

        def compute_block(row_slice: slice) -> Floats:
            return equations.compute_prediction_std(get_dense_rows(X, row_slice))

        first_slice, *other_slices = generate_row_slices(*X.shape)
        with self._use_threads():
            # The first block computes the cached factorizations that the others share.
            return np.concatenate([compute_block(first_slice), *map_in_threads(compute_block, other_slices)])

    @support_dask_input
    def predict_interval(
        self,
        X: MatrixLike,
        level: float = 0.95,
        kind: Literal["prediction", "confidence"] = "prediction",
        *,
        sample_weight: VectorLike | None = None,
    ) -> Floats:
        """Compute an interval for each prediction, assuming independent normal noise.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            Samples. A Dask array or data frame gives a lazy Dask array.
        level : float, default=0.95
            Coverage probability, in (0, 1).
        kind : {"prediction", "confidence"}, default="prediction"
            Whether the interval covers a new y, or its expected value.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Precision of each new y, for prediction intervals. By default, all are 1.

        Returns
        -------
        ndarray of shape (n_samples, 2) or (n_samples, n_targets, 2)
            Lower and upper limits. They are infinite for a sample that violates a linear dependence among the
            training columns, as the data does not determine its prediction.
        """
        if kind not in ("prediction", "confidence"):
            raise ValueError(
                f"kind is {kind!r}. Pass 'prediction' for a new y, or 'confidence' for its expected value."
            )
        inference = self._create_inference()
        unit_half_widths = inference.compute_t_quantile(level) * inference.noise_std
        if not inference.degrees_of_freedom:
            raise ValueError(
                f"The model fits its {inference.sample_count:g} samples with as many parameters, so there are no "
                "degrees of freedom to estimate the noise. Intervals need more samples, fewer columns or alpha > 0."
            )
        features = validate_features_without_copy(self, X, reset=False)
        predictions = self._compute_predictions(features).reshape(features.shape[0], -1)
        unit_std = self._compute_prediction_std(features)
        with np.errstate(all="ignore"):
            if kind == "prediction":
                unit_std = np.hypot(unit_std, validate_sample_weight(sample_weight, len(unit_std)) ** -0.5)
            half_widths = np.where(np.isinf(unit_std)[:, None], np.inf, np.outer(unit_std, unit_half_widths))
        limits = np.stack([predictions - half_widths, predictions + half_widths], axis=-1)
        return limits[:, 0] if self._state.is_1d_target else limits

    def leverages(self, X: MatrixLike, sample_weight: VectorLike | None = None) -> Floats:
        """Compute the leverage h = weight·xᵀC⁺x of each sample.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            Samples.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Their weights. By default, all are 1.

        Returns
        -------
        ndarray of shape (n_samples,)
            The leverages. For the training samples, they are the diagonal of the hat matrix.
        """
        self._create_inference()  # raises if the model has no statistics
        features = validate_features_without_copy(self, X, reset=False)
        check_finite_features(self, features)
        weights = validate_sample_weight(sample_weight, features.shape[0])
        if self.frequency_weights:
            weights = np.minimum(weights, 1.0)
        return weights * np.where(weights > 0, self._compute_prediction_std(features), 0.0) ** 2

    def _compute_leave_one_out(
        self, X: MatrixLike, y: MatrixLike, sample_weight: VectorLike | None
    ) -> tuple[Floats, Floats]:
        """Return the residuals and the errors, both with a target axis."""
        design = self._validate_labeled_samples(X, y, sample_weight)
        equations = self._create_inference().equations
        check_training_data(self._state, design, self._compute_predictions(design.X))
        with self._use_threads():
            path = LeaveOneOutPath(equations, design, frequency_weights=bool(self.frequency_weights))
            residuals = path.compute_residuals(self.alpha_)
        return residuals, np.average(residuals**2, axis=0, weights=design.get_weights()) / 2

    def loo_residuals(self, X: MatrixLike, y: MatrixLike, sample_weight: VectorLike | None = None) -> Floats:
        """Compute the exact leave-one-out residuals, without refitting.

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
        return self._state.squeeze_targets(residuals)

    def loo_error(self, X: MatrixLike, y: MatrixLike, sample_weight: VectorLike | None = None) -> float | Floats:
        """Compute half the weighted mean square of `loo_residuals`, an estimate of ε on new samples.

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
        return self._state.squeeze_targets(errors)

    def summary(
        self,
        names: Sequence[str] | None = None,
        target: str | Sequence[str] | None = None,
        *,
        level: float = 0.95,
        X: MatrixLike | None = None,
        y: MatrixLike | None = None,
        sample_weight: VectorLike | None = None,
    ) -> Summary:
        """Tabulate the weights with their statistics, the result of `uniqueness` and any warnings.

        Parameters
        ----------
        names : sequence of str, default=None
            The name of each feature. By default `feature_names_in_`, or else x0, x1 and so on.
        target : str or sequence of str, default=None
            The name of each target. By default y, or y0, y1 and so on.
        level : float, default=0.95
            Confidence level of the intervals, in (0, 1).
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features), default=None
            The samples that were passed to `fit`. With `y`, they add the leave-one-out error.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
            The targets that were passed to `fit`.
        sample_weight : float or array-like of shape (n_samples,), default=None
            The weights that were passed to `fit`.

        Returns
        -------
        Summary
            A record that prints as text, and displays as HTML in a notebook.
        """
        fit_intercept = self._get_state().get_equations().fit_intercept
        weight_names = self._resolve_feature_names(names)
        if fit_intercept:
            weight_names.insert(0, INTERCEPT_LABEL)
        loo_errors = None
        if X is not None or y is not None:
            _, loo_errors = self._compute_leave_one_out(X, y, sample_weight)
        sections = []
        for index, name in enumerate(self._resolve_target_names(target)):
            statistics = self.statistics(level, target=index)
            loo_error = None if loo_errors is None else loo_errors[index]
            sections.append(create_section(name, weight_names, statistics, self.alpha_, loo_error))
        return Summary(sections, create_notes(self.uniqueness(names), statistics, self.certificate_))


def fit_linear_model_from_statistics(
    statistics: ScatterStatistics, *, alpha: float = 0.0, n_jobs: int | None = None
) -> LinearNeuron:
    """Return a `LinearNeuron` with an intercept, fitted to the rows that `statistics` describes."""
    with use_threads(resolve_n_jobs(n_jobs)):
        result = solve_from_scatter(ScatterResult(statistics), LeastSquaresOptions(alpha=alpha))
    state = LinearModelState(result.solution, result.alpha, statistics.target_count == 1, result.equations)
    model = LinearNeuron.from_fitted_state(state, alpha=alpha, n_jobs=n_jobs)
    warn_if_not_converged(model, state.certificate, stall_remedy=_STALL_REMEDY)
    return model
