"""The decoding loop: a KV cache, left padding, no work for rows that have finished, and none twice for equal rows."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stagelm import hardware, progress
from stagelm.generation.counters import SpecInfo
from stagelm.generation.json_schema import Guide, masked
from stagelm.generation.kv_cache import make_roomy
from stagelm.generation.sampling import GREEDY, Sampling
from stagelm.generation.stepping import Stepper
from stagelm.models.adapters.experts import Routing
from stagelm.models.adapters.processing import MediaInputs

DEFAULT_NEW_TOKENS = 1024
_CACHE_VALUES = 1 << 27
_MOST_ROWS = 1024
_GPU_SHARE = 0.7  # of its free memory


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    index: int = 0  # selects the random draws
    media: MediaInputs | None = None  # such a request is decoded alone
    is_done: Callable[[Sequence[int]], bool] | None = None  # given the new tokens, besides the stop tokens
    guide: Guide | None = None  # at the start of a schema; all requests of a batch have one, or none has

    def at_prompt(self, values: Tensor) -> Tensor:
        """The values at its prompt's tokens, out of those of its first pass, which has padding or expanded media."""
        return values[self.media.places] if self.media else values[-len(self.prompt) :]

    def ends_with(self, tokens: Sequence[int], stop_ids: Collection[int]) -> bool:
        is_over = tokens[-1] in stop_ids or len(tokens) >= self.max_new_tokens
        return is_over or bool(self.is_done and self.is_done(tokens))


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # with the stop token
    log_probs: list[float] = field(default_factory=list)  # if they were asked for
    spec_info: SpecInfo | None = None  # if a draft was used
    experts: list[Tensor] = field(default_factory=list)  # of each pass, if asked for: [tokens, layers, top k]


@torch.no_grad()
def stream(
    model: PreTrainedModel,
    requests: Sequence[Request],
    stop_ids: Collection[int],
    sampling: Sampling = GREEDY,
    log_probs: bool = False,
    routed: nn.Module | None = None,
) -> Iterator[list[Completion]]:
    """Decode one batch. After each step it yields the completions so far, which go on growing.

    Rows that are equal so far, as the samples of one prompt are at first, share a slot of the cache. `routed` is the
    model's decoder, if the experts that it chooses are to be recorded.
    """
    completions = [Completion() for _ in requests]
    decoder = _WithMedia(model, *requests) if requests[0].media else _Padded(model, requests)
    rows, slots = list(range(len(requests))), decoder.first_slots
    guides = [request.guide.anew() for request in requests if request.guide]
    for step in range(max(request.max_new_tokens for request in requests)):
        with Routing.of(routed) if routed else nullcontext() as routing:
            logits = decoder.logits()
        if routing:
            by_slot = routing.choices().to("cpu", torch.int16).unflatten(0, (len(logits), -1))
            for row, slot in zip(rows, slots, strict=True):
                completions[row].experts.append(by_slot[slot] if step else requests[row].at_prompt(by_slot[slot]))
        logits = logits if slots == list(range(len(logits))) else logits[slots]
        logits = masked(logits, [guides[row] for row in rows]) if guides else logits
        chosen = sampling.choose(logits, [requests[row].index for row in rows], step)
        if log_probs:
            for row, value in zip(rows, sampling.log_probs(logits, chosen).tolist(), strict=True):
                completions[row].log_probs.append(value)
        going: dict[int, tuple[int, int]] = {}  # for each row that goes on, its slot and token
        for row, slot, token in zip(rows, slots, chosen.tolist(), strict=True):
            completions[row].tokens.append(token)
            if not requests[row].ends_with(completions[row].tokens, stop_ids):
                going[row] = slot, token
                if guides:
                    guides[row].advance(token)
        yield completions
        if not going:
            return
        continued = _next_slots(list(dict.fromkeys(going.values())))
        rows, slots = list(going), [continued[pair] for pair in going.values()]
        decoder.advance([slot for slot, _ in continued], [token for _, token in continued])


