"""A register of fp32 values as a Numba type, with + - * / and a few functions. LLVM maps it to any CPU.

Numba's own vectoriser knows neither bf16 nor `exp`, and gives up on short rows.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.extending import lower_builtin, models, register_model, type_callable

Array = Any  # a tensor as a kernel sees it: a NumPy array, in which bf16 is uint16 and float16 is int16
ACTIVATION_TYPES = (torch.float32, torch.bfloat16)  # that kernels take

_FLAGS = (config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(",")
FEATURES = {flag[1:] for flag in _FLAGS if flag.startswith("+")}  # the instructions that kernels may use
LANES = 16 if "avx512f" in FEATURES else 8
HADAMARD_BLOCK = 64
UNSIGNED_ZERO = 128  # is added to what is written in uint8

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
FLOATS, INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)
BF16, _FLOAT16, _FUSED = types.uint16, types.int16, ("contract",)


class _Vector(types.Type):
    pass


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, FLOATS)


VECTOR = _Vector("Vector")


class Code:
    """Emits the instructions of one operation."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder

    def call(self, name: str, result: Any, *values: Any, flags: tuple[str, ...] = ()) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}")
        return self.builder.call(function, values, fastmath=flags)

    def spread(self, value: Any) -> Any:
        """The same number in each lane."""
        first = self.builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _INT(0))
        return self.builder.shuffle_vector(first, first, INTS(None))

    def vector(self, value: Any, kind: Any) -> Any:
        return value if kind == VECTOR else self.spread(self.context.cast(self.builder, value, kind, types.float32))

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self.builder.fadd(self.builder.fmul(a, b, flags=_FUSED), c, flags=_FUSED)

    def total(self, value: Any) -> Any:
        return self.call(f"vector.reduce.fadd.v{LANES}f32", _FLOAT, _FLOAT(-0.0), value, flags=("reassoc",))

    def prefetch(self, pointer: Any) -> None:
        """For reading. Any address will do."""
        address = self.builder.bitcast(pointer, cgutils.voidptr_t)
        self.call("prefetch.p0", ir.VoidType(), address, _INT(0), _INT(2), _INT(1))

    def lanes_within(self, count: Any) -> Any:
        return self.builder.icmp_signed("<", INTS(list(range(LANES))), self.spread(self.builder.trunc(count, _INT)))

    def read(self, pointer: Any, dtype: Any, mask: Any = None) -> Any:
        return self.widened(self.read_raw(pointer, dtype, mask), dtype)

    def read_raw(self, pointer: Any, dtype: Any, mask: Any = None) -> Any:
        kind = ir.VectorType(self.context.get_data_type(dtype), LANES)
        pointer = self.builder.bitcast(pointer, kind.as_pointer())
        if mask is None:
            return self.builder.load(pointer, align=1)
        return self.call(f"masked.load.{_suffix(dtype)}.p0", kind, pointer, _INT(1), mask, kind(None))

    def write(self, pointer: Any, dtype: Any, value: Any, mask: Any = None) -> None:
        value = self.narrowed(value, dtype)
        pointer = self.builder.bitcast(pointer, value.type.as_pointer())
        if mask is None:
            self.builder.store(value, pointer, align=1)
        else:
            self.call(f"masked.store.{_suffix(dtype)}.p0", ir.VoidType(), value, pointer, _INT(1), mask)

    def widened(self, raw: Any, dtype: Any) -> Any:
        builder = self.builder
        if dtype == BF16:
            return builder.bitcast(builder.shl(builder.zext(raw, INTS), INTS(16)), FLOATS)
        if dtype == _FLOAT16:
            return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
        return raw if dtype == types.float32 else builder.sitofp(raw, FLOATS)

    def narrowed(self, value: Any, dtype: Any) -> Any:
        """Rounds to the nearest, and ties to the even. float16 is only ever read, and uint8 written."""
        builder, kind = self.builder, ir.VectorType(self.context.get_data_type(dtype), LANES)
        if dtype == types.uint8:
            return builder.trunc(self.integer_bits(value, UNSIGNED_ZERO), kind)
        if dtype != BF16:
            return value if dtype == types.float32 else builder.trunc(self.integer_bits(value), kind)
        if "avx512bf16" in FEATURES:
            return self.call("x86.avx512bf16.cvtneps2bf16.512", kind, value)
        bits = builder.bitcast(value, INTS)
        half = builder.add(builder.and_(builder.lshr(bits, INTS(16)), INTS(1)), INTS(0x7FFF))
        return builder.trunc(builder.lshr(builder.add(bits, half), INTS(16)), kind)

    def integer_bits(self, value: Any, added: int = 0) -> Any:
        """After this sum, the lowest bits of a float are the nearest integer."""
        return self.builder.bitcast(self.builder.fadd(value, FLOATS(1.5 * 2**23 + added)), INTS)


