"""Recent requests: what was decided, what was predicted and what came of it. No text."""

import logging
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, get_args

log = logging.getLogger("draftgate.requests")

KEPT = 1000

RereadCause = Literal["evicted", "prefix_changed", "swap", "new"]
REREAD_CAUSES: tuple[RereadCause, ...] = get_args(RereadCause)
Change = Literal["changed", "removed", "reordered"]


@dataclass(frozen=True, slots=True)
class Where:
    """The first place at which a request differs from the one before."""

    part: Literal["tools", "system", "message"]
    index: int | None = None  # of the message, in the earlier request's own list
    role: str | None = None
    change: Change = "changed"

    def __str__(self) -> str:
        names = {"tools": "the tools", "system": "the system prompt"}
        return f"{names.get(self.part) or f'message {self.index} ({self.role})'} {self.change}"


@dataclass(frozen=True, slots=True)
class Reread:
    """A large part of a prompt that no cache held."""

    cause: RereadCause
    tokens: int
    seconds: float
    where: Where | None = None  # for `prefix_changed`, where the requests show it


@dataclass(slots=True)
class AttemptRecord:
    profile: str
    cause: str
    switch: str | None
    generated_tokens: int
    drafted_tokens: int | None  # None where the backend did not say
    reread: Reread | None = None


@dataclass(slots=True)
class RequestRecord:
    id: str
    time: float
    api: str
    model: str | None = None
    profile: str | None = None  # where the answer started
    reason: str | None = None
    outcome: str = "error"
    status: int | None = None
    context: int | None = None
    turn: str | None = None
    content: str | None = None
    predicted: Mapping[str, float] = field(default_factory=dict)
    not_loaded: tuple[str, ...] = ()  # profiles whose predicted times include a load
    seconds: float = 0.0
    first_token_seconds: float | None = None
    generated_tokens: int = 0
    cached_tokens: int = 0
    tokens_per_second: float | None = None
    acceptance: float | None = None
    attempts: list[AttemptRecord] = field(default_factory=list)

    def __str__(self) -> str:
        if self.profile is None:
            return f"{self.model or self.api}: {self.outcome} ({self.status or 'client left'})"
        route = " > ".join(attempt.profile for attempt in self.attempts) or self.profile
        facts = [f"{self.model}@{route} ({self.reason})", f"context {self.context}"]
        facts.append(f"{self.generated_tokens} tokens in {self.seconds:.1f} s")
        if self.tokens_per_second:
            facts.append(f"{self.tokens_per_second:.1f} tok/s")
        if self.acceptance is not None:
            facts.append(f"acceptance {self.acceptance:.0%}")
        elif all(attempt.drafted_tokens == 0 for attempt in self.attempts):
            facts.append("no drafts")
        for reread in filter(None, (attempt.reread for attempt in self.attempts)):
            why = f"{reread.cause}: {reread.where}" if reread.where else reread.cause
            facts.append(f"read {reread.tokens} tokens in {reread.seconds:.1f} s ({why})")
        if self.outcome != "ok":
            facts.append(self.outcome)
        return ", ".join(facts)


class RequestLog:
    def __init__(self, *, printed: bool) -> None:
        self._records: deque[RequestRecord] = deque(maxlen=KEPT)
        self._printed = printed

    def add(self, record: RequestRecord) -> None:
        self._records.append(record)
        if self._printed:
            log.info("%s", record)

    def newest(self, limit: int) -> list[RequestRecord]:
        return list(islice(reversed(self._records), limit))
