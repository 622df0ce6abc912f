"""What `shrink` and the exports keep of a run's score on test rows, and what they save."""

import json
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

import stagelm
from benchmarks.audit import classifier, read
from benchmarks.harness import Setup, call, measure, report, spread, table
from benchmarks.schemas import snips
from benchmarks.tasks import with_interval
from stagelm import files
from stagelm.decisions import Predictor
from stagelm.exporting import servers
from stagelm.generation import ServedModel
from stagelm.jobs.shrink import results

_TIMED_TEXTS, _TIMED_PROMPTS = 300, 20
_WITHOUT_PYTORCH = """
import json, os, statistics, sys, time
sys.modules["torch"] = None
import numpy, onnxruntime, tokenizers
tokenizer = tokenizers.Tokenizer.from_file(sys.argv[1] + "/tokenizer.json")
session, times = onnxruntime.InferenceSession(sys.argv[1] + "/model.onnx"), []
for text in json.loads(sys.argv[2]):
    began, ids = time.perf_counter(), numpy.array([tokenizer.encode(text).ids])
    session.run(None, {"input_ids": ids, "attention_mask": numpy.ones_like(ids)})
    times.append(time.perf_counter() - began)
json.dump({"seconds": statistics.median(times)}, open(os.environ["BENCHMARK_REPORT"], "w"))
"""


def _by_predictor(run: str, texts: list[str]) -> None:
    predictor, times = Predictor(run), []
    for text in texts:
        began = time.perf_counter()
        predictor.decide([text])
        times.append(time.perf_counter() - began)
    report(seconds=statistics.median(times))


def _shrunk(setup: Setup, run: Path, max_drop: float, budget: str) -> Path:
    """One that has finished stays as it is."""
    output = run.with_name(f"{run.name}-within-{max_drop}")
    measure(setup, "-m", "stagelm", "shrink", run, f"--output={output}", f"--max_drop={max_drop}", f"--budget={budget}")
    return output


def _exported(run: Path, format: str, dtype: str) -> Path:
    files.remove(output := run.with_name(f"{run.name}-{format}-{dtype}"))
    return stagelm.export(run, format=format, dtype=dtype, output=output, verdict_rows=0)  # type: ignore[arg-type]


def _megabytes(folder: Path) -> str:
    return f"{sum(path.stat().st_size for path in folder.iterdir()) / 1e6:.1f} MB"


def _banking(setup: Setup, max_drop: float, budget: str) -> list[list[str]]:
    train, test = (setup.data / f"banking77/{use}.csv" for use in ("train", "test"))
    run, texts = (
        classifier(setup, "published", train, test)[0],
        [row["text"] for row in read(test)[::10][:_TIMED_TEXTS]],
    )
    small = _exported(_shrunk(setup, run, max_drop, budget), "onnx", "int8")
    before, after = map(with_interval, stagelm.evaluate([run, small], test, metrics="accuracy").scores)
    pairs = [
        [
            call(setup, _by_predictor, run=run, texts=texts),
            measure(setup, "-c", _WITHOUT_PYTORCH, small, json.dumps(texts)),
        ]
        for _ in range(setup.rounds)
    ]
    slow, fast = np.array([[1000 * side.report["seconds"] for side in pair] for pair in pairs]).T
    return [
        ["Banking77, the run", _megabytes(run / "model"), before, f"{spread(slow)} ms"],
        [
            f"`max_drop` {max_drop}, ONNX in int8",
            _megabytes(small),
            after,
            f"{spread(fast, 2)} ms; {spread(slow / fast)} times",
        ],
    ]


def _one_point(setup: Setup) -> list[list[str]]:
    return _banking(setup, 0.01, "20m")


def _three_points(setup: Setup) -> list[list[str]]:
    return _banking(setup, 0.03, "10m")


