"""One backend's address, and the calls that the gateway makes to it."""

import asyncio
import errno
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any

import aiohttp
import orjson
from yarl import URL

CONNECT_TIMEOUT = 10.0
_OUR_OWN_LIMITS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


class UpstreamError(Exception):
    """A call failed. The message quotes no reply, which may hold a prompt."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Disconnected(UpstreamError):
    """Nothing listens, the connection broke, or what came on it was not HTTP."""


class NoSocket(UpstreamError):
    """The gateway could not open a connection, which says nothing of the backend."""


def create_session() -> aiohttp.ClientSession:
    """No proxy, no cookies and no time limit: a prefill may take many minutes.

    Each request has a connection of its own. llama-server closes one after a stream without
    notice, and an idle one would keep one of its few threads.
    """
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_TIMEOUT),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
    )


@lru_cache(maxsize=256)
def _parsed(root: str, target: str) -> URL:
    return URL(str(URL(root)).rstrip("/") + target, encoded=True)


class Reply:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.is_stream = response.headers.get("content-type", "").startswith("text/event-stream")
        self._response = response

    def headers(self, *names: bytes) -> list[tuple[bytes, bytes]]:
        return [pair for pair in self._response.raw_headers if pair[0].lower() in names]

    def chunks(self) -> AsyncIterator[bytes]:
        return self._response.content.iter_any()

    async def read(self) -> bytes:
        return await self._response.content.read()


class Upstream:
    def __init__(self, session: aiohttp.ClientSession, url: str, key: str | None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._key = {"authorization": f"Bearer {key}"} if key else {}
        self._session = session

    @asynccontextmanager
    async def open(
        self,
        method: str,
        target: str,
        body: bytes = b"",
        headers: Iterable[tuple[str, str]] = (),
        *,
        anonymous: bool = False,
    ) -> AsyncIterator[Reply]:
        """Send a request, and enter at its headers. Raises Disconnected and NoSocket."""
        sent = {"content-type": "application/json"} if body else {}
        sent.update(headers)
        sent.update({} if anonymous else self._key)
        url = _parsed(self.url, target)
        try:
            response = await self._session.request(
                method, url, data=body or None, headers=sent, allow_redirects=False
            )
            try:
                yield Reply(response)
            finally:
                response.close()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            if isinstance(error, OSError) and error.errno in _OUR_OWN_LIMITS:
                raise NoSocket("the gateway is out of file descriptors or ports") from None
            raise Disconnected("its connection broke") from None

    async def get(self, path: str, timeout: float = 10) -> Any:
        return await self._call("GET", path, b"", timeout)

    async def post(self, path: str, body: bytes | dict[str, Any], timeout: float = 10) -> Any:
        content = body if isinstance(body, bytes) else orjson.dumps(body)
        return await self._call("POST", path, content, timeout)

    async def status_of(self, path: str, timeout: float) -> int | None:
        """None where nothing listens. Raises TimeoutError where it is silent, and NoSocket."""
        try:
            return (await self._fetch("GET", path, b"", timeout))[0]
        except Disconnected:
            return None

    async def _fetch(
        self, method: str, path: str, body: bytes, timeout: float
    ) -> tuple[int, bytes]:
        async with asyncio.timeout(timeout), self.open(method, path, body) as reply:
            return reply.status, await reply.read()

    async def _call(self, method: str, path: str, body: bytes, timeout: float) -> Any:
        try:
            status, content = await self._fetch(method, path, body, timeout)
            if not 200 <= status < 300:
                raise UpstreamError(f"{path} answered {status}", status)
            return orjson.loads(content)
        except TimeoutError:
            raise UpstreamError(f"{path} did not answer within {timeout:.0f} s") from None
        except Disconnected:
            raise Disconnected(f"{path} could not be reached") from None
        except orjson.JSONDecodeError:
            raise UpstreamError(f"{path} did not answer in JSON") from None
