"""A few of the prompts that a finished run was validated on."""

import logging
import os
from copy import deepcopy
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from transformers import TokenizersBackend

from stagelm.cli import config_files
from stagelm.cli.modules import arguments_for
from stagelm.datamodules import PreferenceData, PromptData, SupervisedData
from stagelm.errors import StagelmError, printable
from stagelm.rollouts.prompts import Prompt

log = logging.getLogger(__name__)

_DATA = {kind.__name__: kind for kind in (SupervisedData, PromptData, PreferenceData)}


class _WithTokenizer(LightningModule):
    def __init__(self, tokenizer: TokenizersBackend) -> None:
        super().__init__()
        self.tokenizer = deepcopy(tokenizer)


def validation_prompts(run: Path, tokenizer: TokenizersBackend, count: int) -> list[list[int]]:
    """Of plain text, the first half. Empty if the data is gone, or is read by a datamodule of the user's own."""
    try:
        examples = _examples(config_files.of_run(run), tokenizer, count)
    except (StagelmError, AttributeError, LookupError, TypeError) as error:  # its config may be anything
        log.warning(printable(f"The validation rows of {run} could not be read: {error}", 400))
        return []
    return [
        own.tokens
        if isinstance(own, Prompt)
        else own.tokens[: own.prompt_length or (len(own.tokens) + 1) // 2].tolist()
        for own in examples
    ]


def _examples(config: dict[str, Any], tokenizer: TokenizersBackend, count: int) -> list[Any]:
    kind = _DATA[config["data"]["class_path"].rpartition(".")[2]]
    settings = config["data"]["init_args"]
    cache = settings.get("cache_dir")  # one of another machine's is not made here
    data = kind(
        **arguments_for(kind, settings | {"test": None, "cache_dir": cache if cache and Path(cache).is_dir() else None})
    )
    data.trainer = Trainer(accelerator="cpu", devices=1, barebones=True)
    data.trainer.strategy.connect(_WithTokenizer(tokenizer))
    os.environ["PL_GLOBAL_SEED"] = str(int(config["seed_everything"]))  # which chose the held-out rows
    data.setup("validate")
    return data.sample_examples(count)
