"""The user's own code, named in a setting."""

from importlib import import_module
from typing import Any

from stagelm.errors import StagelmError


def import_object(path: str, setting: str, choices: str) -> Any:
    """The class or function that `module:name` stands for."""
    module, _, attribute = path.partition(":")
    if not module or not attribute or module.startswith("."):
        raise StagelmError(f"{setting} is {path}; it can be {choices}.")
    try:
        found = getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise StagelmError(f"{setting} {path} could not be imported: {error}.") from error
    if not callable(found):
        raise StagelmError(f"{setting} {path} is no class or function; it can be {choices}.")
    return found
