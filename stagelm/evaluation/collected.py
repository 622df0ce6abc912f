"""All that one validation or test gathers, over its batches and ranks, and the metrics that follow from it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from stagelm import progress, ranks
from stagelm.evaluation import defaults, metrics
from stagelm.evaluation.scores import Counted
from stagelm.generation.answers import Answer, without_reasoning

ANSWER_ACCURACY = "answer_accuracy"  # among a language model's curves, `accuracy` is by token
ROWS_AT_ONCE = 64


class Collected:
    """In a tag, such as `valid/{}`, the braces stand for a metric's name."""

    def __init__(self, names: Sequence[str] | None = ()) -> None:
        self.names = names  # of the metrics of answers; None for those that suit the answers
        self.answers: dict[str, list[Answer]] = defaultdict(list)
        self.unanswered: dict[tuple[str, ...], list[Any]] = defaultdict(list)  # examples, by their tags
        self.details: dict[str, list[Any]] = defaultdict(list)  # for metrics that need all rows at once
        self.counted: dict[str, Counted] = {}  # by each metric's full name, once they are computed
        self._sums: dict[tuple[str, str], tuple[Any, int]] = {}  # by tag and name; they stay on the device

    def add_sums(self, tags: Sequence[str], sums: Mapping[str, Any], count: int) -> None:
        for tag, (name, value) in product(tags, sums.items()):
            total, earlier = self._sums.get((tag, name), (0.0, 0))
            self._sums[tag, name] = total + torch.as_tensor(value).float(), earlier + count

    def add_answers(self, tags: Sequence[str], answers: Sequence[Answer], details: Any = None) -> None:
        for tag in tags:
            self.answers[tag] += map(as_scored, answers)
            self.details[tag].append(details)

    def answer_the_rest(self, answer: Callable[[list[Any]], list[Answer]]) -> None:
        """A step of decoding costs much the same for few rows or many. All ranks call this together, as FSDP needs."""
        for tags, examples in self.unanswered.items():
            places = sorted(range(len(examples)), key=lambda i: len(examples[i].tokens))
            answers: dict[int, Answer] = {}
            for start in progress.shown(range(0, ranks.largest(len(places)), ROWS_AT_ONCE), "Answering", "batches"):
                some = places[start : start + ROWS_AT_ONCE]
                answers.update(zip(some, answer([examples[i] for i in some]), strict=True))
            self.add_answers(tags, [answers[i] for i in range(len(examples))])
        self.unanswered.clear()

    def compute(self, derive_metrics: Callable[[dict[str, float]], dict[str, float]]) -> dict[str, float]:
        """By their full names. All ranks call this together, and get the same values however they shared the rows."""
        shares = ranks.gather({key: (float(total), count) for key, (total, count) in self._sums.items()})
        means: dict[str, dict[str, float]] = defaultdict(dict)
        for tag, name in dict.fromkeys(key for share in shares for key in share):
            totals, counts = zip(*(share.get((tag, name), (0.0, 0)) for share in shares), strict=True)
            if sum(counts):
                means[tag][name] = sum(totals) / sum(counts)
        found = {
            tag.replace("{}", name, 1): value for tag in means for name, value in derive_metrics(means[tag]).items()
        }
        return found | self._score_answers() | found

    def _score_answers(self) -> dict[str, float]:
        for tag, answers in over_ranks(self.answers).items() if self.names is None or self.names else ():
            answers.sort(key=lambda answer: (answer.file, answer.line, answer.question, answer.prompt))
            expected = [answer.expected for answer in answers if answer.expected is not None]
            for name in self.names or [name for name in defaults.metrics_for(expected) if name != "accuracy"]:
                counted = Counted.of(metrics.named("accuracy" if name == ANSWER_ACCURACY else name), answers)
                if counted.rows:
                    self.counted[tag.replace("{}", name, 1)] = counted
        return {tag: counted.value() for tag, counted in self.counted.items()}


def as_scored(answer: Answer) -> Answer:
    expected = answer.expected and without_reasoning(answer.expected)
    return replace(answer, expected=expected, generated=without_reasoning(answer.generated))


def over_ranks(by_tag: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    shares = ranks.gather(dict(by_tag))
    tags = dict.fromkeys(tag for share in shares for tag in share)
    return {tag: [item for share in shares for item in share.get(tag, ())] for tag in tags}
