"""Idle work on the virtual clock: it does the jobs that the search asks for."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from random import Random

from draftgate.bench.simulator import head
from draftgate.bench.simulator.machine import BATCH, Cache, Machine, Start
from draftgate.bench.simulator.scenario import OFF, Scenario
from draftgate.bench.simulator.workload import Dice, Request, Text
from draftgate.policy.router import Router
from draftgate.policy.types import Content, Observation, Profile, Situation
from draftgate.search import Candidate, budget, requests
from draftgate.search.answers import CHECKED_TOKENS
from draftgate.search.audit import Audit
from draftgate.search.jobs import AnswerCheck, Pass, Replay, Step, Task
from draftgate.search.planner import Planner
from draftgate.search.served import Part, divide

STILL_OPEN = 3600.0  # seconds since a conversation's last turn
SPELL_SECONDS, STALL_SECONDS = 60.0, 15.0
STAND_IN_DEPTHS, STAND_IN_ANSWER = (256, 512, 1024, 2048, 4096, 8192), 256  # tokens


class _Arrival(Exception):
    """A request has come, and cancels the work."""


def profile_of(scenario: Scenario, name: str) -> Profile:
    table = scenario.profiles.get(name)
    return Profile(name, name == OFF, table.max_context, table.turns) if table else Profile(name)


class IdleWork:
    def __init__(self, scenario: Scenario, router: Router, seed: int) -> None:
        self._scenario, self._router, self._seed = scenario, router, seed
        command, *others = map(self.candidate, scenario.listed)
        self.planner = Planner(command, (head.HEAD, head.NGRAM) if scenario.head else (), others)
        self.audit = Audit()
        self.passes, self.seconds = 0, 0.0  # of all its work
        self._random = Random(f"replays {seed}")
        self._now = self._until = 0.0

    def candidate(self, name: str) -> Candidate:
        derived = name not in self._scenario.profiles and head.config_named(name)
        return derived or Candidate(name)

    def saw(self, request: Request, parts: Sequence[Part], starts: Sequence[Start]) -> None:
        served = divide(request, request.situation, parts)
        held_up = sum([start.load + start.saving + start.handoff for start in starts])
        self.audit.add_wait(held_up, by_idle_work=starts[0].held_up > 0)
        self.audit.add(served, by_idle_work=starts[0].held_up > 0)
        self.planner.saw(served.request, served.on)

    def tune(self, machine: Machine) -> None:
        """A whole search on stand-ins, before the first request."""
        offered = []
        for key, (depth, code) in enumerate(product(STAND_IN_DEPTHS, (False, True)), 10**9):
            situation = Situation(key, depth, content=Content.CODE if code else Content.PROSE)
            text = Text(self._scenario, self._seed, key)
            body = text.request(situation, depth, STAND_IN_ANSWER, code, self._random)
            offered.append(requests.Request(body, situation, depth // 8, STAND_IN_ANSWER))
        self.planner.offer_stand_ins(offered)
        self._until = math.inf
        while tasks := self.planner.tasks(self.audit):
            self._run(machine, tasks[0])
        self._settle(machine, {})
        self.seconds = 0.0

    def use(self, machine: Machine, now: float, until: float) -> None:
        """The time until the next request."""
        idle_after = self._scenario.idle_after
        if idle_after is None or now + idle_after >= until:
            return
        open_ = machine.open_conversations(now - STILL_OPEN)
        deepest = max([cache.tokens for cache in open_.values()], default=0)
        at_risk = machine.load_seconds + self._router.reading_seconds(self._winner, deepest)
        self._now, self._until = now + idle_after, until

        def due() -> tuple[Task, budget.Wait] | None:
            is_out = not machine.is_resident(self._winner)
            tasks = self.planner.tasks(self.audit, winner_is_out=is_out)
            return budget.next_task(tasks, self.audit.totals, idle_after, at_risk, self._now - now)

        try:
            while (found := due()) and now + found[1].seconds < until:
                self._now = max(self._now, now + found[1].seconds + 1e-6)
                while (found := due()) and now + found[1].seconds <= self._now:
                    self._run(machine, found[0])
                    if found[0].step is Step.RETURN:
                        break
                self._settle(machine, open_)
        except _Arrival:
            self._publish(machine)
            machine.stop_all_but(*machine.profiles if machine.is_resident(self._winner) else ())

    @property
    def _winner(self) -> str:
        return head.name_of(self.planner.winner)

    def _run(self, machine: Machine, task: Task) -> None:
        for job in self.planner.run(task, self.audit):
            if isinstance(job, Pass):
                self._pass(machine, job)
            else:
                self._check(machine, job)

    def _settle(self, machine: Machine, open_: dict[int, Cache]) -> None:
        winner = self._winner
        self._publish(machine)
        machine.stop_all_but(*machine.profiles)
        self._load(machine, winner)
        for key, cache in open_.items():
            if self._now - cache.used < STILL_OPEN:
                self._spend(cache.tokens * machine.prefill_pace(winner, 1))
                machine.keep(winner, key, replace(cache, blind=False))

    def _publish(self, machine: Machine) -> None:
        self.planner.end_spell()
        self._router.add_profile(profile_of(self._scenario, self._winner))
        machine.profiles = list(dict.fromkeys([*self._scenario.listed, self._winner]))
        machine.winner = self._winner if self.planner.has_measured else None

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

    def _pass(self, machine: Machine, job: Pass) -> None:
        name = head.name_of(job.candidate)
        self.passes += 1
        self._load(machine, name, job.new_process)
        machine.drop_caches(name)  # the replays take the slots
        held: dict[int, int] = {}  # tokens, by conversation
        for group in job.groups:
            results = []
            for replay in group:
                request = replay.request
                cached = 0 if replay.cold else held.get(request.conversation, 0)
                results.append(self._replay(machine, name, replay, cached, len(group)))
                held[request.conversation] = request.situation.context
            self._spend(max([seen.prefill_seconds + seen.decode_seconds for seen in results]))
            for replay, seen in zip(group, results, strict=True):
                replay.seen = seen
                if name in machine.profiles and seen.generated:
                    self._router.seed(name, replay.request.situation, seen)
            if not all(seen.generated for seen in results):
                return

    def _replay(
        self, machine: Machine, name: str, replay: Replay, cached: int, streams: int
    ) -> Observation:
        assert isinstance(replay.request.body, Request)
        request, random = replace(replay.request.body, answer=replay.max_tokens), self._random
        read = max(1, request.situation.context - cached)
        luck = machine.speeds.luck(name, request, Dice(random.gauss(), random.gauss()))
        prefill = streams * machine.reading_seconds(name, read, random.gauss()) * self._slowing()
        if replay.prefill_limit and prefill > replay.prefill_limit:
            read = int(read * replay.prefill_limit / prefill) // BATCH * BATCH
            return Observation(read, cached, replay.prefill_limit, finished=False)
        decode, steps = machine.decode_seconds(name, request, streams), request.answer - 1
        decode *= luck.time * self._slowing(prefill) * steps / request.answer
        decode += STALL_SECONDS * (random.random() < self._scenario.stalls)
        if is_cut := bool(replay.decode_limit and decode > replay.decode_limit):
            assert replay.decode_limit
            steps, decode = int(steps * replay.decode_limit / decode), replay.decode_limit
        timings = read, cached, prefill, steps + 1, decode, *luck.drafts(steps)
        return Observation(*timings, concurrency=streams, finished=not is_cut)

    def _slowing(self, ahead: float = 0.0) -> float:
        if not self._scenario.slow_spells:
            return 1.0
        spell = Random(f"spell {self._seed} {(self._now + ahead) // SPELL_SECONDS}")
        return 2.0 if spell.random() < self._scenario.slow_spells else 1.0

    def _check(self, machine: Machine, job: AnswerCheck) -> None:
        """It takes its time, and finds no fault: the simulator has no text."""
        for name in (head.name_of(job.candidate), OFF):
            self._load(machine, name)
            machine.drop_caches(name)
            for each in job.requests:
                assert isinstance(each.body, Request)
                tokens = min(each.answer, CHECKED_TOKENS)
                self._spend(machine.reading_seconds(name, each.situation.context, 0))
                self._spend(tokens * machine.pace(name, each.body, 0, 1))
        job.faults = []
