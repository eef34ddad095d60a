"""Connections in memory, for the loop's servers and clients and for a test's httpx."""

import asyncio
import errno
from collections import deque
from contextlib import contextmanager
from contextvars import copy_context

import aiohttp
import httpx
from yarl import URL

from tests.support.virtual.loop import VirtualLoop, wait_for

HIGH_WATER = 256 * 1024  # bytes that a reader may leave unread before its writer is paused


class NetworkLoop(VirtualLoop):
    """All its addresses are in memory, and known by their ports alone."""

    def __init__(self):
        super().__init__()
        self.listeners = {}
        self._dialled = {}

    async def create_server(self, protocol_factory, host=None, port=None, *, sock=None, **_):
        port = sock.getsockname()[1] if sock else port
        if port in self.listeners:
            raise OSError(errno.EADDRINUSE, "Address already in use")
        self.listeners[port] = Listener(self, port, protocol_factory)
        return self.listeners[port]

    async def sock_connect(self, sock, address):
        self._dialled[sock] = self._listener_at(address[1]).port

    async def create_connection(self, protocol_factory, host=None, port=None, *, sock=None, **_):
        if sock:
            port = self._dialled.pop(sock)
            sock.close()
        listener = self._listener_at(port)
        ours = _End(self, protocol_factory(), copy_context(), 1)
        listener.accept(ours)
        ours.get_protocol().connection_made(ours)
        return ours, ours.get_protocol()

    def _listener_at(self, port):
        if port not in self.listeners:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        return self.listeners[port]


class Listener(asyncio.AbstractServer):
    sockets = ()

    def __init__(self, loop, port, protocol_factory):
        self.port, self.context, self.connections = port, copy_context(), set()
        self._loop, self._protocol_factory = loop, protocol_factory

    def accept(self, client):
        context = self.context.copy()
        ours = _End(self._loop, context.run(self._protocol_factory), context, self.port)
        ours.peer, client.peer = client, ours
        self.connections.add(ours)
        ours.on_close = self.connections.discard
        context.run(ours.get_protocol().connection_made, ours)

    def close(self):
        if self._loop.listeners.get(self.port) is self:
            del self._loop.listeners[self.port]

    async def wait_closed(self):
        pass

    async def serve_forever(self):
        await asyncio.Event().wait()


class _End(asyncio.Transport):
    """One end of a connection. What is written arrives at the loop's next turn."""

    def __init__(self, loop, protocol, context, port):
        super().__init__({"sockname": ("127.0.0.1", port), "peername": ("127.0.0.1", 1)})
        self.peer, self.on_close = None, lambda _: None
        self._loop, self._protocol, self._context = loop, protocol, context
        self._inbox, self._unread = deque(), 0
        self._is_closing = self._is_paused = self._is_held_back = False

    def get_protocol(self):
        return self._protocol

    def is_closing(self):
        return self._is_closing

    def is_reading(self):
        return not self._is_paused

    def get_write_buffer_size(self):
        return self.peer._unread

    def pause_reading(self):
        self._is_paused = True

    def resume_reading(self):
        self._is_paused = False
        self._soon(self._deliver)

    def write(self, data):
        peer = self.peer
        if data and not (self._is_closing or peer._is_closing):
            peer._inbox.append(bytes(data))
            peer._unread += len(data)
            peer._soon(peer._deliver)
            if peer._unread > HIGH_WATER and not self._is_held_back:
                self._is_held_back = True
                self._protocol.pause_writing()

    def close(self):
        if not self._is_closing:
            self._is_closing = True
            self.on_close(self)
            self._soon(self._protocol.connection_lost, None)
            self.peer._soon(self.peer._deliver)

    abort = close

    def _soon(self, callback, *args):
        if not self._loop.is_closed():
            self._loop.call_soon(callback, *args, context=self._context)

    def _deliver(self):
        peer = self.peer
        if self._inbox and not (self._is_paused or self._is_closing):
            data, self._inbox, self._unread = b"".join(self._inbox), deque(), 0
            self._protocol.data_received(data)
            if peer._is_held_back and not peer._is_closing:
                peer._is_held_back = False
                peer._soon(peer._protocol.resume_writing)
        if peer._is_closing and not (self._inbox or self._is_closing):
            self._protocol.eof_received()
            self.close()


def handle_request(_transport, request):
    """For httpx.HTTPTransport: its request goes through the loop, on a connection of its own."""
    timeout = aiohttp.ClientTimeout(total=None, sock_read=request.extensions["timeout"]["read"])
    content = request.read()
    framing = ("content-length", "transfer-encoding")
    headers = [pair for pair in request.headers.multi_items() if pair[0] not in framing]

    async def send():
        session = aiohttp.ClientSession(
            timeout=timeout, auto_decompress=False, skip_auto_headers=["Content-Type"]
        )
        url = URL(str(request.url), encoded=True)
        try:
            return session, await session.request(
                request.method, url, data=content or None, headers=headers, allow_redirects=False
            )
        except BaseException:
            await session.close()
            raise

    with _as_httpx_errors():
        session, reply = wait_for(send())
    return httpx.Response(reply.status, headers=reply.raw_headers, stream=_Body(session, reply))


class _Body(httpx.SyncByteStream):
    def __init__(self, session, reply):
        self._session, self._reply = session, reply

    def __iter__(self):
        with _as_httpx_errors():
            while chunk := wait_for(self._reply.content.readany()):
                yield chunk

    def close(self):
        self._reply.close()
        wait_for(self._session.close())


@contextmanager
def _as_httpx_errors():
    try:
        yield
    except TimeoutError as error:
        raise httpx.ReadTimeout(str(error)) from None
    except aiohttp.ClientConnectorError as error:
        raise httpx.ConnectError(str(error)) from None
    except aiohttp.ClientError as error:
        raise httpx.RemoteProtocolError(str(error)) from None
