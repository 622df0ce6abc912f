"""A pretrained decoder that chooses among options, with calibrated probabilities."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from stagelm import checkpoints, ranks, result
from stagelm.batch import Batch
from stagelm.contracts import boards_of
from stagelm.decisions import delimiters
from stagelm.decisions.calibration import Scored
from stagelm.decisions.layout import Layout, ReadoutKind
from stagelm.decisions.readout import READOUT_FILE, Readout, cross_entropy, targets_of
from stagelm.errors import StagelmError, at_least
from stagelm.lightning_modules.base import BaseModule
from stagelm.lightning_modules.optimizers import OptimizerFactory
from stagelm.lightning_modules.pretrained import FrozenType, MediaOptions, Pretrained
from stagelm.lightning_modules.tallies import Outcome


class Decider(Pretrained, BaseModule):
    """LoRA and a readout on a Hugging Face decoder, to answer the questions of `DecisionData` in one forward pass.

    Args:
        base: A hub name, a model folder or a run folder. A finished Decider is trained further.
        revision: A branch, tag or commit on the hub. The run records the commit, and resumes from it.
        readout: pointer compares the decide position with each option; token scores a letter for each.
        order: Whether the state or the question comes first. auto takes the one that is cheaper on the data.
        lora_rank: The adapter's rank.
        lora_alpha: The adapter's output is scaled by this over the rank.
        lora_dropout: On the adapter's input.
        lora_targets: all, dense, attn or qv; or a list of layer names.
        backbone_adapter: auto, text, vision, or your own subclass of BackboneAdapter as module:Class.
        media_options: Arguments for the image and video processors, as in {video: {num_frames: 16}}.
        dtype: Of the frozen weights. auto follows the trainer's precision.
        attention: A Transformers attention implementation, used with padded rows. Left out: prefix trees if possible.
        trust_remote_code: Run the Python code that comes with the base.
        weight_decay: AdamW's, on matrices only.
        betas: AdamW's.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        compile: Put each block through torch.compile. Meant for GPUs; on a CPU our own kernels are faster.
        optimizer: Makes an optimizer from parameter groups, in place of AdamW. The stage sets its rate.
    """

    kind = "Decider"
    takes = "DecisionData"

    def __init__(
        self,
        base: str,
        revision: str | None = None,
        readout: ReadoutKind = "pointer",
        order: Literal["auto", "state_first", "question_first"] = "auto",
        lora_rank: int = 16,
        lora_alpha: float = 32,
        lora_dropout: float = 0.05,
        lora_targets: str | list[str] = "all",
        backbone_adapter: str = "auto",
        media_options: MediaOptions = None,
        dtype: FrozenType = "auto",
        attention: str | None = None,
        trust_remote_code: bool = False,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.95),
        activation_checkpointing: bool = False,
        compile: bool = False,
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        super().__init__(optimizer, weight_decay, betas)
        at_least(1, lora_rank=lora_rank)
        if readout not in ("pointer", "token"):
            raise StagelmError(f"readout is {readout}; it can be pointer or token.")
        if order not in ("auto", "state_first", "question_first"):
            raise StagelmError(f"order is {order}; it can be auto, state_first or question_first.")
        base = str(base)
        self.save_hyperparameters(ignore="optimizer", logger=False)
        self.check_backbone_settings()
        self._scored: dict[str, list[Scored]] = defaultdict(list)

    @cached_property
    def _earlier(self) -> dict[str, Any] | None:
        """The layout of the Decider that this one starts from, if any."""
        earlier = result.read_record(self._folder).get("decider") if self._folder else None
        if earlier and earlier["readout"] != self.hparams["readout"]:
            raise StagelmError(
                f"{self._source} is a Decider with the {earlier['readout']} readout. Set readout to that."
            )
        return earlier

    @cached_property
    def layout(self) -> Layout:
        layout = Layout(self.prepare_tokenizer(), self.adapter.placeholder, self.hparams["readout"])
        if self._earlier:
            layout.restore(self._earlier)
        if self.hparams["order"] != "auto":
            layout.order = self.hparams["order"]
        return layout

    def add_tokens(self) -> list[int]:
        return delimiters.choose(self.tokenizer)

    def trained_rows(self, model: PreTrainedModel, tables: list[str]) -> dict[str, list[int]]:
        """Unused tokens were never trained, so their rows are too. The head never has to write a delimiter."""
        head = model.get_output_embeddings()
        return {name: list(self.layout.marks) for name in tables if model.get_submodule(name) is not head}

    def build(self) -> None:
        if self._folder and result.is_lora(self._folder) and not self._earlier:
            raise StagelmError(
                f"{self._source} holds an adapter, to which a Decider cannot add its delimiters. Use "
                "`stagelm export --format merged` as the base."
            )
        super().build()
        self.readout = Readout(self.hparams["readout"], self._core.get_output_embeddings().weight.shape[1])
        if self._earlier and self._folder:
            self.readout.load(self._folder)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.global_step == 0:  # that of an earlier Decider was fitted for other weights
            self.readout.temperature.fill_(1)

    def forward(self, batch: Batch) -> Outcome:
        core, adapter = self._core, self.adapter
        examples: Any = batch.examples
        hidden = adapter.hidden_states(core, batch)
        scores = self.readout(hidden, examples, batch.example_nodes, lambda states: adapter.logits(core, states))
        targets, labels = targets_of(examples, scores.shape[1]), torch.tensor([e.label for e in examples]).long()
        correct = (scores.argmax(-1) == labels.to(scores.device)).sum()
        loss = cross_entropy(scores, targets.to(scores.device)).sum()
        return Outcome(loss, len(examples), {"accuracy": correct}, Scored(scores.detach(), targets, labels))

    # The temperature and the figures need all of an evaluation's scores at once.

    def tally(self, pattern: str, outcome: Outcome) -> None:
        scored = outcome.details
        self._scored[pattern].append(Scored(scored.scores.cpu(), scored.targets, scored.labels))

    def evaluation_figures(self) -> dict[str, float]:
        """A fit sets the temperature anew at each validation, so the best checkpoint is the best once calibrated."""
        shares, self._scored = ranks.gather(dict(self._scored)), defaultdict(list)
        scored = {tags: Scored.joined([part for share in shares for part in share[tags]]) for tags in shares[0]}
        temperature: Tensor = self.readout.temperature
        figures = {}
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            figures["valid/temperature"] = float(temperature.fill_(scored["valid/{}"].best_temperature()))
            for board in boards_of(self.trainer) if self.trainer.is_global_zero else ():
                diagram = scored["valid/{}"].reliability_diagram(float(temperature))
                board.experiment.add_image("valid/reliability", diagram, self.global_step, dataformats="HWC")
        for tags, part in scored.items():
            figures |= {tags.replace("{}", name, 1): value for name, value in part.figures(float(temperature)).items()}
        return figures

    def restore(self, checkpoint: dict[str, Any]) -> None:
        super().restore(checkpoint)
        self.layout.restore(checkpoint[checkpoints.STATE]["layout"])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.STATE]["layout"] = self.layout.settings()

    def save_model(self, folder: Path, step: int, valid_loss: float | None) -> None:
        checkpoints.reshard(self)
        weights = checkpoints.full_state(self.readout)
        facts = {"decider": self.layout.settings()}
        self.save_backbone(folder, step, valid_loss, facts, lambda partial: save_file(weights, partial / READOUT_FILE))
