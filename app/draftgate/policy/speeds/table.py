"""What was measured on one profile, by context band and turn: the table that users see."""

from dataclasses import astuple, dataclass
from typing import Self

from draftgate.policy.types import Observation, Situation, SpeedRow, band_of
from draftgate.state.speeds import ProfileState

FEWEST_READ = 32  # prompt tokens; fewer measure overhead, not speed
KEPT = 0.9  # share of a row's sums that outlives each request, so that about ten make it


@dataclass(slots=True)
class Totals:
    requests: int = 0
    steps: float = 0.0
    decode_seconds: float = 0.0
    drafted: float = 0.0
    accepted: float = 0.0
    prompt_tokens: float = 0.0
    prefill_seconds: float = 0.0


class Table:
    def __init__(self) -> None:
        self._cells: dict[tuple[int, bool], Totals] = {}

    def add(self, situation: Situation, seen: Observation) -> None:
        if seen.tokens_per_second is None:
            return
        cell = self._cells.setdefault((band_of(situation.context), situation.turn > 0), Totals())
        cell.requests += 1
        cell.steps = cell.steps * KEPT + seen.generated - 1
        cell.decode_seconds = cell.decode_seconds * KEPT + seen.decode_seconds
        cell.drafted = cell.drafted * KEPT + seen.drafted
        cell.accepted = cell.accepted * KEPT + min(seen.accepted, seen.drafted)
        if seen.prompt_tokens >= FEWEST_READ and seen.prefill_seconds > 0:
            cell.prompt_tokens = cell.prompt_tokens * KEPT + seen.prompt_tokens
            cell.prefill_seconds = cell.prefill_seconds * KEPT + seen.prefill_seconds

    def rows(self) -> list[SpeedRow]:
        return [
            SpeedRow(
                band,
                "follow-up" if follow_up else "first",
                cell.requests,
                cell.steps / cell.decode_seconds,
                cell.accepted / cell.drafted if cell.drafted >= 1 else None,
                cell.prompt_tokens / cell.prefill_seconds if cell.prefill_seconds else None,
            )
            for (band, follow_up), cell in sorted(self._cells.items())
        ]

    def export(self) -> list[list[float]]:
        return [[band, int(turn), *astuple(cell)] for (band, turn), cell in self._cells.items()]

    @classmethod
    def restore(cls, state: ProfileState) -> Self:
        table = cls()
        table._cells = {(band_of(row.band), row.follow_up): Totals(*row[2:]) for row in state.table}
        return table
