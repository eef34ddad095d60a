"""The one loop that loads and stops backends, so that they load one at a time and within memory."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from draftgate.pool.backend import Backend, State
from draftgate.pool.handoff import Handoffs
from draftgate.pool.loader import Loader
from draftgate.pool.placement import Placement
from draftgate.pool.scheduler import Scheduler

log = logging.getLogger(__name__)

TICK = 0.25


class Residency:
    def __init__(
        self,
        placement: Placement,
        scheduler: Scheduler,
        loader: Loader,
        handoffs: Handoffs,
        on_load: Callable[[Backend], None],
    ) -> None:
        self.settled = asyncio.Event()  # everything that fits has had its first load
        self._placement = placement
        self._scheduler = scheduler
        self._loader = loader
        self._handoffs = handoffs
        self._on_load = on_load
        self._woken = asyncio.Event()
        self._displaced: list[Backend] = []
        scheduler.on_demand = self._woken.set

    async def run(self) -> None:
        while True:
            self._woken.clear()
            if await self._step(time.monotonic()):
                continue
            if all(b.state is not State.STARTING for b in self._placement.backends):
                self.settled.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK):
                    await self._woken.wait()

    async def _step(self, now: float) -> bool:
        """Do the most pressing thing. False where there is nothing to do but wait."""
        for backend in self._placement.backends:
            if backend.revive(now):
                backend.model.assign_hosts()
                self._scheduler.reroute(list(backend.model.backends.values()))
        surplus = self._placement.surplus()
        if await self._stop_one_unneeded(surplus, now):
            return True
        target = self._placement.incoming = self._longest_awaited(now)
        victims = self._placement.victims(target) if target else []
        self._close_only(victims + surplus)
        if target:
            if not all(victim.is_drained for victim in victims):
                return False
            await self._swap(target, victims)
            return True
        target = self._coming_back(now) or self._placement.next_to_preload(now)
        if target is None:
            return False
        unknown = None if self._scheduler.is_open else self._loader.needs_scouting(target)
        if unknown and not self._placement.victims(unknown):
            await self._loader.scout(unknown)
        else:
            await self._load(target, spare=True)
        return True

    async def _stop_one_unneeded(self, surplus: list[Backend], now: float) -> bool:
        backends = self._placement.backends
        backends[:] = [b for b in backends if b.holds_memory or b.model.backends.get(b.name) is b]
        for backend in backends:
            model, ttl = backend.model, backend.model.config.ttl
            busy = model.waiting or any(b.leases for b in model.backends.values())
            if ttl and not busy and self.settled.is_set() and now - model.last_used > ttl:
                model.wanted = False
            if backend.state is not State.READY or backend.attached or not backend.is_drained:
                continue
            if backend.retired:
                await self._stop(backend, "as no profile needs it")
                return True
            if backend in surplus:
                await self._stop(backend, "as the backends have outgrown the memory budget")
                return True
            if not model.wanted:
                await self._loader.stop(backend, "as its ttl has run out")
                return True
        return False

    def _longest_awaited(self, now: float) -> Backend | None:
        for ticket in self._scheduler.queue:
            backend = ticket.route.backend if ticket.route else None
            if backend and backend.state is State.STOPPED and now >= backend.not_before:
                return backend
        return None

    def _close_only(self, victims: list[Backend]) -> None:
        """A victim still serves those who wait for it now, so that one swap serves many."""
        reopened = False
        for backend in self._placement.backends:
            if backend in victims and backend.cutoff is None:
                backend.cutoff = self._scheduler.last_number
            elif backend not in victims and backend.cutoff is not None:
                backend.cutoff, reopened = None, True
        if reopened:
            self._scheduler.dispatch()

    async def _swap(self, target: Backend, victims: list[Backend]) -> None:
        for victim in victims:
            victim.state = State.STOPPING
        for victim in victims:
            await self._stop(victim, f"to make room for {target.label}")
        measured = [ticket for ticket in target.waiting if ticket.match]
        if measured and any(not victim.retired for victim in victims):
            min(measured, key=lambda ticket: ticket.number).swapped = True
        if not target.retired:
            await self._load(target)
        self._placement.incoming = None
        self._displaced = [] if target.state is State.READY else victims

    def _coming_back(self, now: float) -> Backend | None:
        """What was stopped for a backend that then failed to load."""
        while self._displaced:
            backend = self._displaced.pop()
            idle = backend.state is State.STOPPED and not backend.retired
            if idle and now >= backend.not_before and not self._placement.victims(backend):
                return backend
        return None

    async def _stop(self, backend: Backend, why: str) -> None:
        backend.state = State.STOPPING
        awaited = {t.match.parent or 0: t.recall for t in self._scheduler.queue if t.match}
        if backend.responsive and backend.model.backends:
            await self._handoffs.save_before_stop(backend, awaited)
        await self._loader.stop(backend, why)

    async def _load(self, backend: Backend, *, spare: bool = False) -> None:
        """A load may take minutes, so a `spare` one gives way to one that a request needs."""
        loading = asyncio.create_task(self._loader.load(backend))
        try:
            while not (await asyncio.wait([loading], timeout=TICK))[0]:
                outranked = (
                    spare and not backend.waiting and self._longest_awaited(time.monotonic())
                )
                if backend.retired or outranked:
                    break
        finally:
            loading.cancel()
            await asyncio.wait([loading])
        if loading.cancelled():
            backend.probed = False
            await self._loader.stop(backend, "as its load is not needed now")
        elif error := loading.exception():
            log.error("%s: a fault in draftgate, please report it: %r", backend.label, error)
            await self._loader.stop(backend, "after that fault")
            backend.fail(f"a fault in draftgate: {type(error).__name__}")
            backend.model.assign_hosts()
        self._placement.incoming = None
        self._on_load(backend)
        # A load may end in a failure or find the toggle, and either changes where profiles run.
        retried_alone = backend.state is State.STOPPED and backend.needs_solitude
        moved = [b for b in backend.model.backends.values() if b.retired]
        if backend.state is not State.READY and not retried_alone:
            moved.append(backend)
        self._scheduler.reroute(moved)
