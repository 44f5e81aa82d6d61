"""A builder for ONNX graphs, in which nodes are written as arithmetic on tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from gramfit.utils.typing import Array

_OPSET_VERSIONS = {"": 17, "ai.onnx.ml": 2}
_IR_VERSION = 8
_MAX_CONSTANT_BYTES = 2**31 - 2**26  # a protocol buffer is limited to 2 GB


def check_model_size(value_count: float) -> None:
    """Raise ValueError if `value_count` float64 constants do not fit in an ONNX file."""
    if 8 * value_count > _MAX_CONSTANT_BYTES:
        raise ValueError(
            f"In ONNX format this model needs at least {8 * value_count / 1e9:.1f} GB, and a file is limited to 2 GB. "
            "Use fewer features or classes, a linear kernel, or gramfit.save."
        )


def _is_scalar_equal(operand: Any, value: float) -> bool:
    return isinstance(operand, float) and operand == value


@dataclass(frozen=True, eq=False)
class Tensor:
    """A named value in a graph. Operands that are numbers or arrays become constants."""

    graph: Graph
    name: str

    __array_ufunc__ = None  # an array on the left of an operator defers to this class

    def apply_operator(self, operator: str, *operands: Any, **attributes: Any) -> Tensor:
        """Return the output of the ONNX `operator`, with this tensor as its first input."""
        return self.graph.add_node(operator, self, *operands, **attributes)

    def __add__(self, other: Any) -> Tensor:
        return self if _is_scalar_equal(other, 0.0) else self.apply_operator("Add", other)

    def __sub__(self, other: Any) -> Tensor:
        return self if _is_scalar_equal(other, 0.0) else self.apply_operator("Sub", other)

    def __mul__(self, other: Any) -> Tensor:
        return self if _is_scalar_equal(other, 1.0) else self.apply_operator("Mul", other)

    def __truediv__(self, other: Any) -> Tensor:
        return self.apply_operator("Div", other)

    def __matmul__(self, other: Any) -> Tensor:
        return self.apply_operator("MatMul", other)

    def __neg__(self) -> Tensor:
        return self.apply_operator("Neg")

    def __abs__(self) -> Tensor:
        return self.apply_operator("Abs")

    __radd__ = __add__
    __rmul__ = __mul__

    # These methods follow NumPy's functions of the same names.

    def sum(self, axis: int, *, keepdims: bool = True) -> Tensor:
        return self.apply_operator("ReduceSum", [axis], keepdims=int(keepdims))

    def take(self, indices: Any, axis: int = 1) -> Tensor:
        return self.apply_operator("Gather", indices, axis=axis)

    def expand_dims(self, axis: int) -> Tensor:
        return self.apply_operator("Unsqueeze", [axis])

    def transpose(self, *axes: int) -> Tensor:
        return self.apply_operator("Transpose", perm=axes)

    def where(self, if_true: Any, if_false: Any) -> Tensor:
        return self.apply_operator("Where", if_true, if_false)

    def cast_to_float(self) -> Tensor:
        return self.apply_operator("Cast", to=TensorProto.DOUBLE)


class Output(NamedTuple):
    tensor: Tensor
    column_count: int | None = None  # None for one value per row
    dtype: Any = np.float64


def _create_value_info(name: str, dtype: Any, shape: Sequence[Any] | None, description: str = "") -> Any:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape, description)


def _get_shape(column_count: int | None) -> list[str | int]:
    return ["rows", column_count] if column_count else ["rows"]


class Graph:
    """The main graph, or the body of a loop inside `parent`."""

    def __init__(self, parent: Graph | None = None) -> None:
        self._root: Graph = self if parent is None else parent._root
        self._nodes: list[Any] = []
        self._inputs: list[Any] = []
        self._constants: list[Any] = []
        self._constant_value_count = 0
        self._tensor_ids = itertools.count()

    def _create_tensor(self) -> Tensor:
        return Tensor(self, f"gramfit/{next(self._root._tensor_ids)}")

    def add_input(self, name: str, dtype: Any, column_count: int | None, description: str) -> Tensor:
        self._inputs.append(_create_value_info(name, dtype, _get_shape(column_count), description))
        return Tensor(self, name)

    def add_constant(self, values: Any) -> Tensor:
        root = self._root
        array = np.asarray(values)
        root._constant_value_count += array.size
        check_model_size(root._constant_value_count)
        tensor = root._create_tensor()
        root._constants.append(numpy_helper.from_array(array, tensor.name))
        return tensor

    def add_node(self, operator: str, *operands: Any, **attributes: Any) -> Tensor:
        """Add a node and return its output. It goes into a loop body only if one of its operands is there."""
        inputs = [operand if isinstance(operand, Tensor) else self.add_constant(operand) for operand in operands]
        graph = next((tensor.graph for tensor in inputs if tensor.graph is not self._root), self._root)
        output = graph._create_tensor()
        graph._nodes.append(helper.make_node(operator, [tensor.name for tensor in inputs], [output.name], **attributes))
        return output

    def add_scan(self, update_state: Callable[..., Tensor], initial_state: Tensor, *sequences: Array) -> Tensor:
        """Add a loop `state = update_state(state, *items)` over the first axis of `sequences`, which bounds memory."""
        body = Graph(self)
        constants = [self.add_constant(sequence) for sequence in sequences]
        dtypes = [np.float64, *(sequence.dtype for sequence in sequences)]
        arguments = [body._create_tensor() for _ in dtypes]
        inputs = [_create_value_info(tensor.name, dtype, None) for tensor, dtype in zip(arguments, dtypes, strict=True)]
        outputs = [_create_value_info(update_state(*arguments).name, np.float64, None)]
        body_graph = helper.make_graph(body._nodes, "step", inputs, outputs)
        return self.add_node("Scan", initial_state, *constants, body=body_graph, num_scan_inputs=len(sequences))

    def serialize_model(self, outputs: dict[str, Output], graph_name: str) -> bytes:
        """Return the contents of the ONNX file. An output that is named like an input gets a trailing underscore."""
        input_names = {value_info.name for value_info in self._inputs}
        output_infos = []
        for name, output in outputs.items():
            while name in input_names:
                name += "_"
            self._nodes.append(helper.make_node("Identity", [output.tensor.name], [name]))
            output_infos.append(_create_value_info(name, output.dtype, _get_shape(output.column_count)))
        graph = helper.make_graph(self._nodes, graph_name, self._inputs, output_infos, self._constants)
        domains = sorted({node.domain for node in self._nodes})
        opsets = [helper.make_opsetid(domain, _OPSET_VERSIONS[domain]) for domain in domains]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="gramfit")
        return bytes(model.SerializeToString())
