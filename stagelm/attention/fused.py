"""Attention over a tree in one CPU kernel. Scores exist for one tile of queries at a time, and none is kept.

Scores are [keys, queries], so that a softmax runs down the columns and each lane of a vector is one query.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagelm.attention.mask import TILE, Tiles
from stagelm.simd.launch import inner, kernel, threads
from stagelm.simd.matrices import copy, exp, multiply, scratch, transpose
from stagelm.simd.vectors import LANES, Array, load, maximum, splat, store, where_less

_MOST_SPLITS = 8  # each holds its own gradients of the keys and values


def attend(query: Tensor, key: Tensor, value: Tensor, tiles: Tiles, window: int | None) -> Tensor:
    return _Attend.apply(*(x if x.stride(2) == 1 else x.contiguous() for x in (query, key, value)), tiles, window)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: Tiles, window: int | None) -> Tensor:
        mixed = query.new_empty(*query.shape[:2], value.shape[2])
        ctx.tree = (tiles.keys, tiles.bounds, tiles.places, tiles.most_keys, window or len(query))
        _forward(key.shape[1] * threads(), query, key, value, mixed, *ctx.tree)
        ctx.save_for_backward(query, key, value)
        return mixed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        splits = _splits(key.shape[1], threads())
        grad_query = query.new_empty(query.shape)
        grad_key, grad_value = (x.new_zeros(splits, *x.shape, dtype=torch.float32) for x in (key, value))
        tasks = key.shape[1] * splits
        _backward(tasks, query, key, value, gradient.contiguous(), grad_query, grad_key, grad_value, *ctx.tree)
        return grad_query, *(grad[0] if splits == 1 else grad.sum(0) for grad in (grad_key, grad_value)), None, None


def _splits(heads: int, workers: int) -> int:
    """Into how many tasks the tiles of a head go, so that all threads have about equally many."""
    return 1 if heads >= 4 * workers else min(workers // math.gcd(workers, heads), _MOST_SPLITS)


@kernel
def _forward(
    task: int,
    tasks: int,
    query: Array,
    key: Array,
    value: Array,
    mixed: Array,
    seen: Array,
    bounds: Array,
    places: Array,
    most_keys: int,
    window: int,
) -> None:
    """A task has one head of the keys, and every n-th tile."""
    split, head = divmod(task, key.shape[1])
    sharing = query.shape[1] // key.shape[1]
    keys, values = scratch(most_keys, key.shape[2]), scratch(most_keys, value.shape[2])
    queries, turned, scores = scratch(TILE, key.shape[2]), scratch(key.shape[2], TILE), scratch(most_keys, TILE)
    for tile in range(split, len(bounds) - 1, tasks // key.shape[1]):
        start, nodes = tile * TILE, seen[bounds[tile] : bounds[tile + 1]]
        _gather(keys, key[:, head], nodes)
        _gather(values, value[:, head], nodes)
        probabilities = scores[: len(nodes)]
        for query_head in range(head * sharing, (head + 1) * sharing):
            _take(queries, turned, query[start:, query_head])
            multiply(probabilities, keys, turned, 0)
            _softmax(probabilities, nodes, start, places, window)
            multiply(mixed[start : start + TILE, query_head], probabilities.T, values, 0)


@kernel
def _backward(
    task: int,
    tasks: int,
    query: Array,
    key: Array,
    value: Array,
    gradient: Array,
    grad_query: Array,
    grad_key: Array,
    grad_value: Array,
    seen: Array,
    bounds: Array,
    places: Array,
    most_keys: int,
    window: int,
) -> None:
    split, head = divmod(task, key.shape[1])
    sharing = query.shape[1] // key.shape[1]
    keys, values = scratch(most_keys, key.shape[2]), scratch(most_keys, value.shape[2])
    grad_keys, grad_values = scratch(most_keys, key.shape[2]), scratch(most_keys, value.shape[2])
    queries, turned, scores = scratch(TILE, key.shape[2]), scratch(key.shape[2], TILE), scratch(most_keys, TILE)
    grad_mixed, grad_turned = scratch(TILE, value.shape[2]), scratch(value.shape[2], TILE)
    more_scores = scratch(most_keys, TILE)
    for tile in range(split, len(bounds) - 1, tasks // key.shape[1]):
        start, nodes = tile * TILE, seen[bounds[tile] : bounds[tile + 1]]
        _gather(keys, key[:, head], nodes)
        _gather(values, value[:, head], nodes)
        probabilities, grad_scores = scores[: len(nodes)], more_scores[: len(nodes)]
        for place in range(sharing):
            query_head = head * sharing + place
            _take(queries, turned, query[start:, query_head])
            _take(grad_mixed, grad_turned, gradient[start:, query_head])
            multiply(probabilities, keys, turned, 0)
            _softmax(probabilities, nodes, start, places, window)
            multiply(grad_scores, values, grad_turned, 0)
            _through_softmax(grad_scores, probabilities)
            multiply(grad_values[: len(nodes)], probabilities, grad_mixed, place)
            multiply(grad_keys[: len(nodes)], grad_scores, queries, place)
            multiply(grad_query[start : start + TILE, query_head], grad_scores.T, keys, 0)
        _scatter_add(grad_key[split, :, head], grad_keys, nodes)
        _scatter_add(grad_value[split, :, head], grad_values, nodes)


@inner
def _gather(target: Array, source: Array, nodes: Array) -> None:
    for i in range(len(nodes)):
        copy(target, i, source, nodes[i])


@inner
def _scatter_add(target: Array, source: Array, nodes: Array) -> None:
    for i in range(len(nodes)):
        for j in range(0, target.shape[1], LANES):
            store(target, nodes[i], j, load(target, nodes[i], j) + load(source, i, j))


@inner
def _take(rows: Array, turned: Array, source: Array) -> None:
    """The first rows of `source`, as they are and transposed."""
    for i in range(TILE):
        copy(rows, i, source, i)
    transpose(turned, rows)


@inner
def _softmax(scores: Array, nodes: Array, start: int, places: Array, window: int) -> None:
    """In place, over the keys that are a query's ancestors within its window."""
    hidden = splat(-np.inf)
    for j in range(0, TILE, LANES):
        query, too_early = load(places, 0, start + j), load(places, 2, start + j) - window
        top, total = hidden, splat(0)
        for i in range(len(nodes)):
            node, score = np.uint64(nodes[i]), load(scores, i, j)  # an unsigned index needs no check for being negative
            score = where_less(query, places[0, node], hidden, where_less(query, places[1, node], score, hidden))
            score = where_less(too_early, places[2, node], score, hidden)
            store(scores, i, j, score)
            top = maximum(top, score)
        for i in range(len(nodes)):
            weight = exp(load(scores, i, j) - top)
            store(scores, i, j, weight)
            total += weight
        inverse = 1 / total
        for i in range(len(nodes)):
            store(scores, i, j, load(scores, i, j) * inverse)


@inner
def _through_softmax(gradient: Array, probabilities: Array) -> None:
    for j in range(0, TILE, LANES):
        mean = splat(0)
        for i in range(len(gradient)):
            mean += load(gradient, i, j) * load(probabilities, i, j)
        for i in range(len(gradient)):
            store(gradient, i, j, (load(gradient, i, j) - mean) * load(probabilities, i, j))
