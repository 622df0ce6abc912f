"""A file of conversations, prompts with answers, or plain texts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from stagelm.reading import guessing, shapes
from stagelm.reading.columns import AN_ANSWER, REASONING, Column, fields_of
from stagelm.reading.conversation import Conversation
from stagelm.reading.keys import REJECTED_KEYS, TITLE_KEYS, TO_LEARN_PREFERENCES, Keys
from stagelm.reading.left_out import Unused
from stagelm.reading.options import readings
from stagelm.reading.pairs import first_filled, options_of
from stagelm.reading.reader import Hint, Reader, shortened
from stagelm.reading.rows import Row
from stagelm.reading.shapes import Parsed


class AnswerReader(Reader[Parsed]):
    """Without `answered`, a row may be a prompt alone."""

    def __init__(self, path: Path, keys: Keys, answered: bool = True, stops_at_prose: bool = True) -> None:
        super().__init__(path)
        self.keys, self._answered, self._stops_at_prose = keys, answered, stops_at_prose

    @property
    def ignored(self) -> Sequence[str]:
        return self.keys.ignore

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        return type(self)(self.path, self.keys.with_settings(settings), self._answered)

    def survey(self) -> None:
        if not self.keys.is_lenient:
            rows = [{k: v for k, v in fields_of(row).items() if k not in self.ignored} for row in self.sample]
            self._settle_numbered_answers(rows)
            self._refuse_zero_labels(rows if self._answered else [])

    def _settle_numbered_answers(self, rows: list[dict[str, Any]]) -> None:
        asked = [(first_filled(row, self.keys.answers), row, options_of(row, self.keys)) for row in rows]
        keys = [key for key, _, options in asked if key and options]
        possible = readings([(row[key], options) for key, row, options in asked if key and options])
        if len(possible) > 1 and self._answered:
            hints = guessing.numbered_answers(keys[0], possible, self.keys)
            raise self.refusal(f'its "{keys[0]}" is a number, and the file leaves open which option that is.', hints)
        self.keys = replace(self.keys, first_option=possible[0] if len(possible) == 1 else None)

    def _refuse_zero_labels(self, rows: list[dict[str, Any]]) -> None:
        answered = [row for row in rows if first_filled(row, ("messages", "conversations", *self.keys.answers))]
        labels = {str(row.get("label")).strip().lower().removesuffix(".0") for row in answered} - {"none", ""}
        if (
            "0" in labels
            and labels <= {"0", "1", "true", "false"}
            and not (self.keys.names_the_input or self.keys.knows("label"))
        ):
            raise self.refusal(
                'its "label" is 0 or 1, which may be a class, or may mark bad answers. To leave those out, write '
                "false for 0; to learn from them, use --config dpo --model.loss kto.",
                [Hint("To train on every answer", {"ignore_keys": [*self.ignored, "label"]})],
            )

    def parse(self, row: Row) -> Parsed:
        return shapes.parse(row, self.keys, self._answered)

    def unused(self, parsed: Parsed) -> Unused | None:
        is_named = self.keys.names_the_input or (self.keys.answer and not parsed.prompt_keys)
        if not parsed.ignored_keys or is_named or self.keys.is_lenient or not self._stops_at_prose:
            return None
        explained = [
            *(() if parsed.prompt_keys else TITLE_KEYS),
            *(REJECTED_KEYS if self.keys.answer else ()),
        ]  # a chat's title is none of its turns
        keys = [key for key in parsed.ignored_keys if key not in explained]
        if not self._answered:
            keys = [key for key in keys if not (AN_ANSWER.search(key) or REASONING.search(key))]
        if not self._left_out.wants(keys):
            return None
        answers = parsed.texts("assistant") if isinstance(parsed.content, Conversation) else []
        return Unused(parsed.row, keys, parsed.texts(), "".join(answers[-1:]))

    def guess(self, found: list[Column]) -> list[Hint]:
        if self._answered and not self.keys.answer and any(map(shapes.is_a_preference, self.sample)):
            chosen = guessing.for_answers(found, replace(self.keys, answer="chosen", answer_template=None), True)[:1]
            return [Hint(f"You can {TO_LEARN_PREFERENCES}. To learn the chosen alone", s) for _, s in chosen]
        return guessing.for_answers(found, self.keys, self._answered)

    def shown(self, parsed: Parsed) -> str:
        if not isinstance(parsed.content, Conversation):
            return shortened(parsed.content.text)
        return "  ->  ".join(shortened(message["content"]) for message in parsed.content.messages[-2:])
