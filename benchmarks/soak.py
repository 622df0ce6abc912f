"""Kill runs at random moments, resume them, and compare their weights with those of an unbroken run."""

import json
import multiprocessing
import os
import random
import signal
import socket
import time
from collections import Counter
from pathlib import Path

import yaml

from benchmarks.harness import Setup, table

KILLS = 200
_PATIENCE = 8  # seconds
_STRATEGIES = {"one process": [], "ddp": ["--trainer.strategy=ddp"], "fsdp": ["--trainer.strategy=fsdp"]}
CONTEXT = multiprocessing.get_context("forkserver")  # so that a kill falls in the run, and not in its imports
CONTEXT.set_forkserver_preload(["stagelm.cli.training", "torch.utils.tensorboard", "torch._dynamo", "s3fs"])


def write_project(folder: Path) -> None:
    draw = random.Random(0)
    for name, count in (("first", 90), ("second", 150), ("valid", 9)):
        words = ("".join(draw.choices("abcdef", k=draw.randint(2, 12))) for _ in range(count))
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps({"prompt": w, "answer": w[::-1]}) + "\n" for w in words)
        )
    model = {"tokenizer": "hybrid", "hidden_size": 16, "num_layers": 2, "num_heads": 2, "dropout": 0.1}
    stages = [{"train": "first.jsonl", "epochs": 2}, {"train": "second.jsonl", "epochs": 2, "start_from": "best"}]
    config = {
        "model": {"class_path": "TinyLM", "init_args": model},
        "data": {
            "class_path": "SupervisedData",
            "init_args": {"valid": "valid.jsonl", "batch_size": 8, "stages": stages},
        },
        "trainer": {"precision": "32-true"},
        "last_checkpoint": {"every_n_steps": 3},
        "threads": 1,
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


def _rank(argv: list[str], env: dict[str, str], log: Path) -> None:
    from stagelm.cli import main

    os.environ.update(env)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    main(argv)


def fit(run: Path, strategy: str, kill: tuple[float, signal.Signals, list[int]] | None = None) -> tuple[bool, float]:
    """`kill` is when, how and which ranks. Tells whether it found the run alive, and how long that took."""
    ranks = 2 if _STRATEGIES[strategy] else 1
    argv = ["fit", f"--config={run.parent / 'config.yaml'}", f"--run_dir={run}", f"--trainer.devices={ranks}"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    envs = [meeting | {"LOCAL_RANK": str(rank)} if ranks > 1 else {} for rank in range(ranks)]
    log, began = run.with_suffix(".log"), time.monotonic()
    processes = [CONTEXT.Process(target=_rank, args=(argv + _STRATEGIES[strategy], env, log)) for env in envs]
    for process in processes:
        process.start()
    processes[0].join(kill[0] if kill else None)
    victims = [processes[rank] for rank in kill[2]] if kill and all(p.is_alive() for p in processes) else []
    for victim in victims:
        os.kill(victim.pid, kill[1])
    for process in processes:
        process.join(_PATIENCE if victims else None)
        process.kill()  # as a launcher does, for a rank that still waits to meet the others
        process.join()
    if not victims and any(process.exitcode for process in processes):
        raise RuntimeError(f"A resume failed:\n{log.read_text()[-3000:]}")
    return bool(victims), time.monotonic() - began


def outcome(run: Path) -> tuple[bytes, list[dict[str, object]]]:
    history = [record | {"seconds": 0} for record in json.loads((run / "history.json").read_text())]
    return (run / "model/model.safetensors").read_bytes(), history


def run(setup: Setup) -> str:
    os.environ.update(STAGELM_CACHE=str(setup.scratch / "cache"), TORCH_CPP_LOG_LEVEL="ERROR")
    write_project(setup.scratch)
    draw, rows = random.Random(0), []
    for number, strategy in enumerate(_STRATEGIES):
        fit(setup.scratch / f"{number}-warm", strategy)
        _, seconds = fit(setup.scratch / f"{number}-unbroken", strategy)
        expected, kills, runs, equal = outcome(setup.scratch / f"{number}-unbroken"), Counter[str](), 0, 0
        while kills.total() < (KILLS + number) // len(_STRATEGIES):
            folder, is_killed = setup.scratch / f"{number}-{runs}", True
            while is_killed:
                how = draw.choice([signal.SIGTERM, signal.SIGKILL])
                victims = draw.choice([[0], [1], [0, 1]]) if _STRATEGIES[strategy] else [0]
                is_due = kills.total() < (KILLS + number) // len(_STRATEGIES)
                is_killed, _ = fit(folder, strategy, (draw.uniform(0, seconds), how, victims) if is_due else None)
                kills[how.name] += is_killed
            runs, equal = runs + 1, equal + (outcome(folder) == expected)
        rows.append([strategy, kills["SIGTERM"], kills["SIGKILL"], runs, equal])
    return table(["Strategy", "TERM", "KILL", "Runs", "With the unbroken run's weights and history"], rows)