def _model2vec(setup: Setup) -> list[list[str]]:
    """Distilled from the recipe's base, and trained with its defaults."""
    from model2vec.distill import distill
    from model2vec.train import StaticModelForClassification

    from benchmarks.tasks import MINILM

    (texts, labels), (tests, right) = (
        zip(*((row["text"], row["category"]) for row in read(setup.data / f"banking77/{use}.csv")), strict=True)
        for use in ("train", "test")
    )
    model = StaticModelForClassification.from_static_model(model=distill(MINILM)).fit(list(texts), list(labels))
    size = sum(weight.numel() for weight in model.parameters()) / 1e6
    return [["model2vec", f"{size:.1f}M weights", f"{np.mean(model.predict(list(tests)) == np.array(right)):.3f}", ""]]


def _exact(setup: Setup) -> list[list[str]]:
    """On the test texts, and on longer ones that are joined from them, in batches of 1, 7 and 64."""
    import onnxruntime
    from tokenizers import Tokenizer

    train, test = (setup.data / f"banking77/{use}.csv" for use in ("train", "test"))
    run, texts = classifier(setup, "published", train, test)[0], [row["text"] for row in read(test)[::12]]
    texts += [" ".join(texts[:count]) for count in (10, 20, 45, 100)]
    folder, gap = _exported(run, "onnx", "float32"), 0.0
    tokenizer, session = (
        Tokenizer.from_file(str(folder / "tokenizer.json")),
        onnxruntime.InferenceSession(folder / "model.onnx"),
    )
    wanted = np.array([list(answers["label"]["probabilities"].values()) for answers in Predictor(run).decide(texts)])
    for size in (1, 7, 64):
        for start in range(0, len(texts), size):
            rows = tokenizer.encode_batch(texts[start : start + size])
            inputs: Any = {
                "input_ids": [row.ids for row in rows],
                "attention_mask": [row.attention_mask for row in rows],
            }
            gap = max(gap, abs(session.run(["probabilities"], inputs)[0] - wanted[start : start + size]).max())
    return [["the run, ONNX in fp32", _megabytes(folder), f"within {gap:.0e} of `Predictor`", ""]]


def _snips(setup: Setup) -> list[list[str]]:
    """If no candidate holds, the smallest that was tried is measured."""
    test, run = setup.data / "snips/test.jsonl", snips(setup)
    folder = run.with_name("snips-within-0.02")
    try:
        _shrunk(setup, run, 0.02, "20m")
    except RuntimeError as error:
        if "Nothing was kept" not in str(error):
            raise
    print(results.summary(candidates := results.read(folder)))
    best = results.best_of(candidates)
    small = best or min(candidates, key=lambda one: one.parameters)
    runs = [run, folder if best else folder / "candidates" / small.name.split()[-1] / "run"]
    prompts = [row["prompt"] for row in read(test)[:: 400 // _TIMED_PROMPTS]]
    exports, rows = [_exported(one, "ollama", "q8_0") for one in runs], []
    with servers.serving("ollama", exports[0], 512) as first, servers.serving("ollama", exports[1], 512) as second:
        models = [ServedModel(servers.NAME, url, reuse=None) for url in (first, second)]

        def seconds(model: ServedModel) -> float:
            began = time.perf_counter()
            model.generate(prompts, max_new_tokens=160, batch_size=1)
            return (time.perf_counter() - began) / len(prompts)

        times = np.array([list(map(seconds, models)) for _ in range(setup.rounds + 1)])[1:].T
        for one, url, own in zip((candidates[0], small), (first, second), times, strict=True):
            asked = {"base_url": url, "metrics": "field_f1", "max_new_tokens": 160, "reuse": None}
            [score] = stagelm.evaluate(f"openai:{servers.NAME}", test, **asked).scores
            speed = f"{spread(1000 * own, 0)} ms; {spread(times[0] / own)} times"
            rows.append(["SNIPS, in Ollama", f"{one.parameters / 1e6:.0f}M weights", with_interval(score), speed])
    return rows


def run(setup: Setup) -> str:
    cases = {case.__name__[1:]: case for case in (_one_point, _three_points, _model2vec, _exact, _snips)}
    rows = [row for name in setup.cases or cases for row in cases[name](setup)]
    return table(["Model", "Size", "Test score", "One text at a time"], rows)
