"""`SimdVector`: a Numba value that fills several vector registers, with arithmetic and exp2.

Numba's own vectorizer neither keeps an accumulator in registers across an inner loop nor has a vector exp.
LLVM splits a `SimdVector` into the registers that the CPU has. Only compiled code can call the intrinsics.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.polynomial import Chebyshev, Polynomial

from gramfit.utils.typing import FloatType


def _get_register_bytes() -> int:
    features = numba.config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    return 64 if "+avx512f" in features else 32


# Eight registers: two multiply-add units with a latency of four cycles need eight independent sums.
VECTOR_BYTES = 8 * _get_register_bytes()
# `compute_exp2` clamps its argument to these. Subnormal products are slow, so they leave room for a small coefficient.
MIN_FLOAT32_EXPONENT = -64.0
_MIN_FLOAT64_EXPONENT = -700.0
_FMA_FLAGS = ("contract",)


def get_padded_count(count: int, dtype: FloatType) -> int:
    """Round `count` up to a multiple of the number of lanes in a vector of `dtype`."""
    lane_count = VECTOR_BYTES // dtype().itemsize
    return -(-count // lane_count) * lane_count


class SimdVector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lane_count = VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"SimdVector({dtype} x {self.lane_count})")


class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lane_count))


register_model(SimdVector)(_SimdVectorModel)


def define_intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's `intrinsic` decorator, with a type that callers can use."""
    return cast(Callable[..., Any], intrinsic(definition))


def _broadcast_scalar(builder: Any, scalar: Any, lane_count: int) -> Any:
    undefined = ir.Constant(ir.VectorType(scalar.type, lane_count), ir.Undefined)
    first_lane = builder.insert_element(undefined, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first_lane, undefined, ir.Constant(ir.VectorType(ir.IntType(32), lane_count), None))


def _convert_to_vector(context: Any, builder: Any, value: Any, value_type: Any, vector_type: SimdVector) -> Any:
    if isinstance(value_type, SimdVector):
        return value
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    return _broadcast_scalar(builder, scalar, vector_type.lane_count)


def _define_operator(python_operator: Any, instruction: str) -> None:
    """Define a binary operator between two vectors, or a vector and a scalar."""

    def infer_result_type(left: Any, right: Any) -> SimdVector | None:
        return next((operand for operand in (left, right) if isinstance(operand, SimdVector)), None)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = [
            _convert_to_vector(context, builder, value, value_type, signature.return_type)
            for value, value_type in zip(arguments, signature.args, strict=True)
        ]
        return getattr(builder, instruction)(*operands, flags=_FMA_FLAGS)

    type_callable(python_operator)(lambda context: infer_result_type)
    for operand_types in (SimdVector, SimdVector), (SimdVector, types.Number), (types.Number, SimdVector):
        lower_builtin(python_operator, *operand_types)(generate_code)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _get_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector_type = context.get_value_type(SimdVector(array_type.dtype))
    return builder.bitcast(builder.gep(data, [offset]), vector_type.as_pointer())


@define_intrinsic
def load_vector(typing_context: Any, array: Any, offset: Any) -> Any:
    """Return the vector that begins `offset` elements into an array's memory. Bounds are not checked."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, array, *arguments), align=4)

    return SimdVector(array.dtype)(array, types.intp), generate_code


@define_intrinsic
def store_vector(typing_context: Any, array: Any, offset: Any, value: Any) -> Any:
    """Write a vector, or one scalar in every lane, where `load_vector` would read it."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array_value, offset_value, stored_value = arguments
        vector = _convert_to_vector(context, builder, stored_value, value, SimdVector(array.dtype))
        builder.store(vector, _get_vector_pointer(context, builder, array, array_value, offset_value), align=4)

    return types.void(array, types.intp, value), generate_code


@define_intrinsic
def create_zero_vector(typing_context: Any, like: Any) -> Any:
    """Return a zero vector with the dtype of an array or of another vector."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return ir.Constant(context.get_value_type(signature.return_type), None)

    return SimdVector(like.dtype)(like), generate_code


@define_intrinsic
def compute_abs(typing_context: Any, vector: Any) -> Any:
    """Return the absolute value of each lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (value,) = arguments
        bit_width = vector.dtype.bitwidth
        integer_type = ir.IntType(bit_width)
        bits = builder.bitcast(value, ir.VectorType(integer_type, vector.lane_count))
        magnitude_mask = _broadcast_scalar(builder, integer_type(2 ** (bit_width - 1) - 1), vector.lane_count)
        return builder.bitcast(builder.and_(bits, magnitude_mask), value.type)

    return vector(vector), generate_code


def _compute_exp2_coefficients(degree: int) -> list[float]:
    """Return, highest first, the coefficients of 2^f = 1 + f·p(f) on |f| ≤ 1/2, with p nearly minimax."""
    # Truncating the Chebyshev form of a long Taylor series loses no digits, whereas a fit would.
    taylor = Polynomial(np.cumprod(np.log(2) / np.arange(1, 20)))
    truncated = taylor.convert(kind=Chebyshev, domain=[-0.5, 0.5]).truncate(degree)
    return [*truncated.convert(kind=Polynomial).coef[::-1], 1.0]


@define_intrinsic
def compute_exp2(typing_context: Any, exponent: Any, max_exponent: Any) -> Any:
    """Return 2^min(exponent, max_exponent), to about two ULPs. It never underflows to a subnormal."""
    is_float32 = exponent.dtype.bitwidth == 32
    mantissa_bits = 23 if is_float32 else 52
    min_exponent = MIN_FLOAT32_EXPONENT if is_float32 else _MIN_FLOAT64_EXPONENT
    degree = 6 if is_float32 else 11

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def broadcast_constant(number: float) -> Any:
            return _broadcast_scalar(builder, context.get_constant(exponent.dtype, number), exponent.lane_count)

        x, upper_limit = arguments
        lower_limit = broadcast_constant(min_exponent)
        upper_limit = _convert_to_vector(context, builder, upper_limit, max_exponent, exponent)
        x = builder.select(builder.fcmp_ordered(">", x, lower_limit), x, lower_limit)
        x = builder.select(builder.fcmp_ordered("<", x, upper_limit), x, upper_limit)
        # Adding 1.5·2^mantissa_bits rounds x to an integer k, and leaves k in the low bits.
        rounding_constant = broadcast_constant(1.5 * 2.0**mantissa_bits)
        shifted = builder.fadd(x, rounding_constant)
        fraction = builder.fsub(x, builder.fsub(shifted, rounding_constant))
        series, *coefficients = map(broadcast_constant, _compute_exp2_coefficients(degree))
        for coefficient in coefficients:
            series = builder.fadd(builder.fmul(series, fraction, flags=_FMA_FLAGS), coefficient, flags=_FMA_FLAGS)
        integer_type = ir.IntType(exponent.dtype.bitwidth)
        bits_type = ir.VectorType(integer_type, exponent.lane_count)
        shift = _broadcast_scalar(builder, integer_type(mantissa_bits), exponent.lane_count)
        exponent_bits = builder.shl(builder.bitcast(shifted, bits_type), shift)
        return builder.bitcast(builder.add(builder.bitcast(series, bits_type), exponent_bits), x.type)

    return exponent(exponent, max_exponent), generate_code
