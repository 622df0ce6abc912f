"""`evaluate`: models side by side, with intervals and a report."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from stagelm import files
from stagelm.datamodules.stages import DataSetting
from stagelm.errors import StagelmError, counted, printable
from stagelm.evaluation import curves, defaults, outputs
from stagelm.evaluation.comparison import Comparison, Entry, Ranking
from stagelm.evaluation.metrics import Metric, named
from stagelm.generation.generator import with_system
from stagelm.generation.served import is_served
from stagelm.jobs import overlap
from stagelm.jobs.boundary import job, use_threads
from stagelm.jobs.evaluate import deciders, language_models, preferences, served
from stagelm.jobs.evaluate.options import Options
from stagelm.jobs.evaluate.reading import Input, read_inputs
from stagelm.models.source import Model, ModelSource
from stagelm.reading.twins import key_of, prompt_key
from stagelm.runs.run import Run

log = logging.getLogger(__name__)

_OF_SCOPE = ("out_of_scope_caught", "false_alarms")


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Models side by side. As text, it is the table that the command prints."""

    comparisons: list[Comparison]

    @property
    def scores(self) -> list[dict[str, Any]]:
        """As `scores.json`: `model`, `file`, `metric`, `value`, `low`, `high`, `rows` and `in_training_data`."""
        return outputs.scores(self.comparisons)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """As `rows.jsonl`: each model's response to each row, with its scores."""
        return [row for comparison in self.comparisons for row in comparison.rows()]

    @property
    def rankings(self) -> list[Ranking]:
        """For each file, with several models: the `best` by a `metric`, and its `gaps` to the others."""
        return [comparison.ranking for comparison in self.comparisons if comparison.ranking]

    def __repr__(self) -> str:
        tables = outputs.table(self.comparisons), outputs.coverage_table(self.comparisons)
        rankings = (f"{printable(r.file)}: {r}" if self.comparisons[1:] else str(r) for r in self.rankings)
        return "\n\n".join(filter(None, [*tables, *rankings]))


