"""One model on a server with the OpenAI API, through the official client."""

import json
import os
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import openai

from stagelm.errors import StagelmError, printable

KEY_VARIABLE = "OPENAI_API_KEY"

_RETRIES = 5
_UNSUPPORTED = ("unsupported_parameter", "unsupported_value")


class Reply(NamedTuple):
    text: str = ""
    finish_reason: str = "error"
    error: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    has_failed: bool = False  # the model never saw the prompt


class Endpoint:
    def __init__(self, name: str, base_url: str, timeout: float) -> None:
        self.name, self.url, self._key = name, _checked(base_url), os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise StagelmError(f"{KEY_VARIABLE} has a character that no key has. Set it anew.")
        is_local = urlsplit(self.url).hostname in ("localhost", "127.0.0.1", "::1")
        # A redirect, or a proxy on the way to this machine, would hand the prompts to a host that was not named.
        connections = openai.DefaultHttpxClient(follow_redirects=False, trust_env=not is_local)
        self._client = openai.OpenAI(
            api_key=self._key or "none",
            base_url=self.url,
            timeout=timeout,
            max_retries=_RETRIES,
            http_client=connections,
        )
        self._unsupported = set[str]()

    @cached_property
    def identity(self) -> list[Any]:
        """It changes if the name comes to stand for other weights, as far as the server shows that."""
        listed = self._listed()
        created = listed.get("created")
        if isinstance(created, int | float) and time.time() - created < 86400:  # some servers give their clock
            time.sleep(1.1)
            created = created if self._listed().get("created") == created else None
        is_llama_cpp = listed.get("owned_by") == "llamacpp"
        described = [listed.get(key) for key in ("id", "root", "meta")]
        return [self.url, self.name, created, *described, self._weights_file() if is_llama_cpp else None]

    def _get(self, route: str) -> Any:
        return self._client.with_options(max_retries=1, timeout=20).get(route, cast_to=object)

    def _listed(self) -> dict[str, Any]:
        """llama-server has one model, and answers to any name."""
        with suppress(openai.OpenAIError, LookupError, TypeError, ValueError):
            models = self._get("models")["data"]
            named = [model for model in models if model["id"] in (self.name, f"{self.name}:latest")]
            return dict((named or ([] if models[1:] else models))[0])
        return {}

    def _weights_file(self) -> int | None:
        with suppress(openai.OpenAIError, LookupError, OSError, TypeError, ValueError):
            return Path(self._get(f"{self.url.removesuffix('/v1')}/props")["model_path"]).stat().st_mtime_ns
        return None

    def ask(self, request: dict[str, Any]) -> Reply:
        """What would fail for every prompt raises a `StagelmError`."""
        sent = {key: value for key, value in request.items() if key not in self._unsupported}
        if "max_tokens" in self._unsupported:  # as with OpenAI's reasoning models
            sent["max_completion_tokens"] = request["max_tokens"]
        extra = {"top_k": sent.pop("top_k")} if "top_k" in sent else None
        try:
            return _reply_of(self._client.chat.completions.create(model=self.name, **sent, extra_body=extra))
        except openai.APIStatusError as error:
            if error.code in _UNSUPPORTED and error.param in sent.keys() & {"max_tokens", "temperature", "seed"}:
                self._unsupported.add(str(error.param))
                return self.ask(request)
            return self._refused(error)
        except openai.APITimeoutError:
            return Reply(error="the server did not answer within --timeout", has_failed=True)
        except openai.APIConnectionError as error:
            cause = self._shown(error.__cause__ or error)
            return Reply(error=f"the server could not be reached: {cause}", has_failed=True)
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError):
            return Reply(error="the server's reply is no chat completion", has_failed=True)

    def _refused(self, error: openai.APIStatusError) -> Reply:
        status, body = error.status_code, error.body
        said = f"{status}: {self._shown(body.get('message') or json.dumps(body) if isinstance(body, dict) else body)}"
        if status in (401, 403):
            raise StagelmError(f"{self.url} does not let you in ({said}). Put its key into {KEY_VARIABLE}.") from None
        if status < 400 or status in (404, 405):
            raise StagelmError(
                f"{self.url} does not serve {printable(self.name)} ({said}). Check the name, and the URL, which "
                "mostly ends in /v1."
            ) from None
        is_about_the_prompt = status in (400, 413, 422)  # as when it is too long
        return Reply("", "refused" if is_about_the_prompt else "error", f"the server said {said}", has_failed=True)

    def _shown(self, said: object) -> str:
        """A server may repeat the key."""
        return printable(str(said).replace(self._key, "***") if self._key else str(said), 300)


def _checked(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.username or parts.password or parts.query:
            raise StagelmError(f"--base_url takes no user, password or query. Put a key into {KEY_VARIABLE}.")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.strip().isprintable():
            return url.strip().rstrip("/").removesuffix("/chat/completions")
    raise StagelmError("--base_url must be an address such as http://localhost:11434/v1.")


def _reply_of(completion: Any) -> Reply:
    choice, usage = completion.choices[0], completion.usage
    text = (choice.message.content or "").encode(errors="ignore").decode()
    tokens = (usage.prompt_tokens or 0, usage.completion_tokens or 0) if usage else (0, 0)
    if choice.message.refusal or choice.finish_reason == "content_filter":
        return Reply(text, "refused", "the model refused to answer", *tokens)
    if choice.finish_reason in ("length", "abort"):
        return Reply(text, "length", "the answer was cut off, by --max_new_tokens or by the model's context", *tokens)
    return Reply(text, "stop", None, *tokens)
