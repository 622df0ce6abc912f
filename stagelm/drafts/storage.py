"""A draft's `RUN/model`: `config.json`, `model.safetensors`, and the record that names its target."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from stagelm import files
from stagelm.drafts.config import Config
from stagelm.drafts.network import Draft
from stagelm.errors import StagelmError, printable
from stagelm.models import folders

_WEIGHTS = "model.safetensors"


def save(folder: Path, config: Config, weights: dict[str, Tensor]) -> None:
    files.write_json(folder / "config.json", config)
    save_file(weights, folder / _WEIGHTS, {"format": "pt"})


class StoredDraft:
    def __init__(self, run: Path) -> None:
        self._folder = folders.model_folder(run)
        record = folders.read_record(self._folder)
        if "draft" not in record:
            raise StagelmError(f"{run} holds no draft. Train one with: stagelm fit --config eagle3")
        self.config: Config = files.read_json(self._folder / "config.json")
        self.base: str = record["base"]
        self.revision: str | None = record["revision"]
        self.backbone_adapter: str = record.get("backbone_adapter", "auto")
        self.target_fingerprint: str = record["draft"]["target"]

    def load(self) -> Draft:
        draft = Draft(self.config)
        try:
            draft.load_state_dict(load_file(self._folder / _WEIGHTS))
        except (RuntimeError, OSError, SafetensorError) as error:
            raise StagelmError(f"{self._folder / _WEIGHTS} is damaged: {printable(str(error), 200)}") from error
        return draft
