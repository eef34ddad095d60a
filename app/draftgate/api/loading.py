"""The routes with which clients of llama-server's router load and unload models, and watch that."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request
from pydantic import BaseModel, TypeAdapter

from draftgate.api.control_body import read_control_body
from draftgate.api.errors import shutting_down
from draftgate.api.gateway import Gateway
from draftgate.api.listing import id_of, is_running, status_of
from draftgate.api.wire import sse
from draftgate.errors import RequestError
from draftgate.policy.types import Situation
from draftgate.pool.models.model import ServedModel
from draftgate.pool.queue.lease import Ticket

LOAD, UNLOAD, EVENTS = "/models/load", "/models/unload", "/models/sse"
POLL = 0.1  # seconds


class _Body(BaseModel):
    model: str = ""


_BODY = TypeAdapter(_Body)


class Loading:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._pool = gateway.pool
        self._loads: dict[str, asyncio.Task[None]] = {}

    async def load(self, request: Request) -> None:
        """Returns at once, as the router does. The model's status shows how the load goes."""
        model = await self._named(request, unknown=404)
        if self._gateway.draining:
            raise shutting_down()
        if model.wanted and is_running(self._pool, model):
            raise RequestError(400, "model_is_loaded", "The model is already running.")
        load = self._loads[model.name] = asyncio.create_task(self._wait_for(model))
        # A later failure is logged by the loader, and shows in the status.
        load.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.sleep(0)  # until it has queued, or been refused
        if load.done():
            load.result()

    async def unload(self, request: Request) -> None:
        model = await self._named(request, unknown=400)
        if not is_running(self._pool, model):
            raise RequestError(400, "model_not_loaded", "The model is not running.")
        if load := self._loads.pop(model.name, None):
            load.cancel()
        self._pool.unload(model)

    def events(self) -> AsyncIterator[bytes]:
        """Each change of a model's status from now on. The chat page waits for these."""

        async def changes(before: dict[str, dict[str, Any]]) -> AsyncIterator[bytes]:
            while not self._gateway.draining:
                await asyncio.sleep(POLL)
                statuses = self._statuses()
                for name, status in statuses.items():
                    if status != before.get(name):
                        data = {"status": status["value"], "exit_code": status.get("exit_code", 0)}
                        yield sse.data_frame(
                            {"model": name, "event": "status_change", "data": data}
                        )
                before = statuses

        return changes(self._statuses())

    def _statuses(self) -> dict[str, dict[str, Any]]:
        return {id_of(model): status_of(self._pool, model) for model in self._pool.models.values()}

    async def _wait_for(self, model: ServedModel) -> None:
        scheduler, ticket = self._pool.scheduler, Ticket(model, Situation(0, 0), light=True)
        scheduler.release(await scheduler.acquire(ticket))

    async def _named(self, request: Request, *, unknown: int) -> ServedModel:
        name = (await read_control_body(request, _BODY)).model
        if name not in self._pool.names:
            raise self._pool.unknown(name, unknown)
        return self._pool.names[name]
