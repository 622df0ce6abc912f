"""Changes to several files that count all at once, in a store that has no rename.

New contents are first uploaded to the writer's folder. A journal then says where each belongs, and from that moment
they count. It is carried out and removed, by the next writer if need be, so that at rest the files are an ordinary run.
"""

import json
from contextlib import suppress

from stagelm.buckets import lease
from stagelm.buckets.store import MissingError, Store

Changes = dict[str, str | None]  # for each name, the upload in the writer's folder that takes its place; None to remove


def write(store: Store, writer: str, changes: Changes) -> None:
    store.write(f"{writer}/journal.json", json.dumps(changes).encode())


def _read(store: Store, writer: str) -> Changes:
    """One that was cut off in the writing does not count. It may be a stranger's, and must stay within the run."""
    with suppress(ValueError, AttributeError, TypeError):
        changes = json.loads(store.read(f"{writer}/journal.json") or "{}")
        if all(".." not in name.split("/") and str(upload).isalnum() for name, upload in changes.items()):
            return changes
    return {}


def carry_out(store: Store, writer: str) -> None:
    """It may be repeated after a kill."""
    changes = _read(store, writer)
    for name, upload in changes.items():
        if upload is None:
            store.remove(name)
            continue
        with suppress(MissingError):  # it has been moved already
            store.move(f"{writer}/{upload}", name)
    if changes:
        store.remove(f"{writer}/journal.json")


def committed(store: Store) -> dict[str, tuple[str, str | None]]:
    """For each file that counts, where its content lies now, and its version."""
    journals = {writer: _read(store, writer) for writer in lease.writers(store)}
    versions = store.walk()
    found = {name: (name, version) for name, version in versions.items() if not name.startswith(f"{lease.FOLDER}/")}
    for writer, changes in journals.items():
        for name, upload in changes.items():
            if upload is None:
                found.pop(name, None)
            elif (waiting := f"{writer}/{upload}") in versions:
                found[name] = waiting, versions[waiting]
    return found
