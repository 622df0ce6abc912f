"""What every module shares. It answers Lightning's hooks, and leaves the work to a backbone and a step runner."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import TokenizersBackend

from stagelm import migrations, ranks, user_code
from stagelm.batch import Batch
from stagelm.encoding import storage
from stagelm.errors import StagelmError, at_least
from stagelm.evaluation.collected import Collected
from stagelm.generation.answers import Answer, answer_examples, generation_config, prompts_of
from stagelm.kernels import choices
from stagelm.models import Backbone, dtypes, folders
from stagelm.models.adapters.base import BackboneAdapter
from stagelm.models.log_probs import log_probs
from stagelm.models.next_token import next_token_loss
from stagelm.models.scoring import by_example
from stagelm.plan import global_seed
from stagelm.simd import rooms
from stagelm.training import building, checkpoints, compacting, optimizers, padded, trainers
from stagelm.training.defaults import Profile, Schedule
from stagelm.training.history import History
from stagelm.training.interfaces import VALID_LOSS, BatchType
from stagelm.training.micro_batches import is_additive
from stagelm.training.optimizers import OptimizerFactory
from stagelm.training.outcome import Outcome
from stagelm.training.steps import StepRunner


class BaseModule(LightningModule):
    """Trains a backbone on whatever `forward` makes of a batch: by default, next-token cross-entropy.

    A hook of Lightning's that is overridden here must be called, through `super()`, by a subclass that overrides it.

    Args:
        backbone: Makes the tokenizer and the network, and stores them.
        lr: The peak learning rate of each stage that sets none. The default is the data's, or 1e-3 on a plain loader.
        weight_decay: AdamW's, on matrices only.
        betas: AdamW's.
        compile: Put each block through torch.compile. Meant for GPUs; on a CPU our kernels are faster.
        optimizer: Makes an optimizer from parameter groups, in place of AdamW. The stage sets its learning rate.
        tokens_per_pass: A larger batch is split into micro-batches, with the same gradients. By default the limit
            follows from the model's size, and on a GPU from the free memory.

    Attributes:
        kind: Names the module in its checkpoints. A subclass keeps its parent's, which can then open its results.
        batch_type: The class of its batches, which tells the datamodule that it is trained on.
        writes_text: Whether it generates answers, to be shown during training and scored in a test.
        answer_metrics: The metrics of the answers that its `update_metrics` adds to `collected`.
        graded_sums: If it writes no text: those of its outcomes' sums that the verdict gives, beside the loss.
        is_additive: Whether a batch's loss is the sum of its parts', so that it may be split into micro-batches. A
            subclass with a loss of its own gets whole batches unless it sets this itself.
        root_methods: The methods other than `forward` that run the network. FSDP gathers the weights for them.
        monitor: The metric that picks the best checkpoint, unless the user names another.
    """

    kind: ClassVar[str] = "BaseModule"
    batch_type: ClassVar[type[BatchType]] = Batch
    writes_text: ClassVar[bool] = True
    answer_metrics: ClassVar[tuple[str, ...]] = ()
    graded_sums: ClassVar[tuple[str, ...]] = ("accuracy",)
    is_additive: ClassVar[bool] = True
    root_methods: ClassVar[tuple[str, ...]] = ("answer", "log_probs_of")
    monitor: tuple[str, Literal["min", "max"]] = VALID_LOSS, "min"
    network: nn.Module  # there from `configure_model` on

    def __init__(
        self,
        backbone: Backbone,
        lr: float | None = None,
        *,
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
        self._adamw: dict[str, Any] = {"weight_decay": weight_decay, "betas": (float(betas[0]), float(betas[1]))}
        self._settings: dict[str, Any] = {"lr": lr, "compile": compile, "tokens_per_pass": tokens_per_pass}
        self._settings |= self._adamw
        self.history, self.step_runner, self.collected = History(), StepRunner(self, tokens_per_pass), Collected()
        self._inputs: dict[str, Any] = {"seed": global_seed(), "data": []}  # what it was last fitted on
        self._is_restored = False

    # What a loss is made of

    def forward(self, batch: Batch) -> Outcome:
        """The batch's loss, as a sum. Override this for a loss of your own."""
        model, adapter = self.causal_lm, self.adapter
        head, vocab_size = model.get_output_embeddings(), model.config.get_text_config().vocab_size
        hidden = self.hidden_states(batch)
        loss, correct = next_token_loss(hidden, partial(adapter.logits, model), head.parameters(), vocab_size, batch)
        return Outcome(loss, batch.label_count, {"accuracy": correct, "log_perplexity": loss.detach()})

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

    def suggested(self, data: Profile) -> Schedule | None:
        """For a job whose data leaves them out: the epochs, learning rate and batch size that suit this module."""
        return None

    # The tokenizer and the network

    @property
    def tokenizer(self) -> Any:
        """Loaded on first use. One that is trained on the data is None until a fit has begun."""
        return self.backbone.prepare_tokenizer(None)

    @tokenizer.setter
    def tokenizer(self, tokenizer: TokenizersBackend) -> None:
        self.backbone.tokenizer = tokenizer

    @property
    def causal_lm(self) -> Any:
        """The Transformers model within `network`."""
        return self.backbone.causal_lm(self.network)

    @property
    def adapter(self) -> BackboneAdapter:
        return self.backbone.adapter

    def build(self) -> None:
        """Make `network`. A subclass adds any layers of its own here, where their weights follow from the seed."""
        data = trainers.data_of(self.trainer) if self._trainer else None
        self.network = self.backbone.build(data.context_length if data else None)

    def configure_model(self) -> None:
        trainer = self._trainer
        if not trainer and not self._is_restored:  # `load_from_checkpoint` has yet to show us the checkpoint
            return
        if not hasattr(self, "network"):
            building.build(self, self._settings["compile"])
        data = trainer and trainers.data_of(trainer)
        self.backbone.check_length(data.longest_example() if data else 0)
        if trainer and trainer.state.fn == "fit":
            self.train()
        building.materialize(self, trainer)

    def configure_optimizers(self) -> Optimizer:
        plan, backbone = trainers.plan_of(self.trainer), self.backbone
        lr = trainers.peak_lr(self.trainer, plan.stages[0]) if plan else self.lr
        adamw = {"lr": 1e-3 if lr is None else lr, "fused": optimizers.can_fuse(self.trainer)} | self._adamw
        hidden, factors = backbone.hidden_weights(self.network), backbone.lr_factors(self.network)
        return optimizers.make_optimizer(self, hidden, factors, self.optimizer_factory, adamw)

    # A training step, in the order of its hooks

    def setup(self, stage: str) -> None:
        trainers.check_attention(self.trainer, self.hparams.get("attention"))
        self.step_runner = StepRunner(self, self._settings["tokens_per_pass"])  # this may be another trainer
        if stage == "fit" and self.trainer.global_step == 0:
            self.history = History()

    def on_train_start(self) -> None:
        self.step_runner.lap()

    def as_batch(self, batch: Any) -> Any:
        """Our datamodules' batches as they are, and a plain loader's padded rows as a tree."""
        if isinstance(batch, self.batch_type):
            return batch
        if self.batch_type is not Batch:
            raise StagelmError(f"{type(self).__name__} is trained on {self.batch_type.made_by}, not on a plain loader.")
        examples = padded.examples_of(batch, self.causal_lm.config, needs_labels=not self.trainer.predicting)
        self.backbone.check_length(max((len(example.tokens) for example in examples), default=0))
        pad_id = 0 if self.tokenizer is None else storage.pad_id(self.tokenizer)
        return Batch.from_examples(examples, 0, pad_id).to(self.device)

    def on_train_epoch_start(self) -> None:
        self.history.epoch, self.history.batch = self.current_epoch, 0

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.step_runner.loss(self.as_batch(batch), batch_idx)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        if not self.step_runner.has_gradients:
            super().optimizer_zero_grad(epoch, batch_idx, optimizer)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        closure = partial(self.step_runner.backward, optimizer, optimizer_closure)
        super().optimizer_step(epoch, batch_idx, optimizer, closure)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self.step_runner.finish(optimizer)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        limit = optimizers.CLIP_NORM if gradient_clip_val is None else gradient_clip_val
        self.step_runner.clip(optimizer, limit, gradient_clip_algorithm)

    def on_train_epoch_end(self) -> None:
        self.step_runner.flush()
        if self.history.batch >= self.trainer.num_training_batches or self.trainer.is_last_batch:
            self.history.close_epoch(self.current_epoch)  # else the epoch was stopped, and can be resumed

    def on_train_end(self) -> None:
        rooms.release()

    # Evaluation and answers

    def on_validation_epoch_start(self) -> None:
        self.step_runner.flush()
        self.collected = Collected(self.answer_metrics or (None if self.trainer.testing else ()))

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.step_runner.evaluate(self.as_batch(batch), trainers.validation_tags(self.trainer, dataloader_idx))

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        batch = self.as_batch(batch)
        self.step_runner.evaluate(batch, ["test/{}"])
        if self.writes_text and isinstance(batch, Batch) and self.tokenizer is not None:
            self.collected.unanswered["test/{}",] += batch.to_answer()

    def update_metrics(self, batch: Any, tags: list[str]) -> None:
        """Add a batch to `collected`. In each of `tags`, {} stands for a metric's name."""
        outcome = self(batch)
        self.collected.add_sums(tags, outcome.with_loss(), outcome.count)

    def on_validation_epoch_end(self) -> None:
        self.collected.answer_the_rest(self.answer)
        self.step_runner.log_evaluation(self.collected.compute(self.derive_metrics))

    on_test_epoch_start, on_test_epoch_end = on_validation_epoch_start, on_validation_epoch_end

    def answer(self, examples: Sequence[Any]) -> list[Answer]:
        fast_dtype = trainers.fast_dtype(self.trainer) if self._trainer else None
        return answer_examples(self.causal_lm, self.adapter, self.backbone.chat(self.network), examples, fast_dtype)

    def graded(self, batch: Any) -> list[Answer]:
        """For the verdict: each example's answer and loss; of a module that writes no text, the batch's sums."""
        if not self.writes_text:
            outcome = self(batch)
            sums = {name: (float(total), outcome.count) for name, total in outcome.with_loss().items()}
            shown = {name: sums[name] for name in (*self.graded_sums, "loss") if name in sums}
            return [Answer("", None, "", sums=shown)] if outcome.count else []
        prompted, losses = batch.to_answer(), self.example_losses(batch)
        answers = dict(zip(prompted, self.answer(prompted), strict=True))
        return [
            replace(answers.get(e, Answer("", None, "", file=e.file, line=e.line)), loss=loss, labels=len(e.targets))
            for e, loss in zip(batch.examples, losses, strict=True)
        ]

    def example_losses(self, batch: Batch) -> list[float]:
        return (
            -by_example(self.step_runner.micro_batches.score(self.log_probs_of, batch, self.device), batch)
        ).tolist()

    def log_probs_of(self, batch: Batch) -> Tensor:
        """As `log_probs`, from outside a forward pass."""
        return self.log_probs(batch)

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
            raise StagelmError(
                f"The checkpoint has other trained weights than this model, such as {differing[0]}. Make the model "
                "with the settings that the checkpoint was trained with."
            )
        unmatched = super().load_state_dict(state_dict, strict=False, assign=assign)
        return unmatched._replace(missing_keys=[name for name in unmatched.missing_keys if name in differing])

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        with user_code.opening_checkpoint(checkpoint_path, kwargs.get("trust_remote_code", False)):
            return super().load_from_checkpoint(checkpoints.upgraded(checkpoint_path), *args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.step_runner.flush()  # so that no step that was not finite is ever saved
        checkpoint[checkpoints.STATE] = self.backbone.state() | {
            "format": migrations.CHECKPOINT_FORMAT,
            "module": self.kind,
            "ledger": asdict(self.history),
            "inputs": self._describe_inputs(),
            "kernels": choices.state(),
            "tokenizer": self.tokenizer and storage.to_texts(self.tokenizer),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state = migrations.checkpoint(checkpoint, "The checkpoint").get(checkpoints.STATE, {})
        if state.get("module") != self.kind:
            raise StagelmError(f"The checkpoint was not saved by a {self.kind}. Open it with the class that saved it.")
        self.history, self._inputs = History.from_dict(state["ledger"]), state["inputs"]
        if self._trainer and self.trainer.state.fn == "fit":
            compacting.check_resumable(checkpoint, trainers.plan_of(self.trainer))
        if "loops" in checkpoint:
            checkpoints.place_loops(checkpoint, self.history.epoch, self.history.batch)
        self.restore(checkpoint)
        self.configure_model()

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Take from a checkpoint what is needed before the data is tokenised and the network is built."""
        state, self._is_restored = migrations.checkpoint(checkpoint, "The checkpoint")[checkpoints.STATE], True
        self.backbone.restore_tokenizer(state["tokenizer"])
        self.backbone.restore(state)
        is_packed_otherwise = choices.restore(state.get("kernels")) and self.hparams.get("dtype") == "int8"
        if self.backbone.is_outdated or (is_packed_otherwise and hasattr(self, "network")):
            del self.network

    def save_model(self, folder: Path, step: int, valid_loss: float | None) -> None:
        """Write `RUN/model`. All ranks call this together, since sharded weights are gathered."""
        weights, record = checkpoints.full_state(self), self.describe() | self.history.describe(step, valid_loss)
        if self.writes_text and self.tokenizer is not None:
            self.causal_lm.generation_config = generation_config(self.backbone.chat(self.network))
        ranks.on_first(lambda: self.backbone.write_result(folder, self.network, weights, record))

    def describe(self) -> folders.Record:
        """For `stagelm.json`."""
        trained = sum(weight.numel() for weight in self.parameters() if weight.requires_grad)
        sizes = {"parameters": dtypes.count_parameters(self), "trained_parameters": trained}
        return self.backbone.describe() | {"module": self.kind} | sizes | self._describe_inputs()

    def _describe_inputs(self) -> dict[str, Any]:
        if self._trainer and self.trainer.state.fn == "fit":
            data = trainers.data_of(self.trainer)
            self._inputs = {"seed": global_seed()} | (data.describe() if data else {"data": []})
        return self._inputs
