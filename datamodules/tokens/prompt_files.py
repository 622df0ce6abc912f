"""One file of prompts with labels, tokenised and held in memory."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from stagelm.datamodules.tokens.example_files import Candidate, HeldFile
from stagelm.encoding.chat import ChatFormat, cannot_show
from stagelm.encoding.rendering import typed_parts
from stagelm.errors import BadRowError
from stagelm.media import TYPES
from stagelm.models.adapters.base import BackboneAdapter
from stagelm.plan import derive_seed
from stagelm.reading import shapes
from stagelm.reading.answers import AnswerReader
from stagelm.reading.conversation import Conversation, Message
from stagelm.reading.json_values import Fields, as_written, row_fields
from stagelm.reading.keys import RARER_ANSWER_KEYS, RARER_PROMPT_KEYS, Keys
from stagelm.reading.messages import parse_messages
from stagelm.reading.pairs import BESIDE_A_PROMPT, as_label, options_of
from stagelm.reading.row_templates import Filled
from stagelm.reading.rows import Passage, Row
from stagelm.reading.shapes import Parsed
from stagelm.reading.sources import Source
from stagelm.reading.twins import key_of
from stagelm.rollouts.prompts import Prompt

_PLACEHOLDER = re.compile(f"<({'|'.join(TYPES)})>")
# A reward function may well need these, even where they have gone into the prompt or the label.
_ALSO_IN_METADATA = {*BESIDE_A_PROMPT, *RARER_PROMPT_KEYS, *RARER_ANSWER_KEYS, "system_prompt"}


class _PromptReader(AnswerReader):
    """It takes a row's label out before the rest is read, since that may be of any type."""

    def label_keys(self, fields: Fields) -> tuple[str, ...]:
        """The label is what `answer_key` or "label" names; or else the row's answer."""
        answers = self.keys.answers if "response_length" not in fields else ()  # a rollout's response is no reference
        return answers if self.keys.column("answer") else ("label", *answers)

    def parse(self, row: Row) -> Parsed:
        fields, prompt, answer = row_fields(row.value), self.keys.template("prompt"), self.keys.template("answer")
        taken = {*self.label_keys(fields), *(answer.columns if answer else ())} - (prompt.columns if prompt else set())
        rest = {key: value for key, value in fields.items() if key not in taken}
        keys = replace(self.keys, answer=None, answer_template=None)
        return replace(shapes.parse(replace(row, value=rest), keys, answered=False), row=row)


class PromptFile(HeldFile):
    def __init__(
        self,
        source: Source,
        chat: ChatFormat,
        adapter: BackboneAdapter,
        needs_labels: bool,
        max_length: int,
        cache: Path,
        has_own_rewards: bool = False,
    ) -> None:
        """A reward function of the user's gets the columns that are left, so they need no explaining."""
        assert isinstance(source.keys, Keys)
        self._chat, self._needs_labels, self._max_length = chat, needs_labels, max_length
        self._reader = _PromptReader(source.path, source.keys, answered=False, stops_at_prose=not has_own_rewards)
        entries = self._reader.then(self._parse, source.rows_or_lines("prompt"))
        super().__init__(source.path, entries, adapter, max_length, cache)

    def __getitem__(self, i: int) -> Prompt:
        prompt = super().__getitem__(i)
        return replace(prompt, length=int(self.index["length"][i])) if prompt.media else prompt

    def _parse(self, parsed: Parsed) -> Candidate:
        row, keys = parsed.row, self._reader.keys
        fields, prompt_template, is_chosen = row_fields(row.value), keys.template("prompt"), keys.column("answer")
        in_prompt = prompt_template.columns if prompt_template else set()
        sources, named = keys.resolve(fields, "answer"), self._reader.label_keys(fields)
        taken = next((key for key in named if not _is_blank(fields.get(key))), "")
        if isinstance(fields.get(taken), Filled):
            fields[taken] = str(fields[taken])
        elif taken and (options := options_of(fields, keys)) and not keys.is_lenient:
            fields[taken] = as_label(fields[taken], options, keys.first_option)
        label, whole = fields.get(taken), parsed.content
        if isinstance(whole, Passage):
            whole = Conversation([{"role": "user", "content": whole.text}])
        if taken != "label" and isinstance(label, list) and all(isinstance(m, dict) and "role" in m for m in label):
            label = _answer_of(parse_messages(label, {})[-1])
        last = whole.messages[-1]
        if last["role"] == "assistant":
            whole = whole.before(-1)
            label = label if is_chosen or taken not in ("", *RARER_ANSWER_KEYS) else _answer_of(last)
        label = None if _is_blank(label) else label
        if label is None and (self._needs_labels or is_chosen):
            raise BadRowError("it has no label or answer for the reward to compare with; answer_key can name one")
        unused = {key for key in fields if key in (*parsed.ignored_keys, *named) or _is_blank(fields[key])} - {taken}
        kept = unused | _ALSO_IN_METADATA | in_prompt | sources
        written = row.value if isinstance(row.value, dict) else {}
        metadata = {key: value for key, value in written.items() if key.strip().lower() in kept}
        metadata |= metadata.pop("metadata") if isinstance(metadata.get("metadata"), dict) else {}
        self.summary.note_unused([key for key in parsed.ignored_keys if key not in ("metadata", "extra_info")])
        self._check(whole, label)
        key = key_of(whole)
        whole = whole.with_media_under(self.path.parent)
        for message in whole.messages:
            self._chat.segmenter.refuse_if_longer(message["content"], self._max_length)
        tokens = self._chat.prompt_ids(self._chat.guard(whole))
        self.summary.note_system(
            parsed.content.messages if isinstance(parsed.content, Conversation) else whole.messages
        )
        self.summary.multi_turn += len(whole.exchange_starts()) > 1
        metadata |= {"tools": whole.tools} if whole.tools else {}
        metadata |= {"chat_template_kwargs": whole.template_kwargs} if whole.template_kwargs else {}
        prompt = Prompt(_shown(whole), tokens, len(tokens), whole.media, label, metadata, str(self.path), row.line)
        digest = derive_seed(repr(tokens), repr([item.name for item in prompt.media]))
        return Candidate(row, parsed.shape, prompt, tokens, prompt.media, digest, key)

    def _check(self, prompt: Conversation, label: Any) -> None:
        if not prompt.messages:
            raise BadRowError("it has no prompt")
        if self._needs_labels and isinstance(label, dict | list):
            raise BadRowError(f"its label is not text, which the built-in rewards need: {as_written(label)[:60]}")
        if prompt.tools and not self._chat.shows_tools:
            raise cannot_show("its tools")
        if prompt.messages[0]["role"] == "system" and not self._chat.shows_system:
            raise cannot_show("its system prompt")
        for message in prompt.messages:
            found = _PLACEHOLDER.search(message["content"])
            if found:
                raise BadRowError(f'it has the placeholder {found[0]}, but no "{found[1]}s" that lists the file')
        self._chat.check_tool_use(prompt.messages)


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _answer_of(message: Message) -> Any:
    return message.get("tool_calls") or message["content"]


def _shown(prompt: Conversation) -> str | list[dict[str, Any]]:
    [first, *others] = messages = [
        {key: value for key, value in message.items() if key not in ("weight", "parts")}
        | ({"content": typed_parts(message["parts"], with_files=True)} if "parts" in message else {})
        for message in prompt.messages
    ]
    is_one_question = not others and first["role"] == "user" and isinstance(first["content"], str)
    return first["content"] if is_one_question else messages
