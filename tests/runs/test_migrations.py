"""What was stored in each format version still opens. The fixtures are never made anew."""

import shutil

import pytest
from support.command import stagelm
from support.data import history, largest_difference, result_weights

from stagelm.rollouts import read_samples


@pytest.fixture
def stored(tmp_path, pytestconfig):
    """Runs that were stopped after step 4 of 6, and one rollout. Those with a base name it by an absolute path."""
    folder = shutil.copytree(pytestconfig.rootpath / "tests/fixtures/format-1", tmp_path / "stored")
    for path in folder.glob("*/model/*.json"):
        path.write_text(path.read_text().replace('"/stored/', f'"{folder}/'))
    return folder


def test_a_run_of_format_1_answers_exports_and_resumes(stored):
    stagelm("generate", "run", "--prompt=one", cwd=stored).ok()
    (stored / "exported").mkdir()
    stagelm("export", "run", "--ckpt_path=last", "--output=exported/model", cwd=stored).ok()
    assert largest_difference(result_weights(stored / "exported"), result_weights(stored / "run")) == 0
    assert "after step 4" in stagelm("fit", "--config=config.yaml", cwd=stored).ok().err
    assert [record["train_loss"] for record in history(stored / "run")] == pytest.approx([5.62621, 4.79875], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "command", "losses"),
    [
        ("lora", ["generate", "lora", "--prompt=one"], [4.9012, 5.6755]),
        ("decider", ["decide", "decider", "--text=a"], [0.6835, 0.4018]),
        ("draft", ["generate", "base", "--draft=draft", "--prompt=one"], [10.026, 10.0213]),
        ("distilled", ["generate", "distilled", "--prompt=one"], [0.0096, 0.0046]),
    ],
)
def test_runs_on_a_base_of_format_1_are_used_and_resumed(stored, name, command, losses):
    stagelm(*command, cwd=stored).ok()
    assert "after step 4" in stagelm("fit", f"--config={name}.yaml", cwd=stored).ok().err
    assert [record["train_loss"] for record in history(stored / name)] == pytest.approx(losses, abs=1e-3)


def test_rollouts_of_format_1_are_read_and_can_be_learned(stored):
    first, second = read_samples(stored / "rollouts.jsonl")
    assert (first.prompt, first.tokens[-3:], first.status, first.extra) == ("three", [81, 8, 177], "truncated", {})
    assert second.prefix_cache_info.prefix_cache_hit_rate == 1
    assert "2 rows (rollout)" in stagelm("inspect", "rollouts.jsonl", "--tokenizer=run", cwd=stored).ok().out
