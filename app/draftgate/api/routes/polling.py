"""The routes that dashboards poll. They take no lease, so they keep no model loaded or awake."""

from contextlib import suppress

import orjson

from draftgate.api.client import Client
from draftgate.api.errors import JSON, no_route
from draftgate.api.gateway import Gateway, find_model
from draftgate.api.routes.passthrough import pass_on
from draftgate.engine.client import descriptions, routes
from draftgate.engine.client.upstream import UpstreamError
from draftgate.errors import RequestError
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import State
from draftgate.pool.models.model import ServedModel
from draftgate.pool.pool import Pool


async def props_or_slots(gateway: Gateway, client: Client) -> None:
    pool, config, name = gateway.pool, gateway.pool.config, client.parameter("model")
    content: object
    if config.router and client.path == routes.PROPS and not name:
        known = next((m.facts.props for m in pool.models.values() if m.facts.props), {})
        content = descriptions.router_props(known, config.models_max, autoload=config.autoload)
    else:
        model, pin = find_model(pool, client, name, loads=config.router)
        backend = _describing(model, pin)
        if client.path == routes.SLOTS:
            content = await _slots(pool, client, model, backend)
        elif (content := await _props(model, backend)) is None:
            return await pass_on(gateway, client)  # only a load can tell
    await client.respond(200, [JSON], orjson.dumps(content))


def _describing(model: ServedModel, pin: str | None) -> Backend | None:
    """The backend that stands for the model: the pinned one, or else the one most in use."""
    ready = (b for b in model.backends.values() if b.state is State.READY and b.responsive)
    return max(ready, key=lambda b: (pin in b.profiles, b.running, b.last_used), default=None)


async def _props(model: ServedModel, backend: Backend | None) -> object:
    if backend and backend.server:
        with suppress(UpstreamError):
            return await backend.server.upstream.get(routes.PROPS)
    props = model.facts.props
    return (props if model.wanted else descriptions.asleep(props)) if props else None


async def _slots(pool: Pool, client: Client, model: ServedModel, backend: Backend | None) -> object:
    plan, server = model.plans[model.command], backend.server if backend else None
    if plan.launch and plan.launch.args.switch("--slots") is False:
        raise _turned_off()
    if server and not server.dialect.has_native_routes:
        raise no_route(client.method, client.path)
    if client.parameter("fail_on_no_slot") and backend and not backend.has_free_slot:
        raise RequestError(503, "no_slot", "No slot is available.", retry_after=1)
    # The question would wake a server that sleeps, or put off its sleep.
    if backend and server and (backend.running or not _may_sleep(backend)):
        try:
            reply = await server.upstream.get(routes.SLOTS, pool.config.prefill_timeout)
            return descriptions.public_slots(reply, in_use=backend.attached or backend.running > 0)
        except UpstreamError as error:
            if error.status == 501:
                raise _turned_off() from None
    facts = server.facts if server else model.facts
    return descriptions.empty_slots(facts, drafts=not plan.baseline) if facts.props else []


def _may_sleep(backend: Backend) -> bool:
    """An attached server's flags are not known, only that it can sleep."""
    server = backend.server
    return bool(server and (server.facts.can_sleep if backend.attached else server.sleeps_after))


def _turned_off() -> RequestError:
    return RequestError(501, "not_supported", "The command turns this route off, with --no-slots.")
