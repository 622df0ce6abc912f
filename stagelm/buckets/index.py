"""What a run's copy knows of its bucket."""

import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from stagelm import files
from stagelm.buckets.store import Versions

_FILE = ".bucket.json"
_STAYS_HERE = re.compile(r"server-weights|\.(.*lock|.+\.(partial|old|new)|nfs\w+|scratch|bucket\.json)")


@dataclass
class Index:
    writer: str | None = None  # the lease under which the copy may have got ahead of the bucket
    stamps: dict[str, str | None] = field(default_factory=dict)  # of the local file that each one there equals, if any
    versions: Versions = field(default_factory=dict)

    @classmethod
    def of(cls, folder: Path) -> Self:
        return cls(**files.read_json(folder / _FILE)) if (folder / _FILE).exists() else cls()

    def save(self, folder: Path) -> None:
        files.write_json(folder / _FILE, asdict(self))


def stamp(path: Path) -> str:
    """It survives a rename, and no write."""
    stat = path.stat()
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns}"


def is_shared(name: str) -> bool:
    """Locks and files in the making are not."""
    return not any(_STAYS_HERE.fullmatch(part) for part in name.split("/"))


def shared_files(folder: Path) -> Iterator[str]:
    for above, folders, names in os.walk(folder):
        folders[:] = filter(is_shared, folders)
        yield from (Path(above, name).relative_to(folder).as_posix() for name in names if is_shared(name))
