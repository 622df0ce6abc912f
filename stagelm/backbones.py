"""For a model family that needs an adapter of your own. The code is in `stagelm.models.adapters`."""

from stagelm.models.adapters.base import BackboneAdapter, Capabilities
from stagelm.models.adapters.families import MediaFamily
from stagelm.models.adapters.vision import VisionAdapter

__all__ = ["BackboneAdapter", "Capabilities", "MediaFamily", "VisionAdapter"]
