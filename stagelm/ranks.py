"""Agreement between the processes of one run. With a single process every function is trivial."""

from collections.abc import Callable
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stagelm.errors import StagelmError

T = TypeVar("T")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def count() -> int:
    return dist.get_world_size() if is_distributed() else 1


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def is_first() -> bool:
    return rank() == 0


@lru_cache(maxsize=1)
def _host_group(world: object) -> Any:
    """A CPU group: it never waits for a GPU, and is patient enough for a large corpus to be tokenised."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=7))


def total(values: torch.Tensor) -> torch.Tensor:
    """Sum a CPU tensor over the ranks, in place."""
    if is_distributed():
        dist.all_reduce(values, group=_host_group(dist.group.WORLD))
    return values


def broadcast(values: torch.Tensor) -> None:
    """Rank 0's CPU tensor, into that of each other rank."""
    dist.broadcast(values, 0, group=_host_group(dist.group.WORLD))


def largest(value: int) -> int:
    if not is_distributed():
        return value
    tensor = torch.tensor(int(value))
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_host_group(dist.group.WORLD))
    return int(tensor)


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if not is_distributed():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=_host_group(dist.group.WORLD))
    return values


def on_first(work: Callable[[], T]) -> T:
    """Rank 0 alone does the work. All ranks get its result, or its error."""
    if not is_distributed():
        return work()
    _host_group(dist.group.WORLD)  # made before the work, since making it has a short time limit
    outcome: list[Any] = [None, None]
    if is_first():
        try:
            outcome[0] = work()
        except Exception as error:
            gather([None, str(error)])
            raise
    result, failure = gather(outcome)[0]
    if failure is not None:
        raise StagelmError(failure)
    return result


def first_then_rest(work: Callable[[], T]) -> T:
    """Rank 0 does the work, and then the others do, finding what it downloaded or cached."""
    results: list[T] = []
    on_first(lambda: results.append(work()))
    return results[0] if results else work()
