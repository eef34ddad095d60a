"""The policy on random tables of speeds, each run once from a cold start. All simulated.

python -m benchmarks.random_tables [SET-UP...] [--tables N] [--first N]
"""

import argparse
from collections import defaultdict
from statistics import fmean

from draftgate.bench.simulator.compare import compare
from draftgate.bench.simulator.random_tables import random_scenario, with_episodes
from draftgate.bench.simulator.scenario import WORKDAYS

DAYS = {"processes": 1, "slots": 1, "handoff": False}
SET_UPS = {
    "resident": {},
    "one-process": {"processes": 1},
    "tuned": {"processes": 1, "tuned": True},
    "episodes": {"processes": 1},
    **{name: DAYS | {"workloads": {name: workload}} for name, workload in WORKDAYS.items()},
}
RATIOS = {"over_best_fixed": "best fixed", "over_typed_or_off": "typed or off", "over_off": "off"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("set_ups", nargs="*", metavar="SET-UP", help=f"of {', '.join(SET_UPS)}")
    parser.add_argument("--tables", type=int, default=60)
    parser.add_argument("--first", type=int, default=1000, help="the seed of the first table")
    args = parser.parse_args()
    if unknown := set(args.set_ups) - set(SET_UPS):
        parser.error(f"no such set-up: {', '.join(unknown)}")
    print("Simulated total time over each reference: the mean of the tables, then the worst.")
    titles = "".join(f"{title:>18}" for title in RATIOS.values())
    print(f"{'':18}{'hand-off':9}{'tables':>6}{titles} swaps  over the best fixed by 20%")
    for name in args.set_ups or SET_UPS:
        results = defaultdict(dict)
        for seed in range(args.first, args.first + args.tables):
            scenario = random_scenario(seed).varied(**SET_UPS[name])
            scenario = with_episodes(scenario, seed) if name == "episodes" else scenario
            [workload] = scenario.workloads.values()
            results[scenario.handoff][seed] = compare(scenario, workload, seed, switching=False)
        for handoff, group in sorted(results.items(), reverse=True):
            line = f"{name:18}{'yes' if handoff else 'no':9}{len(group):6}"
            for ratio in RATIOS:
                excess = [getattr(result, ratio) - 1 for result in group.values()]
                line += f"{fmean(excess):+9.1%}{max(excess):+9.1%}"
            far = [seed for seed, result in group.items() if result.over_best_fixed > 1.2]
            swaps = max(result.most_swaps for result in group.values())
            print(f"{line}{swaps:6}  {far}", flush=True)


if __name__ == "__main__":
    main()
