"""A classifier over HTTP, without PyTorch.

stagelm export runs/classifier --format onnx --output router
pip install litserve onnxruntime tokenizers
python serve.py router 8000
curl localhost:8000/predict --json '{"text": "Where is my card?"}'
"""

import json
import sys
from pathlib import Path
from typing import Any

import litserve
import numpy as np
import onnxruntime
from fastapi import HTTPException
from tokenizers import Tokenizer

LONGEST_TEXT = 20_000  # characters


class Classifier(litserve.LitAPI):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def setup(self, device: str) -> None:
        self.labels = json.loads((self.folder / "config.json").read_bytes())["id2label"]
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        self.session = onnxruntime.InferenceSession(self.folder / "model.onnx")

    def decode_request(self, request: dict[str, Any]) -> np.ndarray:
        text = request.get("text")
        if not (isinstance(text, str) and text.strip() and len(text) <= LONGEST_TEXT):
            raise HTTPException(422, f'Send JSON with a "text" of up to {LONGEST_TEXT} characters.')
        return np.array([self.tokenizer.encode(text).ids], np.int64)

    def predict(self, ids: np.ndarray) -> list[np.ndarray]:
        return self.session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})

    def encode_response(self, outputs: list[np.ndarray]) -> dict[str, Any]:
        [probabilities], *scope = outputs  # a run with too few rows cannot tell what is in scope
        return {
            "label": self.labels[str(probabilities.argmax())],
            "confidence": float(probabilities.max()),
            "out_of_scope": bool(scope[0][0]) if scope else None,
        }


if __name__ == "__main__":
    server = litserve.LitServer(Classifier(Path(sys.argv[1])), accelerator="cpu")
    server.run(host="127.0.0.1", port=int(sys.argv[2]), generate_client_file=False)
