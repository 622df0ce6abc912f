"""Voxtral leaves its prompts to the package mistral-common, so its processor and tokenizer lack what these supply."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_FRAMES_A_TOKEN = 8
_AROUND = {"system": ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"], "user": ["[INST]", "[/INST]"], "assistant": ["", "</s>"]}

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% set marks = " + repr(_AROUND) + "[message.role] %}"
    "{{ marks[0] + message.content + marks[1] }}{% endfor %}"
)


def process(
    processor: Any, text: Sequence[str], audio: Sequence[Any], audio_kwargs: dict[str, Any], **_: Any
) -> dict[str, Tensor]:
    """Each clip is filled up to whole windows of 30 seconds."""
    extractor, (first, *rest) = processor.feature_extractor, text[0].split(processor.audio_token)
    options = {"padding": True, "truncation": False, "pad_to_multiple_of": extractor.n_samples} | audio_kwargs
    clips = [extractor(clip, return_tensors="pt", **options)["input_features"][0] for clip in audio]  # [bins, frames]
    spans = [processor.audio_token * (clip.shape[1] // _FRAMES_A_TOKEN) for clip in clips]
    expanded = first + "".join(span + after for span, after in zip(spans, rest, strict=True))
    ids = processor.tokenizer.backend_tokenizer.encode(expanded, add_special_tokens=False).ids
    windows = [window for clip in clips for window in clip.split(extractor.nb_max_frames, dim=1)]
    return {"input_ids": torch.tensor([ids]), "input_features": torch.stack(windows)}
