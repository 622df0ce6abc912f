"""What is optimised. For a loss of your own, subclass one of these and write `forward`."""

from stagelm.lightning_modules.base import BaseModule
from stagelm.lightning_modules.decider import Decider
from stagelm.lightning_modules.distiller import Distiller
from stagelm.lightning_modules.eagle3 import Eagle3Draft
from stagelm.lightning_modules.grpo import GRPO
from stagelm.lightning_modules.lora import LoraLM
from stagelm.lightning_modules.preference import PreferenceLM
from stagelm.lightning_modules.tiny import TinyLM
from stagelm.training.outcome import Outcome

__all__ = ["GRPO", "BaseModule", "Decider", "Distiller", "Eagle3Draft", "LoraLM", "Outcome", "PreferenceLM", "TinyLM"]
