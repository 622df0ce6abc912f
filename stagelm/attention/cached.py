"""Attention of new nodes of a prefix tree to their ancestors, whose keys and values are stored by their numbers.

A node's result is the same to the last bit, whichever others are computed with it.
"""

import numpy as np
from torch import Tensor

from stagelm.simd.launch import Bound, inner, kernel, threads
from stagelm.simd.matrices import copy, dots, exp, gather, scratch, whole_vectors
from stagelm.simd.panels import multiply_panel
from stagelm.simd.vectors import LANES, Array, largest, load, load_or, maximum, splat, store, total

_CHAIN = 16  # nodes that follow each other, and so read the same keys
_KEYS = 96  # at a time, in the first cache


def bind_append(key: Tensor, value: Tensor, nodes: Tensor, keys: Tensor, values: Tensor) -> Bound:
    """All but `nodes` are [nodes, heads, size]."""
    return _append.bind(1, key, value, nodes, keys, values)


def bind_attend(
    query: Tensor, nodes: Tensor, positions: Tensor, parents: Tensor, keys: Tensor, values: Tensor, mixed: Tensor
) -> Bound:
    """`query` is scaled already. `parents`, `keys` and `values` are of all nodes, the new ones among them."""
    return _attend.bind(4 * threads(), query, nodes, positions, parents, keys, values, mixed)


@kernel
def _append(task: int, tasks: int, key: Array, value: Array, nodes: Array, keys: Array, values: Array) -> None:
    for i in range(len(key)):
        for head in range(key.shape[1]):
            copy(keys[nodes[i]], head, key[i], head)
            copy(values[nodes[i]], head, value[i], head)


@kernel
def _attend(
    task: int,
    tasks: int,
    query: Array,
    nodes: Array,
    positions: Array,
    parents: Array,
    keys: Array,
    values: Array,
    mixed: Array,
) -> None:
    group, size, longest = query.shape[1] // keys.shape[1], whole_vectors(query.shape[2]), 0
    for position in positions:
        longest = max(longest, position + 1)
    rows, path = min(len(nodes), _CHAIN) * group, np.empty(longest, np.int64)
    queries, all_scores, gathered = scratch(rows, size), scratch(rows, longest), scratch(_KEYS, size)
    start = turn = 0
    while start < len(nodes):
        stop = start + 1
        while stop < min(len(nodes), start + _CHAIN) and parents[nodes[stop]] == nodes[stop - 1]:
            stop += 1
        for head in range((task - turn) % tasks, keys.shape[1], tasks):
            rows, length, node = (stop - start) * group, positions[stop - 1] + 1, nodes[stop - 1]
            for k in range(length - 1, -1, -1):
                path[k], node = node, parents[node]
            scores = all_scores[:rows, :length]
            for row in range(rows):
                copy(queries, row, query[start + row // group], head * group + row % group)
            for k in range(0, length, _KEYS):
                seen = gather(gathered, keys[:, head], path[k : min(k + _KEYS, length)])
                dots(scores[:, k : k + _KEYS], queries[:rows], seen)
            for row in range(rows):
                _softmax(scores, row, positions[start + row // group] + 1)
            for k in range(0, length, _KEYS):
                passed = gather(gathered, values[:, head], path[k : min(k + _KEYS, length)])
                multiply_panel(queries[:rows], scores[:, k : k + _KEYS], passed, k, passed)
            for row in range(rows):
                copy(mixed[start + row // group], head * group + row % group, queries, row)
        start, turn = stop, turn + keys.shape[1]


@inner
def _softmax(scores: Array, row: int, length: int) -> None:
    """Over the first `length` scores. The others become 0."""
    seen, tops, sums = scores[:, :length], splat(-np.inf), splat(0)
    for k in range(0, length, LANES):
        tops = maximum(tops, load_or(seen, row, k, -np.inf))
    top = largest(tops)
    for k in range(0, scores.shape[1], LANES):
        weights = exp(load_or(seen, row, k, -np.inf) - top)
        store(scores, row, k, weights)
        sums += weights
    inverse = splat(1 / total(sums))
    for k in range(0, length, LANES):
        store(seen, row, k, load(seen, row, k) * inverse)
