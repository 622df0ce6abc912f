"""The one form that rows of every shape come to."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stagelm.media import Media

# As Transformers takes it, with `content` always a string. One with media also has `parts`: its texts and `Media`.
Message = dict[str, Any]

GIVEN_TO_TEMPLATES = {"messages", "tools", "add_generation_prompt"}  # so no `chat_template_kwargs` may name them


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    # A row's own `chat_template_kwargs`. Not in the repr, since which rows are held out follows from that.
    template_kwargs: dict[str, Any] = field(default_factory=dict, repr=False)
    passage: str | None = field(default=None, repr=False, compare=False)  # the text beside a question, if it has one

    def before(self, turn: int) -> "Conversation":
        return Conversation(self.messages[:turn], self.tools, self.template_kwargs, self.passage)

    def with_last(self, message: Message) -> "Conversation":
        return replace(self, messages=[*self.messages[:-1], message])

    def without_answer(self) -> "Conversation":
        """A last answer is the reference, and no part of the prompt."""
        return self.before(-1) if self.messages[-1]["role"] == "assistant" else self

    @property
    def media(self) -> tuple[Media, ...]:
        return tuple([part for m in self.messages if "parts" in m for part in m["parts"] if isinstance(part, Media)])

    def with_media_under(self, folder: Path) -> "Conversation":
        def placed(parts: list[str | Media]) -> list[str | Media]:
            return [part if isinstance(part, str) else part.under(folder) for part in parts]

        return replace(self, messages=[m | {"parts": placed(m["parts"])} if "parts" in m else m for m in self.messages])

    def exchange_starts(self) -> list[int]:
        """The places from which the conversation still makes sense: its beginning, and each user turn after a reply."""
        roles = [message["role"] for message in self.messages]
        return [0] + [i for i in range(1, len(roles)) if roles[i] == "user" and roles[i - 1] in ("assistant", "tool")]

    def since(self, start: int) -> "Conversation":
        """Drop the turns before `start`, but for the system prompt."""
        system = [message for message in self.messages[:start] if message["role"] == "system"]
        return replace(self, messages=system + self.messages[start:])
