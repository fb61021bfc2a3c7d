"""The least that an open microphone can cost on this machine: a socket, parsing, resampling and Silero."""

import asyncio
import binascii
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack

import aiohttp
import numpy as np
import orjson
import soxr
from aiohttp import web

from antiphon.bench.caller import FRAME_BYTES, FRAME_SECONDS
from antiphon.bench.clocks import RATE
from antiphon.bench.server import HOST, free_port
from antiphon.checkpoints.packaged import silero_model, small_session
from antiphon.codecs import pcm
from antiphon.engine.prompt import INPUT_RATE
from antiphon.realtime.input.silero import FRAME

_CALLERS = 64
_SECONDS = 4


async def measure_floor() -> dict[str, float]:
    """The CPU milliseconds of each part, for a second of one call, with common libraries and no session."""
    frame = np.random.default_rng(0).normal(0, 0.01, FRAME_BYTES // 2).astype(np.float32)
    stream = soxr.ResampleStream(RATE, INPUT_RATE, 1)
    return {
        "sockets and parsing": await _sockets(pcm.encode(frame)),
        "resampling": _cpu_ms(lambda: stream.resample_chunk(frame)) / FRAME_SECONDS,
        "Silero": _silero(),
    }


def _cpu_ms(action: Callable[[], object], times: int = 200) -> float:
    action()
    started = time.thread_time()
    for _ in range(times):
        action()
    return 1000 * (time.thread_time() - started) / times


def _silero() -> float:
    """Its makers' graph, in full batches."""
    session = small_session(silero_model().with_name("silero_vad.onnx"))
    inputs = {
        "input": np.random.default_rng(0).normal(0, 0.01, (_CALLERS, FRAME + FRAME // 8)).astype(np.float32),
        "state": np.zeros((2, _CALLERS, 128), np.float32),
        "sr": np.array(INPUT_RATE),
    }
    return _cpu_ms(lambda: session.run(None, inputs)) / _CALLERS * INPUT_RATE / FRAME


async def _sockets(frame: bytes) -> float:
    import uvloop  # not on Windows

    port, listening = free_port(), Future[None]()
    serving = asyncio.create_task(
        asyncio.to_thread(uvloop.run, _parse(port, listening, done := threading.Event()))
    )
    audio = binascii.b2a_base64(frame, newline=False).decode()
    message = orjson.dumps({"type": "input_audio_buffer.append", "audio": audio}).decode()
    try:
        await asyncio.wrap_future(listening)
        async with AsyncExitStack() as stack:
            http = await stack.enter_async_context(aiohttp.ClientSession())
            url, started = f"ws://{HOST}:{port}", time.perf_counter()
            sockets = [await stack.enter_async_context(http.ws_connect(url)) for _ in range(_CALLERS)]
            for count in range(round(_SECONDS / FRAME_SECONDS)):
                await asyncio.sleep(started + count * FRAME_SECONDS - time.perf_counter())
                for socket in sockets:
                    await socket.send_str(message)
    finally:
        done.set()
    return 1000 * await serving / (_CALLERS * _SECONDS)


async def _parse(port: int, listening: Future[None], done: threading.Event) -> float:
    """A server that decodes each message's audio, and drops it. Returns its thread's CPU seconds."""

    async def receive(request: web.BaseRequest) -> web.StreamResponse:
        socket = web.WebSocketResponse(compress=False)
        await socket.prepare(request)
        async for message in socket:
            pcm.decode(binascii.a2b_base64(orjson.loads(message.data)["audio"]))
        return socket

    async with await asyncio.get_running_loop().create_server(web.Server(receive), HOST, port):
        listening.set_result(None)
        started = time.thread_time()
        await asyncio.to_thread(done.wait)
        return time.thread_time() - started
