"""A classifier's ONNX export in onnxruntime, so that it can be scored as any other model is."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np
import torch
from tokenizers import Tokenizer

from stagelm.decisions.abstention import Reading
from stagelm.decisions.inference import BaseDecider
from stagelm.decisions.layout import BaseLayout, EncodedQuestion, EncodedRecord
from stagelm.decisions.records import Record
from stagelm.errors import BadRowError, StagelmError
from stagelm.models import checksums
from stagelm.models.source import ModelSource

MODEL, TOKENIZER = "model.onnx", "tokenizer.json"
INPUTS = ("input_ids", "attention_mask")


class _Layout(BaseLayout):
    readout = "linear"

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._tokenizer = tokenizer

    def encode(self, record: Record, file: str = "", line: int = 0, max_length: int = sys.maxsize) -> EncodedRecord:
        if record.media or not record.is_from_table:
            raise BadRowError("it has media or questions of its own, which an encoder cannot read")
        asked = [(one, EncodedQuestion("", [], [], 0)) for one in record.asked]
        return EncodedRecord(
            np.array(self._tokenizer.encode(record.state).ids, np.int64), (), asked, file, line, record.state
        )


class OnnxDecider(BaseDecider):
    def __init__(self, source: ModelSource) -> None:
        if not find_spec("onnxruntime"):
            raise StagelmError(f"{source} needs one more package: pip install onnxruntime")
        import onnxruntime

        assert source.folder
        checksums.verify(source.folder, weights=True)
        super().__init__(_Layout(Tokenizer.from_file(str(source.folder / TOKENIZER))))
        self.layout.inherit(source.record["decider"])
        self._session = onnxruntime.InferenceSession(source.folder / MODEL, providers=["CPUExecutionProvider"])

    def read_and_flag(self, records: Sequence[EncodedRecord], batch_size: int) -> list[tuple[Reading, bool | None]]:
        return list(map(self._read, records))

    def _read(self, record: EncodedRecord) -> tuple[Reading, bool | None]:
        ids = record.state[None]
        [row], *scope = self._session.run(None, dict(zip(INPUTS, (ids, np.ones_like(ids)), strict=True)))
        rows = [[1 - chance, chance] for chance in row.tolist()] if self.layout.columns.multi_label else [row.tolist()]
        return Reading(record, torch.zeros(0), rows), bool(scope[0][0]) if scope else None
