"""One file of prompts to be answered, tokenised and held in memory. Each row is one example, and needs no answer."""

from pathlib import Path

import numpy as np

from stagelm.batch import Example
from stagelm.datamodules.tokens.example_files import HeldFile
from stagelm.datamodules.tokens.media_check import expanded_lengths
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
        super().__init__(source.path)
        read = []
        for entry in source.prompts():
            if isinstance(entry, Notice):
                self._notices.append(entry)
                continue
            try:
                read.append((entry, self._example(entry, chat, max_length)))
            except BadRowError as error:
                self._notices.append(entry.row.notice("skipped", str(error)))
        with_media = [(example.tokens, example.media) for _, example in read if example.media]
        measured = iter(expanded_lengths(adapter, with_media, cache, self.path.name))
        for entry, example in read:
            if self.admits(entry.row, next(measured) if example.media else len(example.tokens), max_length):
                self.hold(example, example.line, entry.shape, 0, len(example.tokens), 0)
                self.summary.note_unused(entry.ignored_keys)
                self.summary.note_prose(entry)
        self.close()

    def _example(self, entry: Parsed, chat: ChatFormat, max_length: int) -> Example:
        prompt = entry.prompt(self.path.parent)
        ids, is_cut = fitted_ids(chat, prompt, max_length, new_tokens=1)
        if is_cut:
            whole, _ = fitted_ids(chat, prompt, _MOST_MEASURED, new_tokens=1)
            self.summary.needed = max(self.summary.needed, len(whole) + 1)
            ids, _ = fitted_ids(chat, prompt, max_length, new_tokens=max_length)
            self._notices.append(entry.row.notice("prompt cut", f"to fit max_length {max_length}"))
        media = () if isinstance(prompt, str) else prompt.media
        return Example(
            np.array(ids, np.int64), np.zeros(len(ids), bool), len(ids), str(self.path), entry.row.line, media
        )
