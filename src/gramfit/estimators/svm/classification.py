"""Support vector classification: one binary classifier for each pair of classes, with votes or probabilities."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from scipy.special import expit, log_expit
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if

from gramfit.estimators.calibration import (
    check_probability_enabled,
    compute_log_odds,
    couple_probabilities,
    get_platt_parameters,
    is_probability_enabled,
)
from gramfit.estimators.kernel_model import KernelModelState
from gramfit.estimators.multiclass import ClassWeightLike, OneVsOneLayout
from gramfit.estimators.svm.base import SVM_RULES, BaseSVM, squeeze_outputs
from gramfit.estimators.svm.training import FitConfig, fit_nu_svc, fit_svc
from gramfit.kernels.resolution import GammaLike, KernelLike
from gramfit.utils.typing import Array, Floats, Matrix, MatrixLike, VectorLike
from gramfit.utils.validation import (
    BOOLEAN,
    CLASS_WEIGHT,
    FRACTION,
    POSITIVE_OR_INFINITY,
    PROBABILITY,
    RANDOM_STATE,
    create_options_rule,
    validate_labels,
)

SVC_RULES = {
    **SVM_RULES,
    "probability": PROBABILITY,
    "class_weight": CLASS_WEIGHT,
    "decision_function_shape": create_options_rule("ovr", "ovo"),
    "break_ties": BOOLEAN,
    "random_state": RANDOM_STATE,
}


class BaseSVC(ClassifierMixin, BaseSVM):
    """Base class of `SVC` and `NuSVC`."""

    _role_names = ("outside", "on", "inside")

    probability: bool | Literal["deprecated"]
    class_weight: ClassWeightLike
    decision_function_shape: Literal["ovr", "ovo"]
    break_ties: bool

    classes_: Array
    class_weight_: Floats

    def _is_calibration_enabled(self) -> bool:
        return is_probability_enabled(self.probability)

    def _set_state(self, state: KernelModelState) -> None:
        super()._set_state(state)
        self.n_iter_ = np.minimum(state.iteration_counts, 2**31 - 1).astype(np.int32)

    def _get_layout(self) -> OneVsOneLayout:
        return OneVsOneLayout(len(self.classes_))

    def _compute_probabilities(self, values: Floats, *, logarithm: bool = False) -> Floats:
        """Map decision values of shape (n_pairs, n_samples) to shape (n_samples, n_classes)."""
        log_odds = compute_log_odds(get_platt_parameters(self._state), values)
        if len(log_odds) == 1:
            class_log_odds = log_odds.T * [-1, 1]
            return log_expit(class_log_odds) if logarithm else expit(class_log_odds)
        probabilities = couple_probabilities(log_odds, len(self.classes_))
        return np.log(probabilities) if logarithm else probabilities

    def _compute_decision_values(self, values: Floats) -> Floats:
        is_calibrated = len(self._state.platt_parameters) > 0
        if len(values) > 1 and self.decision_function_shape == "ovr":
            if is_calibrated:
                return self._compute_probabilities(values, logarithm=True)
            return np.ascontiguousarray(self._get_layout().compute_class_scores(values, break_ties=True).T)
        if is_calibrated:
            values = compute_log_odds(self._state.platt_parameters, values)
        return values[0] if len(values) == 1 else np.ascontiguousarray(values.T)

    def _select_labels(self, values: Floats) -> Array:
        if len(self._state.platt_parameters):
            return self.classes_.take(self._compute_probabilities(values).argmax(axis=1))
        if len(values) == 1:
            return self.classes_.take(values[0] >= 0)
        scores = self._get_layout().compute_class_scores(values, break_ties=self.break_ties)
        return self.classes_.take(scores.argmax(axis=0))

    def decision_function(self, X: MatrixLike) -> Floats:
        """Evaluate the decision function.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples. With ``kernel="precomputed"``, the shape is (n_samples, n_training_samples).

        Returns
        -------
        ndarray of shape (n_samples,), (n_samples, n_classes) or (n_samples, n_pairs)
            With two classes, one value for each sample, which is positive for ``classes_[1]``. With more, the shape
            follows `decision_function_shape`. After a fit with ``probability=True`` the values are log-odds, or
            log-probabilities for "ovr".
        """
        return self._compute_outputs(X, self._compute_decision_values)

    def predict(self, X: MatrixLike) -> Array:
        """Predict class labels.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples. With ``kernel="precomputed"``, the shape is (n_samples, n_training_samples).

        Returns
        -------
        ndarray of shape (n_samples,)
            The class that wins the most pairs or, after a fit with ``probability=True``, the most probable class.
        """
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        return self._compute_outputs(X, self._select_labels)

    @available_if(check_probability_enabled)
    def predict_proba(self, X: MatrixLike) -> Floats:
        """Predict class probabilities.

        This method requires a fit with ``probability=True``.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples. With ``kernel="precomputed"``, the shape is (n_samples, n_training_samples).

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Probabilities in the order of `classes_`, calibrated by five-fold cross-validation.
        """
        return self._compute_outputs(X, self._compute_probabilities)

    @available_if(check_probability_enabled)
    def predict_log_proba(self, X: MatrixLike) -> Floats:
        """Predict the natural logarithms of the class probabilities.

        This method requires a fit with ``probability=True``.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples. With ``kernel="precomputed"``, the shape is (n_samples, n_training_samples).

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Log-probabilities in the order of `classes_`.
        """
        return self._compute_outputs(X, partial(self._compute_probabilities, logarithm=True))

    @property
    def probA_(self) -> Floats:
        """LIBSVM's A: a pair's first class has the probability 1 / (1 + exp(A·f + B)), with f positive for it."""
        return -self._get_state().platt_parameters[:, 0]

    @property
    def probB_(self) -> Floats:
        """LIBSVM's B: a pair's first class has the probability 1 / (1 + exp(A·f + B)), with f positive for it."""
        return self._get_state().platt_parameters[:, 1] * -self._get_layout().first_class_sign

    @property
    def margin_(self) -> float | Floats:
        """1 / ‖w‖: the distance from the decision boundary to the hyperplanes f = ±1."""
        with np.errstate(divide="ignore"):
            return 1 / self.weight_norm_

    @property
    def margin_width_(self) -> float | Floats:
        """2 / ‖w‖: the distance between the hyperplanes f = ±1."""
        return 2 * self.margin_

    def _compute_constraint_violations(self, X: MatrixLike, y: Any) -> Floats:
        values = self._compute_outputs(X, np.transpose)
        labels, label_indices = validate_labels(y, len(values))
        code_by_label = {label: code for code, label in enumerate(self.classes_)}
        if unknown_labels := [label for label in labels.tolist() if label not in code_by_label]:
            raise ValueError(
                f"y contains {unknown_labels[0]!r}, which is not among the model's classes. Remove those samples."
            )
        class_codes = np.array([code_by_label[label] for label in labels])[label_indices]
        return 1 - self._get_layout().compute_signs(class_codes) * values


@dataclass(kw_only=True, eq=False, repr=False)
class SVC(BaseSVC):
    """C-support vector classification, with the interface of :class:`sklearn.svm.SVC`.

    It minimizes ½‖w‖² + C·Σ slack, with one binary classifier for each pair of classes.

    Parameters
    ----------
    C : float, default=1.0
        Penalty per unit of slack. Must be positive. A smaller C gives a wider margin. ``inf`` allows no slack, and
        raises `NotSeparableError` if the classes are not separable.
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
    probability : bool, default=False
        Whether to calibrate probabilities by five-fold cross-validation. `predict` then returns the most probable
        class.
    tol : float, default=1e-3
        Largest violation of the KKT conditions that counts as converged.
    cache_size : float, default=None
        Memory for kernel values, in megabytes. None is a quarter of the memory that the process may use, up to 4096.
    class_weight : dict or "balanced", default=None
        Multiplier of the sample weights of each class. "balanced" gives every class the same total weight.
    verbose : bool, default=False
        Whether to show progress on standard error.
    max_iter : int, default=-1
        Maximum number of solver steps for each pair of classes, or -1 for no limit.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        With three or more classes, whether `decision_function` returns one column for each class or for each pair.
    break_ties : bool, default=False
        Whether `predict` breaks tied votes by the decision values. Otherwise the first tied class wins.
    random_state : int, RandomState or Generator, default=None
        Ignored, because the fit is deterministic. It exists for compatibility with scikit-learn.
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
    classes_ : ndarray of shape (n_classes,)
        Class labels. There are n_pairs = n_classes · (n_classes - 1) / 2 binary classifiers.
    class_weight_ : ndarray of shape (n_classes,)
        Multiplier of the sample weights of each class.
    margin_ : float or ndarray of shape (n_pairs,)
        The geometric margin, 1 / ‖w‖.
    margin_width_ : float or ndarray of shape (n_pairs,)
        The distance between the two margin hyperplanes, 2 / ‖w‖.
    probA_ : ndarray of shape (n_pairs,)
        Slopes of Platt scaling, as in LIBSVM. Empty unless ``probability=True``.
    probB_ : ndarray of shape (n_pairs,)
        Offsets of Platt scaling, as in LIBSVM. Empty unless ``probability=True``.
    certificate_ : Certificate
        KKT violation and duality gap, computed in float64.
    kernel_ : Kernel
        The kernel, as an object.
    gamma_ : float
        The numeric value of `gamma`.
    support_ : ndarray of shape (n_support_vectors,)
        Row indices of the support vectors, grouped by class.
    support_vectors_ : {ndarray, sparse matrix} of shape (n_support_vectors, n_features)
        The support vectors. Empty for a precomputed kernel.
    n_support_ : ndarray of shape (n_classes,)
        Number of support vectors of each class.
    dual_coef_ : {ndarray, sparse matrix} of shape (n_classes - 1, n_support_vectors)
        Coefficients of the support vectors in the decision functions, in scikit-learn's layout.
    alpha_ : ndarray of shape (n_support_vectors,) or (n_pairs, n_support_vectors)
        Lagrange multipliers of the support vectors.
    intercept_ : ndarray of shape (n_pairs,)
        Constant term of each decision function.
    coef_ : {ndarray, sparse matrix} of shape (n_pairs, n_features)
        Weights of the features. Only available for the linear kernel.
    feature_weights_ : ndarray of shape (n_kernel_features,) or (n_pairs, n_kernel_features)
        The vector w in the feature space of a linear or polynomial kernel.
    weight_norm_ : float or ndarray of shape (n_pairs,)
        The norm ‖w‖.
    n_iter_ : ndarray of shape (n_pairs,)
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
    NuSVC : The same model, parameterized by the fraction of margin errors.
    AutoSVC : Selects the kernel and its parameters by cross-validation.
    NystroemSVC : An approximation for many samples.

    Examples
    --------
    >>> model = SVC(kernel="linear", C=10).fit([[0, 0], [2, 2]], ["no", "yes"])
    >>> model.predict([[0.5, 1.0], [3.0, 0.0]]).tolist()
    ['no', 'yes']
    >>> model.coef_, model.intercept_, model.certificate_.converged
    (array([[0.5, 0.5]]), array([-1.]), True)
    """

    C: float = 1.0
    kernel: KernelLike = "rbf"
    degree: int = 3
    gamma: GammaLike = "scale"
    coef0: float = 0.0
    shrinking: bool = True
    probability: bool | Literal["deprecated"] = False
    tol: float = 1e-3
    cache_size: float | None = None
    class_weight: ClassWeightLike = None
    verbose: bool = False
    max_iter: int = -1
    decision_function_shape: Literal["ovr", "ovo"] = "ovr"
    break_ties: bool = False
    random_state: int | np.random.RandomState | np.random.Generator | None = None
    max_time: float | None = None
    warm_start: bool = False
    n_jobs: int | None = None
    device: str = "cpu"

    _parameter_rules = SVC_RULES | {"C": POSITIVE_OR_INFINITY}

    def _compute_state(self, X: Matrix, y: VectorLike, weights: Floats, config: FitConfig) -> KernelModelState:
        return fit_svc(X, y, weights, config, C=self.C, class_weight=self.class_weight)


@dataclass(kw_only=True, eq=False, repr=False)
class NuSVC(BaseSVC):
    """Nu-support vector classification, with the interface of :class:`sklearn.svm.NuSVC`.

    Equivalent to :class:`SVC`, except that `nu` determines C during `fit`.

    Parameters
    ----------
    nu : float, default=0.5
        Upper bound on the fraction of a pair's samples inside the margin, and lower bound on the fraction of support
        vectors. Must be in (0, 1], and at most twice the minority class's fraction in every pair.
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
    probability : bool, default=False
        Whether to calibrate probabilities by five-fold cross-validation. `predict` then returns the most probable
        class.
    tol : float, default=1e-3
        Largest violation of the KKT conditions that counts as converged.
    cache_size : float, default=None
        Memory for kernel values, in megabytes. None is a quarter of the memory that the process may use, up to 4096.
    class_weight : dict or "balanced", default=None
        Multiplier of the sample weights of each class. "balanced" gives every class the same total weight.
    verbose : bool, default=False
        Whether to show progress on standard error.
    max_iter : int, default=-1
        Maximum number of solver steps for each pair of classes, or -1 for no limit.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        With three or more classes, whether `decision_function` returns one column for each class or for each pair.
    break_ties : bool, default=False
        Whether `predict` breaks tied votes by the decision values. Otherwise the first tied class wins.
    random_state : int, RandomState or Generator, default=None
        Ignored, because the fit is deterministic. It exists for compatibility with scikit-learn.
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
    C_ : float or ndarray of shape (n_pairs,)
        The C with which `SVC` gives the same classifier.
    classes_ : ndarray of shape (n_classes,)
        Class labels. There are n_pairs = n_classes · (n_classes - 1) / 2 binary classifiers.
    class_weight_ : ndarray of shape (n_classes,)
        Multiplier of the sample weights of each class.
    margin_ : float or ndarray of shape (n_pairs,)
        The geometric margin, 1 / ‖w‖.
    margin_width_ : float or ndarray of shape (n_pairs,)
        The distance between the two margin hyperplanes, 2 / ‖w‖.
    probA_ : ndarray of shape (n_pairs,)
        Slopes of Platt scaling, as in LIBSVM. Empty unless ``probability=True``.
    probB_ : ndarray of shape (n_pairs,)
        Offsets of Platt scaling, as in LIBSVM. Empty unless ``probability=True``.
    certificate_ : Certificate
        KKT violation and duality gap, computed in float64.
    kernel_ : Kernel
        The kernel, as an object.
    gamma_ : float
        The numeric value of `gamma`.
    support_ : ndarray of shape (n_support_vectors,)
        Row indices of the support vectors, grouped by class.
    support_vectors_ : {ndarray, sparse matrix} of shape (n_support_vectors, n_features)
        The support vectors. Empty for a precomputed kernel.
    n_support_ : ndarray of shape (n_classes,)
        Number of support vectors of each class.
    dual_coef_ : {ndarray, sparse matrix} of shape (n_classes - 1, n_support_vectors)
        Coefficients of the support vectors in the decision functions, in scikit-learn's layout.
    alpha_ : ndarray of shape (n_support_vectors,) or (n_pairs, n_support_vectors)
        Lagrange multipliers of the support vectors.
    intercept_ : ndarray of shape (n_pairs,)
        Constant term of each decision function.
    coef_ : {ndarray, sparse matrix} of shape (n_pairs, n_features)
        Weights of the features. Only available for the linear kernel.
    feature_weights_ : ndarray of shape (n_kernel_features,) or (n_pairs, n_kernel_features)
        The vector w in the feature space of a linear or polynomial kernel.
    weight_norm_ : float or ndarray of shape (n_pairs,)
        The norm ‖w‖.
    n_iter_ : ndarray of shape (n_pairs,)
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
    SVC : Support vector classification with a fixed `C`.

    Examples
    --------
    >>> NuSVC(nu=0.5, kernel="linear").fit([[0], [1], [3], [4]], [0, 0, 1, 1]).predict([[1.5], [2.5]]).tolist()
    [0, 1]
    """

    nu: float = 0.5
    kernel: KernelLike = "rbf"
    degree: int = 3
    gamma: GammaLike = "scale"
    coef0: float = 0.0
    shrinking: bool = True
    probability: bool | Literal["deprecated"] = False
    tol: float = 1e-3
    cache_size: float | None = None
    class_weight: ClassWeightLike = None
    verbose: bool = False
    max_iter: int = -1
    decision_function_shape: Literal["ovr", "ovo"] = "ovr"
    break_ties: bool = False
    random_state: int | np.random.RandomState | np.random.Generator | None = None
    max_time: float | None = None
    warm_start: bool = False
    n_jobs: int | None = None
    device: str = "cpu"

    _parameter_rules = SVC_RULES | {"nu": FRACTION}

    def _compute_state(self, X: Matrix, y: VectorLike, weights: Floats, config: FitConfig) -> KernelModelState:
        return fit_nu_svc(X, y, weights, config, nu=self.nu, class_weight=self.class_weight)

    @property
    def C_(self) -> float | Floats:
        """The C with which `SVC` gives the same classifier, with one entry for each pair if there are several."""
        return squeeze_outputs(self._get_state().upper_bounds.copy())
