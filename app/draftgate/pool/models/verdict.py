"""What the gateway has gained over the user's own command, and that in one sentence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from draftgate.policy.gain import Gain
from draftgate.pool.models.model import ServedModel

ENOUGH_REQUESTS = 10
LEVEL = 0.03  # closer to 1 than this is neither a gain nor a loss


@dataclass(frozen=True, slots=True)
class Verdict:
    gain: Gain
    command: str
    is_off: bool  # the command has no speculation
    in_use: str  # the profile that is worth most
    tried: int  # profiles that have been measured, the command included
    replayed: Mapping[str, tuple[float | None, float | None]]  # the search's ratios: command, off
    collapses_past: float | None

    @classmethod
    def of(cls, model: ServedModel) -> Self:
        command, router, replayed = model.command, model.router, {}
        if searcher := model.searcher:
            replayed = {
                searcher.catalogue.name_of(found.candidate): (found.over_typed, found.over_off)
                for found in searcher.search.findings()
            }
        return cls(
            model.gain,
            command,
            model.plans[command].baseline,
            model.best_profile,
            len({command, *replayed, *filter(router.knows, model.plans)}),
            replayed,
            router.collapses_past(command),
        )

    @property
    def ratio(self) -> float | None:
        """A command that has been compared with nothing is no evidence of anything."""
        return self.gain.command.ratio if self.tried > 1 else None

    def describe(self) -> dict[str, Any]:
        tally, ratio, to_off = self.gain.command, self.ratio, self.gain.off.ratio
        return {
            "against": self.command,
            "ratio": ratio and round(ratio, 3),
            "seconds_saved": round(tally.reference - tally.served, 1) if ratio else 0.0,
            "ratio_to_off": ratio and to_off and round(to_off, 3),
            "requests": tally.requests,
            "estimated_requests": tally.estimated,
            "verdict": self.sentence(),
        }

    def sentence(self) -> str:
        tally, ratio = self.gain.command, self.ratio
        if ratio is None:
            return self._before_traffic()
        over = f"over {tally.requests:,} request{'s' * (tally.requests != 1)}"
        caveat = ", too few to be sure" * (tally.requests < ENOUGH_REQUESTS)
        if abs(ratio - 1) < LEVEL and self.in_use == self.command:
            to_off = self._to_off(self.gain.off.ratio, "about ")
            is_best = (self.gain.off.ratio or 1) > 1 - LEVEL
            standing = (
                f"is already the best of {self.tried} tried" if is_best else "is kept for now"
            )
            return f"Your command {standing}{to_off}, {over}{caveat}."
        change = (
            f"{_duration(abs(tally.reference - tally.served))} {'lost' if ratio < 1 else 'saved'}"
        )
        figure = f"{_times(ratio)} your command"
        by_estimate = ", by estimate" * bool(tally.estimated)
        return f"{figure}: {change} {over}{by_estimate}{caveat}. {self._cause(ratio)}".rstrip()

    def _before_traffic(self) -> str:
        over_command, over_off = self.replayed.get(self.in_use, (None, None))
        if over_command is None:
            return "No verdict yet: too little has been measured."
        if self.in_use == self.command:
            to_off = self._to_off(over_off, "")
            return f"Your command is the best of {self.tried} tried{to_off}, in replays so far."
        return (
            f"{self.in_use} was {_times(over_command)} your command in replays. No request has run."
        )

    def _to_off(self, ratio: float | None, about: str) -> str:
        if not ratio or self.is_off:
            return ""
        return ", level with off" if abs(ratio - 1) < LEVEL else f", {about}{_times(ratio)} off"

    def _cause(self, ratio: float) -> str:
        if ratio < 1:
            return "Trials and swaps have cost more than they have gained so far."
        if self.collapses_past and not self.is_off:
            return f"Your drafter collapses past {_tokens(self.collapses_past)} tokens."
        return "" if self.in_use == self.command else f"{self.in_use} is faster on your traffic."


def _times(ratio: float) -> str:
    return f"{ratio:.{1 if ratio >= 1.15 else 2}f}×"


def _tokens(count: float) -> str:
    return f"{count / 1024:.0f}k" if count >= 1024 else f"{round(count, -2):.0f}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{0 if seconds >= 10 else 1}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
