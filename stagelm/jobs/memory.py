"""What to say when a run is out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm.buckets.mirror import shown
from stagelm.errors import StagelmError, is_out_of_memory
from stagelm.runs.config import Config, section
from stagelm.runs.run import Run
from stagelm.training import trainers
from stagelm.training.micro_batches import is_additive


class _Place(Callback):
    """Lightning forgets what it was doing before it passes an error on."""

    text = ""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.text = f"at step {trainer.global_step + 1:,}"

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self.on_train_start(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.text = "in the validation"
        if trainers.is_fitting(trainer):
            self.text += f" after step {trainer.global_step:,}"

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_start(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.text = "in the test"


@contextmanager
def explained(trainer: Trainer, config: Config) -> Iterator[None]:
    place = _Place()
    trainers.all_callbacks(trainer).insert(0, place)
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        remedies = [
            *(_for_a_batch(config, is_additive(type(trainer.lightning_module))) if place.text else ()),
            *_for_the_weights(config),
        ]
        lines = [
            f"Out of memory {place.text or 'while loading'}. What would lower it:",
            *(f"  {remedy}" for remedy in remedies),
        ]
        last = Run.of(trainer).checkpoint("last")
        if last.exists() and trainer.state.fn == "fit":
            lines.append(
                f"{shown(last)} is whole. Settings without a star can be added to this command, which resumes from it."
            )
            lines.append("Those with a star shape training, and need a new --run_dir.")
        else:
            lines = [line.removesuffix(" *") for line in lines]
        raise StagelmError("\n".join(lines)) from None


def _for_a_batch(config: Config, can_be_split: bool) -> Iterator[str]:
    model, data = section(config, "model"), section(config, "data")
    if "tokens_per_pass" in model and can_be_split:
        yield f"--model.tokens_per_pass {(model['tokens_per_pass'] or 512) // 2 or 1}, or lower"
    if model.get("activation_checkpointing") is False:
        yield "--model.activation_checkpointing true"
    for name in ("batch_size", "max_length"):
        yield f"a lower --data.{name} (now {data.get(name) or 'set by each stage'}) *"
    for name in ("group_size", "max_new_tokens", "steps"):
        if name in model:
            yield f"a lower --model.{name} (now {model[name]}) *"


def _for_the_weights(config: Config) -> Iterator[str]:
    model = section(config, "model")
    if model.get("lora_rank") == 0:
        yield "--model.lora_rank 16, in place of training all weights *"
    elif model.get("dtype") not in (None, "nf4"):
        yield "--model.dtype nf4, or less so int8" if model["dtype"] in ("auto", "float32") else "--model.dtype nf4"
    yield f"a smaller {'--model.base' if 'base' in model else '--model.hidden_size or --model.num_layers'} *"
    yield "more devices, with --trainer.strategy fsdp"
