"""What each term of the policy is worth: total time without it, over that with it. Simulated.

python -m benchmarks.ablation [TERM...] [--seeds N] [--first-seed N]

A term is run on the group of cases that it is for.
"""

import argparse
import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from statistics import fmean, stdev
from unittest.mock import patch

from draftgate.bench.simulator.compare import long_waits, traffic
from draftgate.bench.simulator.engine import Run, serve
from draftgate.bench.simulator.load import load_scenario
from draftgate.bench.simulator.random_tables import random_scenario
from draftgate.bench.simulator.scenario import OFF, WORKDAYS, Episode, ProfileSpeeds, Scenario
from draftgate.bench.simulator.strategies import Policy
from draftgate.policy.speeds.decode import KEPT_SAMPLES

RESIDENT, ONE, CHANCES, CROWD, DAYS = "resident", "one", "chances", "crowd", "workday"
THROTTLED, HICCUPS, UNPROBED, CHANGED = "throttled", "hiccups", "unprobed", "changed"
TABLES, COLLAPSED, NOISY, LONG = "tables", "collapsed", "noisy", "long"
NEVER = -1e9  # log odds
ONE_SLOT = {"processes": 1, "slots": 1, "handoff": False, "workloads": WORKDAYS}
# Group -> what it changes in a scenario, and its cases: scenario, workload, hand-off.
CASES = {
    RESIDENT: (
        {"probe": False},
        "cliff mixed yes, cliff-16k mixed no, follow-up chats yes, follow-up agents no, "
        "two-drafters mixed no, depth-of-draft chats yes, drift chats yes, recovery mixed no",
    ),
    ONE: (
        {"processes": 1},
        "cliff agents no, cliff mixed yes, cliff-32k agents yes, cliff-32k agents no, "
        "follow-up chats no, collapse agents no, two-drafters chats no, depth-of-draft mixed no",
    ),
    CHANCES: ({}, "neighbour agents no, hard-text chats yes, cold-probe mixed no"),
    THROTTLED: ({}, "throttling agents no, throttling mixed no"),
    HICCUPS: (
        {"processes": 1, "episodes": (Episode(start=11, requests=1, every=23, speed=0.15),)},
        "cliff-32k agents yes, neighbour mixed no",
    ),
    UNPROBED: ({}, "second-model agents no, second-model chats no"),
    CROWD: (
        {"probe": False, "time_sliced": True, "requests": 300},
        "concurrency chats yes, concurrency mixed no",
    ),
    # On the second day the command and a loser change places, which no audit would show.
    CHANGED: (
        {
            **ONE_SLOT,
            "episodes": (),
            "profiles": {
                "first": ProfileSpeeds(decode=[110, {"from_request": 250, "speed": 45}]),
                "off": ProfileSpeeds(decode=41),
                "second": ProfileSpeeds(decode=[45, {"from_request": 250, "speed": 80}]),
            },
        },
        "hard-text workday no",
    ),
}
CASES[NOISY] = CASES[RESIDENT]
# Group -> the constants of the simulator that it changes while its traffic is made.
TRAFFIC = {
    NOISY: {"workload.DRAFT_NOISE": 0.55, "workload.OFF_NOISE": 0.3},
    LONG: {"workday.SESSIONS": 1, "workday.TURNS": (100, 200)},  # one conversation a day
}
RIGS = {"rtx5090-a": "n3", "rtx5090-b": "n16", "rtx-pro-6000": "n2", "dgx-spark": "off"}


def nothing(*_):
    return 0.0


def no_future(plan, *_):
    return [0.0] * len(plan._names)


def keep_the_newest(model):
    model.samples = model.samples[-KEPT_SAMPLES:]


