"""Decoding on a prefix cache, in which a row that has finished gives its place to the next."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch

from stagelm.generation.lookup import Guesser, Lookup
from stagelm.generation.prefix_cache import ROOT, PrefixCache
from stagelm.generation.rows import Chooser, Row


@torch.no_grad()
def steps(
    cache: PrefixCache, rows: Sequence[Row], chooser: Chooser, batch_size: int, lookup: Lookup | None
) -> Iterator[None]:
    """Prompts that begin alike follow each other. A row that is left alone has time to spare for guesses."""
    waiting = iter(sorted(rows, key=lambda row: tuple(row.request.prompt)))
    running: dict[Row, int] = {}  # with the node before the tokens that the model has yet to take in
    while running := running | dict.fromkeys(islice(waiting, batch_size - len(running)), ROOT):
        texts = [(node, tuple(row.tokens[-1:] or row.request.prompt)) for row, node in running.items()]
        distinct = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        ends, places = [path[-1] for path in cache.advance(distinct)], [distinct[text] for text in texts]
        logits = cache.logits(ends)
        chooser.extend(list(running), logits if len(ends) == len(places) else logits[np.array(places)])
        yield
        going = {row: ends[place] for row, place in zip(running, places, strict=True) if not row.has_ended}
        if lookup and len(running) == len(going) == 1:
            yield from _with_guesses(cache, *going.popitem(), chooser, lookup)
        running = going


def _with_guesses(cache: PrefixCache, row: Row, node: int, chooser: Chooser, lookup: Lookup) -> Iterator[None]:
    guesser = Guesser(lookup, row, chooser.stop_ids)
    while not row.has_ended:
        guesses = guesser.guesses()
        [path] = cache.advance([(node, [row.tokens[-1], *guesses])])
        node = path[chooser.verify(row, guesses, cache.logits(path))]
        yield
    guesser.learn()
