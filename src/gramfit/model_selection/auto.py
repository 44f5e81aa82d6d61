"""Support vector machines that encode their input and select their own hyperparameters."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from gramfit.estimators.base import BaseGramfitEstimator
from gramfit.estimators.table_model import EncodingWrapper, WrappedEstimator
from gramfit.model_selection.search_space import CANDIDATE_RULES
from gramfit.model_selection.svm_search import SEARCH_RULES, SearchConfig, SearchTarget, SVMSearch, create_search_target
from gramfit.preprocessing.encoders import MatrixEncoder, fit_encoder
from gramfit.preprocessing.scaling import EncodingPolicy
from gramfit.tables.table import IndexedTable, NamedTable
from gramfit.utils.hashing import deduplicate_samples
from gramfit.utils.validation import (
    BOOLEAN,
    NONE,
    Rule,
    combine_rules,
    create_options_rule,
    validate_sample_weight,
    validate_unencoded_features,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from sklearn.model_selection import BaseCrossValidator
    from sklearn.utils import Tags

    from gramfit.estimators.nystroem.estimators import NystroemSVC, NystroemSVR
    from gramfit.estimators.svm.classification import SVC
    from gramfit.estimators.svm.regression import SVR
    from gramfit.kernels.resolution import GammaLike, KernelLike
    from gramfit.model_selection.results import SearchSummary
    from gramfit.model_selection.time_budget import FinalEstimator
    from gramfit.preprocessing.encoders import Encoder
    from gramfit.preprocessing.scaling import TargetTransform
    from gramfit.solvers.certificate import ApproximateCertificate, Certificate
    from gramfit.tables.table import Table
    from gramfit.utils.typing import Array, Floats, Matrix, MatrixLike, VectorLike

type ScoringLike = str | Callable[..., float]
type CrossValidationLike = int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]]
type ParameterGridLike = Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Iterable[Any]]]
type SearchName = Literal["adaptive", "exhaustive"]

_COMMON_RULES = {
    "search": create_options_rule("adaptive", "exhaustive"),
    "scale": BOOLEAN,
    **SEARCH_RULES,
    **{name: combine_rules(NONE, CANDIDATE_RULES[name]) for name in ("kernel", "C", "gamma", "degree", "coef0")},
}


@dataclass(frozen=True, kw_only=True, eq=False)
class AutoState:
    """The fitted state of `AutoSVC` or `AutoSVR`.

    Attributes
    ----------
    encoder : MatrixEncoder or TableEncoder
        Converts X to the features of `estimator`.
    estimator : SVC, SVR, NystroemSVC or NystroemSVR
        The selected estimator, fitted to all rows.
    summary : SearchSummary
        The scores of the search, and the reason for its selection.
    target_transform : TargetTransform
        `estimator` predicts ``target_transform.apply(y)``. It is the identity in classification.
    feature_count : int
        Number of columns of X, before encoding.
    feature_names : ndarray of shape (feature_count,) or None, default=None
        Their names, if they are all strings.
    """

    encoder: Encoder
    estimator: FinalEstimator
    summary: SearchSummary
    target_transform: TargetTransform
    feature_count: int
    feature_names: Array | None = None


def _is_table(X: object) -> bool:
    if isinstance(X, np.ndarray):
        return X.ndim == 2 and X.dtype.kind in "OUT" and any(isinstance(cell, str) for cell in X.flat)
    return isinstance(X, NamedTable | IndexedTable) or hasattr(X, "columns")


class BaseAutoSVM(EncodingWrapper, BaseGramfitEstimator):
    """The input handling and the fitted state of `AutoSVC` and `AutoSVR`."""

    _is_classification: ClassVar[bool]
    _calibration_parameter: ClassVar[str]

    scoring: ScoringLike | None
    cv: CrossValidationLike | None
    param_grid: ParameterGridLike | None
    search: SearchName
    scale: bool
    device: str

    best_estimator_: Any  # narrowed by each subclass
    best_params_: dict[str, Any]
    best_score_: float
    best_index_: int
    cv_results_: dict[str, Any]
    n_splits_: int
    reason_: str
    linear_score_: float
    nonlinear_score_: float
    encoder_: Encoder
    n_features_in_: int
    feature_names_in_: Array

    def fit(
        self,
        X: MatrixLike | Table,
        y: VectorLike,
        sample_weight: VectorLike | float | None = None,
        *,
        groups: VectorLike | None = None,
    ) -> Self:
        """Search the hyperparameters, then fit the selected estimator to all rows.

        If this raises, the estimator keeps its previous state.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            Training samples. A data frame may hold text, dates and missing values.
        y : array-like of shape (n_samples,)
            Class labels, or numeric targets.
        sample_weight : array-like of shape (n_samples,) or float, default=None
            Non-negative weights. A weight counts repetitions of its row, in training and in scoring.
        groups : array-like of shape (n_samples,), default=None
            Group labels. Rows of one group are in the same fold.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        with self._fit_context():
            config = self._create_search_config()
            search = SVMSearch(config, type(self).__name__)
            rows = self._validate_training_rows(X)
            row_count = len(rows) if isinstance(rows, NamedTable | IndexedTable) else rows.shape[0]
            target = create_search_target(
                y,
                validate_sample_weight(sample_weight, row_count),
                config,
                is_classification=self._is_classification,
                has_sample_weight=sample_weight is not None,
            )
            group_labels = None if groups is None else np.asarray(groups)
            if group_labels is not None and group_labels.shape != (row_count,):
                raise ValueError(
                    f"groups has shape {group_labels.shape}, but X has {row_count} rows. Pass one group for each row."
                )
            encoder = self._fit_encoder(rows, target)
            rows = encoder.encode(rows)  # rebinding frees the validated copy
            result, target_transform = search.fit_best(rows, target, group_labels, standardize=bool(self.scale))
            state = AutoState(
                encoder=encoder,
                estimator=result.estimator,
                summary=result.summary,
                target_transform=target_transform,
                feature_count=self.n_features_in_,
                feature_names=getattr(self, "feature_names_in_", None),
            )
            self._set_state(state)
        return self

    def _create_search_config(self) -> SearchConfig:
        return SearchConfig(
            fixed_parameters={
                name: value for name in CANDIDATE_RULES if (value := getattr(self, name, None)) is not None
            },
            calibrated=getattr(self, self._calibration_parameter),
            exhaustive=self.search == "exhaustive",
            param_grid=self.param_grid,
            **{name: getattr(self, name) for name in SEARCH_RULES},
        )

    def _validate_training_rows(self, X: Any) -> Any:
        """Return a table unchanged, as the encoder matches its columns by name, and anything else as a matrix."""
        if not _is_table(X):
            return validate_unencoded_features(self, X, reset=True)
        names = [getattr(column, "name", column) for column in getattr(X, "columns", [])]
        if names and all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        self.n_features_in_ = len(names) or (X.matrix if isinstance(X, IndexedTable) else X).shape[1]
        return X

    def _fit_encoder(self, X: Any, target: SearchTarget) -> Encoder:
        policy = EncodingPolicy(standardize=bool(self.scale))
        if _is_table(X):
            return fit_encoder(X, target.weights, policy)
        # Sums in hash order make the last digits, and so the model, independent of row order and of repetition.
        unique = deduplicate_samples(X, target.numeric_values, target.weights)
        return fit_encoder(X[unique.row_indices], unique.weights, policy)

    def _set_state(self, state: AutoState) -> None:
        summary = state.summary
        self._state = state
        self.encoder_ = state.encoder
        self.best_estimator_ = state.estimator
        self.best_params_ = summary.best_params
        self.best_score_ = summary.best_score
        self.best_index_ = summary.best_index
        self.cv_results_ = summary.cv_results
        self.n_splits_ = summary.fold_count
        self.reason_ = summary.reason
        self.linear_score_ = summary.linear_score
        self.nonlinear_score_ = summary.nonlinear_score
        self.n_features_in_ = state.feature_count
        if state.feature_names is not None:
            self.feature_names_in_ = state.feature_names

    def _check_is_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():  # scikit-learn's check is slow beside a one-row prediction
            check_is_fitted(self)

    def get_fitted_state(self) -> AutoState:
        """Return everything that `fit` has learned.

        Returns
        -------
        state : AutoState
            A frozen record. Its estimator and arrays are shared with this estimator.

        See Also
        --------
        from_fitted_state : The inverse.
        """
        self._check_is_fitted()
        return replace(self._state, feature_names=getattr(self, "feature_names_in_", None))

    @classmethod
    def from_fitted_state(cls, state: AutoState, **parameters: Any) -> Self:
        """Create a fitted estimator without a search.

        Parameters
        ----------
        state : AutoState
            The result of `get_fitted_state`.
        **parameters : dict
            Constructor parameters.

        Returns
        -------
        estimator : object
            The fitted estimator.

        See Also
        --------
        get_fitted_state : The inverse.
        """
        estimator = cls(**parameters)
        estimator._set_state(state)
        return estimator

    def get_wrapped_estimator(self) -> WrappedEstimator:
        """Return the selected estimator with its input and target transforms.

        Returns
        -------
        wrapped : WrappedEstimator
            `encoder_`, `best_estimator_` and the target transform.
        """
        self._check_is_fitted()
        return WrappedEstimator(self.encoder_, self.best_estimator_, self._state.target_transform)

    def encode(self, X: MatrixLike | Table) -> Matrix:
        """Validate samples, and convert them to the features of `best_estimator_`.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            Samples. A data frame's columns are matched by name.

        Returns
        -------
        features : {ndarray, sparse matrix} of shape (n_samples, n_encoded_features)
            The encoded samples.
        """
        self._check_is_fitted()
        if isinstance(self.encoder_, MatrixEncoder) and not _is_table(X):
            X = validate_unencoded_features(self, X, reset=False)
        return self.encoder_.encode(X)

    def _get_predictor(self) -> Any:
        """Return `best_estimator_`, or a shallow copy of it if `device` has changed since the fit."""
        if self.best_estimator_.device == self.device:
            return self.best_estimator_
        return copy.copy(self.best_estimator_).set_params(device=self.device)

    @property
    def certificate_(self) -> Certificate | ApproximateCertificate:
        """The optimality certificate of `best_estimator_`."""
        return self.best_estimator_.certificate_

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        return tags


