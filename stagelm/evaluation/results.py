"""What a validation or a test comes to, and what each metric that is logged means."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, Self

from stagelm.errors import StagelmError, counted, printable
from stagelm.evaluation.collected import Collected
from stagelm.evaluation.scores import Score
from stagelm.generation.answers import Answer


class _Metric(NamedTuple):
    mode: Literal["min", "max"] | None  # which end is the better
    is_share: bool = False
    meaning: str = ""


# By a pattern for the name; \1 in a meaning is its group.
_METRICS = {
    "loss|perplexity|nll|teacher_loss": _Metric("min"),
    "chosen_loss": _Metric("min", False, "the mean loss on the tokens of the chosen answers"),
    "reward_accuracy": _Metric("max", True, "the share of rows whose chosen answer has gained more than the other"),
    "reward|reward_margin|log_prob_chosen": _Metric("max"),
    "accuracy": _Metric("max", True),
    "exact_match": _Metric("max", True, "the share of generated answers that equal the expected one"),
    "answer_accuracy": _Metric("max", True, "the share of generated answers that name the right class"),
    "final_number": _Metric("max", True, "the share of generated answers that end on the expected number"),
    "json": _Metric("max", True, "the share of generated answers that are valid JSON"),
    "field_f1": _Metric("max", False, "the F1 score of the fields of generated objects"),
    "macro_f1": _Metric("max", False, "the mean of the classes' F1 scores"),
    "chrf": _Metric("max", False, "the overlap of generated and expected character n-grams, from 0 to 1"),
    "repetition": _Metric("min", True, "the share of a generated answer's runs of four words that it has had before"),
    "out_of_scope_caught": _Metric("max", True, "the share of the rows that are out of scope which it flags"),
    "false_alarms": _Metric("min", True, "the share of the other rows which it flags as out of scope"),
    "brier": _Metric("min", False, "the squared error of the probabilities, from 0 (best) to 2"),
    "calibration_error": _Metric("min", False, "the mean gap between confidence and accuracy"),
    r"coverage_at_(\d+)": _Metric(
        "max", True, r"the share of rows that can be answered, surest first, with at most \1% wrong"
    ),
    r"accuracy_(\d+)": _Metric("max", True, r"how often the draft's guess at step \1 is the target's token"),
    "in_vocabulary": _Metric("max", True, "how often the draft's vocabulary holds the target's token"),
}
_SHOWN_ANSWERS = 5
_ACCURACIES = {  # what `accuracy` means, by the metric that is logged beside it
    "perplexity": "the share of tokens that are predicted right, each given the true tokens before it",
    "reward_accuracy": "the share of pairs whose chosen answer is the likelier one",
}


def _metric(tag: str) -> _Metric:
    """A tag is `valid/NAME`, or `valid/NAME/FILE`, or anything that a module logged."""
    name = tag.split("/")[1] if "/" in tag else tag
    for pattern, metric in _METRICS.items():
        match = re.fullmatch(pattern, name)
        if match:
            return metric._replace(meaning=match.expand(metric.meaning))
    return _Metric(None)


def is_higher_better(name: str) -> bool:
    return _metric(name).mode != "min"


def is_share(name: str) -> bool:
    return _metric(name).is_share


def as_decimal(value: float, places: int = 4) -> str:
    """With more places where those would leave fewer than two digits."""
    return f"{value:.2g}" if 0 < abs(value) < 10 ** (1 - places) else f"{value:.{places}f}"


def formatted(name: str, value: float) -> str:
    return f"{as_decimal(100 * value, 2)}%" if is_share(name) else as_decimal(value)


def mode_of(tag: str) -> Literal["min", "max"]:
    mode = _metric(tag).mode
    if mode is None:
        raise StagelmError(f"Is a lower or a higher {tag} better? Set best_checkpoint.mode to min or max.")
    return mode


@dataclass(frozen=True)
class Scores:
    """The metrics of a test or a validation. As text, each with an unusual name has its meaning beside it.

    Attributes:
        metrics: By their tags, such as `test/exact_match`.
        intervals: For the metrics of answers: each with its 95% interval, and its number of rows.
        answers: Of a test: what the model made of each row. With several ranks, those of this one.
        in_training_data: How many of the rows the model or its bases were trained on. None if that is unknown.
    """

    metrics: dict[str, float]
    intervals: dict[str, Score]
    answers: list[Answer]
    in_training_data: int | None = None

    @classmethod
    def of(cls, results: Sequence[Mapping[str, float]], collected: Collected, in_training_data: int | None) -> Self:
        """`results` are Lightning's, one for each loader."""
        if not results:
            raise StagelmError("There is no data to evaluate on. Set data.valid.")
        metrics = {tag: value for result in results for tag, value in result.items()}
        intervals = {tag: rows.score() for tag, rows in collected.counted.items()}
        return cls(metrics, intervals, collected.answers.get("test/{}", []), in_training_data)

    def __str__(self) -> str:
        lines = []
        label = "expected" if "test/exact_match" in self.metrics or "test/chrf" not in self.metrics else "reference"
        for answer in [answer for answer in self.answers if answer.prompt][:_SHOWN_ANSWERS]:
            lines.append(f"{printable(answer.prompt[-200:])}  ->  {printable(answer.generated, 200)}")
            if answer.expected is not None and not answer.exact:
                lines[-1] += f"   ({label}: {printable(answer.expected, 200)})"
        for tag, value in self.metrics.items():
            metric, score = _metric(tag), self.intervals.get(tag)
            shown = partial(formatted, tag)
            lines.append(f"{tag}: {shown(value)}")
            beside = (text for name, text in _ACCURACIES.items() if tag.replace("accuracy", name) in self.metrics)
            meaning = next(beside, "") if tag.endswith("/accuracy") else metric.meaning
            if meaning and tag.count("/") == 1:
                lines.append(f"  {meaning}")
            if score and score.low is not None and score.high is not None:
                lines.append(
                    f"  95% interval: {shown(score.low)} to {shown(score.high)}, from {counted(score.rows, 'row')}"
                )
        seen = "unknown" if self.in_training_data is None else f"{self.in_training_data:,}"
        flatters = ", which flatters these scores" if self.in_training_data else ""
        return "\n".join([*lines, f"Rows that are also in the training data: {seen}{flatters}"])
