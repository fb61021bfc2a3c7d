"""Audio on its way into and out of a request. Nothing here opens a URL or a path."""

import base64
import io
from collections.abc import Iterator
from contextlib import aclosing, contextmanager

import numpy as np

from antiphon.codecs.containers import AudioWriter, Container
from antiphon.codecs.files import decode_blocks
from antiphon.codecs.resample import Resampler
from antiphon.engine.prompt import CLIP_SECONDS, Samples, VoiceClip
from antiphon.engine.reply import OUTPUT_RATE
from antiphon.errors import RequestError
from antiphon.offline.runtime import CodecExecutor


def from_base64(text: str, param: str) -> bytes:
    """Wrapped in lines or not, with either alphabet, with or without padding."""
    letters = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), altchars="-_", validate=True)
    except ValueError:
        raise RequestError(f"Invalid '{param}': it is not valid base64.", param=param) from None


def from_data_url(url: str, param: str, example: str = "audio/wav") -> bytes:
    head, _, data = url.rpartition(",")  # a browser's media type may list codecs, with commas
    if not (head[:5].lower() == "data:" and head[-7:].lower() == ";base64"):
        raise RequestError(
            f"Invalid '{param}': send the file as a base64 data URL, such as 'data:{example};base64,...'. "
            "This server fetches no URL and reads no path.",
            param=param,
        )
    return from_base64(data, param)


@contextmanager
def reading(param: str) -> Iterator[None]:
    """Say which field held the audio that could not be read."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"Cannot read '{param}': {error}.", "invalid_audio", param) from None


async def read_clip(
    codecs: CodecExecutor, data: bytes, rate: int, max_seconds: float, param: str, name: str = ""
) -> Samples:
    with reading(param):
        decoded = decode_blocks(io.BytesIO(data), rate, max_seconds, name)
        async with aclosing(codecs.iterate(decoded)) as blocks:
            return np.concatenate([block async for block in blocks])


async def read_voice_clip(codecs: CodecExecutor, data: bytes, param: str, name: str = "") -> VoiceClip:
    samples = await read_clip(codecs, data, OUTPUT_RATE, CLIP_SECONDS[1], param, name)
    try:
        return VoiceClip(samples, OUTPUT_RATE)
    except RequestError as error:
        raise RequestError(f"Invalid '{param}'. {error}", "invalid_audio", param) from None


class ResponseEncoder:
    """Resamples and encodes a response's audio off the event loop. `write` each chunk, then `finish`."""

    def __init__(
        self, codecs: CodecExecutor, container: Container, rate: int = OUTPUT_RATE, *, streamed: bool
    ) -> None:
        self._codecs, self._streamed = codecs, streamed
        self._resampler = Resampler(OUTPUT_RATE, rate)
        self._writer = AudioWriter(container, rate, streamed=streamed)
        self._trivial = container in ("pcm", "wav") and rate == OUTPUT_RATE

    async def write(self, samples: Samples) -> bytes:
        if self._trivial:  # quicker than waking a thread
            return self._writer.write(samples)
        return await self._codecs.run(lambda: self._writer.write(self._resampler.process(samples)))

    async def finish(self) -> bytes:
        if self._trivial and self._streamed:
            return self._writer.finish()
        return await self._codecs.run(
            lambda: self._writer.write(self._resampler.flush()) + self._writer.finish()
        )
