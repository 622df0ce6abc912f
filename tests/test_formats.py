"""What was stored in each format version still opens. The fixtures are never made anew."""

import shutil

import pytest
from support.command import stagelm
from support.data import history, largest_difference, result_weights

from stagelm.rollouts import read_samples


@pytest.fixture
def stored(tmp_path, pytestconfig):
    """A run that was stopped after step 4 of 6, and one rollout of its model."""
    return shutil.copytree(pytestconfig.rootpath / "tests/fixtures/format-1", tmp_path / "stored")


def test_a_run_of_format_1_answers_exports_and_resumes(stored):
    stagelm("generate", "run", "--prompt=one", cwd=stored).ok()
    (stored / "exported").mkdir()
    stagelm("export", "run", "--ckpt_path=last", "--output=exported/model", cwd=stored).ok()
    assert largest_difference(result_weights(stored / "exported"), result_weights(stored / "run")) == 0
    assert "after step 4" in stagelm("fit", "--config=config.yaml", cwd=stored).ok().err
    assert [record["train_loss"] for record in history(stored / "run")] == pytest.approx([5.62621, 4.79875], abs=1e-3)


def test_rollouts_of_format_1_are_read_and_can_be_learned(stored):
    first, second = read_samples(stored / "rollouts.jsonl")
    assert (first.prompt, first.tokens[-3:], first.status, first.extra) == ("three", [81, 8, 177], "truncated", {})
    assert second.prefix_cache_info.prefix_cache_hit_rate == 1
    assert "2 rows (rollout)" in stagelm("inspect", "rollouts.jsonl", "--tokenizer=run", cwd=stored).ok().out
