"""`tokenizer`: train one, apart from any model."""

import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from stagelm import files, progress
from stagelm.datamodules.stages import DataSetting
from stagelm.datamodules.tokens.corpus import read_lines
from stagelm.encoding import training
from stagelm.errors import StagelmError, at_least, one_of, printable
from stagelm.jobs.boundary import job
from stagelm.reading.finding import kind_of
from stagelm.reading.keys import OF_A_STAGE, Keys
from stagelm.reading.rows import Notice
from stagelm.reading.sources import Entry, Source, as_entries, find_sources

log = logging.getLogger(__name__)

_MEASURED_TEXTS = 20_000
_NAMED_LINES = 20


@dataclass
class _Scan:
    """Streams the input's texts, and counts what became of its lines."""

    sources: list[Source]
    max_lines: int
    max_chars: int
    stride: int
    lines: dict[str, int] = field(default_factory=lambda: dict.fromkeys(("scanned", "used", "cut", "bad"), 0))
    measured: list[str] = field(default_factory=list)

    def texts(self) -> Iterator[str]:
        lines = ((source, line) for source in self.sources for line in read_lines(source))
        for source, line in progress.shown(lines, "Reading", "lines"):
            if self.lines["used"] == self.max_lines:
                log.info(f"Stopped reading at --max_lines {self.max_lines:,}")
                break
            self.lines["scanned"] += 1
            if isinstance(line, Notice):
                self.lines["bad"] += line.action == "skipped"
                if self.lines["bad"] <= _NAMED_LINES:
                    log.warning(printable(f"{source.path}:{line.line}: {line.action}: {line.cause}"))
            elif (self.lines["scanned"] - 1) % self.stride == 0 and any(text.strip() for text in line):
                self.lines["used"] += 1
                self.lines["cut"] += any(len(text) > self.max_chars for text in line)
                texts = [text[: self.max_chars] for text in line]
                self.measured += texts[: _MEASURED_TEXTS - len(self.measured)]
                yield from texts
        log.info(f"Read {self.lines['scanned']:,} lines; choosing the tokens")


@dataclass(frozen=True)
class TrainedTokenizer:
    """A saved tokenizer. `lines` counts those that were scanned, used, cut and bad."""

    path: Path
    kind: str
    size: int
    lines: dict[str, int]
    characters_per_token: float
    measured_texts: int

    def __str__(self) -> str:
        return (
            f"Saved a {self.kind} tokenizer of {self.size:,} tokens in {self.path}\n"
            f"Lines: {', '.join(f'{count:,} {name}' for name, count in self.lines.items())}\n"
            f"Characters a token: {self.characters_per_token:.2f}, on the first {self.measured_texts:,} texts"
        )


@job()
def tokenizer(
    input: DataSetting,
    *,
    output: str | os.PathLike[str],
    kind: Literal["bpe", "hybrid"] = "bpe",
    vocab_size: int = 50_000,
    min_frequency: int = 2,
    max_lines: int = 5_000_000,
    max_chars: int = 800,
    stride: int = 1,
    encoding: str | None = None,
    **options: Any,
) -> TrainedTokenizer:
    """Train a tokenizer on text files, folders of them, data files or rows, and save it in the new folder `output`.

    It reads every `stride`-th line, up to `max_lines`, and `max_chars` of each. `options` are the keys of rows, as
    in `inspect`; and for bpe, `normalization`, `whitespace_only`, `add_prefix_space` and `max_token_length`.
    """
    at_least(1, max_lines=max_lines, max_chars=max_chars, stride=stride)
    one_of(training.KINDS, kind=kind)
    one_of(get_args(training.Normalization), normalization=options.get("normalization", "none"))
    output = files.output_path(output)
    keys = Keys.named(**{name: options.pop(name, None) for name in (*OF_A_STAGE, "ignore_keys")})
    usual = {"normalization": "nfc", "max_token_length": 100}
    training.refuse_bpe_options(kind, **{name: value != usual.get(name, False) for name, value in options.items()})
    files.refuse_existing(output, may_be_an_empty_folder=True)
    entries = [found for entry in as_entries(input, "input") for found in _expanded(entry)]
    sources = [source for entry in entries for source in find_sources(entry, "--input", keys, encoding)]
    scan = _Scan(sources, max_lines, max_chars, stride)
    if kind == "hybrid":
        trained = training.train_hybrid(scan.texts(), vocab_size, min_frequency=min_frequency)
    else:
        options["show_progress"] = sys.stderr.isatty() and sys.stdout.isatty()
        trained = training.train_bpe(scan.texts(), vocab_size, min_frequency=min_frequency, **options)
    if not scan.lines["used"]:
        raise StagelmError(f"--input {' '.join(str(source.path) for source in sources[:5])} has no usable line.")
    with files.atomic(output.resolve()) as partial:
        trained.save_pretrained(partial)
    tokens = sum(map(len, trained.backend_tokenizer.encode_batch_fast(scan.measured, add_special_tokens=False)))
    characters = sum(map(len, scan.measured))
    return TrainedTokenizer(output, kind, len(trained), scan.lines, characters / tokens, len(scan.measured))


def _expanded(entry: Entry) -> list[Entry]:
    """A folder stands for its text files alone."""
    if not (isinstance(entry, str) and Path(entry).is_dir()):
        return [entry]
    found = sorted(path for path in Path(entry).iterdir() if path.is_file() and kind_of(path) == "text")
    if found:
        return list(map(str, found))
    raise StagelmError(f"--input: the folder {entry} holds no *.txt. Name other files with a glob, such as '*.jsonl'.")
