"""What every route shares: the gateway's parts, and which model a request means."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from draftgate import clock
from draftgate.api.client import Client
from draftgate.errors import RequestError
from draftgate.idle.worker import IdleWork
from draftgate.pool.backends.life import State
from draftgate.pool.models.model import ServedModel
from draftgate.pool.pool import Pool
from draftgate.telemetry.metrics import Metrics
from draftgate.telemetry.requests import RequestLog


@dataclass(slots=True)
class Gateway:
    pool: Pool
    idle: IdleWork
    metrics: Metrics
    requests: RequestLog
    clients: set[Client] = field(default_factory=set)  # whose requests are under way
    loads: dict[str, asyncio.Task[None]] = field(default_factory=dict)  # asked for, by model
    draining: bool = False
    started: float = field(default_factory=clock.now)


def find_model(
    pool: Pool, client: Client, name: str | None, *, loads: bool = True
) -> tuple[ServedModel, str | None]:
    """The model, and the profile that the request pins. `loads`: the request would load it."""
    if pool.config.router and not name:
        raise pool.unknown(name, 400)
    model, pin = pool.find(name)
    asked = client.parameter("autoload")
    may_load = asked in ("true", "1") if asked else pool.config.autoload
    if loads and not may_load and not is_running(pool, model):
        advice = f"Load {model.name} with POST /models/load."
        message = f"The model is not loaded, and autoload is off. {advice}"
        raise RequestError(400, "model_not_loaded", message)
    pin = client.headers.get("x-draftgate-profile", "").strip() or pin
    if pin is not None and pin not in model.plans:
        raise RequestError(
            404,
            "profile_not_found",
            f"{model.name} has no profile {pin[:100]!r}. It has {', '.join(model.plans)}.",
        )
    return model, pin


def status_of(pool: Pool, model: ServedModel) -> dict[str, Any]:
    """A change of profile is the gateway's own business, so the model stays loaded during one."""
    backends, now = model.backends.values(), clock.now()
    if up := [backend for backend in backends if backend.state in (State.READY, State.STOPPING)]:
        return {"value": "sleeping" if all(b.is_asleep(now) for b in up) else "loaded"}
    if model.waiting or not set(pool.placement.holders()).isdisjoint(backends):
        return {"value": "loading" if model.is_cold else "loaded"}
    if model.is_put_to_sleep:
        return {"value": "sleeping"}
    return {"value": "unloaded"} | ({} if model.can_serve else {"failed": True, "exit_code": 1})


def is_running(pool: Pool, model: ServedModel) -> bool:
    return bool(status_of(pool, model)["value"] != "unloaded")
