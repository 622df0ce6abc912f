"""Learn from rewards on the model's own responses."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from stagelm import ranks
from stagelm.batch import Batch
from stagelm.encoding.decoding import decode
from stagelm.errors import StagelmError, at_least
from stagelm.generation.answers import Answer
from stagelm.lightning_modules.lora import LoraLM
from stagelm.models import dtypes
from stagelm.models.dtypes import FrozenType
from stagelm.models.log_probs import log_probs_and_entropy
from stagelm.models.scoring import Scorer, evaluating, load_scorer, without_lora
from stagelm.models.source import ModelSource
from stagelm.reading.json_values import as_written
from stagelm.rollouts.health import Health
from stagelm.rollouts.objective import Objective, Tokens, advantages
from stagelm.rollouts.packed_copy import packed_copy
from stagelm.rollouts.prompts import Prompt, PromptBatch
from stagelm.rollouts.rewards import Rewards, RewardSetting
from stagelm.rollouts.rollout import Rollout, mark_for_training, tree_of
from stagelm.rollouts.sample import Sample, Status
from stagelm.rollouts.sampler import Sampler, load_generate_function
from stagelm.rollouts.scoring import keep_scores
from stagelm.rollouts.sglang import SGLangEngine
from stagelm.rollouts.slime.args import check_args, make_args
from stagelm.runs.run import Run
from stagelm.training import checkpoints, trainers
from stagelm.training.defaults import Profile
from stagelm.training.outcome import Outcome

Sums = dict[str, tuple[float, float]]  # for each metric, a total and its count

_LENGTH = "response_length"


class GRPO(LoraLM):
    """Group relative policy optimisation on `PromptData`, with LoRA or in full.

    Beside these settings it takes those of `LoraLM`.

    Args:
        base: A hub name, a model folder or a run folder. If it holds an adapter, that is trained further.
        rewards: exact_match, final_number, json, regex:PATTERN or module:function; a list; or each with its weight.
        reward_key: Picks the number out of a reward that is a dict.
        group_size: Responses to each prompt.
        temperature: For sampling, and for every log-prob.
        max_new_tokens: The longest response, with the tokens of tools.
        drop_flat_groups: Leave out groups whose rewards are all equal. They are then not computed, nor counted.
        clip_high: How far above 1 the probability ratio may go. Below, it is 0.2.
        average: Whether each token counts the same in the loss, or each sample.
        kl_weight: Of the KL term to the starting model. With 0, that model is not run.
        importance_cap: Weigh each token by the trainer's probability over the engine's, up to this. The default is
            2 with a sampler_dtype or with the dtype int8; otherwise tokens get no such weight.
        generate_function: Your generator, or one of slime's, as module:function, to let the model use tools.
        server_url: An SGLang server to generate with. Left out, the training process does it.
        server_concurrency: Requests under way at once, over all ranks.
        server_timeout: Seconds to wait for one response.
        server_retries: How often a request is repeated, or an aborted sample continued.
        lora_dropout: On the adapter's input, in the training pass alone.
        sampler_dtype: Sample with a merged copy of the model in this type, such as int8, in place of the model.
        replay_routing: In a mixture of experts, train each token on the experts that it was sampled with.
        slime_args: Attributes of the `args` that a function written for slime is given.

    Attributes:
        needs_rewards: Whether it has nothing else to learn from, so that a sample without a reward has failed.
    """

    kind = "GRPO"
    is_additive = True
    batch_type = PromptBatch
    root_methods = ("answer", "sample_share", "_measured")
    monitor: tuple[str, Literal["min", "max"]] = "valid/reward", "max"
    needs_rewards: ClassVar[bool] = True

    def __init__(
        self,
        base: str,
        *,
        rewards: RewardSetting = "exact_match",
        reward_key: str | None = None,
        group_size: int = 8,
        temperature: float = 1.0,
        max_new_tokens: int = 256,
        drop_flat_groups: bool = False,
        clip_high: float = 0.2,
        average: Literal["token", "sample"] = "token",
        kl_weight: float = 0.0,
        importance_cap: float | None = None,
        generate_function: str | None = None,
        server_url: str | None = None,
        server_concurrency: int = 64,
        server_timeout: float = 600,
        server_retries: int = 5,
        lora_dropout: float = 0.0,
        sampler_dtype: FrozenType | None = None,
        replay_routing: bool = False,
        slime_args: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        at_least(2 if rewards else 1, group_size=group_size)
        at_least(1, max_new_tokens=max_new_tokens, server_concurrency=server_concurrency, importance_cap=importance_cap)
        at_least(0, clip_high=clip_high, kl_weight=kl_weight, server_retries=server_retries)
        at_least(0.01, temperature=temperature, server_timeout=server_timeout)
        if average not in ("token", "sample"):
            raise StagelmError(f"average is {average}; it can be token or sample.")
        if server_url is not None and not server_url.startswith(("http://", "https://")):
            raise StagelmError(f"server_url is {server_url}, but must begin with http:// or https://.")
        if self.needs_rewards and not rewards and not generate_function:
            raise StagelmError("GRPO needs rewards, or a generate_function that gives them.")
        check_args(slime_args)
        if sampler_dtype is not None:
            dtypes.check(sampler_dtype, "sampler_dtype")
        if sampler_dtype and server_url:
            raise StagelmError(
                "With a server_url the server samples, in the dtype that it was started with. Leave sampler_dtype out."
            )
        super().__init__(base, lora_dropout=lora_dropout, **kwargs)
        self.backbone.replays_routing, self.backbone.is_the_reference = replay_routing, bool(kl_weight)
        self.backbone.trains_markers = False  # the reference is the base as it is, and a rollout ends on any stop id
        self.backbone.reserved_tokens = 1  # a response needs room
        is_rounded_otherwise = sampler_dtype or self.backbone.dtype == "int8"
        self.objective = Objective(clip_high, kl_weight, importance_cap or (2.0 if is_rounded_otherwise else None))
        self.rollout: Rollout | None = None
        self.scorers: dict[str, Scorer] = {}  # whose log-probs the loss needs, beside those of the weights as they are
        self._health = Health()

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """It may be anyone's, so prompts go only to a server that the caller names."""
        stored_server = {} if kwargs.get("trust_remote_code") else {"server_url": None}
        return super().load_from_checkpoint(checkpoint_path, *args, **stored_server | kwargs)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.needs_labels()  # so that a wrong name of a reward or a function shows before the model is loaded
        load_generate_function(self.hparams["generate_function"])
        if stage == "fit" and self.objective.kl_weight:
            is_new_lora = self.backbone.lora_rank and not self.backbone.source.lora_folder
            self.scorers["reference"] = self._score_base if is_new_lora else self.load_scorer(self.backbone.open_base())

    def suggested(self, data: Profile) -> None:
        """The rules for supervised learning do not hold for a policy."""

    # Rollouts

    @cached_property
    def rewards(self) -> Rewards:
        return Rewards(self.hparams["rewards"], self.hparams["reward_key"])

    def needs_labels(self) -> bool:
        return self.rewards.needs_labels and self.hparams["generate_function"] is None

    @cached_property
    def _engine(self) -> SGLangEngine:
        url, timeout, retries = (self.hparams[f"server_{name}"] for name in ("url", "timeout", "retries"))
        concurrency = max(self.hparams["server_concurrency"] // ranks.count(), 1)
        stop_ids = self.backbone.chat(self.network).stop_ids
        return SGLangEngine(url, concurrency, timeout, retries, stop_ids, self.backbone.routing_shape)

    @property
    def _server(self) -> SGLangEngine | None:
        """A finished run is tested without one."""
        return self._engine if self.hparams["server_url"] and self.trainer.state.fn == "fit" else None

    @property
    def _weight_version(self) -> str:
        """A stage may begin with earlier weights, so the epoch counts too."""
        return f"{self.current_epoch}-{self.global_step}"

    def _update_server(self) -> None:
        """On all ranks, outside any forward pass."""
        if self._server and self._server.version != self._weight_version:
            checkpoints.reshard(self)
            self._server.update(self.causal_lm, Run.of(self.trainer).server_weights, self._weight_version)

    def _packed_copy(self) -> AbstractContextManager[Any]:
        """In `sampler_dtype`, or None without one. On all ranks, outside any forward pass."""
        if not self.hparams["sampler_dtype"]:
            return nullcontext()
        checkpoints.reshard(self)
        frozen = dtypes.Frozen.for_decoding(self.hparams["sampler_dtype"], self.device)
        return packed_copy(self.causal_lm, self.adapter, frozen)

    def sample_groups(
        self, prompts: dict[int, Prompt], size: int, temperature: float, seed: int, copy: Any = None
    ) -> dict[int, list[Sample]]:
        settings = dict(self.hparams) | {"group_size": size, "temperature": temperature}
        chat = self.backbone.chat(self.network)
        slime_args = make_args(settings, chat, self.causal_lm, self.backbone.routing_shape)
        sampler = Sampler(
            model=copy or self.causal_lm,
            adapter=self.adapter,
            chat=chat,
            context=self.backbone.usable_context,
            max_new_tokens=self.hparams["max_new_tokens"],
            function_path=self.hparams["generate_function"],
            weight_version=self._weight_version,
            server=self._server,
            slime_args=slime_args,
            routing_shape=self.backbone.routing_shape,
            fast_dtype=None if copy else trainers.fast_dtype(self.trainer),
        )
        groups = sampler.groups(prompts, size, temperature, seed)
        with self.rewards.awaiting(groups.values(), slime_args):
            for sample in chain(*groups.values()):
                self.reward(sample)
        return groups

    def reward(self, sample: Sample) -> None:
        self.rewards.give(sample)
        if self.needs_rewards and sample.is_usable and sample.reward is None:
            sample.fail(
                "the generate function gave it no reward. Set that in a `finally`, which runs at the length limit too"
            )

    def advantages(self, group: Sequence[Sample]) -> dict[int, float]:
        """By place in the group. A sample that has none is not trained on."""
        found = advantages(group, self.hparams["reward_key"])
        return {} if self.hparams["drop_flat_groups"] and not any(found.values()) else found

    def on_train_batch_start(self, batch: PromptBatch, batch_idx: int) -> None:
        """A step's first batch makes the rollout, unless the step trains on an earlier one again."""
        batch = self.as_batch(batch)
        if batch.updates > 1:
            self.scorers["old"] = self._score_policy
        else:
            self.scorers.pop("old", None)
        if batch.part or (batch.update and self.rollout and self.rollout.seed == batch.seed):
            return
        self._update_server()
        with torch.no_grad(), self._packed_copy() as copy:
            shares = ranks.gather(self.sample_share(batch, copy))
        groups = {i: group for share in shares for i, group in share.items()}
        self.rollout = Rollout(batch.seed, [groups[i] for i in range(len(batch.prompts))])
        self.step_runner.metrics = self.rollout.metrics(self.hparams["reward_key"])
        self._health.check_failures(batch.prompts, self.rollout, self.global_step)
        if self.needs_rewards:
            self._health.check_rewards(self.rollout)

    def sample_share(self, batch: PromptBatch, copy: Any = None) -> dict[int, list[Sample]]:
        """This rank's groups, with all that their loss will need. A `copy` of the model samples in its place."""
        prompts = {i: batch.prompts[i] for share in batch.shares for i in share}
        groups = self.sample_groups(prompts, self.hparams["group_size"], self.hparams["temperature"], batch.seed, copy)
        for group in groups.values():
            mark_for_training(group, self.advantages(group))
        for share in batch.shares:
            for name in sorted(self.scorers):  # other weights have routers of their own
                replays = name == "old" and self.backbone.replays_routing
                samples, tree = tree_of(((prompts[i], groups[i]) for i in share), replays)
                keep_scores(samples, name, self.score(name, tree))
        return groups

    # The log-probs of other weights

    def score(self, name: str, tree: Batch) -> Tensor:
        with evaluating(self.causal_lm), self.trainer.precision_plugin.forward_context():
            return self.step_runner.micro_batches.score(self.scorers[name], tree, self.device)

    def load_scorer(self, source: ModelSource) -> Scorer:
        source.adapter.media_options = self.adapter.media_options
        device, frozen = self.trainer.strategy.root_device, trainers.frozen(self.trainer, self.backbone.dtype)
        return load_scorer(source, device, frozen, self.hparams["temperature"])

    def _score_policy(self, tree: Batch) -> Tensor:
        return self.log_probs(tree, self.hparams["temperature"])

    def _score_base(self, tree: Batch) -> Tensor:
        with without_lora(self.causal_lm):
            return self._score_policy(tree)

    # Training

    def training_step(self, batch: PromptBatch, batch_idx: int) -> Tensor:
        assert self.rollout
        groups = ((batch.prompts[i], self.rollout.groups[i]) for i in batch.shares[batch.part])
        samples, tree = tree_of(groups, self.backbone.replays_routing, self.rollout.labels)
        tokens = self.rollout.tokens(samples, self.hparams["average"] == "sample", self.scorers, self.device)
        return self.step_runner.loss(tree.to(self.device), batch_idx, tokens)

    def forward(self, batch: Batch, tokens: Tokens) -> Outcome:  # type: ignore[override]
        chosen, entropy = log_probs_and_entropy(self.adapter, self.causal_lm, batch, self.hparams["temperature"])
        loss, sums = self.loss(chosen, tokens)
        return Outcome(loss, batch.label_count, sums | {"entropy": entropy.sum()})

    def loss(self, log_probs: Tensor, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        """The sum over the tokens, and sums to log beside it."""
        return self.objective(log_probs, tokens)

    # Evaluation, on greedy responses

    def on_validation_start(self) -> None:
        self._update_server()

    def predict_step(self, batch: PromptBatch, batch_idx: int, dataloader_idx: int = 0) -> list[str]:
        return [answer.generated for answer in self.answer(self.as_batch(batch).examples)]

    def update_metrics(self, batch: PromptBatch, tags: list[str]) -> None:
        answers, loss = self._measured(batch.examples), self.validation_loss
        for prompt, answer in zip(batch.examples, answers, strict=True):
            total, count = answer.sums[loss]
            sums = {"loss": (-total if loss == "reward" else total, count), **answer.sums}
            sums |= {} if prompt.label is None else {"exact_match": (answer.exact, 1)}
            for name, (total, count) in sums.items():
                self.collected.add_sums(tags, {name: total}, int(count))
        self.collected.add_answers(tags, answers)

    def graded(self, batch: PromptBatch) -> list[Answer]:
        self._update_server()
        answers = self._measured(batch.examples)
        return [replace(answer, sums={n: s for n, s in answer.sums.items() if n != _LENGTH}) for answer in answers]

    def _measured(self, prompts: Sequence[Prompt]) -> list[Answer]:
        samples = self._greedy(prompts)
        found = zip(prompts, samples, self.sample_sums(prompts, samples), strict=True)
        return [
            replace(self._as_answer(prompt, sample), sums=sums | {_LENGTH: (sample.response_length, 1)})
            for prompt, sample, sums in found
        ]

    @property
    def validation_loss(self) -> str:
        """The metric that `valid/loss` repeats; a reward, with the other sign."""
        return "reward"

    def sample_sums(self, prompts: Sequence[Prompt], samples: Sequence[Sample]) -> list[Sums]:
        """A sample without a reward counts as 0, or failing would be a way to look good."""
        key = self.hparams["reward_key"]
        return [{"reward": (s.reward_value(key) if s.is_usable and s.reward is not None else 0.0, 1)} for s in samples]

    def answer(self, examples: Sequence[Prompt]) -> list[Answer]:
        return list(map(self._as_answer, examples, self._greedy(examples)))

    def _greedy(self, prompts: Sequence[Prompt]) -> list[Sample]:
        samples = [sample for [sample] in self.sample_groups(dict(enumerate(prompts)), 1, 0.0, 0).values()]
        self._health.name_failures(zip(prompts, samples, strict=True))
        return samples

    def _as_answer(self, prompt: Prompt, sample: Sample) -> Answer:
        label = sample.label if isinstance(sample.label, str | None) else as_written(sample.label)
        text, has_ended = decode(self.tokenizer, prompt.tokens), sample.status == Status.COMPLETED
        return Answer(
            text, label, sample.response, has_ended, file=prompt.file, line=prompt.line, metadata=sample.metadata
        )

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.rollout and "old" in self.scorers:  # it is used again, and the weights that made it are gone
            checkpoint[checkpoints.STATE]["rollout"] = self.rollout.state()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        state = checkpoint[checkpoints.STATE].get("rollout")
        if state:
            self.rollout = Rollout.from_state(state)
            self.step_runner.metrics = self.rollout.metrics(self.hparams["reward_key"])
