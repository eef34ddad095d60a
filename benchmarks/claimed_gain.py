"""The verdict beside the true gain, on random tables. All simulated: one process, no hand-off.

python -m benchmarks.claimed_gain [SET-UP...] [--tables N] [--first N]
"""

import argparse
from random import Random
from statistics import median

from draftgate.bench.simulator.compare import traffic
from draftgate.bench.simulator.engine import serve
from draftgate.bench.simulator.random_tables import random_scenario, with_episodes
from draftgate.bench.simulator.scenario import OFF, WORKDAYS, Episode
from draftgate.bench.simulator.strategies import Policy, Strategy
from draftgate.bench.simulator.workday import NIGHT


def shifted(scenario, seed):
    """Each drafter finds the text harder, either until some request or from it on."""
    random = Random(f"shift {seed}")
    at, episodes = random.randint(150, 500), []
    for name in sorted(scenario.profiles.keys() - {OFF}):
        start, requests = random.choice([(0, at), (at, 10**6)])
        speed = random.uniform(0.3, 0.8)
        episodes.append(Episode(start=start, requests=requests, speed=speed, profile=name))
    return scenario.varied(episodes=tuple(episodes))


SET_UPS = {
    "steady": lambda scenario, seed: scenario,
    "shifts": shifted,
    "slow spells": lambda s, seed: with_episodes(s, seed).varied(slow_spells=0.2, stalls=0.02),
    "interrupted": lambda scenario, seed: scenario.varied(idle_after=5.0),
}


def claimed_and_true(set_up, seed):
    """The verdict is read after a last night, so that no request is pending."""
    scenario = random_scenario(seed).varied(processes=1, slots=1, handoff=False)
    scenario, workload = SET_UPS[set_up](scenario, seed), list(WORKDAYS.values())[seed % 2]
    requests, policy = traffic(scenario, workload, seed), Policy(scenario, seed)
    served, typed = (
        serve(scenario, workload, requests, strategy, seed)
        for strategy in (policy, Strategy(scenario.listed[:1]))
    )
    policy.rest(policy.machine, served.ended, served.ended + NIGHT)
    return policy.idle.audit.ratio(), sum(typed.latencies.values()) / sum(served.latencies.values())


def summary(set_up, seeds):
    runs = [claimed_and_true(set_up, seed) for seed in seeds]
    shown = [(*claimed, true) for claimed, true in runs if claimed]
    errors = [ratio / true - 1 for ratio, _, _, true in shown]
    return {
        "verdicts": len(shown),
        "median error": median(map(abs, errors)),
        "most over": max(errors),
        "most under": min(errors),
        "intervals that hold": sum(
            low - 1e-9 <= true <= high + 1e-9 for _, low, high, true in shown
        ),
        "losses": sum(true < 1 for *_, true in shown),
        "shown as gains": sum(true < 1 < low for _, low, _, true in shown),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("set_ups", nargs="*", metavar="SET-UP", help=f"of {', '.join(SET_UPS)}")
    parser.add_argument("--tables", type=int, default=20)
    parser.add_argument("--first", type=int, default=9000, help="the seed of the first table")
    args = parser.parse_args()
    for number, name in enumerate(args.set_ups or SET_UPS):
        row = summary(name, range(args.first, args.first + args.tables))
        if not number:
            print(f"| set-up | {' | '.join(row)} |\n{'|---' * (len(row) + 1)}|")
        cells = [f"{cell:.1%}" if isinstance(cell, float) else str(cell) for cell in row.values()]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
