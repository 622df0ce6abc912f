"""A conversation's sequences: each turn in the context that inference would give it, with loss on its answer."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from pathlib import Path
from typing import Literal

import numpy as np

from stagelm.batch import Example
from stagelm.encoding import cutting
from stagelm.encoding.chat import ChatFormat, cannot_show, holds
from stagelm.encoding.long_chats import spans_in_one_sequence
from stagelm.encoding.segments import Place
from stagelm.encoding.templates import variables_of
from stagelm.errors import BadRowError, counted, printable
from stagelm.media import Media
from stagelm.reading.conversation import Conversation, Message
from stagelm.reading.rows import Action

LossOn = Literal["assistant", "last", "all"]

_MANY_MESSAGES = 40  # each turn is rendered with all before it, so a longer conversation is shortened first
_MOST_RENDERED = 64_000_000  # characters, over all turns of a row
_NAMES = {"system": "its system prompt", "user": "a user's message", "tool": "a tool's result"}
_THINKING_SWITCHES = ("enable_thinking", "thinking")


@dataclass(slots=True)
class Masked:
    """One training sequence."""

    tokens: list[int]
    spans: list[tuple[int, int]]  # the ranges of tokens that bear loss
    prompt_length: int = 0  # where the last answer starts; 0 for plain text
    line: int = 0
    digest: int = 0  # of the content; the same for all parts of a conversation, however it was cut
    key: int = 0  # the same for its twins
    part: int = 0  # a conversation whose turns cannot share one sequence has several
    media: tuple[Media, ...] = ()
    is_rejected: bool = False  # of a preference

    def as_example(self, file: Path) -> Example:
        loss_mask = np.zeros(len(self.tokens), bool)
        for start, end in self.spans:
            loss_mask[start:end] = True
        media = tuple(item.under(file.parent) for item in self.media)
        return Example(np.array(self.tokens, np.int64), loss_mask, self.prompt_length, str(file), self.line, media)


@dataclass(slots=True)
class Rendered:
    conversation: Conversation  # it ends with a turn to be learned
    turns: list[int] = field(default_factory=list)
    texts: list[tuple[str, Place]] = field(default_factory=list)  # prompt and answer of each turn, alternating
    losses: dict[Action, str] = field(default_factory=dict)  # what will not be learned as written, and why
    needed: int = 0  # the `max_length` that it would take to lose nothing, as far as that was measured
    unread: int = 0  # characters of very long texts that were cut before they were tokenised
    spans: list[tuple[int, int]] = field(default_factory=list)  # if known, of all answers; `texts` is then of the last

    def leave_out(self, cause: str) -> None:
        earlier = self.losses.get("part left out")
        if cause not in (earlier or ""):
            self.losses["part left out"] = f"{earlier}; {cause}" if earlier else cause


@dataclass(frozen=True)
class Masking:
    max_length: int
    loss_on: LossOn = "assistant"
    keep_prompts: bool = False  # for a test: a prompt is never cut for its answer's sake, since `generate` cannot
    min_reward: float | None = None  # for saved rollouts
    reward_key: str | None = None
    is_lenient: bool = False  # a row may lose its question, or a part that the template cannot show


class Masker:
    """Works in two steps, `render` and `mask`, so that the texts of many rows can be tokenised together between."""

    def __init__(self, chat: ChatFormat, masking: Masking) -> None:
        self._chat, self._max_length, self._loss_on = chat, masking.max_length, masking.loss_on
        self._keep_prompts, self._variables = masking.keep_prompts, variables_of(chat.source)
        self._is_lenient = masking.is_lenient
        self._limit = f"to fit max_length {masking.max_length}"

    def render(self, conversation: Conversation) -> Rendered:
        turns = self._turns(conversation)
        if not turns:
            raise BadRowError("it has no assistant message to learn from")
        kept, unread = self._chat.shortened(conversation.before(turns[-1] + 1), self._max_length)
        rendered = Rendered(self._chat.guard(kept), unread=unread)
        unanswered = len(conversation.messages) - turns[-1] - 1
        if unanswered:
            rendered.leave_out(f"its last answer to learn is followed by {counted(unanswered, 'message')}")
        self._check_template(rendered)
        if turns[-1] > _MANY_MESSAGES and not conversation.media:
            self._drop_turns(rendered)
        self._render_turns(rendered)
        for text, _ in rendered.texts[-2:]:
            change = normalization_of(text, self._chat)
            if change:
                rendered.losses["normalized"] = change
        return rendered

    def mask(self, rendered: Rendered, ids: list[list[int]]) -> list[Masked]:
        """`ids` are those of `rendered.texts`."""
        rendered.needed = len(ids[-2]) + len(ids[-1])
        has_media = bool(rendered.conversation.media)  # such a row is never cut, but measured once it is expanded
        if rendered.needed > self._max_length and not has_media and self._drop_turns(rendered):
            self._render_turns(rendered)
            ids = self._chat.segmenter.encode(rendered.texts)
        if self._keep_prompts and "normalized" in rendered.losses:  # a test compares with the row's own text
            ids[-1:] = self._chat.segmenter_as_written.encode(rendered.texts[-1:])
        if rendered.spans:
            spans = [*rendered.spans[:-1], (len(ids[0]), len(ids[0]) + len(ids[1]))]
            return [Masked(ids[0] + ids[1], spans, len(ids[0]))]
        sequences: list[Masked] = []
        for turn, prompt, answer in zip(rendered.turns, ids[::2], ids[1::2], strict=True):
            if len(prompt) + len(answer) > self._max_length and not has_media:
                prompt, answer = self._cut(rendered, turn, answer)
            if not prompt:
                raise BadRowError("nothing of its prompt is left to predict the answer from; raise max_length")
            tokens = prompt + answer
            spans = [(1 if self._loss_on == "all" else len(prompt), len(tokens))]
            # Turns share a sequence, unless the template shows an earlier one otherwise than it was written.
            if sequences and prompt[: len(sequences[-1].tokens)] == sequences[-1].tokens:
                spans = sequences.pop().spans + spans
            sequences.append(Masked(tokens, spans, len(prompt)))
            if has_media:
                sequences[-1].media = rendered.conversation.before(turn).media
        if rendered.unread:
            for action in rendered.losses.keys() & {"prompt cut", "answer cut"}:
                rendered.losses[action] += f", and {rendered.unread:,} characters more that were not tokenised"
        return sequences

    def _turns(self, conversation: Conversation) -> list[int]:
        """The messages to learn. One that opens the conversation has no prompt, and is context only."""
        messages = enumerate(conversation.messages)
        turns = [i for i, message in messages if i and message["role"] == "assistant" and message.get("weight") != 0]
        return turns if self._loss_on == "assistant" else turns[-1:]

    def _check_template(self, rendered: Rendered) -> None:
        chat, conversation = self._chat, rendered.conversation
        chat.check_tool_use(conversation.messages)
        for name in conversation.template_kwargs.keys() - self._variables:
            rendered.leave_out(f"the chat template takes no {printable(name, 60)}")
        if conversation.tools and not chat.shows_tools:
            self._refuse_to_lose(rendered, "its list of tools")

    def _refuse_to_lose(self, rendered: Rendered, part: str) -> None:
        """The answer depends on it."""
        if not self._is_lenient:
            raise cannot_show(part)
        rendered.leave_out(f"the chat template does not show {part}")

    def _render_turns(self, rendered: Rendered) -> None:
        conversation = rendered.conversation
        rendered.turns, rendered.texts, rendered.spans = self._turns(conversation), [], []

        def checked_texts(conversation: Conversation, turn: int) -> list[tuple[str, Place]]:
            prompt, answer = self._texts(conversation, turn)
            self._check_answer(rendered, conversation.messages[turn], prompt[0], answer[0])
            return [prompt, answer]

        if len(rendered.turns) > _MANY_MESSAGES // 2 and not conversation.media:
            spans = spans_in_one_sequence(self._chat, conversation, rendered.turns, checked_texts)
            if spans and spans[-1][1] <= self._max_length:
                rendered.spans, rendered.turns = spans, rendered.turns[-1:]
            else:
                self._check_cost(rendered)
        for turn in rendered.turns:
            rendered.texts += checked_texts(conversation, turn)
        for role in _roles_not_shown(conversation.messages[:-1], rendered.texts[-2][0]):
            self._refuse_to_lose(rendered, f"all of {_NAMES[role]}")

    def _check_cost(self, rendered: Rendered) -> None:
        """Each turn is to be rendered with all before it."""
        (prompt, _), _ = self._texts(rendered.conversation, rendered.turns[-1])
        if len(prompt) * len(rendered.turns) / 2 > _MOST_RENDERED:
            raise BadRowError(
                f"its {len(rendered.turns):,} answers cannot share one sequence, and apart they are past the limit of "
                f"{_MOST_RENDERED:,} characters; split it, or set loss_on to last"
            )

    def _check_answer(self, rendered: Rendered, message: Message, prompt: str, answer: str) -> None:
        """To lose a call, or all of the answer, is an error."""
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        if any(answer.count(name) < names.count(name) for name in names):
            raise cannot_show("all of its tool calls")
        if not message["content"].strip() and not names:
            raise BadRowError("one of its answers is empty")
        reasoning, text = self._chat.reasoning_and_text(message)
        if not holds(answer, text):
            rendered.leave_out("the chat template does not show all of an answer's text")
        if reasoning and not holds(answer, reasoning):
            cause = "the chat template does not show an answer's reasoning"
            if self._chat.thought.in_prompt(prompt)[0] == "closed":
                switch = next((name for name in _THINKING_SWITCHES if name in self._variables), None)
                cause += ", since its prompt closes the thought"
                if switch:
                    cause += f" (to open it, set chat_template_kwargs to {{{switch}: true}})"
            rendered.leave_out(cause)

    def _texts(self, conversation: Conversation, turn: int) -> list[tuple[str, Place]]:
        prompt = self._chat.prompt_text(conversation.before(turn))
        answer = self._chat.answer_text(conversation.before(turn + 1), prompt)
        return [(prompt, Place.START), (answer, self._chat.answer_place(prompt))]

    def _drop_turns(self, rendered: Rendered) -> bool:
        """Drop the oldest exchanges until the last answer fits. Tells whether any was dropped."""
        conversation = rendered.conversation
        if len(conversation.exchange_starts()) == 1:
            return False
        last = len(conversation.messages) - 1
        [answer] = self._chat.segmenter.encode(self._texts(conversation, last)[1:])
        kept = self._chat.drop_turns(conversation.before(last), self._max_length - len(answer))
        dropped = last - len(kept.messages)
        if dropped:
            rendered.conversation = replace(kept, messages=[*kept.messages, conversation.messages[last]])
            rendered.losses["turns dropped"] = f"it loses its {dropped} oldest messages, {self._limit}"
        return dropped > 0

    def _cut(self, rendered: Rendered, turn: int, answer: list[int]) -> tuple[list[int], list[int]]:
        context, room = rendered.conversation.before(turn), self._max_length - len(answer)
        if self._keep_prompts:
            fits = len(self._chat.prompt_ids(context)) < self._max_length
            room = self._max_length if fits else self._max_length // 2
        if self._is_lenient:
            prompt = cutting.from_the_left(self._chat, context, room)
        else:
            prompt = cutting.for_training(self._chat, context, room, self._max_length)
        room = self._max_length - len(prompt.ids)
        if room < 1:
            raise BadRowError(
                f"its prompt takes {len(prompt.ids):,} tokens, which leaves none of max_length {self._max_length} for "
                f"the answer; the whole row needs {rendered.needed}"
            )
        if prompt.dropped_turns:
            cause = f"it loses {prompt.dropped_turns} messages before an answer, {self._limit}"
            rendered.losses.setdefault("turns dropped", cause)
        if prompt.cut_tokens:
            rendered.losses["prompt cut"] = f"{counted(prompt.cut_tokens, 'token')} of its longest text, {self._limit}"
        if len(answer) > room:
            rendered.losses["answer cut"] = f"{counted(len(answer) - room, 'token')} from its end, {self._limit}"
        return prompt.ids, answer[:room]


def _roles_not_shown(messages: list[Message], prompt: str) -> Iterator[str]:
    """Answers are shown as at inference, whatever that strips. A template may show a text as a JSON string."""
    searched, dense = 0, ""
    for message in (message for message in messages if message["role"] != "assistant"):
        for text in (text for text in message.get("parts") or (message["content"],) if isinstance(text, str)):
            found = prompt.find(text, searched)
            if found >= 0:
                searched = found
                continue
            dense = dense or "".join(prompt.split())
            if not any("".join(form.split()) in dense for form in (text, json.dumps(text, ensure_ascii=False)[1:-1])):
                yield message["role"]


def normalization_of(text: str, chat: ChatFormat) -> str | None:
    """How the tokenizer's normalization changes a text, if it does."""
    normal = chat.segmenter.normalized(text)
    if normal == text:
        return None
    start = len(commonprefix([text, normal]))
    before, after = (form[start:].partition("\n")[0][:12] for form in (text, normal))
    before, after = (chat.segmenter.pattern.split(form)[0].partition("<")[0] for form in (before, after))
    return f'the tokenizer turns "{before}" into "{after}"'
