"""The gain that the gateway shows, beside the true one, on random tables. All simulated.

python -m benchmarks.claimed_gain [SET-UP...] [--tables N] [--first N]
"""

import argparse
from statistics import median

from benchmarks.random_tables import SET_UPS
from draftgate.bench.simulator.compare import traffic
from draftgate.bench.simulator.engine import serve
from draftgate.bench.simulator.random_tables import random_scenario, with_episodes
from draftgate.bench.simulator.strategies import Policy, Strategy

LOSS = 0.95


def claimed_and_true(set_up, seed):
    scenario = random_scenario(seed).varied(**SET_UPS[set_up])
    scenario = with_episodes(scenario, seed) if set_up == "episodes" else scenario
    [workload] = scenario.workloads.values()
    requests, policy = traffic(scenario, workload, seed), Policy(scenario, seed)
    served, typed = (
        sum(serve(scenario, workload, requests, strategy, seed).latencies.values())
        for strategy in (policy, Strategy(scenario.listed[:1]))
    )
    return policy.gain.ratio or 1.0, typed / served


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("set_ups", nargs="*", metavar="SET-UP", help=f"of {', '.join(SET_UPS)}")
    parser.add_argument("--tables", type=int, default=60)
    parser.add_argument("--first", type=int, default=5000, help="the seed of the first table")
    args = parser.parse_args()
    print("| set-up | median error | most over | most under | losses over 5% | shown as gains |")
    print("|---" * 6 + "|")
    for name in args.set_ups or SET_UPS:
        pairs = [claimed_and_true(name, args.first + n) for n in range(args.tables)]
        errors = [claimed / true - 1 for claimed, true in pairs]
        losses = [claimed for claimed, true in pairs if true < LOSS]
        cells = f"{median(map(abs, errors)):.1%} | {max(errors):+.0%} | {min(errors):+.0%}"
        print(f"| {name} | {cells} | {len(losses)} | {sum(c > 1 for c in losses)} |", flush=True)


if __name__ == "__main__":
    main()
