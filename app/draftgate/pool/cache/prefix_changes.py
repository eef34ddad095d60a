"""The places at which one model's clients have rewritten their prompts, and what each has cost."""

from collections import OrderedDict
from dataclasses import asdict, dataclass, replace
from typing import Any

from draftgate.policy.prompts.conversations import Match
from draftgate.pool.cache.differences import Difference, Outline
from draftgate.pool.cache.prefix_advice import remedy
from draftgate.telemetry.requests import Reread

OUTLINES_KEPT = 64
_WHOSE = {
    None: "",
    "client": ", as the client did not send its reasoning again",
    "template": ", as the template drops earlier reasoning",
}


@dataclass(slots=True)
class _Total:
    latest: Difference
    user_agent: str = ""
    count: int = 0
    tokens: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        reads = f"{self.count} re-read{'s' * (self.count > 1)}"
        cause = f"{self.latest.where}{_WHOSE[self.latest.reasoning]}"
        return f"{reads} cost {self.tokens:,} tokens and {self.seconds:.1f} s: {cause}."


class PrefixChanges:
    def __init__(self) -> None:
        self._recent: OrderedDict[int, tuple[Match, Outline]] = OrderedDict()  # by thread
        self._totals: dict[Difference, _Total] = {}  # whatever the message's index

    def remember(self, match: Match, outline: Outline) -> None:
        self._recent[match.thread] = match, outline
        self._recent.move_to_end(match.thread)
        if len(self._recent) > OUTLINES_KEPT:
            self._recent.popitem(last=False)

    def earlier(self, match: Match, outline: Outline, *, is_new: bool) -> Outline | None:
        """The request that this one follows. One that looks new may be a summary, or a rewrite."""
        if not is_new and match.parent and match.parent in self._recent:
            return self._recent[match.parent][1]
        for other, theirs in reversed(self._recent.values()):
            in_session = match.hint and (other.hint, other.head) == (match.hint, match.head)
            if (
                other.conversation == match.conversation
                or (in_session and any(item.role == "assistant" for item in theirs.items))
                or outline.rewrites(theirs)
            ):
                return theirs
        return None

    def count(self, difference: Difference, reread: Reread, user_agent: str) -> None:
        kind = difference._replace(where=replace(difference.where, index=None))
        total = self._totals.setdefault(kind, _Total(difference))
        total.latest, total.user_agent = difference, user_agent
        total.count += 1
        total.tokens += reread.tokens
        total.seconds += reread.seconds

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "where": asdict(total.latest.where),
                "count": total.count,
                "tokens": total.tokens,
                "seconds": total.seconds,
                "summary": str(total),
            }
            for total in self._dearest_first()
        ]

    def advice(self) -> list[str]:
        repeated = (total for total in self._dearest_first() if total.count > 1)
        return [
            f"Prompts keep changing in one place. {t} {remedy(t.latest, t.user_agent)}".rstrip()
            for t in repeated
        ]

    def _dearest_first(self) -> list[_Total]:
        return sorted(self._totals.values(), key=lambda total: -total.seconds)
