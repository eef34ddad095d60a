import pytest

from draftgate.policy.gain import Gain, Tally
from draftgate.pool.models.verdict import Verdict


def verdict(served, reference, requests=412, *, off=0.0, estimated=0, **facts):
    gain = Gain(Tally(served, reference, requests, estimated), Tally(served, off, requests))
    usual = {"command": "dflash", "is_off": False, "in_use": "dflash", "tried": 7}
    return Verdict(gain, **usual | {"replayed": {}, "collapses_past": None} | facts)


@pytest.mark.parametrize(
    ("found", "sentence"),
    [
        (
            verdict(214, 364, collapses_past=4096),
            "1.7× your command: 2.5 min saved over 412 requests. "
            "Your drafter collapses past 4k tokens.",
        ),
        (
            verdict(100, 101, off=230),
            "Your command is already the best of 7 tried, about 2.3× off, over 412 requests.",
        ),
        (
            verdict(100, 100, off=98),
            "Your command is already the best of 7 tried, level with off, over 412 requests.",
        ),
        (
            verdict(100, 100, off=90),
            "Your command is kept for now, about 0.90× off, over 412 requests.",
        ),
        (
            verdict(100, 100, off=100, is_off=True),
            "Your command is already the best of 7 tried, over 412 requests.",
        ),
        (
            verdict(100, 88, estimated=5),
            "0.88× your command: 12 s lost over 412 requests, by estimate. "
            "Trials and swaps have cost more than they have gained so far.",
        ),
        (
            verdict(2, 3, 1, estimated=1, in_use="mtp"),
            "1.5× your command: 1.0 s saved over 1 request, by estimate, too few to be sure. "
            "mtp is faster on your traffic.",
        ),
        (verdict(0, 0, 0), "No verdict yet: too little has been measured."),
        (verdict(100, 100, tried=1), "No verdict yet: too little has been measured."),
        (
            verdict(0, 0, 0, in_use="mtp", replayed={"mtp": (1.62, 2.0)}),
            "mtp was 1.6× your command in replays. No request has run.",
        ),
        (
            verdict(0, 0, 0, replayed={"dflash": (1.0, 2.3)}),
            "Your command is the best of 7 tried, 2.3× off, in replays so far.",
        ),
    ],
)
def test_the_sentence(found, sentence):
    assert found.sentence() == sentence


def test_the_figures_are_null_until_there_is_evidence():
    figures = verdict(100, 100, off=100, tried=1).describe()
    assert (figures["ratio"], figures["ratio_to_off"], figures["seconds_saved"]) == (None, None, 0)
    figures = verdict(222, 373, off=266.4).describe()
    assert (figures["ratio"], figures["ratio_to_off"], figures["seconds_saved"]) == (1.68, 1.2, 151)


@pytest.mark.parametrize("damaged", [[], {"command": [[1, 2]]}, {"command": [[-1, 2, 3, 4]]}])
def test_a_stored_gain_comes_back_and_a_damaged_one_is_refused(damaged):
    gain = verdict(214, 364, off=300, estimated=9).gain
    assert Gain.restore(gain.export()) == gain
    with pytest.raises(ValueError):
        Gain.restore(damaged)
