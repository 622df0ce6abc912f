"""Files as users have them give the clean file's rows, or a message that names the cause."""

import csv
import gzip
import io
import json

import pyarrow
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pyarrow import parquet

from stagelm import StagelmError
from stagelm.reading.finding import find_files
from stagelm.reading.keys import Keys
from stagelm.reading.rows import MAX_NESTING, MAX_ROW_CHARACTERS, Notice, Passage
from stagelm.reading.sources import Source

GOOD = '{"prompt": "q", "answer": "a"}'
Q_A = [("user", "q"), ("assistant", "a")]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reading")

    def read(content, name="data.jsonl", encoding=None, **keys):
        """Each row as its (role, content) pairs or its text, and each notice as "line: cause"."""
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        read.samples = list(Source(folder / name, Keys(**keys), encoding).samples())
        return [shown(entry) for entry in read.samples]

    return read


def shown(entry):
    if isinstance(entry, Notice):
        return f"{entry.line}: {entry.cause}"
    if isinstance(entry.content, Passage):
        return ("text", entry.content.text)
    return [(message["role"], message["content"]) for message in entry.content.messages]


def saved(rows, layout):
    if layout == "jsonl":
        return "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows), "jsonl"
    if layout == "objects":
        return "\n".join(json.dumps(row, indent=2) for row in rows), "json"
    if layout in ("array", "indented"):
        return json.dumps(rows, ensure_ascii=False, indent=1 if layout == "indented" else None), "json"
    writer = csv.DictWriter(out := io.StringIO(), rows[0], delimiter=layout, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue(), "tsv" if layout == "\t" else "csv"


cells = st.text(' a1,;|\t"\\\n{}[]:é語🙂\u2028\x85', max_size=12).filter(str.strip)


@given(
    pairs=st.lists(st.tuples(cells, cells), min_size=1, max_size=5),
    layout=st.sampled_from(["jsonl", "array", "indented", "objects", ",", ";", "\t", "|"]),
    keys=st.sampled_from([("prompt", "answer"), ("Question", "ANSWER"), ("prompt", "completion")]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    zipped=st.booleans(),
    chunk=st.sampled_from([1, 7, 1 << 20]),
)
def test_every_way_of_saving_gives_the_same_rows(read, pairs, layout, keys, encoding, newline, zipped, chunk):
    for lines in ("\t".join(pair).split("\n") for pair in pairs if layout == "\t"):
        assume(not lines[1:] or any(line.count("\t") != 1 for line in lines))  # or it is also a TSV without quoting
    text, ending = saved([dict(zip(keys, pair, strict=True)) for pair in pairs], layout)
    content = text.replace("\n", newline).encode(encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stagelm.reading.json_files._CHUNK", chunk)
        rows = read(gzip.compress(content), f"d.{ending}.gz") if zipped else read(content, f"d.{ending.upper()}")
    rows = [row for row in rows if "look like a row" not in row]
    assert rows == [[("user", prompt), ("assistant", answer)] for prompt, answer in pairs]


@given(
    content=st.binary(max_size=60) | st.text('{}[]",:\n\\ a1', max_size=60),
    ending=st.sampled_from(["json", "csv", "txt"]),
)
def test_no_input_crashes_a_reader(read, content, ending):
    try:
        assert isinstance(read(content, f"noise.{ending}"), list)
    except StagelmError as error:
        assert f"noise.{ending}" in str(error)


KEYS = "messages role content from value tool_calls tools function name arguments type text prompt answer instruction"
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(0, 1) | st.sampled_from(["", "user", "gpt", "text", "tool_call", "[1]"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from([*KEYS.split(), "history", "system", "weight"]), inner, max_size=4)
    ),
)


@given(st.lists(json_values, min_size=30, max_size=30))
def test_every_json_row_is_read_or_named(read, values):
    assert len(read(GOOD + "\n" + "\n".join(map(json.dumps, values)))) == 31


@pytest.mark.parametrize("written", ["42", "1.50", "1e3", "-0", "true", '"007"', '"2024-01-05"', "9" * 5000])
def test_nothing_is_retyped(read, written):
    expected = [[("user", "q"), ("assistant", written.strip('"'))]]
    assert read(f'{{"prompt": "q", "answer": {written}}}') == read(f"prompt,answer\nq,{written}", "d.csv") == expected


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "response": "a", "id": [1]}, Q_A),
        ({"instruction": "q", "input": "", "output": "a", "text": "unused"}, Q_A),
        (
            {"instruction": "i", "input": "x", "output": "o", "system": "s", "history": [["q", "a"]]},
            [("system", "s"), *Q_A, ("user", "i\n\nx"), ("assistant", "o")],
        ),
        ({"conversations": [{"from": "human", "value": "q"}, {"From": "GPT", "Value": "a"}]}, Q_A),
        ({"conversations": [{"role": "user", "content": "q"}, {"role": "Assistant", "content": "a"}]}, Q_A),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "text", "text": "q"}]},
                    {"role": "gpt", "content": "a"},
                ]
            },
            Q_A,
        ),
        ({"prompt": [{"role": "user", "content": "q"}], "completion": [{"role": "assistant", "content": "a"}]}, Q_A),
        ({"messages": None, "prompt": "q", "answer": "a"}, Q_A),
        ({"text": " as it is\n", "url": "x"}, ("text", " as it is\n")),
    ],
)
def test_shapes_are_detected_row_by_row(read, row, expected):
    assert read(f"{GOOD}\n{json.dumps(row)}") == [Q_A, expected]


