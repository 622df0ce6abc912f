"""A tokenizer with fewer tokens. It cuts the task's texts as before, and reads all others in more pieces."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from transformers import TokenizersBackend

from stagelm import files
from stagelm.encoding.decoding import BYTE_TOKEN

Spec = dict[str, Any]  # as tokenizer.json has it


def kept_ids(tokenizer: TokenizersBackend, used: Collection[int], general: int) -> list[int]:
    """Those that are `used`, that many of the commonest others, and all that are needed to spell any text."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    model, ids = spec["model"], tokenizer.get_vocab()
    added = {token["id"] for token in spec["added_tokens"]}
    if model["type"] == "BPE":
        return sorted(added | _of_bpe(model, ids, used, general))
    if model["type"] not in ("WordPiece", "Unigram"):
        return sorted(ids.values())
    joiner = model.get("continuing_subword_prefix") or ""

    def letters(token: str) -> list[str]:
        first = len(joiner) + 1 if token.startswith(joiner) and token != joiner else 1
        return [token[:first], *(joiner + letter for letter in token[first:])]

    def is_needed(token: str) -> bool:
        return (
            not letters(token)[1:]
            or not all(map(ids.__contains__, letters(token)))
            or bool(BYTE_TOKEN.fullmatch(token))
        )

    needed = {i for token, i in ids.items() if is_needed(token)}
    others = sorted(i for token, i in ids.items() if i not in needed and not token.startswith("[unused"))
    if model["type"] == "Unigram":
        others.sort(key=lambda i: -model["vocab"][i][1] if i < len(model["vocab"]) else 0)
    return sorted({*added, *needed, *used, *others[:general]})


def _of_bpe(model: Spec, ids: dict[str, int], used: Collection[int], general: int) -> set[int]:
    """With all the parts that are merged on the way to each."""
    parts: dict[int, list[int]] = {}
    for left, right, whole in _merges(model):
        parts.setdefault(ids[whole], []).extend([ids[left], ids[right]])
    kept, wanted = set(ids.values()) - parts.keys(), [*used, *list(parts)[:general]]
    while wanted:
        if (token := wanted.pop()) not in kept:
            kept.add(token)
            wanted += parts[token]
    return kept


def _merges(model: Spec) -> Iterator[tuple[str, str, str]]:
    joiner = model.get("continuing_subword_prefix") or ""
    return ((left, right, left + right.removeprefix(joiner)) for left, right in model["merges"])


def save_trimmed(tokenizer: TokenizersBackend, kept: list[int], folder: Path) -> None:
    """A token's new id is its place in `kept`."""
    new, spec = {old: i for i, old in enumerate(kept)}, json.loads(tokenizer.backend_tokenizer.to_str())
    model = spec["model"]
    if model["type"] == "Unigram":
        model |= {
            "vocab": [entry for i, entry in enumerate(model["vocab"]) if i in new],
            "unk_id": new.get(model["unk_id"]),
        }
    else:
        vocab = model["vocab"] = {token: new[i] for token, i in model["vocab"].items() if i in new}
        if model["type"] == "BPE":
            model["merges"] = [merge[:2] for merge in _merges(model) if all(token in vocab for token in merge)]
    spec["added_tokens"] = [token | {"id": new[token["id"]]} for token in spec["added_tokens"]]
    spec |= {"post_processor": _renumbered(spec["post_processor"], new), "padding": None, "truncation": None}
    for path in map(Path, tokenizer.save_pretrained(folder)):
        if path.name not in ("tokenizer_config.json", "chat_template.jinja") and path.parent == folder:
            path.unlink(missing_ok=True)
    config = files.read_json(folder / "tokenizer_config.json")
    config.pop("added_tokens_decoder", None)
    files.write_json(folder / "tokenizer_config.json", config)
    files.write_text(folder / "tokenizer.json", json.dumps(spec, ensure_ascii=False))


def _renumbered(step: Spec | None, new: dict[int, int]) -> Spec | None:
    """A post-processor."""
    if not step:
        return step
    step = step | {name: [step[name][0], new[step[name][1]]] for name in ("cls", "sep") if name in step}
    for token in step.get("special_tokens", {}).values():
        token["ids"] = [new[i] for i in token["ids"]]
    return step | ({"processors": [_renumbered(s, new) for s in step["processors"]]} if "processors" in step else {})
