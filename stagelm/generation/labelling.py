"""Answers that are one of some labels. A schema enforces that, and an instruction tells the model of them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from stagelm.errors import StagelmError
from stagelm.generation.answers import without_reasoning
from stagelm.generation.generator import Prompt, Response, as_conversation


@dataclass(frozen=True)
class Labelling:
    labels: Sequence[str]

    def __post_init__(self) -> None:
        if len(set(self.labels)) < 2:
            raise StagelmError("--labels needs two or more, as in --labels billing login other.")

    @property
    def schema(self) -> dict[str, Any]:
        """An object, since OpenAI's own server takes nothing else."""
        properties = {"label": {"type": "string", "enum": list(dict.fromkeys(self.labels))}}
        return {"type": "object", "properties": properties, "required": ["label"], "additionalProperties": False}

    def system(self, given: str | None) -> str:
        listed = json.dumps(list(self.labels), ensure_ascii=False)
        instruction = f'Classify the text. Answer in JSON as {{"label": LABEL}}, where LABEL is one of {listed}.'
        return f"{given}\n\n{instruction}" if given else instruction

    def instructed(self, prompt: Prompt) -> Prompt:
        """For one that has a system prompt of its own, and so would not get the model's."""
        first, *rest = (conversation := as_conversation(prompt)).messages
        if first["role"] != "system":
            return prompt
        return replace(conversation, messages=[first | {"content": self.system(first["content"])}, *rest])

    def unwrapped(self, response: Response) -> Response:
        """With the bare label as its text."""
        if response.finish_reason != "stop":
            return response
        return replace(response, text=json.loads(without_reasoning(response.text))["label"])
