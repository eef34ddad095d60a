"""Short runs that show what a server does. Its version string cannot be trusted to tell."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from draftgate import loose
from draftgate.engine.launch import NO_DRAFTING
from draftgate.engine.server import Server
from draftgate.engine.slots import latest_slot, restore_slot, save_slot, vacate_slot
from draftgate.engine.timings import read_timings
from draftgate.engine.upstream import UpstreamError
from draftgate.routing.types import Observation

PROBE_TIMEOUT = 30.0
# An n-gram drafter has nothing to offer until a long run of the text repeats.
_VERSE = (
    "one red fox, two old owls, three tall elms, four wet dogs, five dry logs, six hot pans, "
    "ten big maps.\n"
)
_REPETITIVE = _VERSE * 3 + "one red fox, two"
_PROSE = "The road to the harbour ran downhill past the old mill, and on the morning of the fair"
_MOVED = "Notes from the lighthouse: " + "the lamp was lit at dusk and put out at dawn. " * 4


async def _complete(server: Server, body: Mapping[str, Any]) -> Observation | None:
    request = {"temperature": 0, "ignore_eos": True, **body}
    try:
        reply = await server.upstream.post("/completion", request, PROBE_TIMEOUT)
    except UpstreamError:
        return None
    timings = loose.mapping(loose.mapping(reply).get("timings"))
    return read_timings(timings) if timings else None


async def probe_drafting(server: Server) -> bool | None:
    """Whether it drafts at all. None where that could not be found out."""
    with suppress(UpstreamError):
        slots = loose.mappings(await server.upstream.get("/slots"))
        if slots and all(slot.get("speculative") is False for slot in slots):
            return False
    # The second run leaves room for a drafter that offers only long drafts.
    for tokens in (16, 72):
        seen = await _complete(server, {"prompt": _REPETITIVE, "n_predict": tokens})
        if seen is None or seen.drafted:
            return None if seen is None else True
    return False


async def probe_toggle(server: Server) -> bool | None:
    """Whether a request can turn drafting off. Ask only of a server that was seen to draft."""
    for tokens in (16, 72):
        request = {"prompt": _REPETITIVE, "n_predict": tokens}
        toggled = await _complete(server, {**request, **NO_DRAFTING})
        if toggled is None or toggled.drafted:
            return None if toggled is None else False
        # No drafts prove nothing unless the same run has some without the field.
        plain = await _complete(server, request)
        if plain is None or plain.drafted:
            return None if plain is None else True
    return None


async def probe_speed(server: Server, fields: Mapping[str, float]) -> Observation | None:
    """A few words of prose: `off`'s speed, or the sign of a drafter that is broken outright."""
    request = {"prompt": _PROSE, "n_predict": 24, "cache_prompt": False, **fields}
    return await _complete(server, request)


async def probe_handoff(source: Server, target: Server) -> bool:
    """Whether a cache saved by one server is used by another. Both must be otherwise idle."""
    name = await save_probe_cache(source)
    return name is not None and await restore_probe_cache(target, name)


async def save_probe_cache(server: Server) -> str | None:
    """The first half of `probe_handoff`, for servers that do not fit side by side."""
    if await _complete(server, {"prompt": _MOVED, "n_predict": 4}) is None:
        return None
    try:
        slot = await latest_slot(server, PROBE_TIMEOUT)
        saved = await save_slot(server, slot, "probe.slot", PROBE_TIMEOUT)
    except UpstreamError:
        return None
    return saved.name if saved.tokens and saved.size else None


async def restore_probe_cache(server: Server, name: str) -> bool:
    try:
        slot = await vacate_slot(server, PROBE_TIMEOUT)
        restored = await restore_slot(server, slot, name, PROBE_TIMEOUT)
    except UpstreamError:
        return False
    # It departs from the saved answer, as a next turn may: a hybrid model cannot step back.
    seen = await _complete(server, {"prompt": f"{_MOVED} 1917", "n_predict": 1})
    return seen is not None and restored > 0 and 2 * seen.cached_tokens >= restored
