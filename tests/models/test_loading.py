"""Mistral's regex, a prefix space, and a model that is spread over devices."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.command import stagelm
from support.data import TINY, largest_difference, pairs, write_jsonl
from support.families import save_family
from support.training import fit
from transformers import AutoTokenizer

from stagelm import StagelmError
from stagelm.callbacks import SaveResult
from stagelm.datamodules import DecisionData, SupervisedData
from stagelm.decisions import Predictor
from stagelm.encoding.decoding import decode
from stagelm.encoding.training import train_bpe
from stagelm.generation import Generator
from stagelm.lightning_modules import Decider, LoraLM, TinyLM
from stagelm.models.source import ModelSource

CAMEL = "helloWorld"  # one piece by the faulty regex, and two by the fixed one


def save_early_mistral(folder, markers=("[INST]",)):
    """Transformers goes by the model's type, the version that saved it, and the size of its vocabulary."""
    save_family(folder, "mistral", vocab_size=100_400, hidden_size=8, tie_word_embeddings=True)
    tokenizer = train_bpe([CAMEL] * 2, 300)
    tokenizer.add_tokens(list(markers), special_tokens=True)
    tokenizer.save_pretrained(folder)
    spec, config = (json.loads((folder / f"{name}.json").read_text()) for name in ("tokenizer", "config"))
    spec["model"]["vocab"] |= {token["content"]: token["id"] for token in spec["added_tokens"]}
    spec["model"]["vocab"] |= {f"filler{i}": i for i in range(len(spec["model"]["vocab"]), 100_400)}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "config.json").write_text(json.dumps(config | {"transformers_version": "4.50.0"}))
    return str(folder)


def test_mistrals_regex_is_fixed_but_for_runs_that_were_trained_without(tmp_path, monkeypatch):
    base = save_early_mistral(tmp_path / "base")
    faulty, fixed = (AutoTokenizer.from_pretrained(base, fix_mistral_regex=fix).encode(CAMEL) for fix in (False, True))
    train = write_jsonl(tmp_path / "t.jsonl", [{"prompt": f"{i}", "answer": CAMEL} for i in range(4)])
    flags = [
        "fit",
        "--config=lora",
        "--model.base",
        base,
        "--data.train",
        train,
        "--data.holdout=0",
        "--data.batch_size=2",
    ]
    with monkeypatch.context() as earlier:
        load = AutoTokenizer.from_pretrained
        earlier.setattr(AutoTokenizer, "from_pretrained", lambda *a, **k: load(*a, **k | {"fix_mistral_regex": False}))
        stagelm(*flags, "--run_dir=unbroken", cwd=tmp_path).ok()
        stagelm(*flags, "--run_dir=old", "--trainer.max_steps=1", cwd=tmp_path).ok()
    with pytest.raises(StagelmError, match="trained without fix_mistral_regex"):
        fit(tmp_path, SupervisedData(train), model=LoraLM(base), ckpt_path=tmp_path / "old/checkpoints/last.ckpt")
    for run, expected in {"old": faulty, "new": fixed}.items():
        stagelm(*flags, f"--run_dir={run}", cwd=tmp_path).ok()
        stagelm("export", run, "--format=merged", f"--output={run}-merged", cwd=tmp_path).ok()
        for folder in (tmp_path / run / "model", tmp_path / f"{run}-merged"):
            assert ModelSource(folder).tokenizer.encode(CAMEL) == expected
            assert AutoTokenizer.from_pretrained(folder).encode(CAMEL) == expected
    old, unbroken = (torch.load(tmp_path / run / "checkpoints/last.ckpt")["state_dict"] for run in ("old", "unbroken"))
    assert faulty != fixed and largest_difference(old, unbroken) == 0


def test_another_tokenizer_on_a_mistral_is_left_as_it_is(tmp_path):
    assert ModelSource(save_early_mistral(tmp_path, markers=())).tokenizer.tokenize(CAMEL) == [CAMEL]


@pytest.fixture(scope="module", params=[False, True])
def spaced(request):
    return train_bpe(
        ["one two one"] * 2, 300, normalization="none", whitespace_only=request.param, add_prefix_space=True
    )


