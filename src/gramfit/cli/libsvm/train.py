"""The command svm-train. Its summary of each dual problem has LIBSVM's definitions and signs."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy import sparse

from gramfit.backends.registry import get_backend
from gramfit.cli.libsvm.arguments import TrainOptions
from gramfit.cli.libsvm.data import check_output_path, compute_regression_scores, read_data_file
from gramfit.estimators.multiclass import OneVsOneLayout
from gramfit.estimators.svm.classification import BaseSVC, NuSVC
from gramfit.estimators.svm.one_class import OneClassSVM
from gramfit.estimators.svm.regression import NuSVR
from gramfit.kernels import Kernel, Precomputed
from gramfit.serialization.libsvm.conversion import ESTIMATOR_CLASSES, LibsvmEstimator, convert_to_libsvm
from gramfit.serialization.libsvm.lines import find_invalid_integers, get_serial_numbers, slice_features
from gramfit.serialization.libsvm.model_file import (
    CLASSIFICATION_TYPES,
    DENSITY_MARK_COUNT,
    INT32_MAX,
    KERNEL_TYPES,
    REGRESSION_TYPES,
    SVM_TYPES,
    LibsvmModel,
    write_libsvm_model,
)
from gramfit.splitting import create_group_folds, find_duplicate_groups, predict_out_of_fold
from gramfit.tables.table import IndexedTable
from gramfit.utils.typing import Array, Floats, Indices, Matrix


@dataclass(frozen=True, eq=False, kw_only=True)
class _TrainingTask:
    """The samples and the settings of one command."""

    options: TrainOptions
    svm_type: str
    kernel: Kernel
    X: Matrix  # with a precomputed kernel, the kernel matrix of these samples
    y: Array
    index_base: int
    labels: Indices  # in LIBSVM's order; empty unless the task is classification
    serial_numbers: Indices | None  # only with a precomputed kernel


def run_command(options: TrainOptions, data_path: Path, model_path: Path | None = None) -> None:
    model_path = model_path or Path(f"{data_path.name}.model")
    if options.fold_count is None:
        check_output_path(model_path, data_path)
    get_backend(options.device)  # an unavailable device fails before the file is read
    task = _create_task(options, *read_data_file(data_path))
    if options.fold_count is None:
        write_libsvm_model(_train_model(task), model_path)
    else:
        _print_cross_validation_scores(task, options.fold_count)


def _find_labels(table: IndexedTable, y: Floats) -> Indices:
    """Return the classes in order of appearance, except that +1 precedes −1."""
    invalid_mask = find_invalid_integers(y, -INT32_MAX, INT32_MAX)
    if invalid_mask.any():
        row_index = int(invalid_mask.argmax())
        raise ValueError(
            f"{table.get_location(row_index)}: the label {y[row_index]:.15g} is not a 32-bit integer, as a class in a "
            "model file must be. Number the classes, or pass -s 3 for regression."
        )
    labels, first_indices = np.unique(y.astype(np.intp), return_index=True)
    return labels[::-1] if labels.tolist() == [-1, 1] else labels[first_indices.argsort()]


def _read_serial_numbers(table: IndexedTable) -> Indices:
    serial_numbers = get_serial_numbers(table.matrix)
    max_feature_index = table.matrix.shape[1] - 1
    invalid_mask = find_invalid_integers(serial_numbers, 1, max_feature_index)
    if invalid_mask.any():
        raise ValueError(
            f"{table.get_location(int(invalid_mask.argmax()))}: with -t 4 the first feature must be "
            f"0:sample_serial_number, from 1 to {max_feature_index}. "
            "Write each line as: label 0:i 1:K(xi,x1) 2:K(xi,x2)"
        )
    return serial_numbers.astype(np.intp)


def _create_task(options: TrainOptions, table: IndexedTable, y: Array) -> _TrainingTask:
    svm_type = SVM_TYPES[options.svm_type]
    max_feature_index = max(table.matrix.shape[1] - 1, 1)
    kernel_type = KERNEL_TYPES[options.kernel_type]
    parameters = {"degree": options.degree, "gamma": options.gamma or 1 / max_feature_index, "coef0": options.coef0}
    kernel = kernel_type.kernel_class(**{name: parameters[name] for name in kernel_type.parameter_names})

    labels = np.empty(0, np.intp)
    if svm_type in CLASSIFICATION_TYPES:
        labels = _find_labels(table, y)
        y = y.astype(np.intp)
        for label in sorted(options.class_weight.keys() - set(labels.tolist())):
            warnings.warn(f"class label {label:g} specified in weight is not found", stacklevel=1)

    serial_numbers = _read_serial_numbers(table) if isinstance(kernel, Precomputed) else None
    index_base = table.index_base if serial_numbers is None else 1
    X = slice_features(table.matrix, index_base, max_feature_index + 1)
    return _TrainingTask(
        options=options,
        svm_type=svm_type,
        kernel=kernel,
        X=X if serial_numbers is None else X[:, serial_numbers - 1],
        y=y,
        index_base=index_base,
        labels=labels,
        serial_numbers=serial_numbers,
    )


def _create_estimator(task: _TrainingTask) -> LibsvmEstimator:
    options = task.options
    parameters = {
        "C": options.C,
        "nu": options.nu,
        "epsilon": options.epsilon,
        "tol": options.tol,
        "cache_size": options.cache_size,
        "shrinking": options.shrinking,
        "class_weight": {label: options.class_weight.get(label, 1.0) for label in task.labels.tolist()},
        "probability": options.probability,
        # Probabilities change the predicted classes, but intervals do not change a cross-validation score.
        "intervals": options.probability and options.fold_count is None,
        "device": options.device,
    }
    estimator = ESTIMATOR_CLASSES[task.svm_type](kernel=task.kernel)
    return estimator.set_params(**{name: parameters[name] for name in parameters.keys() & estimator.get_params()})


def _fit_and_print_summary(task: _TrainingTask, X: Matrix, y: Array) -> LibsvmEstimator:
    estimator = _create_estimator(task).fit(X, y)
    if not task.options.quiet:
        print("\n".join(_generate_summary_lines(estimator, task.labels, y)), flush=True)
    return estimator


def _compute_density_marks(decision_values: Floats) -> Floats:
    """Return the midpoints of five equal-frequency bins of the negative decision values, and of five of the others."""
    values = np.sort(decision_values)
    bin_count = DENSITY_MARK_COUNT // 2
    negative_count = np.count_nonzero(values < 0)
    positive_count = len(values) - negative_count
    if min(negative_count, positive_count) < bin_count:
        raise ValueError(f"-b 1 needs {bin_count} training rows on each side of the boundary. Change -n, or omit -b.")
    bin_indices = np.arange(bin_count)
    negative_edges = values[bin_indices * negative_count // bin_count]
    positive_edges = values[negative_count - 1 + (bin_indices + 1) * positive_count // bin_count]
    edges = np.concatenate([negative_edges, [0], positive_edges])
    return (edges[:-1] + edges[1:]) / 2


def _create_constant_model(task: _TrainingTask) -> LibsvmModel:
    warnings.warn(f"training data in only one class. The model always predicts {task.labels[0]}.", stacklevel=1)
    if not task.options.quiet:
        print("Total nSV = 0")
    return LibsvmModel(
        svm_type=task.svm_type,
        kernel=task.kernel,
        labels=task.labels,
        class_counts=np.zeros(1, np.intp),
        coef=np.empty((0, 0)),
        rho=np.empty(0),
        vectors=sparse.csr_array((0, 1)),
        calibration={"probA": np.empty(0), "probB": np.empty(0)} if task.options.probability else {},
    )


def _train_model(task: _TrainingTask) -> LibsvmModel:
    if len(task.labels) == 1:
        return _create_constant_model(task)
    estimator = _fit_and_print_summary(task, task.X, task.y)
    model = convert_to_libsvm(estimator, task.index_base)
    if model.is_classifier:
        fitted_labels = task.labels[np.isin(task.labels, model.labels)]  # a class of weight 0 is dropped
        model = model.reorder_classes(model.labels.searchsorted(fitted_labels))
    if task.serial_numbers is not None:
        serial_numbers = task.serial_numbers[model.serial_numbers - 1]
        model = replace(model, vectors=sparse.csr_array(serial_numbers[:, None].astype(float)))
    if isinstance(estimator, OneClassSVM) and task.options.probability:
        density_marks = _compute_density_marks(estimator.decision_function(task.X))
        model = replace(model, calibration={"prob_density_marks": density_marks})
    return model


def _compute_out_of_fold_predictions(task: _TrainingTask, fold_count: int) -> Array:
    """Return each row's prediction by the fold that tests it, or NaN if every training set needs the row."""
    row_count = len(task.y)
    if fold_count > row_count:
        warnings.warn("# folds > # data. Will use # folds = # data instead (i.e., leave-one-out)", stacklevel=1)
    if len(task.labels) == 1:
        return task.y
    strata = task.y if len(task.labels) else None
    splits = create_group_folds(find_duplicate_groups(task.X), strata, min(fold_count, max(row_count, 2)))
    if not splits:
        raise ValueError("There are too few distinct rows for cross validation. Add rows, or omit -v.")

    def fit_predict(train_indices: Indices, test_indices: Indices) -> Array:
        X = task.X if task.serial_numbers is None else task.X[:, train_indices]
        return _fit_and_print_summary(task, X[train_indices], task.y[train_indices]).predict(X[test_indices])

    out_of_fold = predict_out_of_fold(fit_predict, splits)
    y_pred = np.full(row_count, np.nan)
    y_pred[out_of_fold.test_indices] = out_of_fold.values
    return y_pred


