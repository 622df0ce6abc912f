"""The mapping of a file's columns: the usual names, or those that the user chose."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from stagelm.errors import StagelmError, did_you_mean
from stagelm.reading.json_values import Fields
from stagelm.reading.row_templates import RowTemplate, row_template

KeySetting = str | list[str] | None  # a column, a path into one, a template, or several columns to join

CHAT_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "instruction", "question")
ANSWER_KEYS = ("answer", "completion", "response", "output")
# These mean other things too, so they count only where the usual ones are absent.
RARER_PROMPT_KEYS = ("query", "problem", "input", "inputs", "user", "human")
RARER_ANSWER_KEYS = ("answers", "answerkey", "solution", "target", "targets", "assistant", "reply", "references")

# What belongs to a prompt or a text, and reaches the model with it.
TITLE_KEYS = ("title", "headline")
PASSAGE_KEYS = (
    *("context", "body", "contexts", "passage", "passages", "paragraph", "document", "documents", "article"),
    *("story", "abstract", "background", "knowledge", "evidence", "premise"),
)

CHOSEN_KEYS = ("chosen", "preferred_output", "chosen_response", "response_chosen", "preferred")
REJECTED_KEYS = ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "dispreferred")
VERDICT_KEYS = ("label", "kto_tag", "desirable", "is_desirable")  # false marks a bad example

TO_LEARN_PREFERENCES = "train on such pairs with the recipe dpo (stagelm fit --config dpo), or with PreferenceData"
HINT = (
    "Set prompt_key and answer_key to learn answers, or text_key to learn plain text. "
    'To join several columns, set prompt_template, as in "{context}\\n\\n{question}".'
)

OF_A_STAGE = ("prompt_key", "answer_key", "text_key", "prompt_template", "answer_template")
SETTINGS = (*OF_A_STAGE, "chosen_key", "rejected_key", "label_key", "candidates", "ignore_keys")
_SIDES = ("prompt", "answer", "text", "chosen", "rejected", "label")


@dataclass(frozen=True)
class Keys:
    """Keys chosen by the user. Once set, they are required of every row, so a typing error cannot go unnoticed."""

    prompt: str | None = None
    answer: str | None = None
    text: str | None = None
    prompt_template: str | None = None
    answer_template: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    label: str | None = None
    candidates: tuple[tuple[str, str], ...] = ()  # answers' columns, each with the label that says that it is good
    ignore: tuple[str, ...] = ()
    first_option: int | None = None  # the number of the first option, where a file's answers are such numbers
    is_lenient: bool = False  # no companion but a context joins a prompt, and no doubt stops the reading

    hint: ClassVar[str] = HINT

    def __post_init__(self) -> None:
        if self.text and self.wants_pair:
            raise StagelmError(
                "text_key cannot be combined with the key or template of a prompt or answer. Set them stage by stage."
            )
        for side in ("prompt", "answer"):
            if vars(self)[side] and vars(self)[f"{side}_template"]:
                raise StagelmError(f"Set {side}_key or {side}_template, but not both.")
        if self.candidates and (len(self.candidates) > 2 or self.chosen or self.rejected):
            raise StagelmError("candidates names one or two columns, in place of chosen_key and rejected_key.")
        for side in _SIDES:
            self.template(side)

    @classmethod
    def named(cls, **settings: Any) -> Self:
        """From the names in `SETTINGS`."""
        return cls().with_settings(settings)

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        for name in settings.keys() - set(SETTINGS):
            raise StagelmError(f"There is no setting {name}.{did_you_mean(name, SETTINGS)}")
        changed: dict[str, Any] = {}
        for name, value in settings.items():
            if name == "ignore_keys":
                changed["ignore"] = as_columns(value)
            elif name == "candidates":
                changed[name] = tuple((str(key).lower(), str(label)) for key, label in (value or {}).items())
            else:
                changed[name.removesuffix("_key")] = as_key(value)
        return replace(self, **changed)

    def settings(self) -> dict[str, str | None]:
        """Those that a stage may set, by the names that a user gives them."""
        return {name: vars(self)[name.removesuffix("_key")] for name in OF_A_STAGE}

    def as_prompt_template(self) -> str | None:
        """If the prompt is built from columns."""
        return self.prompt_template or (self.prompt if "{" in (self.prompt or "") else None)

    @property
    def wants_pair(self) -> bool:
        return bool(self.prompt or self.answer or self.prompt_template or self.answer_template)

    @property
    def names_the_input(self) -> bool:
        """Then the user has said what the model is to see, and no other column needs explaining."""
        return bool(self.prompt or self.prompt_template or self.text)

    @property
    def prompts(self) -> tuple[str, ...]:
        return self.column("prompt") or PROMPT_KEYS + RARER_PROMPT_KEYS

    @property
    def answers(self) -> tuple[str, ...]:
        return self.column("answer") or ANSWER_KEYS + RARER_ANSWER_KEYS

    def column(self, side: str) -> tuple[str, ...]:
        """The key under which a row has that side after `resolve`. Empty if the user has named none."""
        template = self.template(side)
        return (template.name,) if template else ()

    def template(self, side: str) -> RowTemplate | None:
        text = vars(self).get(f"{side}_template")
        if text:
            return row_template(text, f"{side}_template")
        return row_template(vars(self)[side], f"{side}_key") if vars(self)[side] else None

    def resolve(self, fields: Fields, *sides: str) -> set[str]:
        """Add to a row each named side that is not one of its columns as it stands. Returns the columns used."""
        templates = [template for template in map(self.template, sides) if template]
        return {column for template in templates for column in template.resolve(fields)}

    def knows(self, name: str) -> bool:
        if self.text:
            return self._is_named(name, "text")
        usual = (*self.prompts, *self.answers, *(() if self.wants_pair else (*CHAT_KEYS, "text")))
        return name.lower() in usual or self._is_named(name, *_SIDES)

    def _is_named(self, name: str, *sides: str) -> bool:
        return any(name.lower() in template.columns for template in map(self.template, sides) if template)

    def suit(self, names: Collection[str]) -> bool:
        """Whether an object with these keys, in lower case, is a row, and not merely something that holds rows."""
        template = self.template("prompt")
        return template.is_served_by(names) if template else any(map(self.knows, names))


@dataclass(frozen=True)
class PreferenceKeys(Keys):
    """The same, for a file that is read as preferences."""

    def names(self, side: str) -> tuple[str, ...]:
        return self.column(side) or {"chosen": CHOSEN_KEYS, "rejected": REJECTED_KEYS, "label": VERDICT_KEYS}[side]

    def knows(self, name: str) -> bool:
        usual = (*self.names("chosen"), *self.names("rejected"), *self.names("label"), *dict(self.candidates))
        return name.lower() in usual or super().knows(name)


def as_key(setting: Any) -> str | None:
    """Several columns are joined with a blank line between. As a flag, their list may come as text."""
    is_a_list = isinstance(setting, list | tuple) or (str(setting).startswith("[") and "," in str(setting))
    if not is_a_list:
        return None if setting is None else str(setting)
    return joined(as_columns(setting)) or None


def as_columns(setting: Any) -> tuple[str, ...]:
    if isinstance(setting, str) and setting.startswith("["):
        setting = [name.strip(" '\"") for name in setting[1:].removesuffix("]").split(",")]
    names = setting if isinstance(setting, list | tuple) else [] if setting is None else [setting]
    return tuple(str(name).strip().lower() for name in names)


def joined(columns: Sequence[str]) -> str:
    return r"\n\n".join(f"{{{name}}}" for name in columns)
