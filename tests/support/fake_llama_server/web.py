"""Just enough HTTP/1.1: keep-alive, chunked replies, back-pressure, cancelling on disconnect."""

import asyncio
import json
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import parse_qsl

IDLE_SECONDS = 5
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}

to_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


def now():
    return asyncio.get_running_loop().time()


class HttpError(Exception):
    def __init__(self, status, message, **extra):
        self.status = status
        self.error = {"code": status, "message": message, "type": _ERROR_TYPES[status], **extra}


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    raw: bytes = b""
    body: object = None


class Connection(asyncio.Protocol):
    def __init__(self, handle):
        self._handle = handle
        self._buffer = bytearray()
        self._task = None
        self._writable = asyncio.Event()
        self._writable.set()
        self._arrived = asyncio.Event()
        self.streaming = False

    def connection_made(self, transport):
        self.transport = transport
        self._task = asyncio.create_task(self._serve())

    def data_received(self, data):
        self._buffer += data
        self._arrived.set()

    def connection_lost(self, error):
        self._task.cancel()

    def pause_writing(self):
        self._writable.clear()

    def resume_writing(self):
        self._writable.set()

    async def _serve(self):
        loop = asyncio.get_running_loop()
        try:
            while True:
                idle = loop.call_later(IDLE_SECONDS, self.transport.close)
                head = await self._read_until(b"\r\n\r\n")
                idle.cancel()
                request = await self._read_request(head.decode("latin-1"))
                await self._handle(request, self)
                if request.headers.get("connection", "").lower() == "close":
                    return
        finally:
            self.transport.close()

    async def _read_request(self, head):
        first, *lines = head.split("\r\n")
        method, target, _ = first.split(" ")
        path, _, query = target.partition("?")
        pairs = (line.partition(":") for line in lines)
        headers = {name.lower(): value.strip() for name, _, value in pairs}
        if "expect" in headers:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        raw = await self._read(int(headers.get("content-length", 0)))
        while "transfer-encoding" in headers:
            size = int(await self._read_until(b"\r\n"), 16)
            raw += (await self._read(size + 2))[:-2]
            if not size:
                break
        return Request(method, path, dict(parse_qsl(query)), headers, raw)

    async def _more(self):
        self._arrived.clear()
        await self._arrived.wait()

    async def _read_until(self, end):
        while (position := self._buffer.find(end)) < 0:
            await self._more()
        return (await self._read(position + len(end)))[:position]

    async def _read(self, size):
        while len(self._buffer) < size:
            await self._more()
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def reply(self, content, status=200, content_type="application/json; charset=utf-8"):
        text = content if isinstance(content, str) else to_json(content)
        data = text.encode(errors="replace")
        self.transport.write(_head(status, content_type, f"Content-Length: {len(data)}") + data)

    async def stream(self, frame):
        data = frame if isinstance(frame, bytes) else frame.encode(errors="replace")
        head = b""
        if not self.streaming:
            self.streaming = True
            head = _head(200, "text/event-stream", "Transfer-Encoding: chunked")
        if self.transport.is_closing():
            raise asyncio.CancelledError
        self.transport.write(b"%b%x\r\n%b\r\n" % (head, len(data), data))
        await self._writable.wait()

    def end_stream(self):
        self.streaming = False
        self.transport.write(b"0\r\n\r\n")


def _head(status, content_type, framing):
    return (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nKeep-Alive: timeout=5, max=100\r\n"
        f"Content-Type: {content_type}\r\nServer: llama.cpp\r\n{framing}\r\n"
        "Access-Control-Allow-Origin: \r\n\r\n"
    ).encode()
