"""Texts as vectors, from a frozen encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from stagelm import progress
from stagelm.decisions.encoder_layout import EncoderLayout
from stagelm.errors import StagelmError
from stagelm.hardware import has_native_bf16
from stagelm.models.adapters.encoder import EncoderAdapter, is_encoder, micro_batches
from stagelm.models.source import ModelSource
from stagelm.models.weights import for_inference

_CHARACTERS = 600  # from each end of a long text


def ends_of(text: str) -> str:
    return text if len(text) <= 2 * _CHARACTERS else f"{text[:_CHARACTERS]} {text[-_CHARACTERS:]}"


class Embedder:
    def __init__(self, base: str, device: str | None, trust_remote_code: bool) -> None:
        source = ModelSource.named(base, trust_remote_code, adapter="encoder")
        adapter = source.adapter
        if not (isinstance(adapter, EncoderAdapter) and is_encoder(adapter.load_config())):
            raise StagelmError(f"base must be an encoder, such as all-MiniLM-L6-v2, but {base} is none.")
        self._adapter, self._layout = adapter, EncoderLayout(source.tokenizer, adapter, adapter.declared_pooling(None))
        self._model = for_inference(source, device)
        adapter.probe(self._model)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        """[texts, size], each of length 1, on the CPU."""
        places = {text: place for place, text in enumerate(sorted(set(texts), key=lambda text: (len(text), text)))}
        batches, kind = micro_batches([self._layout.tokens(text) for text in places]), self._model.device.type
        with torch.autocast(kind, torch.bfloat16, enabled=has_native_bf16(kind)):
            parts = [
                self._adapter.pooled(self._model, part).cpu()
                for part in progress.shown(batches, "Comparing texts", "batches")
            ]
        vectors = torch.cat(parts) if parts else torch.zeros(0, self._model.config.hidden_size)
        return functional.normalize(vectors)[[places[text] for text in texts]]