def test_sharegpt_calls_become_tool_calls(read):
    call = json.dumps({"name": "f", "arguments": {"x": 1}})
    turns = [("human", "q"), ("gpt", "wait"), ("function_call", call), ("observation", "{}"), ("gpt", "a")]
    read(json.dumps({"conversations": [{"from": f, "value": v} for f, v in turns], "tools": '[{"name": "f"}]'}))
    conversation = read.samples[0].content
    assert conversation.tools == [{"type": "function", "function": {"name": "f"}}]
    assert conversation.messages[1:3] == [
        {
            "role": "assistant",
            "content": "wait",
            "tool_calls": [{"type": "function", "id": "call00001", "function": json.loads(call)}],
        },
        {"role": "tool", "content": "{}", "tool_call_id": "call00001", "name": "f"},
    ]


BAD_ROWS = [
    (b'{"prompt": "q", "answer": }', "invalid JSON"),
    (b'{"prompt": "caf\xe9", "answer": "a"}', "byte 0xE9 is not valid UTF-8"),
    (b'{"prompt": "\\ud83d", "answer": "a"}', "half a character"),
    (b'{"prompt": "q", "answer": "a", "answer": "b"}', '"answer" appears twice'),
    (b'{"prompt": "q", "Prompt": "r", "answer": "b"}', "different letter case"),
    (b'{"instruction": "q", "output": ["a"]}', '"output" is a list'),
    (b'{"prompt": "q", "answer": NaN}', '"answer" is empty'),
    (b'{"prompt": "q", "text": "t"}', "answer_key"),
    (b'{"in": "q", "out\\u001b": "a"}', "keys (in, out\\x1b) fit no known shape. Set prompt_key"),
    (b'{"text": "q", "category": "a"}', "may be plain text or a pair"),
    (b'{"messages": [{"role": "narrator", "content": "q"}]}', 'message 1: the role "narrator" is unknown'),
    (b'{"messages": [{"role": "user", "content": [{"type": "file"}]}]}', 'type "file"'),
    (b'{"messages": [{"role": "gpt", "content": "a", "weight": 0.5}]}', "must be 0 or 1"),
    (b'{"messages": [{"role": "gpt", "tool_calls": [{"name": "f", "kwargs": {}}]}]}', 'but has "kwargs"'),
    (b'{"data": [{}]}', "save that list as the file"),
    (b"17", "is a number"),
    (b'{"x": ' + b"[" * MAX_NESTING + b"]" * MAX_NESTING + b"}", "nested deeper"),
    (b'{"x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested deeper"),
]


@pytest.mark.parametrize(("bad", "cause"), BAD_ROWS, ids=range(len(BAD_ROWS)))
def test_a_bad_row_is_named_and_the_rest_are_read(read, bad, cause):
    rows = [GOOD.encode(), bad, GOOD.encode()]
    for content, place in ((b"\n".join(rows), "2: "), (b"[\n" + b",\n".join(rows) + b"\n]", "3: item 2: ")):
        first, notice, last = read(content)
        assert first == last == Q_A and notice.startswith(place) and cause in notice


@pytest.mark.parametrize("chunk", [1, 2, 3, 1 << 20])
@pytest.mark.parametrize("bad", [r'{"a": "\\\"]\\", }', '{"a": "cut off\n}', "}", "nonsense", r'"a\",b"'])
def test_a_malformed_item_ends_where_it_does_wherever_a_chunk_ends(read, monkeypatch, bad, chunk):
    monkeypatch.setattr("stagelm.reading.json_files._CHUNK", chunk)
    first, notice, last = read(f"[\n{GOOD},\n{bad},\n{GOOD}\n]")
    assert first == last == Q_A and notice.startswith("3: item 2: ")


@pytest.mark.parametrize("first", ['{"prompt": "cut off', "[1, 2]", "[cut off", "a title"])
def test_a_bad_first_line_does_not_change_how_the_file_is_read(read, first):
    assert read(f"{first}\n{GOOD}\n{GOOD}")[1:] == [Q_A, Q_A]


@pytest.mark.parametrize("layout", ["jsonl", "array", ","])
def test_an_enormous_row_is_refused(read, layout):
    rows = [{"prompt": "q", "answer": answer} for answer in ("a", "x" * (MAX_ROW_CHARACTERS + 9), "a")]
    content, ending = saved(rows, layout)
    first, notice, last = read(content, f"big.{ending}")
    assert first == last == Q_A and "larger than the limit" in notice


def test_a_table_may_have_a_title_and_empty_rows(read):
    content = "sep=;\nMy prompts, 2024;;\n;;\n Prompt ;Answer;\nq;a;\n;;\n\nq;a\nq;a;too many\n"
    *titles, first, second, notice = read(content, "d.csv")
    assert first == second == Q_A and notice.startswith("9: it has 3 cells under 2 columns")
    assert [sample.action for sample in read.samples[: len(titles)]] == ["ignored"] * 2


def test_broken_quotes_cost_one_row(read):
    assert read('prompt,answer\n"q,a\nq,a\nq,a', "d.csv")[1:] == [Q_A, Q_A]
    assert read('prompt\tanswer\n"q" he said\ta', "d.tsv") == [[("user", '"q" he said'), ("assistant", "a")]]


def test_keys_that_are_set_decide(read):
    table = "text,category\nq,a\n"
    assert read(table, "d.csv", prompt="Text", answer="category") == [Q_A]
    assert read(table, "d.csv", text="text") == [("text", "q")]
    with pytest.raises(StagelmError, match=r'(?s)no "categry" among its keys .text, category.*answer_key category'):
        read(table, "d.csv", prompt="text", answer="categry")


def test_the_encoding_can_be_set(read):
    content = '{"prompt": "café", "answer": "a"}'.encode("cp1252")
    assert "set encoding" in read(content)[0]
    for saved_so in (content, content.decode("cp1252").encode()):
        assert read(saved_so, encoding="cp1252")[0][0] == ("user", "café")


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("in,out\n" + "q,a\n" * 9 + "question,answer", "d.csv", "found in, out."),
        ("prompt,answer,Answer\nq,a,b", "d.csv", 'two columns are named "answer"'),
        (f"[\n{GOOD},\n{GOOD}", "d.json", "d.json:3: the file ends before its JSON array does"),
        (f'[\n{{"prompt": "q",\n{GOOD}]', "d.json", "d.json:2: the row that starts here never closes|ends before"),
        (gzip.compress(GOOD.encode() * 99, mtime=0)[:-12], "d.jsonl.gz", "Could not read"),
        (b"PK\x03\x04....", "d.csv", "spreadsheet"),
        ("q,a", "d.dat", "no known kind"),
        ("q,a", "d.parquet", "as Parquet"),
    ],
)
def test_an_unreadable_file_names_its_cause(read, content, name, message):
    with pytest.raises(StagelmError, match=message):
        read(content, name)


