"""Requests arrive as they were sent, and replies reach the client that asked."""

import asyncio

import aiohttp
import pytest

from draftgate.service.listener import allow_many_connections
from tests.support.apis import CHAT, MESSAGES, PATHS, RESPONSES, request_for, streamed_text
from tests.support.fake_llama import answer, received
from tests.support.gateway import user, wait_until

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


@pytest.mark.parametrize("path", [*PATHS, "/completion"])
def test_images_and_unknown_fields_pass_untouched(server, path):
    body = IMAGES.get(path, {"prompt": "hi"}) | UNKNOWN | {"model": "m", "stream": True}
    ours = {"id_slot": 3, "speculative.n_max": 9, "speculative": {"n_max": 9}}
    assert server.http.post(f"{path}?beta=true&q=a%20b", json=body | ours).status_code == 200
    arrived = received(server.binary, path)[-1]
    arrived["body"].pop("return_progress", None)
    assert arrived["body"] == body
    assert list(arrived["body"]["x_new"]) == ["z", "a"]  # a schema's order shapes the answer
    assert arrived["query"] == {"beta": "true", "q": "a b"}


@pytest.mark.parametrize("path", PATHS)
def test_a_whole_reply_is_rebuilt_from_a_stream(server, path):
    reply = server.http.post(path, json=request_for(path, "hi", return_progress=True))
    assert received(server.binary, path)[-1]["body"]["stream"] is True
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
    wait_until(lambda: received(server.binary, path)[-1]["outcome"] == "cancelled")


async def test_500_open_streams_are_neither_lost_nor_mixed_up(on_fake):
    allow_many_connections()
    server = on_fake("--fake-speed", 20, args="-np 500 -c 512000", explore=False)
    everyone = asyncio.Barrier(500)

    async def converse(session, number):
        path = PATHS[number % 4]
        body = request_for(path, f"[fake word=n{number}x]", stream=True)
        async with session.post(server.url + path, json=body) as reply:
            await everyone.wait()
            return streamed_text(await reply.text())

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        texts = await asyncio.gather(*(converse(session, number) for number in range(500)))
    assert texts == [answer(word=f"n{number}x") for number in range(500)]
    assert server.metric("requests_total", outcome="ok") == 500
    assert server.metric("generated_tokens_total") == 500 * 33
    assert server.metric("requests_in_flight") == 0
