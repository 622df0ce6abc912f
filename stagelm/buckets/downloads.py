"""A copy of the files that a URL stands for. Each is downloaded again only once it has changed."""

import glob
import math
import posixpath
import re
from pathlib import Path

from filelock import FileLock
from fsspec.utils import glob_translate

from stagelm import files
from stagelm.buckets.store import Store, StoreError, cache_folder, inside

_downloaded: dict[str, Path] = {}


def place_of(url: str) -> Path:
    """Where the copy lies. A file has one place, whether it is named outright, by its folder or by a glob."""
    root = Store(url).root.strip("/")
    origin = url.replace(root, "", 1).rstrip("/")
    return inside(cache_folder() / files.digest(["files", origin]), re.sub(":/*", "/", root))


def download(url: str) -> Path:
    """The file, folder or glob, as a path that stands for the same files here."""
    try:
        _downloaded[url] = _download(url)
    except StoreError:  # a job asks again for each of its fits, and outlasts an outage
        if not (url in _downloaded and _downloaded[url].is_relative_to(cache_folder())):
            raise
    return _downloaded[url]


def _download(url: str) -> Path:
    store, place, pattern = Store(url), place_of(url), ""
    versions = store.as_a_file()
    if not versions and glob.has_magic(store.root):
        parts = store.root.split("/")
        pattern = "/".join(parts[next(i for i, part in enumerate(parts) if glob.has_magic(part)) :])
        store, place = Store("".join(url.rsplit(pattern, 1))), place.parents[pattern.count("/")]
    matches = re.compile(glob_translate(pattern) if pattern else "").match
    if not versions:
        depth = pattern.count("/") + 1 if pattern and "**" not in pattern else math.inf
        versions = {name: version for name, version in store.walk(depth=depth).items() if matches(name)}
    with FileLock(cache_folder() / ".downloads.lock"):
        for path in [place, *place.rglob("*")]:
            name = posixpath.join("", *path.relative_to(place).parts)
            if path.is_file() and matches(name) and name not in versions:
                path.unlink()
        for name, version in versions.items():
            path = inside(place, name)
            note = cache_folder() / files.digest(["version", str(path)])
            if not (version and path.is_file() and note.exists() and note.read_bytes() == version.encode()):
                store.download(name, path)
                note.write_bytes((version or "").encode())
    return place / pattern