# Term -> what switches it off, under `draftgate`, and the group that it is for.
TERMS = {
    "cliffs": ("policy.speeds.structure.MOST_CLIFFS", 0, RESIDENT),
    "drift": ("policy.speeds.structure.DRIFT_ODDS", NEVER, RESIDENT),
    "strong-effects": ("policy.speeds.structure.STRONG_ODDS", {}, RESIDENT),
    "odd-runs": ("policy.speeds.structure.ODD_RUN_ODDS", NEVER, HICCUPS),
    "learned-noise": ("policy.speeds.decode.DecodeModel._learn_noise", nothing, NOISY),
    "thinning": ("policy.speeds.decode.DecodeModel._thin", keep_the_newest, RESIDENT),
    "repeats": ("policy.speeds.learning.MOST_REPEATS", 0, RESIDENT),
    "returning-caches": ("policy.speeds.traffic.Traffic.will_return", lambda *_: 0.5, CHANCES),
    "slowdowns": ("policy.speeds.slowdowns.LONGEST", 0, THROTTLED),
    "shared-prefill": ("policy.speeds.prefill.MILD", 0.0, THROTTLED),
    "rescue": ("policy.rescue.MOST_MOVES", 0, RESIDENT),
    "later-turns": ("policy.outlook._Plan._expected", no_future, RESIDENT),
    "rechecks": ("policy.exploration.Explorer._recheck", nothing, RESIDENT),
    "re-read-risk": ("policy.pricing.REREAD_SURCHARGE", 0.0, CROWD),
    "crowding": ("policy.pricing._charge_for_crowding", nothing, CROWD),
    "splitting": ("policy.pricing._charge_for_splitting", nothing, CROWD),
    "guess-of-off": ("policy.pricing.READ_OVER_DECODE", 1e9, UNPROBED),
    "leaving": ("policy.swaps.PAYBACK", math.inf, ONE),
    "repeated-loss": ("policy.swaps.REPEATED", math.inf, COLLAPSED),
    "coming-back": ("policy.swaps.FIRST_WAIT", math.inf, CHANCES),
    "doubling": ("policy.swaps.MOST_DOUBLINGS", 0, ONE),
    "other-lengths": ("search.proposals.MOST_LENGTHS", 0, DAYS),
    "p-mins": ("search.proposals.P_MINS", (), DAYS),
    "later-rounds": ("search.standings.MOST_ROUNDS", 1, DAYS),
    "deeper-turns": ("search.planner.DEEPER", math.inf, LONG),
    "larger-rounds": ("search.requests.MOST_IF_DEEP", 0, TABLES),
    "first-look": ("search.planner.draw_first_look", nothing, TABLES),
    "short-look": ("search.planner.FIRST_LOOK_SHARE", 1.0, COLLAPSED),
    "second-try": ("search.budget.BREAK", 7200.0, TABLES),
    "far-out-lengths": ("search.planner.FAR_OUT", math.inf, DAYS),
    "measuring-again": ("search.changes.Changes.is_resting", True, CHANGED),
    "waiting": ("search.budget.SECONDS_A_WAIT", math.inf, DAYS),
    "budget": ("search.budget.SHARE", math.inf, DAYS),
}


def with_a_slow_command(scenario: Scenario) -> Scenario:
    """The table's own drafters are there to be found."""
    speed = scenario.profiles[OFF].decode[0].speed / 4
    return scenario.varied(profiles={"typed": ProfileSpeeds(decode=speed), **scenario.profiles})


def cases(group: str, seed: int) -> Iterator[tuple[Scenario, str]]:
    if group in (DAYS, LONG):
        for rig, typed in RIGS.items():
            yield load_scenario(rig).varied(typed=typed), "workday"
        for table, workload in enumerate(WORKDAYS, 2 * seed):
            yield random_scenario(table).varied(**ONE_SLOT), workload
        return
    if group in (TABLES, COLLAPSED):
        for table, workload in enumerate([*WORKDAYS] * 3, 6 * seed):
            scenario = random_scenario(table).varied(**ONE_SLOT)
            yield with_a_slow_command(scenario) if group == COLLAPSED else scenario, workload
        return
    changes, listed = CASES[group]
    for name, workload, handoff in map(str.split, listed.split(",")):
        for slots in (1, None) if group == CROWD else (None,):
            own = {"handoff": handoff == "yes", "slots": slots}
            yield load_scenario(name).varied(**own | changes), workload


@cache
def prepared(group: str, seed: int) -> list[tuple]:
    pairs = [(scenario, scenario.workloads[name]) for scenario, name in cases(group, seed)]
    with ExitStack() as patches:
        for name, value in TRAFFIC.get(group, {}).items():
            patches.enter_context(patch(f"draftgate.bench.simulator.{name}", value))
        return [(*pair, traffic(*pair, seed)) for pair in pairs]


def runs(group: str, seeds: range) -> list[Run]:
    return [
        serve(scenario, workload, requests, Policy(scenario, seed), seed)
        for seed in seeds
        for scenario, workload, requests in prepared(group, seed)
    ]


def verdict(group: str, with_it: list[Run], without: list[Run]) -> str:
    more = [own.seconds / base.seconds - 1 for own, base in zip(without, with_it, strict=True)]
    text = f"{group:>10}{fmean(more):+7.1%} ±{stdev(more) / len(more) ** 0.5:.1%}{max(more):+8.1%}"
    if group == ONE:
        before, after = (max(run.swaps for run in each) for each in (with_it, without))
        text += f"  most swaps {before} -> {after}"
    if group == DAYS:
        before, after = (fmean(map(long_waits, each)) for each in (with_it, without))
        text += f"  long waits {before:.2%} -> {after:.2%}"
        before, after = (sum(run.idle_work for run in each) for each in (with_it, without))
        text += f"  idle work {after / before - 1:+.0%}"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("terms", nargs="*", metavar="TERM", help=f"of {', '.join(TERMS)}")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := set(args.terms) - set(TERMS):
        parser.error(f"no such term: {', '.join(unknown)}")
    if args.seeds < 2:
        parser.error("--seeds: an error bar needs two")
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    whole = cache(lambda group: runs(group, seeds))
    print("Simulated. More time without each term: a group's mean, its error, and the worst run.")
    for term in args.terms or TERMS:
        target, value, group = TERMS[term]
        with_it = whole(group)
        with patch(f"draftgate.{target}", value):
            print(f"{term:16}{verdict(group, with_it, runs(group, seeds))}", flush=True)


if __name__ == "__main__":
    main()
