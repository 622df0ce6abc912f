"""Time and memory of preparing data, at a usual size and at ten times that."""

import gzip
import json
import random
import resource
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from benchmarks.harness import SMOL, Setup, call, report, table

_INSPECT = ["inspect", "{}", f"--tokenizer={SMOL}", "--examples=1"]
_TOKENIZER = ["tokenizer", "--input={}", "--output={}.out", "--vocab_size=2000", "--max_chars=1000000"]


def _words(characters: int, seed: int = 0) -> str:
    draw = random.Random(seed)
    return "".join(draw.choices("etaoinshrdlu   ", k=characters))


def _lines(*rows: object) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def _chat(turns: int) -> str:
    roles = ("user", "assistant")
    return _lines({"messages": [{"role": roles[i % 2], "content": f"{i} {_words(40, i)}"} for i in range(2 * turns)]})


# For each: the usual size, the command, the file's name, and its text.
_CASES: dict[str, tuple[int, list[str], str, Callable[[int], str]]] = {
    "rows": (
        20_000,
        _INSPECT,
        "a.jsonl",
        lambda n: _lines(*({"prompt": _words(80, i), "answer": str(i)} for i in range(n))),
    ),
    "turns of one chat": (200, _INSPECT, "a.jsonl", _chat),
    "characters of one prompt": (
        2_000_000,
        _INSPECT,
        "a.jsonl",
        lambda n: _lines({"prompt": _words(n), "answer": "a"}),
    ),
    "characters of one document": (2_000_000, _INSPECT, "a.jsonl", lambda n: _lines({"text": _words(n)})),
    "blank lines, compressed": (20_000_000, _INSPECT, "a.jsonl.gz", lambda n: "\n" * n),
    "lines for a tokenizer": (20_000, _TOKENIZER, "a.txt", lambda n: "\n".join(_words(80, i) for i in range(n))),
    "letters of one word, for a tokenizer": (10_000, _TOKENIZER, "a.txt", lambda n: _words(n).replace(" ", "x")),
}


def command(argv: list[str], first: list[str]) -> None:
    """`first` is the same command on a tiny file, so that imports and loading do not count towards memory."""
    from stagelm.cli import main

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)

    main(first)
    before, began = peak(), time.perf_counter()
    with suppress(SystemExit):  # a refusal
        main(argv)
    report(seconds=time.perf_counter() - began, megabytes=peak() - before)


def _write(path: Path, text: str) -> Path:
    path.write_bytes(gzip.compress(text.encode(), 1) if path.suffix == ".gz" else text.encode())
    return path


def run(setup: Setup) -> str:
    rows = []
    for number, (name, (usual, argv, file, text)) in enumerate(_CASES.items()):
        reports = []
        for size in (usual, 10 * usual):
            tiny = _write(
                setup.scratch / f"{number}-{size}-tiny-{file}", _lines({"prompt": "a", "answer": f"{name}{size}"})
            )
            path = _write(setup.scratch / f"{number}-{size}-{file}", text(size))
            first, measured = ([part.replace("{}", str(file)) for part in argv] for file in (tiny, path))
            reports.append(call(setup, command, argv=measured, first=first).report)
        figures = [f"{result['seconds']:.2f} s, {result['megabytes']:.0f} MB" for result in reports]
        rows.append([f"{usual:,} {name}", *figures])
    return table(["Usual size", "At that size", "At ten times that"], rows)
