"""The settings that are known to stop a client from rewriting its history."""

from typing import NamedTuple

from draftgate.engine.client.conversion import PRESERVE_REASONING
from draftgate.pool.cache.differences import Difference


class _Remedy(NamedTuple):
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


def remedy(difference: Difference, user_agent: str) -> str:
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
