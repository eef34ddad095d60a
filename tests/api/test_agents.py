"""/v1/messages and /v1/responses are measured, switched and continued as chat is."""

import pytest

from tests.api.agents import ask, drafts_of
from tests.support.apis import (
    AGENT_PATHS,
    CHAT,
    MESSAGES,
    PATHS,
    RESPONSES,
    arguments_in,
    events,
    said_in,
    usage_in,
)
from tests.support.fake_llama import answer
from tests.support.gateway import user
from tests.support.scenes import filler, profiles_tried, scene
from tests.support.virtual.gateway import Threads, serve


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """A request starts on the drafter, and only there do faults strike."""
    folder = tmp_path_factory.mktemp("agents")
    flags = ("--fake-draft-speed", 20_000, "--fake-fault-when-drafting")
    setup = scene(folder, *flags, args="-c 4096", explore=False, rescue=False)
    with serve(folder, setup.config) as running:
        running.setup = setup
        yield running


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", PATHS)
def test_every_api_is_measured_by_the_servers_own_count(gateway, path, stream):
    before = gateway.metric("draft_accepted_tokens_total")
    ask(gateway, path, f"{path} {stream}", stream=stream)
    sent = gateway.setup.received(CHAT if path in AGENT_PATHS else path)
    timings, record = sent[-1]["timings"], gateway.requests()[0]
    assert record["acceptance"] == timings["draft_n_accepted"] / timings["draft_n"]
    assert record["tokens_per_second"] == pytest.approx(20_000, rel=0.01)
    assert gateway.metric("draft_accepted_tokens_total") - before == timings["draft_n_accepted"]


@pytest.mark.parametrize("after", [0, 4, 10, 11, 20], ids=lambda n: f"after {n} tokens")
@pytest.mark.parametrize("path", AGENT_PATHS)
def test_a_stream_outlives_its_backend_in_its_thinking_or_its_text(gateway, path, after):
    prompt = f"[fake reasoning=10 tokens=30 drop-on=* fault-after={after}]"
    reply = ask(gateway, path, prompt, 35)
    assert profiles_tried(gateway) == ["draft", "off"]
    assert bool(drafts_of(gateway)[0]) == bool(after)
    thinking, text = said_in(reply.text)
    assert thinking == answer(10, "r") and text == answer(len(text.split()))
    unbroken = ask(gateway, path, prompt, 35, model="m@off").text
    assert usage_in(reply.text) == usage_in(unbroken) and len(text.split()) > 20


@pytest.mark.parametrize(("thoughts", "words"), [(0, 0), (3, 0), (2, 3)])
@pytest.mark.parametrize("path", [CHAT, *AGENT_PATHS])
def test_a_stream_outlives_its_backend_inside_a_tool_call(gateway, path, thoughts, words):
    fault = f"drop-on=* fault-after={thoughts + words + 2}"
    prompt = f"[fake reasoning={thoughts} tokens={words} tool {fault}]"
    reply = ask(gateway, path, prompt)
    assert profiles_tried(gateway) == ["draft", "off"]
    assert arguments_in(reply.text) == '{"city":"Paris"}'
    unbroken = ask(gateway, path, prompt, model="m@off").text
    assert len(events(reply.text)) == len(events(unbroken))
    if path != CHAT:
        assert said_in(reply.text) == said_in(unbroken)


def test_a_forced_call_is_written_anew_too(gateway):
    prompt = "[fake tokens=0 drop-on=* fault-after=2]"
    tools = [{"name": "f", "input_schema": {}}]
    reply = ask(gateway, MESSAGES, prompt, tools=tools, tool_choice={"type": "any"})
    assert profiles_tried(gateway) == ["draft", "off"]
    assert arguments_in(reply.text) == '{"city":"Paris"}'


@pytest.mark.parametrize("path", AGENT_PATHS)
def test_a_tool_call_may_follow_the_seam(gateway, path):
    reply = ask(gateway, path, "[fake tokens=6 tool drop-on=* fault-after=3]")
    assert said_in(reply.text) == ("", answer(6)) and "get_weather" in reply.text
    assert profiles_tried(gateway) == ["draft", "off"]


def test_a_prefilled_answer_has_its_prompts_size_at_its_start(gateway):
    body = {"messages": [*user("Go"), {"role": "assistant", "content": "w0"}], "model": "m@off"}
    counted = gateway.http.post(f"{MESSAGES}/count_tokens", json=body).json()["input_tokens"]
    assert usage_in(gateway.http.post(MESSAGES, json=body | {"stream": True}).text)[0] == counted


@pytest.mark.parametrize(
    ("path", "fields"),
    [(MESSAGES, {"stop_sequences": ["END"]}), (RESPONSES, {"previous_response_id": "resp_1"})],
)
def test_what_only_its_own_api_can_answer_is_sent_there(gateway, path, fields):
    ask(gateway, path, "Hi", **fields)
    assert fields.items() <= gateway.setup.received(path)[-1]["body"].items()


def test_arguments_that_were_cut_short_are_refused_after_one_attempt(gateway):
    call = {"type": "function_call", "call_id": "1", "name": "save", "arguments": '{"text": "ha'}
    result = {"type": "function_call_output", "call_id": "1", "output": "bad arguments"}
    reply = gateway.http.post(RESPONSES, json={"input": [*user("Save it."), call, result]})
    assert reply.status_code == 400 and "arguments" in reply.json()["error"]["message"]
    assert len(profiles_tried(gateway)) == 1


def test_requests_that_would_not_fit_together_take_turns(gateway):
    def ask_at_length(number):
        text = f"{filler(2500, f'big{number}')} [fake speed=300]"
        return ask(gateway, MESSAGES, text, 32_000, model="m@off")

    with Threads(3) as threads:
        replies = list(threads.map(ask_at_length, range(3)))
    assert [said_in(reply.text)[1] for reply in replies] == [answer()] * 3
    assert [len(record["attempts"]) for record in gateway.requests()[:3]] == [1, 1, 1]
