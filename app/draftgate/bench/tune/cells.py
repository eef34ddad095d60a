"""Runs, reduced to one row for each profile and situation."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from draftgate.bench.tune.samples import Run, Sample, decode_speeds
from draftgate.policy.types import Content, Turn
from draftgate.state.tune import Flaw

LONE_RUN_NOISE = 0.1  # of its speed: assumed, where there is no second run to compare with


class Place(NamedTuple):
    depth: int
    content: Content
    turn: Turn
    streams: int
    temperature: float | None

    @property
    def is_plain(self) -> bool:
        """One request at a time, at the server's own temperature."""
        return self.streams == 1 and self.temperature is None

    @property
    def order(self) -> tuple[float, int, int, int, str]:
        heat = -1 if self.temperature is None else self.temperature
        return heat, self.streams, list(Content).index(self.content), self.depth, self.turn


@dataclass(frozen=True, slots=True)
class Cell:
    profile: str
    place: Place
    runs: int
    prompt_tokens: int
    generated_tokens: int
    decode: float | None  # tokens a second, of each stream: the median of the runs
    decode_low: float | None
    decode_high: float | None
    prefill: float | None  # of a cold prompt
    prefill_seconds: float
    acceptance: float | None
    flaw: Flaw | None

    @property
    def noise(self) -> float:
        """Half the range of the runs, as a share of their median."""
        if self.runs < 2 or not (self.decode and self.decode_low and self.decode_high):
            return LONE_RUN_NOISE
        return (self.decode_high - self.decode_low) / 2 / self.decode


def make_cells(profile: str, runs: Iterable[Run]) -> list[Cell]:
    by_place: dict[Place, dict[int, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for run in (run for run in runs if not run.step.edge):
        step = run.step
        for sample in run.samples:
            place = Place(step.depth, step.content, sample.turn, step.streams, step.temperature)
            by_place[place][step.run].append(sample)
    cells = [_cell(profile, place, list(found.values())) for place, found in by_place.items()]
    return sorted(cells, key=lambda cell: cell.place.order)


def is_trusted(measured: Sample | Cell) -> bool:
    """A run that was cut short is a true measure of something slow."""
    return measured.flaw in (None, "cut")


def _cell(profile: str, place: Place, runs: Sequence[Sequence[Sample]]) -> Cell:
    every = [sample for run in runs for sample in run]
    sound = [kept for run in runs if (kept := list(filter(is_trusted, run)))]
    counted = sound or runs
    samples = [sample for run in counted for sample in run]
    speeds = [median(found) for run in counted if (found := decode_speeds(run))]
    is_cold = place.turn == "first" and place.streams == 1
    prefills = [speed for s in every if is_cold and (speed := s.prefill_speed)]
    seen = [sample.observation for sample in samples]
    drafted = sum(o.drafted for o in seen)
    return Cell(
        profile=profile,
        place=place,
        runs=len(counted),
        prompt_tokens=round(median(o.prompt_tokens + o.cached_tokens for o in seen)),
        generated_tokens=round(median(o.generated for o in seen)),
        decode=median(speeds) if speeds else None,
        decode_low=min(speeds, default=None),
        decode_high=max(speeds, default=None),
        prefill=median(prefills) if prefills else None,
        prefill_seconds=median(o.prefill_seconds for o in seen),
        acceptance=sum(o.accepted for o in seen) / drafted if drafted else None,
        flaw=next((sample.flaw for sample in samples if sample.flaw), None),
    )
