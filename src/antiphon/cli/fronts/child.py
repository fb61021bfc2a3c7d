"""One of a server's several fronts. It lives for as long as the supervisor keeps its channel open."""

import asyncio
import pickle
import signal
import socket
import ssl
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack

import uvloop

from antiphon.cli.fronts import channel as c
from antiphon.cli.logs import start_logging
from antiphon.cli.serving.front_server import FrontServer, build_app
from antiphon.errors import SetupError
from antiphon.phone.ports import PhonePorts
from antiphon.realtime.input.vad import load_vad
from antiphon.shared.acceptor import Acceptor, ProtocolFactory, connect, inherit
from antiphon.shared.channel import Channel
from antiphon.tasks import BackgroundTasks, wait_at_most
from antiphon.web.server import tls_context
from antiphon.workers.protocol import Endpoint
from antiphon.workers.supervisor import Launcher, supervise

_POLL_SECONDS = 0.05
_CLOSING_SECONDS = 10


class _Front(Acceptor):
    """Starts the front, and then does as the supervisor says. Its connections come from there too."""

    def __init__(self, launch: c.Launch, control: socket.socket) -> None:
        self._launch, self._channel = launch, Channel(control, c.DECODER, self._handle)
        self._engines: list[_SupervisedEngine] = []
        self._listeners: dict[tuple[str, int], tuple[ProtocolFactory, ssl.SSLContext | None]] = {}
        self._tasks = BackgroundTasks()
        self._engines_known, self._ready, self._stopping = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        self._tasks.start(self._stop_with_supervisor())
        async with AsyncExitStack() as running:
            try:
                await self._start(running)
            except SetupError as error:
                self._channel.send(c.Failed(str(error)))
                return
            self._ready.set()
            while not self._stopping.is_set():
                self._channel.send(c.Alive())
                await wait_at_most(self._stopping, c.HEARTBEAT_SECONDS)

    async def serve(
        self, factory: ProtocolFactory, listener: socket.socket, tls: ssl.SSLContext | None = None
    ) -> Callable[[], None]:
        self._listeners[listener.getsockname()[:2]] = factory, tls
        return lambda: None  # the supervisor stops handing them over

    async def _start(self, running: AsyncExitStack) -> None:
        launch, settings = self._launch, self._launch.settings
        launch.front.store.release_front(launch.front.number)  # in case the supervisor could not
        tls, vad = tls_context(settings.web), load_vad(settings.agent.vad)
        listener = running.enter_context(inherit(launch.http))
        sockets = {name: inherit(descriptor) for name, descriptor in launch.phones.items()}
        ports = running.enter_context(PhonePorts(settings.phone, tls, bound=sockets))
        await self._engines_known.wait()
        recipe = await supervise(self._engines, AsyncExitStack())
        running.push_async_callback(recipe.close)
        self._server = FrontServer(await build_app(settings, recipe, vad, launch.front), running, self)
        await self._server.serve_http(listener, tls)
        await self._server.serve_phones(ports)

    def _handle(self, message: c.Message, connection: socket.socket | None) -> None:
        match message:
            case c.Accepted() if connection:
                self._tasks.start(connect(connection, *self._listeners[message.listener]))
            case c.Engines():
                self._engines = self._engines or [*map(_SupervisedEngine, range(len(message.endpoints)))]
                for engine, endpoint in zip(self._engines, message.endpoints, strict=True):
                    engine.endpoint = endpoint
                self._engines_known.set()
            case c.Retire():
                self._tasks.start(self._retire())
            case c.Drain():
                self._tasks.start(self._drain())
            case c.Stop():
                self._stopping.set()

    async def _retire(self) -> None:
        await self._ready.wait()
        self._server.retire()

    async def _drain(self) -> None:
        await self._ready.wait()
        await self._server.drain()
        self._channel.send(c.Drained())

    async def _stop_with_supervisor(self) -> None:
        await self._channel.closed.wait()
        self._stopping.set()
        signal.alarm(_CLOSING_SECONDS if self._ready.is_set() else 1)  # which ends the process


class _SupervisedEngine(Launcher):
    """An engine that the supervisor starts and stops. The front only waits for it."""

    def __init__(self, number: int) -> None:
        self.name, self.lane_prefix = f"engine {number}", f"engine-{number}/"
        self.endpoint: Endpoint | None = None

    async def start(self) -> Endpoint:
        while self.endpoint is None:
            await asyncio.sleep(_POLL_SECONDS)
        return self.endpoint

    async def stop(self) -> None:
        pass


async def _main(launch: c.Launch, control: socket.socket) -> None:
    await _Front(launch, control).run()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: None)  # systemd tells every process, and the supervisor decides
    given: c.Launch = pickle.load(sys.stdin.buffer)
    start_logging(given.settings.log, given.settings.secrets)
    uvloop.run(_main(given, inherit(int(sys.argv[2]))))
