"""The keys by which a row is read: the usual ones, or those that the user chose."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Self

from stagelm.errors import StagelmError, did_you_mean
from stagelm.reading.row_templates import RowTemplate, row_template

CHAT_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "instruction", "question")
ANSWER_KEYS = ("answer", "completion", "response", "output")
# These mean other things too, so they count only where the usual ones are absent.
RARER_PROMPT_KEYS = ("query", "problem", "input", "inputs", "user", "human")
RARER_ANSWER_KEYS = ("answers", "answerkey", "solution", "target", "targets", "assistant", "reply")

CHOSEN_KEYS = ("chosen", "preferred_output", "chosen_response", "response_chosen", "preferred")
REJECTED_KEYS = ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "dispreferred")
VERDICT_KEYS = ("label", "kto_tag", "desirable", "is_desirable")  # false marks a bad example

TO_LEARN_PREFERENCES = "train on such pairs with the recipe dpo (stagelm fit --config dpo), or with PreferenceData"
HINT = (
    "Set prompt_key and answer_key to learn answers, or text_key to learn plain text. "
    'To join several columns, set prompt_template, as in "{context}\\n\\n{question}".'
)


@dataclass(frozen=True)
class Keys:
    """Keys chosen by the user. Once set, they are required of every row, so a typing error cannot go unnoticed."""

    prompt: str | None = None
    answer: str | None = None
    text: str | None = None
    prompt_template: str | None = None
    answer_template: str | None = None

    hint: ClassVar[str] = HINT

    def __post_init__(self) -> None:
        if self.text and self.wants_pair:
            raise StagelmError(
                "text_key cannot be combined with the key or template of a prompt or answer. Set them stage by stage."
            )
        for side, key in (("prompt", self.prompt), ("answer", self.answer)):
            if self.template(side) and key:
                raise StagelmError(f"Set {side}_key or {side}_template, but not both.")

    @classmethod
    def named(cls, **settings: str | None) -> Self:
        """From `prompt_key`, `answer_key`, `text_key`, `prompt_template` and `answer_template`."""
        known = cls().settings()
        for name in settings.keys() - known.keys():
            raise StagelmError(f"There is no setting {name}.{did_you_mean(name, known)}")
        return cls(*map(settings.get, known))

    def settings(self) -> dict[str, str | None]:
        """By the names that a user gives them."""
        keys = {"prompt_key": self.prompt, "answer_key": self.answer, "text_key": self.text}
        return keys | {"prompt_template": self.prompt_template, "answer_template": self.answer_template}

    @property
    def wants_pair(self) -> bool:
        return bool(self.prompt or self.answer or self.prompt_template or self.answer_template)

    @property
    def prompts(self) -> tuple[str, ...]:
        return (self.prompt.strip().lower(),) if self.prompt else PROMPT_KEYS + RARER_PROMPT_KEYS

    @property
    def answers(self) -> tuple[str, ...]:
        return (self.answer.strip().lower(),) if self.answer else ANSWER_KEYS + RARER_ANSWER_KEYS

    def template(self, side: str) -> RowTemplate | None:
        text = self.prompt_template if side == "prompt" else self.answer_template
        return row_template(text, f"{side}_template") if text else None

    def knows(self, name: str) -> bool:
        if self.text:
            return name.lower() == self.text.strip().lower()
        prompt, answer = self.template("prompt"), self.template("answer")
        pair = *(prompt.columns if prompt else self.prompts), *(answer.columns if answer else self.answers)
        return name.lower() in (*pair, *(() if self.wants_pair else (*CHAT_KEYS, "text")))

    def suit(self, names: Collection[str]) -> bool:
        """Whether an object with these keys, in lower case, is a row, and not merely something that holds rows."""
        template = self.template("prompt")
        return template.is_served_by(names) if template else any(map(self.knows, names))
