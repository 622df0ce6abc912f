"""What the datamodules of conversations share: the keys of their rows, and the chat template."""

from typing import Any

from transformers import TokenizersBackend

from stagelm import files
from stagelm.datamodules.base import StagedDataModule
from stagelm.datamodules.stages import DataSetting
from stagelm.encoding.storage import set_template
from stagelm.encoding.templates import resolve_template
from stagelm.reading.keys import Keys


class ChatData(StagedDataModule):
    """The settings of every datamodule whose rows go through a chat template, beside those of `StagedDataModule`.

    Args:
        prompt_key: The key or column of the prompt, if it is not a usual one.
        answer_key: The key or column of the answer, if it is not a usual one.
        text_key: For SupervisedData: the key or column of plain text, if it is not "text".
        prompt_template: In place of prompt_key, builds the prompt from any columns, each named in braces.
        answer_template: The same for the answer.
        chat_template: A Jinja file, or plain or chatml, in place of the tokenizer's. It is saved with the model.
        chat_template_kwargs: Arguments of the template, such as {enable_thinking: false}. They are saved with it.
    """

    def __init__(
        self,
        *data: DataSetting,
        prompt_key: str | None = None,
        answer_key: str | None = None,
        text_key: str | None = None,
        prompt_template: str | None = None,
        answer_template: str | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        keys = Keys(prompt_key, answer_key, text_key, prompt_template, answer_template)
        super().__init__(*data, keys=keys, **kwargs)
        self._template = None if chat_template is None else resolve_template(str(chat_template))
        self._template_kwargs = chat_template_kwargs or None

    def prepare(self, tokenizer: TokenizersBackend, purpose: str) -> None:
        set_template(tokenizer, self._template, self._template_kwargs)

    def checksums(self) -> dict[str, str | None]:
        return {"chat_template": self._template and files.digest(self._template)[:12]}

    def describe(self) -> dict[str, Any]:
        """With how the model expects to be prompted."""
        systems = {file.summary.system for file in self._splits[self._stage_index()].train.pool.files} - {None}
        return super().describe() | {
            "system": systems.pop() or None if len(systems) == 1 else None,
            "prompt_template": vars(self.stage_files[self._stage_index()].keys)["prompt_template"],
            "multi_turn": any(file.summary.multi_turn for splits in self._splits for file in splits.train.pool.files),
        }
