"""A smaller language model learns the run's answers to new prompts, and variants of its training rows."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from stagelm import files, progress
from stagelm.datamodules.tokens.encoder import Encoder
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.masking import Masking
from stagelm.errors import BadRowError
from stagelm.generation import Generator
from stagelm.jobs.held_out import Row, sample
from stagelm.jobs.shrink.teaching import Teaching
from stagelm.models.source import ModelSource
from stagelm.reading.conversation import Conversation
from stagelm.reading.json_values import as_written
from stagelm.reading.rows import batched
from stagelm.reading.shapes import Parsed
from stagelm.runs.run import Run
from stagelm.shrinking.augmenting import with_other_copies

_AT_ONCE = 64
_CHECKED_VARIANTS = 48
_MOST_SURPRISE = 2.0  # nats, by which the teacher may find a variant's answer less likely than its original's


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

    def _variants(self) -> Iterator[tuple[Parsed, Parsed]]:
        """Each beside its original. Only rows of one plain exchange have any."""
        rows = [row.content for row in self._rows if _is_one_exchange(row.content.content)]
        prompts, answers = ([row.content.messages[i]["content"] for row in rows] for i in (-2, -1))
        for i, prompt, answer in with_other_copies(prompts, answers):
            *system, asked, answered = rows[i].content.messages
            messages = [*system, asked | {"content": prompt}, answered | {"content": answer}]
            yield rows[i], replace(rows[i], content=replace(rows[i].content, messages=messages))

    @cached_property
    def _has_variants(self) -> bool:
        """Whether the teacher would answer most of them so. It would not where the answer is a fact about the word."""
        pairs = list(islice(self._variants(), (len(self._rows) + 1) // 2))
        if 2 * len({id(original) for original, _ in pairs}) < len(self._rows):  # too few rows copy anything
            return False
        changed = [(original, variant) for original, variant in pairs if variant.content != original.content]
        teacher, pairs = Generator(self._teacher), changed[:_CHECKED_VARIANTS]
        encoded = Encoder(teacher.chat, Masking(self._teacher.context or 4096)).encode(chain.from_iterable(pairs))
        examples = [[sequence.as_example(Path()) for sequence in row.sequences] for row in encoded]
        scores = {id(example): score for example, score in teacher.score(chain.from_iterable(examples))}
        log_probs = np.array([sum(scores[id(example)] for example in row) for row in examples])
        return bool(pairs and np.median(log_probs[::2] - log_probs[1::2]) < _MOST_SURPRISE)

    def _passes(self, epochs: float, share: float) -> tuple[int, int]:
        """Without variants, more than the run's own epochs would only overfit."""
        each = min(max(round(epochs / (1 + share)), 1), max(self._run.config.get("data.epochs") or 0, 2))
        return (1, 1) if self._has_variants else (each, each)

    def _variant_count(self, epochs: float) -> int:
        """They fill the time that the other rows leave."""
        return max(int((epochs - 1) * len(self._rows)) - self._transfer_rows, 0) if self._has_variants else 0

    def planned(self, epochs: float, is_whole: bool) -> float:
        return super().planned(epochs, is_whole) + self._variant_count(epochs) / len(self._rows)

    def train(self, pruned: Path, folder: Path, epochs: float, is_whole: bool) -> Run:
        if is_whole:
            return self._finish(pruned, folder, epochs=1, lr=1e-6, batch_size=8)
        lr = 2e-4 * (576 / self._teacher.config().hidden_size) ** 0.78
        each, _ = self._passes(epochs, self._transfer_rows / len(self._rows))
        train = [self._transfer_file] if self._transfer_rows else []
        if count := self._variant_count(epochs):
            made = (as_written({"messages": row.content.messages}) for _, row in islice(self._variants(), count))  # type: ignore[union-attr]
            train.append(folder / "variants.jsonl")
            files.write_text(train[-1], "".join(f"{line}\n" for line in made))
        if train:
            pruned = self._distil(pruned, folder, train, epochs=each, lr=lr, batch_size=8).path
        return self._finish(pruned, folder, epochs=each, lr=lr / 4 if count >= len(self._rows) else lr, batch_size=8)

    def milliseconds(self, model: ModelSource, rows: Sequence[Row]) -> float:
        generator, times = Generator(model), []
        for row in sample(rows, 3):
            steps = generator.stream(row.content.prompt(row.source.path.parent), max_new_tokens=16)
            times += np.diff([time.perf_counter() for _ in steps]).tolist()
        return 1000 * float(np.median(times or [0]))


def _is_one_exchange(content: Any) -> bool:
    if not isinstance(content, Conversation) or content.tools or content.template_kwargs:
        return False
    is_plain = all(message.keys() <= {"role", "content", "weight"} for message in content.messages)
    return is_plain and [m["role"] for m in content.messages if m["role"] != "system"] == ["user", "assistant"]
