"""`inspect`: what would be learned from some data."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import numpy as np
from transformers import TokenizersBackend

from stagelm import files
from stagelm.batch import Example, common_prefix
from stagelm.buckets.mirror import local
from stagelm.datamodules.sampler import Pool
from stagelm.datamodules.stages import DataSetting, Stage, resolve_stages
from stagelm.datamodules.tokens import report
from stagelm.datamodules.tokens.cache import TokenCache
from stagelm.datamodules.tokens.corpus import StageCorpus
from stagelm.datamodules.tokens.example_files import ExampleFile, check_all
from stagelm.decisions.layout import EncodedRecord
from stagelm.encoding import storage, training
from stagelm.encoding.decoding import decode
from stagelm.encoding.masking import LossOn, Masking
from stagelm.errors import StagelmError, UntrustedCodeError, at_least, counted, one_of, printable
from stagelm.jobs import overlap
from stagelm.jobs.boundary import job
from stagelm.jobs.parts import Parts, as_list
from stagelm.jobs.session import Session, run_job
from stagelm.models.adapters.base import BackboneAdapter
from stagelm.models.source import ModelSource
from stagelm.reading.json_values import as_written
from stagelm.reading.keys import Keys, PreferenceKeys
from stagelm.reading.rows import Notice
from stagelm.reading.sources import Source, as_entries
from stagelm.rollouts import Sample
from stagelm.rollouts.prompts import Prompt

_NAMED_ROWS, _NAMED_LABELS = 10, 100
_SHOWN_CHARACTERS = 1500  # of each stretch with or without loss
_SAMPLED_BATCHES = 30


@dataclass(frozen=True, repr=False)
class Inspection:
    """What would be learned from some data. As text, it is a few examples and the report.

    Attributes:
        report: Shapes, lengths, rows that are skipped or cut, duplicates, and the overlap with validation.
        lengths: The tokens of each example.
        notices: For each action, such as `skipped` or `prompt cut`, the number of rows.
    """

    report: str
    lengths: list[int]
    notices: dict[str, int]
    _pool: Pool
    _tokenizer: TokenizersBackend
    _shown: int

    @property
    def files(self) -> list[Path]:
        return [file.path for file in self._pool.files]

    def examples(self, rows: int = sys.maxsize) -> Iterator[tuple[Any, str]]:
        """Those of the first rows, or of all; each with its side, chosen or rejected, if it is of a preference."""
        for file in self._pool.files:
            for i, (part, is_rejected) in enumerate(file.index[["part", "is_rejected"]]):
                rows -= not (part and is_rejected)
                if rows < 0:
                    return
                yield file[i], "" if not _has_sides(file) else "rejected" if is_rejected else "chosen"

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each example's `line`, and its `tokens` and `loss_mask`; of a classifier's, its `text` and `label`."""
        for example, side in self.examples():
            row: dict[str, Any] = {"line": example.line}
            if isinstance(example, EncodedRecord):
                row |= {"text": example.text, "label": example.labels()}
            elif isinstance(example, Prompt):
                row |= {"tokens": example.tokens, "label": example.label}
            else:
                row |= {"tokens": example.tokens.tolist(), "loss_mask": example.loss_mask.astype(int).tolist()}
            yield row | ({"side": side} if side else {}) | ({"file": example.file} if self.files[1:] else {})

    def text(self, colour: bool = False) -> str:
        examples = list(self.examples(self._shown))
        has_masks = any(isinstance(example, Example) for example, _ in examples)
        parts = [f"Tokens that bear loss are {'green' if colour else 'in [[brackets]]'}."] if has_masks else []
        for example, side in examples:
            parts.append(printable(f"{example.file}:{example.line} {side}".rstrip()) + f"\n{self._of(example, colour)}")
        return "\n\n".join([*parts, self.report])

    def _of(self, example: Any, colour: bool) -> str:
        if isinstance(example, Example):
            return report.marked(example, self._tokenizer, colour, _SHOWN_CHARACTERS)
        is_a_text = isinstance(example, EncodedRecord)
        text = example.text if is_a_text else decode(self._tokenizer, example.tokens)
        label = example.labels() if is_a_text else as_written(example.label)
        return f"{report.shortened(text, _SHOWN_CHARACTERS)}\nlabel: {report.shortened(label, _SHOWN_CHARACTERS)}"

    __str__ = __repr__ = text


