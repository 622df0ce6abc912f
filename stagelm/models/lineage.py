"""The model that training first began with, through any runs in between, and its licence."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import metadata_load
from yaml import YAMLError

from stagelm.errors import StagelmError
from stagelm.models import folders
from stagelm.models.bases import Base
from stagelm.models.cards import public_name

LICENCE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md")


def first_base(base: Base) -> Base:
    """An export does not say where its base lies, so the chain ends there."""
    seen = set[Base]()
    while base not in seen and Path(base.name).is_dir():
        seen.add(base)
        record = _record(base)
        if record.get("base") and not record["base"].startswith("."):
            base = Base(record["base"], record.get("revision"))
    return base


def lineage_of(base: Base) -> dict[str, str]:
    """By the keys of a model card's metadata: `base_model`, and those of the licence that it states."""
    first = first_base(base)
    known = _record(base).get("lineage") or _record(first).get("lineage")
    if known:
        return known
    card = {}
    with suppress(OSError, ValueError, YAMLError):
        card = metadata_load(first.file(folders.CARD)) or {}
    licence = {key: card[key] for key in ("license", "license_name", "license_link") if card.get(key)}
    if not licence and any(Path(first.name, name).is_file() for name in LICENCE_FILES):
        licence = {"license": "other"}
    texts = {
        key: ", ".join(map(str, value)) if isinstance(value, list) else str(value) for key, value in licence.items()
    }
    return {"base_model": public_name(first.name)} | texts


def with_lineage(record: folders.Record, base: Base | None = None) -> folders.Record:
    """`base` is where the record's base lies now, if that is known."""
    if "lineage" in record or not record.get("base"):
        return record
    return record | {"lineage": lineage_of(base or Base(record["base"], record.get("revision")))}


def _record(base: Base) -> folders.Record:
    with suppress(StagelmError):
        return folders.read_record(folders.model_folder(Path(base.name)))
    return {}
