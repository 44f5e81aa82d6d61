"""All checks of parameters and input arrays.

NumPy input skips scikit-learn's validation, which takes longer than a small fit.
"""

import math
import sys
import warnings
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple, NoReturn

import numpy as np
from scipy import sparse
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.validation import validate_data

from gramfit.exceptions import NonFiniteInputError, ParameterError
from gramfit.utils.jit import as_read_only, jit_fastmath
from gramfit.utils.matrices import DeviceMatrix, convert_to_host
from gramfit.utils.threads import generate_slices, map_in_threads
from gramfit.utils.typing import Array, Floats, Indices, Matrix

_CSR_TYPES = sparse.csr_array, sparse.csr_matrix
_NUMERIC_KINDS = "fiub"
_MAX_SMALL_FRAME_VALUES = 10_000
# The first sentence is scikit-learn's, and its estimator checks match it.
ZERO_WEIGHTS_MESSAGE = (
    "Invalid input - all samples have zero or negative weights. Pass a positive sample_weight for at least one sample."
)


class Rule(NamedTuple):
    """The valid values of a parameter. `description` completes the sentence "The parameter must be ..."."""

    accepts: Callable[[Any], bool]
    description: str


def is_finite_number(value: object) -> bool:
    return isinstance(value, (float, int, Real)) and not isinstance(value, bool) and math.isfinite(value)


def is_integer(value: object) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, bool)


def _is_boolean(value: object) -> bool:
    """LIBSVM's options spell the two values 0 and 1."""
    return isinstance(value, (int, Integral, np.bool_)) and value in (0, 1)


def _is_device(value: object) -> bool:
    if not isinstance(value, str):
        return False
    return value in ("cpu", "cuda") or (value.startswith("cuda:") and value.removeprefix("cuda:").isdecimal())


def _is_alpha_sequence(value: Any) -> bool:
    is_sequence = isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_sequence and len(value) > 0 and all(map(NON_NEGATIVE.accepts, value))


def create_options_rule(*options: str) -> Rule:
    """Return a rule that accepts exactly these strings."""
    names = ", ".join(map(repr, options))
    description = names if len(options) == 1 else f"a str among {{{names}}}"
    return Rule(lambda value: isinstance(value, str) and value in options, description)


def combine_rules(*rules: Rule) -> Rule:
    """Return a rule that accepts what any of `rules` accepts."""

    def accepts_value(value: Any) -> bool:
        for rule in rules:  # noqa: SIM110  (a generator would cost more than the rules themselves)
            if rule.accepts(value):
                return True
        return False

    return Rule(accepts_value, " or ".join(rule.description for rule in rules))


NONE = Rule(lambda value: value is None, "None")
BOOLEAN = Rule(_is_boolean, "True or False")
FINITE_NUMBER = Rule(is_finite_number, "a finite number")
POSITIVE = Rule(lambda value: is_finite_number(value) and value > 0, "a finite number > 0")
NON_NEGATIVE = Rule(lambda value: is_finite_number(value) and value >= 0, "a finite number >= 0")
FRACTION = Rule(lambda value: is_finite_number(value) and 0 < value <= 1, "a number in (0, 1]")
POSITIVE_INTEGER = Rule(lambda value: is_integer(value) and value > 0, "an integer > 0")
NON_NEGATIVE_INTEGER = Rule(lambda value: is_integer(value) and value >= 0, "an integer >= 0")
POSITIVE_OR_NONE = combine_rules(NONE, POSITIVE)
POSITIVE_OR_INFINITY = combine_rules(
    POSITIVE, Rule(lambda value: isinstance(value, float) and value == math.inf, "inf")
)

