"""How the gateway is doing: its health, its metrics, and the status page with its data."""

import asyncio
from importlib.resources import files
from pathlib import PurePath

from draftgate import __version__, clock
from draftgate.api.client import Client
from draftgate.api.gateway import Gateway
from draftgate.errors import RequestError
from draftgate.pool.report import count_gains, describe_pool, read_gauges
from draftgate.telemetry.requests import KEPT

_METRICS_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
_PAGE_TYPES = {
    ".html": b"text/html; charset=utf-8",
    ".css": b"text/css; charset=utf-8",
    ".js": b"text/javascript; charset=utf-8",
    ".svg": b"image/svg+xml",
}
_PAGE_HEADERS = (
    (b"content-security-policy", b"default-src 'self'; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-cache"),
)
PAGE_FILES = {
    f"/draftgate/{file.name.removesuffix('index.html')}": (file.read_bytes(), kind)
    for file in files("draftgate.telemetry").joinpath("page").iterdir()
    if (kind := _PAGE_TYPES.get(PurePath(file.name).suffix))
}


async def health(gateway: Gateway, client: Client) -> None:
    if gateway.pool.can_serve and not gateway.draining:
        return await client.respond_json({"status": "ok"})
    state = "No backend can serve" if gateway.pool.scheduler.is_open else "Loading model"
    message = "Shutting down" if gateway.draining else state
    raise RequestError(503, "unavailable", message, retry_after=5)


async def metrics(gateway: Gateway, client: Client) -> None:
    count_gains(gateway.pool, gateway.metrics)
    text = await asyncio.to_thread(gateway.metrics.render, await read_gauges(gateway.pool))
    await client.respond(200, [(b"content-type", _METRICS_TYPE)], text)


async def status(gateway: Gateway, client: Client) -> None:
    about = {"version": __version__, "uptime_seconds": round(clock.now() - gateway.started)}
    await client.respond_json(about | await describe_pool(gateway.pool))


async def recent_requests(gateway: Gateway, client: Client) -> None:
    limit = client.parameter("limit", str(KEPT))
    if not (limit.isascii() and limit.isdecimal() and len(limit) < 10):
        raise RequestError(400, "invalid_request", "`limit` must be a whole number.")
    await client.respond_json({"requests": gateway.requests.newest(int(limit))})


async def page(client: Client) -> None:
    if client.path not in PAGE_FILES:  # its relative links need the final slash
        return await client.respond(307, [(b"location", b"draftgate/")], b"")
    content, kind = PAGE_FILES[client.path]
    await client.respond(200, [(b"content-type", kind), *_PAGE_HEADERS], content)
