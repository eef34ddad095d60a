"""When lost caches are brought back: once a model is loaded anyway, and nobody waits."""

import asyncio
import logging
import math

from draftgate import clock
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import State
from draftgate.pool.backends.placement import Placement
from draftgate.pool.cache.open_conversations import OpenConversation
from draftgate.pool.cache.warmer import POLL, Warmer
from draftgate.pool.models.model import ServedModel
from draftgate.pool.queue.scheduler import Scheduler

log = logging.getLogger(__name__)

TICK = 0.2
# Seconds without a request. One that interrupts waits for a batch, so each makes the wait longer.
SHORTEST_QUIET, LONGEST_QUIET, BACK_OFF = 1.0, 120.0, 4


class QuietWarming:
    def __init__(self, warmer: Warmer, placement: Placement, scheduler: Scheduler) -> None:
        self._warmer = warmer
        self._placement = placement
        self._scheduler = scheduler
        self._quiet = SHORTEST_QUIET

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            for model in dict.fromkeys(self._placement.models.values()):
                lost = self._warmer.lost(model, clock.now())
                if lost and self._is_free(model):
                    await self._warm(model, *next(iter(lost.items())))

    async def _warm(
        self, model: ServedModel, backend: Backend, wanted: list[OpenConversation]
    ) -> None:
        requests = self._scheduler.last_number
        task = asyncio.create_task(self._warmer.bring_back(model, backend, {}, wanted))
        try:
            while not task.done() and self._is_free(model) and _stays(backend):
                await asyncio.wait([task], timeout=POLL)
        finally:
            task.cancel()
            await asyncio.wait([task])
        if task.cancelled():
            if self._scheduler.last_number > requests:
                self._quiet = min(LONGEST_QUIET, self._quiet * BACK_OFF)
        elif error := task.exception():  # serving goes on, and its text may quote a request
            log.error("A fault in draftgate ends warming, please report it: %s", type(error))
            self._quiet = math.inf
        else:
            self._quiet = SHORTEST_QUIET

    def _is_free(self, model: ServedModel) -> bool:
        now, placement = clock.now(), self._placement
        is_quiet = self._scheduler.seconds_without_requests(now) >= self._quiet
        # A backend that is about to be ready may be the one that the caches belong on.
        is_changing = any(
            backend.state in (State.STARTING, State.STOPPING)
            or (owner is model and backend.is_troubled(now))
            for backend, owner in placement.models.items()
            if not backend.attached
        )
        return is_quiet and model.wanted and not (is_changing or placement.holds_back)


def _stays(backend: Backend) -> bool:
    return not backend.retired and backend.cutoff is None
