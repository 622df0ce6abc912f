"""What Label Studio and Prodigy export, as plain rows of a text and its labels."""

from collections import Counter, defaultdict
from typing import Any

from stagelm.errors import BadRowError
from stagelm.reading.json_values import Fields, lowered
from stagelm.reading.rows import UnwantedRowError


def as_plain_row(fields: Fields) -> Fields:
    """Any other row stays as it is."""
    try:
        if isinstance(fields.get("data"), dict) and isinstance(_annotations(fields), list):
            return _from_label_studio(fields)
        return _from_prodigy(fields) if "_task_hash" in fields and "answer" in fields else fields
    except (LookupError, TypeError, AttributeError) as error:
        raise BadRowError("it looks like a labelling tool's export, but its annotations are of another form") from error


def _annotations(fields: Fields) -> Any:
    return fields.get("annotations", fields.get("completions"))


def _from_label_studio(task: Fields) -> Fields:
    """Each of its questions is a column. Where annotators disagree, each choice is weighted by its share of them."""
    votes = defaultdict[str, list[list[str]]](list)
    for annotation in (annotation for annotation in _annotations(task) if not annotation.get("was_cancelled")):
        for result in annotation["result"]:
            value = result["value"]
            if "start" not in value and value.keys() & {"choices", "taxonomy", "rating"}:
                chosen = value.get("choices") or ["/".join(path) for path in value.get("taxonomy", ())]
                votes[result["from_name"].lower()].append(chosen or [str(value["rating"])])
    data = lowered(task["data"], '"data"')
    if not votes:
        return data | {"label": None}
    labels = {name: _agreed(given) for name, given in votes.items()}
    return data | labels if len(labels) > 1 else data | labels | {"label": next(iter(labels.values()))}


def _agreed(given: list[list[str]]) -> Any:
    counts = Counter(choice for choices in given for choice in choices)
    if min(counts.values()) < len(given):
        return {choice: count / len(given) for choice, count in counts.items()}
    return list(counts) if len(counts) > 1 else next(iter(counts))


def _from_prodigy(task: Fields) -> Fields:
    """It asks for a choice, or whether one label applies."""
    if task["answer"] == "ignore" or (task["answer"] == "reject" and "accept" in task):
        raise UnwantedRowError("its annotator passed it over")
    label = task["accept"] if "accept" in task else task.get("label", "accepted")
    return {"text": task.get("text"), "label": label if task["answer"] == "accept" else f"not {label}"}
