"""Each half without the other: our modules on a plain loader, and a plain module on our data and with our callbacks."""

import copy
import logging
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningModule, Trainer
from support.command import Started
from support.data import TINY, largest_difference, pairs
from support.families import save_family
from support.training import QUIET, Recorder
from support.trees import batches
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from stagelm import StagelmError, callbacks
from stagelm.batch import Batch
from stagelm.datamodules import DecisionData, PromptData, SupervisedData
from stagelm.lightning_modules import GRPO, Decider, Eagle3Draft, LoraLM, TinyLM
from stagelm.training import padded

# Lightning remarks on the bare modules and Trainers that these tests are about.
pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:Trying to infer",
    "ignore:Checkpoint directory",
)


SGD = partial(torch.optim.SGD, momentum=0)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("plain") / "base", "llama", num_hidden_layers=4)


def rows(side="right"):
    """Eight rows of 3 to 10 tokens, whose first two bear no loss."""
    draw = torch.Generator().manual_seed(0)
    for length in range(3, 11):
        tokens = torch.randint(5, 200, (length,), generator=draw)
        row = {"input_ids": (tokens, 1), "attention_mask": (torch.ones_like(tokens), 0)}
        row["labels"] = torch.cat([torch.tensor([-100, -100]), tokens[2:]]), -100
        room = (0, 10 - length) if side == "right" else (10 - length, 0)
        yield {name: torch.nn.functional.pad(values, room, value=filler) for name, (values, filler) in row.items()}


def fit(module, loader, *own, **options):
    recorder = Recorder()
    Trainer(**QUIET | {"max_epochs": 1, "gradient_clip_val": 0} | options, callbacks=[recorder, *own]).fit(
        module, loader
    )
    return recorder


@pytest.mark.parametrize(("side", "accumulation"), [("right", 1), ("left", 1), ("right", 4)])
@pytest.mark.parametrize("kind", ["tiny", "lora"])
def test_a_step_on_a_plain_loader_is_that_of_transformers(base, kind, side, accumulation):
    options = {"lr": 0.5, "optimizer": SGD, "weight_decay": 0}
    module = TinyLM(**TINY, **options) if kind == "tiny" else LoraLM(base, lora_dropout=0, **options)
    loader = DataLoader(list(rows(side)), batch_size=8 // accumulation)
    reference = fit(module, loader, accumulate_grad_batches=accumulation).first
    reference(**next(iter(DataLoader(list(rows()), batch_size=8)))).loss.backward()
    torch.optim.SGD(reference.parameters(), lr=0.5).step()
    assert largest_difference(module.network.state_dict(), reference.state_dict()) < 1e-5


def fit_on_two_ranks(argv):
    [folder] = argv
    module = TinyLM(**TINY, lr=0.5, optimizer=SGD)
    fit(module, DataLoader(list(rows()), batch_size=4), strategy="ddp", devices=2)
    torch.save(module.state_dict(), f"{folder}/loader{module.global_rank}.pt")
    plain = Plain(f"{folder}/base")
    data = SupervisedData(pairs(5), holdout=0, batch_size=4, epochs=1)  # the last batch has fewer rows than ranks
    Trainer(**QUIET, strategy="ddp", devices=2).fit(plain, datamodule=data)
    torch.save(plain.state_dict(), f"{folder}/plain{module.global_rank}.pt")


def test_both_halves_work_under_ddp(tmp_path):
    save_family(tmp_path / "base", "llama")
    Started(tmp_path, cwd=tmp_path, ranks=2, target=fit_on_two_ranks).wait().ok()
    fit(alone := TinyLM(**TINY, lr=0.5, optimizer=SGD), DataLoader(list(rows()), batch_size=8))
    assert largest_difference(torch.load(tmp_path / "loader1.pt"), alone.state_dict()) < 1e-5
    assert largest_difference(*(torch.load(tmp_path / f"plain{rank}.pt") for rank in (0, 1))) == 0


@given(batches(), st.sampled_from(["left", "right"]))
def test_padded_rows_hold_the_examples_and_give_them_back(examples, side):
    batch = Batch.from_examples(examples, pad_id=3)
    again = padded.examples_of(batch.padded(side), LlamaConfig(), needs_labels=True)
    assert [e.tokens.tolist() for e in again] == [e.tokens.tolist() for e in examples]
    assert [e.targets.tolist() for e in again] == [e.tokens[1:][e.loss_mask[1:]].tolist() for e in examples]
    assert batch.label_counts.tolist() == [int(e.loss_mask[1:].sum()) for e in examples]


IDS = torch.tensor([[5, 6, 7]])


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ((IDS, IDS), "must be a dict"),
        ({"input_ids": IDS}, "has no labels"),
        ({"input_ids": IDS, "labels": IDS[:, 1:]}, "another shape"),
        ({"input_ids": IDS * 1000, "labels": IDS}, "input_ids holds 5000"),
        ({"input_ids": IDS, "labels": IDS, "position_ids": IDS}, "position_ids would go unused"),
        ({"input_ids": IDS.float(), "labels": IDS}, "not a table of integers"),
        ({"input_ids": list(IDS.T), "labels": list(IDS.T)}, "collate_fn"),
    ],
)
def test_a_batch_that_is_not_understood_is_refused(batch, cause):
    with pytest.raises(StagelmError, match=cause):
        fit(TinyLM(**TINY), DataLoader([batch], batch_size=None))


