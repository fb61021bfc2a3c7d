"""Builds Qwen3-TTS from the published layout: the talker, and its codec in `speech_tokenizer/`."""

import logging
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from antiphon.checkpoints.checkpoint import Checkpoint
from antiphon.checkpoints.generation import advised_sampling
from antiphon.checkpoints.tokenizer import Tokenizer, load_tokenizer
from antiphon.checkpoints.weights import Weights, open_weights
from antiphon.config.models import RecipeSettings
from antiphon.engine.prompt import Sampling
from antiphon.engine.scheduler import Scheduler
from antiphon.errors import SetupError
from antiphon.kernels.decoder_config import DecoderConfig
from antiphon.kernels.kv_cache import bytes_per_token
from antiphon.kernels.placement import Placement, place
from antiphon.layers.causal import fuses
from antiphon.layers.decoder import Decoder
from antiphon.layers.decoder_memory import talker_pool_tokens, within_share
from antiphon.layers.predictor import BATCH_SIZES, Predictor
from antiphon.layers.projection import Projection
from antiphon.layers.speaker_encoder import SpeakerEncoder
from antiphon.models.qwen3_tts.codec import CodecDecoder, codec_config
from antiphon.models.qwen3_tts.mimi import MimiEncoder
from antiphon.models.qwen3_tts.prompts import OPENING_ROWS, Prompts
from antiphon.models.qwen3_tts.synthesiser import GenerationDefaults, Qwen3TTS
from antiphon.models.qwen3_tts.voice_prompt import VoicePrompt, encode_voice
from antiphon.stages.speech.cloning import Cloner
from antiphon.stages.speech.codec_vocoder import CodecVocoder
from antiphon.stages.speech.talker import PASSAGE_FRAMES, PROMPT_ROWS, Talker, TextMarkers
from antiphon.stages.speech.text import ends_sentence

log = logging.getLogger(__name__)

_CODEC = "speech_tokenizer"
_CODEC_TYPE = "qwen3_tts_tokenizer_12hz"
_SAMPLING = Sampling(temperature=0.9, top_k=50, top_p=1.0)
_FRAMES_PER_SECOND = 12.5
_CONTEXT = OPENING_ROWS + PASSAGE_FRAMES
_LONGEST_CHUNK = 8  # frames; half of the cost of a chunk of four is fixed
_FUSED_STEP_FRAMES = 256  # of the vocoder. Its plain layers would need too much memory
_CROWD_FRAMES = 4  # in one step of the talker
_GPU_PROMPT_ROWS = 448  # so many cost less than the code predictor's part of a step
_GPU_CACHE_SHARE = 1 / 8  # of the card, which the thinker shares
_USUAL_BATCH, _LARGEST_BATCH = BATCH_SIZES[-1], 256
_TOKENS_PER_STREAM = 256  # about 20 s of speech. A batch is raised only as far as the cache has this for each


@torch.inference_mode()
def load_synthesiser(settings: RecipeSettings, placement: Placement, scheduler: Scheduler) -> Qwen3TTS:
    checkpoint = Checkpoint.find(settings.tts, dummy=settings.dummy)
    if (codec_type := checkpoint.config.get("tokenizer_type", _CODEC_TYPE)) != _CODEC_TYPE:
        raise SetupError(f"{checkpoint.name} uses the codec {codec_type}; only {_CODEC_TYPE} is supported")
    defaults = _defaults(checkpoint, settings.voice_description)
    placement = replace(placement, int8=False)  # what 8-bit weights would cost this model is unmeasured
    with open_weights(checkpoint, placement) as weights:
        own = checkpoint.config["talker_config"]
        config = checkpoint.fit_ids(checkpoint.config, own["text_vocab_size"])
        config["talker_config"] = checkpoint.fit_ids(own, own["vocab_size"])
        tokenizer = load_tokenizer(checkpoint, own["text_vocab_size"])
        forced_frames = checkpoint.forced_frames(_FRAMES_PER_SECOND)
        wanted = settings.stage("talker").max_num_seqs or _USUAL_BATCH
        talker, prompts = _load_talker(weights / "talker", config, tokenizer, forced_frames, wanted)
        speaker = None
        if "clip" in defaults.abilities:
            sizes, width = config.get("speaker_encoder_config") or {}, talker.decoder.config.width
            speaker = SpeakerEncoder(weights.float32() / "speaker_encoder", sizes, width)
    vocoding = place(settings, "vocoder")
    slots = vocoding.slots + talker.max_batch - _USUAL_BATCH  # so that a full batch leaves callers as many
    vocoder, cloner = _load_codec(checkpoint, placement, replace(vocoding, int8=False, slots=slots), speaker)
    return Qwen3TTS(talker, vocoder, scheduler, cloner, prompts, tokenizer, defaults)


