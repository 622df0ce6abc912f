"""Whose a run folder is, and whether a command may go on with the run in it."""

import glob
import json
import logging
import os
import re
import shlex
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from stagelm import files, user_code
from stagelm.callbacks import LastCheckpoint
from stagelm.errors import StagelmError, check_format, printable
from stagelm.reading.keys import Keys
from stagelm.training import checkpoints

log = logging.getLogger(__name__)

FORMAT = 1
_READER = 2  # the version of the rules by which rows become examples
_OURS = (
    "config.yaml",
    "history.json",
    "skipped.jsonl",
    "checkpoints",
    "model",
    "tensorboard",
    "rollouts",
    "server-weights",
)

Settings = dict[str, Any]


def differences(before: Settings, now: Settings) -> dict[str, str]:
    """A line for each setting that differs."""
    before, now = json.loads(json.dumps([before, now]))

    def shown(settings: Settings, name: str) -> str:
        return json.dumps(settings[name]) if name in settings else "absent"

    changed = [name for name in before | now if before.get(name) != now.get(name)]
    return {name: f"\n  {name}: was {shown(before, name)}, is now {shown(now, name)}" for name in changed}


def stage_of(setting: str) -> int:
    """0 for a setting of the whole run."""
    found = re.match(r"stage (\d+) ", setting)
    return int(found[1]) if found else 0


def stage_count(settings: Settings) -> int:
    return max(map(stage_of, settings), default=0)


def stage_of_checkpoint(checkpoint: dict[str, Any]) -> int:
    return max((epoch["stage"] for epoch in checkpoint[checkpoints.STATE]["ledger"]["totals"]), default=1)


class RunFolder:
    """`run.json` holds the settings that shape training, and whether the run has finished."""

    def __init__(self, path: Path) -> None:
        self.path, self.quoted = path, shlex.quote(str(path))
        self._record = path / "run.json"
        self._lock = FileLock(path / ".lock", timeout=0)
        self._told: set[tuple[str, str]] = set()

    def owns(self, config: Path) -> bool:
        return config.name == "config.yaml" and (self._record.exists() or (self.path / "model/stagelm.json").exists())

    def moved_along(self, stored: str) -> str:
        """A path of the run's config, where it lies now if it was moved or copied together with the run."""
        if not Path(stored).is_absolute():
            return stored
        was, now = self._read().get("path") if self._record.exists() else None, self.path.resolve()
        if was:
            places = [os.path.normpath(now / os.path.relpath(stored, was)), stored]
        else:  # the first release did not note where a run lay
            places = [stored, *map(str, files.places_near(Path(stored), now / "model"))]
        found = next((place for place in places if os.path.exists(place) or glob.glob(place)), stored)  # noqa: PTH110, PTH207
        if found != stored and (found, stored) not in self._told:
            self._told.add((found, stored))
            log.info(printable(f"The run has moved, so {found} stands for {stored}"))
        return found

    def claim(self, settings: Settings, advice: Callable[[Collection[str]], str], is_own_config: bool) -> bool:
        """Lock the folder, and make sure that nothing in it would be lost. Tells whether there is work left."""
        taken = [name for name in _OURS if (self.path / name).exists()]
        if taken and not self._record.exists():
            raise StagelmError(
                f"{self.path} is not a run folder, and has a {taken[0]} of its own. Set another run_dir."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise StagelmError(
                f"Another process is training in {self.path}. Stop it, or set another run_dir."
            ) from None
        if not self._record.exists():
            return True
        record = self._read()
        changed = differences(record["settings"], settings)
        if self.finished_stages() and self._stands_at_a_finish():
            changed = {name: line for name, line in changed.items() if stage_of(name) <= self.finished_stages()}
        if self._has_work() and changed:
            as_it_was = f", or resume it as it was: stagelm fit --config {self.quoted}/config.yaml"
            if not record["finished"] and min(map(stage_of, changed)) > stage_count(record["settings"]):
                raise StagelmError(f"Stages can be added to a run once it has finished. First{as_it_was[4:]}")
            as_it_was = ", or put back what has changed." if is_own_config else as_it_was
            raise StagelmError(
                f"{self.path} holds {'a finished' if record['finished'] else 'an unfinished'} run that differs:"
                f"{''.join(changed.values())}{advice(changed)}\nNothing was changed. Set another --run_dir, or remove "
                f"this one{'.' if record['finished'] else as_it_was}"
            )
        is_extended = stage_count(settings) > stage_count(record["settings"])
        return is_extended or not record["finished"] or not (self.path / "model").exists()  # that can be written again

    def finished_stages(self) -> int:
        """How many stages the run had when it last finished."""
        record: dict[str, Any] = self._read() if self._record.exists() else {"finished": False}
        return stage_count(record["settings"]) if record["finished"] else record.get("finished_stages", 0)

    def _stands_at_a_finish(self) -> bool:
        """Until an added stage has a checkpoint, it may still be changed or taken away."""
        if self._read()["finished"]:
            return True
        path = LastCheckpoint.find(self.path)
        return path is not None and stage_of_checkpoint(checkpoints.read(path)) <= self.finished_stages()

    def keys(self) -> Keys:
        """Those by which its last stage was read."""
        settings = self.settings()
        last = f"stage {stage_count(settings)}"
        names = ("prompt_key", "answer_key", "text_key", "prompt_template", "answer_template")
        return Keys(*(str(settings[f"{last} {name}"]) if settings.get(f"{last} {name}") else None for name in names))

    def is_legacy(self) -> bool:
        """Whether it holds work that was begun before rows were read as they are now."""
        return self._record.exists() and self._has_work() and self._read().get("reader", 1) < _READER

    def _has_work(self) -> bool:
        return self._read()["finished"] or (self.path / "model").exists() or any(self.path.glob("checkpoints/*.ckpt"))

    def begin(self, settings: Settings, config: str) -> None:
        reader = 1 if self.is_legacy() else _READER
        record = {"format": FORMAT, "reader": reader, "path": str(self.path.resolve()), "finished": False}
        record |= {"finished_stages": self.finished_stages()} if self.finished_stages() else {}
        files.write_json(self._record, record | {"settings": settings})
        files.write_text(self.path / "config.yaml", config)
        user_code.accept_imported(self.path)

    def finish(self) -> None:
        files.write_json(self._record, self._read() | {"finished": True})

    def release(self) -> None:
        self._lock.release()

    def settings(self) -> Settings:
        if not self._record.exists():
            raise StagelmError(f"There is no run in {self.path}. Train one with stagelm fit, or set run_dir.")
        return self._read()["settings"]

    def _read(self) -> dict[str, Any]:
        record = files.read_object(self._record, {"format": int})
        check_format(record["format"], FORMAT, self._record)
        return files.checked(
            record,
            {"finished": bool, "settings": dict},
            {"reader": int, "path": str, "finished_stages": int},
            self._record,
        )
