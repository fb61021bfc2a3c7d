"""Chooses and loads the recipe that the settings name."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import get_args

import torch

from antiphon.checkpoints.checkpoint import Checkpoint
from antiphon.config.models import DEFAULT_LLM, RecipeSettings, StageName
from antiphon.engine.policy import Pacing
from antiphon.engine.recipe import Recipe
from antiphon.engine.scheduler import Scheduler
from antiphon.errors import SetupError
from antiphon.heap import trim_heap
from antiphon.kernels.placement import Placement, place, thread_count
from antiphon.models.cascade_loading import load_cascade
from antiphon.models.families import FAMILIES, Family, config_type, find_family, is_speech_model, model_type
from antiphon.models.registry import is_registered, load_registered, run_plugins

# On a CPU the next phrase takes several tenths of a second to think of and voice. A larger margin than that
# lets a reply that has just begun keep the lane from another caller's first sound.
_CPU_MARGIN = 0.6
_PIPER_PACING = Pacing(margin=0.4, head_start=0.3)
# Speculation goes just behind live first sounds. Any later, and under load it would wait out the silence
# behind replies that are short of audio only because they too began late.
_OMNI_HEAD_START = 0.45


async def load_recipe(settings: RecipeSettings) -> Recipe:
    """Loaded and warm, or a SetupError. The caller closes it."""
    run_plugins(settings.plugins)
    placement = place(settings)
    torch.set_num_threads(thread_count(settings))
    name = settings.model or settings.llm
    if settings.model and is_speech_model(settings.model):
        settings = replace(settings, model=None, tts=settings.model)
    if settings.session_mode == "duplex":
        _require_duplex(settings.model)
    if settings.pronounce and not settings.tts_url:
        _require_respelling(settings)
    batch_limits = {
        str(stage.stage_id): stage.max_num_seqs for stage in settings.stages if stage.max_num_seqs
    }
    scheduler = Scheduler((_gpu_pacing if placement.cuda else _cpu_pacing)(settings), batch_limits)
    try:
        for other in {place(settings, stage) for stage in get_args(StageName)}:
            if other.cuda:
                await scheduler.run_on(other.lane, partial(torch.cuda.set_device, other.device))
        recipe: Recipe
        if settings.model is None:
            recipe = await load_cascade(name, settings, scheduler)
        elif is_registered(settings.model):
            recipe = await load_registered(settings.model, Recipe, scheduler)
        else:
            recipe = await load_omni(settings.model, settings, placement, scheduler)
        if refusal := _ignored_setting(settings, scheduler):
            await recipe.close()
            raise SetupError(refusal)
        return recipe
    except BaseException:
        await scheduler.close()
        raise
    finally:
        trim_heap()  # loading frees as much as the models hold


def _cpu_pacing(settings: RecipeSettings) -> Pacing:
    other = settings.model or settings.tts_url or is_registered(settings.tts) or model_type(settings.tts)
    return Pacing(margin=_CPU_MARGIN) if other else _PIPER_PACING


def _gpu_pacing(settings: RecipeSettings) -> Pacing:
    if not settings.model:
        speaker = None if settings.tts_url else find_family(model_type(settings.tts), "speech")
        if not speaker or speaker.phrases:
            return Pacing()
    family = find_family(model_type(settings.model), "omni") if settings.model else None
    head_start = _OMNI_HEAD_START if family and settings.session_mode == "turn" else 0.0
    return Pacing(margin=(family or Family).margin, head_start=head_start, waves=True)


def _require_duplex(model: str | None) -> None:
    family = find_family(model_type(model), "omni") if model else None
    if not (family and family.duplex):
        able = " or ".join(one.title for one in FAMILIES if one.duplex)
        raise SetupError(
            f"{model or 'the cascade'} has no duplex mode: leave out --session-mode, or serve {able}"
        )


def _require_respelling(settings: RecipeSettings) -> None:
    model = settings.model or settings.tts
    family = None if is_registered(model) else find_family(model_type(model), "speech")
    if not (family and family.respells):
        able = ", ".join(one.title for one in FAMILIES if one.respells)
        raise SetupError(f"{model} reads text as it is written: leave out pronounce, which applies to {able}")


def _ignored_setting(settings: RecipeSettings, scheduler: Scheduler) -> str | None:
    """Warming up has used every stage, so the scheduler knows where each one really runs."""
    if settings.splits_thinker and not scheduler.dependencies:
        return "these models have no thinker that can be split here: leave out tensor_parallel_size"
    for stage in settings.stages:
        name, lane = stage.stage_id, scheduler.placed.get(stage.stage_id)
        if lane is None and (stage.devices or stage.max_num_seqs or stage.gpu_memory_utilization):
            return f"these models run no {name} stage in this process, so it cannot be placed or sized"
        if stage.devices and str(lane).split()[0] != place(settings, name).lane:
            return f"this model's {name} runs on {lane}, and cannot be placed on {stage.devices}"
    return None


async def load_omni(
    model: str, settings: RecipeSettings, placement: Placement, scheduler: Scheduler
) -> Recipe:
    checkpoint = Checkpoint.find(model, dummy=settings.dummy)
    named = config_type(checkpoint.config)
    if not (family := find_family(named, "omni")):
        known = ", ".join(one.title for one in FAMILIES if one.kind != "recogniser")
        raise SetupError(
            f"{model} is a {named} model, not {known}; pass a text model as --llm, or a recogniser as --asr"
        )
    if settings.llm != DEFAULT_LLM or settings.llm_url:
        raise SetupError("an omni MODEL thinks by itself: leave out --llm and --llm-url")
    module = import_module(f"{family.package}.{'random_weights' if checkpoint.dummy else 'loading'}")
    return await module.Loader(settings, checkpoint, placement, scheduler).load()
