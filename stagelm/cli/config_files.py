"""Config files and recipes. A path in a file is relative to that file; in a flag or a recipe, to where we are."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import get_loader

from stagelm.cli.arguments import TRUST
from stagelm.cli.modules import arguments_for, built_in_module
from stagelm.cli.run_folder import RunFolder
from stagelm.errors import StagelmError
from stagelm.models import folders
from stagelm.reading.finding import HUB
from stagelm.tokenization.templates import TEMPLATES
from stagelm.tokenization.training import KINDS
from stagelm.user_code import Guard

log = logging.getLogger(__name__)

_PATHS = ("run_dir", "ckpt_path", "train", "valid", "test", "cache_dir", "draft_template", "draft_config")
_PATHS_OR_NAMES = ("tokenizer", "chat_template", "base", "teacher")
_TEXT_FLAG = re.compile(r"--data\.(?:init_args\.)?(prompt_template|answer_template|instructions)(?:=(.*))?", re.DOTALL)
_TRUSTING = re.compile(rf"({TRUST}|--model\.(init_args\.)?trust_remote_code[= ](?i:true|yes))( |$)")
_MEASURING = ("test", "validate")
_SECTIONS = ("model", "data", "trainer")


def recipes() -> dict[str, Path]:
    folder = Path(str(resources.files("stagelm.configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


@dataclass(frozen=True)
class CommandLine:
    command: str
    flags: list[str]  # with the text of each config in place of its name
    configs: list[str]  # those names
    run: Path | None  # the run whose own config.yaml is among them
    trusts_code: bool

    def sets(self, pattern: str) -> bool:
        """Whether a flag, or a config that is not a run's own, may give a setting such as `model.base`."""
        flagged = (flag[2:].partition("=")[0].replace(".init_args", "") for flag in self.flags if flag[:2] == "--")
        return self.flags.count("--config") != 1 or not self.run or any(re.fullmatch(pattern, f) for f in flagged)


def read_command_line(argv: list[str], guard: Guard) -> CommandLine:
    """A run's own config may be anyone's, so `guard` is told of its folder before anything is imported."""
    command, *flags = [
        part
        for flag in argv
        for part in (flag.split("=", 1) if flag.startswith(("--config=", "--run_dir=")) else [flag])
    ]
    guard.trusts_all = any(_TRUSTING.match(" ".join(flags[i : i + 2])) for i in range(len(flags)))
    flags, run = [flag for flag in flags if flag != TRUST], None
    if flags[-1:] in (["--model.help"], ["--data.help"]):  # alone, they would describe the base classes
        flags.append("TinyLM" if flags[-1] == "--model.help" else "SupervisedData")
    elif command in _MEASURING and not any(flag in ("--config", "-c", "-h") or flag.endswith("help") for flag in flags):
        flags = _with_own_config(command, flags)
        run = Path(flags[1]).parent
    places = [i + 1 for i, flag in enumerate(flags[:-1]) if flag in ("--config", "-c")]
    if not flags:
        raise StagelmError(f"Give --config with a YAML file, or with a recipe: {', '.join(recipes())}.")
    names = [flags[i] for i in places]
    for i in (i for i in places if not flags[i].lstrip().startswith("{")):
        config, path = _load(flags[i]), Path(flags[i]).expanduser()
        if path.parent == run or RunFolder(path.parent).owns(path):
            run, guard.settings_are_stored = path.parent, True
            guard.watch(run)
            config = _map_paths(config, RunFolder(run).moved_along, Path())
        if command in _MEASURING:
            _replace_absent_class(config)
        if isinstance(config.get("optimizer"), dict) and "class_path" in config["optimizer"]:
            config["optimizer"]["class_path"] = _pytorchs(config["optimizer"]["class_path"])
        flags[i] = yaml.safe_dump(config, sort_keys=False)
    return CommandLine(command, list(_with_text_kept(flags)), names, run, guard.trusts_all)


def of_run(run: Path) -> dict[str, Any]:
    """Its config as plain values, with paths that hold here and now."""
    return _map_paths(_load(str(run / "config.yaml")), RunFolder(run).moved_along, Path())


def _with_text_kept(flags: list[str]) -> Iterator[str]:
    """The parser reads a flag's value as YAML, and so "Q: {question}" as a mapping. In a config, text stays text."""
    rest = iter(flags)
    for flag in rest:
        found = _TEXT_FLAG.fullmatch(flag)
        value = found and (next(rest, None) if found[2] is None else found[2])
        if found and value is not None:
            settings = {found[1]: None if value == "null" else value}
            yield from ("--config", yaml.safe_dump({"data": {"init_args": settings}}))
        elif flag.partition("=")[0] in ("--optimizer", "--optimizer.class_path"):
            name, _, value = flag.partition("=")
            yield from filter(None, [name, _pytorchs(value or next(rest, None))])
        else:
            yield flag


