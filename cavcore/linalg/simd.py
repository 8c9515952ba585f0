"""A SIMD vector as a numba type, with loads, stores, reductions and lane-wise arithmetic.

numba vectorises long loops, but it cannot keep a tile of sums in registers, and on the short loops
of a narrow layer its checks and remainder loops cost more than the work. These intrinsics check no
bounds and need C-contiguous arrays. An `index` is an integer or a tuple of integers.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from cavcore.linalg._compat import VOID_POINTER, get_cpu_features, get_item_pointer, unpack_tuple
from cavcore.linalg.jit import jit_helper

_REGISTER_BITS = 512 if "+avx512f" in get_cpu_features() else 256
LANES = _REGISTER_BITS // 64  # float64 values in a register
_FASTMATH_FLAGS = ("contract", "nsz")
_PREFETCH_ARGUMENTS = (0, 2, 1)  # for reading, into the L2 cache, as data
_INT32 = ir.IntType(32)


class _VectorType(types.Type):
    def __init__(self, dtype: types.Float, lane_count: int) -> None:
        self.dtype, self.lane_count = dtype, lane_count
        super().__init__(f"SimdVector({dtype}, {lane_count})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lane_count))


@jit_helper
def count_lanes(array: Any) -> int:
    """Return the number of elements of `array` that fit in a register."""
    return int(_REGISTER_BITS // 8 // array.itemsize)


def _get_vector_type(array_type: types.Array) -> _VectorType:
    return _VectorType(array_type.dtype, _REGISTER_BITS // array_type.dtype.bitwidth)


def _emit_pointer(
    context: Any, builder: Any, arg_types: Any, args: Any, vector_type: _VectorType
) -> Any:
    """Emit a pointer to the vector at `array[index]`, where `args` starts with those two."""
    array_type, index_type = arg_types[:2]
    if array_type.layout != "C":
        raise TypeError(f"A SIMD load or store needs a C-contiguous array, not {array_type}.")
    array = context.make_array(array_type)(context, builder, args[0])
    if isinstance(index_type, types.BaseTuple):
        typed_indices = list(zip(unpack_tuple(builder, args[1]), index_type, strict=True))
    else:
        typed_indices = [(args[1], index_type)]
    indices = [context.cast(builder, *typed_index, types.intp) for typed_index in typed_indices]
    pointer = get_item_pointer(context, builder, array_type, array, indices)
    return builder.bitcast(pointer, context.get_value_type(vector_type).as_pointer())


def _emit_cast(
    context: Any, builder: Any, value: Any, value_type: Any, vector_type: _VectorType
) -> Any:
    """Emit a vector's conversion to the precision of `vector_type`, or a scalar's broadcast."""
    llvm_type = context.get_value_type(vector_type)
    if value_type == vector_type:
        return value
    if isinstance(value_type, _VectorType):
        is_widening = value_type.dtype.bitwidth < vector_type.dtype.bitwidth
        return (builder.fpext if is_widening else builder.fptrunc)(value, llvm_type)
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    vector = builder.insert_element(llvm_type(None), scalar, _INT32(0))
    zero_mask = ir.VectorType(_INT32, vector_type.lane_count)(None)
    return builder.shuffle_vector(vector, vector, zero_mask)


@intrinsic
def load(_typing_context: Any, array: Any, index: Any) -> Any:
    """Load one register of `array`, starting at `index`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _emit_pointer(context, builder, signature.args, args, signature.return_type)
        return builder.load(pointer, align=4)

    return _get_vector_type(array)(array, index), generate_code


@intrinsic
def load_like(_typing_context: Any, like: Any, array: Any, index: Any) -> Any:
    """Load one register in the precision of the array `like` from `array`, starting at `index`."""
    result_type = _get_vector_type(like)
    stored_type = _VectorType(array.dtype, result_type.lane_count)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _emit_pointer(context, builder, signature.args[1:], args[1:], stored_type)
        value = builder.load(pointer, align=4)
        return _emit_cast(context, builder, value, stored_type, result_type)

    return result_type(like, array, index), generate_code


