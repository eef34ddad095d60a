"""The ASGI application: guard each request, then hand it to its route."""

import logging
import traceback

from starlette.types import Message, Receive, Scope, Send

from draftgate.api import passthrough, polling
from draftgate.api.client import Client, ClientGone
from draftgate.api.errors import shutting_down
from draftgate.api.exchange import route
from draftgate.api.gateway import Gateway
from draftgate.api.guard import Guard
from draftgate.api.info import CONTROL_ROUTES, PAGE_FILES, create_info_app
from draftgate.api.wire.chat import Chat
from draftgate.api.wire.codec import Codec
from draftgate.api.wire.completions import Completions
from draftgate.api.wire.messages import Messages
from draftgate.api.wire.responses import Responses
from draftgate.engine.client import routes
from draftgate.errors import RequestError
from draftgate.telemetry.metrics import UNKNOWN

log = logging.getLogger(__name__)

_CODECS: dict[str, Codec] = {
    **{codec.path: codec for codec in (Chat(), Completions(), Messages(), Responses())},
    "/chat/completions": Chat(),
    "/responses": Responses(),
}
_POSTED = {*_CODECS, *routes.NEED_A_SLOT, *routes.NEED_NO_SLOT, routes.CONTROL}
_READ = {*polling.PATHS, routes.ADAPTERS}
_HEALTH = ("/health", "/v1/health")


class App:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._guard = Guard(gateway.pool.config)
        self._info = create_info_app(gateway)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._guard.config is not self._gateway.pool.config:
            self._guard = Guard(self._gateway.pool.config)
        client = Client(scope, receive, send)
        client.reply_headers += self._guard.cors_headers(client.headers)
        self._gateway.clients.add(client)
        try:
            if not await self._serve(client):
                await self._info(scope, receive, _adding_headers(send, client))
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

    async def _serve(self, client: Client) -> bool:
        """False for a request that is admitted, and is the info app's to answer."""
        gateway, guard, path = self._gateway, self._guard, client.path
        reads = client.method in ("GET", "HEAD")
        if client.method == "OPTIONS" and "access-control-request-method" in client.headers:
            await client.respond(204, guard.preflight(client.headers), b"")
        elif reads and path in _HEALTH:
            return False
        elif reads and (path in PAGE_FILES or path == "/draftgate"):
            guard.admit_to_page(client.headers)
            return False
        elif reads and routes.PAGE.fullmatch(path):
            guard.admit_to_page(client.headers)
            await passthrough.pass_page(gateway, client, has_key=guard.has_key(client.headers))
        else:
            return await self._serve_api(client)
        return True

    async def _serve_api(self, client: Client) -> bool:
        gateway, path = self._gateway, client.path
        try:
            self._guard.admit(client.headers)
        except RequestError:
            if path in _CODECS:
                gateway.metrics.request_ended(UNKNOWN, UNKNOWN, UNKNOWN, "refused", 0, None)
            raise
        if path in CONTROL_ROUTES:
            self._guard.admit_to_control(client.headers)
        if (path in _POSTED or path in CONTROL_ROUTES) and client.method != "POST":
            client.set_header(b"allow", b"POST")
            raise RequestError(405, "method_not_allowed", f"{path} takes POST.")
        if path not in _POSTED and not (path in _READ and client.method == "GET"):
            return False
        if gateway.draining:
            raise shutting_down()
        if path in _CODECS:
            await route(gateway, client, _CODECS[path])
        elif path in polling.PATHS:
            await polling.answer(gateway, client)
        elif path == routes.CONTROL:
            await passthrough.pass_control(gateway, client)
        else:
            await passthrough.pass_on(gateway, client)
        return True


def _adding_headers(send: Send, client: Client) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            client.status = message["status"]
            message["headers"] = [*message["headers"], *client.reply_headers]
        await send(message)

    return send_with_headers
