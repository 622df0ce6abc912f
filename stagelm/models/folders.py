"""`RUN/model`: a folder that plain Transformers or PEFT opens, with a record of where its weights came from."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import TokenizersBackend

from stagelm import __version__, files
from stagelm.buckets.mirror import shown
from stagelm.errors import StagelmError, check_format, printable
from stagelm.models.cards import model_card

FORMAT = 1
CARD = "README.md"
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
        run = shown(path)
        raise StagelmError(f"The run in {run} has no model yet. To finish it: stagelm fit --config {run}/config.yaml")
    raise StagelmError(f"{printable(shown(path), 300)} is neither a run folder nor a model folder.")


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
            held = sorted(file for file in partial.iterdir() if file.is_file() and file.name != CARD)
            checksums = {file.name: files.checksum(file) for file in held}
            stored = {"format": FORMAT, "stagelm": __version__, **record, "checksums": checksums}
            files.write_json(partial / files.RECORD, stored)
            if not (partial / CARD).exists():
                files.write_text(partial / CARD, model_card(stored, has_lora(partial)))
        for file in filter(Path.is_file, partial.rglob("*")):  # safetensors ignores the umask, which the folder shows
            with suppress(OSError):  # some file systems have no modes
                file.chmod(partial.stat().st_mode & 0o666)


def is_spare(file: Path) -> bool:
    """Beside an adapter, a copy of its base is for plain Transformers alone."""
    return has_lora(file.parent) and (file.name == "config.json" or file.match("model*.safetensors*"))


def save_pretrained(folder: Path, model: Any, tokenizer: TokenizersBackend | None, **options: Any) -> None:
    """Of a Transformers or a PEFT model."""
    model.save_pretrained(folder, **options)
    (folder / CARD).unlink(missing_ok=True)  # PEFT's is a blank form, with the base's path
    if model.can_generate():
        model.generation_config.save_pretrained(folder)  # PEFT leaves it out
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
