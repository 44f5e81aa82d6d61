"""The format-1 fields that several models share: labels, certificates, kernels, parameters and expansions.

Compiled loops do not check bounds, so readers check every shape.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from gramfit.estimators.kernel_model import KernelExpansion
from gramfit.estimators.multiclass import OneVsOneLayout
from gramfit.kernels import Kernel, Laplacian, Linear, Polynomial, Precomputed, Product, Radial, Scaled, Sigmoid, Sum
from gramfit.kernels.standard import count_centered_features
from gramfit.solvers.certificate import ApproximateCertificate, Certificate, LinearCertificate
from gramfit.utils.typing import Array, Matrix
from gramfit.utils.validation import is_finite_number

type Record = dict[str, Any]
type Arrays = dict[str, Array]

_MAX_LABEL_BYTES = 2**28
_JSON_NUMBER = int | float
# The keys of each certificate, in order, with their JSON types. They are also its public attribute names.
_COMMON_CERTIFICATE_KEYS = {
    "converged": bool,
    "violation": _JSON_NUMBER,
    "primal": _JSON_NUMBER,
    "dual": _JSON_NUMBER,
    "convex": bool,
    "reason": str,
}
_CERTIFICATE_KEYS: dict[type[Certificate], dict[str, Any]] = {
    Certificate: _COMMON_CERTIFICATE_KEYS,
    LinearCertificate: _COMMON_CERTIFICATE_KEYS | {"condition": _JSON_NUMBER, "rounding": _JSON_NUMBER, "passes": int},
    ApproximateCertificate: _COMMON_CERTIFICATE_KEYS | {"basis": int, "rows": int, "passes": int, "approximate": bool},
}
# For each value of "kind": the class, and its keys in order, which are also its public parameter names.
_KERNEL_SCHEMAS: dict[str, tuple[type[Kernel], tuple[str, ...]]] = {
    "Linear": (Linear, ()),
    "Polynomial": (Polynomial, ("degree", "gamma", "coef0")),
    "Radial": (Radial, ("gamma",)),
    "Laplacian": (Laplacian, ("gamma",)),
    "Sigmoid": (Sigmoid, ("gamma", "coef0")),
    "Precomputed": (Precomputed, ()),
    "Sum": (Sum, ("left", "right")),
    "Product": (Product, ("left", "right")),
    "Scaled": (Scaled, ("factor", "kernel")),
}
_KIND_BY_TYPE = {kernel_type: kind for kind, (kernel_type, _) in _KERNEL_SCHEMAS.items()}
_SPARSE_LAYOUTS = {"csr_matrix": sparse.csr_matrix, "csr_array": sparse.csr_array}
_NUMERIC_PARAMETERS = {
    "C",
    "alpha",
    "cache_size",
    "coef0",
    "degree",
    "epsilon",
    "factor",
    "gamma",
    "max_iter",
    "max_time",
    "n_components",
    "n_jobs",
    "nu",
    "random_state",
    "tol",
}
_BOOLEAN_PARAMETERS = {
    "break_ties",
    "fit_intercept",
    "frequency_weights",
    "intervals",
    "positive",
    "probability",
    "scale",
    "shrinking",
    "warm_start",
}


def require(condition: object, subject: str) -> None:
    """Raise ValueError unless `condition` holds. `load` reports it as an altered file."""
    if not condition:
        raise ValueError(f"invalid {subject}")


def to_json_scalar(value: Any, subject: str) -> Any:
    """Return `value` as None, a string or a number, or raise a TypeError that names `subject`."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if value is not None and not isinstance(value, str | int | float):
        raise TypeError(
            f"A model file holds data only, and {subject} is a {type(value).__name__}. "
            "Use a string or a number there, or pickle the estimator."
        )
    return value


