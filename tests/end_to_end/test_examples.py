"""The files of `examples/` run as their headers say."""

import json
import re
import runpy
import shutil
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from support import sabotage
from support.command import in_process, stagelm
from support.data import checkpoint, curves, history, largest_difference, pairs, staged_project, write_jsonl
from support.families import save_family
from support.trees import example
from torch.nn.functional import cross_entropy

from stagelm.batch import Batch
from stagelm.callbacks import BestCheckpoint

MODELS = {
    "tiny": ["--model=focal.FocalTinyLM"],
    "lora": ["--config=lora.yaml"],
}


@pytest.fixture(scope="module")
def project(tmp_path_factory, pytestconfig):
    folder = staged_project(tmp_path_factory.mktemp("examples")).parent
    shutil.copytree(pytestconfig.rootpath / "examples", folder, dirs_exist_ok=True)
    save_family(folder / "base", "llama", initializer_range=0.05)
    model = {"class_path": "focal.FocalLM", "init_args": {"base": "base", "lora_rank": 4, "lora_dropout": 0}}
    (folder / "lora.yaml").write_text(json.dumps({"model": model}))
    return folder


def fit(project, model, run, *flags, ranks=1):
    return stagelm("fit", "--config=config.yaml", *MODELS[model], "--run_dir", run, *flags, cwd=project, ranks=ranks)


@pytest.fixture(scope="module", params=MODELS)
def model(request, project):
    fit(project, request.param, request.param).ok()
    return request.param


def weights(run):
    [path] = (run / "model").glob("*.safetensors")
    return load_file(path)


def test_an_own_loss_gives_the_same_weights_under_fsdp(project, model):
    """Each epoch ends on a batch of one row, where the second rank has no example."""
    fit(project, model, f"{model}-fsdp", "--trainer.strategy=fsdp", "--trainer.devices=2", ranks=2).ok()
    assert largest_difference(weights(project / f"{model}-fsdp"), weights(project / model)) < 1e-5
    assert history(project / f"{model}-fsdp") == [pytest.approx(r, abs=1e-5) for r in history(project / model)]


def test_an_own_loss_resumes_bit_identically(project, model):
    assert fit(project, model, f"{model}-killed", sabotage.flag("AtStep", step=8, action="SIGTERM")).code == 143
    assert "after step 8" in fit(project, model, f"{model}-killed").ok().err
    assert largest_difference(weights(project / f"{model}-killed"), weights(project / model)) == 0
    assert history(project / f"{model}-killed") == history(project / model)


def test_an_own_loss_is_what_is_trained_on_and_logged(project, model):
    kind = runpy.run_path(project / "focal.py")["FocalTinyLM" if model == "tiny" else "FocalLM"]
    module = kind.load_from_checkpoint(project / model / "checkpoints/last.ckpt", weights_only=True).eval()
    examples = [example([5, 6, 7, 8, 9]), example([5, 6, 20])]
    losses = torch.cat(
        [
            cross_entropy(module.network(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")[e.loss_mask[1:]]
            for e in examples
            for tokens in [torch.from_numpy(e.tokens)]
        ]
    )
    outcome = module(Batch.from_examples(examples))
    assert outcome.count == len(losses)
    assert outcome.loss.item() == pytest.approx(((1 - (-losses).exp()) ** 2 * losses).sum().item(), rel=1e-5)
    assert ("valid/cross_entropy" in curves(project / model)) == (model == "tiny")


def test_the_result_of_an_own_loss_opens_without_its_code(project, model, tmp_path):
    run = project / model
    stagelm("export", run, "--format=merged", "--output=merged", "--ckpt_path=stage2-best", cwd=tmp_path).ok()
    flags = ["--prompt=q", "--max_new_tokens=3"]
    assert len({stagelm("generate", folder, *flags, cwd=tmp_path).ok().out for folder in (run, "merged")}) == 1
    tested = stagelm("test", run, "--data.test", project / "valid.jsonl", cwd=tmp_path).ok()
    assert "test/perplexity" in tested.out and "focal.Focal" in tested.err


def test_an_own_callback_names_the_hardest_row(project):
    rows = [{"prompt": f"q{i}", "answer": "abc"} for i in range(5)]
    rows[3]["answer"] = "XYZ"
    flags = ["--data.valid", write_jsonl(project / "odd.jsonl", rows), "--trainer.callbacks+=hardest.HardestRows"]
    out = stagelm("fit", "--config=config.yaml", "--run_dir=hardest", *flags, cwd=project).ok().out
    assert re.findall(r"odd.jsonl, line (\d)", out)[-3] == "4"


def test_an_own_module_learns_on_our_data(project):
    write_jsonl(project / "own.jsonl", pairs(200))
    trainers = []
    main = runpy.run_path(project / "own_module.py")["main"]
    outcome = in_process("base", "own.jsonl", cwd=project, target=lambda argv: trainers.append(main(*argv))).ok()
    [trainer] = trainers
    assert trainer.global_step == 2 * 24 and "batch_size" not in outcome.err
    assert (
        checkpoint(project / "runs/own", "stage1-best")["global_step"] == BestCheckpoint.of(trainer).kept(1).step == 48
    )


@pytest.mark.slow
def test_the_notebook_finds_a_learning_rate_and_reverses_new_words(project):
    run = partial(runpy.run_path, project / "notebook.py")
    out = in_process(cwd=project, target=lambda _: run()).ok().out
    answers = re.findall(r"^(\w+) -> (.*)$", out, re.MULTILINE)
    assert len(answers) == 10 and sum(answer == word[::-1] for word, answer in answers) >= 8
    assert "now 0.001\n" not in out


def test_a_data_frame_becomes_a_trained_compared_and_exported_model(project, monkeypatch):
    monkeypatch.setattr("logging.root.handlers", [])
    write_jsonl(project / "frame.jsonl", pairs(30))

    def run(argv):
        sys.argv += argv
        runpy.run_path("dataframe.py")

    in_process("frame.jsonl", "base", cwd=project, target=run).ok()
    losses = {
        s["model"]: s["value"] for s in json.loads((project / "eval/scores.json").read_text()) if s["metric"] == "loss"
    }
    assert losses["runs/frame"] < losses["base"] and (project / "frame.gguf").read_bytes()[:4] == b"GGUF"
    assert len((project / "dataframe.py").read_text().splitlines()) <= 30
