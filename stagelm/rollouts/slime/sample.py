"""A sample with the methods and fields that slime's has besides ours."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Self

import numpy as np

from stagelm.errors import BadRowError
from stagelm.rollouts import routing
from stagelm.rollouts.sample import Sample
from stagelm.rollouts.slime.args import Args

_UNUSED = ("rollout_id", "custom_rm_path", "rollout_top_p_token_ids", "rollout_top_p_token_offsets")


class SlimeSample(Sample):
    """`slime.utils.types.Sample`."""

    def __init__(self, **values: Any) -> None:
        own = {item.name: values.pop(item.name) for item in fields(Sample) if item.name in values}
        super().__init__(**own)
        self.extra |= values

    def __getattr__(self, name: str) -> Any:
        defaults: dict[str, Any] = dict.fromkeys(_UNUSED) | {"apply_chat_template_kwargs": {}}
        return self.extra.get(name, defaults[name]) if name in defaults else super().__getattr__(name)

    @classmethod
    def of(cls, sample: Sample, prompt: str | None) -> Self:
        """It shares the sample's lists and dicts. `prompt` is the text that the chat template made."""
        return cls(**vars(sample) | {"prompt": prompt or sample.prompt})

    def get_reward_value(self, args: Args) -> float:
        return self.reward_value(args.reward_key)

    def update_from_meta_info(self, *arguments: Any) -> None:
        """slime's takes `args` first."""
        *args, meta_info = arguments
        if args and meta_info.get("routed_experts") is not None:
            shape = len(self.tokens), args[0].num_layers, args[0].moe_router_topk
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
        tokens, log_probs = (np.ravel([] if own is None else own).tolist() for own in (tokens, log_probs))
        if trainable and len(log_probs) != len(tokens):
            raise BadRowError(f"{len(tokens)} trainable tokens came with {len(log_probs)} log-probs")
        self.append(tokens, log_probs if trainable else None)
        self.response += text or ""
        status = self.status
        if meta_info:
            self.update_from_meta_info(*[args] * bool(args), meta_info)
        if not update_terminal_info:
            self.status = status
