"""Lightning's own features, on our modules and data."""

import json
from functools import partial

import pytest
import torch
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from safetensors.torch import load_file
from support.command import in_process, stagelm
from support.data import TINY, checkpoint, curves, largest_difference, pairs, read_jsonl, staged_project, write_jsonl
from support.families import save_family
from support.training import QUIET, Recorder, fit

from stagelm import StagelmError
from stagelm.callbacks import BestCheckpoint, SaveResult, WarmupCosine
from stagelm.datamodules import DecisionData, PromptData, Stage, SupervisedData
from stagelm.decisions import Predictor
from stagelm.generation import Generator
from stagelm.lightning_modules import GRPO, Decider, LoraLM, Outcome, TinyLM

pytestmark = pytest.mark.filterwarnings("ignore:`max_epochs` was not set")  # the data sets the epochs


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("lightning") / "base", "llama")


@pytest.mark.parametrize("kind", ["lora", "grpo"])
def test_predict_answers_each_row_in_order_as_generate_does(trained, kind):
    rows = read_jsonl((trained / "test.jsonl").read_text())[:7]
    rows[1], rows[2] = {"prompt": rows[1]["prompt"]}, rows[2] | {"answer": "wrong"}
    run = trained / "run"
    module, data = (LoraLM(run), SupervisedData) if kind == "lora" else (GRPO(run), PromptData)
    batches = Trainer(**QUIET).predict(module, datamodule=data(test=rows, batch_size=3, max_length=20))
    assert list(map(len, batches)) == ([3, 3, 1] if kind == "lora" else [7])  # one answer a prompt, not a group
    expected = [response.text for response in Generator(run).generate([row["prompt"] for row in rows])]
    assert [answer for batch in batches for answer in batch] == expected


def test_predict_decides_as_the_saved_model_does(base, tmp_path):
    records = [{"text": f"text {i}", "label": "ab"[i % 2]} for i in range(8)]
    data = DecisionData(records, test=[{"text": "new"}, {"text": "other"}], holdout=0, epochs=1, lr=1e-2)
    module, _, trainer = fit(tmp_path, data, SaveResult(), model=Decider(base))
    [predicted] = trainer.predict(module, datamodule=data)
    expected = list(Predictor(tmp_path).decide(["new", "other"]))
    assert json.loads(json.dumps(predicted), parse_float=lambda x: round(float(x), 3)) == json.loads(
        json.dumps(expected), parse_float=lambda x: round(float(x), 3)
    )


def test_lr_find_sets_the_learning_rate_and_leaves_the_run_as_it_would_be(tmp_path):
    def train(module, tune):
        data, recorder = SupervisedData(pairs(16), holdout=0, epochs=2, batch_size=8), Recorder()
        trainer = Trainer(**QUIET, default_root_dir=tmp_path, callbacks=[WarmupCosine(1), recorder])
        finder = tune and Tuner(trainer).lr_find(module, datamodule=data, min_lr=1e-4, max_lr=1, num_training=20)
        recorder.steps.clear()
        trainer.fit(module, datamodule=data)
        return finder, [lr for _, lr, _ in recorder.steps]

    finder, rates = train(tuned := TinyLM(**TINY, lr=1e-3), tune=True)
    assert finder.results["lr"] == sorted(set(finder.results["lr"])) and len(finder.results["lr"]) > 15
    assert tuned.lr == finder.suggestion() == rates[0] and len(rates) == 4
    train(plain := TinyLM(**TINY, lr=tuned.lr), tune=False)
    assert largest_difference(tuned.state_dict(), plain.state_dict()) == 0
    assert [epoch.examples for epoch in tuned.history.totals] == [16, 16]


@pytest.mark.parametrize(
    ("model_lr", "data_lr", "peaks"), [(None, 0.2, [0.1, 0.2]), (0.3, 0.2, [0.1, 0.3]), (None, None, [0.1, 8e-4])]
)
def test_a_stages_learning_rate_goes_before_the_modules_and_that_before_the_datas(tmp_path, model_lr, data_lr, peaks):
    data = SupervisedData(pairs(4), stages=[Stage(lr=0.1), Stage()], epochs=1, lr=data_lr, holdout=0)
    _, recorder, _ = fit(tmp_path, data, model=TinyLM(**TINY, lr=model_lr))
    assert [lr * 10 for _, lr, _ in recorder.steps] == pytest.approx(peaks)  # the first of ten warm-up steps


def test_a_stock_lightning_cli_keeps_to_the_datas_epochs_and_logs_hyperparameters(base, tmp_path):
    write_jsonl(tmp_path / "t.jsonl", pairs(8))
    flags = ["--model.base", base, "--model.lr=0.01", "--data.train=t.jsonl", "--data.epochs=2", "--data.batch_size=4"]
    flags += ["--trainer.logger=CSVLogger", "--trainer.logger.save_dir=.", "--trainer.profiler=simple"]
    in_process("fit", *flags, cwd=tmp_path, target=lambda args: LightningCLI(LoraLM, SupervisedData, args=args)).ok()
    logs = tmp_path / "lightning_logs/version_0"
    assert [path.name for path in (logs / "checkpoints").iterdir()] == ["epoch=1-step=4.ckpt"]
    hparams = yaml.safe_load((logs / "hparams.yaml").read_text())
    assert (hparams["lr"], hparams["lora_rank"], hparams["data.stage_1_batch_size"]) == (0.01, 16, 4)


