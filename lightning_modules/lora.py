"""A pretrained decoder, fine-tuned with LoRA or in full."""

from stagelm.lightning_modules.base import BaseModule
from stagelm.lightning_modules.optimizers import OptimizerFactory
from stagelm.models.dtypes import FrozenType
from stagelm.models.pretrained import MediaOptions, Pretrained, RouterLossWeight


class LoraLM(BaseModule):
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
        router_loss_weight: Of the balancing loss of a mixture of experts. auto is the model's own. Left out: none.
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
        lr: float | None = None,
        tokens_per_pass: int | None = None,
        use_rslora: bool = False,
        use_dora: bool = False,
        lora_plus_ratio: float | None = None,
        router_loss_weight: RouterLossWeight = None,
    ) -> None:
        backbone = Pretrained(
            base,
            revision=revision,
            lora_rank=lora_rank,
            lora_alpha=lora_alpha,
            lora_dropout=lora_dropout,
            lora_targets=lora_targets,
            special_tokens=special_tokens,
            backbone_adapter=backbone_adapter,
            media_options=media_options,
            dtype=dtype,
            attention=attention,
            trust_remote_code=trust_remote_code,
            activation_checkpointing=activation_checkpointing,
            use_rslora=use_rslora,
            use_dora=use_dora,
            lora_plus_ratio=lora_plus_ratio,
            router_loss_weight=router_loss_weight,
        )
        super().__init__(backbone, lr, weight_decay, betas, compile, optimizer, tokens_per_pass)
        self.save_hyperparameters(ignore="optimizer")
        self.hparams["base"] = backbone.base
