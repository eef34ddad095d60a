"""When idle work begins, and that it ends as soon as anything else needs the machine."""

import asyncio
import logging
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from draftgate.errors import DraftgateError, RequestError
from draftgate.idle.quiet import turn_to_measure
from draftgate.idle.session import Errand, Session
from draftgate.policy.types import Situation
from draftgate.pool.backends.life import State
from draftgate.pool.models.model import ServedModel
from draftgate.pool.models.searcher import Kept, Replayable, Searcher
from draftgate.pool.pool import Pool
from draftgate.prompts.filler import Filler
from draftgate.prompts.stand_ins import stand_ins
from draftgate.search.visits import VISIT_SECONDS, visit_size

log = logging.getLogger(__name__)

TICK = 0.2
AN_ERRANDS_PAUSE = 1.0  # seconds without a request
# What a visit may take, by the speed of `off`. A CPU's owner notices idle work sooner.
VISIT_SECONDS_ON_A_CPU = 20
READING_SECONDS, SHALLOWEST, DEEPEST = 3.0, 256, 8192  # of a stand-in

AsRequest = Callable[[dict[str, Any]], Replayable]


class IdleWork:
    def __init__(self, pool: Pool, as_request: AsRequest) -> None:
        self._pool = pool
        self._scheduler = pool.scheduler
        self._as_request = as_request
        self._errand: Errand | None = None
        self._running: tuple[Session, asyncio.Task[None]] | None = None
        self._worked = 0.0  # when a session last ended
        pool.scheduler.stop_idle_work = self.interrupt

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            for model in list(self._pool.models.values()):
                try:
                    if model.searcher and await self._is_due(model, model.searcher):
                        await self._work(model, model.searcher)
                except Exception as error:  # serving goes on without it
                    self._give_up(model, error)

    def interrupt(self) -> None:
        if self._running:
            (session, task), self._running = self._running, None
            task.cancel()
            session.end()

    async def search_now(self, errand: Errand) -> None:
        """Returns once the search has ended or its time is up. Requests still come first."""
        model, searcher = errand.model, errand.model.searcher
        if self._errand or searcher is None:
            raise RequestError(409, "search_running", "Another tune is running. Wait for it.")
        self._errand = errand
        try:
            self.interrupt()
            searcher.answer_tokens, searcher.has_stand_ins = errand.answer_tokens, False
            if errand.fresh or not searcher.was_cut_short:
                searcher.start_again()
            searcher.was_cut_short = True
            while not errand.done.is_set() and self._pool.models.get(model.name) is model:
                model.note_use(time.monotonic())
                if time.monotonic() > errand.deadline and not self._running:
                    break
                with suppress(TimeoutError):
                    await asyncio.wait_for(errand.done.wait(), TICK)
        finally:
            self._errand = None
            self.interrupt()

    async def _is_due(self, model: ServedModel, searcher: Searcher) -> bool:
        errand, idle_after = self._errand, self._pool.workspace.config.idle_after_of(model.name)
        if errand:
            is_asked = errand.model is model and not errand.done.is_set()
            if not is_asked or self._idle_seconds() < AN_ERRANDS_PAUSE * bool(
                self._scheduler.last_number
            ):
                return False
            await self._prepare(model, searcher)
            return self._is_at_rest()
        if idle_after is None or searcher.catalogue.launch.logs_prompts:
            return False
        if self._idle_seconds() < idle_after or not _is_awake(model):
            return False
        if self._pool.warmer.why_not_drop(model):
            return False
        searcher.note_time(time.monotonic())
        await self._prepare(model, searcher)
        if model.searcher is not searcher or searcher.search.next_visit() is None:
            return False
        wait = searcher.search.idle_wait(idle_after, self._cost_of_a_return(model, searcher))
        has_rested = time.monotonic() - self._worked >= idle_after
        return self._idle_seconds() >= wait and has_rested and self._is_at_rest()

    def _idle_seconds(self) -> float:
        return self._scheduler.idle_seconds(time.monotonic())

    def _is_at_rest(self) -> bool:
        changing = (State.STARTING, State.STOPPING)
        loads = any(b.state in changing and not b.attached for b in self._pool.placement.backends)
        return self._idle_seconds() > 0 and not loads

    def _cost_of_a_return(self, model: ServedModel, searcher: Searcher) -> float:
        """Seconds that a request would lose, if it came at the worst moment."""
        placement, name = self._pool.placement, searcher.catalogue.name_of
        ready = [b for b in model.backends.values() if b.state is State.READY and b.server]
        coming = (model.hosts.get(name(c)) for c in searcher.search.upcoming())
        stops = any(not hosts or placement.victims(hosts[0].backend) for hosts in coming)
        load = max((b.server.load_seconds for b in ready if b.server), default=0.0)
        return load * stops + self._pool.warmer.seconds_at_risk(model)

    async def _prepare(self, model: ServedModel, searcher: Searcher) -> None:
        if not searcher.has_stand_ins:
            requests, answer, depth = self._sizes(model, searcher)
            prompts = await asyncio.to_thread(self._write_stand_ins, depth, answer)
            searcher.search.resize(requests, answer)
            searcher.take_stand_ins(prompts, answer)

    def _sizes(self, model: ServedModel, searcher: Searcher) -> tuple[int, int, int]:
        """Requests in a visit, the tokens of an answer, and those of a stand-in."""
        seconds = VISIT_SECONDS if self._pool.workspace.devices.gpus else VISIT_SECONDS_ON_A_CPU
        off_speed = model.router.baseline_speed(Situation(0, SHALLOWEST)) or 0
        requests, usual = visit_size(off_speed, seconds)
        context = model.context or 2 * DEEPEST
        answer = min(searcher.answer_tokens or usual, context // 4)
        reading = model.router.reading_seconds(searcher.catalogue.parent.name, DEEPEST)
        readable = int(DEEPEST * READING_SECONDS / max(reading, READING_SECONDS))
        return requests, answer, min(max(readable, SHALLOWEST), context // 2)

    def _write_stand_ins(self, depth: int, answer: int) -> list[tuple[Kept, int]]:
        try:
            written = stand_ins(Filler.load(), depth, answer)
        except DraftgateError:  # the search then waits for traffic
            return []
        return [(Kept(self._as_request(s.body), s.situation), s.new_tokens) for s in written]

    async def _work(self, model: ServedModel, searcher: Searcher) -> None:
        errand = self._errand
        with turn_to_measure() as is_ours:
            if not (is_ours or errand):
                return
            if not errand:
                model.sleep_no_later()
            session = Session(self._pool, model, searcher, errand)
            task = asyncio.create_task(session.run())
            self._running = session, task
            try:
                while self._running and model.wanted and not task.done():
                    await asyncio.wait([task], timeout=TICK)
            finally:
                self.interrupt()
                await asyncio.wait([task])
                self._worked = time.monotonic()
        if task.cancelled():
            log.info("%s: search: paused, as the machine is needed.", model.name)
            return
        task.result()
        if errand:
            searcher.was_cut_short = searcher.search.next_visit() is not None
            errand.done.set()

    def _give_up(self, model: ServedModel, error: Exception) -> None:
        # An exception's own text may quote a request.
        trace = "".join(traceback.format_tb(error.__traceback__))
        name = type(error).__name__
        log.error("%s: a fault in the search, please report it: %s\n%s", model.name, name, trace)
        model.searcher = None
        if self._errand:
            self._errand.done.set()


def _is_awake(model: ServedModel) -> bool:
    now = time.monotonic()
    launched = (backend for backend in model.backends.values() if not backend.attached)
    return model.wanted and any(b.state is State.READY and not b.is_asleep(now) for b in launched)
