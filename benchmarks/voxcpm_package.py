"""Times the makers' streaming VoxCPM2 on random weights: python benchmarks/voxcpm_package.py FOLDER.

It needs `pip install --no-deps voxcpm==2.0.3 einops`. The makers run under torch.compile unless told not to.
Here that takes --compile, since compiling is slow; without it they are timed below their best.
"""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from reference_timing import DEVICE, SECONDS, TEXT, TEXT_TOKENS, Request, report
from transformers import LlamaTokenizerFast  # noqa: F401 (before transformers could see the stand-ins)

sys.modules |= {"torchaudio": MagicMock(), "librosa": MagicMock()}  # they only read files

from voxcpm.model import voxcpm2  # noqa: E402

PATCHES = round(SECONDS / 0.16)


def build(folder: Path, device: str) -> torch.nn.Module:
    config = voxcpm2.VoxCPMConfig.model_validate_json((folder / "config.json").read_text())
    tokenizer = SimpleNamespace(
        vocab={}, tokenize=str.split, convert_tokens_to_ids=lambda _: [5] * TEXT_TOKENS
    )
    with torch.device(device):
        vae = voxcpm2.AudioVAEV2(config.audio_vae_config)
        model = voxcpm2.VoxCPM2Model(config, tokenizer, vae, device=DEVICE)
    model.to(device, voxcpm2.get_dtype(config.dtype)).audio_vae.float()
    return model.eval()


def speak(model: torch.nn.Module, voice: dict[str, object]) -> Iterator[float]:
    for chunk, _, _ in model.generate_with_prompt_cache_streaming(TEXT, voice, PATCHES, PATCHES):
        yield chunk.shape[-1] / model.sample_rate


def requests(folder: Path, compiled: bool) -> dict[str, Request]:
    model = build(folder, DEVICE).optimize(disable=not compiled)
    # Our default voice is a clip too, which was encoded beforehand.
    voice = {"mode": "reference", "ref_audio_feat": torch.randn(PATCHES, model.patch_size, model.feat_dim)}
    return {f"streamed, {'with' if compiled else 'without'} torch.compile": partial(speak, model, voice)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    voxcpm2.tqdm = iter
    report("VoxCPM2 in voxcpm", partial(requests, arguments.folder, arguments.compile), 2)
