"""llama-server or Ollama on loopback, with one export, for as long as it takes to score that."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
import torch

from stagelm.errors import StagelmError, printable

NAME = "export"
PROGRAMS = {"gguf": "llama-server", "ollama": "ollama"}

_STARTING_SECONDS = 300


@contextmanager
def serving(format: str, output: Path, context: int) -> Iterator[str]:
    """Yields its base URL. Ollama gets a home of its own, and so the user's models stay as they are."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url, threads = f"http://127.0.0.1:{port}", torch.get_num_threads()
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".") as home:
        env = {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_", "OLLAMA_"))}
        if format == "gguf":
            flags = ["--host", "127.0.0.1", "--port", port, "--threads", threads, "--ctx-size", 4 * context]
            command = ["llama-server", "--model", output, *flags, "--parallel", 4, "--jinja", "--offline"]
            with _running([*command, "--reasoning-format", "none"], env, f"{url}/health"):
                yield f"{url}/v1"
            return
        env |= {"HOME": home, "USERPROFILE": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}
        env |= {"OLLAMA_CONTEXT_LENGTH": str(context), "OLLAMA_NUM_PARALLEL": "4", "NO_PROXY": "127.0.0.1"}
        with _running(["ollama", "serve"], env, f"{url}/api/version"):
            create = ["ollama", "create", NAME, "-f", str(output / "Modelfile")]
            done = subprocess.run(create, env=env, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise StagelmError(f"ollama create has failed: {printable(done.stderr[-300:])}")
            yield f"{url}/v1"


def is_installed(format: str) -> bool:
    return bool(shutil.which(PROGRAMS[format]))


@contextmanager
def _running(command: list[object], env: dict[str, str], health: str) -> Iterator[None]:
    with tempfile.TemporaryFile("w+", errors="replace") as said:
        process = psutil.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=said, stderr=said, env=env)
        try:
            deadline = time.monotonic() + _STARTING_SECONDS
            while not _answers(health):
                if process.poll() is not None or time.monotonic() > deadline:
                    said.seek(0)
                    raise StagelmError(f"{command[0]} did not start: {printable(said.read()[-300:])}")
                time.sleep(0.05)
            yield
        finally:
            with suppress(psutil.Error):
                for one in [*process.children(recursive=True), process]:
                    one.kill()
            process.wait()


def _answers(url: str) -> bool:
    with suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=5):
        return True
    return False
