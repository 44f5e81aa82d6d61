"""The format-1 records of `LinearNeuron`, which stores scatter statistics and no rows, and of `KernelRidge`."""

from dataclasses import replace

import numpy as np

from gramfit.estimators.base import check_estimator_parameters
from gramfit.estimators.kernel_model import KernelExpansion, KernelModelState
from gramfit.estimators.kernel_ridge import KernelRidge
from gramfit.estimators.linear_model.estimator import LinearNeuron
from gramfit.estimators.linear_model.state import LinearModelState
from gramfit.linalg.scatter import ScatterStatistics
from gramfit.serialization.schema_fields import (
    Arrays,
    Record,
    convert_legacy_value,
    read_array,
    read_certificate,
    read_expansion,
    read_parameters,
    require,
    write_certificate,
    write_expansion,
    write_parameters,
)
from gramfit.solvers.certificate import LinearCertificate
from gramfit.solvers.least_squares.leave_one_out import AlphaSearchResult
from gramfit.solvers.least_squares.solve import LinearSolution
from gramfit.solvers.least_squares.system import NormalEquations
from gramfit.utils.validation import NON_NEGATIVE, POSITIVE

_LINEAR_PARAMETERS = (
    "alpha",
    "copy_X",
    "fit_intercept",
    "frequency_weights",
    "max_iter",
    "n_jobs",
    "positive",
    "random_state",
    "solver",
    "tol",
)
_KERNEL_RIDGE_PARAMETERS = ("alpha", "coef0", "degree", "fit_intercept", "gamma", "kernel", "n_jobs")


def _write_ridge_expansion(expansion: KernelExpansion, arrays: Arrays) -> Record:
    """Like `write_expansion`, for KernelRidge.

    Format 1 stores the first target as a single-output expansion, and all targets in the arrays "targets.*".
    A "total" of 1 means that the kernel is not centered.
    """
    primal_weights = expansion.primal_weights
    arrays["targets.coef"] = expansion.coef
    arrays["targets.bias"] = expansion.intercepts
    if primal_weights is not None:
        arrays["targets.weights"] = primal_weights
    first_target = replace(
        expansion,
        coef=expansion.coef[:1],
        intercepts=expansion.intercepts[:1],
        primal_weights=None if primal_weights is None else primal_weights[:1],
    )
    return write_expansion(first_target, arrays) | {"total": 0.0 if expansion.is_centered else 1.0}


def _read_ridge_expansion(record: Record, arrays: Arrays, feature_count: int) -> KernelExpansion:
    """Return the expansion of a record from `_write_ridge_expansion`."""
    first_target = read_expansion(record, arrays, feature_count)
    target_count = len(arrays["targets.bias"])
    require(target_count >= 1, "targets")
    primal_weights = first_target.primal_weights
    if primal_weights is not None:
        primal_weights = read_array(arrays, "targets.weights", target_count, primal_weights.shape[1])
    return replace(
        first_target,
        coef=read_array(arrays, "targets.coef", target_count, first_target.vector_count),
        intercepts=read_array(arrays, "targets.bias", target_count),
        primal_weights=primal_weights,
        coef_sum=0.0,
        is_centered=not record["total"],
    )


def _write_linear_state(state: LinearModelState, arrays: Arrays) -> Record:
    arrays |= {"misfit": state.solution.residual_norms, "coef": state.coef, "intercept": state.intercept}
    if state.equations is None:
        return {"sums": None}
    statistics = state.equations.statistics.triangularize_factor()
    arrays |= {"origin": statistics.origin, "offset": statistics.offset, "factor": statistics.factor}
    return {
        "sums": {"rows": statistics.row_count, "weight": statistics.total_weight, "bias": state.equations.fit_intercept}
    }


def _write_kernel_ridge_state(state: KernelModelState, arrays: Arrays) -> Record:
    assert state.support_indices is not None
    expansion_record = _write_ridge_expansion(state.expansion, arrays)
    arrays["support"] = state.support_indices.astype(np.int64)
    return {"machine": expansion_record, "gamma": state.gamma}


