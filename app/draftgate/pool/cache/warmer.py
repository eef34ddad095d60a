"""Bring open conversations' caches back after a backend has lost them."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

from draftgate import clock
from draftgate.engine.client.prompt_cache import PAST_THE_PROMPT
from draftgate.engine.client.reading import read_prompt
from draftgate.engine.client.server import Server
from draftgate.engine.client.slots import busy_slots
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
from draftgate.pool.queue.scheduler import Scheduler

log = logging.getLogger(__name__)

RECENT = 3600.0  # seconds since its last turn, in which a cache holds idle work off
NOTICEABLE = 1.0  # seconds of reading; a cache that saves less holds nothing off
POLL = 0.02


class Warmer:
    def __init__(self, workspace: Workspace, scheduler: Scheduler, handoffs: Handoffs) -> None:
        self._workspace = workspace
        self._scheduler = scheduler
        self._handoffs = handoffs
        self._models: WeakKeyDictionary[ServedModel, OpenConversations] = WeakKeyDictionary()
        self._turn = asyncio.Lock()  # held until the server has ended the warming's last task
        self._interrupted: asyncio.Queue[tuple[Backend, Server]] = asyncio.Queue()

    def note(self, lease: Lease, seen: Observation, recall: Recall | None, now: float) -> None:
        """An attempt has ended, and `recall` would read its prompt again."""
        ticket, backend = lease.ticket, lease.backend
        match, launch = ticket.prefix, backend.plan.launch
        if not (match and launch and seen.generated >= PAST_THE_PROMPT):
            return
        latest = OpenConversation(
            match,
            ticket.situation,
            tokens=seen.prompt_tokens + seen.cached_tokens or match.context,
            used=now,
            backend=backend.name,
            # A server that logs prompts would log one that no client sent.
            recall=None if launch.logs_prompts else recall,
            is_routed=ticket.match is not None,
            failures=int(not seen.finished),  # it may be what brought its backend down
            settled_in=backend.caches.serial if backend.server is lease.server else 0,
        )
        self._models.setdefault(ticket.model, OpenConversations()).add(latest)

    def seconds_at_risk(self, model: ServedModel) -> float:
        """What the dearest open conversation would lose, if it came back to no cache."""
        tokens = max((each.tokens for each in self._open(model)), default=0)
        return model.router.reading_seconds(model.command, tokens) if tokens else 0.0

    def why_not_drop(self, model: ServedModel) -> str | None:
        """A clause for the status, where a large, recent cache could not be brought back."""
        now = clock.now()
        for each in self._open(model):
            is_held = any(each.thread in b.caches.entries for b in model.backends.values())
            is_large = model.router.reading_seconds(model.command, each.tokens) >= NOTICEABLE
            if is_held and is_large and now - each.used < RECENT and not each.can_be_read:
                return f"a conversation of {each.tokens:,} tokens could not be read again"
        return None

    async def before_replays(self, model: ServedModel, backend: Backend) -> None:
        """Save what a running backend holds, where that works, and count it as lost."""
        async with self._turn:
            if backend.caches.entries and model.trust.state == "works":
                await self._handoffs.save_before_stop(model, backend, {})
            backend.lose_caches()

    async def warm(self, model: ServedModel, backend: Backend, fields: Mapping[str, float]) -> None:
        """Bring the caches back on a ready backend, dearest first. It may be cancelled."""
        now = clock.now()
        wanted = [c for c in self._open(model) if _home(model, c, now, backend) is backend]
        await self.bring_back(model, backend, fields, wanted)

    def lost(self, model: ServedModel, now: float) -> dict[Backend, list[OpenConversation]]:
        """The conversations whose caches went with a process, by the backend to put them on."""
        running = {backend.caches.serial for backend in model.backends.values()}
        homes: dict[Backend, list[OpenConversation]] = {}
        for each in self._open(model):
            if each.settled_in not in running and (home := _home(model, each, now)):
                homes.setdefault(home, []).append(each)
        return homes

    async def bring_back(
        self,
        model: ServedModel,
        backend: Backend,
        fields: Mapping[str, float],
        wanted: Sequence[OpenConversation],
    ) -> None:
        """No request starts on the backend meanwhile, so the caller cancels this for one."""
        if not (wanted and (server := backend.server)):
            return
        await self._turn.acquire()
        backend.pause()
        try:
            await self._bring_back(model, backend, server, fields, wanted)
        except asyncio.CancelledError:
            self._interrupted.put_nowait((backend, server))
            raise
        except Exception:
            self._reopen(backend)
            raise
        self._reopen(backend)

    async def run(self) -> None:
        """Reopen each interrupted backend once its slot is free.

        A request that came sooner would get another slot, and not the part that has been read.
        """
        while True:
            backend, server = await self._interrupted.get()
            timeout = self._workspace.config.stall_timeout
            backend.note_attempt(generated=0, finished=False)
            with suppress(UpstreamError, TimeoutError):
                async with asyncio.timeout(timeout):
                    while await busy_slots(server, timeout):  # noqa: ASYNC110
                        await asyncio.sleep(POLL)
                backend.note_slots_seen()
            self._reopen(backend)

    def _reopen(self, backend: Backend) -> None:
        backend.note_progress(clock.now())
        backend.resume()
        self._turn.release()
        self._scheduler.dispatch()
        self._scheduler.on_demand()

    async def _bring_back(
        self,
        model: ServedModel,
        backend: Backend,
        server: Server,
        fields: Mapping[str, float],
        wanted: Sequence[OpenConversation],
    ) -> None:
        caches, began = backend.caches, clock.now()
        back: dict[OpenConversation, bool] = {}  # with whether its prompt may be sent again
        for each in wanted:
            if backend.server is not server or backend.state is not State.READY:
                return
            if each.thread not in caches.entries and has_room(caches, each, self._open(model)):
                if await self._restore(model, backend, each):
                    back[each] = model.trust.steps_back
                elif each.can_be_read:
                    if (generated := await self._read(backend, server, each, fields)) is None:
                        continue
                    back[each] = generated >= PAST_THE_PROMPT
            each.settled_in = caches.serial
        if not back or backend.server is not server:
            return
        # The server evicts its oldest prompt first, so the dearest is made the newest again.
        if len(back) > 1 and back[dearest := next(iter(back))] and dearest.can_be_read:
            await self._read(backend, server, dearest, fields)
        log.info(
            "%s: brought back the caches of %d conversation%s, %s tokens, in %.1f s",
            *(backend.label, len(back), "s" * (len(back) > 1)),
            *(f"{sum(each.tokens for each in back):,}", clock.now() - began),
        )

    async def _restore(self, model: ServedModel, backend: Backend, each: OpenConversation) -> bool:
        launch = backend.plan.launch
        if each.can_be_read and launch and launch.args.always_drafts():
            return False  # a slot file lacks the drafter's cache, and reading fills that too
        tokens = await self._handoffs.restore(model, backend, each.thread)
        if tokens:
            self._record(backend, each, backend.caches.begin_task(), tokens, handed_off=True)
        return tokens > 0

    async def _read(
        self, backend: Backend, server: Server, each: OpenConversation, fields: Mapping[str, float]
    ) -> int | None:
        """The tokens generated, where the server tells them. None where it failed."""
        assert each.recall
        timeout = self._workspace.config.prefill_timeout
        task, body = backend.caches.begin_task(), await asyncio.to_thread(each.recall.body)
        try:
            generated = await read_prompt(server, each.recall.path, body, fields, timeout)
        except UpstreamError as error:
            each.failures += 1
            log.warning("%s: a conversation was not read again: %s.", backend.label, error)
            return None
        if backend.server is server:
            self._record(backend, each, task, each.tokens, handed_off=False)
        return generated

    def _record(
        self, backend: Backend, each: OpenConversation, task: int, tokens: int, *, handed_off: bool
    ) -> None:
        match, turn = each.match, each.situation.turn
        entry = Cached(match.thread, match.conversation, turn, each.tokens, tokens, each.used)
        entry.handed_off, entry.recall = handed_off, each.recall
        backend.caches.record(entry, match.head, task)
        backend.note_progress(clock.now())
        self._handoffs.files.discard(each.thread)

    def _open(self, model: ServedModel) -> list[OpenConversation]:
        conversations = self._models.get(model)
        return conversations.dearest_first(clock.now()) if conversations else []


def _home(
    model: ServedModel, each: OpenConversation, now: float, offered: Backend | None = None
) -> Backend | None:
    """The running backend that the conversation's next turn is likeliest to go to."""
    pin = each.situation.pin
    profiles = [pin] if pin else [name for name in model.hosts if not model.is_pinned_only(name)]
    hosts = [host.backend for name in profiles for host in model.hosts.get(name, ())]
    if offered and not pin:
        hosts.append(offered)

    def is_usable(backend: Backend) -> bool:
        launch, is_awake = backend.plan.launch, not backend.is_asleep(now)
        is_open = backend.state is State.READY and backend.cutoff is None
        return is_open and is_awake and launch is not None and not launch.logs_prompts

    def likelihood(backend: Backend) -> tuple[bool, bool, bool, float]:
        takes_unrouted = backend.plan.baseline and not each.is_routed
        served_it = backend.name == each.backend
        return takes_unrouted, backend is offered, served_it, model.worth(backend)

    return max(filter(is_usable, hosts), key=likelihood, default=None)
