"""Rows that are Python objects give what the same rows give in a file."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import largest_difference, pairs, write_jsonl
from support.training import fit

from stagelm import StagelmError
from stagelm.datamodules import Stage, SupervisedData
from stagelm.reading.keys import Keys
from stagelm.reading.reader import UnclearColumnsError
from stagelm.reading.rows import Notice
from stagelm.reading.sources import as_entries, find_sources

VALUES = st.one_of(st.none(), st.text(max_size=5), st.integers(), st.booleans(), st.lists(st.text(max_size=2)))
ROWS = st.lists(st.dictionaries(st.sampled_from(["prompt", "answer", "text", "id"]), VALUES, min_size=1), min_size=1)


def read(setting):
    [source] = find_sources(*as_entries(setting, "train"), "data.train", Keys(), None)
    try:
        rows = list(source.samples())
    except UnclearColumnsError as error:
        return str(error).removeprefix(str(source.path))
    return [
        (row.line, row.cause) if isinstance(row, Notice) else (row.row.line, row.shape, row.content) for row in rows
    ]


@given(ROWS)
def test_a_list_is_read_as_its_file_is(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert read(rows) == read(path)


def test_a_file_a_list_and_a_dataset_train_the_same_model(tmp_path):
    rows = [*pairs(6), {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]}]
    columns = {name: [row.get(name) for row in rows] for name in ("prompt", "answer", "messages")}  # with gaps
    first, *others = (
        fit(tmp_path, SupervisedData(stages=[Stage(train, epochs=1, valid=pairs(2, seed=1))], batch_size=4))[0]
        for train in (write_jsonl(tmp_path / "t.jsonl", rows), rows, datasets.Dataset.from_dict(columns))
    )
    assert first.history.totals[0].examples == 7
    assert [largest_difference(first.state_dict(), other.state_dict()) for other in others] == [0, 0]


def test_values_of_numpy_are_read_and_a_bad_row_is_named_by_its_number():
    good, bad = read([{"prompt": np.str_("a"), "answer": np.int64(7), "id": object()}, {"prompt": "b"}])
    assert good == read([{"prompt": "a", "answer": 7}])[0] and bad[0] == 2


def test_what_is_not_a_list_of_rows_gets_a_remedy():
    dataset = datasets.Dataset.from_list(pairs(2))
    for value, remedy in (
        (datasets.DatasetDict(train=dataset), "pick a split"),
        (iter(pairs(2)), "put a stream into a list"),
        (dataset.to_iterable_dataset(), "put a stream into a list"),
    ):
        with pytest.raises(StagelmError, match=remedy):
            SupervisedData(value)


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        (pd.Series([1, None]), 1),
        (pd.Series([1, None], dtype="category"), 1),
        (pd.Series([0.1, None], dtype="float32"), 0.1),
        (pd.Series([True, None]), True),
        (pd.Series(["007", None]), "007"),
        (pd.Series([["a"], None]), ["a"]),
        (pd.Series(pd.to_datetime(["2020-01-01", None])), "2020-01-01"),
    ],
)
def test_a_gap_in_a_data_frame_is_null_and_changes_no_other_cell(column, cell):
    [rows] = as_entries(pd.DataFrame({"answer": column}).set_axis([7, 3]), "train")
    assert [line.decode().strip() for line in rows.lines()] == [json.dumps({"answer": value}) for value in (cell, None)]
