"""The user's own code, named in a setting."""

import pkgutil
from typing import Any

from stagelm.errors import StagelmError


def import_object(path: str, setting: str, choices: str) -> Any:
    """The class or function that `module:name` stands for."""
    if ":" not in path.strip(":") or path.startswith("."):
        raise StagelmError(f"{setting} is {path}; it can be {choices}.")
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise StagelmError(f"{setting} {path} could not be imported: {error}.") from error
    if not callable(found):
        raise StagelmError(f"{setting} {path} is no class or function; it can be {choices}.")
    return found