def write_least_squares_model(model: LinearNeuron | KernelRidge, arrays: Arrays) -> Record:
    """Return the model's record, and add its arrays to `arrays`."""
    state = model.get_fitted_state()
    check_estimator_parameters(model)
    if state.alpha_search is not None:
        arrays["alphas"], arrays["loo_errors"] = state.alpha_search
    parameter_names: tuple[str, ...]
    if isinstance(state, LinearModelState):
        record = _write_linear_state(state, arrays)
        parameter_names = _LINEAR_PARAMETERS
        is_1d_target = state.is_1d_target
    else:
        record = _write_kernel_ridge_state(state, arrays)
        parameter_names = _KERNEL_RIDGE_PARAMETERS
        is_1d_target = not state.target_shape
    return record | {
        # "parameters" holds scalars only, and alpha may be a list.
        "parameters": write_parameters(model, parameter_names, alpha=0.0),
        "requested_alpha": np.asarray(model.alpha).tolist(),
        "inputs": int(model.n_features_in_),
        "flat": is_1d_target,
        "alpha": state.alpha,
        "certificate": write_certificate(state.certificate),
    }


def _read_alpha_search(arrays: Arrays) -> AlphaSearchResult | None:
    if "alphas" not in arrays:
        return None
    return AlphaSearchResult(read_array(arrays, "alphas", len(arrays["alphas"])), arrays["loo_errors"].copy())


def _check_target_count(record: Record, target_count: int) -> None:
    require(target_count == 1 or (target_count > 1 and not record["flat"]), "targets")


def _read_statistics(record: Record, arrays: Arrays, feature_count: int, column_count: int) -> ScatterStatistics:
    factor = read_array(arrays, "factor", min(len(arrays["factor"]), column_count), column_count)
    require(0 < record["rows"] < 2**63 and POSITIVE.accepts(record["weight"]) and not np.tril(factor, -1).any(), "sums")
    return ScatterStatistics(
        feature_count=feature_count,
        row_count=int(record["rows"]),
        total_weight=float(record["weight"]),
        origin=read_array(arrays, "origin", column_count),
        offset=read_array(arrays, "offset", column_count),
        factor=factor,
    )


def _read_linear_state(record: Record, arrays: Arrays, feature_count: int) -> LinearModelState:
    target_count = len(arrays["intercept"])
    _check_target_count(record, target_count)
    alpha = float(record["alpha"])
    equations = None
    if record["sums"]:
        statistics = _read_statistics(record["sums"], arrays, feature_count, feature_count + target_count)
        equations = NormalEquations(statistics, bool(record["sums"]["bias"]), alpha)
    solution = LinearSolution(
        coef=read_array(arrays, "coef", feature_count, target_count),
        intercept=read_array(arrays, "intercept", target_count),
        residual_norms=read_array(arrays, "misfit", target_count),
        certificate=read_certificate(LinearCertificate, record["certificate"]),
    )
    return LinearModelState(solution, alpha, bool(record["flat"]), equations, _read_alpha_search(arrays))


def _read_kernel_ridge_state(record: Record, arrays: Arrays, feature_count: int) -> KernelModelState:
    expansion = _read_ridge_expansion(record["machine"], arrays, feature_count)
    _check_target_count(record, expansion.output_count)
    return KernelModelState(
        expansion=expansion,
        certificate=read_certificate(LinearCertificate, record["certificate"]),
        gamma=float(record["gamma"]),
        feature_count=feature_count,
        support_indices=read_array(arrays, "support", expansion.vector_count, dtype=np.int64),
        target_shape=() if record["flat"] else (expansion.output_count,),
        alpha=float(record["alpha"]),
        alpha_search=_read_alpha_search(arrays),
    )


def read_least_squares_model(record: Record, arrays: Arrays) -> LinearNeuron | KernelRidge:
    parameters = read_parameters(record["parameters"])
    parameters["alpha"] = convert_legacy_value("alpha", record["requested_alpha"])
    feature_count = int(record["inputs"])
    require(NON_NEGATIVE.accepts(record["alpha"]) and feature_count > 0, "alpha or feature count")
    model: LinearNeuron | KernelRidge
    if record["model"] == "LinearNeuron":
        model = LinearNeuron.from_fitted_state(_read_linear_state(record, arrays, feature_count), **parameters)
    else:
        model = KernelRidge.from_fitted_state(_read_kernel_ridge_state(record, arrays, feature_count), **parameters)
    check_estimator_parameters(model)
    return model
