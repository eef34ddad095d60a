"""Begins idle work when it is due, and ends it as soon as anything else needs the machine."""

import asyncio
import logging
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from draftgate import clock
from draftgate.errors import RequestError
from draftgate.idle import schedule, stand_ins
from draftgate.idle.on_demand import TuneRun
from draftgate.idle.quiet import turn_to_measure
from draftgate.idle.session import Session
from draftgate.pool.backends.life import State
from draftgate.pool.models.model import ServedModel
from draftgate.pool.models.searcher import Searcher
from draftgate.pool.pool import Pool
from draftgate.search.jobs import Task

log = logging.getLogger(__name__)

# All in seconds.
TICK = 0.2
LONGEST_BETWEEN_PLANS = 5.0  # planning takes milliseconds, too many to spend at every tick
PAUSE_FOR_TUNE = 1.0  # without a request


class IdleWork:
    def __init__(self, pool: Pool, as_request: stand_ins.AsRequest) -> None:
        self._pool = pool
        self._scheduler = pool.scheduler
        self._as_request = as_request
        self._tune: TuneRun | None = None
        self._running: tuple[Session, asyncio.Task[None]] | None = None
        self._not_before: dict[str, float] = {}  # when each model is next planned for
        pool.scheduler.stop_idle_work = self.interrupt
        pool.next_attempt = partial(schedule.next_attempt, pool)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            for model in list(self._pool.models.values()):
                try:
                    if self._tune is None:
                        await self._work_if_due(model)
                    elif self._tune.model is model:
                        await self._work_for_tune(self._tune)
                except Exception as error:  # serving goes on without it
                    self._give_up(model, error)

    def interrupt(self) -> None:
        if self._running:
            (session, task), self._running = self._running, None
            task.cancel()
            session.end()

    async def search_now(self, tune: TuneRun) -> None:
        """Returns once the search has ended or its time is up. Requests still come first."""
        await self._pool.profiles.look_again(tune.model)  # a drafter may just have been fetched
        model, searcher = tune.model, tune.model.searcher
        if self._tune or searcher is None:
            raise RequestError(409, "search_running", "Another tune is running. Wait for it.")
        self._tune = tune
        try:
            self.interrupt()
            searcher.begin_tune(tune.request.tokens, fresh=tune.request.fresh)
            while not tune.done.is_set() and self._pool.models.get(model.name) is model:
                model.note_use(clock.now())
                if clock.now() > tune.deadline and not self._running:
                    break
                with suppress(TimeoutError):
                    await asyncio.wait_for(tune.done.wait(), TICK)
        finally:
            self._tune = None
            self.interrupt()
            searcher.obstacle = None  # that its time was up
            (model.searcher or searcher).planner.max_tokens = None

    async def _work_if_due(self, model: ServedModel) -> None:
        pool, now = self._pool, clock.now()
        idle_after = schedule.pause_needed(pool, model)
        if idle_after is None or self._idle_seconds() < idle_after:
            return
        if now < self._not_before.get(model.name, 0) or schedule.obstacle(pool, model):
            return
        self._not_before[model.name] = now + min(idle_after, LONGEST_BETWEEN_PLANS)
        if not (searcher := await self._prepared(model)):
            return
        searcher.note_time(now)
        at_risk = schedule.seconds_at_risk(pool, model)

        def due() -> Task | None:
            found = schedule.next_task(pool, model, idle_after, at_risk)
            return found[0] if found and found[1].seconds <= self._idle_seconds() else None

        if self._tune or not (due() and self._is_at_rest()):
            return
        with turn_to_measure() as is_ours:
            if is_ours:
                model.sleep_no_later()
                await self._work(Session(pool, model, searcher, None), model, due)
            else:
                searcher.obstacle = "another gateway of yours is measuring"
        self._not_before[model.name] = clock.now() + idle_after

    async def _work_for_tune(self, tune: TuneRun) -> None:
        model, pause = tune.model, PAUSE_FOR_TUNE * bool(self._scheduler.last_number)
        if tune.done.is_set() or self._idle_seconds() < pause:
            return
        if not ((searcher := await self._prepared(model)) and self._is_at_rest()):
            return

        def due() -> Task | None:
            """Audits come first, so that a short `tune` still gives a verdict."""
            tasks = searcher.planner.tasks(model.audit)
            return min(tasks, key=lambda task: task.batch is None, default=None)

        with turn_to_measure():
            if await self._work(Session(self._pool, model, searcher, tune), model, due):
                searcher.was_cut_short = due() is not None
                tune.done.set()

    async def _prepared(self, model: ServedModel) -> Searcher | None:
        if (searcher := model.searcher) and not searcher.has_stand_ins:
            sizes = stand_ins.sizes_for(model, searcher.planner.max_tokens)
            written = await asyncio.to_thread(stand_ins.write, self._as_request, *sizes)
            searcher.planner.offer_stand_ins(written)
            searcher.has_stand_ins = True
        return searcher if searcher is model.searcher else None

    def _idle_seconds(self) -> float:
        return self._scheduler.idle_seconds(clock.now())

    def _is_at_rest(self) -> bool:
        changing = (State.STARTING, State.STOPPING)
        loads = any(b.state in changing and not b.attached for b in self._pool.placement.backends)
        return self._idle_seconds() > 0 and not loads

    async def _work(
        self, session: Session, model: ServedModel, due: Callable[[], Task | None]
    ) -> bool:
        """False where it was interrupted."""
        task = asyncio.create_task(session.run(due))
        self._running = session, task
        try:
            while self._running and model.wanted and not task.done():
                await asyncio.wait([task], timeout=TICK)
        finally:
            self.interrupt()
            await asyncio.wait([task])
        if task.cancelled():
            log.info("%s: search: paused, as the machine is needed.", model.name)
            return False
        task.result()
        return True

    def _give_up(self, model: ServedModel, error: Exception) -> None:
        # An exception's own text may quote a request.
        trace = "".join(traceback.format_tb(error.__traceback__))
        name = type(error).__name__
        log.error("%s: a fault in the search, please report it: %s\n%s", model.name, name, trace)
        model.searcher = None
        if self._tune:
            self._tune.done.set()
