"""The contents of a LIBSVM model file, and their text format."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from gramfit.estimators.multiclass import MAX_CLASSES, OneVsOneLayout
from gramfit.io.svmlight import MAX_FEATURE_INDEX, parse_svmlight
from gramfit.kernels import Kernel, Linear, Polynomial, Precomputed, Radial, Sigmoid
from gramfit.serialization.libsvm.lines import (
    Line,
    find_invalid_integers,
    format_numbers,
    format_sparse_rows,
    get_serial_numbers,
    parse_numbers,
    read_lines,
)
from gramfit.tables.table import SourceLocation
from gramfit.utils.files import write_atomically
from gramfit.utils.formatting import format_quoted_list, quote_text
from gramfit.utils.typing import Floats, Indices


class KernelType(NamedTuple):
    """One of LIBSVM's kernels. Its parameters have the same names in the file and in `kernel_class`."""

    name: str
    kernel_class: type[Kernel]
    parameter_names: tuple[str, ...]


# Both are in the order of LIBSVM's numeric codes.
SVM_TYPES = ("c_svc", "nu_svc", "one_class", "epsilon_svr", "nu_svr")
KERNEL_TYPES = (
    KernelType("linear", Linear, ()),
    KernelType("polynomial", Polynomial, ("degree", "gamma", "coef0")),
    KernelType("rbf", Radial, ("gamma",)),
    KernelType("sigmoid", Sigmoid, ("gamma", "coef0")),
    KernelType("precomputed", Precomputed, ()),
)
KERNEL_TYPE_BY_CLASS = {kernel_type.kernel_class: kernel_type for kernel_type in KERNEL_TYPES}
CLASSIFICATION_TYPES = frozenset({"c_svc", "nu_svc"})
REGRESSION_TYPES = frozenset({"epsilon_svr", "nu_svr"})

INT32_MAX = 2**31 - 1
DENSITY_MARK_COUNT = 10
_MAX_DEGREE = 100
_HEADER_KEYS = frozenset(
    {
        "svm_type",
        "kernel_type",
        "degree",
        "gamma",
        "coef0",
        "nr_class",
        "total_sv",
        "rho",
        "label",
        "probA",
        "probB",
        "prob_density_marks",
        "nr_sv",
    }
)
_RESTORE_ADVICE = "Copy the file again, or train the model again."


@dataclass(frozen=True, eq=False, kw_only=True)
class LibsvmModel:
    """f(x) = Σ coef_j·k(x, vectors_j) − rho for each pair of classes. A positive f favors the pair's first class."""

    svm_type: str
    kernel: Kernel
    labels: Indices  # empty unless the model is a classifier
    class_counts: Indices  # the support vectors of each class, or one total if there are no classes
    coef: Floats  # in the layout of `OneVsOneLayout`
    rho: Floats
    vectors: sparse.csr_array  # column j is the file's feature j
    # By header key: probA and probB of a classifier, a regressor's Laplace scale as probA, or prob_density_marks.
    calibration: Mapping[str, Floats] = field(default_factory=dict)

    @property
    def is_classifier(self) -> bool:
        return self.svm_type in CLASSIFICATION_TYPES

    @property
    def is_regressor(self) -> bool:
        return self.svm_type in REGRESSION_TYPES

    @property
    def is_precomputed(self) -> bool:
        return isinstance(self.kernel, Precomputed)

    @property
    def vector_count(self) -> int:
        return int(self.vectors.shape[0])

    @property
    def has_feature_zero(self) -> bool:
        return bool((self.vectors.indices == 0).any())

    @property
    def serial_numbers(self) -> Indices:
        """The 1-based training index of each support vector, with a precomputed kernel."""
        return get_serial_numbers(self.vectors).astype(np.intp)

    @property
    def max_feature_index(self) -> int:
        """The last feature that predictions need."""
        return int(self.serial_numbers.max(initial=0) if self.is_precomputed else self.vectors.shape[1] - 1)

    @cached_property
    def layout(self) -> OneVsOneLayout:
        return OneVsOneLayout(len(self.class_counts))

    @property
    def class_codes(self) -> Indices:
        """Each support vector's index into `labels`."""
        return np.arange(len(self.class_counts)).repeat(self.class_counts)

    @property
    def kernel_parameters(self) -> dict[str, float]:
        return {name: getattr(self.kernel, name) for name in KERNEL_TYPE_BY_CLASS[type(self.kernel)].parameter_names}

    def compute_pair_coef(self) -> sparse.csr_array:
        """Return the coefficients with shape (n_pairs, n_vectors)."""
        coef_rows, vector_indices = self.coef.nonzero()
        pair_indices = self.layout.output_indices[self.class_codes[vector_indices], coef_rows]
        values = self.coef[coef_rows, vector_indices]
        return sparse.csr_array((values, (pair_indices, vector_indices)), shape=(len(self.rho), self.vector_count))

    def reorder_classes(self, order: Indices) -> Self:
        """Return the same classifier with `labels[order]` as its labels."""
        # For each new pair: the old codes of its classes, its old index, and −1 if its classes changed places.
        first, second = (order[codes] for codes in np.triu_indices(len(order), 1))
        pair_indices = self.layout.output_indices[first, _get_coef_rows(first, second)]
        pair_signs = np.where(first < second, 1, -1)

        new_code_by_old = order.argsort()
        vector_order = new_code_by_old[self.class_codes].argsort(kind="stable")
        old_codes = self.class_codes[vector_order]
        # For each new entry of `coef`: the old code of the other class in its pair.
        coef_rows = np.arange(len(order) - 1)[:, None]
        is_first_in_pair = coef_rows >= new_code_by_old[old_codes]
        other_old_codes = order[np.where(is_first_in_pair, coef_rows + 1, coef_rows)]
        coef_signs = np.where((old_codes < other_old_codes) == is_first_in_pair, 1, -1)

        calibration = {key: values[pair_indices] for key, values in self.calibration.items()}
        if "probB" in calibration:
            calibration["probB"] = calibration["probB"] * pair_signs
        return replace(
            self,
            labels=self.labels[order],
            class_counts=self.class_counts[order],
            coef=self.coef[_get_coef_rows(old_codes, other_old_codes), vector_order] * coef_signs,
            rho=pair_signs * self.rho[pair_indices],
            vectors=self.vectors[vector_order],
            calibration=calibration,
        )


