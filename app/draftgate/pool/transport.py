"""httpx on aiohttp's connections, which relay a stream for half the CPU of httpcore's."""

from collections.abc import AsyncIterator
from http.cookiejar import CookieJar
from typing import Any

import aiohttp
import httpx
from yarl import URL

KEEP_ALIVE = 3.0  # llama-server closes an idle connection after 5 s
CONNECT_TIMEOUT = 10.0


class StaleConnection(httpx.RemoteProtocolError):
    """The server closed the connection without a word, as it may do with a pooled one."""


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while chunk := await self._response.content.readany():
                yield chunk
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise httpx.ReadError(type(error).__name__) from error

    async def aclose(self) -> None:
        self._response.release()  # closes the connection unless the body was read to its end


class AiohttpTransport(httpx.AsyncBaseTransport):
    def __init__(self) -> None:
        self._pooled = _session(keepalive_timeout=KEEP_ALIVE)
        self._fresh = _session(force_close=True)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if request.headers.get("connection") != "close":
            try:
                return await self._send(self._pooled, request)
            except StaleConnection:
                pass
        return await self._send(self._fresh, request)

    async def _send(self, session: aiohttp.ClientSession, request: httpx.Request) -> httpx.Response:
        try:
            response = await session.request(
                request.method,
                URL(str(request.url), encoded=True),
                headers=request.headers.multi_items(),
                data=aiohttp.BytesPayload(request.content) if request.content else None,
                allow_redirects=False,
            )
        except (aiohttp.ClientConnectorError, TimeoutError) as error:
            raise httpx.ConnectError(type(error).__name__) from error
        except (aiohttp.ClientConnectionError, OSError) as error:
            raise StaleConnection(type(error).__name__) from error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise httpx.RemoteProtocolError(type(error).__name__) from error
        return httpx.Response(response.status, headers=response.raw_headers, stream=_Body(response))

    async def aclose(self) -> None:
        await self._pooled.close()
        await self._fresh.close()


def _session(**connector: Any) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, **connector),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept-Encoding", "User-Agent"),
    )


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
    return _Client(transport=AiohttpTransport(), timeout=None, trust_env=False)
