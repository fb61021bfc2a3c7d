"""Builds VoxCPM from the published layout: the model in one file, and its VAE in another."""

from dataclasses import replace

import numpy as np
import torch

from antiphon.checkpoints.checkpoint import Checkpoint
from antiphon.checkpoints.tokenizer import load_tokenizer
from antiphon.checkpoints.weights import SAFETENSORS, open_weights
from antiphon.config.models import RecipeSettings
from antiphon.engine.prompt import Sampling, Voicing
from antiphon.engine.scheduler import Scheduler
from antiphon.kernels.kv_cache import bytes_per_token
from antiphon.kernels.placement import Placement, place
from antiphon.layers.decoder_memory import talker_pool_tokens
from antiphon.models.voxcpm.config import CONTEXT, Shapes
from antiphon.models.voxcpm.model import Model
from antiphon.models.voxcpm.prompts import MARKERS, CharacterTokenizer
from antiphon.models.voxcpm.synthesiser import VoxCPM
from antiphon.models.voxcpm.talker import Talker
from antiphon.models.voxcpm.vae import VaeDecoder, VaeEncoder
from antiphon.stages.speech.codec_vocoder import CodecVocoder
from antiphon.stages.speech.phrase_synthesiser import require_plain_sampling
from antiphon.text.lexicon import Lexicon

_MODEL_FILES = (SAFETENSORS, "pytorch_model.bin")  # VoxCPM 1 has only the second
_VAE_FILES = ("audiovae.safetensors", "audiovae.pth")
_VAE_UNUSED = ("encoder.fc_logvar.", "decoder.sr_bin_boundaries")  # for training; and in config.json too
_GPU_CACHE_SHARE = 1 / 16  # of the card, which the thinker shares


@torch.inference_mode()
def load_synthesiser(settings: RecipeSettings, placement: Placement, scheduler: Scheduler) -> VoxCPM:
    require_plain_sampling(settings, "VoxCPM")
    checkpoint = Checkpoint.find(settings.tts, dummy=settings.dummy)
    # What 8-bit weights would cost this model is unmeasured.
    unquantised = replace(placement, int8=False, memory_share=None)
    with open_weights(checkpoint, unquantised, files=_MODEL_FILES) as weights:
        shapes = Shapes.read(checkpoint)
        per_token = bytes_per_token(shapes.base, placement) + bytes_per_token(shapes.residual, placement)
        model = Model(weights, shapes, talker_pool_tokens(per_token, CONTEXT, placement, _GPU_CACHE_SHARE))
    tokenizer = load_tokenizer(checkpoint, shapes.base.vocabulary, fixed=MARKERS, read=CharacterTokenizer)
    talker = Talker(model, tokenizer, checkpoint.forced_frames(shapes.patches_per_second))
    vocoder, encoder = _load_vae(checkpoint, shapes, placement, Placement(place(settings, "vocoder").device))
    sampling = settings.sampling("talker").over(Sampling(seed=0))
    own = Voicing(sampling=sampling, description=settings.voice_description)
    return VoxCPM(talker, vocoder, scheduler, encoder, own, Lexicon(settings.pronounce))


def _load_vae(
    checkpoint: Checkpoint, shapes: Shapes, placement: Placement, vocoding: Placement
) -> tuple[CodecVocoder, VaeEncoder]:
    """In float32 on every device, as its makers run it."""
    with open_weights(
        checkpoint, Placement(placement.device), unused=_VAE_UNUSED, files=_VAE_FILES
    ) as weights:
        decoder = VaeDecoder(weights.on(vocoding) / "decoder", shapes)
        encoder = VaeEncoder(weights / "encoder", shapes)
    return CodecVocoder(decoder, vocoding, overlap=True, dtype=np.float32), encoder
