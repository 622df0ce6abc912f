"""With no setting changed, the result is right and safe, or one message says why there is none."""

import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import chdir
from pathlib import Path

import gguf
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from support.command import stagelm
from support.data import TINY, checkpoint, history, largest_difference, pairs, result_weights, write_config, write_jsonl
from support.encoders import save_encoder
from support.families import save_family
from support.projects import edit
from transformers import AutoModelForCausalLM, AutoTokenizer

from stagelm import StagelmError
from stagelm.generation import Generator
from stagelm.lightning_modules import TinyLM

QUICK = ["--trainer.precision=32-true", "--trainer.logger=false"]
LORA = ["fit", "--config=lora", "--model.base=base", "--data.train=train.jsonl", "--data.holdout=0", *QUICK]
LORA += ["--data.batch_size=4", "--data.lr=0.01", "--data.epochs=2", "--model.lora_rank=2"]
ASK = ["--prompt=q", "--max_new_tokens=3"]
SYSTEM = "You are the clerk of the Orla ferry."


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A base with a licence; on it an adapter, whose rows share a system prompt; and a model from scratch."""
    folder = tmp_path_factory.mktemp("safe") / "secret-project"
    save_family(folder / "base", "llama", torch.bfloat16)
    (folder / "base/README.md").write_text("---\nlicense: apache-2.0\n---\n")
    said = [{"system": SYSTEM, "user": row["prompt"], "assistant": row["answer"][:3]} for row in pairs(8)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in row.items()]} for row in said]
    write_jsonl(folder / "train.jsonl", rows)
    stagelm(*LORA, cwd=folder).ok()
    data = {"train": "train.jsonl", "holdout": 0, "batch_size": 4, "epochs": 2, "lr": 0.01, "max_length": 128}
    write_config(folder / "tiny.yaml", TINY, data, run_dir="runs/tiny")
    stagelm("fit", "--config=tiny.yaml", *QUICK, cwd=folder).ok()
    return folder.rename(folder.with_name("moved"))


@pytest.fixture
def project(original, tmp_path, monkeypatch):
    monkeypatch.setenv("STAGELM_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(original, tmp_path / "secret-project")


def zero(path, size):
    """In its middle, and with its time as it was."""
    stat = path.stat()
    with path.open("r+b") as file:
        file.seek(stat.st_size // 2)
        file.write(bytes(min(size, stat.st_size // 4)))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def fields(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def python(*arguments, cwd):
    """A process of its own, which nothing of the tests' has made quiet."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("TRANSFORMERS_", "HF_HUB_DIS"))}
    env["PYTHONPATH"] = str(Path(sys.modules["stagelm"].__file__).parents[1])
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True, timeout=200)


def test_a_mixture_of_experts_is_balanced_and_answers_whatever_its_config_asks_for(project):
    save_family(project / "moe", "qwen3_moe", router_aux_loss_coef=0.5, output_router_logits=True)
    flags = [*LORA, "--model.base=moe", "--model.lora_rank=0", "--data.epochs=1", "--data.valid=train.jsonl"]
    stagelm(*flags, "--run_dir=usual", "--trainer.logger=true", cwd=project).ok()
    stagelm(*flags, "--run_dir=none", "--model.router_loss_weight=0", cwd=project).ok()
    assert history(project / "usual")[0]["train_loss"] > history(project / "none")[0]["train_loss"] + 0.4
    stagelm("generate", "moe", *ASK, cwd=project).ok()


def test_damaged_weights_are_refused_unless_the_change_was_meant(project):
    zero(project / "runs/tiny/model/model.safetensors", 1 << 16)
    uses = [["generate", "runs/tiny", *ASK], ["test", "runs/tiny", "--data.test=train.jsonl"]]
    uses += [["export", "runs/tiny", f"--format={kind}", f"--output={kind}"] for kind in ("hf", "merged", "gguf")]
    for use in [*uses, [*LORA, "--model.base=runs/tiny", "--run_dir=more"]]:
        stagelm(*use, cwd=project).refused("model.safetensors is damaged", "--accept_changes")
        stagelm(*use, "--accept_changes", cwd=project).ok()
    stagelm("generate", "hf", *ASK, cwd=project).ok()
    from stagelm.models import accept_changes

    with accept_changes():
        Generator(project / "runs/tiny")
    with pytest.raises(StagelmError, match="accept_changes"):
        Generator(project / "runs/tiny")


