import pytest
import torch
from transformers import DynamicCache

from stagelm.generation.kv_cache import make_roomy


@pytest.fixture
def unwritten_memory_is_nan():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    assert torch.empty(3).isnan().all()
    yield
    torch.use_deterministic_algorithms(before)


def test_a_roomy_cache_holds_what_the_stock_one_does(unwritten_memory_is_nan):
    torch.manual_seed(0)
    stock, roomy, rows = DynamicCache(), DynamicCache(), 4
    for step in range(80):  # long enough to outgrow the spare positions
        keys, values = torch.randn(2, rows, 2, step % 3 + 1, 4)
        held = [cache.update(keys.clone(), values.clone(), 0) for cache in (roomy, stock)]
        torch.testing.assert_close(*held, rtol=0, atol=0)
        make_roomy(roomy)
        sources = torch.randint(rows, (rows := int(torch.randint(1, 7, ())),))
        for cache in (roomy, stock):
            cache.reorder_cache(sources)
            if step % 5 == 4:
                cache.crop(-1)
