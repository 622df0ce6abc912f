"""Whether llama-server and Ollama answer as `generate` does, for the demo's model and for a LoRA on SmolLM2."""

import json
import sys
from contextlib import chdir
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT, SMOL, Setup, fit, measure, table
from stagelm.generation import Generator
from stagelm.jobs.demo import write_data

sys.path.append(str(ROOT / "tests"))
from support.servers import Ollama, serving

_PROMPTS, _NEW_TOKENS = 50, 160


def _rows(path: Path, count: int) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()[:count]]


def _written(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def _inspected(setup: Setup, run: Path, prompts: list[str]) -> list[list[int]]:
    """The tokens before the first that bears loss."""
    file = _written(setup.scratch / "asked.jsonl", [{"prompt": prompt, "answer": "a"} for prompt in prompts])
    lines = measure(setup, "-m", "stagelm", "inspect", file, "--tokenizer", run, "--json").output.splitlines()
    examples = [json.loads(line) for line in lines if line.startswith('{"')]
    return [row["tokens"][: row["loss_mask"].index(True)] for row in examples]


def _compared(setup: Setup, run: Path, prompts: list[str]) -> list[list[object]]:
    """Ollama shows a prompt's text and counts its tokens, but gives no ids. llama-server tokenises that text for it."""
    tokens, responses = _inspected(setup, run, prompts), Generator(run).generate(prompts, max_new_tokens=_NEW_TOKENS)
    output, conversations = (
        run.with_name(f"{run.name}-ollama"),
        [[{"role": "user", "content": text}] for text in prompts],
    )
    line = measure(setup, "-m", "stagelm", "export", run, "--format=ollama", "--dtype=f32", f"--output={output}").output
    with Ollama(setup.scratch).serving() as ollama, serving(output / "model.gguf") as llama:
        name, rows = ollama.create(line.splitlines()[-1], setup.scratch), []
        texts = {
            ollama: [ollama.prompt(name, messages) for messages in conversations],
            llama: [llama("apply-template", messages=messages)["prompt"] for messages in conversations],
        }
        for title, server in {"llama-server": llama, "Ollama": ollama}.items():
            ids = [llama("tokenize", content=text, add_special=True)["tokens"] for text in texts[server]]
            answers, ends, lengths = zip(
                *(server.chat(prompt, model=name, max_tokens=_NEW_TOKENS) for prompt in prompts), strict=True
            )
            same_prompts = sum(a == b and len(a) == n for a, b, n in zip(tokens, ids, lengths, strict=True))
            same_answers = sum(response.text == answer for response, answer in zip(responses, answers, strict=True))
            rows.append([run.name, title, same_prompts, same_answers, ends.count("stop")])
    return rows


def run(setup: Setup) -> str:
    demo, lora = setup.scratch / "demo", setup.scratch / "lora"
    with chdir(ROOT):
        write_data()
    fit(setup, "demo", run_dir=demo)
    train = _written(setup.scratch / "snips.jsonl", _rows(setup.data / "snips/train.jsonl", 1200))
    fit(
        setup,
        "lora",
        f"--model.base={SMOL}",
        f"--data.train={train}",
        "--data.epochs=1",
        "--data.lr=1e-3",
        run_dir=lora,
    )
    tests = {demo: ROOT / "runs/demo-data/test.jsonl", lora: setup.data / "snips/test.jsonl"}
    rows = [
        row for run in tests for row in _compared(setup, run, [test["prompt"] for test in _rows(tests[run], _PROMPTS)])
    ]
    return table(["Model", "Server", f"Same prompt tokens, of {_PROMPTS}", "Same answers", "Ended by themselves"], rows)
