"""What agents' requests teach a fresh gateway, and how it switches profiles for them."""

import pytest

from tests.api.agents import ask, drafts_of
from tests.support.apis import (
    MESSAGES,
    PATHS,
    RESPONSES,
    events,
    said_in,
)
from tests.support.fake_llama import answer
from tests.support.gateway import user
from tests.support.scenes import TRUSTED_DRAFTER, filler, profiles_tried, route_of, scene
from tests.support.virtual.gateway import Threads, serve


@pytest.mark.parametrize("stream", [True, False])
def test_answers_that_outgrow_their_shared_cache_go_on_alone(tmp_path, stream):
    def ask_for_much(number):
        text = f"{filler(900, f'g{number}')} [fake tokens=3000 speed=2500]"
        return ask(gateway, RESPONSES, text, model="m@off", stream=stream)

    # A gateway that had seen answers this long would let them take turns.
    with serve(tmp_path, scene(tmp_path, args="-c 4096").config) as gateway:
        with Threads(2) as threads:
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
