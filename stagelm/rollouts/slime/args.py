"""The `args` that such a function is given."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import urllib3

from stagelm.encoding.chat import ChatFormat
from stagelm.errors import StagelmError
from stagelm.models.adapters.base import context_window
from stagelm.rollouts import routing

IN_THIS_PROCESS = "policy.invalid"  # stands for the engine's host, if there is no server

_AS_SETTINGS = {
    "reward_key": "reward_key",
    "n_samples_per_prompt": "group_size",
    "rollout_temperature": "temperature",
    "rollout_max_response_len": "max_new_tokens",
}


class Args(Namespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"args has no {name}; give it one with slime_args")


def check_args(slime_args: Mapping[str, Any] | None) -> None:
    for name in _AS_SETTINGS.keys() & (slime_args or {}):
        raise StagelmError(f"slime_args cannot have {name}, since training must know it too. Set {_AS_SETTINGS[name]}.")


def make_args(settings: Mapping[str, Any], chat: ChatFormat, model: Any, routing_shape: routing.Shape | None) -> Args:
    """Those of slime's flags that have a counterpart among GRPO's `settings`, and then `slime_args`."""
    server, config = urllib3.util.parse_url(settings["server_url"] or ""), model.config.get_text_config()
    address = {"sglang_router_ip": server.host or IN_THIS_PROCESS, "sglang_router_port": server.port or 80}
    off = ("partial_rollout", "ci_test", "rollout_skip_special_tokens")
    unset = ["group_rm", "rollout_stop", "rollout_stop_token_ids", "sglang_speculative_algorithm"]
    unset += ["custom_rm_path", "rm_type"]
    values = {
        "hf_checkpoint": settings["base"],
        "tokenizer": chat.tokenizer,
        "vocab_size": config.vocab_size,
        "num_layers": getattr(config, "num_hidden_layers", None),
        "moe_router_topk": routing_shape and routing_shape[1],
        "use_rollout_routing_replay": bool(routing_shape),
        "apply_chat_template": True,
        "rollout_top_p": 1.0,
        "rollout_top_k": -1,
        "rollout_max_context_len": context_window(config),
    }
    values |= {name: settings[setting] for name, setting in _AS_SETTINGS.items()}
    return Args(**dict.fromkeys(off, False) | dict.fromkeys(unset) | address | values | (settings["slime_args"] or {}))
