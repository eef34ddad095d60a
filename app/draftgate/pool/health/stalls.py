"""Tell a frozen server from a busy one. /health stays 200 for both, and a prefill is silent too."""

from dataclasses import dataclass

from draftgate import clock
from draftgate.config.schema import Config
from draftgate.engine.client.server import Server
from draftgate.engine.client.slots import BusySlot, busy_slots
from draftgate.engine.client.upstream import NoSocket, UpstreamError
from draftgate.pool.backends.backend import Backend
from draftgate.pool.queue.lease import Lease
from draftgate.pool.queue.scheduler import Scheduler


@dataclass(slots=True)
class _Task:
    """What a slot is working on. It is followed even after its client has given up."""

    decoded: int
    since: float
    decoding: bool


class StallDetector:
    def __init__(self, backend: Backend, server: Server, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._backend = backend
        self._server = server
        self._tasks: dict[object, _Task] = {}
        self._deaf_since: float | None = None  # /slots has not answered
        self._deaf_while_reading = False

    async def stalled_for(self, config: Config, tick: float, patience: float) -> float | None:
        """Seconds without progress, once they are more than honest work would take."""
        backend, began = self._backend, clock.now()
        quiet = [lease for lease in self._leases() if began - lease.progressed > tick]
        if not (quiet or self._tasks or backend.stuck_on_a_slot) and self._deaf_since is None:
            return None
        reading = self._is_reading()
        if self._server.dialect.has_native_routes:
            try:
                slots = await busy_slots(self._server, patience)
            except NoSocket:
                raise
            except UpstreamError as error:
                self._tasks.clear()
                if error.status is not None:
                    backend.note_answer()
                elif self._deaf_since is None:
                    self._deaf_since, self._deaf_while_reading = began, reading
            else:
                self._deaf_since = None
                backend.note_slots_seen()
                self._follow(slots, quiet, reading or self._is_reading() or backend.attached)
        now = clock.now()
        frozen = (now - task.since for task in self._tasks.values() if task.decoding)
        if (longest := max(frozen, default=0)) > config.stall_timeout:
            return longest
        return self._deaf_for(config, now) or self._quiet_for(config, now)

    def _leases(self) -> list[Lease]:
        leases = self._scheduler.leases_on(self._backend)
        return [lease for lease in leases if not lease.held_by_client]

    def _is_reading(self) -> bool:
        """Whether a prefill may be under way, which holds up every request's tokens."""
        backend = self._backend
        unseen = backend.pauses > 0 or backend.left_reading
        return unseen or any(not lease.decoding for lease in self._scheduler.leases_on(backend))

    def _follow(self, slots: list[BusySlot], quiet: list[Lease], reading: bool) -> None:
        now, before, self._tasks = clock.now(), self._tasks, {}
        for key, decoded in slots:
            # During a prefill the count may still be that of the slot's last task.
            task = before.get(key) or _Task(decoded, now, not reading)
            if decoded != task.decoded:
                task = _Task(decoded, now, task.decoding or decoded > task.decoded)
            if quiet or (key in before and task.since < now):
                self._tasks[key] = task
        # Tokens may be generated and not sent: an unstreamed reply, a tool call held back.
        if any(
            task.decoding and task.since == now and key in before
            for key, task in self._tasks.items()
        ):
            for lease in quiet:
                lease.progressed = now

    def _deaf_for(self, config: Config, now: float) -> float | None:
        since = self._deaf_since
        if since is None or self._backend.progressed > since:
            self._deaf_since = None
            return None
        is_reading = self._deaf_while_reading and not self._backend.stuck_on_a_slot
        limit = config.prefill_timeout if is_reading else config.stall_timeout
        return now - since if now - since > limit else None

    def _quiet_for(self, config: Config, now: float) -> float | None:
        """By the requests alone, which is all there is to go by without /slots."""
        leases = self._leases()
        if not leases:
            return None
        if not self._is_reading():
            quiet = now - min(lease.progressed for lease in leases)
            return quiet if quiet > config.stall_timeout else None
        for lease in leases:
            lease.progressed = now if lease.decoding else lease.progressed
        waiting = [lease.progressed for lease in leases if not lease.decoding] or [now]
        quiet = now - max(*waiting, self._backend.progressed)
        return quiet if quiet > config.prefill_timeout else None