def _print_cross_validation_scores(task: _TrainingTask, fold_count: int) -> None:
    y_pred = _compute_out_of_fold_predictions(task, fold_count)
    if task.svm_type in REGRESSION_TYPES:
        scores = compute_regression_scores(task.y, y_pred)
        print(f"Cross Validation Mean squared error = {scores.mean_squared_error:g}")
        print(f"Cross Validation Squared correlation coefficient = {scores.squared_correlation:g}")
    else:
        print(f"Cross Validation Accuracy = {100 * np.mean(y_pred == task.y):g}%")


def _generate_summary_lines(estimator: LibsvmEstimator, labels: Indices, y: Array) -> Iterator[str]:
    """Describe the fit of `estimator` to `y`. The order of `labels` is the order of a classifier's pairs."""
    if isinstance(estimator, BaseSVC):
        yield from _generate_pair_lines(estimator, labels, y)
        yield f"Total nSV = {len(estimator.support_)}"
        return
    state = estimator.get_fitted_state()
    alpha = np.abs(state.expansion.coef[0])
    upper_bound = float(state.upper_bounds[0])
    objective = -state.certificate.dual
    derived_parameter = None
    if isinstance(estimator, OneClassSVM):
        objective = state.squared_weight_norms[0] / 2
    elif isinstance(estimator, NuSVR):
        derived_parameter = f"epsilon = {state.epsilon:f}"
    else:
        derived_parameter = f"nu = {alpha.sum() / upper_bound / len(y):f}"
    rho = -float(estimator.intercept_[0])
    yield from _generate_problem_lines(state.iteration_counts[0], derived_parameter, objective, rho, alpha, upper_bound)


