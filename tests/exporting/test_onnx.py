"""A classifier in onnxruntime answers as `Predictor` does."""

import json
import os
import random
import re
import sys
from contextlib import chdir

import numpy as np
import onnxruntime
import pytest
import torch
from support.command import stagelm as command
from support.encoders import ENCODERS, save_encoder
from support.servers import Server
from tokenizers import Tokenizer

import stagelm
from stagelm.decisions import Predictor
from stagelm.exporting.onnx_model import OnnxModel
from stagelm.models.source import ModelSource

LETTERS = {"a": "abcd", "k": "klmn", "x": "wxyz"}
TEXTS = [
    "a",
    "K [SEP] l",
    "0 1 2 3 2 1",
    *(" ".join("abkx"[i * i % 7 % 4] for i in range(n)) for n in (61, 62, 63, 64, 65, 200)),
]


def rows(count, seed):
    draw = random.Random(seed)
    return [{"text": " ".join(draw.choices(LETTERS[own], k=15)), "label": own} for own in "akx" * (count // 3)]


def classifier(folder, base, **data):
    data = {"train": rows(60, 0), "valid": rows(90, 1), "epochs": 1} | data
    quick = {"verdict": {"rows": 0}, "trainer": {"precision": "32-true", "logger": False}}
    return stagelm.fit("classifier", model={"base": base}, data=data, run_dir=folder / "run", **quick)


def inputs_of(tokenizer, texts):
    encoded = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([e.ids for e in encoded]),
        "attention_mask": np.array([e.attention_mask for e in encoded]),
    }


def answers(folder, texts):
    inputs = inputs_of(Tokenizer.from_file(str(folder / "tokenizer.json")), texts)
    return onnxruntime.InferenceSession(folder / "model.onnx").run(None, inputs)


def expected(run, texts):
    decided = Predictor(run).decide(texts)
    chances = [
        [p for one in row.values() for p in one.get("probabilities", {"": one.get("noul")}).values()] for row in decided
    ]
    return np.array(chances), [next(iter(row.values()))["out_of_scope"] for row in decided]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    run = classifier(folder, save_encoder(folder / "base", prompts={"classification": "q: "}))
    stagelm.export(run, format="onnx", output=folder / "fp32")
    return folder


def test_it_gives_the_probabilities_and_the_flags_at_any_batch_size_and_length(folder):
    texts = [*TEXTS, *(row["text"] for row in rows(6, 2))]
    chances, flags = expected(folder / "run", texts)
    assert set(flags) == {False, True}
    for some in (slice(None), slice(0, 3), *(slice(i, i + 1) for i in range(len(TEXTS)))):
        found, is_flagged, score = answers(folder / "fp32", texts[some])
        assert abs(found - chances[some]).max() < 1e-5 and is_flagged.tolist() == flags[some] == (score > 0).tolist()


@pytest.mark.parametrize("family", [name for name in ENCODERS if name not in ("bert", "convbert")])
def test_the_graph_of_each_family_pools_as_predictor_does(tmp_path, family):
    """In PyTorch, since tracing takes seconds."""
    pooling = {"pooling_mode": {"roberta": "cls", "mpnet": "max"}.get(family, "mean"), "include_prompt": False}
    base = save_encoder(tmp_path / "base", family, pooling, prompts={"classification": "q: "})
    run = classifier(tmp_path, base, multi_label=family == "distilbert", train=rows(6, 0), valid=rows(12, 1))
    model = OnnxModel(ModelSource(run.path))
    with torch.no_grad():
        found, is_flagged, _ = model.graph("float32")(*map(torch.tensor, inputs_of(model.tokenizer(), TEXTS).values()))
    chances, flags = expected(run, TEXTS)
    assert abs(found.numpy() - chances).max() < 1e-5 and is_flagged.tolist() == flags


def test_the_card_runs_and_nothing_names_this_machine(folder, capsys):
    with chdir(folder / "fp32"):
        exec(re.search(r"```python\n(.*?)```", (folder / "fp32/README.md").read_text(), re.DOTALL)[1], {})
    assert [line.split()[0] in LETTERS for line in capsys.readouterr().out.splitlines()] == [True, True]
    config = json.loads((folder / "fp32/config.json").read_text())
    assert config["id2label"] == dict(zip("012", "akx", strict=True))
    assert config["min_confidence"]["0.05"] == Predictor(folder / "run").promise(0.05).min_confidence
    written = b"".join(path.read_bytes() for path in (folder / "fp32").iterdir())
    assert not any(place.encode() in written for place in (str(folder), sys.prefix))


def test_int8_says_what_it_costs_and_does_not_depend_on_the_batch(folder):
    said = command("export", "run", "--format=onnx", "--dtype=int8", "--output=int8", cwd=folder).ok().err
    assert re.search("int8 costs nothing: accuracy .* on 90 held-out rows, in onnxruntime", said)
    together, exact = (answers(folder / name, TEXTS)[0] for name in ("int8", "fp32"))
    assert (
        0 < abs(together - exact).max() < 0.02
        and abs(answers(folder / "int8", TEXTS[:1])[0] - together[0]).max() < 1e-3
    )


def test_a_language_model_is_refused(trained, tmp_path):
    command("export", trained / "run", "--format=onnx", "--output=out", cwd=tmp_path).refused("takes a classifier")


def test_the_example_serves_it(folder, pytestconfig):
    """With PyTorch hidden, as where it is not installed."""
    (folder / "hidden").mkdir()
    (folder / "hidden/torch.py").write_text("raise ModuleNotFoundError('torch')")
    server, script = Server(), pytestconfig.rootpath / "examples/serve.py"
    env = os.environ | {"PYTHONPATH": str(folder / "hidden")}
    with server.running([sys.executable, script, folder / "fp32", server.port], "info", env):
        [[chances], [flag]] = expected(folder / "run", ["k l m"])
        answer = {"label": "akx"[chances.argmax()], "confidence": pytest.approx(chances.max()), "out_of_scope": flag}
        assert server("predict", text="k l m") == answer
        with pytest.raises(OSError, match="Send JSON"):
            server("predict", text=3)
