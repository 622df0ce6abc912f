"""A stock model with fewer layers, narrower MLPs or fewer tokens, and as much of another's weights as fits."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Weights = dict[str, Tensor]

_MLP_WIDTHS = ("intermediate_size", "hidden_dim")  # as configs name it
_RIDGE = 1e-3  # of the mean square of an activation
_STAYING = 0.85  # of the neurons, in each round


def blocks_of(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """With their name."""
    lists = ((name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList))
    return max(lists, key=lambda named: sum(weight.numel() for weight in named[1].parameters()))


def mlp_width(model: Any) -> int | None:
    """None if they cannot be narrowed, as with experts, or with any layer that has no plain MLP of that width."""
    width = next((getattr(model.config, name) for name in _MLP_WIDTHS if hasattr(model.config, name)), None)
    return width if all(_mlp_output(block, width) for block in blocks_of(model)[1]) else None


def _outside_attention(block: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in block.named_modules() if isinstance(layer, nn.Linear) and "att" not in name}


def _mlp_output(block: nn.Module, width: int | None) -> Any:
    return next((layer for layer in reversed(_outside_attention(block).values()) if layer.in_features == width), None)


def _rebuilt(model: Any, weights: Weights, **settings: Any) -> Any:
    config = copy.deepcopy(model.config)
    for name, value in settings.items():
        setattr(config, name, value)
    smaller = type(model)(config).eval()
    if getattr(model, "pooler", True) is None:
        smaller.pooler = None
    smaller.load_state_dict(weights)
    if model.can_generate():
        smaller.generation_config = copy.deepcopy(model.generation_config)
    return smaller


@torch.no_grad()
def _watch(model: Any, texts: Sequence[Tensor], hooks: dict[nn.Module, Callable[..., None]]) -> None:
    handles = [module.register_forward_hook(hook) for module, hook in hooks.items()]
    try:
        for tokens in texts:
            model.base_model(input_ids=tokens[None])
    finally:
        for handle in handles:
            handle.remove()


def influences(model: Any, texts: Sequence[Tensor]) -> Tensor:
    """How far each layer turns the hidden states (Men et al., 2024)."""
    _, blocks = blocks_of(model)
    sums, places = torch.zeros(len(blocks)), {block: place for place, block in enumerate(blocks)}

    def add(block: nn.Module, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        sums[places[block]] += (1 - functional.cosine_similarity(inputs[0], output, -1)).sum()

    _watch(model, texts, dict.fromkeys(blocks, add))
    return sums


def with_layers(model: Any, kept: Sequence[int]) -> Any:
    prefix, blocks = blocks_of(model)
    weights = {name: weight for name, weight in model.state_dict().items() if not name.startswith(f"{prefix}.")}
    for new, old in enumerate(kept):
        weights |= blocks[old].state_dict(prefix=f"{prefix}.{new}.")
    by_layer = {
        name: [value[i] for i in kept]
        for name, value in vars(model.config).items()
        if isinstance(value, list) and len(value) == len(blocks) and "layer" in name
    }
    return _rebuilt(model, weights, num_hidden_layers=len(kept), **by_layer)


def with_mlp_width(model: Any, width: int, texts: Sequence[Tensor]) -> Any:
    """By least squares, the neurons that stay take over what the others added."""
    (prefix, blocks), before, weights = blocks_of(model), mlp_width(model) or 0, model.state_dict()
    outputs = [_mlp_output(block, before) for block in blocks]
    grams: dict[nn.Module, Tensor] = {layer: torch.zeros(before, before) for layer in outputs}

    def add(layer: nn.Module, inputs: Any, _: Tensor) -> None:
        """Each token counts alike. Otherwise a decoder's first, whose activations are huge, would decide alone."""
        activations = functional.normalize(inputs[0][0], dim=1)
        grams[layer].addmm_(activations.T, activations)

    _watch(model, texts, dict.fromkeys(outputs, add))
    for number, (block, output) in enumerate(zip(blocks, outputs, strict=True)):
        kept, fitted = _best_inputs(output.weight.detach(), grams.pop(output), width)
        for name, layer in _outside_attention(block).items():
            name = f"{prefix}.{number}.{name}"
            if layer is output:
                weights[f"{name}.weight"] = fitted
            elif layer.out_features in (before, 2 * before):
                rows = kept if layer.out_features == before else torch.cat([kept, kept + before])  # beside its gate
                weights |= {key: value[rows] for key, value in layer.state_dict(prefix=f"{name}.").items()}
    return _rebuilt(model, weights, **{name: width for name in _MLP_WIDTHS if hasattr(model.config, name)})


def _best_inputs(weight: Tensor, gram: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """With their new weights. In rounds, those go that the others can best replace (Hassibi and Stork, 1992)."""
    gram = gram.double() + _RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
    kept, products = torch.arange(len(gram)), weight.double() @ gram
    while True:
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram[kept][:, kept]))
        fitted = products[:, kept] @ inverse
        if len(kept) == count:
            return kept, fitted.float()
        costs = fitted.square().sum(0) / inverse.diagonal()
        kept = kept[costs.topk(max(int(_STAYING * len(kept)), count)).indices.sort().values]


def with_tokens(model: Any, kept: Sequence[int]) -> Any:
    tables = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
    by_token, new = (
        {weight for table in tables for weight in table.parameters()},
        {old: i for i, old in enumerate(kept)},
    )
    weights = model.state_dict()
    weights |= {n: w.detach()[list(kept)] for n, w in model.named_parameters(remove_duplicate=False) if w in by_token}

    def renumbered(config: Any) -> dict[str, Any]:
        ids = {name: value for name, value in vars(config).items() if name.endswith("_token_id") and value is not None}
        return {n: [new[i] for i in v if i in new] if isinstance(v, list) else new.get(v) for n, v in ids.items()}

    smaller = _rebuilt(model, weights, vocab_size=len(kept), **renumbered(model.config))
    if model.can_generate():
        smaller.generation_config.update(**renumbered(model.generation_config))
    return smaller