def read_array(arrays: Arrays, name: str, *shape: int, dtype: type = np.float64) -> Array:
    """Return an aligned, writable copy of a finite array with this shape and dtype."""
    array = arrays[name]
    require(array.shape == shape and array.dtype == dtype and np.isfinite(array).all(), name)
    return array.copy()


def read_strings(values: Any) -> list[str]:
    require(isinstance(values, list) and all(isinstance(value, str) for value in values), "list of strings")
    return list(values)


def write_certificate(certificate: Certificate) -> Record:
    return {key: getattr(certificate, key) for key in _CERTIFICATE_KEYS[type(certificate)]}


def read_certificate[Result: Certificate](certificate_type: type[Result], record: Record) -> Result:
    for key, json_type in _CERTIFICATE_KEYS[certificate_type].items():
        require(isinstance(record[key], json_type), key)
    return certificate_type(**record)


def write_labels(classes: Array) -> Record:
    values = classes
    if classes.dtype.kind in "mM":
        values = classes.astype(np.int64)
    elif classes.dtype.kind == "S":
        values = np.strings.decode(classes, "latin-1")
    dtype = "|O" if classes.dtype.kind == "T" else classes.dtype.str
    return {"dtype": dtype, "values": [to_json_scalar(value, "a class label") for value in values]}


def read_labels(record: Record) -> Array:
    """Return the labels of two or more classes."""
    dtype = np.dtype(record["dtype"])
    values = record["values"]
    require(dtype.kind in "biufmMSUO" and dtype.itemsize * len(values) <= _MAX_LABEL_BYTES, "label dtype")
    are_strings = all(isinstance(value, str) for value in values)
    require(are_strings or all(isinstance(value, _JSON_NUMBER) for value in values), "labels")
    classes = np.array([value.encode("latin-1") for value in values] if dtype.kind == "S" else values, dtype)
    require(classes.ndim == 1 and len(classes) >= 2, "classes")
    return classes


def convert_legacy_value(name: str, value: Any) -> Any:
    """Return the valid equivalent of a parameter's saved value.

    Version 0.1.0 accepted and saved a Boolean for any number, and any integer for a Boolean.
    """
    if name in _NUMERIC_PARAMETERS and isinstance(value, list):
        return [convert_legacy_value(name, item) for item in value]
    if name in _NUMERIC_PARAMETERS and isinstance(value, bool):
        return int(value)
    if name in _BOOLEAN_PARAMETERS and isinstance(value, int) and value not in (0, 1):
        return True
    return value


def write_kernel(kernel: Any) -> Record:
    kind = _KIND_BY_TYPE.get(type(kernel))
    if kind is None:
        raise TypeError(
            "A model file holds data only, and this model's kernel is a function. "
            "Build it from gramfit.kernels, use kernel='precomputed', or pickle the estimator."
        )
    record: Record = {"kind": kind}
    for key in _KERNEL_SCHEMAS[kind][1]:
        value = getattr(kernel, key)
        record[key] = write_kernel(value) if isinstance(value, Kernel) else value
    return record


def read_kernel(record: Record) -> Kernel:
    kernel_type, keys = _KERNEL_SCHEMAS[record["kind"]]
    require(record.keys() == {"kind", *keys}, "kernel")
    return kernel_type(**{key: _read_parameter(key, record[key]) for key in keys})


def _write_parameter(name: str, value: Any) -> Any:
    if name == "kernel" and callable(value):
        return write_kernel(value)
    if isinstance(value, dict):  # as pairs, because JSON keys must be strings
        return [[to_json_scalar(entry, f"an entry of {name}") for entry in pair] for pair in value.items()]
    if isinstance(value, np.random.RandomState | np.random.Generator):  # predictions do not use it
        return None
    return to_json_scalar(value, name)


def write_parameters(model: Any, names: Sequence[str], **overrides: Any) -> Record:
    """Return the record of the parameters `names`, in that order. `overrides` replace the model's values."""
    return {name: _write_parameter(name, overrides.get(name, getattr(model, name))) for name in names}


