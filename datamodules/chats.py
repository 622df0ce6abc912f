"""What the datamodules of conversations share: the keys of their rows, and the chat template."""

import logging
from typing import Any

from transformers import TokenizersBackend

from stagelm import files, ranks
from stagelm.datamodules.base import StagedDataModule, Use
from stagelm.datamodules.stages import DataSetting, StageFiles
from stagelm.datamodules.tokens.example_files import ExampleFile
from stagelm.encoding.storage import set_template
from stagelm.encoding.templates import resolve_template
from stagelm.errors import StagelmError
from stagelm.reading.keys import Keys, KeySetting
from stagelm.reading.sources import Source
from stagelm.training import trainers

log = logging.getLogger(__name__)

_LONGEST = 8192  # tokens, unless the user asks for more


class ChatData(StagedDataModule):
    """The settings of every datamodule whose rows go through a chat template, beside those of `StagedDataModule`.

    A key may be a column, a path into one such as `a.b[0]`, a list of columns to join, or a template.

    Args:
        prompt_key: The key or column of the prompt, if it is not a usual one.
        answer_key: The key or column of the answer, if it is not a usual one.
        text_key: For SupervisedData: the key or column of plain text, if it is not "text".
        prompt_template: In place of prompt_key, builds the prompt from any columns, each named in braces.
        answer_template: The same for the answer.
        ignore_keys: Columns that the model is not to see, and that need no explaining.
        chat_template: A Jinja file, or plain or chatml, in place of the tokenizer's. It is saved with the model.
        chat_template_kwargs: Arguments of the template, such as {enable_thinking: false}. They are saved with it.
    """

    def __init__(
        self,
        *data: DataSetting,
        prompt_key: KeySetting = None,
        answer_key: KeySetting = None,
        text_key: KeySetting = None,
        prompt_template: str | None = None,
        answer_template: str | None = None,
        ignore_keys: KeySetting = None,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        named = {"prompt_key": prompt_key, "answer_key": answer_key, "text_key": text_key, "ignore_keys": ignore_keys}
        keys = Keys.named(**named, prompt_template=prompt_template, answer_template=answer_template)
        super().__init__(*data, keys=keys, **kwargs)
        self._template = None if chat_template is None else resolve_template(str(chat_template))
        self._template_kwargs = chat_template_kwargs or None

    def prepare(self, tokenizer: TokenizersBackend, purpose: str) -> None:
        set_template(tokenizer, self._template, self._template_kwargs)

    def needed_length(self, source: Source, content_hash: str, limit: int) -> int:
        """The tokens of its longest conversation, if they can be told."""
        return 0

    def _choose_max_length(self, purpose: str) -> None:
        """The least power of two that holds each row. Plain text is split into windows of that length."""
        module = trainers.module_of(self._trainer)
        stages = [stage for stage in self.stage_files if "max_length" not in stage.given]
        if module is None or not stages:
            return
        limit = min(module.backbone.declared_context or _LONGEST, _LONGEST)
        sources = [(stage, source) for stage in stages if purpose in ("fit", "validate") for _, source in stage.uses()]
        tested = stages[-1].sources(self._test, "data.test") if purpose in ("fit", "test") else []
        sources += [(stages[-1], source) for source in tested]
        needed = max(
            (self.needed_length(source, stage.content_hash(source), limit) for stage, source in sources), default=0
        )
        length = min(max(module.backbone.usual_length, stages[0].max_length, 1 << (needed - 1).bit_length()), limit)
        if length != stages[0].max_length and ranks.is_first():
            log.info(f"max_length is {length:,}" + (f"; the longest row has {needed:,} tokens" if needed else ""))
        for stage in stages:
            stage.max_length = length

    def _open_all(self, stage: StageFiles, sources: list[Source], title: str, use: Use) -> list[ExampleFile]:
        opened = super()._open_all(stage, sources, title, use)
        for file in opened if "max_length" not in self._given | stage.given else ():
            cut, rows = file.summary.actions["answer cut"], file.summary.shapes.total()
            if cut > self._max_bad_share * rows:
                raise StagelmError(
                    f"{cut:,} of {rows:,} rows in {file.path} take more than {stage.max_length:,} tokens, and would "
                    f"teach answers that never end. The longest needs {file.summary.needed:,}. Set max_length to that "
                    f"if the model's context allows it. To cut them all the same, add:\n"
                    f"  --data.max_length {stage.max_length}"
                )
        return opened

    def checksums(self) -> dict[str, str | None]:
        return {"chat_template": self._template and files.digest(self._template)[:12]}

    def describe(self) -> dict[str, Any]:
        """With how the model expects to be prompted."""
        systems = {file.summary.system for file in self._splits[self._stage_index()].train.pool.files} - {None}
        return super().describe() | {
            "system": systems.pop() or None if len(systems) == 1 else None,
            "prompt_template": self.stage_files[self._stage_index()].keys.as_prompt_template(),
            "ignore_keys": list(self.stage_files[self._stage_index()].keys.ignore),
            "multi_turn": any(file.summary.multi_turn for splits in self._splits for file in splits.train.pool.files),
        }
