"""What earlier releases stored, brought up to date as it is read. No other code asks how old a run is.

A setting that a later release adds is absent from what is stored, and then gets its default. Where that default
would change an earlier run, the value that keeps the run as it was belongs here.
"""

import glob
import hashlib
import io
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from stagelm import files
from stagelm.errors import StagelmError, check_format
from stagelm.load_errors import explained
from stagelm.reading import tables
from stagelm.reading.finding import find_files
from stagelm.reading.sources import Source
from stagelm.reading.text_files import open_text

log = logging.getLogger(__name__)

RUN_FORMAT = CHECKPOINT_FORMAT = 2
READER = 3  # the version of the rules by which files become rows


Json = dict[str, Any]

_SIZES = ("epochs", "lr", "batch_size", "max_length")
_TABLE_KEYS = ("label_key", "multi_label", "label_columns", "usual_text_key")
_FIRST_READERS_FILES = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|txt|parquet)(\.gz)?", re.IGNORECASE)


def config(values: Json) -> Json:
    """Of a flat config that 0.1 wrote. Its NFKC gave way unless `normalize_answers` was set."""
    values = dict(values)
    if values.pop("model.normalize_answers", None) is False and values.get("model.normalization") == "nfkc":
        values["model.normalization"] = "none"
    if values.get("model.router_loss_weight", 0) is None:
        values["model.router_loss_weight"] = 0.0
    if values.get("data.holdout_by_class", True) is None:  # what that meant depends on the base
        del values["data.holdout_by_class"]
    return values


def run_record(record: Json, source: Path, stored: Callable[[], tuple[Json, Json]]) -> Json:
    """`stored` gives the run's flat config and one of its checkpoints, each empty if it is gone."""
    if record["format"] == 1 and isinstance(record.get("settings"), dict):
        settings = _settings(record["settings"], *stored())
        record = {"reader": 1, "path": None, "finished_stages": 0} | record | {"format": 2, "settings": settings}
        if record["reader"] == 1:
            settings["values"]["data.max_bad_share"] = 1.0  # rows that it learned may count as bad today
    if record["format"] != 1:  # which by now is a damaged one
        check_format(record["format"], RUN_FORMAT, source)
    return record


def checkpoint(stored: Json, source: object) -> Json:
    """In place."""
    state = stored.get("stagelm", {"format": CHECKPOINT_FORMAT})
    if state["format"] == 1:
        state |= {"marker_ids": [], "base_fingerprint": None, "teacher_fingerprint": None} | state | {"format": 2}
        state["ledger"]["step"] = stored["global_step"]
        monitor = ["valid/reward", "max"] if state["module"] == "GRPO" else ["valid/loss", "min"]
        for callback in stored.get("callbacks", {}).values():
            if "scores" in callback:  # BestCheckpoint's were of a loss, which for a policy was minus its reward
                callback.setdefault("monitor", monitor)
                callback |= {"min_examples": 0, "undecided": []}  # it chose on any number of examples
        hparams = stored.get("hyper_parameters", {})
        upgraded = config(
            {"model.normalize_answers": False} | {f"model.{name}": value for name, value in hparams.items()}
        )
        hparams.clear()
        hparams.update({name.removeprefix("model."): value for name, value in upgraded.items()})
        if "stagelm_settings" in stored:
            stored["stagelm_settings"] = _settings(stored["stagelm_settings"], {}, stored)
    check_format(state["format"], CHECKPOINT_FORMAT, source)
    return stored


def _settings(old: Json, run_config: Json, stored: Json) -> Json:
    """Format 1 had one dict, with keys such as "stage 2 lr", and with null for what a default was to decide."""
    values, checksums, stages = {}, {}, dict[int, Json]()
    for name, value in old.items():
        in_stage = re.fullmatch(r"stage (\d+) (\w+).*", name)
        if in_stage and in_stage[2] in _TABLE_KEYS:
            values[f"data.{in_stage[2]}"] = bool(value) if in_stage[2] == "multi_label" else value
        elif in_stage:
            stages.setdefault(int(in_stage[1]), {})[in_stage[2]] = value
        elif name in ("data.chat_template", "data.options") or str(value).startswith("SHA-256 "):
            checksums[name] = value
        elif name == "optimizer" and isinstance(value, dict):
            values[name] = value.get("class_path")
            values |= {f"optimizer.{key}": item for key, item in value.get("init_args", {}).items()}
        else:
            values[name] = value
    values = config(run_config | values | {"model.normalize_answers": run_config.get("model.normalize_answers", False)})
    values.pop("data.usual_text_key", None)
    listed = values.get("data.stages") or [{}] * len(stages)
    for name in _SIZES:
        taken = {
            stage.get(name) for given, stage in zip(listed, stages.values(), strict=False) if given.get(name) is None
        }
        if len(taken) == 1:
            values[f"data.{name}"] = taken.pop()
    state, hparams = stored.get("stagelm", {}), stored.get("hyper_parameters", {})
    monitors = [callback["monitor"][0] for callback in stored.get("callbacks", {}).values() if "scores" in callback]
    decided = {
        "trainer.gradient_clip_val": 1.0,
        "best_checkpoint.monitor": monitors[0] if monitors else None,
        "model.lora_rank": hparams.get("lora_rank"),
        "model.router_loss_weight": 0.0 if "model.lora_rank" in values else None,
        "data.holdout_by_class": "pooling" in state["layout"] if "layout" in state else None,
    }
    values |= {name: value for name, value in decided.items() if values.get(name) is None}
    values = {name: value for name, value in values.items() if value is not None or name not in decided}
    return {"values": values, "checksums": checksums, "stages": list(stages.values()), "given": [], "recipes": []}


