"""/v1/messages and /v1/responses are measured, switched and continued as chat is."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.apis import (
    AGENT_PATHS,
    CHAT,
    MESSAGES,
    PATHS,
    RESPONSES,
    arguments_in,
    events,
    request_for,
    said_in,
    usage_in,
)
from tests.support.fake_llama import answer
from tests.support.gateway import serve, user, wait_until
from tests.support.scenes import TRUSTED_DRAFTER, filler, profiles_tried, route_of, scene
from tests.support.scripted import scripted_server


def ask(gateway, path, text, limit=None, **fields):
    return gateway.http.post(path, json=request_for(path, text, limit, **{"stream": True} | fields))


def drafts_of(gateway):
    return [attempt["drafted_tokens"] for attempt in gateway.requests()[0]["attempts"]]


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

    with ThreadPoolExecutor(3) as threads:
        replies = list(threads.map(ask_at_length, range(3)))
    assert [said_in(reply.text)[1] for reply in replies] == [answer()] * 3
    assert [len(record["attempts"]) for record in gateway.requests()[:3]] == [1, 1, 1]


@pytest.mark.parametrize("stream", [True, False])
def test_answers_that_outgrow_their_shared_cache_go_on_alone(tmp_path, stream):
    def ask_for_much(number):
        text = f"{filler(900, f'g{number}')} [fake tokens=3000 speed=2500]"
        return ask(gateway, RESPONSES, text, model="m@off", stream=stream)

    # A gateway of its own, as one that has seen answers this long lets them take turns.
    with serve(tmp_path, scene(tmp_path, args="-c 4096").config) as gateway:
        with ThreadPoolExecutor(2) as threads:
            replies = list(threads.map(ask_for_much, range(2)))
        assert [len(record["attempts"]) for record in gateway.requests()] == [2, 2]
        assert gateway.metric("backend_restarts_total") == 0
    for reply in replies:
        whole = (
            said_in(reply.text)[1] if stream else reply.json()["output"][0]["content"][0]["text"]
        )
        assert whole == answer(3000)


@pytest.mark.parametrize("era", ["old", "ik"])
def test_the_toggle_holds_on_every_api(tmp_path, era):
    setup = scene(tmp_path, era=era, explore=False)
    with serve(tmp_path, setup.config) as gateway:
        cases = [(path, {}) for path in PATHS] + [(MESSAGES, {"stop_sequences": ["END"]})]
        for path, fields in cases:
            for profile in ("draft", "off"):
                ask(gateway, path, "Hi", model=f"m@{profile}", **fields)
                timings = setup.received(None)[-1]["timings"]
                assert ("draft_n" in timings) == (profile == "draft"), (path, fields)
        assert len(setup.launches()) == 1


def test_an_off_that_drafts_is_not_learned_as_off(tmp_path):
    with serve(tmp_path, scene(tmp_path, era="old", explore=False).config) as gateway:
        learned = gateway.profiles()["off"]["speeds"]
        ask(gateway, MESSAGES, "[fake era=new tokens=200]", model="m@off")  # ignores the toggle
        assert drafts_of(gateway)[0] and gateway.profiles()["off"]["speeds"] == learned
        assert gateway.metric("attempts_total", profile="off", speculation="off") == 0
        ask(gateway, MESSAGES, "[fake era=new tokens=200]", model="m@off")
        assert drafts_of(gateway) == [0] and gateway.profiles()["off"]["backend"] == "off"


@pytest.fixture
def trusting(tmp_path):
    """Of its drafter, until a prompt says otherwise."""
    with serve(tmp_path, scene(tmp_path, *TRUSTED_DRAFTER, explore=False).config) as gateway:
        for n, pin in enumerate(("off", "draft", "draft")):
            gateway.chat(f"{filler(200, f'warm{n}')} [fake tokens=100]", pin=pin)
        yield gateway


@pytest.mark.parametrize(("path", "thoughts"), [(MESSAGES, 100), (RESPONSES, 0)])
def test_a_collapsing_answer_is_rescued(trusting, path, thoughts):
    reply = ask(
        trusting, path, f"{filler(400)} [fake reasoning={thoughts} tokens=99 draft-speed=6]"
    )
    assert said_in(reply.text) == (answer(thoughts, "r"), answer(99))
    record = trusting.requests()[0]
    first, second = record["attempts"]
    assert 0 < first["generated_tokens"] < 99 and second["cause"] == "rescue"
    assert first["drafted_tokens"] and record["acceptance"] == pytest.approx(0.7, abs=0.3)


def test_a_collapse_inside_a_tool_call_counts_for_the_next_turn(tmp_path):
    flags = ("--fake-speed", 300, "--fake-draft-speed", 900, "--fake-call", "f:" + "1" * 400)
    setup = scene(tmp_path, *flags, explore=False, tool_call_hold=0)
    with serve(tmp_path, setup.config) as gateway:
        for n, pin in enumerate(("off", "draft")):
            gateway.chat(f"{filler(200, f'warm{n}')} [fake tokens=100]", pin=pin)
        tools = [{"name": "f", "input_schema": {}}]
        talk = user(f"{filler(200)} [fake tokens=0 draft-speed=20 drop-on=* fault-after=40]")
        broken = gateway.http.post(
            MESSAGES, json={"messages": talk, "tools": tools, "stream": True}
        )
        assert events(broken.text)[-1]["type"] == "error" and profiles_tried(gateway) == ["draft"]
        talk += [{"role": "assistant", "content": "Oh."}, *user("Again. [fake tokens=5]")]
        assert (
            route_of(gateway.http.post(MESSAGES, json={"messages": talk, "tools": tools}))[0]
            == "off"
        )


def test_the_servers_own_pings_do_not_put_off_the_heartbeat(tmp_path):
    def pings(*_):
        while not has_beaten:
            yield b":\n\n"
            time.sleep(0.02)
        yield b'data: {"choices":[{"delta":{"content":"w0"},"finish_reason":"stop"}]}\n\n'

    with scripted_server(llama=True) as backend:
        backend.script = lambda *_: (200, "text/event-stream", pings())
        models = {"m": {"profiles": {"off": {"url": backend.url}}}}
        with serve(tmp_path, {"models": models, "heartbeat": 0.3}) as gateway:
            for path in AGENT_PATHS:
                has_beaten, lines = False, []
                body = request_for(path, "Hi", stream=True)
                with gateway.http.stream("POST", path, json=body) as reply:
                    for line in reply.iter_lines():
                        assert not line.startswith(":")
                        lines.append(line)
                        has_beaten = sum(each.startswith("data:") for each in lines) >= 2
                assert said_in("\n".join(lines)) == ("", "w0")
            assert wait_until(gateway.requests)[0]["outcome"] == "ok"
