"""The stage that decodes phrases in chunks, with enough context to equal decoding each whole."""

from collections.abc import Sequence

import numpy as np
import torch

from antiphon.engine.prompt import Samples
from antiphon.engine.reply import OUTPUT_RATE
from antiphon.engine.streams import Stream
from antiphon.engine.tickets import Ticket
from antiphon.kernels.graphs import Graphed, to_host
from antiphon.kernels.placement import Placement
from antiphon.models.omnivoice.clip_encoder import SILENCE
from antiphon.models.omnivoice.codec import CodecDecoder
from antiphon.models.omnivoice.unmasking import Codes
from antiphon.stages.speech.vocoder import Vocoder, VocoderJob

CHUNK = 32  # frames
GAP = OUTPUT_RATE // 10  # samples of silence between phrases
FADE = OUTPUT_RATE // 200  # at a phrase's ends, against clicks

_ONSET = OUTPUT_RATE // 50  # kept before the first sound, so that a soft consonant survives
_BATCH_SIZES = (1, 2, 4, 8)


class PhraseAudioJob(VocoderJob):
    """Each item of its `frames` is a whole phrase's codes."""

    def __init__(self, codes: Stream[Codes], text: Stream[str], speed: float, ticket: Ticket) -> None:
        super().__init__(codes, text, speed, ticket)
        self.phrase = 0
        self.done = 0  # frames of that phrase

    @property
    def codes(self) -> Codes | None:
        return self.frames.items[self.phrase] if self.phrase < len(self.frames.items) else None


class WindowVocoder(Vocoder[PhraseAudioJob, Samples]):
    """Windows have one size, so any chunks share a batch. On a CPU that would only lengthen the step."""

    def __init__(self, decoder: CodecDecoder, codebooks: int, placement: Placement) -> None:
        super().__init__(placement.lane)
        self._overlap(placement)
        self.max_batch = _BATCH_SIZES[-1] if placement.cuda else 1
        self._decoder, self._graph = decoder, Graphed(decoder, placement.device)
        self._window = CHUNK + 2 * decoder.reach, codebooks

    @torch.inference_mode()
    def warm_up(self) -> None:
        for rows in reversed(_BATCH_SIZES) if self._graph.captures else ():
            with self._on_own_stream():
                self._graph(*self._blank(rows))

    def ready(self, job: PhraseAudioJob) -> bool:
        return job.codes is not None or job.frames.ended

    @torch.inference_mode()
    def step(self, jobs: list[PhraseAudioJob]) -> Sequence[Samples]:
        sounds = dict.fromkeys(jobs, np.zeros(0, np.float32))
        if speaking := [(job, codes) for job in jobs if (codes := job.codes) is not None]:
            chunks = self._decode([(codes, job.done) for job, codes in speaking])
            for (job, codes), chunk in zip(speaking, chunks, strict=True):
                sounds[job] = _joined(job, chunk, ends=job.done + CHUNK >= len(codes))
                job.done += CHUNK
                if job.done >= len(codes):
                    job.phrase, job.done = job.phrase + 1, 0
        return list(sounds.values())

    def record(self, job: PhraseAudioJob, samples: Samples) -> None:
        job.emit(samples, last=job.frames.ended and job.codes is None)

    def _decode(self, chunks: list[tuple[Codes, int]]) -> list[Samples]:
        """Each is a phrase, and the frame at which its chunk starts."""
        reach, frame, spans = self._decoder.reach, self._decoder.samples_per_frame, []
        windows, lengths = self._blank(self._graph.size_for(len(chunks), _BATCH_SIZES))
        for row, (codes, start) in enumerate(chunks):
            first, stop = max(0, start - reach), min(start + CHUNK, len(codes))
            window = torch.from_numpy(codes[first : stop + reach])
            windows[row, : len(window)], lengths[row] = window, len(window)
            spans.append(slice((start - first) * frame, (stop - first) * frame))
        with self._on_own_stream():
            waves = to_host(self._graph(windows, lengths)).numpy()
        return [wave[span].clip(-1, 1) for wave, span in zip(waves, spans, strict=False)]

    def _blank(self, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.zeros(rows, *self._window, dtype=torch.long), torch.zeros(rows, dtype=torch.long)


def _joined(job: PhraseAudioJob, chunk: Samples, *, ends: bool) -> Samples:
    """Fade a phrase's ends, part it from the one before, and drop the silence that would delay the first."""
    ramp = np.linspace(0, 1, FADE, dtype=np.float32)
    if ends:
        chunk[-FADE:] *= ramp[::-1]
    if job.done:
        return chunk
    if not job.phrase:
        chunk = chunk[max(0, int(np.argmax(np.abs(chunk) > SILENCE)) - _ONSET) :]
    chunk[:FADE] *= ramp
    return np.pad(chunk, (GAP if job.phrase else 0, 0))
