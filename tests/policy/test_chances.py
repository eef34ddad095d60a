"""One process and no idle time: what was left gets another look, and episodes decide nothing."""

from itertools import groupby, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftgate.policy.router import Router
from draftgate.policy.types import HeldCache, Reason
from tests.support.routing import PROFILES, ask, one_process, run_at, tuned

OTHER = {"draft": "off", "off": "draft"}


def steady(draft):
    return lambda profile, *_: 41 if profile == "off" else draft


def serve(router, requests, speed, *, load=8.0, held=(), machine=lambda _: 1.0, depth=200):
    """Starts on the drafter. `speed` takes the profile and the request's number."""
    router.observe_load("draft", load)
    resident, decisions = "draft", []
    for number in range(requests):
        situation, pace = ask(depth), machine(number)
        caches = [HeldCache(0, resident, tokens, 2, 5.0, False) for tokens in held]
        snapshot = one_process(resident, OTHER[resident], held=caches, handoff=False)
        decisions.append(decision := router.decide(situation, snapshot))
        router.begin(situation, decision, 0.0)
        resident = decision.profile
        seen = run_at(pace * speed(resident, number), situation, prefill=700 * pace)
        router.observe(situation, decision, seen, 0.0)
    return decisions


def profiles(decisions):
    return [decision.profile for decision in decisions]


def looks(decisions):
    return [n for n, decision in enumerate(decisions) if decision.reason is Reason.EXPLORE]


def test_off_is_timed_soon_where_it_never_was():
    decisions = serve(Router(PROFILES), 30, steady(10))
    assert set(profiles(decisions[10:])) == {"off"}


def test_a_look_waits_longer_the_more_caches_it_would_destroy():
    first = [
        looks(serve(Router(PROFILES), 80, steady(70), held=held))[0] for held in ([], [20_000])
    ]
    assert first[1] > 2 * first[0]


def test_no_look_is_taken_where_trials_are_off():
    assert set(profiles(serve(Router(PROFILES, explore=False), 80, steady(70)))) == {"draft"}


def test_a_loser_is_looked_at_again_at_growing_intervals():
    at = looks(serve(tuned(steady(20)), 600, steady(20), load=0.5))
    waits = [later - earlier for earlier, later in pairwise(at)]
    assert len(waits) >= 2
    assert all(later > 2 * earlier for earlier, later in pairwise(waits))


def test_a_drafter_that_was_left_in_a_hard_stretch_comes_back():
    def speed(profile, number):
        return 41 if profile == "off" else 15 if 50 <= number < 58 else 70

    chosen = profiles(serve(tuned(steady(70)), 150, speed))
    assert "off" in chosen[50:60]
    assert chosen[100:].count("draft") > 45


def test_a_drafter_that_lost_on_deep_prompts_gets_a_look_on_shallow_ones():
    router = tuned(steady(30), depths=(16_000,))
    assert "draft" not in profiles(serve(router, 60, steady(30), depth=16_000))[-10:]
    assert set(profiles(serve(router, 250, steady(70))[-20:])) == {"draft"}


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


def test_the_searchs_winner_is_left_only_for_a_clear_loss():
    for speed, profile in ((39, "draft"), (25, "off")):
        router = tuned(steady(speed))
        router.prefer("draft")
        decisions = serve(router, 60, steady(speed), load=1.0)
        assert decisions[-1].profile == profile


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
    chosen = profiles(serve(tuned(steady(draft)), 220, speed, machine=machine))
    assert chosen[-50:].count("draft" if draft > 41 else "off") >= 44
    assert len(list(groupby(chosen))) <= 9
