"""A result's model card. It is made to be published, so it shows no path of this machine."""

import re
from pathlib import PurePath
from typing import Any

import yaml

_IN_THE_HUBS_CACHE = re.compile(r"models--(.+?)/snapshots/(\w+)$")


def on_the_hub(name: str) -> tuple[str, str | None] | None:
    """The name of a model there, if it has one, and the commit that a folder in the hub's cache stands for."""
    if found := _IN_THE_HUBS_CACHE.search(PurePath(name).as_posix()):
        return found[1].replace("--", "/"), found[2]
    return None if PurePath(name).is_absolute() or name.startswith(".") else (name, None)


def public_name(name: str) -> str:
    """A folder goes by its own name alone, as ./NAME; a run's result by that of the run."""
    hub, path = on_the_hub(name), PurePath(name)
    return hub[0] if hub else f"./{path.parent.name if path.name == 'model' and path.parent.name else path.name}"


def model_card(record: dict[str, Any], is_an_adapter: bool, usage: str | None = None) -> str:
    kind = "decision" if "decider" in record else "draft" if "draft" in record else "language"
    lines = ["---", yaml.safe_dump(_metadata(record, kind, is_an_adapter), sort_keys=False).strip(), "---", ""]
    lines += [f"# A {kind} model trained with stagelm {record['stagelm']}", ""]
    lines += [f"- {name}: {value}" for name, value in _facts(record).items()]
    lines += [usage] if usage else _usage(record, is_an_adapter)
    lines += ["", "| Stage | Use | File | SHA-256 |", "|---|---|---|---|"]
    lines += [f"| {file['stage']} | {file['use']} | {file['name']} | `{file['sha256']}` |" for file in record["data"]]
    labelled = dict.fromkeys(
        f"- {_code(name)} labelled {rows:,} rows of {_code(file['name'])}. They have that name in `labelled_by`."
        for file in record["data"]
        for name, rows in file.get("labelled_by", {}).items()
    )
    return "\n".join([*lines, *(["", "Some of the data is model-labelled:", "", *labelled] if labelled else [])]) + "\n"


def _code(text: str) -> str:
    return "`" + re.sub(r"[`\s]+", " ", text) + "`"


def _metadata(record: dict[str, Any], kind: str, is_an_adapter: bool) -> dict[str, Any]:
    """The hub offers a pipeline for any model that names a library or a task. Only a language model runs in one."""
    metadata: dict[str, Any] = {"tags": ["stagelm", "eagle3"] if kind == "draft" else ["stagelm"]}
    if kind == "language":
        metadata |= {"library_name": "peft" if is_an_adapter else "transformers", "pipeline_tag": "text-generation"}
    lineage = record.get("lineage", {})
    return metadata | {key: value for key, value in lineage.items() if key != "base_model" or on_the_hub(value)}


def _facts(record: dict[str, Any]) -> dict[str, Any]:
    weights, tokenizer, base, lineage = (
        record["weights"],
        record["tokenizer"],
        record.get("base"),
        record.get("lineage"),
    )
    facts = {"Origin": record["origin"].replace(base, public_name(base)) if base else record["origin"]}
    if "distilled_from" in record:
        facts["Origin"] = (
            f"pruned from {record['distilled_from']}, and trained again on its data and on any that it labelled"
        )
    if lineage:
        facts["Base model"] = lineage["base_model"]
        facts["Licence of the base"] = lineage.get("license_name") or lineage.get("license") or "it states none"
    loss = "" if weights["valid_loss"] is None else f", validation loss {weights['valid_loss']:.4f}"
    return facts | {
        "Parameters": f"{record['parameters']:,}, of which {record['trained_parameters']:,} were trained",
        "Tokenizer": f"{public_name(tokenizer['source'])}, {tokenizer['size']:,} tokens" if tokenizer else "none",
        "Weights": f"stage {weights['stage']}, step {weights['step']:,}{loss}",
        "Seed": record["seed"],
        "Tokens processed in the run": f"{record['processed_tokens']:,}",
        "Of which bore loss": f"{record['loss_tokens']:,}",
    }


def _usage(record: dict[str, Any], is_an_adapter: bool) -> list[str]:
    lines = []
    if "decider" in record:
        lines += ["", "Only stagelm reads its head, which is in `readout.safetensors`. In this folder:", ""]
        lines += ["```bash", "stagelm decide . --input FILE", "```"]
        if record["decider"]["table"]:
            lines += ["", "```python", "from stagelm.decisions import Predictor", ""]
            lines += ['print(Predictor(".").decide(["a text"]))', "```"]
    if is_an_adapter and not on_the_hub(record.get("base") or "."):
        lines += ["", "Its base is not on the hub. Keep that beside this folder, or name it with `--base PATH`."]
    return lines
