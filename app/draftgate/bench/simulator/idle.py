"""The pool's idle work, on the virtual clock: it makes the visits that the search asks for."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from random import Random

from draftgate.bench.simulator import head
from draftgate.bench.simulator.machine import Cache, Machine
from draftgate.bench.simulator.scenario import OFF, Scenario
from draftgate.bench.simulator.workload import Dice, Request
from draftgate.policy.types import Observation, Situation
from draftgate.search import Candidate, Replay, Search, Visit, visit_size

STILL_OPEN = 3600.0  # seconds since a conversation's last turn


class _Arrival(Exception):
    """A request has come, and cancels the work."""


class IdleWork:
    def __init__(self, scenario: Scenario, seed: int) -> None:
        self._scenario = scenario
        typed, *others = map(self.candidate, scenario.listed)
        self.search = Search(typed, (head.HEAD, head.NGRAM) if scenario.head else (), others)
        self.search.resize(*visit_size(scenario.profiles[OFF].decode[0].speed))
        self.visits, self.seconds = 0, 0.0  # of all its work
        self._requests: dict[Hashable, Request] = {}
        self._random = Random(f"replays {seed}")
        self.replayed: list[tuple[str, Situation, Observation]] = []  # for the router to take
        self._now = self._until = 0.0

    def candidate(self, name: str) -> Candidate:
        derived = name not in self._scenario.profiles and head.config_named(name)
        return derived or Candidate(name)

    def saw(self, request: Request, profile: str, seen: Observation) -> None:
        self._requests[request.index] = request
        self.search.saw(request.index, request.situation, self.candidate(profile), seen)

    def use(
        self, machine: Machine, now: float, until: float, reading: Callable[[int], float]
    ) -> None:
        """The time until the next request. `reading` estimates the seconds to read a prompt."""
        idle_after = self._scenario.idle_after
        if idle_after is None or now + idle_after >= until:
            return
        open_ = machine.open_conversations(now - STILL_OPEN)
        deepest = max([cache.tokens for cache in open_.values()], default=0)
        stake = machine.load_seconds + reading(deepest)
        self._now, self._until = now, until
        while (start := now + self.search.idle_wait(idle_after, stake)) < until:
            self._now = max(self._now, start)
            if self._now >= until or self.search.next_visit() is None:
                return
            self._work(machine, open_, lambda: now + self.search.idle_wait(idle_after, stake))

    def _work(self, machine: Machine, open_: dict[int, Cache], due: Callable[[], float]) -> None:
        try:
            while self._now >= due() and (visit := self.search.next_visit()):
                self._visit(machine, visit)
            winner = head.name_of(self.search.winner)
            self._load(machine, winner)
            for key, cache in open_.items():
                if self._now - cache.used < STILL_OPEN:
                    self._spend(cache.tokens * machine.prefill_pace(winner, 1))
                    machine.keep(winner, key, replace(cache, blind=False))
        except _Arrival:
            self.search.interrupted()
            machine.stop_all_but(head.name_of(self.search.winner))

    def _spend(self, seconds: float) -> None:
        self.seconds += min(seconds, self._until - self._now)
        self._now += seconds
        if self._now >= self._until:
            raise _Arrival

    def _load(self, machine: Machine, name: str, anew: bool = False) -> None:
        if anew or not machine.is_resident(name):
            machine.make_room(name)
            self._spend(self._scenario.load)
            machine.bring_up(name)

    def _visit(self, machine: Machine, visit: Visit) -> None:
        name = head.name_of(visit.candidate)
        self.visits += 1
        self._load(machine, name, visit.new_process)
        machine.drop_caches(name)  # the replays take the slots
        cached = 0
        for replay in visit.replays:
            request = self._requests[replay.request]
            seen = self._replay(machine, name, replay, 0 if replay.cold else cached)
            self._spend(seen.prefill_seconds + seen.decode_seconds)
            cached = request.situation.context
            self.replayed.append((name, request.situation, seen))
            if not self.search.report(visit, replay, seen):
                return

    def _replay(self, machine: Machine, name: str, replay: Replay, cached: int) -> Observation:
        original = self._requests[replay.request]
        request = replace(original, answer=replay.max_tokens, index=machine.served)
        read = max(1, request.situation.context - cached)
        step, sampling, reading = (self._random.gauss() for _ in range(3))
        luck = machine.speeds.luck(name, request, Dice(step, sampling))
        prefill = machine.reading_seconds(name, read, reading)
        decode = (request.answer - 1) * machine.pace(name, request, 0, 1) * luck.time
        if replay.limit_seconds and prefill + decode > replay.limit_seconds:
            return Observation(prefill_seconds=replay.limit_seconds, finished=False)
        drafts = luck.drafts(request.answer - 1)
        return Observation(read, cached, prefill, request.answer, decode, *drafts)
