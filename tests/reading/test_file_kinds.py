"""Tables, spreadsheets, compressed files, folders and the hub, as people really have them."""

import csv
import datetime
import gzip
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import openpyxl
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from support.command import stagelm
from support.data import TINY, history, read_jsonl, write_config
from support.families import save_family
from xopen import xopen

from stagelm import StagelmError
from stagelm.reading.finding import find_files
from stagelm.reading.keys import Keys
from stagelm.reading.rows import Notice
from stagelm.reading.sources import Source, as_entries, find_sources

CASES = Path(__file__).parents[1] / "cases"
PAIR = '{"prompt": "q", "answer": "a"}\n'


def read(source, **options):
    entries = (source if isinstance(source, Source) else Source(source, **options)).samples()
    return [
        f"{e.line}: {e.cause}" if isinstance(e, Notice) else [m["content"] for m in e.content.messages] for e in entries
    ]


def test_a_file_that_is_one_list_of_messages_is_one_conversation(tmp_path):
    (indented := tmp_path / "a.json").write_text(
        json.dumps(json.loads((CASES / "bare-list.jsonl").read_text()), indent=1)
    )
    assert read(CASES / "bare-list.jsonl") == read(indented) == [["Hi", "Hello"]]


def test_a_call_in_parquet_or_a_dataset_has_only_its_own_arguments():
    [rows] = as_entries(Dataset(parquet.read_table(CASES / "calls.parquet")), "train")
    for source in (Source(CASES / "calls.parquet"), *find_sources(rows, "train", Keys(), None)):
        messages = [message for entry in source.samples() for message in entry.content.messages]
        arguments = [call["function"]["arguments"] for message in messages for call in message.get("tool_calls", ())]
        assert len(set(map(tuple, arguments))) > 1 and not any(None in given.values() for given in arguments)


def test_data_that_looks_like_a_header_is_not_taken_for_one(tmp_path):
    with pytest.raises(StagelmError, match=r"own-header.csv:1: .* found Frage, Antwort\."):
        read(CASES / "own-header.csv")
    assert len(read(CASES / "own-header.csv", keys=Keys("Frage", "Antwort"))) == 3
    for title in ("Exported,2024\nBy,Bob\n", "Name,x\n", "My rows, March\nBy Ann, 2024\n", "Name,x\nDate,y\n\n"):
        (path := tmp_path / "t.csv").write_text(f"{title}prompt,answer\nq,a\n")
        assert read(path)[-1] == ["q", "a"]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_cells_that_hold_messages_are_the_conversation(tmp_path, spell):
    sides = [[{"role": "user", "content": "it's q"}], [{"role": "assistant", "content": "a"}]]
    with (path := tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "completion"], map(spell, sides), ["q", '[{"role": "cook"}]']])
    assert read(path) == [["it's q", "a"], ["q", '[{"role": "cook"}]']]


@pytest.mark.parametrize("saved_in", ["utf-8", "cp1252"])
@pytest.mark.parametrize("before", [0, 2114, 40_000])
def test_an_accent_is_read_alike_wherever_it_comes(tmp_path, saved_in, before):
    (path := tmp_path / "t.jsonl").write_bytes((PAIR * before + PAIR.replace("q", "café")).encode(saved_in))
    assert read(path, encoding="cp1252")[-1] == ["café", "a"]
    (path := tmp_path / "t.csv").write_bytes("prompt,answer\nq,café".encode(saved_in))
    assert read(path, encoding="cp1252") == [["q", "café"]]


@pytest.mark.parametrize("header", ["prompt,answer", "質問,答え"])
def test_the_advice_on_an_encoding_names_none(tmp_path, header):
    (path := tmp_path / "t.csv").write_bytes(f"{header}\n面積は,二十です\n".encode("shift_jis"))
    err = stagelm("inspect", path, "--tokenizer=hybrid", cwd=tmp_path).refused("set encoding to the one that").err
    assert "1252" not in err and read(path, encoding="shift_jis", keys=Keys(*header.split(","))) == [
        ["面積は", "二十です"]
    ]


@pytest.mark.parametrize("ending", ["gz", "zst", "bz2", "xz"])
def test_compressed_files_are_read_and_a_cut_one_is_named(tmp_path, ending):
    with xopen(path := tmp_path / f"t.csv.{ending}", "wb", threads=0) as file:
        file.write(("prompt;answer\n" + "q;é\n" * 99).encode("utf-16"))
    assert read(path) == [["q", "é"]] * 99
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(StagelmError, match=f"Could not read .*{ending}"):
        read(path)


