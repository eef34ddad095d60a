"""Server-sent events: cut a byte stream into frames, and read or write one."""

import re
from typing import Any

import orjson

from draftgate import loose

MAX_FRAME = 32 * 2**20
DONE = b"data: [DONE]\n\n"

_FRAME_END = re.compile(rb"\r?\n\r?\n")


class BrokenStream(Exception):
    """The backend's reply ended early or made no sense. The message quotes none of it."""


class FrameSplitter:
    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """The frames that this chunk completes, each with its blank line."""
        if not self._pending and chunk.find(b"\n\n") == len(chunk) - 2 > 0 and b"\r" not in chunk:
            return [chunk]
        searched = max(0, len(self._pending) - 3)
        self._pending += chunk
        ends = [found.end() for found in _FRAME_END.finditer(self._pending, searched)]
        frames = [bytes(self._pending[a:b]) for a, b in zip([0, *ends], ends, strict=False)]
        del self._pending[: ends[-1] if ends else 0]
        if len(self._pending) > MAX_FRAME:
            raise BrokenStream("an event of its stream has no end")
        return frames

    def finish(self) -> list[bytes]:
        """Some servers leave the blank line off their last frame."""
        rest, self._pending = bytes(self._pending).strip(), bytearray()
        return [rest + b"\n\n"] if data_of(rest + b"\n\n") else []


def data_of(frame: bytes) -> bytes | None:
    """None for a frame without data, as a comment is."""
    if frame.startswith(b"data: ") and frame.find(b"\n") == len(frame) - 2:
        return frame[6:-2] or None
    lines = [line[5:].strip() for line in frame.split(b"\n") if line.startswith(b"data:")]
    return b"\n".join(lines) or None


def parse(data: bytes) -> dict[str, Any]:
    try:
        event = orjson.loads(data)
    except orjson.JSONDecodeError:
        event = None
    if not isinstance(event, dict):
        raise BrokenStream("its reply is not a JSON object")
    return event


def error_in(body: bytes) -> dict[str, Any]:
    """A reply's error, if it has one that can be written out again."""
    try:
        error = loose.mapping(parse(body).get("error"))
        dump([[error]])  # as deep as an event will nest it
    except BrokenStream:
        return {}
    return error


def dump(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        raise BrokenStream("its reply is nested too deeply") from None


def data_frame(event: dict[str, Any]) -> bytes:
    return b"data: " + dump(event) + b"\n\n"


def named_frame(event: dict[str, Any]) -> bytes:
    return f"event: {event['type']}\n".encode() + data_frame(event)