def _get_coef_rows(class_codes: Indices, other_codes: Indices) -> Indices:
    """Return the row of `coef` that holds a support vector's coefficient against another class."""
    return np.where(other_codes > class_codes, other_codes - 1, other_codes)


def write_libsvm_model(model: LibsvmModel, path: Path) -> None:
    header: dict[str, Collection[float]] = {name: [value] for name, value in model.kernel_parameters.items()}
    header["nr_class"] = [len(model.labels) if model.is_classifier else 2]
    header["total_sv"] = [model.vector_count]
    header["rho"] = model.rho
    if model.is_classifier:
        header["label"] = model.labels
    header.update(model.calibration)
    if model.is_classifier:
        header["nr_sv"] = model.class_counts
    lines = [
        f"svm_type {model.svm_type}",
        f"kernel_type {KERNEL_TYPE_BY_CLASS[type(model.kernel)].name}",
        *(f"{key} {format_numbers(values)}".rstrip() for key, values in header.items()),
        "SV",
        format_sparse_rows(model.coef.T, model.vectors),
    ]
    write_atomically(path, "\n".join(lines).encode())


class _HeaderEntry(NamedTuple):
    location: SourceLocation
    fields: list[str]


class _Header:
    """Validated access to the lines up to `SV`."""

    def __init__(self, path: Path, lines: Sequence[Line]) -> None:
        self._path = path
        self._entries: dict[str, _HeaderEntry] = {}
        for location, text in lines:
            if text == "SV":
                return
            key, *fields = text.split()
            if key in self._entries:
                raise ValueError(f"{location}: {key} occurs twice. {_RESTORE_ADVICE}")
            if key not in _HEADER_KEYS:
                raise ValueError(
                    f"{location}: {quote_text(key)} is not a keyword of a LIBSVM model file. "
                    "Expected a file written by svm-train."
                )
            self._entries[key] = _HeaderEntry(location, fields)
        raise ValueError(f"{path} is truncated: it ends before the line SV. {_RESTORE_ADVICE}")

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    @property
    def line_count(self) -> int:
        """The number of lines, including `SV`."""
        return len(self._entries) + 1

    def _get_entry(self, key: str) -> _HeaderEntry:
        if key not in self:
            raise ValueError(f"{self._path} has no {key} line, which this type of model needs. {_RESTORE_ADVICE}")
        return self._entries[key]

    def check_condition(self, condition: object, key: str, requirement: str) -> None:
        if not condition:
            raise ValueError(f"{self._get_entry(key).location}: {key} must {requirement}. {_RESTORE_ADVICE}")

    def read_choice(self, key: str, choices: Collection[str]) -> str:
        choice = " ".join(self._get_entry(key).fields)
        self.check_condition(choice in choices, key, f"be one of {format_quoted_list(choices)}")
        return choice

    def read_numbers(self, key: str, count: int) -> Floats:
        location, fields = self._get_entry(key)
        return parse_numbers(fields, count, location, key)

    def read_integers(self, key: str, count: int, minimum: int, maximum: int) -> Indices:
        values = self.read_numbers(key, count)
        is_valid = not find_invalid_integers(values, minimum, maximum).any()
        self.check_condition(
            is_valid, key, f"be {'an integer' if count == 1 else 'integers'} in [{minimum}, {maximum}]"
        )
        return values.astype(np.intp)

    def read_integer(self, key: str, minimum: int, maximum: int) -> int:
        return int(self.read_integers(key, 1, minimum, maximum)[0])


