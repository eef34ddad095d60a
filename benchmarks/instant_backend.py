"""A backend that costs next to nothing, so that what stands in front of it can be measured.

It speaks llama-server's chat format without parsing requests, and closes the connection after a
stream, as llama-server does. A request that holds `paced` gets a long answer, a token at a time.
"""

import argparse
import asyncio
import json
import re
import sys
from contextlib import contextmanager

from tests.support.real import launched

SHORT_ANSWER = 8
PACED_ANSWER = 200
PACE = 0.02  # seconds between tokens: 50 tok/s

_COMMON = {"created": 1, "id": "chatcmpl-" + "x" * 32, "model": "m", "system_fingerprint": "b1"}
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_PAGES = {
    b"/props": {"total_slots": 512, "default_generation_settings": {"n_ctx": 2**21}},
    b"/v1/models": {"data": [{"id": "m"}]},
    b"/health": {"status": "ok"},
}
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
    b"transfer-encoding: chunked\r\nconnection: close\r\n\r\n"
)


def _chunk(data):
    frame = b"data: %s\n\n" % data
    return b"%x\r\n%s\r\n" % (len(frame), frame)


def _event(delta=None, finish=None, **fields):
    choices = [] if delta is None else [{"finish_reason": finish, "index": 0, "delta": delta}]
    event = {"choices": choices, **_COMMON, "object": "chat.completion.chunk", **fields}
    return _chunk(json.dumps(event, separators=(",", ":")).encode())


def _totals(prompt, tokens):
    usage = {"completion_tokens": tokens, "prompt_tokens": prompt, "total_tokens": prompt + tokens}
    timings = {"cache_n": 0, "prompt_n": prompt, "prompt_ms": prompt / 3, "predicted_n": tokens}
    return {"usage": usage, "timings": timings | {"predicted_ms": 1000 * PACE * (tokens - 1)}}


def _whole(reply, status=b"200 OK"):
    body = json.dumps(reply).encode()
    head = b"HTTP/1.1 %s\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % (status, len(body)) + body


_ROLE = {"role": "assistant", "content": None}
_FIRST, _TOKEN, _FINISH = _event(_ROLE), _event({"content": " word"}), _event({}, "stop")
_OTHER_TOKEN = _event({"content": " words"})  # LiteLLM ends a stream that only repeats itself
_END = _chunk(b"[DONE]") + b"0\r\n\r\n"


class Backend(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.buffer = transport, bytearray()

    def data_received(self, data):
        self.buffer += data
        start = self.buffer.find(b"\r\n\r\n") + 4
        length = _LENGTH.search(self.buffer, 0, start)
        if start < 4 or len(self.buffer) < start + (int(length[1]) if length else 0):
            return
        request, self.buffer = self.buffer, bytearray()
        path = bytes(request[:100].split(b" ")[1])
        if path in _PAGES:
            self.transport.write(_whole(_PAGES[path]))
        elif path == b"/v1/chat/completions":
            edges = (request[start : start + 300] + request[-300:]).replace(b" ", b"")
            self.answer(edges, (len(request) - start) // 4)
        else:
            self.transport.write(_whole({}, b"404 Not Found"))

    def answer(self, edges, prompt):
        if b'"stream":true' not in edges:
            message = {"role": "assistant", "content": " word" * SHORT_ANSWER}
            choices = [{"finish_reason": "stop", "index": 0, "message": message}]
            reply = {"choices": choices, **_COMMON, "object": "chat.completion"}
            self.transport.write(_whole(reply | _totals(prompt, SHORT_ANSWER)))
            return
        opening = _STREAM_HEAD
        if b'"return_progress":true' in edges:
            progress = {"total": prompt, "cache": 0, "processed": prompt, "time_ms": 1}
            opening += _event(_ROLE, prompt_progress=progress)
        tokens = PACED_ANSWER if b"paced" in edges else SHORT_ANSWER
        totals = _totals(prompt, tokens)
        if b'"include_usage":true' in edges:
            closing = _FINISH + _event(**totals) + _END
        else:
            closing = _event({}, "stop", timings=totals["timings"]) + _END
        if tokens == PACED_ANSWER:
            self.transport.write(opening + _FIRST)
            self.drip(tokens, closing)
        else:
            self.transport.write(opening + _FIRST + _TOKEN * tokens + closing)
            self.transport.close()

    def drip(self, tokens, closing):
        if self.transport.is_closing():
            return
        self.transport.write((_TOKEN, _OTHER_TOKEN)[tokens % 2] if tokens else closing)
        if tokens:
            asyncio.get_running_loop().call_later(PACE, self.drip, tokens - 1, closing)
        else:
            self.transport.close()


@contextmanager
def instant_backend():
    with launched([sys.executable, "-m", __name__]) as server:
        yield server


def gateway_config(url):
    """Two profiles, so that each request is routed and watched for a rescue."""
    return {"models": {"m": {"profiles": {"draft": {"url": url}, "off": {"url": url}}}}}


async def _serve(host, port):
    server = await asyncio.get_running_loop().create_server(Backend, host, port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    import uvloop

    parser = argparse.ArgumentParser()
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    uvloop.run(_serve(**vars(parser.parse_args())))
