"""Mistakes that a user can fix, and how to word them."""

import errno
import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NO_MEMORY = re.compile("out of memory|(can't|cannot|could not) allocate|not enough memory|bad_alloc", re.IGNORECASE)


class StagelmError(Exception):
    """A mistake in the input or the settings. The message gives cause and remedy, so no traceback is needed."""


class BadRowError(StagelmError):
    """One row cannot be used. Whoever catches this knows its file and line."""


class UntrustedCodeError(StagelmError):
    """Code that came with a run or a model, and that the user has not agreed to run."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause} If you trust it, add --trust_remote_code; in a config or in Python, set trust_remote_code."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch has a class for it only on a GPU."""
    is_told = isinstance(error, RuntimeError | OSError) and _NO_MEMORY.search(str(error))
    return isinstance(error, MemoryError) or bool(is_told)


def as_mistake(error: BaseException) -> StagelmError | None:
    """The error with its remedy, if it is one that a user can fix. Anything else is a fault of stagelm's."""
    if isinstance(error, StagelmError):
        return error
    if is_out_of_memory(error):
        return StagelmError("Out of memory. Lower --batch_size or --max_new_tokens, or use a smaller model.")
    if not isinstance(error, OSError) or isinstance(error, BrokenPipeError):
        return None
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return StagelmError(
            f"Could not write {error.filename or 'to the disk'}: {error.strerror}. Make room, and run the same "
            "command again; a run resumes from its last checkpoint, which is whole."
        )
    return StagelmError(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def printable(text: str, limit: int | None = None) -> str:
    """Escape control characters, so that data cannot drive the terminal, and shorten the text to `limit`."""
    if limit is not None and len(text) > limit:
        text = text[:limit] + "..."
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with the space before it, on the known name that is nearest. Empty if none is near."""
    spellings = {spelling.lower(): spelling for spelling in known}
    nearest = get_close_matches(name.lower(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]}?" if nearest else ""


def at_least(minimum: float, **settings: float | None) -> None:
    """Refuse each setting that is given and is below `minimum`."""
    for name, value in settings.items():
        if value is not None and not minimum <= value < float("inf"):
            raise StagelmError(f"{name} must be at least {minimum:g}, but is {value}.")


def one_of(choices: Collection[str], **settings: object) -> None:
    for name, value in settings.items():
        if value not in choices:
            raise StagelmError(f"{name} is {printable(str(value), 40)}; it can be {', '.join(choices)}.")


def check_format(stored: Any, supported: int, source: object) -> None:
    """Refuse a stored format that this release does not know."""
    if stored != supported:
        raise StagelmError(f"{source} has format {stored}, but this stagelm reads format {supported}. Upgrade stagelm.")
