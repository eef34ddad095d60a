import pytest

from draftgate.pool.models.verdict import Verdict
from draftgate.state.search import GainState

HOW = "leave the gateway idle or run `draftgate tune`"


def verdict(served=0, reference=0, spread=None, *, pending=0, waited=0, audited=36, **facts):
    counts = {"requests": 412, "audited": audited, "estimated": 350} if served else {}
    totals = GainState(served=served, reference=reference, waited=waited, **counts)
    ratio = spread and reference / (served + waited)
    found = spread and (ratio, ratio / spread, ratio * spread)
    return Verdict("dflash", totals, pending, found, **{"winner": "dflash"} | facts)


@pytest.mark.parametrize(
    ("found", "sentence"),
    [
        (
            verdict(218, 373, 1.08, waited=4),
            "1.7× your command (1.56 to 1.81), measured on 36 of your 412 requests: 2.5 min saved.",
        ),
        (
            verdict(100, 104, 1.05),
            "There is no clear difference: 1.04× your command (0.99 to 1.09), measured on 36 of "
            "your 412 requests.",
        ),
        (
            verdict(100, 100, 1.02, waited=12, audited=0),
            "0.89× your command (0.88 to 0.91), over 412 requests that it served itself: 12 s "
            "lost. Requests have waited 12 s for the gateway.",
        ),
        (verdict(), f"No verdict yet: no request has run. Send some, then {HOW}."),
        (
            verdict(winner="mtp"),
            "No verdict yet: mtp has won in replays, and no request has run. Send some, then "
            f"{HOW}.",
        ),
        (
            verdict(pending=9, waited=2, has_idle_work=False),
            "No verdict yet: 9 requests wait for an audit. To get one, run `draftgate tune`. "
            "Requests have waited 2.0 s for the gateway.",
        ),
        (
            verdict(100, 100),
            f"No verdict yet: nothing has been compared with your command. To get that, {HOW}.",
        ),
        (
            verdict(pending=9, can_audit=False),
            "No verdict yet: only a command that draftgate launches can be compared with.",
        ),
    ],
)
def test_the_sentence(found, sentence):
    assert found.sentence() == sentence


def test_the_figures_are_null_until_something_has_been_measured():
    names = "ratio", "low", "high", "ratio_to_off", "seconds_saved"
    assert list(map(verdict(100, 100).describe().get, names)) == [None] * 4 + [0]
    figures = verdict(218, 373, 1.08, waited=4, to_off=1.2).describe()
    assert list(map(figures.get, names)) == [1.68, 1.556, 1.815, 1.2, 151]
