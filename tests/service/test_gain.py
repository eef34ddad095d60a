"""The gain that a gateway claims, beside the speeds that the fake llama-server was given."""

import pytest

from tests.support.gateway import serve, user
from tests.support.scenes import filler, next_turn, route_of, scene

NOMINAL = ["--fake-speed", "60", "--fake-tokens", "100", "--fake-time-scale", "0"]
SLOW_DRAFTER = ["--fake-draft-speed", "20"]


def ask(gateway, requests):
    return [route_of(gateway.chat(filler(200, f"q{number}")))[0] for number in range(requests)]


def test_a_gain_is_shown_everywhere_and_kept_until_the_command_changes(tmp_path):
    # A second of reading, so that a pause of this machine does not pass for a collapsed prefill.
    setup = scene(tmp_path, *NOMINAL, "--fake-prefill-speed", "200", drafting=SLOW_DRAFTER)
    with serve(tmp_path, setup.config) as gateway:
        assert gateway.model()["gain"]["ratio"] is None
        profiles = ask(gateway, 12)
        gateway.chat("A pinned request is no part of it.", pin="draft")
        gain = gateway.model()["gain"]
        seconds = {"off": 1 + 100 / 60, "draft": 1 + 100 / 20}
        true = seconds["draft"] * len(profiles) / sum(map(seconds.get, profiles))
        assert (gain["against"], gain["requests"]) == ("draft", 12)
        assert gain["ratio"] == pytest.approx(true, rel=0.1) and true > 1.5
        served = gateway.metric("served_seconds_total")
        for against, ratio in (("command", gain["ratio"]), ("off", gain["ratio_to_off"])):
            reference = gateway.metric("reference_seconds_total", against=against)
            assert reference / served == pytest.approx(ratio, abs=0.01)
        assert "-md" not in gateway.model()["best_command"].split()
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
        reply = gateway.chat(messages, pin="draft")
        assert route_of(gateway.chat(next_turn(messages, reply)))[0] == "off"
        gain = gateway.model()["gain"]
        # The bare command would have read the 3,000 tokens once, in 3 s, and loaded nothing.
        assert gain["seconds_saved"] < -2.5 and gain["ratio"] < 0.8
        assert "lost over 1 request" in gain["verdict"]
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
        served = gateway.metric("served_seconds_total")
        reference = gateway.metric("reference_seconds_total", against="command")
        assert served == pytest.approx(reference) and served > 0
