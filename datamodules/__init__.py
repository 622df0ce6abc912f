"""From files to batches."""

from stagelm.datamodules.conversations import read_conversations
from stagelm.datamodules.stages import Stage
from stagelm.datamodules.supervised import SupervisedData

__all__ = ["Stage", "SupervisedData", "read_conversations"]
