"""A model's cells as tables of text, with a column for each profile."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from draftgate.bench.tune.cells import Cell, Place, is_trusted
from draftgate.bench.tune.grid import depth_label
from draftgate.bench.tune.report import ModelResult


@dataclass(frozen=True, slots=True)
class Row:
    labels: list[str]
    figures: list[str]
    best: int | None  # index into `figures`


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    labels: list[str]
    profiles: list[str]
    rows: list[Row]


def tables_of(model: ModelResult, runs: int) -> list[Table]:
    """`runs` is how many each cell should have had."""
    if model.search:
        return [_ranking(model.search)]
    names = list(dict.fromkeys(cell.profile for cell in model.cells))
    cells = {(cell.place, cell.profile): cell for cell in model.cells}
    places = sorted({cell.place for cell in model.cells}, key=lambda place: place.order)

    def row(place: Place, last_label: str) -> Row:
        found = [cells.get((place, name)) for name in names]
        speeds = [cell.decode if cell and is_trusted(cell) else None for cell in found]
        labels = [place.content.value, depth_label(place.depth), last_label]
        return Row(labels, [_figure(cell, runs) for cell in found], _best(speeds))

    plain = [row(place, place.turn) for place in places if place.is_plain]
    together = [row(place, str(place.streams)) for place in places if place.streams > 1]
    heated = [row(p, f"{p.temperature:g}, {p.turn}") for p in places if p.temperature is not None]
    prefills = {name: prefill_by_depth(model.cells, name) for name in names}
    cold = []
    for depth in sorted({depth for found in prefills.values() for depth in found}):
        speeds = [prefills[name].get(depth) for name in names]
        cold.append(Row([depth_label(depth)], list(map(speed_label, speeds)), _best(speeds)))
    tables = [
        Table("Decode", ["content", "depth", "turn"], names, plain),
        Table("Decode, several at once", ["content", "depth", "streams"], names, together),
        Table("Decode by temperature", ["content", "depth", "temperature"], names, heated),
        Table("Prefill", ["depth"], names, cold),
    ]
    return [table for table in tables if table.rows]


def _ranking(search: dict[str, Any]) -> Table:
    rows = []
    for found in search["measured"]:
        ratios = (found["ratio"], found["ratio_to_off"])
        figures = [f"{ratio:.2f}" if ratio else "-" for ratio in ratios]
        rows.append(
            Row([found["profile"]], figures, 0 if found["profile"] == search["winner"] else None)
        )
    return Table("Times as fast as", ["profile"], ["your command", "no speculation"], rows)


def prefill_by_depth(cells: Sequence[Cell], profile: str) -> dict[int, float]:
    speeds: dict[int, list[float]] = {}
    for cell in cells:
        if cell.profile == profile and cell.prefill:
            speeds.setdefault(cell.place.depth, []).append(cell.prefill)
    return {depth: median(found) for depth, found in sorted(speeds.items())}


def speed_label(speed: float | None) -> str:
    if speed is None:
        return "-"
    return f"{speed:,.0f}" if speed >= 1000 else f"{speed:.1f}"


def _figure(cell: Cell | None, runs: int) -> str:
    if cell is None:
        return "-"
    parts = [speed_label(cell.decode)]
    parts += [] if cell.acceptance is None else [f"({cell.acceptance:.0%})"]
    parts += [cell.flaw] if cell.flaw else [f"n={cell.runs}"] if cell.runs < runs else []
    return " ".join(parts)


def _best(speeds: Sequence[float | None]) -> int | None:
    """None where there is no contest, or the first two look alike."""
    ranked = sorted(filter(None, speeds), reverse=True)
    return speeds.index(ranked[0]) if len(ranked) > 1 and ranked[0] > 1.02 * ranked[1] else None
