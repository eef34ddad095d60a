"""Bring open conversations' caches back after a backend has lost them."""

import asyncio
import logging
import time
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from draftgate.engine.client.prompt_cache import PAST_THE_PROMPT
from draftgate.engine.client.reading import read_prompt
from draftgate.engine.client.server import Server
from draftgate.engine.client.upstream import UpstreamError
from draftgate.policy.types import Observation
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import State
from draftgate.pool.backends.workspace import Workspace
from draftgate.pool.cache.caches import Cached, Recall
from draftgate.pool.cache.handoff import Handoffs
from draftgate.pool.cache.open_conversations import OpenConversation, OpenConversations, has_room
from draftgate.pool.models.model import ServedModel
from draftgate.pool.queue.lease import Lease

log = logging.getLogger(__name__)

RECENT = 3600.0  # seconds since its last turn, in which a cache holds idle work off
NOTICEABLE = 1.0  # seconds of reading; a cache that saves less holds nothing off


class Warmer:
    def __init__(self, workspace: Workspace, handoffs: Handoffs) -> None:
        self._workspace = workspace
        self._handoffs = handoffs
        self._models: WeakKeyDictionary[ServedModel, OpenConversations] = WeakKeyDictionary()

    def note(self, lease: Lease, seen: Observation, recall: Recall | None, now: float) -> None:
        """An attempt has ended, and `recall` would read its prompt again."""
        ticket, launch = lease.ticket, lease.backend.plan.launch
        if not (ticket.match and launch and seen.generated):
            return
        tokens = seen.prompt_tokens + seen.cached_tokens or ticket.match.context
        # A server that logs prompts would log one that no client sent.
        recall = None if launch.logs_prompts else recall
        latest = OpenConversation(
            ticket.match, ticket.situation, tokens, now, lease.backend.name, recall
        )
        latest.failures = not seen.finished  # it may be what brought its backend down
        self._models.setdefault(ticket.model, OpenConversations()).add(latest)

    def seconds_at_risk(self, model: ServedModel) -> float:
        """What the dearest open conversation would lose, if it came back to no cache."""
        tokens = max((each.tokens for each in self._open(model)), default=0)
        return model.router.reading_seconds(model.command, tokens) if tokens else 0.0

    def why_not_drop(self, model: ServedModel) -> str | None:
        """A clause for the status, where a large, recent cache could not be brought back."""
        now = time.monotonic()
        for each in self._open(model):
            is_held = any(each.thread in b.caches.entries for b in model.backends.values())
            is_large = model.router.reading_seconds(model.command, each.tokens) >= NOTICEABLE
            if is_held and is_large and now - each.used < RECENT and not each.can_be_read:
                return f"a conversation of {each.tokens:,} tokens could not be read again"
        return None

    async def before_replays(self, model: ServedModel, backend: Backend) -> None:
        """Save what a running backend holds, where that works, and count it as lost."""
        if backend.caches.entries and model.trust.state == "works":
            await self._handoffs.save_before_stop(model, backend, {})
        backend.lose_caches()

    async def warm(self, model: ServedModel, backend: Backend, fields: Mapping[str, float]) -> None:
        """Bring the caches back on a ready backend, dearest first. It may be cancelled."""
        server, read = backend.server, []
        for each in self._open(model):
            if server is None or backend.server is not server or backend.state is not State.READY:
                return
            is_missing = each.thread not in backend.caches.entries and each.can_be_read
            if is_missing and has_room(backend.caches, each, self._open(model)):
                read.append((each, await self._read(backend, server, each, fields)))
        # The server evicts its oldest prompt first, so the dearest is made the newest again.
        if len(read) > 1 and read[0][1] >= PAST_THE_PROMPT and backend.server is server and server:
            await self._read(backend, server, read[0][0], fields)

    async def _read(
        self, backend: Backend, server: Server, each: OpenConversation, fields: Mapping[str, float]
    ) -> int:
        """Returns the tokens generated, where the server tells them."""
        assert each.recall
        caches, timeout = backend.caches, self._workspace.config.prefill_timeout
        task, body = caches.begin_task(), await asyncio.to_thread(each.recall.body)
        try:
            generated = await read_prompt(server, each.recall.path, body, fields, timeout)
        except UpstreamError as error:
            each.failures += 1
            log.warning("%s: a conversation was not read again: %s.", backend.label, error)
            return 0
        backend.note_progress(time.monotonic())
        match, tokens = each.match, each.tokens
        entry = Cached(
            match.thread, match.conversation, each.situation.turn, tokens, tokens, each.used
        )
        entry.recall = each.recall
        caches.record(entry, match.head, task)
        self._handoffs.files.discard(each.thread)
        return generated

    def _open(self, model: ServedModel) -> list[OpenConversation]:
        conversations = self._models.get(model)
        return conversations.dearest_first(time.monotonic()) if conversations else []
