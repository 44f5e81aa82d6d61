"""Conversion between fitted support vector machines and LIBSVM model files."""

import math
import os
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from gramfit.backends.centering import find_center
from gramfit.backends.registry import get_backend
from gramfit.estimators.kernel_model import KernelExpansion, KernelModelState
from gramfit.estimators.multiclass import OneVsOneLayout
from gramfit.estimators.svm.classification import SVC, BaseSVC, NuSVC
from gramfit.estimators.svm.one_class import OneClassSVM
from gramfit.estimators.svm.regression import SVR, NuSVR
from gramfit.kernels import Linear, Polynomial, Precomputed
from gramfit.serialization.libsvm.lines import parse_number, slice_features
from gramfit.serialization.libsvm.model_file import (
    INT32_MAX,
    KERNEL_TYPE_BY_CLASS,
    LibsvmModel,
    read_libsvm_model,
    write_libsvm_model,
)
from gramfit.solvers.certificate import Certificate
from gramfit.utils.formatting import quote_text
from gramfit.utils.matrices import center_rows
from gramfit.utils.resources import resolve_n_jobs
from gramfit.utils.threads import generate_slices, use_threads
from gramfit.utils.typing import Array, Floats, Indices, Matrix
from gramfit.utils.validation import is_integer

type LibsvmEstimator = SVC | NuSVC | OneClassSVM | SVR | NuSVR

ESTIMATOR_CLASSES: dict[str, type[LibsvmEstimator]] = {
    "c_svc": SVC,
    "nu_svc": NuSVC,
    "one_class": OneClassSVM,
    "epsilon_svr": SVR,
    "nu_svr": NuSVR,
}
_IMPORTED_REASON = "imported"
_MAX_PRIMAL_WEIGHTS = 2**25
_MAX_BATCH_OUTPUT_VALUES = 2**22
_PRECISION_CHECK_ROWS = 64
_MAX_MAGNITUDE = 1e150
_LAPLACE_QUANTILE_COUNT = 10_000


def save_libsvm(model: LibsvmEstimator, path: str | os.PathLike[str], *, zero_based: bool = False) -> None:
    """Write a fitted support vector machine as a file that LIBSVM's ``svm-predict`` reads.

    Parameters
    ----------
    model : SVC, NuSVC, SVR, NuSVR or OneClassSVM
        A fitted estimator with a linear, polynomial, radial, sigmoid or precomputed kernel.
    path : str or path-like
        The file to write. If writing fails, an existing file is unchanged.
    zero_based : bool, default=False
        Whether column 0 of X is feature 0 of LIBSVM's data files. By default it is feature 1.

    Raises
    ------
    TypeError
        If LIBSVM has no such estimator or kernel.
    ValueError
        If the class labels are not distinct 32-bit integers, or if the format would lose the precision of the
        decision values.

    See Also
    --------
    load_libsvm : Read a LIBSVM model file.
    save : Write any model in gramfit's own format.

    Examples
    --------
    >>> save_libsvm(SVC(kernel="linear").fit([[0], [2]], [3, 7]), "line.model")
    >>> load_libsvm("line.model").predict([[0.9], [1.1]]).tolist()
    [3, 7]
    """
    write_libsvm_model(convert_to_libsvm(model, 0 if zero_based else 1), Path(path))


