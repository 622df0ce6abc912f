"""From a request to a Trainer, a module and a datamodule, in as many processes as it asks for."""

import logging
import os
import signal
import tempfile
import warnings
from argparse import ArgumentError
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
import yaml
from lightning.pytorch import seed_everything
from lightning.pytorch.cli import instantiate_class
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from stagelm import files, migrations, ranks, user_code
from stagelm.buckets import mirror, urls
from stagelm.callbacks import BeforeAndAfter, BestCheckpoint, FullOptimizerState, StageSwitch, WarmupCosine
from stagelm.configs import RENAMED
from stagelm.datamodules import DecisionData
from stagelm.datamodules.base import StagedDataModule
from stagelm.decisions import scripts
from stagelm.errors import StagelmError, at_least, printable
from stagelm.jobs import cluster, demo, memory, mistakes, processes, stored_classes
from stagelm.jobs.boundary import job
from stagelm.jobs.meeting import Meeting
from stagelm.jobs.parser import CALLBACKS, make_parser
from stagelm.jobs.parts import Parts, as_list
from stagelm.jobs.request import Request
from stagelm.jobs.trainer import is_int8_better, make_trainer
from stagelm.lightning_modules import BaseModule
from stagelm.reading.in_memory import RowsInMemory
from stagelm.runs import classes, reach
from stagelm.runs import config as configs
from stagelm.runs.run import Run, checkpoint_at
from stagelm.runs.settings import DECIDED, IN_CHECKPOINT, Settings, completed
from stagelm.training import checkpoints, trainers

log = logging.getLogger(__name__)

T = TypeVar("T")

_NOT_FOR_MEASURING = ("trainer.logger", "trainer.profiler", "trainer.callbacks", "model.server_url")
_WRITING = ("fit", "tune")
_GOOD_IN_INT8 = ("LoraLM", "PreferenceLM")
_SHAPING = (FullOptimizerState, StageSwitch, WarmupCosine, BeforeAndAfter)  # the callbacks that a scratch fit keeps


