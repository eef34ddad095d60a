"""Routes that are passed to a backend as they are, neither routed by speed nor measured."""

import asyncio
import re
from typing import Any

from draftgate import clock
from draftgate.api.attempt import attached_name
from draftgate.api.call import asks_for_logprobs, dump_body, parse_body
from draftgate.api.client import Client, ClientGone
from draftgate.api.errors import no_route, overloaded, stream_error
from draftgate.api.gateway import Gateway, find_model
from draftgate.api.routes.native_prompt import NativePrompt, native_prompt
from draftgate.api.wire import sse
from draftgate.api.wire.chat import Chat
from draftgate.api.wire.messages import Messages
from draftgate.api.wire.quirks import mend_quirks
from draftgate.api.wire.responses import Responses
from draftgate.api.wire.system_messages import may_be_refused, mended
from draftgate.engine.client import routes
from draftgate.engine.client.system_roles import refused_by
from draftgate.engine.client.upstream import Disconnected, NoSocket, UpstreamError
from draftgate.errors import RequestError
from draftgate.policy.types import Situation
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import State
from draftgate.pool.models.model import ServedModel
from draftgate.pool.pool import Pool
from draftgate.pool.queue.lease import Lease, Ticket

Body = dict[str, Any] | bytes  # JSON, or a form

_APIS = {codec.name: codec for codec in (Chat(), Messages(), Responses())}
_CODECS = {path: _APIS[api] for path, api in routes.TAKE_A_PROMPT.items()}
_MODEL_IN_A_FORM = re.compile(
    rb'; name="model"\r\n(?:[^\r]{1,200}\r\n){0,4}\r\n([^\r]{1,1024})\r\n--'
)
_FOR_PAGES = ("accept", "accept-encoding", "if-none-match")
_RETURNED = (
    *(b"content-type", b"content-encoding", b"cache-control", b"etag", b"retry-after"),
    *(b"cross-origin-embedder-policy", b"cross-origin-opener-policy"),
)


async def pass_on(gateway: Gateway, client: Client) -> None:
    pool = gateway.pool
    body, name = await _read(client, pool)
    model, pin = find_model(pool, client, name)
    logprobs = isinstance(body, dict) and asks_for_logprobs(body)
    situation = Situation(0, 0, pin=pin, needs_baseline=logprobs)
    native, light = native_prompt(model, client, body), client.path not in routes.NEED_A_SLOT
    ticket = Ticket(model, situation, passed_on=native.match if native else None, light=light)
    try:
        async with client.watched():
            while not client.ended:
                lease = await pool.scheduler.acquire(ticket)
                try:
                    await _try(pool, client, lease, body, native)
                finally:
                    if native:
                        native.record_cache(pool, lease)
                    pool.scheduler.release(lease)
    except RequestError as error:
        if client.status is None:
            raise
        frame = sse.data_frame({"error": stream_error(error)})
        await client.write(200, [], b"\n\n" + frame, last=True)  # the last frame may be half sent


async def _read(client: Client, pool: Pool) -> tuple[Body, str | None]:
    """The body, and the name of the model that it asks for."""
    if client.method != "POST":
        return b"", client.parameter("model")
    raw = await client.read_body(pool.config)
    if client.path in routes.TAKE_A_FORM:
        found = _MODEL_IN_A_FORM.search(raw)
        return raw, found[1].decode(errors="replace") if found else client.parameter("model")
    body = parse_body(raw)
    dump_body(body)  # refuses deep nesting before the request queues
    if codec := _CODECS.get(client.path):
        mend_quirks(codec, body)
        codec.read_prompt(body)  # refuses a malformed one, to which the backend would answer 500
    return body, body.get("model")