def _pytorchs(optimizer: Any) -> Any:
    """A bare name would be ambiguous once bitsandbytes is imported, which has optimizers of the same names."""
    return f"torch.optim.{optimizer}" if optimizer in torch.optim.__all__ else optimizer


def _with_own_config(command: str, flags: list[str]) -> list[str]:
    """`test RUN` and `test --run_dir RUN`: a run knows its config."""
    flags = ["--run_dir", *flags] if flags and not flags[0].startswith("-") else flags
    if "--run_dir" not in flags[:-1]:
        raise StagelmError(f"Name the run first, as in: stagelm {command} RUN [flags]. Or give its --config.")
    run = Path(flags[flags.index("--run_dir") + 1])
    if not (run / "config.yaml").is_file():
        raise StagelmError(f"{run} is not a run folder: it has no config.yaml.")
    return ["--config", str(run / "config.yaml"), *flags]


def _replace_absent_class(config: dict[str, Any]) -> None:
    """A run with a loss of its own can be measured without that code, by the module that it was built on."""
    model, run = config.get("model"), config.get("run_dir")
    package, _, name = str(model.get("class_path") if isinstance(model, dict) else "").partition(".")
    if not (model and package.isidentifier() and name and isinstance(run, str)) or find_spec(package):
        return
    kind = built_in_module(folders.read_record(Path(run, "model")).get("module"))
    if kind and isinstance(model.get("init_args", {}), dict):
        log.warning(f"{package}.{name} is not to be found, so the loss is that of {kind.__name__}")
        config["model"] = {"class_path": kind.__name__, "init_args": arguments_for(kind, model.get("init_args", {}))}


def _load(name: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        config = _read(path)
        for section in _SECTIONS:  # as in LightningCLI, a section may be a file of its own
            part = config.get(section)
            if isinstance(part, str) and (path.parent / part).is_file():
                config[section] = _rebased(_read(path.parent / part), Path(part).parent, path.parent)
        return _rebased(config, path.parent)
    if name in recipes():
        return _read(recipes()[name])
    raise StagelmError(f"--config {name} is no file, and none of the recipes: {', '.join(recipes())}.")


def _read(path: Path) -> dict[str, Any]:
    try:
        config = get_loader("yaml")(path.read_text(encoding="utf-8-sig"))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise StagelmError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise StagelmError(f"{path} is no config: it should hold keys such as run_dir, model and data.")
    return config


def _rebased(config: dict[str, Any], base: Path, within: Path = Path()) -> dict[str, Any]:
    return _map_paths(config, lambda path: _under(base, path, within), within / base)


def _under(base: Path, path: str, within: Path = Path()) -> str:
    """If `path` is a glob, the folder's own name must not become part of the pattern."""
    is_glob = glob.has_magic(path) and not (within / base / path).exists()
    return str(Path(glob.escape(str(base)) if is_glob else base) / Path(path).expanduser())


def for_run_folder(config: dict[str, Any]) -> str:
    """The text of `RUN/config.yaml`: it works from any folder, and follows the run when that is moved."""
    config = _map_paths(config, lambda path: os.path.normpath(_under(Path.cwd(), path)), Path())
    return yaml.safe_dump(config | {"run_dir": ".", "ckpt_path": None}, sort_keys=False, allow_unicode=True)


def _map_paths(value: Any, change: Callable[[str], str], base: Path, key: str = "") -> Any:
    """Change every path. A value that may also be a name counts as a path only if it exists under `base`."""
    if isinstance(value, dict) and key not in (
        "trainer",
        "options",
        "rewards",
        "media_options",
        "chat_template_kwargs",
    ):
        return {name: _map_paths(item, change, base, str(name).rpartition(".")[2]) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_paths(item, change, base, key) for item in value]
    if not isinstance(value, str) or value.startswith(HUB):
        return value
    is_name = value in KINDS or value in TEMPLATES
    exists = os.path.exists(base / os.path.expanduser(value))  # noqa: PTH110, PTH111 - these take any text
    exists = exists or Path(value).is_absolute()
    return change(value) if key in _PATHS or (key in _PATHS_OR_NAMES and not is_name and exists) else value
