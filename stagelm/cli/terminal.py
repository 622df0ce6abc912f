"""Results go to stdout and all else to stderr, from one process only."""

import io
import logging
import os
import sys
import threading
import traceback
import warnings

from stagelm.errors import as_mistake, printable


def local_rank() -> int:
    """This process's place on its node."""
    return int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))


def is_local_rank_zero() -> bool:
    return local_rank() == 0


def is_global_rank_zero() -> bool:
    """As the Trainer has found it."""
    from lightning.pytorch.utilities import rank_zero_only

    return getattr(rank_zero_only, "rank", 0) == 0


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(record.getMessage(), file=sys.stderr)


def use_utf8() -> None:
    """Windows gives a pipe or a file the local code page, which lacks most characters."""
    for stream in (sys.stdin, sys.stdout, sys.stderr) if sys.platform == "win32" else ():
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)


def set_up_logging() -> None:
    logger = logging.getLogger("stagelm")
    logger.setLevel(logging.INFO if is_local_rank_zero() else logging.ERROR)
    logger.handlers = [_AboveTheBar()]
    logger.propagate = False
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or a rank that has gone is reported in C++ frames
    threading.excepthook = _unless_raised_again
    if not sys.stderr.isatty() or not is_local_rank_zero():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not is_local_rank_zero():
        warnings.simplefilter("ignore")


def _unless_raised_again(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's writer hands its error to the next call."""
    if not type(failure.thread).__module__.startswith("tensorboard."):
        threading.__excepthook__(failure)


def explain(error: BaseException) -> str:
    """A user's mistake gets one message. Anything else is our fault, and keeps its traceback."""
    mistake = as_mistake(error)
    return f"Error: {mistake}" if mistake else "".join(traceback.format_exception(error)).rstrip()


def show(text: str, end: str = "\n") -> None:
    """Print a model's text. A terminal gets its control characters escaped; a pipe gets it as it is."""
    if sys.stdout.isatty():
        text = "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))
    print(text, end=end, flush=True)
