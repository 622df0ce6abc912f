"""Text in, text out, with a model on a server that has the OpenAI API."""

import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable

from stagelm import files, progress
from stagelm.errors import BadRowError, StagelmError, at_least, counted, printable
from stagelm.generation.answers import without_reasoning
from stagelm.generation.generator import Prompt, Response, as_conversation, with_system
from stagelm.generation.json_schema import unwrapped
from stagelm.generation.kept_answers import kept_answers
from stagelm.generation.loop import DEFAULT_NEW_TOKENS
from stagelm.generation.sampling import GREEDY, Sampling
from stagelm.generation.stop_texts import Stop, as_texts, before_stop
from stagelm.plan import derive_seed

log = logging.getLogger(__name__)

PREFIX = "openai:"

_AT_ONCE, _MOST_AT_ONCE = 8, 256
_MOST_FAILURES = 12  # in a row, each after the client's own retries
_MOST_REFUSALS = 100  # before the first answer


def is_served(model: object) -> bool:
    return isinstance(model, str) and model.startswith(PREFIX)


@dataclass
class Usage:
    """As the server counts it. As text, it is what `generate` ends with."""

    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reused: int = 0  # answers that were kept from before

    def __str__(self) -> str:
        used = f"{self.prompt_tokens:,} prompt tokens and {self.completion_tokens:,} completion tokens"
        reused = f" It reused {counted(self.reused, 'answer')} from before." if self.reused else ""
        return f"used {used}, in {counted(self.requests, 'request')}.{reused}"