async def _try(
    pool: Pool, client: Client, lease: Lease, body: Body, native: NativePrompt | None
) -> None:
    """If this returns with the reply unfinished, the request queues again."""
    if isinstance(body, dict):
        body = {**body, **lease.route.fields} if not lease.ticket.light else dict(body)
        if lease.backend.attached and "model" in body:
            body["model"] = attached_name(lease, body["model"])
        codec = _CODECS.get(client.path)
        if codec and may_be_refused(codec, body):
            body = mended(codec, body, await refused_by(lease.server))
    client.set_header(b"x-draftgate-profile", lease.profile.encode())
    relay = asyncio.create_task(_relay(client, lease, body, native))
    try:
        while not relay.done() and not lease.death:
            await asyncio.wait([relay], timeout=0.5)
            stalled = clock.now() - (client.writing_since or clock.now())
            if stalled > pool.config.stall_timeout:
                raise ClientGone
    finally:
        relay.cancel()
    try:
        if relay.done():
            return relay.result()
    except NoSocket as error:
        raise overloaded(error) from None
    except Disconnected:
        pass
    await pool.watchdog.examine(lease)
    if client.status is not None:
        raise RequestError(502, "backend_failed", "The backend failed midway. Ask again.")
    pool.suspects.blame(lease, "its connection broke", clock.now())


async def _relay(client: Client, lease: Lease, body: Body, native: NativePrompt | None) -> None:
    if isinstance(body, dict):
        content, sent = dump_body(body), client.forwarded_headers()
    else:  # a form's boundary is in its type
        content, sent = body, client.forwarded_headers("content-type")
    async with lease.server.upstream.open(
        client.method, client.path + client.query, content, sent
    ) as reply:
        headers = reply.headers(*_RETURNED)
        if not reply.is_stream:
            whole = await reply.read()
            if native:
                native.keep_tail(whole)
            return await client.respond(reply.status, headers, whole)
        headers.append((b"x-accel-buffering", b"no"))
        async for chunk in reply.chunks():
            if native:
                native.keep_tail(chunk)
            with lease.writing_to_client():
                await client.write(reply.status, headers, chunk, last=False)
            lease.excuse_silence(clock.now())
        await client.write(reply.status, headers, b"", last=True)


async def pass_page(gateway: Gateway, client: Client, *, has_key: bool) -> None:
    """llama-server's chat page. A caller without a key gets only what the backend gives anyone."""
    pool, is_home = gateway.pool, client.path == "/"
    model = pool.find(None)[0]
    if backend := _serving_pages(pool, model):
        return await _ask(client, backend, b"", anonymous=not has_key)
    if not is_home:
        raise no_route(client.method, client.path)
    # Only a visit loads the model: a browser asks for icons by itself, and clients probe by HEAD.
    may_load = has_key and client.method == "GET" and pool.config.autoload
    if may_load and any(p.launch for p in model.plans.values()):
        async with client.watched():
            lease = await pool.scheduler.acquire(Ticket(model, Situation(0, 0), light=True))
            try:
                return await _ask(client, lease.backend, b"", anonymous=False)
            finally:
                pool.scheduler.release(lease)
    await client.respond(307, [(b"location", b"draftgate/")], b"")


def _serving_pages(pool: Pool, preferred: ServedModel) -> Backend | None:
    """Other servers have no chat page, and their files are not ours to publish."""
    ready = (
        backend
        for backend in pool.placement.backends
        if backend.state is State.READY
        and backend.server
        and backend.server.dialect.has_native_routes
    )
    return min(ready, key=lambda backend: backend.plan.model != preferred.name, default=None)


async def pass_control(gateway: Gateway, client: Client) -> None:
    """The chat page steers a running answer by its id, which only its own backend knows."""
    body = parse_body(await client.read_body(gateway.pool.config))
    for lease in gateway.pool.scheduler.leases:
        if body.get("id") and lease.reply_id == body["id"]:
            return await _ask(client, lease.backend, dump_body(body), anonymous=False)
    raise RequestError(404, "not_found", "No answer with this id is being written.")


async def _ask(client: Client, backend: Backend, body: bytes, *, anonymous: bool) -> None:
    method = "GET" if client.method == "HEAD" else client.method
    target, headers = client.path + client.query, client.forwarded_headers(*_FOR_PAGES)
    try:
        if backend.server is None:
            raise Disconnected("it has stopped")
        asking = backend.server.upstream.open(method, target, body, headers, anonymous=anonymous)
        async with asyncio.timeout(30), asking as reply:
            content = await reply.read()
    except (UpstreamError, TimeoutError):
        raise RequestError(502, "backend_failed", "The backend did not answer.") from None
    await client.respond(reply.status, reply.headers(*_RETURNED), content)
