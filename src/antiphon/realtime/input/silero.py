"""Silero VAD for a batch of calls, each with its own state.

The package's graphs convolve each row apart, so a batch saves little. This builds a graph from the same
weights in which every layer is one matrix product for the whole batch.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from antiphon.checkpoints.onnx_messages import messages as onnx
from antiphon.checkpoints.packaged import silero_model, small_session
from antiphon.engine.prompt import Samples
from antiphon.errors import SetupError

FRAME = 512  # 32 ms

_CONTEXT = 64  # samples of the frame before, without which the model finds no speech
_HOP, _BINS, _HIDDEN = 128, 129, 128
_SPECTRA = FRAME // _HOP
_STRIDES = (1, 2, 2, 1)  # of the encoder's convolutions
_CONVOLUTIONS = [
    (2 * _BINS, 1, 2 * _HOP),
    (128, _BINS, 3),
    (64, 128, 3),
    (64, 64, 3),
    (128, 64, 3),
    (1, 128, 1),
]


class Silero:
    """One call's `Detector`. A row of `detect_all` gives what calling it alone would."""

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self._session = session
        self._state = np.zeros(2 * _HIDDEN + _CONTEXT, np.float32)  # the LSTM's, then the context

    def __call__(self, frame: Samples) -> float:
        return self.detect_all([(self, frame)])[0]

    def detect_all(self, frames: Sequence[tuple["Silero", Samples]]) -> list[float]:
        parts = [part for detector, frame in frames for part in (detector._state, frame)]
        rows = np.concatenate(parts, dtype=np.float32).reshape(len(frames), -1)
        probabilities, carried = self._session.run(None, {"rows": rows})
        for (detector, _), state in zip(frames, carried, strict=True):
            detector._state = state
        return probabilities.ravel().tolist()


def load_session() -> onnxruntime.InferenceSession:
    published = onnx.ModelProto.FromString(silero_model().read_bytes()).graph
    weights = {
        tensor.name: np.frombuffer(tensor.raw_data, "<f4").reshape(tensor.dims)
        for tensor in published.initializer
        if tensor.data_type == onnx.TensorProto.FLOAT and tensor.raw_data
    }
    convolutions, lstms = (
        [
            [weights[name] for name in node.input if name in weights]
            for node in published.node
            if node.op_type == kind
        ]
        for kind in ("Conv", "LSTM")
    )
    if [layer[0].shape for layer in convolutions] != _CONVOLUTIONS or len(lstms) != 1:
        raise SetupError("This version of silero-vad has an unknown model: pip install 'silero-vad==6.3.*'")
    return small_session(_batched_model(convolutions, lstms[0]).SerializeToString())


class _Graph:
    """Collects ONNX nodes. An input is the name of a value, a weight, or a list of integers."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def many(self, outputs: int, kind: str, *inputs: Any, **attributes: int | str) -> list[str]:
        names = [f"{kind}_{len(self.nodes)}_{index}" for index in range(outputs)]
        node = onnx.NodeProto(op_type=kind, input=map(self._name, inputs), output=names)
        for name, value in attributes.items():
            if isinstance(value, int):
                node.attribute.add(name=name, type=onnx.AttributeProto.INT, i=value)
            else:
                node.attribute.add(name=name, type=onnx.AttributeProto.STRING, s=value.encode())
        self.nodes.append(node)
        return names

    def __call__(self, kind: str, *inputs: Any, **attributes: int | str) -> str:
        return self.many(1, kind, *inputs, **attributes)[0]

    def _name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        is_weight, name = isinstance(value, np.ndarray), f"constant_{len(self.constants)}"
        array = np.array(value, "<f4" if is_weight else "<i8")
        kind = onnx.TensorProto.FLOAT if is_weight else onnx.TensorProto.INT64
        self.constants.append(
            onnx.TensorProto(name=name, data_type=kind, dims=array.shape, raw_data=array.tobytes())
        )
        return name


def _rows(name: str, width: int) -> onnx.ValueInfoProto:
    value = onnx.ValueInfoProto(name=name)
    value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    value.type.tensor_type.shape.dim.add(dim_param="calls")
    value.type.tensor_type.shape.dim.add(dim_value=width)
    return value


def _batched_model(convolutions: list[list[NDArray[Any]]], lstm: list[NDArray[Any]]) -> onnx.ModelProto:
    """Takes rows of state, context and frame. Gives their probabilities, and the next state and context."""
    op, ((fourier,), *encoder, (head, head_bias)) = _Graph(), convolutions
    hidden, cell, audio = op.many(3, "Split", "rows", [_HIDDEN, _HIDDEN, _CONTEXT + FRAME], axis=1)

    hops = op("Reshape", op("Pad", audio, [0, 0, 0, _HOP - _CONTEXT], mode="reflect"), [0, -1, _HOP])
    windows = op("Gather", hops, [[hop, hop + 1] for hop in range(_SPECTRA)], axis=1)
    parts = op("MatMul", op("Reshape", windows, [-1, 2 * _HOP]), fourier[:, 0].T)
    values = op("Sqrt", op("Add", *op.many(2, "Split", op("Mul", parts, parts), axis=1)))

    length = _SPECTRA  # `values` has this many rows for each call
    for (weight, bias), stride in zip(encoder, _STRIDES, strict=True):
        channels, centres = weight.shape[1], range(0, length, stride)
        if len(centres) == 1:  # the other taps see only padding
            weight = weight[:, :, 1 : 1 + length]
        else:
            padded = op("Pad", op("Reshape", values, [-1, length, channels]), [0, 1, 0, 0, 1, 0])
            values = op("Gather", padded, [[at, at + 1, at + 2] for at in centres], axis=1)
        matrix = weight.transpose(2, 1, 0).reshape(-1, len(bias))
        values = op("Relu", op("Gemm", op("Reshape", values, [-1, len(matrix)]), matrix, bias))
        length = len(centres)

    (from_input,), (from_hidden,), (biases,) = lstm
    matrix = np.hstack([from_input, from_hidden]).T
    gates = op("Gemm", op("Concat", values, hidden, axis=1), matrix, biases.reshape(2, -1).sum(axis=0))
    gates, candidate = op.many(2, "Split", gates, [3 * _HIDDEN, _HIDDEN], axis=1)
    write, read, keep = op.many(3, "Split", op("Sigmoid", gates), axis=1)  # ONNX's order: i, o, f, c
    cell = op("Add", op("Mul", keep, cell), op("Mul", write, op("Tanh", candidate)))
    hidden = op("Mul", read, op("Tanh", cell))

    probability = op("Sigmoid", op("Gemm", op("Relu", hidden), head[:, :, 0].T, head_bias))
    carried = op("Concat", hidden, cell, op("Slice", audio, [FRAME], [FRAME + _CONTEXT], [1]), axis=1)
    graph = onnx.GraphProto(
        name="silero",
        node=op.nodes,
        initializer=op.constants,
        input=[_rows("rows", 2 * _HIDDEN + _CONTEXT + FRAME)],
        output=[_rows(probability, 1), _rows(carried, 2 * _HIDDEN + _CONTEXT)],
    )
    return onnx.ModelProto(graph=graph, opset_import=[onnx.OperatorSetIdProto(version=16)], ir_version=8)
