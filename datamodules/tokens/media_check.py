"""Open every media file before the first step, to name the bad ones and to learn how many tokens each row takes."""

from collections.abc import Sequence
from pathlib import Path

from stagelm import __version__, files, progress
from stagelm.batch import Ids
from stagelm.errors import BadRowError
from stagelm.media import Media
from stagelm.models.adapters.base import BackboneAdapter


def expanded_lengths(
    adapter: BackboneAdapter, rows: Sequence[tuple[Ids, Sequence[Media]]], cache_dir: Path, name: str
) -> list[int | str]:
    """For each row its length, or what is wrong with it. The answers are kept until one of the files changes."""

    def measure(tokens: Ids, media: Sequence[Media]) -> int | str:
        try:
            return len(adapter.media_inputs(tokens, media))
        except BadRowError as error:
            return str(error)

    def build(folder: Path) -> None:
        shown = progress.shown(rows, f"Checking the media of {name}")
        files.write_json(folder / "lengths.json", [measure(*row) for row in shown])

    if not rows:
        return []
    model = [type(adapter).__name__, adapter.base, adapter.revision, adapter.media_options]
    stamps = [files.digest([tokens.tolist(), [item.stamp() for item in media]]) for tokens, media in rows]
    folder = files.cached(cache_dir / "media" / files.digest([__version__, model, stamps]), build)
    return files.read_json(folder / "lengths.json")