class AutoSVC(ClassifierMixin, BaseAutoSVM):
    """Support vector classifier that selects its own kernel, C and gamma.

    It standardizes the features, searches by cross-validation, and refits on all rows. X may be an array, a sparse
    matrix, or a data frame with text, dates and missing values.

    Parameters
    ----------
    kernel : {"linear", "poly", "rbf", "laplacian", "sigmoid"}, Kernel or callable, default=None
        Kernel function. None searches "linear", "rbf" and "poly".
    C : float, default=None
        Penalty per unit of slack. None searches it, and a positive value fixes it.
    gamma : {"scale", "auto"} or float, default=None
        Kernel coefficient, for the standardized features. None searches it.
    degree : int, default=None
        Degree of the "poly" kernel. None searches 2 to 5.
    coef0 : float, default=None
        Constant term of the "poly" and "sigmoid" kernels. None is 1 for "poly" and otherwise 0, or always 0 with a
        `param_grid`.
    scoring : str or callable, default=None
        The name of a scikit-learn scorer, or a function ``(estimator, X, y)``. None is accuracy, which the adaptive
        search weights by `class_weight`. `score` is always unweighted by class.
    cv : int, splitter or iterable of (train, test) index arrays, default=None
        None is five shuffled, stratified folds that keep groups, and duplicate rows, together.
    param_grid : dict or list of dict, default=None
        The only candidates to try, as for `GridSearchCV`. It may vary `kernel`, `C`, `gamma`, `degree`, `coef0` and
        `class_weight`.
    search : {"adaptive", "exhaustive"}, default="adaptive"
        "adaptive" is successive halving with a local search, and prefers the simpler of tied candidates.
        "exhaustive" scores every candidate on every fold and selects the highest score, as `GridSearchCV` does.
    scale : bool, default=True
        Whether to standardize the features.
    class_weight : dict or "balanced", default=None
        Factor on C for each class. "balanced" is inversely proportional to the class's total weight.
    probability : bool, default=False
        Whether to calibrate `predict_proba`, by Platt scaling.
    max_time : float, default=None
        Time limit of `fit` in seconds, of which the search may use half. If an exact final fit would exceed it, a
        Nyström model is fitted instead, as `reason_` and `certificate_.approximate` report.
    checkpoint : str or path-like, default=None
        Directory that stores the results of finished tasks. An interrupted search resumes from it.
    cache_size : float, default=None
        Memory for kernel values, in megabytes. None is a quarter of the process's memory limit, up to 4096.
    n_jobs : int, default=None
        Number of threads. None and -1 use every available CPU.
    verbose : bool, default=False
        Whether to show progress bars on standard error.
    device : str, default="cpu"
        Where kernel values are computed: "cpu", "cuda" or "cuda:N". "cuda" needs the extra ``gramfit[cuda]``.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    best_estimator_ : SVC or NystroemSVC
        The selected estimator, fitted on ``encoder_.encode(X)``.
    best_params_ : dict
        Its searched parameters.
    best_score_ : float
        Its cross-validated score, or NaN if there was no search. It was used for the selection, so it is not an
        unbiased estimate of the score on new data.
    best_index_ : int
        Its index in `cv_results_`.
    cv_results_ : dict of str to ndarray of shape (n_entries,)
        As in `GridSearchCV`, without the times. "round", "n_rows" and "n_folds" give each score's round, training
        rows in a fold, and number of folds.
    n_splits_ : int
        Number of folds, or 0 if there was no search.
    reason_ : str
        Why the estimator was selected.
    linear_score_ : float
        Best score of the linear kernel, or NaN if it was not tried.
    nonlinear_score_ : float
        Best score of the other kernels on the same rows, or NaN if none was tried.
    encoder_ : MatrixEncoder or TableEncoder
        Converts X to the features of `best_estimator_`.
    certificate_ : Certificate or ApproximateCertificate
        The optimality certificate of `best_estimator_`.
    n_features_in_ : int
        Number of columns of X in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of X in `fit`. Defined only if they are all strings.

    See Also
    --------
    SVC : Support vector classifier with fixed hyperparameters.
    AutoSVR : The same search for regression.

    Examples
    --------
    >>> from sklearn.datasets import make_circles
    >>> X, y = make_circles(300, noise=0.05, factor=0.5, random_state=0)
    >>> model = AutoSVC().fit(X, y)
    >>> model.best_params_["kernel"], model.predict([[0, 0], [1, 0]]).tolist()
    ('rbf', [1, 0])
    """

    _parameter_rules: ClassVar[Mapping[str, Rule]] = {
        **_COMMON_RULES,
        "class_weight": CANDIDATE_RULES["class_weight"],
        "probability": BOOLEAN,
    }
    _is_classification = True
    _calibration_parameter = "probability"

    best_estimator_: SVC | NystroemSVC
    classes_: Array

    def __init__(
        self,
        *,
        kernel: KernelLike | None = None,
        C: float | None = None,
        gamma: GammaLike | None = None,
        degree: int | None = None,
        coef0: float | None = None,
        scoring: ScoringLike | None = None,
        cv: CrossValidationLike | None = None,
        param_grid: ParameterGridLike | None = None,
        search: SearchName = "adaptive",
        scale: bool = True,
        class_weight: dict[Any, float] | Literal["balanced"] | None = None,
        probability: bool = False,
        max_time: float | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        cache_size: float | None = None,
        n_jobs: int | None = None,
        verbose: bool = False,
        device: str = "cpu",
    ) -> None:
        self.kernel = kernel
        self.C = C
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.scoring = scoring
        self.cv = cv
        self.param_grid = param_grid
        self.search = search
        self.scale = scale
        self.class_weight = class_weight
        self.probability = probability
        self.max_time = max_time
        self.checkpoint = checkpoint
        self.cache_size = cache_size
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.device = device

    def _set_state(self, state: AutoState) -> None:
        super()._set_state(state)
        self.classes_ = self.best_estimator_.classes_

    def predict(self, X: MatrixLike | Table) -> Array:
        """Predict class labels.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            Samples. A data frame's columns are matched by name.

        Returns
        -------
        y_pred : ndarray of shape (n_samples,)
            A value of `classes_` for each sample.
        """
        features = self.encode(X)
        return self._get_predictor().predict(features)

    def decision_function(self, X: MatrixLike | Table) -> Floats:
        """Compute the decision values of `best_estimator_`.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            Samples. A data frame's columns are matched by name.

        Returns
        -------
        values : ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes, one value for each sample, which is positive for ``classes_[1]``. Otherwise a score for
            each class.
        """
        features = self.encode(X)
        return self._get_predictor().decision_function(features)

    @available_if(lambda self: self.probability)
    def predict_proba(self, X: MatrixLike | Table) -> Floats:
        """Estimate class probabilities. This method exists only if ``probability=True``.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            Samples. A data frame's columns are matched by name.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            The columns are in the order of `classes_`.
        """
        features = self.encode(X)
        return self._get_predictor().predict_proba(features)

    @available_if(lambda self: self.probability)
    def predict_log_proba(self, X: MatrixLike | Table) -> Floats:
        """Estimate the natural logarithms of the class probabilities. This method exists only if ``probability=True``.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            Samples. A data frame's columns are matched by name.

        Returns
        -------
        log_probabilities : ndarray of shape (n_samples, n_classes)
            The columns are in the order of `classes_`.
        """
        features = self.encode(X)
        return self._get_predictor().predict_log_proba(features)


