"""What to say when a run is out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm.errors import StagelmError, is_out_of_memory
from stagelm.lightning_modules.passes import is_additive
from stagelm.training import checkpoints, trainers


class _Place(Callback):
    """Lightning forgets what it was doing before it passes an error on."""

    text = ""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.text = f"at step {trainer.global_step + 1:,}"

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self.on_train_start(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.text = "in the validation" + f" after step {trainer.global_step:,}" * trainers.is_fitting(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_start(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.text = "in the test"


@contextmanager
def explained(trainer: Trainer, config: dict[str, Any]) -> Iterator[None]:
    place = _Place()
    trainers.callbacks_of(trainer).insert(0, place)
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
        last = checkpoints.folder_of(trainer) / "last.ckpt"
        if last.exists() and trainer.state.fn == "fit":
            lines.append(
                f"{last} is whole. Settings without a star can be added to this command, which resumes from it."
            )
            lines.append("Those with a star shape training, and need a new --run_dir.")
        else:
            lines = [line.removesuffix(" *") for line in lines]
        raise StagelmError("\n".join(lines)) from None


def _for_a_batch(config: dict[str, Any], takes_passes: bool) -> Iterator[str]:
    model, data = (config[name].get("init_args", {}) for name in ("model", "data"))
    if "tokens_per_pass" in model and takes_passes:
        yield f"--model.tokens_per_pass {(model['tokens_per_pass'] or 512) // 2 or 1}, or lower"
    if model.get("activation_checkpointing") is False:
        yield "--model.activation_checkpointing true"
    yield f"a lower --data.batch_size (now {data.get('batch_size')}) *"
    yield f"a lower --data.max_length (now {data.get('max_length')}) *"
    for name in ("group_size", "max_new_tokens", "steps"):
        if name in model:
            yield f"a lower --model.{name} (now {model[name]}) *"


def _for_the_weights(config: dict[str, Any]) -> Iterator[str]:
    model = config["model"].get("init_args", {})
    if model.get("lora_rank") == 0:
        yield "--model.lora_rank 16, in place of training all weights *"
    elif model.get("dtype") not in (None, "nf4"):
        yield "--model.dtype nf4" + ", or less so int8" * (model["dtype"] in ("auto", "float32"))
    yield f"a smaller {'--model.base' if 'base' in model else '--model.hidden_size or --model.num_layers'} *"
    yield "more devices, with --trainer.strategy fsdp"
