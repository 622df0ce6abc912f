"""A stock model with fewer layers, narrower MLPs or fewer tokens, and as much of another's weights as fits."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Weights = dict[str, Tensor]

_MLP_WIDTHS = ("intermediate_size", "hidden_dim")  # as configs name it
_RIDGE = 1e-4  # of the mean square of an activation


def blocks_of(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """With their name."""
    lists = ((name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList))
    return max(lists, key=lambda named: sum(weight.numel() for weight in named[1].parameters()))


def mlp_width(model: Any) -> int | None:
    return next((getattr(model.config, name) for name in _MLP_WIDTHS if hasattr(model.config, name)), None)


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
    """The neurons that add the most stay, and by least squares they take over what the others added."""
    (prefix, blocks), before, weights = blocks_of(model), mlp_width(model) or 0, model.state_dict()
    linear = [[(n, m) for n, m in block.named_modules() if isinstance(m, nn.Linear)] for block in blocks]
    outputs = [next(layer for _, layer in reversed(layers) if layer.in_features == before) for layers in linear]
    seen: dict[nn.Module, list[Tensor]] = {layer: [] for layer in outputs}
    _watch(model, texts, dict.fromkeys(outputs, lambda layer, inputs, _: seen[layer].append(inputs[0][0])))
    for number, (layers, output) in enumerate(zip(linear, outputs, strict=True)):
        activations = torch.cat(seen.pop(output))
        gram = (activations.T @ activations).double()
        kept = (gram.diagonal() * output.weight.detach().square().sum(0)).topk(width).indices.sort().values
        gram += _RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
        for name, layer in layers:
            name = f"{prefix}.{number}.{name}"
            if layer is output:
                spread = torch.linalg.solve(gram[kept][:, kept], gram[kept]).float()
                weights[f"{name}.weight"] = output.weight.detach() @ spread.T
            elif layer.out_features in (before, 2 * before) and "att" not in name.removeprefix(prefix):
                rows = kept if layer.out_features == before else torch.cat([kept, kept + before])  # beside its gate
                weights |= {key: value[rows] for key, value in layer.state_dict(prefix=f"{name}.").items()}
    return _rebuilt(model, weights, **{name: width for name in _MLP_WIDTHS if hasattr(model.config, name)})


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
