"""The settings that follow from the base and the data. `benchmarks/suite.py` holds these rules against a grid."""

import math
import re
import statistics
import string
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

_REGULAR_BITS = 2.0  # for a character. JSON of one schema takes about 1, and prose or code about 3.
_MOST_SYMBOLS = 0.12  # of the characters of prose. Code and arithmetic have twice as many.
_FEWEST_SHARED = 0.1  # of the words. A translation shares hardly any with its source.
_WORD = re.compile(r"\w{4,}")
_HEAD_SIZE = 32
_FEW_ROWS = 2000


@dataclass(frozen=True)
class Profile:
    """What the rules know of a stage's training data."""

    rows: int
    tokens: int
    is_regular: bool = False  # its answers keep to a few forms, so that they are slow to be learned by heart
    is_rewording: bool = False  # they are prose in the prompt's words, which a base nearly knows how to write


@dataclass(frozen=True)
class Schedule:
    epochs: int
    lr: float
    batch_size: int


def are_regular(answers: Sequence[str]) -> bool:
    text = "\n".join(answers)
    return 8 * len(zlib.compress(text.encode())) < _REGULAR_BITS * len(text)


def are_rewordings(prompts: Sequence[str], answers: Sequence[str]) -> bool:
    text = "".join(answers)
    if not text or sum(map(text.count, string.digits + string.punctuation)) > _MOST_SYMBOLS * len(text):
        return False
    words = ([set(_WORD.findall(side.lower())) for side in pair] for pair in zip(prompts, answers, strict=True))
    return statistics.fmean(len(a & b) / max(min(len(a), len(b)), 1) for a, b in words) > _FEWEST_SHARED


def for_decoder(data: Profile, hidden_size: int, num_layers: int, lora_scale: float | None) -> Schedule:
    """`lora_scale` is the adapter's, as a multiple of the usual one; None if all weights are trained.

    A step moves a shallow base less, so that gets a higher rate and more epochs.
    """
    batch_size, shallowness = _power_of_two(data.rows / 400, 4, 32), min(max(math.sqrt(24 / num_layers), 1), 2)
    steps, fewest, most = (800, 2, 12) if data.is_regular else (15, 1, 4) if data.is_rewording else (12, 2, 4)
    epochs = _epochs(data, batch_size, steps, round(fewest * shallowness), most)
    return Schedule(epochs, _decoder_lr(hidden_size, lora_scale, shallowness), batch_size)


def for_preferences(data: Profile, hidden_size: int, lora_scale: float | None, has_trained_adapter: bool) -> Schedule:
    batch_size = _power_of_two(data.rows / 100, 4, 32)
    lr = significant(_decoder_lr(hidden_size, lora_scale) / (5 if has_trained_adapter else 1))
    return Schedule(_epochs(data, batch_size, 50, 1, 3), lr, batch_size)


def _decoder_lr(hidden_size: int, lora_scale: float | None, factor: float = 1) -> float:
    """The law of the width, and the tenth for all weights, are from "LoRA Without Regret" (Schulman et al., 2025)."""
    lr = min(factor * 5e-4 * (2000 / hidden_size) ** 0.781, 2.5e-3)
    return significant(lr / 10 if lora_scale is None else lr / math.sqrt(lora_scale or 1))


def for_encoder(data: Profile, hidden_size: int, num_layers: int, has_lora: bool) -> Schedule:
    epochs = 3 if data.rows < _FEW_ROWS else 4
    lr = (1.5e-4 if epochs == 3 else 1e-4) * (384 * 6 / max(hidden_size * num_layers, 384 * 6)) ** 0.66
    return Schedule(epochs, significant(10 * lr if has_lora else lr), 32)


def for_new_model(data: Profile, hidden_size: int, num_layers: int) -> Schedule:
    batch_size = _power_of_two(data.rows / 200, 8, 64)
    lr = 0.1 * math.sqrt(batch_size) / (max(hidden_size, 64) * min(max(num_layers, 2), 4))
    return Schedule(_epochs(data, batch_size, 2500, 3, 40), significant(lr), batch_size)


def new_model_shape(
    data: Profile, hidden_size: int | None, num_layers: int | None, num_heads: int | None, intermediate_size: int | None
) -> dict[str, int]:
    """Those that are given stay. The parameters grow as the tokens do, and so the width as their cube root."""
    width = 64 * min(max(round((data.tokens / 1e5) ** (1 / 3)), 2), 8)
    width = hidden_size or width + -width % (2 * (num_heads or 1))
    heads = next(n for n in range(max(width // _HEAD_SIZE, 1), 0, -1) if width % (2 * n) == 0)
    return {
        "hidden_size": width,
        "num_layers": num_layers or min(max(round(math.log2(data.tokens / 3e4)), 2), width // 64 + 2),
        "num_heads": num_heads or heads,
        "intermediate_size": intermediate_size or width * 5 // 2,
    }


def _epochs(data: Profile, batch_size: int, steps: int, fewest: int, most: int) -> int:
    """As many as come to about that many steps."""
    return min(max(round(steps / math.ceil(data.rows / batch_size)), fewest), most)


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(max(2 ** round(math.log2(max(value, 1))), least), most)


def significant(value: float) -> float:
    """To two digits."""
    return float(f"{value:.2g}")
