"""`tune`: ordinary fits with other settings, for as long as the budget lasts. The best becomes the run."""

import logging
import math
import time
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any

from stagelm import files, ranks
from stagelm.buckets.mirror import PATIENCE_SECONDS
from stagelm.errors import StagelmError, counted, printable
from stagelm.evaluation.results import formatted
from stagelm.jobs import fit, measure
from stagelm.jobs.boundary import quiet
from stagelm.jobs.budget import as_seconds, clock
from stagelm.jobs.estimate import estimate_of
from stagelm.jobs.parts import Parts
from stagelm.jobs.session import Session, run_job
from stagelm.jobs.tune.space import Params, Space
from stagelm.jobs.tune.study import Study, seconds_of
from stagelm.jobs.tune.trials import StoppedError, Trials, Watch, outcome_of
from stagelm.runs import config as configs
from stagelm.runs.run import Run
from stagelm.runs.settings import settings_of
from stagelm.training.steps import NotFiniteError

log = logging.getLogger(__name__)

_MOST_TRIALS = 100
_SHARE_FOR_TRIALS = 0.2  # of the rows, where `fit` would hold none out
_LIMITS = ("trainer.max_steps", "trainer.max_epochs", "trainer.max_time", "trainer.fast_dev_run", "ckpt_path")


def tune(
    config: Parts = None, *, budget: str | float | timedelta = "10m", trust_remote_code: bool = False, **settings: Any
) -> Run:
    """Train the best model that can be found in some time, or resume that search. The other arguments are `fit`'s.

    It searches the learning rate; and the epochs, the batch size and a classifier's base, unless those are given.

    Args:
        budget: Such as 90s, 10m or 1h30m; or a number of seconds.
    """
    seconds = as_seconds(budget)
    return run_job("tune", partial(_tune, time.time(), seconds), config, trust_remote_code, settings, budget=seconds)


def _tune(began: float, budget: float, session: Session) -> Run:
    run = session.run
    for name in (name for name in _LIMITS if session.config[name] not in (None, False, -1)):
        raise StagelmError(f"tune trains whole runs, and its --budget limits the time. Leave {name} out.")
    if ranks.on_first(lambda: run.has_work() and not run.study_file.exists()):
        raise StagelmError(f"{run} holds a run of fit. Nothing was changed. Set another --run_dir.")
    with ExitStack() as undo:
        ranks.on_first(lambda: undo.enter_context(run.uploading()))
        search = _Search(session, undo)
        search.open(began, budget)
        while search.try_one():
            pass
        search.finish()
    fit.say_how_to_use(session)
    return run


