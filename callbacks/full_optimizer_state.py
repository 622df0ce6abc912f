from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from stagelm.errors import StagelmError
from stagelm.training import checkpoints

_HOW_NOT_WHAT = ("fused", "foreach", "capturable")  # these suit a machine, and are no part of the run


class FullOptimizerState(Callback):
    """Store optimizer state as whole tensors, so that one file resumes under any strategy and device count.

    Sharded state is gathered on save and sharded again on load. Step counters, and the live optimizer, are left
    alone. State is matched to parameters by name, and a mismatch is an error.
    """

    def __init__(self) -> None:
        self._loaded: dict[str, Any] | None = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.strategy.lightning_restore_optimizer:  # else the strategy saves shards, in its own way
            saved = zip(trainer.optimizers, checkpoint["optimizer_states"], strict=True)
            checkpoint["optimizer_states"] = [_gathered(state, _names(opt, pl_module), trainer) for opt, state in saved]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and trainer.strategy.lightning_restore_optimizer:
            self._loaded = checkpoint

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The optimizers exist now, and Lightning has yet to hand them the checkpoint's state."""
        checkpoint, self._loaded = self._loaded, None
        if checkpoint is None or "optimizer_states" not in checkpoint:
            return
        stored = checkpoint["optimizer_states"]
        if len(stored) != len(trainer.optimizers):
            raise StagelmError(f"The checkpoint has {len(stored)} optimizers, the model {len(trainer.optimizers)}.")
        pairs = zip(stored, trainer.optimizers, strict=True)
        checkpoint["optimizer_states"] = [_sharded(state, opt, _names(opt, pl_module)) for state, opt in pairs]


def _names(optimizer: Optimizer, module: LightningModule) -> list[list[str]]:
    """The names of each group's parameters."""
    checkpoints.reshard(module)
    names = {weight: name for name, weight in module.named_parameters()}
    return [[names[weight] for weight in group["params"]] for group in optimizer.param_groups]


def _gathered(saved: dict[str, Any], names: list[list[str]], trainer: Trainer) -> dict[str, Any]:
    """Built anew, since the dicts that `state_dict()` returns are the optimizer's own."""
    return {
        "state": {
            i: {key: checkpoints.to_whole(value, trainer) for key, value in entry.items()}
            for i, entry in sorted(saved["state"].items())
        },
        "param_groups": [group | {"param_names": n} for group, n in zip(saved["param_groups"], names, strict=True)],
    }


def _sharded(stored: dict[str, Any], optimizer: Optimizer, names: list[list[str]]) -> dict[str, Any]:
    groups = stored["param_groups"]
    if len(groups) != len(names):
        raise StagelmError(f"The checkpoint's optimizer has {len(groups)} parameter groups, but this has {len(names)}.")
    state, placed_groups, next_id = {}, [], 0
    for group, live, live_names in zip(groups, optimizer.param_groups, names, strict=True):
        # A checkpoint saved without this callback may have no names; then only the order can tell.
        stored_names = group.get("param_names") or (live_names + ["?"] * len(group["params"]))[: len(group["params"])]
        differing = sorted(set(stored_names) ^ set(live_names))
        if differing:
            raise StagelmError(
                f"The checkpoint's optimizer state is for other parameters. In only one of the two: {differing[:5]}"
            )
        stored_ids = dict(zip(stored_names, group["params"], strict=True))
        ids = list(range(next_id, next_id + len(live_names)))
        next_id += len(ids)
        for i, name, weight in zip(ids, live_names, live["params"], strict=True):
            entry = stored["state"].get(stored_ids[name])
            if entry:
                state[i] = {key: _placed(key, value, name, weight) for key, value in entry.items()}
        kept = {key: live[key] for key in _HOW_NOT_WHAT if key in live}
        placed_groups.append(group | kept | {"params": ids, "param_names": live_names})
    return {"state": state, "param_groups": placed_groups}


def _placed(key: str, value: Any, name: str, weight: Tensor) -> Any:
    if key == "step" or not isinstance(value, Tensor) or value.ndim == 0:
        return value
    if value.shape == weight.shape:
        return checkpoints.load_share(value, weight) if checkpoints.is_sharded(weight) else value
    is_factored = value.ndim == weight.ndim and all(n in (1, m) for n, m in zip(value.shape, weight.shape, strict=True))
    if is_factored and not checkpoints.is_sharded(weight):  # as Adafactor's is
        return value
    raise StagelmError(f"The checkpoint's {key} for {name} has shape {list(value.shape)}, not {list(weight.shape)}.")
