"""The passes that follow a prompt's, by our own kernels wherever those give the model's logits."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stagelm.generation import kv_cache
from stagelm.hardware import fast_paths_are_on
from stagelm.kernels import decoding
from stagelm.models.adapters import probes

log = logging.getLogger(__name__)

_agrees: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


class Stepper:
    """Serves one cache, from the end of its prompts on."""

    def __init__(self, model: Any, tapped: Sequence[int] = ()) -> None:
        self._model, self._tapped = model, tapped
        self._steps: dict[int, decoding.Step] = {}  # by the number of new tokens in a row
        self._bound_to: Any = None
        self.taps: list[Tensor] = []  # the outputs of the tapped blocks in the latest pass

    @staticmethod
    def suits(model: Any) -> bool:
        """A hook is somebody's wish to see each pass."""
        if not fast_paths_are_on() or model.training or any(_has_hooks(part) for part in model.modules()):
            return False
        if probes.is_spread(model) or not decoding.fits(model):
            return False
        if model not in _agrees:
            _agrees[model] = _gives_the_same_logits(model)
        return _agrees[model]

    def logits(self, tokens: Tensor, first: Tensor, cache: Any) -> Tensor:
        """`tokens` are [rows, width]. `first` is each row's first position in the cache that is no padding."""
        length, width = cache.get_seq_length(), tokens.shape[1]
        stores = kv_cache.extend(cache, width)
        place = stores[0][0].data_ptr(), stores[0][0].shape
        if place != self._bound_to:
            self._bound_to, self._steps = place, {}
        if width not in self._steps:
            self._steps[width] = decoding.Step(self._model, stores, width, self._tapped)
        self.taps = self._steps[width].taps
        return self._steps[width](tokens, first, length)


def _has_hooks(module: torch.nn.Module) -> bool:
    """An embedding is still called."""
    is_skipped = not isinstance(module, torch.nn.Embedding)
    return is_skipped and bool(module._forward_hooks or module._forward_pre_hooks)


@torch.no_grad()
def _gives_the_same_logits(model: Any) -> bool:
    tokens = torch.tensor([[5, 6, 7, 8]]) % model.config.vocab_size
    try:
        cache = model(input_ids=tokens[:, :3], use_cache=True).cache
        expected = model(input_ids=tokens[:, 3:], cache=deepcopy(cache), use_cache=True).logits
        actual = Stepper(model).logits(tokens[:, 3:], torch.zeros(1, dtype=torch.long), cache)
        agrees = probes.is_close(actual, expected)
    except (AttributeError, TypeError, ValueError):  # another version of Transformers may be built otherwise
        agrees = False
    if not agrees:
        log.warning(f"The fast decoding step is not used: its logits differ from those of {type(model).__name__}")
    return agrees
