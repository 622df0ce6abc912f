"""A draft as a module's backbone, with the frozen target beside it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TokenizersBackend

from stagelm import ranks
from stagelm.drafts import config as configs
from stagelm.drafts import storage
from stagelm.drafts.network import Draft
from stagelm.drafts.target import Target
from stagelm.encoding.training import Corpus
from stagelm.errors import StagelmError, at_least
from stagelm.models import Backbone, folders
from stagelm.models.adapters.base import Capabilities
from stagelm.models.backbone import count_activations
from stagelm.models.dtypes import Frozen
from stagelm.models.fingerprints import Expected, Fingerprint, described
from stagelm.models.source import ModelSource, absolute_name


@dataclass(eq=False, kw_only=True)
class DraftBackbone(Backbone):
    """The arguments are those of `Eagle3Draft`. The target is no part of the module: it is not saved or sharded."""

    base: str
    steps: int
    revision: str | None
    draft_vocab_size: int | None
    target_layers: list[int] | None
    draft_template: str | None
    draft_config: str | None
    backbone_adapter: str
    trust_remote_code: bool

    def __post_init__(self) -> None:
        super().__init__()
        at_least(1, draft_vocab_size=self.draft_vocab_size)
        if self.draft_config and (self.draft_template or self.draft_vocab_size):
            raise StagelmError("draft_config is used as it is. Set draft_template and draft_vocab_size to null.")
        self.base = absolute_name(self.base, self.revision)
        self.target: Target | None = None
        self.targets_template: Any = None
        self.stored: storage.StoredDraft | None = None
        self._config: configs.Config = {}
        self._expected = Expected()

    def _open_target(self) -> ModelSource:
        source = ModelSource(self.base, self.revision, self.backbone_adapter, self.trust_remote_code)
        if not source.folder:
            self.revision = source.pin_revision()
        return source

    def load_tokenizer(self, corpus: Corpus | None) -> TokenizersBackend:
        source = self._open_target()
        return ranks.first_then_rest(lambda: source.tokenizer)

    def load_target(self, device: torch.device, frozen: Frozen) -> Target:
        source = self._open_target()
        self.targets_template = ranks.first_then_rest(lambda: source.tokenizer.chat_template)
        self._config = self._config or ranks.on_first(lambda: self._make_config(source))
        self.target = ranks.first_then_rest(lambda: Target(source, configs.layers_of(self._config), device, frozen))
        self.capabilities = Capabilities(self.target.context, tree_batches=True)
        self._expect(self.target.fingerprint)
        return self.target

    def _make_config(self, source: ModelSource) -> configs.Config:
        if self.draft_config:
            return configs.from_file(self.draft_config, source.config(), self.target_layers)
        return configs.derive(source.config(), self.draft_template, self.draft_vocab_size, self.target_layers)

    def _expect(self, seen: Fingerprint | str) -> None:
        if differences := self._expected.differences(seen):
            raise StagelmError(
                f"The draft was made for {described(differences)} than {self.base} has now. If you still have the "
                "earlier target, point at it with --model.base PATH. If not, train a new draft, in another run_dir."
            )

    def build(self, max_length: int | None) -> nn.Module:
        return self.stored.load() if self.stored else Draft(self._config)

    def causal_lm(self, network: nn.Module) -> Any:
        """Answers are the target's, since a draft changes none."""
        assert self.target
        return self.target.model

    def blocks(self, network: nn.Module) -> Sequence[nn.Module]:
        """None: its one layer runs at every step, so FSDP gathers the draft as a whole."""
        return ()

    def hidden_weights(self, network: Any) -> list[nn.Parameter]:
        return [*network.fc.parameters(), *network.midlayer.parameters()]

    def activations_per_token(self, network: Any) -> float:
        return count_activations(network.midlayer, on_cpu=False) * self.steps

    # Checkpoints and the result

    def state(self) -> dict[str, Any]:
        return {"revision": self.revision, "draft_config": json.dumps(self._config), "target": self._expected.text}

    def restore(self, state: dict[str, Any]) -> None:
        self.revision, self._config = state["revision"], json.loads(state["draft_config"])
        self._expect(state["target"])

    def load(self, folder: Path) -> None:
        self.stored = storage.StoredDraft(folder)
        self.revision, self._config = self.stored.revision, self.stored.config
        self._expect(self.stored.target_fingerprint)

    def describe(self) -> folders.Record:
        return {
            "origin": f"an EAGLE-3 draft for {self.base}" + (f" at {self.revision}" if self.revision else ""),
            "tokenizer": self.describe_tokenizer(self.base),
            "base": self.base,
            "revision": self.revision,
            "draft": {"target": self._expected.text},
            "backbone_adapter": self.backbone_adapter,
        }

    def save(self, folder: Path, network: nn.Module, weights: dict[str, Tensor], extras: dict[str, Tensor]) -> None:
        storage.save(folder, self._config, weights | {"fc.weight": weights["fc.weight"] * extras.pop("feature_scale")})
