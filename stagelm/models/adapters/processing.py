"""From a row of tokens with placeholders to what a multimodal model takes.

The model's processor never sees users' text. It gets the row's skeleton, in which each stretch of text is one
stand-in token, and the real tokens are put back into its output.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers.video_utils import VideoMetadata

from stagelm.batch import Ids
from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.media import TYPES, Media, load_audio, load_image, load_video
from stagelm.models.adapters.families import MediaFamily, Options
from stagelm.models.adapters.spool import Spool

_BY_TOKEN = ("input_ids", "mm_token_type_ids", "token_type_ids", "cross_attention_mask")


@dataclass(frozen=True)
class MediaInputs:
    tensors: dict[str, Tensor]  # the arguments of the model's `forward`, for a batch of one row
    places: Tensor  # for each token of the row, where it stands once the placeholders are expanded

    def __len__(self) -> int:
        return self.tensors["input_ids"].shape[1]

    def on(self, model: Any) -> dict[str, Tensor]:
        cast = [name for name in self.tensors if name.startswith("pixel_values") or name == "input_features"]
        return {name: x.to(model.device, model.dtype if name in cast else None) for name, x in self.tensors.items()}


class MediaProcessor:
    def __init__(self, processor: Any, family: MediaFamily, options: Options) -> None:
        self.processor, self._family, self._options = processor, family, options
        frames = options.get("video", {}).get("num_frames", 1)
        if type(frames) is not int or frames < 1 or "fps" in options.get("video", {}):
            raise StagelmError("media_options: a video's frames are set by num_frames alone, which must be at least 1.")
        self.placeholders = {kind: text.format(p=processor) for kind, text in family.placeholders.items()}
        tokenizer = processor.tokenizer
        self._ids = {kind: tokenizer.encode(text, add_special_tokens=False) for kind, text in self.placeholders.items()}
        self.marker_ids = {token for ids in self._ids.values() for token in ids}
        self._stand_in = tokenizer.bos_token or tokenizer.eos_token  # some processors add a BOS if they find none
        self._stand_in_id = tokenizer.convert_tokens_to_ids(self._stand_in)
        self._processed = Spool()

    def inputs(self, tokens: Ids, media: Sequence[Media]) -> MediaInputs:
        runs = [(is_media, list(run)) for is_media, run in groupby(tokens.tolist(), self.marker_ids.__contains__)]
        markers = [token for is_media, run in runs if is_media for token in run]
        if markers != [token for item in media for token in self._ids[item.type]]:
            raise BadRowError("its placeholders do not match its media; does the chat template show each once?")
        names = self.processor.tokenizer.convert_ids_to_tokens
        text = "".join("".join(names(run)) if is_media else self._stand_in for is_media, run in runs)
        output = self._processed.get((text, *(item.stamp() for item in media)), lambda: self._process(text, media))
        skeleton = output["input_ids"][0].tolist()
        parts = [list(part) for _, part in groupby(range(len(skeleton)), lambda i: skeleton[i] == self._stand_in_id)]
        sources: list[int] = []  # for each final position, its place in the skeleton
        places: list[int] = []
        ids: list[int] = []
        for (is_media, run), part in zip(runs, parts, strict=True):
            ids += [skeleton[i] for i in part] if is_media else run
            sources += part if is_media else part * len(run)
            places += [len(ids) - 1] * len(run) if is_media else range(len(ids) - len(run), len(ids))
        tensors = {name: value[:, sources] if name in _BY_TOKEN else value for name, value in output.items()}
        return MediaInputs(tensors | {"input_ids": torch.tensor([ids])}, torch.tensor(places))

    @torch.autocast("cpu", enabled=False)  # it may be called within a forward pass
    def _process(self, skeleton: str, media: Sequence[Media]) -> dict[str, Tensor]:
        images = [load_image(item) for item in media if item.type == "image"]
        videos = [load_video(item, self._pick_frames) for item in media if item.type == "video"]
        if images and videos and not self._family.mixes:
            raise BadRowError("it has both an image and a video, but the model takes one or the other")
        budget = self._family.budget(len(images), len(videos))
        options = {kind: budget.get(kind, {}) | self._options.get(kind, {}) for kind in TYPES}
        arguments: dict[str, Any] = {"images": [images], "images_kwargs": options["image"]} if images else {}
        if videos:
            frames, metadata = map(list, zip(*videos, strict=True))
            sampled = {"do_sample_frames": False, "video_metadata": metadata, "return_metadata": True}
            arguments |= {"videos": frames, "videos_kwargs": options["video"] | sampled}
        clips = [item for item in media if item.type == "audio"]
        if clips:
            rate = self.processor.feature_extractor.sampling_rate
            arguments["audio"] = [load_audio(item, rate, self._family.audio_seconds) for item in clips]
            arguments["audio_kwargs"] = options["audio"] | {"sampling_rate": rate}
        call = partial(self._family.process, self.processor) if self._family.process else self.processor
        try:
            as_it_is = {"add_special_tokens": False, "sanitize_control_tokens": False}
            output = call(text=[skeleton], return_tensors="pt", **as_it_is, **arguments)
        except (TypeError, StrictDataclassError) as error:
            if not self._options:
                raise
            raise StagelmError(f"The model's processor refuses media_options: {printable(str(error), 300)}") from error
        except ValueError as error:  # as for an image that is too thin to cut into patches
            names = printable(", ".join(map(str, media)), 200)
            raise BadRowError(f"the model's processor refuses {names}: {printable(str(error), 200)}") from error
        return {name: value for name, value in output.items() if isinstance(value, Tensor) and name != "attention_mask"}

    def _pick_frames(self, metadata: VideoMetadata) -> list[int]:
        """The processor's own choice, thinned out or repeated to the number that is wanted."""
        sampler = self.processor.video_processor
        count = self._options.get("video", {}).get("num_frames", self._family.frames)
        wanted: dict[str, Any] = {"num_frames": min(count, metadata.total_num_frames)}
        if self._family.samples_by_rate:
            fps = (count + 1e-6) / (metadata.duration or 1)
            wanted |= {"fps": fps, "temporal_patch_size": sampler.temporal_patch_size}
        picked = np.unique(np.asarray(sampler.sample_frames(metadata, **wanted)))
        return picked[np.linspace(0, len(picked) - 1, count).round().astype(int)].tolist()