def load_libsvm(
    path: str | os.PathLike[str], *, n_features: int | None = None, zero_based: bool | None = None
) -> LibsvmEstimator:
    """Read a LIBSVM model file as a fitted estimator.

    The file has no training samples, so optimality is not checked: ``certificate_.reason`` is "imported". It does not
    store `C`, `nu` or `epsilon` either, so these keep their defaults.

    Parameters
    ----------
    path : str or path-like
        The file to read.
    n_features : int, default=None
        The number of columns of X. By default, the last column is the last feature that the file names.
    zero_based : bool, default=None
        Whether column 0 of X is feature 0 rather than feature 1. By default, it is if the file names feature 0.

    Returns
    -------
    SVC, NuSVC, SVR, NuSVR or OneClassSVM
        The fitted estimator. A classifier's `classes_` are sorted.

    Raises
    ------
    ValueError
        If the file is truncated or malformed, has one class only, or contradicts `n_features` or `zero_based`.

    See Also
    --------
    save_libsvm : Write a LIBSVM model file.
    load : Read a model in gramfit's own format.
    """
    model = read_libsvm_model(Path(path))
    if len(model.labels) == 1:
        raise ValueError(f"{path} has one class only, {model.labels[0]}. Train it again with samples of another class.")
    has_feature_zero = model.has_feature_zero and not model.is_precomputed
    if has_feature_zero and zero_based is not None and not zero_based:
        raise ValueError(f"{path} has a feature 0, but zero_based={zero_based!r}. Omit zero_based, or pass True.")
    index_base = 0 if has_feature_zero or (zero_based and not model.is_precomputed) else 1
    min_feature_count = max(model.max_feature_index + 1 - index_base, 1)
    if n_features is not None and not (is_integer(n_features) and n_features >= min_feature_count):
        raise ValueError(
            f"{path} has {min_feature_count} features, so n_features must be {min_feature_count} or more. "
            f"Got {n_features!r}."
        )
    if model.is_classifier:
        model = model.reorder_classes(model.labels.argsort())
    state = _create_state(model, index_base, int(n_features or min_feature_count), path)
    if not model.is_precomputed:
        state = replace(state, squared_weight_norms=_compute_squared_weight_norms(model, state.expansion))
    return _create_estimator(model, state)


def convert_to_libsvm(estimator: LibsvmEstimator, index_base: int) -> LibsvmModel:
    """Return the file contents for a fitted estimator whose column 0 is the feature `index_base`."""
    svm_type = next((name for name, cls in ESTIMATOR_CLASSES.items() if isinstance(estimator, cls)), None)
    if svm_type is None:
        raise TypeError(
            "A LIBSVM model file holds an SVC, NuSVC, SVR, NuSVR or OneClassSVM, with no scaling or encoding. "
            f"Got {type(estimator).__name__}: use gramfit.export_onnx or gramfit.save."
        )
    state = estimator.get_fitted_state()
    expansion = state.expansion
    if type(expansion.kernel) not in KERNEL_TYPE_BY_CLASS:
        raise TypeError(
            f"LIBSVM has no {type(expansion.kernel).__name__} kernel. Use gramfit.export_onnx or gramfit.save, "
            "or fit with kernel='precomputed'."
        )
    labels = np.empty(0, np.intp) if state.classes is None else _convert_labels(state.classes)
    calibration: dict[str, Floats] = {}
    if state.is_calibrated and isinstance(estimator, BaseSVC):
        calibration = {"probA": estimator.probA_, "probB": estimator.probB_}
    elif state.is_calibrated:
        calibration = {"probA": np.array([_estimate_laplace_scale(state)])}
    if isinstance(expansion.kernel, Precomputed):
        vectors = sparse.csr_array(expansion.vectors + 1)  # serial numbers start at 1
    else:
        vectors = _shift_feature_indices(expansion.vectors, index_base)
    intercepts = expansion.intercepts
    if expansion.vector_count:
        # LIBSVM sums over the support vectors, so rho must match that sum and not the separately computed weights.
        intercepts = replace(expansion, primal_weights=None).compute_uncentered_intercepts()
    sign = OneVsOneLayout(len(labels)).first_class_sign
    model = LibsvmModel(
        svm_type=svm_type,
        kernel=expansion.kernel,
        labels=labels,
        class_counts=estimator.n_support_.astype(np.intp),
        coef=sign * expansion.coef,
        rho=-sign * intercepts,
        vectors=vectors,
        calibration=calibration,
    )
    if isinstance(expansion.kernel, Polynomial) and expansion.vector_count:
        _check_precision(expansion, _create_expansion(model, index_base, estimator.n_features_in_), estimator.tol)
    return model


def convert_from_libsvm(
    model: LibsvmModel, index_base: int, feature_count: int, path: Path, device: str
) -> LibsvmEstimator:
    """Return an estimator for `feature_count` features from `index_base` on, with the classes in the file's order."""
    return _create_estimator(model, _create_state(model, index_base, feature_count, path), device)


def _convert_labels(classes: Array) -> Indices:
    values = np.array(
        [label if isinstance(label, Real) else parse_number(str(label)) for label in classes.tolist()], float
    )
    invalid_mask = ~(np.abs(values) <= INT32_MAX) | (values.round() != values)
    if invalid_mask.any() or len(set(values)) < len(values):
        raise ValueError(
            "A LIBSVM model stores labels as distinct 32-bit integers, but classes_ contains "
            f"{quote_text(classes[invalid_mask.argmax()])}. Encode the classes, for example with LabelEncoder, and "
            "fit again."
        )
    return values.astype(np.intp)


