"""Whether a cache survives a slot file: is it used afterwards, and is the answer still the same?

No prompt here is ever exactly what a slot holds, as that aborts some builds on a hybrid model.
"""

import asyncio
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

from draftgate.engine.client import slots
from draftgate.engine.client.greedy import likeliest_tokens
from draftgate.engine.client.probe import PROBE_TIMEOUT, complete, observed
from draftgate.engine.client.server import Server
from draftgate.engine.client.text import tokenize
from draftgate.engine.client.upstream import UpstreamError
from draftgate.engine.files.gguf import try_gguf
from draftgate.state.probes import Moved

SHORTEST = 80  # tokens; builds keep no checkpoint of a shorter prompt
ROOM_FOR_AN_ANSWER = 32
SAME_ODDS = 0.1  # in the log; rounding moves a likely token's by far less
_WORDS = "lamp tide rock gull rope mist bell oar net salt dusk dawn keel reef mast sand"
_ANOTHER_TURN = " ~ 1917"


async def sliding_window(server: Server, cwd: Path) -> int:
    """In tokens; 0 for a model that has none."""
    logged = server.child.log.sliding_window() if server.child else 0
    model = await asyncio.to_thread(try_gguf, cwd / server.facts.weights)
    return logged or (model.number("attention.sliding_window") if model else 0)


async def probe_handoff(server: Server, name: str, window: int) -> Moved | None:
    """Move a cache within one idle server, through the slot file `name`. None if that is unclear.

    Raises UpstreamError where a slot action fails.
    """
    longest = (server.facts.context or SHORTEST * 2) - ROOM_FOR_AN_ANSWER
    try:
        prompt, turn = await _texts(server, min(longest, SHORTEST + 2 * window))
    except UpstreamError:
        return None
    if not await _read_and_save(server, prompt, name):
        return None
    slot = await slots.latest_slot(server, PROBE_TIMEOUT)
    # A file may hold only the last window, which a prompt that steps far back then lacks most of.
    stepped_back = prompt[: len(prompt) - min(window * 3 // 4, len(prompt) // 3)] + turn
    unmoved = await _next_token(server, stepped_back)
    await slots.erase_slot(server, slot, PROBE_TIMEOUT)
    moved = await _after_a_restore(server, name, stepped_back)
    if not (unmoved and moved):
        return None
    if _reused(moved) and not _alike(moved, unmoved):
        return Moved.CHANGED
    next_turn = await _after_a_restore(server, name, prompt + turn) if window else moved
    if not next_turn:
        return None
    return Moved.WHOLE if 2 * _reused(next_turn) >= len(prompt) else Moved.READ_AGAIN


async def save_probe_cache(server: Server, name: str) -> bool:
    """With `restore_probe_cache`, a test between two servers that need not run side by side."""
    with suppress(UpstreamError):
        prompt, _ = await _texts(server, SHORTEST)
        return await _read_and_save(server, prompt, name)
    return False


async def restore_probe_cache(server: Server, name: str) -> bool:
    with suppress(UpstreamError):
        prompt, turn = await _texts(server, SHORTEST)
        return 2 * _reused(await _after_a_restore(server, name, prompt + turn)) >= SHORTEST
    return False


async def _texts(server: Server, length: int) -> tuple[list[int], list[int]]:
    """A prompt that does not repeat, so that every part of it counts, and what follows it."""
    text = " ".join(Random(0).choices(_WORDS.split(), k=max(1, length)))
    prompt = await tokenize(server.upstream, text, add_special=True)
    return prompt[:length], await tokenize(server.upstream, _ANOTHER_TURN)


async def _read_and_save(server: Server, prompt: list[int], name: str) -> bool:
    if not await complete(server, {"prompt": prompt, "n_predict": 4, "cache_prompt": False}):
        return False
    slot = await slots.latest_slot(server, PROBE_TIMEOUT)
    saved = await slots.save_slot(server, slot, name, PROBE_TIMEOUT)
    if not (saved.tokens and saved.size):
        raise UpstreamError("nothing was written", 200)
    return True


async def _after_a_restore(server: Server, name: str, prompt: list[int]) -> dict[str, Any]:
    slot = await slots.vacate_slot(server, PROBE_TIMEOUT)
    await slots.restore_slot(server, slot, name, PROBE_TIMEOUT)
    reply = await _next_token(server, prompt)
    if reply:  # the slot is erased, or the next run would find it in the prompt cache
        slot = await slots.latest_slot(server, PROBE_TIMEOUT)
        await slots.erase_slot(server, slot, PROBE_TIMEOUT)
    return reply


async def _next_token(server: Server, prompt: list[int]) -> dict[str, Any]:
    return await complete(server, {"prompt": prompt, "n_predict": 1, "n_probs": 5})


def _reused(reply: dict[str, Any]) -> int:
    seen = observed(reply)
    return seen.cached_tokens if seen else 0


def _alike(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """The odds of the likeliest tokens show a damage that the greedy one may hide."""
    ours, theirs = (next(likeliest_tokens(reply), []) for reply in (one, other))
    if not (ours and theirs):
        return one.get("content") == other.get("content")
    return all(abs(a - b) < SAME_ODDS for (_, a), (_, b) in zip(ours, theirs, strict=False))
