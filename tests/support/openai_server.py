"""A stand-in for a server with the OpenAI API, on loopback. A test says how it replies."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(text, finish_reason="stop", **message):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": text} | message}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}}


def failure(status, message="no", **fields):
    return status, {"error": {"message": message} | fields}


class _Handler(BaseHTTPRequestHandler):
    def _send(self, status, body):
        with suppress(OSError):  # the client has given up
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "retry-after-ms": 1, "Location": "/v2"}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self._send(200, {"data": [{"id": "big", "created": self.server.created}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"key": self.headers["Authorization"]})
        self.server.prompts.append(request["messages"][-1]["content"])
        self._send(*self.server.reply(request["messages"][-1]["content"], request))

    def log_message(self, *arguments):
        pass


@contextmanager
def running():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.prompts, server.created = [], [], id(server) % 10**9
        server.url, server.reply = f"http://127.0.0.1:{server.server_port}/v1", lambda text, _: completion(text.upper())
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
