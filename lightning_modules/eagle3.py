"""An EAGLE-3 draft for speculative decoding (Li et al., 2025).

Two things differ from SpecForge, and change only how fast it learns. The head begins as the target's. And each
of the target's features is scaled to a usual size of 1, a factor that is folded into `fc` when the draft is saved.
"""

import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagelm import ranks
from stagelm.batch import Batch, Example
from stagelm.drafts.backbone import DraftBackbone
from stagelm.drafts.loss import draft_loss, shares
from stagelm.drafts.network import Draft
from stagelm.drafts.target import Target
from stagelm.drafts.unrolling import Rows, unroll
from stagelm.encoding.chat import ChatFormat
from stagelm.errors import StagelmError, at_least
from stagelm.generation.answers import Answerer
from stagelm.lightning_modules.base import BaseModule
from stagelm.models import dtypes
from stagelm.models.dtypes import FrozenType
from stagelm.models.stopping import declared_stop_ids
from stagelm.training import checkpoints, trainers
from stagelm.training.outcome import Outcome

log = logging.getLogger(__name__)

_MOST_STEPS = 7
_MEASURED_EXAMPLES = 4
_COUNTED_BATCHES = 10_000  # of a plain loader, which may be endless
_LEAST_COVERED = 0.5


class Eagle3Draft(BaseModule):
    """One decoder layer that guesses a frozen model's next tokens from its hidden states.

    Beside these settings it takes those of `BaseModule`, such as `lr`; but it is never compiled.

    Args:
        base: The target: a hub name, a model folder or a run folder.
        revision: A branch, tag or commit on the hub. The run records the commit, and resumes from it.
        steps: How many tokens ahead it learns to guess, from 1 to 7.
        own_answers: First replace the data's answers with the target's own greedy ones.
        draft_vocab_size: How many of the most frequent tokens it can guess. The default is the template's, or 32,000.
        target_layers: The three blocks whose outputs it reads, from 0. Of L blocks, the default is 1, L // 2 - 1
            and L - 4.
        draft_template: A JSON file whose keys add to the config that is derived from the target.
        draft_config: A JSON file to use in place of the derived config.
        feature_cache_gb: Keep the target's states on disk between epochs and runs, if they take no more than this.
        backbone_adapter: auto, text, vision, or your subclass of BackboneAdapter as module:Class.
        dtype: Of the target. auto follows the trainer's precision; int8, nf4 and float16 take less memory.
        trust_remote_code: Run the Python code that comes with the target.
    """

    kind = "Eagle3Draft"
    is_additive = True
    writes_text = False
    graded_sums = ("accuracy_0",)
    backbone: DraftBackbone
    network: Draft
    feature_scale: Tensor

    def __init__(
        self,
        base: str,
        *,
        revision: str | None = None,
        steps: int = _MOST_STEPS,
        own_answers: bool = False,
        draft_vocab_size: int | None = None,
        target_layers: list[int] | None = None,
        draft_template: str | None = None,
        draft_config: str | None = None,
        feature_cache_gb: float = 0.0,
        backbone_adapter: str = "auto",
        dtype: FrozenType = "auto",
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> None:
        if not 1 <= steps <= _MOST_STEPS:
            raise StagelmError(f"steps must be from 1 to {_MOST_STEPS}, but is {steps}.")
        at_least(0, feature_cache_gb=feature_cache_gb)
        dtypes.check(dtype)
        draft_template, draft_config = (path and str(path) for path in (draft_template, draft_config))
        backbone = DraftBackbone(
            base=base,
            steps=steps,
            revision=revision,
            draft_vocab_size=draft_vocab_size,
            target_layers=target_layers,
            draft_template=draft_template,
            draft_config=draft_config,
            backbone_adapter=backbone_adapter,
            trust_remote_code=trust_remote_code,
        )
        super().__init__(backbone, **kwargs)
        self.save_hyperparameters(ignore="optimizer")
        self.save_hyperparameters(self._settings | {"base": backbone.base})
        self._token_count, self._has_warned = 0, False

    # The target

    @property
    def target(self) -> Target:
        """Loaded on first use, which is before the data is read if that needs its answers."""
        if self.backbone.target is None:
            precision = str(self.trainer.precision)
            if precision.endswith("-true") and precision != "32-true":
                raise StagelmError(f"A draft's weights stay in fp32. Use bf16-mixed or 32-true, not {precision}.")
            frozen = trainers.frozen(self.trainer, self.hparams["dtype"])
            return self.backbone.load_target(self.trainer.strategy.root_device, frozen)
        return self.backbone.target

    @property
    def answerer(self) -> Answerer | None:
        if not self.hparams["own_answers"]:
            return None
        target = self.target
        stop_ids = ChatFormat(self.tokenizer).stop_ids | declared_stop_ids(target.model)
        return Answerer(target.model, stop_ids, target.key, target.context)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        target, data = self.target, trainers.data_of(self.trainer)
        if stage != "fit":
            return
        if data is None and (self.hparams["own_answers"] or self.hparams["feature_cache_gb"]):
            raise StagelmError("own_answers and feature_cache_gb need SupervisedData, as the Trainer's datamodule.")
        if self.trainer.is_global_zero and self.tokenizer.chat_template != self.backbone.targets_template:
            log.warning("data.chat_template is not saved with a draft, so generate and chat will use the target's")
        if data and self.hparams["feature_cache_gb"]:
            self._cache_states(data.cache_dir, data.token_count() * target.bytes_per_token / 1e9)

    def _cache_states(self, folder: Path, gigabytes: float) -> None:
        place = self.target.cache_states(folder) if gigabytes <= self.hparams["feature_cache_gb"] else None
        fate = f"are kept in {place}" if place else "exceed feature_cache_gb, so each epoch computes them anew"
        if self.trainer.is_global_zero:
            log.info(f"The target's states, {gigabytes:.2g} GB, {fate}")

    def on_train_start(self) -> None:
        """A resumed run knows the data's files by their hashes, but the target's answers live only in the cache."""
        super().on_train_start()
        if self.hparams["own_answers"] and self.trainer.is_global_zero:
            before, self._token_count = self._token_count, sum(len(e.tokens) for e in self._training_examples())
            if before not in (0, self._token_count):
                log.warning("The target's answers were written anew, and differ from those of the run so far")

    # The draft

    def build(self) -> None:
        super().build()
        self.register_buffer("feature_scale", torch.ones(self.network.fc.in_features))
        if self._trainer and self.trainer.state.fn == "fit" and not self.backbone.stored:
            self._initialize(*ranks.on_first(lambda: self._survey(self._training_examples())))

    def _training_examples(self) -> Iterator[Example]:
        data = trainers.data_of(self.trainer)
        if data:
            return data.training_examples()
        batches = islice(trainers.train_loader(self.trainer), _COUNTED_BATCHES)
        return (example for rows in batches for example in self.as_batch(rows).examples)

    def _survey(self, examples: Iterable[Example]) -> tuple[np.ndarray, list[Example]]:
        """How often each token bears loss, and the first few examples."""
        counts, first = np.zeros(len(self.network.t2d), np.int64), list[Example]()
        for example in examples:
            np.add.at(counts, example.targets, 1)
            if len(first) < _MEASURED_EXAMPLES:
                first.append(example)
        return counts, first

    @torch.no_grad()
    def _initialize(self, counts: np.ndarray, examples: list[Example]) -> None:
        """Fit a new draft's vocabulary to the data, and its head and scale to the target."""
        self.network.cover(torch.from_numpy(counts))
        head, batch = self.target.model.get_output_embeddings().weight, Batch.from_examples(examples)
        features, _ = self.target.states(batch.to(head.device), cached=False)
        self.network.lm_head.weight.copy_(head[self.network.target_ids.to(head.device)])
        sizes = features[: batch.size].abs().float().cpu().numpy()
        # A few tokens have states that are thousands of times larger, so the mean would be theirs.
        usual = torch.from_numpy(np.quantile(sizes, 0.68, axis=0))
        self.feature_scale.copy_(1 / usual.clamp(min=max(float(usual.median()) / 10, 1e-6)))

    def forward(self, batch: Batch) -> Outcome:
        draft, target, rows = self.network, self.target, Rows(batch, self.hparams["steps"])
        features, last = target.states(batch)
        states = unroll(draft, features * self.feature_scale, target.embed(batch.tokens), batch, rows)
        loss, sums = draft_loss(draft, torch.stack([*states]), rows.weights, last[rows.label_nodes], target.logits)
        return Outcome(loss, batch.label_count, sums)

    def derive_metrics(self, means: dict[str, float]) -> dict[str, float]:
        return shares(means)

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        covered = self.trainer.callback_metrics.get("valid/in_vocabulary", 1.0)
        if covered < _LEAST_COVERED and self.trainer.is_global_zero and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The draft's vocabulary holds only {covered:.0%} of the target's choices, and it learns nothing "
                "from the rest. Raise draft_vocab_size, or set own_answers to true"
            )

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.STATE]["token_count"] = self._token_count

    def restore(self, checkpoint: dict[str, Any]) -> None:
        super().restore(checkpoint)
        self._token_count = checkpoint[checkpoints.STATE]["token_count"]
