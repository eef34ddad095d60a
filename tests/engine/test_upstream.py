import asyncio
import os
import random
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import pytest
import trustme

from draftgate.engine.client.upstream import Disconnected, Upstream, create_session
from tests.support.real import free_port

OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"Content-Length: 11\r\n\r\nhello world"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n6\r\n world\r\n0\r\n"


@asynccontextmanager
async def served(handle, tls=None):
    """The upstream of a server that runs `handle(head, reader, writer)`."""

    async def connected(reader, writer):
        with suppress(OSError, EOFError, asyncio.CancelledError):
            try:
                await handle(await reader.readuntil(b"\r\n\r\n"), reader, writer)
            finally:
                writer.close()

    server = await asyncio.start_server(connected, "127.0.0.1", 0, ssl=tls)
    url = f"{'https' if tls else 'http'}://localhost:{server.sockets[0].getsockname()[1]}"
    async with server, create_session() as session:
        yield Upstream(session, url, "key")


def sending(reply, heads=None):
    async def handle(head, reader, writer):
        (heads if heads is not None else []).append(head.lower())
        writer.write(reply)

    return handle


async def turns(count):
    """Both ends share this loop, so its turns measure their progress, however busy the machine."""
    for _ in range(count):
        await asyncio.sleep(0)


async def fetch(upstream, target="/", **options):
    async with upstream.open("GET", target, **options) as reply:
        return reply.status, await reply.read()


@pytest.mark.parametrize("reply", [SIZED, CHUNKED + b"\r\n"], ids=["sized", "chunked"])
async def test_a_reply_that_ends_early_is_a_broken_connection(reply):
    for cut in range(len(reply) - 2):
        async with served(sending(reply[:cut])) as upstream:
            with pytest.raises(Disconnected):
                await fetch(upstream)


async def test_a_damaged_reply_gives_a_reply_or_a_broken_connection():
    rng, outcomes = random.Random(1), set()
    for _ in range(200):
        reply = bytearray(rng.choice([SIZED, CHUNKED + b"\r\n"]))
        reply[rng.randrange(len(reply))] = rng.randrange(256)
        async with served(sending(bytes(reply))) as upstream, asyncio.timeout(10):
            try:
                outcomes.add(type(await fetch(upstream)))
            except Disconnected:
                outcomes.add(Disconnected)
    assert outcomes == {tuple, Disconnected}


async def test_nothing_is_added_to_a_request_or_kept_from_a_reply():
    heads = []
    reply = b"HTTP/1.1 307 Moved\r\nLocation: /b\r\nSet-Cookie: a=1\r\nContent-Length: 0\r\n\r\n"
    async with served(sending(reply, heads)) as upstream:
        assert await fetch(upstream, "/a?b=%2F%20") == (307, b"")
        await fetch(upstream, anonymous=True)
    names = [{line.partition(b":")[0] for line in head.split(b"\r\n")[1:-2]} for head in heads]
    assert heads[0].startswith(b"get /a?b=%2f%20 ")
    assert names == [{b"host", b"connection", b"authorization"}, {b"host", b"connection"}]


async def test_an_unread_reply_holds_the_server_back_and_loses_nothing():
    megabytes, sent = 64, []

    async def handle(head, reader, writer):
        writer.write(OK + b"\r\n")
        for number in range(megabytes):
            writer.write(b"x" * 2**20)
            await writer.drain()
            sent.append(number)

    async with served(handle) as upstream, upstream.open("GET", "/") as reply:
        await turns(5000)  # a client that read on would have all of it after a few hundred
        assert len(sent) < megabytes / 2
        assert sum([len(chunk) async for chunk in reply.chunks()]) == megabytes * 2**20


@pytest.mark.parametrize("sent", [b"", CHUNKED], ids=["before the headers", "in the body"])
async def test_giving_up_closes_the_connection(sent):
    asked, closed = asyncio.Event(), asyncio.Event()

    async def handle(head, reader, writer):
        writer.write(sent)
        await turns(100)
        asked.set()
        await reader.read()
        closed.set()

    async with served(handle) as upstream, asyncio.timeout(30):
        request = asyncio.create_task(fetch(upstream))
        await asked.wait()
        assert not closed.is_set()
        request.cancel()
        await closed.wait()


async def test_a_closed_port_has_no_status():
    async with create_session() as session:
        upstream = Upstream(session, f"http://127.0.0.1:{free_port()}", None)
        assert await upstream.status_of("/health", 10) is None


ASK = """
import asyncio, sys
from draftgate.engine.client.upstream import Upstream, create_session

async def ask():
    async with create_session() as session:
        print(await Upstream(session, sys.argv[1], None).status_of("/", 30))

asyncio.run(ask())
"""


@pytest.mark.parametrize(
    ("name", "trusted", "status"),
    [("localhost", True, "200"), ("localhost", False, "None"), ("other.test", True, "None")],
)
async def test_https_needs_a_trusted_certificate_for_its_host(tmp_path, name, trusted, status):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(tls)
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    # The certificates are read at import, so this takes a process of its own.
    env = os.environ | {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}
    async with served(sending(SIZED), tls) as upstream:
        command = [sys.executable, "-c", ASK, upstream.url]
        said = await asyncio.to_thread(subprocess.check_output, command, env=env, text=True)
    assert said.strip() == status
