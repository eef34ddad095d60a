"""The simulated box: how fast it really is, which processes run, and what they hold."""

from dataclasses import dataclass
from itertools import islice

from draftgate.bench.simulator.scenario import OFF, Scenario
from draftgate.bench.simulator.workload import Request
from draftgate.routing.types import HeldCache, Option, Snapshot

BATCH = 2048  # llama-server reports prefill progress once a batch, by default of this size
HANDOFF_SECONDS = 0.1
HANDOFF_SPEED = 20_000  # tokens a second
SLOWING = (39.8 / 32.8 - 1) / (254 * 1024)  # more time for each token of depth, as one report has
TRACKED_CACHES = 8  # on each process, that the pool tells the policy of


def handoff_seconds(tokens: int) -> float:
    return HANDOFF_SECONDS + tokens / HANDOFF_SPEED


@dataclass(slots=True)
class Cache:
    tokens: int
    turn: int
    used: float
    blind: bool  # it came by hand-off, so a drafter has not seen all of it


@dataclass(slots=True)
class Start:
    """What it took to get a request onto a process."""

    cached: int
    blind: bool = False
    load: float = 0.0
    saving: float = 0.0  # other conversations' caches
    handoff: float = 0.0


class Machine:
    def __init__(self, scenario: Scenario, slots: int, order: list[str]) -> None:
        """Starts with as many of the profiles in `order` as fit."""
        self.scenario = scenario
        self.swaps = 0
        self._slots = slots
        self._backend = {name: OFF if scenario.toggle else name for name in scenario.profiles}
        backends = list(dict.fromkeys(self._backend[name] for name in order))
        self._room = scenario.processes or len(scenario.profiles)
        # By resident backend, least recently used first; so are its conversations.
        self._caches: dict[str, dict[int, Cache]] = {b: {} for b in backends[: self._room][::-1]}
        self._saved: dict[int, int] = {}
        self._running = dict.fromkeys(self._backend.values(), 0)
        self.streams = 0
        self.clients = 1  # streams that there will be once all have been sent

    def pace(self, profile: str, request: Request, generated: float, streams: int) -> float:
        """True mean seconds per token."""
        situation, shares = request.situation, 1
        if self.scenario.time_sliced and (own := self._running[self._backend[profile]]):
            streams, shares = own, sum(map(bool, self._running.values()))
        speed = self.scenario.profiles[profile].speed(
            situation.context + generated, situation.turn > 0, request.code, streams, request.index
        )
        return shares * (1 + SLOWING * (situation.context - 2048)) / speed

    def prefill_pace(self, profile: str, streams: int) -> float:
        return streams / (self.scenario.profiles[profile].prefill or self.scenario.prefill)

    def next_change(self, profile: str, request: Request, generated: float) -> int:
        """How far into its answer a request keeps the speed that it has."""
        rows = self.scenario.profiles[profile].decode
        edges = [row.above - request.situation.context for row in rows]
        return min([request.answer, *(edge for edge in edges if edge > generated)])

    def blocked(self, profile: str) -> bool:
        """Whether it must wait for requests to end on a process that it would replace."""
        return any(self._running[backend] for backend in self._evicts(self._backend[profile]))

    def snapshot(self, now: float, request: Request, leaving: str | None, held: int) -> Snapshot:
        """The pool as it would be without the attempt on `leaving`, which holds `held` tokens."""
        key, handoff = request.situation.conversation, self.scenario.handoff
        own = self._backend[leaving] if leaving else None
        cached = {b: caches[key].tokens for b, caches in self._caches.items() if key in caches}
        if own:
            cached[own] = held
        most = max([self._saved.get(key, 0), *cached.values()]) if handoff else 0
        options = []
        for name, backend in self._backend.items():
            here = cached.get(backend, 0)
            running = self._running[backend] - (backend == own)
            option = Option(name, backend, backend in self._caches, self._slots, running, 0, here)
            option.movable, option.handoff = most if most > here else 0, handoff
            option.evicts, option.batch = self._evicts(backend), BATCH
            options.append(option)
        others = self._held(now, key) if len(self._caches) < len(self._running) else []
        return Snapshot(now, options, self.streams - bool(own), held=others)

    def _held(self, now: float, own: int) -> list[HeldCache]:
        """A swap saves what the slots hold, where hand-off works; older caches are lost."""
        handoff = self.scenario.handoff
        return [
            HeldCache(key, backend, cache.tokens, cache.turn, now - cache.used, handoff)
            for backend, caches in self._caches.items()
            for key, cache in islice(
                reversed(caches.items()), self._slots if handoff else TRACKED_CACHES
            )
            if key != own
        ]

    def _evicts(self, backend: str) -> tuple[str, ...]:
        if backend in self._caches or len(self._caches) < self._room:
            return ()
        return (next(iter(self._caches)),)

    def start(self, profile: str, request: Request, reread: bool) -> Start:
        backend, key = self._backend[profile], request.situation.conversation
        held = [caches[key].tokens for caches in self._caches.values() if key in caches]
        most = max([self._saved.pop(key, 0), *held])
        start = Start(0)
        if backend not in self._caches:
            start.load = self.scenario.load
            for evicted in self._evicts(backend):
                start.saving = self._stop(evicted, key)
        caches = self._caches[backend] = self._caches.pop(backend, {})
        if cache := caches.get(key):
            start.cached, start.blind = cache.tokens, cache.blind
        if self.scenario.handoff and most > start.cached and not reread:
            start.cached, start.blind, start.handoff = most, True, handoff_seconds(most)
        self._running[backend] += 1
        self.streams += 1
        return start

    def _stop(self, backend: str, own: int) -> float:
        self.swaps += 1
        caches, seconds = self._caches.pop(backend), 0.0
        for key in islice(reversed(caches), self._slots if self.scenario.handoff else 0):
            if key != own:
                self._saved[key] = caches[key].tokens
                seconds += handoff_seconds(caches[key].tokens) / 2
        return seconds

    def end(self, profile: str, request: Request, cache: Cache) -> None:
        backend, key = self._backend[profile], request.situation.conversation
        self._running[backend] -= 1
        self.streams -= 1
        self._caches[backend].pop(key, None)
        if cache.tokens:
            self._caches[backend][key] = cache
