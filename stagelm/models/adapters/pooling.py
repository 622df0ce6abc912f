"""How an encoder expects to be given a text, and how its states become one vector."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self, get_args

from transformers import PreTrainedConfig

from stagelm.errors import StagelmError, printable
from stagelm.load_errors import explained
from stagelm.models.bases import Base

log = logging.getLogger(__name__)

PoolingMode = Literal["mean", "cls", "max"]

_FLAGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "mean_sqrt_len_tokens": "mean"}
_E5 = re.compile(r"(^|-)e5-(small|base|large)", re.IGNORECASE)  # their prefix is in the model card alone
_REPLACED_BY_THE_HEAD = ("Transformer", "Pooling", "Normalize")


@dataclass(frozen=True)
class Pooling:
    window: int  # the most tokens that the model reads at once
    mode: PoolingMode = "mean"
    prefix: str = ""  # stands before each text
    pools_prefix: bool = True
    lower_case: bool = False

    @classmethod
    def declared(cls, base: Base, config: PreTrainedConfig, context: int, mode: PoolingMode | None) -> Self:
        """In the files of Sentence Transformers, where the base has them. A `mode` that is given stands."""
        read = base.read_json
        with explained("pooling of", base.name):
            modules = {module["type"].rpartition(".")[2]: module["path"] for module in read("modules.json")}
            pooling = read(str(PurePosixPath(modules["Pooling"], "config.json"))) if "Pooling" in modules else {}
            prompts, text = read("config_sentence_transformers.json"), read("sentence_bert_config.json")
            declared = cls(
                min(text.get("max_seq_length") or context, context),
                mode or _mode(base.name, pooling, getattr(config, "classifier_pooling", "mean")),
                _prefix(base.name, prompts.get("prompts") or {}, prompts.get("default_prompt_name")),
                pooling.get("include_prompt", True),
                text.get("do_lower_case", False),
            )
        for name in modules.keys() - _REPLACED_BY_THE_HEAD:
            log.info(printable(f"The classification head takes the place of the {name} layer of {base.name}"))
        return declared


def _mode(base: str, pooling: dict[str, Any], usual: str) -> Any:
    flags = [name.removeprefix("pooling_mode_") for name in pooling if "pooling_mode_" in name and pooling[name]]
    named = pooling.get("pooling_mode") or flags or usual
    modes = {_FLAGS.get(name, name) for name in ([named] if isinstance(named, str) else named)}
    if len(modes) > 1 or not modes <= set(get_args(PoolingMode)):
        raise StagelmError(
            printable(f"{base} pools by {' and '.join(sorted(modes))}. Set pooling to mean, cls or max.")
        )
    return modes.pop()


def _prefix(base: str, prompts: dict[str, str], default: str | None) -> str:
    by_name = {name.lower(): prompt for name, prompt in prompts.items()}
    e5_prefix = "query: " if _E5.search(Path(base).name) else ""
    return by_name.get("classification") or prompts.get(default or "") or e5_prefix
