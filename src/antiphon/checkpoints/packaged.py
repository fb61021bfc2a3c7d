"""Models that come inside a Python package."""

from importlib.util import find_spec
from pathlib import Path

import onnxruntime

from antiphon.errors import SetupError


def silero_model() -> Path:
    package = find_spec("silero_vad")  # importing it would import torch
    if package is None or package.origin is None:
        raise SetupError("The Silero voice detector is missing: pip install silero-vad")
    return Path(package.origin).parent / "data" / "silero_vad_16k_sequence.onnx"


def small_session(model: Path | bytes) -> onnxruntime.InferenceSession:
    """Runs on the caller's thread alone, since a model so small gains nothing from more."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
