"""From prompts to groups of samples, with the model that is being trained or with a server."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch

from stagelm.encoding.chat import ChatFormat
from stagelm.errors import StagelmError
from stagelm.generation.in_training import decoding_in_training
from stagelm.models.adapters.base import BackboneAdapter
from stagelm.models.scoring import evaluating
from stagelm.plan import derive_seed
from stagelm.rollouts import routing
from stagelm.rollouts.episodes import Engine, Episode, GenerateFunction, answer_once, play
from stagelm.rollouts.local import LocalEngine
from stagelm.rollouts.prompts import Prompt
from stagelm.rollouts.sample import Sample
from stagelm.rollouts.sglang import SGLangEngine
from stagelm.rollouts.slime import modules as slime_modules
from stagelm.rollouts.slime.args import Args
from stagelm.rollouts.slime.playing import Player
from stagelm.user_code import import_object


def load_generate_function(path: str | None) -> GenerateFunction:
    if path is None:
        return answer_once
    slime_modules.install()
    function = import_object(path, "generate_function", "module:function")
    if not inspect.isgeneratorfunction(function) and not inspect.iscoroutinefunction(function):
        raise StagelmError(
            f"generate_function {path} must be a generator, which yields stagelm.rollouts.Generate(); or as in slime, "
            "async def generate(args, sample, sampling_params)."
        )
    return function


@dataclass(frozen=True)
class Sampler:
    model: Any
    adapter: BackboneAdapter
    chat: ChatFormat
    context: int
    max_new_tokens: int
    function_path: str | None
    weight_version: str
    server: SGLangEngine | None
    slime_args: Args
    routing_shape: routing.Shape | None  # if the experts are to be recorded
    fast_dtype: torch.dtype | None  # for a GPU to decode in

    def groups(self, prompts: dict[int, Prompt], size: int, temperature: float, seed: int) -> dict[int, list[Sample]]:
        """`size` samples for each prompt. Its draws follow from its number, whichever rank it is on."""
        groups = {i: [prompt.sample(i, i * size + k) for k in range(size)] for i, prompt in prompts.items()}
        context = self.context - 1 if self.server else self.context  # SGLang refuses a request that could fill it
        function, episodes = load_generate_function(self.function_path), []
        is_async = inspect.iscoroutinefunction(function)
        for i, group in groups.items():
            place = f"{prompts[i].file}:{prompts[i].line}"
            if prompts[i].media and self.server:
                raise StagelmError(f"{place} has media, which is not sent to a server. Leave server_url out.")
            if prompts[i].media and is_async:
                raise StagelmError(f"{place} has media, which an async generate_function cannot take. Use a generator.")
            limit = min(self.max_new_tokens, context - prompts[i].length)
            for sample in group:
                sample.generate_function_path = self.function_path
                episodes.append(Episode(sample, limit, derive_seed(seed, sample.index or 0), prompts[i].media))
        local = LocalEngine(self.model, self.adapter, self.chat, self.weight_version, bool(self.routing_shape))
        engine: Engine = self.server or local
        with evaluating(self.model), decoding_in_training(self.model, self.fast_dtype):
            if is_async:
                Player(function, self.slime_args, self.chat, context, temperature == 0).play(episodes, engine)
            else:
                play(episodes, function, engine, self.chat, temperature)
        for sample in (episode.sample for episode in episodes):
            if self.routing_shape and sample.is_usable and sample.response_length:
                routing.check(sample, self.routing_shape)
        return groups
