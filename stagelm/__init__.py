"""Train small language models on your own data.

Each job is a function here. It is loaded on first use, so that importing this package does not import PyTorch. The
parts are in `stagelm.lightning_modules`, `stagelm.datamodules` and `stagelm.callbacks`.
"""

from importlib import import_module

TYPE_CHECKING = False  # `python -m stagelm` runs this file while the working directory could still shadow `typing`
if TYPE_CHECKING:
    from typing import Any

    from stagelm.errors import StagelmError
    from stagelm.jobs.audit import audit
    from stagelm.jobs.draft_config import draft_config
    from stagelm.jobs.estimate import estimate
    from stagelm.jobs.evaluate import evaluate
    from stagelm.jobs.export import export
    from stagelm.jobs.fit import fit
    from stagelm.jobs.inspect import inspect
    from stagelm.jobs.measure import test, validate
    from stagelm.jobs.shrink import shrink
    from stagelm.jobs.tokenizer import tokenizer
    from stagelm.jobs.tune import tune
    from stagelm.runs.run import Run

__all__ = [
    "Run",
    "StagelmError",
    "audit",
    "draft_config",
    "estimate",
    "evaluate",
    "export",
    "fit",
    "inspect",
    "shrink",
    "test",
    "tokenizer",
    "tune",
    "validate",
]
__version__ = "0.2.0"


def __getattr__(name: str) -> "Any":
    if name not in __all__:
        raise AttributeError(f"module 'stagelm' has no attribute {name!r}")
    modules = {"Run": "runs.run", "StagelmError": "errors", "test": "jobs.measure", "validate": "jobs.measure"}
    return getattr(import_module(f"stagelm.{modules.get(name, f'jobs.{name}')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
