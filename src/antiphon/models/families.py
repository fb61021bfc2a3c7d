"""The model families. A new one is a folder and an entry here; docs/models/README.md has the steps."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from antiphon.checkpoints.checkpoint import Checkpoint
from antiphon.checkpoints.hub import find_folder
from antiphon.models.registry import is_registered


@dataclass(frozen=True, kw_only=True)
class Family:
    """Where a family's code is, how its checkpoints are recognised, and what `antiphon models` says of it."""

    title: str
    # An omni package has `loading.Loader` and `random_weights.Loader`, which are `OmniLoader`s.
    # A speech package has `load_synthesiser(settings, placement, scheduler)`, which loads `settings.tts`.
    # A recogniser's has `load_recogniser`, which takes the same and loads `settings.asr`.
    kind: Literal["omni", "speech", "recogniser"]
    package: str
    model_types: tuple[str | None, ...]  # what `model_type` returns for its checkpoints
    checkpoints: tuple[str, ...]  # by their published names
    memory: str
    reference: str  # the implementation that it is compared with
    # On a GPU, the seconds of audio left at which a reply goes before another's first sound. It is less than
    # a first chunk, so that a reply that has just begun does not hold up the next caller's.
    margin: float = 0.04
    duplex: bool = False  # whether it can decide by itself when to speak
    phrases: bool = False  # whether it renders whole phrases, and has no talker that goes frame by frame
    respells: bool = False  # whether its text passes through `text.words`, with the `pronounce` setting
    real_weights: bool = False  # whether trained weights were ever heard; otherwise only random ones ran
    gpu: str | None = None  # the card that it has run on


