"""One process or attached server. It changes only by the methods here; all else reads it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace

from draftgate.engine.client.server import Server
from draftgate.engine.client.upstream import NoSocket, UpstreamError
from draftgate.memory import Footprint
from draftgate.pool.backends.allocation import Allocation, Shortage
from draftgate.pool.backends.life import FAILURES, Event, Life, State
from draftgate.pool.cache.caches import Caches
from draftgate.pool.models.plan import ProfilePlan

NOT_DRAFTING = "it is healthy but does not draft, so it runs as off does. Run `draftgate doctor`"
DRAFTS_UNASKED = "it drafts although no flag asks it to. Look for a config.ini of llama.cpp's"
UNDRAFTED_LIMIT = 1000  # tokens that a draft model may let pass without one draft

# Told of each change that may move requests, and whether it is for the worse.
Listener = Callable[["Backend", bool], None]


@dataclass(frozen=True, slots=True)
class Drafting:
    """Whether a backend drafts, and whether a request can tell it not to."""

    probed: bool = False
    toggles: bool = False
    undrafted: int = 0  # tokens since its last draft
    probe_fault: str | None = None

    @property
    def fault(self) -> str | None:
        return NOT_DRAFTING if self.undrafted > UNDRAFTED_LIMIT else self.probe_fault


class Backend:
    def __init__(
        self, plan: ProfilePlan, footprint: Footprint, listener: Listener, *, toggles: bool = False
    ) -> None:
        self.plan = plan
        self.name = plan.name
        self.label = plan.label
        self.layout = plan.launch.cache_layout if plan.launch else None
        self.footprint = footprint
        self.life = Life(State.STOPPED if plan.launch else State.STARTING)
        self.drafting = Drafting(toggles=toggles)
        self.profiles: tuple[str, ...] = (plan.name,)  # that run here
        self._slot_lock = asyncio.Lock()
        self._listener = listener
        self.first_load: Allocation | None = None  # the command's is its model's `allocation`
        self.shortage: Shortage | None = None  # of its last load, or the cause of its death

        # Of the present process.
        self.server: Server | None = None
        self.slots = plan.launch.slots if plan.launch else 1
        self.caches = Caches()
        self.responsive = True
        self.progressed = 0.0  # when it last sent a token or read part of a prompt
        self.left_reading = False  # a prefill that was given up may still be running
        self.stuck_on_a_slot = False  # a save or a restore went unanswered, and nothing since
        self._answers = 0
        self._idle_since = 0.0

        # Of its requests. Tickets are known by their numbers.
        self.leases = 0
        self.running = 0  # leases that take a slot
        self.waiting: set[int] = set()
        self.cutoff: int | None = None  # about to stop: takes only tickets up to this number
        self.pauses = 0  # while a slot is being saved or a fault examined
        self.last_used = 0.0

    @property
    def state(self) -> State:
        return self.life.state

    @property
    def error(self) -> str | None:
        return self.life.error or self.drafting.fault

    @property
    def degraded(self) -> str | None:
        """A clause that says what it lacks of the command's first load, or which device is gone."""
        return self.shortage.cause if self.shortage else None

    @property
    def attached(self) -> bool:
        return self.plan.launch is None

    @property
    def retired(self) -> bool:
        return not self.profiles

    @property
    def pid(self) -> int | None:
        return self.server.child.pid if self.server and self.server.child else None

    @property
    def holds_memory(self) -> bool:
        return not self.attached and self.state not in (State.STOPPED, State.FAILED)

    @property
    def is_moving_a_cache(self) -> bool:
        return self._slot_lock.locked() or self.stuck_on_a_slot

    @property
    def has_free_slot(self) -> bool:
        return self.state is State.READY and self.responsive and self.running < self.slots

    @property
    def is_drained(self) -> bool:
        return not (self.leases or self.pauses or any(map(self.is_open_to, self.waiting)))

    def is_open_to(self, ticket: int) -> bool:
        return self.state is State.READY and (self.cutoff is None or ticket <= self.cutoff)

    def can_start(self, ticket: int, *, light: bool) -> bool:
        has_room = self.responsive if light else self.has_free_slot
        return has_room and not self.pauses and self.is_open_to(ticket)

    def may_load(self, now: float) -> bool:
        return self.state is State.STOPPED and now >= self.life.not_before

    def idle_seconds(self, now: float) -> float:
        return now - max(self._idle_since, self.progressed)

    def is_asleep(self, now: float) -> bool:
        """As its own flag has it. It then holds no cache, and has to load again."""
        after = self.server.sleeps_after if self.server else None
        return after is not None and not self.running and self.idle_seconds(now) > after

    def is_troubled(self, now: float) -> bool:
        resting = self.state is State.STOPPED and not self.may_load(now)
        return resting or self.stuck_on_a_slot or not self.responsive

    # Its life.

    def on(self, event: Event, now: float, cause: str | None = None) -> None:
        self.life = self.life.after(event, now, cause, self._answers)
        if event in (Event.STOPPED, Event.RESTED):
            self.shortage = None
        if self.state in (State.STOPPED, State.FAILED):
            self.server, self.cutoff, self.responsive = None, None, True
            self.caches, self._answers = Caches(), 0
            self.left_reading = self.stuck_on_a_slot = False
        elif event is Event.LOADED:
            self._idle_since = now
        self._listener(self, event in FAILURES)

    def connect(self, server: Server) -> None:
        """It answers, and has yet to be probed."""
        self.server, self.slots = server, server.facts.slots
        self.lose_caches()

    def lose_caches(self) -> None:
        self.caches = Caches(self.server.prompt_cache if self.server else None)

    def note_time(self, now: float) -> None:
        if self.caches.entries and self.is_asleep(now):
            self.lose_caches()

    def note_probe(self, *, drafts: bool | None, toggles: bool) -> None:
        fault = DRAFTS_UNASKED if self.plan.baseline else NOT_DRAFTING
        self.drafting = Drafting(True, toggles, 0, fault if drafts is self.plan.baseline else None)
        self._listener(self, False)

    def note_responsive(self, responsive: bool) -> None:
        if responsive != self.responsive:
            self.responsive = responsive
            self._listener(self, not responsive)

    def note_shortage(self, shortage: Shortage | None) -> None:
        self.shortage = shortage

    def note_first_load(self, load: Allocation) -> None:
        self.first_load = load

    def note_footprint(self, footprint: Footprint) -> None:
        self.footprint = footprint

    def replan(self, plan: ProfilePlan) -> None:
        """For a plan that its process serves as it is."""
        self.plan = plan

    def host(self, profiles: tuple[str, ...]) -> None:
        self.profiles = profiles

    # Its requests.

    def add_waiter(self, ticket: int) -> None:
        self.waiting.add(ticket)

    def drop_waiter(self, ticket: int) -> None:
        self.waiting.discard(ticket)

    def take_lease(self, *, light: bool) -> None:
        self.leases += 1
        self.running += not light

    def return_lease(self, now: float, *, light: bool) -> None:
        self.leases -= 1
        self.running -= not light
        self.last_used = now
        self._idle_since = self._idle_since if light else now

    def close_after(self, ticket: int | None) -> None:
        """None opens it again."""
        self.cutoff = ticket

    def pause(self) -> None:
        self.pauses += 1

    def resume(self) -> None:
        self.pauses -= 1

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    def note_progress(self, now: float) -> None:
        self.progressed = now

    def note_attempt(self, *, generated: int, finished: bool) -> None:
        self._answers += finished
        self.left_reading = not generated

    def note_answer(self) -> None:
        self.stuck_on_a_slot = False

    def note_slots_seen(self) -> None:
        """It describes its slots only between two batches, so no prefill runs unseen."""
        self.left_reading = self.stuck_on_a_slot = False

    @asynccontextmanager
    async def slot_action(self) -> AsyncIterator[None]:
        """One save or restore at a time."""
        async with self._slot_lock:
            server = self.server
            try:
                yield
            except UpstreamError as error:
                unanswered = error.status is None and not isinstance(error, NoSocket)
                self.stuck_on_a_slot = unanswered and self.server is server
                raise

    def note_drafts(self, drafted: int, generated: int) -> None:
        if drafted:
            fault = DRAFTS_UNASKED if self.plan.baseline else None
            self.drafting = replace(self.drafting, undrafted=0, probe_fault=fault)
        else:
            self.drafting = replace(self.drafting, undrafted=self.drafting.undrafted + generated)
