"""Notice backends that die or hang, and attached servers that come back."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from draftgate.engine.server import LoadError, Server
from draftgate.pool.backend import CRASH_LOOP, Backend, State
from draftgate.pool.lease import Death, Lease
from draftgate.pool.scheduler import Scheduler
from draftgate.pool.stalls import StallDetector
from draftgate.pool.workspace import Workspace
from draftgate.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

LONGEST_TICK = 2.0
LONGEST_HEALTH_WAIT = 5.0


@dataclass(slots=True)
class _Watch:
    answered: float
    stalls: StallDetector
    refusals: int = 0  # health checks in a row
    verdict: Death | None = None  # why we are killing it


class Watchdog:
    def __init__(
        self,
        workspace: Workspace,
        scheduler: Scheduler,
        metrics: Metrics,
        on_departure: Callable[[Server], None],
    ) -> None:
        self._workspace = workspace
        self._scheduler = scheduler
        self._metrics = metrics
        self._on_departure = on_departure
        self._closed = False
        self._tasks: set[asyncio.Task[None]] = set()

    def watch(self, backend: Backend) -> None:
        """Call once for an attached backend, and after each load of a launched one."""
        if backend.attached or backend.state is State.READY:
            work = self._keep_attached if backend.attached else self._supervise
            task = asyncio.create_task(work(backend))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()

    async def examine(self, lease: Lease) -> None:
        """After a broken reply: set `lease.death` if its backend is gone."""
        backend, server = lease.backend, lease.server
        if lease.death:
            return
        backend.paused += 1
        try:
            with suppress(TimeoutError):
                status = await server.upstream.status_of(server.facts.health_path, self._patience)
                if status == 200:
                    return
                if server.child:
                    await asyncio.wait([server.child.ended], timeout=self._patience)
                if not server.child or server.child.ended.done():
                    self._bury(backend, server, None)
        finally:
            backend.paused -= 1

    @property
    def _patience(self) -> float:
        return min(LONGEST_HEALTH_WAIT, self._workspace.config.stall_timeout / 2)

    @property
    def _tick(self) -> float:
        return min(LONGEST_TICK, self._workspace.config.stall_timeout / 4)

    async def _keep_attached(self, backend: Backend) -> None:
        while not backend.retired:
            try:
                server = await self._workspace.start(backend.plan)
            except LoadError as error:
                if backend.state is not State.FAILED:
                    log.error("%s: %s.", backend.label, error)
                backend.fail(str(error))
                self._scheduler.reroute([backend])
            else:
                backend.become_ready(server, time.monotonic())
                backend.error = None
                backend.model.describe(server.facts)
                log.info("%s: attached", backend.label)
                self._scheduler.reroute([])
                await self._supervise(backend)
            await asyncio.sleep(min(1.0, self._tick))

    async def _supervise(self, backend: Backend) -> None:
        server = backend.server
        if server is None:
            return
        watch = _Watch(time.monotonic(), StallDetector(backend, server))
        ended = server.child.ended if server.child else asyncio.Future[None]()
        ended.add_done_callback(lambda _: self._bury(backend, server, watch.verdict))
        while backend.server is server and backend.state is State.READY:
            await asyncio.wait([ended], timeout=self._tick)
            if ended.done() or (backend.attached and backend.retired and not backend.leases):
                return
            watch.verdict = await self._check(backend, server, watch)
            if watch.verdict and backend.server is server:
                backend.responsive = False
                for lease in backend.leases:
                    lease.death = watch.verdict
                await server.stop(grace=0)
                self._bury(backend, server, watch.verdict)

    async def _check(self, backend: Backend, server: Server, watch: _Watch) -> Death | None:
        config, now = self._workspace.config, time.monotonic()
        if now - backend.progressed < self._tick:
            watch.answered = now
        else:
            try:
                status = await server.upstream.status_of(server.facts.health_path, self._patience)
            except TimeoutError:
                status = 0
            refused = backend.attached and (status is None or status >= 500)
            watch.refusals = watch.refusals + 1 if refused else 0
            # One blip is not worth the answers that are under way.
            if watch.refusals > bool(backend.leases):
                return Death("the server no longer answers", crashed=False)
            watch.answered = time.monotonic() if status else watch.answered
        if backend.server is not server:
            return None
        silence = time.monotonic() - watch.answered
        self._set_responsive(backend, silence < self._patience)
        if silence > config.stall_timeout:
            return Death(f"it hung: no answer to a health check for {silence:.0f} s", crashed=False)
        if not backend.responsive:
            return None
        if stalled := await watch.stalls.stalled_for(config, self._tick, self._patience):
            return Death(f"it hung: a request made no progress for {stalled:.0f} s", crashed=True)
        return None

    def _set_responsive(self, backend: Backend, responsive: bool) -> None:
        if backend.responsive != responsive:
            backend.responsive = responsive
            self._scheduler.reroute([] if responsive else [backend])

    def _bury(self, backend: Backend, server: Server, verdict: Death | None) -> None:
        if self._closed or backend.server is not server or backend.state is not State.READY:
            return
        child = server.child
        ended = Death(child.describe_end(), child.crashed) if child else None
        death = verdict or ended or Death("the server no longer answers", crashed=True)
        for lease in backend.leases:
            lease.death = death
        if backend.attached:
            backend.fail(death.cause)
        else:
            self._on_departure(server)
            backend.die(death.cause, time.monotonic())
            if backend.deaths < CRASH_LOOP and not backend.retired:
                backend.restarts += 1
                self._metrics.restarted(backend.model.name, backend.name)
        log.error("%s: %s.", backend.label, backend.error)
        backend.model.assign_hosts()
        self._scheduler.reroute([backend])
