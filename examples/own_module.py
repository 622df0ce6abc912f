"""A LightningModule of your own on stagelm's data, with its readers, chat templates, loss masks and token cache.

python own_module.py HuggingFaceTB/SmolLM2-135M-Instruct train.jsonl
"""

import sys

import torch
from lightning.pytorch import LightningModule, Trainer
from transformers import AutoModelForCausalLM, AutoTokenizer

from stagelm.batch import Batch
from stagelm.callbacks import BestCheckpoint, WarmupCosine
from stagelm.datamodules import SupervisedData


class PlainLM(LightningModule):
    def __init__(self, base: str) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(base)  # all that the datamodule asks for
        self.model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).train()

    def training_step(self, batch: Batch) -> torch.Tensor:
        loss = self.model(**batch.padded()).loss
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Batch) -> None:
        self.log("valid/loss", self.model(**batch.padded()).loss, prog_bar=True, batch_size=len(batch.examples))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def main(base: str, train: str) -> Trainer:
    trainer = Trainer(default_root_dir="runs/own", callbacks=[WarmupCosine(), BestCheckpoint()])
    trainer.fit(PlainLM(base), datamodule=SupervisedData(train, epochs=2, batch_size=8))
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
