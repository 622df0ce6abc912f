"""Decoding with a draft: it guesses a few tokens, and the model checks them all in one pass."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from stagelm.drafts.config import layers_of
from stagelm.drafts.network import Draft
from stagelm.drafts.target import tapped
from stagelm.errors import StagelmError
from stagelm.generation.counters import SpecInfo
from stagelm.generation.kv_cache import make_roomy
from stagelm.generation.loop import Reuse
from stagelm.generation.prefix_cache import ROOT, PrefixCache
from stagelm.generation.rows import Chooser, Completion, Request, Row
from stagelm.generation.sampling import Sampling
from stagelm.hardware import attention_for_any_shape, fast_paths_are_on
from stagelm.kernels.matmul import FEW_ROWS
from stagelm.models.adapters import probes
from stagelm.models.adapters.base import BackboneAdapter
from stagelm.models.dtypes import Frozen

_CAN_FORGET = {"full_attention", "sliding_attention", "chunked_attention"}
_LEAST_CHANCE = 0.4  # that all guesses so far stand, for another to be worth its time on a CPU


class Speculator:
    def __init__(self, model: Any, adapter: BackboneAdapter, draft: Draft, steps: int | None) -> None:
        others = probes.layer_kinds(adapter.decoder(model)) - _CAN_FORGET
        if others:
            raise StagelmError(
                f"{adapter.base} has {', '.join(sorted(others))} layers, whose cache cannot forget a wrong guess. "
                "Its draft is of use only in a server."
            )
        on_cpu = model.device.type == "cpu"
        self._steps = steps or (FEW_ROWS - 1 if on_cpu else 3)
        self._least_chance = _LEAST_CHANCE if on_cpu and not steps else 0
        self._model, blocks = model, adapter.blocks(model)
        self._layers = layers_of(draft.config)
        self._blocks = [blocks[layer] for layer in self._layers]
        self._draft = draft.to(model.device).eval()
        self._target_ids = draft.target_ids
        self._reuse = Reuse(None, tapped=self._layers)
        if on_cpu and fast_paths_are_on():  # a guess takes as long as the weights take to come from memory
            Frozen("int8", in_bf16=False).pack(draft.requires_grad_(False))

    @torch.no_grad()
    def stream(self, request: Request, stop_ids: Collection[int], sampling: Sampling) -> Iterator[Completion]:
        """After each pass of the model it yields the completion so far, which goes on growing."""
        row, chooser = Row(request), Chooser(stop_ids, sampling)
        counts = row.completion.spec_info = SpecInfo()
        caches = [self._reuse.take(self._model)] if PrefixCache.suits(self._model) else []
        target = _OnPrefixCache(*caches) if caches else _ByTransformers(self._model, self._blocks)
        known, past = list(request.prompt), None  # the tokens that the model has yet to take in; the draft's cache
        guesses: list[int] = []
        while True:
            logits, features = target.check(known + guesses, len(guesses) + 1)
            counts.spec_verify_ct += bool(row.tokens)  # as in SGLang, the prompt's pass does not count
            accepted = chooser.verify(row, guesses, logits)
            counts.spec_draft_token_num += len(guesses)
            counts.spec_accept_token_num += accepted
            counts.completion_token_num = len(row.tokens)
            yield row.completion
            if row.has_ended:
                self._reuse.caches[:] = caches
                return
            target.forget(len(guesses) - accepted)
            known += row.tokens[-accepted - 1 :]
            room = request.max_new_tokens - len(row.tokens) - 1
            guesses, past = self._guess(features[: len(known) - 1], known[1:], past, min(self._steps, room))
            known = known[-1:]

    def _guess(self, features: Tensor, tokens: list[int], past: Tensor | None, count: int) -> tuple[list[int], Tensor]:
        """`tokens` follow the positions of `features`. The past that is returned holds no guess."""
        draft, embed = self._draft, self._model.get_input_embeddings()
        ids = torch.tensor(tokens, device=features.device)
        hidden, past = draft.step(embed(ids).float(), draft.fc(features.float()), past)
        guesses, guessed_past, chance = [], past, 1.0
        for step in range(count):
            if step:
                hidden, guessed_past = draft.step(embed(ids).float(), hidden, guessed_past)
            probability, place = draft.lm_head(draft.norm(hidden)).softmax(-1).max(-1)
            ids = self._target_ids[place]
            guesses.append(ids)
            if self._least_chance and (chance := chance * float(probability)) < self._least_chance:
                break
        return torch.cat(guesses).tolist() if guesses else [], past


class _ByTransformers:
    def __init__(self, model: Any, blocks: Sequence[nn.Module]) -> None:
        self._model, self._blocks = model, blocks
        self._cache = DynamicCache()  # made without a config it keeps all keys, even those outside a sliding window

    def check(self, tokens: list[int], last: int) -> tuple[Tensor, Tensor]:
        """The logits after the `last` tokens, and the features of all."""
        ids = torch.tensor([tokens], device=self._model.device)
        with tapped(self._blocks) as outputs, attention_for_any_shape(ids.device):
            logits = self._model(input_ids=ids, cache=self._cache, use_cache=True, logits_to_keep=last).logits
        return logits[0, -last:], torch.cat([output.to(ids.device) for output in outputs], dim=1)

    def forget(self, count: int) -> None:
        make_roomy(self._cache)
        self._cache.crop(-count)


class _OnPrefixCache:
    def __init__(self, cache: PrefixCache) -> None:
        self._cache, self._path = cache, [ROOT]

    def check(self, tokens: list[int], last: int) -> tuple[Tensor, Tensor]:
        [self._path] = self._cache.advance([(self._path[-1], tokens)])
        return self._cache.logits(self._path[-last:]), self._cache.features(self._path)

    def forget(self, count: int) -> None:
        del self._path[len(self._path) - count :]