def _read_parameter(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return {to_json_scalar(key, name): to_json_scalar(entry, name) for key, entry in value}
    return read_kernel(value) if isinstance(value, dict) else convert_legacy_value(name, value)


def read_parameters(record: Record) -> dict[str, Any]:
    """Return constructor arguments. The caller must check their values."""
    require("device" not in record, "parameters")
    return {name: _read_parameter(name, value) for name, value in record.items()}


def write_expansion(expansion: KernelExpansion, arrays: Arrays) -> Record:
    """Return the record for the key "machine", and add its arrays to `arrays`."""
    kernel_record = write_kernel(expansion.kernel)
    counts = [expansion.vector_count] if expansion.class_counts is None else expansion.class_counts
    arrays["centre"] = expansion.center
    arrays["counts"] = np.array(counts, np.int64)
    arrays["coef"] = expansion.coef
    arrays["bias"] = expansion.intercepts
    if expansion.primal_weights is not None:
        arrays["weights"] = expansion.primal_weights
    vectors = expansion.vectors
    if isinstance(vectors, np.ndarray):
        layout = "dense"
        arrays["vectors"] = vectors
    else:
        layout = "csr_matrix" if sparse.isspmatrix(vectors) else "csr_array"
        arrays["vectors"] = vectors.data
        arrays["vectors.starts"] = vectors.indptr
        arrays["vectors.columns"] = vectors.indices
    return {"kernel": kernel_record, "layout": layout, "total": expansion.coef_sum}


def _read_vectors(layout: str, arrays: Arrays, vector_count: int, column_count: int) -> Matrix:
    if layout == "dense":
        return read_array(arrays, "vectors", vector_count, column_count)
    values = read_array(arrays, "vectors", len(arrays["vectors.columns"]))
    csr_arrays = values, arrays["vectors.columns"].copy(), arrays["vectors.starts"].copy()
    vectors = _SPARSE_LAYOUTS[layout](csr_arrays, (vector_count, column_count))
    vectors.check_format(full_check=True)
    require((np.diff(vectors.indptr) >= 0).all() and vectors.has_canonical_format, "vectors")
    return vectors


def read_expansion(
    record: Record, arrays: Arrays, feature_count: int, *, class_count: int | None = None, output_count: int = 1
) -> KernelExpansion:
    """Return the expansion of a one-vs-one classifier with `class_count` classes, or else of `output_count` outputs."""
    kernel = read_kernel(record["kernel"])
    column_count = 1 if isinstance(kernel, Precomputed) else feature_count
    coef_row_count = output_count
    if class_count is not None:
        output_count = OneVsOneLayout(class_count).pair_count
        coef_row_count = class_count - 1
    counts = read_array(arrays, "counts", class_count or 1, dtype=np.int64)
    require(counts.min() >= 0 and column_count > 0, "counts")
    require(is_finite_number(record["total"]) and (output_count == 1 or not record["total"]), "total")
    vector_count = sum(counts.tolist())  # in Python integers, which cannot overflow
    vectors = _read_vectors(record["layout"], arrays, vector_count, column_count)
    if isinstance(kernel, Precomputed):
        require(record["layout"] == "dense" and ((vectors >= 0) & (vectors < feature_count)).all(), "indices")
    primal_weights = None
    if "weights" in arrays:
        require(isinstance(kernel, Polynomial) and kernel.semidefinite, "weights")
        assert isinstance(kernel, Polynomial)
        primal_weights = read_array(arrays, "weights", output_count, count_centered_features(kernel, column_count))
    return KernelExpansion(
        kernel=kernel,
        center=read_array(arrays, "centre", column_count),
        vectors=vectors,
        coef=read_array(arrays, "coef", coef_row_count, vector_count),
        intercepts=read_array(arrays, "bias", output_count),
        primal_weights=primal_weights,
        class_counts=None if class_count is None else counts,
        coef_sum=float(record["total"]),
    )
