"""The command svm-predict."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gramfit.backends.registry import get_backend
from gramfit.cli.libsvm.arguments import PredictOptions
from gramfit.cli.libsvm.data import check_output_path, compute_regression_scores, read_data_file
from gramfit.estimators.svm.classification import BaseSVC
from gramfit.estimators.svm.one_class import OneClassSVM
from gramfit.kernels import Radial
from gramfit.serialization.libsvm.conversion import convert_from_libsvm
from gramfit.serialization.libsvm.lines import format_numbers, slice_features
from gramfit.serialization.libsvm.model_file import DENSITY_MARK_COUNT, LibsvmModel, read_libsvm_model
from gramfit.tables.table import IndexedTable
from gramfit.utils.files import write_atomically
from gramfit.utils.typing import Array, Floats, Matrix

# With fewer test rows, small values are too weak evidence for a warning.
_MIN_ROWS_FOR_SMALL_VALUE_WARNING = 10


class _Predictions(NamedTuple):
    values: Array
    probabilities: Floats | None = None


def run_command(options: PredictOptions, data_path: Path, model_path: Path, output_path: Path) -> None:
    check_output_path(output_path, data_path, model_path)
    get_backend(options.device)  # an unavailable device fails before the files are read
    model = read_libsvm_model(model_path)
    table, y_true = read_data_file(data_path)
    lines = []
    if options.probability and not model.calibration:
        raise ValueError("Model does not support probability estimates. Train it with -b 1, or omit -b.")
    if not options.probability and model.calibration:
        lines.append("Model supports probability estimates, but disabled in prediction.")
        model = replace(model, calibration={})
    if not (options.any_scale or model.is_precomputed):
        _check_feature_scale(model, table)
    predictions = _compute_predictions(model, table, model_path, options.device)
    write_atomically(output_path, _format_predictions(model, predictions).encode())
    if not options.quiet:
        print("\n".join(lines + _format_scores(model, y_true, predictions.values)))


def _compute_max_norms(X: sparse.csr_array) -> Floats:
    """Return each row's largest absolute value."""
    return abs(X).max(axis=1).toarray().ravel()


def _check_feature_scale(model: LibsvmModel, table: IndexedTable) -> None:
    """Raise if the test rows clearly have other units than the training rows, and warn if they may.

    LIBSVM keeps the scaling in a separate file, so the support vectors are the only evidence.
    """
    if not model.vectors.count_nonzero():
        return
    vector_norms = _compute_max_norms(model.vectors)
    test_norms = _compute_max_norms(table.matrix)
    max_vector_norm = float(vector_norms.max())
    median_test_norm = float(np.median(test_norms))
    low_vector_quantile = float(np.quantile(vector_norms, 0.1))
    high_test_quantile = float(np.quantile(test_norms, 0.9))

    is_model_scaled = max_vector_norm <= 1 + 1e-6
    is_larger = median_test_norm > (3 if is_model_scaled else 10) * max_vector_norm
    is_smaller = 3 * high_test_quantile < low_vector_quantile
    # A one-class model exists to detect distant rows, and kernels other than the radial one can extrapolate.
    is_too_large = is_larger and model.svm_type != "one_class" and (is_model_scaled or isinstance(model.kernel, Radial))
    is_too_small = (
        len(table) > 1 and high_test_quantile <= 1.5 and low_vector_quantile > 10 and table.matrix.count_nonzero() > 0
    )
    message = (
        f"{table.source} seems to be scaled unlike the model's training rows: a row's largest value is typically "
        f"{median_test_norm:.3g}, against {np.median(vector_norms):.3g} in the support vectors. Scale both files "
        "alike, with `svm-scale -s range` for the training file and `svm-scale -r range` for this one."
    )
    if is_too_large or is_too_small:
        raise ValueError(f"{message} To predict these rows as they are, pass --any-scale.")
    if is_larger or (is_smaller and len(table) >= _MIN_ROWS_FOR_SMALL_VALUE_WARNING):
        warnings.warn(message, stacklevel=1)
    if table.index_base == 0 and not model.has_feature_zero:
        warnings.warn(
            f"{table.source} has a feature 0, and the model has none. Check that both use the same index base.",
            stacklevel=1,
        )


def _align_features(model: LibsvmModel, table: IndexedTable) -> tuple[Matrix, int]:
    """Return X and the index of its first feature. As in LIBSVM, a feature absent from either file is zero there."""
    max_test_index = table.matrix.shape[1] - 1
    max_model_index = model.max_feature_index
    if model.is_precomputed and max_test_index < max_model_index:
        raise ValueError(
            f"{table.source} has {max_test_index} kernel values in a line, but the model needs index "
            f"{max_model_index}. Write each line as: label 0:1 1:K(x,x1) 2:K(x,x2), with a value for every training "
            "row."
        )
    uses_feature_zero = not model.is_precomputed and (table.index_base == 0 or model.has_feature_zero)
    index_base = 0 if uses_feature_zero else 1
    return slice_features(table.matrix, index_base, max(max_test_index, max_model_index, 1) + 1), index_base


def _compute_predictions(model: LibsvmModel, table: IndexedTable, model_path: Path, device: str) -> _Predictions:
    if len(model.labels) == 1:
        return _Predictions(model.labels.repeat(len(table)), np.ones((len(table), 1)) if model.calibration else None)
    X, index_base = _align_features(model, table)
    estimator = convert_from_libsvm(model, index_base, X.shape[1], model_path, device)
    if model.calibration and isinstance(estimator, BaseSVC):
        probabilities = estimator.predict_proba(X)
        return _Predictions(model.labels[probabilities.argmax(axis=1)], probabilities)
    if model.calibration and isinstance(estimator, OneClassSVM):
        decision_values = estimator.decision_function(X)
        ranks = model.calibration["prob_density_marks"].searchsorted(decision_values, "right")
        inlier_probabilities = np.clip(ranks / DENSITY_MARK_COUNT, 0.001, 0.999)
        probabilities = np.column_stack([inlier_probabilities, 1 - inlier_probabilities])
        return _Predictions(np.where(decision_values >= 0, 1, -1), probabilities)
    return _Predictions(estimator.predict(X))


def _format_predictions(model: LibsvmModel, predictions: _Predictions) -> str:
    if predictions.probabilities is None:
        return format_numbers(predictions.values.tolist(), separator="\n") + "\n"
    header = f"labels {format_numbers(model.labels)}" if model.is_classifier else "label normal outlier"
    row_format = "%d" + " %g" * predictions.probabilities.shape[1]
    rows = np.column_stack([predictions.values, predictions.probabilities]).tolist()
    return "\n".join([header, *(row_format % tuple(row) for row in rows), ""])


def _format_scores(model: LibsvmModel, y_true: Floats, y_pred: Floats) -> list[str]:
    if not model.is_regressor:
        correct_count = np.count_nonzero(y_pred == y_true)
        return [f"Accuracy = {correct_count / len(y_true) * 100:g}% ({correct_count}/{len(y_true)}) (classification)"]
    lines = []
    if model.calibration:
        lines += [
            "Prob. model for test data: target value = predicted value + z,",
            f"z: Laplace distribution e^(-|z|/sigma)/(2sigma),sigma={model.calibration['probA'][0]:g}",
        ]
    scores = compute_regression_scores(y_true, y_pred)
    return [
        *lines,
        f"Mean squared error = {scores.mean_squared_error:g} (regression)",
        f"Squared correlation coefficient = {scores.squared_correlation:g} (regression)",
    ]
