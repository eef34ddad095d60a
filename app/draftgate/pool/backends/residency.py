"""The one loop that loads and stops backends, so that they load one at a time and within memory."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress

from draftgate import clock
from draftgate.engine.process.child import STOP_GRACE
from draftgate.policy.types import Reason
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import Event, State
from draftgate.pool.backends.loader import Loader
from draftgate.pool.backends.placement import Placement
from draftgate.pool.cache.handoff import Handoffs
from draftgate.pool.queue.lease import Ticket
from draftgate.pool.queue.scheduler import Scheduler

log = logging.getLogger(__name__)

TICK = 0.25  # seconds between two looks, where nothing wakes the loop
KEPT_FOR_A_PIN = 120.0  # seconds, for a derived profile that is not routed to
_REASONS = {
    Reason.PINNED: "which a request has pinned",
    Reason.RULE: "as a rule leaves a request no other profile",
    Reason.REQUIRED: "which a request needs",
    Reason.BEST: "which is expected to save more time than the swap costs",
    Reason.EXPLORE: "to give it a trial",
    Reason.FAILOVER: "as a request's backend has failed",
}


class Residency:
    def __init__(
        self, placement: Placement, scheduler: Scheduler, loader: Loader, handoffs: Handoffs
    ) -> None:
        self.settled = asyncio.Event()  # everything that fits has had its first load
        self._placement = placement
        self._scheduler = scheduler
        self._loader = loader
        self._handoffs = handoffs
        self._woken = asyncio.Event()
        self._displaced: list[Backend] = []
        self._wished: Backend | None = None
        self._loading: dict[Backend, asyncio.Task[None]] = {}
        scheduler.on_demand = self._woken.set

    def wish_for(self, backend: Backend | None) -> None:
        """Idle work's way to have a backend loaded, and kept."""
        if backend is not self._wished:
            self._wished = backend
            self._woken.set()

    def dismiss(self, backend: Backend) -> None:
        """Take a backend that serves nobody out of use at once, even in its load."""
        if backend is self._placement.incoming:
            self._placement.incoming = None
        if loading := self._loading.get(backend):
            loading.cancel()
        if backend.holds_memory and not backend.leases:
            backend.on(Event.STOP, clock.now())

    async def run(self) -> None:
        while True:
            self._woken.clear()
            if await self._step(clock.now()):
                continue
            if all(b.state is not State.STARTING for b in self._placement.backends):
                self.settled.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK):
                    await self._woken.wait()

    async def _step(self, now: float) -> bool:
        """Do the most pressing thing. False where there is nothing to do but wait."""
        placement = self._placement
        placement.reloading = {b for b in placement.reloading if b.state is State.READY}
        for backend, model in list(placement.models.items()):
            failed = backend.state is State.FAILED and not backend.attached
            # A derived profile would only fail again while the user's own lacks something.
            is_futile = failed and backend.plan.parent and placement.is_degraded(model)
            if failed and not is_futile and now >= backend.life.not_before:
                backend.on(Event.RESTED, now)
                self._scheduler.reroute(list(model.backends.values()))
            if backend.state is State.STOPPING:
                await self._stop(backend, "as the search is done with it", grace=0)
                return True
        surplus = placement.surplus()
        if await self._stop_one_unneeded(surplus, now):
            return True
        target = placement.incoming = self._longest_awaited(now) or self._open_wish(now)
        victims = placement.victims(target) if target else []
        self._close_only([*victims, *surplus, *placement.reloading])
        if target:
            if all(victim.is_drained for victim in victims):
                await self._swap(target, victims)
                return True
            awaited = (b for b in self._awaited(now) if placement.fits_meanwhile(b, victims))
            if unrelated := next(awaited, None):
                await self._load(unrelated)
            return unrelated is not None
        target = self._coming_back(now) or placement.next_to_preload(now)
        if target is None:
            return False
        if not await self._time_the_baseline_before(target):
            is_first = placement.models[target].defaults is None
            await self._load(target, spare=True, is_a_use=is_first)
        return True

    async def _time_the_baseline_before(self, target: Backend) -> bool:
        unknown = self._loader.untimed_baseline(target)
        if unknown is None or set(self._placement.victims(unknown)) - {target}:
            return False
        await self._loader.load_to_time(unknown)
        self._scheduler.reroute([unknown])  # requests may have been routed to it during its load
        return True

    async def _stop_one_unneeded(self, surplus: list[Backend], now: float) -> bool:
        self._placement.forget_replaced()
        for backend, model in list(self._placement.models.items()):
            ttl = model.ttl
            busy = model.waiting or any(b.leases for b in model.backends.values())
            if ttl and not busy and self.settled.is_set() and now - model.last_used > ttl:
                model.wanted = False
            if backend.state is not State.READY or backend.attached or not backend.is_drained:
                continue
            is_unused = backend is not self._wished and now - backend.last_used > KEPT_FOR_A_PIN
            if backend.retired:
                await self._stop(backend, "as no profile needs it")
            elif backend in self._placement.reloading:
                await self._stop(backend, "to load it again with all that it had")
            elif backend in surplus:
                await self._stop(backend, "as the backends have outgrown the memory budget")
            elif is_unused and model.is_pinned_only(backend.name):
                await self._stop(backend, "as it is not the search's winner", grace=0)
            elif not model.wanted:
                await self._stop(backend, "until a request needs it")
            else:
                continue
            return True
        return False

    def _awaited(self, now: float) -> Iterator[Backend]:
        """That could load, the longest awaited first."""
        routes = (ticket.route for ticket in self._scheduler.queue if ticket.route)
        return iter(dict.fromkeys(r.backend for r in routes if r.backend.may_load(now)))

    def _longest_awaited(self, now: float) -> Backend | None:
        return next(self._awaited(now), None)

    def _open_wish(self, now: float) -> Backend | None:
        model = self._placement.models.get(wished) if (wished := self._wished) else None
        return wished if wished and model and model.wanted and wished.may_load(now) else None

    def _close_only(self, victims: list[Backend]) -> None:
        """A victim still serves those who wait for it now, so that one swap serves many."""
        reopened = False
        for backend in self._placement.backends:
            if backend in victims and backend.cutoff is None:
                backend.close_after(self._scheduler.last_number)
            elif backend not in victims and backend.cutoff is not None:
                backend.close_after(None)
                reopened = True
        if reopened:
            self._scheduler.dispatch()

    async def _swap(self, target: Backend, victims: list[Backend]) -> None:
        for_idle_work, reason = not target.waiting, _reason(self._scheduler.waiting_for(target))
        for victim in victims:
            victim.on(Event.STOP, clock.now())
        for victim in victims:
            await self._stop(victim, f"to make room for {target.label}, {reason}")
            if not for_idle_work:
                self._placement.note_eviction(victim)
        measured = [ticket for ticket in self._scheduler.waiting_for(target) if ticket.match]
        if measured and any(not victim.retired for victim in victims):
            min(measured, key=lambda ticket: ticket.number).swapped = True
        if not for_idle_work:
            await self._time_the_baseline_before(target)
        if not target.retired and (target.waiting or target is self._wished or not for_idle_work):
            await self._load(target, is_a_use=not for_idle_work)
        self._placement.incoming = None
        self._displaced = [] if target.state is State.READY or for_idle_work else victims

    def _coming_back(self, now: float) -> Backend | None:
        """What was stopped for a backend that then failed to load."""
        while self._displaced:
            backend = self._displaced.pop()
            if (
                backend.may_load(now)
                and not backend.retired
                and self._placement.models[backend].wanted
                and not self._placement.victims(backend)
            ):
                return backend
        return None

    async def _stop(self, backend: Backend, why: str, grace: float = STOP_GRACE) -> None:
        """Every planned stop of a backend that may hold caches goes this way."""
        model = self._placement.models[backend]
        backend.on(Event.STOP, clock.now())
        awaited = {t.prefix.parent or 0: t.recall for t in self._scheduler.queue if t.prefix}
        if backend.responsive and backend.caches.entries:
            await self._handoffs.save_before_stop(model, backend, awaited)
        await self._loader.stop(backend, why, grace)

    async def _load(self, backend: Backend, *, spare: bool = False, is_a_use: bool = True) -> None:
        """A load may take minutes, so a `spare` one gives way to one that a request needs."""
        backend.on(Event.LOAD, clock.now())
        loading = asyncio.create_task(self._loader.load(backend, is_a_use=is_a_use))
        self._loading[backend] = loading
        try:
            while not (await asyncio.wait([loading], timeout=TICK))[0]:
                outranked = spare and not backend.waiting and self._longest_awaited(clock.now())
                is_wanted = self._placement.models[backend].wanted or backend.waiting
                if backend.retired or outranked or not is_wanted:
                    break
        finally:
            loading.cancel()
            await asyncio.wait([loading])
            del self._loading[backend]
        if loading.cancelled():
            await self._loader.stop(backend, "as its load is not needed now", grace=0)
        elif error := loading.exception():
            log.error("%s: a fault in draftgate, please report it: %r", backend.label, error)
            await self._loader.give_up(backend, f"a fault in draftgate: {type(error).__name__}")


def _reason(waiting: list[Ticket]) -> str:
    """For a swap to the backend that these wait for."""
    if not (waiting and (route := waiting[0].route)):
        return "for the search"
    if not any(backend.holds_memory for backend in waiting[0].model.backends.values()):
        return "as its model is asked for"
    if waiting[0].cause == "rescue":
        return "as an answer is too slow where it is"
    return _REASONS[route.decision.reason]
