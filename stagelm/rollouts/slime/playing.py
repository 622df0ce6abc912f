"""Run `async def generate(args, sample, sampling_params)` for each sample, and answer its requests as SGLang would.

The functions run in a thread of their own. Their requests are collected in this one, and decoded together.
"""

import asyncio
import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, count
from queue import Empty, SimpleQueue
from typing import Any

from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.decoding import decode
from stagelm.errors import BadRowError, printable
from stagelm.generation.sampling import Sampling
from stagelm.plan import derive_seed
from stagelm.rollouts import routing
from stagelm.rollouts.episodes import Engine, Episode
from stagelm.rollouts.rewards import explained
from stagelm.rollouts.sample import Sample, Status
from stagelm.rollouts.slime import modules
from stagelm.rollouts.slime.args import Args
from stagelm.rollouts.slime.sample import SlimeSample

log = logging.getLogger(__name__)

_PATIENCE = 1.0  # seconds to wait for one more request; a function may be waiting for another, as at a semaphore
_REQUEST_KEYS = {"input_ids", "text", "sampling_params", "return_logprob", "return_routed_experts", "rid"}
_SAMPLING_KEYS = {"temperature", "top_p", "top_k", "max_new_tokens", "stop", "stop_token_ids", "sampling_seed"}
_SAMPLING_KEYS |= {"skip_special_tokens", "no_stop_trim", "spaces_between_special_tokens"}


@dataclass
class _Turn:
    order: tuple[int, int]  # of its sample, and among that one's requests
    episode: Episode
    sampling: Sampling
    done: Future[None] = field(default_factory=Future)


