import asyncio
import socket
from contextlib import ExitStack

import pytest

from antiphon.shared.acceptor import Acceptor

uvloop = pytest.importorskip("uvloop")


def test_a_burst_of_connections_is_accepted_in_a_few_passes_of_the_loop():
    transports = []

    class Protocol(asyncio.Protocol):
        def connection_made(self, transport):
            transports.append(transport)

    async def count_passes(stack):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stop = await Acceptor().serve(Protocol, listener)
        for _ in range(60):  # without a pass between them
            stack.enter_context(socket.create_connection(listener.getsockname()))
        passes = 0
        while len(transports) < 60:
            passes += 1
            await asyncio.sleep(0)
        stop()
        for transport in transports:
            transport.abort()
        return passes

    with ExitStack() as stack:
        assert uvloop.run(count_passes(stack)) < 20