@given(st.text(" \noneé✓", min_size=1))
def test_a_prefix_space_is_undone_by_decoding(spaced, text):
    ids = spaced.encode(text, add_special_tokens=False)
    assert decode(spaced, ids) == text and text.startswith(decode(spaced, ids[:-1]))
    assert spaced.tokenize("two two") == ["Ġtwo"] * 2


def test_a_model_with_a_prefix_space_answers_without_it(tmp_path):
    rows = [{"prompt": "one", "answer": '{"a": 1}'}, {"prompt": "two", "answer": "[two]"}]
    module = TinyLM(**TINY | {"tokenizer": "bpe", "add_prefix_space": True})
    fit(tmp_path, SupervisedData(rows, holdout=0, epochs=200, lr=0.01), SaveResult(), model=module)
    assert [response.text for response in Generator(tmp_path).generate(["one", "two"])] == [
        row["answer"] for row in rows
    ]
    assert Generator(tmp_path, json_schema={"type": "object"}).generate(["one"])[0].text == '{"a": 1}'
    (tmp_path / "a.txt").write_text("two\n" * 3)
    flags = ["tokenizer", "--input=a.txt", "--output=own", "--add_prefix_space"]
    stagelm(*flags, "--kind=hybrid", cwd=tmp_path).refused("add_prefix_space")
    stagelm(*flags, cwd=tmp_path).ok()
    assert AutoTokenizer.from_pretrained(tmp_path / "own").tokenize("two") == ["Ġtwo"]


ON_DISK = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk", "model.norm": "cpu"}
ON_DISK |= {"model.rotary_emb": "cpu", "lm_head": "disk"}


@pytest.mark.parametrize("spread", [{"max_memory": {"cpu": "120KB"}}, {"device_map": ON_DISK}])
def test_a_model_that_is_partly_on_disk_answers_as_a_whole_one(spread, tmp_path):
    base, train = save_family(tmp_path / "base", "llama"), write_jsonl(tmp_path / "t.jsonl", pairs(4))
    fit(tmp_path / "lm", SupervisedData(train, holdout=0, lr=0.01), SaveResult(), model=LoraLM(base))
    generator, prompts = Generator(tmp_path / "lm", **spread), ["a", "bcd"]
    assert set(generator.model.hf_device_map.values()) == {"cpu", "disk"}
    assert generator.generate(prompts, max_new_tokens=9) == Generator(tmp_path / "lm").generate(
        prompts, max_new_tokens=9
    )
    flags = [f"--{name}={json.dumps(value)}" for name, value in spread.items()]
    for name, placing in {"whole": [], "spread": flags}.items():
        stagelm("evaluate", "lm", "--input", train, "--metrics=loss", f"--output={name}", *placing, cwd=tmp_path).ok()
    [whole], [parted] = (json.loads((tmp_path / name / "scores.json").read_text()) for name in ("whole", "spread"))
    assert parted["value"] == pytest.approx(whole["value"], rel=1e-5)
    table = [{"text": text, "label": text} for text in "ab"]
    fit(tmp_path / "decider", DecisionData(table, holdout=0, lr=0.01), SaveResult(), model=Decider(base))
    [[parted], [whole]] = (
        Predictor(tmp_path / "decider", **placing).decide(["a"])[0].values() for placing in (spread, {})
    )
    assert parted["probabilities"] == pytest.approx(whole["probabilities"], abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--device_map=evenly"], "it can be auto, balanced"),
        (["--device_map={lm_head: cpu}"], "does not give any device"),
        (["--max_memory={cpu: 1KB}"], "must be on a device that computes"),
        (["--max_memory={cpu: lots}"], "cannot be placed"),
        (["--max_memory={cpu: }"], "cannot be placed"),
        (["--device_map={0: cpu}"], "cannot be placed"),
        (["--max_memory=9GB"], "max_memory is as in"),
        (["--max_memory={cpu: 1GB}", "--device=cpu"], "Leave device out"),
        (["--device_map=auto", "--dtype=int8"], "needs one device"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(flags, cause, tmp_path):
    stagelm("generate", save_family(tmp_path, "llama"), "--prompt=a", *flags, cwd=tmp_path).refused(cause)
