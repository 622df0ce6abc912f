"""What a user asks of a training job: recipes, config files, mappings and flags, of which the later win."""

import logging
import os
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from stagelm import migrations
from stagelm.buckets.mirror import shown
from stagelm.buckets.urls import is_url
from stagelm.configs import RENAMED, recipes
from stagelm.errors import StagelmError
from stagelm.jobs.parts import Flag, Parts, as_list
from stagelm.jobs.stored_classes import built_in_module
from stagelm.models import folders
from stagelm.reading import keys
from stagelm.runs import classes
from stagelm.runs import config as configs
from stagelm.runs.config import Config
from stagelm.runs.run import Run
from stagelm.user_code import Guard

log = logging.getLogger(__name__)


# The parser would read these as YAML.
_TEXTS = (*(f"data.{name}" for name in keys.SETTINGS if name != "candidates"), "data.instructions")


class Request:
    """A run's config may be anyone's, so `guard` is told of its folder before anything is imported."""

    def __init__(self, parts: Parts, settings: Mapping[str, Any], guard: Guard, is_measuring: bool) -> None:
        self.layers: list[Config | Flag] = []
        self.asked: Config = {}  # all layers in one, with the text of each flag
        self.given: set[str] = set()  # what the user has set, unlike a recipe or a run's config
        self.recipes: list[str] = []
        self.origin: Run | None = None  # the run whose config is among the parts
        self.stored: Config = {}  # that config, but for what the user has set in its place
        self._guard, self._is_measuring = guard, is_measuring
        self._parts = [part for part in (*as_list(parts), settings or None) if part is not None]
        for part in self._parts:
            if not isinstance(part, str | os.PathLike | Mapping | Flag):
                raise StagelmError(
                    f"The config cannot be a {type(part).__name__}. Name a recipe or a file, and give rows as in "
                    'data={"train": rows}.'
                )
            self._add(part)
        if not self.layers:
            raise StagelmError(f"Give --config with a YAML file, or with a recipe: {', '.join(recipes())}.")

    def _add(self, part: Any) -> None:
        if isinstance(part, Flag):
            name = configs.setting_name(part.name)
            if name in _TEXTS or (name == "optimizer" and part.text in torch.optim.__all__):
                text = (
                    f"{{{part.text}}}" if name.endswith("_key") and str(part.text)[:1] == "#" else part.text
                )  # or a comment
                return self._add({name: None if text == "null" else text})
            is_a_section = str(part.text).endswith((".yaml", ".yml", ".json", "}")) and "." not in name
            self.given.add(f"{name}." if is_a_section else ".".join(name.rstrip("+").split(".")[:2]))
            self.stored.pop(name, None)
            self.asked.pop(name, None)
            self.asked[name] = part.text
            return self.layers.append(part)
        part = Run(part.removesuffix("/config.yaml")) if is_url(part) else part
        path = None if isinstance(part, Mapping) else Path(part).expanduser()
        if path and (run := _run_at(path, part)):
            layer = self._stored(run)
            self.stored = dict(layer)
        elif path and not (path.exists() and not path.is_dir()):
            layer = configs.read_recipe(str(part)) | ({"run_dir": f"runs/{part}"} if part in RENAMED else {})
            self.recipes.append(str(part))
        else:
            layer = migrations.config(configs.read(path) if path else configs.flattened(part))
            self.given |= {name.rstrip("+") for name in layer}
            self.stored = {name: value for name, value in self.stored.items() if name not in layer}
        if layer.get("optimizer") in torch.optim.__all__:  # bitsandbytes has optimizers of the same names
            layer["optimizer"] = f"torch.optim.{layer['optimizer']}"
        self.asked = {name: value for name, value in self.asked.items() if name not in layer} | layer
        return self.layers.append(layer)

    def _stored(self, run: Run) -> Config:
        self.origin, self._guard.settings_are_stored = run, True
        self._guard.watch(run.path)
        config = {name: value for name, value in run.config.items() if name != "config"}  # which would name another
        return config | {"run_dir": str(run)}

    def trusts_code(self) -> bool:
        """Whether the user has said so in a flag. A config that says so may be the run's."""
        flags = [layer for layer in self.layers if isinstance(layer, Flag)]
        return any(
            flag.name.endswith(".trust_remote_code") and str(flag.text).lower() in ("true", "yes") for flag in flags
        )

    def plain_parts(self, store: classes.StoreRows) -> list[Any]:
        """With which another process makes the same request."""
        return [
            classes.plain_config(configs.flattened(part), store) if isinstance(part, Mapping) else shown(part)
            for part in self._parts
        ]

    def arguments(self, store: classes.StoreRows) -> list[str]:
        """For the parser. `store` gives a path to rows that are in memory."""
        layers: list[Config | Flag] = []
        for layer in self.layers:
            if isinstance(layer, dict):
                layer = classes.plain_config(layer, store)
                layer = _without_absent_callbacks(_without_absent_class(layer)) if self._is_measuring else layer
            layers.append(layer)
        return [
            f"--{layer.name}{'' if layer.text is None else f'={layer.text}'}"
            if isinstance(layer, Flag)
            else f"--config={configs.as_yaml(layer)}"
            for layer in layers
            if layer
        ]


def _run_at(path: Path, part: Any) -> Run | None:
    """A run is named by itself, its folder or its config."""
    if path.is_file():
        run = Run(path.parent, must_exist=False)  # its config may be a link
        return run if path.name == run.config_file.name and run.exists() else Run.around(path)
    run = Run(path, must_exist=False)
    return run if isinstance(part, Run) or (run.exists() and part not in recipes()) else None


def _is_absent(name: Any) -> bool:
    try:
        return isinstance(name, str) and "." in name and not pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return True


def _without_absent_class(config: Config) -> Config:
    """A run with a loss of its own can be measured without that code, by the module that it was built on."""
    name, run_dir = config.get("model"), config.get("run_dir")
    if not (isinstance(run_dir, str) and _is_absent(name)):
        return config
    kind = built_in_module(folders.read_record(Run(run_dir, must_exist=False).model).get("module"))
    if kind is None:
        return config
    log.warning(f"{name} is not to be found, so the loss is that of {kind.__name__}")
    known = {f"model.{key}" for key in classes.arguments_for(kind, configs.section(config, "model"))}
    config = {key: value for key, value in config.items() if key in known or not key.startswith("model.")}
    return config | {"model": classes.class_path(kind)}


def _without_absent_callbacks(config: Config) -> Config:
    """Those that a program defined for its fit."""
    listed = config.get("trainer.callbacks")
    if not isinstance(listed, list):
        return config
    paths = [item.get("class_path") if isinstance(item, dict) else item for item in listed]
    kept = [
        item
        for item, path in zip(listed, paths, strict=True)
        if not str(path).startswith("__main__.") or not _is_absent(path)
    ]
    return config | {"trainer.callbacks": kept}
