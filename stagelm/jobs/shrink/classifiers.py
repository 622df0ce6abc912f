"""A smaller classifier learns the run's probabilities, on real texts and on spliced ones."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from stagelm import progress
from stagelm.decisions.inference import LoadedDecider
from stagelm.errors import BadRowError
from stagelm.jobs.held_out import Row, sample
from stagelm.jobs.shrink.teaching import Teaching
from stagelm.models.source import ModelSource
from stagelm.reading.rows import batched
from stagelm.runs.run import Run
from stagelm.shrinking.augmenting import variants

_AT_ONCE = 256
_MOST_VARIANTS = 100_000
_LIKELIEST = 12  # labels, of a teacher's distribution


class ClassifierTeaching(Teaching):
    recipe, fewest_epochs, most_epochs = "classifier", 2, 24

    def token_ids(self, model: ModelSource, rows: Sequence[Row]) -> Iterator[Sequence[int]]:
        layout: Any = LoadedDecider(model, "cpu", None, "auto").layout
        texts = chain(layout.table.texts if rows is self._rows else (), (row.content.text for row in rows))
        return (layout.tokens(text).tolist()[: None if rows is self._rows else layout.pooling.window] for text in texts)

    def _labelled(self, deadline: float) -> Iterator[dict[str, Any]]:
        """Its distribution before calibration, which is the softer one, and so says more of which classes are alike."""
        teacher = LoadedDecider(self._teacher, None, None, "auto")
        assert teacher.layout.table
        teacher.readout.temperature.clamp_(min=1)
        real = [row.content.text for row in (*self._rows, *self._unlabelled)]
        classes = [tuple(row.content.labels) for row in (*self._rows, *self._unlabelled)]
        more = islice(variants(real, classes), min(_MOST_VARIANTS, int(self.most_epochs * len(self._rows))))
        labels, is_multi_label = teacher.layout.table.keys, teacher.layout.columns.multi_label
        for number, texts in enumerate(batched(progress.shown(chain(real, more), "Labelling"), _AT_ONCE)):
            if number * _AT_ONCE > len(self._rows) and time.monotonic() > deadline:
                return
            records = []
            for text in texts:
                with suppress(BadRowError):
                    records.append(teacher.encode(text, Path()))
            for record, _, rows in teacher.read(records, _AT_ONCE):
                chances = np.array([row[1] for row in rows] if is_multi_label else rows[0])
                likeliest = np.argsort(-chances)[: None if is_multi_label else _LIKELIEST]
                yield {"text": record.text, "label": {labels[i]: round(float(chances[i]), 4) for i in likeliest}}

    def _passes(self, epochs: float, share: float) -> tuple[int, int]:
        return max(round((epochs - 1) / share), 1), 1

    def train(self, pruned: Path, folder: Path, epochs: float, is_whole: bool) -> Run:
        if not is_whole:
            decider = self._teacher.record["decider"]
            passes, _ = self._passes(epochs, self._transfer_rows / len(self._rows))
            table = {"options": list(decider["table"]["keys"]), "multi_label": decider["columns"]["multi_label"]}
            pruned = self._distil(pruned, folder, epochs=passes, lr=4e-4, batch_size=64, **table).path
        return self._finish(pruned, folder, epochs=1, lr=1e-6 if is_whole else 2e-5)

    def milliseconds(self, model: ModelSource, rows: Sequence[Row]) -> float:
        decider, times = LoadedDecider(model, None, None, "auto"), []
        for row in sample(rows, 50):
            began = time.perf_counter()
            decider.read([decider.encode(row.content.text, Path())], 1)
            times.append(time.perf_counter() - began)
        return 1000 * float(np.median(times))
