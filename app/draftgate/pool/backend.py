"""One process or attached server, through its loads, deaths and restarts."""

from __future__ import annotations

import asyncio
import math
from enum import Enum
from typing import TYPE_CHECKING

from draftgate.engine.server import Server
from draftgate.memory import Footprint
from draftgate.pool.caches import CAPACITY, Caches
from draftgate.pool.plan import ProfilePlan

if TYPE_CHECKING:
    from draftgate.pool.lease import Lease, Ticket
    from draftgate.pool.model import ServedModel

CRASH_LOOP = 5  # deaths in a row
FIRST_BACKOFF = 0.25
FIRST_RETRY = 60.0
LAST_RETRY = 1800.0


class State(Enum):
    STOPPED = "stopped"
    STARTING = "starting"
    READY = "ready"
    STOPPING = "stopping"
    FAILED = "failed"


class Backend:
    def __init__(self, model: ServedModel, plan: ProfilePlan, footprint: Footprint) -> None:
        self.model = model
        self.plan = plan
        self.name = plan.name
        self.label = plan.label
        self.footprint = footprint
        self.layout = plan.launch.cache_layout if plan.launch else None
        self.state = State.STOPPED if plan.launch else State.STARTING
        self.server: Server | None = None
        self.slots = (plan.launch and max(0, plan.launch.args.integer("-np") or 0)) or 1
        self.caches = Caches()
        self.slot_lock = asyncio.Lock()

        self.leases: set[Lease] = set()
        self.running = 0  # leases that take a slot
        self.waiting: set[Ticket] = set()
        self.cutoff: int | None = None  # about to stop: takes only tickets up to this number
        self.paused = 0  # while a slot is being saved or a fault examined
        self.responsive = True
        self.retired = False  # no profile runs here any more
        self.last_used = 0.0
        self.progressed = 0.0  # when it last sent a token or read part of a prompt
        self.left_reading = False  # a prefill that was given up may still be running

        self.toggles = False
        self.probed = False
        self.undrafted_tokens = 0
        self.error: str | None = None  # what is wrong now
        self.last_error: str | None = None
        self.warning: str | None = None
        self.restarts = 0
        self.deaths = 0  # in a row
        self.not_before = 0.0  # earliest next load
        self.needs_solitude = False  # ran out of memory beside others
        self.ready_since: float | None = None
        self.served = 0  # answers since it was loaded

    @property
    def attached(self) -> bool:
        return self.plan.launch is None

    @property
    def pid(self) -> int | None:
        return self.server.child.pid if self.server and self.server.child else None

    @property
    def holds_memory(self) -> bool:
        return not self.attached and self.state not in (State.STOPPED, State.FAILED)

    @property
    def has_free_slot(self) -> bool:
        return self.state is State.READY and self.responsive and self.running < self.slots

    @property
    def is_drained(self) -> bool:
        return not self.leases and not self.paused and not any(map(self.is_open_to, self.waiting))

    def is_open_to(self, ticket: Ticket) -> bool:
        return self.state is State.READY and (self.cutoff is None or ticket.number <= self.cutoff)

    def can_start(self, ticket: Ticket) -> bool:
        has_room = self.responsive if ticket.light else self.has_free_slot
        return has_room and not self.paused and self.is_open_to(ticket)

    def is_troubled(self, now: float) -> bool:
        return not self.responsive or (self.state is State.STOPPED and now < self.not_before)

    def become_ready(self, server: Server, now: float) -> None:
        self.server, self.slots = server, server.facts.slots
        self.caches = Caches(self.slots if server.args.integer("--cache-ram") == 0 else CAPACITY)
        self.state, self.responsive, self.needs_solitude = State.READY, True, False
        self.ready_since, self.served = now, 0

    def become_stopped(self) -> None:
        self.state, self.server, self.cutoff, self.responsive = State.STOPPED, None, None, True
        self.caches = Caches()

    def revive(self, now: float) -> bool:
        """Let a failed backend be loaded again, once it has rested."""
        due = self.state is State.FAILED and not self.attached and now >= self.not_before
        self.state = State.STOPPED if due else self.state
        return due

    def fail(self, cause: str, retry_at: float = math.inf) -> None:
        self.become_stopped()
        self.state, self.not_before = State.FAILED, retry_at
        self.error = self.last_error = cause

    def die(self, cause: str, now: float) -> None:
        """Back off before a restart, and give up on a crash loop for much longer."""
        if self.state is State.READY and self._had_settled(now):
            self.deaths = 0
        self.deaths += 1
        if self.deaths >= CRASH_LOOP:
            rest = min(LAST_RETRY, FIRST_RETRY * 2 ** min(10, self.deaths - CRASH_LOOP))
            self.fail(f"crash loop, {self.deaths} times in a row: {cause}", now + rest)
        else:
            self.become_stopped()
            self.error = self.last_error = cause
            self.not_before = now + FIRST_BACKOFF * 2 ** (self.deaths - 1)

    def _had_settled(self, now: float) -> bool:
        lived = now - (self.ready_since or now)
        return lived >= 60 or self.served >= 3 or (self.served > 0 and lived >= 10)
