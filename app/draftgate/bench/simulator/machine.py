"""The simulated box: how fast it really is, which processes run, and what they hold."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from draftgate.bench.simulator.scenario import OFF, Episode, Scenario
from draftgate.bench.simulator.speeds import Speeds
from draftgate.bench.simulator.workload import Request
from draftgate.policy.types import HeldCache, Option, Snapshot

BATCH = 2048  # llama-server reports prefill progress once a batch, by default of this size
HANDOFF_SECONDS = 0.1
HANDOFF_SPEED = 20_000  # tokens a second
READ_NOISE = 0.03  # of a measured prefill
MOST_PROCESSES = 64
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
    held_up: float = 0.0  # the part of its load and prefill that idle work caused


class Machine:
    def __init__(self, scenario: Scenario, slots: int, order: list[str], seed: int = 0) -> None:
        """Starts with as many of the profiles in `order` as fit."""
        self.scenario, self.speeds = scenario, Speeds(scenario, seed)
        self.swaps = 0
        self._slots = slots
        self._room = scenario.processes or MOST_PROCESSES
        # By resident backend, least recently used first; so are its conversations.
        backends = list(dict.fromkeys(map(self._backend, order)))[: self._room]
        self._caches: dict[str, dict[int, Cache]] = {backend: {} for backend in backends[::-1]}
        self._saved: dict[int, int] = {}
        self._dropped: dict[int, int] = {}  # tokens that idle work took from each conversation
        self._emptied = False  # idle work left a process unloaded
        self._running: Counter[str] = Counter()
        self._episodes: list[Episode] = []  # of the machine, under way
        self.profiles = list(order)  # that requests can be sent to
        self.winner: str | None = None  # once replays have chosen
        self.ahead: Counter[str] = Counter()  # requests passed over for want of a slot, by backend
        self.queued = 0
        self.streams = 0
        self.clients = 1  # streams that there will be once all have been sent
        self.served = 0  # the index of the latest request

    def _backend(self, profile: str) -> str:
        return OFF if self.scenario.toggle else profile

    def pace(self, profile: str, request: Request, generated: float, streams: int) -> float:
        """True mean seconds per token."""
        situation, shares = request.situation, 1
        if self.scenario.time_sliced and (own := self._running[self._backend(profile)]):
            streams, shares = own, sum(map(bool, self._running.values()))
        speed = self.speeds.table(profile).speed(
            situation.context + generated, situation.turn > 0, request.code, streams, self.served
        )
        for episode in self.scenario.episodes:
            # Hard text is as hard when it is replayed, while a slow machine has recovered.
            is_hard = episode.profile == profile and episode.covers(request.index)
            speed *= episode.speed if is_hard or episode in self._episodes else 1.0
        return shares * (1 + self.scenario.slowing * (situation.context - 2048) / 100_000) / speed

    def prefill_pace(self, profile: str, streams: int) -> float:
        speed = self.speeds.table(profile).prefill or self.scenario.prefill
        for episode in self._episodes:
            speed *= episode.speed
        return streams / speed

    def reading_seconds(self, profile: str, tokens: int, draw: float) -> float:
        """As one measurement finds it. `draw` is a standard normal."""
        seconds = self.scenario.overhead + tokens * self.prefill_pace(profile, 1)
        return seconds * math.exp(READ_NOISE * draw)

    def next_change(self, profile: str, request: Request, generated: float) -> int:
        """How far into its answer a request keeps the speed that it has."""
        rows = self.speeds.table(profile).decode
        edges = [row.above - request.situation.context for row in rows]
        return min([request.answer, *(edge for edge in edges if edge > generated)])

    def decode_seconds(self, profile: str, request: Request, streams: int) -> float:
        """Of its whole answer, before its luck."""
        total, generated = 0.0, 0
        while generated < request.answer:
            change = self.next_change(profile, request, generated)
            pace = self.pace(profile, request, generated, streams)
            total, generated = total + (change - generated) * pace, change
        return total

    def receive(self, request: Request) -> None:
        """A cache is of use only as far as the new prompt agrees with it."""
        self.served, key = request.index, request.situation.conversation
        episodes = self.scenario.episodes
        self._episodes = [e for e in episodes if e.profile is None and e.covers(request.index)]
        agrees = request.situation.context - request.fresh
        for caches in self._caches.values():
            if key in caches:
                caches[key].tokens = min(caches[key].tokens, agrees)
        for sizes in (self._saved, self._dropped):
            if key in sizes:
                sizes[key] = min(sizes[key], agrees)

    def take_slot(self, profile: str) -> bool:
        """Whether one is free. If not, the request counts as waiting for it."""
        backend = self._backend(profile)
        if self._running[backend] < self._slots:
            return True
        self.ahead[backend] += 1
        return False

    def blocked(self, profile: str) -> bool:
        """Whether it must wait for requests to end on a process that it would replace."""
        return any(self._running[backend] for backend in self._evicts(self._backend(profile)))

    def snapshot(self, now: float, request: Request, leaving: str | None, held: int) -> Snapshot:
        """The pool as it would be without the attempt on `leaving`, which holds `held` tokens."""
        key, handoff = request.situation.conversation, self.scenario.handoff
        own = self._backend(leaving) if leaving else None
        cached = {b: caches[key].tokens for b, caches in self._caches.items() if key in caches}
        if own:
            cached[own] = held
        most = max([self._saved.get(key, 0), *cached.values()]) if handoff else 0
        options = []
        for name in self.profiles:
            backend = self._backend(name)
            here, waiting = cached.get(backend, 0), self.ahead.get(backend, 0)
            running = self._running[backend] - (backend == own)
            option = Option(
                name, backend, backend in self._caches, self._slots, running, waiting, here
            )
            option.movable, option.handoff = most if most > here else 0, handoff
            option.evicts = self._evicts(backend)
            options.append(option)
        others = self._held(now, key) if any(option.evicts for option in options) else []
        return Snapshot(now, options, self.streams - bool(own), self.queued, others, self.winner)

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
        backend, key = self._backend(profile), request.situation.conversation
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
        if self._dropped or self._emptied:
            lost = max(0, self._dropped.pop(key, 0) - start.cached)
            start.held_up = lost * self.prefill_pace(profile, 1) + start.load * self._emptied
            self._emptied = False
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
        backend, key = self._backend(profile), request.situation.conversation
        self._running[backend] -= 1
        self.streams -= 1
        self._caches[backend].pop(key, None)
        if cache.tokens:
            self._caches[backend][key] = cache

    # What idle work does to it.

    @property
    def load_seconds(self) -> float:
        return 0.0 if self.scenario.toggle else self.scenario.load

    def open_conversations(self, since: float) -> dict[int, Cache]:
        """The last few that were used since then."""
        held = [item for caches in self._caches.values() for item in caches.items()]
        recent = sorted([i for i in held if i[1].used >= since], key=lambda i: i[1].used)
        return dict(recent[-TRACKED_CACHES:])

    def is_resident(self, profile: str) -> bool:
        return self._backend(profile) in self._caches

    def drop_caches(self, profile: str) -> None:
        caches = self._caches[self._backend(profile)]
        self._dropped |= {key: cache.tokens for key, cache in caches.items()}
        caches.clear()

    def make_room(self, profile: str) -> None:
        """Stops its own process if that runs, and otherwise any that it would replace."""
        backend = self._backend(profile)
        for other in (backend,) if backend in self._caches else self._evicts(backend):
            self._unload(other)

    def bring_up(self, profile: str) -> None:
        self._caches[self._backend(profile)], self._emptied = {}, False

    def keep(self, profile: str, conversation: int, cache: Cache) -> None:
        self._caches[self._backend(profile)][conversation] = cache

    def stop_all_but(self, *profiles: str) -> None:
        for backend in self._caches.keys() - set(map(self._backend, profiles)):
            self._unload(backend)

    def _unload(self, backend: str) -> None:
        self.drop_caches(backend)
        del self._caches[backend]
        self._emptied = True
