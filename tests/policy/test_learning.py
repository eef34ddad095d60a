from random import Random

import pytest

from draftgate.policy.router import Router
from draftgate.policy.types import Content, Decision, Observation, Profile, Reason
from tests.support.routing import PROFILES, Box, ask, cliff, pool, run_at, settled, trials, tuned


@pytest.mark.parametrize("order", [("draft", "off"), ("off", "draft")])
def test_with_no_evidence_the_first_profile_listed_runs(order):
    decision = Router(PROFILES).decide(ask(), pool(*order))
    assert (decision.profile, decision.reason) == (order[0], Reason.BEST)


@pytest.mark.parametrize(("speed", "first"), [(30, "draft"), (200, "draft"), (4, "off")])
def test_the_start_up_probe_only_rules_out_a_broken_drafter(speed, first):
    router = Router(PROFILES)
    for profile, measured in (("off", 41), ("draft", speed)):
        router.seed(profile, ask(30), run_at(measured, ask(30), 24), probe=True)
    assert router.decide(ask(), pool()).profile == first
    assert router.knows("off")
    assert router.speeds("off") == []


@pytest.mark.parametrize("scale", [1, 20, 50])
@pytest.mark.parametrize("tokens", [32, 300])
def test_a_cliff_is_found_at_any_scale_of_time(scale, tokens):
    box = Box(lambda *where: scale * cliff(*where), prefill=700 * scale)
    served = [(depth, box.serve(ask(depth), tokens)) for depth in (300, 6000, 3000, 4500) * 15]
    late = served[20:]
    assert settled(d for depth, d in late if depth < 4096) == {"draft"}
    assert settled(d for depth, d in late if depth > 4096) == {"off"}
    assert trials(d for _, d in late) <= 2


@pytest.mark.parametrize("edge", [1300, 5000, 23_000])
def test_a_cliff_stays_sharp_wherever_it_is(edge):
    random = Random(edge)
    box = Box(lambda p, s: 41 if p == "off" else 71 if s.context < edge else 20, noise=0.15)
    for _ in range(120):
        box.serve(ask(round(edge * 2 ** random.uniform(-2, 2))), 100)
    assert settled(box.serve(ask(round(edge * 0.85)), 100) for _ in range(3)) == {"draft"}
    assert settled(box.serve(ask(round(edge * 1.15)), 100) for _ in range(3)) == {"off"}


@pytest.mark.parametrize(
    ("wins", "loses"),
    [
        ({"turn": 0}, {"turn": 3}),
        ({"content": Content.EDIT}, {"content": Content.PROSE}),
        ({"content": Content.CODE}, {"content": Content.TOOL}),
        ({"temperature": 0.0}, {"temperature": 1.2}),
        ({"images": False}, {"images": True}),
        ({"context": 20_000}, {"context": 300}),
    ],
)
def test_speed_is_learned_by_each_part_of_the_situation(wins, loses):
    [(key, good)] = wins.items()
    box = Box(lambda p, s: 40 if p == "off" else 70 if getattr(s, key) == good else 25, noise=0.1)
    pairs = [(box.serve(ask(**wins)), box.serve(ask(**loses))) for _ in range(40)][25:]
    assert settled(pair[0] for pair in pairs) == {"draft"}
    assert settled(pair[1] for pair in pairs) == {"off"}


@pytest.mark.parametrize("seed", range(4))
def test_a_few_dozen_requests_are_enough_on_a_small_noisy_cpu(seed):
    profiles = [Profile("draft"), Profile("ngram"), Profile("off", baseline=True)]
    speeds = {"draft": (3.7, 8.3), "ngram": (16.1, 29.1), "off": (16.0, 10.2)}
    box = Box(
        lambda p, s: speeds[p][s.content is Content.EDIT],
        profiles,
        noise=0.2,
        seed=seed,
        prefill=75,
    )
    random = Random(seed)

    def both():
        edit = ask(random.randint(150, 400), content=Content.EDIT)
        story = ask(random.randint(30, 80))
        return box.serve(story, random.randint(30, 150)), box.serve(edit, random.randint(30, 150))

    stories, edits = zip(*[both() for _ in range(30)][12:], strict=True)
    assert "draft" not in settled(stories)
    assert settled(edits) == {"ngram"}
    assert [decision.profile for decision in stories + edits].count("draft") <= 1


