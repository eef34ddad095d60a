"""Queues, draft lengths, working days and idle time."""

import json
from statistics import fmean, median

import pytest

from draftgate.bench.simulator import head
from draftgate.bench.simulator.compare import compare, traffic
from draftgate.bench.simulator.engine import serve
from draftgate.bench.simulator.load import load_scenario
from draftgate.bench.simulator.scenario import Workload
from draftgate.bench.simulator.speeds import Speeds
from draftgate.bench.simulator.strategies import Policy, Strategy
from draftgate.search import Candidate
from tests.bench.simulator.test_engine import CLIFF, FIRST_TURN, request
from tests.bench.simulator.test_scenario_files import simulate

RIG = load_scenario("rtx5090-a").varied(seeds=1)
ONE_DAY = Workload(days=1)


def test_a_request_waits_for_a_slot():
    both = [request(n, 2048, 2048, 142, conversation=n, clients=2) for n in range(2)]
    run = serve(CLIFF.varied(slots=1), Workload(), both, Strategy(["dspark"]))
    assert run.latencies == pytest.approx({0: FIRST_TURN, 1: 2 * FIRST_TURN})


@pytest.mark.parametrize("seed", range(3))
def test_reported_cells_stay_as_reported(seed):
    for length, speed in RIG.head.lengths.items():
        cell = Speeds(RIG, seed).cell(Candidate("head", length), code=True)
        assert (cell.speed, cell.reported) == (speed, True)


def test_filled_in_cells_are_marked_and_depart_from_the_formula_by_the_seed():
    cells = [Speeds(RIG, seed).cell(Candidate("head", 8), code=True) for seed in range(10)]
    low, high = sorted({cell.speed for cell in cells})
    assert high / low == pytest.approx((1 + head.DEPARTURE) / (1 - head.DEPARTURE))
    assert not any(cell.reported for cell in cells)


def test_a_workday_is_like_the_traces_that_it_follows():
    requests = traffic(RIG, Workload(days=6), 0)
    turns = [each for each in requests if not each.aside]
    assert median(turn.situation.context for turn in turns) == pytest.approx(33_000, rel=0.2)
    assert median(turn.answer for turn in turns) == pytest.approx(113, rel=0.2)
    assert fmean(turn.pause > 60 for turn in turns) == pytest.approx(0.2, abs=0.04)
    assert fmean(turn.pause > 300 for turn in turns) == pytest.approx(0.07, abs=0.03)
    assert len(requests) / len(turns) == pytest.approx(1.1, abs=0.03)


@pytest.mark.parametrize(("rig", "typed"), [("rtx5090-a", "off"), ("dgx-spark", "n16")])
def test_by_the_second_day_it_is_on_the_best_config(rig, typed):
    scenario = load_scenario(rig).varied(typed=typed, seeds=1)
    result = compare(scenario, Workload(days=2), switching=False)
    assert result.second_day[0] <= 1.03
    assert result.over_typed < 0.8
    assert result.long_waits[0] < 0.01


def test_without_idle_time_nothing_is_searched():
    scenario = RIG.varied(idle_after=None)
    policy = Policy(scenario, 0)
    run = serve(scenario, ONE_DAY, traffic(scenario, ONE_DAY, 0), policy)
    assert (policy.idle.passes, run.held_up) == (0, {})
    assert {profile for profile, _ in run.starts.values()} <= {"n3", "off"}


def test_the_command_takes_what_the_user_typed(tmp_path, capsys):
    path = tmp_path / "rig.yaml"
    path.write_text(
        "profiles: {off: 40}\nhead: {lengths: {2: 70, 3: 80}}\nprefill: 900\nrequests: 5"
    )
    code, output, _ = simulate(capsys, str(path), "--typed", "n2", "--seeds", "1", "--json")
    assert (code, json.loads(output)["typed"]) == (0, "n2")
    code, _, error = simulate(capsys, str(path), "--typed", "n99")
    assert code == 2
    assert "'n99' is not one of off" in error
