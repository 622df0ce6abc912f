"""Make a module's network, bring its weights into memory, and shard them."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from stagelm import kernels
from stagelm.plan import derive_seed, global_seed
from stagelm.training import checkpoints, trainers


def build(module: Any, compiles: bool) -> None:
    """Every rank and strategy must begin with the same weights, so they are drawn on the CPU."""
    module.backbone.prepare_tokenizer(None)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(derive_seed(global_seed(), "init"))
        module.build()
        module.load_state_dict(module.backbone.stored_extras, strict=False)
        if compiles:
            for block in module.backbone.blocks(module.network):
                block.compile(dynamic=True)
        elif module.device.type == "cpu":
            kernels.speed_up(module)


def materialize(module: Any, trainer: Trainer | None) -> None:
    """Block by block, so that under FSDP no rank ever holds the whole model."""
    if isinstance(module, FSDPModule):
        return
    backbone = module.backbone
    backbone.device = trainer.strategy.root_device if trainer else module.device
    backbone.in_float16 = bool(trainer and trainers.fast_dtype(trainer) == torch.float16)
    for block in [*backbone.blocks(module.network), module]:
        backbone.materialize(module.network, block, bool(trainer and trainers.computes_in_bf16(trainer)))
        if module.device_mesh is not None:
            checkpoints.shard(block, module.device_mesh["data_parallel"])
    for name in module.root_methods:
        register_fsdp_forward_method(module, name)
