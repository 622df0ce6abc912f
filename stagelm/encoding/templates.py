"""Chat templates: the built-in ones, and a run's arguments for any.

The built-in ones differ only in their markers, and all show tools, calls and reasoning.
"""

import json
import re
from collections.abc import Collection, Mapping
from datetime import date, datetime
from importlib import resources
from pathlib import Path
from typing import Any

from stagelm.errors import StagelmError, did_you_mean, printable
from stagelm.reading.conversation import GIVEN_TO_TEMPLATES

ROLES = ("system", "user", "assistant", "tool")
ROLE_MARKERS = tuple(f"<|{role}|>" for role in ROLES)

_TODAY = "strftime_now"  # the function that Transformers gives templates
_ASKS_FOR_TODAY = re.compile(rf"""{_TODAY}\(\s*(["'])(.*?)\1\s*\)""")


def _template(opens: list[str], start: str, close: str, end: str) -> str:
    """`start`, `close` and `end` are Jinja expressions: before all, after a message, and after an answer."""
    settings = {"opens": json.dumps(dict(zip(ROLES, opens, strict=True))), "start": start, "close": close, "end": end}
    header = "".join(f"{{%- set {name} = {value} -%}}\n" for name, value in settings.items())
    return header + resources.files(__package__).joinpath("turns.jinja").read_text(encoding="utf-8")


TEMPLATES = {
    "markers": _template(list(ROLE_MARKERS), "bos_token", "''", "eos_token"),
    "plain": _template([f"### {role.title()}:\n" for role in ROLES], "bos_token or ''", r"'\n\n'", "eos_token"),
    "chatml": _template([f"<|im_start|>{role}\n" for role in ROLES], "''", r"'<|im_end|>\n'", r"'<|im_end|>\n'"),
}


def resolve_template(template: str) -> str:
    """The text of a template given by built-in name, as a file, or as Jinja itself."""
    if template in TEMPLATES:
        return TEMPLATES[template]
    if "{%" in template or "{{" in template:
        return template
    if not Path(template).is_file():
        raise StagelmError(f"chat_template {template} is no file, and none of: {', '.join(TEMPLATES)}.")
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise StagelmError(f"chat_template {template} is not UTF-8 text.") from error


def source_of(template: Any) -> str:
    """All the text of a tokenizer's template, or of its several."""
    return "\n".join(template.values()) if isinstance(template, dict) else template or ""


def variables_of(source: str) -> set[str]:
    """With some words that are none."""
    return {word for code in re.findall(r"\{[{%].*?[%}]\}", source, re.DOTALL) for word in re.findall(r"\w+", code)}


def with_defaults(template: Any, kwargs: Mapping[str, Any], markers: Collection[str]) -> Any:
    """The arguments go into the template's own text. Whatever renders it then does so as training did."""
    known = variables_of(source_of(template)) - GIVEN_TO_TEMPLATES
    for name, value in kwargs.items():
        if name not in known:
            hint = did_you_mean(str(name), known)
            raise StagelmError(f"chat_template_kwargs: the chat template takes no {printable(str(name), 60)}.{hint}")
        marker = next((marker for marker in markers if marker in _literal(value)), None)
        if marker:
            raise StagelmError(f"chat_template_kwargs: {name} holds the special token {marker}, which is no text.")
    if isinstance(template, dict):
        return {name: _with_defaults(text, kwargs) for name, text in template.items()}
    return _with_defaults(template, kwargs)


def _with_defaults(template: str, kwargs: Mapping[str, Any]) -> str:
    lines = ""
    for name, value in kwargs.items():
        if name == _TODAY:
            template = _on_a_fixed_day(template, value)
            value = str(value)
        lines += f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}\n"
    return template if template.startswith(lines) else lines + template


def _on_a_fixed_day(template: str, day: Any) -> str:
    try:
        moment = datetime.fromisoformat(str(day))
    except ValueError as error:
        raise StagelmError(f"chat_template_kwargs: {_TODAY} is a date such as 2025-03-01, but is {day}.") from error
    return _ASKS_FOR_TODAY.sub(lambda call: _literal(moment.strftime(call[2])), template)


def _literal(value: Any) -> str:
    """In Jinja, which reads JSON but for its null."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(str(key))}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(str(value) if isinstance(value, date) else value, ensure_ascii=False)
