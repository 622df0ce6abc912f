"""Which adapter a name stands for."""

from stagelm.errors import StagelmError
from stagelm.models.adapters.base import BackboneAdapter
from stagelm.models.adapters.encoder import EncoderAdapter
from stagelm.models.adapters.vision import VisionAdapter
from stagelm.user_code import import_object

_BUILT_IN = {"text": BackboneAdapter, "vision": VisionAdapter, "encoder": EncoderAdapter}


def make_adapter(name: str, base: str, revision: str | None, trust_remote_code: bool) -> BackboneAdapter:
    if name == "auto":
        kind = BackboneAdapter(base, revision, trust_remote_code).load_config().model_type
        name = "vision" if kind in VisionAdapter.families else "text"
    return adapter_class(name)(base, revision, trust_remote_code)


def name_of(adapter: BackboneAdapter) -> str:
    kind = type(adapter)
    return next(
        (name for name, built_in in _BUILT_IN.items() if built_in is kind), f"{kind.__module__}:{kind.__name__}"
    )


def adapter_class(name: str) -> type[BackboneAdapter]:
    """A built-in name, or `module:Class`."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    found = import_object(name, "backbone_adapter", "auto, text, vision, or your own as module:Class")
    if not (isinstance(found, type) and issubclass(found, BackboneAdapter)):
        raise StagelmError(f"backbone_adapter {name} is not a subclass of stagelm.backbones.BackboneAdapter.")
    return found
