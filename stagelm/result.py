"""`RUN/model`: a folder that plain Transformers opens, with a record of where its weights came from."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, PreTrainedModel, TokenizersBackend

from stagelm import __version__, files
from stagelm.errors import StagelmError, check_format, printable

FORMAT = 1
_RECORD = "stagelm.json"


def model_folder(path: Path) -> Path:
    """The model that `path` stands for: a run's result, or the folder itself."""
    for folder in (path / "model", path):
        if (folder / "config.json").is_file():
            return folder
    if (path / "run.json").is_file():
        raise StagelmError(f"The run in {path} has no model yet. To finish it: stagelm fit --config {path}/config.yaml")
    raise StagelmError(f"{path} is neither a run folder nor a model folder.")


def load_model(folder: Path, device: str) -> PreTrainedModel:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise StagelmError(f"The device {device} cannot be used: {printable(str(error), 100)}") from error
    try:
        model: Any = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False, use_safetensors=True)
    except (OSError, ValueError, SafetensorError) as error:
        raise StagelmError(f"Could not load the model in {folder}: {printable(str(error), 300)}") from error
    return model.to(device).eval()


def read_record(folder: Path) -> dict[str, Any]:
    """Empty for a model that was not trained here."""
    if not (folder / _RECORD).exists():
        return {}
    record = files.read_json(folder / _RECORD)
    check_format(record.get("format"), FORMAT, folder / _RECORD)
    return record


def save(folder: Path, model: PreTrainedModel, tokenizer: TokenizersBackend, record: dict[str, Any]) -> None:
    with files.atomic(folder) as partial:
        try:
            model.save_pretrained(partial)
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(str(error)) from error
        tokenizer.save_pretrained(partial)
        files.write_json(partial / _RECORD, {"format": FORMAT, "stagelm": __version__, **record})
        files.write_text(partial / "README.md", _model_card(record))


def _model_card(record: dict[str, Any]) -> str:
    weights, tokenizer = record["weights"], record["tokenizer"]
    loss = "" if weights["valid_loss"] is None else f", validation loss {weights['valid_loss']:.4f}"
    facts = {
        "Origin": record["origin"],
        "Parameters": f"{record['parameters']:,}",
        "Tokenizer": f"{tokenizer['source']}, {tokenizer['size']:,} tokens",
        "Weights": f"stage {weights['stage']}, step {weights['step']:,}{loss}",
        "Seed": record["seed"],
        "Tokens processed in the run": f"{record['processed_tokens']:,}",
        "Of which bore loss": f"{record['loss_tokens']:,}",
    }
    lines = ["---", "library_name: transformers", "pipeline_tag: text-generation", "tags: [stagelm]", "---", ""]
    lines += [f"# A language model trained with stagelm {__version__}", ""]
    lines += [f"- {name}: {value}" for name, value in facts.items()]
    lines += ["", "| Stage | Use | File | SHA-256 |", "|---|---|---|---|"]
    lines += [f"| {file['stage']} | {file['use']} | {file['name']} | `{file['sha256']}` |" for file in record["data"]]
    return "\n".join(lines) + "\n"
