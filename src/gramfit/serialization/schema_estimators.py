"""The format-1 records of the six support vector machines and the three Nyström models."""

import math
import operator
from importlib import import_module
from typing import Any

import numpy as np

from gramfit.estimators.base import BaseKernelEstimator, check_estimator_parameters
from gramfit.estimators.kernel_model import KernelModelState
from gramfit.kernels import Precomputed
from gramfit.serialization.schema_fields import (
    Arrays,
    Record,
    read_array,
    read_certificate,
    read_expansion,
    read_labels,
    read_parameters,
    require,
    write_certificate,
    write_expansion,
    write_labels,
    write_parameters,
)
from gramfit.solvers.certificate import ApproximateCertificate, Certificate
from gramfit.utils.typing import Array, Floats
from gramfit.utils.validation import RANDOM_STATE

# The keys of "parameters", which are written in sorted order.
_KERNEL_KEYS = ("kernel", "degree", "gamma", "coef0")
_COMMON_KEYS = (*_KERNEL_KEYS, "cache_size", "max_iter", "max_time", "n_jobs", "tol", "verbose")
_SVM_KEYS = (*_COMMON_KEYS, "shrinking", "warm_start")
_SVC_KEYS = (*_SVM_KEYS, "break_ties", "class_weight", "decision_function_shape", "probability", "random_state")
_NYSTROEM_KEYS = (*_COMMON_KEYS, "n_components", "random_state")
_PARAMETER_KEYS = {
    "SVC": (*_SVC_KEYS, "C"),
    "NuSVC": (*_SVC_KEYS, "nu"),
    "SVR": (*_SVM_KEYS, "C", "epsilon", "intervals"),
    "NuSVR": (*_SVM_KEYS, "C", "intervals", "nu"),
    "OneClassSVM": (*_SVM_KEYS, "nu"),
    "EnclosingBall": _SVM_KEYS,
    "NystroemSVC": (*_NYSTROEM_KEYS, "C", "class_weight", "probability"),
    "NystroemSVR": (*_NYSTROEM_KEYS, "C", "epsilon", "intervals"),
    "NystroemRidge": (*_NYSTROEM_KEYS, "alpha"),
}


def _write_common_fields(model: BaseKernelEstimator, state: KernelModelState, arrays: Arrays) -> Record:
    check_estimator_parameters(model)
    return {
        "machine": write_expansion(state.expansion, arrays),
        "parameters": write_parameters(model, sorted(_PARAMETER_KEYS[type(model).__name__])),
    }


def _write_classifier_fields(state: KernelModelState, arrays: Arrays) -> Record:
    if state.classes is None or state.class_weight is None:
        return {}
    arrays["class_weight"] = state.class_weight
    arrays["sigmoids"] = state.platt_parameters
    return {"classes": write_labels(state.classes)}


def _read_classifier_fields(classes: Array, arrays: Arrays, output_count: int) -> dict[str, Any]:
    return {
        "classes": classes,
        "class_weight": read_array(arrays, "class_weight", len(classes)),
        "platt_parameters": read_array(arrays, "sigmoids", output_count if arrays["sigmoids"].size else 0, 2),
    }


def _read_conformal_residuals(arrays: Arrays) -> Floats:
    return read_array(arrays, "errors", 2, arrays["errors"].shape[-1])


def _create_estimator(record: Record, state: KernelModelState) -> BaseKernelEstimator:
    parameters = read_parameters(record["parameters"])
    # Version 0.1.0 saved any `random_state` of these classifiers, which do not use it.
    if record["model"] in ("SVC", "NuSVC") and not RANDOM_STATE.accepts(parameters.get("random_state")):
        parameters["random_state"] = None
    # The package imports each class on demand, so loading an SVM does not import the Nyström solvers.
    model = getattr(import_module("gramfit"), record["model"]).from_fitted_state(state, **parameters)
    check_estimator_parameters(model)
    return model


