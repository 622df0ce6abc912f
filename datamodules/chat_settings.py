"""The chat template that a datamodule is given."""

from typing import Any

from transformers import TokenizersBackend

from stagelm import files
from stagelm.tokenization.storage import set_template
from stagelm.tokenization.templates import resolve_template


class ChatSettings:
    def __init__(self, template: str | None, kwargs: dict[str, Any] | None) -> None:
        self._template = None if template is None else resolve_template(str(template))
        self._kwargs = kwargs or None

    def apply(self, tokenizer: TokenizersBackend) -> None:
        set_template(tokenizer, self._template, self._kwargs)

    def settings(self) -> dict[str, Any]:
        template = self._template and files.digest(self._template)[:12]
        return {"data.chat_template": template, "data.chat_template_kwargs": self._kwargs}
