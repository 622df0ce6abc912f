"""The text that a tokenizer is trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from stagelm import files
from stagelm.datamodules.stages import StageFiles
from stagelm.reading.keys import PreferenceKeys
from stagelm.reading.rows import Notice
from stagelm.reading.sources import Source
from stagelm.reading.text_files import checked_lines, open_text


@dataclass(frozen=True)
class StageCorpus:
    """The training files of all stages, each once. Bad rows are passed over here, and named when it is tokenised."""

    stages: Sequence[StageFiles]
    cache_dir: Path

    def _sources(self) -> dict[str, Source]:
        return {
            files.digest(source.key(stage.content_hash(source))): source
            for stage in self.stages
            for entry in stage.train
            for source in entry
        }

    def key(self) -> str:
        return files.digest(list(self._sources()))

    def texts(self) -> Iterator[str]:
        for source in self._sources().values():
            is_of_pairs = isinstance(source.as_preferences(None).keys, PreferenceKeys)
            rows = source.as_preferences().preferences() if is_of_pairs else ([row] for row in source.samples())
            for sample in (side for row in rows if not isinstance(row, Notice) for side in row):
                if not isinstance(sample, Notice):
                    yield from sample.texts()


def read_lines(source: Source) -> Iterator[list[str] | Notice]:
    """The texts on each line: a text file's line, or all that a row holds."""
    if source.kind not in ("text", None):
        yield from (sample if isinstance(sample, Notice) else sample.texts() for sample in source.samples(False))
        return
    with open_text(source.path, source.encoding) as file:
        yield from (line if isinstance(line, Notice) else [line[1].removesuffix("\n")] for line in checked_lines(file))
