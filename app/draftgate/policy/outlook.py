"""What the rest of a conversation will cost, given the profile that holds its cache.

Conversations move through bands of context as the traffic has been seen to. Working back from
the deepest band gives the cost of going on from each, with a switch wherever one pays.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from draftgate.policy import rules
from draftgate.policy.speeds.features import CONTENTS, Point, encode
from draftgate.policy.speeds.knowledge import Knowledge
from draftgate.policy.speeds.traffic import Stage
from draftgate.policy.types import SMALLEST_BAND, Option
from draftgate.state.speeds import BANDS

# A plan takes too long to make for each request, so it is kept.
KEPT_PLANS = 32  # more than the kinds of traffic that one model sees at a time
PLAN_LIFE = 128  # requests at the most, so that plans follow the traffic
MID_BAND = 0.72  # of a band's upper edge: the mean depth in it
FORBIDDEN = 1e9  # seconds of a turn that a rule forbids

Layout = tuple[tuple[str, str, bool, bool], ...]  # profile, backend, hand-off, needs a swap
Key = tuple[int, bool, float, Layout]  # content, tools, load


class Prospect(NamedTuple):
    goes_on: float  # the chance of another turn
    turns: float  # how many more are expected
    seconds: dict[str, float]  # by profile, switching later where that pays


class Outlook:
    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge = knowledge
        self._plans: dict[Key, _Plan] = {}
        self._revision = 0

    def prospect(self, point: Point, stage: Stage, options: Sequence[Option]) -> Prospect:
        swaps = any(option.evicts for option in options)
        layout = tuple([(o.profile, o.backend, o.handoff, swaps) for o in options])
        # A lull does not last, and a crowd may.
        load = 2 ** (round(2 * math.log2(max(point.load, self._knowledge.traffic.load))) / 2)
        key = (point.content, stage[0], load, layout)
        if (revision := self._knowledge.revision()) != self._revision:
            self._plans, self._revision = {}, revision
        plan = self._plans.get(key)
        if plan is None or stage[2] > plan.top or self._knowledge.traffic.tick >= plan.expires:
            if len(self._plans) >= KEPT_PLANS:
                self._plans.clear()
            plan = self._plans[key] = _Plan(self._knowledge, key, stage[2])
        return plan.prospect(stage)

    def forget(self) -> None:
        self._plans.clear()


class _Plan:
    def __init__(self, knowledge: Knowledge, key: Key, band: int) -> None:
        self._knowledge = knowledge
        self._content, tools, self._load, layout = key
        tick = knowledge.traffic.tick
        self.expires = tick + min(PLAN_LIFE, 1 + tick // 5)
        self.top = min(BANDS - 1, max(band, knowledge.traffic.deepest) + 1)
        self._layout = [place for place in layout if knowledge.records[place[0]].decode.samples]
        self._names = [place[0] for place in self._layout]
        self._prospects: dict[Stage, Prospect] = {}
        # From the start of a follow-up in each band: turns, and seconds by profile.
        self._turns: dict[int, float] = {}
        self._best: dict[int, list[float]] = {}
        for index in range(self.top, -1, -1):
            self._solve(index, self._onward((tools, True, index)))

    def prospect(self, stage: Stage) -> Prospect:
        if stage not in self._prospects:
            onward = self._onward(stage)
            self._prospects[stage] = Prospect(
                sum(onward.values()),
                sum(chance * self._turns[band] for band, chance in onward.items()),
                dict(zip(self._names, self._expected(onward), strict=True)),
            )
        return self._prospects[stage]

    def _onward(self, stage: Stage) -> dict[int, float]:
        onward: dict[int, float] = {}
        for band, chance in self._knowledge.traffic.onward(stage).items():
            onward[min(band, self.top)] = onward.get(min(band, self.top), 0.0) + chance
        return onward

    def _expected(self, onward: dict[int, float]) -> list[float]:
        total = [0.0] * len(self._names)
        for band, chance in onward.items():
            total = [
                so_far + chance * more for so_far, more in zip(total, self._best[band], strict=True)
            ]
        return total

    def _solve(self, band: int, onward: dict[int, float]) -> None:
        leaves = 1 - onward.pop(band, 0.0)
        depth = (SMALLEST_BAND << band) * MID_BAND
        turn = self._turn(band, depth)
        self._turns[band] = (1 + sum(p * self._turns[b] for b, p in onward.items())) / leaves
        later = self._expected(onward)
        through = [(own + rest) / leaves for own, rest in zip(turn, later, strict=True)]
        if min(turn, default=0) >= FORBIDDEN:  # the conversation ends here, wherever it is
            through = [0.0] * len(turn)
        self._best[band] = self._with_a_switch(through, depth)

    def _with_a_switch(self, seconds: list[float], depth: float) -> list[float]:
        """For each profile, the lesser of staying and of moving to the best other one."""
        knowledge, best = self._knowledge, list(seconds)
        reading, handoff = (
            knowledge.prefill.curve(depth, 0, self._load),
            knowledge.handoff_seconds(depth),
        )
        for there, (name, backend, takes_cache, swap) in zip(seconds, self._layout, strict=True):
            reread = reading * knowledge.prefill.factors[name]
            moved = min(reread, handoff) if takes_cache else reread
            load = knowledge.load_seconds(name) if swap else 0.0
            for source, (_, own, gives_cache, _) in enumerate(self._layout):
                if there < best[source]:
                    switch = 0.0 if backend == own else load + (moved if gives_cache else reread)
                    best[source] = min(best[source], there + switch)
        return best

    def _turn(self, band: int, depth: float) -> list[float]:
        """Seconds of one follow-up at this depth, by profile."""
        traffic, prefill = self._knowledge.traffic, self._knowledge.prefill
        tokens = traffic.answer(CONTENTS[self._content])
        point = Point(depth, True, self._content, load=self._load)
        features, reading = encode(point), prefill.curve(traffic.growth(band), depth, self._load)
        seconds = []
        for name in self._names:
            record = self._knowledge.records[name]
            pace = math.exp(record.decode.typical(point, features) + record.decode.noise / 2)
            forbidden = rules.forbids(record.profile, depth, 1)
            seconds.append(
                FORBIDDEN if forbidden else tokens * pace + reading * prefill.factors[name]
            )
        return seconds
