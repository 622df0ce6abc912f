"""Whether a result's files are as training wrote them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stagelm import migrations
from stagelm.errors import StagelmError, printable
from stagelm.models import folders

_ACCEPTING = "STAGELM_ACCEPT_CHANGES"  # in the environment, where the other ranks find it too
_REMEDY = (
    "Copy the model again. If the change was meant, add --accept_changes; in Python, open the model within "
    "`with stagelm.models.accept_changes():`."
)


@contextmanager
def accept_changes() -> Iterator[None]:
    """Within it, a result opens although you have edited its files. An export of it then opens anywhere."""
    before = os.environ.get(_ACCEPTING)
    os.environ[_ACCEPTING] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_ACCEPTING]


def verify(folder: Path, weights: bool, spare: bool = False) -> None:
    """Either the weights, or all the other files. With `spare`, also any that only other programs read."""
    if os.environ.get(_ACCEPTING) == "1":
        return
    for name, stored in folders.read_record(folder).get("checksums", {}).items():
        file = folder / Path(name).name
        if name.endswith(".safetensors") != weights or (folders.is_spare(file) and not (spare and file.exists())):
            continue
        if not file.is_file() or not file.stat().st_size:
            raise StagelmError(printable(f"{file} is missing or empty. ") + _REMEDY)
        if migrations.checksum_like(str(stored), file) != stored:
            raise StagelmError(printable(f"{file} is damaged, or was changed after training. ") + _REMEDY)
