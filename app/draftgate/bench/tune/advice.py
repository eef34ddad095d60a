"""What the measurements mean, in plain sentences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean, geometric_mean, median

from draftgate.bench.tune.cells import Cell, Place, is_trusted
from draftgate.bench.tune.grid import depth_label
from draftgate.policy.types import Content

TIE = 0.05  # a smaller lead, or one within the runs' own noise, is none
SLOW_PREFILL = 0.9  # of the baseline's speed
PREFILL_RUNS = 6  # with fewer, only a halving is told from noise
USUAL_ANSWER = 300  # tokens

_CONTENTS = {Content.PROSE: "On prose", Content.CODE: "On new code", Content.EDIT: "On edits"}


@dataclass(frozen=True, slots=True)
class _Verdict:
    depth: int
    winner: str | None  # None: a tie
    ratio: float  # over the baseline; of the baseline itself, over the next best


@dataclass(frozen=True, slots=True)
class Choice:
    """The best single profile, for a user who wants no gateway."""

    profile: str
    loss: float  # mean extra time a request, over choosing the best for each


def advise(cells: Sequence[Cell], baseline: str) -> list[str]:
    """`baseline` is the profile that the others are held against."""
    overall = _verdicts([cell for cell in cells if cell.place.is_plain], baseline)
    if not overall:
        return list(_on_prefill(cells, baseline))
    usual = {verdict.depth: verdict.winner for verdict in overall}
    lines = [f"{_sentence(overall, baseline)}."]
    for opening, part in _facets(cells):
        found = _verdicts(part, baseline)
        if any(usual.get(verdict.depth) != verdict.winner for verdict in found):
            lines.append(f"{opening}, {_sentence(found, baseline)}.")
    return [*lines, *_on_prefill(cells, baseline)]


def _facets(cells: Sequence[Cell]) -> Iterator[tuple[str, list[Cell]]]:
    """The parts of the grid that may have another winner, each with a sentence's opening."""
    plain = [cell for cell in cells if cell.place.is_plain]
    for content, opening in _CONTENTS.items():
        yield opening, [cell for cell in plain if cell.place.content == content]
    yield "On first turns", [cell for cell in plain if cell.place.turn == "first"]
    yield "On follow-ups", [cell for cell in plain if cell.place.turn == "follow-up"]
    for streams in sorted({cell.place.streams for cell in cells} - {1}):
        yield f"With {streams} requests at once", [c for c in cells if c.place.streams == streams]
    for heat in sorted({t for cell in cells if (t := cell.place.temperature) is not None}):
        yield f"At temperature {heat:g}", [c for c in cells if c.place.temperature == heat]


def _verdicts(cells: Sequence[Cell], baseline: str) -> list[_Verdict]:
    usable = [cell for cell in cells if cell.decode and is_trusted(cell)]
    theirs = {cell.place: cell for cell in usable if cell.profile == baseline}
    pairs: dict[int, dict[str, list[tuple[Cell, Cell]]]] = defaultdict(lambda: defaultdict(list))
    for cell in usable:
        if cell.profile != baseline and cell.place in theirs:
            pairs[cell.place.depth][cell.profile].append((cell, theirs[cell.place]))
    verdicts = []
    for depth, rivals in sorted(pairs.items()):
        ratios = {
            name: geometric_mean((a.decode or 1) / (b.decode or 1) for a, b in found)
            for name, found in rivals.items()
        }
        best = max(ratios, key=ratios.__getitem__)
        noise = median(a.noise + b.noise for a, b in rivals[best]) / len(rivals[best]) ** 0.5
        winner, ratio = (best, ratios[best]) if ratios[best] > 1 else (baseline, 1 / ratios[best])
        verdicts.append(_Verdict(depth, winner if ratio > 1 + max(TIE, noise) else None, ratio))
    return verdicts


def _sentence(verdicts: Sequence[_Verdict], baseline: str) -> str:
    stretches = [list(group) for _, group in groupby(verdicts, lambda verdict: verdict.winner)]
    clauses = []
    for index, stretch in enumerate(stretches):
        winner, end = stretch[0].winner, depth_label(stretch[-1].depth)
        lead = _times(geometric_mean(verdict.ratio for verdict in stretch))
        if len(stretches) == 1:
            span = f"at {end}" if len(stretch) == 1 else f"at every depth up to {end}"
        else:
            span = f"up to {end}" if index < len(stretches) - 1 else ""
        if winner is None:
            claim = f"nothing clearly beats {baseline} {span}"
        elif index == 0:
            over = "the next best" if winner == baseline else baseline
            claim = f"{winner} wins {span} ({lead} the speed of {over})"
        else:
            claim = f"{winner} is {lead} faster {span}"
        clauses.append(f"{'past it, ' if index else ''}{claim.strip()}")
    return "; ".join(clauses)


def _times(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio < 1.5 else f"{ratio:.1f}×"


def _on_prefill(cells: Sequence[Cell], baseline: str) -> Iterator[str]:
    theirs = {cell.place: cell for cell in cells if cell.profile == baseline and cell.prefill}
    for name in dict.fromkeys(cell.profile for cell in cells if cell.profile != baseline):
        pairs = [(c, theirs[c.place]) for c in cells if c.profile == name and c.place in theirs]
        ratios = [a.prefill / b.prefill for a, b in pairs if a.prefill and b.prefill]
        is_repeated = sum(a.runs for a, _ in pairs) >= PREFILL_RUNS
        limit = SLOW_PREFILL if is_repeated else 0.5
        if not ratios or max(ratios) >= 1 or median(ratios) > limit:
            continue
        line = f"{name} reads prompts at {median(ratios):.2g}× the speed of {baseline}"
        lost = median(1 / a.prefill - 1 / b.prefill for a, b in pairs if a.prefill and b.prefill)
        won = [1 / b.decode - 1 / a.decode for a, b in pairs if a.decode and b.decode]
        if won and min(won) > 0:
            tokens = 1000 * lost / median(won)
            line += f", so it needs {tokens:,.0f} tokens of answer for each 1,000 read to pay"
        yield f"{line}."


def best_single(cells: Sequence[Cell], names: Sequence[str]) -> Choice | None:
    """The profile that loses least, over the cells that all of `names` have. Ties go to the first.

    A mean of ratios weighs each cell alike, and a collapse heavily.
    """
    seconds: dict[Place, dict[str, float]] = defaultdict(dict)
    for cell in cells:
        if cell.profile in names and cell.place.is_plain and cell.decode and is_trusted(cell):
            seconds[cell.place][cell.profile] = cell.prefill_seconds + USUAL_ANSWER / cell.decode
    names = [name for name in names if any(name in found for found in seconds.values())]
    common = [found for found in seconds.values() if len(found) == len(names)]
    if not common:
        return None
    losses = {n: fmean(found[n] / min(found.values()) for found in common) - 1 for n in names}
    name = next(name for name in names if losses[name] <= min(losses.values()) + TIE / 2)
    return Choice(name, losses[name])