class Session:
    """What `fit`, `tune`, `estimate`, `inspect`, `test` and `validate` work with."""

    # Set by the command, whose ranks Lightning starts. It is called on each, with the launcher, once they have met.
    supervise: ClassVar[Callable[[Meeting, object], None] | None] = None

    def __init__(self, command: str, request: Request, guard: user_code.Guard, cleanup: ExitStack) -> None:
        self.command, self.request, self._guard, self._cleanup = command, request, guard, cleanup
        self._parser = make_parser(command)
        try:
            self._parsed = self._parser.parse_args(request.arguments(self._store_rows))
        except ArgumentError as error:
            flags = [action.dest for action in self._parser._actions]
            asked = classes.plain_config(request.asked, self._store_rows)
            raise StagelmError(mistakes.explain(error, asked, flags)) from None
        dumped = self._parser.dump(self._parsed, skip_none=False, skip_validation=True)
        self.config = configs.flattened(yaml.safe_load(dumped))
        at_least(1, threads=self.config["threads"])
        for name, value in self.config.items():
            for url in configs.urls_in(value, name):
                urls.check(url)
        self._copies: dict[str, Path] = {}  # of the models in buckets
        self.run = Run(self.config["run_dir"], must_exist=False)
        self.given = {name for name in self.config if self._is_given(name)}
        if request.origin and not guard.trusts_all:
            stored_classes.check(self.config, request.origin)
        if request.origin:
            self._limit_reach(request.origin)
        self.checkpoint = checkpoint_at(self.config["ckpt_path"]) if self.config["ckpt_path"] else None
        if guard.trusts_all and "model.trust_remote_code" in self.config:
            self._set("model.trust_remote_code", True)
        is_about_the_run = command != "estimate" and (command != "inspect" or bool(request.origin))
        if is_about_the_run:
            self._keep_stored_values()
        self._left_out = {name: None for name in DECIDED if name in self.config and self.config[name] is None}
        record = self.run.record() if is_about_the_run and self.run.has_work() else None
        for name in () if record else set(request.recipes) & set(RENAMED):
            raise StagelmError(f"The recipe {name} is now called {RENAMED[name]}.")
        self._reader = record.reader if record else migrations.READER
        self._instantiate()
        if not record and not request.origin:
            self._suit_base_to_data()
            self._suit_dtype_to_device()

    def _suit_base_to_data(self) -> None:
        is_english = self.config.get("model.base") == scripts.ENGLISH and "model.base" not in self.given
        if is_english and isinstance(self.data, DecisionData) and scripts.need_more_than_latin(self.data.first_texts()):
            log.info(f"The texts are in another script than Latin, so the base is {scripts.MULTILINGUAL}")
            self._set("model.base", scripts.MULTILINGUAL)
            self._instantiate()

    def _suit_dtype_to_device(self) -> None:
        is_open = self.config.get("model.dtype") == "auto" and not (self.config["trainer.precision"] or self.checkpoint)
        if is_open and self.model.kind in _GOOD_IN_INT8 and self.command in ("fit", "estimate", "tune"):
            backbone: Any = self.model.backbone
            if backbone.lora_rank and not backbone.use_dora and is_int8_better(backbone.source.config(), self.trainer):
                self._set("model.dtype", "int8")
                self._instantiate()

    def decide(self, name: str, value: Any) -> None:
        """One of the settings that were left out."""
        self._left_out.pop(name, None)
        self._set(name, value)

    def complete_config(self) -> list[str]:
        """Once the data is set up, with what has followed from it. Returns the names of those settings."""
        self.config = completed(self.config | self._left_out, self.model, self.data)
        return [name for name in self._left_out if self.config[name] is not None]

    def variant(self, settings: Mapping[str, Any], model: BaseModule | None = None) -> "Session":
        """With other settings, on the ranks that this one has. A `model` is used in place of a new one."""
        other = copy(self)
        other._parsed, other.config = self._parsed.clone(), self.config | self._left_out
        other._left_out = {name: None for name in self._left_out if name not in settings}
        for name, value in settings.items():
            other._set(name, value)
        other.run = Run(settings.get("run_dir", self.run), must_exist=False)
        other._instantiate(model)
        other.trainer.strategy.connect(other.model)
        return other

    @contextmanager
    def scratch(self) -> Iterator["Session"]:
        """For the same fit once more, which leaves nothing behind."""
        folder = self.run.path / ".scratch"
        decided = {name: self.config[name] for name in self._left_out}
        needs_checkpoints = any(stage.start_from == "best" for stage in self.data.stage_files)
        silent = {"trainer.logger": False, "trainer.enable_progress_bar": False, "trainer.profiler": None}
        other = self.variant(decided | silent | {"run_dir": str(folder), "trainer.enable_checkpointing": False})
        callbacks = trainers.all_callbacks(other.trainer)
        callbacks[:] = [callback for callback in callbacks if isinstance(callback, _SHAPING)]
        callbacks += [BestCheckpoint(*other.model.monitor)] if needs_checkpoints else []
        try:
            yield other
        finally:
            ranks.on_first(lambda: files.remove(folder))

    def _store_rows(self, rows: RowsInMemory, name: str) -> Path:
        run_dir = self.request.asked.get("run_dir") if self.command in _WRITING else None
        run = Run(run_dir or self._cleanup.enter_context(tempfile.TemporaryDirectory()), must_exist=False)
        return self._cleanup.enter_context(run.offered_rows(rows, name))

    def _is_given(self, name: str) -> bool:
        """A flag may be abbreviated, and `model.` stands for a whole section."""
        is_named = any(
            name == given or (name.startswith(given) and given not in self.config) for given in self.request.given
        )
        return is_named and not (name in DECIDED and self.config[name] is None)

    def _set(self, name: str, value: Any) -> None:
        key, _, setting = name.partition(".")
        self.config[name] = value
        if key != "optimizer":  # which is made from the config
            self._parsed[f"{key}.init_args.{setting}" if key in configs.CLASSES else name] = value

    def _limit_reach(self, origin: Run) -> None:
        """A measurement does without such a logger or callback of the run's. All else is refused."""
        stored = [name for name, value in self.request.stored.items() if value]
        own = {name for name in self.given if not any(key.startswith(name) for key in stored)}
        found = [setting for setting in reach.reaching(self.config) if setting[0] not in own]
        if self.command in _WRITING and self.run.path.resolve() == origin.path.resolve():
            found += reach.links_out(origin.path)
        for name, value in found:
            if self._guard.trusts_all:
                reach.accept(origin.path, (name, value))
            elif self.command in ("test", "validate") and name in _NOT_FOR_MEASURING:
                if not reach.is_accepted(origin.path, (name, value)):
                    self._leave_out(name, value)
            else:
                stored_classes.check_reach(origin, (name, value))

    def _leave_out(self, name: str, value: Any) -> None:
        listed = self.config[name]
        if name != "trainer.callbacks" or not isinstance(listed, list):
            return self._set(name, None)
        del self._parsed[name][listed.index(value)]
        return listed.remove(value)

    def _stored_settings(self) -> Settings | None:
        record = self.run.record() if self.run.has_work() else None
        stored = checkpoints.read(self.checkpoint).get(IN_CHECKPOINT) if self.checkpoint and not record else None
        return record.settings if record else stored and Settings(**stored)

    def _keep_stored_values(self) -> None:
        """A run goes on with what it began with, whatever the defaults and the recipes have become since."""
        stored, today = self._stored_settings(), configs.absolute(self.config)
        written = {name for name in self.request.asked if self.request.origin and self.config.get(name) is not None}
        kept = stored.in_place_of_defaults(today, self.given | written, self.request.recipes) if stored else {}
        kept = {name: value for name, value in self.run.moved_along(kept).items() if value != today.get(name)}
        changed = [f"{name} {value}" for name, value in kept.items() if name not in DECIDED or today[name] is not None]
        if changed and not self._guard.trusts_all:
            self._guard.watch(self.run.path)
            stored_classes.check(kept, self.run)
            for setting in reach.reaching(kept):
                stored_classes.check_reach(self.run, setting)
        if changed:
            log.info(printable(f"The run keeps the settings that it began with: {', '.join(changed)}"))
        if stored and "optimizer" in kept:
            self.config = {name: value for name, value in self.config.items() if not name.startswith("optimizer.")}
            kept |= {name: value for name, value in stored.values.items() if name.startswith("optimizer.")}
        for name, value in kept.items():
            self._set(name, value)
        for name in ("epochs", "lr"):  # one that the user did not set gives way to stages that all have their own
            is_overridden = all(stage.get(name) is not None for stage in self.config.get("data.stages") or [{}])
            if is_overridden and f"data.{name}" not in self.given:
                self._set(f"data.{name}", None)

    def _with_local_models(self) -> Any:
        """The config keeps their URLs."""
        parsed = self._parsed.clone()
        for name in ("base", "teacher", "tokenizer"):
            if urls.is_url(url := self.config.get(f"model.{name}", "")):
                self._copies[url] = self._copies.get(url) or Path(mirror.local(url))
                parsed[f"model.init_args.{name}"] = str(self._copies[url])
        return parsed

    def _instantiate(self, model: BaseModule | None = None) -> None:
        try:
            if self.config["seed_everything"] is not False:
                seed = None if self.config["seed_everything"] is True else self.config["seed_everything"]
                self.config["seed_everything"] = seed_everything(seed, workers=True)
        except ValueError as error:
            raise StagelmError(f"seed_everything: {error}") from error
        try:
            made = self._parser.instantiate(self._with_local_models())
        except ValueError as error:  # the parser wraps whatever a constructor raises
            raise error.__cause__ if isinstance(error.__cause__, StagelmError) else error from None
        if not isinstance(made["data"], StagedDataModule):
            raise StagelmError(
                "data must be a stagelm datamodule, such as SupervisedData. Others need your own Trainer."
            )
        self.model: BaseModule = model or made["model"]
        self.data: StagedDataModule = made["data"]
        self.data.suggest = self.model.suggested
        migrations.keep_reading(self._reader, self.data)
        self.added_callbacks = as_list(made["trainer"]["callbacks"] or [])
        self.config = completed(self.config, self.model, self.data)
        optimizer = configs.nested(self.config)["optimizer"]
        if optimizer:
            self.model.optimizer_factory = lambda groups: instantiate_class(groups, optimizer)
        self.wants_tensorboard = (
            self.config["trainer.logger"] in (None, True) and not self.config["trainer.fast_dev_run"]
        )
        self.trainer = make_trainer(
            self.config,
            self.run.path,
            dict(made["trainer"]),
            {key: made[key] for key in CALLBACKS},
            self.model,
            self.wants_tensorboard,
        )

    def launch(self, work: Callable[["Session"], T], arguments: Mapping[str, Any], met: Meeting | None) -> T:
        """Start the processes first, so that rank 0 can decide for all of them where the run goes on."""
        trainer = self.trainer
        strategy: Any = trainer.strategy
        threads = self.config["threads"] or (None if "OMP_NUM_THREADS" in os.environ else torch.get_num_threads())

        def on_each_rank() -> T:
            self.model.trainer = trainer
            strategy.connect(self.model)
            meeting = met
            if isinstance(strategy, ParallelStrategy) and strategy.cluster_environment and not met:
                place = trainer.node_rank * trainer.num_devices + trainer.local_rank
                ranks_in_all = trainer.num_nodes * trainer.num_devices
                meeting = _meet(strategy.cluster_environment, place, ranks_in_all, strategy.launcher)
            with meeting.forming_the_group() if meeting else nullcontext():
                strategy.setup_environment()
            if threads:
                torch.set_num_threads(max(threads // trainer.num_devices, 1))
            with memory.explained(trainer, self.config):
                if "demo" in self.request.recipes:
                    demo.write_data()
                return work(self)

        if not strategy.launcher:
            return on_each_rank()
        try:
            strategy.cluster_environment.validate_settings(trainer.num_devices, trainer.num_nodes)
        except ValueError as error:
            raise StagelmError(str(error)) from error
        if not (Session.supervise or strategy.cluster_environment.creates_processes_externally):
            arguments = {
                **arguments,
                "config": self.request.plain_parts(self._store_rows),
                "trust_remote_code": self._guard.trusts_all,
            }
            self._cleanup.enter_context(processes.other_ranks(trainer, self.command, arguments))
        return strategy.launcher.launch(on_each_rank, trainer=trainer)


def _meet(environment: ClusterEnvironment, rank: int, world_size: int, launcher: object = None) -> Meeting | None:
    if torch.distributed.is_initialized():  # by the program, or by its earlier job
        return None
    meeting = Meeting.of(environment, rank, world_size)
    if Session.supervise:
        Session.supervise(meeting, launcher)
    return meeting


def run_job(
    command: str,
    work: Callable[[Session], T],
    config: Parts,
    trust_remote_code: bool,
    settings: Mapping[str, Any],
    **arguments: Any,
) -> T:
    """`arguments` are the other ones of the command's function, which its other ranks need too."""
    with job() as guard, ExitStack() as cleanup:
        warnings.filterwarnings("ignore", ".*LeafSpec|.*no `val_dataloader`")
        launched = cluster.launcher()  # such ranks meet at once, so that even a mistake on one node ends them all
        met = _meet(launched, launched.global_rank(), launched.world_size()) if launched else None
        guard.trusts_all = trust_remote_code
        request = Request(config, settings, guard, is_measuring=command in ("test", "validate"))
        guard.trusts_all = trust_remote_code or request.trusts_code()
        try:
            return Session(command, request, guard, cleanup).launch(work, arguments, met)
        except MisconfigurationException as error:
            raise StagelmError(str(error)) from error
        except SystemExit as stop:  # after Ctrl-C, once the step is saved
            raise KeyboardInterrupt if stop.code == 128 + signal.SIGINT else stop from None
