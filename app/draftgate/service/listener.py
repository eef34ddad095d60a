"""The listening socket, and uvicorn with limits on what may come before a request's body."""

import asyncio
import errno
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from draftgate.config.schema import Address, Config
from draftgate.errors import DraftgateError

MAX_HEADER_SIZE = 64 * 1024
KEEP_ALIVE = 75  # longer than clients keep a connection, so that they never reuse a closing one
BACKLOG = 2048


def bind(address: Address) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        both = address.host == "::" and socket.has_dualstack_ipv6()
        target = (address.host, address.port)
        return socket.create_server(target, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except OSError as error:
        taken = error.errno == errno.EADDRINUSE
        cause = "another program has that port" if taken else error.strerror
        raise DraftgateError(
            f"cannot listen on {address}: {cause}. Stop it, or choose another address with "
            "--listen (--port in a llama-server command)."
            if taken
            else f"cannot listen on {address}: {cause}. Choose another address."
        ) from None


def url_of(listener: socket.socket) -> str:
    """An address that a client on this machine can connect to."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def allow_many_connections() -> None:
    """Each stream takes two descriptors, and the usual soft limit is 1024, or 256 on macOS."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


class _Protocol(HttpToolsProtocol):
    """uvicorn would wait for ever for the end of the headers, and keep any amount of them."""

    patience = 30.0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._header_timer: asyncio.TimerHandle | None = None
        self._header_bytes: int | None = None  # None outside the headers

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers(KEEP_ALIVE)

    def connection_lost(self, exc: Exception | None) -> None:
        self._await_headers(None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_SIZE:
                self._refuse(b"431 Request Header Fields Too Large")
            elif self._header_bytes == len(data):
                self._await_headers(self.patience)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._await_headers(None)
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if self.cycle.more_body:  # refused before its body had come, which may now never end
            self._await_headers(KEEP_ALIVE)
        super().on_response_complete()

    def _await_headers(self, seconds: float | None) -> None:
        if self._header_timer:
            self._header_timer.cancel()
        self._header_timer = None
        if seconds is not None:
            self._header_timer = self.loop.call_later(seconds, self._refuse, b"408 Request Timeout")

    def _refuse(self, status: bytes) -> None:
        if self._header_bytes is not None and not self.transport.is_closing():
            self.transport.write(
                b"HTTP/1.1 %s\r\nconnection: close\r\ncontent-length: 0\r\n\r\n" % status
            )
        self.transport.close()


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, config: Config) -> None:
        class Protocol(_Protocol):
            patience = config.upload_timeout

        super().__init__(
            uvicorn.Config(
                app,
                http=Protocol,
                ws="none",
                interface="asgi3",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=BACKLOG,
                timeout_keep_alive=KEEP_ALIVE,
                timeout_graceful_shutdown=2,
            )
        )

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the gateway drains by itself
