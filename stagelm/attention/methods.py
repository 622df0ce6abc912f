"""The ways to attend over a tree, and the choice among them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stagelm.attention.mask import MANY_KEYS, TreeMask


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: TreeMask,
    window: int | None,
    dropout: float,
    cap: float | None = None,
) -> Tensor:
    """All are [nodes, heads, head size], as is the result. The queries are scaled already."""
    tree.is_used = True
    rows = tree.causal_rows
    if rows and not cap and rows.width <= (window or rows.width):
        q, k, v = map(rows.from_nodes, (query, key, value))
        mixed = functional.scaled_dot_product_attention(q, k, v, None, dropout, True, scale=1.0, enable_gqa=True)
        return rows.to_nodes(mixed)
    if query.device.type == "cpu" and not dropout and not cap:
        return _ByMatmuls.apply(query, key, value, tree, window)
    _, groups = _in_groups(query, key, value, tree, window)
    mixed = torch.cat([attend_group(q, k, v, bias, dropout, cap).flatten(0, 2) for q, k, v, bias in groups])
    uses = tree.queries.picks(query.shape[1]).uses  # each query has just one
    return mixed.index_select(0, uses).unflatten(0, query.shape[:2])


def attend_group(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float, cap: float | None) -> Tensor:
    """The inputs are [blocks, heads, nodes, head size]; several query heads may share a key head."""
    on_cpu, sharing = query.device.type == "cpu", query.shape[1] // key.shape[1]
    # On a CPU, SDPA on a block is slower than two matmuls, and several times so in bf16.
    if cap or (on_cpu and key.shape[2] <= MANY_KEYS):
        return (functional.dropout(_probabilities(query, key, bias, cap), dropout) @ value).view(*query.shape[:3], -1)
    if sharing > 1 and not on_cpu:  # CUDA's fused kernels take a mask or shared heads, but not both
        key, value = key.repeat_interleave(sharing, dim=1), value.repeat_interleave(sharing, dim=1)
    q, k, v, bias = (x.float() if on_cpu else x for x in (query, key, value, bias))
    mixed = functional.scaled_dot_product_attention(
        q, k, v, bias, dropout, scale=1.0, enable_gqa=on_cpu and sharing > 1
    )
    return mixed.to(query.dtype)


def _in_groups(
    query: Tensor, key: Tensor, value: Tensor, tree: TreeMask, window: int | None
) -> tuple[tuple[Tensor, ...], list[tuple[Tensor, ...]]]:
    """The picked rows of all three; and for each group its views of them, with its bias."""
    spread = [tree.queries.spread(query), tree.keys.spread(key), tree.keys.spread(value)]
    groups = zip(*(views for _, views in spread), tree.biases(window), strict=True)
    return tuple(rows for rows, _ in spread), list(groups)


def _stacked(query: Tensor, key: Tensor) -> Tensor:
    """The heads that share keys, one below the other."""
    return query.reshape(*key.shape[:2], -1, query.shape[3])


def _probabilities(query: Tensor, key: Tensor, bias: Tensor, cap: float | None = None) -> Tensor:
    scores = _stacked(query, key) @ key.mT
    scores = torch.tanh(scores / cap) * cap if cap else scores
    with torch.no_grad():  # adding a constant does not change the gradient
        scores.unflatten(2, (-1, bias.shape[2])).add_(bias.unsqueeze(2))
    return scores.softmax(-1)


class _ByMatmuls(torch.autograd.Function):
    """All groups as one node, for a CPU. The backward pass picks its rows again, and writes gradients over them."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: TreeMask, window: int | None) -> Tensor:
        heads, kept = query.shape[1], []
        mixed = query.new_empty(len(query) * heads, value.shape[2])
        _, groups = _in_groups(query, key, value, tree, window)
        for (q, k, v, bias), out in zip(groups, tree.queries.split(mixed, heads), strict=True):
            probabilities = _probabilities(q, k, bias)
            torch.matmul(probabilities, v, out=_stacked(out, k))
            kept.append(probabilities if k.shape[2] <= MANY_KEYS else None)
        ctx.tree, ctx.window = tree, window
        ctx.save_for_backward(query, key, value, *kept)
        return tree.queries.collect(mixed, heads)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        tree = ctx.tree
        (queries, keys, values), groups = _in_groups(query, key, value, tree, ctx.window)
        _, gradients = tree.queries.spread(gradient)
        for (q, k, v, bias), g, probabilities in zip(groups, gradients, kept, strict=True):
            probabilities = _probabilities(q, k, bias) if probabilities is None else probabilities
            q, g = _stacked(q, k), _stacked(g, k)
            of_scores = torch.ops.aten._softmax_backward_data(g @ v.mT, probabilities, -1, q.dtype)
            torch.matmul(probabilities.mT, g, out=v)
            of_q = of_scores @ k
            torch.matmul(of_scores.mT, q, out=k)
            q.copy_(of_q)
        of_key, of_value = (tree.keys.collect(rows, key.shape[1]) for rows in (keys, values))
        return tree.queries.collect(queries, query.shape[1]), of_key, of_value, None, None
