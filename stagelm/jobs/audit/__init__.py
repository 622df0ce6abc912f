"""`audit`: what is probably wrong with some data, and a corrected copy of it."""

import json
import logging
import os
import shlex
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stagelm import files
from stagelm.auditing import answers, corrections, labels, mismatches
from stagelm.auditing.duplicates import Neighbourhood
from stagelm.auditing.embedding import Embedder, ends_of
from stagelm.auditing.findings import KINDS, Finding
from stagelm.auditing.rows import AuditedRow
from stagelm.datamodules.stages import DataSetting
from stagelm.decisions import scripts
from stagelm.errors import StagelmError, counted, printable
from stagelm.evaluation import report
from stagelm.jobs.audit import applying
from stagelm.jobs.audit.reading import File, Reading
from stagelm.jobs.boundary import job, use_threads
from stagelm.reading.reader import as_flags
from stagelm.reading.sources import as_entries

log = logging.getLogger(__name__)

MOST_ROWS = 1_000_000

_FINDINGS = "findings.jsonl"
_PRINTED = 10
_OF_THE_OUTCOME = ("label", "mismatch", "empty", "looping", "cut_off")


@dataclass(frozen=True, repr=False)
class Audit:
    """What is probably wrong with some data. As text, it is what the command prints.

    Attributes:
        findings: The likeliest first, as in `findings.jsonl`.
        rows: How many were audited.
        outcome: In sentences.
        copies: With `apply`: the corrected files.
    """

    findings: list[Finding]
    rows: int
    outcome: list[str]
    copies: list[Path] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = [" ".join(self.outcome), *map(str, self.copies)]
        for finding in self.findings[:_PRINTED]:
            lines += ["", f"{finding.file}:{finding.line}: {finding.reason}"]
            lines += [f"  {name}: {printable(text, 160)}" for name, text in _texts(finding.row) if name != "label"]
        return "\n".join(map(printable, lines))


@job()
def audit(
    file: DataSetting,
    *,
    test: DataSetting = None,
    output: str | os.PathLike[str] | None = None,
    apply: applying.Accepted | None = None,
    base: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    trust_remote_code: bool = False,
    **reading: Any,
) -> Audit:
    """Rank what is probably wrong with some data. It needs no run, and changes no file that it reads.

    Args:
        file: Files, globs, folders or rows that `fit` would train on.
        test: Test or validation data, to check for rows that are in `file`.
        output: A folder for `findings.jsonl` and `report.html`; with `apply`, for the corrected copies.
        apply: Findings that you accept, or a file of them. It then checks nothing, and writes the copies.
        base: The encoder that compares texts. Left out: that of the recipe `classifier`.
        device: By default it is CUDA if there is one, else the CPU.
        threads: CPU threads.
        trust_remote_code: Run the code that comes with the encoder.
        **reading: The keys of rows, as in `inspect`; and a table's `multi_label`, `label_columns` and `options`.
    """
    use_threads(threads)
    folder = files.output_path(output) if output else None
    if not as_entries(file, "file"):
        raise StagelmError("There is nothing to audit. Name a file.")
    if apply is None and folder:
        _refuse_overwriting(folder, [_FINDINGS, report.NAME])
    reader = Reading(file, **reading)
    trained, tested = reader.files(file, "FILE"), reader.files(test, "--test")
    if apply is not None:
        return _apply(reader, [*trained, *tested], apply, folder)
    rows, test_rows = ([row for one in some for row in one.rows] for some in (trained, tested))
    if len(rows) + len(test_rows) > MOST_ROWS:
        raise StagelmError(f"audit takes up to {MOST_ROWS:,} rows, and these are {len(rows) + len(test_rows):,}.")
    is_foreign = scripts.need_more_than_latin([row.text for row in rows[:1000]])
    embed = Embedder(base or (scripts.MULTILINGUAL if is_foreign else scripts.ENGLISH), device, trust_remote_code)
    multi_label = bool(reader.columns and reader.columns.multi_label)
    found = [finding for one in (*trained, *tested) for finding in one.findings()]
    findings = _ranked([*found, *_check(rows, test_rows, embed, multi_label)], rows)
    count = len(rows) + sum(len(one.left_out) for one in trained)
    result = Audit(findings, count, _outcome(findings, count))
    if folder:
        files.write_text(
            folder / _FINDINGS, "".join(json.dumps(f.as_dict(), ensure_ascii=False) + "\n" for f in findings)
        )
        _write_report(folder, result, trained, tested, reading)
        log.info(f"Review the findings: {folder / report.NAME}")
    return result


def _refuse_overwriting(folder: Path, names: Sequence[str]) -> None:
    for path in (folder / name for name in names if folder.is_file() or (folder / name).exists()):
        raise StagelmError(f"--output would replace {folder if folder.is_file() else path}. Choose a new folder.")


