"""Seeded damage to a run's files and to data. The outcome is the right result or a message, never a traceback."""

import json
import os
import random
import shutil
import time

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.command import stagelm
from support.projects import FIT, lora_project

from stagelm import StagelmError, files
from stagelm.reading.keys import Keys
from stagelm.reading.rows import Notice
from stagelm.reading.sources import Source
from stagelm.rollouts import numbers, read_samples

SEEDS = range(int(os.environ.get("STAGELM_TEST_MUTATIONS", 40)))
USES = {
    "runs/tiny/model": ["generate", "runs/tiny", "--prompt=q1-1", "--max_new_tokens=4"],
    "runs/lora/model": ["generate", "runs/lora", "--prompt=q1-1", "--max_new_tokens=4"],
    "runs/decider/model": ["decide", "runs/decider", "--text=a"],
    "runs/lora": ["fit", "--config=runs/lora/config.yaml", "--trainer.max_steps=3"],
    "runs/lora/checkpoints": [*FIT, "--trainer.max_steps=3"],
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = lora_project(tmp_path_factory.mktemp("whole"))
    stagelm(*FIT, "--trainer.max_steps=2", cwd=folder).ok()
    (folder / "labels.csv").write_text("text,label\na,x\nb,y\n")
    decider = ["--config=decider", "--model.base=runs/tiny", "--data.train=labels.csv", "--data.holdout=0"]
    stagelm("fit", *decider, "--trainer.precision=32-true", cwd=folder).ok()
    folder = folder.rename(folder.with_name("whole-moved"))
    copies = {place: shutil.copytree(folder, tmp_path_factory.mktemp("copy") / "project") for place in USES}
    return folder, {place: result_of(stagelm(*USES[place], cwd=own).ok(), own) for place, own in copies.items()}


def result_of(outcome, folder):
    return outcome.out, "Saved the" in outcome.err and (
        folder / "runs/lora/model/adapter_model.safetensors"
    ).read_bytes()


def with_a_wrong_type(value, draw):
    if isinstance(value, dict | list) and value and draw.random() < 0.85:
        key = draw.choice(list(value)) if isinstance(value, dict) else draw.randrange(len(value))
        value[key] = with_a_wrong_type(value[key], draw)
        return value
    return draw.choice([own for own in (7, "x", [[]], {"x": {}}) if type(own) is not type(value) and value != 0.5])


def damage(path, draw):
    content = path.read_bytes()
    at = draw.randrange(len(content) or 1)
    kind = draw.choice(["remove", "cut", "flip", "retype", "retype"])
    if kind == "remove":
        path.unlink()
    elif kind == "retype" and path.suffix in (".json", ".yaml"):
        value = json.loads(content) if path.suffix == ".json" else yaml.safe_load(content)
        path.write_text(json.dumps(with_a_wrong_type(value, draw)))
    else:
        path.write_bytes(
            content[:at] + (bytes([content[at] ^ 0x80]) + content[at + 1 :] if kind != "cut" and content else b"")
        )
    return kind


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_run_gives_the_same_result_or_says_what_is_wrong(whole, tmp_path, seed):
    draw, project = random.Random(seed), shutil.copytree(whole[0], tmp_path / "project")
    place = list(USES)[seed % len(USES)]
    path = draw.choice(sorted(path for path in (project / place).iterdir() if path.is_file() and path.name[0] != "."))
    kind = damage(path, draw)
    outcome = stagelm(*USES[place], cwd=project)
    if outcome.code:
        outcome.refused()
    elif path.name != "config.yaml":  # where any other valid setting is a user's to choose
        assert result_of(outcome, project) == whole[1][place] or path.name in outcome.err, (path, kind)


ROWS = [{"prompt": f"question {i}, é", "answer": f'answer "{i}"'} for i in range(6)]
CHAT = [
    {"messages": [{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["answer"]}]}
    for r in ROWS
]
FILES = {
    "rows.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "chats.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CHAT),
    "array.json": json.dumps(CHAT, indent=1),
    "table.csv": "prompt,answer\n" + "".join(f'"question {i}, é","answer ""{i}"""\n' for i in range(6)),
    "plain.txt": "one\n\ntwo é\n",
}
EDITS = st.tuples(
    st.floats(0, 1), st.integers(0, 3), st.sampled_from([b"", *(bytes([b]) for b in b'"{}[],\n\\:0\0\xff')])
)


def edited(content, edits):
    for place, removed, added in edits:
        at = int(place * len(content))
        content = content[:at] + added + content[at + removed :]
    return content


def read(path):
    try:
        return list(Source(path).samples())
    except StagelmError as error:
        assert path.name in str(error)
        return None


@pytest.mark.parametrize("name", FILES)
@given(edits=st.lists(EDITS, min_size=1, max_size=2))
def test_damage_to_data_costs_only_the_rows_that_it_touches_or_is_named(tmp_path, name, edits):
    path = tmp_path / name
    path.write_text(FILES[name])
    before = [entry.content for entry in read(path)]
    path.write_bytes(edited(FILES[name].encode(), edits))
    after = read(path)
    if after is not None and not any(isinstance(entry, Notice) for entry in after):
        assert sum(content not in [entry.content for entry in after] for content in before) <= 2 * len(edits)


@given(edits=st.lists(EDITS, min_size=1, max_size=3))
def test_damaged_rollouts_templates_and_numbers_give_a_result_or_a_message(tmp_path, pytestconfig, edits):
    stored = (pytestconfig.rootpath / "tests/fixtures/format-1/rollouts.jsonl").read_bytes()
    (tmp_path / "rollouts.jsonl").write_bytes(edited(stored, edits))
    template = edited(b"{a.b[0]} {{x}} {c:json} {d:options}", edits).decode(errors="replace")
    for parse in (
        lambda: len(list(read_samples(tmp_path / "rollouts.jsonl"))),
        lambda: Keys(prompt_template=template).template("prompt").fill({"a": {"b": [1]}, "c": [], "d": ["x", "y"]}),
    ):
        try:
            assert parse()
        except StagelmError as error:
            assert str(error)
    text = edited(rb"so \boxed{\frac{1,000}{2}} or $-3.5e2$", edits).decode(errors="replace")
    assert numbers.final(text) == numbers.final(f"It is {text}")


def test_a_large_file_is_read_once_until_it_changes_and_a_damaged_note_is_not_believed(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGELM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(files, "_SETTLED_SECONDS", 0)
    (path := tmp_path / "large").write_bytes(bytes(1 << 20))
    first, stat = files.checksum(path), path.stat()
    assert files.until_changed(path, "checksum", pytest.fail) == first
    [note] = (tmp_path / "cache/remembered").iterdir()
    note.write_text(note.read_text().replace("xxh3:", "xxh3:0"))
    assert files.checksum(path) == first
    time.sleep(0.02)
    path.write_bytes(b"a" * (1 << 20))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert files.checksum(path) != first
