"""Take the paths of this machine out of what is handed on."""

import re
from copy import deepcopy
from pathlib import Path, PurePath
from typing import Any

from stagelm import files
from stagelm.models.cards import on_the_hub, public_name
from stagelm.models.folders import LORA_BASE, Record

_PATH_KEY = re.compile(r"(^|_)(path|file|dir)$")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "added_tokens.json")


def public_record(record: Record) -> Record:
    record = deepcopy(record)
    if record.get("base"):
        record["origin"] = record["origin"].replace(record["base"], public_name(record["base"]))
    for part, key in _names_in(record):
        part[key] = public_name(part[key])
    return record


def public_text(text: str, record: Record) -> str:
    for name in sorted((part[key] for part, key in _names_in(record)), key=len, reverse=True):
        text = text.replace(name, public_name(name))
    return text


def _names_in(record: Record) -> list[tuple[Record, str]]:
    places = [(record, "base"), (record.get("tokenizer"), "source")]
    places += [(record.get(name), "name") for name in ("reference", "teacher")]
    return [(part, key) for part, key in places if part and part.get(key)]


def clear(folder: Path) -> None:
    """Transformers and PEFT note in their configs where they have loaded things from."""
    for file in (file for file in folder.rglob("*.json") if file.name not in _VOCABULARIES):
        stored = files.read_json(file)
        if _public(stored) != stored:
            files.write_json(file, _public(stored))


def _public(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        hub = on_the_hub(value.get(LORA_BASE) or ".")
        commit = {"revision": hub[1]} if hub and hub[1] else {}
        return {inner: _public(item, inner) for inner, item in value.items()} | commit
    is_a_path = isinstance(value, str) and (PurePath(value).is_absolute() or value.startswith("../"))
    return public_name(value) if is_a_path and _PATH_KEY.search(key) else value
