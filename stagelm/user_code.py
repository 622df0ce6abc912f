"""Code that is named in a setting: the user's own, or what came with someone's run.

A name can lead into a run's folder in many ways: as a class path, a reward, an adapter, or a module that some library
tries for. So the guard does not look at names. It looks at each file that Python is about to import.
"""

import os
import pkgutil
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from stagelm import files
from stagelm.errors import StagelmError, UntrustedCodeError, printable

_PACKAGE = Path(__file__).resolve().parent


def import_object(path: str, setting: str, choices: str) -> Any:
    """The class or function that `module:name` stands for."""
    if ":" not in path.strip(":") or path.startswith("."):
        raise StagelmError(f"{setting} is {printable(path, 200)}; it can be {choices}.")
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise StagelmError(printable(f"{setting} {path} could not be imported: {error}.", 400)) from error
    if not callable(found):
        raise StagelmError(f"{setting} {path} is no class or function; it can be {choices}.")
    return found


def is_installed(file: Path) -> bool:
    libraries = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
    ours = [_PACKAGE, *(link.resolve() for link in _PACKAGE.iterdir() if link.is_symlink())]
    return any(file.resolve().is_relative_to(folder) for folder in (*libraries, *ours))


def is_from_a_library(class_path: str) -> bool:
    """Of a class that has been imported."""
    file = getattr(sys.modules.get(class_path.rpartition(".")[0]), "__file__", None)
    return bool(file and is_installed(Path(file)))


def accept(code: Any) -> None:
    """Remember that the user has agreed to run what this JSON value stands for."""
    with suppress(OSError, StagelmError):  # then they are asked again
        files.make_private(_receipt(code).parent)
        _receipt(code).touch(0o600)


def is_accepted(code: Any) -> bool:
    return os.path.exists(_receipt(code))  # noqa: PTH110 - the cache may be closed to us


def _receipt(code: Any) -> Path:
    return files.default_cache_dir() / "accepted-code" / files.digest(code)


def identity(file: Path) -> list[str]:
    return [str(file.resolve()), files.sha256(file)]


def accept_imported(folder: Path) -> None:
    """For a run that is trained in the very folder where the user keeps code."""
    accept(str(folder.resolve()))
    origins = [getattr(vars(module).get("__spec__"), "origin", None) for module in _modules()]
    inside = f"{folder.resolve()}{os.sep}"
    for file in (Path(origin) for origin in origins if isinstance(origin, str) and origin.startswith(inside)):
        if file.is_file() and not is_installed(file):
            accept(identity(file))


def _modules() -> list[Any]:
    return [module for module in list(sys.modules.values()) if hasattr(module, "__dict__")]


class Guard(MetaPathFinder):
    """Stands in Python's way of importing, and finds nothing itself."""

    def __init__(self) -> None:
        self.trusts_all = False  # the user has said so to the command
        self.settings_are_stored = False  # they are a run's, so a `trust_remote_code` among them is not the user's word
        self.refusal: UntrustedCodeError | None = None
        self._folders: dict[Path, bool] = {}  # with whether each is trusted

    def is_granted(self, trust_remote_code: bool) -> bool:
        return self.trusts_all or (trust_remote_code and not self.settings_are_stored)

    def watch(self, folder: Path, trust_remote_code: bool = False) -> None:
        """With the run that it is a part of."""
        folder = folder.resolve()
        run = next((above for above in folder.parents[:2] if _is_inside_a_run(folder, above)), folder)
        self._folders[run] = self._folders.get(run, False) or self.is_granted(trust_remote_code)

    def watch_working_directory(self) -> None:
        """If it lies in a run that the user has not trained there. Libraries try for many modules that they lack."""
        here = Path.cwd()
        for folder in (here, *here.parents[:2]):
            is_a_run = any(os.path.isfile(folder / name) for name in ("run.json", files.RECORD))  # noqa: PTH113
            if is_a_run and not is_accepted(str(folder)):
                self.watch(folder)
                os.environ["PYTHONSAFEPATH"] = "1"  # for any Python that a library starts

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        spec = PathFinder.find_spec(name, path) if self._folders else None
        if spec is None or spec.origin is None or not spec.has_location:
            return
        file = Path(spec.origin)
        steps = {file.resolve(), *(above.resolve() for above in file.absolute().parents)}  # a link may lead in, or out
        around = [folder for folder in self._folders if any(step.is_relative_to(folder) for step in steps)]
        if not around or is_installed(file):
            return
        code = identity(next(p for p in (file, *file.parents) if p.is_file()))  # it may lie in an archive
        if self.trusts_all or all(self._folders[folder] for folder in around):
            accept(code)
        elif not is_accepted(code):
            self.refusal = UntrustedCodeError(printable(f"Opening {around[0]} would run code that lies in it: {file}."))
            raise self.refusal


def _is_inside_a_run(folder: Path, above: Path) -> bool:
    return folder.relative_to(above).parts[0] in ("model", "checkpoints") and any(
        (above / name).is_file() for name in ("run.json", "history.json")
    )


@contextmanager
def guarded() -> Iterator[Guard]:
    """Within another such block, it is that one's guard. The command has one from its start to its end."""
    outer = next((finder for finder in sys.meta_path if isinstance(finder, Guard)), None)
    guard = outer or Guard()
    if outer is None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), guard)
    try:
        yield guard
    except Exception:
        if guard.refusal:  # whoever asked for the import may have made something else of it
            raise guard.refusal from None
        raise
    finally:
        if outer is None:
            sys.meta_path.remove(guard)


@contextmanager
def opening(folder: Path | None, trust_remote_code: bool) -> Iterator[Guard]:
    """Meanwhile, no code in `folder` is imported unless the user trusts it, or has accepted that very file before."""
    with guarded() as guard:
        if folder:
            guard.watch(folder, trust_remote_code)
        yield guard


@contextmanager
def opening_checkpoint(path: object, trust_remote_code: bool) -> Iterator[None]:
    """Its hyperparameters may set `trust_remote_code`, which is not the user's word."""
    with opening(Path(path).parent if isinstance(path, str | Path) else None, trust_remote_code) as guard:
        were_stored = guard.settings_are_stored
        guard.settings_are_stored = were_stored or not trust_remote_code
        try:
            yield
        finally:
            guard.settings_are_stored = were_stored
