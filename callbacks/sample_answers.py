import logging

from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm.errors import at_least, printable
from stagelm.generation.answers import Answer
from stagelm.training.trainers import data_of, module_of, tensorboards_of

log = logging.getLogger(__name__)


class SampleAnswers(Callback):
    """At each validation, show a few generated answers on TensorBoard's Text tab.

    Args:
        count: How many validation prompts to answer.
    """

    def __init__(self, count: int = 4) -> None:
        at_least(0, count=count)
        self.count, self._is_on = count, False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        need = _unmet_need(trainer)
        self._is_on = self.count > 0 and need is None
        if need and self.count and stage == "fit" and trainer.is_global_zero:
            log.warning(f"SampleAnswers shows nothing, since it needs {need}")

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, data = module_of(trainer), data_of(trainer)
        if not (self._is_on and module and data) or trainer.sanity_checking:
            return
        answers = module.answer(data.sample_examples(self.count))  # on every rank, as FSDP needs
        for logger in tensorboards_of(trainer) if trainer.is_global_zero else ():
            logger.experiment.add_text(
                "valid/answers", "\n\n---\n\n".join(map(_markdown, answers)), trainer.global_step
            )


def _unmet_need(trainer: Trainer) -> str | None:
    module = module_of(trainer)
    if not (module and module.writes_text):
        return "a stagelm module that writes text"
    if data_of(trainer) is None:
        return "a stagelm datamodule, to take its prompts from"
    return None if tensorboards_of(trainer) else "a TensorBoardLogger"


def _markdown(answer: Answer) -> str:
    """As a code block, where neither Markdown nor HTML means anything."""
    parts = {"prompt": answer.prompt[-600:], "expected": answer.expected or "", "generated": answer.generated}
    return "\n".join(f"    {name + ':':<11}{printable(text, 600)}" for name, text in parts.items())
