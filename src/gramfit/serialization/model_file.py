"""Model files: a signature, a format version, a checksum, and a safetensors body with a JSON record.

Every key of format 1 is a string literal in a schema module, so renaming a Python identifier cannot change a file.
"""

import hashlib
import json
import os
import struct
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from gramfit.serialization.schema_fields import Arrays, Record, read_strings, require
from gramfit.utils.files import write_atomically

if TYPE_CHECKING:
    from gramfit.estimators.base import BaseGramfitEstimator
    from gramfit.estimators.table_model import TableModel

    type Model = BaseGramfitEstimator | TableModel

FORMAT_VERSION = 1
_SIGNATURE = b"\x89gramfit"
_HEADER = struct.Struct("<8sI32sQ")  # signature, format version, SHA-256 of the body, length of the body
_RECORD_ARRAY = "record.json"
_MALFORMED_BODY_ERRORS = (
    SafetensorError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)
_REMEDY = "Copy it again, or fit the model again."


class _Schema(NamedTuple):
    """Schemas are imported on demand, so that loading one model does not import every estimator."""

    module_name: str
    writer_name: str
    reader_name: str

    def import_function(self, name: str) -> Any:
        return getattr(import_module(f"gramfit.serialization.{self.module_name}"), name)


_SVM_SCHEMA = _Schema("schema_estimators", "write_svm", "read_svm")
_LEAST_SQUARES_SCHEMA = _Schema("schema_least_squares", "write_least_squares_model", "read_least_squares_model")
_SEARCH_SCHEMA = _Schema("schema_search", "write_search_model", "read_search_model")
_NYSTROEM_SCHEMA = _Schema("schema_estimators", "write_nystroem_model", "read_nystroem_model")
# The values of the key "model", which are the public class names.
_SCHEMA_BY_MODEL = {
    **dict.fromkeys(["SVC", "SVR", "NuSVC", "NuSVR", "OneClassSVM", "EnclosingBall"], _SVM_SCHEMA),
    **dict.fromkeys(["LinearNeuron", "KernelRidge"], _LEAST_SQUARES_SCHEMA),
    **dict.fromkeys(["AutoSVC", "AutoSVR"], _SEARCH_SCHEMA),
    **dict.fromkeys(["NystroemSVC", "NystroemSVR", "NystroemRidge"], _NYSTROEM_SCHEMA),
    "TableModel": _Schema("schema_encoders", "write_table_model", "read_table_model"),
}


def write_model(model: Any, arrays: Arrays) -> Record:
    """Return the model's record, and add its arrays to `arrays`."""
    model_type = type(model)
    schema = _SCHEMA_BY_MODEL.get(model_type.__name__)
    if schema is None or not model_type.__module__.startswith("gramfit."):
        raise TypeError(
            "gramfit.save(model, path) saves gramfit's own models, not a "
            f"{model_type.__module__}.{model_type.__name__}. Use pickle for other objects."
        )
    record = schema.import_function(schema.writer_name)(model, arrays)
    feature_names = getattr(model, "feature_names_in_", None)
    return {
        "model": model_type.__name__,
        **record,
        "feature_names": None if feature_names is None else list(feature_names),
    }


def read_model(record: Record, arrays: Arrays) -> Any:
    """Return the model of a record from `write_model`."""
    schema = _SCHEMA_BY_MODEL[record["model"]]
    model = schema.import_function(schema.reader_name)(record, arrays)
    if record["feature_names"] is not None:
        model.feature_names_in_ = np.array(read_strings(record["feature_names"]), object)
        require(len(model.feature_names_in_) == model.n_features_in_, "feature names")
    return model


def save(model: "Model", path: str | os.PathLike[str]) -> None:
    """Write a fitted model to one file, which contains data and no code.

    An existing file is replaced atomically. The `device` parameter is not saved.

    Parameters
    ----------
    model : estimator or TableModel
        A fitted gramfit model. Its kernel must not be a user-defined function.
    path : str or path-like
        Path of the file to write.

    Raises
    ------
    TypeError
        If `model` is not a gramfit model, or has a parameter or a label that is not plain data.

    See Also
    --------
    load : Read the file.
    save_libsvm : Write a LIBSVM model file.
    export_onnx : Write an ONNX graph.
    """
    arrays: Arrays = {}
    record = write_model(model, arrays)
    tensors = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    body = safetensors.save({_RECORD_ARRAY: np.frombuffer(json.dumps(record).encode(), np.uint8)} | tensors)
    header = _HEADER.pack(_SIGNATURE, FORMAT_VERSION, hashlib.sha256(body).digest(), len(body))
    write_atomically(Path(path), header + body)


def _read_verified_body(path: str | os.PathLike[str]) -> bytes:
    with Path(path).open("rb") as file:
        header = file.read(_HEADER.size)
        if not _SIGNATURE.startswith(header[: len(_SIGNATURE)]):
            raise ValueError(
                f"{path} is not a gramfit model file. Expected a file written by `gramfit fit` or gramfit.save."
            )
        body = file.read()
    if len(header) < _HEADER.size:
        raise ValueError(f"{path} is truncated: it has only {len(header)} bytes. {_REMEDY}")
    _, version, checksum, body_length = _HEADER.unpack(header)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} is in format version {version}, which is newer than this gramfit's {FORMAT_VERSION}. "
            "Upgrade gramfit to open it."
        )
    if len(body) < body_length:
        raise ValueError(f"{path} is truncated: {body_length - len(body)} bytes are missing from its end. {_REMEDY}")
    if version < 1 or len(body) > body_length or hashlib.sha256(body).digest() != checksum:
        raise ValueError(f"{path} was altered or damaged: its checksum does not match. {_REMEDY}")
    return body


def load(path: str | os.PathLike[str]) -> "Model":
    """Read a model file that `save` or ``gramfit fit`` wrote.

    No code from the file is executed.

    Parameters
    ----------
    path : str or path-like
        Path of the file to read.

    Returns
    -------
    estimator or TableModel
        The fitted model, of the class that was saved, with ``device="cpu"``. ``gramfit fit`` saves a `TableModel`.

    Raises
    ------
    ValueError
        If the file is truncated, was altered, or has a newer format version.

    See Also
    --------
    save : Write a model file.
    load_libsvm : Read a LIBSVM model file.
    """
    body = _read_verified_body(path)
    try:
        arrays = safetensors.load(body)
        return read_model(json.loads(arrays.pop(_RECORD_ARRAY).tobytes()), arrays)
    except _MALFORMED_BODY_ERRORS as error:
        raise ValueError(f"{path} was altered: it does not hold a valid model ({error}). {_REMEDY}") from error
