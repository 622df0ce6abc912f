"""What every datamodule shares: stages, held-out rows, the plan, and loaders that can resume."""

import inspect
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities.parsing import collect_init_args
from transformers import TokenizersBackend

from stagelm import files, ranks
from stagelm.batch import Ids
from stagelm.buckets.urls import is_url
from stagelm.datamodules import planning
from stagelm.datamodules.holdout import SHARE, Fold, StageSplits, hold_out, usual_share
from stagelm.datamodules.sampler import Batches, Pool, Split
from stagelm.datamodules.stages import DataSetting, Stage, StageFiles, given, resolve_stages
from stagelm.datamodules.tokens import report
from stagelm.datamodules.tokens.example_files import ExampleFile, check_all
from stagelm.encoding.storage import pad_id
from stagelm.encoding.training import Corpus
from stagelm.errors import StagelmError, counted
from stagelm.models.adapters.base import BackboneAdapter, TextOnlyAdapter
from stagelm.plan import Plan, derive_seed, global_seed
from stagelm.reading.sources import Source, as_entries
from stagelm.reading.tables import ColumnNames
from stagelm.reading.twins import TrainedPrompts
from stagelm.training import trainers
from stagelm.training.defaults import Profile, Schedule
from stagelm.training.interfaces import BatchType, HasTokenizer, PreparesTokenizer

log = logging.getLogger(__name__)

Use = Literal["train", "test", "predict"]

_EXAMPLES_AT_ONCE = 1024


