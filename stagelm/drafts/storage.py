"""A draft's `RUN/model`: `config.json`, `model.safetensors`, and the record that names its target."""

from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from stagelm import files
from stagelm.drafts.config import Config
from stagelm.drafts.network import Draft
from stagelm.errors import StagelmError
from stagelm.load_errors import explained
from stagelm.models import checksums, folders

_WEIGHTS = "model.safetensors"


def save(folder: Path, config: Config, weights: dict[str, Tensor]) -> None:
    files.write_json(folder / "config.json", config)
    save_file(weights, folder / _WEIGHTS, {"format": "pt"})


class StoredDraft:
    def __init__(self, run: Path) -> None:
        self.folder = folders.model_folder(run)
        record = folders.read_record(self.folder)
        if "draft" not in record:
            raise StagelmError(f"{run} holds no draft. Train one with: stagelm fit --config eagle3")
        checksums.verify(self.folder, weights=False)
        self.config: Config = files.read_json(self.folder / "config.json", "object")
        self.base: str = record["base"]
        self.revision: str | None = record["revision"]
        self.backbone_adapter: str = record.get("backbone_adapter", "auto")
        self.target_fingerprint: str = record["draft"]["target"]

    def load(self) -> Draft:
        checksums.verify(self.folder, weights=True)
        with explained("draft", self.folder):
            draft = Draft(self.config)
            draft.load_state_dict(load_file(self.folder / _WEIGHTS))
        return draft
