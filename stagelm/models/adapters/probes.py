"""Find out what a loaded model really does, by running it on a few tokens."""

import logging
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stagelm import attention
from stagelm.batch import Batch, Example
from stagelm.errors import StagelmError, printable
from stagelm.hardware import fast_paths_are_on
from stagelm.models.adapters import experts
from stagelm.models.adapters.targets import is_recurrent

log = logging.getLogger(__name__)


def layer_kinds(decoder: Any) -> set[str]:
    config = decoder.config
    windowed = getattr(config, "sliding_window", None) or "local" in getattr(config, "attention_layers", ())
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention" if windowed else "full_attention"])
    if getattr(config, "cross_attention_layers", None):
        kinds.add("cross_attention")
    if any(map(is_recurrent, decoder.modules())):
        kinds.add("linear_attention")
    return kinds


def is_spread(model: nn.Module) -> bool:
    return len(set(getattr(model, "hf_device_map", {}).values())) > 1


def _vocab_size(model: PreTrainedModel) -> int:
    return model.config.get_text_config().vocab_size


def is_close(a: Tensor, b: Tensor, strictness: float = 1) -> bool:
    """Equal but for the rounding of a whole model; `strictness` is smaller where both took the same path."""
    tolerance = strictness * (1e-3 if a.dtype == torch.float32 else 0.1)
    return bool((a.float() - b.float()).norm() <= tolerance * b.float().norm())


@torch.no_grad()
def check_head(model: PreTrainedModel, decoder: nn.Module, logits: Callable[[PreTrainedModel, Tensor], Tensor]) -> None:
    """Decoder and head, called apart, must give the model's own logits; and no token may see a later one."""
    tokens = torch.tensor([[5, 6, 7, 8], [5, 6, 9, 4]], device=model.device) % _vocab_size(model)
    expected = model(input_ids=tokens, use_cache=False).logits
    name = type(model).__name__
    if not is_close(expected[0, :2], expected[1, :2], 0.1) or getattr(model.base_model, "encoder", None) is not None:
        raise StagelmError(f"{name} is an encoder, or lets tokens see later ones. Only a decoder can write text.")
    actual = logits(model, decoder(input_ids=tokens, use_cache=False).last_hidden_state.to(expected.device))
    if actual.shape != expected.shape or not is_close(actual, expected, 0.1):
        raise StagelmError(
            f"{name} does more than decoder and head to get its logits. Subclass stagelm.backbones.BackboneAdapter, "
            "override `logits`, and set backbone_adapter to module:Class."
        )


@torch.no_grad()
def switch_to_trees(model: PreTrainedModel, decoder: Any) -> str | None:
    """Returns what stands in the way, if anything does; the model is then left as it was."""
    if not fast_paths_are_on():
        return "STAGELM_FAST_PATHS is 0"
    if is_spread(model):
        return "it is spread over several devices"
    others = layer_kinds(decoder) - {"full_attention", "sliding_attention"}
    if others:
        return f"it has {', '.join(sorted(others))} layers"

    def states(first_row: tuple[int, ...], shift: int) -> Tensor:
        rows = [np.array(row) + shift for row in (first_row, (5, 6, 9, 4, 7, 7), (8, 4, 5, 6))]
        batch = Batch.from_examples([Example(row % _vocab_size(model), np.arange(len(row)) > 0) for row in rows])
        return attention.hidden_states(decoder, batch.to(model.device))[: batch.size]

    def honours(shift: int) -> bool:
        decoder.config._attn_implementation = before
        plain = states((5, 6, 7, 8, 9, 4, 5), shift)
        decoder.config._attn_implementation = attention.TREE_ATTENTION
        tree, other_neighbour = states((5, 6, 7, 8, 9, 4, 5), shift), states((5, 6, 8, 4, 4, 9, 5), shift)
        return is_close(tree, plain) and is_close(tree[6:], other_neighbour[6:], 0.1)

    before = decoder.config._attn_implementation
    try:
        # The first ids are often tokens that were never trained, on which rounding in 16 bits can grow without bound.
        obstacle = None if honours(0) or honours(512) else "it does not honour a tree's mask"
    except attention.NoTreeError as error:
        obstacle = str(error)
    except Exception as error:  # a model that builds its own mask can fail on ours in any way
        obstacle = f"it does not take a tree's mask ({printable(str(error), 80)})"
    if obstacle:
        decoder.config._attn_implementation = before
    return obstacle


@torch.no_grad()
def balancing_weight(model: Any, decoder: nn.Module) -> float | None:
    """What the model gives to its routers' balancing loss. None if it has none, or one of another kind than ours."""
    weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", None)
    if weight is None or not experts.mixtures(decoder):
        return None
    tokens = torch.arange(5, 13, device=model.device)[None] % _vocab_size(model)
    with experts.Routing.of(decoder) as routing:
        theirs = getattr(model(input_ids=tokens, use_cache=False, output_router_logits=True), "aux_loss", None)
    if not isinstance(theirs, Tensor):
        return None
    return weight if is_close(routing.balancing_losses([np.arange(8)])[0].to(model.dtype), theirs) else None


@torch.no_grad()
def routing_shape(model: Any, decoder: nn.Module) -> tuple[int, int, int] | None:
    """Layers, experts a token and experts; if the model can be made to route to others than it would."""
    found = experts.mixtures(decoder)
    if not found:
        return None
    tokens = torch.arange(5, 13, device=model.device)[None] % _vocab_size(model)
    count = next(iter(found.values()))[1].num_experts

    def chosen(given: Tensor | None) -> Tensor:
        with experts.Routing.of(decoder, given) as routing:
            decoder(input_ids=tokens, use_cache=False)
        return routing.choices()

    try:
        others = chosen(None).roll(1, 0)
        is_replayed = torch.equal(chosen(others), others)
    except (StopIteration, RuntimeError):  # its experts are told of the choice in some other way
        return None
    return (others.shape[1], others.shape[2], count) if is_replayed else None


def report_kernels(decoder: nn.Module) -> None:
    mixers = [module for module in decoder.modules() if is_recurrent(module)]
    if mixers:
        is_mamba = any(hasattr(mixer, "D") for mixer in mixers)  # the skip connection of a state-space model
        _report_once(("mamba_ssm" if is_mamba else "fla", "causal_conv1d"))


@cache
def _report_once(packages: tuple[str, ...]) -> None:
    def state(package: str) -> str:
        try:
            import_module(package)
        except Exception:  # one built for another CUDA or PyTorch fails with more than ImportError
            return f"{package} does not import"
        return f"{package} imports"

    log.info(f"Optional GPU kernels for this model's linear-attention layers: {', '.join(map(state, packages))}")