class ServedModel:
    """It answers as a `Generator` does. The key, if the server needs one, is taken from OPENAI_API_KEY.

    Args:
        name: The model's name on the server, with or without `openai:` before it.
        base_url: Such as http://localhost:11434/v1. There is no default, so nothing is sent unless you name a server.
        json_schema: The server is asked to keep to it, and an answer that does not is marked as `invalid`.
        system: A system prompt, for prompts that have none.
        timeout: Seconds to wait for one answer.
        reuse: Take the answers that this model gave to the same requests before, from the user's cache. With None,
            none is kept either.

    Attributes:
        usage: The tokens that it has used so far.
    """

    raw = False

    def __init__(
        self,
        name: str,
        base_url: str | None,
        json_schema: Mapping[str, Any] | None = None,
        system: str | None = None,
        timeout: float = 600,
        reuse: bool | None = True,
    ) -> None:
        from stagelm.generation.endpoint import Endpoint  # the client takes a second to import

        if not (base_url and name.removeprefix(PREFIX)):
            raise StagelmError(
                f"A served model needs its name and its server, as in {PREFIX}NAME --base_url http://localhost:11434/v1"
            )
        at_least(0.001, timeout=timeout)
        self._endpoint = Endpoint(name.removeprefix(PREFIX), base_url, timeout)
        self._schema = None if json_schema is None else _checked(json_schema)
        self.system, self._reuse, self.usage = system, reuse, Usage()
        self._draws, self._failures, self._has_answered = Counter[str](), 0, False

    def __str__(self) -> str:
        return PREFIX + self._endpoint.name

    def check(self, prompt: Prompt) -> None:
        """Raise a `StagelmError` if this prompt cannot be sent."""
        self._messages(prompt)

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling = GREEDY,
        max_new_tokens: int | None = None,
        batch_size: int | None = None,
        first_index: int = 0,
        stop: Stop = None,
    ) -> list[Response]:
        """As `Generator.generate`, with `batch_size` requests at a time.

        Where there is no whole answer, `finish_reason` is length, refused, empty, invalid or error.
        """
        if isinstance(prompts, str):
            raise TypeError("generate takes a list of prompts. Put a single prompt in a list.")
        at_least(1, batch_size=batch_size, max_new_tokens=max_new_tokens)
        self._draws = self._draws if first_index else Counter()
        requests = [self._request(prompt, sampling, as_texts(stop)) for prompt in prompts]
        keys, limit = list(map(files.digest, requests)), {"max_tokens": max_new_tokens or DEFAULT_NEW_TOKENS}
        with kept_answers(None if self._reuse is None else self._endpoint.identity) as kept:
            found = {key: Response(text, "stop", False) for key in keys if self._reuse and (text := kept.get(key))}
            self.usage.reused += len(found)
            missing = {key: request | limit for key, request in zip(keys, requests, strict=True) if key not in found}
            with ThreadPool(min(batch_size or _AT_ONCE, _MOST_AT_ONCE)) as pool:  # Ctrl-C need not wait for its threads
                replies = pool.imap_unordered(lambda key: (key, self._endpoint.ask(missing[key])), missing)
                for key, reply in progress.shown(replies, f"Asking {printable(str(self))}", "answers"):
                    self._count(reply)
                    found[key] = self._response(reply, as_texts(stop))
                    if found[key].finish_reason == "stop":
                        kept.put(key, found[key].text)
        return [found[key] for key in keys]

    def _messages(self, prompt: Prompt) -> list[dict[str, str]]:
        conversation = with_system(as_conversation(prompt), self.system)
        if conversation.media or conversation.tools or any("tool_calls" in turn for turn in conversation.messages):
            raise BadRowError("it has media or tools, and a served model is sent text alone")
        messages = [{"role": turn["role"], "content": turn["content"]} for turn in conversation.messages]
        if any(turn["content"] != turn["content"].encode(errors="ignore").decode() for turn in messages):
            raise BadRowError("the prompt holds bytes that are not valid UTF-8")
        return messages

    def _request(self, prompt: Prompt, sampling: Sampling, stop: Sequence[str]) -> dict[str, Any]:
        """A seed follows from the prompt and not from its place, so that a file may grow and keep its answers."""
        request: dict[str, Any] = {"messages": self._messages(prompt), "temperature": sampling.used_temperature}
        if sampling.used_temperature:
            text = json.dumps(request["messages"])
            self._draws[(key := files.digest(text))] += 1
            seed = derive_seed(sampling.seed, text, self._draws[key]) % 2**31
            request |= {"seed": seed, "top_p": sampling.top_p, "top_k": sampling.top_k}
        if self._schema is not None:
            described = {"name": "answer", "schema": self._schema, "strict": _is_strict(self._schema)}
            request["response_format"] = {"type": "json_schema", "json_schema": described}
        return {key: value for key, value in (request | {"stop": list(stop) or None}).items() if value is not None}

    def _count(self, reply: Any) -> None:
        """A server that is down would otherwise be tried for each row."""
        self.usage.requests += 1
        self.usage.prompt_tokens += reply.prompt_tokens
        self.usage.completion_tokens += reply.completion_tokens
        self._has_answered |= not reply.has_failed or bool(self.usage.reused)
        is_a_bad_sign = reply.finish_reason == "error" or not self._has_answered
        self._failures = self._failures + 1 if is_a_bad_sign else 0
        if self._failures >= (_MOST_FAILURES if reply.finish_reason == "error" else _MOST_REFUSALS):
            raise StagelmError(
                f"{self._failures} requests in a row to {self._endpoint.url} failed, the last since {reply.error}. "
                "The answers so far are kept, so the same command asks only for the others."
            )

    def _response(self, reply: Any, stop: Sequence[str]) -> Response:
        text = before_stop(reply.text, stop)
        if reply.finish_reason != "stop":
            return Response(text, reply.finish_reason, False, error=reply.error)
        if not without_reasoning(text).strip():
            return Response(text, "empty", False, error="the answer is empty")
        if self._schema is not None and not _is_valid(without_reasoning(text), self._schema):
            return Response(text, "invalid", False, error="the answer is not JSON that the schema allows")
        return Response(text, "stop", False)


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    schema = dict(unwrapped(given))
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise StagelmError(f"The JSON schema cannot be followed: {printable(error.message, 300)}") from error
    return schema


def _is_strict(schema: Any) -> bool:
    """Whether OpenAI's server can enforce it: each object must require all its properties, and allow no others."""
    if not isinstance(schema, dict):
        return all(map(_is_strict, schema)) if isinstance(schema, list) else True
    is_closed = schema.get("additionalProperties") is False and {*schema.get("required", ())} == {
        *schema.get("properties", ())
    }
    return (is_closed or schema.get("type") != "object") and all(map(_is_strict, schema.values()))


def _is_valid(text: str, schema: Mapping[str, Any]) -> bool:
    try:  # with an empty registry, a reference is never fetched
        return Draft202012Validator(schema, registry=Registry()).is_valid(json.loads(text))
    except (ValueError, RecursionError):
        return False
    except Unresolvable as error:
        raise StagelmError(f"The JSON schema refers to {printable(error.ref, 200)}, which it does not hold.") from error
