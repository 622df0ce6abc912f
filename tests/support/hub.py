"""Public models that some tests download. Without a connection those tests are skipped, except in CI."""

import os

import pytest
from huggingface_hub import snapshot_download

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"


def available(name):
    try:
        snapshot_download(name, allow_patterns=["config.json"])
    except Exception:
        if os.environ.get("CI"):
            raise
        pytest.skip("huggingface.co cannot be reached (connect, and run them again)")
    return name
