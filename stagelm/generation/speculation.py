"""Decoding with a draft: it guesses a few tokens, and the model checks them all in one pass.

Each token is chosen from the model's own logits, with the draw that plain decoding would use, and a guess stands only
if it is that token. So the draft decides how many tokens a pass yields, and never which.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from stagelm import kernels
from stagelm.drafts.config import layers_of
from stagelm.drafts.network import Draft
from stagelm.drafts.target import tapped
from stagelm.errors import StagelmError
from stagelm.generation.counters import SpecInfo
from stagelm.generation.json_schema import masked
from stagelm.generation.kv_cache import make_roomy
from stagelm.generation.loop import Completion, Request
from stagelm.generation.sampling import Sampling
from stagelm.generation.stepping import Stepper
from stagelm.models.adapters import probes
from stagelm.models.adapters.base import BackboneAdapter

_CAN_FORGET = {"full_attention", "sliding_attention", "chunked_attention"}


class Speculator:
    def __init__(self, model: Any, adapter: BackboneAdapter, draft: Draft, steps: int | None) -> None:
        others = probes.layer_kinds(adapter.decoder(model)) - _CAN_FORGET
        if others:
            raise StagelmError(
                f"{adapter.base} has {', '.join(sorted(others))} layers, whose cache cannot forget a wrong guess. "
                "Its draft is of use only in a server."
            )
        self._steps = steps or (2 if model.device.type == "cpu" else 3)
        self._model, blocks = model, adapter.blocks(model)
        self._layers = layers_of(draft.config)
        self._blocks = [blocks[layer] for layer in self._layers]
        self._draft = draft.to(model.device).eval()
        self._target_ids = draft.target_ids
        kernels.speed_up_linear_layers(draft)

    @torch.no_grad()
    def stream(self, request: Request, stop_ids: Collection[int], sampling: Sampling) -> Iterator[Completion]:
        """After each pass of the model it yields the completion so far, which goes on growing."""
        counts = SpecInfo()
        completion = Completion(spec_info=counts)
        cache = DynamicCache()  # made without a config it keeps all keys, even those outside a sliding window
        known, past = list(request.prompt), None  # the tokens that the model has yet to take in; the draft's cache
        guesses: list[int] = []
        guide = request.guide.anew() if request.guide else None
        stepper = Stepper(self._model, self._layers) if Stepper.suits(self._model) else None
        while True:
            logits, features = self._check(known + guesses, len(guesses) + 1, cache, stepper)
            if completion.tokens:  # as in SGLang, the prompt's pass does not count
                counts.spec_verify_ct += 1
            counts.spec_draft_token_num += len(guesses)
            for row, guess in zip(logits.split(1), [*guesses, None], strict=True):
                allowed = masked(row, [guide]) if guide else row
                token = int(sampling.choose(allowed, [request.index], len(completion.tokens)))
                if guide:
                    guide.advance(token)
                completion.tokens.append(token)
                known.append(token)
                counts.completion_token_num += 1
                counts.spec_accept_token_num += token == guess
                has_ended = request.ends_with(completion.tokens, stop_ids)
                if has_ended or token != guess:
                    break
            yield completion
            if has_ended:
                return
            make_roomy(cache)
            kept = len(known) - 1
            cache.crop(kept - len(features))
            room = request.max_new_tokens - len(completion.tokens) - 1
            guesses, past = self._guess(features[:kept], known[1:], past, min(self._steps, room))
            known = known[-1:]

    def _check(
        self, tokens: list[int], last: int, cache: DynamicCache, stepper: Stepper | None
    ) -> tuple[Tensor, Tensor]:
        """The logits after the `last` tokens, and the features of all."""
        device = self._model.device
        ids = torch.tensor([tokens], device=device)
        if stepper and cache.get_seq_length():
            return stepper.logits(ids, ids.new_zeros(1), cache)[0, -last:], torch.cat(stepper.taps, dim=1)
        with tapped(self._blocks) as outputs:
            logits = self._model(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=last).logits
        return logits[0, -last:], torch.cat([output.to(device) for output in outputs], dim=1)

    def _guess(self, features: Tensor, tokens: list[int], past: Tensor | None, count: int) -> tuple[list[int], Tensor]:
        """`tokens` follow the positions of `features`. The past that is returned holds no guess."""
        draft, embed = self._draft, self._model.get_input_embeddings()
        ids = torch.tensor(tokens, device=features.device)
        hidden, past = draft.step(embed(ids).float(), draft.fc(features.float()), past)
        guesses, guessed_past = [], past
        for step in range(count):
            if step:
                hidden, guessed_past = draft.step(embed(ids).float(), hidden, guessed_past)
            ids = self._target_ids[draft.lm_head(draft.norm(hidden)).argmax(-1)]
            guesses.append(ids)
        return torch.cat(guesses).tolist() if guesses else [], past