class StagedDataModule(LightningDataModule):
    """The settings that every datamodule takes. Where it takes files, it also takes rows in memory.

    A subclass makes examples of a file in `open`, and a batch of examples in `collate`.

    Args:
        train: Files, globs or folders to train on, for every stage that names none.
        valid: The same to validate on, with a curve for each file. Left out, a seeded slice is held out of training.
        test: The same to test on, and to predict.
        keys: How rows are read. The subclass gives these.
        stages: The stages, in order. Left out, there is one.
        epochs: For every stage that sets none. Left out, a job suits this and the next two to the model.
        lr: The peak learning rate, for every stage that sets none.
        batch_size: Rows in a batch, over all devices.
        max_length: Tokens in an example. Left out, it is enough for the longest row, as far as the model allows.
        weights: For each entry of `train`, its share of the examples. Left out, each row is seen once an epoch.
        patience: For every stage that sets none: end it after this many validations in a row without improvement.
        encoding: For files that are not UTF-8 and have no byte-order mark.
        holdout: The share of rows to hold out where there is no `valid`; at most 1,000 rows. 0 for no validation.
            Left out, it is 0.05, or 0 where that would be fewer than ten rows.
        max_bad_share: The run stops if a larger share of any file's rows cannot be used.
        cache_dir: For tokens and all else that is worked out once. Left out: $STAGELM_CACHE, or the user's cache.

    Attributes:
        batch_type: The class of its batches.
        defaults: The epochs, learning rate, batch size and length that hold where none is given.
        suggest: Gives the first three in their place. A job sets it to its module's `suggested`, and so can you.
    """

    batch_type: ClassVar[type[BatchType]]
    defaults: ClassVar[Stage]

    def __init__(
        self,
        train: DataSetting = None,
        valid: DataSetting = None,
        test: DataSetting = None,
        *,
        keys: ColumnNames,
        stages: list[Stage] | None = None,
        epochs: int | None = None,
        lr: float | None = None,
        batch_size: int | None = None,
        max_length: int | None = None,
        weights: list[float] | None = None,
        patience: int | None = None,
        encoding: str | None = None,
        holdout: float | None = None,
        max_bad_share: float = 0.1,
        cache_dir: str | None = None,
    ) -> None:
        super().__init__()
        frames = collect_init_args(inspect.currentframe(), [], (StagedDataModule,))  # type: ignore[arg-type]
        self.arguments = {name: value for frame in frames for name, value in frame.items()}  # a subclass's too
        for name, share in (("holdout", holdout), ("max_bad_share", max_bad_share)):
            if share is not None and not 0 <= share <= 1:
                raise StagelmError(f"{name} is a share from 0 to 1, but is {share}.")
        self._valid, self._test = as_entries(valid, "valid"), as_entries(test, "test")
        sizes: dict[str, Any] = {"epochs": epochs, "lr": lr, "batch_size": batch_size, "max_length": max_length}
        train, valid = as_entries(train, "train") or None, self._valid or None
        shared = Stage(train, valid=valid, weights=weights, patience=patience, **sizes)
        self._given = set(given(shared))
        self.stage_files = resolve_stages(stages, shared, self.defaults, encoding, self._test, keys)
        changed = {name for name, value in given(shared).items() if value != getattr(self.defaults, name)}
        self._idle = changed.intersection(*(stage.given for stage in self.stage_files))  # every stage overrides these
        self.holdout, self._max_bad_share = holdout, max_bad_share
        self.is_lenient = False
        self.is_quiet = False  # it does not report on its files, since its caller will
        if is_url(cache_dir):
            raise StagelmError("cache_dir must be a folder of this machine, and not a URL.")
        self.cache_dir = Path(cache_dir).expanduser() if cache_dir else files.default_cache_dir()
        self._opened: dict[tuple[Source, int, Use], ExampleFile] = {}
        self._splits: list[StageSplits] = []
        self._test_split: Split | None = None
        self._adapter: BackboneAdapter = TextOnlyAdapter()
        self._pad_id = 0
        self.fewest_to_hold_out = 0  # rows; fewer are all trained on, unless `holdout` is given
        self.fold: Fold | None = None  # of a cross-validation
        self.plan: Plan | None = None
        self.profile: Profile | None = None
        self.suggest: Callable[[Profile], Schedule | None] | None = None
        self.trained_before = TrainedPrompts()  # by the runs that the module goes on from
        self.finished_stages = 0  # of a run to which the others were added afterwards
        self.tests_after_fit = False  # if not, the test rows of a fit may be meant for `predict`, and lack answers

    @property
    def context_length(self) -> int:
        return max(stage.max_length for stage in self.stage_files)

    def read_leniently(self) -> None:
        """Take rows as they stand: no companion is added, no doubt stops the reading, and twins are held out apart."""
        self.is_lenient = True
        for stage in self.stage_files:
            stage.keys = replace(stage.keys, is_lenient=True)

    def corpus(self) -> Corpus | None:
        """The text on which a module may train its tokenizer."""
        return None

    def prepare(self, tokenizer: TokenizersBackend, purpose: str) -> None:
        """Get ready to `open` files for the trainer's module. All ranks call this together."""
        raise NotImplementedError

    def open(self, source: Source, content_hash: str, max_length: int, use: Use) -> ExampleFile:
        raise NotImplementedError

    def collate(self, examples: list[Any], step_labels: int, seed: int | None) -> Any:
        raise NotImplementedError

    def shown(self, example: Any) -> str | None:
        """An example as text, for the user to check before training begins."""
        return None

    @property
    def _trainer(self) -> Trainer:
        if self.trainer is None:
            raise StagelmError(
                f"{type(self).__name__} is set up by a Trainer: pass it to fit, validate, test or predict."
            )
        return self.trainer

    def setup(self, stage: str) -> None:
        self._meet_module(stage)
        if self._trainer.precision in ("bf16-true", "16-true", "64-true"):
            trainers.exempt_from_casting(self._trainer, self.batch_type)
        ranks.first_then_rest(lambda: self._load(stage))
        if stage != "fit":
            return
        self.plan, settings = self._make_plan(), [stage.settings() for stage in self.stage_files]
        has_epochs = "epochs" in self._given.union(*(stage.given for stage in self.stage_files))
        planning.limit_epochs(self._trainer, self.plan, has_epochs)
        if ranks.is_first():
            planning.report_idle_settings(self._trainer, self.stage_files, self._idle, "lr" in self._given)
            for name, count in (("validation", self.rows_trained_on("valid")), ("test", self.rows_trained_on("test"))):
                if count:
                    log.warning(
                        f"The training data also has {counted(count, f'{name} row')}, which flatters the scores"
                    )
            example = self.shown(next(self.training_examples()))
            if example and not self.is_quiet:
                log.info(example)
        if len(set(ranks.gather(files.digest([settings, self.checksums(), self.holdout])))) > 1:
            raise StagelmError("The nodes do not all see the same data. Compare their files and settings.")
        # With a prefix, since Lightning refuses a name that the module logs too, such as lr.
        shown = {name: value for name, value in self.arguments.items() if isinstance(value, str | int | float)}
        for number, stage_settings in enumerate(settings, 1):
            shown |= {f"stage_{number}_{name}": value for name, value in stage_settings.items()}
        self.save_hyperparameters({f"data.{name}": value for name, value in shown.items()})

    def _meet_module(self, purpose: str) -> None:
        module, ours = self._trainer.lightning_module, trainers.module_of(self._trainer)
        name = type(self).__name__
        if ours and ours.batch_type is not self.batch_type:
            raise StagelmError(f"{type(module).__name__} is trained on {ours.batch_type.made_by}, not on {name}.")
        tokenizer: object = None
        preparer = ours.backbone if ours else module
        if isinstance(preparer, PreparesTokenizer):
            tokenizer = preparer.prepare_tokenizer(self.corpus())
        elif isinstance(module, HasTokenizer):
            tokenizer = module.tokenizer
        if not isinstance(tokenizer, TokenizersBackend) or tokenizer.eos_token is None:
            raise StagelmError(
                f"{name} needs a module whose `tokenizer` is a fast one of Transformers, with an end-of-sequence token."
            )
        self._adapter, self._pad_id = ours.backbone.adapter if ours else TextOnlyAdapter(), pad_id(tokenizer)
        self._modules_tokenizer = tokenizer
        self.prepare(tokenizer, purpose)

    def train_dataloader(self) -> Batches:
        assert self.plan
        switches = len(self.plan.stages) > 1 or self.stage_files[0].patience
        if switches and not trainers.reloads_each_epoch(self._trainer):
            raise StagelmError(
                "The data has several stages, or a patience, so the Trainer needs the callback StageSwitch(). "
                "With LightningCLI: --trainer.callbacks+=stagelm.callbacks.StageSwitch"
            )
        planned = self.plan.stage_at(trainers.epochs_done(self._trainer))
        stage, split = self.stage_files[planned.number - 1], self._splits[planned.number - 1].train
        seed = stage.shuffle_seed

        def resume() -> tuple[Ids, int, int]:
            done = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
            epoch = trainers.epochs_done(self._trainer) - planned.first_epoch
            return split.order(seed, epoch), done, derive_seed(seed, "steps", epoch)

        return replace(
            self.batches(split, stage, True), accumulation=planned.accumulation, limit=planned.batches, resume=resume
        )

    def val_dataloader(self) -> list[Batches]:
        loaders = self.loaders_of(self.stage_files[self._stage_index()].number)[1]
        if not loaders:  # Lightning takes the list for a loader that is empty by mistake
            warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")
        return loaders

    @property
    def has_test(self) -> bool:
        return self._test_split is not None

    def test_dataloader(self) -> Batches:
        if self._test_split is None:
            raise StagelmError("There is nothing to test on, or to predict. Set data.test, as in --data.test FILE.")
        return self.batches(self._test_split, self.stage_files[-1], False)

    def predict_dataloader(self) -> Batches:
        return replace(self.test_dataloader(), fills_shares=False)

    def loaders_of(self, number: int) -> tuple[Batches, list[Batches], int]:
        """A stage's loaders for training and validation, in the order of their files; and its seed for shuffling."""
        stage, splits = self.stage_files[number - 1], self._splits[number - 1]
        valid = [self.batches(split, stage, False) for split in splits.valid]
        return self.batches(splits.train, stage, True), valid, stage.shuffle_seed

    def pools(self) -> tuple[Pool, Pool | None]:
        """The files of all stages that are trained on, and those that are given for validation."""
        train = {id(file): file for splits in self._splits for file in splits.train.pool.files}
        valid = {id(file): file for splits in self._splits for split in splits.valid for file in split.pool.files}
        given = [file.unpaired for key, file in valid.items() if key not in train]
        return Pool([file.unpaired for file in train.values()]), Pool(given) if given else None

    def longest_example(self) -> int:
        return max((file.longest for file in self._opened.values()), default=0)

    def token_count(self) -> int:
        """Of all files that are open, each counted once."""
        return sum(int(file.index["length"].sum()) for file in self._opened.values())

    def training_examples(self, stages: int | None = None) -> Iterator[Any]:
        """Of each stage in turn, or of the first few, without those that are held out."""
        for splits in self._splits[:stages]:
            members = splits.train.members()
            for start in range(0, len(members), _EXAMPLES_AT_ONCE):
                yield from splits.train.pool.examples(members[start : start + _EXAMPLES_AT_ONCE])

    def rows_trained_on(self, use: Literal["valid", "test"]) -> int | None:
        """How many of the last stage's validation rows, or of the test rows, are in the training data, if known."""
        splits = self._splits[-1].valid if use == "valid" else [self._test_split] if self._test_split else []
        keys = np.concatenate([np.zeros(0, np.uint64), *(split.row_keys() for split in splits)])
        is_own = np.isin(keys, np.concatenate([keys[:0], *(splits.train.row_keys() for splits in self._splits)]))
        earlier = self.trained_before.count(keys[~is_own].tolist())
        return int(is_own.sum()) + (earlier or 0) or earlier

    def all_examples(self) -> Iterator[Any]:
        """Of every file that is open, for training or not."""
        return (file[i] for file in self._opened.values() for i in range(len(file)))

    def sample_examples(self, count: int) -> list[Any]:
        """The same few validation examples throughout a stage."""
        splits = self._splits[self._stage_index()].valid
        picked = [split.pool.examples(split.order(global_seed(), 0)[:count]) for split in splits]
        return [examples[i] for i in range(count) for examples in picked if i < len(examples)][:count]

    def held_out_batches(self, rows: int, batch_size: int) -> tuple[list[Batches], bool]:
        """Of a seeded sample of the last stage's validation rows, or else of the test rows; and whether of those."""
        tested = [self._test_split] if self._test_split and self.tests_after_fit else []
        splits = self._splits[-1].valid or tested
        loaders, share = [], rows / max(sum(map(len, splits)), 1)
        for split in splits:
            sample = split.order(global_seed(), 0)[: max(round(share * len(split)), 1)]
            loader = self.batches(replace(split, groups=[np.sort(sample)]), self.stage_files[-1], False)
            loaders.append(replace(loader, batch_size=batch_size))
        return loaders, splits is tested

    def checksums(self) -> dict[str, str | None]:
        """For the settings that count by their content, other than the stages' files."""
        return {}

    def describe(self) -> dict[str, Any]:
        """For the model's record."""
        labellers = {file.path: dict(file.summary.labellers) for file in self._opened.values()}
        used = [
            {"stage": stage.number, "use": use, "name": source.path.name, "sha256": stage.content_hash(source)}
            | ({"labelled_by": labellers[source.path]} if labellers.get(source.path) else {})
            for stage in self.stage_files
            for use, source in stage.uses()
        ]
        return {"data": used}

    def write_skipped(self, path: Path) -> None:
        report.write_notices(path, self._opened.values())

    def _load(self, purpose: str) -> None:
        if "max_length" not in self._given:
            self._choose_max_length(purpose)
        if purpose in ("fit", "validate"):
            self._splits = [self._load_stage(stage, purpose) for stage in self.stage_files]
            self._suit_schedule()
            self._hold_out()
        if not self._test or purpose == "validate":
            return
        try:  # in a fit too: a bad test file should not surface at the very end
            self._load_test("predict" if purpose == "predict" else "test")
        except StagelmError:
            if purpose != "fit" or self.tests_after_fit:
                raise
            self._load_test("predict")

    def _choose_max_length(self, purpose: str) -> None:
        """For the stages that set none. Here it stays the class's default."""

    def _suit_schedule(self) -> None:
        """The stages share what they leave out, and the largest of them decides it."""
        self.profile = planning.profile_of(max((s.train for s in self._splits), key=len), self._modules_tokenizer)
        schedule = self.suggest and self.suggest(self.profile)
        for name, value in vars(schedule).items() if schedule else ():
            for stage in (stage for stage in self.stage_files if name not in self._given | stage.given):
                setattr(stage, name, value)

    def _hold_out(self) -> None:
        shares = [
            self.holdout if self.holdout is not None else SHARE if stage.patience else self._usual_share(splits.train)
            for stage, splits in zip(self.stage_files, self._splits, strict=True)
        ]
        lacking = {share for share, splits in zip(shares, self._splits, strict=True) if not splits.valid}
        if self.holdout is None and 0 in lacking and ranks.is_first():
            log.info("The data is too small to hold rows out for validation, so all are trained on")
        if len(lacking) == 1:
            self.holdout = lacking.pop()
        hold_out(self._splits, shares, self._classes, self.finished_stages, not self.is_lenient, self.fold)

    def _usual_share(self, split: Split) -> float:
        return usual_share(split.pool) if len(split) >= self.fewest_to_hold_out else 0.0

    @property
    def has_validation(self) -> bool:
        """In its last stage."""
        return bool(self._splits[-1].valid)

    def _load_test(self, use: Use) -> None:
        last = self.stage_files[-1]
        self._test_split = Split.of([self._open_all(last, last.sources(self._test, "data.test"), "Test", use)])

    def _load_stage(self, stage: StageFiles, purpose: str) -> StageSplits:
        title = f"Stage {stage.number}"
        train = Split.of([self._open_all(stage, entry, title, "train") for entry in stage.train], stage.weights)
        is_asked_for = purpose == "validate" and "valid" in self._idle
        sources = stage.sources(self._valid, "data.valid") if is_asked_for else stage.valid
        valid = self._open_all(stage, sources, f"{title}, validation", "train")
        names = [file.path.name for file in valid]
        names = [name if names.count(name) == 1 else f"{i}-{name}" for i, name in enumerate(names, 1)]
        return StageSplits(train, [Split.of([[file]], name=name) for file, name in zip(valid, names, strict=True)])

    def _open_all(self, stage: StageFiles, sources: list[Source], title: str, use: Use) -> list[ExampleFile]:
        length = stage.max_length if use == "train" else self.context_length
        opened = [self.open(source, stage.content_hash(source), length, use) for source in sources]
        check_all(opened, self._max_bad_share)
        entries = {(source, length, use): file for source, file in zip(sources, opened, strict=True)}
        if not entries.keys() <= self._opened.keys() and ranks.is_first() and not self.is_quiet:
            log.info(f"{title}: {report.overview(opened)}")
            for line in report.losses(opened, shown=3):
                log.warning(f"  {line}")
        self._opened |= entries
        return opened

    def _classes(self, split: Split) -> Ids | None:
        """That of each example of its pool, if rows are to be held out by class."""
        return None

    def _make_plan(self) -> Plan:
        sizes = [
            (stage, len(self.batches(splits.train, stage, True)), sum(map(len, splits.valid)))
            for stage, splits in zip(self.stage_files, self._splits, strict=True)
        ]
        return planning.make_plan(self._trainer, sizes, "lr" in self._given)

    def _stage_index(self) -> int:
        if self.plan and self._trainer.state.fn == "fit":
            return self.plan.stage_at(self._trainer.current_epoch).number - 1
        return -1

    def batches(self, split: Split, stage: StageFiles, training: bool) -> Batches:
        rank, world_size = self._trainer.global_rank, self._trainer.world_size
        is_plain = trainers.module_of(self._trainer) is None
        return Batches(split, stage.batch_size, rank, world_size, self.collate, fills_shares=is_plain)
