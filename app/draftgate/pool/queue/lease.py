"""A request's place in the queue, the route chosen for it, and its hold on a backend."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Literal

from draftgate.engine.client.server import Server
from draftgate.policy.prompts.conversations import Match
from draftgate.policy.router import Router
from draftgate.policy.types import Decision, Observation, Situation
from draftgate.pool.backends.backend import Backend
from draftgate.pool.cache.caches import Recall
from draftgate.pool.cache.differences import Outline
from draftgate.pool.models.model import ServedModel, Switch

Cause = Literal["route", "rescue", "failover"]


@dataclass(frozen=True, slots=True)
class Transfer:
    """A cache that a hand-off would bring."""

    thread: int
    tokens: int
    source: Backend | None  # None: it is in a file already


@dataclass(slots=True)
class Route:
    backend: Backend
    fields: Mapping[str, float]  # the toggle, to be added to the request
    decision: Decision
    cached: int = 0
    transfer: Transfer | None = None
    not_loaded: tuple[str, ...] = ()  # profiles whose predicted times include a load


class Fault(Enum):
    """What ended an attempt."""

    CRASH = auto()  # the backend's own fault, which a request may have provoked
    BROKEN_REPLY = auto()  # the backend lives on
    KILLED = auto()  # from outside
    HANDOFF = auto()  # the backend died or stalled over a cache that the gateway moved


@dataclass(frozen=True, slots=True)
class Death:
    cause: str
    fault: Fault


@dataclass(slots=True, eq=False)
class Ticket:
    model: ServedModel
    situation: Situation
    match: Match | None = None  # None: passed on, neither routed nor measured
    recall: Recall | None = None  # of its history, the last answer included
    passed_on: Match | None = None  # of a prompt that is not routed, and still has a cache
    outline: Outline | None = None
    light: bool = False  # needs a server, but none of its slots
    number: int = 0  # order of arrival, kept through every attempt
    cause: Cause = "route"
    route: Route | None = None
    committed: Decision | None = None  # a swap or a move that is not asked about again
    granted: "asyncio.Future[Lease] | None" = None
    swapped: bool = False
    avoid: set[Backend] = field(default_factory=set)
    blame: float = 0.0
    suspect: bool = False
    wary_until: float = 0.0
    alone: bool = False  # shares a KV cache with no other request
    found_cold: bool = False  # nothing of the model was loaded when it arrived
    returns: bool = False  # to a conversation that the bare command would have a cache of
    met_idle_work: bool = False  # which is then to blame for what it waits
    interrupted: bool = False  # it ended idle work, whose last task may still hold a slot

    def bill_wait(self, seconds: float) -> None:
        """For a load or a hand-off that the bare command has no need of."""
        if seconds > 0 and (self.situation.pin is None or self.interrupted):
            self.model.audit.add_wait(seconds, by_idle_work=self.met_idle_work)

    @property
    def prefix(self) -> Match | None:
        return self.match or self.passed_on

    def fail_over_from(self, backend: Backend) -> None:
        self.cause = "failover"
        self.avoid.add(backend)

    def follow_cache(self, seen: Observation) -> None:
        """Point at what an attempt left in its backend's cache."""
        held, match = seen.prompt_tokens + seen.cached_tokens + seen.generated, self.match
        if match and held:
            context = max(held, match.context)
            self.match = replace(match, parent=match.thread, shared=held, context=context)

    def forbid_rescue(self) -> None:
        self.situation.rescuable = False


@dataclass(slots=True, eq=False)
class Lease:
    ticket: Ticket
    route: Route
    server: Server
    router: Router  # the one that decided, even if a reload has replaced it since
    started: float
    load_at_start: float
    task: int = 0  # its place among the backend's tasks
    paused_source: Backend | None = None
    restored: int = 0  # tokens that a hand-off brought
    switch: Switch | None = None
    death: Death | None = None
    reply_id: object = None  # the backend's name for the answer
    prompt: int = 0  # tokens, once the backend has said
    generated: int = 0
    # For the watchdog.
    progressed: float = 0.0
    decoding: bool = False
    held_by_client: bool = False

    @property
    def backend(self) -> Backend:
        return self.route.backend

    @property
    def profile(self) -> str:
        return self.route.decision.profile

    @property
    def is_baseline(self) -> bool:
        """Whether its profile is one that does not speculate."""
        return self.ticket.model.plans.get(self.profile, self.backend.plan).baseline

    def note_size(self, prompt: int, generated: int) -> None:
        self.prompt, self.generated = prompt, generated

    def note_progress(self, now: float, *, decoding: bool, reply_id: object) -> None:
        self.progressed, self.decoding, self.reply_id = now, decoding, reply_id
        self.backend.note_progress(now)

    def excuse_silence(self, until: float) -> None:
        """The time up to then was not the backend's to account for."""
        self.progressed = until

    @contextmanager
    def writing_to_client(self) -> Iterator[None]:
        self.held_by_client = True
        try:
            yield
        finally:
            self.held_by_client = False