def base_checksum(result: Path) -> str | None:
    """Before results had a fingerprint of their base, the run's settings had its checksum."""
    with suppress(StagelmError, OSError, LookupError, TypeError):
        settings = files.read_json(result.parent / "run.json")["settings"]
        return settings.get("checksums", settings)["model.base"]
    return None


def is_checksum_of(stored: Any, model: Path) -> bool:
    """The settings of 0.1 knew a base or a teacher by the bytes of its files."""
    if not (str(stored).startswith("SHA-256 ") and model.is_dir()):
        return False
    return stored == f"SHA-256 {files.digest([_sha256(file) for file in sorted(model.glob('*.safetensors'))])[:12]}"


def checksum_like(stored: str, file: Path) -> str:
    """The results of 0.1 had a bare SHA-256 of each file."""
    return files.checksum(file) if ":" in stored else _sha256(file)


def _sha256(file: Path) -> str:
    return files.until_changed(file, "sha256", lambda: files.sha256(file))


def sampled_fingerprint(paths: Sequence[Path], more: Sequence[str]) -> str:
    """That of 0.1: three rows of each weight, at bf16's precision."""
    digests = list(more)
    for path in paths:
        with explained("weights", path), safe_open(path, "pt") as stored:
            for weight in map(stored.get_slice, stored.keys()):
                shape = weight.get_shape()
                if shape and all(shape):
                    some = (0, shape[0] // 2, shape[0] - 1)
                    rows = torch.cat([weight[:]] if len(shape) == 1 else [weight[i : i + 1] for i in some])
                    digests.append(hashlib.sha256(rows.bfloat16().view(torch.int16).numpy().tobytes()).hexdigest())
    return files.digest(sorted(digests))


def is_outdated_card(text: str) -> bool:
    """As 0.1 wrote it, and unedited. It named no licence, and offered a decision model to pipelines."""
    return bool(re.fullmatch(r"---\n(.+\n){1,3}---\n\n# A .* stagelm 0\.1\S*\n\n(- .*\n){7}\n(\|.*\n)+", text))


def keep_reading(reader: int, data: Any) -> None:
    """A run goes on with the examples that it began with, and so is measured on the rows that it held out."""
    if reader < 3:
        data.read_leniently()


def keep_files(reader: int, stages: list[Any]) -> None:
    """A run of reader 1 goes on with the files and headers that it began with. `stages` are its `StageFiles`."""
    if reader == 1:
        log.warning("An earlier release began this run. From here on, its rows are read as this one reads them.")
        for stage in stages:
            found = zip(stage.entries, stage.train, strict=True)
            stage.train = [
                [_FirstReader(path, stage.keys, stage.encoding) for path in _files(*entry)] for entry in found
            ]


def _files(entry: str, today: list[Source]) -> list[Path]:
    if Path(entry).is_dir():
        paths = [Path(name) for name in glob.glob(f"{glob.escape(entry)}/**", recursive=True)]  # noqa: PTH207
        reserved = set(find_files(entry, "train")) - {source.path for source in today}  # for validation or testing
        return sorted(path for path in paths if _FIRST_READERS_FILES.fullmatch(path.name) and path not in reserved)
    return [source.path for source in today]


class _FirstReader(Source):
    """It took the line with most known names for a CSV's header, even one that stood under a row of other names."""

    def _text_rows(self) -> Iterator[Any]:
        try:
            yield from super()._text_rows()
        except tables.NoHeaderError:
            with open_text(self.path, self.encoding) as file:
                lines = file.readlines()
            known = [sum(map(self.keys.knows, re.findall(r"\w+", line))) for line in lines[: tables.HEADER_LINES]]
            start = known.index(max(known))
            text = io.TextIOWrapper(io.BytesIO(("\n" * start + "".join(lines[start:])).encode()), "utf-8")
            yield from tables.read_csv(text, self.path, self.keys)
