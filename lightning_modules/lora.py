"""A pretrained decoder, fine-tuned with LoRA or in full."""

from pathlib import Path

from stagelm.batch import Batch
from stagelm.lightning_modules.answering import Answering, generation_config
from stagelm.lightning_modules.base import BaseModule
from stagelm.lightning_modules.loss import next_token_outcome
from stagelm.lightning_modules.optimizers import OptimizerFactory
from stagelm.lightning_modules.pretrained import FrozenType, MediaOptions, Pretrained
from stagelm.lightning_modules.tallies import Outcome


class LoraLM(Answering, Pretrained, BaseModule):
    """A Hugging Face decoder with a PEFT adapter. Its checkpoints hold the trained weights only.

    Args:
        base: A hub name, a model folder or a run folder. If it holds an adapter, that is trained further.
        revision: A branch, tag or commit on the hub. The run records the commit, and resumes from it.
        lora_rank: 0 trains all weights, with no adapter.
        lora_alpha: The adapter's output is scaled by this over the rank.
        lora_dropout: On the adapter's input.
        lora_targets: all, dense, attn or qv; or a list of layer names.
        special_tokens: Tokens to add, such as a chat template's markers. Their rows are trained and saved.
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

    kind = "LoraLM"

    def __init__(
        self,
        base: str,
        revision: str | None = None,
        lora_rank: int = 16,
        lora_alpha: float = 32,
        lora_dropout: float = 0.05,
        lora_targets: str | list[str] = "all",
        special_tokens: list[str] | None = None,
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
        base = str(base)
        self.save_hyperparameters(ignore="optimizer", logger=False)
        self.check_backbone_settings()

    def forward(self, batch: Batch) -> Outcome:
        core, adapter = self._core, self.adapter
        weights, vocab_size = core.get_output_embeddings().parameters(), core.config.get_text_config().vocab_size
        hidden = adapter.hidden_states(core, batch)
        return next_token_outcome(hidden, lambda states: adapter.logits(core, states), weights, vocab_size, batch)

    def save_model(self, folder: Path, step: int, valid_loss: float | None) -> None:
        self._core.generation_config = generation_config(self._chat)
        self.save_backbone(folder, step, valid_loss, {})
