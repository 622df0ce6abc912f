"""Greedy answers on token ids, from a model that is being trained or that training learns from."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from transformers import GenerationConfig, PreTrainedModel

from stagelm.batch import Example
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.decoding import decode, decode_answer, is_same_text
from stagelm.encoding.storage import pad_id
from stagelm.errors import StagelmError
from stagelm.generation.in_training import decoding_in_training
from stagelm.generation.loop import DEFAULT_NEW_TOKENS, complete
from stagelm.generation.rows import Request
from stagelm.models.adapters.base import BackboneAdapter, context_window

CONTINUED_TOKENS = 64
_WORKED_TOKENS = 256


@dataclass(frozen=True)
class Answer:
    """What a model made of a row, beside what the row holds."""

    prompt: str
    expected: str | None  # None if the row has no answer
    generated: str
    has_ended: bool = True  # the model stopped by itself
    is_whole: bool = True  # so does what was expected
    file: str = ""
    line: int = 0
    question: str = ""  # its id, if the row asks several
    confidence: float | None = None  # of a decision
    is_flagged: bool | None = None  # as out of scope, by a decision model that can tell
    is_out_of_scope: bool = False  # by its label
    loss: float = 0.0  # summed over `labels`, if it was measured
    labels: int = 0
    reward: float | None = None  # of a preference: how much more the chosen answer has gained than the rejected one
    references: tuple[str, ...] = ()  # other answers that are as right as `expected`
    reference_losses: tuple[tuple[float, int], ...] = ()  # their `loss` and `labels`
    sides: Mapping[str, str] = field(default_factory=dict)  # of a preference: the chosen and the rejected answer
    preferred: Literal["chosen", "rejected"] | None = None  # of a pair: the side that the model finds likelier
    sums: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # a module's metrics: total and count
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @property
    def matched(self) -> str | None:
        """The reference that the model wrote, or else the first."""
        return next((text for text in self.references if is_same_text(self.generated, text)), self.expected)

    @property
    def exact(self) -> bool:
        return self.has_ended and self.is_whole and is_same_text(self.generated, self.matched or "")

    def by_reference(self) -> list["Answer"]:
        """One for each reference, which it has as its only one."""
        if not self.references:
            return [self]
        return [replace(self, expected=text, references=()) for text in (self.expected, *self.references)]


@dataclass(frozen=True)
class Answerer:
    """A frozen model whose own answers are to replace those of the data."""

    model: PreTrainedModel
    stop_ids: Collection[int]
    key: str  # changes whenever the model does
    context: int | None

    def answer(self, prompts: Sequence[Sequence[int]], max_length: int) -> list[tuple[list[int], bool]]:
        """Each answer's tokens, and whether it came to its end."""
        requests = [Request(prompt, max_length - len(prompt)) for prompt in prompts]
        answers = complete(self.model, requests, self.stop_ids)
        return [(answer.tokens, answer.tokens[-1] in self.stop_ids) for answer in answers]


def without_reasoning(text: str, closer: str = "</think>") -> str:
    """It is the answer that is scored, not the way to it."""
    found = next((tag for tag in (closer, "</think>") if tag in text), None)
    return text.partition(found)[2].lstrip() if found else text


def generation_config(chat: ChatFormat) -> GenerationConfig:
    """So that plain Transformers stops where the model was taught to."""
    bos, pad = chat.tokenizer.bos_token_id, pad_id(chat.tokenizer)
    return GenerationConfig(bos_token_id=bos, eos_token_id=sorted(chat.stop_ids), pad_token_id=pad)


def prompts_of(examples: Sequence[Example]) -> list[Example]:
    """Without their last answers. One that has none is all prompt."""
    lengths = [example.prompt_length or len(example.tokens) for example in examples]
    return [replace(e, tokens=e.tokens[:n], prompt_length=n) for e, n in zip(examples, lengths, strict=True)]


def _longest_answer(reference: list[int], text: str, others: Sequence[str]) -> int:
    """The same text takes hardly twice the tokens, however it is spelled. A number alone may end a worked answer."""
    is_a_number = text.strip().lstrip("-").replace(",", "").replace(".", "").isdigit()
    return max(2 * len(reference) + 8, _WORKED_TOKENS * is_a_number, *(len(other.encode()) + 1 for other in others))


@torch.no_grad()
def answer_examples(
    model: PreTrainedModel,
    adapter: BackboneAdapter,
    chat: ChatFormat,
    examples: Sequence[Example],
    fast_dtype: torch.dtype | None = None,
) -> list[Answer]:
    """To the examples' last prompts. Plain text is continued from its first half."""
    context = context_window(model.config) or sys.maxsize
    requests, references, text = [], [], partial(decode_answer, chat.tokenizer, stop_ids=chat.stop_ids)
    for example in examples:
        tokens = example.tokens.tolist()
        split = example.prompt_length or max(len(tokens) // 2, 1)
        reference = tokens[split:] if example.prompt_length else tokens[split:][:CONTINUED_TOKENS]
        limit = (
            _longest_answer(reference, text(reference), example.references) if example.prompt_length else len(reference)
        )
        media = adapter.media_inputs(example.tokens[:split], example.media) if example.media else None
        room = context - (len(media) if media else split)
        if room < 1 or not tokens:
            raise StagelmError(f"{example.file}:{example.line}: a prompt needs from 1 to {context - 1:,} tokens.")
        requests.append(Request(tokens[:split], min(limit if reference else DEFAULT_NEW_TOKENS, room), media=media))
        references.append(reference)
    with decoding_in_training(model, fast_dtype):
        outputs = complete(model, requests, chat.stop_ids, batch_size=max(len(requests), 1))
    answers = []
    for example, request, reference, output in zip(examples, requests, references, outputs, strict=True):
        ends = output.tokens[-1] in chat.stop_ids, bool(reference) and reference[-1] in chat.stop_ids
        prompt = decode(chat.tokenizer, request.prompt)
        answer = Answer(prompt, text(reference), text(output.tokens), *ends, example.file, example.line)
        if example.references and not answer.is_whole:
            answers.append(
                replace(answer, expected=example.references[0], references=example.references[1:], is_whole=True)
            )
        else:
            answers.append(replace(answer, references=example.references))
    return answers
