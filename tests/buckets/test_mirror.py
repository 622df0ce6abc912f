"""Whatever befalls a writer, the bucket shows a state that its folder was in."""

import itertools
import json
import threading
from contextlib import suppress
from types import SimpleNamespace

import fsspec
import pytest
from support.command import wait_for
from support.stores import Flaky

from stagelm import StagelmError, files
from stagelm.buckets import lease, mirror
from stagelm.buckets.index import shared_files
from stagelm.buckets.mirror import Mirror
from stagelm.reading.finding import find_files

URL = "flaky://bucket/run"
BEFORE = {"run.json": "1", "checkpoints/last.ckpt": "a", "model/gone": "b", "same": "c"}
AFTER = {"run.json": "2", "checkpoints/last.ckpt": "d", "checkpoints/previous.ckpt": "a", "same": "c"}


def state(copy):
    return {name: (copy.path / name).read_text() for name in shared_files(copy.path)}


def fill(copy):
    for name, text in BEFORE.items():
        files.write_text(copy.path / name, text)


def advance(copy):
    files.publish(copy.path / "checkpoints/last.ckpt", copy.path / "checkpoints/previous.ckpt")
    files.remove(copy.path / "model")
    for name in ("run.json", "checkpoints/last.ckpt"):
        files.write_text(copy.path / name, AFTER[name])


def in_the_bucket(url=URL):
    fs, root = fsspec.url_to_fs(url)
    return {key.removeprefix(f"{root}/"): fs.cat_file(key).decode() for key in fs.find(root) if "/.writers/" not in key}


def cut_off(writes, monkeypatch):
    """A writer whose store goes down for good, that many changes into its second upload."""
    monkeypatch.setattr(mirror, "PATIENCE_SECONDS", 1e-3)
    with suppress(StagelmError), (copy := Mirror.of(URL)).writing():
        fill(copy)
        copy.upload(patience=1)
        advance(copy)
        Flaky.writes_left = writes
    was_down, Flaky.writes_left = Flaky.writes_left <= 0, None
    return was_down


def test_an_upload_counts_whole_or_not_at_all(empty_disk, monkeypatch):
    seen = []
    for writes in itertools.count():
        Flaky.store.clear()
        empty_disk()
        was_down = cut_off(writes, monkeypatch)
        empty_disk()
        seen.append(state(Mirror.of(URL).download(everything=True)))
        empty_disk()
        with (copy := Mirror.of(URL)).writing():
            assert state(copy) == seen[-1]
        assert in_the_bucket() == seen[-1] and len(Flaky.store) == len(seen[-1]) + 1
        if not was_down:
            break
    assert [found for found, _ in itertools.groupby(seen)] == [BEFORE, AFTER]


@pytest.mark.parametrize("writes", [0, 2, 5])
def test_what_a_disk_could_not_upload_is_not_lost_even_if_its_next_try_fails(monkeypatch, writes):
    assert cut_off(writes, monkeypatch)
    Flaky.writes_left = 1
    with pytest.raises(StagelmError, match="it is down"), Mirror.of(URL).writing():
        pass
    Flaky.writes_left = None
    with Mirror.of(URL).download().writing():
        pass
    assert in_the_bucket() == AFTER


def test_such_a_disk_gives_way_once_another_has_written(empty_disk, monkeypatch):
    cut_off(0, monkeypatch)
    empty_disk()
    with (other := Mirror.of(URL)).writing():
        files.write_text(other.path / "same", "later")
    empty_disk(0)
    assert state(Mirror.of(URL).download(everything=True)) == BEFORE | {"same": "later"}
    [aside] = Mirror.of(URL).path.parent.glob("run-*")
    assert state(SimpleNamespace(path=aside)) == AFTER


def test_the_writer_goes_on_while_the_store_is_down(caplog):
    with (copy := Mirror.of(URL)).writing():
        fill(copy)
        Flaky.writes_left = 0
        copy.upload()
        wait_for(lambda: "it is down" in caplog.text)
        advance(copy)
        copy.upload()
        threading.Timer(0.1, setattr, [Flaky, "writes_left", None]).start()
    assert in_the_bucket() == AFTER and caplog.text.count("it is down") == 1


def test_an_outage_is_not_taken_for_an_empty_folder():
    with (copy := Mirror.of(URL)).writing():
        fill(copy)
    Flaky.writes_left = 0
    with pytest.raises(StagelmError, match="flaky://bucket/run cannot be used: it is down"):
        copy.download()
    assert state(copy) == BEFORE


def test_a_second_writer_is_refused_and_one_that_was_taken_over_writes_no_more(empty_disk, monkeypatch):
    first = Mirror.of(URL)
    with pytest.raises(StagelmError, match="has taken over"), first.writing():
        fill(first)
        first.upload(patience=1)
        empty_disk()
        monkeypatch.setattr(lease, "SILENT_BEATS", 400)
        with pytest.raises(StagelmError, match="Another process is training in flaky://"), Mirror.of(URL).writing():
            pass
        monkeypatch.setattr(lease, "SILENT_BEATS", 0)
        with Mirror.of(URL).writing():
            advance(first)
    assert in_the_bucket() == BEFORE


def test_a_store_with_folders_holds_an_ordinary_run(tmp_path, empty_disk):
    with (copy := Mirror.of(url := f"file://{tmp_path}/drive/run")).writing():
        fill(copy)
        copy.upload(patience=1)
        advance(copy)
    empty_disk()
    assert in_the_bucket(url) == AFTER and state(Mirror.of(url).download()).keys() == {"run.json", "same"}


def test_a_strangers_names_stay_within_the_run():
    Flaky().pipe({"/bucket/mine": b"kept", "/bucket/run/run.json": b"{}", "/bucket/run/.bucket.json": b"["})
    Flaky().pipe_file("/bucket/run/.writers/000000001-a/journal.json", json.dumps({"../mine": None}).encode())
    with (copy := Mirror.of(URL)).writing():
        assert state(copy) == {"run.json": "{}"}
    Flaky().pipe_file("/bucket/run/../../escaped", b"")
    with pytest.raises(StagelmError, match="leads out of its folder"):
        copy.download()


def test_data_is_a_file_a_folder_or_a_glob_and_follows_the_bucket():
    def found(entry):
        return [f"{path.name} {path.read_text()}" for path in find_files(f"flaky://bucket/{entry}", "train")]

    Flaky().pipe({"/bucket/data/a.jsonl": b"1", "/bucket/data/deep/b.jsonl": b"2", "/bucket/data/c[1].csv": b"3"})
    assert found("data/*.jsonl") == found("data/a.jsonl") == found("*/a.*") == ["a.jsonl 1"]
    assert found("data/**/*.jsonl") == ["a.jsonl 1", "b.jsonl 2"] and found("data/c[1].csv") == ["c[1].csv 3"]
    Flaky().pipe_file("/bucket/data/a.jsonl", b"4")
    Flaky().rm_file("/bucket/data/deep/b.jsonl")
    assert found("data/") == ["a.jsonl 4", "c[1].csv 3"]
    with pytest.raises(StagelmError, match="train: there is no file flaky://bucket/data/deep/b.jsonl"):
        found("data/deep/b.jsonl")
    Flaky.writes_left = 0
    assert found("data/") == ["a.jsonl 4", "c[1].csv 3"]
