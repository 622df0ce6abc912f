"""What `audit` finds. The encoder is random, so it is the wording of the rows that gives them away."""

import json
import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from support.command import stagelm as command
from support.data import read_jsonl, write_jsonl
from support.encoders import save_encoder
from support.tables import WORDS, labelled

import stagelm
from stagelm.auditing import neighbours, regression
from stagelm.auditing.duplicates import Neighbourhood
from stagelm.auditing.rows import AuditedRow
from stagelm.reading.rows import Row
from stagelm.reading.sources import Source


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def found(encoder):
    def found(rows, **options):
        return sorted((one.line, one.kind) for one in stagelm.audit(rows, base=encoder, **options).findings)

    return found


def unit_vectors(count, size=16):
    return torch.nn.functional.normalize(torch.randn(count, size, generator=torch.Generator().manual_seed(0)))


def orders(count):
    draw = random.Random(0)
    names = ["".join(draw.choices("bcdfgklmnprstaeiou", k=7)) for _ in range(count)]
    return [
        {"prompt": f"Send the parcel to {name}.", "answer": f"The parcel is on its way to {name}."} for name in names
    ]


def test_leaving_a_row_out_equals_kernel_ridge_regression_without_it():
    texts, vectors, targets = [row["text"] for row in labelled(30)], unit_vectors(30), unit_vectors(30, 2)
    weights, words = torch.linspace(0.1, 1, 30), regression.wording(texts).toarray()
    kernel = 0.6 * np.exp(2 * (vectors @ vectors.T - 1).numpy()) + 0.4 * words @ words.T
    predicted = regression.LeaveOneOut(texts, vectors).predict(targets, weights)
    for i in range(30):
        rest = np.arange(30) != i
        solved = np.linalg.solve(kernel[rest][:, rest] + np.diag(0.4 / weights.numpy()[rest]), targets.numpy()[rest])
        assert predicted[i].numpy() == pytest.approx(kernel[i, rest] @ solved, abs=2e-3)  # the jitter is 1e-3


def test_a_search_by_cluster_finds_the_close_neighbours_of_a_whole_one(monkeypatch):
    vectors = unit_vectors(1500)
    vectors = torch.cat([vectors, torch.nn.functional.normalize(vectors + 0.02 * vectors.flip(0))])
    whole = neighbours.nearest(vectors, vectors, 2)[1]
    monkeypatch.setattr(neighbours, "_ALL_PAIRS", 100)
    assert whole[:, 0].tolist() == neighbours.nearest(vectors, vectors, 2)[1][:, 0].tolist()
    assert whole[:, 0].tolist() == [*range(1500, 3000), *range(1500)]


def test_a_clean_file_has_no_finding(found):
    assert found(labelled(150)) == found(orders(120)) == found(labelled(1)) == []


def test_the_command_ranks_wrong_labels_and_changes_nothing(encoder, tmp_path):
    rows, wrong = labelled(150), {10: "login", 21: "shipping", 101: "billing"}
    table = [f"{row['text']};{wrong.get(i, row['label'])}" for i, row in enumerate(rows)]
    (tmp_path / "rows.csv").write_text(text := "\n".join(["Tickets", "", "Text;Label", *table, table[0], ";login"]))
    flags = ["audit", "rows.csv", f"--base={encoder}", "--output=audit"]
    said = command(*flags, cwd=tmp_path).ok().out
    findings = read_jsonl((tmp_path / "audit/findings.jsonl").read_text())
    assert [finding["kind"] for finding in findings] == ["unusable", "label", "label", "label", "duplicate"]
    labels = {(f["file"], f["line"], f["label"], f["suggested"]) for f in findings[1:4]}
    assert labels == {("rows.csv", i + 4, label, rows[i]["label"]) for i, label in wrong.items()}
    assert "3 labels that are probably wrong" in said and (tmp_path / "rows.csv").read_text() == text
    command(*flags, cwd=tmp_path).refused("would replace")


def test_a_wrong_label_is_not_vouched_for_by_its_duplicates(found):
    rows = labelled(120)
    rows += [rows.pop() | {"label": "billing"}] * 3
    assert [line for line, kind in found(rows) if kind == "label"] == [120, 121, 122]


def test_labels_are_checked_in_parts_in_a_large_file_and_with_several_to_a_row(found, monkeypatch):
    rows = labelled(240)
    both = [{"text": f"{a['text']} {b['text']}", "label": [a["label"], b["label"]]} for a, b in pairwise(rows[:61])]
    several = [row | {"label": [row["label"]]} for row in labelled(90, 1)] + both
    several[3]["label"].append("login")
    assert found(several, multi_label=True) == [(4, "label")]
    monkeypatch.setattr(regression, "_MOST_TOGETHER", 100)
    rows[7]["label"] = "login"
    assert found(rows) == [(8, "label")]


def test_duplicates_conflicts_and_test_rows_that_were_trained_on(encoder):
    long = "The quick brown fox jumps over a lazy dog, while five boxing wizards jump quickly and sphinxes judge my vow"
    rows = [
        {"text": text, "label": label}
        for text, label in [("Where is it?", "a"), ("where is it", "b"), ("Room 12", "a")]
    ]
    rows += [{"text": text, "label": "b"} for text in ("Room 1.2", long, f"{long}s", "WHERE is it!")]
    test = [{"text": text, "label": "a"} for text in ("room 12", "Room 13", f"{long}el")]
    findings = stagelm.audit(rows, test=test, base=encoder).findings
    assert [(one.file, one.line, one.kind) for one in findings[:2]] == [
        ("<test rows>", line, "leak") for line in (1, 3)
    ]
    assert [(one.line, one.kind) for one in findings[2:]] == [(1, "conflict"), (7, "duplicate"), (6, "duplicate")]


