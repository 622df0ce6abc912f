"""Attention over a tree in one CPU kernel. Scores exist for one tile of queries at a time, and none is kept.

Scores are [keys, queries], so that a softmax runs down the columns and each lane of a vector is one query. As in
FlashAttention (Dao et al., 2022), matmuls take the inputs' type, and the backward pass is given each softmax's sum.
"""

import math
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagelm.attention.mask import TILE, Tiles
from stagelm.simd.launch import inner, kernel, threads
from stagelm.simd.matrices import clear, copy, exp, gather, scratch, whole_vectors
from stagelm.simd.panels import as_words, multiply_panel, pack, words_along, words_in
from stagelm.simd.vectors import LANES, Array, load, maximum, splat, store, total, where_less

_MOST_SPLITS = 8  # each holds its own gradients of the keys and values


def attend(query: Tensor, key: Tensor, value: Tensor, tiles: Tiles, window: int | None) -> Tensor:
    return _Attend.apply(*(x if x.stride(2) == 1 else x.contiguous() for x in (query, key, value)), tiles, window)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: Tiles, window: int | None) -> Tensor:
        saved, ctx.tree = list[Any](), (tiles, window)
        mixed = forward(query, key, value, tiles, window, saved)
        ctx.save_for_backward(*saved)
        return mixed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        grad_query, *in_parts = backward(gradient.contiguous(), ctx.tree[0], ctx.tree[1], list(ctx.saved_tensors))
        return grad_query, *(reduce(torch.add, parts) for parts in in_parts), None, None


def forward(query: Tensor, key: Tensor, value: Tensor, tiles: Tiles, window: int | None, saved: list[Any]) -> Tensor:
    """It pushes onto `saved` what `backward` pops."""
    nodes, heads, _ = query.shape
    mixed, log_sums = query.new_empty(nodes, heads, value.shape[2]), query.new_empty(heads, nodes, dtype=torch.float32)
    _forward(key.shape[1] * threads(), query, key, value, mixed, log_sums, *tiles, window or nodes)
    saved += [log_sums, mixed, value, key, query]
    return mixed


