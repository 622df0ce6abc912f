"""The token cache: each file is tokenised once, into a folder named by its content, tokenizer and settings.

tokens.bin     uint32 token ids, one example after another; the top bit marks a token that bears loss
index.bin      one INDEX record for each example
media.jsonl    for each example with media: its number, its shape, and the files as the row names them
references.jsonl  for each example with other right answers: its number, and those
notices.jsonl  each row that was left out or cut
summary.json   a Summary
"""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, astuple, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from transformers import TokenizersBackend

from stagelm import __version__, files, progress
from stagelm.batch import Example
from stagelm.datamodules.tokens.encoder import Encoded, Encoder
from stagelm.datamodules.tokens.example_files import INDEX, ExampleFile, Summary, length_fault
from stagelm.datamodules.tokens.media_check import expanded_lengths
from stagelm.datamodules.tokens.own_answers import with_own_answers
from stagelm.datamodules.tokens.sides import encode_sides
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.masking import Masked, Masking
from stagelm.encoding.rendered_text import looks_rendered
from stagelm.encoding.storage import fingerprint
from stagelm.errors import StagelmError
from stagelm.generation.answers import Answerer
from stagelm.media import Media
from stagelm.models.adapters.base import BackboneAdapter, TextOnlyAdapter
from stagelm.reading.conversation import Conversation
from stagelm.reading.keys import PreferenceKeys
from stagelm.reading.rows import Notice, Passage
from stagelm.reading.sources import Source

log = logging.getLogger(__name__)

FORMAT = 4  # part of each folder's name; raise it whenever the same input would give other tokens
_LOSS_BIT = np.uint32(1 << 31)
_LONGEST_REFERENCE = 100_000  # characters
_WRITE_TOKENS = 200_000
_MAPPED_BYTES = 1 << 20  # smaller arrays are read outright, since each map holds a file descriptor


class TokenizedFile(ExampleFile):
    def __init__(self, path: Path, folder: Path) -> None:
        self.path, self._folder = path, folder
        self.index = _open_array(folder / "index.bin", INDEX)
        self._tokens = _open_array(folder / "tokens.bin", np.dtype("<u4"))
        stored = files.read_json(folder / "summary.json")
        self.summary = Summary(**{k: Counter(v) if isinstance(v, dict) else v for k, v in stored.items()})  # type: ignore[arg-type]
        self.longest = int(self.index["length"].max(initial=0))
        self._media: dict[int, tuple[Media, ...]] = {}  # by the example's start
        with (folder / "references.jsonl").open(encoding="utf-8") as lines:
            self._references = {self.index["start"][number]: tuple(texts) for number, texts in map(json.loads, lines)}
        self._media_notices: list[Notice] = []
        self._marker_ids: list[int] = []

    def __getitem__(self, i: int) -> Example:
        start, line, _, _, length, _, prompt_length, _, _ = self.index[i].item()
        packed = self._tokens[start : start + length]
        tokens, media = (packed & ~_LOSS_BIT).astype(np.int64), self._media.get(start, ())
        loss_mask = (packed >= _LOSS_BIT) & ~np.isin(tokens, self._marker_ids) if media else packed >= _LOSS_BIT
        return Example(tokens, loss_mask, prompt_length, str(self.path), line, media, self._references.get(start, ()))

    def notices(self) -> Iterator[Notice]:
        with (self._folder / "notices.jsonl").open(encoding="utf-8") as lines:
            yield from (Notice(**json.loads(line)) for line in lines)
        yield from self._media_notices

    def add_media(self, adapter: BackboneAdapter, cache_dir: Path, max_length: int) -> None:
        """Media files can change while the data file does not, so their rows are judged apart from the cache."""
        with (self._folder / "media.jsonl").open(encoding="utf-8") as lines:
            entries = [json.loads(line) for line in lines]
        if not entries:
            return
        self.index, self._marker_ids = self.index.copy(), list(adapter.media_processor.marker_ids)
        for number, _, media in entries:
            self._media[self.index["start"][number]] = tuple(Media(*item).under(self.path.parent) for item in media)
        examples = [self[number] for number, _, _ in entries]
        lengths = expanded_lengths(adapter, [(e.tokens, e.media) for e in examples], cache_dir, self.path.name)
        faults = {}
        self.index["labels"][[number for number, _, _ in entries]] = [e.loss_mask.sum() for e in examples]
        for (number, shape, _), example, length in zip(entries, examples, lengths, strict=True):
            fault = length_fault(length, max_length, self.summary)
            if fault:
                first = number - self.index["part"][number]  # a row's examples stay or go together
                faults[first] = shape, Notice(example.line, "skipped", fault)
            else:
                self.longest = max(self.longest, int(length))
        is_kept = ~np.isin(np.arange(len(self)) - self.index["part"], list(faults))
        self.index, self._media_notices = self.index[is_kept], [notice for _, notice in faults.values()]
        self.summary.shapes -= Counter(shape for shape, _ in faults.values())
        self.summary.actions += Counter(skipped=len(faults))


