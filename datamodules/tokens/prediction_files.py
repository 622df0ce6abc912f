"""One file of prompts to be answered, tokenised and held in memory. Each row is one example, and needs no answer."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stagelm.batch import Example
from stagelm.datamodules.tokens.example_files import Candidate, HeldFile
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.prompts import fitted_ids
from stagelm.errors import BadRowError
from stagelm.models.adapters.base import BackboneAdapter
from stagelm.reading.rows import Notice
from stagelm.reading.shapes import Parsed
from stagelm.reading.sources import Source

_MOST_MEASURED = 1 << 20  # tokens of a prompt that is cut


class PredictionFile(HeldFile):
    def __init__(
        self, source: Source, chat: ChatFormat, adapter: BackboneAdapter, max_length: int, cache: Path
    ) -> None:
        super().__init__(source.path, self._read(source, chat, max_length), adapter, max_length, cache)

    def _read(self, source: Source, chat: ChatFormat, max_length: int) -> Iterator[Candidate | Notice]:
        for entry in source.prompts():
            if isinstance(entry, Notice):
                yield entry
                continue
            try:
                yield from self._fitted(entry, chat, max_length)
            except BadRowError as error:
                yield entry.row.notice("skipped", str(error))

    def _fitted(self, entry: Parsed, chat: ChatFormat, max_length: int) -> Iterator[Candidate | Notice]:
        prompt = entry.prompt(self.path.parent)
        ids, is_cut = fitted_ids(chat, prompt, max_length, new_tokens=1)
        if is_cut:
            whole, _ = fitted_ids(chat, prompt, _MOST_MEASURED, new_tokens=1)
            self.summary.needed = max(self.summary.needed, len(whole) + 1)
            ids, _ = fitted_ids(chat, prompt, max_length, new_tokens=max_length)
            yield entry.row.notice("prompt cut", f"it loses a part, to fit max_length {max_length}")
        self.summary.note_unused(entry.ignored_keys)
        tokens, media = np.array(ids, np.int64), () if isinstance(prompt, str) else prompt.media
        example = Example(tokens, np.zeros(len(ids), bool), len(ids), str(self.path), entry.row.line, media)
        yield Candidate(entry.row, entry.shape, example, tokens, media, size=len(ids))
