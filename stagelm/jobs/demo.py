"""The demo's data: times of day in words, to be written in digits."""

import json
import random
from pathlib import Path
from typing import Any

from stagelm import files, ranks

_FOLDER = Path("runs/demo-data")  # where the recipe looks
_UNITS = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen"
_SMALL = ["zero", *_UNITS.split(), "eighteen", "nineteen"]
_TENS = {2: "twenty", 3: "thirty", 4: "forty", 5: "fifty"}
_FRAMES = ("{}", "it is {}", "meet me at {}")


def _number(n: int) -> str:
    return _SMALL[n] if n < 20 else _TENS[n // 10] + (f" {_SMALL[n % 10]}" if n % 10 else "")


def _hour_names(hour: int) -> list[tuple[str, str]]:
    """The ways to name an hour: its number, and the words for its half of the day."""
    part = "in the morning" if hour < 12 else "in the afternoon" if hour < 18 else "in the evening"
    return [(_number(hour % 12 or 12), half) for half in ("am" if hour < 12 else "pm", part)]


def _as_read(hour: int, minute: int) -> list[str]:
    """As read off a digital clock: "three oh five pm"."""
    minutes = "o'clock" if minute == 0 else f"oh {_number(minute)}" if minute < 10 else _number(minute)
    return [f"{name} {minutes} {half}" for name, half in _hour_names(hour)]


def _as_told(hour: int, minute: int) -> list[str]:
    """As told from a dial: "quarter to four in the afternoon"."""
    if minute == 0:
        return []
    distance, word, named = (minute, "past", hour) if minute <= 30 else (60 - minute, "to", (hour + 1) % 24)
    amounts = [_number(distance), f"{_number(distance)} {'minutes' if distance > 1 else 'minute'}"]
    amounts += {15: ["quarter", "a quarter"], 30: ["half"]}.get(distance, [])
    return [f"{amount} {word} {name} {half}" for amount in amounts for name, half in _hour_names(named)]


def _datasets() -> dict[str, list[dict[str, str]]]:
    """A time that is held out is held out in every wording, so no answer can be learned by heart."""
    draw = random.Random(0)
    times = [divmod(minute, 60) for minute in range(24 * 60)]
    draw.shuffle(times)
    test, valid, train = times[:100], times[100:150], times[150:]

    def rows(times: list[tuple[int, int]], *styles: Any) -> list[dict[str, str]]:
        made = [
            {"prompt": draw.choice(_FRAMES).format(words), "answer": f"{hour:02d}:{minute:02d}"}
            for hour, minute in times
            for style in styles
            for words in style(hour, minute)
        ]
        return draw.sample(made, len(made))

    stages = {"digital": [_as_read], "dial": [_as_told], "mixed": [_as_read, _as_told]}
    datasets = {"test": rows(test, *stages["mixed"])}
    for name, styles in stages.items():
        datasets |= {name: rows(train, *styles), f"{name}-valid": rows(valid, *styles)}
    return datasets


def write_data() -> None:
    def write() -> None:
        for name, rows in _datasets().items():
            path = _FOLDER / f"{name}.jsonl"
            if not path.exists():
                files.write_text(path, "".join(json.dumps(row) + "\n" for row in rows))

    ranks.first_then_rest(write)
