import pytest

from draftgate.policy.router import Router
from draftgate.policy.types import Observation, Progress
from tests.support.routing import PROFILES, ask, cliff, one_process, pool, run_at, tuned


def started(router=None, **fields):
    """A review of a request that started on the drafter, whose cache could be handed off."""
    router, situation, snapshot = router or tuned(cliff), ask(2000, **fields), pool()
    decision = router.decide(situation, snapshot)
    assert decision.profile == "draft"
    router.begin(situation, decision)

    def review(progress):
        snapshot.options[0].cached = snapshot.options[1].movable = 2000 * bool(progress.generated)
        move = router.review(situation, decision, progress, snapshot)
        assert router.is_worried(situation, decision, progress) or not move
        return move and move.profile

    review.router, review.situation, review.decision = router, situation, decision
    return review


def decoding(tokens, seconds):
    return Progress(2.9, 2000, 2000, tokens, seconds)


@pytest.mark.parametrize(
    ("fields", "tokens", "seconds", "target"),
    [
        ({}, 5, 2.0, "off"),
        ({}, 1, 2.0, "off"),  # nothing since the first token
        ({}, 140, 2.0, None),
        ({}, 75, 2.0, None),  # a little slower than off
        ({}, 1, 0.25, None),  # too early to tell
        ({"rescuable": False}, 5, 2.0, None),
        ({"max_tokens": 41}, 40, 2.0, None),  # nearly done
    ],
)
def test_an_answer_moves_when_it_has_collapsed_and_moving_pays(fields, tokens, seconds, target):
    assert started(**fields)(decoding(tokens, seconds)) == target


def test_a_collapse_late_in_a_long_answer_is_noticed():
    review = started()
    assert not any(review(decoding(71 * second, second)) for second in range(1, 20))
    assert any(review(decoding(71 * 19 + 10 * extra, 19 + extra)) for extra in range(1, 8))


@pytest.mark.parametrize("prefilled", [0, None])
def test_any_request_can_leave_a_collapsed_prefill(prefilled):
    review = started(rescuable=False)
    assert review(Progress(4.0, prefilled, 2000)) is None
    assert review(Progress(15.0, prefilled, 2000)) == "off"
    seen = Observation(finished=False, teaches=False)
    before = review.router.decide(ask(2000), pool()).predicted["draft"]
    for _ in range(2):
        review.router.observe(review.situation, review.decision, seen)
    assert review.router.decide(ask(2000), pool()).predicted["draft"] > 2 * before


@pytest.mark.parametrize("batch", [512, 2048, 8192, 32_768])
def test_a_long_prefill_at_its_usual_pace_is_left_alone(batch):
    router, situation, snapshot = tuned(cliff), ask(60_000), pool()
    decision = router.decide(situation, snapshot)
    for option in snapshot.options:  # even where another backend could start at once
        option.cached = 0 if option.profile == decision.profile else 60_000
    for second in range(1, 85):
        progress = Progress(second, second * 700 // batch * batch, 60_000, batch=batch)
        assert router.review(situation, decision, progress, snapshot) is None


@pytest.mark.parametrize(("speed", "target"), [(1.7, "off"), (25, None)])
def test_the_very_first_answer_is_rescued_only_if_it_crawls(speed, target):
    review = started(Router(PROFILES))
    assert review(decoding(round(speed * 20), 20.0)) == target


@pytest.mark.parametrize(("load", "target"), [(8, "off"), (300, None)])
def test_a_rescue_that_needs_a_swap_must_pay_for_it(load, target):
    router, snapshot = tuned(cliff), one_process("draft", "off")
    router.observe_load("off", load)
    decision = router.decide(situation := ask(2000), snapshot)
    move = router.review(situation, decision, decoding(10, 6.0), snapshot)
    assert (move and move.profile) == target


def test_an_answer_does_not_go_back_to_where_it_collapsed():
    router, situation = tuned(cliff), ask(200)
    move = router.review(situation, router.decide(situation, pool()), decoding(5, 3.0), pool())
    assert move.profile == "off"
    assert router.review(situation, move, decoding(100, 10.0), pool()) is None


@pytest.mark.parametrize(("prefill", "target"), [(700, "off"), (350, None)])
def test_on_a_slow_machine_a_slow_answer_is_not_blamed_on_its_drafter(prefill, target):
    router = tuned(cliff)
    for _ in range(3):
        situation = ask(1900, pin="draft")
        seen = run_at(71 * prefill / 700, situation, prefill=prefill)
        router.observe(situation, router.decide(situation, pool()), seen)
    assert started(router)(decoding(130, 5.0)) == target
