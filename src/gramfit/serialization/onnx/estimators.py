"""The graph outputs of each kind of model, computed from its fitted state as its methods compute them."""

from typing import Any

import numpy as np

from gramfit.estimators.base import BaseKernelEstimator
from gramfit.estimators.calibration import MAX_LOG_ODDS
from gramfit.estimators.kernel_model import KernelExpansion
from gramfit.estimators.linear_model.estimator import LinearNeuron
from gramfit.estimators.nystroem.estimators import NystroemSVC
from gramfit.estimators.svm.classification import BaseSVC
from gramfit.estimators.svm.one_class import EnclosingBall, OneClassSVM
from gramfit.estimators.table_model import EncodingWrapper, unwrap_estimator
from gramfit.kernels import Precomputed
from gramfit.serialization.onnx.encoders import add_matrix_input, apply_encoder, apply_scaler
from gramfit.serialization.onnx.graph import Graph, Output, Tensor, check_model_size
from gramfit.serialization.onnx.kernels import compute_decision_values, compute_kernel_diagonal
from gramfit.utils.typing import Array, Floats

_LABEL_DTYPES_BY_KIND: dict[str, Any] = {"b": bool, "i": np.int64, "u": np.int64, "f": np.float64, "U": object}


def serialize_model(model: Any) -> bytes:
    """Return the contents of the ONNX file for a fitted model."""
    unwrapped = unwrap_estimator(model)
    estimator = unwrapped.estimator
    if not isinstance(estimator, LinearNeuron | BaseKernelEstimator):
        raise TypeError(
            f"Only gramfit's models can be exported, alone or after scalers. Got {type(estimator).__name__}."
        )
    graph = Graph()
    X: Tensor | None = None  # the first step adds the graph's inputs
    for step in unwrapped.steps:
        if isinstance(step, EncodingWrapper):
            X = apply_encoder(graph, step, step.get_wrapped_estimator().encoder, X)
        else:
            X = apply_scaler(step, X or add_matrix_input(graph, step, getattr(step, "n_features_in_", 0)))
    if isinstance(estimator, LinearNeuron):
        outputs = _create_linear_outputs(graph, estimator, X)
    else:
        outputs = _create_kernel_outputs(graph, estimator, X, unwrapped.class_labels)
    if "prediction" in outputs:
        transform = unwrapped.target_transform
        prediction = outputs["prediction"].tensor * float(transform.scale) + float(transform.shift)
        outputs["prediction"] = outputs["prediction"]._replace(tensor=prediction)
    return graph.serialize_model(outputs, type(model).__name__)


def _create_regression_outputs(values: Tensor, target_shape: tuple[int, ...]) -> dict[str, Output]:
    return {"prediction": Output(values, target_shape[0]) if target_shape else Output(values.take(0))}


def _create_linear_outputs(graph: Graph, estimator: LinearNeuron, X: Tensor | None) -> dict[str, Output]:
    state = estimator.get_fitted_state()
    X = X or add_matrix_input(graph, estimator, state.feature_count)
    target_shape = () if state.is_1d_target else (state.target_count,)
    return _create_regression_outputs(X @ state.coef + state.intercept, target_shape)


def _create_distance_outputs(expansion: KernelExpansion, X: Tensor, values: Tensor) -> dict[str, Output]:
    if isinstance(expansion.kernel, Precomputed):
        raise TypeError("Distances require k(x, x), which a precomputed matrix lacks. Use one of gramfit.kernels.")
    squared_distances = (compute_kernel_diagonal(expansion, X) - values - values).take(0)
    clipped = squared_distances.apply_operator("Less", 0.0).where(0.0, squared_distances)
    return {"distance": Output(clipped.apply_operator("Sqrt"))}


def _create_kernel_outputs(
    graph: Graph, estimator: BaseKernelEstimator, X: Tensor | None, class_labels: Array | None
) -> dict[str, Output]:
    """`class_labels`, if passed, replaces the estimator's own classes."""
    state = estimator.get_fitted_state()
    if state.feature_count is None:
        raise TypeError("This model's samples are objects, which ONNX cannot represent. Use kernel='precomputed'.")
    X = X or add_matrix_input(graph, estimator, state.feature_count)
    values = compute_decision_values(state.expansion, X)
    classes = state.classes if class_labels is None else class_labels
    match estimator:
        case BaseSVC() if classes is not None:
            return _create_one_vs_one_outputs(
                values,
                classes,
                state.platt_parameters,
                break_ties=bool(estimator.break_ties),
                has_pair_scores=estimator.decision_function_shape == "ovo",
            )
        case NystroemSVC() if classes is not None:
            return _create_one_vs_rest_outputs(values, classes, state.platt_parameters)
        case OneClassSVM():
            scores = values.take(0)
            class_codes = scores.apply_operator("GreaterOrEqual", 0.0).where(1, 0)
            return {"label": _decode_labels(class_codes, np.array([-1, 1])), "scores": Output(scores)}
        case EnclosingBall():
            return _create_distance_outputs(state.expansion, X, values)
    return _create_regression_outputs(values, state.target_shape)


def _decode_labels(class_codes: Tensor, classes: Array) -> Output:
    """Return the output `classes[class_codes]`."""
    if classes.dtype == object or classes.dtype.kind == "T":
        classes = np.array(classes.tolist())
    dtype = _LABEL_DTYPES_BY_KIND.get(classes.dtype.kind)
    if dtype is None or (classes.dtype.kind == "u" and classes.max() >= 2**63):
        raise TypeError(f"ONNX does not support labels of dtype {classes.dtype}. Fit the model on numbers or strings.")
    return Output(class_codes.graph.add_node("Gather", classes.astype(dtype), class_codes), dtype=dtype)


