"""How long generating will take, if the model's answers are about as long as the expected ones."""

import math
import time
from dataclasses import replace
from typing import Any

import numpy as np

from stagelm import ranks
from stagelm.batch import Example
from stagelm.datamodules.sampler import Batches
from stagelm.generation.answers import CONTINUED_TOKENS
from stagelm.lightning_modules import BaseModule


class AnswerTimer:
    def __init__(self, model: BaseModule) -> None:
        self._model = model
        self._paces: dict[int, tuple[float, float]] = {}  # by the number of rows: seconds for the prompts, and a token

    def for_batch(self, examples: list[Any]) -> float:
        if not (examples and self._model.writes_text):
            return 0.0
        if not isinstance(examples[0], Example):  # prompts, with nothing to tell how long an answer is
            began = time.monotonic()
            self._model.answer(examples)
            return time.monotonic() - began
        prompts, token = self._pace(examples)
        return prompts + token * max(map(_answer_length, examples))

    def for_loader(self, loader: Batches, rows: int) -> float:
        """A module that learns from its own answers has written them already. Rows that end early cost no more."""
        members = loader.split.members()
        examples = loader.split.pool.examples(loader.split.order(0, 0)[:rows])[:: ranks.count()]
        if not (self._model.writes_text and isinstance(examples[0], Example) and examples[0].prompt_length):
            return 0.0
        (prompts, token), lengths = self._pace(examples), list(map(_answer_length, examples))
        return math.ceil(len(members) / rows) * (prompts + token * float(np.mean(lengths) + max(lengths)) / 2)

    def _pace(self, examples: list[Example]) -> tuple[float, float]:
        """From the first ten tokens. A model that stops at once gives the pace of its prompts' pass instead."""
        if len(examples) not in self._paces:
            starts = [e.prompt_length or max(len(e.tokens) // 2, 1) for e in examples]
            short = [
                replace(e, tokens=e.tokens[: n + 1], prompt_length=n) for e, n in zip(examples, starts, strict=True)
            ]
            times, embedding = list[float](), self._model.causal_lm.get_input_embeddings()
            if not self._paces:  # the first answer of all has probes to run
                self._model.answer(short[:1])
            with embedding.register_forward_pre_hook(lambda *_: times.append(time.monotonic())):
                self._model.answer(short)
            first, *later = np.diff([*times, time.monotonic()])
            self._paces[len(examples)] = first, float(np.median(later) if later else first / np.mean(starts))
        return self._paces[len(examples)]


def _answer_length(example: Example) -> int:
    if example.prompt_length:
        return len(example.tokens) - example.prompt_length
    return min(len(example.tokens) // 2, CONTINUED_TOKENS)
