"""Fit in a plain Trainer, and watch."""

import copy

import torch
from lightning.pytorch import Callback, Trainer
from torch.nn.utils.rnn import pad_sequence

from stagelm.callbacks import BestCheckpoint, StageSwitch, WarmupCosine
from stagelm.lightning_modules import TinyLM
from support.data import TINY

QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)


class Recorder(Callback):
    def __init__(self):
        self.steps, self.starts, self.ends, self.first = [], [], [], None

    def on_train_start(self, trainer, pl_module):
        self.first = copy.deepcopy(getattr(pl_module, "network", None))

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        lr = trainer.optimizers[0].param_groups[0]["lr"]
        self.steps.append((trainer.current_epoch, lr, getattr(batch, "examples", None)))

    def on_train_epoch_start(self, trainer, pl_module):
        self.starts.append(copy.deepcopy(pl_module.state_dict()))

    def on_train_epoch_end(self, trainer, pl_module):
        self.ends.append(copy.deepcopy(pl_module.state_dict()))

    def rows(self, epoch):
        return [(e.file, e.line) for at, _, examples in self.steps if at == epoch for e in examples]


def fit(folder, data, *callbacks, model=None, ckpt_path=None, **options):
    recorder, model = Recorder(), model or TinyLM(**TINY)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "max_epochs": -1}
    standard = [StageSwitch(), WarmupCosine(), BestCheckpoint(), *callbacks, recorder]
    trainer = Trainer(default_root_dir=folder, callbacks=standard, **quiet | options)
    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
    return model, recorder, trainer


def summed_loss(network, examples):
    tokens = pad_sequence([torch.from_numpy(e.tokens) for e in examples], batch_first=True)
    mask = pad_sequence([torch.from_numpy(e.loss_mask) for e in examples], batch_first=True)[:, 1:]
    logits = network(tokens).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits[mask], tokens[:, 1:][mask], reduction="sum"), int(mask.sum())
