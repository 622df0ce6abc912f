"""A folder as a user has it: data, a config, and a base among its runs."""

import json

import torch
import yaml
from safetensors.torch import load_file, save_file

from support.command import stagelm
from support.data import TINY, pairs, write_config, write_jsonl

FIT = ["fit", "--config=lora.yaml"]


def lora_project(folder):
    folder.mkdir(exist_ok=True)
    write_jsonl(folder / "train.jsonl", [row | {"answer": row["answer"][:3]} for row in pairs(12, seed=1)])
    data = {"train": "train.jsonl", "batch_size": 4, "epochs": 2, "lr": 1e-2, "holdout": 0}
    rest = {"trainer": {"precision": "32-true", "logger": False}, "verdict": {"rows": 0}}
    write_config(folder / "tiny.yaml", TINY | {"num_layers": 1}, data, run_dir="runs/tiny", **rest)
    stagelm("fit", "--config=tiny.yaml", cwd=folder).ok()
    model = {"class_path": "LoraLM", "init_args": {"base": "runs/tiny", "lora_rank": 2}}
    config = {"run_dir": "runs/lora", "model": model, "data": {"class_path": "SupervisedData", "init_args": data}}
    (folder / "lora.yaml").write_text(yaml.safe_dump(config | rest))
    return folder


def retrain_base(run):
    """As if it had taken one more small step."""
    folder = run / "model" if (run / "model").exists() else run
    weights = load_file(folder / "model.safetensors")
    save_file({n: w + 1e-3 * torch.randn_like(w) for n, w in weights.items()}, folder / "model.safetensors")
    edit(folder / "stagelm.json", lambda record: record.pop("checksums", None))
    return run


def adapter_weights(run):
    return load_file(run / "model/adapter_model.safetensors")


def edit(path, change):
    """Of a JSON or YAML file."""
    value = json.loads(path.read_text()) if path.suffix == ".json" else yaml.safe_load(path.read_text())
    change(value)
    path.write_text(json.dumps(value) if path.suffix == ".json" else yaml.safe_dump(value))
