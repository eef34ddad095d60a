"""The policy and the pool together, on a fake with speeds that a CPU cannot produce."""

import json

import pytest

from tests.support.fake_llama import answer
from tests.support.gateway import user, wait_until
from tests.support.scenes import (
    TRUSTED_DRAFTER,
    events_of,
    filler,
    next_turn,
    profiles_tried,
    route_of,
    scene,
    text_of,
)
from tests.support.virtual.gateway import serve

CLIFF = (
    *("--fake-speed", 41, "--fake-draft-speed", 71, "--fake-cliff", 4096),
    *("--fake-cliff-speed", 20, "--fake-prefill-speed", 3500),
    *("--fake-time-scale", 0.001, "--fake-tokens", 300),
)


def ask_at(gateway, depth, serial):
    return route_of(gateway.chat(f"Question {serial}. {filler(depth, f'w{serial:04}')}"))


def test_it_finds_a_cliff_with_no_rule_and_remembers_it(tmp_path):
    setup, depths = scene(tmp_path, *CLIFF), (300, 6000, 3000, 5000, 1500, 9000)
    with serve(tmp_path, setup.config) as gateway:
        routes = [(depth, ask_at(gateway, depth, n)) for n, depth in enumerate(depths * 15)]
        wrong = [(d, why) for d, (ran, why) in routes[30:] if (ran == "draft") != (d < 4096)]
        assert len(wrong) <= 6 and all(why == "explore" for _, why in wrong), routes
        rows = {row["context"]: row for row in gateway.profiles()["draft"]["speeds"]}
        assert rows[4096]["tokens_per_second"] == pytest.approx(71, rel=0.05)
        assert rows[8192]["tokens_per_second"] == pytest.approx(20, rel=0.05)
        assert set(gateway.requests()[0]["predicted"]) == {"draft", "off"}
    assert "Question" not in (gateway.state_dir / "speeds.json").read_text()
    for depth, profile in ((6000, "off"), (3000, "draft")):
        with serve(tmp_path, setup.config) as gateway:
            assert ask_at(gateway, depth, 999) == (profile, "best")


def test_rules_pins_and_requirements(tmp_path):
    setup = scene(tmp_path, draft={"max_context": 1000, "turns": "first"}, explore=False)
    with serve(tmp_path, setup.config) as gateway:
        first = gateway.chat("Hi")
        assert route_of(first) == ("draft", "best")
        assert route_of(gateway.chat(next_turn(user("Hi"), first))) == ("off", "rule")
        assert route_of(gateway.chat("Hi", logprobs=True)) == ("off", "required")
        # Lengths that would mislead an estimate: the count is made exact near the limit.
        assert route_of(gateway.chat(filler(1000, "x"), max_tokens=5)) == ("off", "rule")
        assert route_of(gateway.chat(filler(950, "lengthy"), max_tokens=5))[1] != "rule"
        assert route_of(gateway.chat(filler(950, "lengthy"), max_tokens=100))[1] == "rule"
        assert route_of(gateway.chat(filler(2000), pin="draft")) == ("draft", "pinned")
        assert route_of(gateway.chat("Hi", model="m@off")) == ("off", "pinned")
        unknown = gateway.chat("Hi", model="m@nope")
        assert unknown.status_code == 404 and "draft, off" in unknown.json()["error"]["message"]
        assert "m@draft (best), context 7, 33 tokens" in wait_until(
            lambda: "acceptance" in gateway.output() and gateway.output()
        )


def test_a_drafter_below_min_acceptance_rests(tmp_path):
    flags = ("--fake-acceptance", 0.2, "--fake-draft-speed", 4000, "--fake-tokens", 200)
    setup = scene(tmp_path, *flags, draft={"min_acceptance": 0.4}, explore=False)
    with serve(tmp_path, setup.config) as gateway:
        routes = [route_of(gateway.chat(f"Question {n}")) for n in range(8)]
    assert routes[0][0] == "draft" and routes[-1] == ("off", "rule")


@pytest.fixture
def collapsing(tmp_path, request):
    """A drafter that the gateway has every reason to trust, until a prompt says otherwise."""
    flags, settings = getattr(request, "param", ((), {}))
    setup = scene(tmp_path, *TRUSTED_DRAFTER, *flags, explore=False, **settings)
    with serve(tmp_path, setup.config) as gateway:
        for n, pin in enumerate(("off", "draft", "draft")):
            gateway.chat(f"{filler(200, f'warm{n}')} [fake tokens=100]", pin=pin)
        yield gateway