def _check(rows: list[AuditedRow], tested: list[AuditedRow], embed: Embedder, multi_label: bool) -> Iterator[Finding]:
    texts = [ends_of(row.text) for row in rows]
    vectors = embed(texts)
    near = Neighbourhood(rows, vectors)
    yield from near.duplicates()
    yield from near.leaks(tested, embed([ends_of(row.text) for row in tested]))
    yield from near.outliers()
    yield from labels.check(rows, texts, vectors, near.groups(), multi_label)
    faults = list(answers.faults(rows))
    yield from faults
    faulty = {finding.row for finding in faults}
    answered = [i for i, row in enumerate(rows) if row.answer and row not in faulty]
    replies = [ends_of(rows[i].answer or "") for i in answered]
    own = [rows[i] for i in answered], [texts[i] for i in answered]
    yield from mismatches.check(*own, replies, vectors[answered], embed(replies))


def _ranked(findings: list[Finding], rows: list[AuditedRow]) -> list[Finding]:
    """A row can get only a label that another row of its file has. A conflict that another fix ends needs none."""
    known = {(row.source.path, row.label) for row in rows if not (row.context or row.is_soft)}
    faulty = {finding.row.key for finding in findings if finding.row and finding.kind in _OF_THE_OUTCOME}

    def has_no_fix(finding: Finding) -> bool:
        if finding.kind == "conflict":
            return any(row and row.key in faulty for row in (finding.row, finding.other))
        is_soft = finding.row is not None and finding.row.is_soft
        return finding.kind == "label" and (is_soft or (Path(finding.file), finding.suggested) not in known)

    ranked = sorted(findings, key=lambda finding: (-finding.score, finding.file, finding.line))
    return [replace(finding, fix=None) if has_no_fix(finding) else finding for finding in ranked]


def _outcome(findings: list[Finding], rows: int) -> list[str]:
    counts = Counter(finding.kind for finding in findings)
    parts = [
        f"{counts[kind]:,} {names.several if counts[kind] > 1 else names.one}"
        for kind, names in KINDS.items()
        if counts[kind]
    ]
    if not parts:
        return [f"Nothing seems wrong with these {rows:,} rows." if rows > 1 else "Nothing seems wrong with this row."]
    first = f"In {counted(rows, 'row')}, the audit found {' and '.join(parts[:2])}."
    others = " and ".join(filter(None, [", ".join(parts[2:-1]), parts[-1]]))
    return [first, f"It also found {others}."] if parts[2:] else [first]


def _texts(row: AuditedRow | None) -> list[tuple[str, str]]:
    return [(name, report.shortened(text.strip())) for name, text in row.texts() if text is not None] if row else []


def _write_report(folder: Path, result: Audit, trained: list[File], tested: list[File], flags: dict[str, Any]) -> None:
    names, test_names = ([str(file.source.path) for file in some] for some in (trained, tested))
    words = ["stagelm", "audit", *names, *(["--test", *test_names] if tested else [])]
    settings = as_flags({name: value for name, value in flags.items() if name != "preferences" and value})
    settings += {None: "", True: " --preferences", False: " --no-preferences"}[flags.get("preferences")]
    command = " ".join(filter(None, [shlex.join(words), settings.strip(), "--apply accepted.jsonl --output corrected"]))
    if any(file.source.in_memory and not file.source.path.is_dir() for file in (*trained, *tested)):
        command = 'stagelm.audit(rows, apply="accepted.jsonl", output="corrected")'
    counts = Counter(finding.kind for finding in result.findings)
    entries = [
        {"finding": f.as_dict(), "name": KINDS[f.kind].title, "texts": _texts(f.row), "other": _texts(f.other)}
        for f in result.findings
    ]
    data = {
        "outcome": result.outcome,
        "files": [*names, *test_names],
        "kinds": [(kind, KINDS[kind].title, count) for kind, count in counts.most_common()],
        "entries": entries,
        "command": command,
        "key": files.digest([entry["finding"] for entry in entries]),
    }
    report.write(folder, "audit", f"Audit of {', '.join(names)}", data)


def _apply(reader: Reading, read: list[File], accepted: applying.Accepted, folder: Path | None) -> Audit:
    if not folder:
        raise StagelmError("apply needs an --output, as the folder for the corrected copies.")
    fixes = applying.fixes_for(accepted, read)
    names = [corrections.name_of(file.source) for file in read]
    for name in (name for name in names if names.count(name) > 1):
        raise StagelmError(f"Two of the files are named {name}, and so would their copies be. Rename one.")
    _refuse_overwriting(folder, names)
    with tempfile.TemporaryDirectory() as scratch:  # under their own names, by which they are read again
        for file, name in zip(read, names, strict=True):
            applying.write(reader, file, fixes, Path(scratch, name))
        for name in names:
            with files.atomic(folder / name) as partial:
                shutil.move(Path(scratch, name), partial)
    relabelled = sum(map(bool, fixes.values()))
    outcome = f"Relabelled {counted(relabelled, 'row')} and removed {len(fixes) - relabelled:,}, in:"
    return Audit([], sum(len(file.rows) for file in read), [outcome], [folder / name for name in names])
