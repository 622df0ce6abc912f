"""A smaller language model learns the run's answers to new prompts, and then the run's own rows."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from stagelm import progress
from stagelm.datamodules.tokens.encoder import Encoder
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.masking import Masking
from stagelm.errors import BadRowError
from stagelm.generation import Generator
from stagelm.jobs.held_out import Row, sample
from stagelm.jobs.shrink.teaching import Teaching
from stagelm.models.source import ModelSource
from stagelm.reading.conversation import Conversation
from stagelm.reading.rows import batched
from stagelm.runs.run import Run

_AT_ONCE = 64


class LanguageTeaching(Teaching):
    recipe, most_epochs = "lora", 12

    def token_ids(self, model: ModelSource, rows: Sequence[Row]) -> Iterator[Sequence[int]]:
        chat = ChatFormat(model.tokenizer)
        if rows is self._unlabelled:
            return (chat.text_ids(text) for row in rows for text in row.content.texts())
        encoded = Encoder(chat, Masking(model.context or 4096)).encode(row.content for row in rows)
        return (list(map(int, sequence.tokens)) for row in encoded for sequence in row.sequences)

    def _labelled(self, deadline: float) -> Iterator[dict[str, Any]]:
        teacher = Generator(self._teacher, raw=False) if self._unlabelled else None
        for rows in batched(progress.shown(self._unlabelled, "Labelling"), _AT_ONCE):
            if not teacher or time.monotonic() > deadline:
                return
            prompts = []
            for row in rows:
                with suppress(BadRowError):
                    teacher.check(prompt := row.content.prompt(row.source.path.parent))
                    prompts.append(prompt)
            for prompt, response in zip(prompts, teacher.generate(prompts), strict=True):
                if response.finish_reason == "stop" and response.text.strip():
                    asked = (
                        {"messages": prompt.messages, "tools": prompt.tools}
                        if isinstance(prompt, Conversation)
                        else {"prompt": prompt}
                    )
                    yield asked | {"system": teacher.system, "response": response.text, "finish_reason": "stop"}

    def _passes(self, epochs: float, share: float) -> tuple[int, int]:
        """Fewer than the run's: in more, it would learn the rows by heart, and forget what its base knew."""
        most = math.ceil(2 / 3 * (self._run.config.get("data.epochs") or 3))
        return (min(max(round(epochs / (1 + share)), 1), most),) * 2

    def train(self, pruned: Path, folder: Path, epochs: float, is_whole: bool) -> Run:
        """A whole one must learn too: to copy the words that are now in pieces."""
        lr = (1e-4 if is_whole else 2e-4) * (576 / self._teacher.config().hidden_size) ** 0.78
        each, _ = self._passes(epochs, self._transfer_rows / len(self._rows))
        if self._transfer_rows and not is_whole:
            pruned = self._distil(pruned, folder, epochs=each, lr=lr, batch_size=8).path
        return self._finish(pruned, folder, epochs=1 if is_whole else each, lr=lr, batch_size=8)

    def milliseconds(self, model: ModelSource, rows: Sequence[Row]) -> float:
        generator, times = Generator(model), []
        for row in sample(rows, 3):
            steps = generator.stream(row.content.prompt(row.source.path.parent), max_new_tokens=16)
            times += np.diff([time.perf_counter() for _ in steps]).tolist()
        return 1000 * float(np.median(times or [0]))
