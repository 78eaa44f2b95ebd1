"""TLS connections that share a thread, one of which breaks."""

import asyncio
import socket

import pytest
from distributed import Security
from distributed.comm import CommClosedError, connect, listen

from fipsdask.runtime.clusters.tls import isolate_tls_errors


async def echo(comm):
    with pytest.raises(CommClosedError):
        while True:
            await comm.write(await comm.read())


def test_a_broken_connection_leaves_the_others_working():
    async def main():
        security = Security.temporary()
        async with listen("tls://127.0.0.1:0", echo, **security.get_listen_args("scheduler")) as server:
            options = security.get_connection_args("client")
            healthy, broken = [await connect(server.contact_address, **options) for _ in range(2)]
            socket.socket.shutdown(broken.stream.socket, socket.SHUT_WR)  # so that a write gives EPIPE
            with pytest.raises(CommClosedError):
                await broken.write("lost")
                await broken.read()
            await healthy.write("kept")
            assert await healthy.read() == "kept"
            await healthy.close()

    isolate_tls_errors()
    asyncio.run(main())
