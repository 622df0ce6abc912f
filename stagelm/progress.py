"""How far some long work has come: a bar on a terminal, and elsewhere a line now and then."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

log = logging.getLogger(__name__)

T = TypeVar("T")

LINE_SECONDS = 15.0


def shown(items: Iterable[T], work: str, unit: str = "rows") -> Iterator[T]:
    if sys.stderr.isatty():
        yield from tqdm(items, work, unit=f" {unit}", delay=2, leave=False)
        return
    due = time.monotonic() + LINE_SECONDS
    for count, item in enumerate(items, 1):
        yield item
        if count > 1 and time.monotonic() >= due:
            log.info(f"{work}: {count:,} {unit} so far")
            due = time.monotonic() + LINE_SECONDS
