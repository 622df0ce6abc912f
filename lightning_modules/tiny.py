"""A small Llama, trained from scratch."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, TokenizersBackend

from stagelm import checkpoints, ranks, result
from stagelm.attention import TREE_ATTENTION, hidden_states
from stagelm.batch import Batch, Example
from stagelm.contracts import Answer, Corpus, data_of
from stagelm.errors import StagelmError, at_least
from stagelm.lightning_modules.base import BaseModule, OptimizerFactory
from stagelm.lightning_modules.language import answer_examples, next_token_outcome
from stagelm.lightning_modules.tallies import Outcome
from stagelm.tokenization import storage, training
from stagelm.tokenization.chat import ChatFormat
from stagelm.tokenization.training import Normalization

_SHOWN_ANSWERS = 5


class TinyLM(BaseModule):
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
        optimizer: Makes an optimizer from parameter groups, in place of AdamW. The stage sets its rate.
    """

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
        self.tokenizer: TokenizersBackend | None = None
        self.test_answers: list[Answer] = []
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
        """Take tokenizer and context from a checkpoint, before the data is tokenised."""
        state = checkpoint[checkpoints.STATE]
        stored = storage.from_texts(state["tokenizer"])
        if self.tokenizer is not None and self.tokenizer.get_vocab() != stored.get_vocab():
            raise StagelmError("The checkpoint has another tokenizer than this data gives. Was the data changed?")
        self.tokenizer, self._context = self.tokenizer or stored, state["context"]

    def restore_result(self, folder: Path) -> None:
        """Begin with the tokenizer and the weights of a `RUN/model`."""
        self.tokenizer, self._weights_folder = storage.load_tokenizer(folder), folder

    def build(self) -> None:
        if self.tokenizer is None or hasattr(self, "network"):  # `load_from_checkpoint` calls this too early
            return
        if self._context is None:
            data = data_of(self.trainer)
            self._context = data.context_length if data else 128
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
            self.network.gradient_checkpointing_enable({"use_reentrant": False})

    def blocks(self) -> Iterable[nn.Module]:
        return self.network.model.layers

    def configure_model(self) -> None:
        super().configure_model()
        register_fsdp_forward_method(self, "answer")

    def forward(self, batch: Batch) -> Outcome:
        return next_token_outcome(hidden_states(self.network.model, batch), self.network.lm_head, batch)

    @cached_property
    def _chat(self) -> ChatFormat:
        assert self.tokenizer
        return ChatFormat(self.tokenizer)

    @torch.no_grad()
    def answer(self, examples: Sequence[Example]) -> list[Answer]:
        return answer_examples(self.network, self._chat, examples)

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        super().test_step(batch, batch_idx, dataloader_idx)
        answers = self.answer([example for example in batch.examples if example.prompt_length])
        exact = torch.tensor(sum(answer.exact for answer in answers), device=self.device)
        self._means["test/{}"].add("exact_match", exact, len(answers))
        self.test_answers = ((self.test_answers if batch_idx else []) + answers)[:_SHOWN_ANSWERS]

    def save_model(self, folder: Path, record: dict[str, Any]) -> None:
        """Called on all ranks, since sharded weights are gathered."""
        weights = checkpoints.full_state(self)

        def write() -> None:
            assert self.tokenizer
            pad = self.tokenizer.eos_token_id if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id
            with torch.device("meta"):
                plain = LlamaForCausalLM(LlamaConfig.from_dict(self.network.config.to_dict()))
            plain.load_state_dict({name.removeprefix("network."): w for name, w in weights.items()}, assign=True)
            plain.tie_weights()
            plain.generation_config = GenerationConfig(
                bos_token_id=self.tokenizer.bos_token_id, eos_token_id=sorted(self._chat.stop_ids), pad_token_id=pad
            )
            source = self.hparams["tokenizer"]
            own = {
                "origin": "trained from scratch",
                "parameters": plain.num_parameters(),
                "tokenizer": {
                    "source": Path(source).name if Path(source).exists() else source,
                    "size": len(self.tokenizer),
                },
            }
            result.save(folder, plain, self.tokenizer, own | record)

        ranks.on_first(write)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        assert self.tokenizer
        checkpoint[checkpoints.STATE] |= {"tokenizer": storage.to_texts(self.tokenizer), "context": self._context}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.restore(checkpoint)
        self.build()
