"""A few seeds of the sweep that `python -m benchmarks.simulation` runs whole."""

import pytest

from draftgate.bench.simulator.compare import compare
from draftgate.bench.simulator.engine import serve
from draftgate.bench.simulator.load import load_scenario
from draftgate.bench.simulator.random_tables import random_scenario
from draftgate.bench.simulator.strategies import Policy
from draftgate.bench.simulator.workload import generate
from draftgate.policy.types import Reason


def simulate(name, workload, **changes):
    scenario = load_scenario(name).varied(seeds=1, **changes)
    return compare(scenario, scenario.workloads[workload])


@pytest.mark.parametrize(
    ("name", "workload", "limit"),
    [
        ("cliff", "mixed", 1.02),
        ("cliff-32k", "agents", 1.05),
        ("follow-up", "chats", 1.02),
        ("collapse", "mixed", 1.02),
        ("two-drafters", "mixed", 1.02),
        ("prefill", "long-prompts", 1.02),
        ("concurrency", "chats", 1.05),
    ],
)
def test_with_hand_off_the_policy_comes_close_to_the_ideal(name, workload, limit):
    result = simulate(name, workload, probe=False)
    assert result.over_ideal <= limit
    assert result.worst_over_off <= 1.03


@pytest.mark.parametrize("name", ["cliff-16k", "collapse", "follow-up"])
def test_without_hand_off_it_keeps_up_with_the_best_simple_choice(name):
    assert simulate(name, "agents", probe=False, handoff=False).over_best_rival <= 1.03


def test_streams_are_not_split_between_processes_that_take_turns_on_the_device():
    result = simulate("concurrency", "mixed", probe=False, handoff=False, time_sliced=True)
    assert result.worst_over_off <= 1.05


def test_with_one_process_swaps_are_few_and_pay():
    result = simulate("cliff-32k", "agents", processes=1)
    assert result.over_typed_or_off < 1
    assert 2 <= result.most_swaps <= 30


def test_with_no_idle_time_what_was_left_wrongly_comes_back():
    cases = {"neighbour": "agents", "hard-text": "chats", "slow-reader": "short-answers"}
    cases |= {"cold-probe": "mixed", "throttling": "mixed", "second-model": "agents"}
    excess = {}
    for name, workload in cases.items():
        scenario = load_scenario(name).varied(seeds=1, handoff=False)
        result = compare(scenario, scenario.workloads[workload], switching=False)
        excess[name] = result.over_typed_or_off - 1
    assert max(excess[name] for name in ("neighbour", "hard-text", "throttling")) <= 0.07
    assert sum(excess.values()) / len(excess) <= 0.12


def test_where_the_best_profile_has_no_room_tune_is_advised_and_then_enough():
    assert "tune" in simulate("two-drafters", "chats", processes=1, requests=40).advice[0][0]
    result = simulate("two-drafters", "chats", processes=1, tuned=True)
    assert result.over_best_rival <= 1.05
    assert result.advice == [[]]


def starts_on_the_drafter_after_the_change(name):
    scenario = load_scenario(name)
    workload = scenario.workloads["mixed"]
    run = serve(scenario, workload, generate(scenario, workload, 0), Policy(scenario, 0))
    return [n for n, start in run.starts.items() if n >= 250 and start == ("dspark", Reason.BEST)]


def test_a_drafter_that_collapses_is_left():
    assert 1 <= len(starts_on_the_drafter_after_the_change("drift")) <= 8


def test_a_drafter_that_recovers_is_taken_back():
    assert starts_on_the_drafter_after_the_change("recovery")[0] <= 250 + 150


@pytest.mark.parametrize("seed", range(8))
def test_on_random_tables_it_is_never_noticeably_slower_than_off(seed):
    one_process = seed % 2
    scenario = random_scenario(seed).varied(processes=1 if one_process else None)
    [workload] = scenario.workloads.values()
    result = compare(scenario, workload, seed)
    assert result.over_off <= (1.10 if one_process else 1.03)
    assert result.most_swaps <= 30
    assert one_process or result.over_best_rival <= 1.08
