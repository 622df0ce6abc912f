"""Keep the keys and values of prefixes that come up again and again, such as one long list of options."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from stagelm.batch import Ids

_SHORTEST = 32  # below this, a second pass costs more than it saves
_REMEMBERED, _KEPT_TOKENS = 256, 16_384
_PACKED_TOKENS = 512  # continuations in one pass; their attention to one another is masked, but computed


class PrefixCache:
    def __init__(self, decoder: Any, takes_masks: bool) -> None:
        self._decoder, self._takes_masks = decoder, takes_masks
        self._seen = LRUCache[bytes, None](_REMEMBERED)
        self._kept = LRUCache[bytes, tuple[Any, Tensor]](_KEPT_TOKENS, lambda kept: min(len(kept[1]), _KEPT_TOKENS))

    def is_worth_keeping(self, prefix: Ids) -> bool:
        """Only from a prefix's second batch on, since within one batch the tree shares it anyway."""
        key = prefix.tobytes()
        is_known = key in self._seen or key in self._kept
        self._seen[key] = None
        return is_known and len(prefix) >= _SHORTEST

    def hidden_states(self, prefix: Ids, continuations: Sequence[Ids]) -> tuple[Tensor, list[Ids]]:
        """[nodes, hidden], and for each continuation the nodes of its whole row."""
        cache, states = self._take(prefix)
        parts, packed = [states], list[Ids]()
        for continuation in continuations:
            if packed and (not self._takes_masks or sum(map(len, packed)) + len(continuation) > _PACKED_TOKENS):
                parts.append(self._continue(cache, len(prefix), packed))
                packed = []
            packed.append(continuation)
        parts.append(self._continue(cache, len(prefix), packed))
        self._kept[prefix.tobytes()] = cache, states  # only now, since a pass that is interrupted leaves it too long
        ends = len(prefix) + np.cumsum([len(continuation) for continuation in continuations])
        rows = [np.r_[: len(prefix), end - len(ids) : end] for ids, end in zip(continuations, ends, strict=True)]
        return torch.cat(parts), rows

    def _take(self, prefix: Ids) -> tuple[Any, Tensor]:
        key = prefix.tobytes()
        if key in self._kept:
            return self._kept.pop(key)
        output = self._decoder(input_ids=self._row([prefix]), use_cache=True)
        return output.cache, output.last_hidden_state[0]

    def _continue(self, cache: Any, start: int, continuations: list[Ids]) -> Tensor:
        tokens, options = self._row(continuations), {}
        if len(continuations) > 1:
            owners = self._row([np.full(len(ids), i) for i, ids in enumerate(continuations)])
            visible = torch.nn.functional.pad((owners == owners.T).tril(), (start, 0), value=True)
            options["attention_mask"] = torch.where(visible, 0, -torch.inf).to(self._decoder.dtype)[None, None]
            options["position_ids"] = self._row([start + np.arange(len(ids)) for ids in continuations])
        states = self._decoder(input_ids=tokens, cache=cache, use_cache=True, **options).last_hidden_state[0]
        cache.crop(-tokens.shape[1])
        return states

    def _row(self, parts: Sequence[Ids]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts))[None].to(self._decoder.device)
