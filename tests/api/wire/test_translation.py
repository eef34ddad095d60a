"""A chat answer, translated into another API, is what the server would have sent there."""

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.api.call import read_call
from draftgate.api.wire import sse
from draftgate.api.wire.answer import Extras
from draftgate.api.wire.messages import Messages
from draftgate.api.wire.meter import Meter
from draftgate.api.wire.responses import Responses
from draftgate.engine.dialects import B9222, DIALECTS
from draftgate.errors import RequestError
from tests.support.apis import CHAT, comparable, request_for, said_in
from tests.support.fake_llama import fake_server

CODECS = {codec.path: codec for codec in (Messages(), Responses())}


@pytest.fixture(scope="module")
def http():
    with (
        fake_server("--no-cache-prompt", "--fake-instant") as server,
        httpx.Client(base_url=server.url, trust_env=False) as client,
    ):
        yield client


def translated(path, frames, *, streamed=True):
    call, _ = read_call(CODECS[path], request_for(path, "Hi"), {})
    answer = call.translated(CODECS[path].answer(streamed=streamed), B9222)
    answer.start(Meter(0, 0), Extras(progress=True), None)
    return answer, b"".join(map(answer.take, frames))


@pytest.mark.parametrize("path", CODECS)
@given(
    thoughts=st.integers(0, 2),
    words=st.integers(0, 2),
    tool=st.booleans(),
    limit=st.integers(1, 8),
    streamed=st.booleans(),
)
def test_any_answer_is_translated_as_the_server_would_send_it(
    http, path, thoughts, words, tool, limit, streamed
):
    text = f"[fake reasoning={thoughts} tokens={words} word=é🙂{' tool' * tool}]"
    asked = {"stream": True, "timings_per_token": True, "stream_options": {"include_usage": True}}
    chat = http.post(CHAT, json=request_for(CHAT, text, limit, **asked)).content
    answer, stream = translated(path, sse.FrameSplitter().feed(chat), streamed=streamed)
    if streamed:
        ours = httpx.Response(200, content=stream, headers={"content-type": "text/event-stream"})
    else:
        ours = httpx.Response(200, json=answer.whole())
    theirs = http.post(path, json=request_for(path, text, limit, stream=streamed))
    assert comparable(ours) == comparable(theirs)


PIECES = st.text(max_size=3)
CALLS = st.builds(
    lambda index, piece: [{"index": index, "id": f"c{index}", "function": {"arguments": piece}}],
    st.integers(0, 2),
    PIECES,
)
DELTAS = st.fixed_dictionaries(
    {}, optional={"content": PIECES, "reasoning_content": PIECES, "tool_calls": CALLS}
)


@pytest.mark.parametrize("path", CODECS)
@given(deltas=st.lists(DELTAS, max_size=8))
def test_deltas_in_any_order_make_a_well_formed_stream(path, deltas):
    choices = [{"delta": delta} for delta in deltas] + [{"delta": {}, "finish_reason": "stop"}]
    frames = [sse.data_frame({"choices": [choice]}) for choice in choices]
    _, stream = translated(path, [*frames, sse.DONE])
    fields = ("reasoning_content", "content")
    expected = tuple("".join(delta.get(field, "") for delta in deltas) for field in fields)
    assert said_in(stream.decode()) == expected


NAMES = st.sampled_from(
    [
        *("type", "role", "content", "text", "input", "output", "source", "summary"),
        *("call_id", "name", "arguments", "thinking"),
    ]
)
WORDS = st.sampled_from(
    [
        *("user", "assistant", "text", "image", "base64", "tool_use", "tool_result", "thinking"),
        *("input_text", "input_image", "output_text", "reasoning", "function"),
        *("function_call", "function_call_output"),
    ]
)
VALUES = st.recursive(
    WORDS | st.none() | st.integers(0, 1),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=8,
)
ITEMS = st.builds(
    lambda role, kind, rest: {"role": role, "type": kind, **rest},
    WORDS,
    WORDS,
    st.dictionaries(NAMES, VALUES, max_size=4),
)
FIELDS = st.sampled_from(
    ["system", "instructions", "tools", "tool_choice", "thinking", "reasoning"]
)


@pytest.mark.parametrize("path", CODECS)
@given(items=st.lists(ITEMS, min_size=1, max_size=3), fields=st.dictionaries(FIELDS, VALUES))
def test_any_request_is_refused_or_has_a_form_for_every_build(path, items, fields):
    try:
        call, _ = read_call(CODECS[path], {"messages": items, "input": items, **fields}, {})
    except RequestError as error:
        assert error.status == 400
        return
    for dialect in DIALECTS:
        assert call.form_for(dialect, toggled=True).codec.path in (path, CHAT)
