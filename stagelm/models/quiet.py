"""Transformers without its bars and its advice, unless TRANSFORMERS_VERBOSITY asks for that."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from transformers.utils import logging


@contextmanager
def quiet_transformers() -> Iterator[None]:
    with ExitStack() as undo:
        hook = logging.set_tqdm_hook(lambda _, args, kwargs: logging.EmptyTqdm(*args, **kwargs))
        undo.callback(logging.set_tqdm_hook, hook)
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.log_levels.get(os.environ.get("TRANSFORMERS_VERBOSITY", ""), logging.ERROR))
        yield
