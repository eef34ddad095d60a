"""Save and restore a llama-server's slots. Every call here raises UpstreamError.

Requests never name a slot, since `id_slot` bypasses llama-server's own prompt cache. So the
slot of a conversation is found afterwards, and checked by its size.
"""

import asyncio
from dataclasses import dataclass
from typing import Any, NamedTuple

from draftgate import loose
from draftgate.engine.client.server import Server
from draftgate.engine.client.upstream import UpstreamError

SUFFIX = ".slot"
TRIES, REPLY_DELAY = 8, 0.2


@dataclass(frozen=True, slots=True)
class SlotFile:
    name: str
    tokens: int
    size: int


def saved_as(file: str) -> str:
    """The name given to the save that wrote this file. Forks put checkpoints and more beside it."""
    return file.partition(SUFFIX)[0] + SUFFIX


class BusySlot(NamedTuple):
    task: object  # the same for as long as it works on one request
    decoded: int


async def busy_slots(server: Server, timeout: float) -> list[BusySlot]:
    busy = []
    for slot in loose.mappings(await server.upstream.get("/slots", timeout)):
        if server.dialect.is_busy(slot):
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
    """A slot that may be overwritten: a tiny task moves its content to the prompt cache.

    That also clears its checkpoints, which older builds would take for the restored cache's.
    """
    task = {"prompt": "~", "n_predict": 1, "cache_prompt": False}
    reply = await server.upstream.post("/completion", task, timeout)
    return loose.count(loose.mapping(reply).get("id_slot"))


async def erase_slot(server: Server, slot: int, timeout: float) -> None:
    await _ask(server, slot, "erase", {}, timeout)  # it is done, even where its reply is lost


async def save_slot(server: Server, slot: int, name: str, timeout: float) -> SlotFile:
    reply = await _act(server, slot, "save", {"filename": name}, timeout)
    return SlotFile(name, loose.count(reply.get("n_saved")), loose.count(reply.get("n_written")))


async def restore_slot(server: Server, slot: int, name: str, timeout: float) -> int:
    """Returns the tokens restored. A failure empties the slot."""
    if server.dialect.erases_before_a_restore:
        await erase_slot(server, slot, timeout)
    reply = await _act(server, slot, "restore", {"filename": name}, timeout)
    return loose.count(reply.get("n_restored"))


async def _act(
    server: Server, slot: int, action: str, body: dict[str, Any], timeout: float
) -> dict[str, Any]:
    """Sends the action again where its reply is lost, which does no harm."""
    for _ in range(TRIES):
        if (reply := await _ask(server, slot, action, body, timeout)) is not None:
            return reply
    raise UpstreamError(f"the reply to a {action} was lost {TRIES} times", 200)


async def _ask(
    server: Server, slot: int, action: str, body: dict[str, Any], timeout: float
) -> dict[str, Any] | None:
    path = f"/slots/{slot}?action={action}"
    asking = asyncio.create_task(server.upstream.post(path, body, timeout))
    try:
        if server.dialect.loses_slot_replies and await _is_lost(server, asking, timeout):
            return None
        return loose.mapping(await asking)
    finally:
        asking.cancel()


async def _is_lost(server: Server, asking: "asyncio.Task[Any]", timeout: float) -> bool:
    """/slots waits in the same queue as the action, so idle slots mean that the action is done."""
    is_done = False
    while not (await asyncio.wait([asking], timeout=REPLY_DELAY))[0]:
        if is_done:
            return True
        try:
            is_done = not await busy_slots(server, timeout)
        except UpstreamError:
            break
    return False
