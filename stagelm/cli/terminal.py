"""Results go to stdout and all else to stderr, from one process only."""

import errno
import logging
import os
import sys
import threading
import time
import traceback
import warnings

from stagelm.errors import StagelmError, is_out_of_memory, printable

_started = time.monotonic()


def local_rank() -> int:
    """This process's place on its node."""
    return int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))


def is_local_rank_zero() -> bool:
    return local_rank() == 0


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(record.getMessage(), file=sys.stderr)


def seconds_since_start() -> float:
    return time.monotonic() - _started


def set_up_logging() -> None:
    global _started
    _started = time.monotonic()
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
    if isinstance(error, StagelmError):
        return f"Error: {error}"
    if is_out_of_memory(error):
        return "Error: Out of memory. Lower --batch_size or --max_new_tokens, or use a smaller model."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"Error: Could not write {error.filename or 'to the disk'}: {error.strerror}. Make room, and run the same "
            "command again; a run resumes from its last checkpoint, which is whole."
        )
    if isinstance(error, OSError):
        return f"Error: {error.filename}: {error.strerror}" if error.filename else f"Error: {error}"
    return "".join(traceback.format_exception(error)).rstrip()


def show(text: str, end: str = "\n") -> None:
    """Print a model's text. A terminal gets its control characters escaped; a pipe gets it as it is."""
    if sys.stdout.isatty():
        text = "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))
    print(text, end=end, flush=True)
