"""GRPO and distillation through the command: learning, strategies and resuming."""

from functools import cache
from statistics import fmean

import pytest
from support import sabotage, sglang
from support.command import stagelm
from support.data import checkpoint, curves, history, largest_difference, read_jsonl, write_jsonl

from stagelm.rollouts import read_samples


@pytest.fixture(scope="module")
def project(trained, tmp_path_factory):
    """With a student that has half learned to reverse three letters."""
    folder = tmp_path_factory.mktemp("policies")
    stagelm("fit", "--config", trained / "config.yaml", "--run_dir=student", "--trainer.max_epochs=14", cwd=folder).ok()
    write_jsonl(folder / "few.jsonl", read_jsonl((trained / "train.jsonl").read_text())[:13])
    return folder


def run(project, name, *flags, strategy=None):
    devices = ["--trainer.strategy", strategy, "--trainer.devices=2"] if strategy else []
    usual = ["--config=grpo", "--model.base=student", "--data.train=few.jsonl", "--data.holdout=0.2"]
    usual += ["--data.batch_size=3", "--data.updates=2", "--data.epochs=2", "--trainer.precision=32-true"]
    usual += ["--model.kl_weight=0.1", "--log_rollouts.save_every=1", "--trainer.log_every_n_steps=1"]
    # At several times this rate training is unstable, and each step multiplies the rounding in which runs differ.
    usual += ["--optimizer=SGD", "--data.lr=0.02", "--verdict.rows=0"]
    return stagelm("fit", *usual, *devices, *flags, "--run_dir", name, cwd=project, ranks=2 if strategy else 1)


@pytest.fixture(scope="module")
def alone(project):
    """For a LoRA rank, the unbroken run of one process."""

    @cache
    def run_of(rank):
        run(project, f"one-{rank}", f"--model.lora_rank={rank}").ok()
        return project / f"one-{rank}"

    return run_of


def responses(run):
    return [sample.response for path in sorted((run / "rollouts").iterdir()) for sample in read_samples(path)]


def test_a_run_resumes_exactly_between_two_updates_on_one_rollout(project, alone):
    assert run(project, "broken", sabotage.flag("AtStep", step=3, action="SIGTERM")).code == 143
    run(project, "broken").ok()
    assert largest_difference(*(checkpoint(run)["state_dict"] for run in (alone(0), project / "broken"))) == 0
    assert history(project / "broken") == history(alone(0))
    tags = {tag: [step for step, _ in points] for tag, points in curves(project / "broken").items()}
    names = ["reward", "response_length", "status/completed", "status/failed", "entropy", "kl", "clip_share"]
    assert all(tags[f"train/{name}"] == list(range(1, 17)) for name in names) and "train/samples/text_summary" in tags
    assert {"valid/reward", "valid/exact_match", "valid/answers/text_summary"} <= tags.keys()


@pytest.mark.parametrize(
    ("strategy", "rank"), [("ddp", 0), ("fsdp", 0), pytest.param("fsdp", 4, marks=pytest.mark.slow)]
)
def test_the_strategies_sample_the_same_rollouts_and_agree(project, alone, strategy, rank):
    """The last batch of an epoch has one prompt, and many groups are flat, so a rank often has nothing to learn."""
    name, flag = f"{strategy}-{rank}", f"--model.lora_rank={rank}"
    run(project, name, flag, "--trainer.max_steps=13", strategy=strategy).ok()
    run(project, name, flag).ok()
    assert responses(project / name) == responses(alone(rank))
    assert any(share for _, share in curves(project / name)["train/clip_share"])
    assert largest_difference(*(checkpoint(run)["state_dict"] for run in (alone(rank), project / name))) < 2e-6


def test_under_fsdp_both_ranks_write_the_weights_for_a_server_and_a_teacher_scores(project, trained):
    with sglang.serving() as server:
        flags = [
            "--model.base=student",
            "--model.teacher",
            trained / "run",
            "--data.train=few.jsonl",
            "--model.lora_rank=2",
        ]
        flags += ["--model.server_url", server.url, "--trainer.strategy=fsdp", "--trainer.devices=2", "--data.lr=0.1"]
        flags += ["--data.batch_size=6", "--trainer.log_every_n_steps=1", "--trainer.precision=32-true"]
        stagelm("fit", "--config=distill", *flags, cwd=project, ranks=2).ok()
    assert server.versions == ["0-0", "0-1", "0-2"]
    assert all(gap < 1e-4 for _, gap in curves(project / "runs/distill")["train/rollout_gap"])


@pytest.mark.parametrize("recipe", ["grpo", pytest.param("distill", marks=pytest.mark.slow)])
def test_each_recipe_improves_the_student_and_its_rollouts_can_be_trained_on(project, trained, recipe):
    flags = ["--model.base=student", "--data.train", trained / "train.jsonl", "--data.test", trained / "test.jsonl"]
    flags += ["--data.epochs=6", "--data.lr=1e-3", "--log_rollouts.save_every=5", "--trainer.log_every_n_steps=1"]
    flags += ["--model.teacher", trained / "run", "--data.batch_size=32"] if recipe == "distill" else []
    said = stagelm("fit", "--config", recipe, *flags, f"--run_dir={recipe}", cwd=project).ok().out
    curve = [value for _, value in curves(project / recipe)["train/reward" if recipe == "grpo" else "train/teacher_kl"]]
    first, last = fmean(curve[:10]), fmean(curve[-10:])
    assert last > first + 0.1 if recipe == "grpo" else last < 0.85 * first
    assert "test/exact_match" in said and said.startswith(stagelm("test", recipe, cwd=project).ok().out)
    assert f"  {'reward' if recipe == 'grpo' else 'teacher_loss'}: " in said.partition("Verdict")[2]
    stagelm("export", recipe, "--ckpt_path=last", f"--output={recipe}-last", cwd=project).ok()
    flags = ["--model.base", recipe, f"--data.train={recipe}/rollouts", "--data.max_length=32", "--trainer.max_steps=1"]
    if recipe == "grpo":
        flags.append("--data.min_reward=1")
    assert "(rollout)" in stagelm("fit", "--config=lora", *flags, f"--run_dir={recipe}-again", cwd=project).ok().err
