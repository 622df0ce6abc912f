"""From hidden states to a score for each option."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from stagelm.batch import Ids
from stagelm.decisions.layout import DecisionExample
from stagelm.errors import StagelmError, printable
from stagelm.hardware import placed

Head = Callable[[Tensor], Tensor]  # the base's, from hidden states to logits

READOUT_FILE = "readout.safetensors"

_POINTER_SIZE = 256


class Readout(nn.Module):
    """The pointer compares the decide position with each option's end. The other kind asks the base's head."""

    temperature: Tensor

    def __init__(self, kind: str, hidden_size: int) -> None:
        super().__init__()
        self.kind = kind
        self.register_buffer("temperature", torch.ones(()))
        if kind == "pointer":  # a bias on the keys would add the same to every score
            self.query = nn.Linear(hidden_size, _POINTER_SIZE)
            self.key = nn.Linear(hidden_size, _POINTER_SIZE, bias=False)
            self.key.weight.data.copy_(self.query.weight)  # so that like states score high from the start

    def sharpening(self, rows_factor: float) -> float:
        """How many times as large its scores get, if it is trained on that many times the rows."""
        return 1.0

    def load(self, folder: Path) -> None:
        try:
            self._take(load_file(folder / READOUT_FILE))
        except (OSError, RuntimeError, LookupError, SafetensorError) as error:
            raise StagelmError(f"Could not load {folder / READOUT_FILE}: {printable(str(error), 200)}") from error

    def _take(self, stored: dict[str, Tensor]) -> None:
        self.load_state_dict(stored)

    def forward(self, hidden: Tensor, examples: Sequence[DecisionExample], nodes: Sequence[Ids], head: Head) -> Tensor:
        """[examples, options], in fp32 and before the temperature; -inf where an example has fewer options.

        `hidden` is [nodes, size], and `nodes` gives the row of it for each position of each example.
        """
        counts = np.array([len(example.options) for example in examples], np.int64)
        is_option = np.arange(counts.max(initial=1)) < counts[:, None]
        options = np.zeros(is_option.shape, np.int64)
        for row, example, path in zip(options, examples, nodes, strict=True):
            row[: len(example.options)] = path[example.options] if self.kind == "pointer" else example.options
        on_device = partial(placed, device=hidden.device)
        deciding = self.deciding(hidden, nodes)
        if self.kind == "token":
            scores = head(deciding).float()
        else:
            ends, columns = np.unique(options, return_inverse=True)
            options = columns.reshape(options.shape)
            with torch.autocast(hidden.device.type, enabled=False):
                states = (deciding, hidden.index_select(0, on_device(ends)))
                query, key = (functional.layer_norm(x.float(), x.shape[1:]) for x in states)  # scales differ by model
                scores = self.query(query) @ self.key(key).T * _POINTER_SIZE**-0.5
        return scores.gather(1, on_device(options)).masked_fill(on_device(~is_option), -torch.inf)

    def deciding(self, hidden: Tensor, nodes: Sequence[Ids]) -> Tensor:
        """[examples, size]: the states from which it decides."""
        return hidden.index_select(0, placed(np.array([path[-1] for path in nodes], np.int64), hidden.device))

    def probabilities(self, scores: Tensor, examples: Sequence[DecisionExample]) -> list[list[float]]:
        """Calibrated, for each example's own options."""
        rows = (scores / self.temperature).cpu().double().softmax(-1).tolist()
        return [row[: len(example.options)] for example, row in zip(examples, rows, strict=True)]

    def targets(self, examples: Sequence[DecisionExample], width: int) -> tuple[Tensor, Tensor]:
        """[questions, options]: the soft target where there is one, and else the label. And the labels."""
        targets = np.zeros((len(examples), width), np.float32)
        for row, example in zip(targets, examples, strict=True):
            if example.target:
                row[: len(example.target)] = example.target
            else:
                row[example.label] = 1
        return torch.from_numpy(targets), torch.tensor([example.label for example in examples], dtype=torch.long)


def cross_entropy(scores: Tensor, targets: Tensor) -> Tensor:
    """For each example."""
    return -(scores.log_softmax(-1).masked_fill(targets == 0, 0) * targets).sum(-1)
