import asyncio

import numpy as np

from antiphon.config.models import StageSettings
from antiphon.engine.prompt import Voicing
from antiphon.engine.streams import Stream
from antiphon.stages.speech.codec_vocoder import CodecJob
from tests.qwen3_omni.calling import unpaced
from tests.support.families import relative_error
from tests.support.tiny_qwen3_tts import write_settings


async def test_qwen3_tts_voices_its_first_frame_alone_and_then_grows_its_chunks(load_tts, tmp_path):
    apart = (StageSettings("vocoder", "cpu:1"),)
    tts = load_tts(write_settings(tmp_path / "tts"), load_format="dummy", stages=apart)
    chunks = await tts.speak(Stream.of("Hello there."), Voicing(max_frames=32), unpaced()).collect()
    assert [len(chunk.samples) // 1920 for chunk in chunks] == [1] * 6 + [4] * 4 + [8, 2]

    steps = sorted(tts.scheduler.take_steps(), key=lambda step: step.started)
    first = next(step for step in steps if step.stage == "vocoder")
    talking = [step for step in steps if step.stage == "talker"]
    assert first.lane != talking[0].lane
    assert talking[1].started >= first.started + first.seconds


async def test_qwen3_tts_voices_a_crowds_single_frames_in_one_step(load_tts, tmp_path):
    tts = load_tts(write_settings(tmp_path / "tts"), load_format="dummy")
    jobs = [CodecJob(Stream.of(*[(0,) * 16] * 10), Stream.of(), 1.0, unpaced()) for _ in range(20)]
    await asyncio.gather(*(tts.scheduler.submit(tts.vocoder, job).audio.collect() for job in jobs))
    assert tts.scheduler.steps("vocoder") == [20] * 6 + [16, 4]


async def test_qwen3_tts_on_a_gpu_voices_frames_that_have_piled_up_together(load_tts, tmp_path):
    tts = load_tts(write_settings(tmp_path / "tts"), load_format="dummy")
    frames = [tuple((n * 7 + group) % 11 for group in range(16)) for n in range(13)]

    async def voiced():
        job = CodecJob(Stream.of(*frames), Stream.of(), 1.0, unpaced())
        return [chunk.samples for chunk in await tts.scheduler.submit(tts.vocoder, job).audio.collect()]

    usual = await voiced()
    tts.vocoder._catching_up = (8, 4)
    chunks = await voiced()
    assert [len(chunk) // 1920 for chunk in chunks] == [8, 4, 1]
    assert relative_error(np.concatenate(chunks), np.concatenate(usual)) < 1e-4


async def test_frames_that_arrive_during_a_step_do_not_change_its_shape(load_tts, tmp_path):
    """No graph would have been captured for it."""
    vocoder = load_tts(write_settings(tmp_path / "tts"), load_format="dummy").vocoder
    vocoder._catching_up = (8, 4)
    job = CodecJob(Stream(), Stream.of(), 1.0, unpaced())
    job.frames.append((0,) * 16)
    batch = vocoder.gather([job])
    job.frames.extend([(0,) * 16] * 4)
    assert [frames for frames, _ in vocoder.step(batch)] == [1]
    vocoder.close(job)
