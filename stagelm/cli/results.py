"""What `validate` and `test` print."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from stagelm.errors import StagelmError, counted, printable
from stagelm.evaluation.collected import Collected


class _Metric(NamedTuple):
    mode: Literal["min", "max"] | None  # which end is the better
    is_share: bool = False
    meaning: str = ""


# By a pattern for the name; \1 in a meaning is its group.
_METRICS = {
    "loss|perplexity|nll|teacher_loss": _Metric("min"),
    "reward_accuracy": _Metric(
        "max", True, "the share of rows whose chosen answer has gained more than the rejected one"
    ),
    "reward_margin|log_prob_chosen": _Metric("max"),
    "reward": _Metric("max"),
    "accuracy": _Metric("max", True),
    "exact_match": _Metric("max", True, "the share of generated answers that equal the expected one"),
    "answer_accuracy": _Metric("max", True, "the share of generated answers that name the right class"),
    "final_number": _Metric("max", True, "the share of generated answers that end on the expected number"),
    "json": _Metric("max", True, "the share of generated answers that are valid JSON"),
    "field_f1": _Metric("max", False, "the F1 score of the fields of generated objects"),
    "macro_f1": _Metric("max", False, "the mean of the classes' F1 scores"),
    "chrf": _Metric("max", False, "the overlap of generated and expected character n-grams, from 0 to 1"),
    "brier": _Metric("min", False, "the squared error of the probabilities, from 0 (best) to 2"),
    "calibration_error": _Metric("min", False, "the mean gap between confidence and accuracy"),
    r"coverage_at_(\d+)": _Metric(
        "max", True, r"the share of rows that can be answered, surest first, with at most \1% wrong"
    ),
    r"accuracy_(\d+)": _Metric("max", True, r"how often the draft's guess at step \1 is the target's token"),
    "in_vocabulary": _Metric("max", True, "how often the draft's vocabulary holds the target's token"),
}
_SHOWN_ANSWERS = 5
_PAIR_ACCURACY = "the share of pairs whose chosen answer is the likelier one"
_TOKEN_ACCURACY = "the share of tokens that are predicted right, each given the true tokens before it"


def _metric(tag: str) -> _Metric:
    """A tag is `valid/NAME`, or `valid/NAME/FILE`, or anything that a module logged."""
    name = tag.split("/")[1] if "/" in tag else tag
    for pattern, metric in _METRICS.items():
        match = re.fullmatch(pattern, name)
        if match:
            return metric._replace(meaning=match.expand(metric.meaning))
    return _Metric(None)


def mode_of(tag: str) -> Literal["min", "max"]:
    mode = _metric(tag).mode
    if mode is None:
        raise StagelmError(f"Is a lower or a higher {tag} better? Set best_checkpoint.mode to min or max.")
    return mode


def print_results(results: Sequence[Mapping[str, float]], answers: Collected) -> None:
    """`results` are Lightning's, one for each loader. A name that is not plain gets its meaning on the next line."""
    if not results:
        raise StagelmError("There is no data to evaluate on. Set data.valid.")
    for answer in [own for own in answers.by_tag.get("test/{}", ()) if own.prompt][:_SHOWN_ANSWERS]:
        expected = (
            "" if answer.exact or answer.expected is None else f"   (expected: {printable(answer.expected, 200)})"
        )
        print(f"{printable(answer.prompt[-200:])}  ->  {printable(answer.generated, 200)}{expected}")
    metrics = {tag: value for own in results for tag, value in own.items()}
    for tag, value in metrics.items():
        metric = _metric(tag)
        shown = "{:.2%}".format if metric.is_share else "{:.4f}".format
        print(f"{tag}: {shown(value)}")
        is_by_token = tag.endswith("/accuracy") and tag.replace("accuracy", "perplexity") in metrics
        is_of_pairs = tag.endswith("/accuracy") and tag.replace("accuracy", "reward_accuracy") in metrics
        meaning = _TOKEN_ACCURACY if is_by_token else _PAIR_ACCURACY if is_of_pairs else metric.meaning
        if meaning and tag.count("/") == 1:
            print(f"  {meaning}")
        score = answers.counted[tag].score() if tag in answers.counted else None
        if score and score.low is not None:
            print(f"  95% interval: {shown(score.low)} to {shown(score.high)}, from {counted(score.rows, 'row')}")
    sys.stdout.flush()
