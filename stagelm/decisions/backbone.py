"""A pretrained decoder with the delimiters and the layout that decisions need."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel, TokenizersBackend

from stagelm.decisions import delimiters
from stagelm.decisions.layout import Layout, ReadoutKind
from stagelm.decisions.readout import READOUT_FILE
from stagelm.errors import StagelmError, at_least
from stagelm.models import Pretrained, folders

OrderSetting = Literal["auto", "state_first", "question_first"]


@dataclass(eq=False, kw_only=True)
class DecisionBackbone(Pretrained):
    readout: ReadoutKind
    order: OrderSetting

    def __post_init__(self) -> None:
        at_least(1, lora_rank=self.lora_rank)
        if self.readout not in ("pointer", "token"):
            raise StagelmError(f"readout is {self.readout}; it can be pointer or token.")
        if self.order not in ("auto", "state_first", "question_first"):
            raise StagelmError(f"order is {self.order}; it can be auto, state_first or question_first.")
        super().__post_init__()
        self.writes_text = False

    @property
    def earlier(self) -> dict[str, Any] | None:
        """The layout of the Decider that this one starts from, if any."""
        earlier = self.source.record.get("decider")
        if earlier and earlier["readout"] != self.readout:
            raise StagelmError(f"{self.base} is a Decider with the {earlier['readout']} readout. Set readout to that.")
        return earlier

    @cached_property
    def layout(self) -> Layout:
        self.tokenizer = self.tokenizer or self.load_tokenizer(None)
        layout = Layout(self.tokenizer, self.adapter.placeholder, self.readout)
        if self.earlier:
            layout.restore(self.earlier)
        if self.order != "auto":
            layout.order = self.order
        return layout

    def add_tokens(self, tokenizer: TokenizersBackend) -> list[int]:
        return delimiters.choose(tokenizer)

    def trained_rows(self, model: PreTrainedModel, tables: list[str]) -> dict[str, list[int]]:
        """Unused tokens were never trained, so their rows are too. The head never has to write a delimiter."""
        head = model.get_output_embeddings()
        return {name: list(self.layout.marks) for name in tables if model.get_submodule(name) is not head}

    def build(self, max_length: int | None) -> nn.Module:
        if self.source.lora_folder and not self.earlier:
            raise StagelmError(
                f"{self.base} holds an adapter, to which a Decider cannot add its delimiters. Use "
                "`stagelm export --format merged` as the base."
            )
        return super().build(max_length)

    def state(self) -> dict[str, Any]:
        return super().state() | {"layout": self.layout.settings()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.layout.restore(state["layout"])

    def describe(self) -> folders.Record:
        return super().describe() | {"decider": self.layout.settings()}

    def save(self, folder: Path, network: nn.Module, weights: dict[str, Tensor], extras: dict[str, Tensor]) -> None:
        super().save(folder, network, weights, extras)
        names = [name for name in extras if name.startswith("readout.")]
        save_file({name.removeprefix("readout."): extras.pop(name) for name in names}, folder / READOUT_FILE)
