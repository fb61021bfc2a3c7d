"""Builds Qwen3-Omni's parts from the published checkpoint layout."""

from dataclasses import replace
from functools import partial
from typing import Any

from antiphon.checkpoints.chat_template import ChatTemplate
from antiphon.checkpoints.generation import advised_sampling
from antiphon.checkpoints.tokenizer import load_tokenizer
from antiphon.checkpoints.weights import Weights
from antiphon.engine.prompt import Sampling
from antiphon.errors import SetupError
from antiphon.kernels.decoder_config import DecoderConfig
from antiphon.layers.causal import fuses
from antiphon.layers.predictor import BATCH_SIZES, Predictor
from antiphon.layers.projection import Projection
from antiphon.models.omni_loader import OmniLoader, Sizes, encoder_parameters
from antiphon.models.qwen3_omni.code2wav import Code2Wav
from antiphon.models.qwen3_omni.encoder import AudioEncoder, GraphedEncoderStage
from antiphon.models.qwen3_omni.synthesiser import Qwen3OmniSynthesiser
from antiphon.models.qwen3_omni.talker_prompt import OPENING_ROWS, TalkerPrompts
from antiphon.models.qwen3_omni.vision import AUDIO_FRAME, IMAGE_FRAME, Qwen3OmniVision, VisionEncoder
from antiphon.stages.encoder import EncoderStage, EncodingRecogniser
from antiphon.stages.omni import Omni
from antiphon.stages.roles import Recogniser
from antiphon.stages.speech.codec_vocoder import LONG_CHUNK, CodecVocoder
from antiphon.stages.speech.talker import PASSAGE_FRAMES, PROMPT_ROWS, Talker, TextMarkers
from antiphon.stages.speech.text import ends_sentence
from antiphon.stages.thinker.local import LocalThinker
from antiphon.stages.thinker.model import LanguageModel
from antiphon.stages.thinker.rendering import Renderer

_NUMBERED_TOKENS = {"im_start": "<|im_start|>", "im_end": "<|im_end|>", "user": "user"}  # in config.json
_TALKER_SAMPLING = Sampling(temperature=0.9, top_k=50, top_p=1.0, repetition_penalty=1.05)
_FRAMES_PER_SECOND = 12.5
_WORKING_BYTES = 6 << 30  # on a GPU: the predictor, the vocoder and its slots, graphs and activations
_LOW_MEMORY_WORKING_BYTES = 2900 << 20
_LOW_MEMORY_SLOTS = 32
_GPU_TALKER_BATCH = 128
_USUAL_CHUNKS, _CROWD_CHUNKS = 16, 32  # in a step of the vocoder


