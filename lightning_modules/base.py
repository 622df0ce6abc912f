"""What every module shares: sharding, the optimizer, normalising the loss, logging, answering and saving."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.optim import Optimizer
from transformers import TokenizersBackend

from stagelm import kernels, ranks, user_code
from stagelm.backbones import BackboneAdapter, Capabilities
from stagelm.batch import Batch
from stagelm.errors import StagelmError, at_least, check_format
from stagelm.evaluation.collected import Collected
from stagelm.generation.answers import Answer, answer_examples, generation_config, prompts_of
from stagelm.lightning_modules import optimizers
from stagelm.lightning_modules.balancing import with_router_loss
from stagelm.lightning_modules.loss import next_token_outcome
from stagelm.lightning_modules.metrics import Evaluation, Outcome
from stagelm.lightning_modules.optimizers import OptimizerFactory
from stagelm.lightning_modules.passes import Passes, is_additive, values_a_token
from stagelm.lightning_modules.steps import Step, StepLog, seed_batch
from stagelm.models import Backbone, dtypes, folders
from stagelm.models.log_probs import log_probs
from stagelm.models.stopping import declared_stop_ids
from stagelm.plan import derive_seed, global_seed
from stagelm.tokenization import storage
from stagelm.tokenization.chat import ChatFormat
from stagelm.tokenization.training import Corpus
from stagelm.training import checkpoints, padded, trainers
from stagelm.training.history import History
from stagelm.training.interfaces import VALID_LOSS, BatchType


class BaseModule(LightningModule):
    """Trains a backbone on whatever `forward` makes of a batch: by default, next-token cross-entropy.

    A hook of Lightning's that is overridden here must be called, through `super()`, by a subclass that overrides it.

    Args:
        backbone: Makes the tokenizer and the network, and stores them.
        lr: The peak learning rate, for every stage that sets none. Left out: the data's, or 1e-3 on a plain loader.
        weight_decay: AdamW's, on matrices only.
        betas: AdamW's.
        compile: Put each block through torch.compile. Meant for GPUs; on a CPU our own kernels are faster.
        optimizer: Makes an optimizer from parameter groups, in place of AdamW. The stage sets its learning rate.
        tokens_per_pass: A larger batch is computed in several passes, with the same gradients. Left out: by the model.
    """

    kind: ClassVar[str] = "BaseModule"  # names the module in its checkpoints; subclasses share it
    batch_type: ClassVar[type[BatchType]] = Batch
    writes_text: ClassVar[bool] = True  # then it shows answers as it trains, and is tested by exact match
    answer_metrics: ClassVar[tuple[str, ...]] = ()  # of the answers that `update_metrics` adds to `answers`
    is_additive: ClassVar[bool] = True  # the loss of a batch is the sum of its parts'; a loss of your own must say so
    root_methods: ClassVar[tuple[str, ...]] = ("answer",)  # those that run the network, other than `forward`
    network: nn.Module  # there from `configure_model` on

    def __init__(
        self,
        backbone: Backbone,
        lr: float | None = None,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.95),
        compile: bool = False,
        optimizer: OptimizerFactory | None = None,
        tokens_per_pass: int | None = None,
    ) -> None:
        super().__init__()
        at_least(0, lr=lr, weight_decay=weight_decay)
        at_least(1, tokens_per_pass=tokens_per_pass)
        if tokens_per_pass and not is_additive(type(self)):
            raise StagelmError(
                f"tokens_per_pass would change a loss that compares examples. If that of {type(self).__name__} only "
                "adds up theirs, set is_additive = True in the class."
            )
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise StagelmError(f"betas must be two numbers from 0 to below 1, but are {list(betas)}.")
        self.backbone, self.lr, self.optimizer_factory = backbone, lr, optimizer
        self.monitor: tuple[str, Literal["min", "max"]] = VALID_LOSS, "min"  # how the command picks the best checkpoint
        self.history = History()
        self.step_metrics: dict[str, float] = {}  # to log with the step, beside the means of its outcomes
        self.evaluation, self.answers = Evaluation(), Collected()  # of the latest validation or test
        self._adamw: dict[str, Any] = {"weight_decay": weight_decay, "betas": (float(betas[0]), float(betas[1]))}
        self._compiles, self._is_restored = compile, False
        self._tokens_per_pass, self._has_gradients = tokens_per_pass, False  # of passes before a batch's last
        self._inputs: dict[str, Any] = {"seed": global_seed(), "data": []}
        self._step, self._steps, self._grad_norm = Step(), StepLog(dict, False), torch.zeros(())

    # What a loss is made of

    def forward(self, batch: Batch) -> Outcome:
        model, adapter = self.causal_lm, self.adapter
        head, vocab_size = model.get_output_embeddings(), model.config.get_text_config().vocab_size
        hidden = self.hidden_states(batch)
        return next_token_outcome(hidden, lambda x: adapter.logits(model, x), head.parameters(), vocab_size, batch)

    def log_probs(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """[labels]: of the loss-bearing tokens, example after example. `batch.label_counts` tells them apart."""
        return log_probs(self.adapter, self.causal_lm, batch, temperature)

    def hidden_states(self, batch: Batch) -> Tensor:
        """[nodes, hidden]: the decoder's output. `batch.example_nodes` gives each example's rows of it."""
        return self.adapter.hidden_states(self.causal_lm, batch)

    def derive_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """What to log, given the means of the outcomes."""
        metrics = dict(means)
        if "log_perplexity" in metrics:
            metrics["perplexity"] = math.exp(min(metrics.pop("log_perplexity"), 80))
        return metrics

    # Passes

    @cached_property
    def passes(self) -> Passes:
        device, in_bf16 = self.trainer.strategy.root_device, trainers.computes_in_bf16(self.trainer)
        limit = self._tokens_per_pass if is_additive(type(self)) else math.inf
        processes, on_trees = self.trainer.num_devices, self.capabilities.tree_batches
        return Passes.on(device, self.values_a_token(), 2 if in_bf16 else 4, limit, processes, on_trees)

    def values_a_token(self) -> float:
        """About how many activations the backward pass needs."""
        return values_a_token(self.backbone.blocks(self.network), self.trainer.strategy.root_device.type == "cpu")

    def pass_arguments(self, batch: Batch, groups: list[list[int]], *more: Any) -> Iterator[tuple[Any, ...]]:
        """Those of `forward`, for each group of the batch's examples."""
        return ((batch.select(group), *more) for group in groups)

    def _in_passes(self, batch: Batch, groups: list[list[int]], *more: Any) -> Iterable[tuple[Any, ...]]:
        return self.pass_arguments(batch, groups, *more) if len(groups) > 1 else [(batch, *more)]

    # The tokenizer and the network

    @property
    def tokenizer(self) -> Any:
        """Loaded on first use. One that is trained on the data is None until a fit has begun."""
        return self.prepare_tokenizer(None)

    @tokenizer.setter
    def tokenizer(self, tokenizer: TokenizersBackend) -> None:
        self.backbone.tokenizer = tokenizer

    def prepare_tokenizer(self, corpus: Corpus | None) -> TokenizersBackend | None:
        if self.backbone.tokenizer is None:
            self.backbone.tokenizer = self.backbone.load_tokenizer(corpus)
        return self.backbone.tokenizer

    @property
    def causal_lm(self) -> Any:
        """The Transformers model within `network`."""
        return self.backbone.causal_lm(self.network)

    @property
    def adapter(self) -> BackboneAdapter:
        return self.backbone.adapter

    @property
    def capabilities(self) -> Capabilities:
        return self.backbone.capabilities

    def build(self) -> None:
        """Make `network`. A subclass adds any layers of its own here, where their weights follow from the seed."""
        data = trainers.data_of(self.trainer) if self._trainer else None
        self.network = self.backbone.build(data.context_length if data else None)

    def configure_model(self) -> None:
        trainer = self._trainer
        if not trainer and not self._is_restored:  # `load_from_checkpoint` has yet to show us the checkpoint
            return
        if not hasattr(self, "network"):
            self._build_once()
        data = trainer and trainers.data_of(trainer)
        self.check_length(data.longest_example() if data else 0)
        if trainer and trainer.state.fn == "fit":
            self.train()
        if isinstance(self, FSDPModule):
            return
        self.backbone.device = trainer.strategy.root_device if trainer else self.device
        self.backbone.in_float16 = bool(trainer and trainers.fast_dtype(trainer) == torch.float16)
        for block in [*self.backbone.blocks(self.network), self]:
            self.backbone.materialize(self.network, block, bool(trainer and trainers.computes_in_bf16(trainer)))
            if self.device_mesh is not None:
                checkpoints.shard(block, self.device_mesh["data_parallel"])
        for name in self.root_methods:
            register_fsdp_forward_method(self, name)

    def _build_once(self) -> None:
        self.prepare_tokenizer(None)
        # Every rank and strategy must begin with the same weights, so they are drawn on the CPU.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(derive_seed(global_seed(), "init"))
            self.build()
            self.load_state_dict(self.backbone.stored_extras, strict=False)
            if self._compiles:
                for block in self.backbone.blocks(self.network):
                    block.compile(dynamic=True)
            elif self.device.type == "cpu":
                kernels.speed_up(self)

    def check_length(self, longest: int, context: int | None = None) -> None:
        """Refuse data whose longest example does not fit."""
        context = context or self.capabilities.context_window
        if context and longest > context:
            raise StagelmError(f"The data has examples longer than the model's context. Set max_length to {context}.")

    def hidden_weights(self) -> list[nn.Parameter]:
        """Those that are neither an embedding nor a head. Muon takes the matrices among them."""
        return [weight for block in self.backbone.blocks(self.network) for weight in block.parameters()]

    def configure_optimizers(self) -> Optimizer:
        plan = trainers.plan_of(self.trainer)
        lr = trainers.peak_lr(self.trainer, plan.stages[0]) if plan else self.lr
        adamw = {"lr": 1e-3 if lr is None else lr, "fused": optimizers.can_fuse(self.trainer)} | self._adamw
        factors = self.backbone.lr_factors(self.network)
        return optimizers.make_optimizer(self, self.hidden_weights(), factors, self.optimizer_factory, adamw)

    # A training step, in the order of its hooks

    def setup(self, stage: str) -> None:
        vars(self).pop("passes", None)  # this may be another trainer
        trainers.check_attention(self.trainer, self.hparams.get("attention"))
        if stage == "fit" and self.trainer.global_step == 0:
            self.history = History()

    def on_train_start(self) -> None:
        self._step, self._steps = Step(), StepLog(self.derive_metrics, self.capabilities.tree_batches)

    def on_train_epoch_start(self) -> None:
        self.history.epoch, self.history.batch = self.current_epoch, 0

    def as_batch(self, batch: Any) -> Any:
        """Our datamodules' batches as they are, and a plain loader's padded rows as a tree."""
        if isinstance(batch, self.batch_type):
            return batch
        if self.batch_type is not Batch:
            raise StagelmError(f"{type(self).__name__} is trained on {self.batch_type.made_by}, not on a plain loader.")
        examples = padded.examples_of(batch, self.causal_lm.config, needs_labels=not self.trainer.predicting)
        self.check_length(max((len(example.tokens) for example in examples), default=0))
        pad_id = 0 if self.tokenizer is None else storage.pad_id(self.tokenizer)
        return Batch.from_examples(examples, 0, pad_id).to(self.device)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.training_loss(self.as_batch(batch), batch_idx)

    def training_loss(self, batch: Batch, batch_idx: int, *more: Any) -> Tensor:
        """This batch's part of the step's mean loss. `more` goes to `forward`.

        Lightning runs the backward of the last pass, which also reduces the gradients over the ranks.
        """
        seed_batch(self.trainer, batch_idx)
        step, accumulation, groups = self._step, self.trainer.accumulate_grad_batches, self.passes.split(batch)
        self._has_gradients = len(groups) > 1
        if self._has_gradients and not step.divisor:  # Lightning would do it after this hook
            self.zero_grad()
        # Lightning averages over accumulated batches, and the strategies over ranks. We want the plain sum.
        ranks_count, earlier = self.trainer.world_size, torch.zeros(())
        width = max((len(example.tokens) for example in batch.examples), default=0)
        for number, (part, *rest) in enumerate(self._in_passes(batch, groups, *more), 1):
            with self.passes.recomputing_if_needed(self.causal_lm, part):
                outcome = with_router_loss(partial(self._outcome, part, *rest), part, self.backbone.router_loss)
            step.add(part, outcome, accumulation * len(groups), width)
            if number < len(groups):
                trainers.backward(self.trainer, outcome.loss * (ranks_count / step.divisor))
                earlier = earlier + outcome.loss.detach()
        if self._has_gradients and accumulation == 1:
            optimizers.scale_gradients(self.trainer.optimizers[0], step.correct())
        return (outcome.loss + earlier) * (accumulation * ranks_count / step.divisor)

    def _outcome(self, *arguments: Any) -> Outcome:
        outcome = self(*arguments)
        if not isinstance(outcome, Outcome):
            raise StagelmError(f"{type(self).__name__}.forward must return Outcome(loss=THE_SUM, count=ITS_TERMS).")
        return outcome

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        if not self._has_gradients:
            super().optimizer_zero_grad(epoch, batch_idx, optimizer)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        def backward_and_normalize() -> Any:
            loss = optimizer_closure()
            if self.trainer.accumulate_grad_batches > 1:
                optimizers.scale_gradients(optimizer, self._step.correct())
            return loss

        super().optimizer_step(epoch, batch_idx, optimizer, backward_and_normalize)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """The step is logged and checked here, while a gradient that is not finite has yet to reach the weights."""
        step, self._step = self._step, Step()
        self._grad_norm = optimizers.gradient_norm(optimizer)
        step.number, step.lr = self.global_step + 1, optimizers.usual_lr(optimizer)
        step.grad_norm = checkpoints.unsharded(self._grad_norm).float()
        self._steps.append(step)
        self.history.batch = self.trainer.fit_loop.batch_idx + 1
        is_last = self.trainer.is_last_batch or step.number == self.trainer.max_steps
        if step.grad_norm.is_cpu or trainers.is_logged(self.trainer, step.number) or is_last:
            self._flush_steps()

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if self._step.sums:
            raise StagelmError(f"{type(self).__name__}.on_before_optimizer_step must call that of super().")
        limit = 1.0 if gradient_clip_val is None else gradient_clip_val
        optimizers.clip_gradients(optimizer, limit, gradient_clip_algorithm, self._grad_norm)

    def on_train_epoch_end(self) -> None:
        self._flush_steps()
        if self.history.batch >= self.trainer.num_training_batches or self.trainer.is_last_batch:
            self.history.close_epoch(self.current_epoch)  # else the epoch was stopped, and can be resumed

    def _flush_steps(self) -> None:
        if self._trainer:
            self._steps.flush(self.trainer, self.history, self.step_metrics)

    # Evaluation

    def on_validation_epoch_start(self) -> None:
        self._flush_steps()
        self.evaluation, self.answers = Evaluation(), Collected(self.answer_metrics)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.evaluate_batch(self.as_batch(batch), trainers.validation_tags(self.trainer, dataloader_idx))

    def on_validation_epoch_end(self) -> None:
        metrics = self._log_metrics()
        if trainers.is_fitting(self.trainer):
            epoch = self.history.current(trainers.stage_number(self.trainer))
            epoch.valid_loss, self.history.validated_step = metrics.get(VALID_LOSS), self.global_step
            epoch.seconds += self._steps.lap()

    def on_test_epoch_start(self) -> None:
        self.evaluation, self.answers = Evaluation(), Collected(self.answer_metrics or None)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        batch = self.as_batch(batch)
        self.evaluate_batch(batch, ["test/{}"])
        if self.writes_text and self.tokenizer is not None:
            self.answers.add(["test/{}"], self.answer(batch.to_answer()))

    def on_test_epoch_end(self) -> None:
        self._log_metrics()

    def evaluate_batch(self, batch: Batch, tags: list[str]) -> None:
        for [part] in self._in_passes(batch, self.passes.split(batch, in_step=isinstance(self, FSDPModule))):
            self.update_metrics(part, tags)

    def update_metrics(self, batch: Any, tags: list[str]) -> None:
        """Add a batch to the metrics of an evaluation. In each of `tags`, {} stands for a metric's name."""
        self.evaluation.add_outcome(tags, self(batch))

    def compute_metrics(self) -> dict[str, float]:
        return self.evaluation.compute(self.derive_metrics)

    def _log_metrics(self) -> dict[str, float]:
        own, logger = self.compute_metrics(), False if self.trainer.state.fn == "fit" else None
        metrics = own | self.answers.compute() | own
        shown = [self.monitor[0], *(tag for tag in self.answers.counted if tag.count("/") == 1)]
        for name, value in metrics.items():  # each is equal on all ranks
            self.log(name, value, prog_bar=name in shown, logger=logger, sync_dist=True, reduce_fx="max")
        if trainers.is_fitting(self.trainer):
            trainers.write_metrics(self.trainer, metrics, self.global_step)
        return metrics

    # Answers

    @cached_property
    def chat(self) -> ChatFormat:
        if self.tokenizer is None:
            raise StagelmError("To write text, the model needs a tokenizer. Set that to a folder or a hub name.")
        storage.set_template(self.tokenizer, None)
        chat = ChatFormat(self.tokenizer, self.adapter.placeholder)
        chat.stop_ids |= declared_stop_ids(self.causal_lm)
        return chat

    def answer(self, examples: Sequence[Any]) -> list[Answer]:
        fast_dtype = trainers.fast_dtype(self.trainer) if self._trainer else None
        return answer_examples(self.causal_lm, self.adapter, self.chat, examples, fast_dtype)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> list[Any]:
        """The greedy answer to each example's last prompt, as text. An answer that the example holds is not used."""
        return [answer.generated for answer in self.answer(prompts_of(self.as_batch(batch).examples))]

    # Checkpoints and the result

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        for name in checkpoints.names_in_base(self, state):
            del state[name]
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        differing = sorted(self.state_dict().keys() ^ state_dict.keys())
        if strict and differing:
            raise StagelmError(f"The checkpoint has other trained weights than this model, such as {differing[0]}.")
        unmatched = super().load_state_dict(state_dict, strict=False, assign=assign)
        return unmatched._replace(missing_keys=[name for name in unmatched.missing_keys if name in differing])

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        with user_code.opening_checkpoint(checkpoint_path, kwargs.get("trust_remote_code", False)):
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._flush_steps()  # so that no step that was not finite is ever saved
        checkpoint[checkpoints.STATE] = self.backbone.state() | {
            "format": checkpoints.FORMAT,
            "module": self.kind,
            "ledger": asdict(self.history),
            "inputs": self._describe_inputs(),
            "tokenizer": self.tokenizer and storage.to_texts(self.tokenizer),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state = checkpoint.get(checkpoints.STATE, {})
        if state.get("module") != self.kind:
            raise StagelmError(f"The checkpoint was not saved by a {self.kind}.")
        check_format(state["format"], checkpoints.FORMAT, "The checkpoint")
        self.history, self._inputs = History.from_dict(state["ledger"]), state["inputs"]
        if "loops" in checkpoint:
            checkpoints.place_loops(checkpoint, self.history.epoch, self.history.batch)
        self.restore(checkpoint)
        self.configure_model()

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Take from a checkpoint what is needed before the data is tokenised and the network is built."""
        state, self._is_restored = checkpoint[checkpoints.STATE], True
        self.backbone.restore_tokenizer(state["tokenizer"])
        self.backbone.restore(state)
        if self.backbone.is_outdated:
            del self.network

    def save_model(self, folder: Path, step: int, valid_loss: float | None) -> None:
        """Write `RUN/model`. All ranks call this together, since sharded weights are gathered."""
        weights, record = checkpoints.full_state(self), self.describe(step, valid_loss)
        if self.writes_text and self.tokenizer is not None:
            self.causal_lm.generation_config = generation_config(self.chat)
        ranks.on_first(lambda: self.backbone.write_result(folder, self.network, weights, record))

    def describe(self, step: int, valid_loss: float | None) -> folders.Record:
        """What `stagelm.json` says."""
        own = {
            "module": self.kind,
            "parameters": dtypes.count_parameters(self),
            "trained_parameters": sum(weight.numel() for weight in self.parameters() if weight.requires_grad),
        }
        return self.backbone.describe() | own | self.history.describe(step, valid_loss) | self._describe_inputs()

    def _describe_inputs(self) -> dict[str, Any]:
        if self._trainer and self.trainer.state.fn == "fit":
            data = trainers.data_of(self.trainer)
            self._inputs = {"seed": global_seed()} | (data.describe() if data else {"data": []})
        return self._inputs
