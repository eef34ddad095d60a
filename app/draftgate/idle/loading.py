"""Load what idle work needs, and take it away again when a request comes."""

import asyncio

from draftgate.engine.client.probe import warm_up
from draftgate.idle.fit import advice_on_room, foreseen_overflow
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import State
from draftgate.pool.models.model import Host, ServedModel
from draftgate.pool.models.searcher import DEATHS_ALLOWED
from draftgate.pool.pool import Pool

POLL = 0.02  # seconds
DOES_NOT_FIT, DOES_NOT_LOAD = "it does not fit", "it does not load"


class Unusable(Exception):
    """The profile cannot run here. The message says why."""


class Died(Exception):
    """Its backend has, which may not be its own fault."""


class Degraded(Exception):
    """Its backend runs with less than it should have, so nothing may be measured on it."""


class Loads:
    def __init__(self, pool: Pool, model: ServedModel, *, may_unload_others: bool) -> None:
        self._pool = pool
        self._model = model
        self._may_unload_others = may_unload_others
        self._loaded: set[Backend] = set()

    async def for_replays(self, profile: str, *, new_process: bool = False) -> Host:
        """A ready host whose caches may be overwritten. Raises Unusable, Died and Degraded."""
        model = self._model
        await self._pool.profiles.list_derived(model)
        parent = model.plans[profile].parent
        if model.allocation is None and parent:
            await self.bring_up(parent)  # its first load sets the context for all
        if overflow := foreseen_overflow(self._pool.workspace, model, profile):
            raise Unusable(overflow)
        model.note_idle_work()
        if new_process and (backend := self._host(profile).backend).holds_memory:
            self._pool.residency.dismiss(backend)
        host = await self.bring_up(profile)
        if host.backend.degraded:
            raise Degraded(host.backend.degraded)
        if parent and host.backend.drafting.probe_fault:
            raise Unusable("it loads, and does not draft")
        await self._pool.warmer.before_replays(model, host.backend)
        return host

    async def bring_up(self, profile: str) -> Host:
        """Raises Unusable, Died and Degraded."""
        residency = self._pool.residency
        deaths, is_new = self._host(profile).backend.life.restarts, False
        while (host := self._host(profile)).backend.state is not State.READY:
            backend, is_new = host.backend, True
            if backend.state is State.FAILED and backend.degraded:
                raise Degraded(backend.degraded)
            if backend.state is State.FAILED:
                raise Unusable(await self._why_it_failed(backend))
            if backend.life.restarts > deaths + DEATHS_ALLOWED:
                raise Died(backend.error)
            if rival := self._model_in_the_way(backend):
                raise Unusable(f"{DOES_NOT_FIT} beside the model {rival}")
            self._model.note_idle_work()
            self._loaded.add(backend)
            residency.wish_for(backend)
            await asyncio.sleep(POLL)
        residency.wish_for(host.backend)
        if is_new and host.backend.server:
            await warm_up(host.backend.server)
        return host

    def make_way(self) -> None:
        """Stop whatever would keep a request from the winner. It never waits."""
        model = self._model
        winners = [host.backend for host in model.hosts.get(model.best_profile, ())]
        is_at_hand = any(backend.state is State.READY for backend in winners)
        for backend in self._loaded.difference(winners):
            is_of_use = is_at_hand and not model.is_pinned_only(backend.name)
            if not is_of_use or backend.state is State.STARTING:
                self._pool.residency.dismiss(backend)

    def _host(self, profile: str) -> Host:
        return max(self._model.hosts[profile], key=lambda host: host.backend.state is State.READY)

    def _model_in_the_way(self, backend: Backend) -> str | None:
        placement = self._pool.placement
        owners = (placement.models[victim] for victim in placement.victims(backend))
        others = (model.name for model in owners if model is not self._model)
        return None if self._may_unload_others else next(others, None)

    async def _why_it_failed(self, backend: Backend) -> str:
        cause = (backend.error or "").removesuffix(".")
        if not (backend.life.lacks_memory and backend.plan.parent):
            return f"{DOES_NOT_LOAD}: {cause}"
        advice = await asyncio.to_thread(advice_on_room, self._pool.workspace, self._model, backend)
        return f"{DOES_NOT_FIT}: {cause}{advice}"
