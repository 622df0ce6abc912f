"""What keeps a rank's memory near its share. `benchmarks.sharding` measures the whole."""

import re
import time
import weakref
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from stagelm import hardware
from stagelm.training import recasting, spilling


def test_weights_are_cast_again_for_the_backward_pass_with_the_same_gradients():
    def gradients(context):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), Conv1D(12, 16), nn.GELU(), nn.Linear(12, 4))
        casts = []

        class Noting(torch.utils._python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **kwargs or {})
                if function is torch.ops.aten._to_copy.default and isinstance(args[0], nn.Parameter):
                    casts.append(weakref.ref(result.untyped_storage()))
                return result

        x = torch.randn(3, 5, 8, requires_grad=True)
        with context, Noting(), torch.autocast("cpu", cache_enabled=False):
            loss = model(x).float().square().sum()
        kept = sum(cast() is not None for cast in casts)
        return kept, torch.cat([part.flatten() for part in torch.autograd.grad(loss, [x, *model.parameters()])])

    (kept, expected), (kept_now, actual) = gradients(nullcontext()), gradients(recasting.recasting_weights())
    assert (kept, kept_now) == (3, 0) and torch.equal(actual, expected)


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="it reads Linux's figures of memory")
def test_a_spilled_tensor_keeps_its_values_and_none_of_its_pages(tmp_path):
    def resident():
        maps = Path("/proc/self/smaps").read_text()
        return int(re.search(rf"{re.escape(str(tmp_path))}.*?Rss: +(\d+)", maps, re.DOTALL)[1])

    value = torch.randn(1000, 1001).bfloat16().T
    copy = spilling.spilled(value, tmp_path)
    copy += 1
    deadline = time.monotonic() + 20
    while resident() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert resident() == 0 and torch.equal(copy, value + 1) and not list(tmp_path.iterdir())


def test_an_older_glibc_gets_a_threshold_that_it_takes():
    taken = {}

    def mallopt(name, value):
        return int(value <= 32 << 20 and taken.setdefault(name, value) == value)

    with mock.patch.multiple(hardware, _glibc=lambda: mock.Mock(mallopt=mallopt), _address_space_is_free=lambda: False):
        hardware.keep_freed_memory()
    assert taken == {-3: 32 << 20, -1: -1}
