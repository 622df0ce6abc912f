"""Which adapter a name stands for."""

from stagelm.errors import StagelmError
from stagelm.models import loading
from stagelm.models.adapters.base import BackboneAdapter
from stagelm.models.adapters.encoder import EncoderAdapter
from stagelm.models.adapters.vision import VisionAdapter
from stagelm.user_code import import_object

_BUILT_IN = {"text": BackboneAdapter, "vision": VisionAdapter, "encoder": EncoderAdapter}


def make_adapter(name: str, base: str, revision: str | None = None, trust_remote_code: bool = False) -> BackboneAdapter:
    if name == "auto":
        kind = loading.load_config(base, revision, trust_remote_code).model_type
        name = "vision" if kind in VisionAdapter.families else "text"
    return adapter_class(name)(base, revision, trust_remote_code)


def name_of(adapter: BackboneAdapter) -> str:
    kind = type(adapter)
    return next((name for name, own in _BUILT_IN.items() if own is kind), f"{kind.__module__}:{kind.__name__}")


def adapter_class(name: str) -> type[BackboneAdapter]:
    """A built-in name, or `module:Class`."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    found = import_object(name, "backbone_adapter", "auto, text, vision, or your own as module:Class")
    if not (isinstance(found, type) and issubclass(found, BackboneAdapter)):
        raise StagelmError(f"backbone_adapter {name} is not a subclass of stagelm.backbones.BackboneAdapter.")
    return found