def test_a_draft_learns_on_a_plain_loader_and_the_others_name_their_data(base):
    loader = DataLoader(list(rows()), batch_size=8)
    fit(draft := Eagle3Draft(base, steps=2, lr=1e-2), loader, max_epochs=4)
    assert draft.history.totals[-1].loss_sum < 0.95 * draft.history.totals[0].loss_sum
    for module, needed in ((GRPO(base), "PromptData"), (Decider(base), "DecisionData")):
        with pytest.raises(StagelmError, match=f"trained on {needed}"):
            fit(module, loader)


def test_a_model_from_a_plain_loader_is_saved_and_opens_in_transformers(tmp_path):
    loader, module = DataLoader(list(rows()), batch_size=4), TinyLM(**TINY, vocab_size=200)
    own = callbacks.WarmupCosine(), callbacks.LastCheckpoint(), callbacks.SaveResult(), callbacks.Progress()
    fit(module, loader, *own, default_root_dir=tmp_path, enable_progress_bar=True, enable_checkpointing=True)
    stored = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert stored.config.vocab_size == 200 and largest_difference(stored.state_dict(), module.network.state_dict()) == 0
    loaded = TinyLM.load_from_checkpoint(tmp_path / "checkpoints/last.ckpt")
    assert largest_difference(loaded.state_dict(), module.state_dict()) == 0


class Plain(LightningModule):
    def __init__(self, base):
        super().__init__()
        self.tokenizer, self.model = AutoTokenizer.from_pretrained(base), AutoModelForCausalLM.from_pretrained(base)
        self.seen = []

    def training_step(self, batch):
        self.seen.append(batch)
        inputs = batch.padded()
        if type(batch) is Batch:
            return self.model(**inputs).loss
        return self.model(inputs["input_ids"], inputs["attention_mask"]).logits.mean()

    def validation_step(self, batch):
        self.log("valid/loss", self.model(**batch.padded()).loss)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_a_plain_module_gets_the_loss_of_ours_from_padded_rows(base):
    data = SupervisedData(pairs(8), valid=pairs(4, seed=1), epochs=2)
    [ours] = Trainer(**QUIET).validate(LoraLM(base), datamodule=copy.deepcopy(data), verbose=False)
    [theirs] = Trainer(**QUIET).validate(Plain(base), datamodule=data, verbose=False)
    assert theirs["valid/loss"] == pytest.approx(ours["valid/loss"], rel=1e-5)


@pytest.mark.parametrize("kind", [PromptData, DecisionData])
def test_the_other_datamodules_feed_a_plain_module(base, kind):
    records = pairs(4) if kind is PromptData else [{"text": f"text {i}", "label": "ab"[i % 2]} for i in range(4)]
    module = Plain(base)
    module.model.resize_token_embeddings(len(module.tokenizer) + 5, mean_resizing=False)  # for the delimiters
    Trainer(**QUIET, limit_val_batches=0).fit(module, datamodule=kind(records, holdout=0, batch_size=2, epochs=1))
    texts = [module.tokenizer.decode(row) for batch in module.seen for row in batch.padded()["input_ids"]]
    wanted = [row.get("prompt") or row["text"] for row in records]
    assert len(texts) == 4 and all(any(own in text for text in texts) for own in wanted)


def test_each_callback_works_on_a_plain_module_or_says_what_it_needs(base, tmp_path, caplog):
    def fit_with(*own):
        stages = [{"epochs": 1, "lr": 0.2}, {"epochs": 1, "start_from": "best"}]
        data, recorder = SupervisedData(pairs(8), pairs(2, seed=1), stages=stages, batch_size=4), Recorder()
        options = QUIET | {"enable_checkpointing": True, "enable_progress_bar": True, "default_root_dir": tmp_path}
        Trainer(**options, callbacks=[*own, recorder]).fit(Plain(base), datamodule=data)
        return recorder

    usable = [getattr(callbacks, name)() for name in callbacks.__all__ if name not in ("SaveResult", "BeforeAndAfter")]
    with caplog.at_level(logging.WARNING):
        recorder = fit_with(*usable)
    assert [lr for _, lr, _ in recorder.steps] == pytest.approx([0.02, 0.04, 0.01, 0.02])  # the second keeps its own
    assert {"last.ckpt", "stage2-best.ckpt"} <= {path.name for path in (tmp_path / "checkpoints").iterdir()}
    assert "SampleAnswers shows nothing, since it needs" in caplog.text and "LogRollouts" in caplog.text
    for name in ("SaveResult", "BeforeAndAfter"):
        with pytest.raises(StagelmError, match=f"{name} needs a stagelm module"):
            fit_with(*usable, getattr(callbacks, name)())
    with pytest.raises(StagelmError, match="needs the callback StageSwitch"):
        fit_with()


def test_a_module_without_a_tokenizer_is_told_so(base):
    module = Plain(base)
    del module.tokenizer
    with pytest.raises(StagelmError, match="needs a module whose `tokenizer`"):
        Trainer(**QUIET).fit(module, datamodule=SupervisedData(pairs(4)))