class Matrix:
    """A two-dimensional array, while code is emitted."""

    def __init__(self, code: Code, value: Any, kind: Any) -> None:
        array = code.context.make_array(kind)(code.context, code.builder, value)
        self._builder, self._data, self.dtype = code.builder, array.data, kind.dtype
        self.rows, self.columns = cgutils.unpack_tuple(code.builder, array.shape)
        self._strides = cgutils.unpack_tuple(code.builder, array.strides)

    def at(self, row: Any, column: Any, is_dense: bool = True) -> Any:
        """`is_dense` says that the elements of a row lie side by side."""
        builder = self._builder
        step = column.type(self.dtype.bitwidth // 8) if is_dense else self._strides[1]
        offset = builder.add(builder.mul(row, self._strides[0]), builder.mul(column, step))
        return builder.bitcast(builder.gep(builder.bitcast(self._data, cgutils.voidptr_t), [offset]), self._data.type)


def _suffix(dtype: Any) -> str:
    return f"v{LANES}{'f' if dtype == types.float32 else 'i'}{dtype.bitwidth}"


def operation(result: Any, *kinds: str, is_apart: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Make a function for kernels out of one that emits code. Each argument is a matrix, an index or a vector.

    One that `is_apart` returns nothing, and is never inlined, so that it has all registers to itself.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            code = Code(context, builder)
            convert = {
                "matrix": lambda value, kind: Matrix(code, value, kind),
                "index": lambda value, kind: context.cast(builder, value, kind, types.intp),
                "vector": code.vector,
            }
            given = zip(kinds, values, signature.args, strict=True)
            return emit(code, *(convert[name](value, kind) for name, value, kind in given))

        def generate_apart(context: Any, builder: Any, signature: Any, values: Any) -> None:
            kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
            function = ir.Function(builder.module, kind, builder.module.get_unique_name(emit.__name__))
            function.linkage = "internal"
            function.attributes.add("noinline")
            within = ir.IRBuilder(function.append_basic_block())
            generate(context, within, signature, function.args)
            within.ret_void()
            builder.call(function, values)

        def function() -> None:
            """Numba knows an operation by a function of its own."""

        def typer(a: Any, b: Any = 0, c: Any = 0, d: Any = 0, e: Any = 0, f: Any = 0) -> Any:
            return result

        type_callable(function)(lambda _: typer)
        lower_builtin(function, types.VarArg(types.Any))(generate_apart if is_apart else generate)
        return function

    return decorate


def _load(code: Code, x: Matrix, row: Any, column: Any, filler: Any = None) -> Any:
    builder, left = code.builder, code.builder.sub(x.columns, column)
    result = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES)), likely=True) as (whole, end):
        with whole:
            builder.store(code.read(x.at(row, column), x.dtype), result)
        with end:
            mask = code.lanes_within(left)
            value = code.read(x.at(row, column), x.dtype, mask)
            builder.store(builder.select(mask, value, filler) if filler else value, result)
    return builder.load(result)


# `load(x, row, column)` gives 0 past the end of the row, and `load_or(x, row, column, filler)` the filler.
load = operation(VECTOR, "matrix", "index", "index")(_load)
load_or = operation(VECTOR, "matrix", "index", "index", "vector")(_load)