def _read_kernel(header: _Header) -> Kernel:
    type_by_name = {kernel_type.name: kernel_type for kernel_type in KERNEL_TYPES}
    kernel_type = type_by_name[header.read_choice("kernel_type", type_by_name)]
    parameters = {
        name: header.read_integer(name, 0, _MAX_DEGREE) if name == "degree" else header.read_numbers(name, 1).item()
        for name in kernel_type.parameter_names
    }
    header.check_condition(parameters.get("gamma", 0) >= 0, "gamma", "be 0 or more")
    return kernel_type.kernel_class(**parameters)


def _read_calibration(header: _Header, svm_type: str, pair_count: int) -> dict[str, Floats]:
    if svm_type in CLASSIFICATION_TYPES:
        value_counts = {"probA": pair_count, "probB": pair_count}
    elif svm_type in REGRESSION_TYPES:
        value_counts = {"probA": 1}
    else:
        value_counts = {"prob_density_marks": DENSITY_MARK_COUNT}
    if not any(key in header for key in value_counts):
        return {}
    calibration = {key: header.read_numbers(key, count) for key, count in value_counts.items()}
    if svm_type in REGRESSION_TYPES:
        header.check_condition(calibration["probA"][0] >= 0, "probA", "be 0 or more")
    return calibration


def _parse_support_vectors(lines: Sequence[Line], coef_count: int, path: Path) -> tuple[Floats, sparse.csr_array]:
    """Return the coefficients and the vectors of the lines after `SV`."""
    if not lines:
        return np.empty((coef_count, 0)), sparse.csr_array((0, 1))
    # With one label in place of its coefficients, each line is a data line. It keeps its line number for errors.
    data_lines = [""] * lines[-1].location.number
    coef_by_vector = []
    for location, text in lines:
        fields = text.split(maxsplit=coef_count)
        coef_by_vector.append(
            parse_numbers(fields[:coef_count], coef_count, location, "a support vector's coefficients")
        )
        data_lines[location.number - 1] = " ".join(["0", *fields[coef_count:]])
    return np.array(coef_by_vector).T.copy(), parse_svmlight("\n".join(data_lines), str(path)).matrix


def read_libsvm_model(path: Path) -> LibsvmModel:
    lines = read_lines(path)
    header = _Header(path, lines)
    svm_type = header.read_choice("svm_type", SVM_TYPES)
    kernel = _read_kernel(header)
    is_classifier = svm_type in CLASSIFICATION_TYPES
    min_class_count, max_class_count = (1, MAX_CLASSES) if is_classifier else (2, 2)
    class_count = header.read_integer("nr_class", min_class_count, max_class_count)
    vector_count = header.read_integer("total_sv", 0, INT32_MAX if class_count > 1 else 0)
    pair_count = OneVsOneLayout(class_count).pair_count

    labels = np.empty(0, np.intp)
    class_counts = np.array([vector_count])
    if is_classifier:
        labels = header.read_integers("label", class_count, -INT32_MAX - 1, INT32_MAX)
        header.check_condition(len(set(labels)) == class_count, "label", "name each class once")
        class_counts = header.read_integers("nr_sv", class_count, 0, vector_count)
        header.check_condition(class_counts.sum() == vector_count, "nr_sv", f"add up to total_sv, {vector_count}")
    calibration = _read_calibration(header, svm_type, pair_count)
    rho = header.read_numbers("rho", pair_count)

    vector_lines = lines[header.line_count :]
    if len(vector_lines) != vector_count:
        problem = "is truncated" if len(vector_lines) < vector_count else "has extra lines"
        raise ValueError(
            f"{path} {problem}: it has {len(vector_lines)} support vectors, but total_sv is {vector_count}. "
            f"{_RESTORE_ADVICE}"
        )
    coef, vectors = _parse_support_vectors(vector_lines, class_count - 1, path)
    if isinstance(kernel, Precomputed):
        invalid_mask = find_invalid_integers(get_serial_numbers(vectors), 1, MAX_FEATURE_INDEX)
        if invalid_mask.any():
            location = vector_lines[invalid_mask.argmax()].location
            raise ValueError(f"{location}: a serial number such as 0:1 is required. {_RESTORE_ADVICE}")
    return LibsvmModel(
        svm_type=svm_type,
        kernel=kernel,
        labels=labels,
        class_counts=class_counts,
        coef=coef,
        rho=rho,
        vectors=vectors,
        calibration=calibration,
    )
