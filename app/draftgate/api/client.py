"""One HTTP request's client, over bare ASGI: a framework would cost more than the relay does."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import parse_qs, quote_from_bytes

import orjson

from draftgate import clock
from draftgate.api.errors import JSON, Headers, error_reply
from draftgate.config.schema import Config
from draftgate.errors import RequestError

Scope = dict[str, Any]
Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]

LEAST_UPLOAD_RATE = 64 * 1024  # bytes a second that earn a large body more time
_FORWARDED = ("anthropic-", "openai-", "user-agent", "traceparent", "tracestate")


class ClientGone(Exception):
    """The client has left, or has stopped reading."""


class Client:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.arrived = clock.now()
        self.id = f"req_{secrets.token_hex(8)}"
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
        self.reply_headers: Headers = [(b"x-request-id", self.id.encode())]
        self.status: int | None = None  # once the reply has started
        self.ended = False
        self.last_write = self.arrived
        self.writing_since: float | None = None
        self._query: bytes = scope["query_string"]
        self._receive = receive
        self._send = send
        self._order = asyncio.Lock()  # a heartbeat writes from another task
        self._watch: asyncio.Timeout | None = None  # expires to end the `watched` block
        self._interruption: Exception | None = None

    @property
    def query(self) -> str:
        """With its question mark, if there is one."""
        return f"?{quote_from_bytes(self._query, '%&=+/:;,@$!*()')}" if self._query else ""

    def parameter(self, name: str, default: str = "") -> str:
        if not self._query:
            return default
        return parse_qs(self.query[1:], keep_blank_values=True).get(name, [default])[0]

    def forwarded_headers(self, *also: str) -> list[tuple[str, str]]:
        """By allow-list, so that no key or cookie reaches a backend under any name."""
        return [
            (name, value)
            for name, value in self.headers.items()
            if (name.startswith(_FORWARDED) or name in also)
            and value.isascii()
            and value.isprintable()
        ]

    def set_header(self, name: bytes, value: bytes) -> None:
        self.reply_headers = [*(h for h in self.reply_headers if h[0] != name), (name, value)]

    async def read_body(self, config: Config, own_limit: int | None = None) -> bytes:
        """`own_limit` is the route's, in bytes, in place of `max_body_size`."""
        limit, timeout = own_limit or config.max_body_size, config.upload_timeout
        if self.headers.get("content-encoding", "identity").lower() != "identity":
            raise RequestError(415, "unsupported_encoding", "Send the body without compression.")
        length = self.headers.get("content-length", "")
        if length.isdecimal() and (len(length) > 18 or int(length) > limit):
            raise _too_large(limit, own_limit)
        parts: list[bytes] = []
        size, more = 0, True
        loop = asyncio.get_running_loop()
        began = loop.time()
        try:
            async with asyncio.timeout_at(began + timeout) as deadline:
                while more:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        raise ClientGone
                    parts.append(message.get("body", b""))
                    size, more = size + len(parts[-1]), message.get("more_body", False)
                    if size > limit:
                        raise _too_large(limit, own_limit)
                    if more:
                        earned = began + size / LEAST_UPLOAD_RATE
                        deadline.reschedule(min(loop.time(), earned) + timeout)
        except TimeoutError:
            reason = (
                "The request's body arrived too slowly. Send it faster, or raise upload_timeout."
            )
            raise RequestError(408, "upload_timeout", reason) from None
        return b"".join(parts)

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """Raise ClientGone inside the block as soon as the client leaves. Read the body first."""
        listener = asyncio.create_task(self._listen())
        try:
            async with asyncio.timeout(0 if self._interruption else None) as self._watch:
                yield
        except TimeoutError:
            if self._interruption is None:
                raise
            raise self._interruption from None
        finally:
            self._watch = None
            listener.cancel()

    def interrupt(self, reason: Exception) -> None:
        """End the `watched` block with this exception."""
        if self._interruption is None and not self.ended:
            self._interruption = reason
            if self._watch:
                self._watch.reschedule(0)

    async def _listen(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.interrupt(ClientGone())

    async def write(self, status: int, headers: Headers, body: bytes, *, last: bool) -> None:
        """The status and headers count only the first time. Waits while the client lags."""
        async with self._order:
            if self.ended:
                return
            self.writing_since = clock.now()
            try:
                if self.status is None:
                    self.status, headers = status, [*headers, *self.reply_headers]
                    await self._send(
                        {"type": "http.response.start", "status": status, "headers": headers}
                    )
                await self._send(
                    {"type": "http.response.body", "body": body, "more_body": not last}
                )
                self.ended = last
            finally:
                self.writing_since, self.last_write = None, clock.now()

    async def respond(self, status: int, headers: Headers, body: bytes) -> None:
        length = [] if status in (204, 304) else [(b"content-length", b"%d" % len(body))]
        await self.write(status, [*headers, *length], body if length else b"", last=True)

    async def respond_json(self, content: object) -> None:
        headers = [JSON, (b"cache-control", b"no-store")]
        await self.respond(200, headers, orjson.dumps(content, default=dict))

    async def refuse(self, error: RequestError) -> None:
        await self.respond(*error_reply(error, self.path))


def _too_large(limit: int, own_limit: int | None) -> RequestError:
    if own_limit:
        return RequestError(413, "request_too_large", f"The limit is {limit} bytes.")
    message = f"The request is larger than {limit:,} bytes. Send less, or raise max_body_size."
    return RequestError(413, "request_too_large", message)
