"""An ONNX graph's matmuls in int8, by standard operators.

Each token has a scale of its own. With one for a whole tensor, as in onnxruntime's `quantize_dynamic`, an answer would
depend on the other texts of its batch.
"""

from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.helper import make_node

_LEVELS = 63  # of a weight. Without VNNI, pairs of products are added in 16 bits, which 127 would overflow
_CONSTANTS = {
    "int8.last_axis": np.array([-1]),
    "int8.least": np.array(1e-12, np.float32),
    "int8.step": np.array(1 / 127, np.float32),
    "int8.zero": np.array(128, np.uint8),
}


def quantize(graph: Any) -> None:
    """In place, each matmul whose second factor is a stored matrix."""
    stored, nodes, rounded = {tensor.name: tensor for tensor in graph.initializer}, [], set[str]()
    added = dict[str, Any](_CONSTANTS)
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in stored or len(stored[node.input[1]].dims) != 2:
            nodes.append(node)
            continue
        (x, name), [y] = node.input, node.output
        weight = numpy_helper.to_array(stored[name])
        scales = np.maximum(abs(weight).max(0), 1e-12) / _LEVELS
        added |= {f"{name}.int8": np.round(weight / scales).astype(np.int8), f"{name}.scales": scales / 127}
        nodes += [] if x in rounded else _rounding(x)
        rounded.add(x)
        nodes += [
            make_node("MatMulInteger", [f"{x}.int8", f"{name}.int8", "int8.zero"], [f"{y}.sums"]),
            make_node("Cast", [f"{y}.sums"], [f"{y}.floats"], to=onnx.TensorProto.FLOAT),
            make_node("Mul", [f"{y}.floats", f"{name}.scales"], [f"{y}.scaled"]),
            make_node("Mul", [f"{y}.scaled", f"{x}.size"], [y]),
        ]
    used = {name for node in nodes for name in node.input}
    tensors = [*stored.values(), *(numpy_helper.from_array(value, name) for name, value in added.items())]
    for field, values in (("node", nodes), ("initializer", [tensor for tensor in tensors if tensor.name in used])):
        graph.ClearField(field)
        getattr(graph, field).extend(values)


def _rounding(x: str) -> list[Any]:
    return [
        make_node("Abs", [x], [f"{x}.abs"]),
        make_node("ReduceMax", [f"{x}.abs", "int8.last_axis"], [f"{x}.largest"]),
        make_node("Max", [f"{x}.largest", "int8.least"], [f"{x}.size"]),
        make_node("Div", [x, f"{x}.size"], [f"{x}.unit"]),
        make_node("QuantizeLinear", [f"{x}.unit", "int8.step", "int8.zero"], [f"{x}.int8"]),
    ]
