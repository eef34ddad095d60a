"""Servers that are not llama-server: measured by usage and the clock, and relayed as they are."""

import httpx
import pytest

from tests.support import gateway
from tests.support.apis import CHAT, COMPLETIONS, comparable, error_of, request_for
from tests.support.fake_llama import fake_server
from tests.support.scripted import scripted_server

NAME, ITS_KEY = "org/served-name", "key-of-the-server"


@pytest.fixture(scope="module")
def vllm():
    flags = f"--fake-vllm --fake-draft-speed 200 --alias {NAME} --api-key {ITS_KEY} -c 4096"
    with fake_server(*flags.split()) as server:
        yield server


@pytest.fixture(scope="module")
def other():
    with scripted_server() as server:
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory, vllm, other):
    models = {
        "remote": {"profiles": {"eagle": {"url": f"{vllm.url}/v1", "api_key": ITS_KEY}}},
        "other": {"profiles": {"off": {"url": other.url}}},
    }
    with gateway.serve(tmp_path_factory.mktemp("attached"), {"models": models}) as server:
        yield server


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    "fields", [{}, {"stream": True}, {"stream": True, "stream_options": {"include_usage": True}}]
)
def test_it_is_measured_and_nothing_extra_shows(server, vllm, path, fields):
    body = request_for(path, "hi", **fields)
    through = server.http.post(path, json=body | {"model": "remote"})
    arrived = vllm.received(path)[-1]["body"]
    assert arrived["model"] == NAME
    assert set(arrived) <= {*body, "model", "stream_options"}
    direct = httpx.post(vllm.url + path, json=body, headers={"x-api-key": ITS_KEY}, trust_env=False)
    assert comparable(through) == comparable(direct)
    record = server.requests()[0]
    assert record["generated_tokens"] == 33  # by usage: a chunk may hold three
    assert record["tokens_per_second"] > 0


def test_models_and_their_context(server):
    assert server.http.get("/v1/models/remote").json()["context_length"] == 4096
    assert "remote, other" in error_of(server.chat("hi", model="unknown"), 404)


def test_a_stream_may_end_with_done_alone(server, other):
    frames = [
        b'data:{"choices":[{"delta":{"content":"one two"}}]}\r\n\r\n',
        b'data:{"choices":[],"usage":{"prompt_tokens":5,"completion_tokens":2}}\r\n\r\n',
        b"data:[DONE]",
    ]
    other.script = lambda *_: (200, "text/event-stream; charset=utf-8", frames)
    reply = server.chat("hi", model="other", stream=True)
    assert reply.content == frames[0] + b"data:[DONE]\n\n"
    record = server.requests()[0]
    assert (record["outcome"], record["generated_tokens"]) == ("ok", 2)


def test_its_files_are_not_published(server, other):
    other.pages["/openapi.json"] = {}
    error_of(server.http.get("/openapi.json"), 404)
    assert "/openapi.json" not in other.paths
    assert server.http.get("/", follow_redirects=True).url.path == "/draftgate/"


@pytest.mark.parametrize("stream", [False, True])
def test_acceptance_comes_from_its_metrics(server, stream):
    for acceptance in (0.8, 0.3):
        server.chat(f"[fake acceptance={acceptance} tokens=60]", model="remote", stream=stream)
        assert server.requests()[0]["acceptance"] == pytest.approx(acceptance, abs=0.02)
