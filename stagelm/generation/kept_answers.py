"""A served model's answers, kept in the user's cache so that none is paid for twice."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from stagelm import files
from stagelm.errors import StagelmError


class KeptAnswers:
    """By the digest of their requests. Each is on disk as soon as it is put."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def get(self, key: str) -> str | None:
        found = self._database.execute("SELECT text FROM answers WHERE key = ?", [key]).fetchone()
        return found[0] if found else None

    def put(self, key: str, text: str) -> None:
        self._database.execute("REPLACE INTO answers VALUES (?, ?)", [key, text])


@contextmanager
def kept_answers(model: Any) -> Iterator[KeptAnswers]:
    """`model` is any JSON value that tells it from others. With None, they are kept in memory alone."""
    path: Path | str = ":memory:"
    if model is not None:
        path = files.make_private(files.default_cache_dir() / "answers") / files.digest(model)
        path.touch(0o600)
    try:
        with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, text TEXT)")
            yield KeptAnswers(database)
    except sqlite3.Error as error:
        raise StagelmError(f"The answers that are kept in {path} cannot be used: {error}.") from error
