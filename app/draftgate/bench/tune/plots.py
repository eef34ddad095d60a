"""Line plots as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from draftgate.bench.tune.tables import speed_label

WIDTH, HEIGHT = 340, 220
LEFT, RIGHT, TOP, BOTTOM = 52, 18, 12, 40


class Point(NamedTuple):
    x: int
    value: float
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class Plot:
    title: str
    x_title: str
    x_labels: Mapping[int, str]  # evenly spaced, as depths and streams double
    lines: Mapping[str, Sequence[Point]]  # by profile


def figure(plot: Plot, classes: Mapping[str, str], top: float | None = None) -> str:
    """`classes` style each profile. Plots that share `top` share a scale."""
    highest = top or max(point.high for line in plot.lines.values() for point in line)
    tick = _tick(highest)
    ticks = [tick * n for n in range(math.ceil(highest / tick) + 1)]
    order = list(plot.x_labels)

    def x(value: int) -> float:
        share = order.index(value) / (len(order) - 1) if len(order) > 1 else 0.5
        return round(LEFT + 10 + share * (WIDTH - LEFT - RIGHT - 20), 1)

    def y(value: float) -> float:
        return round(HEIGHT - BOTTOM - value / ticks[-1] * (HEIGHT - BOTTOM - TOP), 1)

    parts = []
    for value in ticks:
        parts.append(f'<path class="grid" d="M{LEFT} {y(value)}H{WIDTH - RIGHT}"/>')
        label = f"{value:,.10g}"
        parts.append(f'<text x="{LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{label}</text>')
    for at, label in plot.x_labels.items():
        parts.append(f'<text x="{x(at)}" y="{HEIGHT - BOTTOM + 16}">{escape(label)}</text>')
    parts.append(f'<text x="{(WIDTH + LEFT - RIGHT) / 2}" y="{HEIGHT - 6}">{plot.x_title}</text>')
    for index, (name, line) in enumerate(plot.lines.items()):
        shift = 3 * index - 1.5 * (len(plot.lines) - 1)  # or equal speeds would hide each other
        path = " ".join(f"{x(point.x)},{y(point.value)}" for point in line)
        parts.append(f'<g class="series {classes[name]}" transform="translate({shift})">')
        parts.append(f'<polyline points="{path}"/>')
        for point in line:
            hint = escape(f"{name}, {plot.x_labels[point.x]}: {speed_label(point.value)} tok/s")
            parts.append(f'<path d="M{x(point.x)} {y(point.low)}V{y(point.high)}"/>')
            centre = f'cx="{x(point.x)}" cy="{y(point.value)}"'
            parts.append(f'<circle {centre} r="3.5"><title>{hint}</title></circle>')
        parts.append("</g>")
    title = escape(plot.title)
    return (
        f'<figure><figcaption>{title}</figcaption><svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" '
        f'aria-label="{title}" text-anchor="middle">{"".join(parts)}</svg></figure>'
    )


def _tick(highest: float) -> float:
    """A round step that reaches `highest` in at most five."""
    power = 10.0 ** math.floor(math.log10(highest / 5))
    return next(power * n for n in (1, 2, 2.5, 5, 10, 20) if power * n * 5 >= highest)