def test_the_content_tells_whether_a_file_is_compressed(tmp_path):
    (tmp_path / "a.jsonl.gz").write_text(PAIR)
    (tmp_path / "b.jsonl").write_bytes(gzip.compress(PAIR.encode()))
    assert read(tmp_path / "a.jsonl.gz") == read(tmp_path / "b.jsonl") == [["q", "a"]]


def save_sheets(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_spreadsheet_gives_its_cells_as_they_are_shown(tmp_path):
    answers = [42, 0.1 + 0.2, "007", True, datetime.date(2024, 1, 5), datetime.datetime(2024, 1, 5, 9, 30)]
    rows = [["My rows"], [], [None, "Prompt", "ANSWER"], *([None, "q", a] for a in answers), [], [None, "q"]]
    notes, title, *found, empty, other = read(
        save_sheets(tmp_path / "t.xlsx", notes=[["Read me"]], train=rows, test=[["prompt", "answer"], ["x", "y"]])
    )
    assert [answer for _, answer in found] == ["42", "0.3", "007", "TRUE", "2024-01-05", "2024-01-05 09:30:00"]
    assert '"notes" is not read' in notes and '"test" is not read' in other
    assert title.startswith("1: it stands above") and empty == '11: "answer" is empty'
    with pytest.raises(StagelmError, match="found in, out"):
        read(save_sheets(tmp_path / "t.xlsx", sheet=[["in", "out"], ["q", "a"]]))
    (tmp_path / "t.xlsx").write_text(PAIR)
    with pytest.raises(StagelmError, match="as a spreadsheet"):
        read(tmp_path / "t.xlsx")


@given(st.lists(st.tuples(*[st.text('a1,;"\n {é語', max_size=6).map("x{}x".format)] * 2), min_size=1, max_size=4))
def test_a_spreadsheet_gives_any_text_back(tmp_path_factory, pairs):
    path = save_sheets(tmp_path_factory.getbasetemp() / "t.xlsx", sheet=[("prompt", "answer"), *pairs])
    assert read(path) == list(map(list, pairs))


def test_notes_and_lock_files_are_left_out_and_named(tmp_path, caplog):
    for name in ("a.csv", "README.txt", "~$a.csv", "LICENSE.txt", "readme_answers.jsonl", "license-plates.txt"):
        (tmp_path / name).touch()
    for entry in (tmp_path, tmp_path / "*"):
        assert [path.name for path in find_files(str(entry), "train")] == [
            "a.csv",
            "license-plates.txt",
            "readme_answers.jsonl",
        ]
    assert caplog.text.count("LICENSE.txt, README.txt, ~$a.csv") == 2
    assert find_files(str(tmp_path / "README.txt"), "train") == [tmp_path / "README.txt"]


COMMIT = "a" * 40
ON_THE_HUB = {"README.md": "", "data/train-0.jsonl": PAIR * 4, "data/train-1.jsonl": PAIR * 3, "data/test.jsonl": PAIR}


class Hub(BaseHTTPRequestHandler):
    """The part of the hub's protocol that downloading the data set me/chats needs."""

    def do_GET(self):
        path, status, body = unquote(urlsplit(self.path).path), 200, ""
        listed = [{"type": "file", "path": name, "size": len(text), "oid": COMMIT} for name, text in ON_THE_HUB.items()]
        if "/me/chats" not in path:
            status = 404
        elif "/resolve/" in path:
            body = ON_THE_HUB[path.split("/", 6)[6]]
            self.server.fetched.add(path.split("/", 6)[6])
        elif "/tree/" in path:
            body = json.dumps(listed)
        else:
            body = json.dumps({"id": "me/chats", "sha": COMMIT, "siblings": [{"rfilename": n} for n in ON_THE_HUB]})
        self.send_response(status)
        headers = {
            "X-Repo-Commit": COMMIT,
            "ETag": hashlib.sha1(body.encode()).hexdigest(),
            "Content-Length": len(body),
        }
        for name, value in (headers | ({"X-Error-Code": "RepoNotFound"} if status == 404 else {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode() * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants, hf_api

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, url = set(), f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_data_on_the_hub_is_trained_on_and_only_what_is_named_is_fetched(hub, tmp_path):
    data = {"train": "hf://datasets/me/chats/data/train-*.jsonl", "epochs": 1, "holdout": 0}
    (tmp_path / "configs").mkdir()
    write_config(tmp_path / "configs/config.yaml", TINY, data)
    stagelm("fit", "--config=configs/config.yaml", cwd=tmp_path).ok()
    run = tmp_path / "configs/run"
    assert history(run)[0]["examples"] == 7 and hub.fetched == {"data/train-0.jsonl", "data/train-1.jsonl"}
    assert data["train"] in (run / "config.yaml").read_text()
    assert read(*find_files(f"hf://datasets/me/chats@{COMMIT}/data/test.jsonl", "test")) == [["q", "a"]]


def test_offline_a_whole_data_set_comes_from_the_cache_or_gets_one_message(hub, monkeypatch):
    for name in [name for name in ON_THE_HUB if "test" in name]:
        monkeypatch.delitem(ON_THE_HUB, name)
    online = find_files("hf://datasets/me/chats", "train")
    hub.shutdown()
    hub.server_close()
    assert find_files("hf://datasets/me/chats", "train") == online != []
    with pytest.raises(StagelmError, match="could not get hf://datasets/me/other"):
        find_files("hf://datasets/me/other", "train")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("hf://datasets/me/chats", "splits test, train.* hf://datasets/me/chats/data/train-0.jsonl"),
        ("hf://datasets/me/chats/data", "holds the splits"),
        ("hf://datasets/me/chats/absent.csv", "there is no file hf://"),
        ("hf://datasets/me/absent/a.csv", "(?s)could not get.*hf auth login"),
        ("hf://me/chats", "is not of the form"),
    ],
)
def test_a_mistake_in_a_name_on_the_hub_gets_its_remedy(hub, entry, cause):
    with pytest.raises(StagelmError, match=cause):
        find_files(entry, "train")


def test_labels_that_are_no_single_classes_are_refused_and_several_can_be_learned(tmp_path):
    fit = ["fit", "--config=decider", "--model.base", save_family(tmp_path / "base", "llama"), "--data.holdout=0"]
    stagelm(*fit, "--data.train", CASES / "numbers-as-labels.csv", cwd=tmp_path).refused("not classes")
    fit += ["--data.train", CASES / "several-labels.csv"]
    quick = ["--trainer.enable_checkpointing=false", "--trainer.precision=32-true", "--data.instructions=?"]
    stagelm(*fit, cwd=tmp_path).refused("--data.multi_label true")
    stagelm(*fit, "--data.multi_label=true", "--data.epochs=100", "--data.lr=1e-2", *quick, cwd=tmp_path).ok()
    decided = read_jsonl(stagelm("decide", "runs/decider", "--input", fit[-1], cwd=tmp_path).ok().out)
    chosen = [{label for label, answer in row["answers"].items() if answer["noul"] > 0.5} for row in decided]
    assert chosen == [set(row["label"].replace("|", ",").split(",")) for row in decided]


def test_a_run_of_the_first_release_resumes_though_its_rows_are_now_read_differently(tmp_path, pytestconfig):
    """It has learned from a README, under a false header and from bad examples, and stopped past today's last batch."""
    folder = shutil.copytree(pytestconfig.rootpath / "tests/fixtures/format-1-misread", tmp_path / "stored")
    for flags in (["--trainer.max_steps=8"], []):
        err = stagelm("fit", "--config=config.yaml", *flags, cwd=folder).ok().err
        assert "Resuming" in err and err.count("An earlier release began this run") == 1
    assert [record["examples"] for record in history(folder / "run")] == [12, 6, 6]
    assert "has finished" in stagelm("fit", "--config=config.yaml", cwd=folder).ok().err
    stagelm("fit", "--config=config.yaml", "--run_dir=new", cwd=folder).refused("found Frage, Antwort")


def test_columns_without_a_header_are_named_by_their_numbers(tmp_path):
    (path := tmp_path / "t.csv").write_text('"Why, then?",x|y,1\nHow?,z,0\nWho?,w,2\n')
    with pytest.raises(StagelmError, match="prompt_key 0"):
        read(path)
    expected = [["Why, then? x|y", "1"], ["How? z", "0"], ["Who? w", "2"]]
    assert read(path, keys=Keys(answer="2", prompt_template="{0} {1}")) == expected
    path.write_text("0,1\nq,a\n")  # as pandas writes columns that have no names
    assert read(path, keys=Keys("0", "1")) == [["q", "a"]]
