"""The parts in a plain Trainer, against a loop written by hand."""

import math
from unittest import mock

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from support.data import TINY, checkpoint, history, largest_difference, pairs, result_weights, write_jsonl
from support.training import Recorder, fit, summed_loss
from torch.utils.data import DataLoader

from stagelm import StagelmError
from stagelm.attention import attend
from stagelm.callbacks import BestCheckpoint, FullOptimizerState, LastCheckpoint, SaveResult, WarmupCosine
from stagelm.datamodules import Stage, SupervisedData
from stagelm.lightning_modules import TinyLM


@pytest.fixture
def files(tmp_path):
    return [write_jsonl(tmp_path / f"{seed}.jsonl", pairs(count, seed)) for seed, count in enumerate((13, 30, 7))]


def schedule(step, steps):
    warmup = max(10, steps * 3 // 100)
    if step <= warmup:
        return step / warmup
    return 0.15 + 0.85 * 0.5 * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup)))


def test_a_staged_fit_equals_a_plain_loop(tmp_path, files):
    stages = [Stage(files[0], epochs=3, lr=3e-3), Stage(files[1], epochs=3, lr=1e-3, batch_size=7)]
    data = SupervisedData(valid=files[2], stages=stages, batch_size=4)
    model, recorder, _ = fit(tmp_path, data, SaveResult())
    network = recorder.first
    network.set_attn_implementation("eager")
    valid = [example for batch in data.val_dataloader()[0] for example in batch.examples]
    losses = []
    for epochs, peak in (((0, 1, 2), 3e-3), ((3, 4, 5), 1e-3)):
        groups = [
            {"params": [w for w in network.parameters() if w.ndim == 2], "weight_decay": 0.04},
            {"params": [w for w in network.parameters() if w.ndim == 1], "weight_decay": 0},
        ]
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
        batches = [(epoch, examples) for epoch, _, examples in recorder.steps if epoch in epochs]
        for step, (epoch, examples) in enumerate(batches, 1):
            for group in optimizer.param_groups:
                group["lr"] = peak * schedule(step, len(batches))
            loss, count = summed_loss(network, examples)
            optimizer.zero_grad()
            (loss / count).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            if step == len(batches) or batches[step][0] != epoch:
                loss, count = summed_loss(network, valid)
                losses.append(loss.item() / count)
    assert len(recorder.steps) == 3 * 4 + 3 * 5
    assert largest_difference(network.state_dict(), model.network.state_dict()) < 1e-5
    records = history(tmp_path)
    assert [record["valid_loss"] for record in records] == pytest.approx(losses, abs=1e-5)
    assert [(r["stage"], r["epoch"], r["examples"]) for r in records[2:4]] == [(1, 3, 13), (2, 4, 30)]
    assert records[0]["loss_tokens"] == sum(len(row["answer"]) + 1 for row in pairs(13))
    assert records[0]["processed_tokens"] == sum(len(row["prompt"] + row["answer"]) + 4 for row in pairs(13))


def test_each_epoch_sees_each_row_once_in_a_new_order(tmp_path, files):
    stages = [Stage(epochs=2, seed=5), Stage(epochs=1, seed=5), Stage(epochs=1)]
    _, recorder, _ = fit(tmp_path, SupervisedData(files[1], files[2], stages=stages, batch_size=8))
    orders = [[line for _, line in recorder.rows(epoch)] for epoch in range(4)]
    assert all(sorted(order) == list(range(1, 31)) for order in orders)
    assert orders[0] == orders[2] and orders[0] != orders[1] and orders[0] != orders[3]


@pytest.mark.parametrize("steps", [1, 10, 11, 333, 334, 1100, 5000])
def test_the_schedule_follows_its_formula(steps):
    actual = [WarmupCosine().factor(step, steps) for step in range(1, steps + 1)]
    assert actual == pytest.approx([schedule(step, steps) for step in range(1, steps + 1)])


def test_the_schedule_can_be_set():
    factors = [WarmupCosine(2, 0.5, 0.0).factor(step, 8) for step in (1, 4, 6, 8)]
    assert factors == pytest.approx([0.25, 1, 0.5, 0])


@pytest.mark.parametrize("options", [{"accumulate_grad_batches": 4}, {"limit_train_batches": 4}])
def test_the_schedule_ends_on_the_last_optimizer_step(tmp_path, files, options):
    _, recorder, trainer = fit(tmp_path, SupervisedData(files[1], files[2], epochs=4, lr=0.01, batch_size=2), **options)
    rates = list(dict.fromkeys(lr for _, lr, _ in recorder.steps))
    assert trainer.global_step == 16
    assert rates == pytest.approx([0.01 * schedule(step, 16) for step in range(1, 17)])


