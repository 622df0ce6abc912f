"""The settings by which a run could write outside its folder, send anything anywhere, or read from a bucket.

Those of a stored run hold only if the user has trained with them in that very folder, or says that they trust it.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stagelm import user_code
from stagelm.buckets import urls
from stagelm.buckets.mirror import shown
from stagelm.runs.config import Config, urls_in

Setting = tuple[str, Any]

CACHE_DIR = "data.cache_dir"
_REACHING = (CACHE_DIR, "model.server_url", "model.slime_args", "trainer.model_registry", "trainer.default_root_dir")
_OBJECTS = ("trainer.callbacks", "trainer.plugins", "trainer.strategy", "trainer.accelerator")
_USUAL = {"trainer.logger": (None, True, False), "trainer.profiler": (None, "simple", "advanced")}
_NAME_NO_PLACE = {"monitor", "mode", "metrics", "interval", "logging_interval", "duration", "timeout", "precision"}
_NAME_NO_PLACE |= {"device", "process_group_backend", "start_method", "annealing_strategy"}
_OURS = ("stagelm.", "lightning.")


def reaching(config: Config) -> Iterator[Setting]:
    """Of a list of objects, each by itself."""
    for name, value in config.items():
        if name in _OBJECTS:
            items = value if isinstance(value, list) else [value]
            yield from ((name, item) for item in items if isinstance(item, dict) and _may_reach(item))
        elif name in _USUAL:
            yield from [] if value in _USUAL[name] else [(name, value)]
        elif value and (name in _REACHING or name.endswith(".dict_kwargs")):
            yield name, value
        elif name != "run_dir":
            yield from ((name, url) for url in urls_in(value, name))


def _may_reach(spec: dict[str, Any]) -> bool:
    """Any text among its arguments may be a path or an address, and a library's class may have one built in."""
    path = str(spec.get("class_path"))
    is_a_librarys = not path.startswith(_OURS) and user_code.is_from_a_library(path)
    return is_a_librarys or _has_text([spec.get("init_args"), spec.get("dict_kwargs")])


def _has_text(value: Any) -> bool:
    if isinstance(value, dict):
        return any(_has_text(item) for key, item in value.items() if key not in _NAME_NO_PLACE)
    return any(map(_has_text, value)) if isinstance(value, list | tuple) else bool(isinstance(value, str) and value)


def links_out(folder: Path) -> Iterator[Setting]:
    """The folders in a run that really lie elsewhere."""
    for link in (path for pattern in ("*", "tensorboard/*") for path in folder.glob(pattern) if path.is_symlink()):
        if link.is_dir() and not link.resolve().is_relative_to(folder.resolve()):
            yield f"the link {link.relative_to(folder)}", str(link.resolve())


def accept(folder: Path, setting: Setting) -> None:
    user_code.accept([str(folder.resolve()), str(setting)])


def is_accepted(folder: Path, setting: Setting) -> bool:
    """The user has named the bucket that the run lies in, so its data may come from there too."""
    name, value = setting
    is_beside_it = name not in _REACHING and urls.is_url(value) and urls.in_the_same_bucket(value, shown(folder))
    return is_beside_it or user_code.is_accepted([str(folder.resolve()), str(setting)])
