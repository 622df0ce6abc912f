"""A classifier as a folder that needs only onnxruntime and tokenizers."""

import json
import logging
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from stagelm import files
from stagelm.decisions.abstention import Abstention
from stagelm.decisions.encoder_layout import EncoderLayout
from stagelm.decisions.inference import LoadedDecider
from stagelm.decisions.linear_head import LinearHead
from stagelm.decisions.onnx_decider import INPUTS, MODEL, TOKENIZER
from stagelm.errors import StagelmError, printable
from stagelm.exporting import private_paths
from stagelm.exporting.onnx_graph import ClassifierGraph, with_int8_embeddings
from stagelm.models import folders
from stagelm.models.cards import model_card
from stagelm.models.lineage import with_lineage
from stagelm.models.source import ModelSource
from stagelm.models.weights import merged

_MAX_ERRORS = (0.01, 0.02, 0.05, 0.1)
_MOST_BYTES = 2e9  # of a file of protocol buffers
_USAGE = """
It needs `pip install onnxruntime tokenizers`. In this folder:

```python
import json, numpy, onnxruntime, tokenizers

labels = json.load(open("config.json", encoding="utf-8"))["id2label"]
tokenizer = tokenizers.Tokenizer.from_file("tokenizer.json")
session = onnxruntime.InferenceSession("model.onnx")
rows = tokenizer.encode_batch(["a text", "another text"])
inputs = {"input_ids": [row.ids for row in rows], "attention_mask": [row.attention_mask for row in rows]}
[probabilities] = session.run(["probabilities"], {name: numpy.array(v, "int64") for name, v in inputs.items()})
for row in probabilities:
    print(%s)
```
"""
_ONE_LABEL = "labels[str(row.argmax())], row.max()"
_SEVERAL_LABELS = "[labels[str(i)] for i in numpy.flatnonzero(row > 0.5)]"
_ABSTAINING = """
The output `out_of_scope` is true for a text that is unlike the training data, where `out_of_scope_score` is above 0.
To keep to an error rate, abstain on those, and below the `min_confidence` that `config.json` has for that rate.
"""


class OnnxModel:
    def __init__(self, source: ModelSource) -> None:
        if source.record.get("decider", {}).get("readout") != EncoderLayout.readout:
            raise StagelmError(
                f"--format onnx takes a classifier on an encoder, as from the recipe classifier, and {source} is none."
            )
        if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
            raise StagelmError("--format onnx needs three more packages: pip install onnx onnxruntime onnxscript")
        self._source, self._decider = source, LoadedDecider(source, "cpu", None, "float32")
        if 4 * source.record["parameters"] > _MOST_BYTES:
            raise StagelmError(f"{source} is larger than the 2 GB that an ONNX file holds. Try stagelm shrink.")
        assert isinstance(self._decider.layout, EncoderLayout)
        self._layout = self._decider.layout

    def graph(self, dtype: str) -> ClassifierGraph:
        encoder, head = merged(self._source, attention="eager"), self._decider.readout
        assert isinstance(head, LinearHead)
        encoder = with_int8_embeddings(encoder) if dtype == "int8" else encoder
        return ClassifierGraph(encoder, self._layout, head, self._decider.abstention)

    def tokenizer(self) -> Tokenizer:
        return _tokenizer(self._layout)

    def write(self, output: Path, dtype: str) -> None:
        import onnx

        from stagelm.exporting.onnx_int8 import quantize

        layout, abstention = self._layout, self._decider.abstention
        assert layout.table
        model = _traced(self.graph(dtype), layout.pooling.window)
        if dtype == "int8":
            quantize(model.graph)
        config = {
            "id2label": dict(enumerate(layout.table.keys)),
            "problem_type": f"{'multi' if layout.columns.multi_label else 'single'}_label_classification",
            "dtype": dtype,
            "min_confidence": _thresholds(abstention),
        }
        record = private_paths.public_record(with_lineage(self._source.record, self._source.base))
        usage = _USAGE % (_SEVERAL_LABELS if layout.columns.multi_label else _ONE_LABEL)
        with folders.writing(output, record | {"onnx": dtype}) as partial:
            onnx.save(model, partial / MODEL)
            self.tokenizer().save(str(partial / TOKENIZER), pretty=False)
            files.write_json(partial / "config.json", config)
            usage += _ABSTAINING if abstention.limit else ""
            files.write_text(partial / folders.CARD, model_card(record, False, usage.rstrip()))


def _traced(graph: ClassifierGraph, window: int) -> Any:
    """On several texts of several windows, since a size of 1 would be taken for a constant."""
    example = tuple(torch.ones(3, 2 * window + 1, dtype=torch.long) for _ in INPUTS)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            program = torch.onnx.export(
                graph.eval(),
                example,
                input_names=INPUTS,
                output_names=graph.output_names,
                dynamic_shapes=[{0: "texts", 1: "tokens"}] * 2,
                opset_version=18,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = printable(str(error.__cause__ or error), 300)
            raise StagelmError(f"PyTorch cannot write this encoder as ONNX: {cause}") from error
    assert program
    model = program.model_proto
    parts = [model.graph, *model.graph.node, *model.graph.input, *model.graph.value_info, *model.graph.initializer]
    for part in [*parts, *model.graph.output]:  # they hold tracebacks, with the paths of this machine
        part.ClearField("metadata_props")
    return model


def _tokenizer(layout: EncoderLayout) -> Tokenizer:
    """It adds the prefix, cuts nothing off, and keeps a [SEP] in a text as text."""
    spec, pooling = json.loads(layout.plain_tokenizer.to_str()), layout.pooling
    steps: list[Any] = [{"type": "Prepend", "prepend": pooling.prefix}] if pooling.prefix else []
    steps.append({"type": "Strip", "strip_left": True, "strip_right": True})
    steps += [{"type": "Lowercase"}] if pooling.lower_case else []
    spec["normalizer"] = {"type": "Sequence", "normalizers": [*steps, *filter(None, [spec["normalizer"]])]}
    spec["added_tokens"] = [token for token in spec["added_tokens"] if not token["special"]]
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.enable_padding(pad_token=tokenizer.id_to_token(0))
    return tokenizer


def _thresholds(abstention: Abstention) -> dict[str, float]:
    """For each `max_error` that it can promise."""
    found = {}
    for max_error in _MAX_ERRORS:
        with suppress(StagelmError):
            found[str(max_error)] = abstention.promise(max_error).min_confidence
    return found
