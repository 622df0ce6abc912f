"""Results go to stdout and all else to stderr, from one process only."""

import logging
import os
import sys
import traceback
import warnings

from stagelm.errors import StagelmError, printable


def is_local_rank_zero() -> bool:
    """Whether this is the first process of its node."""
    return os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0"


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(record.getMessage(), file=sys.stderr)


def set_up_logging() -> None:
    logger = logging.getLogger("stagelm")
    logger.setLevel(logging.INFO if is_local_rank_zero() else logging.ERROR)
    logger.handlers = [_AboveTheBar()]
    logger.propagate = False
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty() or not is_local_rank_zero():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not is_local_rank_zero():
        warnings.simplefilter("ignore")


def explain(error: BaseException) -> str:
    """A user's mistake gets one message. Anything else is our fault, and keeps its traceback."""
    if isinstance(error, StagelmError):
        return f"Error: {error}"
    if isinstance(error, OSError):
        return f"Error: {error.filename}: {error.strerror}" if error.filename else f"Error: {error}"
    return "".join(traceback.format_exception(error)).rstrip()


def show(text: str, end: str = "\n") -> None:
    """Print a model's text. A terminal gets its control characters escaped; a pipe gets it as it is."""
    if sys.stdout.isatty():
        text = "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))
    print(text, end=end, flush=True)
