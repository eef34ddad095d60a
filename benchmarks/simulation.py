"""The policy on the shipped scenarios that have no idle time. All figures are simulated.

python -m benchmarks.simulation [SUITE...] [--seeds N] [--only SCENARIO] [--json FILE]
"""

import argparse
import json
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from draftgate.bench.simulator.compare import Comparison, compare
from draftgate.bench.simulator.load import load_scenario, shipped_names
from draftgate.bench.simulator.scenario import OFF
from draftgate.policy.types import Reason

HARD = {"depth-of-draft", "cliff-16k", "cliff-32k", "concurrency", "drift", "recovery"}
ONE_PROCESS = [
    *("cliff", "cliff-16k", "cliff-32k", "follow-up"),
    *("collapse", "two-drafters", "content", "depth-of-draft"),
]
RESIDENT = [*ONE_PROCESS, "concurrency", "prefill", "drift", "recovery"]
CHANCES = ["neighbour", "hard-text", "slow-reader", "cold-probe", "throttling", "second-model"]
CHANGE = 250  # the request at which `drift` and `recovery` change

# Suite -> its scenarios, and what it changes in them. Only the first two have limits.
SUITES = {
    "resident": (RESIDENT, {"probe": False}),
    "one-process": (ONE_PROCESS, {"processes": 1}),
    "second-chances": (CHANCES, {}),
    "unrescuable": (RESIDENT, {"probe": False, "unrescuable": 0.8}),
    "blind-drafter": (RESIDENT, {"probe": False, "after_handoff": 0.7}),
    "one-process-unrescuable": (ONE_PROCESS, {"processes": 1, "unrescuable": 0.8}),
    "one-process-blind-drafter": (ONE_PROCESS, {"processes": 1, "after_handoff": 0.7}),
    "one-process-no-probe": (ONE_PROCESS, {"processes": 1, "probe": False}),
    "tools": (["depth-of-draft", "content", "cliff"], {"probe": False, "tools": True}),
    "queued": (["concurrency"], {"probe": False, "slots": 2}),
    "time-sliced": (["concurrency"], {"probe": False, "time_sliced": True}),
}


@dataclass(frozen=True)
class Case:
    suite: str
    scenario: str
    workload: str
    handoff: bool
    tuned: bool
    seeds: int
    first_seed: int


def cases(suite: str, only: list[str], seeds: int, first_seed: int) -> Iterator[Case]:
    names, changes = SUITES[suite]
    for name in names:
        if only and name not in only:
            continue
        needs_tune = name == "two-drafters" and "processes" in changes
        for tuned in (False, True) if needs_tune else (False,):
            for handoff in (True,) if "after_handoff" in changes else (True, False):
                for workload in load_scenario(name).workloads:
                    yield Case(suite, name, workload, handoff, tuned, seeds, first_seed)


def run(case: Case) -> dict:
    scenario = load_scenario(case.scenario).varied(
        **SUITES[case.suite][1], handoff=case.handoff, tuned=case.tuned, seeds=case.seeds
    )
    workload, switching = scenario.workloads[case.workload], case.suite != "second-chances"
    result = compare(scenario, workload, case.first_seed, switching=switching)
    row = vars(case) | result.summary()
    if case.scenario == "drift":
        row["most_starts_after_collapse"] = max(map(len, drafter_starts(result)))
    if case.scenario == "recovery":
        delays = [starts[0] - CHANGE if starts else 999 for starts in drafter_starts(result)]
        row["back_within_150"] = sum(delay <= 150 for delay in delays) / len(delays)
    row["missed"] = [target for target, met in targets(case, row) if not met]
    return row


def drafter_starts(result: Comparison) -> list[list[int]]:
    """By seed, the requests after the change that started on a drafter and were not trials."""
    return [
        sorted(
            index
            for index, (profile, reason) in run.starts.items()
            if index >= CHANGE and profile != OFF and reason is not Reason.EXPLORE
        )
        for run in result.policy
    ]


def targets(case: Case, row: dict) -> Iterator[tuple[str, bool]]:
    hard = case.scenario in HARD
    if case.suite == "resident":
        if case.handoff:
            yield "ideal", row["over_ideal"] <= (1.05 if hard else 1.02)
        else:
            yield "best rival", row["over_best_rival"] <= (1.06 if hard else 1.03)
        yield "worst seed", row["worst_seed_over_off"] <= 1.03
        yield "leaves", row.get("most_starts_after_collapse", 0) <= 8
        yield "returns", row.get("back_within_150", 1) >= 0.9
    elif case.suite == "one-process":
        yield "swaps", row["most_swaps"] <= 30


def line(row: dict) -> str:
    ratios = ("over_ideal", "over_best_rival", "over_off", "worst_seed_over_off")
    name = row["scenario"] + ("+tune" if row["tuned"] else "")
    notes = [f"MISSED {target}" for target in row["missed"]]
    notes += [
        f"{k} {row[k]}" for k in ("most_starts_after_collapse", "back_within_150") if k in row
    ]
    return (
        f"{name:18} {row['workload']:12} {'yes' if row['handoff'] else 'no':8}"
        + "".join(f"{row[ratio] - 1:+8.1%}" if row[ratio] else " " * 8 for ratio in ratios)
        + f"{row['trials']:7.0f}{row['rescues']:8.0f}{row['most_swaps']:6}  {'; '.join(notes)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", action="append", default=[], choices=shipped_names())
    parser.add_argument("--no-handoff", action="store_true", help="only the cases without it")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    rows = []
    with ProcessPoolExecutor(args.jobs) as pool:
        for suite in args.suites or SUITES:
            print(f"\n{suite}: simulated, {args.seeds} seeds; total time over each reference")
            print(f"{'':32}hand-off   ideal   rival     off   worst trials rescues swaps")
            listed = cases(suite, args.only, args.seeds, args.first_seed)
            for row in pool.map(run, [c for c in listed if not (args.no_handoff and c.handoff)]):
                rows.append(row)
                print(line(row), flush=True)
            own = [row["over_best_rival"] for row in rows if row["suite"] == suite]
            print(f"The mean over the rival is {fmean(own) - 1:+.1%}.")
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1), encoding="utf-8")
    missed = sum(bool(row["missed"]) for row in rows)
    print(f"\n{missed} of {len(rows)} cases missed a target.")
    raise SystemExit(bool(missed))


if __name__ == "__main__":
    main()
