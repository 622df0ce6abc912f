"""`stagelm evaluate`. Each model is loaded once, answers all files, and is let go before the next is loaded."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers.utils.logging import disable_progress_bar

from stagelm.cli.evaluate import deciders, language_models, overlap, preferences
from stagelm.cli.evaluate.reading import Input, keys_for
from stagelm.errors import StagelmError, at_least, counted, printable
from stagelm.evaluation import metrics, outputs
from stagelm.evaluation.comparison import Comparison, Entry
from stagelm.generation.generator import source_of
from stagelm.generation.json_schema import read_schema
from stagelm.models.source import ModelSource
from stagelm.reading.finding import find_files
from stagelm.reading.sources import Source

log = logging.getLogger(__name__)

_OF_A_DECIDER = ["accuracy", "macro_f1"]


def run(arguments: Namespace) -> None:
    limits = ("threads", "batch_size", "max_new_tokens", "max_length")
    at_least(1, **{name: getattr(arguments, name) for name in limits})
    _refuse_to_overwrite(arguments.output)
    asked = [metrics.named(name) for names in arguments.metrics or () for name in names.split(",") if name]
    schema = read_schema(Path(arguments.json_schema)) if arguments.json_schema else None
    sources = {name: _open(name, arguments) for name in arguments.models}
    if arguments.base and not any(source.lora_folder for source in sources.values()):
        raise StagelmError("--base says where an adapter's base is, but none of the models is an adapter.")
    runs = {name: source.run for name, source in sources.items() if source.run}
    inputs = _read_inputs(arguments, list(sources.values()))
    chosen = [
        list({metric.name: metric for metric in asked}.values()) or _defaults(own, sources, schema) for own in inputs
    ]
    disable_progress_bar()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    entries: list[list[Entry]] = []
    for name, source in sources.items():
        log.info(printable(f"Evaluating {name}"))
        base = arguments.base if source.lora_folder else None
        if "decider" in source.record:
            entries.append(deciders.answer(name, base, inputs, arguments))
        else:
            entries.append(language_models.answer(name, base, inputs, chosen, schema, arguments))
            preferences.add_rewards(source, entries[-1], inputs, chosen, arguments)
        if source.run:
            overlap.mark(source, entries[-1], inputs)
    baseline = _baseline(list(sources.values()))
    comparisons = [Comparison(own.name, [e[i] for e in entries], chosen[i], baseline) for i, own in enumerate(inputs)]
    _check(comparisons)
    print(*filter(None, [outputs.table(comparisons), outputs.coverage_table(comparisons)]), sep="\n\n", flush=True)
    if arguments.output:
        outputs.write(Path(arguments.output), comparisons, runs)
        log.info(f"See the rows: {Path(arguments.output, 'report.html')}")


def _refuse_to_overwrite(output: str | None) -> None:
    if output and (Path(output).is_file() or any(Path(output, name).exists() for name in outputs.NAMES)):
        raise StagelmError(
            f"--output {output} holds an evaluation already, or is a file. Choose a new one, or remove it."
        )


def _open(name: str, arguments: Namespace) -> ModelSource:
    """Whatever is wrong with any of them shows before the first has been run."""
    source = source_of(name, None, arguments.trust_remote_code, None)
    if source.lora_folder:
        source = source_of(name, None, arguments.trust_remote_code, arguments.base)
    source.config()
    return source


def _read_inputs(arguments: Namespace, sources: list[ModelSource]) -> list[Input]:
    inputs = {}
    for entry in arguments.input:
        for path in find_files(entry, "--input"):
            name = entry if Path(entry) == path else str(path)
            inputs[path] = Input(name, path, arguments.encoding)
    for own in inputs.values() if any("decider" not in source.record for source in sources) else ():
        source = Source(own.path, keys_for(own, arguments, sources), own.encoding)
        own.read(source.as_preferences(arguments) or source)
    return list(inputs.values())


def _defaults(own: Input, sources: dict[str, ModelSource], schema: object) -> list[metrics.Metric]:
    names = ["loss", *metrics.defaults_for([row.expected for row in own.rows if row.expected is not None])]
    if own.has_sides:
        names = ["loss"] + ["accuracy"] * any(row.rejected for row in own.rows)
        names += ["reward_accuracy"] * any("reference" in source.record for source in sources.values())
    elif any("decider" in source.record for source in sources.values()):
        names = ["loss", *_OF_A_DECIDER]
    return [metrics.named(name) for name in dict.fromkeys(names + ["json"] * bool(schema and own.rows))]


def _baseline(sources: Sequence[ModelSource]) -> int:
    """A model that another was tuned from, wherever it stands in the list; or else the first."""
    bases = {source.base.name if source.lora_folder else source.record.get("base") for source in sources}
    bases = {str(Path(name).resolve()) if Path(name).exists() else name for name in bases if name}
    places = [
        None if own.lora_folder else str(own.folder.resolve()) if own.folder else own.base.name for own in sources
    ]
    return next((i for i, place in enumerate(places) if place in bases), 0)


def _check(comparisons: Sequence[Comparison]) -> None:
    for comparison in comparisons:
        if not comparison.results:
            names = ", ".join(metric.name for metric in comparison.metrics)
            raise StagelmError(f"{comparison.file} has no row that {names} can be computed on.")
        for metric in comparison.metrics:
            rows = max((own.score.rows for own in comparison.results if own.metric == metric.name), default=0)
            if rows < len(comparison.keys):
                left_out = counted(len(comparison.keys) - rows, "row")
                log.warning(printable(f"{comparison.file}: {metric.name} does not apply to {left_out}"))
