"""The default engine: the model that is being trained, in this process."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stagelm.backbones import BackboneAdapter
from stagelm.generation import loop
from stagelm.generation.sampling import Sampling
from stagelm.plan import derive_seed
from stagelm.rollouts.episodes import Episode
from stagelm.tokenization.chat import ChatFormat
from stagelm.tokenization.decoding import decode


@dataclass
class LocalEngine:
    network: Any
    adapter: BackboneAdapter
    chat: ChatFormat
    version: str

    def extend(self, episodes: Sequence[Episode], temperature: float) -> None:
        text = [episode for episode in episodes if not episode.media]
        for group in [text, *([episode] for episode in episodes if episode.media)]:
            requests = list(map(self._request, group))
            completions = loop.complete(
                self.network, requests, self.chat.stop_ids, Sampling(temperature), log_probs=True
            )
            seen = set()
            for episode, request, completion in zip(group, requests, completions, strict=True):
                prompt, tokens = tuple(request.prompt), completion.tokens
                has_stopped = tokens[-1] in self.chat.stop_ids or self._has_stop(episode.stop, tokens)
                episode.sample.append(tokens, completion.log_probs)
                counts = {"prompt_tokens": len(prompt), "cached_tokens": len(prompt) * (prompt in seen)}
                ending = {"finish_reason": "stop" if has_stopped else "length", "weight_version": self.version}
                episode.sample.update_from_meta_info(counts | ending | {"completion_tokens": len(tokens)})
                seen.add(prompt)
                if episode.media and not self.adapter.media_processor.marker_ids.isdisjoint(tokens):
                    episode.sample.fail("the model wrote a placeholder for media")

    def _request(self, episode: Episode) -> loop.Request:
        tokens = episode.sample.tokens
        media = self.adapter.media_inputs(np.array(tokens), episode.media) if episode.media else None
        is_done = partial(self._has_stop, episode.stop) if episode.stop else None
        return loop.Request(tokens, episode.max_new_tokens, derive_seed(episode.seed, len(tokens)), media, is_done)

    def _has_stop(self, stop: tuple[str, ...], tokens: Sequence[int]) -> bool:
        """A token has a byte or more, so a text that has just appeared lies within that many of the last ones."""
        return any(text in decode(self.chat.tokenizer, tokens[-len(text.encode()) - 1 :]) for text in stop)
