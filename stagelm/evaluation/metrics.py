"""Metrics of answers. Each is a function of counts that add up over the rows, so that rows can be resampled quickly.

That is also why chrF and F1 are counted here: torchmetrics gives their values, but not each row's counts.
"""

import inspect
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagelm.errors import BadRowError, StagelmError, did_you_mean, printable
from stagelm.evaluation import embedded_json
from stagelm.generation.answers import Answer
from stagelm.rollouts import rewards
from stagelm.rollouts.sample import Sample, Status, as_reward
from stagelm.user_code import import_object

Array = NDArray[np.float64]
# For each class, order of n-grams or the like. It is empty where a metric does not apply.
Counts = Mapping[Hashable, tuple[float, ...]]

_CHRF_ORDERS, _CHRF_BETA = 6, 2
_WORD = re.compile(r"[^\W\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]{1,20}|\S")  # in scripts without spaces, a character


@dataclass(frozen=True)
class Metric:
    name: str
    count_one: Callable[[Answer], Counts]  # against one reference
    combine: Callable[[Array], Array]  # from the sums, [..., classes, counts], to the value, [...]

    def count(self, answer: Answer) -> Counts:
        """Against the reference that scores best."""
        counts = [found for found in map(self.count_one, answer.by_reference()) if found] or [{}]
        return max(counts, key=self.of_counts) if len(counts) > 1 else counts[0]

    def of_counts(self, counts: Counts) -> float:
        """The value of one row."""
        return float(self.combine(np.array(list(counts.values()), float)))


def _share(part: Array, whole: Array) -> Array:
    return np.divide(part, whole, out=np.zeros_like(part), where=whole > 0)


def ratio(sums: Array) -> Array:
    return _share(sums[..., 0, 0], sums[..., 0, 1])


def _f1(sums: Array) -> Array:
    """The mean over the classes that occur. The counts are of those right, given and expected."""
    occurring = sums[..., 1] + sums[..., 2]
    return _share(_share(2 * sums[..., 0], occurring).sum(-1), (occurring > 0).sum(-1))


def _chrf(sums: Array) -> Array:
    """As sacreBLEU: precision and recall are averaged over the orders that both sides have."""
    is_used = (sums[..., 1] > 0) & (sums[..., 2] > 0)
    precision, recall = (_share(_share(sums[..., 0], sums[..., side]).sum(-1), is_used.sum(-1)) for side in (1, 2))
    return _share((1 + _CHRF_BETA**2) * precision * recall, _CHRF_BETA**2 * precision + recall)


def _overlap(given: Counter[Any], expected: Counter[Any]) -> tuple[float, ...]:
    return (given & expected).total(), given.total(), expected.total()


def _ngrams(answer: Answer) -> Counts:
    if answer.expected is None:
        return {}
    texts = ["".join(text.split()) for text in (answer.generated, answer.expected)]
    counts: dict[Hashable, tuple[float, ...]] = {}
    for n in range(1, _CHRF_ORDERS + 1):
        given, expected = (Counter(text[i : i + n] for i in range(len(text) - n + 1)) for text in texts)
        counts[n] = _overlap(given if expected else Counter(), expected)
    return counts


def _repeats(answer: Answer) -> Counts:
    """The 4-grams that an answer has had before (seq-rep-4; Welleck et al., 2020)."""
    if answer.expected is None:
        return {}
    words = _WORD.findall(answer.generated)
    grams = list(zip(words, words[1:], words[2:], words[3:], strict=False))
    return {None: (len(grams) - len(set(grams)), max(len(grams), 1))}


def _classes(answer: Answer) -> Counts:
    """Of a yes-or-no question, only yes is a class."""
    if answer.expected is None:
        return {}
    given, expected = (unicodedata.normalize("NFC", text.strip()) for text in (answer.generated, answer.expected))
    labels = {given, expected} - ({"false"} if answer.question else set())
    counts: Counts = {
        (answer.question, label): (given == expected, label == given, label == expected) for label in sorted(labels)
    }
    return counts or {None: (0, 0, 0)}


