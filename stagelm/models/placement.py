"""A model that is spread over several devices, to answer with."""

import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_balanced_memory

from stagelm import files
from stagelm.errors import StagelmError, printable

DeviceMap = str | Mapping[str, int | str] | None
MaxMemory = Mapping[int | str, int | str] | None

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass(frozen=True)
class Spread:
    """Both are as Transformers takes them."""

    device_map: DeviceMap
    max_memory: MaxMemory

    @classmethod
    def of(cls, device: str | None, device_map: DeviceMap, max_memory: MaxMemory) -> "Spread | None":
        """None if the model is to be on one device."""
        if device != "auto" and device_map is None and max_memory is None:
            return None
        if device not in (None, "auto"):
            raise StagelmError(f"With device_map or max_memory the model is not all on {device}. Leave device out.")
        if not isinstance(device_map, Mapping | None) and device_map not in _STRATEGIES:
            raise StagelmError(
                f"device_map is {device_map}; it can be {', '.join(_STRATEGIES)}, or {{MODULE: DEVICE}}."
            )
        if max_memory is not None and (not isinstance(max_memory, Mapping) or isinstance(device_map, Mapping)):
            raise StagelmError(
                "max_memory is as in '{0: 20GiB, cpu: 60GiB}'. Leave it out if device_map names the modules."
            )
        return cls(device_map, max_memory)

    def place(self, model: Any) -> Any:
        """The model is on the CPU, with any adapter. What goes to the disk lies in a folder that goes with it."""
        try:
            places = dict(self.device_map) if isinstance(self.device_map, Mapping) else self._plan(model)
            _check_embedding(model, places)
            folder = tempfile.mkdtemp()
            weakref.finalize(model, files.remove, Path(folder))
            return dispatch_model(model, places, offload_dir=folder, skip_keys=model._skip_keys_device_placement)
        except (ValueError, TypeError, RuntimeError, AssertionError) as error:
            cause = printable(str(error), 300)
            raise StagelmError(f"The model cannot be placed by this device_map and max_memory: {cause}") from error

    def _plan(self, model: Any) -> dict[str, Any]:
        whole = {"no_split_module_classes": list(model._no_split_modules or ())}
        memory = self.max_memory and {int(k) if str(k).isdigit() else k: size for k, size in self.max_memory.items()}
        if self.device_map != "sequential":
            memory = get_balanced_memory(model, memory, low_zero=self.device_map == "balanced_low_0", **whole)
        return infer_auto_device_map(model, memory, **whole)


def _check_embedding(model: Any, places: dict[str, Any]) -> None:
    """Inputs go to the model's first weight, which therefore cannot be one that is only fetched when it is needed."""
    name = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    device = next((place for part, place in places.items() if not part or f"{name}.".startswith(f"{part}.")), None)
    has_gpus = bool(set(places.values()) - {"cpu", "disk"})
    if device == "disk" or (device == "cpu" and has_gpus):
        raise ValueError(f"{name} must be on a device that computes, but would be on {device}")
