"""The policy on random tables of speeds, each run once from a cold start. All simulated.

python -m benchmarks.random_tables [--tables N] [--first N]
"""

import argparse
from collections import defaultdict
from statistics import fmean

from draftgate.bench.simulator.compare import compare
from draftgate.bench.simulator.random_tables import random_scenario

SET_UPS = {
    "all resident": {},
    "one process": {"processes": 1},
    "one process, tuned": {"processes": 1, "tuned": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tables", type=int, default=100)
    parser.add_argument("--first", type=int, default=1000, help="the seed of the first table")
    args = parser.parse_args()
    print("Simulated total time over each reference: the mean of the tables, then the worst.")
    print(f"{'':20}{'hand-off':9}{'tables':>6}{'ideal':>18}{'best rival':>18}{'off':>18} swaps")
    for name, changes in SET_UPS.items():
        results = defaultdict(list)
        for seed in range(args.first, args.first + args.tables):
            scenario = random_scenario(seed).varied(**changes)
            [workload] = scenario.workloads.values()
            results[scenario.handoff].append(compare(scenario, workload, seed))
        for handoff, group in sorted(results.items(), reverse=True):
            line = f"{name:20}{'yes' if handoff else 'no':9}{len(group):6}"
            for ratio in ("over_ideal", "over_best_rival", "over_off"):
                excess = [getattr(result, ratio) - 1 for result in group]
                line += f"{fmean(excess):+9.1%}{max(excess):+9.1%}"
            print(f"{line}{max(result.most_swaps for result in group):6}", flush=True)


if __name__ == "__main__":
    main()
