"""Images and video in local files. Pillow and PyAV, which decode them, are imported only when one is opened."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers.video_utils import VideoMetadata

from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.values import as_text, describe, lowered

TYPES = ("image", "video", "audio")
INSTALL = "Images and video need the vision extra, which is: pip install pillow av torchvision"

_MOST_BYTES = {"image": 100_000_000, "video": 2_000_000_000}
_MOST_PIXELS = 64_000_000  # in an image, or in a frame
_MOST_FRAMES = 200_000


@dataclass(frozen=True)
class Media:
    type: str
    uri: str

    @classmethod
    def parse(cls, kind: str, place: Any) -> "Media":
        """`place` is a path, or an object that holds one in any of the usual ways."""
        while isinstance(place, dict):
            fields = lowered(place, f"its {kind}")
            place = next((fields[k] for k in ("uri", "path", "url", kind, f"{kind}_url") if fields.get(k)), None)
        if not isinstance(place, str | Path) or not place:
            raise BadRowError(f"its {kind} is {describe(place) if place else 'missing'}, not the path of a file")
        if re.match(r"data:|\w\w+://", uri := str(place).removeprefix("file://")) or "\0" in uri:
            raise BadRowError(f"its {kind} {printable(uri, 60)} is no local file; save it to one")
        return cls(kind, uri)

    @classmethod
    def of_part(cls, fields: dict[str, Any]) -> "Media | None":
        """The media in a part of a message's content, if it is of such a type. Its `uri` is empty if it names none."""
        kind = as_text(fields.get("type"), "type").lower().removeprefix("input_").removesuffix("_url")
        if kind not in TYPES:
            return None
        is_bare = all(value in (None, "") for key, value in fields.items() if key not in ("type", "index"))
        return cls(kind, "") if is_bare else cls.parse(kind, fields)

    def under(self, folder: Path) -> "Media":
        return Media(self.type, str((folder / self.uri).absolute()))

    def stamp(self) -> tuple[str, str, int, int]:
        """Changes when the file does."""
        try:
            status = Path(self.uri).stat()
        except OSError:
            return self.type, self.uri, -1, -1
        return self.type, self.uri, status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)


@contextmanager
def _opening(media: Media) -> Iterator[Path]:
    path, name = Path(media.uri).absolute(), f"its {media.type} {printable(media.uri, 200)}"
    try:
        if not path.is_file():
            raise BadRowError("does not exist")
        if path.stat().st_size > _MOST_BYTES[media.type]:
            raise BadRowError(f"is larger than the limit of {_MOST_BYTES[media.type] // 10**6:,} MB")
        yield path
    except ImportError as error:
        raise StagelmError(INSTALL) from error
    except BadRowError as error:
        raise BadRowError(f"{name} {error}") from error
    except Exception as error:  # a damaged file can fail a decoder in many ways
        cause = printable(str(getattr(error, "strerror", None) or error), 100)
        raise BadRowError(f"{name} cannot be read: {cause}") from error


def _check_pixels(width: int, height: int) -> None:
    if width * height > _MOST_PIXELS:
        raise BadRowError(f"has {width:,} x {height:,} pixels, more than the limit of {_MOST_PIXELS:,}")


def load_image(media: Media) -> Any:
    """Upright and in RGB, with white behind what is transparent."""
    with _opening(media) as path:
        from PIL import Image, ImageOps

        with Image.open(path, formats=["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"]) as file:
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
    with _opening(media) as path:
        import av

        local = {"protocol_whitelist": "file"}  # a playlist must not reach the network
        with av.open(str(path), container_options=local) as container:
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
        with av.open(str(path), container_options=local) as container:
            for i, frame in zip(range(max(chosen) + 1), container.decode(video=0), strict=False):
                if i in chosen:
                    frames[i] = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
        if max(chosen) not in frames:
            raise BadRowError(f"is damaged: frame {max(chosen) + 1:,} of {count:,} cannot be decoded")
        return np.stack([frames[i] for i in chosen]).astype(np.uint8, copy=False), metadata
