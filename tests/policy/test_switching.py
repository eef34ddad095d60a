"""Queues, hand-offs and swaps."""

import pytest

from draftgate.policy.router import Router
from draftgate.policy.types import Option, Profile, Reason, Situation, Snapshot
from tests.support.routing import PROFILES, ask, cliff, one_process, pool, run_at, tuned


def serve(router, situation, snapshot, speed=cliff, **fields):
    decision = router.decide(situation, snapshot)
    router.begin(situation, decision)
    seen = run_at(speed(decision.profile, situation), situation, **fields)
    router.observe(situation, decision, seen)
    return decision


def slightly_better_off(profile, _):
    return 44 if profile == "off" else 40


@pytest.mark.parametrize(("movable", "profile"), [(0, "draft"), (15_000, "off")])
def test_a_conversation_leaves_its_cache_only_if_that_pays(movable, profile):
    router = tuned(slightly_better_off, explore=False)
    options = [Option("draft", "a", cached=15_000), Option("off", "b", movable=movable)]
    assert router.decide(ask(15_200, turn=4), Snapshot(0.0, options)).profile == profile


def test_profiles_that_toggle_switch_for_nothing():
    options = [Option(name, "shared", cached=15_000) for name in ("draft", "off")]
    router = tuned(slightly_better_off, explore=False)
    assert router.decide(ask(15_200, turn=4), Snapshot(0.0, options)).profile == "off"


@pytest.mark.parametrize(("blind_speed", "reread"), [(70, False), (25, True)])
def test_a_drafter_that_does_badly_after_a_hand_off_reads_the_prompt_again(blind_speed, reread):
    router = tuned(lambda profile, _: 20 if profile == "off" else 70)
    for _ in range(6):
        router.seed("draft", ask(1900), run_at(blind_speed, ask(1900), handed_off=True))
    options = [Option("draft", "a", movable=1800), Option("off", "b", cached=1800)]
    decision = router.decide(ask(1900, turn=1), Snapshot(0.0, options))
    assert (decision.profile, decision.reread) == ("draft", reread)


@pytest.mark.parametrize(("turns", "profile"), [(1, "draft"), (12, "off")])
def test_without_hand_off_a_first_turn_goes_by_what_conversations_become(turns, profile):
    def speed(name, situation):
        return 41 if name == "off" else 50 if situation.context < 4096 else 20

    router = tuned(speed, explore=False)
    for _ in range(15):
        key = ask().conversation
        for turn in range(turns):
            serve(router, Situation(key, 3000 + 2500 * turn, turn), pool(), speed)
    assert router.decide(ask(3000), pool()).profile == profile


@pytest.mark.parametrize(("off_speed", "profile"), [(65, "off"), (15, "draft")])
def test_a_queue_is_left_only_for_a_backend_that_is_worth_running(off_speed, profile):
    router = tuned(lambda name, _: off_speed if name == "off" else 71, explore=False)
    options = [Option("draft", "a", running=1, waiting=6), Option("off", "b")]
    assert router.decide(ask(), Snapshot(0.0, options, running=1, waiting=6)).profile == profile


def test_a_swap_waits_until_it_would_have_paid():
    router, snapshot = tuned(cliff), one_process("draft", "off")
    router.observe_load("off", 30.0)
    waited = next(n for n in range(99) if serve(router, ask(6000), snapshot).profile == "off")
    lost = waited * (300 / 20 - 300 / 41)
    assert 2 * 30 < lost < 4 * 30


def test_traffic_that_alternates_does_not_thrash():
    router, resident, swaps = tuned(cliff), "off", 0
    router.observe_load("off", 1.0)  # so cheap that every swap would seem to pay
    for number in range(400):
        other = "draft" if resident == "off" else "off"
        chosen = serve(router, ask(6000 if number % 2 else 300), one_process(resident, other))
        swaps, resident = swaps + (chosen.profile != resident), chosen.profile
    assert 2 <= swaps <= 26


def test_a_rule_forces_a_swap():
    router = Router([Profile("draft", max_context=1000), PROFILES[1]])
    decision = router.decide(ask(2000), one_process("draft", "off"))
    assert (decision.profile, decision.reason) == ("off", Reason.RULE)


def test_tune_is_advised_at_once_where_a_profile_has_no_room():
    router = Router(PROFILES)
    router.observe_load("draft", 90.0)
    assert {serve(router, ask(), one_process("draft", "off")).profile for _ in range(6)} == {
        "draft"
    }
    [advice] = router.advice()
    assert "`draftgate tune` is needed to measure off" in advice


def test_without_hand_off_a_drafter_is_left_for_lost_time_and_not_for_two_unlucky_runs():
    router = tuned(lambda name, _: 5 if name == "off" else 18)
    router.observe_load("off", 60.0)
    snapshot, key = one_process("draft", "off", handoff=False), ask().conversation
    chosen = [
        serve(router, Situation(key, 1900, turn, tools=True), snapshot, lambda *_, s=speed: s)
        for turn, speed in enumerate([18] * 30 + [2.5] * 8)
    ]
    assert 33 <= [decision.profile for decision in chosen].index("off") < 38
