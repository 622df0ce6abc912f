"""A batch is a prefix tree: examples that start with the same tokens share those nodes.

Nodes lie in one flat row, in depth-first order. A node's descendants therefore follow it without a gap, and
`j` is `i` or an ancestor of `i` exactly if `j <= i < ends[j]`.

Equal placeholders can stand for different media, so an example with media stays out of the tree. Its positions are
numbered on from the tree's last node.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from stagelm import hardware
from stagelm.errors import StagelmError
from stagelm.media import Media

__all__ = ["Batch", "Example"]

Ids = NDArray[np.int64]
T = TypeVar("T")

NO_LABEL = -100  # as Transformers has it

_NARROWEST_BLOCK, _WIDEST_BLOCK = 32, 512
_CHUNK_LOGITS = 1 << 23
_FEWEST_LABELS = 256  # in a chunk; with fewer, the head's matmul is slow
_CHUNK_LOGITS_ON_A_GPU = 1 << 27
_GPU_STEP = 128  # the width of a block of FlexAttention
_STEP = 32  # labels are rounded up to this, since a CPU plans each new matmul shape afresh


@dataclass(frozen=True, eq=False)
class Example:
    """One sequence of tokens, with those marked that bear loss."""

    tokens: Ids
    loss_mask: NDArray[np.bool_]  # True where the token is to be predicted; the first token never is
    prompt_length: int = 0  # where the last answer starts; 0 for plain text
    file: str = ""
    line: int = 0
    media: tuple[Media, ...] = ()  # one for each placeholder among the tokens
    references: tuple[str, ...] = ()  # other answers as right as its last; if that was cut, first its whole text
    labels: Ids | None = None  # what is to be predicted in place of each token, if not the token itself
    routed_experts: NDArray[np.int16] | None = None  # [its first tokens, layers, experts a token], to be used again

    @property
    def label_positions(self) -> Ids:
        """The positions whose next token bears loss. The shift from input to target happens here and only here."""
        return np.flatnonzero(self.loss_mask[1:])

    @property
    def targets(self) -> Ids:
        return (self.tokens if self.labels is None else self.labels)[1:][self.loss_mask[1:]]


@dataclass(frozen=True, eq=False)
class Batch:
    """Some examples as one prefix tree. A loss needs `examples`, `label_counts` and `padded`; the rest is the tree."""

    made_by: ClassVar[str] = "SupervisedData"  # for messages

    # [examples]. It stands first, since `self.log` takes the length of a batch's first tensor for its size.
    label_counts: Tensor
    size: int  # the nodes that are not filler
    tokens: Tensor  # [nodes]
    positions: Tensor  # [nodes], depth in the tree
    ends: Tensor  # [nodes], the first node past each subtree
    label_nodes: Tensor  # [labels]
    targets: Tensor  # [labels]
    weights: Tensor  # [labels], how many examples carry that label; 0 for filler
    label_places: Tensor  # [label_count], the label that each example's loss-bearing tokens came to, in order
    examples: tuple[Example, ...]
    example_nodes: tuple[Ids, ...]  # for each example, the node of each position up to its last with a label
    label_count: int  # the sum of the weights
    step_labels: int  # of the whole optimizer step, over all ranks and accumulated batches; 0 if not known
    pad_id: int
    host_copy: "Batch | None" = field(default=None, repr=False)

    @classmethod
    def from_examples(cls, examples: Sequence[Example], step_labels: int = 0, pad_id: int = 0) -> Self:
        """Build the tree. With no examples it holds only filler, so that a rank without work can still take part."""
        tokens, positions, nodes = _grow_tree(examples)
        size, longest = len(tokens), int(positions.max(initial=0)) + 1
        width = block_width(min(longest, size // 8))  # for wider blocks, the filler would cost more than they save
        filler = np.zeros(-len(tokens) % width if len(tokens) else width, np.int64)  # each is a root of its own
        tokens, positions = np.concatenate([tokens, filler]), np.concatenate([positions, filler])
        ends = _subtree_ends(positions)
        first = len(tokens)
        for i, example in enumerate(examples):
            if example.media:
                nodes[i] = first + np.arange(len(example.tokens))
                first += len(example.tokens)
        pairs = [path[e.label_positions] << 32 | e.targets for path, e in zip(nodes, examples, strict=True)]
        labels = np.concatenate([np.zeros(0, np.int64), *pairs])
        merged, places, weights = np.unique(labels, return_inverse=True, return_counts=True)
        merged, weights = (np.pad(x, (0, -len(x) % _STEP)) for x in (merged, weights))
        return cls(
            label_counts=torch.tensor([len(pair) for pair in pairs], dtype=torch.long),
            size=size,
            tokens=torch.from_numpy(tokens),
            positions=torch.from_numpy(positions),
            ends=torch.from_numpy(ends),
            label_nodes=torch.from_numpy(merged >> 32),
            targets=torch.from_numpy(merged & 0xFFFFFFFF),
            weights=torch.from_numpy(weights).float(),
            label_places=torch.from_numpy(places),
            examples=tuple(examples),
            example_nodes=tuple(nodes),
            label_count=len(labels),
            step_labels=step_labels,
            pad_id=pad_id,
        )

    def padded(self, side: Literal["right", "left"] = "right") -> dict[str, Tensor]:
        """`input_ids`, `attention_mask` and `labels` as a Transformers model takes them, on the batch's device."""
        self.refuse_media()
        labels = [np.full(len(example.tokens), NO_LABEL) for example in self.examples]
        for row, example in zip(labels, self.examples, strict=True):
            row[1:][example.loss_mask[1:]] = example.targets
        rows = padded_inputs([example.tokens for example in self.examples], self.pad_id, side)
        rows["labels"] = _padded(labels, NO_LABEL, side)
        return {name: hardware.placed(tensor, self.tokens.device) for name, tensor in rows.items()}

    def units(self) -> list[list[int]]:
        """The examples that must be in one micro-batch together."""
        return [[i] for i in range(len(self.examples))]

    def select(self, examples: Sequence[int]) -> Self:
        """A batch of some whole units, on the same device."""
        tree = Batch.from_examples([self.examples[i] for i in examples], self.step_labels, self.pad_id)
        return replace(self, **vars(tree.to(self.tokens.device)))

    def labels_of(self, examples: Sequence[int]) -> Tensor:
        """The places of these examples' labels among those of all."""
        places = torch.arange(self.label_count).split(self.on_host.label_counts.tolist())
        chosen = torch.cat([torch.zeros(0, dtype=torch.long), *(places[i] for i in examples)])
        return hardware.placed(chosen, self.tokens.device)

    def to_answer(self) -> list[Example]:
        """Those with a prompt, and an answer that a generated one can be compared with."""
        return [example for example in self.examples if example.prompt_length]

    def refuse_media(self) -> None:
        if any(example.media for example in self.examples):
            raise StagelmError("Padded rows cannot hold a batch's media. Use the module's log_probs.")

    def paths(self) -> tuple[Tensor, Tensor]:
        """The nodes from a root to each leaf, as rows padded with -1; and each node's flat place in those rows."""
        depths = self.on_host.positions[: max(self.size, 1)].tolist()
        width = max(depths) + 1
        paths: list[list[int]] = []
        places = [0] * len(self.tokens)
        for node, depth in enumerate(depths):
            if not paths or depth < len(paths[-1]):
                paths.append(paths[-1][:depth] if paths else [])
            paths[-1].append(node)
            places[node] = (len(paths) - 1) * width + depth
        rows = [path + [-1] * (width - len(path)) for path in paths]
        return hardware.placed(rows, self.tokens.device), hardware.placed(places, self.tokens.device)

    @property
    def on_host(self) -> "Batch":
        """Its tree where it can be read without waiting for a device."""
        return self.host_copy or self

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        """For a GPU, nodes and labels are first filled up to one of a few sizes. That copy never blocks."""
        device = torch.device(device)
        if device == self.tokens.device:
            return self
        host = self._in_buckets() if hardware.is_gpu(device) and not self.host_copy else self
        values = {part.name: getattr(host, part.name) for part in fields(host)}
        moved: Any = {name: hardware.placed(x, device) for name, x in values.items() if isinstance(x, Tensor)}
        return replace(host, **moved, host_copy=host.on_host)

    def _in_buckets(self) -> Self:
        nodes, labels = bucket(self.size), bucket(len(self.targets))
        shift = nodes - len(self.tokens)  # of the positions of examples with media

        def filled(values: Tensor, length: int) -> Tensor:
            return functional.pad(values, (0, length - len(values)))

        return replace(
            self,
            tokens=filled(self.tokens, nodes),
            positions=filled(self.positions, nodes),
            ends=filled(self.ends, nodes).maximum(torch.arange(1, nodes + 1)),
            label_nodes=filled(self.label_nodes + shift * (self.label_nodes >= len(self.tokens)), labels),
            targets=filled(self.targets, labels),
            weights=filled(self.weights, labels),
            example_nodes=tuple(path + shift * (path >= len(self.tokens)) for path in self.example_nodes),
        )


