"""A Llama-style model on a CPU, for new nodes of a prefix tree, as kernel calls that are prepared once.

On a small model, a pass through Transformers spends longer in Python than its weights take to come from memory.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import LlamaForCausalLM, MistralForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM

from stagelm.attention import window_of
from stagelm.attention.cached import bind_append, bind_attend
from stagelm.hardware import has_native_bf16
from stagelm.kernels import block as blocks
from stagelm.kernels.elementwise import Norm, bind_gated, bind_rms_norm, bind_rotate
from stagelm.kernels.matmul import FEW_ROWS, bind_few_rows
from stagelm.kernels.packed import Float16Linear, Int8Linear
from stagelm.kernels.projections import project
from stagelm.simd.launch import Bound
from stagelm.simd.program import Program, Step
from stagelm.simd.vectors import ACTIVATION_TYPES

ROOT = 0

_MODELS = (LlamaForCausalLM, MistralForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM)
_ROPE_BY_LENGTH = ("dynamic", "longrope")
_SOME_ROWS, _MOST_ROWS = 64, 512  # of a pass
_SPARE_NODES = 256


class Node(NamedTuple):
    number: int
    parent: int
    token: int
    position: int


def fits(model: Any) -> bool:
    return (
        type(model) in _MODELS
        and all(weight.is_cpu for weight in model.parameters())
        and model.dtype in ACTIVATION_TYPES
        and model.model.rotary_emb.rope_type not in _ROPE_BY_LENGTH
        and all(blocks.KERNEL.fits(block) and not window_of(block.self_attn) for block in model.model.layers)
    )


class Decoder:
    """Holds each node's keys and values, its last hidden state, and the outputs of the `tapped` blocks."""

    def __init__(self, model: Any, tapped: Sequence[int]) -> None:
        self.model, self.tapped, dtype = model, sorted(tapped), model.dtype
        attention, size = model.model.layers[0].self_attn, model.config.hidden_size
        heads = model.config.num_key_value_heads, attention.head_dim
        self.parents = torch.empty(0, dtype=torch.long)
        self.keys, self.values = ([torch.empty(0, *heads, dtype=dtype) for _ in model.model.layers] for _ in range(2))
        self.hidden = torch.empty(0, size, dtype=dtype)
        self.taps = torch.empty(0, len(tapped), size, dtype=torch.float32)
        self.angles = torch.empty(0, 2, attention.head_dim, dtype=torch.float32)  # each position's cosines and sines
        self._passes: dict[int, _Pass] = {}

    def compute(self, nodes: Sequence[Node]) -> None:
        """A parent comes before its children, unless it has been computed."""
        self._make_room(max(nodes).number + 1 if nodes else 0)
        if (deepest := max((node.position for node in nodes), default=-1)) >= len(self.angles):
            positions = torch.arange(2 * deepest + _SPARE_NODES)[None]
            self.angles = torch.stack(self.model.model.rotary_emb(self.angles, positions), dim=2)[0]
        for start in range(0, len(nodes), _MOST_ROWS):
            part = nodes[start : start + _MOST_ROWS]
            rows = next(rows for rows in (FEW_ROWS, _SOME_ROWS, _MOST_ROWS) if len(part) <= rows)
            if rows not in self._passes:
                self._passes[rows] = _Pass(self, rows)
            self._passes[rows].run(torch.from_numpy(np.array(part)), self.angles)

    def logits(self, nodes: Sequence[int]) -> Tensor:
        """Of the token that follows each."""
        hidden, head = self.hidden[list(nodes)], self.model.lm_head
        if not _is_ours(hidden, head):
            return head(hidden)
        logits = hidden.new_empty(len(hidden), head.out_features)
        _bind_linear(hidden, head, logits)()
        return logits if head.bias is None else logits.add_(head.bias)

    def features(self, nodes: Sequence[int]) -> Tensor:
        return self.taps[list(nodes)].flatten(1)

    def _make_room(self, count: int) -> None:
        """The spare nodes stay unwritten, since a page costs memory only once it is touched."""

        def grown(store: Tensor) -> Tensor:
            larger = store.new_empty(2 * count + _SPARE_NODES, *store.shape[1:])
            larger[: len(store)] = store
            return larger

        if count > len(self.parents):
            self._passes.clear()
            self.parents, self.hidden, self.taps = map(grown, (self.parents, self.hidden, self.taps))
            for stores in (self.keys, self.values):
                for i in range(len(stores)):
                    stores[i] = grown(stores[i])


