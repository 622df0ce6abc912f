"""Processes that torchrun or SLURM's srun has started, and what a Trainer must be told of them."""

import os
from typing import Any

from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from stagelm.errors import StagelmError, counted


class _Srun(SLURMEnvironment):
    @staticmethod
    def _validate_srun_variables() -> None:
        """Lightning insists on --ntasks-per-node. Here --ntasks will do."""


def launcher() -> ClusterEnvironment | None:
    """None if this process is alone so far. That holds for a job's one task, and for its batch script."""
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    is_the_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    has_tasks = int(os.environ.get("SLURM_NTASKS", 1)) > 1 and not is_the_script
    return _Srun() if has_tasks and SLURMEnvironment.detect() else None


def suit(options: dict[str, Any], plugins: list[Any]) -> dict[str, Any]:
    """The Trainer's options that follow from how it was launched. After an elastic restart there may be fewer nodes."""
    found = launcher()
    if any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        return {}
    if found is None:
        alone = {"devices": 1} if options["devices"] == options["strategy"] == "auto" else {}
        return alone | ({"plugins": [*plugins, LightningEnvironment()]} if "SLURM_NTASKS" in os.environ else {})
    nodes = int(os.environ.get("SLURM_NNODES" if isinstance(found, _Srun) else "GROUP_WORLD_SIZE", 1))
    devices, uneven = divmod(found.world_size(), nodes)
    if uneven:
        raise StagelmError(f"There are {found.world_size()} processes on {nodes} nodes. Start equally many on each.")
    if str(options["devices"]).isdigit() and int(options["devices"]) != devices:
        raise StagelmError(
            f"trainer.devices is {options['devices']}, but each node has {counted(devices, 'task')}. Start one for "
            "each device, with --nproc-per-node or --ntasks-per-node, and leave trainer.devices out."
        )
    counts = {"num_nodes": nodes} | ({"devices": devices} if options["devices"] == "auto" else {})
    return counts | {"plugins": [*plugins, found]}
