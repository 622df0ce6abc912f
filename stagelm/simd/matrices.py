"""What several kernels need, on matrices that are small enough to stay in a core's cache."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from stagelm.simd.launch import inner
from stagelm.simd.vectors import (
    INTS,
    LANES,
    Array,
    Code,
    Matrix,
    load,
    operation,
    power_of_two,
    splat,
    store,
    where_less,
)

_TILE_ROWS = LANES // 2  # with two vectors for each, the sums take half of the CPU's registers
_ROUNDER = 1.5 * 2**23  # no float of this size has a fraction
_LN2_HIGH = 0.693359375  # so short that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH


@inner
def share(task: int, tasks: int, count: int) -> tuple[int, int]:
    """Where a task's part of `count` things starts and stops."""
    return count * task // tasks, count * (task + 1) // tasks


@inner
def scratch(rows: int, columns: int) -> Array:
    """In fp32. Its rows start on cache lines, an odd number apart, so that a column spreads over the whole cache."""
    width = ((columns + 15) // 16 | 1) * 16
    room = np.empty((rows, width + 32), np.float32)
    start = (-np.int64(room.ctypes.data) & 63) // 4
    return room[:, start : start + columns]


@inner
def copy(target: Array, row: int, source: Array, source_row: int) -> None:
    for j in range(0, target.shape[1], LANES):
        store(target, row, j, load(source, source_row, j))


@inner
def nearest(x: Any) -> Any:
    return x + _ROUNDER - _ROUNDER


@inner
def exp(x: Any) -> Any:
    """Right to fp32's last bits. It is 0 below -60, which keeps slow denormal numbers out of the matmuls."""
    bounded = where_less(80, x, 80, x)
    n = nearest(bounded * (1 / math.log(2)))
    r = bounded - n * _LN2_HIGH - n * _LN2_LOW
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return where_less(x, -60, splat(0), series * power_of_two(n))


@inner
def multiply(c: Array, a: Array, b: Array, adds: int) -> None:
    """`c = a @ b`, or `c += a @ b`. Only `a` may be transposed, and it is in fp32."""
    wide = c.shape[1] - c.shape[1] % (2 * LANES)
    for i in range(0, c.shape[0], _TILE_ROWS):
        for j in range(0, wide, 2 * LANES):
            _wide_tile(c, a, b, i, j, adds)
        for j in range(wide, c.shape[1], LANES):
            _narrow_tile(c, a, b, i, j, adds)


def _tile(vectors: int) -> Any:
    @operation(types.void, "matrix", "matrix", "matrix", "index", "index", "index", is_apart=True)
    def emit(code: Code, c: Matrix, a: Matrix, b: Matrix, i: Any, j: Any, adds: Any) -> None:
        builder, index = code.builder, i.type
        mask = code.lanes_within(builder.sub(c.columns, j)) if vectors == 1 else None
        last = builder.sub(c.rows, index(1))  # a tile that reaches past it repeats it
        rows = [builder.add(i, index(row)) for row in range(_TILE_ROWS)]
        rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
        columns = [builder.add(j, index(LANES * vector)) for vector in range(vectors)]
        zero = code.vector(index(0), types.intp)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in columns] for _ in rows]
        places = [(c.at(row, at), sums[r][v]) for r, row in enumerate(rows) for v, at in enumerate(columns)]
        with builder.if_then(builder.icmp_signed("!=", adds, index(0))):
            for pointer, total in places:
                builder.store(code.read(pointer, c.dtype, mask), total)
        with cgutils.for_range(builder, a.columns) as loop:
            b_vectors = [code.read(b.at(loop.index, column), b.dtype, mask) for column in columns]
            for row, row_sums in zip(rows, sums, strict=True):
                a_value = code.spread(builder.load(a.at(row, loop.index, is_dense=False)))
                for vector, total in zip(b_vectors, row_sums, strict=True):
                    builder.store(code.multiply_add(a_value, vector, builder.load(total)), total)
        for pointer, total in places:
            code.write(pointer, c.dtype, builder.load(total), mask)

    return emit


_narrow_tile, _wide_tile = _tile(1), _tile(2)


@inner
def transpose(target: Array, source: Array) -> None:
    """Both are in fp32."""
    rows, columns = source.shape[0] // LANES * LANES, source.shape[1] // LANES * LANES
    for i in range(0, rows, LANES):
        for j in range(0, columns, LANES):
            _transpose_square(target, source, i, j)
    for i in range(len(source)):
        for j in range(columns if i < rows else 0, source.shape[1]):
            target[j, i] = source[i, j]


@operation(types.void, "matrix", "matrix", "index", "index")
def _transpose_square(code: Code, target: Matrix, source: Matrix, i: Any, j: Any) -> None:
    """Interleaving the upper rows with the lower ones, once for each bit of an index, swaps rows and columns."""
    builder, half = code.builder, LANES // 2
    halves = [INTS([first + lane // 2 + LANES * (lane % 2) for lane in range(LANES)]) for first in (0, half)]
    rows = [code.read(source.at(builder.add(i, i.type(row)), j), source.dtype) for row in range(LANES)]
    for _ in range(half.bit_length()):
        rows = [builder.shuffle_vector(rows[row], rows[row + half], lanes) for row in range(half) for lanes in halves]
    for row, value in enumerate(rows):
        code.write(target.at(builder.add(j, j.type(row)), i), target.dtype, value)
