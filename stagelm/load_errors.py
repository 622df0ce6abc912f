"""Why Transformers or the hub could not give a model or a tokenizer, with the remedy."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.errors import (
    GatedRepoError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from stagelm.errors import StagelmError, UntrustedCodeError, is_out_of_memory, printable

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@contextmanager
def explained(what: str, name: str | Path) -> Iterator[None]:
    """A damaged file can fail with any kind of error."""
    try:
        yield
    except Exception as error:
        if isinstance(error, StagelmError) or is_out_of_memory(error):
            raise
        if "trust_remote_code" in str(error):
            raise UntrustedCodeError(printable(f"{name} needs code of its own{_code_in(Path(name))}.")) from error
        first_line = str(error).strip().split("\n")[0]
        cause = first_line if isinstance(error, OSError | ValueError) else f"{first_line} ({type(error).__name__})"
        cause = _on_the_hub(error, str(name)) or printable(cause, 300)
        raise StagelmError(f"Could not load the {what} {printable(str(name), 300)}: {cause}") from error


def _code_in(folder: Path) -> str:
    names = sorted(file.name for file in folder.glob("*.py")) if os.path.isdir(folder) else []  # noqa: PTH112
    return f" ({', '.join(names)})" if names else ", which would be downloaded"


def _on_the_hub(error: BaseException | None, name: str) -> str | None:
    while error:
        if isinstance(error, GatedRepoError):
            return f"it is gated. Ask for access at https://huggingface.co/{printable(name)}, then {_LOG_IN}."
        if isinstance(error, RepositoryNotFoundError):
            return (
                f"there is no such folder, and the hub has no such model. Check the name. If it is private, {_LOG_IN}."
            )
        if isinstance(error, RevisionNotFoundError):
            return "the hub has no such revision of it. Set revision to a branch, tag or commit that it has."
        if isinstance(error, LocalEntryNotFoundError):
            return (
                "there is no such folder, and the hub did not give it. Check the name, your connection and "
                f"HF_HUB_OFFLINE. If it is gated or private, {_LOG_IN}."
            )
        error = error.__cause__
    return None
