"""The routers of a mixture of experts: what they chose, making them choose it again, and their balancing loss.

Every family picks its experts by `topk` and weighs them in a way of its own. So only that call is replaced, and the
weights are computed, with their gradient, as always.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stagelm.attention import TREE_ATTENTION
from stagelm.batch import Batch, Example, Ids
from stagelm.hardware import placed
from stagelm.patching import replaced

FREE = -1  # in place of an expert: the router chooses

_losses: ContextVar[dict[Example, Tensor] | None] = ContextVar("losses", default=None)


def mixtures(decoder: nn.Module) -> dict[int, tuple[nn.Module, Any]]:
    """The router and the experts of each layer that has them, by its number."""
    found = {}
    for number, layer in enumerate(getattr(decoder, "layers", ())):
        for parts in (dict(module.named_children()) for module in layer.modules()):
            router = parts.get("router", parts.get("gate"))
            if router is not None and hasattr(parts.get("experts"), "num_experts"):
                found[number] = router, parts["experts"]
    return found


class Routing:
    """What the routers do in one forward pass of the decoder."""

    def __init__(self, layers: int) -> None:
        self._layers = layers
        self._chosen: dict[int, Tensor] = {}  # [tokens, experts a token]
        self._logits: dict[int, Tensor] = {}  # [tokens, experts]

    @classmethod
    @contextmanager
    def of(cls, decoder: Any, given: Tensor | None = None) -> Iterator["Routing"]:
        """`given` are the choices to make: [tokens, layers, experts a token]."""
        routing = cls(len(decoder.layers))
        with ExitStack() as hooks:
            for number, (router, experts) in mixtures(decoder).items():
                hooks.enter_context(router.register_forward_hook(partial(routing._note_logits, number)))
                hooks.enter_context(experts.register_forward_pre_hook(partial(routing._note_choice, number)))
                if given is not None:
                    hooks.enter_context(_Replay(given[:, number], experts.num_experts).within(decoder.layers[number]))
            yield routing

    def choices(self) -> Tensor:
        """[tokens, layers, experts a token], with 0 for a dense layer, as SGLang has them."""
        dense = torch.zeros_like(next(iter(self._chosen.values())))
        return torch.stack([self._chosen.get(number, dense) for number in range(self._layers)], 1)

    def balancing_losses(self, rows: Sequence[Ids]) -> Tensor:
        """That of Switch Transformer (Fedus et al., 2021), over all layers, for each of these sets of tokens."""
        probabilities = torch.stack([logits.float().softmax(-1) for logits in self._logits.values()]).mean(0)
        chosen = torch.cat(list(self._chosen.values()), 1)
        shares = torch.zeros_like(probabilities).scatter_add(1, chosen, probabilities.new_ones(chosen.shape))
        both, lengths = torch.stack([probabilities, shares / len(self._chosen)], 1), np.array(list(map(len, rows)))
        tokens, owners, sizes = (
            placed(array, both.device)
            for array in (np.concatenate(rows), np.arange(len(rows)).repeat(lengths), lengths.clip(1))
        )
        means = both.new_zeros(len(rows), *both.shape[1:]).index_add(0, owners, both[tokens]) / sizes[:, None, None]
        return (means[:, 0] * means[:, 1]).sum(1) * both.shape[2]

    def _note_logits(self, number: int, router: nn.Module, inputs: Any, output: Any) -> None:
        self._logits[number] = (output[0] if isinstance(output, tuple) else output).flatten(0, -2)

    def _note_choice(self, number: int, experts: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        for tensor in inputs:
            if not tensor.is_floating_point():
                self._chosen[number] = tensor.flatten(0, -2)


class _Replay(TorchFunctionMode):
    def __init__(self, given: Tensor, experts: int) -> None:
        super().__init__()
        self._given, self._experts = given, experts

    def within(self, layer: Any) -> AbstractContextManager[Any]:
        """A layer that is recomputed is so only later, and must then choose the same."""
        if not (getattr(layer, "gradient_checkpointing", False) and layer.training and torch.is_grad_enabled()):
            return replaced(layer, "forward", partial(self._run, layer.forward))
        checkpoint = layer._gradient_checkpointing_func
        return replaced(
            layer, "_gradient_checkpointing_func", lambda forward, *args: checkpoint(partial(self._run, forward), *args)
        )

    def _run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk) or args[0].shape[:-1] != self._given.shape[:1]:
            return result
        scores, given = args[0], self._given.long()
        if scores.shape[1] == self._experts:
            chosen = torch.where(given == FREE, result[1], given)
        else:  # DeepSeek first picks groups of experts, and gives the others no weight
            groups = given.clamp(min=0) // (self._experts // scores.shape[1])
            is_needed = torch.zeros_like(scores, dtype=torch.bool).scatter(1, groups, given != FREE)
            chosen = scores.masked_fill(is_needed, torch.inf).topk(result[1].shape[1]).indices
        return torch.return_types.topk((scores.gather(1, chosen), chosen))


@contextmanager
def collecting_losses() -> Iterator[dict[Example, Tensor]]:
    """The balancing loss of each example that the model is run on meanwhile, with gradients."""
    losses: dict[Example, Tensor] = {}
    token = _losses.set(losses)
    try:
        yield losses
    finally:
        _losses.reset(token)


def following_batch(decoder: Any, batch: Batch) -> AbstractContextManager[None]:
    """Around the pass over a batch's text: replays the experts that its examples hold, and collects their losses."""
    examples = zip(batch.examples, batch.example_nodes, strict=True)
    nodes = {example: path for example, path in examples if not example.media}
    if not _is_wanted(list(nodes)):
        return nullcontext()
    in_order = torch.arange(len(batch.tokens))
    is_tree = decoder.config._attn_implementation == TREE_ATTENTION
    paths, places = (in_order, in_order) if is_tree else batch.on_host.paths()
    return _following(decoder, nodes, paths.flatten().numpy(), places.numpy())


def following_row(decoder: Any, example: Example, places: Tensor, length: int) -> AbstractContextManager[None]:
    """The same for one example, whose tokens stand at `places` once its media are expanded to `length`."""
    if not _is_wanted([example]):
        return nullcontext()
    nodes_of_rows = np.full(length, -1)
    nodes_of_rows[places.numpy()] = np.arange(len(places))
    return _following(decoder, {example: np.arange(len(places) - 1)}, nodes_of_rows, places.numpy())


def _is_wanted(examples: Sequence[Example]) -> bool:
    is_collecting = _losses.get() is not None and torch.is_grad_enabled()
    return any(is_collecting or example.routed_experts is not None for example in examples)


@contextmanager
def _following(decoder: Any, nodes: dict[Example, Ids], nodes_of_rows: Ids, rows_of_nodes: Ids) -> Iterator[None]:
    """A node that several examples share goes to the experts of the first. One of -1 is padding."""
    by_node = None
    for example in reversed(nodes):
        if example.routed_experts is not None:
            known = example.routed_experts[: len(nodes[example])]
            if by_node is None:
                by_node = np.full((len(rows_of_nodes) + 1, *known.shape[1:]), FREE, np.int16)
            by_node[nodes[example][: len(known)]] = known
    given = None if by_node is None else placed(by_node[nodes_of_rows], decoder.device)
    with Routing.of(decoder, given) as routing:
        yield
    losses = _losses.get()
    if losses is not None and torch.is_grad_enabled():
        losses |= zip(nodes, routing.balancing_losses([rows_of_nodes[path] for path in nodes.values()]), strict=True)
