"""Whether a result's files are as training wrote them. A change may be meant, so it is reported and not refused."""

import logging
from functools import lru_cache
from pathlib import Path

from stagelm import files, ranks
from stagelm.errors import StagelmError, printable
from stagelm.models import folders

log = logging.getLogger(__name__)

_IF_MEANT = 'If that is meant, take it out of "checksums" in stagelm.json'


def verify(folder: Path, weights: bool) -> None:
    """Either the weights, which takes a while, or all the other files."""
    for name, checksum in folders.read_record(folder).get("checksums", {}).items():
        file = folder / Path(name).name
        if name.endswith(".safetensors") != weights:
            continue
        if not file.is_file() or not file.stat().st_size:
            raise StagelmError(printable(f"{file} is missing or empty. {_IF_MEANT}; if not, copy the model again."))
        _compare(file, str(checksum), file.resolve(), file.stat().st_ctime_ns)


@lru_cache(maxsize=256)
def _compare(file: Path, checksum: str, *stamp: object) -> None:
    """A command may open a model several times, but reads and reports each file once."""
    if ranks.is_first() and files.sha256(file) != checksum:
        log.warning(printable(f"WARNING: {file} is damaged or was changed after training. {_IF_MEANT}"))
