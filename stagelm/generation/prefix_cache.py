"""Keys and values as a prefix tree of tokens, so that nothing is padded, and nothing is computed twice."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stagelm.hardware import fast_paths_are_on
from stagelm.kernels import decoding
from stagelm.kernels.decoding import ROOT, Node
from stagelm.models.adapters import probes

log = logging.getLogger(__name__)

_agrees: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


class PrefixCache:
    """A node has a number, which is used again once the node is forgotten. `ROOT` stands before every text.

    Args:
        model: One that it `suits`.
        tapped: The numbers of the blocks whose outputs are the `features`.
    """

    def __init__(self, model: Any, tapped: Sequence[int] = ()) -> None:
        self._decoder = decoding.Decoder(model, tapped)
        self.logits, self.features = self._decoder.logits, self._decoder.features
        self._nodes = {ROOT: Node(ROOT, ROOT, -1, -1)}
        self._children: dict[tuple[int, int], int] = {}  # by parent and token
        self._users = {ROOT: 1}  # a node's children, and the texts that end at it
        self._free: list[int] = []
        self._ends: list[int] = []

    @staticmethod
    def suits(model: Any) -> bool:
        """A hook is somebody's wish to see each pass."""
        if not fast_paths_are_on() or model.training or any(_has_hooks(part) for part in model.modules()):
            return False
        if probes.is_spread(model) or not decoding.fits(model):
            return False
        if model not in _agrees:
            _agrees[model] = _gives_the_same_logits(model)
        return _agrees[model]

    def __len__(self) -> int:
        return len(self._children)

    def advance(self, texts: Iterable[tuple[int, Sequence[int]]]) -> list[list[int]]:
        """For each node and the tokens that follow it, the nodes of those. What leads to none of them is forgotten."""
        new: list[Node] = []
        paths = [self._path(node, tokens, new) for node, tokens in texts]
        ended, self._ends = self._ends, [path[-1] for path in paths]
        for node in self._ends:
            self._users[node] += 1
        for node in ended:
            self._release(node)
        self._decoder.compute(new)
        return paths

    def _path(self, node: int, tokens: Sequence[int], new: list[Node]) -> list[int]:
        path = []
        for token in tokens:
            parent, node = node, self._children.get((node, token), ROOT)
            if node == ROOT:
                node = self._children[parent, token] = self._free.pop() if self._free else len(self._nodes)
                self._nodes[node], self._users[node] = Node(node, parent, token, self._nodes[parent].position + 1), 0
                self._users[parent] += 1
                new.append(self._nodes[node])
            path.append(node)
        return path

    def _release(self, node: int) -> None:
        self._users[node] -= 1
        while not self._users[node]:
            self._free.append(node)
            _, node, token, _ = self._nodes[node]
            del self._children[node, token]
            self._users[node] -= 1


def _has_hooks(module: torch.nn.Module) -> bool:
    """An embedding is still called."""
    is_skipped = not isinstance(module, torch.nn.Embedding)
    return is_skipped and bool(module._forward_hooks or module._forward_pre_hooks)


@torch.no_grad()
def _gives_the_same_logits(model: Any) -> bool:
    tokens: Tensor = torch.tensor([5, 6, 7, 8]) % model.config.vocab_size
    try:
        expected, cache = model(input_ids=tokens[None], use_cache=False).logits[0], PrefixCache(model)
        agrees = probes.is_close(cache.logits(*cache.advance([(ROOT, tokens.tolist())])), expected)
    except (AttributeError, TypeError, ValueError):  # another version of Transformers may be built otherwise
        agrees = False
    if not agrees:
        log.warning(f"The fast decoding step is not used: its logits differ from those of {type(model).__name__}")
    return agrees
