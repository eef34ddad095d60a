"""A request's place in the queue, the route chosen for it, and its hold on a backend."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from draftgate.engine.server import Server
from draftgate.pool.caches import Recall
from draftgate.routing.conversations import Match
from draftgate.routing.router import Router
from draftgate.routing.types import Decision, Situation

if TYPE_CHECKING:
    from draftgate.pool.backend import Backend
    from draftgate.pool.model import ServedModel

Cause = Literal["route", "rescue", "failover"]
Switch = Literal["toggle", "handoff", "reread", "swap"]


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


@dataclass(frozen=True, slots=True)
class Death:
    cause: str
    crashed: bool  # by a fault of its own, which a request may have provoked


@dataclass(slots=True, eq=False)
class Ticket:
    model: ServedModel
    situation: Situation
    match: Match | None = None  # None: passed on, neither routed nor measured
    recall: Recall | None = None  # of its history, the last answer included
    light: bool = False  # needs a server, but none of its slots
    number: int = 0  # order of arrival, kept through every attempt
    cause: Cause = "route"
    route: Route | None = None
    committed: Decision | None = None  # a swap or a move that is not asked about again
    granted: asyncio.Future[Lease] | None = None
    swapped: bool = False
    avoid: set[Backend] = field(default_factory=set)
    strikes: float = 0.0
    suspect: bool = False
    wary_until: float = 0.0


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
