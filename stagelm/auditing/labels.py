"""Wrong labels, and classes that cannot be learned.

Each row's class is predicted from the other rows. Expectation maximisation then learns how sure such predictions are,
and how often each class is given each other's label. Bayes' rule gives the chance that a label is wrong.
"""

import logging
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from stagelm.auditing.findings import Finding
from stagelm.auditing.regression import LeaveOneOut, blocks
from stagelm.auditing.rows import AuditedRow

log = logging.getLogger(__name__)

MOST_CLASSES = 2000

_FEWEST_ROWS, _FEWEST_OF_A_CLASS = 20, 5
_USUAL_NOISE, _PRIOR_ROWS = 0.02, 50  # what is assumed of each class before its rows are seen
_ROUNDS = 8
_ALIKE, _FEWEST_ALIKE = 0.35, 10  # the share of two classes' rows that are taken for the other's; and rows of each


def true_classes(signs: Tensor, given: Tensor) -> Tensor:
    """[rows, classes]: the chance that each is the true one, from [rows, classes, kinds of evidence] and the labels."""
    classes, labels = signs.shape[1], functional.one_hot(given, signs.shape[1]).float()
    weights, noise, seen = torch.ones(signs.shape[2], requires_grad=True), _USUAL_NOISE, torch.zeros(classes, classes)
    for _ in range(_ROUNDS):
        assumed = torch.full_like(seen, noise / (classes - 1)).fill_diagonal_(1 - noise)
        likelihood = ((seen + _PRIOR_ROWS * assumed) / (seen.sum(1, keepdim=True) + _PRIOR_ROWS)).T[given].log()
        _fit(weights, signs, likelihood)
        posterior = (signs @ weights.detach() + likelihood).softmax(1)
        seen = posterior.T @ labels
        noise = float((len(given) - seen.trace() + _PRIOR_ROWS * _USUAL_NOISE) / (len(given) + _PRIOR_ROWS))
    return posterior


