"""What `PromptData` hands to a module that generates its own training data."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from stagelm.batch import padded_inputs
from stagelm.media import Media
from stagelm.rollouts.sample import Sample


@dataclass(frozen=True, eq=False)
class Prompt:
    shown: str | list[dict[str, Any]]  # as a sample records it
    tokens: list[int]
    length: int  # with its media expanded
    media: tuple[Media, ...]
    label: Any
    metadata: dict[str, Any]
    file: str
    line: int

    def sample(self, group_index: int, index: int) -> Sample:
        """Each gets copies, since a user's function may change them."""
        media = {f"{item.type}s": [m.uri for m in self.media if m.type == item.type] for item in self.media}
        shown, label, metadata = deepcopy((self.shown, self.label, self.metadata))
        return Sample(
            group_index,
            index,
            shown,
            list(self.tokens),
            media or None,
            label=label,
            metadata=metadata,
            session_id=f"group-{group_index}",
        )


@dataclass(frozen=True, eq=False)
class PromptBatch:
    """All prompts of an optimizer step, on every rank: its token count is known only once all are answered."""

    made_by: ClassVar[str] = "PromptData"

    prompts: list[Prompt]
    shares: list[range]  # for each accumulated batch, the prompts that are this rank's
    part: int = 0  # which of those batches this is
    seed: int = 0  # the same for all batches that train on one rollout
    update: int = 0  # the optimizer steps that were made on that rollout before this one
    updates: int = 1
    pad_id: int = 0
    device: torch.device | None = None

    @property
    def examples(self) -> list[Prompt]:
        """This rank's prompts, of this batch."""
        return [self.prompts[i] for i in self.shares[self.part]]

    def padded(self) -> dict[str, Tensor]:
        """Their `input_ids` and `attention_mask`, padded on the left as `generate` needs them."""
        rows = padded_inputs([np.array(prompt.tokens, np.int64) for prompt in self.examples], self.pad_id, "left")
        return {name: tensor.to(self.device) for name, tensor in rows.items()}

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        return replace(self, device=device)
