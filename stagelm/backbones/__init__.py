"""All that depends on a pretrained model's architecture, for training and inference alike."""

from stagelm.backbones.adapter import BackboneAdapter, Capabilities

__all__ = ["BackboneAdapter", "Capabilities"]
