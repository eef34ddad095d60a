"""The routes that the gateway answers itself."""

import asyncio
from importlib.resources import files
from pathlib import PurePath

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse, StreamingResponse
from starlette.exceptions import HTTPException

from draftgate import __version__, clock
from draftgate.api import loading, searching, unloading
from draftgate.api.errors import JSON, error_reply, no_route
from draftgate.api.gateway import Gateway
from draftgate.api.listing import entry_of, list_models
from draftgate.errors import RequestError
from draftgate.pool.report import count_gains, describe_pool, read_gauges
from draftgate.telemetry.requests import KEPT

CONTROL_ROUTES = (searching.PATH, unloading.PATH, loading.LOAD, loading.UNLOAD)
_PAGE_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
PAGE_FILES = {
    f"/draftgate/{file.name.removesuffix('index.html')}": (file.read_bytes(), kind)
    for file in files("draftgate.telemetry").joinpath("page").iterdir()
    if (kind := _PAGE_TYPES.get(PurePath(file.name).suffix))
}


def create_info_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    pool, loads = gateway.pool, loading.Loading(gateway)

    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.api_route("/v1/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if pool.can_serve and not gateway.draining:
            return _json({"status": "ok"})
        state = "Loading model" if not pool.scheduler.is_open else "No backend can serve"
        message = "Shutting down" if gateway.draining else state
        raise RequestError(503, "unavailable", message, retry_after=5)

    @app.get("/v1/models")
    @app.get("/models")
    async def models() -> Response:
        return _json(list_models(pool))

    @app.post(loading.LOAD)
    async def load_model(request: Request) -> Response:
        await loads.load(request)
        return _json({"success": True})

    @app.post(loading.UNLOAD)
    async def unload_model(request: Request) -> Response:
        await loads.unload(request)
        return _json({"success": True})

    @app.get(loading.EVENTS)
    async def model_events() -> Response:
        headers = {"content-type": "text/event-stream", "x-accel-buffering": "no"}
        return StreamingResponse(loads.events(), headers=headers)

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        found, pin = pool.find(name)
        if pin is not None and pin not in found.plans:
            raise RequestError(404, "profile_not_found", f"{found.name} has no such profile.")
        return _json(entry_of(pool, name if pin or name in pool.names else found.name, found))

    @app.get("/metrics")
    async def metrics() -> Response:
        count_gains(pool, gateway.metrics)
        text = await asyncio.to_thread(gateway.metrics.render, await read_gauges(pool))
        return Response(text, headers={"content-type": gateway.metrics.CONTENT_TYPE})

    @app.get("/draftgate/status")
    async def status() -> Response:
        uptime = round(clock.now() - gateway.started)
        return _json(
            {"version": __version__, "uptime_seconds": uptime, **await describe_pool(pool)}
        )

    @app.get("/draftgate/requests")
    async def requests(limit: str = str(KEPT)) -> Response:
        if not (limit.isascii() and limit.isdecimal() and len(limit) < 10):
            raise RequestError(400, "invalid_request", "`limit` must be a whole number.")
        return _json({"requests": gateway.requests.newest(int(limit))})

    @app.post(searching.PATH)
    async def search(request: Request) -> Response:
        return await searching.search(gateway, request)

    @app.post(unloading.PATH)
    async def unload(request: Request) -> Response:
        return _json(await unloading.unload(gateway, request))

    @app.get("/draftgate")
    async def to_the_page() -> Response:
        return RedirectResponse("draftgate/")

    async def page(request: Request) -> Response:
        content, kind = PAGE_FILES[request.scope["path"]]
        return Response(content, media_type=kind, headers=_PAGE_HEADERS)

    for path in PAGE_FILES:
        app.add_route(path, page)
    app.add_exception_handler(RequestError, _refusal)
    app.add_exception_handler(HTTPException, _refusal)
    return app


async def _refusal(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if not isinstance(error, RequestError):
        error = no_route(request.method, path)
    status, headers, body = error_reply(error, path)
    return Response(body, status, {name.decode(): value.decode() for name, value in headers})


def _json(content: object) -> Response:
    body = orjson.dumps(content, default=dict)
    return Response(body, media_type=JSON[1].decode(), headers={"cache-control": "no-store"})
