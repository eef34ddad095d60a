"""Where the network cuts a stream changes nothing that a client gets."""

from itertools import pairwise
from unittest import mock

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.api.wire import sse
from draftgate.api.wire.chat import Chat
from draftgate.api.wire.completions import Completions
from draftgate.api.wire.messages import Messages
from draftgate.api.wire.responses import Responses
from tests.support.apis import COMPLETIONS, RESPONSES, comparable, request_for
from tests.support.fake_llama import fake_server

CODECS = {codec.path: codec for codec in (Chat, Completions, Messages, Responses)}


@pytest.fixture(scope="module")
def recorded():
    """For each API, one answer as a stream and as a whole."""
    replies = {}
    with fake_server() as server, httpx.Client(base_url=server.url, trust_env=False) as http:
        for path in CODECS:
            more = "" if path == COMPLETIONS else " reasoning=2 tool"
            body = request_for(path, f"[fake tokens=2 word=é€🙂{more}]", cache_prompt=False)
            streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
            replies[path] = http.post(path, json=streamed).content, http.post(path, json=body)
    return replies


@pytest.fixture(autouse=True, scope="module")
def _one_moment():
    """A response's `created_at` would differ between two relays."""
    with mock.patch("draftgate.api.wire.responses.time", mock.Mock(time=lambda: 0)):
        yield


def relay(path, chunks, *, streamed=True):
    answer, splitter = CODECS[path].answer(streamed=streamed), sse.FrameSplitter()
    frames = [frame for chunk in chunks for frame in splitter.feed(chunk)] + splitter.finish()
    return answer, b"".join(map(answer.take, frames))


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("path", CODECS)
def test_a_cut_at_every_byte(recorded, path, newline):
    stream = recorded[path][0].replace(b"\n", newline)
    assert "🙂".encode() in stream
    uncut = relay(path, [stream])[1]
    assert uncut == stream or path == RESPONSES
    single_bytes = [stream[at : at + 1] for at in range(len(stream))]
    for chunks in (single_bytes, *([stream[:at], stream[at:]] for at in range(len(stream)))):
        answer, output = relay(path, chunks)
        assert output == uncut
        assert answer.ended


@pytest.mark.parametrize("path", CODECS)
@given(data=st.data())
def test_any_cuts_rebuild_the_whole_reply(recorded, path, data):
    stream, whole = recorded[path]
    cuts = sorted(data.draw(st.sets(st.integers(0, len(stream)))))
    chunks = [stream[a:b] for a, b in pairwise([0, *cuts, len(stream)])]
    answer, _ = relay(path, chunks, streamed=False)
    assert comparable(httpx.Response(200, json=answer.whole())) == comparable(whole)


@pytest.mark.parametrize("path", CODECS)
def test_a_stream_that_ends_at_any_byte_gives_only_whole_frames(recorded, path):
    stream = recorded[path][0]
    uncut = relay(path, [stream])[1]
    for at in range(len(stream)):
        try:
            _, output = relay(path, [stream[:at]])
        except sse.BrokenStream:
            continue
        assert uncut.startswith(output)


@given(st.lists(st.sampled_from([b"\n", b"\r", b"\r\n", b"\n\n", b"data: x", b":", b"\xf0"])))
def test_any_bytes_split_alike_in_pieces_and_at_once(chunks):
    splitter = sse.FrameSplitter()
    frames = [frame for chunk in chunks for frame in splitter.feed(chunk)]
    assert frames == sse.FrameSplitter().feed(b"".join(chunks))


def test_a_frame_without_an_end_is_not_kept_for_ever():
    splitter = sse.FrameSplitter()
    with pytest.raises(sse.BrokenStream):
        for _ in range(sse.MAX_FRAME // 2**20 + 1):
            splitter.feed(b"x" * 2**20)
