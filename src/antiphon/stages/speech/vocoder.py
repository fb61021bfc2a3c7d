"""What every vocoder stage shares: the slots that hold streams' state, and the way audio is published."""

from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

from antiphon.engine.prompt import Samples
from antiphon.engine.reply import OUTPUT_RATE, AudioChunk
from antiphon.engine.stage import Job, R, Stage
from antiphon.engine.streams import Stream
from antiphon.engine.tickets import Ticket
from antiphon.kernels.placement import Placement
from antiphon.stages.speech.tempo import Tempo

# These models give no timing. Bytes of UTF-8 keep about this pace in English and Chinese alike.
_BYTES_PER_SECOND = 15


class VocoderJob(Job):
    """One utterance, from a talker's `frames` to `audio`. `text` is what the frames say."""

    def __init__(self, frames: Stream[Any], text: Stream[str], speed: float, ticket: Ticket) -> None:
        self.frames, self.text = frames, text
        self.audio: Stream[AudioChunk] = Stream()
        super().__init__(ticket, [frames], [self.audio])
        self.slot: int | None = None
        self._tempo = Tempo(speed)
        self._decoded = 0  # samples, at the model's own speed

    def emit(self, samples: Samples, *, last: bool) -> None:
        """Publish samples at the speed asked for, marked with an estimate of the characters spoken so far."""
        self._decoded += len(samples)
        ran_away = last and self.ticket.ran_away
        if len(samples := self._tempo.process(samples, last=last)) or ran_away:
            text = "".join(self.text.items).encode(errors="replace")
            spoken = text[: self._decoded * _BYTES_PER_SECOND // OUTPUT_RATE].decode(errors="ignore")
            self.audio.append(AudioChunk(samples, ((len(samples), len(spoken)),), ran_away))
        if last:
            self.finish()


V = TypeVar("V", bound=VocoderJob)


class Vocoder(Stage[V, R]):
    """A stage that turns frames into audio a chunk at a time. A subclass's `record` calls the job's `emit`.

    A model that keeps each stream's state in preallocated tensors has `slots`. It moves one from
    `_free_slots` to the job before its first chunk, and closing the job returns it.
    """

    name = "vocoder"

    def __init__(self, lane: str, slots: int = 0) -> None:
        self.lane, self.slots = lane, slots
        self._free_slots = list(range(slots))
        self._stream: torch.cuda.Stream | None = None

    @abstractmethod
    def warm_up(self) -> None:
        """Capture the CUDA graphs. Call it on the lane's thread, before any job."""

    def held(self) -> dict[str, int]:
        return {"vocoder_slots": self.slots - len(self._free_slots)} if self.slots else {}

    def close(self, job: V) -> None:
        if job.slot is not None:
            self._free_slots.append(job.slot)

    def _overlap(self, placement: Placement) -> None:
        """On a GPU, which a talker leaves half idle, take a lane and a CUDA stream apart from the talker's.

        Call it once the weights are loaded, and then do all the device's work `_on_own_stream`.
        """
        if placement.cuda:
            torch.cuda.synchronize(placement.device)
            self.lane, self._stream = f"{placement.lane} vocoder", torch.cuda.Stream(placement.device)

    def _on_own_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()
