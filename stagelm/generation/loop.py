"""Answers to many requests or to one, by the fastest way that suits the model."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from stagelm import hardware, progress
from stagelm.generation import continuous, padded
from stagelm.generation.lookup import Lookup
from stagelm.generation.prefix_cache import PrefixCache
from stagelm.generation.rows import Chooser, Completion, Request, Row
from stagelm.generation.sampling import GREEDY, Sampling

DEFAULT_NEW_TOKENS = 1024
_CACHE_VALUES = 1 << 27
_MOST_ROWS = 1024
_GPU_SHARE = 0.7  # of its free memory


@dataclass
class Reuse:
    """What one call leaves to the next, for a model whose weights stay as they are."""

    lookup: Lookup | None
    caches: list[PrefixCache] = field(default_factory=list)  # of a lone answer, while no call is using it
    tapped: Sequence[int] = ()  # the blocks whose outputs a cache keeps

    def take(self, model: PreTrainedModel) -> PrefixCache:
        try:
            return self.caches.pop()
        except IndexError:
            return PrefixCache(model, self.tapped)


def stream(
    model: PreTrainedModel, request: Request, stop_ids: Collection[int], sampling: Sampling, reuse: Reuse | None
) -> Iterator[Completion]:
    """After each pass of the model it yields the completion so far, which goes on growing."""
    row = Row(request)
    return (row.completion for _ in _steps(model, [row], Chooser(stop_ids, sampling), 1, None, reuse))


def complete(
    model: PreTrainedModel,
    requests: Sequence[Request],
    stop_ids: Collection[int],
    sampling: Sampling = GREEDY,
    batch_size: int | None = None,
    log_probs: bool = False,
    routed: nn.Module | None = None,
    reuse: Reuse | None = None,
) -> list[Completion]:
    """For each request, in order. `routed` is the model's decoder, to record the experts that it chooses."""
    rows, chooser = list(map(Row, requests)), Chooser(stop_ids, sampling, log_probs)
    steps = _steps(model, rows, chooser, batch_size or _batch_size(model, requests), routed, reuse)
    for _ in progress.shown(steps, "Generating", "steps") if len(rows) > 1 else steps:
        pass
    return [row.completion for row in rows]


def _steps(
    model: PreTrainedModel,
    rows: Sequence[Row],
    chooser: Chooser,
    batch_size: int,
    routed: nn.Module | None,
    reuse: Reuse | None,
) -> Iterator[object]:
    texts = [row for row in rows if not row.request.media]
    batches = [[row] for row in rows if row.request.media]
    if texts and not routed and PrefixCache.suits(model):
        reuse = reuse or Reuse(None)
        cache = reuse.take(model)
        yield from continuous.steps(cache, texts, chooser, batch_size, reuse.lookup)
        reuse.caches[:] = [cache] if len(texts) == 1 else []
    else:
        texts.sort(key=lambda row: len(row.request.prompt))
        batches[:0] = [texts[start : start + batch_size] for start in range(0, len(texts), batch_size)]
    for batch in batches:
        yield from padded.steps(model, batch, chooser, routed)


def _batch_size(model: PreTrainedModel, requests: Sequence[Request]) -> int:
    """A step of a small model costs much the same for few rows or many, so it gets as many as a modest cache holds.

    A GPU gets as many as fit.
    """
    config = model.config.get_text_config()
    longest = max((len(request.prompt) + request.max_new_tokens for request in requests), default=1)
    if hardware.is_gpu(model.device):
        prompt = max((len(request.prompt) for request in requests), default=1)
        rows = _GPU_SHARE * hardware.free_bytes(model.device) / _row_bytes(config, prompt, longest, model.dtype)
        return min(1 << max(int(rows), 1).bit_length() - 1, _MOST_ROWS)  # a power of two, so that it seldom changes
    values_per_row = 2 * config.num_hidden_layers * config.hidden_size * longest + config.vocab_size
    return min(max(_CACHE_VALUES // values_per_row, 64), _MOST_ROWS)


def _row_bytes(config: Any, prompt: int, longest: int, dtype: torch.dtype) -> int:
    """Its cache, which is copied as it grows; one layer's activations and mask for its prompt; and its logits."""
    heads = getattr(config, "num_attention_heads", None) or 1
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_size = head_size * (getattr(config, "num_key_value_heads", None) or heads)
    cache = 2 * 2 * config.num_hidden_layers * key_size * longest
    activations = prompt * (20 * config.hidden_size + prompt) + 2 * heads * head_size * longest
    return (cache + activations) * dtype.itemsize + 16 * config.vocab_size
