"""Ways to choose a profile: the policy, and what it is measured against."""

import math
from collections.abc import Iterator
from itertools import product
from random import Random

from draftgate.bench.simulator.attempt import Attempt
from draftgate.bench.simulator.idle import IdleWork, profile_of
from draftgate.bench.simulator.machine import Machine, Start
from draftgate.bench.simulator.scenario import OFF, Scenario
from draftgate.bench.simulator.workload import DRAFT_NOISE, OFF_NOISE, Request
from draftgate.policy.router import Router
from draftgate.policy.types import Content, Decision, Observation, Reason, Situation
from draftgate.search.served import Part

HAND_RULE_CONTEXT = 4096
PROBE_PROMPT, PROBE_ANSWER = 512, 32
TUNE_DEPTHS, TUNE_ANSWER = (512, 2048, 8192, 32_768), 128


class Strategy:
    """Always the first profile of `order`. Subclasses choose better."""

    watches = False  # it reviews running attempts
    free = False  # switching costs it nothing

    def __init__(self, order: list[str]) -> None:
        self.order = order  # in which profiles are loaded at the start

    def prepare(self, machine: Machine) -> float:
        """Returns the seconds that it adds to start-up."""
        return 0.0

    def choose(self, request: Request, machine: Machine, now: float) -> Decision:
        return Decision(self.order[0], Reason.PINNED)

    def begin(self, attempt: Attempt) -> None:
        pass

    def review(self, attempt: Attempt, machine: Machine, now: float) -> Decision | None:
        return None

    def end(self, attempt: Attempt) -> None:
        pass

    def rest(self, machine: Machine, now: float, until: float) -> float:
        """No request comes until then. Returns the seconds of that time that it uses."""
        return 0.0


class HandRule(Strategy):
    """One drafter, but off past 4096 tokens and on follow-ups."""

    def choose(self, request: Request, machine: Machine, now: float) -> Decision:
        situation = request.situation
        drafts = situation.turn == 0 and situation.context <= HAND_RULE_CONTEXT
        return Decision(self.order[0] if drafts else OFF, Reason.RULE)


class Ideal(Strategy):
    """Knows the table, the true content and the answer's length, but not a run's luck."""

    free = True

    def choose(self, request: Request, machine: Machine, now: float) -> Decision:
        def seconds(profile: str) -> float:
            reading = request.fresh * machine.prefill_pace(profile, machine.clients)
            return reading + machine.decode_seconds(profile, request, machine.clients)

        return Decision(min(self.order, key=seconds), Reason.BEST)


class Policy(Strategy):
    """The router that serves, told only what the gateway would tell it."""

    watches = True

    def __init__(self, scenario: Scenario, seed: int) -> None:
        super().__init__(scenario.listed)
        self._random = Random(f"start {seed}")
        self.router = Router([profile_of(scenario, name) for name in self.order])
        self.idle = IdleWork(scenario, self.router, seed)
        self._attempts: dict[int, list[tuple[Part, Start]]] = {}  # of each request

    def prepare(self, machine: Machine) -> float:
        scenario = machine.scenario
        self.router.observe_load(self.order[0], scenario.load)
        self.machine = machine
        if scenario.tuned:
            self.idle.tune(machine)
            for profile, (depth, code, streams) in product(self.order, _tune_grid(scenario)):
                self._measure(machine, profile, (depth, TUNE_ANSWER), code, streams)
        elif scenario.probe:
            seconds = self._measure(machine, OFF, (PROBE_PROMPT, PROBE_ANSWER), False, 1)
            fits = scenario.toggle or OFF in self.order[: scenario.processes]
            return seconds + (0.0 if fits else scenario.load)
        return 0.0

    def _measure(
        self, machine: Machine, profile: str, size: tuple[int, int], code: bool, streams: int
    ) -> float:
        prompt, answer = size
        situation = Situation(0, prompt, content=Content.CODE if code else Content.PROSE)
        pace = machine.pace(profile, Request(situation, prompt, answer, code, {}, []), 0, streams)
        pace *= math.exp(self._random.gauss(0, OFF_NOISE if profile == OFF else DRAFT_NOISE))
        pace /= 1.0 if machine.scenario.tuned else machine.scenario.probe_speed
        prefill = streams * machine.reading_seconds(profile, prompt, self._random.gauss())
        seen = Observation(prompt, 0, prefill, answer, (answer - 1) * pace, concurrency=streams)
        self.router.seed(profile, situation, seen, probe=not machine.scenario.tuned)
        return prefill + answer * pace

    def choose(self, request: Request, machine: Machine, now: float) -> Decision:
        return self.router.decide(request.situation, machine.snapshot(now, request, None, 0))

    def begin(self, attempt: Attempt) -> None:
        start = attempt.start
        self.router.begin(attempt.request.situation, attempt.decision)
        if start.load:
            self.router.observe_load(attempt.decision.profile, start.load)
        if start.handoff:
            self.router.observe_handoff(start.cached, start.handoff)

    def review(self, attempt: Attempt, machine: Machine, now: float) -> Decision | None:
        request, decision = attempt.request, attempt.decision
        progress = attempt.progress()
        if not self.router.is_worried(request.situation, decision, progress):
            return None
        snapshot = machine.snapshot(now, request, decision.profile, attempt.held)
        return self.router.review(request.situation, decision, progress, snapshot)

    def end(self, attempt: Attempt) -> None:
        seen = attempt.observation()
        self.router.observe(attempt.request.situation, attempt.decision, seen)
        request, start, profile = attempt.request, attempt.start, attempt.decision.profile
        lost = max(0, request.situation.context - request.fresh - start.cached)
        part = Part(self.idle.candidate(profile), profile == self.order[0], seen, lost)
        self._attempts.setdefault(request.index, []).append((part, start))
        if attempt.done:
            self.idle.saw(request, *zip(*self._attempts.pop(request.index), strict=True))

    def rest(self, machine: Machine, now: float, until: float) -> float:
        before = self.idle.seconds
        self.idle.use(machine, now, until)
        return self.idle.seconds - before


def _tune_grid(scenario: Scenario) -> Iterator[tuple[int, bool, int]]:
    yield from product(TUNE_DEPTHS, (False, True), [1])
    yield from product(TUNE_DEPTHS[:1], [False], sorted(set(scenario.clients) - {1}))
