"""The default engine: the model that is being trained, in this process."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.decoding import decode
from stagelm.generation import loop
from stagelm.generation.rows import Request
from stagelm.generation.sampling import Sampling
from stagelm.models.adapters.base import BackboneAdapter
from stagelm.plan import derive_seed
from stagelm.rollouts import routing
from stagelm.rollouts.episodes import Episode


@dataclass
class LocalEngine:
    network: Any
    adapter: BackboneAdapter
    chat: ChatFormat
    version: str
    records_experts: bool

    def extend(self, episodes: Sequence[Episode], sampling: Sampling) -> None:
        routed = self.adapter.decoder(self.network) if self.records_experts else None
        text = [episode for episode in episodes if not episode.media]
        for group in [text, *([episode] for episode in episodes if episode.media)]:
            requests = list(map(self._request, group))
            completions = loop.complete(
                self.network, requests, self.chat.stop_ids, sampling, log_probs=True, routed=routed
            )
            seen = set()
            for episode, request, completion in zip(group, requests, completions, strict=True):
                prompt, tokens = tuple(request.prompt), completion.tokens
                has_stopped = tokens[-1] in self.chat.stop_ids or self._has_stop(episode, tokens)
                episode.sample.append(tokens, completion.log_probs)
                if routed:
                    routing.extend(episode.sample, np.concatenate(completion.experts))
                counts = {"prompt_tokens": len(prompt), "cached_tokens": len(prompt) if prompt in seen else 0}
                ending = {"finish_reason": "stop" if has_stopped else "length", "weight_version": self.version}
                episode.sample.update_from_meta_info(counts | ending | {"completion_tokens": len(tokens)})
                seen.add(prompt)
                if episode.media and not self.adapter.media_processor.marker_ids.isdisjoint(tokens):
                    episode.sample.fail("the model wrote a placeholder for media")

    def _request(self, episode: Episode) -> Request:
        tokens = episode.sample.tokens
        media = self.adapter.media_inputs(np.array(tokens), episode.media) if episode.media else None
        is_done = partial(self._has_stop, episode) if episode.stop or episode.stop_ids else None
        return Request(tokens, episode.max_new_tokens, derive_seed(episode.seed, len(tokens)), media, is_done)

    def _has_stop(self, episode: Episode, tokens: Sequence[int]) -> bool:
        """A token has a byte or more, so a text that has just appeared lies within that many of the last ones."""
        ends = (text in decode(self.chat.tokenizer, tokens[-len(text.encode()) - 1 :]) for text in episode.stop)
        return tokens[-1] in episode.stop_ids or any(ends)
