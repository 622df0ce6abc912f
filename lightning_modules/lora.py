"""A pretrained decoder, fine-tuned with LoRA or in full."""

from typing import Any

from stagelm.lightning_modules.base import BaseModule
from stagelm.models import Pretrained
from stagelm.training import defaults
from stagelm.training.defaults import Profile, Schedule
from stagelm.training.optimizers import OptimizerFactory


class LoraLM(BaseModule):
    """A Hugging Face decoder with a PEFT adapter. Its checkpoints hold the trained weights only.

    Beside these settings it takes those of `Pretrained`, such as `lora_rank` and `dtype`.

    Args:
        base: A hub name, a model folder or a run folder. If it holds an adapter, that is trained further.
        lr: The peak learning rate of each stage that sets none. The default is the data's, or 1e-3 on a plain loader.
        weight_decay: AdamW's, on matrices only.
        betas: AdamW's.
        compile: Put each block through torch.compile. Meant for GPUs; on a CPU our kernels are faster.
        optimizer: Makes an optimizer from parameter groups, in place of AdamW. The stage sets its learning rate.
        tokens_per_pass: A larger batch is split into micro-batches, with the same gradients. By default the limit
            follows from the model's size and the kind of device.
    """

    kind = "LoraLM"
    backbone: Pretrained

    def __init__(
        self,
        base: str,
        *,
        lr: float | None = None,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.95),
        compile: bool = False,
        optimizer: OptimizerFactory | None = None,
        tokens_per_pass: int | None = None,
        **kwargs: Any,
    ) -> None:
        adamw: dict[str, Any] = {"weight_decay": weight_decay, "betas": betas, "optimizer": optimizer}
        super().__init__(Pretrained(base, **kwargs), lr, compile=compile, tokens_per_pass=tokens_per_pass, **adamw)
        self.save_hyperparameters(ignore="optimizer")
        self.save_hyperparameters(self.backbone.settings())

    def suggested(self, data: Profile) -> Schedule | None:
        backbone = self.backbone
        return defaults.for_decoder(data, backbone.hidden_size, backbone.num_layers, backbone.lora_scale)
