"""What is optimised."""

from stagelm.lightning_modules.decider import Decider
from stagelm.lightning_modules.lora import LoraLM
from stagelm.lightning_modules.tiny import TinyLM

__all__ = ["Decider", "LoraLM", "TinyLM"]