def test_a_damaged_checkpoint_is_refused_in_python_too(project):
    last = project / "runs/tiny/checkpoints/last.ckpt"
    weight = checkpoint(project / "runs/tiny")["state_dict"]["network.model.embed_tokens.weight"].numpy().tobytes()
    last.write_bytes(last.read_bytes().replace(weight, bytes(len(weight))))
    with pytest.raises(StagelmError, match="damaged"):
        TinyLM.load_from_checkpoint(last)


def change_weights(base, change):
    weights = load_file(base / "model.safetensors")
    change(weights)
    save_file(weights, base / "model.safetensors", {"format": "pt"})


def swap(table, first, second):
    table[first], table[second] = table[second], table[first]


CHANGES = {
    "rows": lambda base: change_weights(base, lambda all: all["model.embed_tokens.weight"][70:72].neg_()),
    "layers": lambda base: change_weights(
        base, lambda all: swap(all, *(f"model.layers.{i}.mlp.up_proj.weight" for i in (0, 1)))
    ),
    "config": lambda base: edit(base / "config.json", lambda own: own["rope_parameters"].update(rope_theta=50.0)),
    "tokenizer": lambda base: edit(base / "tokenizer.json", lambda own: swap(own["model"]["vocab"], "a", "b")),
}


@pytest.mark.parametrize("part", CHANGES)
def test_any_change_to_an_adapters_base_is_refused(project, part):
    CHANGES[part](project / "base")
    named = "other weights" if part in ("rows", "layers") else f"another {part}"
    stagelm("generate", "runs/lora", *ASK, cwd=project).refused(named, "--base PATH")
    stagelm("export", "runs/lora", "--ckpt_path=last", "--output=out", cwd=project).refused(named)


def test_a_base_that_was_only_saved_anew_is_the_same(project):
    base, answer = project / "base", stagelm("generate", "runs/lora", *ASK, cwd=project).ok().out
    stagelm(*LORA, "--run_dir=stopped", "--trainer.max_steps=1", cwd=project).ok()
    earlier = base.rename(project / "earlier")
    AutoModelForCausalLM.from_pretrained(earlier, dtype=torch.float32).save_pretrained(base, max_shard_size="40KB")
    AutoTokenizer.from_pretrained(earlier).save_pretrained(base)
    older = {"transformers_version": "4.40.0", "rope_theta": 10000, "rope_scaling": None, "_name_or_path": "x"}
    edit(base / "config.json", lambda own: (own.pop("rope_parameters"), own.pop("mlp_bias"), own.update(older)))
    assert stagelm("generate", "runs/lora", *ASK, cwd=project).ok().out == answer
    stagelm(*LORA, "--run_dir=stopped", cwd=project).ok()
    assert largest_difference(result_weights(project / "stopped"), result_weights(project / "runs/lora")) == 0


def test_a_damaged_cache_is_rebuilt(project, tmp_path):
    stagelm("fit", "--config=tiny.yaml", *QUICK, "--run_dir=first", cwd=project).ok()
    for path in (*tmp_path.glob("cache/tokens/*/tokens.bin"), *tmp_path.glob("cache/tokenizers/*/tokenizer.json")):
        zero(path, 4096)
    stagelm("fit", "--config=tiny.yaml", *QUICK, "--run_dir=second", cwd=project).ok()
    assert largest_difference(result_weights(project / "first"), result_weights(project / "second")) == 0


def test_damaged_states_of_a_drafts_target_are_computed_again_and_a_changed_target_is_refused(project, tmp_path):
    save_family(project / "target", "llama", num_hidden_layers=4)
    flags = ["--model.base=target", "--data.train=train.jsonl", "--data.holdout=0", "--data.epochs=1", *QUICK]
    fit = ["fit", "--config=eagle3", *flags, "--model.own_answers=false", "--model.steps=2"]
    stagelm(*fit, "--run_dir=first", cwd=project).ok()
    for path in tmp_path.glob("cache/features/*/*"):
        zero(path, 4096)
    stagelm(*fit, "--run_dir=second", cwd=project).ok()
    assert largest_difference(result_weights(project / "first"), result_weights(project / "second")) == 0
    CHANGES["config"](project / "target")
    stagelm("generate", "target", "--draft=first", *ASK, cwd=project).refused("was made for")


