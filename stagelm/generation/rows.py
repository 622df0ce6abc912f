"""What is asked of a decoding loop, and how each answer grows by a token."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from stagelm.generation.counters import SpecInfo
from stagelm.generation.json_schema import Guide, masked
from stagelm.generation.sampling import GREEDY, Sampling
from stagelm.models.adapters.processing import MediaInputs


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    index: int = 0  # selects the random draws
    media: MediaInputs | None = None  # such a request is decoded alone
    is_done: Callable[[Sequence[int]], bool] | None = None  # given the new tokens, besides the stop tokens
    guide: Guide | None = None  # at the start of a schema; all requests of a batch have one, or none has

    def at_prompt(self, values: Tensor) -> Tensor:
        """The values at its prompt's tokens, out of those of its first pass, which has padding or expanded media."""
        return values[self.media.places] if self.media else values[-len(self.prompt) :]


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # with the stop token
    log_probs: list[float] = field(default_factory=list)  # if they were asked for
    spec_info: SpecInfo | None = None  # if a draft was used
    experts: list[Tensor] = field(default_factory=list)  # of each pass, if asked for: [tokens, layers, top k]


class Row:
    """An answer in the making."""

    def __init__(self, request: Request) -> None:
        self.request, self.completion, self.has_ended = request, Completion(), False
        self.tokens = self.completion.tokens
        self.guide: Guide | None = None  # from its first token until its last


@dataclass(frozen=True)
class Chooser:
    stop_ids: Collection[int]
    sampling: Sampling = GREEDY
    log_probs: bool = False

    def extend(self, rows: Sequence[Row], logits: Tensor) -> None:
        """Each row by one token, from its row of `logits`."""
        for row in rows:
            if row.request.guide and not row.tokens:
                row.guide = row.request.guide.anew()
        guides = [row.guide for row in rows if row.guide]
        logits = masked(logits, guides) if guides else logits
        chosen = self.sampling.choose(logits, [(row.request.index, len(row.tokens)) for row in rows])
        if self.log_probs:
            for row, value in zip(rows, self.sampling.log_probs(logits, chosen).tolist(), strict=True):
                row.completion.log_probs.append(value)
        for row, token in zip(rows, chosen.tolist(), strict=True):
            row.tokens.append(token)
            is_over = token in self.stop_ids or len(row.tokens) >= row.request.max_new_tokens
            if is_over or (row.request.is_done and row.request.is_done(row.tokens)):
                row.has_ended, row.guide = True, None
            elif row.guide:
                row.guide.advance(token)

    def verify(self, row: Row, guesses: Sequence[int], logits: Tensor) -> int:
        """Extend it for as long as the guesses stand, and say how many did. `logits` are before each, and after all.

        A token is chosen as without guesses. So these decide how many tokens a pass yields, and never which.
        """
        for place, guess in enumerate([*guesses, None]):
            self.extend([row], logits[place : place + 1])
            if row.has_ended or row.tokens[-1] != guess:
                break
        return place + (row.tokens[-1] == guess)
