"""Loads any omni model: checks that it fits its devices, builds it and warms it up."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from antiphon.checkpoints.checkpoint import Checkpoint
from antiphon.checkpoints.generation import advised_text_sampling
from antiphon.checkpoints.quantized import place_as_stored
from antiphon.checkpoints.weights import Weights, open_weights
from antiphon.config.models import RecipeSettings, StageName
from antiphon.engine.prompt import Sampling
from antiphon.engine.scheduler import Scheduler
from antiphon.errors import SetupError
from antiphon.kernels.decoder_config import DecoderConfig
from antiphon.kernels.kv_cache import bytes_per_token
from antiphon.kernels.linear import make_linear
from antiphon.kernels.placement import Placement, place_beside
from antiphon.layers.decoder import Decoder
from antiphon.layers.decoder_memory import weight_bytes
from antiphon.models.recognisers import load_recogniser
from antiphon.models.thinker_ranks import Rank, load_decoder, plan_ranks, rank_overhead
from antiphon.stages.omni import Omni
from antiphon.stages.roles import Recogniser
from antiphon.stages.thinker.model import LanguageModel
from antiphon.stages.thinker.rendering import Renderer

log = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 4 << 30  # an upper bound: only pages that have been used are resident
_WORKING_BYTES_WITHOUT_VOCODER = 1536 << 20  # an estimate, for the cards of a split thinker
_MOST_CONTEXTS = 64  # full ones; most calls use a fraction of theirs


@dataclass(frozen=True)
class Sizes:
    """What a family's config.json says of the memory that it needs."""

    thinker: DecoderConfig
    talker: DecoderConfig
    talker_context: int
    encoder_parameters: int  # they live on the thinker's device
    working_bytes: int  # all else on a GPU: the vocoder, graphs and activations
    vision_parameters: int = 0  # of an encoder that is left out, and this made 0, where it does not fit


def encoder_parameters(audio: dict[str, Any]) -> int:
    """Of an audio encoder whose config has Whisper's keys."""
    width = audio["d_model"]
    return audio["encoder_layers"] * width * (4 * width + 2 * audio["encoder_ffn_dim"])