def test_parquet(read):
    messages = [{"role": role, "content": content} for role, content in Q_A]
    table = pyarrow.table({"prompt": ["q", None], "answer": [7, None], "messages": [None, messages]})
    parquet.write_table(table, buffer := io.BytesIO())
    assert read(buffer.getvalue(), "d.parquet") == [[("user", "q"), ("assistant", "7")], Q_A]


def test_folders_and_globs_come_in_sorted_order(tmp_path, caplog):
    for name in ("b.jsonl", "a[1].csv.gz", "sub/c.txt", ".hidden.txt", "notes.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [path.name for path in find_files(str(tmp_path), "train")] == ["a[1].csv.gz", "b.jsonl", "c.txt"]
    assert "notes.md" in caplog.text
    assert [path.name for path in find_files(f"{tmp_path}/**/*.txt", "train")] == ["c.txt"]
    with pytest.raises(StagelmError, match="train: no file matches"):
        find_files(f"{tmp_path}/*.parquet", "train")


def test_other_spellings_of_calls_are_read_and_unknown_keys_reported(read):
    message = {"role": "assistant", "toolCalls": [{"name": "f", "args": {"x": 1}}], "train": False, "mood": "calm"}
    read(json.dumps({"messages": [message]}))
    [parsed] = read.samples[0].content.messages
    assert (parsed["tool_calls"][0]["function"]["arguments"], parsed["weight"]) == ({"x": 1}, 0)
    assert read.samples[0].ignored_keys == ("mood (in a message)",)


def test_a_stray_quote_joins_no_rows(read):
    rows = read('prompt\tanswer\n"open\tb\nc\td\nhe is 5"\tf\n', "d.tsv")
    assert [row[0][1] for row in rows] == ['"open', "c", 'he is 5"']