class _Search:
    """All ranks go through it together. Rank 0 alone has the study."""

    def __init__(self, session: Session, undo: ExitStack) -> None:
        self._session, self._undo, self._trials = session, undo, Trials(session)
        self._study: Study

    def open(self, began: float, budget: float) -> None:
        session, run = self._session, self._session.run
        key = ranks.on_first(self._key)
        plan = ranks.on_first(lambda: Study(run).plan if run.study_file.exists() else {})
        plan = plan or self._make_plan(began, budget) | {"key": key}

        def join() -> tuple[dict[str, Any], float]:
            run.claim()
            self._study = Study(run)
            self._undo.callback(self._study.release)
            self._study.begin(Space(**plan["space"]), **{name: plan[name] for name in plan if name != "space"})
            return self._study.plan, began + budget - self._study.seconds_spent()

        self._plan, self._end = ranks.on_first(join)
        self._space = Space(**self._plan["space"])
        if self._plan["key"] != key:
            raise StagelmError(
                f"{run} holds a search with other settings or data. Nothing was changed. Set another --run_dir, or "
                "give the command that began it."
            )
        if session.trainer.is_global_zero and self._study.ended and not run.finished:
            log.info(f"Resuming the search, after {counted(len(self._study.ended), 'trial')}")

    def _key(self) -> str:
        """Of what the user has chosen. The rest is in the plan."""
        session = self._session
        settings = settings_of(configs.absolute(session.config), session.data, session.given, session.request.recipes)
        given = {name: settings.values[name] for name in settings.given}
        contents = [[stage["train"], stage["valid"]] for stage in settings.stages]
        return files.digest([given, contents, settings.recipes, session.config["model"]])

    def _make_plan(self, began: float, budget: float) -> dict[str, Any]:
        log.info("Timing a few steps")
        probe = self._session.variant({})
        with quiet():
            estimate = ranks.gather(estimate_of(probe, most_seconds=max(budget / 100, 1)))[0]
        needed = ranks.gather(time.time() - began + estimate.seconds)[0]
        if needed > budget:
            enough = f"{math.ceil(1.2 * needed / 60)}m"
            raise StagelmError(
                f"The budget of {clock(budget)} is too small: one run with these settings takes about "
                f"{clock(needed)}. Give --budget {enough} or more; a further trial takes {clock(estimate.seconds)}."
            )
        parts, space = estimate.parts, Space.of(probe)
        has_validation = probe.data.has_validation or bool(parts.get("calibrating"))
        log.info(f"One run takes about {clock(estimate.seconds)}, of a budget of {clock(budget)}")
        beside = sum(parts[name] for name in ("validating", "saving", "testing")) + parts["scoring"] / 2
        return {
            "space": vars(space),
            "seconds": estimate.seconds,
            "test_seconds": parts["testing"],
            "overhead": beside / max(parts["training"], 1e-3),
            "trains_again": not has_validation,
        }

    # Trials

    def _next(self) -> tuple[int, Params, float] | None:
        """A trial's number, settings and deadline."""
        study, plan, best = self._study, self._plan, self._study.best
        usual = seconds_of(best) if best else plan["seconds"]
        left = self._end - time.time() - plan["test_seconds"] - (1.25 * usual if plan["trains_again"] else 0)
        is_first = not (study.ended or plan["trains_again"])
        if study.is_over or len(study.ended) >= _MOST_TRIALS or not (is_first or left > 0.8 * usual):
            return None
        self._trial, params = study.ask()
        if plan["trains_again"]:  # this trial may be the one
            left = min(left, (self._end - time.time() - plan["test_seconds"]) / 2.25)
        if best and "params" not in self._trial.user_attrs and "epochs" in params:
            known = best.user_attrs["params"]
            if known.get("base") == params.get("base"):
                params["epochs"] = min(params["epochs"], max(int(left / usual * known["epochs"]), 1))
        self._trial.set_user_attr("params", params)
        is_needed = self._trial.number == 0 and not plan["trains_again"]
        return self._trial.number, params, math.inf if is_needed else time.time() + left

    def try_one(self) -> bool:
        """Whether there was time for it."""
        asked = ranks.on_first(self._next)
        if asked is None:
            return False
        number, params, deadline = asked
        flags = ", ".join(f"{name} {value}" for name, value in self._space.flags(params).items())
        log.info(printable(f"Trial {number}: {flags}   ({clock(self._end - time.time())} left)"))
        settings = self._space.settings(params, self._session.config)
        settings |= {"run_dir": str(self._session.run.trials / str(number)), "data.test": None}
        settings |= {"data.holdout": _SHARE_FOR_TRIALS} if self._plan["trains_again"] else {}
        watch = Watch(
            deadline, self._plan["overhead"], lambda *report: self._study.is_behind(self._trial, params, *report)
        )
        began, value, fitting = time.time(), None, 0
        try:
            if ranks.on_first(lambda: any(trial.user_attrs["params"] == params for trial in self._study.ended)):
                raise StoppedError("it was tried before")
            run = self._trials.train(settings, watch)
            value, outcome = ranks.on_first(partial(outcome_of, run))
        except StoppedError as stop:
            outcome, fitting = {"reason": str(stop)}, stop.epochs_that_fit
        except NotFiniteError:
            outcome = {"reason": "its loss was not finite"}
        ranks.on_first(lambda: self._tell(value, (began, time.time()), outcome, params, fitting))
        return True

    def _tell(self, value: float | None, span: Any, outcome: dict[str, Any], params: Params, fitting: int) -> None:
        study = self._study
        study.tell(self._trial, value, span, **outcome)
        self._session.run.upload()
        best = study.best
        if value is None:
            log.info(f"  stopped, since {outcome['reason']}")
        else:
            score = (
                f"{outcome['metric']} {formatted(outcome['metric'], outcome['score'])}, " if "score" in outcome else ""
            )
            place = "the best so far" if best and best.number == self._trial.number else "not the best"
            log.info(f"  {score}validation loss {outcome['valid_loss']:.4f}: {place}")
        is_new_base = best is not None and best.user_attrs["params"].get("base") != params.get("base")
        if is_new_base and 0 < fitting < params.get("epochs", 0):
            study.retry(params | {"epochs": fitting})

    # The result

    def finish(self) -> None:
        session, run = self._session, self._session.run

        def choose() -> tuple[int, Params] | None:
            self._undo.enter_context(self._study.alone())
            self._study.close()
            best = self._study.best
            files.write_json(run.trials_file, self._study.records())
            return (best.number, best.user_attrs["params"]) if best else None

        best = ranks.on_first(choose)
        if ranks.on_first(lambda: run.finished):
            log.info(f"The search in {run} has finished. To search again, set another --run_dir.")
            return
        del self._trials
        params = best[1] if best else self._space.start
        flags = " ".join(f"--{name} {value}" for name, value in self._space.flags(params).items())
        log.info(printable(f"The best is trial {best[0]}: {flags}" if best else "No trial was completed"))
        final = session.variant(self._space.settings(params, session.config))
        if best and not self._plan["trains_again"]:
            ranks.on_first(lambda: self._adopt(best[0], final))
            if session.config["data.test"]:
                final.run = Run(str(run))  # from a bucket, the other nodes get it only now
                run.test_scores = measure.scores_of(final, "test")
        else:
            log.info("Training on all rows")
            fit.train(final)
            run.test_scores = final.run.test_scores
        ranks.on_first(lambda: files.remove(run.trials))

    def _adopt(self, number: int, final: Session) -> None:
        with final.run.locked():
            final.run.adopt(self._study.run_of(number), configs.absolute(final.config))
            final.run.upload(PATIENCE_SECONDS)
