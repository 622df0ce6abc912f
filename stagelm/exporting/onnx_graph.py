"""All of a classifier in one graph: a long text's windows, the encoder, pooling, calibration and what is in scope."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stagelm.decisions import scope
from stagelm.decisions.abstention import Abstention
from stagelm.decisions.encoder_layout import EncoderLayout
from stagelm.decisions.linear_head import LinearHead


class ClassifierGraph(nn.Module):
    """It takes whole texts, each framed once by the tokenizer, and padded on the right."""

    def __init__(self, encoder: Any, layout: EncoderLayout, head: LinearHead, abstention: Abstention) -> None:
        super().__init__()
        assert layout.table
        self.encoder, self._pooling, self._frame = encoder, layout.pooling, layout.frame
        self._is_multi_label, self._limit = layout.columns.multi_label, abstention.limit
        self.weight, self.bias = (weight.detach() / head.temperature for weight in (head.weight, head.bias))
        self.clusters = abstention.clusters.float().T.contiguous()
        self.is_out_of_scope = torch.tensor([scope.is_out_of_scope(label) for label in layout.table.keys])
        self.output_names = ["probabilities", *(["out_of_scope", "out_of_scope_score"] if self._limit else [])]

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, ...]:
        vectors = functional.normalize(self._pooled(input_ids, attention_mask))
        logits = torch.addmm(self.bias, vectors, self.weight.T)
        probabilities = logits.sigmoid() if self._is_multi_label else logits.softmax(1)
        if not self._limit:
            return (probabilities,)
        limit, (confidence, choice) = self._limit, probabilities.max(1)
        signs = scope.signs(1 - (vectors @ self.clusters).amax(1), confidence).float()
        score = ((signs - limit.means.float()) * limit.weights.float()).sum(1) - limit.highest
        return probabilities, (score > 0) | (self.is_out_of_scope[choice] & (not self._is_multi_label)), score

    def _pooled(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Tensors are [texts, windows, positions]."""
        (head, tail, unpooled), size, width = self._frame, self._pooling.window, input_ids.shape[1]
        room, lengths = size - head - tail, attention_mask.sum(1)[:, None, None]
        window = torch.arange((torch.sym_max(width - head - tail, 1) + room - 1) // room)[None, :, None]
        position = torch.arange(torch.sym_min(width, size))[None, None, :]
        held = (lengths - head - tail - window * room).clamp(0, room)
        beyond = torch.where(position < head + held, window * room, lengths - tail - head - held)
        is_text = position < head + held + tail
        sources = torch.where((position < head) | ~is_text, position, position + beyond)
        tokens = input_ids.gather(1, sources.flatten(1)).view_as(sources)
        tokens = tokens.masked_fill(~is_text, self.encoder.config.pad_token_id or 0)
        states = self.encoder(input_ids=tokens.flatten(0, 1), attention_mask=is_text.flatten(0, 1).long())[0]
        is_pooled = position == unpooled if self._pooling.mode == "cls" else position >= unpooled
        counts = (is_pooled & is_text & ((held > 0) | (window == 0)))[..., None]
        states = states.view(*tokens.shape, states.shape[-1])
        if self._pooling.mode == "max":
            return states.masked_fill(~counts, -torch.inf).amax((1, 2))
        return (states * counts).sum((1, 2))  # its length does not matter


class Int8Embedding(nn.Module):
    """Each row has a scale of its own."""

    def __init__(self, table: nn.Embedding) -> None:
        super().__init__()
        self.scales = table.weight.detach().abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        self.rows = (table.weight.detach() / self.scales).round().to(torch.int8)

    def forward(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self.rows).float() * functional.embedding(ids, self.scales)


def with_int8_embeddings(encoder: Any) -> Any:
    encoder = copy.deepcopy(encoder)
    for parent in list(encoder.modules()):
        for name, table in parent.named_children():
            if type(table) is nn.Embedding and table.num_embeddings > 64:
                setattr(parent, name, Int8Embedding(table))
    return encoder
