"""How far quantising has moved a model's answers."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from stagelm.exporting.gguf_model import GgufModel
from stagelm.generation.loop import Request, complete
from stagelm.models.adapters.base import context_window

_NEW_TOKENS = 64


@torch.no_grad()
def describe_change(exported: GgufModel, path: Path, prompts: Sequence[list[int]]) -> str:
    """Along the model's own greedy answers. Afterwards `exported` holds the file's weights."""
    model = exported.model
    context = context_window(model.config) or max(map(len, prompts)) + _NEW_TOKENS
    requests = [Request(prompt, max(min(_NEW_TOKENS, context - len(prompt)), 1)) for prompt in prompts]
    answers = [completion.tokens for completion in complete(model, requests, exported.chat.stop_ids)]

    def log_probs(prompt: list[int], answer: list[int]) -> Tensor:
        row = torch.tensor([prompt + answer[:-1]])
        return model(input_ids=row, use_cache=False, logits_to_keep=len(answer)).logits[0].log_softmax(-1)

    before = list(map(log_probs, prompts, answers))
    exported.read_back(path)
    agreeing, divergences = [], []
    for exact, rounded in zip(before, map(log_probs, prompts, answers), strict=True):
        agreeing.append(exact.argmax(-1) == rounded.argmax(-1))
        divergences.append((exact.exp() * (exact - rounded)).sum(-1))
    return (
        f"{sum(bool(same.all()) for same in agreeing)} of {len(prompts)} greedy answers stay the same over their first "
        f"{_NEW_TOKENS} tokens; so do {torch.cat(agreeing).float().mean():.1%} of the next tokens; the KL "
        f"divergence is {torch.cat(divergences).mean().clamp(min=0):.4f} nats a token"
    )