# Rules for the parameters that several estimators share.
VERBOSE = Rule(lambda value: isinstance(value, (int, Integral, np.bool_)), "True, False or an integer")
MAX_ITER = Rule(lambda value: is_integer(value) and value >= -1, "-1 or an integer >= 0")
N_JOBS = combine_rules(NONE, Rule(lambda value: is_integer(value) and value != 0, "an integer other than 0"))
DEVICE = Rule(_is_device, "'cpu', 'cuda' or 'cuda:N', where N is a device index")
RANDOM_STATE = combine_rules(
    NONE,
    NON_NEGATIVE_INTEGER,
    Rule(lambda value: isinstance(value, np.random.RandomState | np.random.Generator), "a NumPy random generator"),
)
# scikit-learn's default is "deprecated", which means False.
PROBABILITY = Rule(
    lambda value: _is_boolean(value) or (isinstance(value, str) and value == "deprecated"), "True or False"
)
CLASS_WEIGHT = combine_rules(
    NONE, create_options_rule("balanced"), Rule(lambda value: isinstance(value, dict), "a dict")
)
RIDGE_ALPHA = combine_rules(
    NON_NEGATIVE, create_options_rule("loo"), Rule(_is_alpha_sequence, "a non-empty sequence of finite numbers >= 0")
)


def _raise_parameter_error(owner_name: str, name: str, value: object, rule: Rule) -> NoReturn:
    raise ParameterError(f"The {name!r} parameter of {owner_name} must be {rule.description}. Got {value!r} instead.")


def check_parameters(owner: object, rules: Mapping[str, Rule]) -> None:
    """Raise ParameterError for the first attribute of `owner` that its rule rejects."""
    for name, rule in rules.items():
        if not rule.accepts(value := getattr(owner, name)):
            _raise_parameter_error(type(owner).__name__, name, value, rule)


def check_parameter_values(owner_name: str, values: Mapping[str, Any], rules: Mapping[str, Rule]) -> None:
    """Like `check_parameters`, for the values of a class or function called `owner_name`. Each needs a rule."""
    for name, value in values.items():
        if not rules[name].accepts(value):
            _raise_parameter_error(owner_name, name, value, rules[name])


def check_positive_integers(**values: object) -> None:
    """Raise ValueError unless each keyword argument is an integer of at least 1."""
    for name, value in values.items():
        if not (is_integer(value) and value > 0):  # type: ignore[operator]
            raise ValueError(f"{name} must be a positive integer. Got {value!r}.")


def check_confidence_level(level: float) -> None:
    if not (is_finite_number(level) and 0 < level < 1):
        raise ValueError(f"level must be between 0 and 1, exclusive. Got {level!r}. Pass 0.95 for a 95% interval.")


def check_penalty(C: float, weights: Floats) -> float:
    """Return C as a float, if its product with the sample weights leaves the solver enough exponent range."""
    if math.inf != C and not 1e-150 < float(C) * float(weights.max()) < 1e150:
        raise ValueError(
            f"C={C:g} times the largest sample weight, {weights.max():g}, is outside the range 1e-150 to 1e150. "
            "Pass a C closer to 1."
        )
    return float(C)


def warn_if_alpha_is_ambiguous(alpha: Any, target_count: int) -> None:
    """Warn, from a `fit` method, if scikit-learn would read the candidates in `alpha` as one value per target."""
    if np.ndim(alpha) and len(alpha) == target_count > 1:
        warnings.warn(
            "alpha lists candidates for one penalty that all targets share, not a penalty for each target as in "
            "scikit-learn. For that, fit a model to each target.",
            stacklevel=3,
        )


def _is_numeric_matrix(X: Any) -> bool:
    return type(X) is np.ndarray and X.ndim == 2 and X.size > 0 and X.dtype.kind in _NUMERIC_KINDS


def _is_float_csr(X: Any) -> bool:
    return type(X) in _CSR_TYPES and X.ndim == 2 and X.dtype == np.float64 and 0 not in X.shape


def _is_all_finite(values: Floats) -> bool:
    # A sum of squares is the fastest test, but may overflow on finite values.
    return math.isfinite(np.vdot(values, values)) or bool(np.isfinite(values).all())


