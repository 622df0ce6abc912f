"""The token cache: each file is tokenised once, into a folder named by its content, tokenizer and settings.

tokens.bin     uint32 token ids, one example after another; the top bit marks a token that bears loss
index.bin      one INDEX record for each example
remarks.jsonl  each row that was left out or cut
summary.json   a Summary
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm
from transformers import TokenizersBackend

from stagelm import __version__, files
from stagelm.batch import Example
from stagelm.datamodules.encoding import Encoded, Encoder
from stagelm.datamodules.masking import Masking
from stagelm.datamodules.reading import Source, kind_of
from stagelm.datamodules.rows import Masked, Passage, Remark
from stagelm.errors import StagelmError
from stagelm.tokenization.chat import ChatFormat
from stagelm.tokenization.storage import fingerprint

FORMAT = 1  # part of each folder's name; raise it whenever the same input would give other tokens
INDEX = np.dtype(
    [
        ("start", "<i8"),
        ("line", "<i8"),
        ("digest", "<u8"),
        ("length", "<i4"),
        ("labels", "<i4"),
        ("prompt_length", "<i4"),
        ("part", "<i4"),
    ]
)
_LOSS_BIT = np.uint32(1 << 31)
_WRITE_TOKENS = 200_000
_MAPPED_BYTES = 1 << 20  # smaller arrays are read outright, since each map holds a file descriptor


@dataclass
class Summary:
    shapes: Counter[str] = field(default_factory=Counter)  # usable rows, by shape
    actions: Counter[str] = field(default_factory=Counter)  # remarks, by action
    ignored_keys: Counter[str] = field(default_factory=Counter)
    multi_turn: int = 0  # rows with more than one user turn
    lines: int = 0  # of plain text, where a line is what can be bad
    needed: int = 0  # the `max_length` for the longest conversation
    lost_prompts: int = 0

    def count(self, row: Encoded) -> None:
        for remark in row.remarks:
            self.actions[remark.action] += 1
        if row.rendered:
            self.needed = max(self.needed, row.rendered.needed)
            self.lost_prompts += row.rendered.lost_prompt and row.sample is not None
        if row.sample is None:
            return
        content = row.sample.content
        if isinstance(content, Passage):
            self.shapes["text"] += content.first
            self.lines += content.text.count("\n") if content.spans_lines else 0
        else:
            self.shapes[row.sample.shape] += 1
            self.multi_turn += len(content.messages) > 2 and len(content.exchange_starts()) > 1
        for key in row.sample.ignored_keys:
            if key in self.ignored_keys or len(self.ignored_keys) < 20:
                self.ignored_keys[key] += 1


class TokenizedFile:
    def __init__(self, path: Path, folder: Path) -> None:
        self.path, self._folder = path, folder
        self.index = _open_array(folder / "index.bin", INDEX)
        self._tokens = _open_array(folder / "tokens.bin", np.dtype("<u4"))
        stored = files.read_json(folder / "summary.json")
        self.summary = Summary(**{k: Counter(v) if isinstance(v, dict) else v for k, v in stored.items()})  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, i: int) -> Example:
        start, line, _, length, _, prompt_length, _ = self.index[i].item()
        packed = self._tokens[start : start + length]
        return Example((packed & ~_LOSS_BIT).astype(np.int64), packed >= _LOSS_BIT, prompt_length, str(self.path), line)

    def remarks(self) -> Iterator[Remark]:
        with (self._folder / "remarks.jsonl").open(encoding="utf-8") as lines:
            yield from (Remark(**json.loads(line)) for line in lines)

    def check(self, max_bad_share: float) -> None:
        """Stop if no row is usable, or too many are bad."""
        bad = self.summary.actions["skipped"]
        rows = max(self.summary.shapes.total(), self.summary.lines) + bad
        if len(self) and bad <= max_bad_share * rows:
            return
        if not bad:
            raise StagelmError(f"{self.path} has no rows.")
        skipped = (remark for remark in self.remarks() if remark.action == "skipped")
        named = "".join(f"\n  {self.path}:{r.line}: {r.cause}" for r, _ in zip(skipped, range(5), strict=False))
        if "max_length" in named:
            named += f"\nThe longest row needs max_length {self.summary.needed}."
        if not len(self):
            raise StagelmError(f"{self.path} has no usable row; {bad:,} are bad, beginning with:{named}")
        raise StagelmError(
            f"{bad:,} of {rows:,} rows in {self.path} are bad, which is more than max_bad_share ({max_bad_share:g}). "
            f"Mend them, or raise max_bad_share to go on without them. They begin with:{named}"
        )


class TokenCache:
    def __init__(self, folder: Path, tokenizer: TokenizersBackend) -> None:
        self._folder, self._tokenizer = folder, tokenizer
        self._key = [FORMAT, __version__, fingerprint(tokenizer)]

    @cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self._tokenizer)

    def open(self, source: Source, content_hash: str, masking: Masking) -> TokenizedFile:
        key = [*self._key, content_hash, kind_of(source.path), asdict(source.keys), source.encoding, asdict(masking)]

        def build(folder: Path) -> None:
            _write(Encoder(self._chat, masking).encode(source.samples()), folder, source.path.name)
            if files.sha256(source.path) != content_hash:
                raise StagelmError(f"{source.path} changed while it was being read. Start again once it is whole.")

        return TokenizedFile(source.path, files.cached(self._folder / "tokens" / files.digest(key), build))


def _open_array(path: Path, dtype: np.dtype[Any]) -> NDArray[Any]:
    if path.stat().st_size < _MAPPED_BYTES:
        return np.fromfile(path, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r"))


def _write(rows: Iterator[Encoded], folder: Path, name: str) -> None:
    summary = Summary()
    waiting: list[Masked] = []
    size = 0
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "index.bin").open("wb") as index,
        (folder / "remarks.jsonl").open("w", encoding="utf-8") as remarks,
    ):
        for row in tqdm(rows, f"Tokenising {name}", unit=" rows", delay=2, leave=False, disable=None):
            summary.count(row)
            remarks.writelines(json.dumps(asdict(remark)) + "\n" for remark in row.remarks)
            for sequence in row.sequences:
                waiting.append(sequence)
                size += len(sequence.tokens)
            if size >= _WRITE_TOKENS:
                _append(waiting, tokens, index)
                waiting, size = [], 0
        _append(waiting, tokens, index)
    (folder / "summary.json").write_text(json.dumps(vars(summary)))


def _append(sequences: list[Masked], tokens: BinaryIO, index: BinaryIO) -> None:
    packed = np.array([token for sequence in sequences for token in sequence.tokens], "<u4")
    written, start, records = tokens.tell() // packed.itemsize, 0, []
    for s in sequences:
        for first, end in s.spans:
            packed[start + first : start + end] |= _LOSS_BIT
        labels = sum(end - first for first, end in s.spans)
        records.append((written + start, s.line, s.digest, len(s.tokens), labels, s.prompt_length, s.part))
        start += len(s.tokens)
    tokens.write(packed.tobytes())
    index.write(np.array(records, INDEX).tobytes())
