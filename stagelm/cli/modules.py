"""The classes that a config or a stored run names, and their arguments."""

import inspect
from typing import Any

from stagelm.lightning_modules import GRPO, BaseModule, Decider, Distiller, Eagle3Draft, LoraLM, PreferenceLM, TinyLM


def built_in_module(kind: str | None) -> type[BaseModule] | None:
    """Ours of that kind. A subclass stores the kind of its parent, which can open what it trained."""
    return {own.kind: own for own in (TinyLM, LoraLM, Decider, GRPO, Distiller, Eagle3Draft, PreferenceLM)}.get(
        kind or ""
    )


def arguments_for(kind: type, given: dict[str, Any]) -> dict[str, Any]:
    """Without those that a subclass added."""
    known = argument_names(kind)
    return {name: value for name, value in given.items() if name in known}


def argument_names(kind: object) -> list[str]:
    """With those of its parents, if it passes keywords on."""
    names = []
    for own in inspect.getmro(kind) if inspect.isclass(kind) else ():
        parameters = inspect.signature(own).parameters.values()
        names += [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return names
