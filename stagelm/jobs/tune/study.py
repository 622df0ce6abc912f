"""Optuna's study in a run's folder, which any number of processes may share, and any may leave at any moment."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import optuna
from filelock import FileLock, Timeout
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState
from torch.utils.tensorboard import SummaryWriter

from stagelm import files
from stagelm.errors import StagelmError
from stagelm.jobs.tune.space import Params, Space
from stagelm.plan import derive_seed, global_seed
from stagelm.runs.run import Run

_STATES = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "stopped"}
_BEHIND = 1.3  # times the best trial's loss


class Study:
    def __init__(self, run: Run) -> None:
        self._run, self._lock = run, FileLock(run.path / ".study.lock")
        self._held: dict[int, Any] = {}
        optuna.logging.set_verbosity(logging.ERROR)
        # The system frees this lock when its process dies. Optuna's own would keep a resumed study waiting.
        journal = JournalFileBackend(str(run.study_file), FileLock(run.path / ".journal.lock"))  # type: ignore[arg-type]
        try:
            self._study = optuna.create_study(storage=JournalStorage(journal), study_name="tune", load_if_exists=True)
        except (ValueError, LookupError, TypeError) as error:
            raise StagelmError(f"{run.study_file} is damaged. Set another --run_dir, or remove this one.") from error

    @property
    def plan(self) -> dict[str, Any]:
        """What the first process found out. Empty until then."""
        return self._study.user_attrs.get("plan", {})

    @property
    def space(self) -> Space:
        return Space(**self.plan["space"])

    def begin(self, space: Space, **plan: Any) -> None:
        with self._lock:
            if not self.plan:
                for params in space.first_trials():
                    self._study.enqueue_trial(params, skip_if_exists=True)
                self._study.set_user_attr("plan", plan | {"space": asdict(space)})

    @property
    def ended(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=tuple(_STATES))

    @property
    def best(self) -> FrozenTrial | None:
        complete = (trial for trial in self.ended if trial.state == TrialState.COMPLETE)
        return min(complete, key=lambda trial: trial.values[0], default=None)

    def seconds_spent(self) -> float:
        """Trials that ran side by side count once."""
        spent, reached = 0.0, 0.0
        for start, end in sorted(trial.user_attrs["span"] for trial in self.ended):
            spent, reached = spent + max(end - max(start, reached), 0), max(reached, end)
        return spent

    def ask(self) -> tuple[optuna.Trial, Params]:
        """First, any trial whose process has died. It goes on from its checkpoint."""
        with self._lock:
            for frozen in self._study.get_trials(states=(TrialState.RUNNING,)):
                if self._take(frozen.number):
                    trial = optuna.Trial(self._study, frozen._trial_id)
                    return trial, frozen.user_attrs.get("params") or self.space.draw(trial)
            seed = derive_seed(global_seed(), "tune", len(self._study.trials)) % 2**32
            self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=3, seed=seed, constant_liar=True)
            trial = self._study.ask()
            self._take(trial.number)
            return trial, self.space.draw(trial)

    def _take(self, number: int) -> bool:
        try:
            self._run.trials.mkdir(exist_ok=True)
            self._held[number] = FileLock(self._run.trials / f".{number}.lock", timeout=0).acquire().lock
        except Timeout:
            return False
        return True

    def release(self) -> None:
        while self._held:
            self._held.popitem()[1].release()

    def is_behind(self, trial: optuna.Trial, params: Params, quarter: int, loss: float) -> bool:
        """By its training loss in a quarter of the first epoch, in which each row is still new."""
        trial.report(loss, quarter)
        best = self.best
        if best is None or quarter < 2 or quarter not in best.intermediate_values:
            return False
        same = {name for name, value in best.user_attrs["params"].items() if params[name] == value}
        is_comparable = ("base" in same or "base" not in params) and not same >= params.keys() - {"epochs"}
        return is_comparable and loss > _BEHIND * best.intermediate_values[quarter]

    def tell(self, trial: optuna.Trial, value: float | None, span: tuple[float, float], **outcome: Any) -> None:
        """Without a value it was stopped. Only the best trial keeps its folder."""
        with self._lock:
            trial.set_user_attr("span", span)
            trial.set_user_attr("outcome", outcome)
            self._show(trial, outcome)
            self._study.tell(trial, value, TrialState.PRUNED if value is None else TrialState.COMPLETE)
            self.release()
            best = self.best
            for other in self.ended:
                if best is None or other.number != best.number:
                    files.remove(self.run_of(other.number).path)
            files.write_json(self._run.trials_file, self.records())

    def retry(self, params: Params) -> None:
        """Ahead of those that wait."""
        running = optuna.trial.create_trial(state=TrialState.RUNNING, system_attrs={"fixed_params": params})
        with self._lock:
            self._study.add_trial(running)

    def run_of(self, number: int) -> Run:
        return Run(self._run.trials / str(number), must_exist=False)

    def _show(self, trial: optuna.Trial, outcome: dict[str, Any]) -> None:
        """Its curves, and its row in HParams."""
        curves, folder = self.run_of(trial.number).tensorboard, self._run.tensorboard / f"trials/{trial.number}"
        if curves.exists():
            shutil.copytree(curves, folder, dirs_exist_ok=True)
        results = {"valid_loss": outcome.get("valid_loss"), "score": outcome.get("score")}
        metrics = {f"tune/{name}": float("nan") if value is None else value for name, value in results.items()}
        with SummaryWriter(str(folder)) as writer:
            writer.add_hparams(self.space.flags(trial.user_attrs["params"]), metrics, run_name=".")

    def records(self) -> list[dict[str, Any]]:
        """As `trials.json` has them."""
        best, space = self.best, self.space
        return [
            {"number": trial.number, "state": _STATES[trial.state], "is_best": trial == best}
            | {"settings": space.flags(trial.user_attrs["params"]), "seconds": round(seconds_of(trial), 1)}
            | trial.user_attrs["outcome"]
            for trial in self.ended
        ]

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Once the trials of all other processes have ended."""
        for trial in self._study.get_trials(states=(TrialState.RUNNING,)):
            if self._run.trials.exists():
                with FileLock(self._run.trials / f".{trial.number}.lock"):
                    pass
        with self._lock:
            yield

    @property
    def is_over(self) -> bool:
        return self._study.user_attrs.get("is_over", False)

    def close(self) -> None:
        self._study.set_user_attr("is_over", True)


def seconds_of(trial: FrozenTrial) -> float:
    start, end = trial.user_attrs["span"]
    return end - start
