"""What to measure, and in which order."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from draftgate.errors import ConfigError
from draftgate.policy.types import Content

FIRST_DEPTH = 2048
CONTENTS = (Content.PROSE, Content.CODE, Content.EDIT)
STREAMS = (2, 4, 8)


@dataclass(frozen=True, slots=True)
class Settings:
    depths: tuple[int, ...] = ()  # empty: 2k, doubling up to the model's limit
    max_depth: int | None = None
    contents: tuple[Content, ...] = CONTENTS
    concurrency: tuple[int, ...] = ()  # empty: doubling up to the number of slots
    temperatures: tuple[float, ...] = ()  # beside the server's own
    draft_lengths: tuple[int, ...] = ()
    tokens: int = 128
    runs: int = 3
    budget: float = 1200.0  # seconds
    filler: Path | None = None
    fresh: bool = False
    seed: bool = True

    @property
    def least_depth(self) -> int:
        """Room for two answers, two passages to edit, and the instructions."""
        return 5 * self.tokens + 256

    def asks_for(self, step: "Step") -> bool:
        return (
            (step.edge or step.depth in (self.depths or [step.depth]))
            and step.depth <= (self.max_depth or step.depth)
            and step.content in self.contents
            and step.streams in (1, *(self.concurrency or STREAMS))
            and step.temperature in (None, *self.temperatures)
            and step.run < self.runs
        )


@dataclass(frozen=True, slots=True)
class Limits:
    context: int  # of one request
    slots: int
    pooled: bool  # the slots share that context


@dataclass(frozen=True, slots=True)
class Step:
    """One run of a cell: a first turn and its follow-up, or several first turns at once."""

    depth: int
    content: Content
    streams: int = 1
    temperature: float | None = None
    run: int = 0
    edge: bool = False  # looks for a cliff between two depths, and is no cell of the report

    @property
    def cell(self) -> tuple[int, Content, int, float | None]:
        return self.depth, self.content, self.streams, self.temperature

    def __str__(self) -> str:
        parts = [depth_label(self.depth), self.content.value]
        parts += [f"{self.streams} at once"] if self.streams > 1 else []
        parts += [f"temperature {self.temperature:g}"] if self.temperature is not None else []
        return ", ".join([*parts, "locating a cliff" if self.edge else f"run {self.run + 1}"])


def depth_label(depth: int) -> str:
    return f"{depth // 1024}k" if depth % 1024 == 0 else str(depth)


def plan_steps(settings: Settings, limits: Limits) -> tuple[list[Step], list[str]]:
    """The steps, and notes on what was left out.

    Breadth comes before repeats, so a budget that runs out costs precision and not depths.
    """
    notes = []
    depths = _depths(settings, limits.context)
    if beyond := [depth_label(d) for d in settings.depths if d > limits.context]:
        notes.append(f"{', '.join(beyond)} is past the context of {limits.context} tokens.")
    streams = []
    for count in settings.concurrency or [n for n in STREAMS if n <= limits.slots]:
        if count > limits.slots:
            notes.append(f"{count} at once was not measured: there are {limits.slots} slots (-np).")
        elif limits.pooled and count * depths[0] > limits.context:
            notes.append(f"{count} at once was not measured: together they exceed the context.")
        elif count > 1:
            streams.append(count)
    return list(_ordered(settings, depths, streams)), notes


def _ordered(settings: Settings, depths: list[int], streams: list[int]) -> Iterator[Step]:
    lead, *others = settings.contents
    for run in range(settings.runs):
        for content in settings.contents:
            yield Step(depths[0], content, run=run)
        for depth in depths[1:]:
            yield Step(depth, lead, run=run)
        for count, content in product(streams, settings.contents):
            yield Step(depths[0], content, streams=count, run=run)
        for temperature, content in product(settings.temperatures, settings.contents):
            yield Step(depths[0], content, temperature=temperature, run=run)
        for depth, content in product(depths[1:], others):
            yield Step(depth, content, run=run)


def _depths(settings: Settings, context: int) -> list[int]:
    limit = min(context, settings.max_depth or context)
    if settings.depths:
        depths = sorted({depth for depth in settings.depths if depth <= limit})
    else:
        depths = [FIRST_DEPTH << n for n in range(limit.bit_length()) if FIRST_DEPTH << n <= limit]
        depths += [] if limit in depths else [limit]
    if not depths:
        raise ConfigError(f"every --depth is past the limit of {limit} tokens. Name a smaller one.")
    if depths[0] < settings.least_depth:
        raise ConfigError(
            f"answers of {settings.tokens} tokens need a depth of {settings.least_depth}, and the "
            f"first is {depths[0]}. Lower --tokens, or raise the depth or the model's -c."
        )
    return depths
