"""Load one backend, find out how it behaves, and stop it again."""

import asyncio
import logging

from draftgate import clock
from draftgate.engine.args import loading
from draftgate.engine.client.server import LoadError, Server
from draftgate.engine.process.child import STOP_GRACE
from draftgate.memory import after_out_of_memory, is_released, measure
from draftgate.pool.backends import first_loads
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import Event, State
from draftgate.pool.backends.placement import Placement
from draftgate.pool.backends.probing import Prober
from draftgate.pool.backends.workspace import Workspace

log = logging.getLogger(__name__)

RELEASE_TIMEOUT = 15.0  # seconds that a load waits for the memory of ended processes


class Loader:
    def __init__(self, workspace: Workspace, placement: Placement, prober: Prober) -> None:
        self._workspace = workspace
        self._placement = placement
        self._prober = prober
        self._departed: list[int] = []

    def untimed_baseline(self, first: Backend) -> Backend | None:
        """The baseline that would stay unknown once `first` has taken the memory."""
        model = self._placement.models[first]
        if not self._workspace.config.probe or model.defaults is not None or first.plan.baseline:
            return None
        for backend in model.backends.values():
            unknown = not backend.drafting.probed and not model.router.knows(backend.name)
            idle = backend.state is State.STOPPED and not backend.retired
            if backend.plan.baseline and unknown and idle:
                return None if self._placement.fit_together([first, backend]) else backend
        return None

    def note_departure(self, server: Server) -> None:
        if server.child:
            self._departed.append(server.child.pid)

    async def load(self, backend: Backend, *, is_a_use: bool) -> None:
        """Leaves a starting backend ready, failed, or stopped for another try.

        `is_a_use`: the model's ttl starts anew.
        """
        model, began = self._placement.models[backend], clock.now()
        await self._wait_for_memory()
        neighbours = [b for b in self._placement.holders() if b is not backend]
        try:
            server = await self._start(backend)
            await self._check_its_memory(backend, server, neighbours)
        except LoadError as error:
            self._load_failed(backend, error, neighbours)
            return
        await self._prober.examine(model, backend, server)
        assert server.child
        if server.child.ended.done():
            self._load_failed(backend, LoadError(server.child.describe_end(), killed=True), [])
            return
        self._note_load_time(backend, server)
        now, model.unsaved = clock.now(), True
        model.last_used = now if is_a_use else model.last_used
        backend.on(Event.LOADED, now)
        seconds, serves = now - began, ", ".join(backend.profiles)
        log.info("%s: ready after %.1f s, serving %s", backend.label, seconds, serves)
        for fault in filter(None, (backend.degraded or server.warning, backend.error)):
            log.warning("%s: %s.", backend.label, fault)

    async def load_to_time(self, backend: Backend) -> None:
        """Load a profile only to time it, while there is no cache to lose."""
        backend.on(Event.LOAD, clock.now())
        backend.note_probe(drafts=None, toggles=False)
        log.info(
            "%s: loading once to measure it, as it does not fit beside the rest", backend.label
        )
        await self._wait_for_memory()
        try:
            server = await self._start(backend)
        except LoadError as error:
            self._load_failed(backend, error, [])
            return
        self._note_load_time(backend, server)
        await self._prober.time_profiles(self._placement.models[backend], backend, server)
        await self.stop(backend, "now that its speed is known")

    async def stop(self, backend: Backend, why: str, grace: float = STOP_GRACE) -> None:
        log.info("%s: stopping, %s", backend.label, why)
        await self._end_process(backend, grace)
        backend.on(Event.STOPPED, clock.now())

    async def give_up(self, backend: Backend, cause: str) -> None:
        if backend.holds_memory:
            await self._end_process(backend)
            backend.on(Event.FAILED, clock.now(), cause)

    async def _start(self, backend: Backend) -> Server:
        model, store = self._placement.models[backend], self._workspace.store
        try:
            defaults = first_loads.defaults_for(model, backend)
            server = await self._workspace.start(backend.plan, defaults)
        except LoadError as error:
            backend.note_shortage(first_loads.shortage_behind(store, model, backend, error))
            raise
        backend.connect(server)
        backend.note_shortage(first_loads.shortage_in(store, model, backend, server))
        return server

    def _note_load_time(self, backend: Backend, server: Server) -> None:
        for profile in () if backend.degraded else backend.profiles:
            self._placement.models[backend].router.observe_load(profile, server.load_seconds)

    async def _end_process(self, backend: Backend, grace: float = STOP_GRACE) -> None:
        backend.on(Event.STOP, clock.now())
        if server := backend.server:
            await server.stop(grace)
            self.note_departure(server)

    async def measure(self, backend: Backend) -> None:
        """After its load, and now and then, as its prompt cache grows."""
        server = backend.server
        if server and (child := server.child) and not backend.degraded:
            known = backend.footprint
            found = await asyncio.to_thread(
                measure, child.pid, child.log.startup, server.args, known
            )
            if backend.footprint is known and not child.ended.done():
                backend.note_footprint(found)

    async def _wait_for_memory(self) -> None:
        """A driver frees a process's memory some time after the process has ended."""
        deadline = clock.now() + RELEASE_TIMEOUT
        while self._departed:
            if clock.now() > deadline or await asyncio.to_thread(is_released, self._departed[0]):
                del self._departed[0]
            else:
                await asyncio.sleep(0.05)

    async def _check_its_memory(
        self, backend: Backend, server: Server, neighbours: list[Backend]
    ) -> None:
        model, shortage = self._placement.models[backend], backend.shortage
        may_be_crowded = neighbours and not (shortage and shortage.missing)
        # What the user wrote serves with whatever it got, as it would alone.
        loss = backend.degraded if backend.plan.parent or may_be_crowded else None
        is_partial = any(target.is_partly_on_cpu for target in server.models[:1])
        if may_be_crowded and is_partial and loading.fits_layers(server.args):
            loss = "--fit left some of its layers on the CPU"
        if loss:
            backend.note_shortage(shortage if shortage and shortage.has_outside_cause else None)
            await server.stop()
            self.note_departure(server)
            raise LoadError(loss, out_of_memory=True)
        await self.measure(backend)
        if backend.footprint.source == "measured":
            stored = backend.footprint.to_json()
            self._workspace.store.put("profiles", backend.plan.key, footprint=stored)
        if model.backends.get(backend.name) is backend:  # a reload may have replaced it
            first_loads.note(self._workspace.store, model, backend, server)
            model.describe(server.facts)

    def _load_failed(self, backend: Backend, error: LoadError, neighbours: list[Backend]) -> None:
        now, has_run = clock.now(), backend.life.ready_since is not None
        if backend.shortage and not backend.shortage.wanted_free:  # a device or a peer has gone
            backend.on(Event.FAILED, now, backend.degraded)
            log.error("%s: failed to start: %s.", backend.label, backend.error)
            return
        # The system's out-of-memory killer leaves no line.
        if neighbours and (
            error.out_of_memory or (error.killed and backend.life.deaths and not has_run)
        ):
            footprints = [neighbour.footprint for neighbour in neighbours]
            budget = self._placement.budget
            backend.note_footprint(after_out_of_memory(backend.footprint, footprints, budget))
            backend.note_shortage(None)
            backend.on(Event.CROWDED_OUT, now, str(error))
            log.warning(
                "%s: does not fit beside the others and will run alone: %s", backend.label, error
            )
            return
        if error.killed or has_run:
            backend.on(Event.DIED, now, str(error))
        elif error.out_of_memory:
            backend.on(Event.NO_MEMORY, now, str(error))
        else:
            backend.on(Event.REFUSED if error.log.refused() else Event.FAILED, now, str(error))
        log.error("%s: failed to start: %s", backend.label, backend.error)
