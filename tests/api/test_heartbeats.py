"""A stream that must wait is kept alive, and ends in a way that its client understands."""

import time
from functools import partial

import anthropic
import openai
import pytest

from tests.support.apis import (
    AGENT_PATHS,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PATHS,
    RESPONSES,
    events,
    request_for,
    said_in,
)
from tests.support.apis import streamed_text as text_of
from tests.support.fake_llama import answer
from tests.support.gateway import serve, user, wait_until
from tests.support.scripted import scripted_server

SLOW = "[fake prefill-speed=25] " + "x " * 12
BREAKS = "[fake drop-on=* fault-after=3 tokens=1 tool]"
ONE_SLOT = "-np 1 -c 512 --no-cache-prompt"
BUSY = request_for(CHAT, "[fake tokens=400 speed=2]", stream=True, model="m@off")
TOO_LONG = "x " * 600


@pytest.fixture
def server(on_virtual_time):
    return on_virtual_time(args=ONE_SLOT, heartbeat=0.2, rescue=False)


@pytest.fixture
def patient(on_virtual_time):
    return on_virtual_time(args="-c 512")


@pytest.fixture(scope="module")
def for_sdks(on_fake):
    """They bring an HTTP client of their own, which needs a real socket."""
    return on_fake(args=ONE_SLOT, heartbeat=0.2, rescue=False)


@pytest.fixture
def gpt(for_sdks):
    with openai.OpenAI(base_url=f"{for_sdks.url}/v1", api_key="-", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(for_sdks):
    with anthropic.Anthropic(base_url=for_sdks.url, api_key="-", max_retries=0) as client:
        yield client


def stream(server, path, text, **fields):
    body = request_for(path, text, stream=True, cache_prompt=False, **fields)
    return server.http.post(path, json=body)


@pytest.mark.parametrize(
    ("path", "beat"),
    [
        (CHAT, ": waiting\n\n"),
        (COMPLETIONS, ": waiting\n\n"),
        (MESSAGES, "event: ping\n"),
        (RESPONSES, "event: response.created\n"),
    ],
)
def test_a_long_prefill_has_heartbeats(server, path, beat):
    reply = stream(server, path, path + SLOW)  # /v1/messages drops `cache_prompt`
    assert reply.text.startswith(beat)
    assert reply.headers["x-accel-buffering"] == "no"
    assert reply.headers["x-draftgate-profile"] in ("ngram", "off")
    assert text_of(reply.text) == answer()
    if path == RESPONSES:
        seen = events(reply.text)
        assert [event["type"] for event in seen].count("response.created") == 1
        assert len({event["response"]["id"] for event in seen if "response" in event}) == 1


def test_the_sdks_helpers_survive_heartbeats(for_sdks, gpt, claude):
    """Each stream opens while the slot is taken, so at a heartbeat."""
    hold = partial(for_sdks.http.stream, "POST", CHAT, json=BUSY)
    asked = {"model": "m@off", "messages": user("Hi")}
    with hold() as holder, gpt.chat.completions.stream(**asked) as chat:
        holder.close()
        assert chat.get_final_completion().choices[0].message.content == answer()
    with hold() as holder, claude.messages.stream(max_tokens=99, **asked) as message:
        holder.close()
        assert message.get_final_text() == answer()
    with hold():
        response = gpt.responses.create(model="m@off", input="Hi", stream=True)
    *_, last = response
    assert last.response.output_text == answer()


def test_a_load_has_heartbeats(on_virtual_time):
    server = on_virtual_time("--fake-load-seconds", 1, heartbeat=0.2, memory="1MiB")
    stopped = next(name for name, p in server.profiles().items() if p["state"] == "stopped")
    reply = stream(server, CHAT, "hi", model=f"m@{stopped}")
    assert reply.text.startswith(": waiting\n\n: waiting\n\n")
    assert text_of(reply.text) == answer()


@pytest.mark.parametrize("path", PATHS)
def test_a_quick_error_keeps_its_status(patient, path):
    overflow = stream(patient, path, TOO_LONG)
    assert overflow.status_code == 400
    assert overflow.json()["error"]["type"] == "exceed_context_size_error"
    failure = stream(patient, path, "[fake error-on=*]")
    assert (failure.status_code, failure.json()["error"]["message"]) == (500, "Compute error.")


@pytest.mark.parametrize("path", PATHS)
def test_an_error_after_a_heartbeat_keeps_its_wording(server, path):
    busy = request_for(CHAT, "[fake tokens=9999 speed=50]", stream=True, model="m@off")
    late = request_for(path, TOO_LONG, stream=True, model="m@off")
    with server.http.stream("POST", CHAT, json=busy) as holder:  # noqa: SIM117
        with server.http.stream("POST", path, json=late) as reply:
            holder.close()
            last = events(reply.read().decode())[-1]
    error = last["response"]["error"] if path == RESPONSES else last["error"]
    assert "exceeds the available context size" in error["message"]
    if path == RESPONSES:
        assert (last["type"], error["code"]) == ("response.failed", "context_length_exceeded")


def test_a_broken_stream_is_an_error_to_each_sdk(gpt, claude):
    with pytest.raises(openai.APIError, match="connection broke"):
        list(gpt.chat.completions.create(model="m", messages=user(BREAKS), stream=True))
    with pytest.raises(anthropic.APIError, match="connection broke"):
        list(claude.messages.create(model="m", messages=user(BREAKS), max_tokens=99, stream=True))
    for text in (BREAKS, "[fake error-on=* fault-after=3]"):
        *_, last = gpt.responses.create(model="m", input=text, stream=True)
        assert last.type == "response.failed"


def test_the_servers_own_pings_do_not_put_off_the_heartbeat(tmp_path):
    def pings(*_):
        while not has_beaten:
            yield b":\n\n"
            time.sleep(0.02)
        yield b'data: {"choices":[{"delta":{"content":"w0"},"finish_reason":"stop"}]}\n\n'

    with scripted_server(llama=True) as backend:
        backend.script = lambda *_: (200, "text/event-stream", pings())
        models = {"m": {"profiles": {"off": {"url": backend.url}}}}
        with serve(tmp_path, {"models": models, "heartbeat": 0.2}) as gateway:
            for path in AGENT_PATHS:
                has_beaten, lines = False, []
                body = request_for(path, "Hi", stream=True)
                with gateway.http.stream("POST", path, json=body) as reply:
                    for line in reply.iter_lines():
                        assert not line.startswith(":")
                        lines.append(line)
                        has_beaten = sum(each.startswith("data:") for each in lines) >= 2
                assert said_in("\n".join(lines)) == ("", "w0")
            assert wait_until(gateway.requests)[0]["outcome"] == "ok"
