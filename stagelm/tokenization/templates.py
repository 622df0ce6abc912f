"""The built-in chat templates. They differ only in their markers, and all show tools, calls and reasoning."""

import json
from importlib import resources
from pathlib import Path

from stagelm.errors import StagelmError

ROLES = ("system", "user", "assistant", "tool")
ROLE_MARKERS = tuple(f"<|{role}|>" for role in ROLES)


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