class Player:
    def __init__(
        self, function: Callable[..., Any], args: Args, chat: ChatFormat, context: int, is_greedy: bool
    ) -> None:
        self._function, self._args, self._chat, self._context = function, args, chat, context
        self._more = {"evaluation": is_greedy} if "evaluation" in inspect.signature(function).parameters else {}
        self._is_training = not is_greedy
        self._news = SimpleQueue[_Turn | None]()  # None: a function has returned

    def play(self, episodes: Sequence[Episode], engine: Engine) -> None:
        loop = modules.event_loop()
        tasks = [asyncio.run_coroutine_threadsafe(self._run(i, episode), loop) for i, episode in enumerate(episodes)]
        try:
            running, waiting = len(tasks), list[_Turn]()
            while running:
                try:
                    news = self._news.get(timeout=_PATIENCE if waiting else None)
                    running, waiting = (running, [*waiting, news]) if news else (running - 1, waiting)
                    if len(waiting) < running:
                        continue
                except Empty:
                    pass
                _decode(waiting, engine)
                waiting = []
        finally:
            for task in tasks:
                task.cancel()

    async def _run(self, number: int, episode: Episode) -> None:
        sample, asked = episode.sample, count()

        async def ask(request: dict[str, Any]) -> dict[str, Any]:
            turn = self._turn(request, (number, next(asked)), episode)
            if turn.episode.max_new_tokens > 0:
                self._news.put(turn)
                await asyncio.wrap_future(turn.done)
            return self._reply(request, turn.episode)

        try:
            given, params = SlimeSample.of(sample, self._args), modules.sampling_params(self._args)
            url = modules.get_model_url(self._args)
            modules.task.set(modules.Task(url, ask, deepcopy(given.prompt), sample.tokens))
            given.tokens, params["max_new_tokens"] = [], min(params["max_new_tokens"], episode.limit)
            self._take(await self._function(self._args, given, params, **self._more), sample)
        except BaseException as error:  # an exit or a cancellation too, which would go unseen in this thread
            sample.fail(f"the generate function: {explained(error)}")
        finally:
            self._news.put(None)

    def _turn(self, request: dict[str, Any], order: tuple[int, int], parent: Episode) -> _Turn:
        params = {name: value for name, value in request.get("sampling_params", {}).items() if value is not None}
        others = {name for name in request.keys() - _REQUEST_KEYS if request[name]} | (params.keys() - _SAMPLING_KEYS)
        if others:
            raise BadRowError(f"its request has {printable(min(others), 40)}, which is not supported")
        text = request.get("text") or ""
        ids = request.get("input_ids") or self._chat.tokenizer.encode(text, add_special_tokens=False)
        self._check_ids(ids, "its request")
        stop, top_k, top_p = params.get("stop", ()), params.get("top_k", -1), params.get("top_p", 1)
        episode = Episode(
            Sample(tokens=list(ids), session_id=parent.sample.session_id, status=Status.TRUNCATED),
            parent.limit,
            params.get("sampling_seed", derive_seed(parent.seed, order[1]) if order[1] else parent.seed),
            stop=(stop,) if isinstance(stop, str) else tuple(stop),
            stop_ids=tuple(params.get("stop_token_ids", ())),
            max_new_tokens=min(int(params.get("max_new_tokens", 128)), self._context - len(ids)),
        )
        sampling = Sampling(params.get("temperature", 1.0), top_k if top_k > 0 else None, top_p if top_p < 1 else None)
        if self._is_training and sampling.temperature != self._args.rollout_temperature:
            _warn_of(sampling.temperature, self._args.rollout_temperature)
        return _Turn(order, episode, sampling)

    def _check_ids(self, ids: Any, owner: str) -> None:
        if not ids or not all(type(token) is int and 0 <= token < self._args.vocab_size for token in ids):
            raise BadRowError(f"{owner} has no tokens, or some that are not the model's")

    def _reply(self, request: dict[str, Any], episode: Episode) -> dict[str, Any]:
        made, params, tokenizer = episode.sample, request.get("sampling_params", {}), self._chat.tokenizer
        if made.status == Status.FAILED:
            raise BadRowError(made.metadata["error"])
        start = len(made.tokens) - made.response_length
        ids, trims = made.tokens[start:], not params.get("no_stop_trim")
        hidden = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        shown = ids[:-1] if trims and ids and ids[-1] in {*self._chat.stop_ids, *episode.stop_ids} else ids
        text = decode(tokenizer, [i for i in shown if i not in hidden or not params.get("skip_special_tokens", True)])
        for stop in episode.stop if trims else ():
            text = text.partition(stop)[0]
        reason = {Status.COMPLETED: "stop", Status.ABORTED: "abort"}.get(made.status, "length")
        info: dict[str, Any] = {"prompt_tokens": start, "completion_tokens": len(ids)}
        info["finish_reason"] = {"type": reason}
        if made.weight_versions:
            info["weight_version"] = made.weight_versions[-1]
        if request.get("return_logprob"):
            pairs = zip(made.rollout_log_probs or (), ids, strict=True)
            info["output_token_logprobs"] = [[log_prob, token, None] for log_prob, token in pairs]
        if request.get("return_routed_experts") and made.rollout_routed_experts is not None:
            info["routed_experts"] = routing.encoded(made.rollout_routed_experts)
        return {"text": text, "output_ids": ids, "meta_info": info}

    def _take(self, result: Any, sample: Sample) -> None:
        """Into the sample, which keeps its place, and its prompt as the data has it."""
        [result] = result if isinstance(result, list) and len(result) == 1 else [result]
        if not isinstance(result, Sample):
            raise BadRowError(f"it returned a {type(result).__name__}, and not one sample")
        result.check()
        result.status = Status.COMPLETED if result.status == Status.PENDING else Status(result.status)
        if result.is_usable:
            self._check_ids(result.tokens, "its sample")
            if not result.response_length < len(result.tokens) <= self._context:
                raise BadRowError("its tokens must hold the prompt and then the response, within the model's context")
            result.response = result.response.removesuffix(self._end_of(result.tokens))
        result.label = sample.label if result.label is None else result.label
        kept = ("group_index", "index", "prompt", "session_id", "generate_function_path")
        vars(sample).update({name: value for name, value in vars(result).items() if name not in kept})

    def _end_of(self, tokens: list[int]) -> str:
        return decode(self._chat.tokenizer, tokens[-1:]) if tokens[-1] in self._chat.stop_ids else ""


@cache
def _warn_of(sampled: float, trained: float) -> None:
    log.warning(f"The generate function samples at temperature {sampled}, but is trained at {trained}. Set temperature")


def _decode(turns: list[_Turn], engine: Engine) -> None:
    alike = defaultdict(list)
    for turn in sorted(turns, key=lambda turn: turn.order):
        if turn.done.set_running_or_notify_cancel():
            alike[turn.sampling].append(turn)
    for sampling, batch in alike.items():
        engine.extend([turn.episode for turn in batch], sampling)
    for turn in chain(*alike.values()):
        turn.done.set_result(None)
