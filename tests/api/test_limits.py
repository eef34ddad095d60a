"""Input past a limit gets a quick refusal, and a slow client costs nobody else."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from draftgate.api.call import MAX_CONTAINERS, parse_body
from draftgate.api.routes import control
from draftgate.errors import RequestError
from tests.support import gateway
from tests.support.apis import CHAT, MESSAGES, PATHS, error_of, request_for
from tests.support.fake_llama import answer
from tests.support.gateway import wait_until
from tests.support.scripted import scripted_server

LIMIT = 100_000
UNLOAD = "/draftgate/unload"


@pytest.fixture(scope="module")
def server(on_fake):
    return on_fake(args="-np 1", max_body_size=LIMIT, max_queue=1)


@pytest.fixture
def impatient(server):
    """Only for uploads that should time out: a busy machine would make others do so too."""
    server.reload(server.config | {"upload_timeout": 0.1})
    yield server
    server.reload(server.config)


def connect(server):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(20)
    connection.connect(("127.0.0.1", httpx.URL(server.url).port))
    return connection


def head(path, *lines):
    return "\r\n".join([f"POST {path} HTTP/1.1", "host: localhost", *lines, "", ""]).encode()


def status_for(server, data):
    with connect(server) as connection:
        connection.sendall(data)
        return int(connection.recv(4096).split()[1])


@pytest.mark.parametrize("path", [*PATHS, "/tokenize"])
def test_a_large_body(server, path):
    body = json.dumps(request_for(path, "x" * LIMIT)).encode()
    assert "max_body_size" in error_of(server.http.post(path, content=body), 413)
    assert "max_body_size" in error_of(server.http.post(path, content=iter([body])), 413)


def test_a_body_of_exactly_the_limit(server):
    body = json.dumps(request_for(CHAT, "hi")).ljust(LIMIT)
    assert server.http.post(CHAT, content=body).status_code == 200


def test_a_large_body_is_refused_before_it_is_sent(server):
    assert status_for(server, head(CHAT, f"content-length: {10**12}")) == 413


def test_a_body_of_countless_objects():
    with pytest.raises(RequestError, match="brackets"):
        parse_body(b'{"a":[' + b"[]," * MAX_CONTAINERS + b"0]}")


@pytest.mark.parametrize("path", [CHAT, MESSAGES, "/v1/embeddings"])
@pytest.mark.parametrize("depth", [300, 40_000])
def test_deep_nesting(server, path, depth):
    body = json.dumps(request_for(path, "hi"))[:-1] + f', "x": {"[" * depth}{"]" * depth}}}'
    assert "nested" in error_of(server.http.post(path, content=body), 400)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"{}", b'{"model": 5}', b'{"a": "\xff"}'])
def test_a_body_that_is_no_request(server, path, body):
    assert error_of(server.http.post(path, content=body), 400)


def test_a_byte_order_mark_is_ignored(server):
    body = json.dumps(request_for(CHAT, "hi")).encode("utf-8-sig")
    assert server.http.post(CHAT, content=body).status_code == 200


def test_other_refusals_name_their_cause(server):
    assert "takes POST" in error_of(server.http.get(MESSAGES), 405)
    assert "base URL" in error_of(server.http.post("/v1/v1/messages"), 404)
    assert "ngram, off" in error_of(server.chat("hi", pin="nope"), 404)
    zipped = server.http.post(CHAT, content=b"x", headers={"content-encoding": "zstd"})
    assert "compression" in error_of(zipped, 415)


def test_a_full_queue(server):
    slow = request_for(CHAT, "[fake tokens=9999 speed=50]", stream=True, model="m@off")
    with ThreadPoolExecutor(1) as threads:
        with server.http.stream("POST", CHAT, json=slow):
            waiting = threads.submit(server.chat, "hi", "off")
            wait_until(lambda: server.model()["waiting"] == 1)
            for path in PATHS:
                refused = server.http.post(path, json=request_for(path, "hi", model="m@off"))
                assert "max_queue" in error_of(refused, 429)
                assert int(refused.headers["retry-after"]) > 0
        assert waiting.result().status_code == 200


@pytest.mark.parametrize(
    "start",
    [*(head(path, "content-length: 99") + b"{" for path in (CHAT, UNLOAD)), head(CHAT)[:-2]],
    ids=["body", "a control route's body", "headers"],
)
def test_an_upload_that_stops(impatient, start):
    assert status_for(impatient, start) == 408


@pytest.mark.parametrize("path", [CHAT, *control.ROUTES])
def test_a_client_that_leaves_in_its_upload_is_no_fault(server, path):
    with connect(server) as connection:
        connection.sendall(head(path, "content-length: 99", "expect: 100-continue"))
        assert b"100 Continue" in connection.recv(4096)  # the route is reading
    server.reload()  # its log line follows any of a fault
    assert "fault in draftgate" not in server.output()


def test_an_upload_that_drips(impatient):
    with connect(impatient) as connection, suppress(ConnectionError):
        connection.sendall(head(CHAT, "content-length: 9999"))
        for _ in range(1000):
            connection.sendall(b" ")
            time.sleep(0.02)
        pytest.fail("the gateway was still reading")
    assert impatient.requests()[0]["status"] == 408


def test_endless_headers(server):
    assert status_for(server, head(CHAT)[:-2] + b"x: " + b"x" * 66_000) == 431


def test_an_offer_of_http2_is_declined_and_the_body_kept(server):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    for _ in range(2):
        reply = server.http.post(CHAT, json=request_for(CHAT, "hi"), headers=offer)
        assert reply.json()["choices"][0]["message"]["content"] == answer()
    assert status_for(server, b"CONNECT localhost:1 HTTP/1.1\r\n\r\n") == 400
    assert status_for(server, b"hello\r\n\r\n") == 400


def test_a_reader_that_stops_holds_the_backend_back_and_is_dropped(tmp_path):
    """On a routed path and on one that is passed on, at once, as each waits for the timeout."""
    frame = b'data: {"choices":[{"delta":{"content":"%b"}}]}\n\n' % (b"x" * 2**16)
    offered, sent, ended = 2**28 // len(frame), {CHAT: 0, "/completion": 0}, set()

    def frames(path):
        try:
            for _ in range(offered):
                sent[path] += 1
                yield frame
        finally:
            ended.add(path)

    def is_dropped(connection):
        try:
            connection.sendall(b"\r\n")
        except ConnectionError:
            return True

    with scripted_server() as backend:
        backend.script = lambda path, _: (200, "text/event-stream", frames(path))
        config = {"models": {"m": {"profiles": {"off": {"url": backend.url}}}}, "stall_timeout": 3}
        body = json.dumps(request_for(CHAT, "hi", stream=True)).encode()
        with gateway.serve(tmp_path, config) as server, connect(server) as a, connect(server) as b:
            for path, connection in zip(sent, (a, b), strict=True):
                connection.sendall(head(path, f"content-length: {len(body)}") + body)
            wait_until(lambda: ended == sent.keys())
            assert max(sent.values()) < offered / 8  # what the sockets in between hold
            assert server.profiles()["off"]["state"] == "ready"
            wait_until(lambda: is_dropped(a) and is_dropped(b))
