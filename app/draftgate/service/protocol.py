"""uvicorn's HTTP/1.1, with limits on what a client may do outside a request's body."""

import asyncio
from typing import Any, ClassVar

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from draftgate.pool.pool import Pool

MAX_HEADER_SIZE = 64 * 1024
KEEP_ALIVE = 75  # longer than clients keep a connection, so that they never reuse a closing one


class LimitedProtocol(HttpToolsProtocol):
    """uvicorn would wait for ever for headers or for a reader, and keep any amount of headers."""

    pool: ClassVar[Pool]  # has the limits in its config, which a reload replaces

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._in_headers = False
        self._header_bytes = 0  # since the last of a body, so that trailers count too

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers(KEEP_ALIVE)

    def connection_lost(self, exc: Exception | None) -> None:
        self._await_headers(None)
        if self._write_timer:
            self._write_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(b"")  # stops uvicorn's idle timer
        was_in_headers = self._in_headers
        self._header_bytes += len(data)
        self._parse(data)
        if self._header_bytes > MAX_HEADER_SIZE:
            self._refuse(b"431 Request Header Fields Too Large")
        elif self._in_headers:
            if not was_in_headers or not self._read_timer:
                self._await_headers(self.pool.config.upload_timeout)
        elif not self._read_timer and self.cycle and self.cycle.response_complete:
            self._await_headers(KEEP_ALIVE)  # the body of a refused request may never end

    def _parse(self, data: bytes) -> None:
        while data:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserError:
                return self.send_400_response("This is not an HTTP/1.1 request.")
            except httptools.HttpParserUpgrade as upgrade:
                # Java's HttpClient offers h2c with a POST, and the parser would drop the body.
                kept = [b"%s: %s\r\n" % pair for pair in self.headers if pair[0] != b"upgrade"]
                if len(kept) == len(self.headers):
                    return self.send_400_response("This is not a proxy.")
                line = b"%s %s HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
                data = b"".join((line, *kept, b"\r\n", data[upgrade.args[0] :]))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_headers = True

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._in_headers, self._header_bytes = False, 0
            self._await_headers(None)
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._in_headers:
            super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reader(None)

    def resume_writing(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
        super().resume_writing()

    def _await_reader(self, unsent_before: int | None) -> None:
        """Closing a connection would wait until the client has read what is left."""
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        else:
            seconds = self.pool.config.stall_timeout
            self._write_timer = self.loop.call_later(seconds, self._await_reader, unsent)

    def _await_headers(self, seconds: float | None) -> None:
        if self._read_timer:
            self._read_timer.cancel()
        self._read_timer = None
        if seconds is not None:
            self._read_timer = self.loop.call_later(seconds, self._refuse, b"408 Request Timeout")

    def _refuse(self, status: bytes) -> None:
        if self._in_headers and not self.transport.is_closing():
            head = b"HTTP/1.1 %s\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
            self.transport.write(head % status)
        self.transport.close()
