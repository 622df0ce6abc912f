"""Rows that were already rendered with the model's chat template. Their markers are tokens, and answers bear loss."""

import re
from dataclasses import replace

from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.masking import Masked, Masking
from stagelm.encoding.segments import Place
from stagelm.errors import BadRowError, counted
from stagelm.reading.conversation import Conversation
from stagelm.reading.dialogues import from_rendered, without_markers
from stagelm.reading.rows import Action, Passage
from stagelm.reading.shapes import Parsed

_LOOKS_RENDERED = re.compile(r"(<s>|<bos>)?\s?(<[|｜][\w▁]{2,30}[|｜]?>|\[INST\]|<start_of_turn>)")


def may_be_rendered(parsed: Parsed) -> bool:
    """A quick look: it must begin with a marker."""
    return len(parsed.prompt_keys) > 1 or not _opening_text(parsed)[:1].isalnum()


def turns_of(parsed: Parsed, chat: ChatFormat) -> list[str] | None:
    """Prompts and answers, alternating, if the row is a rendered text, or a rendered prompt with its answer."""
    text = _opening_text(parsed).lstrip()
    if not (chat.segmenter.pattern.match(text) and chat.answer_header.strip() and chat.answer_header in text):
        return None
    bos = str(chat.tokenizer.bos_token) if chat.starts_with_bos else ""
    text = bos + text.removeprefix(bos)
    if isinstance(parsed.content, Passage):
        return None if parsed.content.spans_lines else _split(text, chat)
    if len(parsed.content.messages) > 2 or len(parsed.prompt_keys) > 1:
        return None
    if not text[: chat.thought.in_prompt(text)[1]].rstrip().endswith(chat.answer_header.rstrip()):
        return None
    answer = parsed.content.messages[1]["content"]
    answer = answer.rstrip().removesuffix(chat.end) if answer.rstrip().endswith(chat.end) else answer
    return [text, chat.segmenter.guard(answer) + chat.end]


def looks_rendered(parsed: Parsed) -> bool:
    text = _opening_text(parsed).lstrip()
    return bool(_LOOKS_RENDERED.match(text) or (len(parsed.prompt_keys) > 1 and _LOOKS_RENDERED.search(text)))


def as_messages(parsed: Parsed) -> Parsed:
    """Of a row that another template than the model's has rendered, so that the model's can be applied."""
    whole, messages = parsed.content, from_rendered(_opening_text(parsed))
    if isinstance(whole, Passage) and (whole.spans_lines or not messages):  # a document may begin with any marker
        return parsed
    if not messages:
        raise BadRowError(
            "it looks rendered with another chat template than the model's, or only in part; set chat_template to that "
            "one, or give its messages"
        )
    if isinstance(whole, Conversation):
        *before, _, answer = whole.messages
        answers = [answer | {"content": without_markers(answer["content"])}]
        whole = replace(whole, messages=[*before, *(message | {"weight": 0} for message in messages), *answers])
    return replace(
        parsed, shape="rendered text", content=whole if isinstance(whole, Conversation) else Conversation(messages)
    )


def _opening_text(parsed: Parsed) -> str:
    """Of plain text or a pair's prompt. Markers in a list of messages are always text."""
    if isinstance(parsed.content, Passage):
        return parsed.content.text if parsed.content.first else ""
    messages = parsed.content.messages
    is_a_pair = parsed.prompt_keys and len(messages) > 1 and not parsed.prompt_keys[0].endswith("_template")
    return messages[-2]["content"] if is_a_pair and "parts" not in messages[-2] else ""


def _split(text: str, chat: ChatFormat) -> list[str]:
    ends = re.compile("|".join(map(re.escape, {chat.end, chat.call_end, str(chat.tokenizer.eos_token)})))
    turns, done = [], 0
    while text.find(chat.answer_header, done) >= 0:
        start = text.index(chat.answer_header, done) + len(chat.answer_header)
        end = ends.search(text, start)
        if not end and not text[start:].strip():  # a generation prompt
            break
        if not end and chat.answer_header in text[start:]:
            raise BadRowError(f"it is rendered text, but one of its answers lacks the end token {chat.end}")
        turns += [text[done:start], text[start : end.end()] if end else text[start:].rstrip() + chat.end]
        done = end.end() if end else len(text)
    if not turns:
        raise BadRowError("it is rendered text with no answer to learn from")
    return turns


def mask_turns(turns: list[str], chat: ChatFormat, masking: Masking) -> tuple[Masked, int, dict[Action, str]]:
    """With the length that it needs, and what it lost. Its turns are not known apart, so it is cut from its end."""
    places = [Place.START, *(chat.answer_place(before) for before in turns[:-1])]
    tokens: list[int] = []
    spans = []
    for i, ids in enumerate(chat.segmenter.encode(list(zip(turns, places, strict=True)))):
        if i % 2 and len(tokens) < masking.max_length:
            spans.append((len(tokens), min(len(tokens) + len(ids), masking.max_length)))
        tokens += ids
    if not spans:
        raise BadRowError(
            f"it is rendered text whose prompt fills max_length {masking.max_length}; it needs {len(tokens)}"
        )
    start, end = spans[-1]
    cut = f"{counted(len(tokens) - end, 'token')} from its end, to fit max_length {masking.max_length}"
    spans = {"assistant": spans, "last": spans[-1:], "all": [(1, end)]}[masking.loss_on]
    return Masked(tokens[:end], spans, start), len(tokens), {"answer cut": cut} if end < len(tokens) else {}
