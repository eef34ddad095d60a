"""The places at which one model's clients have rewritten their prompts, and what each has cost."""

from collections import OrderedDict
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from draftgate.engine.client.conversion import PRESERVE_REASONING
from draftgate.policy.prompts.conversations import Match
from draftgate.pool.cache.differences import Difference, Outline
from draftgate.telemetry.requests import Reread

OUTLINES_KEPT = 64
_WHOSE = {
    None: "",
    "client": ", as the client did not send its reasoning again",
    "template": ", as the template drops earlier reasoning",
}


class _Remedy(NamedTuple):
    """A setting that is known to stop a client from rewriting its history."""

    client: str
    places: tuple[str, ...]  # a part of the request, or a message's role
    action: str


# By a word of their User-Agent. Open WebUI and aider send their HTTP library's.
_CLIENTS = {
    "claude-cli": "Claude Code",
    "codex": "Codex",
    "opencode": "OpenCode",
    "cline": "Cline",
    "roocode": "Roo Code",
}
_NO_REMINDER = "CLAUDE_CODE_TOTAL_TOKENS_REMINDER=off"
_REMEDIES = (
    _Remedy("Claude Code", ("system",), f"set CLAUDE_CODE_ATTRIBUTION_HEADER=0 and {_NO_REMINDER}"),
    _Remedy("Claude Code", ("system message", "user"), f"set {_NO_REMINDER}"),
    _Remedy("OpenCode", ("tool",), 'set "compaction": {"prune": false}'),
    _Remedy("Open WebUI", ("system",), "turn off Memory"),
    _Remedy("Open WebUI", ("user",), "set RAG_SYSTEM_CONTEXT=true if files are sent whole"),
    _Remedy("aider", ("user",), "pass --map-refresh manual"),
)


@dataclass(slots=True, kw_only=True)
class Total:
    """Of some re-reads."""

    count: int = 0
    tokens: int = 0
    seconds: float = 0.0

    def add(self, reread: Reread) -> None:
        self.count += 1
        self.tokens += reread.tokens
        self.seconds += reread.seconds


@dataclass(slots=True)
class _Place(Total):
    latest: Difference
    user_agent: str = ""

    def __str__(self) -> str:
        reads = f"{self.count} re-read{'s' * (self.count > 1)}"
        cause = f"{self.latest.where}{_WHOSE[self.latest.reasoning]}"
        return f"{reads} cost {self.tokens:,} tokens and {self.seconds:.1f} s: {cause}."


class PrefixChanges:
    def __init__(self) -> None:
        self._recent: OrderedDict[int, tuple[Match, Outline]] = OrderedDict()  # by thread
        self._totals: dict[Difference, _Place] = {}  # whatever the message's index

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
        total = self._totals.setdefault(kind, _Place(difference))
        total.latest, total.user_agent = difference, user_agent
        total.add(reread)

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
            f"Prompts keep changing in one place. {t} {_remedy(t.latest, t.user_agent)}".rstrip()
            for t in repeated
        ]

    def _dearest_first(self) -> list[_Place]:
        return sorted(self._totals.values(), key=lambda total: -total.seconds)


def _remedy(difference: Difference, user_agent: str) -> str:
    """For a client that does not name itself, those of every client. Empty if none is known."""
    where = difference.where
    if difference.reasoning == "template":
        return f"Where the template allows it, {PRESERVE_REASONING} keeps the reasoning."
    if difference.reasoning or where.change == "removed":
        return ""
    place = "system message" if where.role == "system" else where.role or where.part
    client = next((name for word, name in _CLIENTS.items() if word in user_agent.lower()), None)
    known = (r for r in _REMEDIES if place in r.places and client in (None, r.client))
    return " ".join(f"In {each.client}, {each.action}." for each in known)