def describe_non_finite(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinity"


def _convert_small_frame(X: Any, feature_names: Array) -> Array | None:
    """Return the values of a small numeric pandas frame with exactly these columns, or else None.

    scikit-learn's validation of such a frame takes longer than the prediction.
    """
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(X, pandas.DataFrame) or not 0 < X.size <= _MAX_SMALL_FRAME_VALUES:
        return None
    if X.columns.tolist() != feature_names.tolist():
        return None
    values = X.to_numpy()
    return values if values.dtype.kind in _NUMERIC_KINDS else None


def _validate_with_sklearn(estimator: Any, X: Any, *, reset: bool) -> Matrix:
    return validate_data(
        estimator,
        convert_to_host(X),
        reset=reset,
        accept_sparse="csr",
        dtype=np.float64,
        order="C",
        ensure_all_finite=False,
    )


def validate_features(estimator: Any, X: Any, *, reset: bool) -> Matrix:
    """Return X as a finite `Matrix`, without modifying it.

    With `reset`, record its feature count and names on `estimator`. Otherwise compare them with the recorded ones.
    """
    must_check_names = hasattr(estimator, "feature_names_in_")
    if must_check_names and not reset and (values := _convert_small_frame(X, estimator.feature_names_in_)) is not None:
        X = values
        must_check_names = False
    if isinstance(X, DeviceMatrix) and X.is_finite():
        return validate_data(estimator, X, reset=reset, skip_check_array=True)
    is_dense = _is_numeric_matrix(X)
    if (is_dense or _is_float_csr(X)) and not must_check_names and (reset or X.shape[1] == estimator.n_features_in_):
        if is_dense:
            X = np.ascontiguousarray(X, np.float64)
        if reset:
            estimator.n_features_in_ = X.shape[1]
    else:
        if is_dense and not np.isfinite(X).all():  # reported before a wrong feature count, as in scikit-learn
            _raise_non_finite_features(X, None)
        X = _validate_with_sklearn(estimator, X, reset=reset)
    if not isinstance(X, np.ndarray) and not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    if not _is_all_finite(X.ravel() if isinstance(X, np.ndarray) else X.data):
        _raise_non_finite_features(X, getattr(estimator, "feature_names_in_", None))
    return X


def validate_features_without_copy(estimator: Any, X: Any, *, reset: bool) -> Any:
    """Like `validate_features`, but dense input is neither read nor copied, so it keeps its dtype and order.

    For least squares, whose first pass detects NaN and infinity, and then calls `check_finite_features`.
    """
    has_names = hasattr(estimator, "feature_names_in_")
    if _is_numeric_matrix(X) and not has_names and (reset or X.shape[1] == estimator.n_features_in_):
        if reset:
            estimator.n_features_in_ = X.shape[1]
        return X
    if sparse.issparse(X) or hasattr(X, "sparse"):  # or a pandas frame whose columns are all sparse
        return validate_features(estimator, X, reset=reset)
    return validate_data(estimator, X, reset=reset, dtype=[np.float64, np.float32], ensure_all_finite=False)


def validate_unencoded_features(estimator: Any, X: Any, *, reset: bool) -> Matrix:
    """Like `validate_features`, but leave the values to an encoder, which imputes NaN and rejects infinity."""
    is_float_matrix = _is_numeric_matrix(X) and X.dtype == np.float64
    if is_float_matrix and not reset and X.shape[1] == estimator.n_features_in_:
        return X
    return _validate_with_sklearn(estimator, X, reset=reset)


def validate_encoder_input(X: Any) -> Matrix:
    """Return X as a `Matrix`, which may hold NaN if it is dense. Sparse input is copied to a `csr_array`."""
    if sparse.issparse(X):
        X = sparse.csr_array(X, dtype=np.float64, copy=True)
        X.sum_duplicates()
    elif np.iscomplexobj(X):
        raise ValueError("Complex data not supported. Pass the real and imaginary parts as separate columns.")
    else:
        X = np.ascontiguousarray(X, np.float64)
    if X.ndim != 2 or 0 in X.shape:
        raise ValueError(f"X has shape {X.shape}. Reshape your data to one or more rows of one or more features.")
    if isinstance(X, np.ndarray):
        if np.isinf(X).any():
            raise ValueError("Input X contains infinity. Replace those values, or drop their rows.")
    elif not np.isfinite(X.data).all():
        raise ValueError("Input X contains NaN or infinity. Replace those values, or drop their rows.")
    return X


def validate_matrix(X: Any) -> Matrix:
    """Return X as a finite float64 array or CSR matrix, where there is no estimator to compare it with."""
    return check_array(X, accept_sparse="csr", dtype=np.float64, input_name="X")


def convert_to_objects(X: Any) -> Array | None:
    """Return an object array of samples that are not numeric vectors, such as strings or graphs, or else None."""
    if sparse.issparse(X):
        return None
    try:
        values = np.asarray(X)
    except ValueError:  # ragged
        return np.fromiter(X, object)
    if values.ndim == 0 or (values.ndim == 2 and values.dtype.kind in _NUMERIC_KINDS):
        return None
    return values.astype(object)


def _raise_non_finite_features(X: Any, feature_names: Array | None) -> NoReturn:
    if sparse.issparse(X):
        entries = X.tocoo()
        non_finite_mask = ~np.isfinite(entries.data)
        row_indices = entries.row[non_finite_mask]
        column_indices = entries.col[non_finite_mask]
    else:
        row_indices, column_indices = np.nonzero(~np.isfinite(X))
    row_index = int(row_indices[0])
    column_index = int(column_indices[0])
    column = f"index {column_index}" if feature_names is None else repr(feature_names[column_index])
    raise NonFiniteInputError(
        f"Input X contains {describe_non_finite(X[row_index, column_index])} at row index {row_index}, column "
        f"{column} (non-finite values: {len(row_indices)}). "
        "Impute them, for example with sklearn.impute.SimpleImputer, or drop those rows.",
        row_index,
        column_index,
        float(X[row_index, column_index]),
    )


def check_finite_features(estimator: Any, X: Any) -> None:
    """Raise NonFiniteInputError for the first NaN or infinity in the result of `validate_features_without_copy`."""
    if isinstance(X, np.ndarray) and not np.isfinite(X).all():
        _raise_non_finite_features(X, getattr(estimator, "feature_names_in_", None))


def _check_finite_vector(values: Floats, name: str) -> None:
    if not _is_all_finite(values):
        row_index = int(np.argmin(np.isfinite(values)))
        raise NonFiniteInputError(
            f"Input {name} contains {describe_non_finite(values[row_index])} at row index {row_index}. "
            "Replace the value or drop that row.",
            row_index,
            value=float(values[row_index]),
        )


def _validate_target_vector(y: Any, sample_count: int) -> Array:
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if type(y) is not np.ndarray or y.ndim != 1:
        y = column_or_1d(convert_to_host(y), warn=True)
    if len(y) != sample_count:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {sample_count} rows "
            f"but y has {len(y)}. Pass one value for each row."
        )
    return np.asarray(y)


