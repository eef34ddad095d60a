"""What a client gets through the gateway is what it gets from llama-server itself."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support import real
from tests.support.apis import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PATHS,
    RESPONSES,
    comparable,
    request_for,
)
from tests.support.gateway import user

pytestmark = pytest.mark.real

SCHEMA = {"type": "object", "properties": {"on": {"enum": [1]}}, "required": ["on"]}
TOOL = {"name": "lamp", "parameters": SCHEMA | {"additionalProperties": False}}
ONE_CALL = {"tool_choice": "required", "logit_bias": {"2": 100}}  # 2 ends the turn
CALLING = {
    CHAT: {"tools": [{"type": "function", "function": TOOL}], **ONE_CALL},
    RESPONSES: {"tools": [{"type": "function", **TOOL}], **ONE_CALL},
    MESSAGES: {
        "tools": [{"name": "lamp", "input_schema": TOOL["parameters"]}],
        "tool_choice": {"type": "any"},
    },
}
PREFILLED = [*user("Count."), {"role": "assistant", "content": "1, 2,"}]
COUNTING = {"prompt": "1, 2, 3, 4", "max_tokens": 4}
CASES = {
    **{path.rpartition("v1/")[2]: (path, request_for(path, "Hi", 3)) for path in PATHS},
    "usage": (CHAT, request_for(CHAT, "Hi", 2, stream_options={"include_usage": True})),
    "split characters": (CHAT, request_for(CHAT, "Hi", grammar='root ::= "é🙂"')),
    "logprobs": (CHAT, request_for(CHAT, "Hi", 2, logprobs=True, top_logprobs=2)),
    "raw logprobs": (COMPLETIONS, request_for(COMPLETIONS, "Hi", 2, logprobs=2)),
    "prefill": (CHAT, {"messages": PREFILLED, "max_tokens": 2}),
    "prefill in messages": (MESSAGES, {"messages": PREFILLED, "max_tokens": 2}),
    "stop": (COMPLETIONS, COUNTING | {"stop": ["5"]}),
    "stop in messages": (MESSAGES, request_for(MESSAGES, "Hi", 6, stop_sequences=["e", "o"])),
    "cut inside a stop string": (COMPLETIONS, COUNTING | {"stop": [",X"]}),
    "too many choices": (CHAT, request_for(CHAT, "Hi", 2, n=9)),
    "bad content": (CHAT, {"messages": [{"role": "user", "content": 5}]}),
    **{f"overflow {path}": (path, request_for(path, "x " * 900, 2)) for path in PATHS},
}


@pytest.fixture(scope="module")
def both(real_gateway, real_args):
    """Sends one request both ways at once."""
    with (
        real.direct_server(*real_args) as direct,
        httpx.Client(headers={"connection": "close"}, timeout=120, trust_env=False) as http,
        ThreadPoolExecutor(2) as threads,
    ):

        def send(to, path, body):
            # A slot of ik_llama.cpp keeps its cache and its logit_bias, so each is overwritten.
            blank = {"prompt": "~", "n_predict": 1, "logit_bias": []}
            for pin in ("smol@ngram", "smol@off") if real.ERA == "ik" else ():
                http.post(f"{to.url}/completion", json=blank | {"model": pin})
            return http.post(to.url + path, json=body)

        yield lambda path, body: list(
            threads.map(lambda to: send(to, path, body), (real_gateway, direct))
        )


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("case", CASES)
def test_replies_are_equal(both, case, stream):
    path, body = CASES[case]
    through, direct = both(path, body | {"stream": stream})
    refused = case.startswith(("too many", "bad", "overflow"))
    # ik_llama.cpp refuses other things, such as a prefill under this template, with other statuses.
    if not (real.ERA == "ik" and (refused or case.startswith("prefill"))):
        assert direct.status_code == (400 if refused else 200), direct.text
    if direct.status_code == 500:  # for a malformed request, which an agent would send for ever
        assert through.status_code == 400
        assert through.json()["error"]["message"] == direct.json()["error"]["message"]
        return
    through, direct = comparable(through), comparable(direct)
    if case == "stop" and stream:
        # The stop word's chunk has timings too. On a drafter they pass for those of every token,
        # which the gateway asks for and removes.
        for chunk in through[-1][-3:-2] + direct[-1][-3:-2]:
            chunk.pop("timings", None)
    assert through == direct


@pytest.mark.skipif(real.ERA == "ik", reason="it gives one choice")
def test_several_choices_are_equal(both):
    through, direct = both(CHAT, request_for(CHAT, "Hi", 2, n=2))
    assert len(through.json()["choices"]) == 2
    assert comparable(through) == comparable(direct)

    streams = [comparable(r)[-1] for r in both(CHAT, request_for(CHAT, "Hi", 2, n=2, stream=True))]
    # The two choices interleave as the slots happen to run.
    through, direct = (sorted(str(event["choices"]) for event in each[:-1]) for each in streams)
    assert through == direct
    assert streams[0][-1] == "[DONE]"


@pytest.mark.parametrize("path", CALLING)
def test_reasoning_and_tool_calls_are_rebuilt(both, path):
    through, direct = both(path, request_for(path, "Hi", 40, **CALLING[path]))
    reasoning = {CHAT: "reasoning_content", RESPONSES: "reasoning_text", MESSAGES: "thinking"}
    assert reasoning[path] in direct.text
    assert '"name":"lamp"' in direct.text
    assert comparable(through) == comparable(direct)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"content": "Héllo"}),
        ("/detokenize", {"tokens": [504, 905]}),
        ("/apply-template", {"messages": user("Hi")}),
        ("/v1/messages/count_tokens", {"messages": user("Hi")}),
        ("/completion", {"prompt": "Hi", "n_predict": 2, "response_fields": ["content"]}),
        ("/infill", {"input_prefix": "a", "input_suffix": "b"}),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}),
    ],
)
def test_other_routes_are_passed_on(both, path, body):
    through, direct = both(path, body)
    assert comparable(through) == comparable(direct)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [{"content": "no role"}]}),
        (CHAT, {"messages": user([{"type": "text"}])}),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}, *user("Hi")]}),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": "x"}, *user("Hi")]}),
        (CHAT, {"messages": user("Hi"), "tools": {}}),
        (CHAT, {"messages": user("Hi"), "tools": [{"type": "function", "function": {}}]}),
        (MESSAGES, {"messages": user([{"type": "text", "text": 4}])}),
        (MESSAGES, {}),
        ("/v1/messages/count_tokens", {}),
    ],
)
def test_a_malformed_request_gets_400_where_llama_server_gives_500(both, path, body):
    assert [reply.status_code for reply in both(path, body)] == [400, 500]
