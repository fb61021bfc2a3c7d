"""Where a front's connections come from."""

import asyncio
import os
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from antiphon.tasks import BackgroundTasks

BACKLOG = 1024

_ACCEPTED_AT_ONCE = 32

ProtocolFactory = Callable[[], asyncio.Protocol]


def inherit(descriptor: int) -> socket.socket:
    """A socket that another process has passed on, and may still be reading from."""
    os.set_inheritable(descriptor, False)  # or a tool's process, or Ray's, would keep the port
    inherited = socket.socket(fileno=descriptor)
    inherited.setblocking(False)  # Python assumes otherwise, and `dup` would make it block in every process
    return inherited


async def connect(connection: socket.socket, factory: ProtocolFactory, tls: ssl.SSLContext | None) -> None:
    """Give an accepted socket its protocol."""
    with suppress(OSError):  # the client has left, or failed the TLS handshake
        await asyncio.get_running_loop().connect_accepted_socket(factory, connection, ssl=tls)


class Acceptor:
    """Accepts them itself, as a server's only front does. One of several is handed them by a subclass."""

    async def serve(
        self, factory: ProtocolFactory, listener: socket.socket, tls: ssl.SSLContext | None = None
    ) -> Callable[[], None]:
        """Give each connection to `listener` a protocol. Returns what stops that, and leaves it open."""
        loop, own = asyncio.get_running_loop(), listener.dup()
        own.setblocking(False)
        connecting = BackgroundTasks()

        def accept_more() -> asyncio.Protocol:
            """uvloop accepts only one in each pass of the loop. On a busy loop a burst would queue."""
            with suppress(OSError):  # none is waiting, or uvloop will meet the error itself
                for _ in range(_ACCEPTED_AT_ONCE - 1):
                    connecting.start(connect(own.accept()[0], factory, tls))
            return factory()

        server = await loop.create_server(accept_more, sock=listener.dup(), ssl=tls, backlog=BACKLOG)

        def stop() -> None:
            server.close()
            own.close()

        return stop
