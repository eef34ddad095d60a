"""An agent's history makes the same prompt through the gateway as on the server's own API.

The tiny model's greedy answer depends on every token of its prompt.
"""

from pathlib import Path

import httpx
import pytest

from tests.support import real
from tests.support.apis import MESSAGES, RESPONSES, comparable
from tests.support.gateway import serve, user

pytestmark = pytest.mark.real


def text(words, kind="text"):
    return {"type": kind, "text": words}


def item(role, words, kind):
    return {"type": "message", "role": role, "content": [text(words, kind)]}


def use(number):
    return {
        "type": "tool_use",
        "id": f"t{number}",
        "name": "read",
        "input": {"z": number, "a": "é"},
    }


def result(number, content):
    return {"type": "tool_result", "tool_use_id": f"t{number}", "content": content}


def call(number):
    arguments = f'{{"z": {number}}}'
    return {
        "type": "function_call",
        "call_id": f"c{number}",
        "name": "read",
        "arguments": arguments,
    }


def output(number, content):
    return {"type": "function_call_output", "call_id": f"c{number}", "output": content}


def said(*blocks):
    return {"role": "assistant", "content": list(blocks)}


SCHEMA = {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"type": "string"}}}
THINKING = {"type": "thinking", "thinking": "Let me see.", "signature": ""}
REASONING = {"type": "reasoning", "summary": [], "content": [text("Hm.", "reasoning_text")]}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
ASKED, ANSWERED = item("user", "Read it.", "input_text"), item("assistant", "Yes.", "output_text")
CASES = {
    "system blocks": {"system": [text("One. "), text("Two.") | {"cache_control": {}}]},
    "template settings": {"chat_template_kwargs": {"mood": "calm"}},
    "dropped fields": {"repeat_penalty": 9, "logit_bias": {"2": 100}, "metadata": {"user_id": "u"}},
    "tools": {"tools": [{"name": "read", "description": "Reads.", "input_schema": SCHEMA}]},
    "tool turns": {
        "messages": [
            *user([text("Read "), text("it.")]),
            said(THINKING, text("Yes."), use(1), use(2)),
            *user([result(1, "one"), result(2, [text("tw"), text("o")]), text("Go on.")]),
            said({"type": "redacted_thinking", "data": "x"}, use(3)),
            *user([result(3, None)]),
        ]
    },
    "a picture in a result": {
        "messages": [*user("Look."), said(use(1)), *user([result(1, [text("Here."), PICTURE])])]
    },
    "a stop sequence": {"stop_sequences": ["e"], "max_tokens": 20},
    "instructions": {
        "instructions": "Be brief.",
        "input": [item("developer", "A", "input_text"), ASKED],
    },
    "effort": {"input": "Hi", "reasoning": {"effort": "low", "summary": "auto"}, "store": False},
    "functions": {
        "input": "Hi",
        "tools": [{"type": "function", "name": "read", "parameters": SCHEMA}],
    },
    "reasoning and text": {"input": [ASKED, REASONING, ANSWERED, ASKED]},
    "reasoning and calls": {
        "input": [ASKED, REASONING, call(1), call(2), output(1, "one"), output(2, "two")]
    },
    "text and a call": {
        "input": [ASKED, REASONING, ANSWERED, call(1), output(1, [text("one", "input_text")])]
    },
    "an unknown item": {"input": [ASKED, {"type": "web_search_call"}, ASKED]},
}


@pytest.fixture(scope="module", params=real.ERAS)
def era(request):
    return request.param


@pytest.fixture(scope="module")
def both(era, tmp_path_factory):
    args = ["-m", real.tiny_model("window"), "-t", "1", "-c", "1024", "-np", "1", "--temp", "0"]
    args += ["--jinja", "--chat-template-file", Path(__file__).with_name("everything.jinja")]
    args += ["--cache-ram", "0"]
    config = {"llama_server": real.llama_server(era), "models": {"m": {"args": args}}}
    with (
        serve(tmp_path_factory.mktemp("conversion"), config) as gateway,
        real.direct_server(*args, era=era) as direct,
        httpx.Client(headers={"connection": "close"}, timeout=120, trust_env=False) as http,
    ):

        def send(to, path, body):
            http.post(f"{to.url}/completion", json={"prompt": "~", "n_predict": 1})  # no cache
            return http.post(to.url + path, json=body)

        yield lambda path, body: [send(to, path, body) for to in (gateway, direct)]


@pytest.mark.parametrize("case", CASES)
def test_the_reply_is_the_servers_own(both, era, case):
    path = RESPONSES if "input" in CASES[case] else MESSAGES
    usual = (
        {"max_output_tokens": 4} if path == RESPONSES else {"messages": user("Hi"), "max_tokens": 4}
    )
    through, direct = both(path, usual | CASES[case])
    if case == "a picture in a result" and era == "current":  # which wants a projector
        assert through.json()["error"]["message"] == direct.json()["error"]["message"]
    elif era == "old" and case in ("reasoning and text", "text and a call"):
        ours, theirs = (reply.json()["usage"]["input_tokens"] for reply in (through, direct))
        assert (
            ours > theirs
        )  # b8646 loses the text that follows reasoning, and the gateway does not
    else:
        assert (direct.status_code == 200) == (case != "an unknown item"), direct.text
        assert comparable(through) == comparable(direct)
