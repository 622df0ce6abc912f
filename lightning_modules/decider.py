"""A pretrained decoder or encoder that chooses among options, with calibrated probabilities."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagelm import progress, ranks
from stagelm.batch import Ids
from stagelm.decisions.backbone import DecisionBackbone, OrderSetting
from stagelm.decisions.calibration import Scored, Validation, metrics_of
from stagelm.decisions.encoder_layout import EncoderLayout
from stagelm.decisions.inference import Answers, answers_of, as_answers
from stagelm.decisions.layout import BaseLayout, DecisionBatch, DecisionExample, ReadoutKind
from stagelm.decisions.linear_head import LinearHead, readout_for
from stagelm.decisions.readout import cross_entropy
from stagelm.errors import StagelmError, counted
from stagelm.evaluation.collected import over_ranks
from stagelm.generation.answers import Answer
from stagelm.hardware import placed
from stagelm.lightning_modules.lora import LoraLM
from stagelm.models.adapters.encoder import EncoderAdapter, micro_batches
from stagelm.models.adapters.pooling import PoolingMode
from stagelm.models.scoring import evaluating
from stagelm.training import checkpoints, defaults, trainers
from stagelm.training.defaults import Profile, Schedule
from stagelm.training.outcome import Outcome

log = logging.getLogger(__name__)


class Decider(LoraLM):
    """A readout on a Hugging Face model, to answer the questions of `DecisionData` in one forward pass.

    A decoder reads any question and its options. An encoder is far faster, and knows the labels of one table.
    Beside these settings it takes those of `LoraLM`. With `lora_rank` 0, an encoder is trained in full.

    Args:
        base: A hub name, a model folder or a run folder. A finished Decider is trained further.
        readout: For a decoder: pointer compares the decide position with each option; token scores a letter for each.
        order: For a decoder: whether the state or the question comes first. auto takes the cheaper one on the data.
        pooling: For an encoder: how a text's token states become one. The default is what the base declares, or mean.
        prefix: For an encoder: what stands before each text. The default is what the base declares.
    """

    kind = "Decider"
    is_additive = True
    batch_type = DecisionBatch
    writes_text = False
    answer_metrics = ("accuracy", "macro_f1")
    root_methods = ("_pooled",)
    backbone: DecisionBackbone

    def __init__(
        self,
        base: str,
        *,
        readout: ReadoutKind = "pointer",
        order: OrderSetting = "auto",
        pooling: PoolingMode | None = None,
        prefix: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(base, **kwargs)
        settings = self.backbone.settings()
        self.backbone = DecisionBackbone(**settings, readout=readout, order=order, pooling=pooling, prefix=prefix)
        self._has_warned = False
        self.validated: Sequence[Scored] = ()  # at a fit's latest validation

    @property
    def layout(self) -> BaseLayout:
        return self.backbone.layout

    def suggested(self, data: Profile) -> Schedule | None:
        if not isinstance(self.adapter, EncoderAdapter):
            return None
        backbone = self.backbone
        return defaults.for_encoder(data, backbone.hidden_size, backbone.num_layers, bool(backbone.lora_rank))

    def build(self) -> None:
        super().build()
        self.readout = readout_for(self.layout, self.causal_lm)
        if self.backbone.earlier and self.backbone.source.folder:
            self.readout.load(self.backbone.source.folder)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        data, head, layout = trainers.data_of(self.trainer), self.readout, self.layout
        if not (data and isinstance(head, LinearHead) and isinstance(layout, EncoderLayout) and layout.table):
            return
        if head.labels != layout.table.keys:
            raise StagelmError(
                "This Decider's head has other labels than the data. Make its run the base of a new one."
            )
        if head.is_new.any() and not self._is_restored:
            first = list(data.training_examples(stages=1))
            self._fit_head(head, layout.examples_for_the_head(first, data.training_examples()))

    def _fit_head(self, head: LinearHead, examples: list[DecisionExample]) -> None:
        """On the base as it is, so that training begins with a good classifier, whose gradients harm no feature."""
        batches = micro_batches([example.tokens for example in examples])
        batches += [[]] * (-len(batches) % ranks.count())
        share = progress.shown(batches[ranks.rank() :: ranks.count()], "Fitting the head", "batches")
        with evaluating(self), self.trainer.precision_plugin.forward_context():
            shares = ranks.gather([self._pooled(texts).cpu() for texts in share])
        hidden = torch.cat([part for turn in zip(*shares, strict=True) for part in turn])
        checkpoints.reshard(self)
        weights = [head.weight.detach(), head.bias.detach()]
        whole = [checkpoints.unsharded(weight).cpu() for weight in weights]
        for weight, fitted in zip(weights, ranks.on_first(lambda: head.fitted(hidden, examples, *whole)), strict=True):
            weight.copy_(checkpoints.shard_like(fitted, weight))
        head.is_new.fill_(False)

    def _pooled(self, texts: list[Ids]) -> Tensor:
        assert isinstance(self.adapter, EncoderAdapter)
        return self.adapter.pooled(self.causal_lm, texts)

    def forward(self, batch: DecisionBatch) -> Outcome:  # type: ignore[override]
        model, examples = self.causal_lm, batch.examples
        hidden = self.hidden_states(batch)
        scores = self.readout(hidden, examples, batch.example_nodes, lambda x: self.adapter.logits(model, x))
        targets, labels = self.readout.targets(examples, scores.shape[1])
        correct = (scores.argmax(-1) == placed(labels, scores.device)).sum()
        loss = cross_entropy(scores, placed(targets, scores.device)).sum()
        return Outcome(loss, len(labels), {"accuracy": correct}, Scored(scores.detach(), targets, labels))

    def predict_step(self, batch: DecisionBatch, batch_idx: int, dataloader_idx: int = 0) -> list[Answers]:
        """For each record, its answers by question id, as `Predictor` gives them."""
        batch = self.as_batch(batch)
        return answers_of(batch.records, self.readout.probabilities(self(batch).details.scores, batch.examples))

    def graded(self, batch: DecisionBatch) -> list[Answer]:
        groups = self.step_runner.micro_batches.split(batch)
        parts = list(map(batch.select, groups)) if len(groups) > 1 else [batch]
        return [answer for part in parts for answer in self._as_answers(part, self(part).details)]

    def _as_answers(self, batch: DecisionBatch, scored: Scored) -> list[Answer]:
        return as_answers(batch.records, self.readout.probabilities(scored.scores, batch.examples))

    # A fit needs all of a validation's scores at once, for the temperature.

    def update_metrics(self, batch: DecisionBatch, tags: list[str]) -> None:
        scored = self(batch).details
        answers = self._as_answers(batch, scored)
        scored = replace(scored, scores=scored.scores.cpu(), targets=scored.targets.to_sparse())
        kept = scored if trainers.is_fitting(self.trainer) else scored.outcomes(float(self.readout.temperature))
        self.collected.add_answers(tags, answers, (kept, len(batch.records)))

    def on_validation_epoch_end(self) -> None:
        """A fit sets the temperature anew at each validation, so the best checkpoint is the best once calibrated."""
        metrics = {}
        for tag, details in over_ranks(self.collected.details).items():  # all files together come first
            parts, rows = zip(*details, strict=True)
            if tag == "valid/{}" and trainers.is_fitting(self.trainer):
                self.validated = parts
                metrics["valid/temperature"] = self._calibrate(Validation(parts), sum(rows))
            if trainers.is_fitting(self.trainer):
                parts = (Validation(parts).outcomes(float(self.readout.temperature)),)
            found = metrics_of(np.concatenate(parts))
            metrics |= {tag.replace("{}", name, 1): value for name, value in found.items()}
        self.step_runner.log_evaluation(metrics | self.collected.compute(self.derive_metrics) | metrics)

    on_test_epoch_end = on_validation_epoch_end

    def _calibrate(self, scored: Validation, rows: int) -> float:
        earlier = float(self.readout.temperature)
        refitted = scored.refitted(earlier, rows)
        if refitted is None and self.trainer.is_global_zero and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The temperature stays {earlier:.3g}: {counted(rows, 'validation row')} are too few to show a better "
                "one. For calibrated probabilities, validate on 200 or more"
            )
        temperature = float(self.readout.temperature.fill_(refitted or earlier))
        for logger in trainers.tensorboards_of(self.trainer) if self.trainer.is_global_zero else ():
            diagram = scored.reliability_diagram(temperature)
            logger.experiment.add_image("valid/reliability", diagram, self.global_step, dataformats="HWC")
        return temperature