@intrinsic
def prefetch(_typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetch `array[index]`, because the hardware cannot predict a jump to another row."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _emit_pointer(context, builder, signature.args, args, _get_vector_type(array))
        function_type = ir.FunctionType(ir.VoidType(), [VOID_POINTER, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [VOID_POINTER], function_type)
        address = builder.bitcast(pointer, VOID_POINTER)
        builder.call(function, [address, *map(_INT32, _PREFETCH_ARGUMENTS)])

    return types.void(array, index), generate_code


def _make_store(accumulate: bool) -> Any:
    """Return an intrinsic that stores a vector at `array[index]`, or adds it to those elements."""

    @intrinsic
    def store_vector(_typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
        stored_type = _VectorType(array.dtype, vector.lane_count)

        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = _emit_pointer(context, builder, signature.args, args, stored_type)
            value = _emit_cast(context, builder, args[2], vector, stored_type)
            if accumulate:
                value = builder.fadd(builder.load(pointer, align=4), value, flags=_FASTMATH_FLAGS)
            builder.store(value, pointer, align=4)

        return types.void(array, index, vector), generate_code

    return store_vector


@intrinsic
def zeros(_typing_context: Any, like: Any) -> Any:
    """Return a vector of zeros in the precision of the array `like`."""
    vector_type = _get_vector_type(like)
    return vector_type(like), lambda context, *_: context.get_value_type(vector_type)(None)


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _make_emitter(instruction: str) -> Callable[..., Any]:
    return lambda builder, *operands: getattr(builder, instruction)(
        *operands, flags=_FASTMATH_FLAGS
    )


def _make_reduction(emit_operation: Callable[..., Any]) -> Any:
    """Return an intrinsic that reduces a vector to a scalar by combining its halves repeatedly."""

    @intrinsic
    def reduce_lanes(_typing_context: Any, vector: Any) -> Any:
        def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            value, half = args[0], vector.lane_count
            while half := half // 2:
                mask_type = ir.VectorType(_INT32, half)
                lower = builder.shuffle_vector(value, value, mask_type([*range(half)]))
                upper = builder.shuffle_vector(value, value, mask_type([*range(half, 2 * half)]))
                value = emit_operation(builder, lower, upper)
            return builder.extract_element(value, _INT32(0))

        return vector.dtype(vector), generate_code

    return reduce_lanes


def _define_lanewise(emit_operation: Callable[..., Any], *operators: Callable[..., Any]) -> Any:
    """Return an intrinsic of a vector and a vector or scalar, and overload `operators` with it."""

    @intrinsic
    def apply_lanewise(_typing_context: Any, left: Any, right: Any) -> Any:
        vector_type = left if isinstance(left, _VectorType) else right

        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            typed_args = zip(args, signature.args, strict=True)
            operands = [_emit_cast(context, builder, *arg, vector_type) for arg in typed_args]
            return emit_operation(builder, *operands)

        return vector_type(left, right), generate_code

    def select_overload(left, right):  # type: ignore[no-untyped-def]  # numba compares signatures
        if isinstance(left, _VectorType) or isinstance(right, _VectorType):
            return lambda left, right: apply_lanewise(left, right)
        return None

    for function in operators:
        overload(function)(select_overload)
    return apply_lanewise


store, add_to = _make_store(accumulate=False), _make_store(accumulate=True)
reduce_sum, reduce_max = _make_reduction(_make_emitter("fadd")), _make_reduction(_emit_maximum)
maximum = _define_lanewise(_emit_maximum)
_define_lanewise(_make_emitter("fadd"), operator.add, operator.iadd)
_define_lanewise(_make_emitter("fsub"), operator.sub, operator.isub)
_define_lanewise(_make_emitter("fmul"), operator.mul)
_define_lanewise(_make_emitter("fdiv"), operator.truediv)
