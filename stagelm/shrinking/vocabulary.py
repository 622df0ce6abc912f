"""A tokenizer with fewer tokens. It cuts the task's texts as before, and reads all others in more pieces."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import TokenizersBackend

from stagelm import files
from stagelm.encoding.decoding import BYTE_TOKEN

Spec = dict[str, Any]  # as tokenizer.json has it


def likely_ids(embeddings: Tensor, rows_with: Mapping[int, int], count: int) -> list[int]:
    """Those that several rows have, and the `count` others that new texts of the task are likeliest to have.

    These are like the tokens that only one row has, such as the names of other cities. So a ridge regression learns to
    tell those from the unused ones, by their embedding and their id, which is lower for a commoner token.
    """
    rows = torch.tensor([rows_with.get(i, 0) for i in range(len(embeddings))])
    rarity = torch.arange(300.0, 300 + len(rows)).log() / 10
    features = torch.column_stack([functional.normalize(embeddings - embeddings.mean(0), dim=1), rarity])[rows < 2]
    features -= features.mean(0)
    gram = features.T @ features + 10 * torch.eye(features.shape[1])
    scores = features @ torch.linalg.solve(gram, features.T @ rows[rows < 2].float())
    ranked = (rows < 2).nonzero()[:, 0][scores.argsort(descending=True, stable=True)]
    return [*(rows > 1).nonzero()[:, 0].tolist(), *ranked[:count].tolist()]


def kept_ids(tokenizer: TokenizersBackend, used: Collection[int]) -> list[int]:
    """Those that are `used`, and all that are needed to spell any text."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    model, ids = spec["model"], tokenizer.get_vocab()
    added = {token["id"] for token in spec["added_tokens"]}
    if model["type"] == "BPE":
        return sorted(added | _of_bpe(model, ids, used))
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

    return sorted({*added, *used, *(i for token, i in ids.items() if is_needed(token))})


def _of_bpe(model: Spec, ids: dict[str, int], used: Collection[int]) -> set[int]:
    """With all the parts that are merged on the way to each."""
    parts: dict[int, list[int]] = {}
    for left, right, whole in _merges(model):
        parts.setdefault(ids[whole], []).extend([ids[left], ids[right]])
    kept, wanted = set(ids.values()) - parts.keys(), list(used)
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