def _compute_logistic(log_odds: Tensor) -> Tensor:
    return ((-log_odds).apply_operator("Exp") + 1.0).apply_operator("Reciprocal")


def _compute_log_logistic(log_odds: Tensor) -> Tensor:
    """Return log(1 / (1 + exp(−z))), without overflow."""
    smaller_odds = (-abs(log_odds)).apply_operator("Exp")
    return -(-log_odds).apply_operator("Max", 0.0) - (smaller_odds + 1.0).apply_operator("Log")


def _compute_argmax(scores: Tensor) -> Tensor:
    return scores.apply_operator("ArgMax", axis=1, keepdims=0)


def _compute_log_odds(values: Tensor, platt_parameters: Floats) -> Tensor:
    return values * platt_parameters[:, 0] + platt_parameters[:, 1]


def _count_votes(values: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Return the votes (rows × classes), without and with the summed decision values that break ties."""
    first, second = np.triu_indices(class_count, 1)
    check_model_size(2 * len(first) * class_count)
    signs = np.eye(class_count)[first] - np.eye(class_count)[second]
    # Class i is the second class of i pairs. It starts with those votes, and loses one for each positive value.
    votes = values.apply_operator("Greater", 0.0).cast_to_float() @ signs + np.arange(class_count, dtype=np.float64)
    confidences = values @ signs
    return votes, votes + confidences / ((abs(confidences) + 1.0) * 3.0)


def _eliminate_column(system: Tensor, pivot_index: Tensor, unit_vector: Tensor) -> Tensor:
    pivot_row = system.take(pivot_index, 1)
    return system - (system.take(pivot_index, 2) - unit_vector) * (pivot_row / pivot_row.take(pivot_index, 2))


def _couple_probabilities(log_odds: Tensor, class_count: int) -> Tensor:
    """Follow `calibration.couple_probabilities`. ONNX has no linear solver, so Gauss–Jordan solves (Q + 11ᵀ)p = 1."""
    first, second = np.triu_indices(class_count, 1)
    pair_indices = np.zeros((class_count, class_count), np.int64)
    pair_indices[first, second] = pair_indices[second, first] = np.arange(len(first))
    signs = np.zeros((class_count, class_count))
    signs[first, second] = 1
    signs[second, first] = -1
    identity = np.eye(class_count)
    clipped = log_odds.apply_operator("Clip", -MAX_LOG_ODDS, MAX_LOG_ODDS)
    pairwise = _compute_logistic(clipped.take(pair_indices) * signs) * (1 - identity)
    Q = (pairwise * pairwise).sum(1) * identity - pairwise * pairwise.transpose(0, 2, 1)
    system = Q.apply_operator("Pad", [0, 0, 0, 0, 0, 1]) + 1.0  # the last column is the right-hand side
    system = Q.graph.add_scan(_eliminate_column, system, np.arange(class_count)[:, None], identity[:, :, None])
    solution = system.take(class_count, 2)
    solution = solution.apply_operator("Max", solution.apply_operator("ReduceMax", axes=[1]) * 1e-16)
    return solution / solution.sum(1)


def _create_one_vs_one_outputs(
    values: Tensor, classes: Array, platt_parameters: Floats, *, break_ties: bool, has_pair_scores: bool
) -> dict[str, Output]:
    """Return the outputs of `SVC` or `NuSVC`. `has_pair_scores` stands for `decision_function_shape="ovo"`."""
    class_count = len(classes)
    is_calibrated = len(platt_parameters) > 0
    if is_calibrated:
        values = _compute_log_odds(values, platt_parameters)
    probabilities: Tensor | None = None
    if class_count == 2:
        scores = Output(values.take(0))
        if is_calibrated:
            probabilities = _compute_logistic(values * [-1.0, 1.0])
            class_codes = _compute_argmax(probabilities)
        else:
            class_codes = scores.tensor.apply_operator("GreaterOrEqual", 0.0).where(1, 0)
    elif is_calibrated:
        probabilities = _couple_probabilities(values, class_count)
        scores = Output(probabilities.apply_operator("Log"), class_count)
        class_codes = _compute_argmax(probabilities)
    else:
        votes, tie_broken_votes = _count_votes(values, class_count)
        scores = Output(tie_broken_votes, class_count)
        class_codes = _compute_argmax(tie_broken_votes if break_ties else votes)
    if class_count > 2 and has_pair_scores:
        scores = Output(values, class_count * (class_count - 1) // 2)
    outputs = {"label": _decode_labels(class_codes, classes), "scores": scores}
    if probabilities is not None:
        outputs["probabilities"] = Output(probabilities, class_count)
    return outputs


def _create_one_vs_rest_outputs(values: Tensor, classes: Array, platt_parameters: Floats) -> dict[str, Output]:
    """Return the outputs of `NystroemSVC`."""
    class_count = len(classes)
    is_calibrated = len(platt_parameters) > 0
    if is_calibrated:
        values = _compute_log_odds(values, platt_parameters)
    class_scores = values * [-1.0, 1.0] if class_count == 2 else values
    scores = Output(values.take(0)) if class_count == 2 else Output(values, class_count)
    outputs = {"label": _decode_labels(_compute_argmax(class_scores), classes), "scores": scores}
    if is_calibrated:
        probabilities = _compute_log_logistic(class_scores).apply_operator("Softmax", axis=1)
        outputs["probabilities"] = Output(probabilities, class_count)
    return outputs