def test_two_drafters_with_no_baseline_are_told_apart():
    profiles = [Profile("slow"), Profile("quick")]
    box = Box(lambda profile, _: 2 if profile == "slow" else 40, profiles)
    assert settled([box.serve(ask()) for _ in range(10)][1:]) == {"quick"}
    assert box.seconds < 1.3 * 10 * 300 / 40  # even the first answer was moved
    assert box.router.baseline_speed(ask()) is None


def test_one_odd_run_does_not_unseat_a_winner():
    box = Box(cliff, noise=0.1)
    for _ in range(40):
        box.serve(ask())
    box.speed = lambda profile, _: 41 if profile == "off" else 6
    box.serve(ask())
    box.speed = cliff
    assert settled([box.serve(ask()) for _ in range(10)][2:]) == {"draft"}


def test_a_run_that_teaches_nothing_changes_nothing():
    router = tuned(cliff)
    before = router.export_profile("draft")["decode"]
    for _ in range(10):
        decision = router.decide(situation := ask(), pool())
        router.observe(situation, decision, run_at(1, situation, teaches=False))
    assert router.export_profile("draft")["decode"] == before
    assert router.decide(ask(), pool()).profile == "draft"


def test_tuned_speeds_route_both_sides_of_a_cliff_from_the_first_request():
    box = Box(cliff, router=tuned(cliff))
    decisions = [box.serve(ask(depth)) for depth in (300, 7000, 3000, 9000)]
    assert [decision.profile for decision in decisions] == ["draft", "off", "draft", "off"]
    assert trials(decisions) == 0


def test_live_traffic_overrules_tuned_speeds():
    box = Box(lambda profile, _: 41 if profile == "off" else 25, router=tuned(cliff))
    assert settled([box.serve(ask(1900)) for _ in range(20)][5:]) == {"off"}


def test_a_tuning_run_that_never_got_past_its_prefill_counts():
    router = tuned(cliff, PROFILES[1:], depths=(1900,))
    both = Router(PROFILES)
    both.restore_profile("off", router.export_profile("off"))
    both.seed("draft", ask(1900), Observation(30, 0, 20.0, finished=False))
    predicted = both.decide(ask(1900), pool()).predicted
    assert predicted["draft"] > 20 * predicted["off"]


def test_predicted_times_are_close_to_the_real_ones():
    box = Box(cliff)
    for depth in (300, 6000) * 10:
        box.serve(ask(depth))
    decision = box.router.decide(ask(6000), pool())
    assert decision.predicted["off"] == pytest.approx(6000 / 700 + 300 / 41, rel=0.05)
    assert decision.predicted["draft"] == pytest.approx(6000 / 700 + 300 / 20, rel=0.2)
    assert box.router.reading_seconds("off", 6000) == pytest.approx(6000 / 700, rel=0.05)
    assert box.router.baseline_speed(ask(6000)) == pytest.approx(41, rel=0.05)


def test_the_table_leaves_out_prefills_too_short_to_have_a_speed():
    router = Router(PROFILES)
    for seen in (Observation(400, 0, 8.0, 51, 5.0), Observation(1, 400, 0.5, 51, 5.0)):
        router.observe(ask(400), Decision("off", Reason.PINNED), seen)
    router.seed("off", ask(400), Observation(400, 0, 1.0, 51, 1.0))  # a replay is left out too
    [row] = router.speeds("off")
    assert (row.context, row.turn, row.requests) == (512, "first", 2)
    assert (row.tokens_per_second, row.prefill_tokens_per_second) == pytest.approx((10, 50))
