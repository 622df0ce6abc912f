"""A pretrained decoder or encoder, with the layout that decisions need."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel, TokenizersBackend

from stagelm.decisions import delimiters
from stagelm.decisions.abstention import NOTHING_KEPT
from stagelm.decisions.encoder_layout import EncoderLayout
from stagelm.decisions.layout import BaseLayout, Layout, ReadoutKind
from stagelm.decisions.readout import READOUT_FILE
from stagelm.errors import StagelmError
from stagelm.models import Pretrained, folders
from stagelm.models.adapters.encoder import EncoderAdapter, is_encoder
from stagelm.models.adapters.pooling import Pooling, PoolingMode
from stagelm.models.source import ModelSource

OrderSetting = Literal["auto", "state_first", "question_first"]


@dataclass(eq=False, kw_only=True)
class DecisionBackbone(Pretrained):
    readout: ReadoutKind
    order: OrderSetting
    pooling: PoolingMode | None
    prefix: str | None

    def __post_init__(self) -> None:
        if self.readout not in ("pointer", "token"):
            raise StagelmError(f"readout is {self.readout}; it can be pointer or token.")
        if self.order not in ("auto", "state_first", "question_first"):
            raise StagelmError(f"order is {self.order}; it can be auto, state_first or question_first.")
        if self.pooling not in (None, *get_args(PoolingMode)):
            raise StagelmError(f"pooling is {self.pooling}; it can be mean, cls or max.")
        if self.special_tokens:
            raise StagelmError("A Decider writes no text, so it takes no special_tokens. Leave them out.")
        super().__post_init__()
        self.writes_text, self.abstention = False, NOTHING_KEPT

    def open_base(self) -> ModelSource:
        source = self._open(self.backbone_adapter)
        if self.backbone_adapter == "auto" and is_encoder(source.adapter.load_config()):
            source = source if isinstance(source.adapter, EncoderAdapter) else self._open("encoder")
        if isinstance(source.adapter, EncoderAdapter):
            kind, unfit = "an encoder", {"readout": self.readout != "pointer", "order": self.order != "auto"}
        else:
            kind, unfit = "a decoder", {"pooling": self.pooling is not None, "prefix": self.prefix is not None}
            if not self.lora_rank:
                raise StagelmError(
                    f"{self.base} is a decoder, so lora_rank must be at least 1, as in the recipe decider."
                )
        for name, is_set in unfit.items():
            if is_set:
                raise StagelmError(f"{self.base} is {kind}, to which {name} does not apply. Leave it out.")
        return source

    @property
    def earlier(self) -> dict[str, Any] | None:
        """The layout of the Decider that this one starts from, if any."""
        earlier = self.source.record.get("decider")
        if earlier and earlier["readout"] not in (self.readout, EncoderLayout.readout):
            raise StagelmError(f"{self.base} is a Decider with the {earlier['readout']} readout. Set readout to that.")
        return earlier

    @cached_property
    def layout(self) -> BaseLayout:
        self.tokenizer = self.tokenizer or self.load_tokenizer(None)
        layout: BaseLayout
        if isinstance(self.adapter, EncoderAdapter):
            layout = EncoderLayout(self.tokenizer, self.adapter, self._pooling(self.adapter))
        else:
            layout = Layout(self.tokenizer, self.adapter, self.readout)
        if self.earlier:
            layout.inherit(self.earlier)
        if self.order != "auto":
            layout.order = self.order
        return layout

    def _pooling(self, adapter: EncoderAdapter) -> Pooling:
        if not self.earlier:
            declared = adapter.declared_pooling(self.pooling)
            return declared if self.prefix is None else replace(declared, prefix=self.prefix)
        earlier = Pooling(**self.earlier["pooling"])
        if self.pooling not in (None, earlier.mode) or self.prefix not in (None, earlier.prefix):
            raise StagelmError(f"{self.base} is trained further with its own pooling and prefix. Leave those out.")
        return earlier

    def add_tokens(self, tokenizer: TokenizersBackend) -> list[int]:
        return [] if isinstance(self.adapter, EncoderAdapter) else delimiters.choose(tokenizer)

    def trained_rows(self, model: PreTrainedModel, tables: list[str]) -> dict[str, list[int]]:
        """Unused tokens were never trained, so their rows are too. The head never has to write a delimiter."""
        assert self.tokenizer
        head = model.get_output_embeddings()
        return {name: list(delimiters.read(self.tokenizer)) for name in tables if model.get_submodule(name) is not head}

    def build(self, max_length: int | None) -> nn.Module:
        if self.source.lora_folder and not self.earlier and not isinstance(self.adapter, EncoderAdapter):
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
        if self.abstention is not NOTHING_KEPT:
            self.abstention.save(folder)
