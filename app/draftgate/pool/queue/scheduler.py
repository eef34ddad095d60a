"""The queue and the leases. All assignment happens in `dispatch`, which never waits."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from draftgate import clock
from draftgate.engine.client.upstream import UpstreamError
from draftgate.errors import RequestError
from draftgate.policy.types import Decision, Progress
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import State
from draftgate.pool.cache.handoff import Handoffs
from draftgate.pool.queue.admission import has_room
from draftgate.pool.queue.chooser import Chooser
from draftgate.pool.queue.lease import Lease, Route, Ticket

# Only the head of a long queue is asked again at each change; the rest keep their routes.
ASKED_AGAIN = 16
SOONEST_SLEEP = 1.0  # seconds; the least that --sleep-idle-seconds can be
LONGEST_WAKING = 3600.0  # seconds; waking loads the model again


class Scheduler:
    def __init__(self, chooser: Chooser, handoffs: Handoffs, max_queue: int) -> None:
        self.max_queue = max_queue
        self.is_open = False  # requests wait for the first loads
        self.running = 0
        self.last_number = 0
        self.queue: list[Ticket] = []
        self.on_demand: Callable[[], None] = lambda: None  # a backend must load, or has drained
        self.stop_idle_work: Callable[[], None] = lambda: None
        self.leases: set[Lease] = set()
        self._chooser = chooser
        self._handoffs = handoffs
        self._last_active = 0.0
        self._holds_idle_work = False
        self._delay = 0.0  # seconds billed to the request that left the queue last
        self._load = 0.0  # requests running, integrated over time
        self._load_at = 0.0

    async def acquire(self, ticket: Ticket) -> Lease:
        """Wait for a backend, with the conversation's cache in place. Raises RequestError."""
        now = clock.now()
        self._last_active = now
        self.stop_idle_work()
        ticket.route = None
        is_new = not ticket.number
        if is_new:
            ticket.model.note_use(now)
            ticket.found_cold = ticket.model.is_cold or not self.is_open
            ticket.returns = ticket.model.has_served(ticket.situation.conversation)
            ticket.interrupted = ticket.model.is_in_idle_work
            ticket.met_idle_work = ticket.model.meets_idle_work(ticket.situation.conversation)
            ticket.number = self.last_number = self.last_number + 1
        route = None
        if is_new and self.is_open:
            route = self._chooser.choose(ticket, None, self.running, now)
        if route and self._may_start(ticket, route, now):
            lease, self._delay = self._grant(ticket, route, now), 0.0
        elif is_new and len(self.queue) >= self.max_queue and (self.queue or self.running):
            message = f"{len(self.queue)} requests are waiting. Try again, or raise max_queue."
            raise RequestError(429, "queue_full", message, retry_after=5)
        else:
            lease = await self._wait_and_bill(ticket, route, is_new and ticket.found_cold)
        try:
            await self._prepare(lease)
        except BaseException:
            self.release(lease)
            raise
        return lease

    def release(self, lease: Lease) -> None:
        backend, now = lease.backend, clock.now()
        if lease not in self.leases:
            return
        self.leases.remove(lease)
        backend.return_lease(now, light=lease.ticket.light)
        lease.ticket.model.last_used = self._last_active = now
        if not lease.ticket.light:
            self._count_running(-1, now)
        self._unpause_source(lease)
        self.dispatch()
        if backend.cutoff is not None or backend.retired:
            self.on_demand()

    def hold_idle_work(self, is_held: bool) -> None:
        self._holds_idle_work = is_held
        self.stop_idle_work()

    def idle_seconds(self, now: float) -> float:
        """For idle work, which sees none while it is held."""
        return 0.0 if self._holds_idle_work else self.seconds_without_requests(now)

    def seconds_without_requests(self, now: float) -> float:
        is_idle = self.is_open and not (self.leases or self.queue)
        return now - self._last_active if is_idle else 0.0

    def leases_on(self, backend: Backend) -> list[Lease]:
        if not backend.leases:
            return []
        return [lease for lease in self.leases if lease.backend is backend]

    def waiting_for(self, backend: Backend) -> list[Ticket]:
        return [ticket for ticket in self.queue if ticket.number in backend.waiting]

    def review(self, lease: Lease, progress: Progress, held: int) -> Decision | None:
        return self._chooser.review(lease, progress, held, self.running, clock.now())

    async def leave(self, lease: Lease, decision: Decision) -> None:
        """Prepare a rescue: save the cache while the lease still keeps others out of its slot."""
        ticket, source = lease.ticket, lease.backend
        ticket.committed, ticket.cause = decision, "rescue"
        entry = source.caches.entries.get(ticket.match.thread if ticket.match else 0)
        hosts = ticket.model.hosts.get(decision.profile, [])
        stays = any(host.backend is source for host in hosts)
        if entry is None or not hosts or stays or decision.reread:
            return
        target, now = hosts[0].backend, clock.now()
        cached = target.caches.holds(ticket.match) if ticket.match else 0
        connected = self._handoffs.connects_midway(ticket.model, source, target)
        fits = self._handoffs.can_carry(target, source.caches.reachable(entry), cached)
        if connected and fits and ticket.model.trust.worth_trying(now):
            source.pause()
            lease.paused_source = source
            if not await self._handoffs.save(ticket.model, source, entry):
                source.caches.forget(entry.thread)  # or the next lease would wait for it again
            ticket.bill_wait(clock.now() - now)

    def concurrency(self, lease: Lease, now: float) -> float:
        """The mean number of requests that ran on the box during a lease."""
        load = self._load + self.running * (now - self._load_at) - lease.load_at_start
        return max(1.0, load / (now - lease.started)) if now > lease.started else 1.0

    def open(self) -> None:
        self.is_open, self._last_active = True, clock.now()
        self.dispatch()

    def backend_changed(self, backend: Backend, has_failed: bool) -> None:
        """All that follows for the queue. A backend calls this itself."""
        placement = self._chooser.placement
        if model := placement.models.get(backend):
            if backend is placement.incoming and backend.state is not State.STARTING:
                placement.incoming = None
            model.assign_hosts()
            left = [other for other in model.backends.values() if other.retired]
            self.reroute([*left, backend] if has_failed else left)

    def reroute(self, backends: list[Backend]) -> None:
        """Choose afresh for everything that waits for these."""
        for backend in backends:
            for ticket in self.waiting_for(backend):
                ticket.committed = None
                self._set_route(ticket, None)
        self.dispatch()
        self.on_demand()

    def dispatch(self) -> None:
        if not (self.queue and self.is_open):
            return
        now, asked = clock.now(), 0
        ahead: Counter[Backend] = Counter()
        for ticket in list(self.queue):
            route = ticket.route
            if route is None or self._should_ask_again(ticket, route, asked, now):
                asked += route is not None
                try:
                    route = self._chooser.choose(ticket, ahead, self.running, now)
                except Exception as error:  # its own to report, and no other request's
                    self._dequeue(ticket).set_exception(error)
                    continue
                self._set_route(ticket, route)
            if self._may_start(ticket, route, now):
                self._dequeue(ticket).set_result(self._grant(ticket, route, now))
            else:
                ahead[route.backend] += 1

    def _should_ask_again(self, ticket: Ticket, route: Route, asked: int, now: float) -> bool:
        if self._may_start(ticket, route, now):
            return True  # so that it starts on what is true now
        if ticket.committed or asked >= ASKED_AGAIN:
            return False
        return any(backend.has_free_slot for backend in ticket.model.backends.values())

    def _may_start(self, ticket: Ticket, route: Route, now: float) -> bool:
        backend = route.backend
        if not backend.can_start(ticket.number, light=ticket.light):
            return False
        if not has_room(ticket, route, self.leases_on(backend), self.queue):
            return False
        if not ticket.suspect:
            return True
        # Suspects run apart, so that a second crash shows which of them is to blame.
        if any(lease.ticket.suspect for lease in self.leases_on(backend)):
            return False
        others = [b for b in ticket.model.backends.values() if b is not backend and not b.retired]
        is_last = all(other.state is not State.READY for other in others)
        returning = any(other.state is State.STARTING or other.is_troubled(now) for other in others)
        return not (is_last and returning and now < ticket.wary_until)

    async def _wait_and_bill(self, ticket: Ticket, route: Route | None, is_cold: bool) -> Lease:
        """Bills the part of the wait that the bare command's own queue would not have had."""
        arrived, is_first, lease = clock.now(), not (self.queue or self.leases), None
        try:
            lease = await self._wait(ticket, route)
            return lease
        finally:
            waited = clock.now() - arrived
            if lease and not is_first:
                # One that came during a load is delayed as much as the request before it.
                loading = (lease.backend.life.ready_since or arrived) - arrived
                waited = max(loading, min(waited, self._delay)) if loading > 0 else 0.0
            self._delay = (
                0.0 if is_cold or not (lease or is_first or ticket.interrupted) else waited
            )
            ticket.bill_wait(self._delay)

    async def _wait(self, ticket: Ticket, route: Route | None) -> Lease:
        granted = ticket.granted = asyncio.Future[Lease]()
        self.queue.append(ticket)
        ticket.model.waiting += 1
        self._set_route(ticket, route)
        if route is None:
            self.queue.sort(key=lambda waiter: waiter.number)
            self.dispatch()
        try:
            return await asyncio.shield(granted)
        except asyncio.CancelledError:
            if not granted.done():
                self._dequeue(ticket).cancel()
                self.on_demand()
            elif granted.exception() is None:
                self.release(granted.result())
            raise

    def _set_route(self, ticket: Ticket, route: Route | None) -> None:
        if ticket.route:
            ticket.route.backend.drop_waiter(ticket.number)
        ticket.route = route
        if route:
            route.backend.add_waiter(ticket.number)
            if not route.backend.is_open_to(ticket.number):
                self.on_demand()

    def _dequeue(self, ticket: Ticket) -> "asyncio.Future[Lease]":
        granted, ticket.granted = ticket.granted, None
        assert granted
        self.queue.remove(ticket)
        ticket.model.waiting -= 1
        self._set_route(ticket, None)
        return granted

    def _grant(self, ticket: Ticket, route: Route, now: float) -> Lease:
        backend = route.backend
        assert backend.server
        ticket.committed = None
        ticket.model.note_start()
        if not ticket.light:
            self._count_running(+1, now)
        lease = Lease(ticket, route, backend.server, ticket.model.router, now, self._load)
        lease.progressed = now
        self.leases.add(lease)
        backend.take_lease(light=ticket.light)
        if not ticket.light:
            lease.task = backend.caches.begin_task()
        if route.transfer and route.transfer.source:
            lease.paused_source = route.transfer.source
            lease.paused_source.pause()
        if ticket.match:
            lease.router.begin(ticket.situation, route.decision)
        return lease

    async def _prepare(self, lease: Lease) -> None:
        ticket, transfer = lease.ticket, lease.route.transfer
        if not ticket.light:
            await self._wake(lease)
        if transfer:
            began = clock.now()
            await self._handoffs.fetch(transfer, ticket)
            self._unpause_source(lease)
            self.dispatch()
            await self._handoffs.deliver(transfer, lease)
            lease.task = lease.backend.caches.begin_task()
            lease.progressed = clock.now()
            ticket.bill_wait(lease.progressed - began)
        if ticket.prefix:
            self._handoffs.files.discard(ticket.prefix.thread)  # about to be out of date
        if ticket.match:
            switch = ticket.model.name_switch(
                ticket.situation.conversation,
                lease.profile,
                lease.backend,
                restored=lease.restored > 0,
            )
            lease.switch = "swap" if ticket.swapped else switch
            ticket.swapped, ticket.recall = False, None

    async def _wake(self, lease: Lease) -> None:
        """Before the attempt, whose clock would take the load for a collapsed prefill."""
        server, backend = lease.server, lease.backend
        # An attached server's flags are not known, only that it can say whether it sleeps.
        after = server.sleeps_after or (
            backend.attached and server.facts.can_sleep and SOONEST_SLEEP
        )
        if after and backend.idle_seconds(clock.now()) > after - SOONEST_SLEEP / 2:
            with suppress(UpstreamError):  # the attempt meets the same fault, and deals with it
                if await server.wake(LONGEST_WAKING):
                    backend.lose_caches()
                    lease.task, lease.route.cached = backend.caches.begin_task(), 0
            lease.progressed = clock.now()

    def _unpause_source(self, lease: Lease) -> None:
        source, lease.paused_source = lease.paused_source, None
        if source:
            source.resume()
            self.on_demand()

    def _count_running(self, change: int, now: float) -> None:
        self._load += self.running * (now - self._load_at)
        self._load_at = now
        self.running += change
