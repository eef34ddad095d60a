"""Notice backends that die or hang, and attached servers that come back."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from draftgate import clock
from draftgate.engine.client.server import LoadError, Server
from draftgate.engine.client.upstream import NoSocket
from draftgate.engine.process.devices import departed_peers, peers_of, silent_peers
from draftgate.pool.backends.allocation import Shortage
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import Event, State
from draftgate.pool.backends.workspace import Workspace
from draftgate.pool.health.stalls import StallDetector
from draftgate.pool.models.model import ServedModel
from draftgate.pool.queue.lease import Death, Fault, Lease
from draftgate.pool.queue.scheduler import Scheduler
from draftgate.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

LONGEST_TICK = 2.0  # seconds between two checks
LONGEST_HEALTH_WAIT = 5.0  # seconds


@dataclass(slots=True)
class _Watch:
    answered: float  # when it last answered a health check, or sent a token
    stalls: StallDetector
    refusals: int = 0  # health checks in a row
    death: Death | None = None  # why we are killing it


@dataclass
class Watchdog:
    _workspace: Workspace
    _scheduler: Scheduler
    _metrics: Metrics
    _on_departure: Callable[[Server], None]
    _tasks: dict[object, asyncio.Task[None]] = field(default_factory=dict)
    _closed: bool = False

    def watch(self, backend: Backend) -> None:
        """Look after a launched backend's new process."""
        if not backend.attached and backend.state is State.READY and backend.server:
            self._begin(backend.server, lambda: self._supervise(backend))

    def attach(self, backend: Backend, model: ServedModel) -> None:
        self._begin(backend, lambda: self._keep_attached(backend, model))

    def _begin(self, watched: object, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if watched not in self._tasks:
            self._tasks[watched] = asyncio.create_task(work())
            self._tasks[watched].add_done_callback(lambda _: self._tasks.pop(watched))

    def close(self) -> None:
        self._closed = True
        for task in self._tasks.values():
            task.cancel()

    async def examine(self, lease: Lease) -> None:
        """After a broken reply: set `lease.death` if its backend is gone."""
        backend, server = lease.backend, lease.server
        if lease.death:
            return
        with backend.paused(), suppress(TimeoutError, NoSocket):
            if await server.health(self._patience) == 200:
                return
            if server.child:
                await asyncio.wait([server.child.ended], timeout=self._patience)
            if not server.child or server.child.ended.done():
                self._note_death(backend, server, None)

    @property
    def _patience(self) -> float:
        return min(LONGEST_HEALTH_WAIT, self._workspace.config.stall_timeout / 2)

    @property
    def _tick(self) -> float:
        return min(LONGEST_TICK, self._workspace.config.stall_timeout / 4)

    async def _keep_attached(self, backend: Backend, model: ServedModel) -> None:
        while not backend.retired:
            try:
                server = await self._workspace.start(backend.plan)
            except NoSocket:
                pass
            except LoadError as error:
                if backend.state is not State.FAILED:
                    log.error("%s: %s.", backend.label, error)
                backend.on(Event.FAILED, clock.now(), str(error))
            else:
                model.describe(server.facts)
                backend.connect(server)
                backend.on(Event.LOADED, clock.now())
                log.info("%s: attached", backend.label)
                await self._supervise(backend)
            await asyncio.sleep(min(1.0, self._tick))

    async def _supervise(self, backend: Backend) -> None:
        server = backend.server
        if server is None:
            return
        watch = _Watch(clock.now(), self._detector(backend, server))
        ended = server.child.ended if server.child else asyncio.Future[None]()
        ended.add_done_callback(lambda _: self._note_death(backend, server, watch.death))
        while backend.server is server and backend.state is State.READY:
            await asyncio.wait([ended], timeout=self._tick)
            if ended.done() or (backend.attached and backend.retired and not backend.leases):
                return
            try:
                watch.death = await self._check(backend, server, watch)
            except NoSocket:  # it could not be asked, so its silence is the gateway's own
                watch.answered, watch.stalls = clock.now(), self._detector(backend, server)
            if down := await _peers_down(server, is_hung=bool(watch.death)):
                watch.death = _lost_peer(backend, server, Shortage.of_a_connection(down))
            if watch.death and backend.server is server:
                backend.note_responsive(False)
                self._tell_leases(backend, watch.death)
                await server.stop(grace=0)
                self._note_death(backend, server, watch.death)

    async def _check(self, backend: Backend, server: Server, watch: _Watch) -> Death | None:
        config, now = self._workspace.config, clock.now()
        if now - backend.progressed < self._tick:
            watch.answered = now
        else:
            try:
                status = await server.health(self._patience)
            except TimeoutError:
                status = 0
            refused = backend.attached and (status is None or status >= 500)
            watch.refusals = watch.refusals + 1 if refused else 0
            # One blip is not worth the answers that are under way.
            if watch.refusals > bool(backend.leases):
                return Death("the server no longer answers", Fault.KILLED)
            watch.answered = clock.now() if status else watch.answered
        if backend.server is not server:
            return None
        silence = clock.now() - watch.answered
        backend.note_responsive(silence < self._patience)
        if silence > config.stall_timeout:
            return Death(f"it hung: no answer to a health check for {silence:.0f} s", Fault.KILLED)
        if not backend.responsive:
            return None
        if stalled := await watch.stalls.stalled_for(config, self._tick, self._patience):
            return Death(f"it hung: a request made no progress for {stalled:.0f} s", Fault.CRASH)
        return None

    def _detector(self, backend: Backend, server: Server) -> StallDetector:
        return StallDetector(backend, server, self._scheduler)

    def _tell_leases(self, backend: Backend, death: Death) -> None:
        leases = self._scheduler.leases_on(backend)
        # A bad cache may bring a server down only once it is first read.
        moved = [lease for lease in leases if lease.restored and not lease.decoding]
        if moved and death.fault is Fault.CRASH:
            moved[0].ticket.model.trust.break_down(clock.now())
        if backend.is_moving_a_cache or (moved and death.fault is Fault.CRASH):
            death = Death(death.cause, Fault.HANDOFF)
        for lease in leases:
            lease.death = lease.death or death

    def _note_death(self, backend: Backend, server: Server, found: Death | None) -> None:
        if self._closed or backend.server is not server or backend.state is not State.READY:
            return
        death = found or Death("the server no longer answers", Fault.CRASH)
        if (child := server.child) and not found:
            death = Death(child.describe_end(), Fault.CRASH if child.crashed else Fault.KILLED)
            if child.log.lost_a_peer:
                death = _lost_peer(backend, server, Shortage.of_a_connection(peers_of(server.args)))
        self._tell_leases(backend, death)
        self._on_departure(server)
        backend.on(Event.FAILED if backend.attached else Event.DIED, clock.now(), death.cause)
        if backend.life.state is State.STOPPED and not backend.retired:
            self._metrics.restarted(backend.plan.model, backend.name)
        log.error("%s: %s.", backend.label, backend.error)


async def _peers_down(server: Server, *, is_hung: bool) -> list[str]:
    """A box that loses power closes nothing, and so shows only as a hang."""
    peers = peers_of(server.args)
    if not (peers and server.child):
        return []
    try:
        departed = await asyncio.to_thread(departed_peers, server.child.pid, peers)
    except OSError:  # the gateway is out of descriptors, which says nothing of the peers
        return []
    return departed or (await silent_peers(peers) if is_hung else [])


def _lost_peer(backend: Backend, server: Server, shortage: Shortage) -> Death:
    """Neither the profile nor a request is to blame."""
    if backend.server is server:
        backend.note_shortage(shortage)
    return Death(shortage.cause, Fault.KILLED)
