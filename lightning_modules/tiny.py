"""A small Llama, trained from scratch."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, TokenizersBackend

from stagelm import checkpoints, ranks, result
from stagelm.attention import TREE_ATTENTION, hidden_states
from stagelm.batch import Batch
from stagelm.contracts import Corpus, data_of
from stagelm.errors import StagelmError, at_least
from stagelm.lightning_modules.answering import Answering, generation_config
from stagelm.lightning_modules.base import BaseModule
from stagelm.lightning_modules.loss import next_token_outcome
from stagelm.lightning_modules.optimizers import OptimizerFactory
from stagelm.lightning_modules.tallies import Outcome
from stagelm.tokenization import storage, training
from stagelm.tokenization.training import Normalization


class TinyLM(Answering, BaseModule):
    """A `LlamaForCausalLM` with tied embeddings, trained from scratch. Its context is the data's `max_length`.

    Args:
        tokenizer: bpe or hybrid, to train one on the stages' data; or a folder or hub name.
        vocab_size: The most tokens that a tokenizer trained here may have.
        hidden_size: The model's width.
        num_layers: Its depth.
        num_heads: Attention heads. Each gets an equal, even share of the width.
        intermediate_size: The width of the feed-forward layers.
        whitespace_only: For bpe: split on whitespace alone, so that a word with punctuation can be one token.
        normalization: For bpe: the Unicode form that text is put into.
        dropout: On the attention weights.
        weight_decay: AdamW's, on matrices only.
        betas: AdamW's.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        compile: Put each block through torch.compile. Meant for GPUs; on a CPU our own kernels are faster.
        optimizer: Makes an optimizer from parameter groups, in place of AdamW. The stage sets its rate.
    """

    kind = "TinyLM"
    network: LlamaForCausalLM

    def __init__(
        self,
        tokenizer: str = "bpe",
        vocab_size: int = 868,
        hidden_size: int = 288,
        num_layers: int = 6,
        num_heads: int = 9,
        intermediate_size: int = 608,
        whitespace_only: bool = False,
        normalization: Normalization = "nfkc",
        dropout: float = 0.0,
        weight_decay: float = 0.04,
        betas: tuple[float, float] = (0.9, 0.95),
        activation_checkpointing: bool = False,
        compile: bool = False,
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        super().__init__(optimizer, weight_decay, betas)
        at_least(1, hidden_size=hidden_size, num_layers=num_layers, num_heads=num_heads)
        at_least(1, intermediate_size=intermediate_size)
        if hidden_size % (2 * num_heads):
            raise StagelmError(f"hidden_size ({hidden_size}) must be a multiple of twice num_heads ({num_heads}).")
        if not 0 <= dropout < 1:
            raise StagelmError(f"dropout must be from 0 to below 1, but is {dropout}.")
        tokenizer = str(tokenizer)
        training.refuse_bpe_options(tokenizer, whitespace_only=whitespace_only, normalization=normalization != "nfkc")
        self.save_hyperparameters(ignore="optimizer", logger=False)
        self._context: int | None = None
        self._weights_folder: Path | None = None

    def prepare_tokenizer(self, corpus: Corpus) -> TokenizersBackend:
        if self.tokenizer is None:
            self.tokenizer = storage.from_texts(ranks.on_first(lambda: storage.to_texts(self._make_tokenizer(corpus))))
        return self.tokenizer

    def _make_tokenizer(self, corpus: Corpus) -> TokenizersBackend:
        kind = self.hparams["tokenizer"]
        if kind not in training.KINDS:
            return storage.load_tokenizer(kind)
        options = {name: self.hparams[name] for name in ("whitespace_only", "normalization")}
        return training.train_on(corpus, kind, self.hparams["vocab_size"], **options)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        super().restore(checkpoint)
        self._context = checkpoint[checkpoints.STATE]["context"]

    def restore_result(self, folder: Path) -> None:
        """Begin with the tokenizer and the weights of a `RUN/model`."""
        self.tokenizer, self._weights_folder = storage.load_tokenizer(folder), folder
        self._context = LlamaConfig.from_pretrained(folder).max_position_embeddings

    def build(self) -> None:
        if self._context is None:
            data = data_of(self.trainer)
            self._context = data.context_length if data else 128
        self.check_context(self._context)
        config = LlamaConfig(
            vocab_size=len(self.tokenizer),
            hidden_size=self.hparams["hidden_size"],
            num_hidden_layers=self.hparams["num_layers"],
            num_attention_heads=self.hparams["num_heads"],
            intermediate_size=self.hparams["intermediate_size"],
            attention_dropout=self.hparams["dropout"],
            max_position_embeddings=self._context,
            tie_word_embeddings=True,
            bos_token_id=self.tokenizer.bos_token_id,
            eos_token_id=self.tokenizer.eos_token_id,
        )
        self.network = LlamaForCausalLM(config)
        self.network.set_attn_implementation(TREE_ATTENTION)
        if self._weights_folder:
            self.network.load_state_dict(result.load_model(self._weights_folder, "cpu").state_dict())
        if self.hparams["activation_checkpointing"]:
            self.network.activation_checkpointing_enable({"use_reentrant": False})

    def blocks(self) -> Iterable[nn.Module]:
        return self.network.model.layers

    def forward(self, batch: Batch) -> Outcome:
        hidden, head = hidden_states(self.network.model, batch), self.network.lm_head
        return next_token_outcome(hidden, head, head.parameters(), head.out_features, batch)

    def save_model(self, folder: Path, step: int, valid_loss: float | None) -> None:
        """Called on all ranks, since sharded weights are gathered."""
        weights = checkpoints.full_state(self, "network.")
        source = self.hparams["tokenizer"]
        source = Path(source).name if Path(source).exists() else source
        record = self.record("trained from scratch", source, step, valid_loss)
        self.network.generation_config = generation_config(self._chat)
        ranks.on_first(lambda: result.save(folder, self.network, self.tokenizer, record, state_dict=weights))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.STATE]["context"] = self._context
