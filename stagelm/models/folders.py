"""`RUN/model`: a folder that plain Transformers or PEFT opens, with a record of where its weights came from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import TokenizersBackend

from stagelm import __version__, files
from stagelm.errors import StagelmError, check_format, printable

FORMAT = 1
LORA_CONFIG, LORA_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LORA_BASE = "base_model_name_or_path"  # a key of that config

Record = dict[str, Any]


def model_folder(path: Path) -> Path:
    """The model that `path` stands for: a run's result, or the folder itself."""
    for folder in (path / "model", path):
        if (folder / "config.json").is_file() or has_lora(folder):
            return folder
    if (path / "model").is_dir():
        raise StagelmError(f"{path / 'model'} is damaged: it has neither config.json nor {LORA_CONFIG}.")
    if (path / "run.json").is_file():
        raise StagelmError(f"The run in {path} has no model yet. To finish it: stagelm fit --config {path}/config.yaml")
    raise StagelmError(f"{printable(str(path), 300)} is neither a run folder nor a model folder.")


def has_lora(folder: Path) -> bool:
    return (folder / LORA_CONFIG).is_file()


def read_record(folder: Path) -> Record:
    """Empty for a model that was not trained here."""
    if not (folder / files.RECORD).exists():
        return {}
    record = files.read_json(folder / files.RECORD, "versioned")
    check_format(record["format"], FORMAT, folder / files.RECORD)
    return files.checked(record, "model", folder / files.RECORD)


@contextmanager
def writing(folder: Path, record: Record) -> Iterator[Path]:
    """Yield an empty folder. Once it is filled, it gets the record and a model card, and becomes `folder`."""
    with files.atomic(folder) as partial:
        partial.mkdir()
        try:
            yield partial
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(str(error)) from error
        if record:
            checksums = {name: files.sha256(partial / name) for name in sorted(_needed_files(partial))}
            write_record(partial, {"format": FORMAT, "stagelm": __version__, **record, "checksums": checksums})
            library = "peft" if has_lora(partial) else "transformers"
            files.write_text(partial / "README.md", _model_card(record, library))


def write_record(folder: Path, record: Record) -> None:
    files.write_json(folder / files.RECORD, record)


def _needed_files(folder: Path) -> Iterator[str]:
    """Beside an adapter, a copy of its base is for plain Transformers alone."""
    spare = ["README.md", "config.json", "model*.safetensors*"] if has_lora(folder) else ["README.md"]
    return (file.name for file in folder.iterdir() if file.is_file() and not any(map(file.match, spare)))


def save_pretrained(folder: Path, model: Any, tokenizer: TokenizersBackend | None, **options: Any) -> None:
    """Of a Transformers or a PEFT model."""
    model.save_pretrained(folder, **options)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)  # PEFT leaves it out
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _model_card(record: Record, library: str) -> str:
    weights, tokenizer = record["weights"], record["tokenizer"]
    loss = "" if weights["valid_loss"] is None else f", validation loss {weights['valid_loss']:.4f}"
    facts = {
        "Origin": record["origin"],
        "Parameters": f"{record['parameters']:,}, of which {record['trained_parameters']:,} were trained",
        "Tokenizer": f"{tokenizer['source']}, {tokenizer['size']:,} tokens" if tokenizer else "none",
        "Weights": f"stage {weights['stage']}, step {weights['step']:,}{loss}",
        "Seed": record["seed"],
        "Tokens processed in the run": f"{record['processed_tokens']:,}",
        "Of which bore loss": f"{record['loss_tokens']:,}",
    }
    kind, task = ("decision", "text-classification") if "decider" in record else ("language", "text-generation")
    header = [f"library_name: {library}", f"pipeline_tag: {task}", "tags: [stagelm]"]
    if "draft" in record:  # no library on the hub loads it
        kind, header = "draft", ["tags: [stagelm, eagle3]"]
    lines = ["---", *header, "---", ""]
    lines += [f"# A {kind} model trained with stagelm {__version__}", ""]
    lines += [f"- {name}: {value}" for name, value in facts.items()]
    lines += ["", "| Stage | Use | File | SHA-256 |", "|---|---|---|---|"]
    lines += [f"| {file['stage']} | {file['use']} | {file['name']} | `{file['sha256']}` |" for file in record["data"]]
    return "\n".join(lines) + "\n"
