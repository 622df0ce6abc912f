from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm.contracts import Answer, LanguageModule, boards_of, data_of
from stagelm.errors import at_least, printable


class SampleAnswers(Callback):
    """At each validation, show a few generated answers on TensorBoard's Text tab.

    Args:
        count: How many validation prompts to answer.
    """

    def __init__(self, count: int = 4) -> None:
        at_least(0, count=count)
        self._count = count

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        boards = boards_of(trainer)
        data = data_of(trainer)
        if not (self._count and boards and data and isinstance(pl_module, LanguageModule)) or trainer.sanity_checking:
            return
        answers = pl_module.answer(data.sample_examples(self._count))  # on every rank, as FSDP needs
        for board in boards if trainer.is_global_zero else ():
            board.experiment.add_text("valid/answers", "\n\n---\n\n".join(map(_markdown, answers)), trainer.global_step)


def _markdown(answer: Answer) -> str:
    """As a code block, where neither Markdown nor HTML means anything."""
    parts = {"prompt": answer.prompt[-600:], "expected": answer.expected, "generated": answer.generated}
    return "\n".join(f"    {name + ':':<11}{printable(text, 600)}" for name, text in parts.items())
