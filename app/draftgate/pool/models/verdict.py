"""What the gateway has gained over the user's own command, and that in one sentence."""

from dataclasses import dataclass
from typing import Any, Self

from draftgate.pool.models.model import ServedModel
from draftgate.search import OFF
from draftgate.state.search import GainState

LEVEL = 0.01  # a ratio closer to 1 than this is no difference, however sure it is

Interval = tuple[float, float, float]  # a ratio, with the ends of its 95% interval


@dataclass(frozen=True, slots=True)
class Verdict:
    command: str
    totals: GainState
    pending: int
    found: Interval | None
    winner: str
    to_off: float | None = None  # the winner's speed-up over `off`, in replays
    can_audit: bool = True
    has_idle_work: bool = True
    earlier: dict[str, Any] | None = None  # what an earlier release had estimated

    @classmethod
    def of(cls, model: ServedModel, *, has_idle_work: bool = True) -> Self:
        audit = model.audit
        return cls(
            model.command,
            audit.totals,
            audit.pending,
            audit.ratio() if audit.totals.has_compared else None,
            model.best_profile,
            speed_up_over_off(model),
            model.can_audit,
            has_idle_work,
            model.earlier_gain,
        )

    def describe(self) -> dict[str, Any]:
        totals = self.totals
        ratio, low, high = (round(n, 3) for n in self.found) if self.found else (None,) * 3
        return {
            "against": self.command,
            "ratio": ratio,
            "low": low,
            "high": high,
            "seconds_saved": round(self._saved, 1) if self.found else 0.0,
            "waited_seconds": round(totals.waited, 1),
            "requests": totals.requests,
            "audited_requests": totals.audited,
            "estimated_requests": totals.estimated,
            "pending_requests": self.pending,
            "ratio_to_off": self.to_off and round(self.to_off, 3),
            "verdict": self.sentence(),
            **({"earlier_estimate": self.earlier} if self.earlier else {}),
        }

    def sentence(self) -> str:
        totals = self.totals
        waits = f" Requests have waited {_duration(totals.waited)} for the gateway."
        waits *= totals.waited >= 0.05
        if self.found is None:
            return f"No verdict yet: {self._what_is_missing()}.{waits}"
        ratio, low, high = self.found
        figure = f"{_times(ratio)} your command ({low:.2f} to {high:.2f})"
        if totals.audited:
            basis = f"measured on {totals.audited:,} of your {_requests(totals.requests)}"
        else:
            basis = f"over {_requests(totals.requests)} that it served itself"
        if low <= 1 <= high or abs(ratio - 1) < LEVEL:
            return f"There is no clear difference: {figure}, {basis}.{waits}"
        change = f"{_duration(abs(self._saved))} {'saved' if ratio > 1 else 'lost'}"
        return f"{figure}, {basis}: {change}.{waits * (ratio < 1)}"

    @property
    def _saved(self) -> float:
        return self.totals.reference - self.totals.served - self.totals.waited

    def _what_is_missing(self) -> str:
        if not self.can_audit:
            return "only a command that draftgate launches can be compared with"
        if not (self.pending or self.totals.requests):
            serves = f"{self.winner} has won in replays, and " * (self.winner != self.command)
            return f"{serves}no request has run. Send some, then {self._how}"
        if self.pending:
            verb = "waits" if self.pending == 1 else "wait"
            return f"{_requests(self.pending)} {verb} for an audit. To get one, {self._how}"
        return f"nothing has been compared with your command. To get that, {self._how}"

    @property
    def _how(self) -> str:
        return f"{'leave the gateway idle or ' * self.has_idle_work}run `draftgate tune`"


def speed_up_over_off(model: ServedModel) -> float | None:
    """The winner's, where the two were replayed side by side."""
    searcher = model.searcher
    if searcher is None or searcher.planner.winner == OFF:
        return None
    found = searcher.speed_up(searcher.planner.winner, OFF)
    return found[0] if found else None


def _requests(count: int) -> str:
    return f"{count:,} request{'s' * (count != 1)}"


def _times(ratio: float) -> str:
    return f"{ratio:.{1 if ratio >= 1.5 else 2}f}×"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{0 if seconds >= 10 else 1}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
