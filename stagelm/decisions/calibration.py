"""How honest a model's probabilities are, and the temperature that makes them most so."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import brentq
from torch import Tensor
from torch.nn import functional

from stagelm.decisions.readout import cross_entropy

_BINS = 15
_LOWEST, _HIGHEST = 0.25, 20.0  # on validation data without a mistake, the likelihood alone would go on to 0
FEWEST_ROWS, _ENOUGH_ROWS = 30, 200
_EVIDENCE = 1.92  # nats; between those numbers of rows, a likelihood-ratio test at 5% decides


@dataclass(frozen=True)
class Scored:
    """The questions of one batch."""

    scores: Tensor  # [questions, options], padded with -inf
    targets: Tensor  # [questions, options]; it may be sparse
    labels: Tensor  # [questions]
    states: Tensor | None = None  # [examples, size], from which the scores came

    def outcomes(self, temperature: float) -> NDArray[np.float64]:
        """[questions, 5]: the loss (against soft targets), NLL, Brier score, confidence, and whether it is right."""
        scores, truth = self.scores.double() / temperature, functional.one_hot(self.labels, self.scores.shape[1])
        probabilities = scores.softmax(-1)
        confidence, chosen = probabilities.max(-1)
        losses = cross_entropy(scores, self.targets.to_dense()), cross_entropy(scores, truth)
        return torch.stack(
            [*losses, (probabilities - truth).square().sum(-1), confidence, chosen == self.labels], 1
        ).numpy()

    def slope(self, temperature: float) -> float:
        """Of the loss, by the inverse temperature."""
        scores = self.scores.double()
        return float(
            (((scores / temperature).softmax(-1) - self.targets.to_dense()) * scores.nan_to_num(neginf=0)).sum()
        )


def metrics_of(outcomes: NDArray[np.float64]) -> dict[str, float]:
    loss, nll, brier, confidence, right = outcomes.T
    counts, confidences, accuracies = confidence_bins(confidence, right > 0)
    return {
        "loss": float(loss.mean()),
        "accuracy": float(right.mean()),
        "nll": float(nll.mean()),
        "brier": float(brier.mean()),
        "calibration_error": float((counts * abs(confidences - accuracies)).sum() / counts.sum()),
        **{f"coverage_at_{percent}": _coverage(confidence, right > 0, percent / 100) for percent in (1, 5)},
    }


@dataclass(frozen=True)
class Validation:
    """It is gone through batch by batch, so that no more than its scores is ever held."""

    batches: Sequence[Scored]

    def outcomes(self, temperature: float) -> NDArray[np.float64]:
        return np.concatenate([batch.outcomes(temperature) for batch in self.batches])

    def best_temperature(self) -> float:
        """The loss is convex in the inverse temperature, so its derivative has one root."""
        return _root(lambda temperature: sum(batch.slope(temperature) for batch in self.batches))

    def refitted(self, earlier: float, rows: int) -> float | None:
        """The best temperature, or None if that many rows cannot show it to be better than the earlier one."""
        best = self.best_temperature()
        if self._expected_mistakes(best) < 1:  # then the rows do not tell how rare a mistake is
            best = max(best, min(earlier, _root(lambda temperature: 1 - self._expected_mistakes(temperature))))
        before, after = (self.outcomes(temperature)[:, 0].sum() for temperature in (earlier, best))
        return best if rows >= _ENOUGH_ROWS or (rows >= FEWEST_ROWS and before - after > _EVIDENCE) else None

    def _expected_mistakes(self, temperature: float) -> float:
        return float((1 - self._verdicts(temperature)[0]).sum())

    def _verdicts(self, temperature: float) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        *_, confidence, right = self.outcomes(temperature).T
        return confidence, right > 0

    def reliability_diagram(self, temperature: float) -> NDArray[np.uint8]:
        """[height, width, 3]: accuracy against confidence, with the number of answers over each bar."""
        from PIL import Image, ImageDraw  # it comes with TensorBoard

        side, margin = 450, 45
        image = Image.new("RGB", (side + 2 * margin,) * 2, "white")
        draw = ImageDraw.Draw(image)

        def at(x: float, y: float) -> tuple[float, float]:
            return margin + x * side, margin + (1 - y) * side

        bins = confidence_bins(*self._verdicts(temperature))
        for i, (count, confidence, accuracy) in enumerate(zip(*bins, strict=True)):
            if count:
                draw.rectangle([at(i / _BINS, accuracy), at((i + 1) / _BINS, 0)], "#7aa6d6", "white")
                draw.line([at(i / _BINS, confidence), at((i + 1) / _BINS, confidence)], "#c0392b", 2)
                draw.text(at((i + 0.5) / _BINS, max(accuracy, confidence) + 0.01), f"{count:.0f}", "black", anchor="ms")
        draw.line([at(0, 1), at(0, 0), at(1, 0)], "black")
        draw.line([at(0, 0), at(1, 1)], "gray")
        for tick in np.linspace(0, 1, 6):
            draw.text(at(tick, -0.015), f"{tick:.1f}", "black", anchor="mt")
            draw.text(at(-0.015, tick), f"{tick:.1f}", "black", anchor="rm")
        draw.text(at(0.5, -0.06), "confidence", "black", anchor="mt")
        draw.text(at(0, 1.06), "bars: accuracy    red: mean confidence    numbers: answers", "black", anchor="ls")
        return np.array(image)


def _root(falling: Callable[[float], float]) -> float:
    """The temperature at which a falling function reaches 0, or else the limit that is nearest to it."""
    if not falling(_LOWEST) > 0:  # or NaN
        return _LOWEST
    return _HIGHEST if falling(_HIGHEST) > 0 else brentq(falling, _LOWEST, _HIGHEST)


def confidence_bins(confidence: NDArray[np.float64], correct: NDArray[np.bool_]) -> tuple[np.ndarray, ...]:
    """For equal ranges of confidence: the number of answers, their mean confidence, and their accuracy."""
    bins = np.minimum((np.nan_to_num(confidence) * _BINS).astype(int), _BINS - 1)
    counts, *sums = (np.bincount(bins, weights, _BINS) for weights in (np.ones(len(bins)), confidence, correct))
    return counts, *(total / np.maximum(counts, 1) for total in sums)


def accuracy_by_threshold(confidence: NDArray[np.float64], correct: NDArray[np.bool_]) -> tuple[np.ndarray, ...]:
    """For each confidence, from the highest down: itself, the answers that reach it, and the wrong ones of those."""
    order = np.argsort(-confidence)
    answered, wrong = np.arange(1, len(order) + 1), np.cumsum(~correct[order])
    is_cut = np.append(np.diff(confidence[order]) < 0, True)  # a threshold cannot part equal confidences
    return confidence[order][is_cut], answered[is_cut], wrong[is_cut]


def _coverage(confidence: NDArray[np.float64], correct: NDArray[np.bool_], error: float) -> float:
    """The largest share of answers that a threshold on confidence lets through with at most this error."""
    _, answered, wrong = accuracy_by_threshold(confidence, correct)
    return float(answered[wrong <= error * answered].max(initial=0) / len(confidence))