def test_an_int8_run_resumes_with_its_kernel_whatever_a_new_run_would_choose(project, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("stagelm.kernels.int8.input_types", dict)
        stagelm(*LORA, "--model.dtype=int8", "--run_dir=whole", cwd=project).ok()
        stagelm(*LORA, "--model.dtype=int8", "--run_dir=broken", "--trainer.max_steps=2", cwd=project).ok()
    stagelm(*LORA, "--model.dtype=int8", "--run_dir=broken", cwd=project).ok()
    assert largest_difference(result_weights(project / "whole"), result_weights(project / "broken")) == 0


def reaching(outside):
    def spec(name, **arguments):
        return {"class_path": f"lightning.pytorch.{name}", "init_args": arguments}

    return {
        "profiler": spec("profilers.SimpleProfiler", dirpath=str(outside), filename="notes"),
        "logger": spec("loggers.CSVLogger", save_dir=str(outside)),
        "callbacks": [spec("callbacks.ModelCheckpoint", filename=f"../../../../{outside.name}/x")],
    }


@pytest.mark.parametrize("key", ["profiler", "logger", "callbacks"])
def test_someones_run_writes_nothing_outside_itself(project, tmp_path, key):
    outside, config = tmp_path / "outside", project / "runs/lora/config.yaml"
    edit(config, lambda own: own["trainer"].update({key: reaching(outside)[key]}))
    edit(
        config, lambda own: own["data"]["init_args"].update(cache_dir=str(outside)) or own.update(run_dir=str(outside))
    )
    stagelm("test", "runs/lora", "--data.test=train.jsonl", cwd=project).ok()
    again = ["fit", "--config", config, "--run_dir=runs/again"]
    stagelm(*again, cwd=project).refused(f"trainer.{key}", "--trust_remote_code")
    stagelm("fit", "--config", config, f"--trainer.{key}=null", cwd=project).ok()
    assert not outside.exists()
    stagelm(*again, "--trust_remote_code", cwd=project).ok()
    assert outside.exists()


def test_a_users_own_run_keeps_its_logger_and_its_cache(project, tmp_path):
    own = [f"--trainer.logger={json.dumps(reaching(tmp_path / 'logs')['logger'])}", "--data.cache_dir=../own-cache"]
    stagelm(*LORA, *own, "--run_dir=own", "--trainer.max_steps=1", cwd=project).ok()
    for folder in ("logs", "own-cache"):
        shutil.rmtree(tmp_path / folder)
    stagelm("fit", "--config=own/config.yaml", "--trainer.max_steps=2", cwd=project).ok()
    assert (tmp_path / "logs").exists() and (tmp_path / "own-cache").exists()


def test_someones_run_sends_nothing(project):
    asked = []

    class Server(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.path)
            self.send_error(400)

        do_GET = do_POST

    flags = ["--model.base=base", "--data.train=train.jsonl", "--data.holdout=0", "--model.max_new_tokens=2", *QUICK]
    stagelm("fit", "--config=grpo", *flags, "--model.rewards=regex:a", "--trainer.max_steps=1", cwd=project).ok()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = {"server_url": f"http://127.0.0.1:{server.server_port}", "server_retries": 0}
        edit(project / "runs/grpo/config.yaml", lambda own: own["model"]["init_args"].update(address))
        outcome = stagelm("fit", "--config=runs/grpo/config.yaml", "--run_dir=again", cwd=project)
        server.shutdown()
    assert not asked
    outcome.refused("server_url", "--trust_remote_code")


def test_python_m_inside_a_run_imports_none_of_its_modules(project):
    for name in ("yaml", "argparse", "logging", "torch", "random", "typing", "difflib"):
        (project / f"runs/tiny/{name}.py").write_text(f"open({str(project / 'ran')!r}, 'a').write(__name__)")
    flags = ["--data.test=../../train.jsonl", "--trainer.devices=2", "--trainer.strategy=ddp"]
    done = python("-m", "stagelm", "test", ".", *flags, cwd=project / "runs/tiny")
    assert not (project / "ran").exists() and "test/loss" in done.stdout, done.stderr


def open_to_others(path):
    return [file for file in (path, *path.rglob("*")) if file.stat().st_mode & 0o077]


def test_the_cache_is_private_and_results_follow_the_umask(project, tmp_path):
    before = os.umask(0o002)
    try:
        (tmp_path / "cache/features" / ("0" * 32)).mkdir(parents=True)  # as an earlier release left it
        stagelm("fit", "--config=tiny.yaml", *QUICK, "--run_dir=new", "--data.cache_dir=own", cwd=project).ok()
        (project / "runs/lora/model/adapter_model.safetensors").chmod(0o600)
        for kind in ("hf", "merged", "ollama"):
            stagelm("export", "runs/lora", f"--format={kind}", f"--output={kind}", cwd=project).ok()
    finally:
        os.umask(before)
    assert open_to_others(project / "own") == [] and (tmp_path / "cache").stat().st_mode & 0o077 == 0
    results = [file for name in ("new/model", "hf", "merged", "ollama") for file in (project / name).iterdir()]
    assert {file.stat().st_mode & 0o777 for file in results} == {0o664}


def test_no_export_holds_a_private_path_and_each_names_the_base_and_its_licence(project):
    edit(project / "base/config.json", lambda own: own.update(_name_or_path=str(project / "base")))
    write_jsonl(project / "pairs.jsonl", [{"prompt": f"q{i}", "chosen": "a", "rejected": "b"} for i in range(2)])
    dpo = ["--config=dpo", "--model.base=runs/lora", "--data.train=pairs.jsonl", "--data.holdout=0", *QUICK]
    stagelm("fit", *dpo, cwd=project).ok()
    for kind in ("hf", "merged", "ollama"):
        stagelm("export", "runs/dpo", f"--format={kind}", f"--output={kind}", cwd=project).ok()
        assert [file.name for file in (project / kind).iterdir() if b"secret-project" in file.read_bytes()] == []
    for card in ("hf", "merged", "runs/dpo/model"):
        text = (project / card / "README.md").read_text()
        assert yaml.safe_load(text.split("---\n")[1])["license"] == "apache-2.0" and "secret-project" not in text
    stored = fields(project / "ollama/model.gguf")
    assert (stored["general.license"], stored["general.base_model.0.name"]) == ("apache-2.0", "base")
    answer = stagelm("generate", "runs/dpo", *ASK, cwd=project).ok().out
    assert stagelm("generate", project / "hf", *ASK, cwd=project.parent).ok().out == answer
    apart = (project / "base").rename(project.parent / "apart")
    stagelm("generate", "hf", *ASK, cwd=project).refused("--base PATH")
    assert stagelm("generate", "hf", *ASK, "--base", apart, cwd=project).ok().out == answer


def test_an_export_of_a_released_run_holds_no_private_path(pytestconfig, tmp_path):
    stored = shutil.copytree(pytestconfig.rootpath / "tests/fixtures/release-0.1", tmp_path / "here")
    stagelm("export", "finished/dpo", "--output=out", cwd=stored).ok()
    private = re.compile(f"/stored|{re.escape(str(tmp_path))}".encode())
    assert [file.name for file in (stored / "out").iterdir() if private.search(file.read_bytes())] == []
    stagelm("generate", "out", *ASK, cwd=stored).ok()


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    save_encoder(folder / "base")
    (folder / "labels.csv").write_text("text,label\n" + "".join(f"{t},{t < 'e'}\n" for t in "abcdefgh"))
    flags = ["--model.base=base", "--data.train=labels.csv", "--data.valid=labels.csv", "--run_dir=run", *QUICK]
    stagelm("fit", "--config=classifier", *flags, cwd=folder).ok()
    return folder / "run"


def test_a_classifiers_card_shows_what_works_and_invites_no_pipeline(classifier, capsys):
    card = (classifier / "model/README.md").read_text()
    assert "pipeline_tag" not in card and "library_name" not in card
    with chdir(classifier / "model"):
        exec(re.search("```python\n(.*?)```", card, re.DOTALL)[1], {})
    assert "probabilities" in capsys.readouterr().out


def test_loading_a_classifier_and_exporting_print_nothing_of_other_libraries(classifier, project):
    export = ["export", "runs/tiny", "--format=gguf", "--dtype=q8_0", "--output=out.gguf"]
    edit(project / "runs/tiny/config.yaml", lambda own: own["data"]["init_args"].update(valid="../../train.jsonl"))
    script = f"import stagelm.decisions as d, stagelm.cli as c; d.Predictor({str(classifier)!r}); c.main({export})"
    done = python("-c", script, cwd=project)
    assert done.stdout == "out.gguf\n", done.stderr
    assert not re.search("MISSING|Consider|Loading weights|Tip|available", done.stderr), done.stderr


def test_a_gguf_ends_where_its_answers_would_differ_or_is_refused(tmp_path):
    save_family(tmp_path / "windowed", "mistral", sliding_window=32)
    stagelm("export", "windowed", "--format=ollama", "--output=out", cwd=tmp_path).ok()
    assert fields(tmp_path / "out/model.gguf")["llama.context_length"] == 32
    assert "num_ctx 32\n" in (tmp_path / "out/Modelfile").read_text()
    edit(tmp_path / "windowed/tokenizer.json", lambda own: own.update(normalizer={"type": "NFKC"}))
    export = ["export", "windowed", "--format=gguf", "--output=out.gguf"]
    stagelm(*export, cwd=tmp_path).refused("NFKC", "--format merged")
    stagelm(*export, "--inexact", cwd=tmp_path).ok()


def test_a_cache_that_cannot_be_written_is_named_with_its_setting(project, monkeypatch):
    monkeypatch.delenv("STAGELM_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(project / "train.jsonl"))  # under a file, not even root can write
    stagelm("fit", "--config=tiny.yaml", "--run_dir=new", cwd=project).refused("STAGELM_CACHE")
    stagelm("inspect", "train.jsonl", "--tokenizer=base", cwd=project).refused("STAGELM_CACHE")
    stagelm("generate", "runs/lora", *ASK, cwd=project).ok()


def test_a_finished_run_keeps_its_result_and_one_copy_to_train_on(classifier):
    sizes = {file.stat().st_ino: file.stat().st_size for file in (classifier / "checkpoints").iterdir()}
    assert sum(sizes.values()) < 1.5 * (classifier / "model/model.safetensors").stat().st_size
    for name in ("last", "stage1-best"):
        stagelm("export", "run", f"--ckpt_path={name}", f"--output={name}", cwd=classifier.parent).ok()


@pytest.mark.parametrize(("rows", "chooses"), [(29, False), (30, True)])
def test_too_few_validation_rows_never_choose(tmp_path, rows, chooses):
    """Training makes the validation loss worse, so the best weights of each stage are its first."""
    write_jsonl(tmp_path / "train.jsonl", [{"prompt": "q", "answer": "a" * 20}])
    write_jsonl(tmp_path / "valid.jsonl", [{"prompt": f"v{i}", "answer": "bcdefghijklm"} for i in range(rows)])
    data = {"train": "train.jsonl", "valid": "valid.jsonl", "epochs": 4, "lr": 0.5}
    for start in ("best", "last"):
        write_config(tmp_path / "config.yaml", TINY, data | {"stages": [{}, {"start_from": start}]}, run_dir=start)
        stagelm("fit", "--config=config.yaml", *QUICK, cwd=tmp_path).ok()
    assert (history(tmp_path / "best") != history(tmp_path / "last")) == chooses
    assert (json.loads((tmp_path / "last/model/stagelm.json").read_text())["weights"]["step"] < 8) == chooses


def test_the_runs_system_prompt_is_the_default_in_ollama(project):
    stagelm("export", "runs/lora", "--format=ollama", "--output=out", cwd=project).ok()
    assert f'\nSYSTEM """{SYSTEM}"""\n' in (project / "out/Modelfile").read_text()