def validate_targets(y: Any, sample_count: int) -> Floats:
    """Return the finite float64 vector of one regression target."""
    y = _validate_target_vector(y, sample_count)
    try:
        targets = np.ascontiguousarray(y.astype(np.float64, casting="same_kind" if y.dtype.kind == "c" else "unsafe"))
    except (TypeError, ValueError) as error:
        raise ValueError(f"Regression requires real numbers in y ({error}). Use SVC to predict labels.") from None
    _check_finite_vector(targets, "y")
    return targets


def validate_multioutput_targets(y: Any, sample_count: int) -> tuple[Floats, bool]:
    """Return targets of shape (sample_count, target_count), and whether y had one dimension.

    Numeric arrays are not read, so the caller must call `check_finite_targets` or detect NaN and infinity itself.
    """
    if sparse.issparse(y):
        y = y.toarray()
    if y is not None:
        y = np.asarray(convert_to_host(y))
    if y is None or y.ndim != 2 or not y.shape[1]:
        if type(y) is np.ndarray and y.shape == (sample_count,) and y.dtype == np.float64:
            return y[:, None], True
        return validate_targets(y, sample_count)[:, None], True
    if len(y) == sample_count and y.dtype.kind in _NUMERIC_KINDS:
        return np.asarray(y, np.float64), False
    return np.column_stack([validate_targets(column, sample_count) for column in y.T]), False


def check_finite_targets(Y: Floats) -> None:
    """Raise NonFiniteInputError for the first NaN or infinity in the columns of Y."""
    for column in Y.T:
        _check_finite_vector(column, "y")


