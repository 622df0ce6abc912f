"""A sample with the methods and fields that slime's has besides ours."""

from collections.abc import Mapping
from dataclasses import fields
from itertools import groupby
from typing import Any, Self

import numpy as np

from stagelm.encoding.decoding import decode
from stagelm.errors import BadRowError
from stagelm.rollouts import routing
from stagelm.rollouts.sample import Sample
from stagelm.rollouts.slime.args import Args

_UNUSED = ("rollout_id", "custom_rm_path", "rollout_top_p_token_ids", "rollout_top_p_token_offsets")


class SlimeSample(Sample):
    """`slime.utils.types.Sample`."""

    def __init__(self, **values: Any) -> None:
        known = {item.name: values.pop(item.name) for item in fields(Sample) if item.name in values}
        super().__init__(**known)
        self.extra |= values

    def __getattr__(self, name: str) -> Any:
        defaults: dict[str, Any] = dict.fromkeys(_UNUSED) | {"apply_chat_template_kwargs": {}}
        return self.extra.get(name, defaults[name]) if name in defaults else super().__getattr__(name)

    @classmethod
    def of(cls, sample: Sample, args: Args) -> Self:
        """It shares the sample's lists and dicts."""
        ids = sample.tokens[: len(sample.tokens) - sample.response_length]
        prompt = _as_text(ids, args.tokenizer) if args.apply_chat_template else sample.prompt
        return cls(**vars(sample) | {"prompt": prompt})

    def get_reward_value(self, args: Args) -> float:
        return self.reward_value(args.reward_key)

    def update_from_meta_info(self, *arguments: Any) -> None:
        """slime's takes `args` first."""
        args, meta_info = arguments[0] if len(arguments) == 2 else None, arguments[-1]
        if args and meta_info.get("routed_experts") is not None:
            shape = len(self.tokens), args.num_layers, args.moe_router_topk
            routing.extend(self, routing.decoded(meta_info["routed_experts"], *shape))
        super().update_from_meta_info(meta_info)

    def append_response_tokens(
        self,
        args: Args | None = None,
        *,
        tokens: Any = None,
        log_probs: Any = None,
        trainable: bool = True,
        meta_info: Mapping[str, Any] | None = None,
        text: str | None = None,
        update_terminal_info: bool = True,
    ) -> None:
        tokens, log_probs = (np.ravel([] if given is None else given).tolist() for given in (tokens, log_probs))
        if trainable and len(log_probs) != len(tokens):
            raise BadRowError(f"{len(tokens)} trainable tokens came with {len(log_probs)} log-probs")
        held = {name: getattr(self, name) for name in ("tokens", "loss_mask", "rollout_log_probs")}
        self.append(tokens, log_probs if trainable else None)
        for name, values in held.items():  # slime extends these in place, and functions rely on it
            if values is not None:
                values[:] = getattr(self, name)
                setattr(self, name, values)
        self.response += text or ""
        status = self.status
        if meta_info:
            self.update_from_meta_info(args, meta_info)
        if not update_terminal_info:
            self.status = status


def _as_text(ids: list[int], tokenizer: Any) -> str:
    """A tokenizer that puts a space after each marker would put a second one there."""
    text = decode(tokenizer, ids)
    if tokenizer.encode(text, add_special_tokens=False) == ids:
        return text
    markers = tokenizer.added_tokens_decoder
    return "".join(decode(tokenizer, list(run)) for _, run in groupby(ids, markers.__contains__))