class _Pass:
    """For up to `rows` nodes at a time."""

    def __init__(self, decoder: Decoder, rows: int) -> None:
        self._rows, self._buffers = rows, dict[str, Tensor]()
        self._network = network = decoder.model.model
        self._parents, self._hidden = decoder.parents, decoder.hidden
        self._x = self._buffer("x", self._hidden.shape[1], torch.float32)
        self._nodes = self._buffer("nodes", len(Node._fields), torch.long)
        self._angles = self._buffer("angles", 2 * decoder.angles.shape[2], torch.float32).unflatten(1, (2, -1))
        calls: list[Step] = []
        for number, block in enumerate(network.layers):
            calls += self._block(block, decoder.keys[number], decoder.values[number])
            taps = (decoder.taps[:, place] for place, tapped in enumerate(decoder.tapped) if tapped == number)
            calls += [partial(_keep, self._x, self._nodes[:, 0], tap) for tap in taps]
        self._last = self._buffer("normed", self._x.shape[1])
        calls.append(bind_rms_norm(self._x, Norm.of(network.norm), self._last))
        self._program = Program(calls, self._buffers.values())

    def run(self, nodes: Tensor, angles: Tensor) -> None:
        numbers, parents, tokens, positions = nodes.T
        count = len(nodes)
        self._nodes[:count], self._parents[numbers] = nodes, parents
        self._x[:count] = self._network.embed_tokens(tokens)
        torch.index_select(angles, 0, positions, out=self._angles[:count])
        self._program.run(count)
        self._hidden[numbers] = self._last[:count]

    def _buffer(self, name: str, features: int, dtype: torch.dtype | None = None) -> Tensor:
        """All blocks use the same ones."""
        key = f"{name} {features}"
        if key not in self._buffers:
            self._buffers[key] = self._hidden.new_empty(self._rows, features, dtype=dtype)
        return self._buffers[key]

    def _block(self, block: Any, keys: Tensor, values: Tensor) -> Iterator[Step]:
        attention, layers, x = block.self_attn, blocks.linear_layers(block), self._x
        normed, mixed = self._buffer("normed", x.shape[1]), self._buffer("mixed", layers[0].out_features)
        query, key, value, gate, up = (self._buffer(f"layer {i}", layers[i].out_features) for i in (0, 1, 2, 4, 5))
        yield bind_rms_norm(x, Norm.of(block.input_layernorm), normed)
        for layer, out in zip(layers, (query, key, value), strict=False):
            yield from _linear(normed, layer, out)
        query, key, value, heads = (y.view(len(y), -1, attention.head_dim) for y in (query, key, value, mixed))
        if hasattr(attention, "q_norm"):
            yield bind_rms_norm(query, Norm.of(attention.q_norm), query)
            yield bind_rms_norm(key, Norm.of(attention.k_norm), key)
        cos, sin = self._angles.unbind(1)
        numbers, _, _, positions = self._nodes.T
        yield bind_rotate(query, cos, sin, attention.scaling)
        yield bind_rotate(key, cos, sin, 1.0)
        yield bind_append(key, value, numbers, keys, values)
        yield bind_attend(query, numbers, positions, self._parents, keys, values, heads)
        yield from _linear(mixed, layers[3], x, adds=True)
        yield bind_rms_norm(x, Norm.of(block.post_attention_layernorm), normed)
        yield from _linear(normed, layers[4], gate)
        yield from _linear(normed, layers[5], up)
        yield bind_gated(gate, up, gate)
        yield from _linear(gate, layers[6], x, adds=True)


def _keep(x: Tensor, numbers: Tensor, store: Tensor, count: int) -> None:
    store[numbers[:count]] = x[:count]


def _linear(x: Tensor, layer: Any, out: Tensor, adds: bool = False) -> Iterator[Step]:
    if not _is_ours(x, layer):
        write = Tensor.add_ if adds else Tensor.copy_
        yield lambda count: write(out[:count], project(x[:count], layer))
        return
    yield _bind_linear(x, layer, out, adds)
    if layer.bias is not None:
        yield lambda count: out[:count].add_(layer.bias)


def _is_ours(x: Tensor, layer: Any) -> bool:
    """Whether the kernel for few rows is the faster one. A large matmul first unpacks and rearranges the weights."""
    if type(layer) not in (nn.Linear, Float16Linear, Int8Linear):
        return False
    if x.dtype == torch.bfloat16 and not has_native_bf16("cpu"):
        return True
    return len(x) <= (FEW_ROWS if x.dtype == torch.bfloat16 and type(layer) is nn.Linear else _SOME_ROWS)


def _bind_linear(x: Tensor, layer: Any, out: Tensor, adds: bool = False) -> Bound:
    weight = layer.weight.contiguous() if type(layer) is nn.Linear else layer.values
    return bind_few_rows(x, weight, layer.scales if type(layer) is Int8Linear else None, out, adds)
