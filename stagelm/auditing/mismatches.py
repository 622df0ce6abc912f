"""Answers that do not fit their prompts.

A few signs of a fit are taken for each row, and for prompts with other rows' answers. A logistic regression learns to
tell the two apart, while it allows for mismatches among the rows. Where nothing tells them apart, nothing is found.
"""

import math
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional

from stagelm.auditing.findings import Finding
from stagelm.auditing.regression import LeaveOneOut, blocks, wording
from stagelm.auditing.rows import AuditedRow

_WORD = re.compile(r"[\u0e00-\u109f\u3040-\u9fff]|[^\W_]+")
_FEWEST_ROWS, _DRAWS, _ROUNDS = 30, 3, 10
_USUAL_SHARE, _PRIOR_ROWS = 0.01, 100
_SUSPECTED = 0.1  # the share of mismatches that a fit allows for at the least, or a few would teach it their own excuse
_LISTED = 0.3  # the chance from which a row is named


def check(
    rows: Sequence[AuditedRow], prompts: Sequence[str], answers: Sequence[str], asking: Tensor, answering: Tensor
) -> Iterator[Finding]:
    """`asking` and `answering` are the vectors of the prompts and of the answers."""
    for block in blocks(len(rows)) if len(rows) >= _FEWEST_ROWS else ():
        own = [answers[i] for i in block]
        pairs = [(i, i) for i in range(len(own))]
        draw = random.Random(0)
        drawn = ((i, draw.randrange(len(own))) for i in range(len(own)) for _ in range(_DRAWS))
        pairs += [(i, j) for i, j in drawn if own[i] != own[j]]
        if len(pairs) < len(own) + _FEWEST_ROWS:
            continue
        signs = _signs([prompts[i] for i in block], own, asking[block], answering[block], pairs)
        for i, chance in zip(block.tolist(), _chances(signs, len(own)), strict=True):
            if chance > _LISTED:
                reason = "Its answer has as little to do with its prompt as that of another row would."
                yield Finding.of(rows[i], "mismatch", chance, reason, "remove")


def _signs(
    prompts: list[str], answers: list[str], asking: Tensor, answering: Tensor, pairs: list[tuple[int, int]]
) -> np.ndarray:
    """[pairs, 4]: how alike they are in meaning and in wording, how expected the answer is, and what it copies."""
    left, right = (list(side) for side in zip(*pairs, strict=True))
    asked, answered = (functional.normalize(side - side.mean(0)) for side in (asking, answering))
    expected = functional.normalize(LeaveOneOut(prompts, asking).predict(answered))
    words = wording([*prompts, *answers])
    shared = np.asarray(words[left].multiply(words[len(prompts) :][right]).sum(1))[:, 0]
    cosines = [(side[left] * answered[right]).sum(1).numpy() for side in (asked, expected)]
    return np.stack([*cosines, np.sqrt(shared), np.arcsinh(list(_copying(prompts, answers, pairs)))], 1)


def _copying(prompts: list[str], answers: list[str], pairs: list[tuple[int, int]]) -> Iterator[float]:
    """The log of how much likelier in a true pair it is that just these words of the answer stand in the prompt."""
    asked, answered = ([set(_WORD.findall(text.casefold())) for text in side] for side in (prompts, answers))
    in_prompts, in_answers = (Counter(word for words in side for word in words) for side in (asked, answered))
    copied = Counter(word for one, other in zip(asked, answered, strict=True) for word in one & other)
    rare = [word for word, count in in_answers.items() if count == 1]
    usual = (sum(copied[word] for word in rare) + 1) / (len(rare) + 2)
    for i, j in pairs:
        total = 0.0
        for word in sorted(answered[j]):
            by_chance = (in_prompts[word] + 0.5) / (len(prompts) + 1)
            in_truth = (copied[word] - (word in asked[j]) + max(usual, by_chance)) / in_answers[word]
            in_truth = min(max(in_truth, by_chance), max(0.95, by_chance))
            total += math.log(in_truth / by_chance if word in asked[i] else (1 - in_truth) / (1 - by_chance))
        yield total


def _chances(signs: np.ndarray, rows: int) -> list[float]:
    """That each of the first pairs is no better than the others, which are drawn at random."""
    signs = (signs - signs.mean(0)) / (signs.std(0) + 1e-9)
    is_drawn, trust, share = np.arange(len(signs)) >= rows, np.ones(rows), _USUAL_SHARE
    for _ in range(_ROUNDS):
        weights = np.append(trust, np.full(len(signs) - rows, trust.sum() / (len(signs) - rows)))
        evidence = LogisticRegression(C=10).fit(signs, is_drawn, weights).decision_function(signs[:rows])
        chances, trust = expit(evidence + logit(share)), expit(-evidence - logit(max(share, _SUSPECTED)))
        share = (chances.sum() + _USUAL_SHARE * _PRIOR_ROWS) / (rows + _PRIOR_ROWS)
    return chances.tolist()
