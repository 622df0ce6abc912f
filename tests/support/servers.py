"""A real llama-server or Ollama on loopback, for as long as a test needs it."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from support.command import free_port

_AS_JSON = {"Content-Type": "application/json"}
_MISSING = "llama.cpp or Ollama is missing (run `make test-programs`, which needs micromamba)"


def _needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=_MISSING)


needs_llama_cpp, needs_ollama = _needs("llama-server"), _needs("ollama")
needs_converter = _needs("convert_hf_to_gguf.py")


class Server:
    def __init__(self):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"

    def __call__(self, route, **body):
        request = Request(f"http://{self.address}/{route}", json.dumps(body).encode() if body else None, _AS_JSON)
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
                return json.load(response)
        except HTTPError as error:
            raise OSError(error.read().decode()) from error

    @contextmanager
    def running(self, command, route, env=None):
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=env, start_new_session=True)
            try:
                for _ in range(1200):
                    with suppress(OSError):
                        self(route)
                        break
                    assert process.poll() is None, (log.seek(0), log.read()[-3000:])
                    time.sleep(0.05)
                yield self
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def chat(self, prompt, **options):
        """The OpenAI endpoint's answer, why it ended, and the length of its prompt."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        response = self("v1/chat/completions", messages=messages, temperature=0, **options)
        [choice] = response["choices"]
        return choice["message"]["content"], choice["finish_reason"], response["usage"]["prompt_tokens"]


def serving(path, *flags, context=256):
    server = Server()
    command = ["llama-server", "--model", path, "--host", "127.0.0.1", "--port", server.port, "--ctx-size", context]
    return server.running([*command, "--threads", 1, "--parallel", 1, "--jinja", "--offline", *flags], "health")


class Ollama(Server):
    def __init__(self, home):
        super().__init__()
        places = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": self.address}
        options = {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1", "NO_PROXY": "127.0.0.1"}
        self._env = os.environ | places | options

    def serving(self):
        return self.running(["ollama", "serve"], "api/version", self._env)

    def create(self, line, cwd):
        """By the line that the export printed. Returns the model's name."""
        name = line.split()[2]
        modelfile = cwd / line.split()[-1]
        modelfile.write_text(modelfile.read_text() + "PARAMETER num_thread 1\n")
        done = subprocess.run(line.split(), cwd=cwd, env=self._env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return name

    def prompt(self, model, messages, tools=None):
        body = {"model": model, "messages": messages, "tools": tools, "stream": False, "truncate": False}
        return self("api/chat", **body, _debug_render_only=True)["_debug_info"]["rendered_template"]
