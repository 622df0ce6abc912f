"""What CPU kernels are written with: Numba, a vector register as a type, and PyTorch's own threads.

A kernel checks no bounds. The function that launches it must give it tensors of shapes that agree.
"""

from stagelm.simd.launch import inner, kernel, threads
from stagelm.simd.matrices import copy, exp, multiply, nearest, scratch, share, transpose
from stagelm.simd.vectors import (
    LANES,
    TYPES,
    Array,
    hadamard,
    largest,
    load,
    load_or,
    maximum,
    splat,
    store,
    total,
    where_less,
)

__all__ = [
    "LANES",
    "TYPES",
    "Array",
    "copy",
    "exp",
    "hadamard",
    "inner",
    "kernel",
    "largest",
    "load",
    "load_or",
    "maximum",
    "multiply",
    "nearest",
    "scratch",
    "share",
    "splat",
    "store",
    "threads",
    "total",
    "transpose",
    "where_less",
]
