"""Move a conversation's KV cache between processes. Whatever fails, the prompt is read again."""

import logging
import math
from collections.abc import Mapping

from draftgate import clock
from draftgate.engine.client.server import Server
from draftgate.engine.client.slots import latest_slot, restore_slot, save_slot, vacate_slot
from draftgate.engine.client.upstream import Disconnected, NoSocket, UpstreamError
from draftgate.policy.prompts.conversations import Match
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import State
from draftgate.pool.cache.caches import Cached, Recall, worth
from draftgate.pool.cache.open_conversations import SHORTEST
from draftgate.pool.cache.slot_files import Saved, SlotFiles
from draftgate.pool.models.model import ServedModel
from draftgate.pool.queue.lease import Lease, Ticket, Transfer

log = logging.getLogger(__name__)

LEAST_GAIN = 16  # tokens
SAVED_AT_A_SWAP = 8  # conversations; the swap waits for each
IDLE_TOO_LONG = 900.0  # seconds of silence, after which a conversation is unlikely to go on
LEAST_WAIT, LONGEST_WAIT = 3.0, 120.0  # seconds, for one save or restore


class Handoffs:
    def __init__(self, files: SlotFiles, *, enabled: bool) -> None:
        self.files = files
        self.enabled = enabled
        self._bytes_per_token: dict[str | None, float] = {}

    def is_possible(self, backend: Backend) -> bool:
        launch = backend.plan.launch
        return self.enabled and self.files.cap > 0 and launch is not None and launch.saves_slots

    def connects_midway(self, model: ServedModel, source: Backend, target: Backend) -> bool:
        """A slot runs on past what the client has had, so an answer's next prompt steps back."""
        return (
            model.trust.steps_back and source.layout == target.layout and self.is_possible(target)
        )

    def can_carry(self, backend: Backend, tokens: int, cached: int) -> bool:
        """Whether `tokens` could join the `cached` on a backend. The policy says if that pays."""
        return tokens - cached >= LEAST_GAIN and self._size(backend, tokens) <= self.files.cap

    def offer(self, ticket: Ticket, target: Backend, cached: int, now: float) -> Transfer | None:
        """The fullest cache of this prompt that could be brought to `target`."""
        model, match = ticket.model, ticket.prefix
        thread = match.parent if match else None
        if match is None or thread is None:
            return None
        if not model.trust.worth_trying(now) or not self.is_possible(target):
            return None
        saved = self.files.get(thread)
        tokens = saved.file.tokens if saved and saved.layout == target.layout else 0
        tokens = tokens if _can_go_on(model, match, tokens + 1) else 0
        best = Transfer(thread, min(tokens, match.shared), None)
        for source in model.backends.values():
            entry = source.caches.entries.get(thread)
            # A busy source will have come to rest by the time that the target has loaded.
            in_reach = source.has_free_slot or target.state is not State.READY
            connected = source is not target and source.layout == target.layout
            if entry and in_reach and connected and _can_go_on(model, match, entry.tokens):
                recalled = ticket.recall and model.trust.steps_back
                tokens = min(
                    entry.tokens if recalled else source.caches.reachable(entry), match.shared
                )
                best = Transfer(thread, tokens, source) if tokens > best.tokens else best
        return best if self.can_carry(target, best.tokens, cached) else None

    async def fetch(self, transfer: Transfer, ticket: Ticket) -> None:
        """Put it in a file. The caller keeps new requests off the source meanwhile."""
        source = transfer.source
        if source and (entry := source.caches.entries.get(transfer.thread)):
            await self.save(ticket.model, source, entry, ticket.recall)

    async def deliver(self, transfer: Transfer, lease: Lease) -> None:
        target, model = lease.backend, lease.ticket.model
        with self.files.consuming(transfer.thread) as saved:
            if saved is None or saved.layout != target.layout:
                return
            began = clock.now()
            lease.restored = await self._restore(model, target, lease.server, saved)
        if lease.restored:
            lease.router.observe_handoff(lease.restored, saved.seconds + clock.now() - began)

    async def restore(self, model: ServedModel, target: Backend, thread: int) -> int:
        """Ahead of its next turn. Returns the tokens restored. If cancelled, the file stays."""
        saved, server = self.files.get(thread), target.server
        is_right = model.trust.state == "works" and self.is_possible(target)
        if not (saved and server and is_right and saved.layout == target.layout):
            return 0
        if saved.file.tokens >= (server.facts.context or math.inf):
            return 0  # a reload has made the context smaller
        target.caches.begin_task()
        tokens = await self._restore(model, target, server, saved)
        self.files.discard(thread)
        return tokens

    async def _restore(
        self, model: ServedModel, target: Backend, server: Server, saved: Saved
    ) -> int:
        timeout = _patience(model, target, saved.file.tokens)
        try:
            async with target.slot_action():
                slot = await vacate_slot(server, timeout)
                if tokens := await restore_slot(server, slot, saved.file.name, timeout):
                    return tokens
                raise UpstreamError("nothing was restored", 200)
        except UpstreamError as error:
            self._failed(model, target, error)
        return 0

    async def save_before_stop(
        self, model: ServedModel, backend: Backend, awaited: Mapping[int, Recall | None]
    ) -> None:
        """Keep the caches of the `awaited` threads, and then those that are dearest to lose."""
        trust, now = model.trust, clock.now()
        has_a_taker = any(other.layout == backend.layout for other in model.backends.values())
        if not (has_a_taker and self.is_possible(backend) and trust.worth_trying(now)):
            return
        backend.note_time(now)
        caches, room = backend.caches, self.files.cap
        chosen: list[Cached] = []
        for entry in sorted(caches.dearest_first(now), key=lambda e: e.thread not in awaited):
            is_worthy = entry.thread in awaited or _is_worth_keeping(model, backend, entry, now)
            size = self._size(backend, entry.tokens)
            if is_worthy and caches.reachable(entry) >= LEAST_GAIN and size <= room:
                chosen.append(entry)
                room -= size
        # The one in a slot goes first, as recalling any other would push it out.
        for entry in sorted(chosen[:SAVED_AT_A_SWAP], key=lambda e: e is not caches.latest):
            if not await self.save(model, backend, entry, awaited.get(entry.thread), now):
                is_reading_it = entry.thread not in caches.entries
                if is_reading_it or not trust.believed:
                    break

    async def save(
        self,
        model: ServedModel,
        source: Backend,
        entry: Cached,
        recall: Recall | None = None,
        keep_since: float = math.inf,
    ) -> bool:
        try:
            async with source.slot_action():
                size = self._size(source, entry.tokens)
                if await self.files.make_room(size, keep_since):
                    with self.files.writing(size) as name:
                        return await self._write(model, source, entry, recall or entry.recall, name)
                if keep_since == math.inf:
                    raise UpstreamError("there is no room for a slot file", 507)
        except UpstreamError as error:
            self._failed(model, source, error)
        return False

    async def _write(
        self, model: ServedModel, source: Backend, entry: Cached, recall: Recall | None, name: str
    ) -> bool:
        server, began = source.server, clock.now()
        timeout = _patience(model, source, entry.tokens)
        if server is None:
            return False
        if entry is not source.caches.latest:
            if recall is None or not model.trust.steps_back:
                return False
            source.caches.begin_task()
            try:
                patience = _patience(model, source, entry.tokens // 8)
                await server.upstream.post(recall.path, recall.body(), patience)
            except (Disconnected, NoSocket):
                raise
            except UpstreamError:
                source.caches.forget_up_to(entry)  # it had left the prompt cache, and is being read
                return False
        slot = await latest_slot(server, timeout)
        file = await save_slot(server, slot, name, timeout)
        if file.tokens < 0.9 * entry.prompt_tokens - 8:
            return False  # the slot held something else
        if not file.size or not file.tokens:
            raise UpstreamError("nothing was written", 200)
        self._bytes_per_token[source.layout] = file.size / file.tokens
        now = clock.now()
        return self.files.keep(entry.thread, Saved(file, source.layout, now - began, now))

    def _size(self, backend: Backend, tokens: int) -> int:
        foreseen = backend.caches.prompt_cache.bytes_per_token
        return round(tokens * self._bytes_per_token.get(backend.layout, foreseen))

    def _failed(self, model: ServedModel, backend: Backend, error: UpstreamError) -> None:
        log.warning("%s: no hand-off, so a prompt is read again: %s.", backend.label, error)
        if error.status is not None:
            model.trust.miss(clock.now())
        elif not isinstance(error, NoSocket):
            model.trust.break_down(clock.now())


def _can_go_on(model: ServedModel, match: Match, cached: int) -> bool:
    """A cache that cannot step back is of no use to a prompt that ends in it, and can abort."""
    return model.trust.steps_back or match.context > cached


def _is_worth_keeping(model: ServedModel, backend: Backend, entry: Cached, now: float) -> bool:
    if not model.trust.believed:
        return False
    if not model.wanted:  # nobody waits for this stop, and a ttl may have been long
        return entry.tokens >= SHORTEST
    silence = now - entry.used
    may_go_on = silence < IDLE_TOO_LONG or worth(entry.tokens, silence) >= SHORTEST
    return may_go_on and model.router.handoff_saving(model.profile_like(backend), entry.tokens) > 0


def _patience(model: ServedModel, backend: Backend, tokens: int) -> float:
    """Waiting much longer than a re-read would take gains nothing."""
    if not model.plans:
        return LEAST_WAIT
    reading = model.router.reading_seconds(model.profile_like(backend), tokens)
    return min(LONGEST_WAIT, LEAST_WAIT + reading)
