"""The stage that turns codes into audio, a second at a time, in the voice of a clip."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from antiphon.engine.prompt import Samples
from antiphon.engine.streams import Stream
from antiphon.engine.tickets import Priority, Ticket
from antiphon.kernels.graphs import Graphed, to_host
from antiphon.models.minicpm_o.token2wav.flow import FlowDecoder
from antiphon.models.minicpm_o.token2wav.flow_cache import (
    CHUNK,
    FRAMES_PER_CODE,
    LONGEST_CHUNK,
    LOOK_AHEAD,
    CacheMap,
    lay_out,
)
from antiphon.models.minicpm_o.token2wav.hift import FRAME, HiFT
from antiphon.models.minicpm_o.token2wav.voice_prompt import VoicePrompt
from antiphon.stages.speech.vocoder import Vocoder, VocoderJob

_PRIMED_VOICES = 3
OWN_SLOTS = _PRIMED_VOICES + 1  # with one for the rows that pad a batch

_BATCH_SIZES = (1, 2, 4, 8, 16)
_SILENCE = 4218  # a code
_OVERLAP = 8  # frames that are held back, and made again with the next chunk
_HELD = _OVERLAP * FRAME
_MOST_FRAMES = LONGEST_CHUNK * FRAMES_PER_CODE + _OVERLAP
_FADE_IN, _FADE_OUT = np.hamming(2 * _HELD).astype(np.float32).reshape(2, -1)


class Token2WavJob(VocoderJob):
    """Its frames are single codes."""

    def __init__(
        self, codes: Stream[int], voice: Stream[VoicePrompt], text: Stream[str], speed: float, ticket: Ticket
    ) -> None:
        super().__init__(codes, text, speed, ticket)
        self.voice, self.inputs = voice, [codes, voice]
        self.cache_map = CacheMap(0)
        self.done = 0  # codes, the opening silence included
        self.last = False
        self.mels: Tensor | None = None  # these three are the overlap
        self.source: Tensor | None = None
        self.samples: Samples | None = None

    @property
    def chunk(self) -> int:
        """How many codes the next chunk has, unless it is the last. Never more than CHUNK."""
        return CHUNK


class Token2Wav(Vocoder[Token2WavJob, Samples]):
    """A job's first step copies its voice's primed cache to a slot. Each later one decodes a chunk."""

    max_batch = _BATCH_SIZES[-1]

    def __init__(self, flow: FlowDecoder, hift: HiFT, streams: int) -> None:
        """`flow` has a slot for each stream, and OWN_SLOTS more."""
        super().__init__(flow.placement.lane, streams)
        self._flow, self._device = flow, flow.placement.device
        self._flow_graph, self._hift_graph = Graphed(flow, self._device), Graphed(hift, self._device)
        self._scratch = streams + _PRIMED_VOICES
        self._primed: dict[VoicePrompt, tuple[int, CacheMap]] = {}  # least recently used first
        self._silence = [_SILENCE % flow.vocabulary] * LOOK_AHEAD

    @torch.inference_mode()
    def warm_up(self) -> None:
        if not self._flow_graph.captures:
            return
        self._flow.slots.clear(self._scratch)
        for rows in reversed(_BATCH_SIZES):
            self._flow_graph(
                *self._blank(rows), *lay_out([CacheMap(0)] * rows, [CHUNK] * rows, LONGEST_CHUNK, fixed=True)
            )
            self._hift_graph(*self._blank_mels(rows, _MOST_FRAMES))

    def ready(self, job: Token2WavJob) -> bool:
        if job.slot is None:
            kept_for_callers = self.slots // 4 if job.ticket.priority is Priority.OFFLINE else 0
            return bool(job.voice.items) and len(self._free_slots) > kept_for_callers
        return job.frames.ended or len(job.frames.items) >= job.done + job.chunk

    def gather(self, jobs: list[Token2WavJob]) -> list[Token2WavJob]:
        if jobs[0].slot is None:
            return jobs[:1]
        return [job for job in jobs if job.slot is not None][: self.max_batch]

    @torch.inference_mode()
    def step(self, jobs: list[Token2WavJob]) -> Sequence[Samples]:
        made: dict[Token2WavJob, Samples] = {}
        if jobs[0].slot is None:
            self._begin(jobs[0])
        elif chunks := {job: chunk for job in jobs if (chunk := self._next_chunk(job))}:
            made = self._waveforms(self._spectrograms(chunks))
        return [made.get(job, np.zeros(0, np.float32)) for job in jobs]

    def record(self, job: Token2WavJob, samples: Samples) -> None:
        job.emit(samples, last=job.last)

    def _begin(self, job: Token2WavJob) -> None:
        (voice,) = job.voice.items
        primed = self._primed.pop(voice) if voice in self._primed else self._prime(voice)
        slot, job.cache_map = self._primed[voice] = primed
        job.slot = self._free_slots.pop()
        self._flow.slots.copy(slot, job.slot)

    def _prime(self, voice: VoicePrompt) -> tuple[int, CacheMap]:
        """A clip has any length, which no graph would fit."""
        if len(self._primed) == _PRIMED_VOICES:
            del self._primed[next(iter(self._primed))]
        slot = min(set(range(self.slots, self._scratch)) - {slot for slot, _ in self._primed.values()})
        self._flow.slots.clear(slot)
        cache_map, count = CacheMap(len(voice.mels)), len(voice.codes)
        codes = torch.tensor([voice.codes + self._silence])
        cells = lay_out([cache_map], [count], count, fixed=False)
        inputs = codes, voice.speaker[None], torch.tensor([slot]), *cells, voice.mels[None]
        self._flow(*(tensor.to(self._device) for tensor in inputs))
        return slot, cache_map.after(count)

    def _next_chunk(self, job: Token2WavJob) -> list[int]:
        count = job.chunk
        codes = (
            (self._silence + job.frames.items)[job.done :][: count + LOOK_AHEAD] if job.frames.items else []
        )
        job.last = len(codes) < count + LOOK_AHEAD
        job.done += count
        return codes

    def _spectrograms(self, chunks: dict[Token2WavJob, list[int]]) -> dict[Token2WavJob, Tensor]:
        """Each begins with the job's overlap."""
        fixed = self._flow_graph.captures
        spare = self._flow_graph.size_for(len(chunks), _BATCH_SIZES) - len(chunks)
        codes, speakers, slots = self._blank(len(chunks) + spare)
        for row, (job, chunk) in enumerate(chunks.items()):
            assert job.slot is not None
            codes[row, : len(chunk)] = torch.tensor(chunk)
            speakers[row], slots[row] = job.voice.items[0].speaker, job.slot
        counts = [len(chunk) if job.last else len(chunk) - LOOK_AHEAD for job, chunk in chunks.items()]
        cache_maps = [job.cache_map for job in chunks] + [CacheMap(0)] * spare
        cells = lay_out(cache_maps, counts + [CHUNK] * spare, LONGEST_CHUNK, fixed=fixed)
        batch, mels = self._flow_graph(codes, speakers, slots, *cells), {}
        for job, count, made in zip(chunks, counts, batch, strict=False):
            job.cache_map = job.cache_map.after(count)
            overlap = [] if job.mels is None else [job.mels]
            mels[job] = torch.cat([*overlap, made[: count * FRAMES_PER_CODE]])
            job.mels = mels[job][-_OVERLAP:]
        return mels

    def _waveforms(self, mels: dict[Token2WavJob, Tensor]) -> dict[Token2WavJob, Samples]:
        """Chunks are padded to one length, since a GPU's convolutions stall on each new one."""
        graph = self._hift_graph
        width = graph.size_for(max(map(len, mels.values())), [_MOST_FRAMES])
        batch, frames, leads, led = self._blank_mels(graph.size_for(len(mels), _BATCH_SIZES), width)
        for row, (job, own) in enumerate(mels.items()):
            batch[row, : len(own)], frames[row] = own, len(own)
            if job.source is not None:
                leads[row], led[row] = job.source, True
        waves, sources = graph(batch, frames, leads, led)
        made = {}
        for job, wave, source in zip(mels, to_host(waves).numpy(), sources, strict=False):
            length = len(mels[job]) * FRAME
            wave, source = wave[:length], source[:length]
            if job.samples is not None:
                wave[:_HELD] = wave[:_HELD] * _FADE_IN + job.samples * _FADE_OUT
            job.source, job.samples = source[-_HELD:].clone(), wave[-_HELD:]
            made[job] = wave if job.last else wave[:-_HELD]
        return made

    def _blank(self, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        codes = torch.full((rows, LONGEST_CHUNK + LOOK_AHEAD), -1)
        return codes, torch.zeros(rows, self._flow.speaker_size), torch.full((rows,), self._scratch)

    def _blank_mels(self, rows: int, frames: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        mels = torch.zeros(rows, frames, self._flow.bins, device=self._device)
        leads = mels.new_zeros(rows, _HELD)
        return mels, torch.full((rows,), frames), leads, torch.zeros(rows, dtype=torch.bool)
