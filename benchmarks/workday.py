"""Three days of an agent's work on each reported rig, from each command that people type.

python -m benchmarks.workday [RIG...] [--typed COMMAND] [--seeds N] [--json FILE]

All figures are simulated: one process, no hand-off, no `tune`, and no idle time before the first
request.
"""

import argparse
import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from draftgate.bench.simulator.compare import compare
from draftgate.bench.simulator.load import load_scenario

RIGS = ["rtx5090-a", "rtx5090-b", "rtx-pro-6000", "dgx-spark"]
TYPED = ["off", "n3", "n2", "n4-p0.85", "n16"]
TARGETS = {"worst_seed_over_typed": 1.02, "long_waits": 0.01}


def run(rig: str, typed: str, seeds: int, first_seed: int) -> Iterator[dict]:
    scenario = load_scenario(rig).varied(typed=typed, seeds=seeds)
    for name, workload in scenario.workloads.items():
        row = compare(scenario, workload, first_seed, switching=False).summary()
        missed = [target for target, most in TARGETS.items() if row[target] > most]
        yield {
            "suite": "workday",
            "scenario": rig,
            "typed": typed,
            "workload": name,
            **row,
            "missed": missed,
        }


def line(row: dict) -> str:
    ratios = ("second_day_decode", "worst_second_day_decode", "over_typed", "worst_seed_over_typed")
    return (
        f"{row['scenario']:14}{row['typed']:10}{row['workload']:17}"
        + "".join(f"{row[ratio] - 1:+8.1%}" for ratio in ratios)
        + f"{row['long_waits']:8.2%}{row['worst_long_waits']:8.2%}{row['visits']:7.0f}  "
        + "; ".join(f"MISSED {target}" for target in row["missed"])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rigs", nargs="*", metavar="RIG", help=f"of {', '.join(RIGS)}")
    parser.add_argument("--typed", action="append", choices=TYPED)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    if unknown := set(args.rigs) - set(RIGS):
        parser.error(f"no such rig: {', '.join(unknown)}")
    print(f"Simulated, {args.seeds} seeds. Each pair is the mean, then the worst seed.")
    print(f"{'':41}{'day 2 over best':>16}{'over typed':>16}{'waits over 5 s':>16} visits")
    rows = []
    for rig, typed in product(args.rigs or RIGS, args.typed or TYPED):
        for row in run(rig, typed, args.seeds, args.first_seed):
            rows.append(row)
            print(line(row), flush=True)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1), encoding="utf-8")
    raise SystemExit(any(row["missed"] for row in rows))


if __name__ == "__main__":
    main()
