"""Short runs that show what a server does. Its version string cannot be trusted to tell."""

from collections.abc import Mapping
from contextlib import suppress
from random import Random
from typing import Any

from draftgate import loose
from draftgate.engine.args.launch import NO_DRAFTING
from draftgate.engine.client.server import Server
from draftgate.engine.client.timings import read_timings, timings_in
from draftgate.engine.client.upstream import UpstreamError
from draftgate.policy.types import Observation

PROBE_TIMEOUT = 30.0
# An n-gram drafter has nothing to offer until a long run of the text repeats.
_VERSE = (
    "one red fox, two old owls, three tall elms, four wet dogs, five dry logs, six hot pans, "
    "ten big maps.\n"
)
_REPETITIVE = _VERSE * 3 + "one red fox, two"
_PROSE = "The road to the harbour ran downhill past the old mill, and on the morning of the fair"
_GRAMMARS = ("--grammar", "--grammar-file", "--json-schema", "--json-schema-file")
# This replaces the user's --reverse-prompt. A run that stops at its first token leaves exactly its
# prompt in the cache, and on a hybrid model the next one then aborts some builds.
_NEVER_SAID = "\x01\x02\x03"
_PROMPT_WORDS = (100, 600)
_SLOW_READING = 0.4  # seconds for the shorter prompt, after which the longer one is left out


async def complete(server: Server, body: Mapping[str, Any]) -> dict[str, Any]:
    """A greedy run. Empty where it failed."""
    # llama-server aborts when its grammar is complete and it may not stop.
    goes_on = {"ignore_eos": not server.args.has(*_GRAMMARS), "stop": [_NEVER_SAID]}
    request = {"temperature": 0, **goes_on, **body}
    with suppress(UpstreamError):
        return loose.mapping(await server.upstream.post("/completion", request, PROBE_TIMEOUT))
    return {}


def observed(reply: Mapping[str, Any]) -> Observation | None:
    timings = timings_in(reply)
    return read_timings(timings, loose.count(reply.get("tokens_evaluated"))) if timings else None


async def _complete(server: Server, body: Mapping[str, Any]) -> Observation | None:
    return observed(await complete(server, body))


async def speculates(server: Server) -> bool | None:
    """Whether /slots says that it speculates. None where it does not say."""
    with suppress(UpstreamError):
        slots = loose.mappings(await server.upstream.get("/slots"))
        if said := [slot["speculative"] for slot in slots if "speculative" in slot]:
            return any(said)
    return None


async def probe_drafting(server: Server) -> bool | None:
    """Whether it drafts at all. None where that could not be found out."""
    if await speculates(server) is False:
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


async def warm_up(server: Server) -> None:
    """A process's first run has costs of its own, which no measurement should include."""
    await complete(server, {"prompt": _PROSE, "n_predict": 2, "cache_prompt": False})


async def probe_speed(server: Server, fields: Mapping[str, float]) -> Observation | None:
    """Time a short answer in prose. That gives `off`'s speeds, and shows a broken drafter."""
    await warm_up(server)
    seen = None
    for length in _PROMPT_WORDS:
        words = min(length, (server.facts.context or length) // 3)
        prompt = " ".join(Random(length).choices(_PROSE.split()[1:], k=words))
        request = {"prompt": f"{prompt}.\n\n{_PROSE}", "n_predict": 24, "cache_prompt": False}
        seen = await _complete(server, {**request, **fields}) or seen
        if seen is None or seen.prefill_seconds > _SLOW_READING:
            break
    return seen
