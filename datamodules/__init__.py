"""From files to batches."""

from stagelm.datamodules.decisions import DecisionData
from stagelm.datamodules.preferences import PreferenceData
from stagelm.datamodules.prompts import PromptData
from stagelm.datamodules.stages import Stage
from stagelm.datamodules.supervised import SupervisedData
from stagelm.reading.as_dicts import read_conversations

__all__ = ["DecisionData", "PreferenceData", "PromptData", "Stage", "SupervisedData", "read_conversations"]
