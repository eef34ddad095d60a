"""The simulator's arithmetic, against figures worked out by hand."""

from statistics import fmean, median, stdev

import pytest

from draftgate.bench.simulator.engine import serve
from draftgate.bench.simulator.load import load_scenario
from draftgate.bench.simulator.scenario import SLOWING, WORKLOADS, Workload
from draftgate.bench.simulator.strategies import HandRule, Ideal, Policy, Strategy
from draftgate.bench.simulator.workload import LONGEST_CONTEXT, STRETCH, Request, generate
from draftgate.policy.types import Situation

CLIFF = load_scenario("cliff")


def request(index, context, fresh, answer, *, turn=0, conversation=1, clients=1):
    efforts = [*range(0, answer, STRETCH), answer]
    luck = {"dspark": 1.0, "mtp": 1.0, "off": 1.0}
    situation = Situation(conversation, context, turn)
    return Request(situation, fresh, answer, False, luck, efforts, index, clients)


def slowing(context):
    return 1 + SLOWING * (context - 2048)


def two_turns():
    return [request(0, 2048, 2048, 142), request(1, 7000, 7000 - 2190, 82, turn=1)]


FIRST_TURN = 2048 / 700 + 142 / 71
SECOND_ON_OFF = 4810 / 700 + 82 / 41 * slowing(7000)


@pytest.mark.parametrize(
    ("changes", "switch"),
    [
        ({}, 0.1 + 2190 / 20_000),
        ({"handoff": False}, 2190 / 700),
        ({"toggle": True}, 0),
        ({"processes": 1}, 8 + 0.1 + 2190 / 20_000),
        ({"processes": 1, "handoff": False}, 8 + 2190 / 700),
    ],
)
def test_the_hand_rule_pays_for_its_switch(changes, switch):
    run = serve(CLIFF.varied(**changes), Workload(), two_turns(), HandRule(["dspark", "off"]))
    assert run.seconds == pytest.approx(FIRST_TURN + switch + SECOND_ON_OFF)
    assert run.swaps == ("processes" in changes)


def test_the_ideal_switches_for_nothing():
    scenario = CLIFF.varied(processes=1, handoff=False)
    run = serve(scenario, Workload(), two_turns(), Ideal(["off", "dspark"]))
    assert run.seconds == pytest.approx(FIRST_TURN + SECOND_ON_OFF)


def test_an_answer_that_crosses_the_cliff_slows_down_there():
    run = serve(CLIFF, Workload(), [request(0, 4000, 4000, 196)], Strategy(["dspark"]))
    assert run.seconds == pytest.approx(4000 / 700 + (96 / 71 + 100 / 20) * slowing(4000))


def test_streams_share_the_reported_total():
    scenario = load_scenario("concurrency")
    both = [request(n, 2048, 2048, 201, conversation=n, clients=2) for n in range(2)]
    run = serve(scenario, Workload(), both, Strategy(["off"]))
    assert run.seconds == pytest.approx(2 * (2048 / 140 + 201 / 10.05))


def test_a_rescue_is_paid_for_and_the_answer_is_finished():
    scenario = load_scenario("collapse")
    on_off = serve(scenario, Workload(), [request(0, 400, 400, 500)], Strategy(["off"]))
    policy = Policy(scenario, 0)
    run = serve(scenario, Workload(), [request(0, 400, 400, 500)], policy)
    assert run.moves == 1
    assert on_off.seconds + 1 < run.latencies[0] < on_off.seconds + 5


def test_the_same_seed_gives_the_same_run():
    scenario, workload = CLIFF.varied(requests=60), WORKLOADS["mixed"]
    first, again, other = (
        serve(scenario, workload, generate(scenario, workload, seed), Policy(scenario, seed))
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_workloads_are_as_documented():
    scenario = CLIFF.varied(requests=3000)
    chats, agents = (generate(scenario, WORKLOADS[name], 0) for name in ("chats", "agents"))
    assert median(r.answer for r in chats) == pytest.approx(300, rel=0.1)
    assert fmean(r.code for r in chats) == pytest.approx(0.3, abs=0.04)
    assert fmean((r.situation.content == "code") == r.code for r in chats) == pytest.approx(
        0.85, 0.03
    )
    assert max(r.situation.turn for r in chats) == 3
    for profile, spread in (("dspark", 0.25), ("off", 0.05)):
        assert fmean(r.luck[profile] for r in chats) == pytest.approx(1, abs=0.02)
        assert stdev(r.luck[profile] for r in chats) == pytest.approx(spread, rel=0.1)
    assert fmean(r.situation.context > 4096 for r in agents) > 0.8
    assert max(r.situation.context + r.answer for r in agents) <= LONGEST_CONTEXT
