"""The talker of models that speak a phrase at a time in patches of continuous latents, drawn by a flow."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from antiphon.checkpoints.tokenizer import Tokenizer
from antiphon.engine.prompt import Voicing
from antiphon.engine.streams import Stream
from antiphon.engine.tickets import Ticket
from antiphon.kernels.graphs import Graphed, to_host
from antiphon.kernels.kv_cache import Pool
from antiphon.kernels.placement import Placement
from antiphon.stages.decoder.batch import DecoderJob
from antiphon.stages.decoder.sequence import CachedSequence
from antiphon.stages.decoder.stage import DecoderStage
from antiphon.stages.speech.codec_vocoder import Latent
from antiphon.stages.speech.runaway import report_runaway

BATCH_SIZES = (1, 2, 4, 8, 16, 32)

V = TypeVar("V")


@dataclass(frozen=True, eq=False)
class Patch:
    latent: Tensor  # [steps, numbers] in float32
    vector: Tensor  # as the language model reads it


class Drawn(NamedTuple):
    patch: Patch
    frame: Latent  # the patch, on the host
    last: bool  # the model would stop after it


def draw_patches(graph: Graphed[tuple[Tensor, Tensor, Tensor]], *inputs: Tensor) -> list[Drawn]:
    """`graph` makes a latent, its vector and whether to stop, for each row of the inputs."""
    count = len(inputs[0])
    results = graph.padded(BATCH_SIZES, *inputs)
    latents, vectors, last = (result[:count].clone() for result in results)
    frames = map(tuple, to_host(latents).flatten(1).tolist())
    return list(map(Drawn, map(Patch, latents, vectors), frames, last.tolist()))


class PatchJob(DecoderJob, Generic[V]):
    """Speaks `phrases` into `frames`, each from a prompt of its own. Between phrases it has no rows."""

    def __init__(
        self,
        phrases: Stream[str],
        voice: Stream[V],
        voicing: Voicing,
        sequence: CachedSequence,
        ticket: Ticket,
    ) -> None:
        self.phrases = phrases
        self.voice = voice
        self.voicing = voicing
        self.frames: Stream[Latent] = Stream()
        super().__init__(ticket, sequence, [phrases, voice], [self.frames])
        self.begun = 0  # phrases
        self.text = ""  # of the current phrase, as are the next two
        self.patches: list[Patch] = []
        self.limit = 0
        self._random = voicing.sampling.generator()

    @property
    def has_phrase(self) -> bool:
        return bool(self.rows) or self.begun < len(self.phrases.items)

    def noise(self, shape: tuple[int, int]) -> NDArray[np.float32]:
        return self._random.standard_normal(shape, np.float32)

    def end_phrase(self) -> None:
        self.patches, self.rows = [], []
        self.sequence.rewind(0)


P = TypeVar("P", bound=PatchJob[Any])


class PatchTalker(DecoderStage[P, Drawn]):
    """A row is a text token or a patch. A family gives `begin_phrase`, `forward` and `sample`.

    With `forced_patches`, the model's stop head is ignored and all speech has that length.
    """

    name = "talker"
    max_batch = BATCH_SIZES[-1]
    fewest_patches: int  # in a phrase

    def __init__(
        self, pool: Pool, placement: Placement, tokenizer: Tokenizer, forced_patches: int | None
    ) -> None:
        super().__init__(pool, placement)
        self.tokenizer = tokenizer
        self._forced_patches = forced_patches

    @abstractmethod
    def begin_phrase(self, job: P) -> None:
        """Set the job's `rows` and `limit` for its `text`, which follows `begun` other phrases."""

    def ready(self, job: P) -> bool:
        return job.voice.ended and (job.has_phrase or job.phrases.ended)

    def prepare(self, job: P) -> None:
        if not job.rows and job.has_phrase:
            job.text = job.phrases.items[job.begun]
            self.begin_phrase(job)
            job.begun += 1

    def record(self, job: P, drawn: Drawn | None) -> None:
        if drawn:
            job.frames.append(drawn.frame)
            job.patches.append(drawn.patch)
            ended = drawn.last and len(job.patches) >= self.fewest_patches
            if (ended or len(job.patches) == job.limit) and not self._forced_patches:
                if not ended:
                    tokens = self.tokenizer.encode(self.tokenizer.escape(job.text))
                    report_runaway(job.ticket, job.limit, len(tokens))
                job.end_phrase()
            else:
                job.rows.append(drawn.patch)
        all_said = job.phrases.ended and not job.has_phrase
        if all_said or len(job.frames.items) in (job.voicing.max_frames, self._forced_patches):
            job.finish()
