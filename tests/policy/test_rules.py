import pytest

from draftgate.policy.router import Router
from draftgate.policy.types import NoProfile, Profile, Progress, Reason
from tests.support.routing import PROFILES, Box, ask, cliff, pool, tuned

OFF = PROFILES[1]


@pytest.mark.parametrize(
    ("rule", "fields", "profile"),
    [
        ({"max_context": 4096}, {"context": 3700}, "draft"),
        ({"max_context": 4096}, {"context": 3900}, "off"),  # the usual answer would cross it
        ({"max_context": 4096}, {"context": 3900, "max_tokens": 100}, "draft"),
        ({"max_context": 4096}, {"context": 4200, "max_tokens": -1}, "off"),
        ({"turns": "first"}, {"turn": 0}, "draft"),
        ({"turns": "first"}, {"turn": 1}, "off"),
        ({"turns": "follow-up"}, {"turn": 0}, "off"),
    ],
)
def test_rules_are_hard_limits(rule, fields, profile):
    decision = Router([Profile("draft", **rule), OFF]).decide(ask(**fields), pool())
    assert decision.profile == profile
    assert decision.reason is (Reason.RULE if profile == "off" else Reason.BEST)


def test_a_pin_overrides_rules_and_is_never_moved():
    router = tuned(cliff, [Profile("draft", turns="first"), OFF])
    decision = router.decide(situation := ask(9000, turn=1, pin="draft"), pool())
    assert (decision.profile, decision.reason) == ("draft", Reason.PINNED)
    assert router.review(situation, decision, Progress(1.0, 9000, 9000, 5, 60.0), pool()) is None


def test_a_request_that_drafting_would_corrupt_runs_off():
    decision = tuned(cliff).decide(ask(needs_baseline=True), pool())
    assert (decision.profile, decision.reason) == ("off", Reason.REQUIRED)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"needs_baseline": True}, "speculation off"),
        ({"pin": "off"}, "pinned"),
        ({"context": 9000}, "max_context: 4096"),
    ],
)
def test_no_profile_says_why(fields, cause):
    with pytest.raises(NoProfile, match=cause):
        Router([Profile("draft", max_context=4096), OFF]).decide(ask(**fields), pool("draft"))


def test_an_answer_is_not_moved_onto_a_profile_that_it_has_outgrown():
    router = tuned(lambda p, _: 41 if p == "off" else 40, [Profile("draft", max_context=4096), OFF])
    snapshot = pool()
    snapshot.options[1].cached = 3000
    decision = router.decide(situation := ask(3000), snapshot)
    assert decision.profile == "off"
    assert router.review(situation, decision, Progress(0.1, 1, 1, 1500, 1500.0), snapshot) is None
    decision = router.decide(situation, snapshot)
    assert router.review(situation, decision, Progress(0.1, 1, 1, 20, 20.0), snapshot)


def test_low_acceptance_rests_a_profile_there_for_a_while():
    box = Box(cliff, [Profile("draft", min_acceptance=0.4), OFF])
    assert box.serve(ask(300), drafted=200, accepted=20).profile == "draft"
    resting = [box.serve(ask(300)) for _ in range(40)]
    assert {(d.profile, d.reason) for d in resting} == {("off", Reason.RULE)}
    assert box.serve(ask(1500), drafted=200, accepted=150).profile == "draft"
    later = [box.serve(ask(300), drafted=200, accepted=150).profile for _ in range(40)]
    assert later[-20:].count("draft") >= 18


def test_the_only_profile_does_not_rest():
    box = Box(cliff, [Profile("draft", min_acceptance=0.4)])
    assert {box.serve(ask(), drafted=200, accepted=0).profile for _ in range(3)} == {"draft"}
