"""GRPO and distillation on a half-trained SCAN model, and GRPO's speed against TRL's GRPOTrainer."""

import json
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import (
    SCAN_MODEL,
    Setup,
    call,
    fit,
    measure,
    metrics_of,
    report,
    speed_table,
    step_seconds,
    table,
)

_STEPS = {"grpo": 100, "distill": 60}
_PROMPTS, _GROUP, _NEW_TOKENS, _TIMED_STEPS = 32, 8, 64, 12
_TUNINGS = [{"attention": "sdpa", "rows": 32}, *({"attention": "eager", "rows": rows} for rows in (16, 32, 64))]


def _exact_match(setup: Setup, run_dir: Path, data: Path) -> float:
    tested = measure(setup, "-m", "stagelm", "test", run_dir, "--data.test", data, "--data.batch_size=256")
    return float(metrics_of(tested)["exact_match"].removesuffix("%"))


def _student(setup: Setup, train: Path, valid: Path) -> Path:
    """It is stopped once it answers 43% of the validation prompts."""
    run_dir, files = setup.scratch / "student", [f"--data.train={train}", f"--data.valid={valid}"]
    for steps in range(450, 2000, 25):
        fit(setup, SCAN_MODEL, *files, f"--trainer.max_steps={steps}", run_dir=run_dir)
        if _exact_match(setup, run_dir, valid) >= 43:
            break
    return run_dir


def train_with_trl(student: str, train: str, bf16: bool, steps: int, attention: str, rows: int) -> None:
    """`rows` is the size of the micro-batches of each step."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    data = map(json.loads, Path(train).read_text().splitlines())
    dataset = Dataset.from_list([row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in data])
    times, rewards = [], []

    def exact_match(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        given = [float(reply[0]["content"].strip() == label) for reply, label in zip(completions, answer, strict=True)]
        rewards.extend(given)
        return given

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    config = GRPOConfig(
        f"{student}-trl",
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=_PROMPTS * _GROUP // rows,
        model_init_kwargs={"attn_implementation": attention},
        num_generations=_GROUP,
        max_completion_length=_NEW_TOKENS,
        max_steps=steps,
        learning_rate=1e-4,
        warmup_steps=10,
        adam_beta2=0.95,
        beta=0.0,
        gradient_checkpointing=False,
        bf16=bf16,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    GRPOTrainer(f"{student}/model", exact_match, config, train_dataset=dataset, callbacks=[Clock()]).train()
    report(times=times, reward=sum(rewards) / len(rewards))


def _speed(setup: Setup, student: Path, train: Path) -> str:
    """With every group trained on, as TRL does. Of its tunings, the one that is fastest on four steps is kept."""
    flags = [f"--model.base={student}", f"--data.train={train}", f"--data.batch_size={_PROMPTS}"]
    flags += [f"--model.group_size={_GROUP}", f"--model.max_new_tokens={_NEW_TOKENS}", "--model.drop_flat_groups=false"]
    results = {}
    for name, _, bf16 in setup.runs({"GRPO, 32 SCAN prompts of 8 samples": None}):
        our_flags = [
            *flags,
            f"--trainer.max_steps={_TIMED_STEPS}",
            f"--trainer.precision={'bf16-mixed' if bf16 else '32-true'}",
        ]
        trl = partial(call, setup, train_with_trl, student=student, train=train, bf16=bf16)
        fastest = min(_TUNINGS, key=lambda tuning, trl=trl: step_seconds(trl(steps=4, **tuning)))
        results[f"{name}, TRL with {fastest}"] = [
            (fit(setup, "grpo", *our_flags, probe="Clock"), trl(steps=_TIMED_STEPS, **fastest))
            for _ in range(setup.rounds)
        ]
    rewards = [
        f"{ours.report['reward']:.2f} / {theirs.report['reward']:.2f}" for (ours, theirs), *_ in results.values()
    ]
    return f"{speed_table('TRL', results, step_seconds)}\n\nMean reward, ours / theirs: {', '.join(rewards)}"


def run(setup: Setup) -> str:
    rows = (setup.data / "scan/train.jsonl").read_text().splitlines(keepends=True)
    train, valid, test = setup.scratch / "train.jsonl", setup.scratch / "valid.jsonl", setup.data / "scan/test.jsonl"
    train.write_text("".join(rows[:-1000]))
    valid.write_text("".join(rows[-1000:]))
    files, teacher = [f"--data.train={train}", f"--data.valid={valid}"], setup.scratch / "teacher"
    student = _student(setup, train, valid)
    if setup.cases:
        return _speed(setup, student, train)
    fit(setup, SCAN_MODEL, *files, "--data.epochs=4", run_dir=teacher)
    results = [
        [name, "", f"{_exact_match(setup, run, test):.2f}%", ""]
        for name, run in (("student", student), ("teacher", teacher))
    ]
    for recipe, steps in _STEPS.items():
        flags = [*files, f"--data.test={test}", f"--model.base={student}", f"--trainer.limit_train_batches={steps}"]
        if recipe == "distill":
            flags.append(f"--model.teacher={teacher}")
        for seed in range(3):
            trained = fit(setup, recipe, *flags, f"--seed_everything={seed}")
            results.append(
                [f"{recipe}, {steps} steps", str(seed), metrics_of(trained)["exact_match"], f"{trained.seconds:.0f}"]
            )
    gains = table(["Model", "Seed", "Exact match", "Seconds, with the test"], results)
    return f"{gains}\n\n{_speed(setup, student, train)}"