def backward(gradient: Tensor, tiles: Tiles, window: int | None, saved: list[Any]) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the keys and values come in parts, which are in fp32 and have yet to be summed."""
    query, key, value, *_ = inputs = [saved.pop() for _ in range(5)]
    splits = _splits(key.shape[1], threads())
    grad_key, grad_value = (x.new_empty(splits, *x.shape, dtype=torch.float32) for x in (key, value))
    gradients = query.new_empty(query.shape), grad_key, grad_value
    _backward(key.shape[1] * splits, *inputs, gradient, *gradients, *tiles, window or len(query))
    return gradients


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
    log_sums: Array,
    seen: Array,
    bounds: Array,
    places: Array,
    most_keys: int,
    window: int,
) -> None:
    """A task has one head of the keys, and every n-th tile."""
    split, head = divmod(task, key.shape[1])
    sharing, like = query.shape[1] // key.shape[1], query[0]
    size = whole_vectors(max(key.shape[2], value.shape[2]))
    key_words, value_panel, gathered = scratch(most_keys, size), scratch(most_keys, size), scratch(most_keys, size)
    scores, score_panel, query_panel = scratch(most_keys, TILE), scratch(most_keys, TILE), scratch(size, TILE)
    result, sums = scratch(TILE, whole_vectors(value.shape[2])), scratch(1, TILE)
    for tile in range(split, len(bounds) - 1, tasks // key.shape[1]):
        start, nodes = tile * TILE, seen[bounds[tile] : bounds[tile + 1]]
        keys, weights = _gather_words(key_words, key[:, head], nodes), scores[: len(nodes)]
        words = pack(value_panel, gather(gathered, value[:, head], nodes), like)
        for query_head in range(head * sharing, (head + 1) * sharing):
            pack(query_panel, query[start : start + TILE, query_head].T, like)
            multiply_panel(weights, keys, query_panel, 0, like)
            tops = log_sums[query_head : query_head + 1, start : start + TILE]
            _exponentiate(weights, tops, sums, nodes, start, places, window)
            pack(score_panel, weights, like)
            multiply_panel(result, score_panel[:words].T, value_panel, 0, like)
            for i in range(TILE):
                tops[0, i] += np.log(sums[0, i])
                inverse = splat(1 / sums[0, i])
                for j in range(0, value.shape[2], LANES):
                    store(mixed[:, query_head], start + i, j, load(result, i, j) * inverse)


@kernel
def _backward(
    task: int,
    tasks: int,
    query: Array,
    key: Array,
    value: Array,
    mixed: Array,
    log_sums: Array,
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
    sharing, like = query.shape[1] // key.shape[1], query[0]
    key_size, value_size = whole_vectors(key.shape[2]), whole_vectors(value.shape[2])
    size = max(key_size, value_size)
    key_words, value_words, key_panel = scratch(most_keys, size), scratch(most_keys, size), scratch(most_keys, size)
    grad_keys, grad_values = scratch(most_keys, key_size), scratch(most_keys, value_size)
    scores, more_scores, packed_scores = scratch(most_keys, TILE), scratch(most_keys, TILE), scratch(most_keys, TILE)
    panel, result = scratch(max(size, TILE), max(size, TILE)), scratch(TILE, key_size)
    means = scratch(1, TILE)
    clear(grad_key[split, :, head])
    clear(grad_value[split, :, head])
    for tile in range(split, len(bounds) - 1, tasks // key.shape[1]):
        start, nodes = tile * TILE, seen[bounds[tile] : bounds[tile + 1]]
        keys, values = _gather_words(key_words, key[:, head], nodes), _gather_words(value_words, value[:, head], nodes)
        words = pack(key_panel, gather(grad_keys, key[:, head], nodes), like)
        probabilities, grad_scores = scores[: len(nodes)], more_scores[: len(nodes)]
        for place in range(sharing):
            query_head = head * sharing + place
            queries, grad_mixed = query[start : start + TILE, query_head], gradient[start : start + TILE, query_head]
            pack(panel, queries.T, like)
            multiply_panel(probabilities, keys, panel, 0, like)
            pack(panel, grad_mixed.T, like)
            multiply_panel(grad_scores, values, panel, 0, like)
            _row_products(means, grad_mixed, mixed[start : start + TILE, query_head])
            _through_softmax(probabilities, grad_scores, log_sums[query_head:], means, nodes, start, places, window)
            pack(panel, grad_mixed, like)
            multiply_panel(grad_values[: len(nodes)], as_words(packed_scores, probabilities, like), panel, place, like)
            pack(panel, queries, like)
            multiply_panel(grad_keys[: len(nodes)], as_words(packed_scores, grad_scores, like), panel, place, like)
            pack(packed_scores, grad_scores, like)
            multiply_panel(result, packed_scores[:words].T, key_panel, 0, like)
            for i in range(TILE):
                copy(grad_query[:, query_head], start + i, result, i)
        _scatter_add(grad_key[split, :, head], grad_keys, nodes)
        _scatter_add(grad_value[split, :, head], grad_values, nodes)


@inner
def _gather_words(target: Array, source: Array, nodes: Array) -> Array:
    words = words_in(source.shape[1], source)
    for i in range(len(nodes)):
        for k in range(0, words, LANES):
            store(target, i, k, words_along(source, nodes[i], k, source))
    return target[: len(nodes), :words]


@inner
def _scatter_add(target: Array, source: Array, nodes: Array) -> None:
    for i in range(len(nodes)):
        for j in range(0, target.shape[1], LANES):
            store(target, nodes[i], j, load(target, nodes[i], j) + load(source, i, j))


@inner
def _row_products(target: Array, a: Array, b: Array) -> None:
    for i in range(len(a)):
        products = splat(0)
        for j in range(0, a.shape[1], LANES):
            products += load(a, i, j) * load(b, i, j)
        target[0, i] = total(products)


@inner
def _masked(score: Any, node: int, query: Any, too_early: Any, places: Array) -> Any:
    """A query sees the keys that are its ancestors within its window."""
    hidden, at = splat(-np.inf), np.uint64(node)  # an unsigned index needs no check for being negative
    score = where_less(query, places[0, at], hidden, where_less(query, places[1, at], score, hidden))
    return where_less(too_early, places[2, at], score, hidden)


@inner
def _exponentiate(
    scores: Array, tops: Array, sums: Array, nodes: Array, start: int, places: Array, window: int
) -> None:
    """In place, after taking away the top of each column. That and the column's sum are written down."""
    for j in range(0, TILE, LANES):
        query, too_early = load(places, 0, start + j), load(places, 2, start + j) - window
        top, whole = splat(-np.inf), splat(0)
        for i in range(len(nodes)):
            score = _masked(load(scores, i, j), nodes[i], query, too_early, places)
            store(scores, i, j, score)
            top = maximum(top, score)
        for i in range(len(nodes)):
            weight = exp(load(scores, i, j) - top)
            store(scores, i, j, weight)
            whole += weight
        store(tops, 0, j, top)
        store(sums, 0, j, whole)


@inner
def _through_softmax(
    scores: Array, gradient: Array, log_sums: Array, means: Array, nodes: Array, start: int, places: Array, window: int
) -> None:
    """In place: from scores to probabilities, and from the gradient of those to that of the scores."""
    for j in range(0, TILE, LANES):
        query, too_early = load(places, 0, start + j), load(places, 2, start + j) - window
        log_sum, mean = load(log_sums, 0, start + j), load(means, 0, j)
        for i in range(len(nodes)):
            probability = exp(_masked(load(scores, i, j), nodes[i], query, too_early, places) - log_sum)
            store(scores, i, j, probability)
            store(gradient, i, j, (load(gradient, i, j) - mean) * probability)
