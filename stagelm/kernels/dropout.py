"""Masks for LoRA's dropout. On a CPU, fresh random numbers for each element cost as much as all the matmuls."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


def draw_kept(x: Tensor, dropout_p: float) -> Tensor:
    """1 for each element of `x` that is kept, else 0: a random stretch of one long series of independent draws."""
    length = 1 << max(x.numel().bit_length() + 1, 22)
    start = int(torch.randint(length - x.numel(), ()))
    return _series(length, dropout_p, x.dtype)[start : start + x.numel()].view(x.shape)


@lru_cache(maxsize=8)
def _series(length: int, dropout_p: float, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.random.default_rng(length).random(length, np.float32) >= dropout_p).to(dtype)