class OmniLoader(ABC):
    """A family subclasses this as `Loader` in its `loading` module, with `measure` and `build`.

    Its `random_weights` module subclasses that in turn, to replace what no config.json describes.
    `models.loading` makes one of the two, and awaits `load`.
    """

    unused: tuple[str, ...] = ()  # parts of the names of tensors that are stored but not read
    keeps_states = False  # whether the talker reads the thinker's final state at each position
    # What the family gives up on a GPU that is otherwise too small, if it can. `low_memory` then tells
    # `measure` and `build` to do so, and the thinker's embeddings stay in host memory.
    low_memory_limits: str | None = None
    low_memory = False
    sizes: Sizes

    def __init__(
        self, settings: RecipeSettings, checkpoint: Checkpoint, placement: Placement, scheduler: Scheduler
    ) -> None:
        self.settings, self.checkpoint, self.scheduler = settings, checkpoint, scheduler
        self._placement = place_as_stored(placement, settings, checkpoint.config)

    @abstractmethod
    def measure(self, config: dict[str, Any]) -> Sizes:
        """Read and check config.json. No weights have been downloaded yet, so refuse here what cannot run."""

    @abstractmethod
    def build(self, weights: Weights, transcriber: Recogniser) -> Omni:
        """Make the stages, on the thinker's lane. `transcriber` writes down what callers say."""

    async def load(self) -> Omni:
        recipe = await self.scheduler.run_on(self._placement.lane, self.assemble)
        await recipe.warm_up()
        return recipe

    @torch.inference_mode()
    def assemble(self) -> Omni:
        with self.checkpoint.reading_config():
            if not self.checkpoint.config.get("enable_audio_output", True):
                raise SetupError(f"{self.checkpoint.name} has no talker: use an Instruct checkpoint")
            self.sizes = self.measure(self.checkpoint.config)
        self._fit()  # a model that cannot fit is refused before anything is downloaded
        placement = place_beside(self._placement, self.settings, "recognition")
        transcriber = load_recogniser(self.settings, placement, self.scheduler)
        self._pools = self._fit()
        with open_weights(self.checkpoint, self.place("thinker"), unused=self.unused) as weights:
            return self.build(weights, transcriber)

    def place(self, stage: StageName) -> Placement:
        """Never in 8 bits: what they would cost these models is unmeasured."""
        return replace(place_beside(self._placement, self.settings, stage), int8=False)

    def context(self, thinker: DecoderConfig) -> int:
        return min(self.settings.context_tokens, thinker.max_positions)

    def thinker_sampling(self) -> Sampling:
        """What applies unless the operator or a request says otherwise."""
        return advised_text_sampling(self.checkpoint)

    def language_model(
        self,
        weights: Weights,
        renderer: Renderer,
        stops: Collection[int],
        *,
        kind: type[LanguageModel] = LanguageModel,
        tied: bool = False,
        tap: int = 0,
        **options: Any,
    ) -> Any:
        """The thinker, from `model` and `lm_head` under `weights`. `options` go to `kind`."""
        shape = self.sizes.thinker
        pool, context = self._pools["thinker"], self.context(shape)
        decoder = load_decoder(
            shape,
            weights / "model",
            self.settings,
            self.scheduler,
            pool_tokens=pool,
            context=context,
            tap=tap,
        )
        embeddings = weights.tensor("model.embed_tokens.weight", shape.vocabulary, shape.width)
        if self.low_memory:
            embeddings = embeddings.cpu()
        tied = tied and not weights.has("lm_head.weight")
        head = embeddings if tied else weights.tensor("lm_head.weight", shape.vocabulary, shape.width)
        return kind(
            decoder,
            embeddings,
            make_linear(head, None, weights.placement),
            renderer,
            stops=stops,
            sampling=self.settings.sampling("thinker").over(self.thinker_sampling()),
            forced_tokens=self.checkpoint.forced_tokens,
            keeps_states=self.keeps_states,
            **options,
        )

    def talker_decoder(self, weights: Weights, step_rows: int = 0) -> Decoder:
        shape, pool, context = self.sizes.talker, self._pools["talker"], self.sizes.talker_context
        return Decoder(shape, weights / "model", pool_tokens=pool, context=context, step_rows=step_rows)

    def _fit(self) -> dict[str, int]:
        try:
            return self._size_pools()
        except SetupError:
            if self.sizes.vision_parameters:
                self.sizes = replace(self.sizes, vision_parameters=0)
                pools = self._fit()
                log.warning("memory is short, so %s takes no images or video", self.checkpoint.name)
                return pools
            if self.low_memory or not (self.low_memory_limits and self._placement.cuda):
                raise
        self.low_memory = True
        self.sizes = self.measure(self.checkpoint.config)
        pools = self._size_pools()
        log.warning("GPU memory is short, so %s %s", self.checkpoint.name, self.low_memory_limits)
        return pools

    def _size_pools(self) -> dict[str, int]:
        """How many tokens each decoder's KV cache may hold: a whole context at least, or a SetupError."""
        sizes, model, thinker = self.sizes, self.checkpoint.name, self.place("thinker")
        ranks = plan_ranks(sizes.thinker, thinker, self.settings)
        decoders = [*ranks, (sizes.talker, self.place("talker"))]
        # The talker's context is the longer. With low memory, only its own smaller cache must hold that.
        context = max(self.context(sizes.thinker), 0 if self.low_memory else sizes.talker_context)

        def fit(placement: Placement) -> int:
            here = [decoder for decoder in decoders if decoder[1].device == placement.device]
            weights = sum(weight_bytes(*decoder) for decoder in here)
            per_token = sum(bytes_per_token(*decoder) for decoder in here)
            if placement.device == thinker.device:
                on_host = self.low_memory * sizes.thinker.vocabulary * sizes.thinker.width
                weights += (
                    sizes.encoder_parameters + sizes.vision_parameters - on_host
                ) * thinker.dtype.itemsize
                per_token += self.keeps_states * sizes.thinker.width * thinker.dtype.itemsize
            if placement.cuda:
                working = self._working_bytes(ranks, placement.device)
                placement.require_memory(weights + working + context * per_token, model)
                spare = torch.cuda.mem_get_info(placement.device)[0] - weights - working
            elif weights > (total := placement.total_memory()):
                raise SetupError(
                    f"too little memory: without a GPU {model} needs {weights / 2**30:.1f} GiB, "
                    f"and this machine has {total / 2**30:.1f} GiB"
                )
            else:
                spare = _CPU_CACHE_BYTES
            return max(context, min(spare // per_token, _MOST_CONTEXTS * context))

        return {
            "thinker": min(fit(rank.placement) for rank in ranks),
            "talker": max(fit(self.place("talker")), sizes.talker_context),
        }

    def _working_bytes(self, ranks: list[Rank], device: torch.device) -> int:
        """Most of it is the vocoder's, and the cards of a split thinker are too full to each allow for it."""
        working = self.sizes.working_bytes
        if len(ranks) > 1 and device != self.place("vocoder").device:
            has_stage = device in (self.place("thinker").device, self.place("talker").device)
            working = min(working, _WORKING_BYTES_WITHOUT_VOCODER) if has_stage else 0
        return working + rank_overhead(ranks, device)
