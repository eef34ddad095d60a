"""The policy beside each fixed profile, the hand rule and the ideal, on the same requests."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from draftgate.bench.simulator.engine import Run, serve
from draftgate.bench.simulator.scenario import OFF, Scenario, Workload
from draftgate.bench.simulator.strategies import HandRule, Ideal, Policy, Strategy
from draftgate.bench.simulator.workload import generate
from draftgate.routing.types import Reason


@dataclass(slots=True)
class Comparison:
    """Lists hold one entry a seed. Times are total seconds."""

    policy: list[Run]
    advice: list[list[str]]
    ideal: list[float]
    fixed: dict[str, list[float]]
    hand_rule: dict[str, list[float]]  # by the drafter that it uses

    @property
    def seconds(self) -> float:
        return fmean(run.seconds for run in self.policy)

    @property
    def over_ideal(self) -> float:
        return self.seconds / fmean(self.ideal)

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
    def most_swaps(self) -> int:
        return max(run.swaps for run in self.policy)

    def summary(self) -> dict[str, Any]:
        reasons = [[reason for _, reason in run.starts.values()] for run in self.policy]
        return {
            "seconds": {
                "policy": self.seconds,
                "ideal": fmean(self.ideal),
                "hand_rule": min(map(fmean, self.hand_rule.values()), default=None),
                "fixed": {name: fmean(seconds) for name, seconds in self.fixed.items()},
            },
            "over_ideal": self.over_ideal,
            "over_best_rival": self.over_best_rival,
            "over_off": self.over_off,
            "worst_seed_over_off": self.worst_over_off,
            "trials": fmean(run.count(Reason.EXPLORE) for run in reasons),
            "rescues": fmean(run.moves for run in self.policy),
            "most_swaps": self.most_swaps,
            "advice": sorted({line for lines in self.advice for line in lines}),
        }


def compare(scenario: Scenario, workload: Workload, first_seed: int = 0) -> Comparison:
    names = list(scenario.profiles)
    fixed: dict[str, list[float]] = {name: [] for name in names}
    result = Comparison([], [], [], fixed, {name: [] for name in names if name != OFF})
    for seed in range(first_seed, first_seed + scenario.seeds):
        requests = generate(scenario, workload, seed)
        policy = Policy(scenario, seed)
        result.policy.append(serve(scenario, workload, requests, policy))
        result.advice.append(policy.router.advice())
        rivals = [
            (result.ideal, Ideal(names)),
            *((times, Strategy([name])) for name, times in result.fixed.items()),
            *((times, HandRule([name, OFF])) for name, times in result.hand_rule.items()),
        ]
        for times, strategy in rivals:
            times.append(serve(scenario, workload, requests, strategy).seconds)
    return result
