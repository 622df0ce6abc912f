"""Take samples from their prompts to their ends, in rounds, so that even those that use tools are decoded together."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.decoding import decode_answer
from stagelm.encoding.segments import Place
from stagelm.errors import BadRowError, at_least
from stagelm.generation.sampling import Sampling
from stagelm.media import Media
from stagelm.rollouts.rewards import explained
from stagelm.rollouts.sample import Sample, Status


@dataclass(frozen=True)
class Generate:
    """What a generate function yields to let the model write.

    Args:
        stop: Texts after which it stops, besides its end token.
        max_new_tokens: The most tokens for this turn. The limit on the whole response holds in any case.
    """

    stop: str | Sequence[str] = ()
    max_new_tokens: int | None = None

    def __post_init__(self) -> None:
        at_least(1, max_new_tokens=self.max_new_tokens)
        if self.stop and not all(isinstance(text, str) and text for text in self.stop):
            raise BadRowError(f"stop takes texts, but is {self.stop!r}")


GenerateFunction = Callable[[Sample], Iterator[Any]]


def answer_once(sample: Sample) -> Iterator[Generate]:
    yield Generate()


@dataclass
class Episode:
    sample: Sample
    limit: int  # on the response's length
    seed: int
    media: tuple[Media, ...] = ()
    # The present request to the engine:
    stop: tuple[str, ...] = ()
    stop_ids: tuple[int, ...] = ()  # besides the model's own
    max_new_tokens: int = 0
    steps: Any = None  # the generate function, under way


class Engine(Protocol):
    def extend(self, episodes: Sequence[Episode], sampling: Sampling) -> None:
        """Add the model's next turn to each sample, with its log-probs, counters and status."""


def play(
    episodes: Sequence[Episode], function: GenerateFunction, engine: Engine, chat: ChatFormat, temperature: float
) -> None:
    for episode in episodes:
        episode.steps = _steps(function, episode.sample)
    while episodes := [episode for episode in episodes if _advance(episode, chat)]:
        engine.extend(episodes, Sampling(temperature))
        for episode in episodes:
            _write_response(episode.sample, chat)


def _steps(function: GenerateFunction, sample: Sample) -> Iterator[Any]:
    yield from function(sample)
    if sample.status == Status.PENDING:
        raise BadRowError("it ended without yielding Generate()")
    sample.check()


def _advance(episode: Episode, chat: ChatFormat) -> bool:
    """Run the generate function until it wants the model to write. Tells whether it does."""
    sample, began = episode.sample, time.perf_counter()
    if sample.status in (Status.ABORTED, Status.FAILED):
        return False
    try:
        for step in episode.steps:
            tokens = [] if isinstance(step, Generate) else _given_tokens(step, sample, chat)
            room = episode.limit - sample.response_length
            if room < max(len(tokens), 1):
                sample.status = Status.TRUNCATED
                episode.steps.close()
                break
            if isinstance(step, Generate):
                episode.stop = (step.stop,) if isinstance(step.stop, str) else tuple(step.stop)
                episode.max_new_tokens = min(step.max_new_tokens or room, room)
                return True
            sample.append(tokens)
            _write_response(sample, chat)
    except Exception as error:
        sample.fail(f"the generate function: {explained(error)}")
    finally:
        sample.non_generation_time += time.perf_counter() - began
    return False


def _given_tokens(step: Any, sample: Sample, chat: ChatFormat) -> list[int]:
    """Text goes on in the model's own turn. Messages follow that turn, and open the next."""
    if isinstance(step, str):
        return chat.segmenter.plain(Place.WITHIN_TEXT).encode(step, add_special_tokens=False).ids
    messages = step if isinstance(step, list) else [step]
    if not all(isinstance(message, dict) and isinstance(message.get("content"), str) for message in messages):
        raise BadRowError(f"it yielded a {type(step).__name__}, not Generate(), a text or a message")
    end = [] if sample.tokens[-1] in chat.stop_ids else [chat.end_id]
    return end + chat.between_answers(messages)


def _write_response(sample: Sample, chat: ChatFormat) -> None:
    ids = sample.tokens[len(sample.tokens) - sample.response_length :]
    sample.response = decode_answer(chat.tokenizer, ids, chat.stop_ids)
