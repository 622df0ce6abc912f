"""Corrected copies, in each format."""

import csv
import gzip
import io
import json

import openpyxl
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import read_jsonl, write_jsonl
from support.encoders import save_encoder

import stagelm
from stagelm import StagelmError

TEXTS = ["café, crème", 'say "hi"', "=1+1", "fourth", "fifth", "sixth"]
ROWS = [{"text": text, "label": "ab"[i % 2], "code": i % 2, "id": i} for i, text in enumerate(TEXTS)]
CORRECTED = [ROWS[0] | {"label": "b", "code": 1}, ROWS[1], ROWS[3], ROWS[4]]


def as_csv(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


FORMATS = {
    "rows.csv": (
        lambda rows: f"My title\r\n\r\n{as_csv(rows, delimiter=';')}".encode("utf-8-sig"),
        lambda i: (i + 4, None),
    ),
    "rows.tsv": (
        lambda rows: as_csv(rows, delimiter="\t", quoting=csv.QUOTE_ALL).encode("utf-16"),
        lambda i: (i + 2, None),
    ),
    "rows.jsonl": (lambda rows: f"{{broken\n{as_lines(rows)}".encode(), lambda i: (i + 2, None)),
    "flat.json": (lambda rows: json.dumps(rows, ensure_ascii=False).encode(), lambda i: (1, i + 1)),
    "indented.json": (
        lambda rows: json.dumps(rows, ensure_ascii=False, indent=2).encode(),
        lambda i: (2 + 6 * i, None),
    ),
    "nested.json": (
        lambda rows: json.dumps({"version": 1, "data": rows}, ensure_ascii=False, indent=1).encode(),
        lambda i: (1, i + 1),
    ),
    "rows.txt": (
        lambda rows: "".join(f"__label__{row['label']} {row['text']}\n" for row in rows).encode(),
        lambda i: (i + 1, None),
    ),
}


def corrected(path, place, output, **options):
    """The first row gets another label, and the third and the last are removed."""
    fixes = {0: {"suggested": "b"}, 2: {}, 5: {}}
    places = [{"line": place(i)[0]} | ({"item": place(i)[1]} if place(i)[1] else {}) | fixes[i] for i in fixes]
    name = "<train rows>" if isinstance(path, list) else str(path)
    findings = [{"file": name, "kind": "label"} | finding for finding in places]
    [copy] = stagelm.audit(path, apply=findings, output=output, **options).copies
    return copy


@pytest.mark.parametrize("name", FORMATS)
def test_a_copy_has_the_bytes_that_the_corrected_rows_would_have_been_saved_with(name, tmp_path):
    saved, place = FORMATS[name]
    (tmp_path / name).write_bytes(saved(ROWS))
    assert corrected(tmp_path / name, place, tmp_path / "copy").read_bytes() == saved(CORRECTED)
    assert (tmp_path / name).read_bytes() == saved(ROWS)


@given(
    st.lists(st.text('ab ,"\n;é', min_size=1).filter(str.strip), min_size=6, max_size=6),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_cells_of_a_table_stay_as_they_are(tmp_path_factory, texts, newline):
    folder, rows = (
        tmp_path_factory.mktemp("cells"),
        [row | {"text": text} for row, text in zip(ROWS, texts, strict=True)],
    )
    (folder / "rows.csv").write_bytes(as_csv(rows, lineterminator=newline).encode())
    copy = corrected(folder / "rows.csv", lambda i: (i + 2 + "".join(texts[:i]).count("\n"), None), folder / "copy")
    wanted = [row | {"text": texts[row["id"]]} for row in CORRECTED]
    assert copy.read_bytes() == as_csv(wanted, lineterminator=newline).encode()


def test_compression_and_an_old_encoding_stay(tmp_path):
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(as_csv(ROWS).encode("cp1252")))
    copy = corrected(tmp_path / "rows.csv.gz", lambda i: (i + 2, None), tmp_path / "copy", encoding="cp1252")
    assert gzip.decompress(copy.read_bytes()) == as_csv(CORRECTED).encode("cp1252")


def test_parquet_a_spreadsheet_folders_and_rows_in_memory(tmp_path):
    def by_number(i):
        return i + 1, None

    assert read_jsonl(corrected(ROWS, by_number, tmp_path / "copy").read_text()) == CORRECTED
    pandas.DataFrame(ROWS).to_parquet(tmp_path / "rows.parquet")
    copy = corrected(tmp_path / "rows.parquet", by_number, tmp_path / "copy")
    assert pandas.read_parquet(copy).to_dict("records") == CORRECTED
    book = openpyxl.Workbook()
    for cells in (["Title"], [], list(ROWS[0]), *([*row.values()] for row in ROWS)):
        book.active.append(cells)
    book.active["A6"].data_type = "s"
    book.save(tmp_path / "rows.xlsx")
    sheet = openpyxl.load_workbook(corrected(tmp_path / "rows.xlsx", lambda i: (i + 4, None), tmp_path / "copy")).active
    assert [[*cells] for cells in sheet.values if cells[0]][2:] == [[*row.values()] for row in CORRECTED]
    for i, label in enumerate("aaabbb"):
        (tmp_path / "texts" / label).mkdir(parents=True, exist_ok=True)
        (tmp_path / "texts" / label / f"{i % 3}.txt").write_text(TEXTS[i])
    copy = corrected(tmp_path / "texts", by_number, tmp_path / "copy")
    assert {f"{file.parent.name} {file.read_text()}" for file in copy.glob("*/*")} == {
        "b café, crème", 'a say "hi"', "b fourth", "b fifth",
    }  # fmt: skip


def test_a_file_that_has_changed_is_refused_and_nothing_is_overwritten(tmp_path):
    path, rows = tmp_path / "rows.jsonl", [{"prompt": f"say {i}", "answer": str(i)} for i in (1, 2, 1, 3)]
    write_jsonl(path, rows)
    findings = stagelm.audit(path, base=save_encoder(tmp_path / "encoder")).findings
    with pytest.raises(StagelmError, match="would replace"):
        stagelm.audit(path, apply=findings, output=tmp_path)
    assert read_jsonl(stagelm.audit(path, apply=findings, output=tmp_path / "copy").copies[0].read_text()) == [
        *rows[:2],
        rows[3],
    ]
    write_jsonl(path, sorted(rows, key=str))
    with pytest.raises(StagelmError, match="audit it again"):
        stagelm.audit(path, apply=findings, output=tmp_path / "again")
    assert not (tmp_path / "again").exists()


def test_a_label_within_an_object_is_changed_alone_and_no_number_is_respelled(tmp_path):
    def saved(labels):
        rows = (f'"r{i}": {{"text": "t{i}", "meta": {{"id": {i}.50, "label": "{label}"}}}}' for i, label in labels)
        return "{\n " + ",\n ".join(rows) + "\n}"

    (tmp_path / "rows.json").write_text(saved(enumerate("ababab")))
    copy = corrected(tmp_path / "rows.json", lambda i: (1, i + 1), tmp_path / "copy", label_key="meta.label")
    assert copy.read_text() == saved(zip((0, 1, 3, 4), "bbba", strict=True))
