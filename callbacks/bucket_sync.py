from contextlib import ExitStack

from lightning.pytorch import Callback, LightningModule, Trainer

from stagelm import ranks
from stagelm.buckets.urls import is_url
from stagelm.runs.run import Run
from stagelm.training import trainers


class BucketSync(Callback):
    """For a Trainer of the user's whose `default_root_dir` is a URL: it is that run's one writer while it fits."""

    def __init__(self) -> None:
        self._writing = ExitStack()

    @classmethod
    def add_to(cls, trainer: Trainer) -> None:
        """From the `setup` of a callback that writes to the run."""
        if is_url(trainer.default_root_dir) and not trainers.callbacks_of(trainer, cls):
            trainers.all_callbacks(trainer).append(cls())

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not trainers.is_dry_run(trainer):
            ranks.on_first(lambda: self._writing.enter_context(Run(trainer.default_root_dir, False).uploading()))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._writing.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._writing.__exit__(type(exception), exception, None)
