"""The folder of a run. No other code knows which files it holds."""

import glob
import logging
import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from lightning.pytorch import Trainer

from stagelm import files, media, migrations, ranks, user_code
from stagelm.buckets import downloads, lease, mirror
from stagelm.buckets.mirror import Mirror, shown
from stagelm.buckets.urls import is_url
from stagelm.errors import StagelmError, printable
from stagelm.evaluation.results import Scores
from stagelm.evaluation.verdict import Verdict
from stagelm.reading.in_memory import RowsInMemory
from stagelm.runs import advice, reach
from stagelm.runs import config as configs
from stagelm.runs.config import Config
from stagelm.runs.settings import Settings
from stagelm.training import checkpoints, compacting

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    """What `run.json` holds."""

    settings: Settings
    path: str | None  # where the run lay when it was last trained
    finished: bool = False
    finished_stages: int = 0  # how many stages it had when it last finished
    reader: int = migrations.READER


class Run:
    """A training run, finished or not. It stands for its folder wherever a path or a model is wanted.

    Args:
        path: The run's folder, or its URL.
        must_exist: Whether a folder that holds no run is an error.

    Attributes:
        path: The run's folder. For a run in a bucket, that is its copy in the cache, and `str(run)` is the URL.
        model: The folder of its result, which plain Transformers or PEFT opens.
        test_scores: On the run that `stagelm.fit` returns: the scores of the test that it ended with, if any.
    """

    def __init__(self, path: str | os.PathLike[str], must_exist: bool = True) -> None:
        self._lacks_checkpoints: bool = path._lacks_checkpoints if isinstance(path, Run) else is_url(path)
        self.path = path = Path(mirror.local(path)).expanduser()
        self._mirror = Mirror.around(path)
        self.model, self._checkpoints, self.tensorboard = path / "model", path / "checkpoints", path / "tensorboard"
        self.rollouts, self.server_weights = path / "rollouts", path / "server-weights"
        self.config_file, self.history_file = path / "config.yaml", path / "history.json"
        self.skipped_file, self._record_file = path / "skipped.jsonl", path / "run.json"
        self._rows, self._verdict_file, self.folds_file = path / "rows", path / "verdict.json", path / "folds.json"
        self.trials, self.trials_file, self.study_file = path / "trials", path / "trials.json", path / "study.log"
        self.test_scores: Scores | None = None
        self._told: set[str] = set()
        if must_exist and not self.exists():
            raise StagelmError(f"There is no run in {self}. Train one with stagelm fit, or set run_dir.")

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return shown(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self)!r})"

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        """The one that a Trainer writes."""
        root = trainer.default_root_dir
        return cls(Mirror.of(root).path if is_url(root) else root, must_exist=False)

    @classmethod
    def around(cls, path: Path | None) -> Self | None:
        """The run whose result, checkpoint or config lies at this path."""
        place = path.resolve() if path else Path()
        run = cls(place.parent.parent if place.suffix == ".ckpt" else place.parent, must_exist=False)
        is_a_part = place in (run.model, run.config_file) or place.parent == run._checkpoints
        return run if is_a_part and run.exists() else None

    def exists(self) -> bool:
        return self._record_file.exists() or (self.model / files.RECORD).exists()

    @property
    def quoted(self) -> str:
        return shlex.quote(str(self))

    @property
    def resume_command(self) -> str:
        return f"fit --config {shlex.quote(shown(self.config_file))}"

    @property
    def history(self) -> list[dict[str, Any]]:
        """A record for each epoch, as `history.json` has them."""
        return files.read_json(self.history_file, "history") if self.history_file.exists() else []

    @property
    def training_seconds(self) -> float:
        """Of all epochs so far."""
        return sum(epoch.get("seconds", 0) for epoch in self.history)

    @property
    def verdict(self) -> Verdict | None:
        """What `fit` ended with: the scores before and after, whether more training would help, and what to do."""
        if not (self._verdict_file.exists() and self.model.exists()):
            return None
        verdict = Verdict.from_dict(files.read_json(self._verdict_file, "verdict"))
        return replace(verdict, advice=advice.next_step(self, verdict))

    @property
    def finished(self) -> bool:
        """Whether it has been through all of its stages."""
        return bool((record := self.record()) and record.finished)

    @property
    def finished_stages(self) -> int:
        """How many stages it had when it last finished."""
        return record.finished_stages if (record := self.record()) else 0

    @property
    def config(self) -> Config:
        """All its settings, by the names of their flags, with paths that hold here and now."""
        if not self.config_file.is_file():
            raise StagelmError(f"{self} is not a run folder: it has no config.yaml.")
        config = self.moved_along(migrations.config(configs.read(self.config_file)))
        cache = reach.CACHE_DIR, config.get(reach.CACHE_DIR)
        with user_code.guarded() as guard:  # its author's cache is no place of this user's, and any other will do
            is_foreign = cache[1] and not (guard.trusts_all or reach.is_accepted(self.path, cache))
        return config | {reach.CACHE_DIR: None} if is_foreign else config

    def record(self) -> Record | None:
        if not self._record_file.exists():
            return None
        stored = files.read_json(self._record_file, "versioned")
        stored = files.checked(
            migrations.run_record(stored, self._record_file, self._older_files), "run", self._record_file
        )
        fields = {name: stored[name] for name in ("path", "finished", "finished_stages", "reader")}
        record = Record(Settings(**stored["settings"]), **fields)
        return replace(record, finished_stages=len(record.settings.stages)) if record.finished else record

    def _older_files(self) -> tuple[Config, dict[str, Any]]:
        config = configs.read(self.config_file) if self.config_file.is_file() else {}
        for path in sorted(self.checkpoints.glob("*.ckpt")):
            with suppress(checkpoints.DamagedCheckpointError):
                return config, checkpoints.read(path)
        return config, {}

    def moved_along(self, config: Config) -> Config:
        """With each path where it lies now, if it was moved or copied together with the run."""
        record, now = self.record(), self.path.resolve()

        def moved(stored: str) -> str:
            if not Path(stored).is_absolute():
                return stored
            if record and record.path:
                places = [os.path.normpath(now / os.path.relpath(stored, record.path)), stored]
            else:
                places = [stored, *map(str, files.places_near(Path(stored), now / "model"))]
            found = next((place for place in places if os.path.exists(place) or glob.glob(place)), stored)  # noqa: PTH110, PTH207
            if found != stored and stored not in self._told:
                self._told.add(stored)
                log.info(printable(f"The run has moved, so {found} stands for {stored}"))
            return found

        return configs.map_paths(config, moved)

    # Checkpoints

    @property
    def checkpoints(self) -> Path:
        """Their folder. Those in a bucket are downloaded only now."""
        if self._lacks_checkpoints and self._mirror:
            self._mirror.download(everything=True)
        self._lacks_checkpoints = False
        return self._checkpoints

    def checkpoint(self, name: str) -> Path:
        """Where the one of a name such as `last`, `previous` or `stage1-best` lies, or would."""
        return self.checkpoints / f"{name.removesuffix('.ckpt')}.ckpt"

    def newest_checkpoint(self) -> Path | None:
        """The newest that is whole. A damaged one is named and set aside."""

        def step_of(path: Path, verify: bool) -> int | None:
            try:
                checkpoint = checkpoints.read(path, verify)
                is_spent = compacting.is_compact(checkpoint) and path.stem.endswith("-best")
                return None if is_spent else checkpoint["global_step"]
            except checkpoints.DamagedCheckpointError as error:
                log.warning(f"{error} It is set aside as {path.name}.damaged")
                if ranks.is_first():
                    files.publish(path, path.with_name(f"{path.name}.damaged"))
                return None

        names = ("last", "previous", "stage*-best")
        found = {path: step_of(path, False) for name in names for path in sorted(self.checkpoints.glob(f"{name}.ckpt"))}
        steps = {path: step for path, step in found.items() if step is not None}
        newest_first = sorted(steps, key=lambda path: -steps[path])
        return next((path for path in newest_first if step_of(path, verify=True) is not None), None)

    def compact(self) -> None:
        """Once it has finished, it keeps only what added stages and exports need."""
        if self.finished and self.checkpoint("last").exists():
            compacting.compact(self.checkpoint("last"), sorted(self.checkpoints.glob("stage*-best.ckpt")))
            files.remove(self.checkpoint("previous"))

    def has_work(self) -> bool:
        has_checkpoints = any(self._checkpoints.glob("*.ckpt")) or self._checkpoints.name in self._left_in_the_bucket()
        return self.model.exists() or has_checkpoints or self.finished

    def _left_in_the_bucket(self) -> set[str]:
        return self._mirror.left_there if self._mirror and self._mirror.path == self.path else set()

    # Writing

    def _results(self) -> list[Path]:
        logs = [self.history_file, self.skipped_file, self._verdict_file, self.folds_file, self.tensorboard]
        return [*logs, self.rollouts, self._checkpoints, self.model]

    def claim(self) -> None:
        """Make its folder, unless something in there would be lost."""
        ours = (self.config_file, *self._results(), self.server_weights, self.trials, self.trials_file)
        taken = [path.name for path in ours if path.exists()] + sorted(self._left_in_the_bucket())
        if taken and not (self._record_file.exists() or self.study_file.exists()):
            name = printable(taken[0], 100)
            raise StagelmError(f"{self} is not a run folder, and has a {name} of its own. Set another run_dir.")
        self.path.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """For one process."""
        self.claim()
        try:
            lock = FileLock(self.path / ".lock", timeout=0).acquire()
        except Timeout:
            raise lease.refusal(str(self)) from None
        with lock, self.uploading():
            yield

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """In a bucket, this process is the one writer meanwhile, and all is uploaded by the end."""
        if not self._mirror:
            yield
            return
        self.claim()
        with self._mirror.writing():
            yield

    def upload(self, patience: float | None = None) -> None:
        """The writer calls this at moments from which the run could be resumed. With a `patience` it waits."""
        if self._mirror:
            self._mirror.upload(patience)

    def begin(self, settings: Settings, config: Config) -> None:
        """The config works from any folder, and follows the run when that is moved."""
        earlier = (self.has_work() and self.record()) or Record(settings, None)
        self._write(replace(earlier, settings=settings, path=str(self.path.resolve()), finished=False))
        files.write_text(self.config_file, configs.as_yaml(config | {"run_dir": ".", "ckpt_path": None}))
        user_code.accept_imported(self.path)
        for setting in (*reach.reaching(config), *reach.links_out(self.path)):
            reach.accept(self.path, setting)
        self.upload()

    def finish(self) -> None:
        if record := self.record():
            self._write(replace(record, finished=True))

    def write_verdict(self, verdict: Verdict | None) -> None:
        """Without its advice, since a command that a folder holds may be anyone's."""
        files.remove(self._verdict_file)
        if verdict:
            files.write_json(self._verdict_file, asdict(replace(verdict, advice=None)))

    def adopt(self, other: "Run", config: Config) -> None:
        """Become a copy of a finished run. It may be repeated after a kill."""
        record = other.record()
        assert record
        self.begin(record.settings, config)
        for source, path in zip(other._results(), self._results(), strict=True):
            if source == other.tensorboard and source.exists():
                shutil.copytree(source, path, dirs_exist_ok=True)
            elif source.exists():
                with files.atomic(path) as partial:
                    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, partial)
        self.finish()
        self.compact()

    def _write(self, record: Record) -> None:
        files.write_json(self._record_file, {"format": migrations.RUN_FORMAT} | asdict(record))

    def store_rows(self, rows: RowsInMemory, name: str) -> Path:
        """Rows that were given in memory become a file, so that the run can be resumed and measured without them."""
        folder = self._rows / f"{name}-{rows.sha256()[:12]}"
        path, media_file = folder / f"{name}.jsonl", folder / media.FOLDER_FILE
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if not path.is_file() or files.sha256(path) != rows.sha256():
                with files.atomic(path) as partial, partial.open("wb") as file:
                    file.writelines(rows.lines())
            if not media_file.exists():
                is_inside = self.path.resolve().is_relative_to(Path.cwd())  # then the two are moved together
                media_folder = os.path.relpath(Path.cwd(), folder.resolve()) if is_inside else Path.cwd()
                media_file.write_bytes(os.fsencode(media_folder))
        return path

    @contextmanager
    def offered_rows(self, rows: RowsInMemory, name: str) -> Iterator[Path]:
        """For a fit that may yet be refused. New rows stay only if the run's config has come to name them."""
        new_folders = [folder for folder in (self._rows, self.path) if not folder.exists()]
        earlier = set(self._rows.glob("*"))
        path = self.store_rows(rows, name)
        try:
            yield path
        finally:
            is_named = self.config_file.is_file() and path.parent.name.encode() in self.config_file.read_bytes()
            if ranks.is_first() and not is_named:
                for added in set(self._rows.glob(f"*{path.parent.name}*")) - earlier:
                    files.remove(added)
                for folder in new_folders:
                    with suppress(OSError):  # it holds something else by now
                        folder.rmdir()


def checkpoint_at(place: str | os.PathLike[str]) -> Path:
    """A path as it is. For a URL, its copy; beside the other checkpoints, if it is part of a run."""
    if not is_url(place):
        return Path(place).expanduser()
    folder, _, name = str(place).rstrip("/").rpartition("/checkpoints/")
    is_in_a_run = folder and (run := Run(folder, must_exist=False)).exists()
    return run.checkpoint(name) if is_in_a_run else downloads.download(str(place))
