"""httpx on asyncio's sockets and httptools' parser, which cost far less than httpcore or aiohttp.

Each request has a connection of its own. llama-server closes one after a stream without notice,
and an idle one would keep one of its few threads.
"""

import asyncio
import ssl
from collections.abc import AsyncIterator
from functools import cache
from http.cookiejar import CookieJar

import httptools
import httpx

CONNECT_TIMEOUT = 10.0
MAX_HEADER_SIZE = 64 * 1024
READ_AHEAD = 64 * 1024  # bytes of unread body, past which the server is held back

_FRAMING = (b"content-length", b"transfer-encoding")


class _Reply(asyncio.Protocol, httpx.AsyncByteStream):
    """One connection, and the reply that arrives on it. The `on_` methods are the parser's."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._status = 0  # until the last header has come
        self._headers: list[tuple[bytes, bytes]] = []
        self._header_bytes = 0  # since the last of a body, so that trailers count too
        self._unread = bytearray()
        self._complete = False
        self._failure: httpx.TransportError | None = None
        self._news = asyncio.Event()

    async def answer(self, head: bytes, body: bytes) -> httpx.Response:
        """Send the request, and return at the reply's headers."""
        try:
            if not self._transport.is_closing():
                self._transport.writelines((head, body))
            while not self._status:
                await self._await_news()
        except BaseException:
            self._transport.abort()
            raise
        return httpx.Response(self._status, headers=self._headers, stream=self)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._unread or not self._complete:
            if not self._unread:
                await self._await_news()
                continue
            chunk = bytes(self._unread)
            self._unread.clear()
            if len(chunk) > READ_AHEAD and not self._transport.is_closing():
                self._transport.resume_reading()
            yield chunk

    async def aclose(self) -> None:
        self._transport.abort()  # closing would wait until a frozen server has read the request

    async def _await_news(self) -> None:
        if self._failure:
            raise self._failure
        self._news.clear()
        await self._news.wait()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        if self._complete or self._failure:
            return
        self._header_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._failure = httpx.RemoteProtocolError("The reply is not HTTP/1.1.")
        if self._header_bytes > MAX_HEADER_SIZE:
            self._failure = httpx.RemoteProtocolError("The reply's headers are too large.")
        if len(self._unread) > READ_AHEAD:
            self._transport.pause_reading()
        self._news.set()

    def connection_lost(self, error: Exception | None) -> None:
        del self._parser  # it refers back, and the buffers should not wait for a collection
        if not (self._complete or self._failure):
            framed = any(name.lower() in _FRAMING for name, _ in self._headers)
            if self._status and not (framed or error):
                self._complete = True
            else:
                self._failure = httpx.ReadError("The connection closed before the reply ended.")
        self._news.set()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._status = self._status or status
        elif not self._status:
            self._headers.clear()  # an interim reply, such as 100 Continue

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if not self._complete:
            self._unread += body

    def on_message_complete(self) -> None:
        self._complete = bool(self._status)


class _Transport(httpx.AsyncBaseTransport):
    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url, head = request.url, _head_of(request)
        tls = await asyncio.to_thread(_tls_context) if url.scheme == "https" else None
        host, port = url.raw_host.decode(), url.port or (443 if tls else 80)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                loop = asyncio.get_running_loop()
                _, reply = await loop.create_connection(_Reply, host, port, ssl=tls)
        except (OSError, UnicodeError) as error:
            raise httpx.ConnectError(type(error).__name__) from error
        return await reply.answer(head, request.content)


def _head_of(request: httpx.Request) -> bytes:
    lines = [b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)]
    lines += [b"%s: %s" % pair for pair in request.headers.raw if pair[0].lower() != b"connection"]
    lines += b"connection: close", b"", b""
    head = b"\r\n".join(lines)
    if not head.count(b"\r") == head.count(b"\n") == len(lines) - 1:
        raise httpx.LocalProtocolError("A header holds a line break.")
    return head


@cache
def _tls_context() -> ssl.SSLContext:
    """Trusts the system's certificates, which it reads from disk."""
    return ssl.create_default_context()


class _Client(httpx.AsyncClient):
    @property
    def cookies(self) -> httpx.Cookies:
        return _NO_COOKIES

    @cookies.setter
    def cookies(self, cookies: object) -> None:
        raise NotImplementedError("one client's cookies must not reach another's request")


class _NoCookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        pass


_NO_COOKIES = _NoCookies(CookieJar())


def create_client() -> httpx.AsyncClient:
    """No proxy, no cookies and no time limit: a prefill may take many minutes."""
    return _Client(transport=_Transport(), timeout=None, trust_env=False)
