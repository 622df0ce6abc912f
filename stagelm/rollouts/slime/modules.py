"""Stand-ins for the modules of slime that such functions import. The real ones need SGLang, Ray and a cluster."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from threading import Thread
from types import ModuleType
from typing import Any

import urllib3

from stagelm.errors import BadRowError, printable
from stagelm.rollouts.slime.args import IN_THIS_PROCESS, Args
from stagelm.rollouts.slime.sample import SlimeSample

_REQUESTS_AT_ONCE, _RETRIES, _SECONDS = 64, 6, 600  # to other addresses
_GRADERS = "slime.rollout.rm_hub"
_BUSY = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class Task:
    """What belongs to the generate function of one sample."""

    url: str
    ask: Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]  # answers a request to that
    prompt: Any
    prompt_ids: list[int]


task = ContextVar[Task | None]("task", default=None)


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One for the life of the process, as in slime, since a function's sessions and semaphores belong to one."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(_REQUESTS_AT_ONCE))

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # of code that a function runs; whoever awaits it gets them
                loop.run_forever()

    Thread(target=run, daemon=True).start()
    return loop


def get_model_url(args: Args, model_name: str = "", endpoint: str = "/generate") -> str:
    return f"http://{args.sglang_router_ip}:{args.sglang_router_port}{endpoint}"


async def post(url: str, payload: Any, max_retries: int = _RETRIES, headers: dict[str, str] | None = None) -> Any:
    current = task.get()
    if current and url == current.url:
        return await current.ask(payload)
    if urllib3.util.parse_url(url).host == IN_THIS_PROCESS:
        raise BadRowError("the model can be asked only by a generate function, and at /generate")
    retries = urllib3.Retry(max(max_retries - 1, 0), allowed_methods=None, status_forcelist=_BUSY, backoff_factor=0.25)
    options: dict[str, Any] = {"json": payload or {}, "headers": headers, "retries": retries, "timeout": _SECONDS}
    response = await asyncio.to_thread(urllib3.request, "POST", url, **options)
    if response.status >= 400:
        raise BadRowError(f"{printable(url, 100)} answered with HTTP {response.status}")
    with suppress(ValueError):
        return response.json()
    return response.data.decode(errors="replace")


class GenerateState:
    def __init__(self, args: Args) -> None:
        self.args, self.tokenizer, self.processor, self.aborted = args, args.tokenizer, None, False
        self.sampling_params = sampling_params(args)


def sampling_params(args: Args) -> dict[str, Any]:
    same = ("temperature", "top_p", "top_k", "stop", "stop_token_ids", "skip_special_tokens")
    params = {name: getattr(args, f"rollout_{name}") for name in same}
    params["max_new_tokens"] = args.rollout_max_response_len
    return params | {"no_stop_trim": True, "spaces_between_special_tokens": False}


async def generate(args: Args, sample: SlimeSample, sampling_params: dict[str, Any]) -> SlimeSample:
    """One turn, after whatever tokens the sample has."""
    current = task.get()
    if current and sample.prompt == current.prompt:
        sample.tokens = sample.tokens or list(current.prompt_ids)
    sample.tokens = sample.tokens or args.tokenizer.encode(sample.prompt, add_special_tokens=False)
    limit = {"max_new_tokens": sampling_params["max_new_tokens"] - sample.response_length}
    wanted = {"return_logprob": True, "return_routed_experts": args.use_rollout_routing_replay}
    request = {"input_ids": sample.tokens, "sampling_params": sampling_params | limit} | wanted
    reply = await post(get_model_url(args), request)
    entries = reply["meta_info"]["output_token_logprobs"]
    tokens, log_probs = [entry[1] for entry in entries], [entry[0] for entry in entries]
    sample.append_response_tokens(
        args, tokens=tokens, log_probs=log_probs, meta_info=reply["meta_info"], text=reply["text"]
    )
    return sample


_MODULES: dict[str, dict[str, Any]] = {
    "slime.utils.types": {"Sample": SlimeSample},
    "slime.utils.http_utils": {"post": post},
    "slime.rollout.sglang_rollout": {member.__name__: member for member in (GenerateState, generate, get_model_url)},
}


def install() -> None:
    """If slime is installed too, its other modules, such as its graders, are still found."""
    real = PathFinder.find_spec("slime")
    if real and not any(Path(at, "rollout").is_dir() for at in real.submodule_search_locations or ()):  # a namesake
        return
    for name, members in _MODULES.items():
        if name not in sys.modules:
            vars(_module(name)).update(members)
    if _GRADERS not in sys.modules:
        vars(_module(_GRADERS))["__getattr__"] = _of_the_real_graders


def _of_the_real_graders(name: str) -> Any:
    """Their package needs Ray, which a single grader does not. So it is run only for a name that it defines itself."""
    if name.startswith("__") or PathFinder.find_spec(name, sys.modules[_GRADERS].__path__):
        raise AttributeError(name)
    del sys.modules[_GRADERS]
    return getattr(import_module(_GRADERS), name)


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        above, _, last = name.rpartition(".")
        parent = _module(above) if above else None
        real = PathFinder.find_spec(name, parent.__path__ if parent else None)
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = list((real and real.submodule_search_locations) or ())
        sys.modules[name] = module_from_spec(spec)
        if parent:
            setattr(parent, last, sys.modules[name])
    return sys.modules[name]
