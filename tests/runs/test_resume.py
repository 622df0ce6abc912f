"""A run that is killed, interrupted or damaged goes on to the very same model."""

import random
import shutil
import time

import pytest
from support import sabotage
from support.command import Started, stagelm
from support.data import checkpoint, curves, history, largest_difference, result_weights, staged_project

FIT = ["fit", "--config", "config.yaml", "--last_checkpoint.every_n_steps=2"]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("kills")))


@pytest.fixture
def project(tmp_path):
    return staged_project(tmp_path, dropout=0.1).parent


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = staged_project(tmp_path_factory.mktemp("unbroken"), dropout=0.1).parent
    stagelm(*FIT, cwd=folder).ok()
    return folder / "run"


def assert_resumes(project, unbroken, *flags):
    outcome, run = stagelm(*FIT, *flags, cwd=project).ok(), project / "run"
    assert largest_difference(result_weights(run), result_weights(unbroken)) == 0
    assert history(run) == history(unbroken)
    actual, expected = curves(run), curves(unbroken)
    assert [step for step, _ in actual.pop("train/tokens_per_second")] == list(range(1, 17))
    assert actual == {tag: points for tag, points in expected.items() if tag in actual} and len(actual) == 11
    return outcome


def test_sigkill_at_a_seeded_moment(project, unbroken, seed):
    kind, moments = [("hook", 60), ("write", 14), ("rename", 45)][seed % 3]
    number = random.Random(seed).randint(1, moments)
    assert stagelm(*FIT, sabotage.flag("KillAtMoment", kind=kind, number=number), cwd=project).code == -9
    assert_resumes(project, unbroken)
    assert not list(project.glob("run/**/.*.partial"))


def test_signals_finish_the_step_and_save(project, unbroken):
    """Twice in one epoch, then on a stage's last step, and on the run's last."""
    for step, name, code in ((4, "SIGINT", 130), (5, "SIGTERM", 143), (6, "SIGTERM", 143), (16, "SIGINT", 130)):
        outcome = stagelm(*FIT, sabotage.flag("AtStep", step=step, action=name), cwd=project)
        assert outcome.code == code and f"Stopped by {name}" in outcome.err and "Traceback" not in outcome.err
        assert checkpoint(project / "run")["global_step"] == step
    assert_resumes(project, unbroken)


def test_saving_by_time(project):
    flags = ["--last_checkpoint.every_n_seconds=0", sabotage.flag("AtStep", step=2, action="SIGKILL")]
    stagelm(*FIT, *flags, cwd=project)
    assert checkpoint(project / "run")["global_step"] == 1


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(project, unbroken, damage):
    stagelm(*FIT, sabotage.flag("AtStep", step=9, action="SIGTERM"), cwd=project)
    last = project / "run/checkpoints/last.ckpt"
    content = bytearray(last.read_bytes())
    at = content.index(checkpoint(project / "run")["state_dict"]["network.model.norm.weight"].numpy().tobytes())
    content[at] ^= 1
    last.write_bytes(content[:at] if damage == "cut" else content)
    err = assert_resumes(project, unbroken).err
    assert "last.ckpt is damaged" in err and "previous.ckpt, after step 8" in err
    assert last.with_suffix(".ckpt.damaged").exists()


def test_a_full_disk_leaves_the_previous_checkpoint_whole(project, unbroken):
    outcome = stagelm(*FIT, sabotage.flag("AtStep", step=9, action="fill disk"), cwd=project)
    outcome.refused("Could not save run/checkpoints/last.ckpt: File too large")
    assert checkpoint(project / "run")["global_step"] == 8 and not list(project.glob("run/checkpoints/.*"))
    assert "after step 8" in assert_resumes(project, unbroken).err


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_a_nan_stops_the_run_and_names_step_and_lines(project, unbroken, what):
    outcome = stagelm(*FIT, sabotage.flag("AtStep", step=10, action=f"nan {what}"), cwd=project)
    outcome.refused(f"The {what} is not finite at step 10", "second.jsonl: lines ")
    assert len(outcome.err.rpartition("lines ")[2].split(",")) == 8
    assert "after step 8" in assert_resumes(project, unbroken).err


def test_a_second_process_on_a_live_run_is_refused(project, unbroken):
    first = Started(*FIT, sabotage.flag("AtStep", step=5, action="wait"), cwd=project)
    while not (project / "waiting").exists() and first.processes[0].is_alive():
        time.sleep(0.05)
    second = stagelm(*FIT, cwd=project)
    (project / "waiting").unlink()
    second.refused("Another process is training in run")
    first.wait().ok()
    assert_resumes(project, unbroken)


def test_an_unfinished_run_is_not_resumed_with_other_settings(project, unbroken):
    assert "Stopped early, at step 4 of 16" in stagelm(*FIT, "--trainer.max_steps=4", cwd=project).ok().err
    stagelm(*FIT, "--model.dropout=0", cwd=project).refused("unfinished", "model.dropout: was 0.1, is now 0.0")
    assert_resumes(project, unbroken)


def test_ckpt_path_picks_a_checkpoint_and_flags_win_aloud(project, unbroken):
    shutil.copytree(unbroken, project / "earlier")
    chosen = ["--ckpt_path", "earlier/checkpoints/stage1-best.ckpt"]
    stagelm(*FIT, *chosen, "--model.num_heads=4", cwd=project).refused("model.num_heads: was 2, is now 4")
    assert "after step 6" in stagelm(*FIT, *chosen, cwd=project).ok().err
    assert largest_difference(result_weights(project / "run"), result_weights(unbroken)) == 0
    assert history(project / "run") == history(unbroken)
    changed = stagelm(*FIT, *chosen, "--run_dir=other", "--warmup_cosine.min_warmup_steps=20", cwd=project).ok()
    assert "min_warmup_steps: was 10, is now 20" in changed.err
    assert curves(project / "other")["train/lr"][0] == (7, pytest.approx(2e-3 / 20))