class AutoSVR(RegressorMixin, BaseAutoSVM):
    """Support vector regressor that selects its own kernel, C, gamma and epsilon.

    It standardizes the features and the target, searches by cross-validation, and refits on all rows. Predictions and
    scores are in the units of `y`. X may be an array, a sparse matrix, or a data frame with text, dates and missing
    values.

    Parameters
    ----------
    kernel : {"linear", "poly", "rbf", "laplacian", "sigmoid"}, Kernel or callable, default=None
        Kernel function. None searches "linear", "rbf" and "poly".
    C : float, default=None
        Penalty per unit of slack. None searches it, and a positive value fixes it.
    gamma : {"scale", "auto"} or float, default=None
        Kernel coefficient, for the standardized features. None searches it.
    degree : int, default=None
        Degree of the "poly" kernel. None searches 2 to 5.
    coef0 : float, default=None
        Constant term of the "poly" and "sigmoid" kernels. None is 1 for "poly" and otherwise 0, or always 0 with a
        `param_grid`.
    epsilon : float, default=None
        Half-width of the tube, in standard deviations of the target if `scale` is True. None searches it.
    scoring : str or callable, default=None
        The name of a scikit-learn scorer, or a function ``(estimator, X, y)``. None is R². `score` is always R².
    cv : int, splitter or iterable of (train, test) index arrays, default=None
        None is five shuffled folds that keep groups, and duplicate rows, together.
    param_grid : dict or list of dict, default=None
        The only candidates to try, as for `GridSearchCV`. It may vary `kernel`, `C`, `gamma`, `degree`, `coef0` and
        `epsilon`.
    search : {"adaptive", "exhaustive"}, default="adaptive"
        "adaptive" is successive halving with a local search, and prefers the simpler of tied candidates.
        "exhaustive" scores every candidate on every fold and selects the highest score, as `GridSearchCV` does.
    scale : bool, default=True
        Whether to standardize the features and the target.
    intervals : bool, default=False
        Whether to calibrate `predict_interval`, from out-of-fold residuals.
    max_time : float, default=None
        Time limit of `fit` in seconds, of which the search may use half. If an exact final fit would exceed it, a
        Nyström model is fitted instead, as `reason_` and `certificate_.approximate` report.
    checkpoint : str or path-like, default=None
        Directory that stores the results of finished tasks. An interrupted search resumes from it.
    cache_size : float, default=None
        Memory for kernel values, in megabytes. None is a quarter of the process's memory limit, up to 4096.
    n_jobs : int, default=None
        Number of threads. None and -1 use every available CPU.
    verbose : bool, default=False
        Whether to show progress bars on standard error.
    device : str, default="cpu"
        Where kernel values are computed: "cpu", "cuda" or "cuda:N". "cuda" needs the extra ``gramfit[cuda]``.

    Attributes
    ----------
    target_scaling_ : TargetTransform
        `best_estimator_` predicts ``(y - shift) / scale``.
    best_estimator_ : SVR or NystroemSVR
        The selected estimator, fitted on ``encoder_.encode(X)`` and ``target_scaling_.apply(y)``.
    best_params_ : dict
        Its searched parameters.
    best_score_ : float
        Its cross-validated score, or NaN if there was no search. It was used for the selection, so it is not an
        unbiased estimate of the score on new data.
    best_index_ : int
        Its index in `cv_results_`.
    cv_results_ : dict of str to ndarray of shape (n_entries,)
        As in `GridSearchCV`, without the times. "round", "n_rows" and "n_folds" give each score's round, training
        rows in a fold, and number of folds.
    n_splits_ : int
        Number of folds, or 0 if there was no search.
    reason_ : str
        Why the estimator was selected.
    linear_score_ : float
        Best score of the linear kernel, or NaN if it was not tried.
    nonlinear_score_ : float
        Best score of the other kernels on the same rows, or NaN if none was tried.
    encoder_ : MatrixEncoder or TableEncoder
        Converts X to the features of `best_estimator_`.
    certificate_ : Certificate or ApproximateCertificate
        The optimality certificate of `best_estimator_`.
    n_features_in_ : int
        Number of columns of X in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of X in `fit`. Defined only if they are all strings.

    See Also
    --------
    SVR : Support vector regressor with fixed hyperparameters.
    AutoSVC : The same search for classification.

    Examples
    --------
    >>> X = np.linspace(0, 6, 200)[:, None]
    >>> AutoSVR().fit(X, 1e6 * np.sin(X[:, 0])).predict([[np.pi / 2]]).round(-4)
    array([1000000.])
    """

    _parameter_rules: ClassVar[Mapping[str, Rule]] = {
        **_COMMON_RULES,
        "epsilon": combine_rules(NONE, CANDIDATE_RULES["epsilon"]),
        "intervals": BOOLEAN,
    }
    _is_classification = False
    _calibration_parameter = "intervals"

    best_estimator_: SVR | NystroemSVR
    target_scaling_: TargetTransform

    def __init__(
        self,
        *,
        kernel: KernelLike | None = None,
        C: float | None = None,
        gamma: GammaLike | None = None,
        degree: int | None = None,
        coef0: float | None = None,
        epsilon: float | None = None,
        scoring: ScoringLike | None = None,
        cv: CrossValidationLike | None = None,
        param_grid: ParameterGridLike | None = None,
        search: SearchName = "adaptive",
        scale: bool = True,
        intervals: bool = False,
        max_time: float | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        cache_size: float | None = None,
        n_jobs: int | None = None,
        verbose: bool = False,
        device: str = "cpu",
    ) -> None:
        self.kernel = kernel
        self.C = C
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.epsilon = epsilon
        self.scoring = scoring
        self.cv = cv
        self.param_grid = param_grid
        self.search = search
        self.scale = scale
        self.intervals = intervals
        self.max_time = max_time
        self.checkpoint = checkpoint
        self.cache_size = cache_size
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.device = device

    def _set_state(self, state: AutoState) -> None:
        super()._set_state(state)
        self.target_scaling_ = state.target_transform

    def predict(self, X: MatrixLike | Table) -> Floats:
        """Predict targets.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            Samples. A data frame's columns are matched by name.

        Returns
        -------
        y_pred : ndarray of shape (n_samples,)
            Predictions, in the units of `y`.
        """
        features = self.encode(X)
        return self.target_scaling_.invert(self._get_predictor().predict(features))

    @available_if(lambda self: self.intervals)
    def predict_interval(self, X: MatrixLike | Table, level: float = 0.95) -> Floats:
        """Compute conformal prediction intervals. This method exists only if ``intervals=True``.

        Parameters
        ----------
        X : {array-like, sparse matrix, data frame} of shape (n_samples, n_features)
            Samples. A data frame's columns are matched by name.
        level : float, default=0.95
            Probability that an interval contains the target, in (0, 1).

        Returns
        -------
        intervals : ndarray of shape (n_samples, 2)
            Lower and upper limits, in the units of `y`.
        """
        features = self.encode(X)
        return self.target_scaling_.invert(self._get_predictor().predict_interval(features, level))
