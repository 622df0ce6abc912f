"""The answers of one validation or test, from all ranks."""

from collections import defaultdict
from collections.abc import Sequence

from stagelm import ranks
from stagelm.evaluation import metrics
from stagelm.evaluation.scores import Counted
from stagelm.generation.answers import Answer

ANSWER_ACCURACY = "answer_accuracy"  # among a language model's curves, `accuracy` is by token


class Collected:
    """In a tag, {} stands for a metric's name."""

    def __init__(self, names: Sequence[str] | None = ()) -> None:
        self.names = names  # of the metrics to compute; None for those that suit the answers
        self.by_tag: dict[str, list[Answer]] = defaultdict(list)
        self.counted: dict[str, Counted] = {}  # by each metric's full name, once they are computed

    def add(self, tags: Sequence[str], answers: Sequence[Answer]) -> None:
        for tag in tags:
            self.by_tag[tag] += answers

    def compute(self) -> dict[str, float]:
        """All ranks call this together, and get the same values however the rows were shared among them."""
        if self.names is not None and not self.names:
            return {}
        shares = ranks.gather(dict(self.by_tag))
        for tag in dict.fromkeys(tag for share in shares for tag in share):
            answers = [answer for share in shares for answer in share.get(tag, ())]
            answers.sort(key=lambda answer: (answer.file, answer.line, answer.question, answer.prompt))
            expected = [answer.expected for answer in answers if answer.expected is not None]
            for name in self.names or [own for own in metrics.defaults_for(expected) if own != "accuracy"]:
                counted = Counted.of(metrics.named("accuracy" if name == ANSWER_ACCURACY else name), answers)
                if counted.rows:
                    self.counted[tag.replace("{}", name, 1)] = counted
        return {tag: counted.value() for tag, counted in self.counted.items()}
