"""Images, video and audio, in local files or data URLs. Pillow and PyAV are imported only when one is opened."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any
from urllib.request import DataHandler, Request

import numpy as np
from numpy.typing import NDArray
from transformers.video_utils import VideoMetadata

from stagelm.errors import BadRowError, StagelmError, printable

FOLDER_FILE = ".stagelm-media"  # beside a copy of some rows, it names the folder that their paths start from
TYPES = ("image", "video", "audio")
INSTALL = "Images, video and audio need the vision extra, which is: pip install pillow av torchvision"

_MOST_BYTES = {"image": 100_000_000, "video": 2_000_000_000, "audio": 1_000_000_000}
_MOST_PIXELS = 64_000_000  # in an image, or in a frame
_MOST_FRAMES = 200_000
_LEAST_SECONDS = 0.1
_AUDIO_FORMATS = "wav,flac,mp3,ogg,aac,aiff,mov,matroska"


@dataclass(frozen=True)
class Media:
    type: str
    uri: str

    @property
    def is_inline(self) -> bool:
        return self.uri[:5].lower() == "data:"

    @cached_property
    def name(self) -> str:
        """Short, and the same wherever the data lies."""
        return (
            f"data URL {hashlib.sha256(self.uri.encode()).hexdigest()[:16]}" if self.is_inline else Path(self.uri).name
        )

    def __str__(self) -> str:
        return self.name if self.is_inline else self.uri

    def under(self, folder: Path) -> "Media":
        if self.is_inline:
            return self
        if (folder / FOLDER_FILE).is_file():
            folder /= os.fsdecode((folder / FOLDER_FILE).read_bytes())
        return Media(self.type, str((folder / self.uri).absolute()))

    def stamp(self) -> tuple[str, str, int, int]:
        """Changes when the file does."""
        if self.is_inline:
            return self.type, self.name, len(self.uri), 0
        try:
            status = Path(self.uri).stat()
        except OSError:
            return self.type, self.uri, -1, -1
        return self.type, self.uri, status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)


@contextmanager
def _opening(media: Media) -> Iterator[Path | io.BytesIO]:
    name = f"its {media.type} {printable(str(media), 200)}"
    try:
        if not media.is_inline and not Path(media.uri).is_file():
            raise BadRowError("does not exist")
        if media.stamp()[2] > _MOST_BYTES[media.type]:
            raise BadRowError(f"is larger than the limit of {_MOST_BYTES[media.type] // 10**6:,} MB")
        if media.is_inline:
            yield io.BytesIO(DataHandler().data_open(Request(media.uri)).read())
        else:
            yield Path(media.uri).absolute()
    except ImportError as error:
        raise StagelmError(INSTALL) from error
    except BadRowError as error:
        raise BadRowError(f"{name} {error}") from error
    except Exception as error:  # a damaged file can fail a decoder in many ways
        cause = printable(str(getattr(error, "strerror", None) or error), 100)
        raise BadRowError(f"{name} cannot be read: {cause}") from error


def _container(source: Path | io.BytesIO, **options: str) -> Any:
    """A playlist must not reach the network; nor, from within a row, any file."""
    import av

    if isinstance(source, Path):
        return av.open(str(source), container_options=options | {"protocol_whitelist": "file"})
    return av.open(io.BytesIO(source.getvalue()), "r", container_options=options | {"protocol_whitelist": "none"})


def _check_pixels(width: int, height: int) -> None:
    if width * height > _MOST_PIXELS:
        raise BadRowError(f"has {width:,} x {height:,} pixels, more than the limit of {_MOST_PIXELS:,}")


def load_image(media: Media) -> Any:
    """Upright and in RGB, with white behind what is transparent."""
    with _opening(media) as source:
        from PIL import Image, ImageOps

        with Image.open(source, formats=["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"]) as file:
            _check_pixels(*file.size)
            image = ImageOps.exif_transpose(file)
        # `convert` would clip deep greys, not scale them.
        if image.mode.startswith("I;16") or (image.mode, file.format) == ("I", "PPM"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode in ("I", "F"):
            raise BadRowError("has 32 bits a pixel, whose range is not known; save it with 8 or 16")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _count_frames(packets: Iterator[Any]) -> int:
    """Many containers state no number, or a wrong one. In a clip that was cut out of a longer video, frames from before
    the first key frame cannot be decoded."""
    whole = dropwhile(lambda packet: not packet.is_keyframe, (packet for packet in packets if packet.size))
    times = [(packet.pts, packet.is_discard) for packet in whole]
    start = times[0][0] if times else None
    return sum(not is_discarded and (time is None or start is None or time >= start) for time, is_discarded in times)


def load_video(media: Media, pick: Callable[[VideoMetadata], Sequence[int]]) -> tuple[NDArray[np.uint8], VideoMetadata]:
    """The frames that `pick` chooses, upright, as [frames, height, width, 3]. A frame may be chosen twice."""
    with _opening(media) as source:
        with _container(source) as container:
            if not container.streams.video:
                raise BadRowError("has no video stream")
            stream = container.streams.video[0]
            _check_pixels(stream.width, stream.height)
            count = _count_frames(container.demux(stream))
            if not 0 < count <= _MOST_FRAMES:
                raise BadRowError(f"has {count:,} frames, but may have from 1 to {_MOST_FRAMES:,}")
            fps = float(stream.average_rate or stream.guessed_rate or 24)
            metadata = VideoMetadata(count, fps, stream.width, stream.height, count / fps, "pyav")
        metadata.frames_indices = chosen = [int(i) for i in pick(metadata)]
        frames = {}
        with _container(source) as container:
            for i, frame in zip(range(max(chosen) + 1), container.decode(video=0), strict=False):
                if i in chosen:
                    frames[i] = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
        if max(chosen) not in frames:
            raise BadRowError(f"is damaged: frame {max(chosen) + 1:,} of {count:,} cannot be decoded")
        return np.stack([frames[i] for i in chosen]).astype(np.uint8, copy=False), metadata


def load_audio(media: Media, rate: int, most_seconds: float) -> NDArray[np.float32]:
    """The mean of its channels, at `rate` samples a second."""
    with _opening(media) as source, _container(source, format_whitelist=_AUDIO_FORMATS) as container:
        import av

        if not container.streams.audio:
            raise BadRowError("has no audio stream")
        resampler, parts, count = av.AudioResampler("flt", rate=rate), [], 0
        for frame in chain(container.decode(audio=0), [None]):  # None drains the resampler
            for part in resampler.resample(frame):
                parts.append(part.to_ndarray().reshape(part.samples, -1).mean(1))
                count += part.samples
            if count > (most_seconds + _LEAST_SECONDS) * rate:
                raise BadRowError(f"is longer than the {most_seconds:,g} seconds that the model takes; split it")
        if count < _LEAST_SECONDS * rate:
            raise BadRowError(f"is shorter than {_LEAST_SECONDS} seconds")
        samples = np.concatenate(parts, dtype=np.float32)
        if not np.isfinite(samples).all():
            raise BadRowError("has samples that are not finite")
        return samples[: int(most_seconds * rate)]  # an encoder pads a clip to a whole number of its frames
