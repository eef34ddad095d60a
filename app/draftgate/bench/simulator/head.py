"""An MTP head's true speed in every config: as reported, or else filled in.

A filled-in cell departs from the search's own formula, up or down by the seed. Otherwise the
search would be judged on a world that obeys it.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import product
from random import Random
from typing import NamedTuple

from draftgate.search import OFF, Candidate, Source
from draftgate.search.lengths import Curve, chance_from, tokens_a_step

LONGEST = 16
HEAD = Source("head", 3, LONGEST, predictable=True, takes_p_min=True, chains=True)
NGRAM = Source("ngram", ngram=True)
P_MINS = (0.0, 0.3, 0.5, 0.7, 0.85)
DEPARTURE = 0.05
CHAINED = (0.88, 1.0)  # the reported range of its effect on agent-like work
NGRAM_ALONE = 61.1 / 62.0  # reported, against off
_NAME = re.compile(r"n([1-9]|1[0-6])(?:-p(0\.\d?[1-9]))?(-chained)?")


class Cell(NamedTuple):
    speed: float
    tokens: float  # a step
    reported: bool


def name_of(candidate: Candidate) -> str:
    if candidate.length is None:
        return candidate.source
    p_min = f"-p{candidate.p_min}" if candidate.p_min else ""
    return f"n{candidate.length}{p_min}{'-chained' * candidate.chained}"


def config_named(name: str) -> Candidate | None:
    """`n4`, `n4-p0.85`, `n4-chained` or `ngram`."""
    if found := _NAME.fullmatch(name):
        return Candidate(HEAD.key, int(found[1]), float(found[2] or 0), bool(found[3]))
    return Candidate(NGRAM.key) if name == NGRAM.key else None


def all_configs() -> Iterator[Candidate]:
    yield from (OFF, Candidate(NGRAM.key))
    for config in product(range(1, LONGEST + 1), P_MINS, (False, True)):
        yield Candidate(HEAD.key, *config)


def departure(seed: int, cell: str) -> float:
    return 1 + Random(f"cell {seed} {cell}").choice((-DEPARTURE, DEPARTURE))


def length_cell(
    off: float, speeds: Mapping[int, float], accepted: Mapping[int, float], length: int, seed: int
) -> Cell:
    """At p-min 0, with nothing chained."""
    nearest = min(speeds, key=lambda reported: abs(reported - length))
    if nearest in accepted:
        step = (1 + nearest * accepted[nearest]) / speeds[nearest]
        curve = Curve.through(nearest, accepted[nearest], step * off)
    else:
        curve = _fitted(off, tuple(speeds.items()))
    tokens = tokens_a_step(curve.chance, length)
    if length == nearest:
        return Cell(speeds[length], tokens, True)
    factor = departure(seed, f"n{length}")
    speed = speeds[nearest] * curve.speed(length) / curve.speed(nearest) * factor
    # Half of the departure is in each of the two factors.
    return Cell(speed, min(length + 1, max(1.0, tokens * factor**0.5)), False)


def variant_factor(p_mins: Mapping[float, float], config: Candidate, seed: int) -> float:
    """Of its p-min and its chain, which are taken to be the same at every length."""
    factor = Random(f"chain {seed}").uniform(*CHAINED) if config.chained else 1.0
    if not config.p_min:
        return factor
    if config.p_min in p_mins:
        return factor * p_mins[config.p_min] / p_mins[0]
    return factor * departure(seed, f"p{config.p_min}")


@cache
def sensitivity(tokens: float, length: int) -> float:
    """By what share tokens a step fall when drafts are refused more often by some small share."""
    chance = chance_from(tokens, length)
    slope = sum([position * chance ** (position - 1) for position in range(1, length + 1)])
    return slope * (1 - chance) / tokens


@cache
def _fitted(off: float, speeds: tuple[tuple[int, float], ...]) -> Curve:
    """Where acceptance was not reported: the curve that is nearest to the speeds."""

    def with_chance(chance: float) -> Curve:
        steps = [(n, tokens_a_step(chance, n) * off / speed) for n, speed in speeds]
        cost = sum([n * (step - 1) for n, step in steps]) / sum([n * n for n, _ in steps])
        return Curve(chance, max(0.0, cost))

    def error(curve: Curve) -> float:
        return sum([(curve.speed(n) * off / speed - 1) ** 2 for n, speed in speeds])

    return min((with_chance(percent / 100) for percent in range(5, 100)), key=error)
