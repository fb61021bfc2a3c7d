"""Against the makers' `qwen-tts`, on tiny checkpoints whose every weight it randomised and saved."""

import asyncio
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from antiphon.errors import SetupError
from tests.qwen3_tts.speaking import clip, say
from tests.support.environments import reference_python
from tests.support.families import relative_error
from tests.support.tiny_qwen3_tts import write_settings

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
TOLERANCE = 1e-4  # of the waveform, relative
FRAMES = 32  # enough for a chunk of each size
SHORT, LONG = "Hi, you.", "It's 3 o'clock; 你好, and there is more to say than frames to say it in."
MODELS = {
    "presets": ("custom_voice", "1b7"),
    "small_presets": ("custom_voice", "0b6"),
    "design": ("voice_design", "1b7"),
    "base": ("base", "1b7"),
    "small_base": ("base", "0b6"),
}
METHODS = {
    "custom_voice": "generate_custom_voice",
    "voice_design": "generate_voice_design",
    "base": "generate_voice_clone",
}
# Each is a model, a text and a voicing. Without a layout, both sides use their default.
CASES = {
    "preset": ("presets", SHORT, {"voice": "ryan"}),
    "streaming": ("presets", SHORT, {"voice": "vivian", "layout": "streaming"}),
    "streaming long": ("presets", LONG, {"voice": "ryan", "layout": "streaming", "language": "German"}),
    "dialect": ("presets", LONG, {"voice": "eric", "layout": "whole"}),
    "manner": ("presets", SHORT, {"voice": "eric", "description": "Softly.", "language": "English"}),
    "small preset": ("small_presets", SHORT, {"voice": "sohee", "layout": "streaming"}),
    "design": ("design", LONG, {"description": "An old sailor."}),
    "design streaming": ("design", SHORT, {"description": "A child.", "layout": "streaming"}),
    "vector": ("base", LONG, {"clip": clip(1.03)}),
    "vector whole": ("base", SHORT, {"clip": clip(1.03), "layout": "whole"}),
    "transcript": ("base", LONG, {"clip": clip(1.03, "Hello."), "layout": "streaming"}),
    "transcript whole": ("base", SHORT, {"clip": clip(1.03, "Hello."), "layout": "whole"}),
    "long clip": ("small_base", SHORT, {"clip": clip(6.4, "Good day to you.", rate=16_000)}),
}


def makers_request(folder, model, text, voicing):
    names = {"voice": "speaker", "description": "instruct", "language": "language"}
    request = {theirs: voicing[ours] for ours, theirs in names.items() if ours in voicing}
    if layout := voicing.get("layout"):
        request["non_streaming_mode"] = layout == "whole"
    if sample := voicing.get("clip"):
        np.save(folder / f"{sample.rate}.npy", sample.samples)
        request |= {
            "clip": sample.rate,
            "ref_text": sample.transcript,
            "x_vector_only_mode": not sample.transcript,
        }
    return request | {"model": model, "method": METHODS[MODELS[model][0]], "text": text, "frames": FRAMES}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3-tts")
    for name, (kind, size) in MODELS.items():
        write_settings(folder / name, kind, size)
    requests = {name: makers_request(folder, *case) for name, case in CASES.items()}
    (folder / "cases.json").write_text(json.dumps(requests))
    command = [reference_python(HERE / "requirements.txt"), "-I", HERE / "makers.py", folder]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"})
    return folder


async def check(folder, tts, name, **options):
    _, text, voicing = CASES[name]
    ours, theirs = (
        await say(tts, text, max_frames=FRAMES, **voicing, **options),
        np.load(folder / f"{name}.npz"),
    )
    assert ours.codes.tolist() == theirs["codes"].tolist(), name
    # They cut a clip's own sound off by a ratio, which can leave its last sample.
    waveform = theirs["waveform"][-len(theirs["codes"]) * 1920 :]
    print(name, f"{len(ours.codes)} frames, relative error {relative_error(ours.waveform, waveform):.1e}")
    assert relative_error(ours.waveform, waveform) < TOLERANCE, name


def test_the_qwen3_tts_reference_is_worth_matching(folder):
    answers = [np.load(folder / f"{name}.npz") for name in CASES]
    lengths = {len(answer["codes"]) for answer in answers}
    assert min(lengths) < FRAMES == max(lengths)  # some end by themselves
    assert len({answer["codes"].tobytes() for answer in answers}) == len(CASES)
    for waveform in (answer["waveform"] for answer in answers):
        assert waveform.std() > 0.01 and (abs(waveform) == 1).mean() < 0.01


@pytest.mark.parametrize("name", CASES)
async def test_qwen3_tts_in_chunks_matches_reference(folder, load_tts, name):
    await check(folder, load_tts(folder / CASES[name][0]), name)


@pytest.mark.parametrize("model", ["presets", "design", "base"])
async def test_qwen3_tts_in_a_batch_matches_reference(folder, load_tts, model):
    tts = load_tts(folder / model)
    await asyncio.gather(*(check(folder, tts, name) for name, case in CASES.items() if case[0] == model))
    assert max(tts.scheduler.steps("talker")) > 1 and max(tts.scheduler.steps("vocoder")) > 1


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "layout" in case[2]])
async def test_qwen3_tts_with_text_that_drips_in_matches_reference(folder, load_tts, name):
    await check(folder, load_tts(folder / CASES[name][0]), name, dripped=True)


@pytest.mark.parametrize(
    ("part", "name"), [(".", "speaker_encoder.fc.bias"), ("speech_tokenizer", "decoder.pre_conv.conv.bias")]
)
async def test_a_damaged_qwen3_tts_reference_checkpoint_is_refused(folder, load_tts, tmp_path, part, name):
    damaged = Path(shutil.copytree(folder / "base", tmp_path / "base"))
    tensors = load_file(folder / "base" / part / "model.safetensors")
    for changed, cause in (
        ({key: value for key, value in tensors.items() if key != name}, f"lacks the tensor {name}"),
        (tensors | {name: tensors[name][1:].clone()}, f"{name} has shape"),
        (tensors | {"stray": tensors[name].clone()}, "unexpected tensors, such as stray"),
    ):
        save_file(changed, damaged / part / "model.safetensors")
        with pytest.raises(SetupError, match=cause):
            load_tts(damaged)