OWN = """
from stagelm.lightning_modules import TinyLM

class Chatty(TinyLM):
    def training_step(self, batch, batch_idx):
        self.log("mine", 12.5, prog_bar=True)
        return super().training_step(batch, batch_idx)

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        self.log("lateness", float(self.global_step))

    def on_test_epoch_end(self):
        super().on_test_epoch_end()
        self.log("plain", 0.25)
"""


def test_the_command_shows_what_a_module_logs_and_the_profilers_report(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

    staged_project(tmp_path)
    write_jsonl(tmp_path / "valid.jsonl", pairs(30, seed=3))
    (tmp_path / "own.py").write_text(OWN)
    flags = ["fit", "--config=config.yaml", "--model=own.Chatty", "--best_checkpoint.monitor=lateness"]
    stagelm(*flags, cwd=tmp_path).refused("Set best_checkpoint.mode")
    flags += ["--best_checkpoint.mode=min", "--data.test=valid.jsonl", "--trainer.profiler=simple"]
    outcome = stagelm(*flags, cwd=tmp_path).ok()
    assert "mine 12.5" in outcome.err and "Profiler Report" in outcome.err and "plain: 0.2500" in outcome.out
    assert [checkpoint(tmp_path / "run", f"stage{n}-best")["global_step"] for n in (1, 2)] == [3, 11]
    assert len(curves(tmp_path / "run")["mine"]) == 16
    events = EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "run/tensorboard")).Reload()
    assert any(
        b"hidden_size" in content
        for run in events.PluginRunToTagToContent("hparams").values()
        for content in run.values()
    )


def test_best_checkpoint_takes_the_highest_if_told_to_and_names_a_metric_that_is_missing(tmp_path):
    def fit_by(monitor):
        best, data = BestCheckpoint(monitor, "max", 4), SupervisedData(pairs(8), pairs(4, seed=1), epochs=3, lr=1e-2)
        Trainer(**QUIET | {"enable_checkpointing": True}, default_root_dir=tmp_path, callbacks=[best]).fit(
            module := TinyLM(**TINY), datamodule=data
        )
        return best.best(1), [epoch.valid_loss for epoch in module.history.totals]

    best, losses = fit_by("valid/loss")
    assert (best.step, best.value) == (1, pytest.approx(max(losses))) and min(losses) < max(losses)
    with pytest.raises(StagelmError, match="Did you mean valid/accuracy"):
        fit_by("valid/acuracy")


class Scaled(TinyLM):
    """With a layer of its own, and a loss that is a mean over examples."""

    def build(self):
        super().build()
        self.probe = torch.nn.Linear(self.network.config.hidden_size, 1)

    def forward(self, batch):
        last = [nodes[-1] for nodes in batch.example_nodes]
        errors = (self.probe(self.hidden_states(batch)[last])[:, 0] - batch.label_counts / 40).square()
        return Outcome(errors.sum(), len(errors))


def test_an_own_layer_and_count_are_trained_alike_with_accumulation_and_saved(tmp_path):
    def train(batch_size, accumulation):
        data, module = SupervisedData(pairs(12), holdout=0, epochs=2, batch_size=batch_size), Scaled(**TINY, lr=1.0)
        module.optimizer_factory = partial(torch.optim.SGD)
        return fit(tmp_path, data, SaveResult(), model=module, accumulate_grad_batches=accumulation)

    (whole, recorder, _), (split, _, _) = train(8, 1), train(2, 4)
    assert largest_difference(whole.state_dict(), split.state_dict()) < 1e-5
    assert not torch.equal(recorder.starts[0]["probe.weight"], whole.probe.weight)
    assert torch.equal(load_file(tmp_path / "model/extra_weights.safetensors")["probe.weight"], split.probe.weight)


def test_a_forward_that_returns_no_sums_is_told_so(tmp_path):
    for returned, cause in ((lambda x: x.mean(), "must return Outcome"), (lambda x: Outcome(x, 1), "holds sums")):
        module = TinyLM(**TINY)
        module.forward = lambda batch, module=module, returned=returned: returned(module.log_probs(batch))
        with pytest.raises(StagelmError, match=cause):
            fit(tmp_path, SupervisedData(pairs(4), holdout=0), model=module)


def test_true_bf16_trains(tmp_path):
    module, recorder, _ = fit(tmp_path, SupervisedData(pairs(4), holdout=0, epochs=1, lr=0.1), precision="bf16-true")
    assert {weight.dtype for weight in module.parameters()} == {torch.bfloat16}
    assert largest_difference(recorder.starts[0], recorder.ends[0]) > 0
