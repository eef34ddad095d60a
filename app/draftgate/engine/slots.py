"""Save and restore a llama-server's slots. Every call here raises UpstreamError.

Requests never name a slot, since `id_slot` bypasses llama-server's own prompt cache. So the
slot of a conversation is found afterwards, and checked by its size.
"""

from dataclasses import dataclass
from typing import NamedTuple

from draftgate import loose
from draftgate.engine.server import Server
from draftgate.engine.upstream import UpstreamError


@dataclass(frozen=True, slots=True)
class SlotFile:
    name: str
    tokens: int
    size: int


class BusySlot(NamedTuple):
    task: object  # the same for as long as it works on one request
    decoded: int


async def busy_slots(server: Server, timeout: float) -> list[BusySlot]:
    busy = []
    for slot in loose.mappings(await server.upstream.get("/slots", timeout)):
        if slot.get("is_processing"):
            state = slot.get("next_token")
            decoded = (*loose.mappings(state), loose.mapping(state))[0].get("n_decoded")
            task = loose.count(slot.get("id")), loose.count(slot.get("id_task"))
            busy.append(BusySlot(task, loose.count(decoded)))
    return busy


async def latest_slot(server: Server, timeout: float) -> int:
    """The slot that was given a task last. If that is being cancelled, a save waits for it."""
    if server.facts.slots == 1:
        return 0
    slots = loose.mappings(await server.upstream.get("/slots", timeout))
    used = [slot for slot in slots if "id_task" in slot]
    if not used:
        raise UpstreamError("/slots names no slot in use", 200)
    return loose.count(max(used, key=lambda slot: loose.count(slot["id_task"])).get("id"))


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
