"""How true the simulator and the search's formula are to what real machines did.

python -m benchmarks.calibration [TRACE]

TRACE is a CSV of an agent's requests to a head at draft length 6, with the columns
context_after, read, prefill_ms, generated, decode_ms, drafted and accepted.
"""

import argparse
import csv
from pathlib import Path
from statistics import fmean, linear_regression, median, quantiles, stdev

from benchmarks.workday import RIGS
from draftgate.bench.simulator.compare import traffic
from draftgate.bench.simulator.engine import serve
from draftgate.bench.simulator.load import load_scenario
from draftgate.bench.simulator.scenario import OFF
from draftgate.bench.simulator.strategies import Strategy
from draftgate.policy.types import Observation
from draftgate.search.lengths import Curve

LENGTH = 6
LONG_ANSWER = 50  # tokens; shorter ones have too few steps to time
LONG_READ = 5000
SEEDS = 5


class Recorder(Strategy):
    def __init__(self) -> None:
        super().__init__([f"n{LENGTH}"])
        self.seen: list[Observation] = []

    def end(self, attempt) -> None:
        self.seen.append(attempt.observation())


def simulated() -> list[Observation]:
    scenario, recorder = load_scenario("rtx5090-a"), Recorder()
    workload = scenario.workloads["workday"]
    for seed in range(SEEDS):
        serve(scenario, workload, traffic(scenario, workload, seed), recorder, seed)
    return recorder.seen


def traced(path: Path) -> list[Observation]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]
    return [
        Observation(
            int(row["read"]),
            int(row["context_after"] - row["read"] - row["generated"]),
            row["prefill_ms"] / 1000,
            int(row["generated"]),
            row["decode_ms"] / 1000,
            int(row["drafted"]),
            int(row["accepted"]),
        )
        for row in rows
    ]


def describe(seen: list[Observation]) -> dict[str, str]:
    long = [run for run in seen if run.generated >= LONG_ANSWER and run.drafted]
    speeds = [run.tokens_per_second for run in long]
    steps = [run.decode_seconds * LENGTH / run.drafted for run in long]
    depths = [run.prompt_tokens + run.cached_tokens for run in long]
    slope, level = linear_regression(depths, steps)
    at_one_depth = [s / (level + slope * d) for s, d in zip(steps, depths, strict=True)]
    prefill = sum(run.prefill_seconds for run in seen)
    decode = sum(run.decode_seconds for run in seen)
    answers = [run.generated for run in seen]
    return {
        "context, median": f"{median(r.prompt_tokens + r.cached_tokens for r in seen):,.0f}",
        "read a turn, median": f"{median(run.prompt_tokens for run in seen):.0f}",
        "reads over 5k": f"{fmean(run.prompt_tokens > LONG_READ for run in seen):.1%}",
        "answer, median": f"{median(answers):.0f}",
        "answer, one in ten over": f"{quantiles(answers, n=10)[-1]:.0f}",
        "prefill's share of time": f"{prefill / (prefill + decode):.0%}",
        "spread of tok/s": f"{stdev(speeds) / fmean(speeds):.1%}",
        "spread of time a step": f"{stdev(steps) / fmean(steps):.1%}",
        "the same, at one depth": f"{stdev(at_one_depth):.1%}",
        "a step's slowing by 100k": f"{slope * 100_000 / level:.0%}",
    }


def print_predictions() -> None:
    print("\nThe length predicted from each reported one, and its reported loss against the best:")
    for rig in RIGS:
        scenario = load_scenario(rig)
        speeds, off = scenario.head.lengths, scenario.profiles[OFF].decode[0].speed
        cells = []
        for length, accepted in scenario.head.accepted.items():
            step = (1 + length * accepted) / speeds[length]
            best = max(speeds, key=Curve.through(length, accepted, step * off).speed)
            cells.append(f"n{length}: n{best} {max(speeds.values()) / speeds[best] - 1:.1%}")
        print(f"{rig:14}{', '.join(cells) or 'acceptance was not reported'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", nargs="?", type=Path, metavar="TRACE")
    args = parser.parse_args()
    columns = {"simulated": describe(simulated())}
    if args.trace:
        columns["trace"] = describe(traced(args.trace))
    print(f"{'':26}" + "".join(f"{title:>11}" for title in columns))
    for row in columns["simulated"]:
        print(f"{row:26}" + "".join(f"{column[row]:>11}" for column in columns.values()))
    print_predictions()


if __name__ == "__main__":
    main()
