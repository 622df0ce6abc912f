"""From accepted findings to corrected copies, each of which is read again before it counts."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from stagelm import files
from stagelm.auditing import corrections
from stagelm.auditing.corrections import Change
from stagelm.auditing.findings import Finding
from stagelm.auditing.rows import AuditedRow
from stagelm.decisions.columns import LABEL_KEYS, Columns
from stagelm.errors import StagelmError, printable
from stagelm.jobs.audit.reading import File, Reading
from stagelm.reading.json_values import as_written
from stagelm.reading.keys import Keys
from stagelm.reading.rows import Row
from stagelm.reading.sources import Source

Accepted = str | os.PathLike[str] | Iterable[Finding | Mapping[str, Any]]
Fixes = dict[AuditedRow, AuditedRow | None]  # for a row, one whose label it is to get; None to remove it


def _accepted(given: Accepted) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each with where it stands."""
    if not isinstance(given, str | os.PathLike):
        yield from ((f"apply[{i}]", f.as_dict() if isinstance(f, Finding) else f) for i, f in enumerate(given))
        return
    for row in Source(Path(given).expanduser(), Keys()).stored_rows():
        if not (isinstance(row, Row) and isinstance(row.value, dict)):
            raise StagelmError(
                f"{given}:{row.line} is no finding. Give lines of findings.jsonl, or the report's download."
            )
        yield f"{given}:{row.line}", row.value


def fixes_for(given: Accepted, read: list[File]) -> Fixes:
    """A removal comes before a new label."""
    rows = {(str(row.source.path), row.stored.line, row.item): row for file in read for row in file.rows}
    donors = {(row.source.path, row.label): row for row in rows.values() if not row.is_soft}
    paths = {Path(path).resolve(): path for path in {path for path, _, _ in rows}}
    fixes: Fixes = {}
    for place, finding in _accepted(given):
        files.checked(dict(finding), "finding", Path(place))
        fix = finding.get("fix", "relabel" if "suggested" in finding else "remove")
        if not fix:
            continue
        row = rows.get((paths.get(Path(finding["file"]).resolve(), ""), finding["line"], finding.get("item")))
        if row is None or finding.get("checksum", row.checksum) != row.checksum:
            raise StagelmError(
                printable(f"{place}: there is no such row at {finding['file']}:{finding['line']}. ")
                + "Give the files and flags of the audit. If a file has changed since, audit it again."
            )
        if fix == "remove":
            fixes[row] = None
        elif (row.source.path, finding.get("suggested")) in donors:
            fixes.setdefault(row, donors[row.source.path, finding["suggested"]])
        else:
            raise StagelmError(printable(f'{place}: no row of its file has the label "{finding.get("suggested")}".'))
    return fixes


def _cells(value: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """By the keys that lead to each."""
    if path and not isinstance(value, dict):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {inner: cell for key, item in items for inner, cell in _cells(item, (*path, key)).items()}


def _label_keys(file: File, columns: Columns) -> list[Any]:
    """The cells of the label, and any others that follow from it, such as its number."""
    usual = [name for name in LABEL_KEYS if name not in columns.ignore]
    named = [name.strip().lower() for name in columns.label_columns or ([columns.label] if columns.label else usual)]
    values = defaultdict[Any, set[tuple[str, str]]](set)
    for row in file.rows:
        for path, cell in _cells(row.stored.value).items():
            values[path].add((row.label, as_written(cell)))
    classes = len({row.label for row in file.rows})
    return [
        path
        for path, pairs in values.items()
        if ".".join(map(str, path)).strip().lower() in named or len(pairs) == classes <= len(file.rows) / 3
    ]


def _differing(keys: list[Any], cells: dict[Any, Any], wanted: dict[Any, Any]) -> list[Any]:
    return [key for key in keys if key in wanted and key in cells and cells[key] != wanted[key]]


def write(reading: Reading, file: File, fixes: Fixes, path: Path) -> None:
    keys = _label_keys(file, reading.columns) if reading.columns else []
    changes = [
        Change(row.stored, donor.stored, _differing(keys, _cells(row.stored.value), _cells(donor.stored.value)))
        if donor
        else Change(row.stored)
        for row, donor in fixes.items()
        if row.source is file.source
    ]
    corrections.write(file.source, changes, path)
    kept = [(row, fixes.get(row, row)) for row in file.rows]
    wanted = Counter((row.context, row.text, row.answer, row.rejected, donor.label) for row, donor in kept if donor)
    copy = reading.copy_of(file, path)
    if wanted != Counter((row.context, row.text, row.answer, row.rejected, row.label) for row in copy.rows):
        raise StagelmError(
            f"A copy of {file.source.path} in its own format would not have just these changes, so none was written. "
            "Save its rows as JSONL or CSV, with a plain column for the label, and audit that."
        )