@job()
def evaluate(
    models: Model | Sequence[Model],
    input: DataSetting,
    *,
    metrics: str | Sequence[str] = (),
    output: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Evaluation:
    """Score models side by side, with intervals. Each is loaded once, and is let go before the next is loaded.

    Args:
        models: Runs, model folders, hub names, modules, or served models as openai:NAME. They are compared with one
            that another was tuned from, or else with the first.
        input: Files, globs, folders or rows, with answers.
        metrics: Their names, or your function as module:function. Left out: those that suit the answers.
        output: A folder for `scores.json`, `rows.jsonl` and `report.html`.
        **options: Those of `Options`, and the keys of rows as in `inspect`.
    """
    settings = Options.of(options)
    use_threads(settings.threads)
    output = files.output_path(output) if output else None
    if output and (output.is_file() or any((output / name).exists() for name in outputs.NAMES)):
        raise StagelmError(
            f"--output {output} holds an evaluation already, or is a file. Choose a new one, or remove it."
        )
    names = ",".join([metrics] if isinstance(metrics, str) else metrics).split(",")
    asked = [named(name) for name in dict.fromkeys(names) if name]
    given: list[Any] = list(models) if isinstance(models, list | tuple) else [models]
    places, sources = _open_all(given, settings)
    servers = served.open_all([name for name in places if name not in sources], list(sources.values()), settings)
    inputs = read_inputs(input, settings, list(sources.values()), bool(servers))
    chosen = [asked or default_metrics(file, list(sources.values()), settings) for file in inputs]
    runs = {name: run for name, source in sources.items() if (run := Run.around(source.folder))}
    runs = {name: run for name, run in runs.items() if run.history_file.exists() or run.config_file.exists()}
    systems = _system_prompts(sources, inputs, settings.system)
    found = {name: served.answer(name, *server, inputs, chosen, settings) for name, server in servers.items()}
    for name, source in sources.items():
        log.info(printable(f"Evaluating {name}"))
        found[name] = entries_of(name, source, inputs, chosen, replace(settings, system=systems[name]))
        _mark_trained_rows(source, found[name], inputs, systems[name])
    entries = [found[name] for name in places]
    for i in range(len(inputs)) if not asked else ():
        if any(a.is_out_of_scope and a.is_flagged is not None for e in entries for a in e[i].answers.values()):
            chosen[i] += map(named, _OF_SCOPE)
    bases = (name for name, is_base in zip(sources, _are_bases(list(sources.values())), strict=True) if is_base)
    baseline = places.index(next(bases, places[0]))
    comparisons = [Comparison(file.name, [e[i] for e in entries], chosen[i], baseline) for i, file in enumerate(inputs)]
    _check(comparisons)
    if output:
        outputs.write(output, comparisons, {name: _curves(run, sources[name]) for name, run in runs.items()})
        log.info(f"See the rows: {output / 'report.html'}")
    return Evaluation(comparisons)


def entries_of(
    name: str, source: ModelSource, inputs: Sequence[Input], metrics: Sequence[Sequence[Metric]], options: Options
) -> list[Entry]:
    if "decider" in source.record:
        return deciders.answer(name, source, inputs, options)
    entries = language_models.answer(name, source, inputs, metrics, options)
    preferences.add_rewards(source, entries, inputs, metrics, options)
    return entries


def _open_all(models: list[Any], options: Options) -> tuple[list[str], dict[str, ModelSource]]:
    """All their names, and the local ones. Whatever is wrong with any shows before the first has been run."""
    names = [f"{type(m).__name__} {n}" if isinstance(m, torch.nn.Module) else str(m) for n, m in enumerate(models, 1)]
    sources = {}
    for name, model in ((name, model) for name, model in zip(names, models, strict=True) if not is_served(model)):
        source = ModelSource.named(model, options.trust_remote_code)
        if source.lora_folder and options.base:
            source = ModelSource.named(model, options.trust_remote_code, options.base)
        if not source.is_onnx:
            source.config()
        sources[name] = source
    if not names:
        raise StagelmError("There is no model to evaluate. Name one or more.")
    if options.base and not any(source.lora_folder for source in sources.values()):
        raise StagelmError("--base says where an adapter's base is, but none of the models is an adapter.")
    return list(dict.fromkeys(names)), sources


def default_metrics(file: Input, sources: list[ModelSource], options: Options) -> list[Metric]:
    names = defaults.metrics_for([row.expected for row in file.rows if row.expected is not None])
    if file.has_sides:
        names = ["accuracy"] if any(row.rejected for row in file.rows) else []
        if any("reference" in source.record for source in sources):
            names.append("reward_accuracy")
        names.append("repetition")
    elif any("decider" in source.record for source in sources):
        names = ["accuracy", "macro_f1"]
    if options.json_schema and file.rows:
        names.append("json")
    return [named(name) for name in dict.fromkeys(["loss", *names] if sources else names)]


def _mark_trained_rows(
    model: ModelSource, entries: Sequence[Entry], inputs: Sequence[Input], system: str | None
) -> None:
    trained = overlap.trained_prompts(model.folder)
    for entry, file in zip(entries, inputs, strict=True):
        if entry.is_a_decider:
            tested = [(key, prompt_key(answer.prompt)) for key, answer in entry.answers.items()]
        else:
            tested = [(row.key, key_of(row.parsed.content)) for row in file.rows]
            tested += [(r.key, key_of(with_system(r.conversation, system))) for r in file.rows if r.conversation]
        entry.trained_on = {key for key, prompt in tested if prompt in trained.keys}
        entry.knows_its_data = bool(model.record) and trained.is_complete
        file.name_rows(entry.trained_on, f"also in the training data of {entry.model}, which flatters its scores")


def _curves(run: Run, model: ModelSource) -> curves.Curves:
    with suppress(StagelmError):
        return curves.read(run.tensorboard, lambda: run.history, model.record.get("weights", {}).get("step"))
    return curves.Curves("epoch", {}, [])


def _system_prompts(
    sources: dict[str, ModelSource], inputs: Sequence[Input], given: str | None
) -> dict[str, str | None]:
    """All models get that of the tuned runs. Only where those disagree does each keep the one that it learned."""
    if given is not None:
        return dict.fromkeys(sources, given)
    tuned = [name for name, is_base in zip(sources, _are_bases(list(sources.values())), strict=True) if not is_base]
    learned = {name: system for name in tuned if (system := sources[name].record.get("system"))}
    systems = {name: learned.get(name, next(iter(learned.values()), None)) for name in sources}
    if any(row.conversation and row.conversation.messages[0]["role"] != "system" for f in inputs for row in f.rows):
        for system in dict.fromkeys(learned.values()):
            names = ", ".join(name for name in systems if systems[name] == system)
            log.info(printable(f'For {names}, rows without a system prompt get that of training: "{system}"', 300))
    return systems


def _are_bases(sources: Sequence[ModelSource]) -> list[bool]:
    """For each model, whether another was tuned from it."""
    bases = {source.base.name if source.lora_folder else source.record.get("base") for source in sources}
    bases = {str(Path(name).resolve()) if Path(name).exists() else name for name in bases if name}
    places = [None if s.lora_folder else str(s.folder.resolve()) if s.folder else s.base.name for s in sources]
    return [place in bases for place in places]


def _check(comparisons: Sequence[Comparison]) -> None:
    for comparison in comparisons:
        if not comparison.results:
            names = ", ".join(metric.name for metric in comparison.metrics)
            raise StagelmError(f"{comparison.file} has no row that {names} can be computed on.")
        for metric in comparison.metrics:
            rows = max((result.score.rows for result in comparison.results if result.metric == metric.name), default=0)
            if rows < len(comparison.keys) and not (rows and metric.name in _OF_SCOPE):
                left_out = counted(len(comparison.keys) - rows, "row")
                log.warning(printable(f"{comparison.file}: {metric.name} does not apply to {left_out}"))
