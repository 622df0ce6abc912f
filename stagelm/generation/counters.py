"""What an engine counts while it decodes, under SGLang's names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else 0.0


def _count(meta_info: Mapping[str, Any], *names: str) -> int:
    """Versions of SGLang differ in these names, and some send a count under two."""
    return next((meta_info[name] for name in names if meta_info.get(name) is not None), 0)


@dataclass
class SpecInfo:
    """Counters of speculative decoding."""

    spec_accept_token_num: int = 0
    spec_draft_token_num: int = 0
    spec_verify_ct: int = 0
    completion_token_num: int = 0

    @property
    def spec_accept_rate(self) -> float:
        return _ratio(self.spec_accept_token_num, self.spec_draft_token_num)

    @property
    def spec_accept_length(self) -> float:
        return _ratio(self.completion_token_num, self.spec_verify_ct)

    def add(self, meta_info: Mapping[str, Any]) -> None:
        self.spec_accept_token_num += _count(meta_info, "spec_accept_token_num", "spec_num_correct_drafts")
        self.spec_draft_token_num += _count(meta_info, "spec_draft_token_num", "spec_num_proposed_drafts")
        self.spec_verify_ct += _count(meta_info, "spec_verify_ct")
        self.completion_token_num += _count(meta_info, "completion_tokens")


@dataclass
class PrefixCacheInfo:
    cached_tokens: int = 0
    total_prompt_tokens: int = 0

    @property
    def prefix_cache_hit_rate(self) -> float:
        return _ratio(self.cached_tokens, self.total_prompt_tokens)

    def add(self, meta_info: Mapping[str, Any]) -> None:
        self.cached_tokens += _count(meta_info, "cached_tokens")
        self.total_prompt_tokens += _count(meta_info, "prompt_tokens")
