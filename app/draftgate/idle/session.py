"""One stretch of idle work on one model: visit candidates, then leave the winner ready."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from draftgate.engine.client.probe import warm_up
from draftgate.engine.client.upstream import UpstreamError
from draftgate.errors import DraftgateError
from draftgate.idle.fit import advice_on_room, foreseen_overflow
from draftgate.idle.quiet import is_gpu_busy
from draftgate.policy.types import Observation, Situation
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import State
from draftgate.pool.models.model import Host, ServedModel
from draftgate.pool.models.searcher import Searcher
from draftgate.pool.pool import Pool
from draftgate.search import Candidate, Replay, Visit

log = logging.getLogger(__name__)

POLL = 0.02
DEATHS_ALLOWED = 2  # of one candidate; a single one may have come from outside


@dataclass(slots=True)
class Errand:
    """A search that somebody waits for, as `tune` does."""

    model: ServedModel
    deadline: float
    say: Callable[[str], None]
    answer_tokens: int | None = None
    fresh: bool = False
    replays: list[tuple[str, Situation, Observation]] = field(default_factory=list)
    done: asyncio.Event = field(default_factory=asyncio.Event)


class _Unusable(Exception):
    pass


class _Died(Exception):
    pass


class Session:
    def __init__(
        self, pool: Pool, model: ServedModel, searcher: Searcher, errand: Errand | None
    ) -> None:
        self.model = model
        self._pool = pool
        self._searcher = searcher
        self._search = searcher.search
        self._errand = errand
        self._loaded: set[Backend] = set()
        self._deaths: Counter[Candidate] = Counter()
        self._has_disturbed = False  # a request would now meet a load or a lost cache

    async def run(self) -> None:
        self._pool.placement.holds_back = True
        self.model.note_start()  # a load from here on is the search's cost
        while not self._is_out_of_time() and (visit := self._search.next_visit()):
            if await self._must_keep_off():
                self._say("the GPU is busy, so the search waits")
                break
            await self._attempt(visit)
        if self._has_disturbed:
            await self._settle()
        self._has_disturbed = False

    def end(self) -> None:
        """Never waits, so that a request which has just arrived is routed on what follows."""
        model, pool = self.model, self._pool
        self._searcher.measuring = None
        model.favour_the_winner()
        pool.residency.wish_for(None)
        pool.placement.holds_back = False
        if not self._has_disturbed:
            return
        self._search.interrupted()
        winners = [host.backend for host in model.hosts.get(self._name(self._search.winner), ())]
        is_at_hand = any(backend.state is State.READY for backend in winners)
        for backend in self._loaded.difference(winners):
            if (
                backend.name in model.pinned_only
                or not is_at_hand
                or backend.state is State.STARTING
            ):
                pool.residency.dismiss(backend)

    async def _attempt(self, visit: Visit) -> None:
        candidate = self._searcher.measuring = visit.candidate
        try:
            await self._visit(visit)
        except _Died as death:
            self._deaths[candidate] += 1
            if self._deaths[candidate] >= DEATHS_ALLOWED:
                self._drop(candidate, f"it keeps failing: {death}")
        except (_Unusable, DraftgateError) as fault:
            self._drop(candidate, str(fault).removesuffix("."))
            if self._has_run(self._name(candidate)):
                self._searcher.owe_a_chance(time.monotonic())
        self._searcher.measuring = None
        self.model.favour_the_winner()
        self.model.unsaved = True

    async def _visit(self, visit: Visit) -> None:
        model, name = self.model, self._name(visit.candidate)
        await self._pool.profiles.list_derived(model)
        if model.allocation is None and model.plans[name].parent:
            await self._bring_up(self._searcher.catalogue.parent.name)
        if overflow := foreseen_overflow(self._pool.workspace, model, name):
            raise _Unusable(overflow)
        self._say(f"measuring {name} on {len(visit.replays)} requests")
        host = await self._bring_up(name, fresh=visit.new_process)
        if model.plans[name].parent and host.backend.drafting.probe_fault:
            raise _Unusable("it loads, and does not draft")
        if await self._must_keep_off():
            return
        for replay in visit.replays:
            seen = await self._replay(name, host, replay)
            if not self._search.report(visit, replay, seen) or self._is_out_of_time():
                break

    async def _replay(self, name: str, host: Host, replay: Replay) -> Observation | None:
        backend, kept = host.backend, self._searcher.kept(replay.request)
        if kept is None:
            return None
        self._has_disturbed = True
        await self._pool.warmer.before_replays(self.model, backend)
        if backend.state is not State.READY or backend.server is None:
            raise _Died(backend.error or "it has stopped")
        seconds = replay.limit_seconds or self._pool.workspace.config.prefill_timeout
        try:
            seen = await kept.request.send(
                backend.server, host.fields, replay.max_tokens, cold=replay.cold, seconds=seconds
            )
        except UpstreamError as error:
            await asyncio.sleep(10 * POLL)  # its exit says more
            self._pool.residency.dismiss(backend)
            raise _Died(backend.error or str(error)) from None
        backend.note_progress(time.monotonic())
        if seen and not seen.generated:
            self._pool.residency.dismiss(backend)  # or it would read on beside what comes next
        if seen and seen.generated:
            situation = replace(kept.situation, context=seen.prompt_tokens + seen.cached_tokens)
            self.model.router.seed(name, situation, seen)
            if self._errand:
                self._errand.replays.append((name, situation, seen))
        return seen

    async def _bring_up(self, name: str, *, fresh: bool = False) -> Host:
        """Raises _Unusable and _Died."""
        residency = self._pool.residency
        host = self._host(name)
        deaths, is_new = host.backend.life.restarts, False
        if fresh and host.backend.holds_memory:
            self._has_disturbed = True
            residency.dismiss(host.backend)
        while (host := self._host(name)).backend.state is not State.READY:
            backend, is_new = host.backend, True
            if backend.state is State.FAILED:
                raise _Unusable(await self._why_it_failed(backend))
            if backend.life.restarts > deaths + DEATHS_ALLOWED:
                raise _Died(backend.error)
            if rival := self._model_in_the_way(backend):
                raise _Unusable(f"it does not fit beside the model {rival}")
            self._has_disturbed = True
            self._loaded.add(backend)
            residency.wish_for(backend)
            await asyncio.sleep(POLL)
        residency.wish_for(host.backend)
        if is_new and host.backend.server:
            await warm_up(host.backend.server)
        return host

    def _host(self, name: str) -> Host:
        return max(self.model.hosts[name], key=lambda host: host.backend.state is State.READY)

    def _model_in_the_way(self, backend: Backend) -> str | None:
        placement = self._pool.placement
        owners = (placement.models[victim] for victim in placement.victims(backend))
        return None if self._errand else next((m.name for m in owners if m is not self.model), None)

    async def _why_it_failed(self, backend: Backend) -> str:
        cause = (backend.error or "").removesuffix(".")
        if not (backend.life.lacks_memory and backend.plan.parent):
            return f"it does not load: {cause}"
        advice = await asyncio.to_thread(advice_on_room, self._pool.workspace, self.model, backend)
        return f"it does not fit: {cause}{advice}"

    async def _settle(self) -> None:
        self._search.next_visit()  # it may change the winner
        await self._pool.profiles.list_derived(self.model)
        name = self._name(self._search.winner)
        try:
            host = await self._bring_up(name)
            await self._pool.warmer.warm(self.model, host.backend, host.fields)
            self._say(self._verdict(name))
        except (_Unusable, _Died, UpstreamError) as fault:
            log.warning("%s: %s is not left ready: %s.", self.model.name, name, fault)

    def _verdict(self, winner: str) -> str:
        found = (
            f.over_typed for f in self._search.findings() if f.candidate == self._search.winner
        )
        ratio = next(found, None)
        if self._search.winner == self._search.typed or ratio is None:
            return f"{winner} stays"
        return f"{winner} serves from now on, at {ratio:.2f}× the speed of the command"

    def _drop(self, candidate: Candidate, reason: str) -> None:
        self._search.reject(candidate, reason)
        self._say(f"{self._name(candidate)} is dropped, as {reason}")
        if reason.startswith("it does not fit"):
            self._searcher.advice[candidate] = f"{self._name(candidate)} is dropped, as {reason}."

    def _has_run(self, name: str) -> bool:
        backend = self.model.backends.get(name)
        return bool(backend and not backend.drafting.probe_fault and self.model.router.knows(name))

    async def _must_keep_off(self) -> bool:
        gpus = self._pool.workspace.devices.visible(self._searcher.catalogue.launch.env)
        return self._errand is None and await is_gpu_busy(gpus)

    def _is_out_of_time(self) -> bool:
        return time.monotonic() > (self._errand.deadline if self._errand else math.inf)

    def _name(self, candidate: Candidate) -> str:
        return self._searcher.catalogue.name_of(candidate)

    def _say(self, line: str) -> None:
        log.info("%s: search: %s.", self.model.name, line)
        if self._errand:
            self._errand.say(f"{self.model.name}: {line}")
