"""What several kernels need, on matrices that are small enough to stay in a core's cache."""

import math
from functools import cache
from itertools import product
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from stagelm.simd.launch import inner
from stagelm.simd.vectors import (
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

_DOT_GROUP = 12  # rows that stay in the first cache; and the sums of a tile, which stay in registers
_ROUNDER = 1.5 * 2**23  # no float of this size has a fraction
_LN2_HIGH = 0.693359375  # so short that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH


@inner
def share(task: int, tasks: int, count: int) -> tuple[int, int]:
    """Where a task's part of `count` things starts and stops."""
    return count * task // tasks, count * (task + 1) // tasks


@inner
def whole_vectors(count: int) -> int:
    """Rounded up."""
    return -(-count // LANES) * LANES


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
def gather(target: Array, source: Array, rows: Array) -> Array:
    """Returns the part of `target` that it filled."""
    for i in range(len(rows)):
        copy(target, i, source, rows[i])
    return target[: len(rows), : source.shape[1]]


@inner
def clear(target: Array) -> None:
    for i in range(len(target)):
        for j in range(0, target.shape[1], LANES):
            store(target, i, j, 0)


@inner
def fetch(x: Array, part: int, parts: int) -> None:
    """Ask for a part of `x`, which may be transposed, to come into the cache."""
    rows = x if x.strides[1] == x.itemsize else x.T
    for i in range(*share(part, parts, len(rows))):
        for j in range(0, rows.shape[1], 64 // x.itemsize):
            _prefetch(rows, i, j)


@operation(types.void, "matrix", "index", "index")
def _prefetch(code: Code, x: Matrix, row: Any, column: Any) -> None:
    code.prefetch(x.at(row, column))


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
def dots(c: Array, a: Array, b: Array) -> None:
    """`c = a @ b.T`, where `b` may be of any type and come from memory. Each sum is the same in any tile."""
    for first in range(0, len(b), _DOT_GROUP):
        stop = min(first + _DOT_GROUP, len(b))
        for i in range(0, len(a), 4):
            rows = min(len(a) - i, 4)
            for j in range(first, stop, _DOT_GROUP // max(rows, 2)):
                if rows == 4:
                    _dots_of_4(c, a, b, i, j)
                elif rows == 3:
                    _dots_of_3(c, a, b, i, j)
                elif rows == 2:
                    _dots_of_2(c, a, b, i, j)
                else:
                    _dots_of_1(c, a, b, i, j)


def _dot_tile(height: int) -> Any:
    width = _DOT_GROUP // max(height, 2)

    @operation(types.void, "matrix", "matrix", "matrix", "index", "index", is_apart=True)
    def emit(code: Code, c: Matrix, a: Matrix, b: Matrix, i: Any, j: Any) -> None:
        builder, index = code.builder, i.type
        rows, columns = [builder.add(i, index(row)) for row in range(height)], up_to_last(code, j, width, b.rows)
        zero = code.vector(index(0), types.intp)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in columns] for _ in rows]

        def add(at: Any, mask: Any = None) -> None:
            """In an order that holds the fewer of the two kinds of vector in registers."""
            read = cache(lambda x, n: code.read(x.at((rows if x is a else columns)[n], at), x.dtype, mask))
            places = list(product(range(height), range(width)))
            for row, column in places if height > width else sorted(places, key=lambda place: place[1]):
                total = sums[row][column]
                builder.store(code.multiply_add(read(a, row), read(b, column), builder.load(total)), total)

        whole, ahead = builder.sdiv(b.columns, index(LANES)), builder.add(j, index(_DOT_GROUP))
        with cgutils.for_range(builder, whole) as loop:
            at = builder.mul(loop.index, index(LANES))
            add(at)
            for part in range(0, width * LANES, 512 // b.dtype.bitwidth):
                code.prefetch(b.at(ahead, builder.add(builder.mul(at, index(width)), index(part))))
        at = builder.mul(whole, index(LANES))
        with builder.if_then(builder.icmp_signed("<", at, b.columns), likely=False):
            add(at, code.lanes_within(builder.sub(b.columns, at)))
        for row, row_sums in zip(rows, sums, strict=True):
            for column, total in zip(columns, row_sums, strict=True):
                builder.store(code.total(builder.load(total)), c.at(row, column))

    return emit


_dots_of_1, _dots_of_2, _dots_of_3, _dots_of_4 = map(_dot_tile, range(1, 5))


def up_to_last(code: Code, first: Any, count: int, length: Any) -> list[Any]:
    """A tile that reaches past the last row repeats it."""
    builder, last = code.builder, code.builder.sub(length, length.type(1))
    rows = [builder.add(first, first.type(row)) for row in range(count)]
    return [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
