"""A pretrained decoder or encoder that chooses among options, with calibrated probabilities."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagelm import progress, ranks
from stagelm.batch import Ids
from stagelm.decisions import abstention
from stagelm.decisions.abstention import NOTHING_KEPT, Abstention, HeldOut, Reading, outcomes_of, readings_of
from stagelm.decisions.backbone import DecisionBackbone, OrderSetting
from stagelm.decisions.calibration import Scored, Validation, metrics_of
from stagelm.decisions.encoder_layout import EncoderLayout
from stagelm.decisions.inference import Answers, answers_of, as_answers
from stagelm.decisions.layout import BaseLayout, DecisionBatch, DecisionExample, EncodedRecord, ReadoutKind
from stagelm.decisions.linear_head import LinearHead, readout_for
from stagelm.decisions.readout import cross_entropy
from stagelm.decisions.scope import clusters_of
from stagelm.errors import StagelmError, counted
from stagelm.evaluation.collected import ROWS_AT_ONCE, over_ranks
from stagelm.generation.answers import Answer
from stagelm.hardware import placed
from stagelm.lightning_modules.lora import LoraLM
from stagelm.models.adapters.encoder import EncoderAdapter, micro_batches
from stagelm.models.adapters.pooling import PoolingMode
from stagelm.models.scoring import evaluating
from stagelm.reading.rows import batched
from stagelm.training import checkpoints, defaults, trainers
from stagelm.training.defaults import Profile, Schedule
from stagelm.training.interfaces import DecisionRecords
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
        self.outcomes: list[abstention.Outcome] = []  # of the held-out rows, once a fit has ended
        self.cross_validated: HeldOut | None = None  # in their place
        self._surveyed_step: int | None = None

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
        self._surveyed_step = None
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
        states = self.readout.deciding(hidden.detach(), batch.example_nodes)
        return Outcome(loss, len(labels), {"accuracy": correct}, Scored(scores.detach(), targets, labels, states))

    def predict_step(self, batch: DecisionBatch, batch_idx: int, dataloader_idx: int = 0) -> list[Answers]:
        """For each record, its answers by question id, as `Predictor` gives them."""
        batch = self.as_batch(batch)
        return answers_of(self._readings(batch, self(batch).details), self.backbone.abstention)

    def graded(self, batch: DecisionBatch) -> list[Answer]:
        return [answer for reading in self._read(batch) for answer in as_answers(reading)]

    def _read(self, batch: DecisionBatch) -> list[Reading]:
        groups = self.step_runner.micro_batches.split(batch)
        parts = list(map(batch.select, groups)) if len(groups) > 1 else [batch]
        return [reading for part in parts for reading in self._readings(part, self(part).details)]

    def _readings(self, batch: DecisionBatch, scored: Scored) -> list[Reading]:
        assert scored.states is not None
        return readings_of(batch.records, scored.states, self.readout.probabilities(scored.scores, batch.examples))

    # When to abstain

    def save_model(self, folder: Path, step: int, valid_loss: float | None) -> None:
        if self._trainer and self.trainer.state.status == "running" and trainers.is_fitting(self.trainer):
            self._survey()
        super().save_model(folder, step, valid_loss)

    def on_fit_end(self) -> None:
        if self._surveyed_step != self.global_step and not trainers.is_dry_run(self.trainer):
            self._survey()

    def _survey(self) -> None:
        """Find the clusters of the training rows, and how the held-out rows fare. All ranks call this together."""
        data = trainers.data_of(self.trainer)
        if not isinstance(data, DecisionRecords):
            return
        self.trainer.strategy.model_to_device()
        trained, held_out = data.records_to_survey()
        vectors = [
            vector for share in ranks.gather([r.vector for r in self._read_all(data, trained)]) for vector in share
        ]
        order = np.argsort(np.concatenate([np.arange(len(trained))[r :: ranks.count()] for r in range(ranks.count())]))
        clusters = clusters_of(torch.stack(vectors)[order]) if vectors else NOTHING_KEPT.clusters
        shares = ranks.gather(outcomes_of(self._read_all(data, held_out), clusters))
        self.outcomes, self._surveyed_step = [outcome for share in shares for outcome in share], self.global_step
        self.backbone.abstention = Abstention(
            clusters, self.cross_validated or HeldOut.of([(o, 1) for o in self.outcomes])
        )
        checkpoints.reshard(self)

    def _read_all(self, data: DecisionRecords, records: list[EncodedRecord]) -> list[Reading]:
        """This rank's share, in order."""
        readings: dict[EncodedRecord, Reading] = {}
        batches = batched(iter(records), ROWS_AT_ONCE * ranks.count())
        with evaluating(self), self.trainer.precision_plugin.forward_context():
            for batch in progress.shown(batches, "Learning what is in scope", "batches"):
                share = data.collate(batch[ranks.rank() :: ranks.count()], 0, None)
                readings |= {r.record: r for r in self._read(self.trainer.strategy.batch_to_device(share))}
        return [readings[record] for record in records[ranks.rank() :: ranks.count()]]

    # A fit needs all of a validation's scores at once, for the temperature.

    def update_metrics(self, batch: DecisionBatch, tags: list[str]) -> None:
        scored = self(batch).details
        answers = [answer for reading in self._readings(batch, scored) for answer in as_answers(reading)]
        scored = replace(scored, scores=scored.scores.cpu(), targets=scored.targets.to_sparse(), states=None)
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
