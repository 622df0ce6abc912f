"""A real llama.cpp server on loopback, for as long as a test needs it."""

import json
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from support.command import free_port

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on PATH")


@contextmanager
def serving(path):
    port = free_port()

    def ask(route, **body):
        request = Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode() if body else None)
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)

    command = [
        "llama-server",
        "--model",
        path,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--threads",
        1,
        "--ctx-size",
        256,
    ]
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(
            [*map(str, command), "--parallel", "1", "--jinja", "--offline"], stdout=log, stderr=log
        )
        try:
            for _ in range(600):
                with suppress(OSError):
                    ask("health")
                    break
                assert server.poll() is None, (log.seek(0), log.read()[-3000:])
                time.sleep(0.1)
            yield ask
        finally:
            server.kill()
            server.wait()


def chat(ask, prompt, **options):
    [choice] = ask("v1/chat/completions", messages=[{"role": "user", "content": prompt}], temperature=0, **options)[
        "choices"
    ]
    return choice["message"]["content"], choice["finish_reason"]
