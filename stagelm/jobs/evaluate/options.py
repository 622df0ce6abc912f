"""How `evaluate` reads its rows, loads its models and lets them answer."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from stagelm.errors import at_least
from stagelm.generation import Generator
from stagelm.generation.json_schema import read_schema
from stagelm.generation.stop_texts import Stop, unescaped
from stagelm.models.dtypes import FrozenType
from stagelm.models.placement import DeviceMap, MaxMemory
from stagelm.models.source import ModelSource
from stagelm.reading.keys import Keys


@dataclass(frozen=True, kw_only=True)
class Options:
    """More arguments of `evaluate`. Those that are not described here are as for `Generator` and `inspect`.

    Args:
        json_schema: A JSON schema or its file, under which every finished answer is then valid.
        system: A system prompt, for prompts that have none. Left out: the one that the runs were trained with, for
            their bases too. An empty text gives none.
        stop: A text, or a list of them, before which an answer ends. Escapes are read as on the command line.
        max_new_tokens: The longest answer. Left out: twice the longest expected one, and at least 256.
        max_length: For the loss: the most tokens in an example, if the model takes that many.
        batch_size: Rows that are answered together.
        threads: CPU threads.
        base_url: The server of the models that are named openai:NAME.
        timeout: Seconds to wait for one of their answers.
        reuse: Take the answers that they gave before.
    """

    json_schema: Any = None
    system: str | None = None
    stop: Stop = None
    max_new_tokens: int | None = None
    max_length: int = 4096
    batch_size: int | None = None
    threads: int | None = None
    preferences: bool | None = None
    encoding: str | None = None
    device: str | None = None
    dtype: FrozenType = "auto"
    device_map: DeviceMap = None
    max_memory: MaxMemory = None
    base: str | None = None
    trust_remote_code: bool = False
    base_url: str | None = None
    timeout: float = 600
    reuse: bool = True
    keys: Keys = Keys()  # noqa: RUF009 - it is frozen

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        at_least(1, **{name: given.get(name) for name in ("batch_size", "max_new_tokens", "max_length")})
        options = {field.name: given.pop(field.name) for field in fields(cls) if field.name in given}
        if not isinstance(options.get("json_schema"), Mapping | None):
            options["json_schema"] = read_schema(Path(options["json_schema"]))
        options["stop"] = unescaped(options.get("stop"))
        return cls(**options, keys=Keys.named(**given))

    def generator(self, source: ModelSource, json_schema: Any = None) -> Generator:
        """It adds no system prompt, since the rows have theirs already."""
        places: dict[str, Any] = {"device_map": self.device_map, "max_memory": self.max_memory}
        return Generator(source, self.device, raw=False, system="", json_schema=json_schema, dtype=self.dtype, **places)
