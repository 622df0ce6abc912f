"""Rewards: the built-in ones, the user's, and their weighted sum."""

import inspect
import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from stagelm.encoding.decoding import is_same_text
from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.reading.json_values import as_text
from stagelm.rollouts import numbers
from stagelm.rollouts.sample import Sample, Status, as_reward
from stagelm.rollouts.slime import modules as slime_modules
from stagelm.rollouts.slime.args import Args
from stagelm.rollouts.slime.rewarding import awaited
from stagelm.user_code import import_object

RewardSetting = str | list[str] | dict[str, float] | None

_NEED_LABELS = ("exact_match", "final_number")


def exact_match(sample: Sample) -> bool:
    """The model must have stopped by itself."""
    if sample.label is None:
        raise BadRowError("the row has no label")
    return sample.status == Status.COMPLETED and is_same_text(sample.response, as_text(sample.label, "label"))


def final_number(sample: Sample) -> bool:
    expected = numbers.in_label(as_text(sample.label, "label"))
    if expected is None:
        raise BadRowError("the label holds no number")
    return sample.status == Status.COMPLETED and numbers.ends_on(expected, sample.response)


def valid_json(sample: Sample) -> bool:
    try:
        json.loads(sample.response, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
    return sample.status == Status.COMPLETED


class Rewards:
    def __init__(self, setting: RewardSetting, key: str | None) -> None:
        names: Sequence[str] | Mapping[str, float] = [setting] if isinstance(setting, str) else setting or ()
        self._weights = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names, 1.0)
        if not all(map(math.isfinite, self._weights.values())):
            raise StagelmError(f"The weights of rewards must be finite, but are {self._weights}.")
        self._key = key
        self._functions = {name: self._function(name) for name in self._weights}
        self._awaited: dict[str, dict[int, Any]] = {}
        self.needs_labels = any(name in _NEED_LABELS for name in self._weights)

    def __bool__(self) -> bool:
        return bool(self._weights)

    def _function(self, name: str) -> Callable[[Sample], Any]:
        built_in: dict[str, Any] = {"exact_match": exact_match, "final_number": final_number, "json": valid_json}
        if name in built_in:
            return built_in[name]
        if name.startswith("regex:"):
            try:
                pattern = re.compile(name.removeprefix("regex:"))
            except re.error as error:
                raise StagelmError(f"rewards: {name} is no regular expression: {error}.") from error
            return lambda sample: bool(pattern.search(sample.response))
        slime_modules.install()
        return import_object(name, "rewards", f"{', '.join(built_in)}, regex:PATTERN, or your own as module:function")

    @contextmanager
    def awaiting(self, groups: Iterable[Sequence[Sample]], args: Args) -> Iterator[None]:
        """Run the functions that are async for all samples together, so that `give` finds their results."""
        due = [[sample for sample in group if sample.is_usable and sample.reward is None] for group in groups]
        for name, function in self._functions.items():
            if inspect.iscoroutinefunction(function):
                self._awaited[name] = awaited(function, args, due)
        try:
            yield
        finally:
            self._awaited = {}

    def _part(self, name: str, sample: Sample) -> float:
        value = self._awaited[name][id(sample)] if name in self._awaited else self._functions[name](sample)
        if isinstance(value, BaseException):
            raise BadRowError(explained(value))
        return as_reward(value, self._key)

    def give(self, sample: Sample) -> None:
        """Unless a generate function has given a reward already. Whatever goes wrong fails this sample alone."""
        began, name = time.perf_counter(), "of the generate function"
        try:
            if sample.is_usable and sample.reward is None and self:
                parts = {}
                for name in self._functions:
                    parts[name] = self._part(name, sample)
                sample.reward = sum(self._weights[name] * part for name, part in parts.items())
                sample.train_metadata = (sample.train_metadata or {}) | {"rewards": parts}
            elif sample.is_usable and sample.reward is not None:
                sample.reward_value(self._key)
        except Exception as error:
            sample.fail(f"the reward {name}: {explained(error)}")
        sample.non_generation_time += time.perf_counter() - began


def explained(error: BaseException) -> str:
    return printable(str(error) if isinstance(error, StagelmError) else f"{type(error).__name__}: {error}", 300)
