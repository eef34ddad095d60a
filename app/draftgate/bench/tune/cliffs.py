"""Narrow down a cliff, which the doubling depths alone place only within a factor of two."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import geometric_mean, median

from draftgate.bench.tune.cells import is_trusted, make_cells
from draftgate.bench.tune.grid import Step
from draftgate.bench.tune.samples import Run, runs_of_cell, samples_of
from draftgate.policy.types import Content

DROP = 1.6  # times slower from one depth to the next, beyond what the baseline loses
NARROW_ENOUGH = 1.15  # the ratio of the depths on either side
MOST_STEPS = 4  # halve a doubling to within that ratio, after one look at its start


@dataclass(frozen=True, slots=True)
class Cliff:
    content: Content
    depths: tuple[int, int]  # of the cells on either side
    fast: float  # tokens a second
    slow: float
    below: int  # the deepest context that was still fast
    above: int  # the shallowest that was slow
    tried: frozenset[int]

    def next_step(self, tokens: int) -> Step | None:
        if len(self.tried) >= MOST_STEPS or self.above <= NARROW_ENOUGH * self.below:
            return None
        # Most cliffs are at a drafter's trained length, a power of two: look just past it first.
        start = math.sqrt(self.below * self.above) if self.tried else self.depths[0] + tokens
        depth = round(start) + 2 * tokens + 128
        if depth in self.tried or depth >= self.depths[1]:
            return None
        return Step(depth, self.content, edge=True)

    def __str__(self) -> str:
        return (
            f"falls from {self.fast:.3g} to {self.slow:.3g} tok/s "
            f"between {self.below:,} and {self.above:,} tokens of context"
        )


def find_cliff(runs: Sequence[Run], baseline: Sequence[Run]) -> Cliff | None:
    """The steepest fall of a profile against the baseline, if it is steep."""
    theirs = {cell.place: cell.decode for cell in make_cells("", baseline) if is_trusted(cell)}
    ratios: dict[int, dict[tuple[Content, str], float]] = defaultdict(dict)
    for cell in filter(is_trusted, make_cells("", runs)):
        place = cell.place
        if place.is_plain and cell.decode and (usual := theirs.get(place)):
            ratios[place.depth][place.content, place.turn] = cell.decode / usual
    falls = []
    for low, high in pairwise(sorted(ratios)):
        if common := [kind for kind in ratios[low] if kind in ratios[high]]:
            drops = [ratios[low][kind] / ratios[high][kind] for kind in common]
            # Content that happens to draft well at one depth is no cliff.
            drop = min(geometric_mean(drops), median(drops))
            falls.append((drop, low, high, common[drops.index(max(drops))][0]))
    drop, low, high, content = max(falls, default=(0.0, 0, 0, Content.PROSE))
    if drop < DROP:
        return None
    edges = [run for run in runs if run.step.edge and low < run.step.depth < high]
    before = list(_points(runs_of_cell(runs, Step(low, content))))
    after = list(_points(runs_of_cell(runs, Step(high, content))))
    fast, slow = (median(speed for _, speed in side) for side in (before, after))
    between = list(_points(edges))
    middle = math.sqrt(fast * slow)
    above = min(at for at, _ in [*after, *(p for p in between if p[1] < middle)])
    below = max(at for at, _ in [*before, *(p for p in between if p[0] < above)])
    tried = frozenset(run.step.depth for run in edges)
    return Cliff(content, (low, high), fast, slow, below, above, tried)


def _points(runs: Sequence[Run]) -> Iterator[tuple[int, float]]:
    """The context halfway through each answer, and its speed."""
    for sample in filter(is_trusted, samples_of(runs)):
        seen = sample.observation
        if speed := seen.tokens_per_second:
            yield seen.prompt_tokens + seen.cached_tokens + seen.generated // 2, speed
