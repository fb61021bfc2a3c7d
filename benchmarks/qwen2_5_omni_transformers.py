"""Times transformers' Qwen2.5-Omni on random weights: python benchmarks/qwen2_5_omni_transformers.py FOLDER.

It neither streams nor reads a given text, so its thinker writes as many tokens, and its first audio is the
whole reply. A reply cut off at what our first chunk needs shows the least that streaming it would take.
"""

import sys
from collections.abc import Iterator
from functools import partial

import torch
import transformers
from reference_timing import DEVICE, SECONDS, TEXT_TOKENS, Request, report

PROMPT_TOKENS = 50  # the stock system prompt, and a request to read
CODES_A_SECOND, RATE = 50, 24_000


def build(folder: str, device: str) -> torch.nn.Module:
    config = transformers.AutoConfig.from_pretrained(folder)
    sound = config.token2wav_config.dit_config
    with torch.device(device):
        model = transformers.Qwen2_5OmniForConditionalGeneration._from_config(config, dtype=torch.bfloat16)
        voice = {"cond": torch.randn(1, sound.enc_emb_dim), "ref_mel": torch.randn(1, 400, sound.mel_dim)}
    model.speaker_map["Chelsie"] = voice | {"bos_token": 0}
    # A trained talker draws no controls among its codes, and token2wav has no embeddings for them.
    model.talker.codec_head.weight.data[sound.num_embeds :] = 0
    return model.to(device).eval()


def speak(model: torch.nn.Module, tokens: int, codes: int) -> Iterator[float]:
    prompt = torch.arange(PROMPT_TOKENS, device=DEVICE)[None]
    lengths = {"thinker": tokens + 1, "talker": codes}  # a token is spoken once the next has been sampled
    forced = {f"{part}_{bound}_new_tokens": n for part, n in lengths.items() for bound in ("min", "max")}
    _, waveform = model.generate(prompt, attention_mask=torch.ones_like(prompt), **forced)
    yield len(waveform.cpu()) / RATE


def requests(folder: str) -> dict[str, Request]:
    model = build(folder, DEVICE)
    return {
        "cut off at 1 token and 24 codes": partial(speak, model, 1, 24),
        "a whole reply (it does not stream)": partial(speak, model, TEXT_TOKENS, SECONDS * CODES_A_SECOND),
    }


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for each length of a growing cache
    report(f"Qwen2.5-Omni in transformers {transformers.__version__}", partial(requests, sys.argv[1]), 2)
