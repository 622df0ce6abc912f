"""What a draft learns from: its target's hidden states."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from stagelm import files
from stagelm.attention import TREE_ATTENTION
from stagelm.batch import Batch, Ids
from stagelm.errors import StagelmError
from stagelm.models import weights
from stagelm.models.dtypes import Frozen
from stagelm.models.source import ModelSource

FORMAT = 1  # part of the key of all that is cached; raise it whenever the same input would give other values


@contextmanager
def tapped(blocks: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    """Yields a list that collects the outputs of these blocks, as [positions, hidden], in the order that they run."""
    outputs: list[Tensor] = []

    def collect(_: nn.Module, __: Any, output: Any) -> None:
        outputs.append((output[0] if isinstance(output, tuple | list) else output).flatten(0, 1))

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(collect))
        yield outputs


class Target:
    def __init__(self, source: ModelSource, layers: Sequence[int], device: torch.device, frozen: Frozen) -> None:
        self.model: Any = weights.for_scoring(source, device, frozen)
        self._frozen = frozen
        self._adapter, self.context, self.fingerprint = source.adapter, source.context, source.fingerprint()
        # With a packed dtype alone, so that a run that resumes in another precision keeps its answers.
        packing = frozen.setting if frozen.is_packed else None
        self.key = files.digest([FORMAT, self.fingerprint.text, source.config().to_json_string(), packing])
        blocks = self._adapter.blocks(self.model)
        self._layers, self._blocks = list(layers), [blocks[layer] for layer in layers]
        self._folder: Path | None = None

    def logits(self, last: Tensor) -> Tensor:
        return self._adapter.logits(self.model, last)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(tokens)

    @property
    def bytes_per_token(self) -> int:
        return 4 * self.model.config.get_text_config().hidden_size * self.model.dtype.itemsize

    def cache_states(self, cache_dir: Path) -> Path:
        """From now on keep each example's states in a file. Returns their folder."""
        self._folder = files.make_private(cache_dir / "features") / files.digest(
            [self.key, self._layers, self._frozen.name]
        )
        self._folder.mkdir(0o700, exist_ok=True)
        return self._folder

    @torch.no_grad()
    def states(self, batch: Batch, cached: bool = True) -> tuple[Tensor, Tensor]:
        """For each node: the three blocks' outputs side by side, and the state that the target's head takes."""
        states = self._from_cache(batch, self._folder) if cached and self._folder else self._compute(batch)
        features, last = states.tensor_split([states.shape[1] // 4 * 3], dim=1)
        return features, last

    def _compute(self, batch: Batch) -> Tensor:
        with tapped(self._blocks) as outputs:
            last = self._adapter.hidden_states(self.model, batch)
        if len(outputs) != 3 or any(output.shape[1:] != last.shape[1:] for output in outputs):
            raise StagelmError(f"The blocks of {type(self.model).__name__} give no states that a draft could read.")
        decoder: Any = self._adapter.decoder(self.model)
        if decoder.config._attn_implementation != TREE_ATTENTION:
            places = batch.paths()[1]
            outputs = [output[places] for output in outputs]
        return torch.cat([*outputs, last], dim=1).to(self.model.dtype)

    def _from_cache(self, batch: Batch, folder: Path) -> Tensor:
        """States are rounded a little differently in another batch, so those first stored are the ones always used."""
        width = 4 * self.model.config.get_text_config().hidden_size
        states, computed = batch.tokens.new_zeros(len(batch.tokens), width, dtype=self.model.dtype), None
        for example, nodes in zip(batch.examples, batch.example_nodes, strict=True):
            path = folder / _file_name(example.tokens[: len(nodes)])
            stored = _read(path)
            if stored is None:
                computed = self._compute(batch) if computed is None else computed
                stored = computed[nodes]
                _write(path, stored)
            states[nodes] = stored.to(states.device)
        return states


def _file_name(tokens: Ids) -> str:
    return f"{hashlib.sha256(tokens.tobytes()).hexdigest()[:32]}.safetensors"


def _read(path: Path) -> Tensor | None:
    """None if it is missing or damaged."""
    with suppress(FileNotFoundError, SafetensorError), safe_open(path, "pt") as stored:
        states = stored.get_tensor("states")
        return states if stored.metadata() == _checksum(states) else None
    return None


def _checksum(states: Tensor) -> dict[str, str]:
    values = states.cpu().contiguous().view(torch.uint8).numpy()
    return {"checksum": f"{states.dtype} {list(states.shape)} {files.fast_hash(values)}"}


def _write(path: Path, states: Tensor) -> None:
    """Two ranks may hold equal examples, so each writes under a name of its own."""
    partial = path.with_suffix(f".{os.urandom(4).hex()}")
    try:
        save_file({"states": states}, partial, _checksum(states))
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        partial.unlink(missing_ok=True)
        raise StagelmError(f"Could not write {path}: {error}. Make room, or set feature_cache_gb to 0.") from error
