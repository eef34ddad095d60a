"""Serve a list of requests by one strategy, from event to event on a virtual clock."""

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import islice

from draftgate.bench.simulator.attempt import TINY, Attempt
from draftgate.bench.simulator.machine import Cache, Machine
from draftgate.bench.simulator.scenario import Scenario, Workload
from draftgate.bench.simulator.strategies import Strategy
from draftgate.bench.simulator.workload import Request
from draftgate.routing.types import Decision, Reason

REVIEW_SECONDS = 0.25
# To save work, an attempt is reviewed less often as it ages. That can only delay a rescue.
REVIEW_SLACK = 0.3
LOOK_AHEAD = 64  # requests, for one whose conversation is not busy


@dataclass(slots=True)
class Run:
    seconds: float = 0.0  # the sum of the requests' latencies
    swaps: int = 0
    moves: int = 0
    starts: dict[int, tuple[str, Reason]] = field(default_factory=dict)  # by request
    latencies: dict[int, float] = field(default_factory=dict)


@dataclass(slots=True)
class _Waiting:
    request: Request
    decision: Decision
    before: int
    arrived: float


def serve(
    scenario: Scenario, workload: Workload, requests: list[Request], strategy: Strategy
) -> Run:
    if strategy.free:
        scenario = scenario.varied(toggle=True, time_sliced=False)
    slots = max(workload.interleaved, *scenario.clients)
    return _Engine(Machine(scenario, slots, strategy.order), requests, strategy).run()


class _Engine:
    def __init__(self, machine: Machine, requests: list[Request], strategy: Strategy) -> None:
        self._machine, self._strategy = machine, strategy
        self._unsent = deque(requests)
        self._waiting: deque[_Waiting] = deque()  # for a process to drain, so that it can go
        self._running: list[Attempt] = []
        self._now = 0.0
        self._run = Run(seconds=strategy.prepare(machine))

    def run(self) -> Run:
        self._dispatch()
        while self._running:
            step = min(
                min(attempt.steady_for(self._machine), attempt.review_at - self._now)
                for attempt in self._running
            )
            self._now += step
            for attempt in self._running:
                attempt.advance(step, self._machine.streams)
            for attempt in list(self._running):
                if attempt.done:
                    self._end(attempt)
                    self._run.latencies[attempt.request.index] = self._now - attempt.arrived
                elif attempt.review_at - self._now < TINY:
                    self._review(attempt)
            self._dispatch()
        self._run.seconds += sum(self._run.latencies.values())
        self._run.swaps = self._machine.swaps
        return self._run

    def _dispatch(self) -> None:
        while True:
            while self._waiting and not self._machine.blocked(self._waiting[0].decision.profile):
                self._begin(self._waiting.popleft())
            if self._waiting or (request := self._next_request()) is None:
                return
            decision = self._strategy.choose(request, self._machine, self._now)
            self._run.starts[request.index] = decision.profile, decision.reason
            self._waiting.append(_Waiting(request, decision, 0, self._now))

    def _next_request(self) -> Request | None:
        if not self._unsent or len(self._running) >= self._unsent[0].clients:
            return None
        self._machine.clients = self._unsent[0].clients
        busy = {attempt.request.situation.conversation for attempt in self._running}
        for place, request in enumerate(islice(self._unsent, LOOK_AHEAD)):
            if request.situation.conversation not in busy:
                del self._unsent[place]
                return request
        return None

    def _begin(self, waiting: _Waiting) -> None:
        request, decision = waiting.request, waiting.decision
        start = self._machine.start(decision.profile, request, decision.reread)
        attempt = Attempt(request, decision, start, waiting.before, waiting.arrived, math.inf)
        if self._strategy.watches:
            attempt.review_at = self._now + attempt.delay + REVIEW_SECONDS
        self._running.append(attempt)
        self._strategy.begin(attempt, self._now)

    def _review(self, attempt: Attempt) -> None:
        age = attempt.prefill_seconds if attempt.unread else attempt.decode_seconds
        attempt.review_at = self._now + max(REVIEW_SECONDS, REVIEW_SLACK * age)
        if move := self._strategy.review(attempt, self._machine, self._now):
            self._end(attempt)
            self._run.moves += 1
            moved = _Waiting(attempt.request, move, int(attempt.generated), attempt.arrived)
            self._waiting.append(moved)

    def _end(self, attempt: Attempt) -> None:
        self._running.remove(attempt)
        cache = Cache(attempt.held, attempt.request.situation.turn, self._now, attempt.start.blind)
        self._machine.end(attempt.decision.profile, attempt.request, cache)
        self._strategy.end(attempt, self._now)
