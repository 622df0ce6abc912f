"""The decoding loop: a KV cache, left padding, and no work for rows that have finished."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from stagelm.backbones.processing import MediaInputs
from stagelm.generation.sampling import GREEDY, Sampling

_CACHE_VALUES = 1 << 27


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    index: int = 0  # selects the random draws
    media: MediaInputs | None = None  # such a request is decoded alone


@torch.no_grad()
def stream(
    model: PreTrainedModel, requests: Sequence[Request], stop_ids: Collection[int], sampling: Sampling = GREEDY
) -> Iterator[tuple[int, int]]:
    """Decode one batch. Yields (row, token) as tokens are chosen, the stop token included."""
    if requests[0].media:
        yield from _stream_with_media(model, *requests, stop_ids=stop_ids, sampling=sampling)
        return
    width = max(len(request.prompt) for request in requests)
    padding = [width - len(request.prompt) for request in requests]
    tokens = torch.tensor([[0] * n + list(r.prompt) for n, r in zip(padding, requests, strict=True)]).to(model.device)
    mask = (torch.arange(width) >= torch.tensor(padding)[:, None]).to(model.device)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    rows, cache = list(range(len(requests))), None
    for step in range(max(request.max_new_tokens for request in requests)):
        output = model(
            input_ids=tokens, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True, logits_to_keep=1
        )
        chosen = sampling.choose(output.logits[:, -1], [requests[row].index for row in rows], step)
        unfinished = []
        for slot, (row, token) in enumerate(zip(rows, chosen.tolist(), strict=True)):
            yield row, token
            if token not in stop_ids and step + 1 < requests[row].max_new_tokens:
                unfinished.append(slot)
        if not unfinished:
            return
        cache = output.cache
        if len(unfinished) < len(rows):
            keep = torch.tensor(unfinished, device=model.device)
            cache.reorder_cache(keep)
            rows, chosen, mask, positions = [rows[i] for i in unfinished], chosen[keep], mask[keep], positions[keep]
        tokens, positions = chosen[:, None], positions[:, -1:] + 1
        mask = torch.nn.functional.pad(mask, (0, 1), value=True)


def _stream_with_media(
    model: PreTrainedModel, request: Request, *, stop_ids: Collection[int], sampling: Sampling
) -> Iterator[tuple[int, int]]:
    """Positions are left to the model, since some count them in three dimensions."""
    assert request.media
    inputs, cache = request.media.on(model), None
    lasting = {name: value[:, -1:] for name, value in inputs.items() if name == "cross_attention_mask"}
    for step in range(request.max_new_tokens):
        output = model(**inputs, cache=cache, use_cache=True, logits_to_keep=1)
        chosen = sampling.choose(output.logits[:, -1], [request.index], step)
        yield 0, int(chosen)
        if int(chosen) in stop_ids:
            return
        inputs, cache = {"input_ids": chosen[:, None]} | lasting, output.cache


def complete(
    model: PreTrainedModel,
    requests: Sequence[Request],
    stop_ids: Collection[int],
    sampling: Sampling = GREEDY,
    batch_size: int | None = None,
) -> list[list[int]]:
    """The new tokens for each request, in order. Prompts of like length are batched together."""
    outputs: list[list[int]] = [[] for _ in requests]
    batch_size = batch_size or _batch_size(model, requests)
    order = sorted((i for i, r in enumerate(requests) if not r.media), key=lambda i: len(requests[i].prompt))
    batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    for members in batches + [[i] for i, request in enumerate(requests) if request.media]:
        for row, token in stream(model, [requests[i] for i in members], stop_ids, sampling):
            outputs[members[row]].append(token)
    return outputs


def _batch_size(model: PreTrainedModel, requests: Sequence[Request]) -> int:
    """A step of a small model costs much the same for few rows or many, so it gets as many as a modest cache holds."""
    config = model.config.get_text_config()
    longest = max((len(request.prompt) + request.max_new_tokens for request in requests), default=1)
    values_a_row = 2 * config.num_hidden_layers * config.hidden_size * longest + config.vocab_size
    return min(max(_CACHE_VALUES // values_a_row, 64), 1024)
