"""Decoding by Transformers: left padding, no work for rows that have finished, and none twice for equal rows."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stagelm.generation.kv_cache import make_roomy
from stagelm.generation.rows import Chooser, Request, Row
from stagelm.hardware import attention_for_any_shape
from stagelm.models.adapters.experts import Routing


@torch.no_grad()
def steps(model: PreTrainedModel, rows: Sequence[Row], chooser: Chooser, routed: nn.Module | None) -> Iterator[None]:
    """For one batch. Rows that are equal so far, as the samples of one prompt are at first, share a cache slot."""
    requests = [row.request for row in rows]
    decoder = _WithMedia(model, *requests) if requests[0].media else _Padded(model, requests)
    slots = decoder.first_slots
    while True:
        with Routing.of(routed) if routed else nullcontext() as routing, attention_for_any_shape(model.device):
            logits = decoder.logits()
        if routing:
            by_slot = routing.choices().to("cpu", torch.int16).unflatten(0, (len(logits), -1))
            for row, slot in zip(rows, slots, strict=True):
                row.completion.experts.append(by_slot[slot] if row.tokens else row.request.at_prompt(by_slot[slot]))
        chooser.extend(rows, logits if slots == list(range(len(logits))) else logits[slots])
        yield
        going = {row: (slot, row.tokens[-1]) for row, slot in zip(rows, slots, strict=True) if not row.has_ended}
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
        self._model = model
        self._cache: Any = None
        self._tokens = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts]).to(model.device)
        lengths = torch.tensor([[len(prompt)] for prompt in prompts])
        self._mask = (torch.arange(width, 0, -1) <= lengths).to(model.device)
        self._positions = (self._mask.cumsum(1) - 1).clamp(min=0)

    def logits(self) -> Tensor:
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
