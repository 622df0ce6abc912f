"""A small Llama, trained from scratch."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, TokenizersBackend

from stagelm import ranks
from stagelm.encoding import storage, training
from stagelm.encoding.training import Corpus, Normalization
from stagelm.errors import StagelmError, at_least
from stagelm.lightning_modules.base import BaseModule
from stagelm.models import Backbone, checksums, folders
from stagelm.training import defaults, trainers
from stagelm.training.defaults import Profile, Schedule

_CONTEXT_ON_A_LOADER = 2048


class TinyLM(BaseModule):
    """A `LlamaForCausalLM` with tied embeddings, trained from scratch.

    Beside these settings it takes those of `BaseModule`, such as `lr` and `optimizer`. Each of the five sizes
    that is null follows from the data, as in the recipe `tiny`.

    Args:
        tokenizer: bpe or hybrid, to train one on the stages' data; or a folder or hub name.
        vocab_size: The most tokens that a tokenizer trained here may have. A plain loader has no text to train one on,
            so the model then has this many tokens, and no tokenizer.
        hidden_size: The model's width.
        num_layers: Its depth.
        num_heads: Attention heads. Each gets an equal, even share of the width.
        intermediate_size: The width of the feed-forward layers.
        whitespace_only: For bpe: split on whitespace alone, so that a word with punctuation can be one token.
        normalization: For bpe: the Unicode form that text is put into. nfkc loses the difference between ² and 2.
        dropout: On the attention weights.
        weight_decay: AdamW's, on matrices only.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        context_length: The longest sequence. The default is the data's max_length, or 2,048 on a plain loader.
        zero_init: Begin with the last matrix of each attention and feed-forward layer at 0.
        embedding_lr_factor: The embedding, which is also the head, learns this many times as fast as the rest.
        add_prefix_space: For bpe: put a space before each text, so that its first word gets the usual tokens.
    """

    kind = "TinyLM"
    backbone: "_Llama"

    def __init__(
        self,
        tokenizer: str = "bpe",
        *,
        vocab_size: int | None = 868,
        hidden_size: int | None = 288,
        num_layers: int | None = 6,
        num_heads: int | None = 9,
        intermediate_size: int | None = 608,
        whitespace_only: bool = False,
        normalization: Normalization = "none",
        dropout: float = 0.0,
        weight_decay: float = 0.04,
        activation_checkpointing: bool = False,
        context_length: int | None = None,
        zero_init: bool = False,
        embedding_lr_factor: float | None = None,
        add_prefix_space: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(tokenizer, str | os.PathLike):
            raise StagelmError(
                "tokenizer must be bpe, hybrid, a folder or a hub name. Assign a loaded one to model.tokenizer."
            )
        at_least(1, hidden_size=hidden_size, num_layers=num_layers, num_heads=num_heads)
        at_least(1, intermediate_size=intermediate_size, context_length=context_length)
        at_least(0, embedding_lr_factor=embedding_lr_factor)
        if hidden_size and hidden_size % (2 * (num_heads or 1)):
            raise StagelmError(f"hidden_size ({hidden_size}) must be a multiple of twice num_heads ({num_heads or 1}).")
        if not 0 <= dropout < 1:
            raise StagelmError(f"dropout must be from 0 to below 1, but is {dropout}.")
        splitting = {"whitespace_only": whitespace_only, "add_prefix_space": add_prefix_space}
        training.refuse_bpe_options(str(tokenizer), **splitting, normalization=normalization != "none")
        shape = {"hidden_size": hidden_size, "num_layers": num_layers, "num_heads": num_heads}
        backbone = _Llama(
            str(tokenizer),
            vocab_size,
            splitting | {"normalization": normalization},
            shape | {"intermediate_size": intermediate_size},
            dropout,
            context_length,
            activation_checkpointing,
            zero_init,
            embedding_lr_factor,
        )
        super().__init__(backbone, weight_decay=weight_decay, **kwargs)
        self.save_hyperparameters(ignore="optimizer")
        self.save_hyperparameters(self._settings | {"tokenizer": str(tokenizer)})

    def suggested(self, data: Profile) -> Schedule:
        shape = defaults.new_model_shape(data, **self.backbone.shape)
        return defaults.for_new_model(data, shape["hidden_size"], shape["num_layers"])

    def build(self) -> None:
        data, backbone = trainers.data_of(self.trainer) if self._trainer else None, self.backbone
        if None in backbone.shape.values():
            if not (data and data.profile):
                raise StagelmError("A size that is null follows from the training files of a fit. Give it a number.")
            backbone.shape = defaults.new_model_shape(data.profile, **backbone.shape)
        super().build()
        self.hparams.update(backbone.shape, vocab_size=backbone.vocab_size or self.causal_lm.config.vocab_size)


@dataclass(eq=False)
class _Llama(Backbone):
    tokenizer_name: str
    vocab_size: int | None
    bpe_options: dict[str, Any]
    shape: dict[str, Any]
    dropout: float
    context: int | None
    activation_checkpointing: bool
    zero_init: bool
    embedding_lr_factor: float | None

    def __post_init__(self) -> None:
        super().__init__()
        self._is_created = False
        self._earlier_context = 0  # of a checkpoint; a stage that is added may need more

    @property
    def declared_context(self) -> int | None:
        return self.context

    def load_tokenizer(self, corpus: Corpus | None) -> TokenizersBackend | None:
        name = self.tokenizer_name
        if name in training.KINDS and corpus is None:
            return None
        if name in training.KINDS and self._is_created:
            raise StagelmError("This TinyLM was built on token ids alone, so it cannot read text. Set its tokenizer.")

        if corpus and name in training.KINDS:
            self.vocab_size = self.vocab_size or ranks.on_first(lambda: training.suitable_size(corpus, name))

        def make() -> dict[str, str]:
            if corpus and self.vocab_size and name in training.KINDS:
                return storage.to_texts(training.train_on(corpus, name, self.vocab_size, **self.bpe_options))
            for folder in (Path(name), Path(name, "model")):
                checksums.verify(folder, weights=False)
            return storage.to_texts(storage.load_tokenizer(name))

        return storage.from_texts(ranks.on_first(make))

    def create(self, max_length: int | None) -> LlamaForCausalLM:
        self.context = self.context or max(self._earlier_context, max_length or 0) or _CONTEXT_ON_A_LOADER
        self._is_created = True
        tokenizer = self.tokenizer
        config = LlamaConfig(
            vocab_size=len(tokenizer) if tokenizer else self.vocab_size or training.SMALLEST_VOCABULARY,
            max_position_embeddings=self.context,
            tie_word_embeddings=True,
            bos_token_id=tokenizer.bos_token_id if tokenizer else None,
            eos_token_id=tokenizer.eos_token_id if tokenizer else None,
            hidden_size=self.shape["hidden_size"],
            num_hidden_layers=self.shape["num_layers"],
            num_attention_heads=self.shape["num_heads"],
            intermediate_size=self.shape["intermediate_size"],
            attention_dropout=self.dropout,
        )
        model = LlamaForCausalLM(config)
        for name, weight in model.named_parameters():
            if self.zero_init and name.endswith(("o_proj.weight", "down_proj.weight")):
                nn.init.zeros_(weight)
        if self.activation_checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": False})
        return model

    def lr_factors(self, network: nn.Module) -> dict[nn.Parameter, float]:
        embedding = self.causal_lm(network).get_input_embeddings().weight
        return {} if self.embedding_lr_factor is None else {embedding: self.embedding_lr_factor}

    def state(self) -> dict[str, Any]:
        return {"context": self.context}

    def restore(self, state: dict[str, Any]) -> None:
        self._earlier_context = state["context"]

    def load(self, folder: Path) -> None:
        super().load(folder)
        self.context = LlamaConfig.from_pretrained(folder).max_position_embeddings

    def describe(self) -> folders.Record:
        name = self.tokenizer_name
        source = Path(name).name if Path(name).exists() else name
        return super().describe() | {"tokenizer": self.describe_tokenizer(source)}
