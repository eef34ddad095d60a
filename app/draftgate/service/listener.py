"""The listening socket, and the HTTP server on it."""

import errno
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import uvicorn

from draftgate.api.app import App
from draftgate.api.gateway import Gateway
from draftgate.config.schema import Address
from draftgate.errors import DraftgateError
from draftgate.service.protocol import KEEP_ALIVE, LimitedProtocol

BACKLOG = 2048


@contextmanager
def listening(address: Address) -> Iterator[list[socket.socket]]:
    """A socket for each of its hosts."""
    with ExitStack() as stack:
        sockets: list[socket.socket] = []
        for host in address.hosts:
            port = sockets[0].getsockname()[1] if sockets else address.port  # 0 chooses one
            # With others beside it, `::` leaves IPv4 to them.
            sockets.append(stack.enter_context(_bind(Address(host, port), len(address.hosts) == 1)))
        yield sockets


def _bind(address: Address, alone: bool) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        both = alone and address.host == "::" and socket.has_dualstack_ipv6()
        target = (address.host, address.port)
        return socket.create_server(target, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except OSError as error:
        advice = f"{error.strerror}. Choose another address."
        if error.errno == errno.EADDRINUSE:
            advice = (
                "another program has that port. Stop it, or choose another address with "
                "--listen (--port in a llama-server command)."
            )
        raise DraftgateError(f"cannot listen on {address}: {advice}") from None


def url_of(listener: socket.socket) -> str:
    """An address that a client on this machine can connect to."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def allow_many_connections() -> None:
    """Each stream takes two descriptors, and the usual soft limit is 1024, or 256 on macOS."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


class HttpServer(uvicorn.Server):
    def __init__(self, gateway: Gateway) -> None:
        class Protocol(LimitedProtocol):
            pool = gateway.pool

        super().__init__(
            uvicorn.Config(
                App(gateway),
                http=Protocol,
                ws="none",
                interface="asgi3",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                headers=[("server", "llama.cpp")],  # some clients find their server by it
                backlog=BACKLOG,
                timeout_keep_alive=KEEP_ALIVE,
                timeout_graceful_shutdown=2,
            )
        )

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the gateway drains by itself
