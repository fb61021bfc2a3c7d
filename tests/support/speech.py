"""Speech for tests: recordings when they lie beside the checkout, and a Piper voice otherwise."""

import csv
import io
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import soundfile
import soxr

RECORDINGS = Path(__file__).resolve().parents[3] / "shared" / "speech"

_CHATTER = "We waited for an hour in the rain before anybody came to open the gate for us, as usual."
_STAND_INS = {
    "read-weather": "the weather was cold and the road to the village was long",
    "read-book": "she put the book on the table and walked out into the garden",
    "phone-number": "please check the number and dial again",
    "prompt-hello": "hello",
    "digit-seven": "seven",
}


@dataclass(frozen=True)
class Clip:
    name: str
    text: str
    samples: np.ndarray


@cache
def _voice():
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice

    model = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", model + end) for end in ("", ".json")))


@cache
def say(text, rate=16_000):
    """The text in stock Piper's voice, without random variation, as float32 samples."""
    from piper import SynthesisConfig

    chunks = list(_voice().synthesize(text, SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0, volume=0.5)))
    return soxr.resample(np.concatenate([c.audio_float_array for c in chunks]), chunks[0].sample_rate, rate)


def another_voice(text, speed):
    return soxr.resample(say(text), 16_000 * speed, 16_000)


def crowd(seconds, level, talkers=12):
    voices = [np.roll(another_voice(_CHATTER, 0.6 + 0.75 * n / talkers), n * 7001) for n in range(talkers)]
    sound = sum(np.resize(voice, seconds * 16_000) for voice in voices)
    return (sound * level / sound.std()).astype(np.float32)


def silence(seconds, rate=16_000):
    return np.zeros(round(seconds * rate), np.float32)


def say_in(language, text):
    """In espeak-ng's voice."""
    made = subprocess.check_output(["espeak-ng", "-v", language, "-s", "140", "--stdout", text])
    return soxr.resample(*soundfile.read(io.BytesIO(made), dtype="float32"), 16_000)


def turn(samples):
    """With the silence around it that a detected turn has."""
    return np.concatenate([silence(0.3), samples, silence(0.1)], dtype=np.float32)


def noises():
    """Faint and loud hiss, brown noise, three keys, one key and a hum."""

    def tones(seconds, *pitches):
        time = np.arange(int(seconds * 16_000)) / 16_000
        return sum(0.2 * np.sin(2 * np.pi * pitch * time) for pitch in pitches)

    hiss = np.random.default_rng(0).normal(0, 1, 6 * 16_000)
    brown = np.fft.irfft(np.fft.rfft(hiss) / np.arange(len(hiss) // 2 + 1).clip(80))
    keys = np.concatenate([turn(tones(0.12, low, 1336)) for low in (697, 770, 852)])
    hiss = hiss[:32_000]
    return 0.001 * hiss, 0.2 * hiss, 0.1 * brown / brown.std(), keys, tones(0.2, 697, 1209), tones(2, 120)


@cache
def clips(prefix="", rate=16_000):
    """The clips whose names start with `prefix`: read, phone, prompt or digit."""
    if not RECORDINGS.is_dir():
        return [
            Clip(name, text, say(text, rate)) for name, text in _STAND_INS.items() if name.startswith(prefix)
        ]
    found = []
    with (RECORDINGS / "transcripts.tsv").open() as table:
        for row in csv.DictReader(table, delimiter="\t"):
            if row["file"].startswith(prefix):
                samples, source_rate = soundfile.read(RECORDINGS / row["file"], dtype="float32")
                found.append(
                    Clip(Path(row["file"]).stem, row["text"], soxr.resample(samples, source_rate, rate))
                )
    return found
