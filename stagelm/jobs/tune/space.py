"""The settings that `tune` tries, and the order in which it begins."""

import math
from dataclasses import dataclass
from typing import Any

import optuna

from stagelm.decisions import scripts
from stagelm.jobs.session import Session
from stagelm.runs.config import Config
from stagelm.training.defaults import significant

Params = dict[str, Any]

_LARGER_ENCODERS = {scripts.ENGLISH: "sentence-transformers/all-mpnet-base-v2"}
_LR_RANGE = 8  # times, to either side


@dataclass(frozen=True)
class Space:
    """All are plain values, since the study stores them. `lr` is that of the last stage, on the first base."""

    start: Params  # what the same flags would give `fit`
    recipe_lr: float
    searched: list[str]
    lr_factors: dict[str, float]  # for each base that may be picked
    stage_lrs: list[float]  # as multiples of the last
    decided: Config  # all else that has followed from the data

    @classmethod
    def of(cls, probe: Session) -> "Space":
        """Of a session whose data is set up. Epochs, a batch size and a base that the user has set stay as they are."""
        data, config, stages = probe.data, probe.config, probe.data.stage_files
        assert data.profile
        lrs: list[float] = [stage.lr if "lr" in stage.given else probe.model.lr or stage.lr for stage in stages]
        rule, base = probe.model.suggested(data.profile), str(config.get("model.base"))
        free = [n for n in ("epochs", "batch_size") if f"data.{n}" not in probe.given]
        free = [name for name in free if not any(name in stage.given for stage in stages)]
        factors = {base: 1.0} if rule and base in _LARGER_ENCODERS and "model.base" not in probe.given else {}
        if rule and factors:
            larger = probe.variant({"model.base": _LARGER_ENCODERS[base]}).model.suggested(data.profile)
            factors[_LARGER_ENCODERS[base]] = larger.lr / rule.lr if larger else 1.0
        last = lrs[-1] or (rule.lr if rule else data.defaults.lr or 0)
        start = {"lr": last} | {name: getattr(stages[-1], name) for name in free} | ({"base": base} if factors else {})
        recipe_lr = rule.lr if rule and not stages[1:] else last
        names = probe.complete_config()
        decided = {name: probe.config[name] for name in names}
        return cls(start, recipe_lr, free, factors, [lr / last for lr in lrs[:-1]] + [1.0], decided)

    def first_trials(self) -> list[Params]:
        """The recipe, the user's own rate, and then one change at a time, by what it usually gains."""
        recipe = self.start | {"lr": self.recipe_lr}
        changes: list[Params] = [{}, {"lr": self.start["lr"]}, *({"base": base} for base in self.lr_factors)]
        changes += [{"epochs": 2 * recipe["epochs"]}] if "epochs" in recipe else []
        changes += [{"lr": significant(self.recipe_lr * factor)} for factor in (2, 0.5)]
        trials = [recipe | change for change in changes]
        return [params for i, params in enumerate(trials) if params not in trials[:i]]

    def draw(self, trial: optuna.Trial) -> Params:
        rates = self.start["lr"], self.recipe_lr / _LR_RANGE, self.recipe_lr * _LR_RANGE
        params: Params = {"lr": significant(trial.suggest_float("lr", min(rates), max(rates), log=True))}
        if "epochs" in self.searched:
            epochs = self.start["epochs"]
            params["epochs"] = trial.suggest_int("epochs", 1, max(3 * epochs, 4), log=True)
        if "batch_size" in self.searched:
            size = self.start["batch_size"]
            params["batch_size"] = trial.suggest_categorical("batch_size", [math.ceil(size / 2), size, 2 * size])
        return params | ({"base": trial.suggest_categorical("base", list(self.lr_factors))} if self.lr_factors else {})

    def flags(self, params: Params) -> Config:
        """As `fit` would take them, if it has one stage."""
        lr = significant(params["lr"] * self.lr_factors.get(params.get("base", ""), 1))
        return {"model.base" if name == "base" else f"data.{name}": v for name, v in (params | {"lr": lr}).items()}

    def settings(self, params: Params, config: Config) -> Config:
        settings: Config = self.decided | self.flags(params)
        settings |= {"model.lr": None} if "model.lr" in config else {}
        if any(stage.get("lr") is not None for stage in config["data.stages"] or ()):
            rates = (significant(settings["data.lr"] * factor) for factor in self.stage_lrs)
            stages = [stage | {"lr": lr} for stage, lr in zip(config["data.stages"], rates, strict=True)]
            return settings | {"data.stages": stages, "data.lr": None}
        return settings
