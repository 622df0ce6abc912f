"""How well a draft did."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from stagelm.generation import Response
from stagelm.generation.counters import SpecInfo

log = logging.getLogger(__name__)


class DraftReport:
    def __init__(self) -> None:
        self._counts, self._seconds = SpecInfo(), 0.0

    @contextmanager
    def timing(self) -> Iterator[list[Response]]:
        """Yields a list, for the responses that are made meanwhile."""
        began = time.perf_counter()
        responses: list[Response] = []
        yield responses
        self._seconds += time.perf_counter() - began
        for counts in (response.spec_info for response in responses if response.spec_info):
            self._counts.add(asdict(counts) | {"completion_tokens": counts.completion_token_num})

    def log(self) -> None:
        counts = self._counts
        if counts.completion_token_num:
            log.info(
                f"Draft: accept rate {counts.spec_accept_rate:.1%}, accept length {counts.spec_accept_length:.2f}, "
                f"{counts.completion_token_num / self._seconds:.1f} tokens a second"
            )
