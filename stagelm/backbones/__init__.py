"""All that depends on a pretrained model's architecture, for training and inference alike."""

from stagelm.backbones.adapter import BackboneAdapter, Capabilities
from stagelm.backbones.families import MediaFamily
from stagelm.backbones.vision import VisionAdapter

__all__ = ["BackboneAdapter", "Capabilities", "MediaFamily", "VisionAdapter"]