def _fields(value: Any) -> Iterator[tuple[Any, ...]]:
    """Each value with the keys that lead to it. The order of a list does not count."""
    waiting: list[tuple[tuple[str | None, ...], Any]] = [] if value is None else [((), value)]
    while waiting:
        path, node = waiting.pop()
        if isinstance(node, dict) and node:
            waiting += [((*path, key), item) for key, item in node.items()]
        elif isinstance(node, list) and node:
            waiting += [((*path, None), item) for item in node]
        else:
            yield path, node if type(node) in (int, float) else json.dumps(node)


def _field_counts(answer: Answer) -> Counts:
    expected = embedded_json.find(answer.expected or "")
    if expected is None:
        return {}
    return {None: _overlap(Counter(_fields(embedded_json.find(answer.generated))), Counter(_fields(expected)))}


def _as_sample(answer: Answer) -> Sample:
    status = Status.COMPLETED if answer.has_ended else Status.TRUNCATED
    texts: dict[str, Any] = {"prompt": answer.prompt, "response": answer.generated, "label": answer.expected}
    return Sample(**texts, status=status, metadata=dict(answer.metadata))


def _mean_of(name: str, value: Callable[[Answer], float | None]) -> Metric:
    def count(answer: Answer) -> Counts:
        score = value(answer)
        return {} if score is None else {None: (score, 1)}

    return Metric(name, count, ratio)


def _exact(answer: Answer) -> bool | None:
    return None if answer.expected is None else answer.exact


def _accuracy(answer: Answer) -> bool | None:
    return answer.preferred == "chosen" if answer.preferred else _exact(answer)


def _loss(answer: Answer) -> Counts:
    """Of the reference whose tokens are the likeliest."""
    losses = [pair for pair in ((answer.loss, answer.labels), *answer.reference_losses) if pair[1]]
    return {None: min(losses, key=lambda pair: pair[0] / pair[1])} if losses else {}


def _final_number(answer: Answer) -> bool | None:
    try:
        return rewards.final_number(_as_sample(answer))
    except BadRowError:  # no number is expected
        return None


BUILT_IN = {
    metric.name: metric
    for metric in (
        Metric("loss", _loss, ratio),
        _mean_of("exact_match", _exact),
        Metric("chrf", _ngrams, _chrf),
        Metric("repetition", _repeats, ratio),
        _mean_of("final_number", _final_number),
        _mean_of("json", lambda answer: rewards.valid_json(_as_sample(answer))),
        Metric("field_f1", _field_counts, _f1),
        _mean_of("accuracy", _accuracy),
        Metric("macro_f1", _classes, _f1),
        _mean_of("out_of_scope_caught", lambda answer: answer.is_flagged if answer.is_out_of_scope else None),
        _mean_of("false_alarms", lambda answer: None if answer.is_out_of_scope else answer.is_flagged),
        _mean_of("reward_accuracy", lambda answer: None if answer.reward is None else answer.reward > 0),
    )
}


def of_sums(name: str) -> Metric:
    """One that the module has measured itself."""
    return Metric(name, lambda answer: {None: answer.sums[name]} if name in answer.sums else {}, ratio)


def named(name: str) -> Metric:
    """A function of the user's takes a `Sample`, as a reward does; or the response and the expected answer."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    choices = f"{', '.join(BUILT_IN)}, or your own as module:function"
    if ":" not in name:
        raise StagelmError(
            f"There is no metric {printable(name, 60)}; it can be {choices}.{did_you_mean(name, BUILT_IN)}"
        )
    function = import_object(name, "The metric", choices)
    takes_texts = sum(p.default is p.empty for p in inspect.signature(function).parameters.values()) == 2

    def value(answer: Answer) -> float:
        try:
            return as_reward(
                function(*(answer.generated, answer.expected) if takes_texts else [_as_sample(answer)]), None
            )
        except Exception as error:
            place = printable(f"{answer.file}:{answer.line}")
            raise StagelmError(f"The metric {name} failed on {place}: {printable(repr(error), 300)}") from error

    return _mean_of(name, value)