def inspect(
    file: DataSetting = None,
    *,
    config: Parts = None,
    tokenizer: str | os.PathLike[str] | None = None,
    examples: int = 3,
    preferences: bool | None = None,
    trust_remote_code: bool = False,
    **settings: Any,
) -> Inspection:
    """Show what `fit` would learn with a config, or what files or rows would teach with a tokenizer alone.

    Args:
        file: Files, globs, folders or rows. With a config, they take the place of `data.train`.
        config: As for `fit`, whose other arguments it then takes too.
        tokenizer: Without a config: a run, a folder or a hub name; or bpe or hybrid, to train one on the data.
        examples: How many to show.
        preferences: Without a config: read the rows as `PreferenceData` does. By default, pairs are.
        trust_remote_code: Run the code that comes with the model or its tokenizer.
        **settings: Those of the datamodule, such as `valid`, `max_length` and `prompt_key`.
    """
    at_least(0, examples=examples)
    if bool(config) == bool(tokenizer):
        raise StagelmError(
            "Give either --config, with the recipe and flags of your fit, or --tokenizer: a model, bpe or hybrid."
        )
    if tokenizer:
        with job():
            return _with_tokenizer(file, os.fspath(tokenizer), examples, preferences, trust_remote_code, **settings)
    sections = {
        name: settings.pop(name) for name in ("model", "data", "run_dir", "seed_everything") if name in settings
    }
    data = settings | ({"train": file} if as_entries(file, "file") else {})
    on_one_device = {"trainer": {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto"}}
    parts = [{"run_dir": "runs/inspected"}, *as_list(config), sections or None, {"data": data} if data else None]
    return run_job("inspect", partial(_with_config, examples), parts, trust_remote_code, on_one_device)


def _with_config(examples: int, session: Session) -> Inspection:
    data = session.data
    data.trainer, data.is_quiet = session.trainer, True
    data.trained_before = overlap.trained_prompts(session.config.get("model.base"))
    data.setup("fit")
    stage, pools = data.stage_files[-1], data.pools()
    sources = list(dict.fromkeys(source for stage in data.stage_files for entry in stage.train for source in entry))
    lines = _report(*pools, sources, stage.batch_size, session.config.get("data.reward_key"))
    return _inspection(lines, pools[0], session.model.tokenizer, examples)


def _with_tokenizer(
    file: DataSetting,
    tokenizer: str,
    examples: int,
    preferences: bool | None,
    trust_remote_code: bool,
    *,
    max_length: int = 131_072,
    valid: DataSetting = None,
    batch_size: int = 64,
    loss_on: LossOn = "assistant",
    min_reward: float | None = None,
    reward_key: str | None = None,
    chat_template: str | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    encoding: str | None = None,
    **keys: Any,
) -> Inspection:
    one_of(get_args(LossOn), loss_on=loss_on)
    entries = as_entries(file, "file")
    if not entries:
        raise StagelmError("There is nothing to inspect. Name a file.")
    shared = Stage(entries, valid=valid, batch_size=batch_size, max_length=max_length)
    [stage] = resolve_stages(None, shared, Stage(epochs=1), encoding, (), Keys.named(**keys))
    sources, cache_dir = stage.sources(entries, "FILE"), files.default_cache_dir()
    if tokenizer in training.KINDS:
        loaded, adapter = training.train_on(StageCorpus([stage], cache_dir), tokenizer), None
    else:
        loaded, adapter = _load(tokenizer, trust_remote_code)
    storage.set_template(loaded, chat_template, chat_template_kwargs)
    cache = TokenCache(cache_dir, loaded, adapter)

    def load(sources: list[Source]) -> Pool:
        opened = []
        for source in (source.as_preferences(preferences) for source in sources):
            masking = Masking(max_length, loss_on, False, min_reward, reward_key)
            masking = Masking(max_length, keep_prompts=True) if isinstance(source.keys, PreferenceKeys) else masking
            opened.append(cache.open(source, stage.content_hash(source), masking))
        check_all(opened, max_bad_share=1)
        return Pool(opened)

    pool = load(sources)
    lines = _report(pool, load(stage.valid) if stage.valid else None, sources, batch_size, reward_key)
    return _inspection(lines, pool, loaded, examples)


def _inspection(lines: Iterator[str], pool: Pool, tokenizer: TokenizersBackend, examples: int) -> Inspection:
    notices = sum((file.summary.actions for file in pool.files), Counter())
    return Inspection("\n".join(lines), pool.column("length").tolist(), dict(notices), pool, tokenizer, examples)


def _has_sides(file: ExampleFile) -> bool:
    return not file.summary.shapes.keys().isdisjoint(("preference", "labelled answer"))


def _load(name: str, trust_remote_code: bool) -> tuple[TokenizersBackend, BackboneAdapter | None]:
    """The adapter is for rows with media. A tokenizer may come without a model."""
    name = str(local(name))
    try:
        source = ModelSource(name, trust_remote_code=trust_remote_code)
        adapter = source.adapter
    except UntrustedCodeError:
        raise
    except StagelmError:
        return storage.load_tokenizer(name, None, trust_remote_code), None
    return source.tokenizer, adapter


def _report(
    pool: Pool, valid: Pool | None, sources: list[Source], batch_size: int, reward_key: str | None
) -> Iterator[str]:
    yield report.overview(pool.files)
    lengths = pool.column("length")
    yield f"\nTokens in an example: least {lengths.min():,}, median {int(np.median(lengths)):,}, most {lengths.max():,}"
    yield from _histogram(lengths)
    yield ""
    if not any(file.summary.actions for file in pool.files):
        yield "No row is skipped or cut."
    yield from report.losses(pool.files, _NAMED_ROWS)
    rows = np.flatnonzero(pool.column("part") == 0)
    digests = pool.column("digest")[rows]
    repeats = np.delete(rows, np.unique(digests, return_index=True)[1])
    for source, file in zip(sources, pool.files, strict=False):
        if "rollout" in file.summary.shapes:
            yield from _rollouts(source, reward_key)
    repeated = "Repeated prompts" if any(map(_has_sides, pool.files)) else "Duplicates"
    yield f"{repeated}: {counted(len(repeats), 'row')}{_first(pool, repeats)}"
    [first] = pool.examples(rows[:1])
    if isinstance(first, Example):
        yield f"Common prefixes save {_prefix_saving(pool, batch_size):.0%} of the tokens, in batches of {batch_size}"
    elif isinstance(first, EncodedRecord):
        counts = Counter(record.labels() for record in pool.examples(rows))
        listed = ", ".join(f"{label} ({count:,})" for label, count in counts.most_common(_NAMED_LABELS))
        yield printable(f"Rows by label: {listed}{', ...' if len(counts) > _NAMED_LABELS else ''}")
    if valid:
        valid_rows = np.flatnonzero(valid.column("part") == 0)
        seen = valid_rows[np.isin(valid.column("key")[valid_rows], pool.column("key"))]
        yield f"\nValidation, {report.overview(valid.files)}"
        yield from report.losses(valid.files, _NAMED_ROWS)
        yield f"Overlap: {len(seen):,} of {counted(len(valid_rows), 'row')} also in training{_first(valid, seen)}"


def _rollouts(source: Source, reward_key: str | None) -> Iterator[str]:
    """Of all the rollouts in a file, learned or not."""
    statuses, rewards = Counter[str](), []
    for entry in source.samples():
        if not isinstance(entry, Notice) and entry.rollout:
            with suppress(StagelmError):
                sample = Sample.from_dict(entry.rollout)
                statuses[sample.status] += 1
                rewards.append(sample.reward_value(reward_key))
    yield printable(
        f"Rollouts in {source.path.name}: {', '.join(f'{n:,} {status}' for status, n in statuses.most_common())}"
    )
    if rewards:
        yield f"Rewards: least {min(rewards):g}, mean {np.mean(rewards):.3g}, most {max(rewards):g}"


def _first(pool: Pool, numbers: np.ndarray) -> str:
    return "".join(printable(f", the first at {example.file}:{example.line}") for example in pool.examples(numbers[:1]))


def _histogram(lengths: np.ndarray) -> Iterator[str]:
    least = int(lengths.min())
    width = -(-(int(lengths.max()) - least + 1) // 8)
    counts = np.bincount((lengths - least) // width)
    for i, count in enumerate(counts):
        span = f"{least + i * width:,}-{least + (i + 1) * width - 1:,}"
        yield f"{span:>15} {count:>9,} {'#' * -(-40 * int(count) // int(counts.max()))}".rstrip()


def _prefix_saving(pool: Pool, batch_size: int) -> float:
    sample = np.random.default_rng(0).permutation(len(pool))[: _SAMPLED_BATCHES * batch_size]
    shared = total = 0
    for start in range(0, len(sample), batch_size):
        inputs = sorted(
            (e.tokens[:-1] for e in pool.examples(sample[start : start + batch_size]) if not e.media),
            key=np.ndarray.tobytes,
        )
        shared += sum(common_prefix(a, b) for a, b in pairwise(inputs))
        total += sum(map(len, inputs))
    return shared / max(total, 1)
