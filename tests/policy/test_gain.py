"""What a request is said to have gained over a profile that did not run it."""

import pytest

from draftgate.policy.gain import Part
from draftgate.policy.router import Router
from tests.support.routing import PROFILES, ask, run_at


def claimed(against, speeds, on, speed):
    """The speeds are all that is known of `against`."""
    router, situation = Router(PROFILES), ask(200)
    for known in speeds:
        router.seed(against, situation, run_at(known, situation))
    seen = run_at(speed, situation)
    for _ in range(10):
        router.seed(on, situation, seen)
    tally = router.compared(against, situation, [Part(on, seen)], 0.0)
    return (tally.reference - seen.prefill_seconds) / seen.decode_seconds


@pytest.mark.parametrize(
    ("speeds", "ratio"),
    [([30], 1.0), ([30] * 20, 41 / 30), ([4] * 2, 41 / 4), ([70] * 20, 41 / 70)],
    ids=["one hard answer", "many", "a collapse", "a loss"],
)
def test_a_gain_over_a_drafter_is_shown_once_it_is_beyond_bad_luck(speeds, ratio):
    assert claimed("draft", speeds, "off", 41) == pytest.approx(ratio, rel=0.1)


def test_one_run_of_off_is_enough_to_compare_with():
    assert claimed("off", [41], "draft", 50) == pytest.approx(50 / 41, rel=0.05)
