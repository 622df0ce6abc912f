"""A mistyped setting gets its nearest valid name, and what is printed says what it means."""

import pytest
import yaml
from support.command import stagelm

from stagelm.evaluation.collected import Collected
from stagelm.evaluation.results import Scores


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model.hiden_size=8", "TinyLM has no setting model.hiden_size. Did you mean hidden_size?"),
        ("--data.epoch=2", "SupervisedData has no setting data.epoch. Did you mean epochs?"),
        ("--trainer.max_stpes=2", "Did you mean trainer.max_steps?"),
        ("--batch_size=2", "Did you mean data.batch_size?"),
        ("--model=TinyLm", "there is no class TinyLm. Did you mean TinyLM?"),
        ("--model=absent.Mine", "could not be imported"),
        ("--data.loss_on=asistant", "must be assistant, last or all, but is asistant. Did you mean assistant?"),
        ("--data.epochs=many", "data.epochs must be a whole number, but is many."),
        ("--model=LoraLM", "model.base is needed"),
    ],
)
def test_a_mistyped_setting_gets_one_short_message(tmp_path, flag, message):
    err = stagelm("fit", "--config=tiny", flag, cwd=tmp_path).refused(message).err
    assert len(err.splitlines()) == 2 and "Union" not in err


@pytest.mark.parametrize(("flag", "hint"), [("--promt", "Did you mean --prompt?"), ("--ckpt_path", "another command")])
def test_a_flag_that_a_command_lacks_gets_a_hint(tmp_path, flag, hint):
    stagelm("generate", "run", "--input=a", f"{flag}=x", cwd=tmp_path).refused(hint)


@pytest.mark.parametrize("command", ["test", "validate"])
def test_the_help_for_evaluating_fits_a_screen(tmp_path, command):
    out = stagelm(command, "--help", cwd=tmp_path).ok().out
    assert len(out.splitlines()) < 40 and "--ckpt_path" in out


def test_a_metric_with_an_unusual_name_is_explained(capsys):
    print(
        Scores.of(
            [{"test/accuracy": 0.5, "test/perplexity": 2, "test/coverage_at_1": 0.25, "plain": 3}], Collected(), 2
        )
    )
    assert capsys.readouterr().out.splitlines() == [
        "test/accuracy: 50.00%",
        "  the share of tokens that are predicted right, each given the true tokens before it",
        "test/perplexity: 2.0000",
        "test/coverage_at_1: 25.00%",
        "  the share of rows that can be answered, surest first, with at most 1% wrong",
        "plain: 3.0000",
        "Rows that are also in the training data: 2, which flatters these scores",
    ]


@pytest.mark.parametrize("text", ["Q: {question}", "{0}", "- {a} # b", "?"])
def test_a_flags_text_is_not_read_as_yaml(tmp_path, text):
    flags = [f"--data.prompt_template={text}", "--data.answer_template", text, "--print_config"]
    data = yaml.safe_load(stagelm("fit", "--config=tiny", *flags, cwd=tmp_path).ok().out)["data"]["init_args"]
    assert (data["prompt_template"], data["answer_template"], data["max_bad_share"]) == (text, text, 0.1)