@operation(types.void, "matrix", "index", "index", "vector")
def store(code: Code, x: Matrix, row: Any, column: Any, value: Any) -> None:
    """Nothing is written past the end of the row."""
    builder, left = code.builder, code.builder.sub(x.columns, column)
    with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES)), likely=True) as (whole, end):
        with whole:
            code.write(x.at(row, column), x.dtype, value)
        with end:
            code.write(x.at(row, column), x.dtype, value, code.lanes_within(left))


@operation(VECTOR, "vector")
def splat(code: Code, value: Any) -> Any:
    return value


@operation(VECTOR, "vector", "vector", "vector", "vector")
def where_less(code: Code, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return code.builder.select(code.builder.fcmp_ordered("<", a, b), then, otherwise)


@operation(VECTOR, "vector", "vector")
def maximum(code: Code, a: Any, b: Any) -> Any:
    return code.builder.select(code.builder.fcmp_ordered(">", a, b), a, b)


@operation(VECTOR, "vector", "vector")
def larger_size(code: Code, size: Any, value: Any) -> Any:
    """Of a size so far and a value of either sign. As an integer, NaN is the largest of all."""
    builder = code.builder
    size, bits = builder.bitcast(size, INTS), builder.and_(builder.bitcast(value, INTS), INTS(0x7FFFFFFF))
    return builder.bitcast(code.call(f"umax.v{LANES}i32", INTS, size, bits), FLOATS)


@operation(types.boolean, "vector")
def is_zero(code: Code, value: Any) -> Any:
    """In all lanes. So is NaN."""
    builder, bits = code.builder, ir.IntType(LANES)
    return builder.icmp_unsigned("==", builder.bitcast(builder.fcmp_ordered("!=", value, FLOATS(None)), bits), bits(0))


@operation(types.float32, "vector")
def total(code: Code, value: Any) -> Any:
    return code.total(value)


@operation(types.float32, "vector")
def largest(code: Code, value: Any) -> Any:
    return code.call(f"vector.reduce.fmax.v{LANES}f32", _FLOAT, value)


@operation(VECTOR, "vector")
def power_of_two(code: Code, exponent: Any) -> Any:
    biased = code.builder.add(code.integer_bits(exponent), INTS(127))
    return code.builder.bitcast(code.builder.shl(biased, INTS(23)), FLOATS)


@operation(types.void, "matrix", "index")
def hadamard(code: Code, x: Matrix, row: Any) -> None:
    """Rotate each whole block of an fp32 row, in place. A second rotation undoes the first."""
    builder, lanes = code.builder, range(HADAMARD_BLOCK)
    floats, ints, size = ir.VectorType(_FLOAT, len(lanes)), ir.VectorType(_INT, len(lanes)), row.type(len(lanes))
    with cgutils.for_range(builder, builder.sdiv(x.columns, size)) as loop:
        pointer = builder.bitcast(x.at(row, builder.mul(loop.index, size)), floats.as_pointer())
        block = builder.fmul(builder.load(pointer, align=1), floats(len(lanes) ** -0.5))
        for distance in (1 << bit for bit in range(len(lanes).bit_length() - 1)):
            partners = builder.shuffle_vector(block, block, ints([lane ^ distance for lane in lanes]))
            signs = floats([-1.0 if lane & distance else 1.0 for lane in lanes])
            block = code.multiply_add(block, signs, partners)
        builder.store(block, pointer, align=1)


def _define(symbols: tuple[Any, ...], instruction: str) -> None:
    """Between two vectors, or a vector and a number."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b = map(Code(context, builder).vector, values, signature.args)
        return getattr(builder, instruction)(a, b, flags=_FUSED)

    for symbol in symbols:
        type_callable(symbol)(lambda _: lambda a, b: VECTOR if VECTOR in (a, b) else None)
        for kinds in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
            lower_builtin(symbol, *kinds)(generate)


_define((operator.add, operator.iadd), "fadd")
_define((operator.sub, operator.isub), "fsub")
_define((operator.mul, operator.imul), "fmul")
_define((operator.truediv,), "fdiv")
