"""The policy beside the typed command, fixed profiles and the ideal, on the same requests."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from draftgate.bench.simulator import workday
from draftgate.bench.simulator.engine import Run, serve
from draftgate.bench.simulator.scenario import OFF, Scenario, Workload
from draftgate.bench.simulator.speeds import Speeds
from draftgate.bench.simulator.strategies import HandRule, Ideal, Policy, Strategy
from draftgate.bench.simulator.workload import Request, generate
from draftgate.policy.types import Reason

BEST_CONFIG = "best config"  # of a head; which one that is depends on the seed
LONG_WAIT = 5.0  # seconds


@dataclass(slots=True)
class Comparison:
    """Lists hold one entry a seed. Times are total seconds."""

    policy: list[Run] = field(default_factory=list)
    typed: list[Run] = field(default_factory=list)  # the user's own command, on its own
    advice: list[list[str]] = field(default_factory=list)
    ideal: list[float] = field(default_factory=list)
    fixed: dict[str, list[float]] = field(default_factory=dict)
    hand_rule: dict[str, list[float]] = field(default_factory=dict)  # by the drafter that it uses
    second_day: list[float] = field(default_factory=list)  # decode time ÷ the best fixed one's
    visits: list[int] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return fmean(run.seconds for run in self.policy)

    @property
    def over_ideal(self) -> float:
        return self.seconds / fmean(self.ideal)

    @property
    def over_best_fixed(self) -> float:
        return self.seconds / min(map(fmean, self.fixed.values()))

    @property
    def over_best_rival(self) -> float:
        """Against the best of the fixed profiles and the hand rule."""
        return self.seconds / min(map(fmean, [*self.fixed.values(), *self.hand_rule.values()]))

    @property
    def over_off(self) -> float:
        return self.seconds / fmean(self.fixed[OFF])

    @property
    def worst_over_off(self) -> float:
        pairs = zip(self.policy, self.fixed[OFF], strict=True)
        return max(run.seconds / off for run, off in pairs)

    @property
    def over_typed(self) -> float:
        return self.seconds / fmean(run.seconds for run in self.typed)

    @property
    def over_typed_or_off(self) -> float:
        """Against the better of the two."""
        return max(self.over_typed, self.over_off)

    @property
    def worst_over_typed(self) -> float:
        pairs = zip(self.policy, self.typed, strict=True)
        return max(run.seconds / typed.seconds for run, typed in pairs)

    @property
    def most_swaps(self) -> int:
        return max(run.swaps for run in self.policy)

    @property
    def long_waits(self) -> list[float]:
        return list(map(long_waits, self.policy))

    def summary(self) -> dict[str, Any]:
        reasons = [[reason for _, reason in run.starts.values()] for run in self.policy]
        return {
            "seconds": {
                "policy": self.seconds,
                "ideal": fmean(self.ideal) if self.ideal else None,
                "hand_rule": min(map(fmean, self.hand_rule.values()), default=None),
                "fixed": {name: fmean(seconds) for name, seconds in self.fixed.items()},
                "typed": fmean(run.seconds for run in self.typed),
            },
            "over_ideal": self.over_ideal if self.ideal else None,
            "over_best_rival": self.over_best_rival,
            "over_best_fixed": self.over_best_fixed,
            "over_off": self.over_off,
            "worst_seed_over_off": self.worst_over_off,
            "over_typed": self.over_typed,
            "worst_seed_over_typed": self.worst_over_typed,
            "second_day_decode": fmean(self.second_day) if self.second_day else None,
            "worst_second_day_decode": max(self.second_day, default=None),
            "long_waits": fmean(self.long_waits),
            "worst_long_waits": max(self.long_waits),
            "visits": fmean(self.visits),
            "idle_work_seconds": fmean(run.idle_work for run in self.policy),
            "trials": fmean(run.count(Reason.EXPLORE) for run in reasons),
            "rescues": fmean(run.moves for run in self.policy),
            "most_swaps": self.most_swaps,
            "advice": sorted({line for lines in self.advice for line in lines}),
        }


def long_waits(run: Run) -> float:
    """The share of requests that idle work held up for long."""
    return sum(wait > LONG_WAIT for wait in run.held_up.values()) / len(run.latencies)


def traffic(scenario: Scenario, workload: Workload, seed: int) -> list[Request]:
    return (workday.generate if workload.days else generate)(scenario, workload, seed)


def compare(
    scenario: Scenario, workload: Workload, first_seed: int = 0, *, switching: bool = True
) -> Comparison:
    """Without `switching`, the ideal and the hand rule are left out, which is quicker."""
    result = Comparison()
    for seed in range(first_seed, first_seed + scenario.seeds):
        _add_seed(result, scenario, workload, seed, switching)
    return result


def _add_seed(
    result: Comparison, scenario: Scenario, workload: Workload, seed: int, switching: bool
) -> None:
    requests = traffic(scenario, workload, seed)

    def run(strategy: Strategy) -> Run:
        return serve(scenario, workload, requests, strategy, seed)

    policy = Policy(scenario, seed)
    result.policy.append(run(policy))
    result.advice.append(policy.router.advice())
    result.visits.append(policy.idle.passes)
    second_day = [request for request in requests if request.day == 1]
    names = {name: name for name in scenario.listed}
    if scenario.head:
        names[BEST_CONFIG] = Speeds(scenario, seed).best_config(second_day or requests)
    fixed = {label: run(Strategy([name])) for label, name in names.items()}
    for label, alone in fixed.items():
        result.fixed.setdefault(label, []).append(alone.seconds)
    result.typed.append(fixed[scenario.listed[0]])
    if switching:
        result.ideal.append(run(Ideal(list(dict.fromkeys(names.values())))).seconds)
        for name in [name for name in scenario.profiles if name != OFF]:
            result.hand_rule.setdefault(name, []).append(run(HandRule([name, OFF])).seconds)
    if second_day:
        own, *others = (
            sum([served.decoding[request.index] for request in second_day])
            for served in (result.policy[-1], *fixed.values())
        )
        result.second_day.append(own / min(others))
