"""The files that a setting stands for: a file, a glob or a folder, here, in a bucket or on the Hugging Face hub."""

import glob
import logging
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import list_repo_files, snapshot_download
from huggingface_hub.errors import HfHubHTTPError

from stagelm import ranks
from stagelm.buckets import downloads
from stagelm.buckets.urls import HUB, is_url
from stagelm.errors import StagelmError, counted, printable

log = logging.getLogger(__name__)

KINDS = dict.fromkeys((".jsonl", ".ndjson", ".json"), "json") | {".csv": "csv", ".tsv": "csv", ".txt": "text"}
KINDS |= {".parquet": "parquet"} | dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "spreadsheet")

_COMPRESSED = re.compile(r"\.(gz|zstd?|bz2|xz)$")
_NO_DATA = re.compile(
    r"~\$.*|(read_?me|licen[cs]e|copying|changelog|requirements)([._-][a-z]{2})?\.txt|dataset_infos?\.json", re.I
)
SPLIT = re.compile(r"(?<![a-z])(train|test|valid(?:ation)?|dev)(?![a-z])", re.I)
_ON_THE_HUB = re.compile(rf"{HUB}datasets/([\w.-]+/[\w.-]+)(?:@(refs/\w+/\w+|[^/]+))?(?:/(.*))?")


def ending_of(path: Path) -> str:
    """That of its content, if it is compressed."""
    return Path(_COMPRESSED.sub("", path.name.lower())).suffix


def kind_of(path: Path) -> str | None:
    return KINDS.get(ending_of(path))


def here(entry: str, setting: str) -> Path:
    """The file, glob or folder on this machine, to which it is first downloaded if need be."""
    if is_url(entry):
        return downloads.download(entry)
    return _download(entry, setting) if entry.startswith(HUB) else Path(entry).expanduser()


def find_files(entry: str, setting: str, path: Path | None = None) -> list[Path]:
    """In sorted order. `path` is what `here` gives."""
    path = path or here(entry, setting)
    named = entry if "://" in entry else path
    if path.is_file():
        return [path]
    if path.exists() and not path.is_dir():
        raise StagelmError(f"{setting}: {path} is not a regular file. Data is read more than once, so save it to one.")
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    present = sorted(Path(name) for name in glob.glob(pattern, recursive=True) if Path(name).is_file())  # noqa: PTH207
    found = [file for file in present if (kind_of(file) or not path.is_dir()) and not _NO_DATA.fullmatch(file.name)]
    if not found and path.is_dir():
        raise StagelmError(f"{setting}: the folder {named} holds no data file that ends in {', '.join(KINDS)}.")
    if not found:
        cause = "no file matches" if glob.has_magic(entry) else "there is no file"
        remedy = " A list is written as '[a.jsonl, b.jsonl]'." if "," in entry else ""
        raise StagelmError(f"{setting}: {cause} {named}.{remedy}")
    others = sorted(set(present) - set(found))
    if others and ranks.is_first():
        names = printable(", ".join(file.name for file in others), 300)
        log.warning(f"{setting}: left out {counted(len(others), 'file')} with no data: {names}")
    return found


def _download(entry: str, setting: str) -> Path:
    """Where the file, glob or folder lies in the hub's cache."""
    parts = _ON_THE_HUB.fullmatch(entry)
    if not parts or ".." in entry.split("/"):
        raise StagelmError(f"{setting}: {entry} is not of the form {HUB}datasets/OWNER/NAME[@REVISION]/FILE_OR_GLOB.")
    name, revision, inside = parts[1], parts[2], (parts[3] or "").strip("/")
    try:
        _refuse_several_splits(entry, [] if inside else _listed(name, revision), setting)
        wanted = [inside, inside.replace("**/", ""), f"{inside}/*"] if inside else None
        folder = snapshot_download(name, repo_type="dataset", revision=revision, allow_patterns=wanted)
    except (HfHubHTTPError, OSError, ValueError) as error:
        raise StagelmError(
            f"{setting}: could not get {entry}: {printable(str(error).strip().splitlines()[0], 200)}\n"
            "Check its name and your connection. For a private or gated data set, first run: hf auth login"
        ) from error
    path = Path(folder, inside)
    if path.is_dir():
        _refuse_several_splits(entry, [str(file.relative_to(path)) for file in path.rglob("*")], setting)
    return path


def _listed(name: str, revision: str | None) -> list[str]:
    """So that nothing is downloaded in vain."""
    with suppress(Exception):  # the download says what is wrong, or takes the files from the cache
        return list_repo_files(name, repo_type="dataset", revision=revision)
    return []


def _refuse_several_splits(entry: str, names: list[str], setting: str) -> None:
    names = sorted(name for name in names if kind_of(Path(name)))
    by_split = {found[1].lower(): name for name in reversed(names) for found in SPLIT.finditer(name)}
    if len(by_split) > 1:
        example = by_split.get("train", names[0])
        raise StagelmError(
            f"{setting}: {entry} holds the splits {', '.join(sorted(by_split))}. Name the files of one, or a glob for "
            f"them, as in {entry.rstrip('/')}/{printable(example)}"
        )