def _shift_feature_indices(vectors: Matrix, index_base: int) -> sparse.csr_array:
    """Return `vectors` with the file's indices. Explicit zeros in the first one record feature 0 and the last one."""
    entries = sparse.coo_array(vectors)
    feature_indices = entries.col + index_base
    column_count = index_base + vectors.shape[1]
    if not vectors.shape[0]:
        return sparse.csr_array((0, column_count))
    recorded_indices = [column_count - 1] if index_base else [0, column_count - 1]
    zero_indices = np.setdiff1d(recorded_indices, feature_indices)
    values = np.append(entries.data, np.zeros(len(zero_indices)))
    coordinates = (np.append(entries.row, np.zeros_like(zero_indices)), np.append(feature_indices, zero_indices))
    return sparse.csr_array((values, coordinates), shape=(vectors.shape[0], column_count))


def _compute_decision_values(expansion: KernelExpansion, X: Matrix) -> Floats:
    with use_threads(resolve_n_jobs(None)):
        return expansion.compute_outputs(X, get_backend())


def _check_precision(expansion: KernelExpansion, stored_expansion: KernelExpansion, tol: float) -> None:
    """Raise ValueError if a large offset in the features causes cancellation in the file's uncentered sum."""
    X = expansion.vectors[:: 1 + expansion.vector_count // _PRECISION_CHECK_ROWS]
    values = _compute_decision_values(expansion, X)
    max_error = np.abs(_compute_decision_values(stored_expansion, X) - values).max()
    if max_error > max(10 * tol, 1e-2 * np.ptp(values)):
        raise ValueError(
            f"LIBSVM's format cannot hold this model: its decision values would change by {max_error:.3g}, because "
            "the features are too large for uncentered sums. Scale them first, for example with svm-scale, or use "
            "gramfit.save."
        )


def _estimate_laplace_scale(state: KernelModelState) -> float:
    """Return LIBSVM's σ: the mean absolute out-of-fold residual, without those beyond five standard deviations."""
    residuals, coverages = state.conformal_residuals
    if len(residuals) < 2:
        return 0.0
    if state.certificate.reason == _IMPORTED_REASON:  # inverts `_compute_laplace_quantiles`
        return float(residuals[-1] / -np.log1p(-coverages[-1]))
    residuals = residuals[1:]
    weights = np.diff(coverages)
    is_inlier = residuals <= 5 * math.sqrt(2) * np.average(residuals, weights=weights)
    return float(np.average(residuals[is_inlier], weights=weights[is_inlier]))


def _compute_laplace_quantiles(scale: float) -> Floats:
    """Return the quantiles of |z| for a Laplace-distributed z, and their coverages, as `conformal_residuals`."""
    coverages = np.arange(_LAPLACE_QUANTILE_COUNT) / _LAPLACE_QUANTILE_COUNT
    return np.array([-np.log1p(-coverages) * scale, coverages])


def _create_expansion(model: LibsvmModel, index_base: int, feature_count: int) -> KernelExpansion:
    if model.is_precomputed:
        vectors = model.serial_numbers[:, None] - 1.0
    else:
        vectors = slice_features(model.vectors, index_base, index_base + feature_count)
    sign = model.layout.first_class_sign
    pair_coef = sign * model.compute_pair_coef()
    coef_sums = pair_coef.sum(axis=1)
    pair_count = len(coef_sums)
    # Centering in feature space needs coefficients that sum to zero, or a single output with a known `coef_sum`.
    sums_are_zero = bool((np.abs(coef_sums) <= 1e-9 * abs(pair_coef).sum(axis=1)).all())
    center: Floats = np.zeros(vectors.shape[1])
    if model.vector_count and not model.is_precomputed and (sums_are_zero or pair_count == 1):
        center = find_center(vectors, np.arange(model.vector_count))
    expansion = KernelExpansion(
        kernel=model.kernel,
        center=center,
        vectors=vectors,
        coef=sign * model.coef,
        intercepts=-sign * model.rho,
        class_counts=model.class_counts if model.is_classifier else None,
    )
    if not (model.vector_count and isinstance(model.kernel, Polynomial)):
        return expansion

    row_terms, constant = expansion.get_kernel_matrix(get_backend()).get_centering_terms()
    intercepts = expansion.intercepts + pair_coef @ row_terms + (0 if sums_are_zero else coef_sums * constant)
    primal_weights = None
    if isinstance(model.kernel, Linear) and pair_count * feature_count <= _MAX_PRIMAL_WEIGHTS:
        product = pair_coef @ center_rows(vectors, center)
        primal_weights = product.toarray() if sparse.issparse(product) else product
    expansion = replace(expansion, intercepts=intercepts, primal_weights=primal_weights)
    return expansion.with_coef_sum(float(coef_sums[0])) if pair_count == 1 and not sums_are_zero else expansion


def _compute_squared_weight_norms(model: LibsvmModel, expansion: KernelExpansion) -> Floats:
    """Return ‖w‖² = Σ coef_j·(f(vectors_j) − intercept) for each pair."""
    sign = model.layout.first_class_sign
    pair_coef = (sign * model.compute_pair_coef()).tocsc()
    weighted_sums = np.zeros(expansion.output_count)
    for batch in generate_slices(model.vector_count, max(_MAX_BATCH_OUTPUT_VALUES // expansion.output_count, 1)):
        values = _compute_decision_values(expansion, expansion.vectors[batch])
        weighted_sums += pair_coef[:, batch].multiply(values.T).sum(axis=1)
    return weighted_sums + pair_coef.sum(axis=1) * sign * model.rho


def _check_magnitudes(model: LibsvmModel, expansion: KernelExpansion, path: str | os.PathLike[str]) -> None:
    max_kernel_value = expansion.get_kernel_matrix(get_backend()).scale.max_abs_value if model.coef.size else 0.0
    magnitudes = [
        max_kernel_value,
        (max_kernel_value + 1) * (np.abs(model.coef).sum() + 1),
        *(np.abs(values).sum() for values in (model.rho, *model.calibration.values())),
    ]
    if not all(magnitude < _MAX_MAGNITUDE for magnitude in magnitudes):
        raise ValueError(f"{path} contains numbers so large that its decision values overflow. Train it again.")


def _create_state(
    model: LibsvmModel, index_base: int, feature_count: int, path: str | os.PathLike[str]
) -> KernelModelState:
    with np.errstate(over="ignore", invalid="ignore"):
        expansion = _create_expansion(model, index_base, feature_count)
        _check_magnitudes(model, expansion, path)
    support_indices = model.serial_numbers - 1 if model.is_precomputed else np.arange(model.vector_count)
    state = KernelModelState(
        expansion=expansion,
        certificate=Certificate(
            converged=False,
            violation=math.inf,
            primal=math.inf,
            dual=-math.inf,
            convex=bool(model.kernel.semidefinite),
            reason=_IMPORTED_REASON,
        ),
        gamma=getattr(model.kernel, "gamma", 0.0),
        feature_count=feature_count,
        support_indices=support_indices.astype(np.int32),
        training_shape=(feature_count if model.is_precomputed else model.vector_count, feature_count),
        iteration_counts=np.zeros(expansion.output_count, np.int64),
        # A negative value makes `weight_norm_` NaN, which is correct while the kernel values are unknown.
        squared_weight_norms=np.full(expansion.output_count, -1.0),
        upper_bounds=np.full(expansion.output_count, np.inf),
    )
    if model.is_classifier:
        state = replace(state, classes=model.labels, class_weight=np.ones(len(model.labels)))
    if model.calibration and model.is_classifier:
        slopes = -model.calibration["probA"]
        offsets = -model.layout.first_class_sign * model.calibration["probB"]
        state = replace(state, platt_parameters=np.column_stack([slopes, offsets]))
    if model.calibration and model.is_regressor:
        state = replace(state, conformal_residuals=_compute_laplace_quantiles(model.calibration["probA"][0]))
    return state


def _create_estimator(model: LibsvmModel, state: KernelModelState, device: str = "cpu") -> LibsvmEstimator:
    kernel_name = KERNEL_TYPE_BY_CLASS[type(model.kernel)].name
    parameters: dict[str, Any] = {"kernel": "poly" if kernel_name == "polynomial" else kernel_name, "device": device}
    parameters.update(model.kernel_parameters)
    if state.is_calibrated:
        parameters["probability" if model.is_classifier else "intervals"] = True
    return ESTIMATOR_CLASSES[model.svm_type].from_fitted_state(state, **parameters)
