"""The record of one generation. Its fields are named as slime names them, so that the dicts of either fit both."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from enum import StrEnum
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Self

from stagelm import files
from stagelm.errors import BadRowError, StagelmError, check_format, printable
from stagelm.generation.counters import PrefixCacheInfo, SpecInfo
from stagelm.reading.json_values import describe

FORMAT = 1
_FORMAT_KEY = "stagelm_format"  # on each line of a file


class Status(StrEnum):
    PENDING = "pending"
    COMPLETED = "completed"
    TRUNCATED = "truncated"
    ABORTED = "aborted"  # it can be continued
    FAILED = "failed"  # the run goes on; it may hold partial output


_FINISHES = {"stop": Status.COMPLETED, "length": Status.TRUNCATED, "abort": Status.ABORTED}


@dataclass
class Sample:
    """One response to one prompt.

    `tokens` holds the prompt and then the response. The mask and both lists of log-probs have one entry for each
    token of the response. Other attributes, and keys that `from_dict` does not know, are kept in `extra`.
    """

    Status: ClassVar[type[Status]] = Status

    group_index: int | None = None
    index: int | None = None
    prompt: str | list[dict[str, Any]] = ""
    tokens: list[int] = field(default_factory=list)
    multimodal_inputs: dict[str, Any] | None = None  # raw
    multimodal_train_inputs: dict[str, Any] | None = None  # processed
    response: str = ""
    response_length: int = 0
    label: Any = None
    reward: float | dict[str, Any] | None = None
    loss_mask: list[int] | None = None
    weight_versions: list[str] = field(default_factory=list)
    rollout_log_probs: list[float] | None = None
    teacher_log_probs: list[float] | None = None
    rollout_routed_experts: Any = None
    remove_sample: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)
    train_metadata: dict[str, Any] | None = None
    generate_function_path: str | None = None
    session_id: str | None = None
    non_generation_time: float = 0.0
    status: "_Status" = Status.PENDING
    spec_info: SpecInfo = field(default_factory=SpecInfo)
    prefix_cache_info: PrefixCacheInfo = field(default_factory=PrefixCacheInfo)
    extra: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.check()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in vars(self).get("extra", ()):
            raise AttributeError(f"Sample has no attribute {name}")
        return self.extra[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dataclass_fields__:
            super().__setattr__(name, value)
        else:
            self.extra[name] = value

    @property
    def effective_response_length(self) -> int:
        return self.response_length if self.loss_mask is None else sum(self.loss_mask)

    @property
    def is_usable(self) -> bool:
        """Whether it is fit to be trained on."""
        return self.status in (Status.COMPLETED, Status.TRUNCATED) and not self.remove_sample

    def reward_value(self, key: str | None = None) -> float:
        """The reward as a number; `key` picks it out of a dict."""
        return as_reward(self.reward, key)

    def check(self) -> None:
        """Raise a `StagelmError` if the lengths disagree."""
        length = self.response_length
        if type(length) is not int or length < 0 or (self.tokens and length > len(self.tokens)):
            raise BadRowError(f"response_length is {printable(repr(length), 20)}, but tokens has {len(self.tokens)}")
        for name in ("loss_mask", "rollout_log_probs", "teacher_log_probs"):
            values = getattr(self, name)
            if values is not None and len(values) != length:
                raise BadRowError(f"{name} has {len(values)} entries, but response_length is {length}")
        if self.loss_mask and not all(flag in (0, 1) for flag in self.loss_mask):
            raise BadRowError("loss_mask holds something other than 0 and 1")

    def append(self, tokens: Sequence[int], log_probs: Sequence[float] | None = None) -> None:
        """Add to the response. Tokens without log-probs were not the model's choice, and bear no loss."""
        if log_probs is not None and len(log_probs) != len(tokens):
            raise BadRowError(f"{len(tokens)} tokens came with {len(log_probs)} log-probs")
        self.loss_mask = (self.loss_mask or [1] * self.response_length) + [int(log_probs is not None)] * len(tokens)
        earlier = self.rollout_log_probs or [0.0] * self.response_length
        self.rollout_log_probs = [*earlier, *(log_probs or [0.0] * len(tokens))]
        self.tokens, self.response_length = [*self.tokens, *tokens], self.response_length + len(tokens)

    def fail(self, cause: str) -> None:
        self.status, self.metadata = Status.FAILED, self.metadata | {"error": cause}

    def update_from_meta_info(self, meta_info: Mapping[str, Any]) -> None:
        """Take the counters, the weight version and the finish reason from an engine's reply."""
        self.spec_info.add(meta_info)
        self.prefix_cache_info.add(meta_info)
        if meta_info.get("weight_version") is not None:
            self.weight_versions.append(meta_info["weight_version"])
        reason = meta_info.get("finish_reason")
        self.status = _FINISHES.get(str(reason.get("type") if isinstance(reason, Mapping) else reason), self.status)

    def to_dict(self) -> dict[str, Any]:
        stored = {name: getattr(self, name) for name in _FIELDS} | {"status": Status(self.status).value}
        stored |= {name: asdict(getattr(self, name)) for name in _COUNTERS}
        return stored | {key: value for key, value in self.extra.items() if key not in stored}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        values = {name: stored[name] for name in _FIELDS if stored.get(name) is not None}
        for name, kind in _KINDS.items():
            if hasattr(values.get(name), "tolist"):
                values[name] = values[name].tolist()
            if name in values and not isinstance(values[name], kind):
                raise BadRowError(f'"{name}" cannot be {describe(values[name])}')
        status = values.get("status", Status.PENDING)
        status = getattr(status, "value", status)
        if status not in list(Status):
            raise BadRowError(f'the status "{printable(str(status), 40)}" is none of {", ".join(Status)}')
        for name, counters in _COUNTERS.items():
            values[name] = counters(*(values.get(name, {}).get(counter.name, 0) for counter in fields(counters)))
        extra = {key: value for key, value in stored.items() if key not in _FIELDS}
        check_format(extra.pop(_FORMAT_KEY, FORMAT), FORMAT, "A sample")
        values["status"] = Status(status)
        return cls(**values, extra=extra)


