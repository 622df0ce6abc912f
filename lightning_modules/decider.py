"""A pretrained decoder or encoder that chooses among options, with calibrated probabilities."""

import logging
from collections import defaultdict

import torch
from torch import Tensor

from stagelm import progress, ranks
from stagelm.backbones.encoder import EncoderAdapter, in_passes
from stagelm.backbones.pooling import PoolingMode
from stagelm.batch import Ids
from stagelm.decisions.backbone import DecisionBackbone, OrderSetting
from stagelm.decisions.calibration import Scored
from stagelm.decisions.encoder_layout import EncoderLayout
from stagelm.decisions.inference import Answers, answers_of, as_answers
from stagelm.decisions.layout import BaseLayout, DecisionBatch, DecisionExample, ReadoutKind
from stagelm.decisions.linear_head import LinearHead, readout_for
from stagelm.decisions.readout import cross_entropy
from stagelm.errors import StagelmError, counted
from stagelm.hardware import placed
from stagelm.lightning_modules.base import BaseModule
from stagelm.lightning_modules.metrics import Outcome
from stagelm.lightning_modules.optimizers import OptimizerFactory
from stagelm.models.dtypes import FrozenType
from stagelm.models.pretrained import MediaOptions
from stagelm.rollouts.scoring import evaluating
from stagelm.training import checkpoints, trainers

log = logging.getLogger(__name__)


class Decider(BaseModule):
    """A readout on a Hugging Face model, to answer the questions of `DecisionData` in one forward pass.

    A decoder reads any question and its options. An encoder is far faster, and knows the labels of one table.

    Args:
        base: A hub name, a model folder or a run folder. A finished Decider is trained further.
        revision: A branch, tag or commit on the hub. The run records the commit, and resumes from it.
        readout: For a decoder: pointer compares the decide position with each option; token scores a letter for each.
        order: For a decoder: whether the state or the question comes first. auto takes the cheaper one on the data.
        lora_rank: The adapter's rank. With 0, an encoder is trained in full.
        lora_alpha: The adapter's output is scaled by this over the rank.
        lora_dropout: On the adapter's input.
        lora_targets: all, dense, attn or qv; or a list of layer names.
        backbone_adapter: auto, text, vision, or your own subclass of BackboneAdapter as module:Class.
        media_options: Arguments for the processors of image, video and audio, as in {video: {num_frames: 16}}.
        dtype: Of the frozen weights. auto follows the trainer's precision; int8, nf4 and float16 take less memory.
        attention: A Transformers attention implementation, used with padded rows. Left out: prefix trees if possible.
        trust_remote_code: Run the Python code that comes with the base.
        weight_decay: AdamW's, on matrices only.
        betas: AdamW's.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        compile: Put each block through torch.compile. Meant for GPUs; on a CPU our own kernels are faster.
        optimizer: Makes an optimizer from parameter groups, in place of AdamW. The stage sets its learning rate.
        lr: The peak learning rate, for every stage that sets none. Left out: the data's.
        tokens_per_pass: A larger batch is computed in several passes, with the same gradients. Left out: by the model.
        use_rslora: Scale the adapter's output by lora_alpha over the root of the rank.
        use_dora: Learn the length of each row of a weight apart from its direction.
        lora_plus_ratio: The adapter's second matrix learns this many times as fast as its first.
        pooling: For an encoder: how the states of a text's tokens become one. Left out: as the base declares, or mean.
        prefix: For an encoder: what stands before each text. Left out: as the base declares.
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
        revision: str | None = None,
        readout: ReadoutKind = "pointer",
        order: OrderSetting = "auto",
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
        lr: float | None = None,
        tokens_per_pass: int | None = None,
        use_rslora: bool = False,
        use_dora: bool = False,
        lora_plus_ratio: float | None = None,
        pooling: PoolingMode | None = None,
        prefix: str | None = None,
    ) -> None:
        backbone = DecisionBackbone(
            base,
            revision=revision,
            lora_rank=lora_rank,
            lora_alpha=lora_alpha,
            lora_dropout=lora_dropout,
            lora_targets=lora_targets,
            backbone_adapter=backbone_adapter,
            media_options=media_options,
            dtype=dtype,
            attention=attention,
            trust_remote_code=trust_remote_code,
            activation_checkpointing=activation_checkpointing,
            use_rslora=use_rslora,
            use_dora=use_dora,
            lora_plus_ratio=lora_plus_ratio,
            readout=readout,
            order=order,
            pooling=pooling,
            prefix=prefix,
        )
        super().__init__(backbone, lr, weight_decay, betas, compile, optimizer, tokens_per_pass)
        self.save_hyperparameters(ignore="optimizer")
        self.hparams["base"] = backbone.base
        self._scored: dict[str, list[Scored]] = defaultdict(list)
        self._validated_rows, self._has_said_why = 0, False

    @property
    def layout(self) -> BaseLayout:
        return self.backbone.layout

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
        passes = in_passes([example.tokens for example in examples])
        passes += [[]] * (-len(passes) % ranks.count())
        own = progress.shown(passes[ranks.own() :: ranks.count()], "Fitting the head", "batches")
        with evaluating(self), self.trainer.precision_plugin.forward_context():
            shares = ranks.gather([self._pooled(texts).cpu() for texts in own])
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

    # The temperature and the metrics need all of an evaluation's scores at once.

    def update_metrics(self, batch: DecisionBatch, tags: list[str]) -> None:
        scored = self(batch).details
        self._validated_rows += len(batch.records)
        for tag in tags:
            self._scored[tag].append(Scored(scored.scores.cpu(), scored.targets, scored.labels))
        self.answers.add(tags, as_answers(batch.records, self.readout.probabilities(scored.scores, batch.examples)))

    def compute_metrics(self) -> dict[str, float]:
        """A fit sets the temperature anew at each validation, so the best checkpoint is the best once calibrated."""
        shares, self._scored = ranks.gather(dict(self._scored)), defaultdict(list)
        scored = {tag: Scored.joined([part for share in shares for part in share[tag]]) for tag in shares[0]}
        rows, self._validated_rows = sum(ranks.gather(self._validated_rows)), 0
        metrics = {}
        if trainers.is_fitting(self.trainer):
            metrics["valid/temperature"] = self._calibrate(scored["valid/{}"], rows)
        temperature = float(self.readout.temperature)
        for tag, part in scored.items():
            metrics |= {tag.replace("{}", name, 1): value for name, value in part.metrics(temperature).items()}
        return metrics

    def _calibrate(self, scored: Scored, rows: int) -> float:
        earlier = float(self.readout.temperature)
        refitted = scored.refitted(earlier, rows)
        if refitted is None and self.trainer.is_global_zero and not self._has_said_why:
            self._has_said_why = True
            log.warning(
                f"The temperature stays {earlier:.3g}: {counted(rows, 'validation row')} are too few to show a better "
                "one. For calibrated probabilities, validate on 200 or more"
            )
        temperature = float(self.readout.temperature.fill_(refitted or earlier))
        for logger in trainers.tensorboards_of(self.trainer) if self.trainer.is_global_zero else ():
            diagram = scored.reliability_diagram(temperature)
            logger.experiment.add_image("valid/reliability", diagram, self.global_step, dataformats="HWC")
        return temperature
