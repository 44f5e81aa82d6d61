"""The inputs of the assessment functions: their validation, and any estimator as a function of row indices."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import narwhals as nw
import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags, indexable
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping
from sklearn.utils.validation import has_fit_parameter

from gramfit.estimators.base import BaseGramfitEstimator
from gramfit.exceptions import ConflictingLabelsError, NonFiniteInputError
from gramfit.splitting import find_duplicate_groups, splitter_uses_groups
from gramfit.tables.missing_values import MISSING_OBJECT_STRINGS
from gramfit.tables.table import InvalidCellError, locate_row_index
from gramfit.utils.typing import Array, Floats, Indices, Matrix
from gramfit.utils.validation import describe_non_finite, validate_labels, validate_sample_weight, validate_targets

# Replaces NaN, which equals nothing, by a value that is unlikely to occur in the data.
_MISSING_PLACEHOLDER = np.pi

# (training indices, test indices) → a newly fitted model's predictions for both
type FitPredict = Callable[[Indices, Indices], tuple[Array, Array]]


def count_rows(X: Any) -> int:
    return X.shape[0] if hasattr(X, "shape") else len(X)


def validate_y_true(y: Any, row_count: int, classifying: bool) -> Array:
    """Return `y` as a vector of labels or of finite numbers."""
    if not row_count:
        raise ValueError("There are no rows to assess. Pass at least one.")
    if not classifying:
        return validate_targets(y, row_count)
    classes, codes = validate_labels(y, row_count)
    return classes[codes]


def encode_groups(groups: Any, row_count: int) -> Indices:
    """Return group indices from 0. With None, each row is its own group."""
    if groups is None:
        return np.arange(row_count)
    groups = np.asarray(groups)
    if groups.shape != (row_count,):
        raise ValueError(
            f"groups has shape {groups.shape}, but there are {row_count} rows. Pass one group for each row."
        )
    return np.unique(groups.astype(str) if groups.dtype.kind == "O" else groups, return_inverse=True)[1]


def is_classification_estimator(estimator: Any) -> bool:
    """Return True for a classifier and False for a regressor. Raise an exception for anything else."""
    if isinstance(estimator, type) or not hasattr(estimator, "__sklearn_tags__"):
        raise TypeError(f"{estimator!r} is not a scikit-learn estimator. Pass an instance, such as gramfit.SVC().")
    if not (is_classifier(estimator) or is_regressor(estimator)):
        raise ValueError(
            f"{type(estimator).__name__} is neither a classifier nor a regressor, so it has no error against y. "
            "Pass an estimator that predicts y."
        )
    return bool(is_classifier(estimator))


def _hash_cells(X: Any) -> Matrix:
    """Return numbers that are equal where the cells of X are equal, including text, dates and missing values."""
    if sparse.issparse(X):
        X = sparse.csr_array(X, dtype=np.float64, copy=True)
        X.sum_duplicates()
        X.data = np.nan_to_num(X.data, nan=_MISSING_PLACEHOLDER)
        return X
    cells = np.asarray(X, object if isinstance(X, (list, tuple)) else None).reshape(count_rows(X), -1)
    if cells.dtype.kind in "fiub":
        cells = np.ascontiguousarray(cells, np.float64)
        return np.nan_to_num(cells, nan=_MISSING_PLACEHOLDER) if np.isnan(cells).any() else cells
    hashes = np.empty(cells.shape)
    for column, column_hashes in zip(cells.T, hashes.T, strict=True):
        try:
            column_hashes[:] = column
        except (TypeError, ValueError):
            column_hashes[:] = [
                np.nan if text in MISSING_OBJECT_STRINGS else zlib.crc32(text.encode()) for text in map(ascii, column)
            ]
    return np.nan_to_num(hashes, nan=_MISSING_PLACEHOLDER, copy=False)


def group_duplicate_rows(X: Any, X_test: Any = None) -> Indices:
    """Return `find_duplicate_groups` for rows of any type: those of X, followed by those of `X_test`."""
    hashes = _hash_cells(X)
    if X_test is None:
        return find_duplicate_groups(hashes)
    test_hashes = _hash_cells(X_test)
    if hashes.shape[1] != test_hashes.shape[1]:
        raise ValueError(
            f"X has {hashes.shape[1]} columns and X_test has {test_hashes.shape[1]}. Pass the same columns in both."
        )
    if sparse.issparse(hashes) or sparse.issparse(test_hashes):
        blocks = [sparse.csr_array(hashes), sparse.csr_array(test_hashes)]
        return find_duplicate_groups(sparse.vstack(blocks, format="csr"))
    return find_duplicate_groups(np.vstack([hashes, test_hashes]))


def get_final_estimator(model: Any) -> Any:
    """Return the estimator inside pipelines and fitted searches. Unlike `unwrap_estimator`, it may be unfitted."""
    if isinstance(model, Pipeline):
        return get_final_estimator(model[-1])
    best_estimator = getattr(model, "best_estimator_", None)
    return model if best_estimator is None else get_final_estimator(best_estimator)


def _find_fit_keywords(estimator: Any, name: str) -> list[str]:
    """Return the keywords of `estimator.fit` for "sample_weight" or "groups", when metadata routing is disabled."""
    if isinstance(estimator, Pipeline):
        keywords_by_step = [
            [f"{step_name}__{keyword}" for keyword in _find_fit_keywords(step, name)]
            for step_name, step in estimator.steps
        ]
        return [keyword for keywords in keywords_by_step for keyword in keywords] if keywords_by_step[-1] else []
    if has_fit_parameter(estimator, name):
        return [name]
    if name == "groups":
        return [name] if splitter_uses_groups(getattr(estimator, "cv", None)) else []
    inner_estimator = getattr(estimator, "estimator", None) or getattr(estimator, "regressor", None)
    return [] if inner_estimator is None else _find_fit_keywords(inner_estimator, name)


def _route_metadata(estimator: Any, name: str, values: Array) -> dict[str, Array]:
    """Return the keyword arguments that pass `values` to `estimator.fit`. They are empty if nothing consumes them."""
    if not get_config()["enable_metadata_routing"] or has_fit_parameter(estimator, name):
        return dict.fromkeys(_find_fit_keywords(estimator, name), values)
    router = MetadataRouter(owner="gramfit.assess")
    router.add(estimator=estimator, method_mapping=MethodMapping().add(caller="fit", callee="fit"))
    return dict(router.route_params(caller="fit", params={name: values})["estimator"]["fit"])


class FitPredictAdapter:
    """A `FitPredict` that fits a new clone of the estimator in each call."""

    def __init__(self, estimator: Any, X: Any, y: Any, groups: Any, sample_weight: Any) -> None:
        self.estimator = estimator
        self.classifying = is_classification_estimator(estimator)
        [self.X] = indexable(X)
        row_count = count_rows(X)
        self.y = validate_y_true(y, row_count, self.classifying)
        self.weights: Floats = validate_sample_weight(sample_weight, row_count)
        self.user_groups = None if groups is None else encode_groups(groups, row_count)
        self.last_model: Any = None
        self._fit_metadata: dict[str, Array] = {}
        if sample_weight is not None:
            self._fit_metadata = _route_metadata(estimator, "sample_weight", self.weights)
            if not self._fit_metadata:
                raise ValueError(
                    f"{type(get_final_estimator(estimator)).__name__} takes no sample_weight. Pass sample_weight=None."
                )
        if self.user_groups is not None:
            self._fit_metadata |= _route_metadata(estimator, "groups", self.user_groups)
        self._is_pairwise = get_tags(estimator).input_tags.pairwise

    def compute_groups(self) -> Indices:
        """Return the caller's groups, or by default groups of duplicate rows."""
        return group_duplicate_rows(self.X) if self.user_groups is None else self.user_groups

    def _select_rows(self, row_indices: Indices, train: Indices) -> Any:
        """Of a precomputed kernel matrix, this also selects the columns `train`."""
        subset = self.X.take(row_indices, axis=0) if type(self.X) is np.ndarray else _safe_indexing(self.X, row_indices)
        if not self._is_pairwise:
            return subset
        return _safe_indexing(np.asarray(subset) if isinstance(subset, list) else subset, train, axis=1)

    @contextmanager
    def _translate_error_indices(self, row_indices: Indices, train: Indices) -> Iterator[None]:
        """Make an error about the subset `row_indices` of X name the indices in X."""
        try:
            yield
        except NonFiniteInputError as error:
            row_index = int(row_indices[error.row_index])
            column_index = error.column_index
            location = f"row index {row_index}"
            if column_index is not None:
                if self._is_pairwise:
                    column_index = int(train[column_index])
                location += f", column {self._format_column(column_index)}"
            raise NonFiniteInputError(
                f"The input of {type(get_final_estimator(self.estimator)).__name__} contains "
                f"{describe_non_finite(error.value)} at {location}. "
                "Impute such values, for example with sklearn.impute.SimpleImputer, or drop those rows.",
                row_index,
                column_index,
                error.value,
            ) from None
        except ConflictingLabelsError as error:
            raise ConflictingLabelsError(*row_indices[list(error.row_indices)].tolist()) from None
        except InvalidCellError as error:
            if error.row_index is None:
                raise
            # The count of such cells is omitted, as it covers only this subset.
            cell_location = locate_row_index(int(row_indices[error.row_index]))
            raise InvalidCellError(cell_location, error.column_name, error.problem, error.advice) from None

    def _format_column(self, column_index: int) -> str:
        """A meta-estimator may transform X, so its column indices need not be those of a data frame."""
        frame = nw.from_native(self.X, eager_only=True, pass_through=True)
        if isinstance(frame, nw.DataFrame) and isinstance(self.estimator, BaseGramfitEstimator):
            return repr(frame.columns[column_index])
        return f"index {column_index}"

    def fit_predict_training(self, train: Indices) -> Array:
        """Fit `last_model` on the rows `train`, and return its predictions for them."""
        X = self._select_rows(train, train)
        metadata = {keyword: values[train] for keyword, values in self._fit_metadata.items()}
        self.last_model = clone(self.estimator)
        with self._translate_error_indices(train, train):
            self.last_model.fit(X, self.y[train], **metadata)
            return np.asarray(self.last_model.predict(X))

    def __call__(self, train: Indices, test: Indices) -> tuple[Array, Array]:
        components = [self.estimator, *self.estimator.get_params().values()]
        if any(isinstance(component, FrozenEstimator) for component in components):
            raise ValueError(
                "The estimator contains a FrozenEstimator, which may have learned from the rows to be held out. "
                "Unwrap it, or pass rows that it has not seen as errors(..., test=(X_test, y_test))."
            )
        training_predictions = self.fit_predict_training(train)
        with self._translate_error_indices(test, train):
            return training_predictions, np.asarray(self.last_model.predict(self._select_rows(test, train)))
