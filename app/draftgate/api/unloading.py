"""`POST /draftgate/unload`: give the memory back, and answer once it is free."""

import asyncio

from fastapi import Request
from pydantic import BaseModel, TypeAdapter

from draftgate.api.control_body import read_control_body
from draftgate.api.gateway import Gateway
from draftgate.pool.models.model import ServedModel

PATH = "/draftgate/unload"
POLL = 0.05


class _Order(BaseModel, extra="forbid"):  # or a misspelt key would unload every model
    model: str | None = None


_ORDER = TypeAdapter(_Order)


async def unload(gateway: Gateway, request: Request) -> dict[str, list[str]]:
    pool, name = gateway.pool, (await read_control_body(request, _ORDER)).model
    if name is not None and name not in pool.names:
        raise pool.unknown(name, 404)
    models = list(pool.models.values()) if name is None else [pool.names[name]]
    for model in models:
        pool.unload(model)

    def is_stopping(model: ServedModel) -> bool:
        holders = (pool.placement.models[backend] for backend in pool.placement.holders())
        return not model.wanted and (model.waiting > 0 or model in holders)

    while any(map(is_stopping, models)) and not gateway.draining:  # noqa: ASYNC110
        await asyncio.sleep(POLL)
    return {
        "unloaded": [model.name for model in models if not model.wanted],
        "in_use": [model.name for model in models if model.wanted],
    }