@torch.enable_grad()
def _fit(weights: Tensor, signs: Tensor, likelihood: Tensor) -> None:
    optimizer = torch.optim.LBFGS([weights], max_iter=5, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = weights.square().sum() / 8 - ((signs @ weights).log_softmax(1) + likelihood).logsumexp(1).sum()
        (total / len(signs)).backward()
        return total.detach() / len(signs)

    optimizer.step(loss)


def _signs(predicted: Tensor) -> Tensor:
    """The regression's outputs are roughly probabilities."""
    return torch.stack([3 * predicted, (predicted.clamp(min=0) + 0.02).log() / 3], -1)


def _judge(model: LeaveOneOut, text_of: Tensor, labels: Tensor, multi_label: bool) -> tuple[Tensor, Tensor]:
    """[rows, classes]: predictions, and the chances. Rows of one text are left out together."""
    weights = torch.ones(len(labels))
    for _ in range(2):  # in the second round, the rows that seem wrong mislead no others
        totals = torch.zeros(int(text_of.max()) + 1).index_add_(0, text_of, weights)
        targets = torch.zeros(len(totals), labels.shape[1]).index_add_(0, text_of, labels * weights[:, None])
        predicted = model.predict(targets / totals[:, None], totals.clamp(max=1))[text_of]
        if multi_label:
            signs = _signs(torch.stack([1 - predicted, predicted], -1).flatten(0, 1))
            signs = torch.cat([signs, torch.arange(2.0).expand(len(signs), 2)[..., None]], -1)
            chances = true_classes(signs, labels.flatten().long())[:, 1].view_as(labels)
        else:
            chances = true_classes(_signs(predicted), labels.argmax(1))
        weights = (1 - (chances - labels).abs().amax(1)).clamp(min=1e-3)
    return predicted, chances


def check(
    rows: Sequence[AuditedRow], texts: Sequence[str], vectors: Tensor, groups: Sequence[int], multi_label: bool
) -> Iterator[Finding]:
    """`groups` has, for each row, the first that has its text. Each question of some records is checked by itself."""
    asked = defaultdict[str, list[int]](list)
    for i, row in enumerate(rows):
        for question in [""] if multi_label else row.labels:
            asked[question].append(i)
    for question, members in asked.items():
        given = {i: [*rows[i].labels] if multi_label else [rows[i].labels[question]] for i in members}
        sizes = Counter(label for _, label in {(groups[i], label) for i in members for label in given[i]})
        if len(sizes) > MOST_CLASSES:
            log.warning(f"Labels are checked for up to {MOST_CLASSES:,} classes, and there are {len(sizes):,}")
        elif len(members) >= _FEWEST_ROWS and len(sizes) > 1:
            table = _Table(rows, given, sizes, multi_label, question if len(asked) > 1 else "")
            yield from table.wrong_labels(texts, vectors, groups)
            yield from table.weak_classes()


class _Table:
    def __init__(
        self,
        rows: Sequence[AuditedRow],
        given: dict[int, list[str]],
        sizes: Counter[str],
        multi_label: bool,
        question: str,
    ) -> None:
        self._rows, self._given, self._sizes, self._multi_label = rows, given, sizes, multi_label
        self._classes, self._about = sorted(sizes), f' for "{question}"' if question else ""
        self._taken_for = Counter[tuple[str, str]]()

    def wrong_labels(self, texts: Sequence[str], vectors: Tensor, groups: Sequence[int]) -> Iterator[Finding]:
        by_text = defaultdict[int, list[int]](list)
        for i in self._given:
            by_text[groups[i]].append(i)
        firsts, places = list(by_text), {label: place for place, label in enumerate(self._classes)}
        for block in ([firsts[i] for i in block.tolist()] for block in blocks(len(firsts))):
            text_of, members = zip(*((n, i) for n, first in enumerate(block) for i in by_text[first]), strict=True)
            labels = torch.zeros(len(members), len(places))
            for row, i in zip(labels, members, strict=True):
                row[[places[label] for label in self._given[i]]] = 1
            model = LeaveOneOut([texts[i] for i in block], vectors[block])
            predicted, chances = _judge(model, torch.tensor(text_of), labels, self._multi_label)
            if not self._multi_label:
                choices = zip(members, predicted.argmax(1).tolist(), strict=True)
                self._taken_for.update((self._given[i][0], self._classes[choice]) for i, choice in choices)
            is_judged = torch.tensor([self._sizes[label] >= _FEWEST_OF_A_CLASS for label in self._classes])
            doubts = ((chances - labels).abs() * is_judged * (1 if self._multi_label else labels)).amax(1)
            for n in (doubts > 0.5).nonzero()[:, 0].tolist():
                likely = (chances[n] > 0.5).where(is_judged, labels[n] > 0).nonzero()[:, 0].tolist()
                likely = likely if self._multi_label else [int((chances[n] - labels[n]).argmax())]
                yield self._finding(members[n], float(doubts[n]), [self._classes[place] for place in likely])

    def _finding(self, i: int, doubt: float, likely: list[str]) -> Finding:
        row, label, suggested = self._rows[i], ", ".join(self._given[i]), ", ".join(likely)
        reason = f'Its label{self._about} is "{label}", but rows like it have "{suggested}".'
        return Finding.of(row, "label", doubt, reason, "relabel", label=label, suggested=suggested)

    def weak_classes(self) -> Iterator[Finding]:
        firsts = {label: self._rows[i] for i in reversed(self._given) for label in self._given[i]}
        counts, taken = Counter(label for labels in self._given.values() for label in labels), self._taken_for
        fewest = min(max(statistics.median_high(self._sizes.values()) / 10, 2), 2 * _FEWEST_OF_A_CLASS)
        for label in (
            label for label in self._classes if self._sizes[label] < fewest and len(counts) < len(self._given) / 2
        ):
            reason = (
                f'The class "{label}"{self._about} has too few different texts to be learned: {self._sizes[label]}.'
            )
            yield Finding.of(firsts[label], "small_class", 0.4, reason, None, label=label)
        for one, other in sorted({tuple(sorted(pair)) for pair in taken if pair[0] != pair[1]}):
            share = (taken[one, other] / counts[one] + taken[other, one] / counts[other]) / 2
            is_mutual = taken[one, other] and taken[other, one]
            if is_mutual and share >= _ALIKE and min(counts[one], counts[other]) >= _FEWEST_ALIKE:
                reason = (
                    f'The classes "{one}" and "{other}"{self._about} can hardly be told apart: {share:.0%} of their '
                    "rows look like the other's. Merge them, or say more clearly where the line is."
                )
                yield Finding.of(firsts[one], "alike_classes", 0.45, reason, None, label=one)
