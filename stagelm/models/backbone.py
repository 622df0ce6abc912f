"""What a module trains, apart from how it learns."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import TokenizersBackend
from transformers.pytorch_utils import Conv1D

from stagelm.encoding import storage
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.training import Corpus
from stagelm.errors import StagelmError
from stagelm.kernels.packed import PackedLinear
from stagelm.models import folders
from stagelm.models.adapters.base import BackboneAdapter, Capabilities, TextOnlyAdapter
from stagelm.models.lineage import with_lineage
from stagelm.models.source import ModelSource
from stagelm.models.stopping import declared_stop_ids
from stagelm.models.weights import for_inference

_EXTRAS = "extra_weights.safetensors"
_WITH_OUR_KERNELS = 0.6
_WITHOUT_OUR_KERNELS = 2.5  # times as many activations are kept


class Backbone:
    """Makes a module's tokenizer and network, and stores them.

    For a Transformers decoder of your own, subclass it and write `load_tokenizer` and `create`.
    """

    usual_length = 0  # tokens in an example, if that should be more than the data's default

    def __init__(self) -> None:
        self.tokenizer: TokenizersBackend | None = None
        self.capabilities = Capabilities()
        self.stored_extras: dict[str, Tensor] = {}  # from a result: the weights of a module's layers beside its network
        self.is_outdated = False  # a checkpoint has shown that the network must be built anew
        self.device = torch.device("cpu")  # where the network will be trained
        self.in_float16 = False  # how it will compute there
        self.router_loss = 0.0  # the weight of the balancing loss of a mixture of experts
        self.context_limit = sys.maxsize  # that another model sets, such as a teacher
        self.reserved_tokens = 0  # of the context, which no example may take
        self._chat_format: ChatFormat | None = None
        self._result: ModelSource | None = None

    @property
    def adapter(self) -> BackboneAdapter:
        """Knows the network's parts: its decoder, blocks and head."""
        return TextOnlyAdapter()

    def load_tokenizer(self, corpus: Corpus | None) -> TokenizersBackend | None:
        """`corpus` is the training text, if the data has any. All ranks call this together."""
        raise NotImplementedError

    def prepare_tokenizer(self, corpus: Corpus | None) -> TokenizersBackend | None:
        if self.tokenizer is None:
            self.tokenizer = self.load_tokenizer(corpus)
        return self.tokenizer

    def chat(self, network: nn.Module) -> ChatFormat:
        """How the network is prompted, and where its answers end."""
        if self.tokenizer is None:
            raise StagelmError("To write text, the model needs a tokenizer. Set that to a folder or a hub name.")
        if self._chat_format is None:
            storage.set_template(self.tokenizer, None)
            self._chat_format = ChatFormat(self.tokenizer, self.adapter.placeholder)
            self._chat_format.stop_ids |= declared_stop_ids(self.causal_lm(network))
        return self._chat_format

    @property
    def declared_context(self) -> int | None:
        """As far as it is known before the network is built."""
        return self.capabilities.context_window

    @property
    def usable_context(self) -> int:
        return min(self.capabilities.context_window or sys.maxsize, self.context_limit)

    def check_length(self, longest: int) -> None:
        """Refuse data whose longest example does not fit."""
        room = self.usable_context - self.reserved_tokens
        if longest > room:
            raise StagelmError(f"The data has examples longer than the model's context. Set max_length to {room}.")

    def create(self, max_length: int | None) -> nn.Module:
        """A causal language model with new weights, for `self.tokenizer` and for the data's `max_length`."""
        raise NotImplementedError

    def build(self, max_length: int | None) -> nn.Module:
        """The network, ready to be trained: probed, and with the weights of a result if one was named."""
        model: Any = self.create(max_length)
        if self._result:
            model.load_state_dict(for_inference(self._result, "cpu").state_dict())
        self.capabilities = self.adapter.probe(model.eval())
        return model.train()

    def causal_lm(self, network: nn.Module) -> Any:
        """The Transformers model, which PEFT may have wrapped."""
        return network.get_base_model() if isinstance(network, PeftModel) else network

    def blocks(self, network: nn.Module) -> Sequence[nn.Module]:
        """The parts that FSDP gathers one at a time. Tied weights must stay outside them."""
        return self.adapter.blocks(self.causal_lm(network))

    def hidden_weights(self, network: nn.Module) -> list[nn.Parameter]:
        """Those that are neither an embedding nor a head. Muon takes the matrices among them."""
        return [weight for block in self.blocks(network) for weight in block.parameters()]

    def activations_per_token(self, network: nn.Module) -> float:
        return max(sum(count_activations(block, self.device.type == "cpu") for block in self.blocks(network)), 1)

    def materialize(self, network: nn.Module, block: nn.Module, bf16: bool) -> None:
        """Bring a block's weights into memory as they are to be trained. It is sharded before the next is touched."""

    def lr_factors(self, network: nn.Module) -> dict[nn.Parameter, float]:
        """For the weights that learn at another rate than the stage's."""
        return {}

    # Checkpoints and the result

    def state(self) -> dict[str, Any]:
        """What a checkpoint needs, beside the tokenizer, to build the same network again. Primitives only."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Take `state` back."""

    def restore_tokenizer(self, texts: dict[str, str] | None) -> None:
        stored = storage.from_texts(texts) if texts else None
        if self.tokenizer and stored and self.tokenizer.get_vocab() != stored.get_vocab():
            raise StagelmError("The checkpoint has another tokenizer than these settings and this data give.")
        loaded = self.tokenizer
        if loaded and stored and storage.has_fixed_regex(loaded) and _splits(loaded) != _splits(stored):
            raise StagelmError(
                "The checkpoint was trained without fix_mistral_regex. To keep its token ids, call "
                "module.restore(torch.load(CHECKPOINT)) before the module is used. `stagelm fit` does so by itself."
            )
        self.tokenizer = self.tokenizer or stored

    def read_result(self, folder: Path) -> None:
        """Begin with the tokenizer and the weights of a `RUN/model`."""
        self.stored_extras = load_file(folder / _EXTRAS) if (folder / _EXTRAS).exists() else {}
        self.load(folder)

    def load(self, folder: Path) -> None:
        self._result = ModelSource(folder)
        self.tokenizer = self._result.tokenizer

    def describe(self) -> folders.Record:
        """For `stagelm.json`."""
        return {"origin": "trained from scratch", "tokenizer": self.describe_tokenizer("own")}

    def describe_tokenizer(self, source: str) -> folders.Record | None:
        return None if self.tokenizer is None else {"source": source, "size": len(self.tokenizer)}

    def write_result(self, folder: Path, network: nn.Module, state: dict[str, Tensor], record: folders.Record) -> None:
        """`state` is the whole module's, gathered from all ranks."""
        weights = {name.removeprefix("network."): value for name, value in state.items() if name.startswith("network.")}
        extras = {name: value for name, value in state.items() if not name.startswith("network.")}
        with folders.writing(folder, with_lineage(record)) as partial:
            self.save(partial, network, weights, extras)
            if extras:
                save_file(extras, partial / _EXTRAS)

    def save(self, folder: Path, network: nn.Module, weights: dict[str, Tensor], extras: dict[str, Tensor]) -> None:
        """Fill the result's folder. It takes out of `extras` those that it stores itself."""
        folders.save_pretrained(folder, network, self.tokenizer, state_dict=weights)


def count_activations(block: nn.Module, on_cpu: bool) -> float:
    """How many a token's backward pass needs, from the inputs and outputs of the linear layers."""
    total = 0
    for layer in (layer for name, layer in block.named_modules() if "lora_" not in name):
        if isinstance(layer, nn.Linear | PackedLinear):
            total += layer.in_features + layer.out_features
        elif isinstance(layer, Conv1D):
            total += sum(layer.weight.shape)
    has_dropout = any(getattr(part, "attention_dropout", 0) for part in block.children())  # then the stock block runs
    has_our_kernels = on_cpu and "forward" in vars(block) and not has_dropout
    return total * (_WITH_OUR_KERNELS if has_our_kernels else _WITHOUT_OUR_KERNELS)


def _splits(tokenizer: TokenizersBackend) -> bytes:
    return tokenizer.backend_tokenizer.pre_tokenizer.__getstate__()
