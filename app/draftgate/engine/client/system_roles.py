"""Where a server's chat template refuses system messages, found by asking it."""

import asyncio
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from draftgate import loose
from draftgate.engine.client.server import Server
from draftgate.engine.client.text import apply_template
from draftgate.engine.client.upstream import UpstreamError


@dataclass(frozen=True, slots=True)
class Refused:
    developer: bool = False  # that role, even as the first message
    several: bool = False  # a second one at the start
    later: bool = False  # one in mid-history


_TRIALS = ("developer user", "system system user", "system user assistant system user")
_by_server: WeakKeyDictionary[Server, Refused] = WeakKeyDictionary()
_by_template: dict[int, Refused] = {}
_asking: WeakKeyDictionary[Server, asyncio.Lock] = WeakKeyDictionary()


async def refused_by(server: Server) -> Refused:
    """A server with no such route counts as refusing nothing, and a silent one as refusing all."""
    if not server.dialect.has_native_routes:
        return Refused()
    async with _asking.setdefault(server, asyncio.Lock()):
        if server not in _by_server:
            try:
                _by_server[server] = await _look_up(server)
            except UpstreamError:
                return Refused(True, True, True)  # any template takes a mended request
        return _by_server[server]


async def _look_up(server: Server) -> Refused:
    props = loose.mapping(await server.upstream.get("/props"))
    # The build and the flag decide how a template is run. An attached server's flags are unknown.
    runner = server.args.switch("--jinja") if server.child else server.upstream.url
    template = hash((loose.text(props.get("chat_template")), server.facts.build, runner))
    if template not in _by_template:
        takes_one = not await _refuses(server, "system user")
        found = [takes_one and await _refuses(server, roles) for roles in _TRIALS]
        _by_template[template] = Refused(*found)
    return _by_template[template]


async def _refuses(server: Server, roles: str) -> bool:
    messages = [{"role": role, "content": "Hello."} for role in roles.split()]
    try:
        await apply_template(server.upstream, {"messages": messages})
    except UpstreamError as error:
        if error.status in (None, 503):
            raise
        return True
    return False
