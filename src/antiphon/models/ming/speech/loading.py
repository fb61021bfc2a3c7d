"""Builds the talker from its published folder, with `llm`, `vae`, `data` and campplus.onnx in it."""

from dataclasses import replace

import numpy as np
import torch

from antiphon.checkpoints.checkpoint import Checkpoint, read_json
from antiphon.checkpoints.tokenizer import load_tokenizer
from antiphon.checkpoints.weights import open_weights
from antiphon.codecs.files import read_audio
from antiphon.config.models import RecipeSettings
from antiphon.engine.prompt import INPUT_RATE, Sampling, VoiceClip
from antiphon.engine.scheduler import Scheduler
from antiphon.errors import RequestError, SetupError
from antiphon.kernels.kv_cache import bytes_per_token
from antiphon.kernels.placement import Placement, place
from antiphon.layers.campplus import Network, open_network, speaker_vector
from antiphon.layers.decoder_memory import talker_pool_tokens, within_share
from antiphon.models.ming.speech.config import CONTEXT, SPEAKER, VAE_RATE, Shapes
from antiphon.models.ming.speech.synthesiser import MingSynthesiser
from antiphon.models.ming.speech.talker import CONTROLS, Talker, VoicePrompt
from antiphon.models.ming.speech.vae import VaeDecoder, VaeEncoder
from antiphon.stages.speech.cloning import Cloner, in_temporary_thread, samples_at
from antiphon.stages.speech.codec_vocoder import CodecVocoder
from antiphon.text.lexicon import Lexicon

_VOICES = "data/voice_name.json"
_VAE_UNUSED = ("embed_tokens.", "encoder.norm.", "istft.window")
_GPU_CACHE_SHARE = 1 / 64  # of the card, which a thinker shares


def load_synthesiser(settings: RecipeSettings, placement: Placement, scheduler: Scheduler) -> MingSynthesiser:
    """`settings.tts` is the whole model, of which only the talker is downloaded, or the talker's folder."""
    checkpoint = Checkpoint.find(settings.tts, dummy=settings.dummy)
    if "flowmodel" not in checkpoint.config:
        checkpoint = checkpoint.part("talker")
    per_token = bytes_per_token(read_shapes(checkpoint, settings).language, placement)
    pool = talker_pool_tokens(per_token, CONTEXT, placement, _GPU_CACHE_SHARE)
    return build_synthesiser(checkpoint, settings, placement, place(settings, "vocoder"), pool, scheduler)


def read_shapes(checkpoint: Checkpoint, settings: RecipeSettings) -> Shapes:
    """Refuses what cannot run, from the settings alone."""
    asked = settings.sampling("talker")
    if asked.temperature or asked != Sampling(asked.temperature, seed=asked.seed):
        raise SetupError("the only default_sampling_params of Ming's talker are seed and a temperature of 0")
    return Shapes.read(checkpoint)


@torch.inference_mode()
def build_synthesiser(
    checkpoint: Checkpoint,
    settings: RecipeSettings,
    placement: Placement,
    vocoding: Placement,
    pool_tokens: int,
    scheduler: Scheduler,
) -> MingSynthesiser:
    shapes, presets = Shapes.read(checkpoint), _presets(checkpoint)
    identifier = _identifier(checkpoint)
    tokenizer = load_tokenizer(checkpoint.part("llm"), shapes.language.vocabulary, CONTROLS)
    # What 8-bit weights would cost this model is unmeasured.
    placement, vocoding = (replace(one, int8=False) for one in (placement, vocoding))
    pool_tokens = within_share(pool_tokens, CONTEXT, shapes.language, placement)
    with open_weights(checkpoint, replace(placement, memory_share=None), unused=("inv_freq",)) as weights:
        forced = checkpoint.forced_frames(shapes.patches_per_second)
        talker = Talker(weights, shapes, pool_tokens, tokenizer, forced)
    with open_weights(checkpoint.part("vae"), placement, unused=_VAE_UNUSED) as weights:
        decoder = VaeDecoder(weights.on(vocoding) / "decoder", shapes)
        encoder = VaeEncoder(weights / "encoder", shapes)

    @torch.inference_mode()
    def encode_voice(clip: VoiceClip) -> VoicePrompt:
        speech, sound = (torch.tensor(samples_at(clip, rate)) for rate in (INPUT_RATE, VAE_RATE))
        return talker.voice_prompt(speaker_vector(identifier, speech), encoder(sound))

    vocoder = CodecVocoder(decoder, vocoding, overlap=True, dtype=np.float32)
    cloner = Cloner(in_temporary_thread(encode_voice), f"{placement.lane} cloner")
    return MingSynthesiser(talker, vocoder, scheduler, decoder, cloner, presets, Lexicon(settings.pronounce))


def _identifier(checkpoint: Checkpoint) -> Network:
    if checkpoint.dummy:
        return lambda banks: np.resize(banks.std(1), SPEAKER)
    return open_network(checkpoint.file("campplus.onnx"))


def _presets(checkpoint: Checkpoint) -> dict[str, VoiceClip]:
    if checkpoint.dummy:
        noise = np.random.default_rng(0).normal(0, 0.1, 2 * VAE_RATE).astype(np.float32)
        return {"default": VoiceClip(noise, VAE_RATE, "Thank you for calling.")}
    path, presets = checkpoint.folder / _VOICES, {}
    for name, entry in read_json(path).items():
        match entry:
            case {"prompt_text": str(transcript), "prompt_wav_path": str(file)}:
                samples = read_audio(checkpoint.file(file), VAE_RATE)
            case _:
                raise SetupError(f"{path}: the voice {name} needs a prompt_text and a prompt_wav_path")
        try:
            presets[name.lower()] = VoiceClip(samples, VAE_RATE, transcript)
        except RequestError as error:
            raise SetupError(f"{path}: cannot use the voice {name}. {error}") from error
    if not presets:
        raise SetupError(f"{path} names no voice")
    return presets
