"""Say what was read, and what was not."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import groupby, islice
from pathlib import Path

from transformers import TokenizersBackend

from stagelm import files
from stagelm.batch import Example
from stagelm.datamodules.tokens.example_files import ExampleFile
from stagelm.errors import counted, printable
from stagelm.reading.keys import REJECTED_KEYS, TO_LEARN_PREFERENCES

_STRETCHES = 6


def overview(tokenized: Sequence[ExampleFile]) -> str:
    """One line on what some files hold."""
    shapes = sum((file.summary.shapes for file in tokenized), Counter())
    tokens, labels = (sum(int(file.index[name].sum()) for file in tokenized) for name in ("length", "labels"))
    names = ", ".join(file.path.name for file in tokenized) if len(tokenized) < 4 else counted(len(tokenized), "file")
    kinds = ", ".join(shapes) if len(shapes) == 1 else ", ".join(f"{n:,} {shape}" for shape, n in shapes.most_common())
    rows, examples = counted(shapes.total(), "row"), counted(sum(map(len, tokenized)), "example")
    with_loss = f", {labels:,} with loss" if labels else ""
    return printable(f"{names}: {rows} ({kinds}), {examples}, {tokens:,} tokens{with_loss}")


def losses(tokenized: Sequence[ExampleFile], shown: int) -> Iterator[str]:
    """Lines on what will not be learned as written: for each action its count, and the first `shown` rows."""
    actions = sum((file.summary.actions for file in tokenized), Counter())
    for action, count in actions.most_common():
        yield f"{action}: {counted(count, 'row')}"
        affected = (file for file in tokenized if file.summary.actions[action])
        notices = ((file, notice) for file in affected for notice in file.notices() if notice.action == action)
        for file, notice in islice(notices, shown):
            yield printable(f"  {file.path}:{notice.line}: {notice.cause}")
    if actions.keys() & {"turns dropped", "prompt cut", "answer cut"}:
        yield f"the longest row needs max_length {max(file.summary.needed for file in tokenized)} or more"
    ignored = sum((file.summary.ignored_keys for file in tokenized), Counter())
    if ignored:
        yield f"keys not used: {printable(', '.join(ignored), 200)}"
    if ignored.keys() & set(REJECTED_KEYS):
        yield f"  Its rows also have a rejected answer; {TO_LEARN_PREFERENCES}"


def marked(example: Example, tokenizer: TokenizersBackend, colour: bool, most: int) -> str:
    """With the tokens that bear loss set off. `most` is for the characters of each stretch with or without loss."""
    before, after = ("\033[4;32m", "\033[0m") if colour else ("[[", "]]")
    shown, decoded, end = "", 0, 0
    for bears_loss, run in groupby(example.loss_mask):
        end += len(list(run))
        # Decoded from the start each time, since a token's text can depend on what precedes it.
        so_far = tokenizer.backend_tokenizer.decode(example.tokens[:end].tolist(), skip_special_tokens=False)
        text, decoded = shortened(so_far[decoded:], most), len(so_far)
        shown += before + text + after if bears_loss else text
        if len(shown) > _STRETCHES * most and end < len(example.tokens):
            return f"{shown} (... {counted(len(example.tokens) - end, 'token')} not shown)"
    return shown


def shortened(text: str, most: int) -> str:
    hidden = len(text) - most
    if hidden > 100:
        text = f"{text[: most // 2]} (... {hidden:,} characters not shown ...) {text[-most // 2 :]}"
    return printable(text)


def write_notices(path: Path, tokenized: Iterable[ExampleFile]) -> None:
    with files.atomic(path) as partial, partial.open("w", encoding="utf-8") as lines:
        for file in tokenized:
            lines.writelines(json.dumps({"file": str(file.path)} | asdict(notice)) + "\n" for notice in file.notices())
