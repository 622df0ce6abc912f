"""A loopback server that speaks SGLang's protocol, with a real model behind it and faults on request."""

import base64
import json
import select
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM

_SAMPLING = {
    "temperature",
    "top_p",
    "top_k",
    "max_new_tokens",
    "stop",
    "stop_token_ids",
    "no_stop_trim",
    "skip_special_tokens",
}


class Server(ThreadingHTTPServer):
    request_queue_size = 64
    returns_experts = True

    def __init__(self, faults):
        """`faults` befall the first requests to generate: busy, refuse, abort, stale, or slow, which never answers."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.faults, self.lock = f"http://127.0.0.1:{self.server_port}", list(faults), threading.Lock()
        self.model, self.versions, self.requests, self.open, self.most_open = None, [], [], set(), 0

    def handle_error(self, request, client_address):
        """A client that timed out has hung up."""

    def update_weights_from_disk(self, body):
        self.model, report = AutoModelForCausalLM.from_pretrained(body["model_path"], output_loading_info=True)
        self.versions.append(body["weight_version"])
        is_whole = not report["missing_keys"] and not report["unexpected_keys"]
        return 200 if is_whole else 400, {"success": is_whole, "message": str(report), "num_paused_requests": 0}

    @torch.no_grad()
    def generate(self, body):
        with self.lock:
            fault = self.faults.pop(0) if self.faults else None
            self.requests.append(body)
        settings, ids, entries, reason = body["sampling_params"], list(body["input_ids"]), [], "length"
        is_too_long = len(ids) + settings["max_new_tokens"] >= self.model.config.max_position_embeddings
        if fault in ("busy", "refuse") or is_too_long or not settings.keys() <= _SAMPLING:
            return 503 if fault == "busy" else 400, {"error": {"message": fault}}
        if fault == "slow":
            return None, None
        while len(entries) < settings["max_new_tokens"] and reason == "length":
            with self.lock:
                log_probs = (
                    self.model(torch.tensor([ids])).logits[0, -1] / (settings["temperature"] or 1)
                ).log_softmax(-1)
            ids.append(int(log_probs.exp().multinomial(1) if settings["temperature"] else log_probs.argmax()))
            entries.append([float(log_probs[ids[-1]]), ids[-1], None])
            reason = "stop" if ids[-1] in settings["stop_token_ids"] else "abort" if fault == "abort" else "length"
        meta_info = {
            "finish_reason": {"type": reason},
            "weight_version": "other" if fault == "stale" else self.versions[-1],
        }
        meta_info |= {"prompt_tokens": len(body["input_ids"]), "completion_tokens": len(entries), "cached_tokens": 1}
        meta_info |= {"output_token_logprobs": entries} if body.get("return_logprob") else {}
        if body.get("return_routed_experts") and self.returns_experts:
            with self.lock:
                logits = self.model(torch.tensor([ids[:-1]]), output_router_logits=True).router_logits
            chosen = torch.stack(logits, 1).topk(self.model.config.num_experts_per_tok).indices
            meta_info["routed_experts"] = base64.b64encode(chosen.int().numpy().tobytes()).decode()
        return 200, {"text": "", "output_ids": [entry[1] for entry in entries], "meta_info": meta_info}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.open.add(self.connection)
            hung_up, _, _ = select.select(server.open, [], [], 0)
            server.most_open = max(server.most_open, len(server.open) - len(hung_up))
        status, reply = getattr(server, self.path[1:])(body)
        if status is None:
            self.rfile.read()  # until the client gives up
        with server.lock:
            server.open.remove(self.connection)
        if status is None:
            return
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving(*faults):
    with Server(faults) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
