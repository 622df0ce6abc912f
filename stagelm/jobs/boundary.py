"""What holds for the length of any job, and is undone after it."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.utilities.seed import isolate_rng

from stagelm import user_code
from stagelm.errors import as_mistake, at_least
from stagelm.kernels import choices
from stagelm.models.quiet import quiet_transformers

_LEVELS = dict.fromkeys(("lightning", "lightning.pytorch", "lightning.fabric"), logging.WARNING)
_LEVELS["lightning.pytorch.profilers"] = logging.INFO  # where `trainer.profiler` reports
_SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")


@contextmanager
def job() -> Iterator[user_code.Guard]:
    """Other libraries are quiet, a run's code is guarded, and what a user can fix is a `StagelmError`."""
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        undo.enter_context(isolate_rng(include_cuda=False))
        undo.enter_context(restoring_environment(_SEED_VARIABLES))
        undo.enter_context(choices.choosing_anew())
        undo.enter_context(quiet_transformers())
        if not are_progress_bars_disabled():
            disable_progress_bars()
            undo.callback(enable_progress_bars)
        for name, level in _LEVELS.items():
            undo.callback(logging.getLogger(name).setLevel, logging.getLogger(name).level)
            logging.getLogger(name).setLevel(level)
        try:
            with user_code.guarded() as guard:
                yield guard
        except Exception as error:
            mistake = as_mistake(error)
            if mistake is None or mistake is error:
                raise
            raise mistake from error


@contextmanager
def restoring_environment(names: Iterable[str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


@contextmanager
def quiet() -> Iterator[None]:
    """For a fit within a job, whose reports would only repeat."""
    logger = logging.getLogger("stagelm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def use_threads(threads: int | None) -> None:
    at_least(1, threads=threads)
    if threads:
        torch.set_num_threads(threads)
