import asyncio
import random
import ssl
from contextlib import asynccontextmanager, suppress

import httpx
import pytest
import trustme

from draftgate.engine import transport
from draftgate.service.server import run_forever
from tests.support.real import free_port

OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"Content-Length: 11\r\n\r\nhello world"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n6;x=y\r\n world\r\n0\r\n"
WHOLE = {
    "sized": SIZED,
    "chunked": CHUNKED + b"\r\n",
    "trailers": CHUNKED + b"X-Late: 1\r\n\r\n",
    "ended by closing": b"HTTP/1.0 200 OK\r\n\r\nhello world",
    "after an interim reply": b"HTTP/1.1 103 Early Hints\r\nX-Late: 1\r\n\r\n" + SIZED,
    "before garbage": SIZED + b"\0\0",
    "before a second reply": SIZED + SIZED.replace(b"200", b"404"),
}


@pytest.fixture(params=[asyncio.run, run_forever], ids=["asyncio", "serving loop"])
def run(request):
    """Windows has no uvloop, and the two loops' transports differ."""
    return lambda work: request.param(asyncio.wait_for(work, 30))


@asynccontextmanager
async def served(handle, tls=None):
    """A client, and the URL of a server that runs `handle(head, reader, writer)`."""

    async def connected(reader, writer):
        with suppress(OSError, EOFError, asyncio.CancelledError):
            try:
                await handle(await reader.readuntil(b"\r\n\r\n"), reader, writer)
            finally:
                writer.close()

    server = await asyncio.start_server(connected, "127.0.0.1", 0, ssl=tls)
    port = server.sockets[0].getsockname()[1]
    async with server, transport.create_client() as client:
        yield client, f"{'https' if tls else 'http'}://localhost:{port}"


def sending(*parts):
    async def handle(head, reader, writer):
        for part in parts:
            writer.write(part)
            await writer.drain()
            await asyncio.sleep(0.001)

    return handle


async def fetch(*parts):
    async with served(sending(*parts)) as (client, url):
        return await client.get(url)


@pytest.mark.parametrize("reply", WHOLE.values(), ids=WHOLE)
def test_a_reply_reads_the_same_wherever_it_is_cut(run, reply):
    async def check():
        for cut in range(len(reply)):
            response = await fetch(reply[:cut], reply[cut:])
            assert (response.status_code, response.content) == (200, b"hello world")
            assert "x-late" not in response.headers

    run(check())


@pytest.mark.parametrize("reply", [SIZED, WHOLE["chunked"]], ids=["sized", "chunked"])
def test_a_reply_that_ends_early_is_an_error(run, reply):
    async def check():
        for cut in range(len(reply)):
            with pytest.raises(httpx.ReadError):
                await fetch(reply[:cut])

    run(check())


@pytest.mark.parametrize(
    "reply",
    [
        b"SSH-2.0-OpenSSH\r\n",
        OK + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n",
        OK + b"X: " + b"x" * 2**20,
        CHUNKED + b"X: " + b"x" * 2**20,
    ],
    ids=["another protocol", "bad chunk", "upgrade", "endless header", "endless trailer"],
)
def test_nonsense_is_an_error_while_the_connection_is_still_open(run, reply):
    async def handle(head, reader, writer):
        writer.write(reply)
        await reader.read()

    async def check():
        async with served(handle) as (client, url):
            with pytest.raises(httpx.RemoteProtocolError):
                await client.get(url)

    run(check())


def test_a_damaged_reply_gives_a_response_or_an_httpx_error(run):
    async def check():
        rng, outcomes = random.Random(1), set()
        for _ in range(200):
            reply = bytearray(rng.choice(list(WHOLE.values())))
            reply[rng.randrange(len(reply))] = rng.randrange(256)
            try:
                outcomes.add(type(await fetch(bytes(reply))))
            except httpx.TransportError as error:
                outcomes.add(type(error))
        assert outcomes >= {httpx.Response, httpx.RemoteProtocolError}

    run(check())


def test_what_came_before_a_break_is_delivered(run):
    async def check():
        async with served(sending(CHUNKED[:-3])) as (client, url), client.stream("GET", url) as got:
            await asyncio.sleep(0.05)
            chunks = got.aiter_raw()
            assert await anext(chunks) == b"hello world"
            with pytest.raises(httpx.ReadError):
                await anext(chunks)

    run(check())


def test_the_request_arrives_whole(run):
    body, seen = random.Random(1).randbytes(5_000_000), []

    async def handle(head, reader, writer):
        seen.extend((head.lower(), await reader.readexactly(len(body))))
        writer.write(SIZED)

    async def check():
        async with served(handle) as (client, url):
            await client.post(f"{url}/a b?c=é", content=body)

    run(check())
    assert seen[0].startswith(b"post /a%20b?c=%c3%a9 http/1.1\r\nhost: localhost:")
    assert seen[0].count(b"\r\nconnection: ") == seen[0].count(b"\r\nconnection: close\r\n") == 1
    assert seen[1] == body


@pytest.mark.parametrize("value", ["a\r\nb: c", "a\nb", "a\rb"])
async def test_a_header_cannot_start_a_line_of_its_own(value):
    async with served(sending(SIZED)) as (client, url):
        with pytest.raises(httpx.LocalProtocolError):
            await client.get(url, headers={"x": value})


def test_an_unread_reply_holds_the_server_back_and_loses_nothing(run):
    megabytes, sent = 64, []

    async def handle(head, reader, writer):
        writer.write(OK + b"\r\n")
        for number in range(megabytes):
            writer.write(b"x" * 2**20)
            await writer.drain()
            sent.append(number)

    async def check():
        async with served(handle) as (client, url), client.stream("GET", url) as response:
            await asyncio.sleep(0.5)
            assert len(sent) < megabytes / 2
            assert sum([len(chunk) async for chunk in response.aiter_raw()]) == megabytes * 2**20

    run(check())


@pytest.mark.parametrize("sent", [b"", CHUNKED], ids=["before the headers", "in the body"])
def test_giving_up_closes_the_connection(run, sent):
    async def check():
        asked, closed = asyncio.Event(), asyncio.Event()

        async def handle(head, reader, writer):
            writer.write(sent)
            await asyncio.sleep(0.05)
            asked.set()
            await reader.read()
            closed.set()

        async with served(handle) as (client, url):
            request = asyncio.create_task(client.get(url))
            await asked.wait()
            assert not closed.is_set()
            request.cancel()
            await closed.wait()

    run(check())


def test_a_closed_port_is_a_connect_error(run):
    async def check():
        async with transport.create_client() as client:
            with pytest.raises(httpx.ConnectError):
                await client.get(f"http://127.0.0.1:{free_port()}")

    run(check())


@pytest.mark.parametrize(
    ("name", "trusted", "answers"),
    [("localhost", True, True), ("localhost", False, False), ("other.test", True, False)],
)
def test_https_needs_a_trusted_certificate_for_its_host(
    run, tmp_path, monkeypatch, name, trusted, answers
):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(tls)
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setattr(transport, "_tls_context", transport._tls_context.__wrapped__)

    async def check():
        async with served(sending(SIZED), tls) as (client, url):
            if answers:
                assert (await client.get(url)).content == b"hello world"
            else:
                with pytest.raises(httpx.ConnectError):
                    await client.get(url)

    run(check())