def test_a_row_unlike_all_others(tmp_path):
    vectors = torch.nn.functional.normalize(unit_vectors(200) * 0.3 + torch.eye(16)[0])
    vectors[50] = torch.eye(16)[1]
    rows = [AuditedRow(Source(tmp_path), Row(i + 1, {}), str(i)) for i in range(200)]
    assert [finding.line for finding in Neighbourhood(rows, vectors).outliers()] == [51]


def test_classes_that_are_too_small_or_too_alike(encoder):
    draw = random.Random(0)
    rows = [
        row | {"label": draw.choice(["login", "account"])} if row["label"] == "login" else row for row in labelled(300)
    ]
    findings = stagelm.audit([*rows, {"text": "hello there", "label": "greeting"}], base=encoder).findings
    assert sorted((one.kind, one.label) for one in findings) == [
        ("alike_classes", "account"),
        ("small_class", "greeting"),
    ]


def test_faults_of_answers(found):
    rows = orders(120)
    rows[3]["answer"], rows[9]["answer"] = rows[9]["answer"], rows[3]["answer"]
    rows[20]["answer"] = " "
    rows[30]["answer"] = "The parcel is on its"
    rows[40]["answer"] += " It is on its way." * 9
    rows.append(rows[50] | {"answer": rows[50]["answer"].replace("is on", "is not on")})
    kinds = [(4, "mismatch"), (10, "mismatch"), (21, "empty"), (31, "cut_off"), (41, "looping"), (121, "conflict")]
    assert found(rows) == kinds


def test_answers_that_no_prompt_predicts_are_no_mismatches_and_references_no_conflicts(found):
    rows, draw = orders(120), random.Random(1)
    assert found([row | {"answer": str(draw.randrange(1000))} for row in rows]) == []
    assert found([*rows, *(row | {"answer": row["answer"].replace("The", "Your")} for row in rows)]) == []


def test_pairs_that_differ_only_in_length(found):
    pairs = [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "Do it yourself."} for row in orders(9)]
    pairs[2]["rejected"], pairs[4]["rejected"] = f"{pairs[2]['chosen']} Really.", pairs[4]["chosen"]
    assert found([*pairs, pairs[0] | {"rejected": "No."}]) == [(3, "length_only"), (5, "length_only")]


def test_plain_text_conversations_and_records_are_read(found, tmp_path):
    (tmp_path / "book.txt").write_text(
        "\n\n".join([WORDS["login"] * 3, "Part 2", WORDS["billing"] * 3, "Part 2", WORDS["login"] * 3])
    )
    assert found(tmp_path / "book.txt") == [(9, "duplicate")]
    turns = [{"role": "user", "content": "And then?"}, {"role": "assistant", "content": "Wait."}]
    chats = [{"messages": [{"role": "system", "content": system}, *turns]} for system in "aba"]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    assert found(tmp_path / "chats.json") == [(1, "duplicate")]
    question = {"type": "choice", "criteria": dict.fromkeys(WORDS)}
    records = [
        {"state": row["text"], "questions": {"team": question | {"label": row["label"]}}} for row in labelled(90)
    ]
    records[6]["questions"]["team"]["label"] = "login"
    assert found(records) == [(7, "label")]


def test_unclear_columns_get_flags_that_it_takes(encoder, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", [{"ticket": row["text"], "category": row["label"]} for row in labelled(30)])
    flags = ["audit", "rows.jsonl", f"--base={encoder}"]
    command(*flags, cwd=tmp_path).refused("--data.text_key ticket --data.label_key category")
    said = command(*flags, "--data.text_key", "ticket", "--data.label_key", "category", cwd=tmp_path).ok().out
    assert said == "Nothing seems wrong with these 30 rows.\n"


def test_accepting_everything_keeps_the_good_answer_and_leaves_soft_labels_alone(encoder):
    rows = orders(40)
    findings = stagelm.audit([rows[0] | {"answer": "The parcel is on its way to"}, *rows], base=encoder).findings
    assert [(one.line, one.kind, one.fix) for one in findings] == [(1, "cut_off", "remove"), (2, "conflict", None)]
    rows = labelled(90)
    rows[0]["label"] = {"login": 0.9, "billing": 0.1}
    assert [(one.line, one.fix) for one in stagelm.audit(rows, base=encoder).findings] == [(1, None)]


def test_verdicts_conflict_only_on_one_answer_and_test_rows_need_no_label(found):
    verdicts = [("Yes.", True), ("No.", False), ("Yes.", False)]
    rows = [{"prompt": "Is it so?", "completion": answer, "label": verdict} for answer, verdict in verdicts]
    assert found(rows, preferences=True) == [(3, "conflict")]
    assert found(labelled(30), test=[{"text": "new"}, {"text": labelled(1)[0]["text"]}], text_key="text") == [
        (2, "leak")
    ]
