"""A LoRA on SmolVLM-256M-Instruct captions a shape of any size, place and angle."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

from benchmarks.harness import Setup, fit, measure, table

_BASE = "HuggingFaceTB/SmolVLM-256M-Instruct"
_CORNERS = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 90}
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")
_SIZES = {"train": 96, "valid": 8, "test": 50}


def _write(folder: Path, use: str) -> Path:
    draw, rows = random.Random(use), []
    for i in range(_SIZES[use]):
        shape, colour, radius = draw.choice(list(_CORNERS)), draw.choice(_COLOURS), draw.randint(40, 80)
        image = Image.new("RGB", (256, 256), tuple(draw.randint(215, 255) for _ in range(3)))
        circle = *(draw.randint(radius, 256 - radius) for _ in "xy"), radius
        ImageDraw.Draw(image).regular_polygon(circle, _CORNERS[shape], draw.uniform(0, 360), colour)
        image.save(folder / f"{use}{i}.png")
        prompt = "<image>Name the colour and the shape, in two words."
        rows.append({"prompt": prompt, "answer": f"{colour} {shape}", "images": [f"{use}{i}.png"]})
    path = folder / f"{use}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(setup: Setup) -> str:
    train, valid, test = (_write(setup.scratch, use) for use in _SIZES)
    flags = [f"--model.base={_BASE}", f"--data.train={train}", f"--data.valid={valid}", "--data.batch_size=4"]
    flags += ["--data.epochs=2", "--data.lr=3e-4"]
    tuned, report = setup.scratch / "tuned", setup.scratch / "report"
    trained = fit(setup, "lora", *flags, run_dir=tuned)
    flags = [f"--input={test}", f"--output={report}", "--max_new_tokens=12", "--metrics", "exact_match", "chrf"]
    measure(setup, "-m", "stagelm", "evaluate", _BASE, tuned, *flags)
    scores = json.loads((report / "scores.json").read_text())
    rows = [[Path(score["model"]).name, score["metric"], f"{score['value']:.3g}"] for score in scores]
    return f"{table(['Model', 'Metric', 'Value'], rows)}\n\nThe fit takes {trained.seconds / 60:.0f} minutes."
