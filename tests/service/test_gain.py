"""The gain that a gateway claims, beside the speeds that the fake llama-server was given."""

import pytest

from tests.support.gateway import user
from tests.support.scenes import filler, next_turn, route_of, scene
from tests.support.virtual.gateway import serve

NOMINAL = ["--fake-speed", "60", "--fake-tokens", "100", "--fake-time-scale", "0"]
SLOW_DRAFTER = ["--fake-draft-speed", "20"]


def ask(gateway, requests):
    return [route_of(gateway.chat(filler(200, f"q{number}")))[0] for number in range(requests)]


def tune(gateway):
    gateway.http.post("/draftgate/search", json={}, timeout=60).raise_for_status()
    return gateway.model()["gain"]


def test_a_gain_is_shown_everywhere_and_kept_until_the_command_changes(tmp_path):
    setup = scene(tmp_path, *NOMINAL, "--fake-prefill-speed", "200", drafting=SLOW_DRAFTER)
    with serve(tmp_path, setup.config) as gateway:
        profiles = ask(gateway, 12)
        gateway.chat("A pinned request is no part of it.", pin="draft")
        gain = gateway.model()["gain"]
        assert (gain["ratio"], gain["pending_requests"]) == (None, profiles.count("off"))
        assert "run `draftgate tune`" in gain["verdict"]
        assert gateway.metric("served_seconds_total") == 0

        gain = tune(gateway)
        seconds = {"off": 1 + 100 / 60, "draft": 1 + 100 / 20}
        true = seconds["draft"] * len(profiles) / sum(map(seconds.get, profiles))
        assert (gain["against"], gain["requests"], gain["pending_requests"]) == ("draft", 12, 0)
        assert gain["audited_requests"] + gain["estimated_requests"] == profiles.count("off")
        assert 1.5 < gain["low"] < true < gain["high"] < 1.1 * true
        served = gateway.metric("served_seconds_total")
        reference = gateway.metric("reference_seconds_total", against="command")
        assert reference / served == pytest.approx(gain["ratio"], abs=0.01)
        assert gateway.metric("reference_seconds_total", against="off") == served
        assert "-md" not in gateway.model()["best_command"].split()
        assert len(gateway.requests()) == gateway.metric("requests_total") == 13
    assert gateway.output().rstrip().endswith(f"m: {gain['verdict']}")

    with serve(tmp_path, setup.config) as gateway:
        assert gateway.model()["gain"] == gain
        setup.model["profiles"]["draft"]["args"] += ["--spec-draft-n-max", "5"]
        gateway.reload(setup.config)
        assert gateway.model()["gain"]["requests"] == 0


def test_a_swap_and_its_re_read_count_as_a_loss(tmp_path):
    reading = ["--fake-prefill-speed", "1000", "--fake-hybrid"]
    rule = {"turns": "first"}
    setup = scene(tmp_path, *NOMINAL, *reading, draft=rule, alone=True, explore=False)
    with serve(tmp_path, setup.config) as gateway:
        messages = user(filler(3000))
        reply = gateway.chat(messages)
        assert route_of(gateway.chat(next_turn(messages, reply)))[0] == "off"
        # The bare command would have read the 3,000 tokens once, in 3 s, and loaded nothing.
        assert gateway.model()["gain"]["waited_seconds"] > 3
        gain = tune(gateway)
        assert gain["seconds_saved"] < -2.5 and gain["high"] < 0.9 and "lost" in gain["verdict"]
        assert gateway.requests()[0]["not_loaded"] == ["off"]


@pytest.mark.parametrize("asked_by", ["unload", "reload"])
def test_a_load_that_the_user_asked_for_is_no_loss(tmp_path, asked_by):
    slow_load = ["--fake-load-seconds", "0.5", "--fake-draft-speed", "120"]
    setup = scene(tmp_path, *NOMINAL, drafting=slow_load, alone=True, explore=False)
    with serve(tmp_path, setup.config) as gateway:
        talk = user(filler(2000))
        talk = next_turn(talk, gateway.chat(talk))
        if asked_by == "unload":
            gateway.http.post("/draftgate/unload", json={}).raise_for_status()
        else:
            setup.model["profiles"]["draft"]["args"] += ["--spec-draft-n-max", "5"]
            gateway.reload(setup.config)
        assert ask(gateway, 1) == ["draft"]
        assert gateway.chat(talk).json()["timings"]["prompt_n"] > 2000
        gain = gateway.model()["gain"]
        assert gain["waited_seconds"] == 0 and gain["requests"] >= 2