class Loader(OmniLoader):
    unused = ("thinker.visual.",)
    audio_encoder = AudioEncoder
    low_memory_limits = f"takes no images, and speaks at most {_LOW_MEMORY_SLOTS} replies at once"

    def measure(self, config: dict[str, Any]) -> Sizes:
        thinker, talker = (
            DecoderConfig.from_json(config[part]["text_config"], "qwen3_moe")
            for part in ("thinker_config", "talker_config")
        )
        own, vocoder = config["talker_config"], config["code2wav_config"]
        predictor, audio = own["code_predictor_config"], config["thinker_config"]["audio_config"]
        self.checkpoint.require(
            {
                "output_dim to equal the thinker's hidden_size": audio["output_dim"] == thinker.width,
                "one hidden_size for the talker and its predictor": predictor["hidden_size"] == talker.width,
                "num_quantizers to equal num_code_groups": vocoder["num_quantizers"]
                == own["num_code_groups"],
                "codebook_size to cover the predictor's vocab_size": vocoder["codebook_size"]
                >= predictor["vocab_size"],
                "accept_hidden_layer below the thinker's depth": self.tapped_layer(thinker) < thinker.layers,
            }
        )
        parameters = encoder_parameters(audio) + _vision_parameters(
            None if self.low_memory else _vision_config(config)
        )
        talker_context = self.context(thinker) + OPENING_ROWS + PASSAGE_FRAMES
        working = _LOW_MEMORY_WORKING_BYTES if self.low_memory else _WORKING_BYTES
        return Sizes(thinker, talker, talker_context, parameters, working)

    def tapped_layer(self, thinker: DecoderConfig) -> int:
        """The thinker's layer whose states the talker reads."""
        return self.checkpoint.config["talker_config"]["accept_hidden_layer"]

    def build(self, weights: Weights, transcriber: Recogniser) -> Omni:
        checkpoint, shape, scheduler = self.checkpoint, self.sizes.thinker, self.scheduler
        config = checkpoint.fit_ids(checkpoint.config, shape.vocabulary)
        config["talker_config"] = checkpoint.fit_ids(config["talker_config"], self.sizes.talker.vocabulary)
        fixed = {spelling: config[f"{name}_token_id"] for name, spelling in _NUMBERED_TOKENS.items()}
        tokenizer = load_tokenizer(checkpoint, shape.vocabulary, (*AUDIO_FRAME, *IMAGE_FRAME), fixed)
        sizes = None if self.low_memory else _vision_config(config)
        vision = VisionEncoder(weights / "thinker.visual", sizes) if sizes else None
        recogniser = EncodingRecogniser(self._encoder_stage(weights), transcriber, scheduler)
        # Unless asked to think, leave the template's switch unset: the model was tuned without a thought.
        template = ChatTemplate(checkpoint, self.settings.thinking or None)
        model = self.language_model(
            weights / "thinker",
            Renderer(tokenizer, template, AUDIO_FRAME),
            {config["im_end_token_id"]},
            tap=self.tapped_layer(shape),
            image_levels=vision.levels if vision else 0,
        )
        synthesiser = self._synthesiser(weights, config, model)
        recipe = Omni(checkpoint.name, scheduler, recogniser, LocalThinker(model, scheduler), synthesiser)
        if vision:
            placement, context = weights.placement, self.context(shape)
            recipe.add_vision(Qwen3OmniVision(vision, placement, context, recogniser, scheduler))
        return recipe

    def _encoder_stage(self, weights: Weights) -> EncoderStage:
        config = self.checkpoint.config["thinker_config"]["audio_config"]
        encoder = self.audio_encoder(weights / "thinker.audio_tower", config)
        seconds = self.settings.audio_block_seconds
        if seconds is not None and not 1 <= seconds <= encoder.block_pieces:
            raise SetupError(f"audio blocks can be 1 to {encoder.block_pieces} seconds long, not {seconds}")
        stage = GraphedEncoderStage if weights.placement.cuda else EncoderStage
        return stage(encoder, weights.placement, seconds or encoder.block_pieces)

    def _synthesiser(
        self, weights: Weights, config: dict[str, Any], thinker: LanguageModel
    ) -> Qwen3OmniSynthesiser:
        own = weights.on(self.place("talker")) / "talker"
        shape, tokenizer = self.sizes.talker, thinker.tokenizer
        project_text, project_states = (
            Projection(own / f"{kind}_projection", self.sizes.thinker.width, shape.mlp_width, shape.width)
            for kind in ("text", "hidden")
        )
        batch = _GPU_TALKER_BATCH if own.placement.cuda and not self.low_memory else BATCH_SIZES[-1]
        talker = Talker(
            self.talker_decoder(own, batch + PROMPT_ROWS),
            Predictor(own, config["talker_config"], shape.vocabulary, shape.width, batch),
            project_text.table(thinker.embeddings),
            TextMarkers(
                config["tts_eos_token_id"], config["tts_pad_token_id"], partial(ends_sentence, tokenizer)
            ),
            self.checkpoint.forced_frames(_FRAMES_PER_SECOND),
        )
        placement = self.place("vocoder")
        if self.low_memory:
            placement = replace(placement, slots=_LOW_MEMORY_SLOTS)
        codec = weights.on(placement) / "code2wav"
        chunks = _CROWD_CHUNKS if fuses(placement) and not self.low_memory else _USUAL_CHUNKS
        vocoder = CodecVocoder(
            Code2Wav(codec, config["code2wav_config"]),
            placement,
            max_batch=chunks,
            step_frames=chunks * LONG_CHUNK,
        )
        advised = advised_sampling(self.checkpoint, _TALKER_SAMPLING, "talker_")
        sampling = self.settings.sampling("talker").over(advised)
        prompts = TalkerPrompts(config, tokenizer, project_states)
        return Qwen3OmniSynthesiser(talker, vocoder, self.scheduler, prompts, tokenizer, sampling)


def _vision_config(config: dict[str, Any]) -> dict[str, Any] | None:
    """None if the vision encoder does not suit the thinker, as when only the rest has been shrunk."""
    thinker = config["thinker_config"]
    vision = thinker.get("vision_config") or {}
    if vision.get("out_hidden_size") != thinker["text_config"]["hidden_size"]:
        return None
    return None if vision["hidden_size"] % (4 * vision["num_heads"]) else vision  # pairs on two axes


def _vision_parameters(config: dict[str, Any] | None) -> int:
    if not config:
        return 0
    width = config["hidden_size"]
    merged, mergers = width * config["spatial_merge_size"] ** 2, 1 + len(config["deepstack_visual_indexes"])
    layers = config["depth"] * width * (4 * width + 2 * config["intermediate_size"])
    return layers + mergers * merged * (merged + config["out_hidden_size"])
