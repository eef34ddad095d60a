from draftgate.policy.exploration import ADVANCE, SHARE
from draftgate.policy.router import Router
from draftgate.policy.types import Profile, Reason
from tests.support.routing import PROFILES, Box, ask, cliff, pool, run_at, settled, trials


def test_nothing_is_tried_when_exploring_is_off():
    box = Box(lambda p, _: 80 if p == "off" else 40, router=Router(PROFILES, explore=False))
    decisions = [box.serve(ask()) for _ in range(60)]
    assert {(d.profile, d.reason) for d in decisions} == {("draft", Reason.BEST)}


def test_trials_stay_within_their_budget_even_when_none_can_be_cut_short():
    profiles = [Profile("off", baseline=True), *(Profile(f"bad-{n}") for n in range(6))]
    box = Box(lambda profile, _: 40 if profile == "off" else 25, profiles, noise=0.2)
    decisions = [box.serve(ask(rescuable=False)) for _ in range(300)]
    on_off = 200 / 700 + 300 / 40
    lost = sum(d.profile != "off" for d in decisions) * (300 / 25 - 300 / 40)
    assert {d.profile for d in decisions} == {profile.name for profile in profiles}
    assert lost <= (ADVANCE + SHARE * 300) * on_off * 1.2


def test_off_is_tried_early_even_where_no_trial_can_be_cut_short():
    box = Box(lambda profile, _: 300 if profile == "off" else 17)
    assert settled([box.serve(ask(rescuable=False)) for _ in range(8)][4:]) == {"off"}


def test_a_loser_that_recovers_comes_back():
    box = Box(lambda profile, _: 41 if profile == "off" else 10, noise=0.1)
    assert settled([box.serve(ask()) for _ in range(100)][2:]) == {"off"}
    box.speed = cliff
    assert settled([box.serve(ask()) for _ in range(100)][80:]) == {"draft"}


def test_a_profile_has_one_trial_at_a_time():
    box = Box(cliff)
    box.serve(ask())
    started = []
    for _ in range(8):
        started.append(box.router.decide(situation := ask(), pool()))
        box.router.begin(situation, started[-1])
    assert trials(started) == 1


def test_trials_that_measure_nothing_die_out():
    router, tried = Router(PROFILES), 0
    for _ in range(100):
        decision = router.decide(situation := ask(), pool())
        router.begin(situation, decision)
        seen = run_at(40, situation, teaches=decision.profile == "draft")
        router.observe(situation, decision, seen)
        tried += decision.reason is Reason.EXPLORE
    assert 1 <= tried <= 8


def test_asking_again_changes_nothing():
    asked_once, asked_often = Box(cliff, noise=0.2), Box(cliff, noise=0.2)
    for depth in (300, 6000, 3000) * 20:
        for _ in range(3):
            asked_often.router.decide(ask(depth), pool())
        once, often = asked_once.serve(ask(depth)), asked_often.serve(ask(depth))
        assert once == often
