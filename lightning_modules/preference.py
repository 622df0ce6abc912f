"""Learn to prefer the chosen answer to the rejected one: DPO, IPO, SimPO, ORPO and KTO."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from stagelm import ranks
from stagelm.batch import Batch, Example
from stagelm.errors import StagelmError, at_least, one_of
from stagelm.evaluation.collected import Collected
from stagelm.generation.answers import Answer
from stagelm.hardware import placed
from stagelm.lightning_modules.lora import LoraLM
from stagelm.lightning_modules.reference import Reference
from stagelm.models import Pretrained, folders
from stagelm.models.scoring import by_example
from stagelm.preferences import losses
from stagelm.preferences.batch import PreferenceBatch, Side
from stagelm.training import checkpoints, defaults, trainers
from stagelm.training.defaults import Profile, Schedule
from stagelm.training.outcome import Outcome

Loss = Literal["dpo", "ipo", "simpo", "orpo", "kto"]

_TINY = 20_000_000  # parameters
_SFT_WEIGHTS = {"simpo": 0.5, "orpo": 0.0}
_RELATIVE_SFT_WEIGHT, _MOST_SFT_WEIGHT = 0.25, 20.0


class PreferenceLM(LoraLM):
    """A language model, tuned on `PreferenceData`. Its reference is the model that it begins as.

    Beside these settings it takes those of `LoraLM`.

    Args:
        base: A hub name, a model folder or a run folder. If it holds an adapter, that is trained further.
        loss: dpo, ipo, simpo or orpo, for pairs; or kto, which also takes single answers with a label.
        beta: The higher, the closer the model stays to its reference. For orpo, the weight of the odds ratio.
        label_smoothing: For dpo and simpo: the share of pairs that may be labelled the wrong way round.
        sft_weight: Of a supervised term: the mean loss on the tokens of the chosen answers, which keeps the model
            fluent. Left out, an answer weighs the more, the better the reference knows it. Without a reference the
            default is 0.5, or 0 for orpo, which has such a term.
        simpo_gamma: For simpo: the margin that is aimed at.
        desirable_weight: For kto: of the chosen answers.
        undesirable_weight: For kto: of the rejected answers.
        lora_rank: 0 trains all weights. The default is 0 for a run of under 20M parameters, and else 16.
        lora_dropout: On the adapter's input. The reference has none, so it blurs their difference.
    """

    kind = "PreferenceLM"
    is_additive = True
    batch_type = PreferenceBatch

    def __init__(
        self,
        base: str,
        loss: Loss = "dpo",
        *,
        beta: float = 0.1,
        label_smoothing: float = 0.0,
        sft_weight: float | None = None,
        simpo_gamma: float = 0.5,
        desirable_weight: float = 1.0,
        undesirable_weight: float = 1.0,
        lora_rank: int | None = None,
        lora_dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        one_of(get_args(Loss), loss=loss)
        if not 0 <= label_smoothing < 0.5 or (label_smoothing and loss not in ("dpo", "simpo")):
            raise StagelmError(
                f"label_smoothing is {label_smoothing}, with the loss {loss}. It must be from 0 to below 0.5, and only "
                "dpo and simpo take it."
            )
        at_least(1e-9, beta=beta)
        at_least(0, sft_weight=sft_weight, simpo_gamma=simpo_gamma)
        at_least(0, desirable_weight=desirable_weight, undesirable_weight=undesirable_weight)
        rank = _usual_rank(Path(base)) if lora_rank is None else lora_rank
        super().__init__(base, lora_rank=rank, lora_dropout=lora_dropout, **kwargs)
        self.hparams["sft_weight"] = _SFT_WEIGHTS.get(loss) if sft_weight is None else sft_weight
        self._has_usual_sft_weight = sft_weight is None
        self.is_unpaired = loss == "kto"
        self.reference = None
        if loss in ("dpo", "ipo", "kto"):
            self.backbone.trains_markers = False  # the reference is the base as it is
            self.reference = Reference(self, self.backbone, lambda batch: self.log_probs_of(batch))

    @property
    def context(self) -> int | None:
        return self.backbone.source.context

    def suggested(self, data: Profile) -> Schedule:
        backbone = self.backbone
        return defaults.for_preferences(
            data, backbone.hidden_size, backbone.lora_scale, has_trained_adapter=bool(backbone.source.lora_folder)
        )

    # The loss

    def forward(self, batch: PreferenceBatch) -> Outcome:  # type: ignore[override]
        sides, options = batch.examples, self.hparams
        log_probs, prompt_log_probs = self._answer_log_probs(batch)  # [sides]
        lengths = batch.label_counts
        signs = placed([1.0 if side.is_chosen else -1.0 for side in sides], log_probs.device)
        before = self.reference_log_probs(sides) if self.reference else None
        gains = log_probs / lengths if before is None else log_probs - before
        rewards = options["beta"] * gains
        if options["loss"] == "kto":
            weights = torch.where(signs > 0, options["desirable_weight"], options["undesirable_weight"])
            divergence = batch.divergence() if batch.divergence else self._divergence(sides)
            loss = weights * losses.kto(rewards, signs, options["beta"] * divergence)
        else:
            loss = self.pair_losses(*(gains / lengths if options["loss"] == "ipo" else gains).view(-1, 2).unbind(1))
        supervised, sft_weight = -log_probs * (signs > 0), options["sft_weight"]
        if sft_weight is None and before is not None:
            sft_weight = (_RELATIVE_SFT_WEIGHT * lengths / before.abs()).clamp(max=_MOST_SFT_WEIGHT)
        total = loss.sum() + (sft_weight * supervised).sum() * self._token_weight(batch, with_prompts=False)
        if options["loss"] == "orpo":
            total = total + (supervised.sum() - prompt_log_probs) * self._token_weight(batch, with_prompts=True)
        return Outcome(total, len(loss), _sums(sides, log_probs.detach(), rewards.detach(), signs))

    def as_batch(self, batch: Any) -> PreferenceBatch:
        """Its micro-batches share one estimate of the divergence."""
        batch = super().as_batch(batch)
        return replace(batch, divergence=cache(partial(self._divergence, batch.examples)))

    def pair_losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """[pairs], from log-probs: less the reference's for dpo and ipo, and for all but dpo a token's mean."""
        beta, smoothing = self.hparams["beta"], self.hparams["label_smoothing"]
        match self.hparams["loss"]:
            case "ipo":
                return losses.ipo(chosen - rejected, beta)
            case "simpo":
                return losses.logistic(beta * (chosen - rejected) - self.hparams["simpo_gamma"], smoothing)
            case "orpo":
                return beta * losses.odds_ratio(chosen, rejected)
        return losses.logistic(beta * (chosen - rejected), smoothing)

    def reference_log_probs(self, examples: Sequence[Example]) -> Tensor:
        """[examples]: of each one's answer, under the model that the run began as."""
        assert self.reference
        return placed(self.reference.log_probs.of(examples), self.device)

    def _answer_log_probs(self, batch: PreferenceBatch) -> tuple[Tensor, Tensor]:
        """With the sum over the prompts' tokens too, if those are learned. ORPO's supervised term has them."""
        if self.hparams["loss"] != "orpo":
            return by_example(self.log_probs(batch), batch), torch.zeros(())
        prompts = [
            replace(side, loss_mask=np.arange(len(side.tokens)) < side.prompt_length) for side in batch.examples[::2]
        ]
        both = Batch.from_examples([*batch.examples, *prompts]).to(self.device)  # the tree is the same
        sums = by_example(self.log_probs(both), both)
        return sums[: len(batch.examples)], sums[len(batch.examples) :].sum()

    def _token_weight(self, batch: PreferenceBatch, with_prompts: bool) -> float:
        """It makes a mean over the step's tokens out of one over its pairs, or for KTO its answers."""
        sides = [side for row in batch.step_rows for side in row.sides]
        tokens = sum(s.loss_mask.sum() + (s.prompt_length - 1 if with_prompts else 0) for s in sides if s.is_chosen)
        return len(sides if self.is_unpaired else batch.step_rows) / max(float(tokens), 1)

    @torch.no_grad()
    def _divergence(self, sides: Sequence[Side]) -> Tensor:
        """KTO's estimate of the KL divergence, over all ranks, from answers that belong to other prompts."""
        examples = [side.mismatched for side in sides if side.mismatched]
        batch = Batch.from_examples(examples).to(self.device)
        wide = torch.float32 if self.device.type == "mps" else torch.float64
        policy = self.step_runner.micro_batches.score(self.log_probs, batch, self.device).to(wide).sum()
        gain = policy - self.reference_log_probs(examples).to(wide).sum()
        if ranks.is_distributed():
            torch.distributed.all_reduce(gain)  # on the device, which need not be waited for
        return (gain / max(int(ranks.total(torch.tensor(len(examples)))), 1)).clamp(min=0).float()

    def derive_metrics(self, means: dict[str, float]) -> dict[str, float]:
        metrics: dict[str, float] = {name: means[name] for name in ("loss", "router_loss") if name in means}
        for name, over in _MEANS_OVER.items():
            if means.get(over):
                metrics[name] = means[name] / means[over]
        if means.get("chosen_tokens"):
            metrics["chosen_loss"] = -means["log_prob_chosen"] / means["chosen_tokens"]
        if "reward_chosen" in metrics and "reward_rejected" in metrics:
            metrics["reward_margin"] = metrics["reward_chosen"] - metrics["reward_rejected"]
        return metrics

    def graded(self, batch: PreferenceBatch) -> list[Answer]:
        """One for each row, with the loss of its chosen answer. Before the first step no side has gained."""
        sides, chosen = batch.examples, batch.to_answer()
        losses, written = self.example_losses(batch), dict(zip(chosen, self.answer(chosen), strict=True))
        before = self.reference_log_probs(sides).tolist() if self.reference and self.global_step else None
        answers = []
        for unit in batch.units():
            side, loss = sides[unit[0]], losses[unit[0]]
            answer = Answer("", None, "", file=side.file, line=side.line)
            if side.is_chosen:
                answer = replace(written[side], loss=loss, labels=len(side.targets))
            if unit[1:]:
                answer = replace(answer, preferred="chosen" if loss < losses[unit[1]] else "rejected")
            if before:
                reward = sum((1 if sides[i].is_chosen else -1) * (-losses[i] - before[i]) for i in unit)
                answer = replace(answer, reward=reward)
            answers.append(replace(answer, sides={"chosen" if side.is_chosen else "rejected": ""}))
        return answers

    def on_test_epoch_start(self) -> None:
        self.collected = Collected(["repetition"])

    # The reference

    def _prepare_reference(self) -> None:
        data = trainers.data_of(self.trainer)

        def examples() -> Iterator[Example]:
            rows = (row for row in data.all_examples() if isinstance(row, Side)) if data else ()
            return (example for row in rows for side in row.sides for example in (side, side.mismatched) if example)

        if self.reference and data:
            self.reference.prepare(self.trainer, examples)

    def on_train_start(self) -> None:
        self._prepare_reference()
        super().on_train_start()

    def on_validation_start(self) -> None:
        if not trainers.is_fitting(self.trainer):
            self._prepare_reference()

    def on_test_start(self) -> None:
        self._prepare_reference()

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        super().on_before_optimizer_step(optimizer)
        if self.reference:
            self.reference.is_the_module = False

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if self.reference and state_dict:
            self.reference.is_the_module = False
        return super().load_state_dict(state_dict, strict, assign)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._has_usual_sft_weight:  # the run goes on with its own
            self.hparams["sft_weight"] = checkpoint["hyper_parameters"]["sft_weight"]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.reference:
            checkpoint[checkpoints.STATE]["reference"] = self.reference.log_probs.state()

    def restore(self, checkpoint: dict[str, Any]) -> None:
        super().restore(checkpoint)
        if self.reference:
            self.reference.is_the_module = False
            self.reference.log_probs.restore(checkpoint[checkpoints.STATE].get("reference"))

    def describe(self) -> folders.Record:
        return super().describe() | ({"reference": self.reference.record} if self.reference else {})


