"""The experts that a sample's tokens went to: a row for each token but the last, of [layers, experts per token]."""

from base64 import b64decode, b64encode
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagelm.errors import BadRowError
from stagelm.rollouts.sample import Sample

Shape = tuple[int, int, int]  # layers, experts per token, and experts


def extend(sample: Sample, rows: NDArray[Any]) -> None:
    """`rows` are those of the whole sample. Earlier turns keep the experts that they were sampled with."""
    earlier = rows[:0] if sample.rollout_routed_experts is None else sample.rollout_routed_experts
    sample.rollout_routed_experts = np.concatenate([earlier, rows[len(earlier) :]]).astype(np.int16)


def decoded(text: str, tokens: int, layers: int, top_k: int) -> NDArray[np.int32]:
    """From SGLang's `routed_experts`, for a prompt and a response of that many tokens together."""
    numbers, expected = np.frombuffer(b64decode(text), "<i4"), (tokens - 1, layers, top_k)
    if len(numbers) != np.prod(expected):
        raise BadRowError(f"routed_experts has {len(numbers):,} numbers, and not {' x '.join(map(str, expected))}")
    return numbers.reshape(expected)


def encoded(rows: NDArray[Any]) -> str:
    return b64encode(rows.astype("<i4").tobytes()).decode()


def check(sample: Sample, shape: Shape) -> None:
    """Fail a sample whose routing cannot be replayed."""
    if sample.rollout_routed_experts is None:
        sample.fail("it has no rollout_routed_experts for replay_routing; ask for them with return_routed_experts")
        return
    rows = np.asarray(sample.rollout_routed_experts)
    if rows.shape[1:] != shape[:2] or len(rows) >= len(sample.tokens) or not ((rows >= 0) & (rows < shape[2])).all():
        sample.fail(f"its rollout_routed_experts, of the shape {list(rows.shape)}, fit neither it nor the model")
