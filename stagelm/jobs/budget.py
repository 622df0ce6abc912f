"""A limit of time, as users write it and read it."""

import re
from datetime import timedelta

from tqdm import tqdm

from stagelm.errors import StagelmError, printable

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "": 1}
_PART = r"(\d{1,9}(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?|$)\s*"


def as_seconds(budget: str | float | timedelta) -> float:
    text = str(budget.total_seconds() if isinstance(budget, timedelta) else budget).strip().lower()
    if not re.fullmatch(f"(?:{_PART}){{1,4}}", text):
        raise StagelmError(f"budget is {printable(text, 40) or 'empty'}, but must be a time such as 90s, 10m or 1h30m.")
    return sum(float(number) * _UNITS[unit[:1]] for number, unit in re.findall(_PART, text))


def clock(seconds: float) -> str:
    return tqdm.format_interval(max(seconds, 0))
