"""A Decider on SmolVLM-256M-Instruct names a shape of any colour, size, place and angle."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

from benchmarks.harness import Setup, fit, metrics_of, table

_CORNERS = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 90}
_SIZES = {"train": 96, "valid": 24, "test": 100}


def _write(folder: Path, use: str) -> Path:
    draw, rows = random.Random(use), []
    for i in range(_SIZES[use]):
        shape, radius = list(_CORNERS)[i % len(_CORNERS)], draw.randint(40, 80)
        dark, light = (tuple(draw.randint(least, least + 110) for _ in range(3)) for least in (0, 145))
        image, circle = (
            Image.new("RGB", (256, 256), light),
            (*(draw.randint(radius, 256 - radius) for _ in "xy"), radius),
        )
        ImageDraw.Draw(image).regular_polygon(circle, _CORNERS[shape], draw.uniform(0, 360), dark)
        image.save(folder / f"{use}{i}.png")
        question = {
            "type": "choice",
            "instructions": "Which shape?",
            "criteria": dict.fromkeys(_CORNERS),
            "label": shape,
        }
        rows.append({"media": [{"type": "image", "uri": f"{use}{i}.png"}], "questions": {"shape": question}})
    path = folder / f"{use}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(setup: Setup) -> str:
    flags = [f"--data.{use}={_write(setup.scratch, use)}" for use in _SIZES]
    flags += ["--model.base=HuggingFaceTB/SmolVLM-256M-Instruct", "--data.batch_size=4", "--data.lr=3e-4"]
    trained = fit(setup, "decider", *flags)
    metrics = metrics_of(trained)
    return table([*metrics, "Minutes, with the test"], [[*metrics.values(), f"{trained.seconds / 60:.0f}"]])
