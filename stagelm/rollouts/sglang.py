"""An SGLang server as the engine: `/generate` on token ids, and `/update_weights_from_disk`."""

import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from urllib3 import PoolManager, Retry
from urllib3.exceptions import HTTPError

from stagelm import files, ranks
from stagelm.errors import BadRowError, StagelmError, printable
from stagelm.generation.sampling import Sampling
from stagelm.rollouts import routing, weights
from stagelm.rollouts.episodes import Episode
from stagelm.rollouts.sample import Sample, Status

_FIRST_WAIT, _LONGEST_WAIT = 0.25, 10.0
_LOADING_SECONDS = 1800
_BUSY = {408, 429, *range(500, 600)}


class SGLangEngine:
    def __init__(
        self,
        url: str,
        concurrency: int,
        timeout: float,
        retries: int,
        stop_ids: Collection[int],
        routing_shape: routing.Shape | None,
    ) -> None:
        self._routing_shape = routing_shape
        self._url, self._concurrency, self._timeout, self._retries = url.rstrip("/"), concurrency, timeout, retries
        self._stop_ids = sorted(stop_ids)
        waits: dict[str, Any] = {"backoff_factor": _FIRST_WAIT, "backoff_max": _LONGEST_WAIT}
        retry = Retry(retries, allowed_methods=None, status_forcelist=_BUSY, raise_on_status=False, **waits)
        self._pool = PoolManager(retries=retry, maxsize=concurrency)
        self.version: str | None = None

    def update(self, model: Any, folder: Path, version: str) -> None:
        """Hand the server the model's weights by way of `folder`. All ranks call this together."""
        weights.write_weights(model, folder / version, weights.BUCKET_BYTES)

        def hand_over() -> None:
            self._load_weights(folder / version, version)
            for earlier in [path for path in folder.iterdir() if path.name != version]:
                files.remove(earlier)

        ranks.on_first(hand_over)
        self.version = version

    def _load_weights(self, folder: Path, version: str) -> None:
        """The server flushes its prefix cache as it loads."""
        body = {"model_path": str(folder.resolve()), "weight_version": version}
        try:
            reply = self._post("/update_weights_from_disk", body, timeout=max(self._timeout, _LOADING_SECONDS))
            if not reply.get("success"):
                raise BadRowError(printable(str(reply.get("message")), 300))
        except BadRowError as error:
            raise StagelmError(
                f"The SGLang server at {self._url} did not load {folder}: {error}. It must be running, serve the same "
                "architecture, and see that folder under the same path."
            ) from error

    def extend(self, episodes: Sequence[Episode], sampling: Sampling) -> None:
        answered, failures = threading.Event(), list[str]()

        def work(episode: Episode) -> None:
            try:
                if len(failures) >= self._concurrency and not answered.is_set():  # the server is evidently gone
                    raise BadRowError(failures[0])
                self._generate(episode, sampling)
                answered.set()
            except BadRowError as error:
                failures.append(str(error))
                episode.sample.fail(f"the server: {error}")

        pool = ThreadPoolExecutor(self._concurrency)
        try:
            list(pool.map(work, episodes))
        finally:
            pool.shutdown(cancel_futures=True)
        if len(failures) > 1 and not answered.is_set():
            raise StagelmError(f"The SGLang server at {self._url} answered no request: {failures[0]}.")

    def _generate(self, episode: Episode, sampling: Sampling) -> None:
        """A sample that the server aborts goes on from where it stands."""
        sample = episode.sample
        end, headers = sample.response_length + episode.max_new_tokens, {"X-SMG-Routing-Key": sample.session_id or ""}
        options = {"temperature": sampling.temperature, "top_p": sampling.top_p or 1.0, "top_k": sampling.top_k or -1}
        stops = {"stop": list(episode.stop) or None, "stop_token_ids": [*self._stop_ids, *episode.stop_ids]}
        untrimmed = {"no_stop_trim": True, "skip_special_tokens": False}
        wanted = {"return_logprob": True}
        if self._routing_shape:
            wanted["return_routed_experts"] = True
        for attempt in range(self._retries + 1):
            limit = {"max_new_tokens": end - sample.response_length}
            body = {"input_ids": sample.tokens, "sampling_params": options | stops | untrimmed | limit, **wanted}
            reply = self._post("/generate", body, self._timeout, headers)
            try:
                meta_info = reply["meta_info"]
                entries = meta_info.get("output_token_logprobs") or []  # each is [log-prob, id, text]
                tokens, log_probs = [int(entry[1]) for entry in entries], [float(entry[0]) for entry in entries]
                if meta_info["finish_reason"]["type"] not in ("stop", "length", "abort"):
                    raise ValueError("its finish reason is unknown")
                if len(tokens) != meta_info.get("completion_tokens", len(tokens)):
                    raise ValueError("not every token has a log-prob")
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise BadRowError(f"its reply is not SGLang's ({printable(repr(error), 100)})") from error
            version = meta_info.get("weight_version", self.version)
            if version != self.version:
                raise StagelmError(
                    f"The SGLang server at {self._url} answered with weight version {printable(str(version), 40)}, not "
                    f"{self.version}. It was restarted, or serves another run too. Run the same command to resume."
                )
            sample.append(tokens, log_probs)
            sample.update_from_meta_info(meta_info)
            if self._routing_shape and sample.status != Status.ABORTED:
                self._take_experts(sample, meta_info.get("routed_experts"), self._routing_shape)
            if sample.status == Status.ABORTED and sample.response_length >= end:
                sample.status = Status.TRUNCATED
            if sample.status != Status.ABORTED or attempt == self._retries:
                return
            time.sleep(min(_FIRST_WAIT * 2**attempt, _LONGEST_WAIT))

    def _take_experts(self, sample: Sample, text: Any, shape: routing.Shape) -> None:
        if not isinstance(text, str):
            raise StagelmError(
                f"The SGLang server at {self._url} gave no routed experts, which replay_routing needs. Start it with "
                "--enable-return-routed-experts."
            )
        routing.extend(sample, routing.decoded(text, len(sample.tokens), *shape[:2]))

    def _post(self, path: str, body: Any, timeout: float, headers: dict[str, str] | None = None) -> dict[str, Any]:
        """Tried again after a timeout, a broken connection or a busy server, but not after a refusal."""
        try:
            response = self._pool.request("POST", self._url + path, json=body, headers=headers, timeout=timeout)
            if response.status >= 400:
                raise BadRowError(f"HTTP {response.status} {printable(response.data[:300].decode(errors='replace'))}")
            return dict(response.json())
        except (HTTPError, ValueError, TypeError) as error:
            raise BadRowError(printable(str(getattr(error, "reason", error)), 200)) from error
