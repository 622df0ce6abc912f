"""For the few places where another library has no setting for what we need."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Meanwhile, `owner` has this attribute."""
    before = getattr(owner, name, None)
    is_a_method = getattr(before, "__self__", None) is owner and name not in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_a_method:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