# Each curve, and the count that it is a mean over.
_MEANS_OVER = {"accuracy": "pairs", "reward_accuracy": "rows"}
_MEANS_OVER |= {f"{name}_{side}": side for name in ("log_prob", "reward") for side in ("chosen", "rejected")}


def _sums(sides: Sequence[Side], log_probs: Tensor, rewards: Tensor, signs: Tensor) -> dict[str, Any]:
    """An answer that has no other beside it is ranked right if its reward has the right sign."""
    paired = np.flatnonzero([side.rejected is not None for side in sides])
    places = paired, paired + 1, np.setdiff1d(np.arange(len(sides)), [paired, paired + 1])
    firsts, seconds, alone = (placed(indices, signs.device) for indices in places)
    sums: dict[str, Any] = {
        "pairs": len(firsts),
        "rows": len(firsts) + len(alone),
        "chosen_tokens": sum(len(side.targets) for side in sides if side.is_chosen),
        "accuracy": (log_probs[firsts] > log_probs[seconds]).sum(),
        "reward_accuracy": (rewards[firsts] > rewards[seconds]).sum() + ((signs * rewards)[alone] > 0).sum(),
    }
    for side, is_side in (("chosen", signs > 0), ("rejected", signs < 0)):
        sums[side] = is_side.sum()
        sums[f"log_prob_{side}"] = (log_probs * is_side).sum()
        sums[f"reward_{side}"] = (rewards * is_side).sum()
    return sums


def _usual_rank(base: Path) -> int:
    folder = folders.model_folder(base) if base.is_dir() else None
    record = folders.read_record(folder) if folder and not folders.has_lora(folder) else {}
    return 0 if record.get("parameters", _TINY) < _TINY else Pretrained.lora_rank
