"""Small inputs for tests, and ways to read what a run wrote."""

import itertools
import json
import random
import tempfile
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file

TINY = {"tokenizer": "hybrid", "hidden_size": 16, "num_layers": 2, "num_heads": 2, "intermediate_size": 24}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def read_jsonl(text):
    return [json.loads(line) for line in text.split("\n") if line]


def pairs(count, seed=0):
    """Distinct rows whose answers have from 1 to 40 tokens, so that batches differ widely in labels."""
    draw = random.Random(seed)
    lengths = [draw.choice([1, 2, 5, 40]) for _ in range(count)]
    return [{"prompt": f"q{seed}-{i}", "answer": "".join(draw.choices("abc", k=n))} for i, n in enumerate(lengths)]


def write_config(path, model, data, **others):
    config = {
        "run_dir": "run",
        "model": {"class_path": "TinyLM", "init_args": model},
        "data": {"class_path": "SupervisedData", "init_args": data},
    }
    path.write_text(yaml.safe_dump(config | others))
    return path


def staged_project(folder, **model):
    """Two stages of 2 epochs, with 3 and 5 steps an epoch. Each ends on a batch of one row."""
    write_jsonl(folder / "first.jsonl", pairs(17, seed=1))
    write_jsonl(folder / "second.jsonl", pairs(33, seed=2))
    write_jsonl(folder / "valid.jsonl", pairs(5, seed=3))
    stages = [
        {"train": "first.jsonl", "epochs": 2, "lr": 3e-3},
        {"train": "second.jsonl", "epochs": 2, "lr": 2e-3, "start_from": "best"},
    ]
    data = {"valid": "valid.jsonl", "batch_size": 8, "stages": stages}
    trainer = {"precision": "32-true", "log_every_n_steps": 1}
    quick = {"sample_answers": {"count": 0}, "verdict": {"rows": 0}}  # decoding would take longer than training
    return write_config(folder / "config.yaml", TINY | model, data, trainer=trainer, **quick)


def reversing_project(folder):
    rows = [{"prompt": "".join(w), "answer": "".join(reversed(w))} for w in itertools.product("abcdefé", repeat=3)]
    random.Random(0).shuffle(rows)
    write_jsonl(folder / "test.jsonl", rows[:30])
    write_jsonl(folder / "train.jsonl", rows[30:])
    model = TINY | {"hidden_size": 48, "intermediate_size": 96}
    stages = [{"epochs": 20, "lr": 6e-3}, {"epochs": 3, "lr": 1e-3}]
    data = {"train": "train.jsonl", "test": "test.jsonl", "batch_size": 32, "max_length": 32, "stages": stages}
    write_config(folder / "config.yaml", model, data, trainer={"precision": "32-true"})


def checkpoint(run, name="last"):
    return torch.load(run / "checkpoints" / f"{name}.ckpt", weights_only=True)


def result_weights(run):
    adapter = run / "model" / "adapter_model.safetensors"
    return load_file(adapter if adapter.exists() else run / "model" / "model.safetensors")


def history(run):
    """Without the seconds, which never repeat."""
    return [
        {k: v for k, v in record.items() if k != "seconds"} for record in json.loads((run / "history.json").read_text())
    ]


def curves(run):
    """The scalars as TensorBoard shows them: for each tag, its (step, value) pairs."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    # It orders the files by the second in their names. Only here, with no imports to wait for, can two share one.
    written = sorted(
        run.glob("tensorboard/events.*"), key=lambda path: (path.name.split(".")[3], path.stat().st_mtime_ns)
    )
    with tempfile.TemporaryDirectory() as folder:
        for number, path in enumerate(written):
            Path(folder, f"events.out.tfevents.{number:03d}").symlink_to(path)
        events = EventAccumulator(folder, size_guidance={"tensors": 0}).Reload()
    tags = events.Tags()["tensors"]
    return {tag: [(e.step, make_ndarray(e.tensor_proto).item()) for e in events.Tensors(tag)] for tag in tags}


def largest_difference(a, b):
    assert a.keys() == b.keys()
    return max((a[name].double() - b[name].double()).abs().max().item() for name in a)