def _defaults(checkpoint: Checkpoint, description: str) -> GenerationDefaults:
    kind, size = checkpoint.config.get("tts_model_type"), checkpoint.config.get("tts_model_size")
    abilities = {"language", "layout", "max_frames"}
    if kind == "base":
        abilities.add("clip")
    elif kind == "voice_design" or size != "0b6":
        abilities.add("description")
    first = advised_sampling(checkpoint, replace(_SAMPLING, repetition_penalty=1.05))
    others = advised_sampling(checkpoint, _SAMPLING, "subtalker_")
    return GenerationDefaults(frozenset(abilities), description, first, others)


def size_talker(shape: DecoderConfig, placement: Placement, wanted: int) -> tuple[int, int]:
    """The largest batch, in multiples of the usual one and as near `wanted` as fits; the cache's tokens."""
    per_token = bytes_per_token(shape, placement)
    for scale in range(math.ceil(min(wanted, _LARGEST_BATCH) / _USUAL_BATCH), 0, -1):
        batch = scale * _USUAL_BATCH
        tokens = talker_pool_tokens(per_token, _CONTEXT, placement, _GPU_CACHE_SHARE, scale)
        if (tokens := within_share(tokens, _CONTEXT, shape, placement)) >= batch * _TOKENS_PER_STREAM:
            break
    if batch < min(wanted, _LARGEST_BATCH):
        log.warning(
            "the talker's batch size is %d, not %d: its KV cache has only %d tokens. "
            "Raise its gpu_memory_utilization",
            batch,
            wanted,
            tokens,
        )
    return batch, tokens


def _load_talker(
    weights: Weights, config: dict[str, Any], tokenizer: Tokenizer, forced_frames: int | None, wanted: int
) -> tuple[Talker, Prompts]:
    own, pad = config["talker_config"], config["tts_pad_token_id"]
    shape, text_width = DecoderConfig.from_json(own, "qwen3"), own["text_hidden_size"]
    project = Projection(weights / "text_projection", text_width, text_width, shape.width)
    text = project.table(weights.tensor("model.text_embedding.weight", own["text_vocab_size"], text_width))
    batch, pool_tokens = size_talker(shape, weights.placement, wanted)
    frames, rows = 1, PROMPT_ROWS
    if weights.placement.cuda:
        frames, rows = _CROWD_FRAMES, max(_GPU_PROMPT_ROWS, 4 * batch)
    talker = Talker(
        Decoder(shape, weights / "model", pool_tokens=pool_tokens, context=_CONTEXT, step_rows=batch + rows),
        Predictor(weights, own, shape.vocabulary, shape.width, batch),
        text,
        TextMarkers(config["tts_eos_token_id"], pad, partial(ends_sentence, tokenizer)),
        forced_frames,
        crowd_frames=frames,
        prompt_rows=rows,
    )
    return talker, Prompts(config, tokenizer, text[pad].clone())


def _load_codec(
    model: Checkpoint, placement: Placement, vocoding: Placement, speaker: SpeakerEncoder | None
) -> tuple[CodecVocoder, Cloner[VoicePrompt] | None]:
    codec, talker = model.part(_CODEC), model.config["talker_config"]
    config = codec.config_or(codec_config(talker))
    # Each half of the codec carries quantiser parts that only the other would use.
    unused = ("rvq_first.input_proj", "rvq_rest.input_proj", "encoder.quantizer." if speaker else "encoder.")
    with open_weights(codec, placement, unused=unused) as weights:
        sizes, groups = config["decoder_config"], talker["num_code_groups"]
        if (
            sizes["num_quantizers"] != groups
            or sizes["codebook_size"] != talker["code_predictor_config"]["vocab_size"]
        ):
            raise SetupError(f"{codec.name} does not take the codes that {model.name} makes")
        decoder = CodecDecoder(weights.on(vocoding) / "decoder", sizes)
        vocoder = CodecVocoder(
            decoder,
            vocoding,
            overlap=True,
            longest_chunk=_LONGEST_CHUNK,
            max_batch=_USUAL_BATCH,
            step_frames=_FUSED_STEP_FRAMES if fuses(vocoding) else _USUAL_BATCH,
        )
        if not speaker:
            return vocoder, None
        mimi = MimiEncoder(weights.float32() / "encoder", config["encoder_config"], groups)
        return vocoder, Cloner(partial(encode_voice, speaker, mimi, placement.device), placement.lane)
