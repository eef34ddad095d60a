"""A stream that must wait is kept alive, and ends in a way that its client understands."""

import anthropic
import openai
import pytest

from tests.support.apis import CHAT, COMPLETIONS, MESSAGES, PATHS, RESPONSES, events, request_for
from tests.support.apis import streamed_text as text_of
from tests.support.fake_llama import answer
from tests.support.gateway import user

SLOW = "[fake prefill-speed=25] " + "x " * 12
BREAKS = "[fake drop-on=* fault-after=3 tokens=1 tool]"
TOO_LONG = "x " * 600


@pytest.fixture(scope="module")
def server(on_fake):
    return on_fake(args="-np 1 -c 512 --no-cache-prompt", heartbeat=0.2, rescue=False)


@pytest.fixture(scope="module")
def patient(on_fake):
    return on_fake(args="-c 512")


@pytest.fixture
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="-", max_retries=0) as client:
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


def test_the_sdks_helpers_survive_heartbeats(gpt, claude):
    uncached = {"model": "m", "extra_body": {"cache_prompt": False}}
    with gpt.chat.completions.stream(messages=user(SLOW), **uncached) as chat:
        assert chat.get_final_completion().choices[0].message.content == answer()
    with claude.messages.stream(messages=user(SLOW), max_tokens=99, **uncached) as message:
        assert message.get_final_text() == answer()
    *_, last = gpt.responses.create(input=SLOW, stream=True, **uncached)
    assert last.response.output_text == answer()


def test_a_load_has_heartbeats(on_fake):
    server = on_fake("--fake-load-seconds", 1, heartbeat=0.2, memory="1MiB")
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