@pytest.mark.parametrize(("start_from", "epoch"), [("best", 0), ("last", 2)])
def test_a_stage_starts_from_the_last_weights_or_the_best(tmp_path, start_from, epoch):
    train = write_jsonl(tmp_path / "t.jsonl", [{"prompt": f"q{i}", "answer": "a" * 30} for i in range(16)])
    valid = write_jsonl(tmp_path / "v.jsonl", [{"prompt": "q", "answer": "XYZ" * 20}] * 30)  # which gets worse
    stages = [Stage(epochs=3, lr=0.02), Stage(epochs=2, lr=0.02, start_from=start_from)]
    _, recorder, _ = fit(tmp_path, SupervisedData(train, valid, stages=stages, batch_size=4), SaveResult())
    assert largest_difference(recorder.starts[3], recorder.ends[epoch]) == 0
    assert largest_difference(checkpoint(tmp_path, "stage1-best")["state_dict"], recorder.ends[0]) == 0
    saved = result_weights(tmp_path)  # the last stage's best, though the first stage did better
    assert largest_difference(saved, {name: recorder.ends[3][f"network.{name}"] for name in saved}) == 0


def test_held_out_rows_are_in_no_stage(tmp_path):
    rows = pairs(100)
    easy, everything = write_jsonl(tmp_path / "easy.jsonl", rows[:30]), write_jsonl(tmp_path / "all.jsonl", rows * 2)
    data = SupervisedData(stages=[Stage(easy), Stage(everything)], epochs=1, holdout=0.1)
    _, recorder, _ = fit(tmp_path, data)
    held = {(e.line - 1) % 100 for batch in data.val_dataloader()[0] for e in batch.examples}
    seen = {(line - 1) % 100 for epoch in (0, 1) for _, line in recorder.rows(epoch)}
    assert 10 <= len(held) <= 13 and not held & seen and len(held | seen) == 100


def test_without_validation_the_last_weights_are_the_result(tmp_path, files):
    _, recorder, _ = fit(tmp_path, SupervisedData(files[0], epochs=2, holdout=0), SaveResult())
    assert [record["valid_loss"] for record in history(tmp_path)] == [None, None]
    assert torch.equal(result_weights(tmp_path)["model.norm.weight"], recorder.ends[-1]["network.model.norm.weight"])


def test_weights_set_each_entrys_share_and_starve_no_row(tmp_path, files):
    data = SupervisedData([files[0], files[1]], files[2], weights=[3, 1], epochs=3)
    _, recorder, _ = fit(tmp_path, data)
    assert [sum(file == path for file, _ in recorder.rows(0)) for path in files[:2]] == [32, 11]
    assert len({row for epoch in range(3) for row in recorder.rows(epoch)}) == 13 + 30


def test_each_validation_file_has_its_curve_and_the_total_goes_by_tokens(tmp_path, files):
    _, _, trainer = fit(tmp_path, SupervisedData(files[0], [files[1], files[2]], epochs=1, batch_size=4))
    metrics = trainer.callback_metrics
    counts = [sum(len(row["answer"]) + 1 for row in pairs(n, seed)) for seed, n in ((1, 30), (2, 7))]
    total = counts[0] * metrics["valid/loss/1.jsonl"] + counts[1] * metrics["valid/loss/2.jsonl"]
    assert float(metrics["valid/loss"]) == pytest.approx(float(total) / sum(counts))


def test_another_optimizer_starts_each_stage_afresh(tmp_path, files):
    data = SupervisedData(files[0], files[2], stages=[Stage(), Stage()], epochs=1, batch_size=4)
    _, _, trainer = fit(tmp_path, data, model=TinyLM(**TINY, optimizer=torch.optim.Adagrad))
    assert {float(state["step"]) for state in trainer.optimizers[0].state.values()} == {4}


def test_a_checkpoint_opens_without_the_data(tmp_path, files):
    model, _, _ = fit(tmp_path, SupervisedData(files[0], files[2], epochs=1, max_length=77))
    loaded = TinyLM.load_from_checkpoint(tmp_path / "checkpoints/stage1-best.ckpt", weights_only=True)
    assert largest_difference(loaded.state_dict(), model.state_dict()) == 0
    assert loaded.tokenizer.get_vocab() == model.tokenizer.get_vocab()
    assert loaded.network.config.max_position_embeddings == 77


def test_the_default_model_has_5_4_million_parameters(tmp_path):
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 700)))
    data = SupervisedData(write_jsonl(tmp_path / "t.jsonl", [{"text": text}]), batch_size=1)
    model, _, _ = fit(tmp_path, data, model=TinyLM("hybrid"), fast_dev_run=True)
    assert (len(model.tokenizer), model.network.num_parameters()) == (868, 5_396_256)
    assert model.network.lm_head.weight is model.network.model.embed_tokens.weight


def test_activation_checkpointing_recomputes_and_changes_nothing(tmp_path, files):
    def run(checkpointing):
        model = TinyLM(**TINY, dropout=0.1, activation_checkpointing=checkpointing)
        with mock.patch("stagelm.attention.models.attend", wraps=attend) as attended:
            fit(tmp_path, SupervisedData(files[0], holdout=0, epochs=2), model=model)
        return model.state_dict(), attended.call_count

    (plain, plain_calls), (recomputed, calls) = run(False), run(True)
    assert (plain_calls, calls) == (4 + 4, 4 + 8) and largest_difference(plain, recomputed) == 0


