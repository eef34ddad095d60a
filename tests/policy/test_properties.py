import math
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.policy.router import Router
from draftgate.policy.speeds import decode, traffic
from draftgate.policy.speeds.regression import Fit
from draftgate.policy.types import (
    Content,
    HeldCache,
    NoProfile,
    Observation,
    Option,
    Profile,
    Progress,
    Situation,
    Snapshot,
)
from tests.support.routing import PROFILES, Box, ask, cliff

RULED = [
    Profile("a", max_context=8000),
    Profile("b", turns="first", min_acceptance=0.5),
    PROFILES[1],
]
TOKENS = (0, 1, 2, 7, 300, 5000, 130_000, 5_000_000)
SECONDS = (0.0, 1e-9, 1e-4, 0.3, 20.0, 1e5)


def any_situation(random):
    return Situation(
        random.randrange(6),
        random.choice(TOKENS),
        random.randrange(4),
        random.choice(list(Content)),
        random.choice([None, 0.0, -3.0, 1e300, math.nan]),
        *(random.random() < 0.3 for _ in range(2)),
        random.choice([None, -1, 10**400, *TOKENS]),
        *(random.random() < chance for chance in (0.8, 0.1)),
        random.choice([None] * 8 + ["a"]),
    )


def any_snapshot(random):
    options = [
        Option(
            profile.name,
            random.choice([profile.name, "shared"]),
            (resident := random.random() < 0.7),
            *(random.choice(counts) for counts in ((1, 4), (0, 0, 4), (0, 0, 500), TOKENS, TOKENS)),
            random.random() < 0.5,
            () if resident else random.choice([(), ("a",), ("shared", "elsewhere")]),
        )
        for profile in RULED
        if random.random() < 0.9
    ]
    held = [HeldCache(random.randrange(9), "a", random.choice(TOKENS), 1, 3.0, False)]
    return Snapshot(0.0, options, random.choice((0, 0, 1, 500)), random.choice((0, 9)), held)


def any_observation(random):
    sizes = [random.choice(kind) for kind in (TOKENS, TOKENS, SECONDS, TOKENS, SECONDS, TOKENS)]
    flags = [random.random() < chance for chance in (0.3, 0.8, 0.9)]
    return Observation(*sizes, random.choice(TOKENS), random.choice((0.0, 1.0, 3.5, 500.0)), *flags)


def is_allowed(profile, situation):
    too_deep = profile == "a" and situation.context > 8000
    drafts = profile != "off" and situation.needs_baseline
    if situation.pin:
        return profile == situation.pin
    return not (too_deep or drafts or (profile == "b" and situation.turn))


@pytest.mark.parametrize("seed", range(40))
def test_whatever_is_reported_decisions_keep_to_the_rules_and_state_stays_sound(seed):
    random, router = Random(seed), Router(RULED)
    for _ in range(30):
        situation, snapshot = any_situation(random), any_snapshot(random)
        try:
            decision = router.decide(situation, snapshot)
        except NoProfile:
            assert "off" not in [option.profile for option in snapshot.options] or situation.pin
            continue
        while decision:
            assert decision.profile in [option.profile for option in snapshot.options]
            assert is_allowed(decision.profile, situation)
            assert all(0 <= seconds < math.inf for seconds in decision.predicted.values())
            router.begin(situation, decision)
            kinds = (SECONDS, (None, *TOKENS), TOKENS, TOKENS, SECONDS)
            snapshot = any_snapshot(random)
            move = router.review(
                situation, decision, Progress(*map(random.choice, kinds)), snapshot
            )
            router.observe(situation, decision, any_observation(random))
            decision = move
        router.observe_load("a", random.choice(SECONDS))
        router.observe_handoff(random.choice(TOKENS), random.choice(SECONDS))
        router.seed("b", situation, any_observation(random), probe=random.random() < 0.5)
    restarted = Router(RULED)
    restarted.restore_traffic(router.export_traffic())
    for profile in RULED:
        restarted.restore_profile(profile.name, router.export_profile(profile.name))
        assert restarted.speeds(profile.name) == router.speeds(profile.name)


def test_what_is_remembered_is_bounded(monkeypatch):
    monkeypatch.setattr(traffic, "REMEMBERED", 50)
    box, random = Box(cliff, noise=0.2), Random(0)
    situations = [ask(round(2 ** random.uniform(5, 17))) for _ in range(600)]
    for situation in situations:
        box.serve(situation, 50)
    knowledge = box.router._knowledge
    assert sum(bool(knowledge.traffic.conversation(s.conversation)) for s in situations) == 50
    most = decode.KEPT_SAMPLES + decode.LONGEST_REFIT_INTERVAL
    assert all(20 < len(record.decode.samples) <= most for record in knowledge.records.values())


@given(st.lists(st.tuples(st.floats(-2, 2), st.floats(-9, 9), st.floats(0.01, 3)), max_size=12))
def test_a_fit_is_the_same_made_at_once_or_row_by_row(points):
    rows = [([(0, 1.0), (2, x)], value, noise) for x, value, noise in points]
    prior = [0.5, 0.0, -1.0], [4.0, 1.0, 0.3]
    at_once, row_by_row = Fit(*prior, rows), Fit(*prior)
    for row in rows:
        row_by_row.add(*row)
    features = [(0, 1.0), (1, 0.5), (2, -1.5)]
    assert row_by_row.predict(features) == pytest.approx(at_once.predict(features), abs=1e-6)


def test_a_fit_matches_the_textbook_case():
    fit = Fit([0.0], [4.0], [([(0, 1.0)], 10.0, 1.0)])
    assert fit.predict([(0, 1.0)]) == pytest.approx((8.0, 0.8))
