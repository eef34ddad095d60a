"""One process and no idle time: a collapse pushes the winner out, and it comes back."""

from itertools import groupby, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftgate.policy.types import HeldCache, Option, Reason, Snapshot
from tests.support.routing import ask, one_process, run_at, tuned

OTHER = {"draft": "off", "off": "draft"}


def steady(draft):
    return lambda profile, *_: 41 if profile == "off" else draft


def serve(router, requests, speed, *, load=8.0, held=(), machine=lambda _: 1.0, winner=None):
    """Starts on the drafter. `speed` takes the profile and the request's number."""
    router.observe_load("draft", load)
    resident, decisions = "draft", []
    for number in range(requests):
        situation, pace = ask(), machine(number)
        caches = [HeldCache(0, resident, tokens, 2, 5.0, False) for tokens in held]
        snapshot = one_process(resident, OTHER[resident], held=caches, handoff=False)
        snapshot.winner = winner
        decisions.append(decision := router.decide(situation, snapshot))
        router.begin(situation, decision)
        resident = decision.profile
        seen = run_at(pace * speed(resident, number), situation, prefill=700 * pace)
        router.observe(situation, decision, seen)
    return decisions


def profiles(decisions):
    return [decision.profile for decision in decisions]


def returns(decisions):
    pairs = enumerate(pairwise(profiles(decisions)))
    return [number for number, pair in pairs if pair == ("off", "draft")]


@pytest.mark.parametrize("draft", [10, 45, 70])
def test_no_process_is_loaded_for_a_trial(draft):
    decisions = serve(tuned(steady(draft)), 200, steady(draft))
    assert Reason.EXPLORE not in {decision.reason for decision in decisions}
    assert draft < 41 or set(profiles(decisions)) == {"draft"}


def test_a_collapse_is_borne_longer_the_more_caches_a_swap_would_destroy():
    first = [
        profiles(serve(tuned(steady(20)), 80, steady(20), held=held)).index("off")
        for held in ([], [20_000])
    ]
    assert first[1] > 2 * first[0]


def test_what_a_collapse_pushed_out_comes_back_after_a_wait_that_doubles():
    at = returns(serve(tuned(steady(20)), 600, steady(20), load=2.0))
    waits = [later - earlier for earlier, later in pairwise(at)]
    assert len(waits) >= 3
    assert all(1.6 * earlier < later < 2.2 * earlier for earlier, later in pairwise(waits))


def stays_on_the_drafter(decisions):
    return [len(list(run)) for profile, run in groupby(profiles(decisions)) if profile == "draft"]


def test_a_winner_that_collapses_again_after_its_return_is_left_sooner():
    first, *later = stays_on_the_drafter(serve(tuned(steady(25)), 600, steady(25), load=16.0))
    assert later and max(later) <= first / 2


def test_a_broken_command_that_was_passed_over_is_not_loaded_for_the_next_request():
    router, situation = tuned(steady(5)), ask()
    nothing_loaded = Snapshot(0.0, [Option(name, name, resident=False) for name in OTHER])
    router.begin(situation, decision := router.decide(situation, nothing_loaded))
    router.observe(situation, decision, run_at(41, situation))
    assert decision.profile == router.decide(ask(), one_process("off", "draft")).profile == "off"


def test_live_speeds_crown_nothing():
    """The drafter is faster, but replays have chosen `off`."""
    chosen = profiles(serve(tuned(steady(70)), 200, steady(70), winner="off"))
    assert set(chosen) == {"off"}


def test_a_drafter_that_was_left_in_a_hard_stretch_comes_back():
    def speed(profile, number):
        return 41 if profile == "off" else 15 if 50 <= number < 58 else 70

    chosen = profiles(serve(tuned(steady(70)), 150, speed))
    assert "off" in chosen[50:60]
    assert chosen[100:].count("draft") > 45


def test_a_throttled_machine_is_not_taken_for_a_slow_drafter():
    router = tuned(steady(60))
    decisions = serve(router, 120, steady(60), machine=lambda number: 0.55 if number > 20 else 1)
    assert set(profiles(decisions)) == {"draft"}


def test_a_slowdown_that_lasts_is_learned_in_the_end():
    router = tuned(steady(120), explore=False)
    before = router.decide(ask(), one_process("draft", "off")).predicted["draft"]
    serve(router, 180, steady(120), machine=lambda number: 0.5 if number > 10 else 1)
    after = router.decide(ask(), one_process("draft", "off")).predicted["draft"]
    assert after == pytest.approx(2 * before, rel=0.2)


@pytest.mark.parametrize(("speed", "left"), [(40, False), (25, True)])
def test_the_winner_is_left_only_for_a_clear_loss(speed, left):
    decisions = serve(tuned(steady(speed)), 60, steady(speed), load=1.0, winner="draft")
    assert ("off" in profiles(decisions)) == left


@settings(max_examples=12)
@given(
    st.sampled_from([15, 28, 60, 90]),
    st.integers(20, 60),
    st.integers(1, 12),
    st.floats(0.2, 0.7),
    st.booleans(),
)
def test_no_short_episode_decides_for_good(draft, start, length, factor, on_all):
    def slowing(number):
        return factor if start <= number < start + length else 1.0

    def speed(profile, number):
        return 41 if profile == "off" else draft * (1.0 if on_all else slowing(number))

    machine = slowing if on_all else lambda _: 1.0
    better = "draft" if draft > 41 else "off"
    chosen = profiles(serve(tuned(steady(draft)), 220, speed, machine=machine, winner=better))
    assert set(chosen[-50:]) == {better}
    assert len(list(groupby(chosen))) <= 9
