"""The ASGI application: guard each request, then hand it to its route."""

import logging
import traceback
from collections.abc import Awaitable, Callable
from functools import partial

from draftgate.api import exchange
from draftgate.api.client import Client, ClientGone, Receive, Scope, Send
from draftgate.api.errors import no_route, shutting_down
from draftgate.api.gateway import Gateway
from draftgate.api.guard import Guard
from draftgate.api.routes import control, listing, passthrough, polling, status
from draftgate.api.wire.chat import Chat
from draftgate.api.wire.completions import Completions
from draftgate.api.wire.messages import Messages
from draftgate.api.wire.responses import Responses
from draftgate.engine.client import routes
from draftgate.errors import RequestError
from draftgate.telemetry.metrics import UNKNOWN

log = logging.getLogger(__name__)

Handler = Callable[[Gateway, Client], Awaitable[None]]

_CODECS = {
    **{codec.path: codec for codec in (Chat(), Completions(), Messages(), Responses())},
    "/chat/completions": Chat(),
    "/responses": Responses(),
}
_POST: dict[str, Handler] = {
    **{path: partial(exchange.serve, codec) for path, codec in _CODECS.items()},
    **dict.fromkeys(routes.NEED_A_SLOT | routes.NEED_NO_SLOT, passthrough.pass_on),
    routes.CONTROL: passthrough.pass_control,
    **control.ROUTES,
}
_GET_FROM_A_BACKEND: dict[str, Handler] = {
    routes.PROPS: polling.props_or_slots,
    routes.SLOTS: polling.props_or_slots,
    routes.ADAPTERS: passthrough.pass_on,
}
_GET_OR_HEAD: dict[str, Handler] = {
    "/models": listing.all_models,
    "/v1/models": listing.all_models,
    "/models/sse": listing.status_changes,
    "/metrics": status.metrics,
    "/draftgate/status": status.status,
    "/draftgate/requests": status.recent_requests,
}
_NEED_A_BACKEND = {*_POST, *_GET_FROM_A_BACKEND} - control.ROUTES.keys()


class App:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._guard = Guard(gateway.pool.config)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._guard.config is not self._gateway.pool.config:  # it has been reloaded
            self._guard = Guard(self._gateway.pool.config)
        client = Client(scope, receive, send)
        client.reply_headers += self._guard.cors_headers(client.headers)
        self._gateway.clients.add(client)
        try:
            await self._serve(client)
        except RequestError as error:
            await client.refuse(error)
        except ClientGone:
            pass
        except Exception as error:
            # An exception's own text may quote the request.
            trace = "".join(traceback.format_tb(error.__traceback__))
            log.error("A fault in draftgate, please report it: %s\n%s", type(error).__name__, trace)
            if client.status is None:
                await client.refuse(RequestError(500, "internal_error", "A fault in draftgate."))
        finally:
            self._gateway.clients.discard(client)

    async def _serve(self, client: Client) -> None:
        """Only the last branch needs a key."""
        gateway, guard, path = self._gateway, self._guard, client.path
        reads = client.method in ("GET", "HEAD")
        if client.method == "OPTIONS" and "access-control-request-method" in client.headers:
            await client.respond(204, guard.preflight(client.headers), b"")
        elif reads and path in ("/health", "/v1/health"):
            await status.health(gateway, client)
        elif reads and (path in status.PAGE_FILES or path == "/draftgate"):
            guard.admit_to_page(client.headers)
            await status.page(client)
        elif reads and routes.PAGE.fullmatch(path):
            guard.admit_to_page(client.headers)
            await passthrough.pass_page(gateway, client, has_key=guard.has_key(client.headers))
        else:
            self._admit(client)
            handler = _handler_of(client)
            if gateway.draining and path in _NEED_A_BACKEND:
                raise shutting_down()
            await handler(gateway, client)

    def _admit(self, client: Client) -> None:
        try:
            self._guard.admit(client.headers)
        except RequestError:
            if client.path in _CODECS:
                self._gateway.metrics.request_ended(UNKNOWN, UNKNOWN, UNKNOWN, "refused", 0, None)
            raise
        if client.path in control.ROUTES:
            self._guard.admit_to_control(client.headers)


def _handler_of(client: Client) -> Handler:
    method, path = client.method, client.path
    if path in _POST:
        if method != "POST":
            client.set_header(b"allow", b"POST")
            raise RequestError(405, "method_not_allowed", f"{path} takes POST.")
        return _POST[path]
    if method == "GET" and path in _GET_FROM_A_BACKEND:
        return _GET_FROM_A_BACKEND[path]
    if method in ("GET", "HEAD") and path in _GET_OR_HEAD:
        return _GET_OR_HEAD[path]
    if method in ("GET", "HEAD") and path.startswith(listing.ONE_MODEL):
        return listing.one_model
    raise no_route(method, path)
