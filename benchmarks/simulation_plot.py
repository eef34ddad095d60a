"""Draw the results of `python -m benchmarks.simulation --json FILE`.

python -m benchmarks.simulation_plot FILE docs/images/simulation.svg
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path

PANELS = {  # title -> suite, hand-off
    "All resident, with hand-off": ("resident", True),
    "All resident, no hand-off": ("resident", False),
    "One process, with hand-off": ("one-process", True),
}
WORKLOADS = ("mixed", "long-prompts")
LEFT, TOP, WIDTH, GAP, ROW = 125, 92, 240, 25, 24
LEAST, MOST = 0.5, 2.8  # speed-ups on the axis; a slower one is drawn at its edge
MARKS = {
    "ideal": '<path d="M{x} {y}m0 -9v18" stroke="#222" stroke-width="2"/>',
    "first drafter, always": '<path d="M{x} {y}m-4 -4l8 8m0 -8l-8 8" stroke="#d55e00" '
    'stroke-width="2"/>',
    "hand rule": '<circle cx="{x}" cy="{y}" r="4" fill="none" stroke="#888" stroke-width="1.5"/>',
    "draftgate": '<circle cx="{x}" cy="{y}" r="4.5" fill="#0072b2"/>',
}


def text(x: float, y: float, words: str, anchor: str = "start", weight: int = 400) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" font-weight="{weight}">{words}</text>'


def place(left: int, speed_up: float) -> int:
    share = math.log(max(LEAST, speed_up) / LEAST) / math.log(MOST / LEAST)
    return round(left + WIDTH * share)


def panel(left: int, title: str, names: list[str], rows: dict[str, dict]) -> Iterator[str]:
    bottom = TOP + ROW * len(names) - ROW // 2
    yield text(left + WIDTH / 2, TOP - 22, title, "middle", 700)
    for tick in (0.5, 0.7, 1, 1.4, 2, 2.8):
        x, colour = place(left, tick), "#999" if tick == 1 else "#e6e6e6"
        yield f'<path d="M{x} {TOP - 12}V{bottom}" stroke="{colour}"/>'
        yield text(x, bottom + 15, f"{'≤' * (tick == LEAST)}{tick}", "middle")
    for index, name in enumerate(names):
        if name in rows:
            seconds = rows[name]["seconds"]
            first = next(iter(seconds["fixed"].values()))
            totals = seconds["ideal"], first, seconds["hand_rule"], seconds["policy"]
            for mark, total in zip(MARKS.values(), totals, strict=True):
                x = place(left, seconds["fixed"]["off"] / total)
                yield mark.format(x=x, y=TOP + ROW * index)


def draw(results: list[dict]) -> Iterator[str]:
    results = [row for row in results if row["workload"] in WORKLOADS]
    names = list(dict.fromkeys(row["scenario"] for row in results))
    width, height = LEFT + len(PANELS) * (WIDTH + GAP + 10), TOP + ROW * len(names) + 20
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#222">'
    )
    yield '<rect width="100%" height="100%" fill="#fff"/>'
    title = "Simulated speed-up over speculation off (total time, mixed workload, cold start)"
    yield text(12, 20, title, weight=700)
    for index, (label, mark) in enumerate(MARKS.items()):
        yield mark.format(x=20 + 170 * index, y=42) + text(32 + 170 * index, 46, label)
    for index, name in enumerate(names):
        yield text(LEFT - 16, TOP + ROW * index + 4, name, "end")
    for index, (title, case) in enumerate(PANELS.items()):
        rows = {
            row["scenario"]: row
            for row in results
            if (row["suite"], row["handoff"]) == case and not row["tuned"]
        }
        yield from panel(LEFT + index * (WIDTH + GAP + 10), title, names, rows)
    yield "</svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    lines = draw(json.loads(args.results.read_text(encoding="utf-8")))
    args.picture.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
