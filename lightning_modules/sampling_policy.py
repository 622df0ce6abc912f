"""Generating and judging responses, for a module that learns from its own."""

import inspect
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from stagelm import checkpoints, files, ranks
from stagelm.contracts import Answer
from stagelm.errors import StagelmError, printable
from stagelm.generation.lockstep import in_step_with_other_ranks
from stagelm.generation.loop import declared_stop_ids
from stagelm.importing import import_object
from stagelm.lightning_modules.pretrained import Pretrained
from stagelm.plan import derive_seed
from stagelm.rollouts import weights
from stagelm.rollouts.episodes import Engine, Episode, GenerateFunction, answer_once, play
from stagelm.rollouts.local import LocalEngine
from stagelm.rollouts.prompts import Prompt
from stagelm.rollouts.rewards import Rewards
from stagelm.rollouts.sample import Sample
from stagelm.rollouts.sglang import SGLangEngine
from stagelm.tokenization.chat import ChatFormat
from stagelm.tokenization.decoding import decode
from stagelm.values import as_written

log = logging.getLogger(__name__)

_TOLD_FAILURES = 5


class SamplingPolicy(Pretrained if TYPE_CHECKING else object):  # type: ignore[misc]
    """A mixin beside `Pretrained`. The user's functions are imported only when they are needed."""

    @cached_property
    def chat(self) -> ChatFormat:
        chat = ChatFormat(self.tokenizer, self.adapter.placeholder)
        chat.stop_ids |= declared_stop_ids(self._core)
        return chat

    @cached_property
    def rewards(self) -> Rewards:
        normalizer = self.prepare_tokenizer().backend_tokenizer.normalizer
        normalize = normalizer.normalize_str if normalizer else str
        return Rewards(self.hparams["rewards"], self.hparams["reward_key"], normalize)

    @cached_property
    def generate_function(self) -> GenerateFunction:
        if (path := self.hparams["generate_function"]) is None:
            return answer_once
        if not inspect.isgeneratorfunction(function := import_object(path, "generate_function", "module:function")):
            raise StagelmError(
                f"generate_function {path} must be a generator, which yields stagelm.rollouts.Generate()."
            )
        return function

    @property
    def needs_labels(self) -> bool:
        """`PromptData` then counts a row without a label as bad."""
        return self.rewards.needs_labels and self.hparams["generate_function"] is None

    @property
    def context(self) -> int:
        return self.capabilities.context_window or sys.maxsize

    @cached_property
    def _server(self) -> SGLangEngine:
        url, concurrency, timeout, retries = (
            self.hparams[f"server_{n}"] for n in ("url", "concurrency", "timeout", "retries")
        )
        return SGLangEngine(url, max(concurrency // ranks.count(), 1), timeout, retries, self.chat.stop_ids)

    @property
    def _uses_server(self) -> bool:
        """A finished run is tested without one."""
        return self.hparams["server_url"] is not None and self.trainer.state.fn == "fit"

    @property
    def _weight_version(self) -> str:
        """A stage may begin with earlier weights, so the epoch counts too."""
        return f"{self.current_epoch}-{self.global_step}"

    def update_server(self) -> None:
        """On all ranks, outside any forward pass."""
        version = self._weight_version
        if not self._uses_server or self._server.version == version:
            return
        folder = Path(self.trainer.default_root_dir, "server-weights")
        checkpoints.reshard(self)
        weights.write_weights(self._core, folder / version, weights.BUCKET_BYTES)

        def hand_over() -> None:
            self._server.load_weights(folder / version, version)
            for earlier in [path for path in folder.iterdir() if path.name != version]:
                files.remove(earlier)

        ranks.on_first(hand_over)
        self._server.version = version

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.network.training
        self.network.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.network.train(was_training)

    def sample_groups(
        self, prompts: dict[int, Prompt], size: int, temperature: float, seed: int
    ) -> dict[int, list[Sample]]:
        """`size` rewarded samples for each prompt. Its draws follow from its number, whichever rank it is on."""
        groups = {i: [prompt.sample(i, i * size + k) for k in range(size)] for i, prompt in prompts.items()}
        episodes = []  # SGLang refuses a request that could fill its context to the last token
        for i, group in groups.items():
            limit = min(self.hparams["max_new_tokens"], self.context - prompts[i].length - self._uses_server)
            if prompts[i].media and self._uses_server:
                place = f"{prompts[i].file}:{prompts[i].line}"
                raise StagelmError(f"{place} has media, which is not sent to a server. Leave server_url out.")
            for sample in group:
                sample.generate_function_path = self.hparams["generate_function"]
                episodes.append(Episode(sample, limit, derive_seed(seed, sample.index or 0), prompts[i].media))
        local = LocalEngine(self._core, self.adapter, self.chat, self._weight_version)
        engine: Engine = self._server if self._uses_server else local
        # Without autocast, so that these are the answers that `stagelm generate` gives.
        with self.evaluating(), in_step_with_other_ranks(self._core), torch.autocast(self.device.type, enabled=False):
            play(episodes, self.generate_function, engine, self.chat, temperature)
        for episode in episodes:
            self.settle_sample(episode.sample)
        return groups

    def settle_sample(self, sample: Sample) -> None:
        self.rewards.give(sample)

    def tell_failures(self, prompt: Prompt, group: Sequence[Sample]) -> None:
        """The first few causes; the rest show in the curve of statuses."""
        for cause in {sample.metadata.get("error") for sample in group if sample.status == Sample.Status.FAILED}:
            if cause not in self._told and len(self._told) < _TOLD_FAILURES and ranks.is_first():
                self._told.add(cause)
                log.warning(printable(f"{prompt.file}:{prompt.line}: a sample failed and is left out: {cause}"))

    @cached_property
    def _told(self) -> set[Any]:
        return set()

    def greedy(self, prompts: Sequence[Prompt]) -> list[Sample]:
        return [sample for [sample] in self.sample_groups(dict(enumerate(prompts)), 1, 0.0, 0).values()]

    def answer(self, examples: Sequence[Prompt]) -> list[Answer]:
        return list(map(self.as_answer, examples, self.greedy(examples)))

    def as_answer(self, prompt: Prompt, sample: Sample) -> Answer:
        label = prompt.label if isinstance(prompt.label, str) else as_written(prompt.label)
        exact = not isinstance(sample.label, dict | list | None) and self.rewards.exact_match(sample)
        return Answer(decode(self.tokenizer, prompt.tokens), label, sample.response, exact)