COLLAPSE = f"{filler(400)} [fake tokens=150 draft-speed=6]"


@pytest.mark.parametrize(
    ("collapsing", "stream", "switch"),
    [
        (((), {}), True, "handoff"),
        (((), {"args": "-np 1"}), False, "handoff"),
        (((), {"era": "current"}), True, "handoff"),
        (((), {"era": "ik"}), True, "toggle"),
        ((("--fake-hybrid",), {}), True, "reread"),
        (((), {"era": "old"}), True, "toggle"),
    ],
    indirect=["collapsing"],
)
def test_a_collapsing_answer_moves_midway(collapsing, stream, switch):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = collapsing.chat(COLLAPSE, max_tokens=120, **options)
    assert text_of(reply) == answer(120) and route_of(reply) == ("draft", "best")
    first, second = collapsing.requests()[0]["attempts"]
    assert first["generated_tokens"] > 0
    assert (second["profile"], second["cause"], second["switch"]) == ("off", "rescue", switch)
    last = events_of(reply)[-1] if stream else reply.json()
    direct = collapsing.chat(COLLAPSE, pin="off", max_tokens=1).json()["usage"]
    assert last["usage"]["completion_tokens"] == last["timings"]["predicted_n"] == 120
    assert last["usage"]["prompt_tokens"] == direct["prompt_tokens"]


def test_a_raw_completion_moves_too(collapsing):
    reply = collapsing.http.post("/v1/completions", json={"prompt": COLLAPSE, "stream": True})
    assert text_of(reply).split() == answer(150).split()
    assert profiles_tried(collapsing) == ["draft", "off"]


def test_any_request_moves_when_its_prefill_collapses(collapsing):
    prompt = f"{filler(600)} [fake draft-prefill-speed=20]"
    reply = collapsing.http.post("/v1/messages", json={"messages": user(prompt), "max_tokens": 50})
    assert reply.json()["content"] == [{"type": "text", "text": answer()}]
    assert profiles_tried(collapsing) == ["draft", "off"] and route_of(reply)[0] == "off"


@pytest.mark.parametrize(
    ("collapsing", "directive", "fields"),
    [
        (((), {"rescue": False}), "", {}),
        ((("--fake-no-continuation",), {}), "", {}),
        (((), {"era": "old"}), "reasoning=2", {}),
        (((), {}), "", {"grammar": 'root ::= "w"'}),
        (((), {}), "", {"model": "m@draft"}),
    ],
    indirect=["collapsing"],
)
def test_an_answer_stays_where_moving_is_unsafe_or_unwanted(collapsing, directive, fields):
    prompt = f"{filler(400)} [fake tokens=20 draft-speed=6 {directive}]"
    assert text_of(collapsing.chat(prompt, stream=True, **fields)) == answer(20)
    assert profiles_tried(collapsing) == ["draft"]


@pytest.mark.parametrize("damage", ["{", "[]", '{"format": 1, "profiles": []}', "speeds"])
def test_a_damaged_state_file_is_set_aside(tmp_path, damage):
    setup, path = scene(tmp_path), tmp_path / "state" / "speeds.json"
    path.parent.mkdir()
    if damage == "speeds":
        with serve(tmp_path, setup.config):
            pass
        stored = json.loads(path.read_text())
        next(iter(stored["profiles"].values()))["speeds"] = ["nonsense"]
        damage = json.dumps(stored)
    path.write_text(damage)
    with serve(tmp_path, setup.config) as gateway:
        assert text_of(gateway.chat("Hi")) == answer()
    [aside] = path.parent.glob("speeds.json.damaged-*")
    assert aside.read_text() == damage and "is damaged" in gateway.output()
    assert json.loads(path.read_text())["format"] == 1


def test_a_state_file_of_a_newer_release_is_left_alone(tmp_path):
    path = tmp_path / "state" / "speeds.json"
    path.parent.mkdir()
    path.write_text('{"format": 99}')
    with serve(tmp_path, scene(tmp_path).config) as gateway:
        assert text_of(gateway.chat("Hi")) == answer()
    assert path.read_text() == '{"format": 99}' and "newer draftgate" in gateway.output()
