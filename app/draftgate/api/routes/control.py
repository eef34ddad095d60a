"""The routes that load models, unload them, and start a search."""

import asyncio
from typing import TypeVar

import orjson
from pydantic import BaseModel, TypeAdapter, ValidationError

from draftgate.api.client import Client
from draftgate.api.errors import shutting_down
from draftgate.api.gateway import Gateway, is_running
from draftgate.errors import RequestError
from draftgate.idle.on_demand import TuneRequest, tune_run_for
from draftgate.policy.types import Situation
from draftgate.pool.models.model import ServedModel
from draftgate.pool.pool import Pool
from draftgate.pool.queue.lease import Ticket

T = TypeVar("T")

SEARCH = "/draftgate/search"
LARGEST_BODY = 4096  # bytes


class _OneModel(BaseModel):
    model: str = ""


class _OneModelOrAll(BaseModel, extra="forbid"):  # or a misspelt key would unload every model
    model: str | None = None


async def start_loading(gateway: Gateway, client: Client) -> None:
    """Answers at once, as llama-server's router does. The model's status shows the rest."""
    pool = gateway.pool
    model = _named(pool, (await _read(pool, client, _OneModel)).model, 404)
    if gateway.draining:
        raise shutting_down()
    if model.wanted and is_running(pool, model):
        raise RequestError(400, "model_is_loaded", "The model is already running.")
    load = gateway.loads[model.name] = asyncio.create_task(_load(pool, model))
    # A later failure is logged by the loader, and shows in the status.
    load.add_done_callback(lambda done: done.cancelled() or done.exception())
    await asyncio.sleep(0)  # until it has queued, or been refused
    if load.done():
        load.result()
    await client.respond_json({"success": True})


async def _load(pool: Pool, model: ServedModel) -> None:
    ticket = Ticket(model, Situation(0, 0), light=True)
    pool.scheduler.release(await pool.scheduler.acquire(ticket))


async def start_unloading(gateway: Gateway, client: Client) -> None:
    pool = gateway.pool
    model = _named(pool, (await _read(pool, client, _OneModel)).model, 400)
    if not is_running(pool, model):
        raise RequestError(400, "model_not_loaded", "The model is not running.")
    if load := gateway.loads.pop(model.name, None):
        load.cancel()
    pool.unload(model)
    await client.respond_json({"success": True})


async def unload(gateway: Gateway, client: Client) -> None:
    """Answers once the memory is free."""
    pool = gateway.pool
    name = (await _read(pool, client, _OneModelOrAll)).model
    models = list(pool.models.values()) if name is None else [_named(pool, name, 404)]
    for model in models:
        pool.unload(model)

    def is_stopping(model: ServedModel) -> bool:
        holders = (pool.placement.models[backend] for backend in pool.placement.holders())
        return not model.wanted and (model.waiting > 0 or model in holders)

    while any(map(is_stopping, models)) and not gateway.draining:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    unloaded = [model.name for model in models if not model.wanted]
    in_use = [model.name for model in models if model.wanted]
    await client.respond_json({"unloaded": unloaded, "in_use": in_use})


async def search(gateway: Gateway, client: Client) -> None:
    """Answers with a line of JSON for each step, and then one for the outcome."""

    async def say(*, last: bool, **fields: object) -> None:
        line = orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE) if fields else b""
        await client.write(200, [(b"content-type", b"application/x-ndjson")], line, last=last)

    steps: list[str] = []
    tune = tune_run_for(gateway.pool, await _read(gateway.pool, client, TuneRequest), steps.append)
    await say(last=False)  # the headers
    searching = asyncio.create_task(gateway.idle.search_now(tune))
    try:
        async with client.watched():
            while steps or not searching.done():
                if gateway.draining:
                    raise shutting_down()
                if steps:
                    await say(progress=steps.pop(0), last=False)
                else:
                    await asyncio.wait([searching], timeout=0.2)
        searching.result()
        await gateway.pool.save()
        await say(outcome=tune.outcome(), last=True)
    except RequestError as error:
        await say(error={"message": str(error)}, last=True)
    finally:
        searching.cancel()


ROUTES = {
    "/models/load": start_loading,
    "/models/unload": start_unloading,
    "/draftgate/unload": unload,
    SEARCH: search,
}


async def _read(pool: Pool, client: Client, shape: type[T]) -> T:
    body = await client.read_body(pool.config, LARGEST_BODY)
    try:
        return TypeAdapter(shape).validate_json(body or b"{}")
    except ValidationError as error:
        fault = error.errors()[0]
        message = f"{fault['loc'][0] if fault['loc'] else 'The body'}: {fault['msg']}."
        raise RequestError(400, "invalid_request", message) from None


def _named(pool: Pool, name: str, status_if_unknown: int) -> ServedModel:
    if name not in pool.names:
        raise pool.unknown(name, status_if_unknown)
    return pool.names[name]
