"""Await `async def reward(args, sample)` for all samples at once, or `reward(args, samples)` for each group."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from stagelm.errors import BadRowError
from stagelm.rollouts.sample import Sample
from stagelm.rollouts.slime.args import Args
from stagelm.rollouts.slime.modules import event_loop
from stagelm.rollouts.slime.sample import SlimeSample


def awaited(function: Callable[..., Any], args: Args, groups: Sequence[Sequence[Sample]]) -> dict[int, Any]:
    """By the `id` of each sample, its reward, or the exception that came in its place."""
    is_batched = _takes_a_list(function) if args.group_rm is None else args.group_rm
    calls = [group for group in groups if group] if is_batched else [[sample] for group in groups for sample in group]

    async def call(samples: Sequence[Sample]) -> list[Any]:
        given = [SlimeSample.of(sample, args) for sample in samples]
        try:
            rewards = list(await function(args, given)) if is_batched else [await function(args, *given)]
            if len(rewards) != len(samples):
                raise BadRowError(f"it gave {len(rewards)} rewards for {len(samples)} samples")
        except BaseException as error:
            # an exit or a cancellation is the function's own, since this is not the main thread
            return [error] * len(samples)
        for sample, copy in zip(samples, given, strict=True):
            sample.metadata, sample.remove_sample = copy.metadata, copy.remove_sample
        return rewards

    async def call_all() -> list[list[Any]]:
        return await asyncio.gather(*map(call, calls))

    results = asyncio.run_coroutine_threadsafe(call_all(), event_loop()).result()
    return dict(zip(map(id, chain(*calls)), chain(*results), strict=True))


def _takes_a_list(function: Callable[..., Any]) -> bool:
    """slime is told so by `group_rm`. Without that, the name or the type of the second argument says it."""
    return any(
        second.name in ("samples", "group")
        or str(second.annotation).lower().removeprefix("typing.").startswith("list[")
        for second in list(inspect.signature(function).parameters.values())[1:2]
    )
