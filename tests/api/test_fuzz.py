"""Seeded damage to requests and to backends' replies gives no 500 and no hang."""

import json
import os
import random

import httpx
import pytest

from tests.support import gateway
from tests.support.apis import CHAT, COMPLETIONS, MESSAGES, PATHS, RESPONSES, request_for
from tests.support.fake_llama import answer, fake_server
from tests.support.gateway import user
from tests.support.scripted import scripted_server

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "120"))
ODD = [None, True, False, 0, -1, 2, 1e308, -0.5, 2**64, 1e-320, "", "a\n\nb", "é\0", "[DONE]"]
ODD += [[], {}, [None], [[]], [{}], ["a", 1], {"type": []}, json.loads("[" * 250 + "]" * 250)]
TEXT = {"type": "text", "text": "hi"}
FUNCTION = {"name": "f", "arguments": "{}", "parameters": {}}
SETTINGS = {"model": "m", "stream": True, "temperature": 1, "n": 1, "max_tokens": 9, "stop": ["x"]}
SETTINGS |= {"stream_options": {"include_usage": False}, "logprobs": False, "include": []}
SETTINGS |= {"response_format": {"type": "text"}, "tool_choice": "auto", "prompt_cache_key": "k"}
REQUESTS = {
    CHAT: {
        "tools": [{"type": "function", "function": FUNCTION}],
        "messages": [
            {"role": "system", "content": "s"},
            *user([TEXT, {"type": "image_url", "image_url": {"url": "data:,"}}]),
            {"role": "assistant", "tool_calls": [{"type": "function", "function": FUNCTION}]},
            {"role": "tool", "content": "r"},
        ],
    },
    COMPLETIONS: {"prompt": ["hi", 1]},
    RESPONSES: {
        "instructions": "s",
        "max_output_tokens": 9,
        "input": [
            *user([{"type": "input_text", "text": "hi"}, {"type": "input_image"}]),
            {"type": "function_call", **FUNCTION},
            {"type": "function_call_output", "output": "r"},
        ],
    },
    MESSAGES: {
        "system": [TEXT],
        "tools": [FUNCTION],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {}}]},
            *user([{"type": "tool_result", "content": [TEXT]}, {"type": "image", "source": {}}]),
        ],
    },
    "/completion": {"prompt": "hi"},
    "/v1/messages/count_tokens": {"messages": user([TEXT])},
}


def damaged_value(value, rng):
    """A copy with one value, at any depth, replaced or removed."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.12:
        return rng.choice(ODD)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = damaged_value(copy[key], rng)
    return copy


def damaged_bytes(data, rng):
    at = rng.randrange(len(data) + 1)
    return rng.choice([data[:at], data[:at] + rng.randbytes(2) + data[at:], data[at:], data * 2])


def damaged_frame(frame, rng):
    name, marker, data = frame.partition(b"data: {")
    try:
        event = json.loads(b"{" + data)
    except ValueError:
        marker = b""
    if not marker or rng.random() < 0.2:
        return rng.choice([b"", damaged_bytes(frame, rng)])
    if rng.random() < 0.1:
        event[rng.choice(["error", "usage", "timings", "response"])] = rng.choice(ODD)
    return b"%bdata: %b\n\n" % (name, json.dumps(damaged_value(event, rng)).encode())


@pytest.fixture(scope="module")
def recorded():
    """Sound replies by (path, whether streamed)."""
    replies = {}
    with fake_server() as fake, httpx.Client(base_url=fake.url, trust_env=False) as http:
        for path in PATHS:
            body = request_for(path, "[fake tokens=2 reasoning=1 tool]", return_progress=True)
            body["stream_options"] = {"include_usage": True}
            replies[path, False] = [http.post(path, json=body).content]
            frames = http.post(path, json=body | {"stream": True}).content.split(b"\n\n")
            replies[path, True] = [frame + b"\n\n" for frame in frames if frame]
    return replies


@pytest.fixture(scope="module")
def server(on_fake):
    return on_fake("--fake-time-scale", 0)


@pytest.mark.parametrize("path", REQUESTS)
def test_damaged_requests(server, path):
    rng, statuses = random.Random(path), set()
    for _ in range(ROUNDS):
        parts = [REQUESTS[path], SETTINGS | {"stream": rng.random() < 0.5}]
        for which in rng.choices([0, 1], k=rng.randint(1, 3)):
            parts[which] = damaged_value(parts[which], rng)
        body = {key: part[key] for part in parts if isinstance(part, dict) for key in part}
        data = json.dumps(body).encode()
        data = damaged_bytes(data, rng) if rng.random() < 0.1 else data
        reply = server.http.post(path, content=data, timeout=20)
        assert reply.status_code < 500, (data, reply.text)
        statuses.add(reply.status_code)
    assert {200, 400} <= statuses
    assert answer() in server.chat("hi").text
    assert server.metric("requests_in_flight") == 0


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with scripted_server(llama=True) as backend:
        profiles = {"draft": {"url": backend.url}, "off": {"url": backend.url}}
        config = {"models": {"m": {"profiles": profiles}}, "probe": False}
        with gateway.serve(tmp_path_factory.mktemp("fuzz"), config) as server:
            yield server, backend


@pytest.mark.parametrize("path", PATHS)
def test_damaged_replies(scripted, recorded, path):
    (server, backend), rng, outcomes = scripted, random.Random(path), set()

    def script(asked, body):
        streamed = body.get("stream") is True
        if (asked, streamed) not in recorded:
            return 404, "application/json", [b"{}"]
        chunks = list(recorded[asked, streamed])
        for at in rng.choices(range(len(chunks)), k=rng.randint(1, 3)):
            frame = chunks[at] if streamed else b"data: " + chunks[at]
            chunks[at] = damaged_frame(frame, rng).removeprefix(b"" if streamed else b"data: ")
        if rng.random() < 0.15:
            chunks[rng.randrange(len(chunks)) :] = rng.choice([[], [None]])
        is_stream = streamed != (rng.random() < 0.05)
        status = rng.choices([200, 204, 302, 400, 503], [30, 1, 1, 1, 1])[0]
        return status, "text/event-stream" if is_stream else "application/json", chunks

    backend.script = script
    for _ in range(ROUNDS):
        body = request_for(path, "hi", stream=rng.random() < 0.5)
        reply = server.http.post(
            path, json=body | {"model": rng.choice(["m", "m@off"])}, timeout=20
        )
        assert reply.status_code != 500, reply.text
        outcomes.add(reply.status_code)
    assert {200, 502} <= outcomes
    assert server.metric("requests_in_flight") == 0
    assert server.status()
    assert server.requests()
    assert "fault in draftgate" not in server.output(), server.output()
