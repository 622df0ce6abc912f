"""The adapter for models that take images, video or audio. Their towers stay frozen."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from cachetools import LRUCache
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AutoProcessor, PreTrainedConfig, PreTrainedModel, TokenizersBackend

from stagelm import ranks
from stagelm.batch import Batch, Example
from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.media import INSTALL, TYPES
from stagelm.models.adapters import experts
from stagelm.models.adapters.base import BackboneAdapter, Capabilities
from stagelm.models.adapters.families import FAMILIES, MediaFamily
from stagelm.models.adapters.processing import MediaProcessor

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_KEPT_BYTES = 1 << 30


class VisionAdapter(BackboneAdapter):
    """Serves the model types in `families`. For another, subclass it and set `families` to describe that type."""

    families: ClassVar[dict[str, MediaFamily]] = FAMILIES

    @cached_property
    def _family(self) -> MediaFamily:
        config = self.load_config()
        kind = config.model_type
        if kind not in self.families:
            raise StagelmError(f"{self.base} is of the type {kind}, for which {self.HOW_TO_ADD_MEDIA}.")
        family = self.families[kind]
        if getattr(config, "audio_config", True) is None:  # as in the larger sizes of Gemma 4
            family = replace(family, placeholders={k: v for k, v in family.placeholders.items() if k != "audio"})
        return family

    @property
    def media_types(self) -> tuple[str, ...]:
        return tuple(self._family.placeholders)

    @cached_property
    def media_processor(self) -> MediaProcessor:
        try:
            options = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
            processor = AutoProcessor.from_pretrained(self.base, **options)
            if not isinstance(getattr(processor, "tokenizer", None), TokenizersBackend | None):  # but mistral-common's
                processor.tokenizer = super().load_tokenizer()
        except ImportError as error:
            raise StagelmError(INSTALL) from error
        except (OSError, ValueError, TypeError, AttributeError) as error:
            cause = printable(str(error).strip().split("\n")[0], 200)
            raise StagelmError(f"Could not load the processor of {self.base}: {cause}. {INSTALL}") from error
        if not hasattr(processor, "image_processor") and not hasattr(processor, "feature_extractor"):
            raise StagelmError(f"{self.base} has no processor for images or audio, so it can take no media.")
        for name, value in self._family.image_settings.items():
            setattr(processor.image_processor, name, value)
        return MediaProcessor(processor, self._family, self.media_options)

    def load_tokenizer(self) -> TokenizersBackend:
        """A processor may hold the chat template, and add its placeholders to the tokenizer."""
        tokenizer = super().load_tokenizer()
        with suppress(StagelmError):  # text alone needs no processor
            processor = self.media_processor.processor
            markers = processor.tokenizer.convert_ids_to_tokens(sorted(self.media_processor.marker_ids))
            tokenizer.add_tokens(markers, special_tokens=True)
            tokenizer.chat_template = processor.chat_template or tokenizer.chat_template or self._family.chat_template
        return tokenizer

    def is_text_only(self, config: PreTrainedConfig) -> bool:
        return False

    def save_processor(self, folder: Path) -> None:
        try:
            self.media_processor.processor.save_pretrained(folder)
        except StagelmError:  # without the vision extra, its files can still be passed on
            for name in _PROCESSOR_FILES:
                with suppress(OSError):
                    shutil.copyfile(self.stored.file(name), folder / name)

    def _cross_attention(self, model: PreTrainedModel) -> list[nn.Module]:
        return [layer for layer in super().blocks(model) if type(layer).__name__ == self._family.cross_attention]

    def blocks(self, model: PreTrainedModel) -> Sequence[nn.Module]:
        """Ranks must gather the same blocks, so layers that some records skip are left to the root."""
        skipped = self._cross_attention(model)
        return [layer for layer in super().blocks(model) if layer not in skipped]

    def probe(self, model: PreTrainedModel, try_trees: bool = True) -> Capabilities:
        return replace(super().probe(model, try_trees), media_types=self.media_types)

    def hidden_states(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        """The tree holds the examples of text alone. Each of the others takes a separate forward pass."""
        decoder, rows = self.decoder(model), [example for example in batch.examples if example.media]
        is_sharded = any(isinstance(block, FSDPModule) for block in self.blocks(model))
        most_rows = ranks.largest(len(rows)) if is_sharded else len(rows)
        hidden = torch.cat([super().hidden_states(model, batch), *(self._states(model, row) for row in rows)])
        # Every rank must run each sharded block equally often, and give each trained weight a gradient.
        idle = [w.sum() for layer in self._cross_attention(model) for w in layer.parameters() if w.requires_grad]
        for _ in range(most_rows - len(rows)):
            idle.append(decoder(input_ids=batch.tokens[None, :1], use_cache=False).last_hidden_state.sum())
        return hidden + (0 * torch.stack(idle).sum()).to(hidden.dtype) if idle else hidden

    def _states(self, model: PreTrainedModel, example: Example) -> Tensor:
        try:
            inputs = self.media_inputs(example.tokens, example.media)
        except BadRowError as error:  # the file has changed since it was checked
            raise StagelmError(f"{example.file}:{example.line}: {error}") from error
        for part in model.base_model.children():
            if part is not self.decoder(model):
                part.eval()
        stamps = tuple(item.stamp() for item in example.media)
        routing = experts.following_row(self.decoder(model), example, inputs.places, len(inputs))
        with self._features.keeping(model.base_model, stamps), routing:
            states = model.base_model(**inputs.on(model), use_cache=False).last_hidden_state
        return states[0].to(model.device).index_select(0, inputs.places.to(model.device))

    @cached_property
    def _features(self) -> "_Features":
        return _Features()


class _Features:
    """The frozen tower's output for the latest media, so that further questions and epochs need not run it again."""

    def __init__(self) -> None:
        self._kept = LRUCache[Any, Any](_KEPT_BYTES, lambda output: min(_bytes_of(output), _KEPT_BYTES))

    @contextmanager
    def keeping(self, model: nn.Module, key: Any) -> Iterator[None]:
        names = [name for name in (f"get_{kind}_features" for kind in TYPES) if hasattr(model, name)]
        self._is_computing = False
        for name in names:
            setattr(model, name, partial(self._get, (name, key), getattr(model, name)))
        try:
            yield
        finally:
            for name in names:
                delattr(model, name)

    def _get(self, key: Any, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        device = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)).device
        if self._is_computing:  # some models get a video's features by way of those of images
            return compute(*args, **kwargs)
        if key not in self._kept:
            self._is_computing = True
            output = compute(*args, **kwargs)
            self._is_computing = False
            unused = output.keys() & {"last_hidden_state", "hidden_states", "attentions"}
            self._kept[key] = tree_map_only(Tensor, Tensor.cpu, type(output)(**dict(output) | dict.fromkeys(unused)))
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), self._kept[key])


def _bytes_of(output: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
