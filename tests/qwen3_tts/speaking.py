"""Asks the synthesiser to speak, and looks at what passed between its stages."""

import asyncio

import soxr

from antiphon.engine.prompt import VoiceClip, Voicing
from antiphon.engine.reply import pace_by_audio
from antiphon.engine.streams import Stream
from tests.qwen3_omni.calling import GREEDY, spoken, unpaced
from tests.support.tiny_omni import babble


def clip(seconds, transcript="", rate=24_000, seed=0):
    return VoiceClip(soxr.resample(babble(seconds, seed), 16_000, rate), rate, transcript)


async def say(tts, text, *, dripped=False, sampling=GREEDY, max_frames=8, **voicing):
    """With `dripped`, the text comes three characters at a time, as from a thinker."""
    stream, ticket = Stream() if dripped else Stream.of(text), unpaced()
    audio = tts.speak(stream, Voicing(sampling=sampling, max_frames=max_frames, **voicing), ticket)
    pace_by_audio(ticket, audio)
    for start in range(0, len(text), 3) if dripped else ():
        stream.append(text[start : start + 3])
        await asyncio.sleep(0.01)
    stream.end()
    return await spoken(tts, ticket, audio)
