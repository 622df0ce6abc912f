"""`stagelm inspect`."""

import json
import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from transformers import TokenizersBackend

from stagelm import files
from stagelm.backbones import BackboneAdapter
from stagelm.batch import Example, common_prefix
from stagelm.datamodules.sampler import Pool
from stagelm.datamodules.stages import Stage, resolve_stages
from stagelm.datamodules.tokens import report
from stagelm.datamodules.tokens.cache import TokenCache
from stagelm.datamodules.tokens.corpus import StageCorpus
from stagelm.datamodules.tokens.example_files import ExampleFile, check_all
from stagelm.datamodules.tokens.masking import Masking
from stagelm.errors import StagelmError, UntrustedCodeError, at_least, counted, printable
from stagelm.models.source import ModelSource
from stagelm.reading.rows import Remark
from stagelm.reading.sources import Source
from stagelm.rollouts import Sample
from stagelm.tokenization import storage, training

_NAMED_ROWS = 10
_SHOWN_CHARACTERS = 1500  # of each stretch with or without loss
_SAMPLED_BATCHES = 30


def run(arguments: Namespace) -> None:
    at_least(0, examples=arguments.examples)
    settings = {name: getattr(arguments, name) for name in ("batch_size", "max_length", "valid")}
    keys = {
        name: getattr(arguments, name)
        for name in ("prompt_key", "answer_key", "text_key", "prompt_template", "answer_template")
    }
    [stage] = resolve_stages(None, Stage(arguments.file, **settings, **keys), Stage(epochs=1), arguments.encoding)
    sources = [source for entry in arguments.file for source in stage.sources([entry], "FILE")]
    adapter = None
    if arguments.tokenizer in training.KINDS:
        tokenizer = training.train_on(StageCorpus([stage], files.default_cache_dir()), arguments.tokenizer)
    else:
        tokenizer, adapter = _load(arguments.tokenizer, arguments.trust_remote_code)
    storage.set_template(tokenizer, arguments.chat_template, _mapping(arguments.chat_template_kwargs))
    cache = TokenCache(files.default_cache_dir(), tokenizer, adapter)
    masking = Masking(stage.max_length, arguments.loss_on, False, arguments.min_reward, arguments.reward_key)

    def open_file(source: Source) -> ExampleFile:
        of_pairs = source.as_preferences(arguments)
        own = Masking(stage.max_length, keep_prompts=True) if of_pairs else masking
        return cache.open(of_pairs or source, stage.content_hash(source), own)

    def load(sources: list[Source]) -> Pool:
        pool = Pool(list(map(open_file, sources)))
        check_all(pool.files, max_bad_share=1)
        return pool

    pool = load(sources)
    valid = load(stage.sources([arguments.valid], "--valid")) if arguments.valid else None
    out = sys.stderr if arguments.json else sys.stdout
    if arguments.json:
        for example, side in _examples(pool):
            row: dict[str, Any] = {
                "line": example.line,
                "tokens": example.tokens.tolist(),
                "loss_mask": (example.loss_mask * 1).tolist(),
            }
            row |= {"side": side} if side else {}
            print(json.dumps(row | ({"file": example.file} if len(pool.files) > 1 else {})))
    else:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        print(f"Tokens that bear loss are {'green' if colour else 'in [[brackets]]'}.\n")
        for example, side in _examples(pool, arguments.examples):
            print(
                printable(f"{example.file}:{example.line} {side}".rstrip()),
                report.marked(example, tokenizer, colour, _SHOWN_CHARACTERS),
                sep="\n",
                end="\n\n",
            )
    print(*_report(pool, valid, arguments.batch_size, arguments.reward_key), sep="\n", file=out)


def _examples(pool: Pool, most: int = sys.maxsize) -> Iterator[tuple[Example, str]]:
    """Each with its side, if it is of a preference. A pair counts as one."""
    for file in pool.files:
        for i, (part, is_rejected) in enumerate(file.index[["part", "is_rejected"]]):
            most -= not (part and is_rejected)
            if most < 0:
                return
            yield file[i], ("rejected" if is_rejected else "chosen") * _has_sides(file)


def _has_sides(file: ExampleFile) -> bool:
    return not file.summary.shapes.keys().isdisjoint(("preference", "labelled answer"))


def _mapping(text: str | None) -> dict[str, Any] | None:
    with suppress(yaml.YAMLError):
        value = yaml.safe_load(text or "null")
        if value is None or isinstance(value, dict):
            return value
    raise StagelmError(f"--chat_template_kwargs is {printable(str(text), 60)}, but should be as in '{{name: value}}'.")


def _load(name: str, trust_remote_code: bool) -> tuple[TokenizersBackend, BackboneAdapter | None]:
    """The adapter is for rows with media. A tokenizer may come without a model."""
    try:
        source = ModelSource(name, trust_remote_code=trust_remote_code)
        adapter = source.adapter
    except UntrustedCodeError:
        raise
    except StagelmError:
        return storage.load_tokenizer(name, None, trust_remote_code), None
    return source.tokenizer, adapter


def _report(pool: Pool, valid: Pool | None, batch_size: int, reward_key: str | None) -> Iterator[str]:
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
    yield from (
        line for file in pool.files if "rollout" in file.summary.shapes for line in _rollouts(file.path, reward_key)
    )
    repeated = "Repeated prompts" if any(map(_has_sides, pool.files)) else "Duplicates"
    yield f"{repeated}: {counted(len(repeats), 'row')}{_first(pool, repeats)}"
    yield f"Common prefixes save {_prefix_saving(pool, batch_size):.0%} of the tokens, in batches of {batch_size}"
    if valid:
        valid_rows = np.flatnonzero(valid.column("part") == 0)
        seen = valid_rows[np.isin(valid.column("digest")[valid_rows], digests)]
        yield f"\nValidation, {report.overview(valid.files)}"
        yield from report.losses(valid.files, _NAMED_ROWS)
        yield f"Overlap: {len(seen):,} of {counted(len(valid_rows), 'row')} also in training{_first(valid, seen)}"


def _rollouts(path: Path, reward_key: str | None) -> Iterator[str]:
    """Of all the rollouts in a file, learned or not."""
    statuses, rewards = Counter[str](), []
    for entry in Source(path).samples():
        if not isinstance(entry, Remark) and entry.rollout:
            with suppress(StagelmError):
                sample = Sample.from_dict(entry.rollout)
                statuses[sample.status] += 1
                rewards.append(sample.reward_value(reward_key))
    yield printable(f"Rollouts in {path.name}: {', '.join(f'{n:,} {status}' for status, n in statuses.most_common())}")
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
