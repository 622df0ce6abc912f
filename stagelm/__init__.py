"""Train small language models on your own data.

The parts are in `stagelm.lightning_modules`, `stagelm.datamodules` and `stagelm.callbacks`. They are not imported
here, so that the command line starts without loading PyTorch.
"""

from stagelm.errors import StagelmError

__all__ = ["StagelmError"]
__version__ = "0.1.0"
