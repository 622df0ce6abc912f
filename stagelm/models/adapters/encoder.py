"""The adapter for encoders such as BERT, which turn each text into one vector.

Every token of an encoder sees the later ones, so no prefix can be shared. Texts are packed side by side into rows.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel, TokenizersBackend
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED

from stagelm import ranks
from stagelm.batch import Batch, Ids, up_to_tokens
from stagelm.encoding.storage import open_tokenizer
from stagelm.errors import BadRowError
from stagelm.hardware import compute_dtype, fast_paths_are_on, placed
from stagelm.models.adapters import probes
from stagelm.models.adapters.base import BackboneAdapter, Capabilities, context_window
from stagelm.models.adapters.pooling import Pooling, PoolingMode

log = logging.getLogger(__name__)

_STEP = 32  # rows are a multiple of this wide, since a CPU plans each new matmul shape afresh
_NARROW = 256  # up to here, a CPU attends faster by two matmuls than by SDPA
_TOKENS_AT_ONCE = 2048
_PRESETS = {"attn": re.compile(r"\.(attention|attn)\."), "qv": re.compile(r"\.(query|value|[qv](_lin)?|Wqkv)$")}
_COUNT_FROM_THE_PAD_ID = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "data2vec-text", "mpnet")


def is_encoder(config: PreTrainedConfig) -> bool:
    return config.model_type in MASKED and not any(getattr(config, name, False) for name in ("is_decoder", "causal"))


def micro_batches(texts: Sequence[Ids]) -> list[list[Ids]]:
    """In order, as many at a time as can be read without gradients in little memory."""
    return list(up_to_tokens(texts, _TOKENS_AT_ONCE, lambda _, text: len(text)))


@dataclass(frozen=True)
class _Rows:
    """All are [rows, width]. Filler belongs to a text past the last."""

    tokens: Tensor
    positions: Tensor
    owners: Tensor

    @classmethod
    def of(cls, texts: Sequence[Ids], packed: bool, device: torch.device) -> Self:
        """The longest text first, each into the first row that has room."""
        width = max(map(len, texts))
        if packed:
            width += -width % _STEP
        table, used = np.zeros((3, len(texts), width), np.int64), np.zeros(len(texts), np.int64)
        table[2] = len(texts)
        for owner in sorted(range(len(texts)), key=lambda i: -len(texts[i])):
            text = texts[owner]
            row = np.argmax(used + len(text) <= width) if packed else owner
            table[:, row, used[row] : used[row] + len(text)] = text, np.arange(len(text)), np.full(len(text), owner)
            used[row] += len(text)
        return cls(*placed(np.ascontiguousarray(table[:, used > 0]), device))

    def split(self, size: int) -> list["_Rows"]:
        return list(map(_Rows, *(table.split(size) for table in (self.tokens, self.positions, self.owners))))


class EncoderAdapter(BackboneAdapter):
    """Its `hidden_states` has one row for each example. One that is longer than a window is read window by window."""

    pooling: Pooling
    unpooled_tokens = 0  # at the start of a window
    _packs = False
    _unused_part = "pooler"

    def declared_pooling(self, mode: PoolingMode | None) -> Pooling:
        config = self.load_config()
        context = (context_window(config) or 512) - _first_position(config)
        return Pooling.declared(self.stored, config, context, mode)

    def load_tokenizer(self) -> TokenizersBackend:
        tokenizer = open_tokenizer(self.base, self.revision, self.trust_remote_code)
        tokenizer.eos_token = tokenizer.eos_token or tokenizer.sep_token
        return tokenizer

    def load_model(
        self, dtype: torch.dtype | None = None, attention: str | None = None, device_map: Any = None
    ) -> PreTrainedModel:
        """Without the pooler of next-sentence prediction, and without dropout."""
        model: Any = super().load_model(dtype, attention, device_map)
        if hasattr(model, "pooler"):
            model.pooler = None
        for layer in model.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0
        return model

    def _auto_class(self, config: PreTrainedConfig) -> Any:
        return AutoModel

    def decoder(self, model: PreTrainedModel) -> nn.Module:
        return model

    def lora_targets(self, model: PreTrainedModel, wanted: str | Sequence[str]) -> list[str]:
        if not isinstance(wanted, str) or wanted not in _PRESETS:
            return super().lora_targets(model, wanted)
        return list(filter(_PRESETS[wanted].search, super().lora_targets(model, "all")))

    def make_room(self, model: PreTrainedModel, new_ids: Sequence[int], known_tokens: int) -> list[str]:
        return []

    def placeholder(self, kind: str) -> str:
        raise BadRowError(f"it has {kind}, but an encoder takes text alone")

    @torch.no_grad()
    def probe(self, model: PreTrainedModel, try_trees: bool = True) -> Capabilities:
        """Texts are packed if they then give the states that they give alone."""
        self._packs, self._attention = try_trees and fast_paths_are_on(), model.config._attn_implementation
        texts = [np.arange(5, 5 + length) % model.config.vocab_size for length in (9, 4, 14)]
        try:
            if self._packs:
                rows = _Rows.of(texts, True, model.device)
                alone = model(input_ids=torch.from_numpy(texts[1])[None].to(model.device)).last_hidden_state[0]
                self._packs = probes.is_close(self._states(model, rows)[rows.owners == 1], alone)
        except Exception:  # a model that builds its own mask can fail on ours in any way
            self._packs = False
        model.config._attn_implementation = self._attention
        if not self._packs:
            log.info(f"{self.base} gets plain padded rows, not several texts packed into a row")
        return Capabilities()

    def hidden_states(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        return self.pooled(model, [example.tokens for example in batch.examples])

    def pooled(self, model: PreTrainedModel, texts: Sequence[Ids]) -> Tensor:
        """[texts, hidden], in fp32. With no texts the model runs all the same, as the other ranks need it to."""
        size, device = self.pooling.window, model.device
        windows = [
            (i, text[start : start + size]) for i, text in enumerate(texts) for start in range(0, len(text), size)
        ]
        rows = _Rows.of([window for _, window in windows] or [np.zeros(1, np.int64)], self._packs, device)
        is_whole = torch.is_grad_enabled() or ranks.is_distributed()  # ranks must make equally many forward passes
        parts = [rows] if is_whole else rows.split(max(_TOKENS_AT_ONCE // rows.tokens.shape[1], 1))
        states = torch.cat([self._states(model, part) for part in parts]).flatten(0, 1).float()
        text_of_window = placed([*(i for i, _ in windows), len(texts), len(texts)], device)
        first = self.unpooled_tokens
        counts = rows.positions == first if self.pooling.mode == "cls" else rows.positions >= first
        owners = torch.where(counts, text_of_window[rows.owners], len(texts)).flatten()
        if self.pooling.mode == "max":
            pooled = states.new_zeros(len(texts) + 1, states.shape[1])
            return pooled.scatter_reduce(0, owners[:, None].expand_as(states), states, "amax", include_self=False)[:-1]
        shares = (owners == torch.arange(len(texts), device=device)[:, None]).float()
        with torch.autocast(device.type, enabled=False):
            return shares @ states / shares.sum(1, keepdim=True)

    def _states(self, model: Any, rows: _Rows) -> Tensor:
        """[rows, width, hidden]."""
        if not self._packs:
            is_text = rows.owners == rows.owners[:, :1]
            tokens = rows.tokens.masked_fill(~is_text, model.config.pad_token_id or 0)
            return model(input_ids=tokens, attention_mask=is_text.long()).last_hidden_state
        config, dtype = model.config, compute_dtype(model.device.type, model.dtype)

        def bias(visible: Tensor) -> Tensor:
            return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)

        same_text = rows.owners[:, None, :, None] == rows.owners[:, None, None, :]
        mask: Any = bias(same_text)
        if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
            columns = torch.arange(rows.tokens.shape[1], device=model.device)
            is_near = (columns[:, None] - columns).abs() <= config.sliding_window
            mask = {"full_attention": mask, "sliding_attention": bias(same_text & is_near)}
        is_narrow = rows.tokens.is_cpu and rows.tokens.shape[1] <= _NARROW
        config._attn_implementation = "eager" if is_narrow else self._attention
        positions = rows.positions + _first_position(config)
        return model(input_ids=rows.tokens, position_ids=positions, attention_mask=mask).last_hidden_state


def _first_position(config: PreTrainedConfig) -> int:
    return config.pad_token_id + 1 if config.model_type in _COUNT_FROM_THE_PAD_ID else 0