class TokenCache:
    def __init__(
        self,
        folder: Path,
        tokenizer: TokenizersBackend,
        adapter: BackboneAdapter | None = None,
        answerer: Answerer | None = None,
    ) -> None:
        self._folder, self.tokenizer, self._answerer = folder, tokenizer, answerer
        self._adapter = adapter or TextOnlyAdapter()
        self._key = [FORMAT, __version__, fingerprint(tokenizer), [self._adapter.base, self._adapter.media_types]]
        self._uncut: dict[tuple[Source, Masking], TokenizedFile] = {}  # the same at any length that holds them
        if answerer:
            self._key.append(answerer.key)

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self._adapter.placeholder)

    def measure(self, source: Source, content_hash: str, masking: Masking) -> int:
        """The tokens that its longest conversation needs. A file that cannot be read is refused when it is opened."""
        with suppress(StagelmError):
            if isinstance(source.keys, PreferenceKeys) or not _is_plain_text(source):
                file = self.open(source, content_hash, masking)
                if "text" not in file.summary.shapes and file.summary.needed <= masking.max_length:
                    self._uncut[source, replace(masking, max_length=0)] = file
                return max(file.summary.needed, file.longest * ("text" not in file.summary.shapes))
        return 0

    def open(self, source: Source, content_hash: str, masking: Masking) -> TokenizedFile:
        uncut = self._uncut.get((source, replace(masking, max_length=0)))
        if uncut and max(uncut.summary.needed, uncut.longest) <= masking.max_length:
            return uncut
        key = [*self._key, *source.key(content_hash), asdict(masking)]

        def build(folder: Path) -> None:
            encoder, has_sides = Encoder(self.chat, masking), isinstance(source.keys, PreferenceKeys)
            rows = encode_sides(encoder, source.preferences()) if has_sides else encoder.encode(source.samples())
            if self._answerer:
                log.info(f"Replacing the answers in {source.path.name} with the model's own; they are then cached")
                rows = with_own_answers(rows, self._answerer, masking.max_length)
            _write(rows, folder, source.path.name)
            if source.sha256() != content_hash:
                raise StagelmError(f"{source.path} changed while it was being read. Start again once it is whole.")

        file = TokenizedFile(source.path, files.cached(self._folder / "tokens" / files.digest(key), build))
        file.add_media(self._adapter, self._folder, masking.max_length)
        return file


def _is_plain_text(source: Source) -> bool:
    first = next((entry for entry in source.samples() if not isinstance(entry, Notice)), None)
    return first is None or (isinstance(first.content, Passage) and not looks_rendered(first))


def _open_array(path: Path, dtype: np.dtype[Any]) -> NDArray[Any]:
    if path.stat().st_size < _MAPPED_BYTES:
        return np.fromfile(path, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r"))


def _write(rows: Iterator[Encoded], folder: Path, name: str) -> None:
    summary = Summary()
    waiting: list[Masked] = []
    size = examples = 0
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "index.bin").open("wb") as index,
        (folder / "notices.jsonl").open("w", encoding="utf-8") as notices,
        (folder / "media.jsonl").open("w", encoding="utf-8") as media,
        (folder / "references.jsonl").open("w", encoding="utf-8") as references,
    ):
        for row in progress.shown(rows, f"Tokenising {name}"):
            _count(summary, row)
            notices.writelines(json.dumps(asdict(notice)) + "\n" for notice in row.notices)
            for sequence in row.sequences:
                if sequence.media and row.sample:
                    media.write(json.dumps([examples, row.sample.shape, list(map(astuple, sequence.media))]) + "\n")
                if sequence is row.sequences[-1] and (texts := _references(row)):
                    references.write(json.dumps([examples, texts]) + "\n")
                examples += 1
                waiting.append(sequence)
                size += len(sequence.tokens)
            if size >= _WRITE_TOKENS:
                _append(waiting, tokens, index)
                waiting, size = [], 0
        _append(waiting, tokens, index)
    (folder / "summary.json").write_text(json.dumps(vars(summary)))


def _references(row: Encoded) -> tuple[str, ...]:
    """An answer that was cut comes first, whole."""
    is_cut = row.rendered and "answer cut" in row.rendered.losses
    if not (row.sample and is_cut and isinstance(row.sample.content, Conversation)):
        return row.sample.references if row.sample else ()
    return (row.sample.content.messages[-1]["content"][:_LONGEST_REFERENCE], *row.sample.references)


def _count(summary: Summary, row: Encoded) -> None:
    for notice in row.notices:
        summary.actions[notice.action] += 1
    summary.needed = max(summary.needed, row.needed)
    if row.rendered:
        summary.needed = max(summary.needed, row.rendered.needed)
    if row.sample is None:
        return
    content = row.sample.content
    if isinstance(content, Passage):
        summary.shapes[row.sample.shape] += content.first
        summary.lines += content.text.count("\n") if content.spans_lines else 0
    else:
        summary.shapes[row.sample.shape] += 1
        summary.note_system(content.messages)
        summary.multi_turn += len(content.messages) > 2 and len(content.exchange_starts()) > 1
    summary.note_unused(row.sample.ignored_keys)
    if row.sample.shape == "generated":
        summary.note_labeller(row.sample.row)


def _append(sequences: list[Masked], tokens: BinaryIO, index: BinaryIO) -> None:
    packed = np.fromiter(chain.from_iterable(sequence.tokens for sequence in sequences), "<u4")
    written, start, records = tokens.tell() // packed.itemsize, 0, []
    for s in sequences:
        for first, end in s.spans:
            packed[start + first : start + end] |= _LOSS_BIT
        labels = sum(end - first for first, end in s.spans)
        size = len(s.tokens)
        records.append(
            (written + start, s.line, s.digest, s.key or s.digest, size, labels, s.prompt_length, s.part, s.is_rejected)
        )
        start += size
    tokens.write(packed.tobytes())
    index.write(np.array(records, INDEX).tobytes())