def padded_inputs(rows: Sequence[Ids], pad_id: int, side: Literal["right", "left"]) -> dict[str, Tensor]:
    masks = [np.ones_like(row) for row in rows]
    return {"input_ids": _padded(rows, pad_id, side), "attention_mask": _padded(masks, 0, side)}


def _padded(rows: Sequence[Ids], filler: int, side: Literal["right", "left"]) -> Tensor:
    if not rows:
        return torch.zeros(0, 0, dtype=torch.long)
    return pad_sequence([torch.from_numpy(row) for row in rows], True, filler, side)


def bucket(size: int) -> int:
    """The next of 128, 256, 384, 512, 640, 768, 1,024, 1,280, 1,536, 2,048 and so on: three for each doubling."""
    blocks = -(-size // _GPU_STEP)
    power = 1 << max(blocks - 1, 0).bit_length()
    return _GPU_STEP * next(count for count in (power * 5 // 8, power * 3 // 4, power) if count >= max(blocks, 1))


def labels_in_a_chunk(vocab_size: int, device: torch.device) -> int:
    """For how many labels to hold logits at once. On a GPU it is a power of two, which cuts buckets evenly."""
    if hardware.is_gpu(device):
        return max(1 << (_CHUNK_LOGITS_ON_A_GPU // vocab_size).bit_length() - 1, _FEWEST_LABELS)
    return max(_CHUNK_LOGITS // vocab_size, _FEWEST_LABELS)


def up_to_tokens(items: Iterable[T], limit: float, added: Callable[[list[T], T], int]) -> Iterator[list[T]]:
    """Split items, in order, into groups of at most `limit` tokens. `added` counts what an item adds to a group."""
    group: list[T] = []
    tokens = 0
    for item in items:
        if group and tokens + added(group, item) > limit:
            yield group
            group, tokens = [], 0
        tokens += added(group, item)
        group.append(item)
    if group:
        yield group


def common_prefix(a: Ids, b: Ids) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _grow_tree(examples: Sequence[Example]) -> tuple[Ids, Ids, list[Ids]]:
    """Return each node's token and position, and each example's nodes."""
    nothing = np.zeros(0, np.int64)
    tokens, positions, nodes = [nothing], [nothing], [nothing] * len(examples)
    previous, path, size = nothing, nothing, 0
    # Tokens past the last labelled position can affect no label, so they get no node.
    labelled = {i: example.label_positions for i, example in enumerate(examples) if not example.media}
    inputs = {i: examples[i].tokens[: at[-1] + 1] for i, at in labelled.items() if len(at)}
    # In sorted order, the longest prefix that an example shares with any earlier one is shared with the last.
    for i, current in sorted(inputs.items(), key=lambda item: item[1].tobytes()):
        shared = common_prefix(previous, current)
        new = np.arange(shared, len(current))
        nodes[i] = path = np.concatenate([path[:shared], new + (size - shared)])
        tokens.append(current[shared:])
        positions.append(new)
        previous, size = current, size + len(new)
    return np.concatenate(tokens), np.concatenate(positions), nodes


def _subtree_ends(positions: Ids) -> Ids:
    """A subtree ends at the next node that is no deeper than its root."""
    ends = [len(positions)] * len(positions)
    path: list[int] = []
    for node, depth in enumerate(positions.tolist()):
        while len(path) > depth:
            ends[path.pop()] = node
        path.append(node)
    return np.array(ends, np.int64)


def block_width(longest: int) -> int:
    """Narrow blocks score fewer masked pairs; wide ones copy fewer keys. About a third of an example suits both."""
    return min(max(1 << (longest // 4).bit_length(), _NARROWEST_BLOCK), _WIDEST_BLOCK)
