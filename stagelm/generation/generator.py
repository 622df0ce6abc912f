"""Text in, text out, with a finished run."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stagelm import user_code
from stagelm.batch import Example
from stagelm.buckets.mirror import local
from stagelm.drafts.storage import StoredDraft
from stagelm.encoding.chat import ChatFormat
from stagelm.encoding.decoding import decode_answer
from stagelm.encoding.prompts import fitted_ids
from stagelm.errors import BadRowError, StagelmError, at_least
from stagelm.generation import loop
from stagelm.generation.counters import SpecInfo
from stagelm.generation.json_schema import Guide, vocabulary_of
from stagelm.generation.lookup import Lookup
from stagelm.generation.rows import Completion, Request
from stagelm.generation.sampling import GREEDY, Sampling
from stagelm.generation.speculation import Speculator
from stagelm.generation.stop_texts import GrowingText, Stop, as_texts, before_stop
from stagelm.models.adapters.base import context_window
from stagelm.models.dtypes import FrozenType
from stagelm.models.log_probs import log_probs
from stagelm.models.placement import DeviceMap, MaxMemory, Spread
from stagelm.models.scoring import score_examples
from stagelm.models.source import Model, ModelSource
from stagelm.models.stopping import declared_stop_ids
from stagelm.models.weights import for_inference
from stagelm.reading.conversation import Conversation, Message
from stagelm.reading.messages import read_parts

Prompt = str | list[Message] | Conversation


@dataclass(frozen=True)
class Response:
    text: str
    finish_reason: Literal["stop", "length", "refused", "empty", "invalid", "error"]  # the last four from a server
    prompt_cut: bool  # the prompt lost turns or text, to fit the model's context
    spec_info: SpecInfo | None = field(default=None, compare=False)  # with a draft, the counters that a `Sample` has
    error: str | None = None  # why a server gave no whole answer


class Generator:
    """A trained model, ready to answer.

    Args:
        run: A `Run` or its folder, a Transformers or PEFT folder, a hub name, or a module as it stands now.
        device: By default it is CUDA if there is one, else the CPU. `auto` spreads a large model over all devices.
        raw: Continue a string as plain text, without the chat template. By default it does so only if the model's
            last stage was trained on plain text alone.
        trust_remote_code: Run the Python code that comes with the model or its base.
        draft: The run of an `Eagle3Draft` for this model. Prompts are then answered one at a time, each sooner.
        draft_steps: How many tokens the draft guesses for each pass. Left out, up to 7 on a CPU, else 3.
        base: For an adapter: where its base is now, if the two have been moved apart.
        json_schema: Each answer that comes to its end is then JSON that this schema allows.
        dtype: Of the weights, once an adapter is merged into them: float32, bfloat16, float16, int8 or nf4. auto is
            float32 on a CPU, and else as they are stored.
        device_map: Spreads the model: auto, balanced, balanced_low_0, sequential, or a device for each module.
        max_memory: What each device may hold of the weights, as in {0: "20GiB", "cpu": "60GiB"}. The rest is on disk.
        system: A system prompt, for prompts that have none. By default it is the one that all of the run's training
            rows had. An empty text gives none.
    """

    def __init__(
        self,
        run: Model | ModelSource,
        device: str | None = None,
        raw: bool | None = None,
        trust_remote_code: bool = False,
        draft: str | PathLike[str] | None = None,
        draft_steps: int | None = None,
        base: str | Path | None = None,
        json_schema: Mapping[str, Any] | None = None,
        dtype: FrozenType = "auto",
        device_map: DeviceMap = None,
        max_memory: MaxMemory = None,
        system: str | None = None,
    ) -> None:
        at_least(1, draft_steps=draft_steps)
        if draft_steps and draft is None:
            raise StagelmError("draft_steps needs a draft. Set draft, or leave draft_steps out.")
        spread = Spread.of(device, device_map, max_memory)
        if draft is not None and (device_map or max_memory):
            raise StagelmError("A draft needs its model on one device. Leave device_map and max_memory out.")
        stored = None if draft is None else StoredDraft(Path(local(draft)))
        source = _open_model(run, stored, trust_remote_code, base)
        if "decider" in source.record:
            raise StagelmError(
                f"{source} holds a decision model, which writes no text. Use stagelm decide, or Predictor."
            )
        self.raw = not source.record.get("answers", True) if raw is None else raw
        if self.raw and system:
            raise StagelmError("--system needs the chat template, but this model continues plain text. Add --no-raw.")
        self.system: str | None = source.record.get("system") if system is None else system
        with user_code.opening(stored.folder if stored else None, trust_remote_code):  # it names its target's adapter
            self.adapter, self._tokenizer = source.adapter, source.tokenizer
        self.source, self.chat = source, ChatFormat(self._tokenizer, self.adapter.placeholder)
        self.model = for_inference(source, device, dtype, spread)
        self._speculator = None
        self._reuse = loop.Reuse(Lookup(3 if dtype == "int8" else 7))  # guesses are cheap while memory is the limit
        if stored:
            if stored.target_fingerprint != source.fingerprint():
                raise StagelmError(
                    f"The draft {draft} was made for {stored.base}, and {source} has other weights. Name the model "
                    "that it was made for, or train a new draft for this one."
                )
            self._speculator = Speculator(self.model, self.adapter, stored.load(), draft_steps)
        self.context = context_window(self.model.config) or sys.maxsize
        self._stop_ids = self.chat.stop_ids | declared_stop_ids(self.model)
        self._guide = None
        if json_schema is not None:
            self._guide = Guide.of(json_schema, vocabulary_of(self._tokenizer, self._stop_ids))
        self.multi_turn: bool = source.record.get("multi_turn", True)
        self.prompt_template: str | None = source.record.get("prompt_template")

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling = GREEDY,
        max_new_tokens: int | None = None,
        batch_size: int | None = None,
        first_index: int = 0,
        stop: Stop = None,
    ) -> list[Response]:
        """Answer each prompt, a string or a list of messages.

        `first_index` continues the draws of an earlier call. An answer ends before `stop`, a text or any of a list.
        """
        if isinstance(prompts, str):
            raise TypeError("generate takes a list of prompts. Put a single prompt in a list.")
        if hasattr(prompts, "columns"):
            raise TypeError('generate takes a list of prompts. Of a table, give a column, as in frame["prompt"].')
        at_least(1, batch_size=batch_size)
        if self._speculator and (batch_size or 1) > 1:
            raise StagelmError("With a draft, prompts are answered one at a time. Leave batch_size out.")
        stop = as_texts(stop)
        responses: dict[int, Response] = {}
        waiting: dict[int, tuple[Request, bool]] = {}
        for i, prompt in enumerate(prompts, first_index):
            request, cut = self._request(prompt, max_new_tokens, i)
            if stop:
                request = replace(request, is_done=GrowingText(self._tokenizer, stop).grow)
            if request.media or self._speculator:  # at once, so that the pixels of many are never held together
                *_, finished = self._alone(request, sampling)
                responses[i] = self._response(finished, cut, stop)
            else:
                waiting[i] = request, cut
        requests = [request for request, _ in waiting.values()]
        outputs = loop.complete(self.model, requests, self._stop_ids, sampling, batch_size, reuse=self._reuse)
        for (i, (_, cut)), output in zip(waiting.items(), outputs, strict=True):
            responses[i] = self._response(output, cut, stop)
        return [responses[i] for i in sorted(responses)]

    def stream(
        self,
        prompt: Prompt,
        sampling: Sampling = GREEDY,
        max_new_tokens: int | None = None,
        index: int = 0,
        stop: Stop = None,
    ) -> Iterator[Response]:
        """Yield the response so far after each pass of the model. Its text only ever grows."""
        stop = as_texts(stop)
        request, cut = self._request(prompt, max_new_tokens, index)
        text = GrowingText(self._tokenizer, stop)
        request = replace(request, is_done=text.grow)
        for completion in self._alone(request, sampling):
            tokens = completion.tokens
            if text.has_stopped or tokens[-1] in self._stop_ids or len(tokens) >= request.max_new_tokens:
                yield self._response(completion, cut, stop)
            else:
                yield Response(text.certain(), "length", cut, copy(completion.spec_info))

    def score(self, examples: Iterator[Example]) -> Iterator[tuple[Example, float]]:
        """Each example, in another order, with the log-prob of its loss-bearing tokens."""
        self.adapter.probe(self.model)
        return score_examples(partial(log_probs, self.adapter, self.model), examples, self.model.device, "Scoring")

    def check(self, prompt: Prompt) -> None:
        """Raise a `StagelmError` if this prompt cannot be answered, as when the chat template refuses it."""
        self._request(prompt, None, 0)

    def _alone(self, request: Request, sampling: Sampling) -> Iterator[Completion]:
        """A draft never saw media, so such a prompt does without."""
        if self._speculator and not request.media:
            return self._speculator.stream(request, self._stop_ids, sampling)
        return loop.stream(self.model, request, self._stop_ids, sampling, self._reuse)

    def _request(self, prompt: Prompt, max_new_tokens: int | None, index: int) -> tuple[Request, bool]:
        at_least(1, max_new_tokens=max_new_tokens)
        wanted = max_new_tokens or loop.DEFAULT_NEW_TOKENS
        if isinstance(prompt, str) and not prompt.isascii() and prompt != prompt.encode(errors="ignore").decode():
            raise BadRowError("the prompt holds bytes that are not valid UTF-8")
        given = prompt if self.raw and isinstance(prompt, str) else with_system(as_conversation(prompt), self.system)
        ids, cut = fitted_ids(self.chat, given, self.context, wanted)
        if isinstance(given, str) or not given.media:
            return Request(ids, min(wanted, self.context - len(ids)), index, guide=self._guide), cut
        media = self.adapter.media_inputs(np.array(ids), given.media)
        if len(media) >= self.context:
            raise BadRowError(f"with its media it has {len(media):,} tokens, and the model's context {self.context:,}")
        return Request(ids, min(wanted, self.context - len(media)), index, media, guide=self._guide), cut

    def _response(self, completion: Completion, cut: bool, stop: Sequence[str] = ()) -> Response:
        written = decode_answer(self._tokenizer, completion.tokens, self._stop_ids)
        text = before_stop(written, stop)
        stopped = completion.tokens[-1] in self._stop_ids or text != written
        return Response(text, "stop" if stopped else "length", cut, copy(completion.spec_info))


def with_system(prompt: Conversation, system: str | None) -> Conversation:
    if not system or any(message["role"] in ("system", "developer") for message in prompt.messages[:1]):
        return prompt
    return replace(prompt, messages=[{"role": "system", "content": system, "weight": 0}, *prompt.messages])


def _open_model(run: Any, draft: StoredDraft | None, trust_remote_code: bool, base: str | Path | None) -> ModelSource:
    if draft is None:
        return ModelSource.named(run, trust_remote_code, base)
    if draft.base == run and not Path(run).exists():  # on the hub, at the commit that the draft was made for
        return ModelSource(run, draft.revision, draft.backbone_adapter, trust_remote_code, base)
    return ModelSource.named(run, trust_remote_code, base, draft.backbone_adapter)


def as_conversation(prompt: Prompt) -> Conversation:
    if isinstance(prompt, Conversation):
        return prompt
    if isinstance(prompt, str):
        return Conversation([{"role": "user", "content": prompt}])
    return Conversation([m | read_parts(m["content"]) if isinstance(m.get("content"), list) else m for m in prompt])
