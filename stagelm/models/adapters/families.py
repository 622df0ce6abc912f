"""What differs between the families of models that take images, video or audio."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stagelm.models.adapters import voxtral

Options = dict[str, dict[str, Any]]  # by media type: arguments for its processor


def _no_budget(images: int, videos: int) -> Options:
    return {}


@dataclass(frozen=True)
class MediaFamily:
    """How a kind of model takes media.

    Args:
        placeholders: For each media type, the text that its processor expands. `{p}` is the processor.
        frames: How many frames of a video the model sees.
        samples_by_rate: Its processor picks frames by their rate a second, not by their number.
        mixes: One record may have both images and video.
        budget: Arguments for the processors, given how many images and videos one record has.
        image_settings: Attributes to set on the image processor. They are saved with the model.
        cross_attention: The class name of the decoder's layers that run only on records with media.
        audio_seconds: The longest audio that the model takes.
        process: Stands in for calling the processor. It is given that, and the arguments of the call.
        chat_template: For a model that comes with none.
    """

    placeholders: Mapping[str, str]
    frames: int = 8
    samples_by_rate: bool = False
    mixes: bool = True
    budget: Callable[[int, int], Options] = _no_budget
    image_settings: Mapping[str, Any] = field(default_factory=dict)
    cross_attention: str | None = None
    audio_seconds: float = 30
    process: Callable[..., Mapping[str, Any]] | None = None
    chat_template: str | None = None


def _shared_pixels(images: int, videos: int) -> Options:
    """256 tokens for a record's images together, and 512 for its videos."""
    totals = {"image": 512 * 512 // max(images, 1), "video": 1024 * 1024 // max(videos, 1)}
    least = 64 * 64
    return {kind: {"size": {"shortest_edge": least, "longest_edge": max(n, 8 * least)}} for kind, n in totals.items()}


def _shared_tokens(images: int, videos: int) -> Options:
    """512 tokens for all of a record's media. Eight frames make four groups of tokens."""
    share = max(512 // (images + videos), 4)
    return {"image": {"max_image_tokens": share}, "video": {"max_video_frame_tokens": share // 4}}


_IMAGE = {"image": "{p.image_token}"}
_BOTH = _IMAGE | {"video": "{p.video_token}"}
_GEMMA = MediaFamily(_BOTH | {"audio": "{p.audio_token}"}, frames=4)
_QWEN = MediaFamily(
    {kind: "{p.vision_start_token}" + token + "{p.vision_end_token}" for kind, token in _BOTH.items()},
    budget=_shared_pixels,
)

FAMILIES = {
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "gemma4": _GEMMA,
    "gemma4_unified": _GEMMA,
    "muse_glimmer": MediaFamily(_BOTH, samples_by_rate=True, budget=_shared_tokens),
    "glm4v": MediaFamily(
        {kind: f"<|begin_of_{kind}|>{token}<|end_of_{kind}|>" for kind, token in _BOTH.items()},
        samples_by_rate=True,
        mixes=False,
    ),
    "mllama": MediaFamily(_IMAGE, cross_attention="MllamaCrossAttentionDecoderLayer"),
    "mistral3": MediaFamily(_IMAGE),
    "idefics3": MediaFamily(_IMAGE, image_settings={"do_image_splitting": False}),
    "qwen2_audio": MediaFamily({"audio": "{p.audio_bos_token}{p.audio_token}{p.audio_eos_token}"}),
    "voxtral": MediaFamily(
        {"audio": "[BEGIN_AUDIO]{p.audio_token}"},
        audio_seconds=40 * 60,
        process=voxtral.process,
        chat_template=voxtral.TEMPLATE,
    ),
}
