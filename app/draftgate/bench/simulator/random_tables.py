"""Scenarios that nobody reported, so that the policy is not fitted to those that were."""

import math
from itertools import product
from random import Random

from draftgate.bench.simulator.scenario import (
    OFF,
    WORKLOADS,
    Episode,
    ProfileSpeeds,
    Scenario,
    SpeedRow,
)

DEPTHS = (0, 1500, 3000, 6000, 12_000, 24_000, 48_000, 96_000)  # of a gradual decline


def random_scenario(seed: int) -> Scenario:
    """One to three drafters, each with its own mix of effects, and one workload."""
    random = Random(f"table {seed}")
    off = _log_uniform(random, 4, 150)
    prefill = off * _log_uniform(random, 8, 60)
    slowing = random.choice((0.0, random.uniform(0, 1.5)))  # of every profile, at 100,000 tokens
    profiles = {
        f"drafter-{number}": _drafter(random, off, prefill, slowing)
        for number in range(1, random.randint(1, 3) + 1)
    }
    rows = [_row(off / (1 + slowing * depth / 100_000), depth) for depth in DEPTHS]
    profiles[OFF] = ProfileSpeeds(decode=tuple(rows))
    workload = random.choice(list(WORKLOADS))
    return Scenario(profiles=profiles, prefill=prefill).varied(
        load=_log_uniform(random, 100, 800) / off,
        handoff=random.random() < 0.5,
        workloads={workload: WORKLOADS[workload]},
        seeds=1,
    )


def with_episodes(scenario: Scenario, seed: int) -> Scenario:
    """One or two of: a neighbour, hard text, throttling, and a probe that ran cold."""
    random, episodes, probe_speed = Random(f"episodes {seed}"), [], 1.0
    for kind in random.sample(("neighbour", "text", "throttle", "probe"), random.randint(1, 2)):
        start, length = random.randint(20, 300), random.randint(3, 12)
        speed = random.uniform(0.25, 0.5)
        if kind == "neighbour":
            episodes.append(Episode(start=start, requests=length, speed=speed))
        elif kind == "text":
            episodes += [
                Episode(start=start, requests=length, speed=speed, profile=name)
                for name in scenario.profiles
                if name != OFF
            ]
        elif kind == "throttle":
            length = random.randint(30, 90)
            episodes.append(Episode(start=length, requests=length, speed=0.6, every=2 * length))
        else:
            probe_speed = random.uniform(0.4, 0.7)
    return scenario.varied(episodes=tuple(episodes), probe_speed=probe_speed)


def _drafter(random: Random, off: float, prefill: float, slowing: float) -> ProfileSpeeds:
    def sometimes(chance: float, low: float, high: float) -> float:
        return _log_uniform(random, low, high) if random.random() < chance else 1.0

    level = off * _log_uniform(random, 0.7, 2.5) * sometimes(0.12, 0.04, 0.4)
    cliff_at, cliff = round(_log_uniform(random, 1000, 60_000)), sometimes(0.4, 0.1, 1.6)
    decline = sometimes(0.3, 0.8, 0.95)  # for each doubling of depth
    follow_up, code = sometimes(0.25, 0.3, 1.2), sometimes(0.6, 0.8, 2.5)
    rows = []
    for depth, later, is_code in product(sorted({*DEPTHS, cliff_at}), (False, True), (False, True)):
        speed = level * decline ** math.log2(max(1, depth / 750)) / (1 + slowing * depth / 100_000)
        speed *= (cliff if depth >= cliff_at else 1) * follow_up**later * code**is_code
        conditions = {"turn": "follow-up"} if later else {}
        rows.append(_row(speed, depth, **conditions, **({"content": "code"} if is_code else {})))
    prefill *= sometimes(0.4, 0.75, 1) * sometimes(0.05, 0.01, 0.3)
    return ProfileSpeeds(decode=tuple(rows), prefill=prefill)


def _row(speed: float, above: int, **conditions: str) -> SpeedRow:
    row = SpeedRow(speed=max(0.01, speed))
    return row.model_copy(update={"above": above, **conditions})


def _log_uniform(random: Random, low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))