def test_stages_without_the_switch_are_an_error(tmp_path, files):
    trainer = Trainer(default_root_dir=tmp_path, max_epochs=2, logger=False, enable_progress_bar=False)
    with pytest.raises(StagelmError, match="StageSwitch"):
        trainer.fit(TinyLM(**TINY), SupervisedData(files[0], files[2], stages=[Stage(), Stage()], epochs=1))


@pytest.mark.parametrize(
    "options", [{}, {"val_check_interval": 3}, {"accumulate_grad_batches": 3, "val_check_interval": 2}]
)
def test_a_run_resumes_exactly_from_every_step(tmp_path, files, options):
    def run(folder, **more):
        stages = [Stage(files[0], epochs=2), Stage(files[1], epochs=1, start_from="best")]
        data, model = SupervisedData(valid=files[2], stages=stages, batch_size=4), TinyLM(**TINY, dropout=0.2)
        return fit(folder, data, LastCheckpoint(), SaveResult(), model=model, **options, **more)

    _, unbroken, trainer = run(tmp_path / "unbroken")
    seen = []
    for step in range(1, trainer.global_step + 1):
        _, recorder, _ = run(tmp_path / "broken", max_steps=step, ckpt_path=LastCheckpoint.find(tmp_path / "broken"))
        seen += [(epoch, lr, [e.line for e in examples]) for epoch, lr, examples in recorder.steps]
    assert seen == [(epoch, lr, [e.line for e in examples]) for epoch, lr, examples in unbroken.steps]
    assert history(tmp_path / "broken") == history(tmp_path / "unbroken")
    assert largest_difference(result_weights(tmp_path / "broken"), result_weights(tmp_path / "unbroken")) == 0


class Regression(LightningModule):
    """A user's own module, which knows nothing of stagelm."""

    def __init__(self, names=("a", "b"), width=1):
        super().__init__()
        self.weights = torch.nn.ParameterDict({name: torch.ones(width) for name in sorted(names)})
        self.order = names

    def training_step(self, batch):
        return sum(i * (weight * batch).square().mean() for i, weight in enumerate(self.weights.values(), 1))

    def validation_step(self, batch):
        self.log("error", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam([self.weights[name] for name in self.order], lr=0.01)


def fit_regression(folder, model, *callbacks, ckpt_path=None, epochs=4):
    loader = DataLoader(torch.ones(5, 1))
    trainer = Trainer(default_root_dir=folder, max_epochs=epochs, callbacks=list(callbacks), enable_progress_bar=False)
    trainer.fit(model, loader, loader, ckpt_path=ckpt_path)
    return trainer


@pytest.mark.filterwarnings("ignore:The number of training batches")
def test_callbacks_serve_a_module_that_is_not_ours(tmp_path):
    fit_regression(tmp_path, Regression(), WarmupCosine(), BestCheckpoint("error"), recorder := Recorder())
    assert [lr for _, lr, _ in recorder.steps] == pytest.approx([0.01 * schedule(step, 20) for step in range(1, 21)])
    assert checkpoint(tmp_path, "stage1-best")["global_step"] == 20


@pytest.mark.filterwarnings("ignore:The number of training batches")
def test_optimizer_state_follows_names_and_a_mismatch_is_an_error(tmp_path):
    def run(model, **options):
        return fit_regression(tmp_path, model, FullOptimizerState(), LastCheckpoint(), **options)

    saved = run(first := Regression(), epochs=1).optimizers[0]
    path = LastCheckpoint.find(tmp_path)
    loaded = run(swapped := Regression(("b", "a")), epochs=1, ckpt_path=path).optimizers[0]
    for name in "ab":
        assert loaded.state[swapped.weights[name]]["exp_avg"] == saved.state[first.weights[name]]["exp_avg"]
    other = Regression(("a", "c"))
    other.strict_loading = False
    with pytest.raises(StagelmError, match=r"other parameters.*weights.b.*weights.c"):
        run(other, ckpt_path=path)


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(tmp_path, files):
    data = SupervisedData(files[0], files[2], epochs=1, lr=0.01, batch_size=5)
    model, recorder, _ = fit(tmp_path, data, model=TinyLM(**TINY, optimizer=torch.optim.Muon))
    network = recorder.first
    hidden = [w for name, w in network.named_parameters() if "proj" in name]
    rest = [
        {"params": [w], "weight_decay": 0.04 * (w.ndim == 2)} for n, w in network.named_parameters() if "proj" not in n
    ]
    optimizers = [torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(rest, betas=(0.9, 0.95))]
    for _, lr, examples in recorder.steps:
        loss, count = summed_loss(network, examples)
        network.zero_grad()
        (loss / count).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
    assert largest_difference(network.state_dict(), model.network.state_dict()) < 1e-3  # Muon rounds to bf16


@pytest.mark.slow
def test_compiled_blocks_give_the_same_model(tmp_path, files):
    def run(compiled):
        data = SupervisedData(files[0], holdout=0, epochs=1, batch_size=5)
        return fit(tmp_path, data, model=TinyLM(**TINY, compile=compiled))[0].state_dict()

    with torch.compiler.set_stance(force_backend="aot_eager"):  # the default one takes a minute, and a C++ compiler
        assert largest_difference(run(True), run(False)) < 1e-5
