"""What is optimised."""

from stagelm.lightning_modules.tiny import TinyLM

__all__ = ["TinyLM"]
