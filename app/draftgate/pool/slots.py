"""Save and restore a llama-server's slots. Every call here raises UpstreamError.

Requests never name a slot, since `id_slot` bypasses llama-server's own prompt cache. So the
slot of a conversation is found afterwards, and checked by its size.
"""

import asyncio
from dataclasses import dataclass

from draftgate import loose
from draftgate.pool.server import Server
from draftgate.pool.upstream import UpstreamError

_SETTLE_POLL = 0.02


@dataclass(frozen=True, slots=True)
class SlotFile:
    name: str
    tokens: int
    size: int


async def latest_slot(server: Server, others_running: int, timeout: float) -> int:
    """The idle slot that was given a task last, once a cancelled task has let go of it."""
    if server.facts.slots == 1:
        return 0
    deadline = asyncio.get_running_loop().time() + timeout
    while True:
        slots = loose.mappings(await server.upstream.get("/slots", timeout))
        idle = [slot for slot in slots if not slot.get("is_processing")]
        if idle and len(slots) - len(idle) <= others_running:
            latest = max(
                idle, key=lambda slot: (loose.count(slot.get("id_task")), "id_task" in slot)
            )
            return loose.count(latest.get("id"))
        if not slots or asyncio.get_running_loop().time() > deadline:
            raise UpstreamError("no slot came to rest")
        await asyncio.sleep(_SETTLE_POLL)


async def vacate_slot(server: Server, timeout: float) -> int:
    """A slot that may be overwritten: a tiny task moves its content to the prompt cache."""
    reply = await server.upstream.post("/completion", {"prompt": "~", "n_predict": 1}, timeout)
    return loose.count(loose.mapping(reply).get("id_slot"))


async def save_slot(server: Server, slot: int, name: str, timeout: float) -> SlotFile:
    reply = await server.upstream.post(f"/slots/{slot}?action=save", {"filename": name}, timeout)
    reply = loose.mapping(reply)
    return SlotFile(name, loose.count(reply.get("n_saved")), loose.count(reply.get("n_written")))


async def restore_slot(server: Server, slot: int, name: str, timeout: float) -> int:
    """Returns the tokens restored. A failure empties the slot."""
    # A restore leaves a draft model's own cache as it was, and b9222 then aborts.
    await server.upstream.post(f"/slots/{slot}?action=erase", {}, timeout)
    reply = await server.upstream.post(f"/slots/{slot}?action=restore", {"filename": name}, timeout)
    return loose.count(loose.mapping(reply).get("n_restored"))
