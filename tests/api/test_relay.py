"""Requests arrive as they were sent, and replies reach the client that asked."""

import asyncio
import threading

import aiohttp
import pytest

from draftgate.service.listener import allow_many_connections
from tests.support import gateway
from tests.support.apis import (
    CHAT,
    MESSAGES,
    PATHS,
    RESPONSES,
    error_of,
    events,
    request_for,
    streamed_text,
)
from tests.support.fake_llama import answer, fake_binary, fake_model, launches, received
from tests.support.gateway import user, wait_until
from tests.support.scripted import scripted_server
from tests.support.virtual import gateway as virtual

PICTURE = "data:image/png;base64," + "iVBOR" * 20_000
IMAGES = {
    CHAT: {"messages": user([{"type": "image_url", "image_url": {"url": PICTURE}}])},
    MESSAGES: {"messages": user([{"type": "image", "source": {"type": "url", "url": PICTURE}}])},
    RESPONSES: {"input": user([{"type": "input_image", "image_url": PICTURE}])},
}
UNKNOWN = {"x_new": {"z": [1, 2.5, None, "é\u2028🙂"], "a": {}}, "seed": 2**63, "stop": None}


@pytest.fixture(scope="module")
def server(on_fake):
    return on_fake()


def arrived_last(server, path):
    return received(server.binary, CHAT if path in (MESSAGES, RESPONSES) else path)[-1]


@pytest.mark.parametrize("path", [*PATHS, "/completion"])
def test_images_and_unknown_fields_pass_untouched(server, path):
    body = IMAGES.get(path, {"prompt": "hi"}) | UNKNOWN | {"model": "m", "stream": True}
    ours = {"id_slot": 3, "speculative.n_max": 9, "speculative": {"n_max": 9}}
    assert server.http.post(f"{path}?beta=true&q=a%20b", json=body | ours).status_code == 200
    arrived = arrived_last(server, path)
    for asked_by_the_gateway in ("return_progress", "timings_per_token", "stream_options"):
        arrived["body"].pop(asked_by_the_gateway, None)
    if path == MESSAGES:  # llama-server drops the unknown fields here too
        assert arrived["body"] == IMAGES[CHAT] | {"model": "m", "stream": True, "max_tokens": 4096}
    else:
        body.pop("input", None)
        assert arrived["body"] == body | (IMAGES[CHAT] if path == RESPONSES else {})
        assert list(arrived["body"]["x_new"]) == ["z", "a"]  # a schema's order shapes the answer
    assert arrived["query"] == {"beta": "true", "q": "a b"}


@pytest.mark.parametrize("path", PATHS)
def test_a_whole_reply_is_rebuilt_from_a_stream(server, path):
    reply = server.http.post(path, json=request_for(path, "hi", return_progress=True))
    assert arrived_last(server, path)["body"]["stream"] is True
    assert answer() in reply.text
    assert "prompt_progress" not in reply.json()


def test_progress_reaches_only_a_client_that_asked(server):
    assert "prompt_progress" in server.chat("hi", stream=True, return_progress=True).text
    assert "prompt_progress" not in server.chat("hi", stream=True).text


@pytest.mark.parametrize("path", [*PATHS, "/completion"])
def test_a_client_that_leaves_cancels_its_request(server, path):
    endless = "[fake tokens=9999 speed=50 draft-speed=50]"
    with server.http.stream(
        "POST", path, json=request_for(path, endless, prompt=endless, stream=True)
    ):
        pass
    wait_until(lambda: arrived_last(server, path)["outcome"] == "cancelled")


def test_a_broken_native_stream_ends_with_an_error(server):
    body = {"prompt": "[fake drop-on=* fault-after=2]", "stream": True}
    *tokens, last = events(server.http.post("/completion", json=body).text)
    assert "".join(token["content"] for token in tokens).strip() == answer(2)
    assert last["error"]["code"] == 502


@pytest.mark.parametrize("profile", ["ngram", "off"])
def test_control_reaches_the_backend_that_writes_the_answer(server, profile):
    control = f"{CHAT}/control"
    body = request_for(CHAT, "[fake tokens=9999 speed=50]", stream=True, model=f"m@{profile}")
    with server.http.stream("POST", CHAT, json=body) as reply:
        lines = reply.iter_lines()
        server.http.post(control, json={"id": events(next(lines))[0]["id"]})
        assert received(server.binary, control)[-1]["pid"] == server.profiles()[profile]["pid"]
    error_of(server.http.post(control, json={"id": "another"}), 404)


def test_only_a_visit_to_the_chat_page_loads_an_idle_model(tmp_path):
    binary = fake_binary(tmp_path)
    models = {"m": {"args": ["-m", fake_model(tmp_path)], "ttl": 1}}
    with virtual.serve(tmp_path, {"llama_server": binary, "models": models}) as server:
        wait_until(lambda: server.profiles()["off"]["state"] == "stopped")
        server.http.get("/favicon.ico")
        server.http.head("/")
        assert len(launches(binary)) == 1
        assert "llama.cpp" in server.http.get("/").text


async def test_500_open_streams_are_neither_lost_nor_mixed_up(tmp_path, server):
    allow_many_connections()
    template = "[fake word=WORD tokens=8]"
    streams = {
        path: server.http.post(path, json=request_for(path, template, stream=True)).content
        for path in PATHS
    }
    all_open = threading.Barrier(500, timeout=120)

    def frames(path, word):
        stream = streams[path].replace(b"WORD", word.encode())
        yield stream[: len(stream) // 2]
        all_open.wait()
        yield from stream[len(stream) // 2 :].splitlines(keepends=True)

    async def converse(session, number):
        path = PATHS[number % 4]
        body = request_for(path, "hi", stream=True, word=f"n{number}x")
        async with session.post(path, json=body) as reply:
            return streamed_text(await reply.text())

    with scripted_server() as backend:
        backend.script = lambda path, body: (200, "text/event-stream", frames(path, body["word"]))
        profiles = {"draft": {"url": backend.url}, "off": {"url": backend.url}}
        with gateway.serve(tmp_path, {"models": {"m": {"profiles": profiles}}}) as relay:
            unlimited = aiohttp.TCPConnector(limit=0)
            async with aiohttp.ClientSession(relay.url, connector=unlimited) as session:
                texts = await asyncio.gather(*(converse(session, n) for n in range(500)))
            assert texts == [answer(8, f"n{number}x") for number in range(500)]
            assert relay.metric("requests_total", outcome="ok") == 500
            assert relay.metric("generated_tokens_total") == 500 * 9
            assert relay.metric("requests_in_flight") == 0
