"""One decoding step of a Llama-style model on a CPU, as a list of kernel calls that are prepared once.

On a small model, a pass through Transformers spends longer in Python than its weights take to come from memory.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import LlamaForCausalLM, MistralForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM

from stagelm.attention import window_of
from stagelm.kernels import block as blocks
from stagelm.kernels.elementwise import Call, bind_gated, bind_rms_norm, bind_rotate
from stagelm.kernels.matmul import FEW_ROWS, bind_few_rows
from stagelm.kernels.packed import Float16Linear, Int8Linear
from stagelm.kernels.projections import project
from stagelm.simd.launch import kernel, threads
from stagelm.simd.matrices import copy, exp, scratch, share
from stagelm.simd.vectors import ACTIVATION_TYPES, LANES, Array, load, load_or, splat, store, total

_MODELS = (LlamaForCausalLM, MistralForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM)


def fits(model: Any) -> bool:
    return (
        type(model) in _MODELS
        and all(weight.is_cpu for weight in model.parameters())
        and model.dtype in ACTIVATION_TYPES
        and all(blocks.KERNEL.fits(block) and not window_of(block.self_attn) for block in model.model.layers)
    )


class Step:
    """For a fixed number of new tokens in each row.

    Args:
        model: One that `fits`.
        stores: Each block's keys and values, [rows, heads, positions, size], with room for the new tokens.
        width: The new tokens in a row.
        tapped: The numbers of the blocks whose outputs are wanted in `taps`.
    """

    def __init__(self, model: Any, stores: Sequence[Sequence[Tensor]], width: int, tapped: Sequence[int]) -> None:
        self._model, self._width, self._count = model, width, len(stores[0][0]) * width
        decoder, self._buffers = model.model, dict[str, Tensor]()
        self._x = torch.empty(self._count, model.config.hidden_size, dtype=torch.float32)
        self._angles = self._x.new_empty(2, self._count, decoder.layers[0].self_attn.head_dim)
        self._spans = torch.empty(self._count, 2, dtype=torch.long)  # of the positions that each token attends to
        self.taps: list[Tensor] = []
        self._calls: list[Call] = []
        for number, (block, (keys, values)) in enumerate(zip(decoder.layers, stores, strict=True)):
            self._calls += self._block(block, keys, values)
            for _ in range(tapped.count(number)):
                self.taps.append(torch.empty_like(self._x))
                self._calls.append(partial(self.taps[-1].copy_, self._x))  # type: ignore[arg-type]
        self._last = self._buffer("normed", self._x.shape[1])
        self._calls.append(_norm(self._x, decoder.norm, self._last))

    def __call__(self, tokens: Tensor, first: Tensor, length: int) -> Tensor:
        """Logits [rows, width, vocabulary]. A row's tokens so far are at the positions from `first` to `length`."""
        places, decoder = torch.arange(length, length + self._width), self._model.model
        self._spans.copy_(torch.stack(torch.broadcast_tensors(first[:, None], places + 1), dim=2).flatten(0, 1))
        self._x.copy_(decoder.embed_tokens(tokens).flatten(0, 1))
        self._angles.copy_(torch.stack(decoder.rotary_emb(self._x, places - first[:, None])).flatten(1, 2))
        for call in self._calls:
            call()
        return self._model.lm_head(self._last).unflatten(0, tokens.shape)

    def _buffer(self, name: str, features: int) -> Tensor:
        """All blocks use the same ones."""
        key = f"{name} {features}"
        if key not in self._buffers:
            self._buffers[key] = torch.empty(self._count, features, dtype=self._model.dtype)
        return self._buffers[key]

    def _block(self, block: Any, keys: Tensor, values: Tensor) -> Iterator[Call]:
        attention, layers, x = block.self_attn, blocks.linear_layers(block), self._x
        normed, mixed = self._buffer("normed", x.shape[1]), self._buffer("mixed", layers[0].out_features)
        query, key, value, gate, up = (self._buffer(f"layer {i}", layers[i].out_features) for i in (0, 1, 2, 4, 5))
        yield _norm(x, block.input_layernorm, normed)
        for layer, out in zip(layers, (query, key, value), strict=False):
            yield from _linear(normed, layer, out)
        query, key, value, heads = (y.unflatten(1, (-1, attention.head_dim)) for y in (query, key, value, mixed))
        if hasattr(attention, "q_norm"):
            yield _norm(query.flatten(0, 1), attention.q_norm, query.flatten(0, 1))
            yield _norm(key.flatten(0, 1), attention.k_norm, key.flatten(0, 1))
        cos, sin = self._angles
        yield bind_rotate(query, cos, sin, attention.scaling, query)
        yield bind_rotate(key, cos, sin, 1.0, key)
        yield _append.bind(1, key, value, keys, values, self._spans)
        yield _attend.bind(2 * threads(), query, keys, values, self._spans, heads)
        yield from _linear(mixed, layers[3], x, adds=True)
        yield _norm(x, block.post_attention_layernorm, normed)
        yield from _linear(normed, layers[4], gate)
        yield from _linear(normed, layers[5], up)
        yield bind_gated(gate, up, gate)
        yield from _linear(gate, layers[6], x, adds=True)


def _norm(x: Tensor, norm: Any, out: Tensor) -> Call:
    return bind_rms_norm(x, norm.weight, norm.variance_epsilon, out)


def _linear(x: Tensor, layer: Any, out: Tensor, adds: bool = False) -> Iterator[Any]:
    if len(x) > FEW_ROWS or type(layer) not in (nn.Linear, Float16Linear, Int8Linear):
        yield lambda: (out.add_ if adds else out.copy_)(project(x, [layer])[0])
        return
    weight = layer.weight.contiguous() if type(layer) is nn.Linear else layer.values
    yield bind_few_rows(x, weight, layer.scales if type(layer) is Int8Linear else None, out, adds)
    if layer.bias is not None:
        yield partial(out.add_, layer.bias)


@kernel
def _append(task: int, tasks: int, key: Array, value: Array, keys: Array, values: Array, spans: Array) -> None:
    for i in range(len(key)):
        row = i // (len(key) // len(keys))
        for head in range(key.shape[1]):
            copy(keys[row, head], spans[i, 1] - 1, key[i], head)
            copy(values[row, head], spans[i, 1] - 1, value[i], head)


@kernel
def _attend(task: int, tasks: int, query: Array, keys: Array, values: Array, spans: Array, mixed: Array) -> None:
    count, heads, size = query.shape
    room = scratch(1, keys.shape[2])
    for place in range(*share(task, tasks, count * heads)):
        i, head = divmod(place, heads)
        row, shared, start, stop = i // (count // len(keys)), head // (heads // keys.shape[1]), spans[i, 0], spans[i, 1]
        queries, seen, passed = query[i], keys[row, shared, start:stop], values[row, shared, start:stop]
        scores, top, sums = room[:, : stop - start], np.float32(-np.inf), splat(0)
        for k in range(len(seen)):
            products = splat(0)
            for j in range(0, size, LANES):
                products += load(queries, head, j) * load(seen, k, j)
            scores[0, k] = total(products)
            top = max(top, scores[0, k])
        for k in range(0, len(seen), LANES):
            weights = exp(load_or(scores, 0, k, -np.inf) - top)
            store(scores, 0, k, weights)
            sums += weights
        for j in range(0, size, LANES):
            mean = splat(0)
            for k in range(len(seen)):
                mean += scores[0, k] * load(passed, k, j)
            store(mixed[i], head, j, mean / total(sums))