def _next_slots(pairs: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """From slot and token to the next slot, in order. Each keeps its slot if it can, so that little is copied."""
    staying = {slot: (slot, token) for slot, token in pairs if slot < len(pairs)}
    moving = (pair for pair in pairs if staying.get(pair[0]) != pair)
    return {staying.get(slot) or next(moving): slot for slot in range(len(pairs))}


class _Padded:
    def __init__(self, model: PreTrainedModel, requests: Sequence[Request]) -> None:
        prompts: dict[tuple[int, ...], int] = {}
        self.first_slots = [prompts.setdefault(tuple(request.prompt), len(prompts)) for request in requests]
        width = max(map(len, prompts))
        self._model, self._stepper = model, Stepper(model) if Stepper.suits(model) else None
        self._cache: Any = None
        self._tokens = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts]).to(model.device)
        lengths = torch.tensor([[len(prompt)] for prompt in prompts])
        self._mask = (torch.arange(width, 0, -1) <= lengths).to(model.device)
        self._positions = (self._mask.cumsum(1) - 1).clamp(min=0)

    def logits(self) -> Tensor:
        if self._stepper and self._cache is not None:
            padding = self._mask.shape[1] - 1 - self._positions[:, 0]
            return self._stepper.logits(self._tokens, padding, self._cache)[:, 0]
        inputs = {"input_ids": self._tokens, "attention_mask": self._mask, "position_ids": self._positions}
        output = self._model(**inputs, cache=self._cache, use_cache=True, logits_to_keep=1)
        self._cache = output.cache
        return output.logits[:, -1]

    def advance(self, sources: list[int], tokens: list[int]) -> None:
        """Each new slot continues one of the old with a token."""
        make_roomy(self._cache)
        if sources != list(range(len(self._mask))):
            keep = self._tokens.new_tensor(sources)
            self._cache.reorder_cache(keep)
            self._mask, self._positions = self._mask[keep], self._positions[keep]
        self._tokens, self._positions = self._tokens.new_tensor(tokens)[:, None], self._positions[:, -1:] + 1
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=True)


class _WithMedia:
    """One row. Positions are left to the model, since some count them in three dimensions."""

    def __init__(self, model: PreTrainedModel, request: Request) -> None:
        assert request.media
        self._model, self._inputs, self._cache, self.first_slots = model, request.media.on(model), None, [0]

    def logits(self) -> Tensor:
        output = self._model(**self._inputs, cache=self._cache, use_cache=True, logits_to_keep=1)
        self._cache = output.cache
        return output.logits[:, -1]

    def advance(self, sources: list[int], tokens: list[int]) -> None:
        lasting = {name: value[:, -1:] for name, value in self._inputs.items() if name == "cross_attention_mask"}
        self._inputs = {"input_ids": self._inputs["input_ids"].new_tensor([tokens])} | lasting


def complete(
    model: PreTrainedModel,
    requests: Sequence[Request],
    stop_ids: Collection[int],
    sampling: Sampling = GREEDY,
    batch_size: int | None = None,
    log_probs: bool = False,
    routed: nn.Module | None = None,
) -> list[Completion]:
    """For each request, in order. Prompts of like length are batched together."""
    batch_size = batch_size or _batch_size(model, requests)
    order = sorted((i for i, r in enumerate(requests) if not r.media), key=lambda i: len(requests[i].prompt))
    batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    batches += [[i] for i, request in enumerate(requests) if request.media]
    decode = partial(stream, model, stop_ids=stop_ids, sampling=sampling, log_probs=log_probs, routed=routed)
    states = ((members, so_far) for members in batches for so_far in decode([requests[i] for i in members]))
    completions: dict[int, Completion] = {}
    for members, so_far in progress.shown(states, "Generating", "steps") if len(requests) > 1 else states:
        completions.update(zip(members, so_far, strict=True))
    return [completions[i] for i in range(len(requests))]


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