FAMILIES = (
    Family(
        title="Piper",
        kind="speech",
        package="antiphon.models.piper",
        model_types=(None,),
        checkpoints=("en_US-ljspeech-medium",),
        memory="150 MB a voice, on the CPU",
        reference="piper-tts",
        phrases=True,
        respells=True,
        real_weights=True,
    ),
    Family(
        title="Kokoro",
        kind="speech",
        package="antiphon.models.kokoro",
        model_types=("style_text_to_speech_2",),
        checkpoints=("onnx-community/Kokoro-82M-v1.0-ONNX",),
        memory="about 300 MB",
        reference="its ONNX graph, and misaki 0.9.4",
        respells=True,
        real_weights=True,
        phrases=True,
        gpu="H200",
    ),
    Family(
        title="Qwen3-Omni",
        kind="omni",
        package="antiphon.models.qwen3_omni",
        model_types=("qwen3_omni_moe",),
        checkpoints=("Qwen/Qwen3-Omni-30B-A3B-Instruct",),
        memory="66 GiB of weights, for an 80 GB card; a 24 GB card with 4-bit experts",
        reference="transformers",
        gpu="H200",
    ),
    Family(
        title="Qwen2.5-Omni",
        kind="omni",
        package="antiphon.models.qwen2_5_omni",
        model_types=("qwen2_5_omni",),
        checkpoints=("Qwen/Qwen2.5-Omni-7B", "Qwen/Qwen2.5-Omni-3B"),
        memory="19 GiB of weights (7B) or about 9 GiB (3B), and 1.3 GiB more to see",
        reference="transformers",
        margin=0.15,  # a step of its vocoder can take 0.1 s
        gpu="H200",
    ),
    Family(
        title="MiniCPM-o 4.5",
        kind="omni",
        package="antiphon.models.minicpm_o",
        model_types=("minicpmo",),
        checkpoints=("openbmb/MiniCPM-o-4_5",),
        memory="17 GiB of weights, and 1 GiB more to see",
        reference="MiniCPM-o-Demo and minicpmo-utils 1.0.6",
        duplex=True,
        gpu="H200",
    ),
    Family(
        title="MiniCPM-o 2.6",
        kind="omni",
        package="antiphon.models.minicpm_o_2_6",
        model_types=("minicpmo 2.6",),
        checkpoints=("openbmb/MiniCPM-o-2_6",),
        memory="15 GiB of weights, and 1 GiB more to see",
        reference="a third party's copy of its makers' code",
        gpu="H200",
    ),
    Family(
        title="Ming-flash-omni 2.0",
        kind="omni",
        package="antiphon.models.ming",
        model_types=("bailingmm_moe_v2_lite",),
        checkpoints=("inclusionAI/Ming-flash-omni-2.0",),
        memory="57 GiB of weights with 4-bit experts, or 102 GiB with FP8",
        reference="recorded outputs of inclusionAI/Ming",
        gpu="H200",
    ),
    Family(
        title="Qwen3-TTS",
        kind="speech",
        package="antiphon.models.qwen3_tts",
        model_types=("qwen3_tts",),
        checkpoints=(
            "Qwen/Qwen3-TTS-12Hz-0.6B-Base",
            "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice",
            "Qwen/Qwen3-TTS-12Hz-1.7B-Base",
            "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice",
            "Qwen/Qwen3-TTS-12Hz-1.7B-VoiceDesign",
        ),
        memory="2 GiB of weights (0.6B) or 4 GiB (1.7B)",
        reference="qwen-tts 0.1.1",
        gpu="H200",
    ),
    Family(
        title="MOSS-TTS Local",
        kind="speech",
        package="antiphon.models.moss_tts",
        model_types=("moss_tts_local",),
        checkpoints=("OpenMOSS-Team/MOSS-TTS-Local-Transformer-v1.5",),
        memory="about 12 GiB of weights",
        reference="OpenMOSS/MOSS-TTS; its stereo codec only against vllm-omni's copy",
        respells=True,
        gpu="H200",
    ),
    Family(
        title="MOSS-TTS Nano",
        kind="speech",
        package="antiphon.models.moss_tts",
        model_types=("moss_tts_nano",),
        checkpoints=("OpenMOSS-Team/MOSS-TTS-Nano",),
        memory="0.5 GiB of weights",
        reference="OpenMOSS/MOSS-TTS-Nano's ONNX runtime; its prompt and stereo codec only against ports",
        respells=True,
        gpu="H200",
    ),
    Family(
        title="VoxCPM 1 and 1.5",
        kind="speech",
        package="antiphon.models.voxcpm",
        model_types=("voxcpm",),
        checkpoints=("openbmb/VoxCPM-0.5B", "openbmb/VoxCPM1.5"),
        memory="1.5 GiB of weights (1) or 1.8 GiB (1.5)",
        reference="voxcpm 2.0.3",
        respells=True,
        gpu="H200",
    ),
    Family(
        title="VoxCPM2",
        kind="speech",
        package="antiphon.models.voxcpm",
        model_types=("voxcpm2",),
        checkpoints=("openbmb/VoxCPM2",),
        memory="5 GiB of weights",
        reference="voxcpm 2.0.3",
        respells=True,
        gpu="H200",
    ),
    Family(
        title="OmniVoice",
        kind="speech",
        package="antiphon.models.omnivoice",
        model_types=("omnivoice",),
        checkpoints=("k2-fsa/OmniVoice",),
        memory="2 GiB of weights, which are for non-commercial use",
        reference="omnivoice 0.2.1",
        phrases=True,
        respells=True,
        gpu="H200",
    ),
    Family(
        title="Ming's talker",
        kind="speech",
        package="antiphon.models.ming",
        model_types=("bailingmm_moe_v2_lite", "BailingTalker2"),
        checkpoints=("inclusionAI/Ming-flash-omni-2.0",),
        memory="about 3 GiB of weights",
        reference="recorded outputs of inclusionAI/Ming",
        respells=True,
        gpu="H200",
    ),
    Family(
        title="Whisper",
        kind="recogniser",
        package="antiphon.models.whisper",
        model_types=("whisper",),
        checkpoints=("openai/whisper-base", "openai/whisper-small", "openai/whisper-large-v3-turbo"),
        memory="0.1 GiB of weights (base) to 0.8 GiB (turbo) in 8 bits; twice that on a GPU",
        reference="transformers",
        real_weights=True,
        gpu="H200",
    ),
    Family(
        title="Parakeet",
        kind="recogniser",
        package="antiphon.models.parakeet",
        model_types=("parakeet_tdt",),
        checkpoints=("nvidia/parakeet-tdt-0.6b-v3",),
        memory="0.7 GiB of weights in 8 bits; 1.2 GiB on a GPU",
        reference="transformers",
        real_weights=True,
        gpu="H200",
    ),
)


def find_family(model_type: str | None, kind: str) -> Family | None:
    return next((one for one in FAMILIES if one.kind == kind and model_type in one.model_types), None)


def is_speech_model(model: str) -> bool:
    """Whether it only speaks, as MODEL. An omni model's talker may be a speech family too."""
    named = model_type(model)
    return bool(named and find_family(named, "speech") and not find_family(named, "omni"))


def model_type(model: str) -> str | None:
    """None for what has no config.json that names a type, such as a Piper voice."""
    if is_registered(model):
        return None
    path = Path(model).expanduser()
    if not path.is_dir() and ("/" not in model or path.suffix in (".onnx", ".json")):
        return None
    return config_type(Checkpoint(model, find_folder(model, ["config.json"])).optional_json("config.json"))


def config_type(config: dict[str, Any]) -> str | None:
    """The type that a config.json names, with its version if that has a family of its own."""
    named = config.get("model_type", config.get("architecture"))  # VoxCPM writes the second
    if config.get("architectures") == ["BailingTalker2"]:  # the folder of Ming's talker has neither
        return "BailingTalker2"
    if find_family(versioned := f"{named} {config.get('version')}", "omni"):
        return versioned
    return None if named is None else str(named)
