"""`stagelm tokenizer`."""

import logging
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stagelm import files, progress
from stagelm.datamodules.tokens.corpus import read_lines
from stagelm.errors import StagelmError, at_least, printable
from stagelm.reading.finding import find_files, kind_of
from stagelm.reading.keys import Keys
from stagelm.reading.rows import Remark
from stagelm.reading.sources import Source
from stagelm.tokenization import training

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
    scanned: int = 0
    used: int = 0
    cut: int = 0
    bad: int = 0
    measured: list[str] = field(default_factory=list)

    def texts(self) -> Iterator[str]:
        lines = ((source, line) for source in self.sources for line in read_lines(source))
        for source, line in progress.shown(lines, "Reading", "lines"):
            if self.used == self.max_lines:
                log.info(f"Stopped reading at --max_lines {self.max_lines:,}")
                break
            self.scanned += 1
            if isinstance(line, Remark):
                self.bad += line.action == "skipped"
                if self.bad <= _NAMED_LINES:
                    log.warning(printable(f"{source.path}:{line.line}: {line.action}: {line.cause}"))
            elif (self.scanned - 1) % self.stride == 0 and any(text.strip() for text in line):
                self.used += 1
                self.cut += any(len(text) > self.max_chars for text in line)
                texts = [text[: self.max_chars] for text in line]
                self.measured += texts[: _MEASURED_TEXTS - len(self.measured)]
                yield from texts
        log.info(f"Read {self.scanned:,} lines; choosing the tokens")


def run(arguments: Namespace) -> None:
    at_least(1, max_lines=arguments.max_lines, max_chars=arguments.max_chars, stride=arguments.stride)
    training.refuse_bpe_options(
        arguments.kind,
        whitespace_only=arguments.whitespace_only,
        add_prefix_space=arguments.add_prefix_space,
        normalization=arguments.normalization not in (None, "nfc"),
        max_token_length=arguments.max_token_length != 100,
    )
    output = Path(arguments.output).resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise StagelmError(f"--output {arguments.output} exists already. Choose a new folder, or remove it.")
    keys = Keys.of(arguments)
    sources = [Source(path, keys, arguments.encoding) for entry in arguments.input for path in _find(entry)]
    scan = _Scan(sources, arguments.max_lines, arguments.max_chars, arguments.stride)
    if arguments.kind == "hybrid":
        tokenizer = training.train_hybrid(scan.texts(), arguments.vocab_size, min_frequency=arguments.min_frequency)
    else:
        tokenizer = training.train_bpe(
            scan.texts(),
            arguments.vocab_size,
            normalization=arguments.normalization or "nfkc",
            whitespace_only=arguments.whitespace_only,
            min_frequency=arguments.min_frequency,
            max_token_length=arguments.max_token_length,
            show_progress=sys.stderr.isatty() and sys.stdout.isatty(),
            add_prefix_space=arguments.add_prefix_space,
        )
    if not scan.used:
        raise StagelmError(f"--input {' '.join(arguments.input)} has no usable line.")
    with files.atomic(output) as partial:
        tokenizer.save_pretrained(partial)
    tokens = sum(map(len, tokenizer.backend_tokenizer.encode_batch_fast(scan.measured, add_special_tokens=False)))
    print(f"Saved a {arguments.kind} tokenizer of {len(tokenizer):,} tokens in {arguments.output}")
    print(f"Lines: {scan.scanned:,} scanned, {scan.used:,} used, {scan.cut:,} cut, {scan.bad:,} bad")
    print(f"Characters a token: {sum(map(len, scan.measured)) / tokens:.2f}, on the first {len(scan.measured):,} texts")


def _find(entry: str) -> list[Path]:
    if not Path(entry).is_dir():
        return find_files(entry, "--input")
    found = sorted(path for path in Path(entry).iterdir() if path.is_file() and kind_of(path) == "text")
    if found:
        return found
    raise StagelmError(f"--input: the folder {entry} holds no *.txt. Name other files with a glob, such as '*.jsonl'.")