def validate_labels(y: Any, sample_count: int) -> tuple[Array, Indices]:
    """Return the sorted classes, and the index of each sample's class."""
    y = _validate_target_vector(y, sample_count)
    if y.dtype.kind == "f":
        _check_finite_vector(y.astype(np.float64), "y")
    classes, class_codes = _encode_object_labels(y) if y.dtype.kind == "O" else np.unique(y, return_inverse=True)
    if y.dtype.kind in "fcOmM":
        for label in classes:
            if label != label:
                raise ValueError("Input y contains NaN or NaT. Pass a label for every row, or drop those rows.")
            if isinstance(label, (float, complex, np.inexact)) and label.real % 1:
                raise ValueError(
                    f"Unknown label type: continuous. y contains {label}, which is not an integer. "
                    "Use SVR to predict numbers, or convert the labels to strings."
                )
    return classes, class_codes


def _encode_object_labels(y: Array) -> tuple[Array, Indices]:
    """Like `np.unique(y, return_inverse=True)`, but compare only the unique objects."""
    try:
        labels = sorted(set(y))
    except TypeError:
        type_names = ", ".join(sorted({type(label).__name__ for label in y}))
        raise ValueError(
            f"Unknown label type: y mixes {type_names}, or has missing labels. "
            "Pass labels of one type, or drop those rows."
        ) from None
    code_by_label = {label: code for code, label in enumerate(labels)}
    return np.fromiter(labels, object), np.fromiter(map(code_by_label.__getitem__, y), np.intp, len(y))


def validate_sample_weight(sample_weight: Any, sample_count: int) -> Floats:
    """Return finite, non-negative float64 weights, of which at least one is positive."""
    if sample_weight is None:
        return np.ones(sample_count)
    if isinstance(sample_weight, Real):
        sample_weight = np.full(sample_count, sample_weight)
    sample_weight = convert_to_host(sample_weight)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, ensure_all_finite=False, input_name="sample_weight"
    )
    if weights.shape != (sample_count,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but X has {sample_count} rows. Pass one weight for each row."
        )
    _check_finite_vector(weights, "sample_weight")
    if weights.max() <= 0:
        raise ValueError(ZERO_WEIGHTS_MESSAGE)
    if weights.min() < 0:
        raise ValueError(
            f"Negative values in sample_weight, first at row index {np.argmax(weights < 0)}. "
            "A weight is a repetition count: pass 0 to exclude a row."
        )
    return np.asarray(weights)


@jit_fastmath
def _accumulate_asymmetry(K: Floats, start: int, stop: int, probe: Floats, out: Floats) -> None:
    """Add the contribution of the rows from `start` to `stop` to K·probe − Kᵀ·probe."""
    for j in range(start, stop):
        row = K[j]
        weight = probe[j]
        total = 0.0
        for i in range(len(probe)):
            total += row[i] * probe[i]
            out[i] -= row[i] * weight
        out[j] += total


def check_symmetric(K: Matrix) -> None:
    """Raise ValueError unless a precomputed training matrix is square, and symmetric up to float32 rounding."""
    if K.shape[0] != K.shape[1]:
        raise ValueError(
            f"Precomputed matrix must be a square matrix. Input is a {K.shape[0]}x{K.shape[1]} matrix. "
            "Pass the kernel values between all pairs of training samples."
        )
    # K·v and Kᵀ·v differ for almost any v unless K is symmetric, and one pass over K gives both.
    probe: Floats = np.random.default_rng(0).choice(np.array([-1.0, 1.0]), int(K.shape[0]))

    def compute_contribution(row_slice: slice) -> Floats:
        contribution = np.zeros(len(probe))
        _accumulate_asymmetry(as_read_only(np.asarray(K)), row_slice.start, row_slice.stop, probe, contribution)
        return contribution

    if sparse.issparse(K):
        difference = K @ probe - probe @ K
    else:
        difference = np.sum(map_in_threads(compute_contribution, generate_slices(K.shape[0], 512)), axis=0)
    scaled_asymmetry = np.abs(difference).max() / (1e-5 * len(probe) ** 0.5)
    # The diagonal is tested first, because it is cheap and usually holds the largest value.
    if scaled_asymmetry > np.abs(K.diagonal()).max() and scaled_asymmetry > abs(K).max():
        raise ValueError(
            f"The precomputed matrix is not symmetric: row index {np.abs(difference).argmax()} differs from its "
            "column. Compute it with the same samples on both sides, or pass (K + K.T) / 2."
        )