def _generate_problem_lines(
    iteration_count: int,
    derived_parameter: str | None,
    objective: float,
    rho: float,
    alpha: Floats,
    upper_bounds: Floats | float,
) -> Iterator[str]:
    yield f"optimization finished, #iter = {iteration_count}"
    if derived_parameter is not None:
        yield derived_parameter
    yield f"obj = {objective:f}, rho = {rho:f}"
    yield f"nSV = {np.count_nonzero(alpha)}, nBSV = {np.count_nonzero(alpha >= upper_bounds * (1 - 1e-9))}"


def _generate_pair_lines(estimator: BaseSVC, labels: Indices, y: Array) -> Iterator[str]:
    state = estimator.get_fitted_state()
    classes = estimator.classes_
    class_weight = estimator.class_weight_
    vector_counts = estimator.n_support_
    layout = OneVsOneLayout(len(classes))
    # LIBSVM's decision function is Σ coef·k − rho, and positive for the first class of the pair.
    rho_by_pair = -layout.first_class_sign * estimator.intercept_
    alpha_by_class = np.split(np.abs(state.expansion.coef), vector_counts.cumsum()[:-1], axis=1)
    sample_counts = [np.count_nonzero(y == label) for label in classes]

    for class_codes in combinations(classes.searchsorted(labels[np.isin(labels, classes)]), 2):
        first, second = sorted(class_codes)
        pair_index = layout.output_indices[second, first]
        alpha = np.append(alpha_by_class[first][second - 1], alpha_by_class[second][first])
        C = state.upper_bounds[pair_index]
        objective = state.squared_weight_norms[pair_index] / 2
        derived_parameter = None
        if isinstance(estimator, NuSVC):
            derived_parameter = f"C = {C:f}"
        else:
            objective -= alpha.sum()
            if class_weight[first] == class_weight[second]:
                nu = alpha.sum() / (C * class_weight[first] * (sample_counts[first] + sample_counts[second]))
                derived_parameter = f"nu = {nu:f}"
        rho = rho_by_pair[pair_index] if class_codes[0] == first else -rho_by_pair[pair_index]
        upper_bounds = C * class_weight[[first, second]].repeat(vector_counts[[first, second]])
        iteration_count = state.iteration_counts[pair_index]
        yield from _generate_problem_lines(iteration_count, derived_parameter, objective, rho, alpha, upper_bounds)