_Status = Status  # within the class, that name is its attribute
_FIELDS = [item.name for item in fields(Sample) if item.name != "extra"]
_COUNTERS: dict[str, Any] = {"spec_info": SpecInfo, "prefix_cache_info": PrefixCacheInfo}
_KINDS: dict[str, Any] = dict.fromkeys(("tokens", "loss_mask", "rollout_log_probs", "teacher_log_probs"), list)
_KINDS |= dict.fromkeys(("metadata", *_COUNTERS), dict) | {"prompt": (str, list), "response": str}


def as_reward(value: Any, key: str | None) -> float:
    if isinstance(value, Mapping):
        if key not in value:
            keys = printable(", ".join(map(str, value)), 100)
            raise BadRowError(f"the reward has the keys {keys}; set reward_key to one")
        value = value[key]
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(value, Real) or not math.isfinite(value):
        raise BadRowError(f"the reward is {printable(repr(value), 40)}, not a finite number")
    return float(value)


def to_json(sample: Sample) -> str:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    sample.check()
    return json.dumps({_FORMAT_KEY: FORMAT} | sample.to_dict(), default=plain)


def write_samples(path: str | Path, samples: Iterable[Sample]) -> None:
    """As JSONL, whole or not at all. Tensors become lists, and what else JSON cannot hold its text."""
    with files.atomic(Path(path)) as partial, partial.open("w", encoding="utf-8") as lines:
        lines.writelines(to_json(sample) + "\n" for sample in samples)


def read_samples(path: str | Path) -> Iterator[Sample]:
    """From JSONL, ours or slime's. A line that holds no sample is an error."""
    with Path(path).open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                stored = json.loads(line)
                if not isinstance(stored, dict):
                    raise BadRowError(f"it is {describe(stored)}, not an object")
                yield Sample.from_dict(stored)
            except (ValueError, StagelmError) as error:
                raise StagelmError(f"{path}:{number}: {error}") from error