def write_svm(model: BaseKernelEstimator, arrays: Arrays) -> Record:
    state = model.get_fitted_state()
    record = _write_common_fields(model, state, arrays)
    record["gamma"] = state.gamma
    record |= _write_classifier_fields(state, arrays)
    if type(model).__name__ in ("SVR", "NuSVR"):
        record["epsilon"] = state.epsilon
        arrays["errors"] = state.conformal_residuals
    record["shape"] = list(map(int, state.training_shape))
    record["certificate"] = write_certificate(state.certificate)
    arrays["support"] = np.asarray(state.support_indices, np.int32)
    arrays["steps"] = state.iteration_counts.astype(np.int64)
    arrays["squares"] = state.squared_weight_norms
    arrays["softness"] = 1 / state.upper_bounds  # arrays must be finite, and a hard margin has an infinite bound
    return record


def read_svm(record: Record, arrays: Arrays) -> BaseKernelEstimator:
    sample_count, feature_count = map(operator.index, record["shape"])
    classes = read_labels(record["classes"]) if record["model"] in ("SVC", "NuSVC") else None
    class_count = None if classes is None else len(classes)
    expansion = read_expansion(record["machine"], arrays, feature_count, class_count=class_count)
    output_count = expansion.output_count
    support_indices = read_array(arrays, "support", expansion.vector_count, dtype=np.int32)
    if isinstance(expansion.kernel, Precomputed):
        require((support_indices == expansion.vectors[:, 0]).all(), "support")
    task_fields = {} if classes is None else _read_classifier_fields(classes, arrays, output_count)
    if record["model"] in ("SVR", "NuSVR"):
        task_fields = {"conformal_residuals": _read_conformal_residuals(arrays), "epsilon": float(record["epsilon"])}
    inverse_bounds = read_array(arrays, "softness", output_count)
    state = KernelModelState(
        expansion=expansion,
        certificate=read_certificate(Certificate, record["certificate"]),
        gamma=float(record["gamma"]),
        feature_count=feature_count,
        support_indices=support_indices,
        training_shape=(sample_count, feature_count),
        iteration_counts=read_array(arrays, "steps", output_count, dtype=np.int64),
        squared_weight_norms=read_array(arrays, "squares", output_count),
        upper_bounds=np.array([1 / inverse if inverse else math.inf for inverse in inverse_bounds]),
        **task_fields,
    )
    return _create_estimator(record, state)


def write_nystroem_model(model: BaseKernelEstimator, arrays: Arrays) -> Record:
    state = model.get_fitted_state()
    record = _write_common_fields(model, state, arrays) | {
        "columns": state.feature_count,
        "gamma": state.gamma,
        "steps": int(state.iteration_counts[0]),
        "certificate": write_certificate(state.certificate),
        **_write_classifier_fields(state, arrays),
    }
    match type(model).__name__:
        case "NystroemSVR":
            arrays["errors"] = state.conformal_residuals
        case "NystroemRidge":
            record["targets"] = list(state.target_shape)
    return record


def read_nystroem_model(record: Record, arrays: Arrays) -> BaseKernelEstimator:
    output_count = 1
    if record["model"] == "NystroemSVC":
        classes = read_labels(record["classes"])
        output_count = 1 if len(classes) == 2 else len(classes)  # one-vs-rest
        task_fields = _read_classifier_fields(classes, arrays, output_count)
    elif record["model"] == "NystroemSVR":
        task_fields = {"conformal_residuals": _read_conformal_residuals(arrays)}
    else:
        target_shape = tuple(map(operator.index, record["targets"]))
        [output_count] = target_shape or [1]
        require(output_count >= 1, "targets")
        task_fields = {"target_shape": target_shape}
    feature_count = int(record["columns"])
    expansion = read_expansion(record["machine"], arrays, feature_count, output_count=output_count)
    is_dual_expansion = expansion.primal_weights is None and not expansion.coef_sum
    require(is_dual_expansion and not isinstance(expansion.kernel, Precomputed), "machine")
    state = KernelModelState(
        expansion=expansion,
        certificate=read_certificate(ApproximateCertificate, record["certificate"]),
        gamma=float(record["gamma"]),
        feature_count=feature_count,
        iteration_counts=np.array([int(record["steps"])], np.int64),
        **task_fields,
    )
    return _create_estimator(record, state)
