"""What decoding under a JSON schema costs for each token."""

import json
import time
from collections.abc import Callable
from typing import Any

from benchmarks.harness import SMOL, Setup, spread, table

SNIPS = {
    "type": "object",
    "properties": {
        "intent": {"enum": ["BookRestaurant", "GetWeather", "RateBook", "AddToPlaylist"]},
        "slots": {"type": "object", "additionalProperties": {"type": "string"}},
    },
    "required": ["intent", "slots"],
    "additionalProperties": False,
}


def run(setup: Setup) -> str:
    """All the time that the schema takes is measured within the same decoding, so both sides have the same tokens."""
    from stagelm.generation import Generator, loop
    from stagelm.generation.json_schema import Guide

    rows = [json.loads(line) for line in (setup.data / "snips/test.jsonl").read_text().splitlines()]
    generator, spent = Generator(SMOL, json_schema=SNIPS), [0.0]

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def measured(*arguments: Any) -> Any:
            began, result = time.perf_counter(), function(*arguments)
            spent[0] += time.perf_counter() - began
            return result

        return measured

    loop.masked, Guide.advance, Guide.anew = timed(loop.masked), timed(Guide.advance), timed(Guide.anew)
    lines = []
    for size, count in ((1, 3), (64, 64)):
        shares = []
        for _ in range(setup.rounds):
            began, spent[0] = time.perf_counter(), 0.0
            generator.generate([row["prompt"] for row in rows[:count]], max_new_tokens=48, batch_size=size)
            shares.append(100 * spent[0] / (time.perf_counter() - began - spent[0]))
        lines.append([size, spread(shares)])
    return table(["Batch", "Extra time for each token, %"], lines)
