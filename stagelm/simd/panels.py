"""The inner loop of a large matmul, in fp32, bf16 or int8, and the layout that it needs.

A CPU multiplies by words of 32 bits: one fp32, two bf16 or four int8, whose products it sums. A panel is a part of the
right factor in which each word holds neighbours from one column. Its array says fp32, whatever the bits mean, so each
function here takes the left factor as `like`. In int8 that one is unsigned, with `UNSIGNED_ZERO` added.
"""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from stagelm.simd.launch import inner
from stagelm.simd.matrices import up_to_last
from stagelm.simd.vectors import (
    BF16,
    FEATURES,
    FLOATS,
    INTS,
    LANES,
    UNSIGNED_ZERO,
    VECTOR,
    Array,
    Code,
    Matrix,
    operation,
    store,
)

WIDTH = 64  # columns of a panel, which are one block of a rotation
HAS_VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES

_WORD = ir.IntType(32)
_PAIR_SUMS = {8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"), 16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")}


@inner
def words_in(count: int, like: Array) -> int:
    return -(-count * like.itemsize // 4)


@inner
def as_words(target: Array, source: Array, like: Array) -> Array:
    """A left factor out of `source`, which is in fp32."""
    if like.itemsize == 4:
        return source
    words = words_in(source.shape[1], like)
    for i in range(len(source)):
        for k in range(0, words, LANES):
            store(target, i, k, words_along(source, i, k, like))
    return target[: len(source), :words]


@inner
def pack(panel: Array, source: Array, like: Array) -> int:
    """Returns its number of rows. `source` may be of another type; if it is transposed, whole squares are written."""
    words = words_in(len(source), like)
    if source.strides[1] == source.itemsize:
        for k in range(words):
            for j in range(0, source.shape[1], LANES):
                store(panel, k, j, _words_down(source, k, j, like))
        return words
    columns = source.T
    for j in range(0, len(columns), LANES):
        for k in range(0, words, LANES):
            for i in range(LANES):
                store(panel, k + i, j, words_along(columns, j + i, k, like))
            _transpose_square(panel, k, j)
    return words


@operation(types.void, "matrix", "index", "index")
def _transpose_square(code: Code, x: Matrix, i: Any, j: Any) -> None:
    """Interleaving the upper rows with the lower ones, once for each bit of an index, swaps rows and columns."""
    builder, half = code.builder, LANES // 2
    halves = [INTS([first + lane // 2 + LANES * (lane % 2) for lane in range(LANES)]) for first in (0, half)]
    places = [x.at(builder.add(i, i.type(row)), j) for row in range(LANES)]
    rows = [code.read(place, x.dtype) for place in places]
    for _ in range(half.bit_length()):
        rows = [builder.shuffle_vector(rows[row], rows[row + half], lanes) for row in range(half) for lanes in halves]
    for place, row in zip(places, rows, strict=True):
        code.write(place, x.dtype, row)


def _words(is_along: bool) -> Any:
    @operation(VECTOR, "matrix", "index", "index", "matrix")
    def emit(code: Code, x: Matrix, row: Any, column: Any, like: Matrix) -> Any:
        builder, index, bits = code.builder, row.type, like.dtype.bitwidth
        first = builder.mul(column if is_along else row, index(32 // bits))
        steps = [builder.add(first, index(n * LANES if is_along else n)) for n in range(32 // bits)]
        places = [(row, step) if is_along else (step, column) for step in steps]

        def left(i: Any, j: Any) -> Any:
            return builder.select(builder.icmp_signed("<", i, x.rows), builder.sub(x.columns, j), index(0))

        def read(is_whole: bool) -> Any:
            masks = [None if is_whole else code.lanes_within(left(*place)) for place in places]
            parts = [code.read_raw(x.at(*place), x.dtype, mask) for place, mask in zip(places, masks, strict=True)]
            if x.dtype not in (like.dtype, types.int8) or bits != x.dtype.bitwidth:
                parts = [code.narrowed(code.widened(part, x.dtype), like.dtype) for part in parts]
            if is_along or bits == 32:
                return builder.bitcast(_joined(builder, parts), FLOATS)
            shifted = (builder.shl(builder.zext(part, INTS), INTS(n * bits)) for n, part in enumerate(parts))
            return builder.bitcast(reduce(builder.or_, shifted), FLOATS)

        result = cgutils.alloca_once(builder, FLOATS)
        with builder.if_else(builder.icmp_signed(">=", left(*places[-1]), index(LANES)), likely=True) as branches:
            for branch, is_whole in zip(branches, (True, False), strict=True):
                with branch:
                    builder.store(read(is_whole), result)
        return builder.load(result)

    return emit


words_along, _words_down = _words(True), _words(False)


def _joined(builder: Any, parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    halves = _joined(builder, parts[: len(parts) // 2]), _joined(builder, parts[len(parts) // 2 :])
    count = 2 * halves[0].type.count
    return builder.shuffle_vector(*halves, ir.VectorType(_WORD, count)(list(range(count))))


def _dot(code: Code, dtype: Any, a: Any, b: Any, total: Any) -> Any:
    """`total`, with the products within each word added."""
    builder = code.builder
    if dtype == types.float32:
        return code.multiply_add(a, b, total)
    a, b = builder.bitcast(a, INTS), builder.bitcast(b, INTS)
    if dtype == BF16 and "avx512bf16" in FEATURES:
        return code.call("x86.avx512bf16.dpbf16ps.512", FLOATS, total, a, b)
    if dtype == BF16:
        for half in (lambda x: builder.and_(x, INTS(-1 << 16)), lambda x: builder.shl(x, INTS(16))):
            total = code.multiply_add(builder.bitcast(half(a), FLOATS), builder.bitcast(half(b), FLOATS), total)
        return total
    total = builder.bitcast(total, INTS)
    if HAS_VNNI:
        return builder.bitcast(code.call(f"x86.avx512.vpdpbusd.{32 * LANES}", INTS, total, a, b), FLOATS)
    # These sums of two products have 16 bits, so that the signed factor must keep to 7.
    octets, shorts = ir.VectorType(ir.IntType(8), 4 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)
    first, second = _PAIR_SUMS[LANES]
    pairs = code.call(f"x86.{first}", shorts, builder.bitcast(a, octets), builder.bitcast(b, octets))
    return builder.bitcast(builder.add(total, code.call(f"x86.{second}", INTS, pairs, shorts(1))), FLOATS)


@operation(types.void, "matrix", "index", "matrix")
def append_offsets(code: Code, panel: Matrix, words: Any, like: Matrix) -> None:
    """In int8, a panel needs one more row: what each column's sum starts at, to make up for `UNSIGNED_ZERO`."""
    if like.dtype != types.uint8:
        return
    builder, index = code.builder, words.type
    columns = [index(column) for column in range(0, WIDTH, LANES)]
    sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in columns]
    with cgutils.for_range(builder, words) as loop:
        for column, total in zip(columns, sums, strict=True):
            weights = code.read(panel.at(loop.index, column), panel.dtype)
            builder.store(_dot(code, like.dtype, INTS(UNSIGNED_ZERO * 0x01010101), weights, builder.load(total)), total)
    for column, total in zip(columns, sums, strict=True):
        offset = builder.neg(builder.bitcast(builder.load(total), INTS))
        code.write(panel.at(words, column), panel.dtype, builder.bitcast(offset, FLOATS))


@inner
def multiply_panel(c: Array, a: Array, panel: Array, adds: int, like: Array) -> None:
    """`c = a @ panel`, or `c += a @ panel`. `c` has whole vectors. `a` has whole words, or is a transposed panel."""
    j = 0
    while j < c.shape[1]:
        vectors = min((c.shape[1] - j) // LANES, LANES // 4)
        if LANES == 16 and vectors == 4:
            _tiles_of_4(c, a, panel, j, adds, like)
        elif vectors > 1:
            vectors = 2
            _tiles_of_2(c, a, panel, j, adds, like)
        else:
            _tiles_of_1(c, a, panel, j, adds, like)
        j += vectors * LANES


def _tiles(vectors: int) -> Any:
    @operation(types.void, "matrix", "matrix", "matrix", "index", "index", "matrix", is_apart=True)
    def emit(code: Code, c: Matrix, a: Matrix, b: Matrix, j: Any, adds: Any, like: Matrix) -> None:
        builder, index, is_int8 = code.builder, j.type, like.dtype == types.uint8
        builder.function.attributes.add("optsize")  # unrolled, the loop would run out of registers for its addresses
        height = 8 if vectors < LANES // 4 else 4 if is_int8 and not HAS_VNNI else 6  # the sums stay in registers
        in_a_word = index(32 // a.dtype.bitwidth)
        depth = builder.sdiv(a.columns, in_a_word)
        columns = [builder.add(j, index(LANES * vector)) for vector in range(vectors)]
        with cgutils.for_range_slice(builder, index(0), c.rows, index(height)) as (i, _):
            rows = up_to_last(code, i, height, c.rows)
            starts = [code.read(b.at(depth, at), types.float32) if is_int8 else FLOATS(None) for at in columns]
            sums = [[cgutils.alloca_once_value(builder, start) for start in starts] for _ in rows]
            with cgutils.for_range(builder, depth) as loop:
                words = [code.read(b.at(loop.index, column), types.float32) for column in columns]
                for row, row_sums in zip(rows, sums, strict=True):
                    place = a.at(row, builder.mul(loop.index, in_a_word), is_dense=a.dtype != types.float32)
                    word = code.spread(builder.load(builder.bitcast(place, FLOATS.element.as_pointer()), align=1))
                    for vector, total in zip(words, row_sums, strict=True):
                        builder.store(_dot(code, like.dtype, word, vector, builder.load(total)), total)
            places = [c.at(row, column) for row in rows for column in columns]
            values = [builder.load(total) for row_sums in sums for total in row_sums]
            if is_int8:
                values = [builder.sitofp(builder.bitcast(value, INTS), FLOATS) for value in values]
            with builder.if_else(builder.icmp_signed("!=", adds, index(0))) as branches:
                for branch, is_added in zip(branches, (True, False), strict=True):
                    with branch:
                        before = [code.read(place, c.dtype) if is_added else None for place in places]
                        for place, value, old in zip(places, values, before, strict=True):
                            code.write(place, c.dtype, builder.fadd(value, old) if is_added else value)

    return emit


_tiles_of_1, _tiles_of_2, _tiles_of_4 = map(_tiles, (1, 2, 4))
