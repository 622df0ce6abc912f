import itertools

import pytest
from support.stores import Flaky

from stagelm.buckets import lease


@pytest.fixture(autouse=True)
def empty_disk(monkeypatch, tmp_path):
    """Calling it moves to another machine, or with a number back to an earlier one."""
    numbers = itertools.count()

    def move(number=None):
        monkeypatch.setenv("STAGELM_CACHE", str(tmp_path / f"disk{next(numbers) if number is None else number}"))

    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    Flaky.store.clear()
    Flaky.writes_left = None
    move()
    return move
