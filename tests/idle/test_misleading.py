"""Cases in which a gateway might crown the wrong config, or claim a gain that it did not make."""

import re

import pytest

from tests.support.gateway import user, wait_until
from tests.support.scenes import filler, next_turn, route_of
from tests.support.searches import replays, searching, wait_for_the_end
from tests.support.virtual.gateway import Threads, serve

HEAD = "--spec-type draft-mtp --spec-draft-n-max 3"


def ask(gateway, count, **fields):
    """Each begins a conversation of its own."""
    names = (f"q{len(gateway.requests())}" for _ in range(count))
    return [route_of(gateway.chat(filler(50, name), **fields))[0] for name in names]


def head_or_off(tmp_path, *flags, **settings):
    """The command uses the head, and `off` is its only rival."""
    setup = searching(tmp_path, *flags, **settings)
    setup.model.update(search=False, profiles={"mine": {"args": HEAD}})
    return setup


@pytest.mark.parametrize(
    ("quirk", "era", "reason"),
    [
        (
            ["--fake-slashes-from", 20, "--fake-near-ties", 7],
            "new",
            "token 21 of one was no near-tie",
        ),
        (["--fake-breaks-calls"], "new", "it broke a tool call that off made whole"),
        (
            ["--fake-slashes-from", 20, "--fake-near-ties", 7],
            "ik",
            "token 21 of one was no near-tie",
        ),
    ],
    ids=["nonsense", "broken calls", "nonsense on ik"],
)
def test_a_fast_drafter_with_wrong_answers_is_dropped_with_the_reason(tmp_path, quirk, era, reason):
    setup = searching(tmp_path, *quirk, "--fake-tool", "--fake-draft-speed", 120, era=era)
    with serve(tmp_path, setup.config) as gateway:
        search = wait_for_the_end(gateway)
        assert search["winner"] == ask(gateway, 1)[0] == "off"
        assert search["dropped"] and all(reason in each["reason"] for each in search["dropped"])


def test_a_drafter_that_differs_only_at_near_ties_is_crowned(tmp_path):
    setup = searching(tmp_path, "--fake-near-ties", 7, "--fake-tokens", 100)
    with serve(tmp_path, setup.config) as gateway:
        wait_until(lambda: "checking the answers of mtp-n3" in gateway.output(), 60, gateway.output)
        wait_until(lambda: gateway.model()["search"]["winner"] == "mtp-n3", 60, gateway.output)
        assert "W7" in gateway.chat("Hello").json()["choices"][0]["message"]["content"]


def test_the_status_names_the_users_own_drafter_if_its_answers_are_wrong(tmp_path):
    setup = head_or_off(tmp_path, "--fake-slashes-from", 20)
    with serve(tmp_path, setup.config) as gateway:
        assert wait_for_the_end(gateway)["winner"] == "mine"
        assert (
            "Your profile mine may be broken, as its answers differ" in gateway.model()["advice"][0]
        )


def test_traffic_of_four_streams_is_replayed_as_four(tmp_path):
    flags = "--fake-busy-speed", 40, "--fake-time-scale", 0.1, "--fake-tokens", 80
    setup = head_or_off(tmp_path, *flags, args="-np 4", idle_after=1)
    with serve(tmp_path, setup.config) as gateway, Threads(4) as streams:
        list(streams.map(lambda n: gateway.chat(filler(50, f"q{n}"), pin="mine"), range(24)))
        assert wait_for_the_end(gateway)["winner"] == "off"
        assert ask(gateway, 1) == ["off"]


def test_an_impatient_users_wait_is_billed_and_idle_work_stops_at_its_budget(tmp_path, monkeypatch):
    monkeypatch.setattr("draftgate.search.budget.BREAK", 12.0)
    reading = "--fake-prefill-speed", 1000, "--fake-hybrid", "--fake-load-seconds", 0.5
    setup = searching(tmp_path, *reading, head=["--fake-load-seconds", 3600], idle_after=0.2)
    with serve(tmp_path, setup.config) as gateway:
        talk = user(filler(2000))
        talk = next_turn(talk, gateway.chat(talk))
        wait_until(lambda: any("draft-mtp" in launch.argv for launch in setup.launches()), 60)
        reply = gateway.chat(talk)
        gain = gateway.model()["gain"]
        # It has waited for a load, and for 2,000 tokens to be read again.
        assert reply.json()["timings"]["cache_n"] == 0 and gain["waited_seconds"] >= 2.5
        assert (gain["ratio"] or 0) < 1 and "saved" not in gain["verdict"]
        attempt = gateway.model()["search"]["next_attempt"]
        assert attempt["seconds"] > 10 and re.search("over its budget of 1%", attempt["why"])

        # Nothing has been compared yet, so there is one more try after a break.
        launches = len(setup.launches())
        wait_until(lambda: len(setup.launches()) > launches)
        gateway.chat(next_turn(talk, reply))
        attempt = gateway.model()["search"]["next_attempt"]
        assert attempt["seconds"] > 3600 and re.search("over its budget of 1%", attempt["why"])


def test_one_request_with_logprobs_does_not_unseat_the_winner(tmp_path):
    setup = head_or_off(tmp_path)
    with serve(tmp_path, setup.config) as gateway:
        assert wait_for_the_end(gateway)["winner"] == "mine"
        gateway.reload(setup.config | {"idle_after": "never"})
        assert ask(gateway, 1) + ask(gateway, 1, logprobs=True) + ask(gateway, 2) == [
            *("mine", "off", "mine", "mine")
        ]


def test_the_table_of_speeds_holds_the_users_requests_and_no_replay(tmp_path):
    setup = searching(tmp_path, idle_after=0.5)
    with serve(tmp_path, setup.config) as gateway:
        ask(gateway, 2)
        wait_for_the_end(gateway)
        counts = {
            name: sum(row["requests"] for row in profile["speeds"])
            for name, profile in gateway.profiles().items()
        }
    assert replays(setup.binary) and {name: n for name, n in counts.items() if n} == {"off": 2}
