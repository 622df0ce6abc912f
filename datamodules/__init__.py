"""From files to batches."""

from stagelm.datamodules.conversations import read_conversations
from stagelm.datamodules.decisions import DecisionData
from stagelm.datamodules.prompts import PromptData
from stagelm.datamodules.stages import Stage
from stagelm.datamodules.supervised import SupervisedData

__all__ = ["DecisionData", "PromptData", "Stage", "SupervisedData", "read_conversations"]
