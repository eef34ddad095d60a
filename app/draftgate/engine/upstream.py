"""One backend's address, and the calls that the gateway makes to it."""

import asyncio
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import httpx
import orjson


class UpstreamError(Exception):
    """A call of the gateway's own failed. The message quotes no reply, which may hold a prompt."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@lru_cache(maxsize=256)
def _parsed(url: str) -> httpx.URL:
    return httpx.URL(url)


class Upstream:
    def __init__(self, client: httpx.AsyncClient, url: str, key: str | None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.headers = {"content-type": "application/json"}
        if key:
            self.headers["authorization"] = f"Bearer {key}"
        self._client = client

    async def open(
        self,
        method: str,
        target: str,
        body: bytes = b"",
        headers: Iterable[tuple[str, str]] = (),
        *,
        anonymous: bool = False,
    ) -> httpx.Response:
        """Send a request and return at its headers. The caller closes the response."""
        sent = [*headers] if anonymous else [*headers, *self.headers.items()]
        request = httpx.Request(method, _parsed(self.url + target), headers=sent, content=body)
        return await self._client.send(request, stream=True)

    async def get(self, path: str, timeout: float = 10) -> Any:
        return await self._call("GET", path, b"", timeout)

    async def post(self, path: str, body: bytes | dict[str, Any], timeout: float = 10) -> Any:
        content = body if isinstance(body, bytes) else orjson.dumps(body)
        return await self._call("POST", path, content, timeout)

    async def status_of(self, path: str, timeout: float) -> int | None:
        """None where nothing listens. Raises TimeoutError where something does but is silent."""
        try:
            return (await self._fetch("GET", path, b"", timeout)).status_code
        except httpx.HTTPError:
            return None

    async def _fetch(self, method: str, path: str, body: bytes, timeout: float) -> httpx.Response:
        async with asyncio.timeout(timeout):
            response = await self.open(method, path, body)
            try:
                await response.aread()
            finally:
                await response.aclose()
        return response

    async def _call(self, method: str, path: str, body: bytes, timeout: float) -> Any:
        try:
            response = await self._fetch(method, path, body, timeout)
            if not response.is_success:
                status = response.status_code
                raise UpstreamError(f"{path} answered {status}", status)
            return orjson.loads(response.content)
        except TimeoutError:
            raise UpstreamError(f"{path} did not answer within {timeout:.0f} s") from None
        except httpx.HTTPError:
            raise UpstreamError(f"{path} could not be reached") from None
        except orjson.JSONDecodeError:
            raise UpstreamError(f"{path} did not answer in JSON") from None
