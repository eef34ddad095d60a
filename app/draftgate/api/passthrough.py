"""Routes that are passed to a backend as they are, neither routed by speed nor measured."""

import asyncio
import re
import time
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs

import httpx

from draftgate.api.body import asks_for_logprobs, dump_body, parse_body
from draftgate.api.client import Client, ClientGone
from draftgate.api.errors import Headers
from draftgate.api.gateway import Gateway
from draftgate.api.situate import find_model, name_at
from draftgate.api.wire import sse
from draftgate.errors import RequestError
from draftgate.pool.backend import Backend, State
from draftgate.pool.lease import Lease, Ticket
from draftgate.pool.pool import Pool
from draftgate.routing.types import Situation

# Only these reach a backend: its other routes read slot files or change its settings.
NEED_A_SLOT = frozenset(
    {
        *("/v1/embeddings", "/embeddings", "/embedding", "/completion", "/completions", "/infill"),
        *("/v1/rerank", "/v1/reranking", "/rerank", "/reranking"),
    }
)
NEED_NO_SLOT = frozenset(
    {"/v1/messages/count_tokens", "/tokenize", "/detokenize", "/apply-template"}
)
CONTROL = "/v1/chat/completions/control"
PAGE = re.compile(
    r"/(?:(?:[\w-]+/){0,6}[\w-]+(?:\.[\w-]+)*\.(?:html|js|css|json|svg|png|ico|woff2?|webmanifest))?",
    re.ASCII,
)
_FOR_PAGES = ("accept", "accept-encoding", "if-none-match")
_RETURNED = (
    *(b"content-type", b"content-encoding", b"cache-control", b"etag", b"retry-after"),
    *(b"cross-origin-embedder-policy", b"cross-origin-opener-policy"),
)


async def pass_on(gateway: Gateway, client: Client) -> None:
    pool, config = gateway.pool, gateway.pool.config
    body: dict[str, Any] | None = None
    name = parse_qs(client.query[1:]).get("model", [None])[0]
    if client.method == "POST":
        body = parse_body(await client.read_body(config.max_body_size, config.upload_timeout))
        name = body.get("model")
        dump_body(body)
    model, pin = find_model(pool, client, name)
    situation = Situation(0, 0, pin=pin, needs_baseline=asks_for_logprobs(body or {}))
    ticket = Ticket(model, situation, light=client.path not in NEED_A_SLOT)
    async with client.attended():
        while not client.ended:
            lease = await pool.scheduler.acquire(ticket)
            try:
                await _try(pool, client, lease, body)
            finally:
                pool.scheduler.release(lease)


async def _try(pool: Pool, client: Client, lease: Lease, body: dict[str, Any] | None) -> None:
    if body is not None:
        body = {**body, **lease.route.fields} if not lease.ticket.light else dict(body)
        if lease.backend.attached and "model" in body:
            body["model"] = name_at(lease.server, lease.backend.plan.config.model, body["model"])
    client.set_header(b"x-draftgate-profile", lease.profile.encode())
    relay = asyncio.create_task(_relay(client, lease, body))
    try:
        while not relay.done() and not lease.death:
            await asyncio.wait([relay], timeout=0.5)
            stalled = time.monotonic() - (client.writing_since or time.monotonic())
            if stalled > pool.config.stall_timeout:
                raise ClientGone
    finally:
        relay.cancel()
    with suppress(httpx.HTTPError):
        if relay.done():
            return relay.result()
    await pool.watchdog.examine(lease)
    if client.status is not None:
        error = {"code": 502, "type": "server_error", "message": "The backend failed midway."}
        return await client.write(200, [], b"\n\n" + sse.data_frame({"error": error}), last=True)
    pool.suspects.blame(lease, time.monotonic())


async def _relay(client: Client, lease: Lease, body: dict[str, Any] | None) -> None:
    response = await lease.server.upstream.open(
        client.method,
        client.path + client.query,
        b"" if body is None else dump_body(body),
        client.forwarded_headers(),
        stream=bool(body and body.get("stream")),
    )
    try:
        headers = _returned(response)
        if not response.headers.get("content-type", "").startswith("text/event-stream"):
            return await client.respond(response.status_code, headers, await _read_raw(response))
        headers.append((b"x-accel-buffering", b"no"))
        async for chunk in response.aiter_raw():
            lease.held_by_client = True
            await client.write(response.status_code, headers, chunk, last=False)
            lease.held_by_client, lease.progressed = False, time.monotonic()
        await client.write(response.status_code, headers, b"", last=True)
    finally:
        await response.aclose()


async def pass_page(gateway: Gateway, client: Client, *, has_key: bool) -> None:
    """llama-server's chat page. A caller without a key gets only what the backend gives anyone."""
    pool = gateway.pool
    ready = [b for b in pool.placement.backends if b.state is State.READY and b.server]
    backend = min(
        ready, key=lambda b: (not _is_llama(b), b.model is not pool.find(None)[0]), default=None
    )
    if backend is None and has_key:
        return await pass_on(gateway, client)
    if backend is None or backend.server is None:
        raise RequestError(503, "not_loaded", "No model is loaded. See /draftgate/.", retry_after=5)
    await _ask(client, backend, b"", anonymous=not has_key)


async def pass_control(gateway: Gateway, client: Client) -> None:
    """The chat page steers a running answer by its id, which only its own backend knows."""
    config = gateway.pool.config
    body = parse_body(await client.read_body(config.max_body_size, config.upload_timeout))
    for backend in gateway.pool.placement.backends:
        if body.get("id") and any(lease.reply_id == body["id"] for lease in backend.leases):
            return await _ask(client, backend, dump_body(body), anonymous=False)
    raise RequestError(404, "not_found", "No answer with this id is being written.")


async def _ask(client: Client, backend: Backend, body: bytes, *, anonymous: bool) -> None:
    try:
        if backend.server is None:
            raise httpx.ConnectError("stopped")
        async with asyncio.timeout(30):
            response = await backend.server.upstream.open(
                "GET" if client.method == "HEAD" else client.method,
                client.path + client.query,
                body,
                client.forwarded_headers(*_FOR_PAGES),
                anonymous=anonymous,
            )
            try:
                content = await _read_raw(response)
            finally:
                await response.aclose()
    except (httpx.HTTPError, TimeoutError):
        raise RequestError(502, "backend_failed", "The backend did not answer.") from None
    await client.respond(response.status_code, _returned(response), content)


def _is_llama(backend: Backend) -> bool:
    return backend.server is not None and backend.server.facts.is_llama


async def _read_raw(response: httpx.Response) -> bytes:
    return b"".join([chunk async for chunk in response.aiter_raw()])


def _returned(response: httpx.Response) -> Headers:
    return [header for header in response.headers.raw if header[0].lower() in _RETURNED]
