"""What the traffic is like: how long answers are, and what conversations go on to become."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import Any, Self

from draftgate.policy.speeds.features import CONTENTS
from draftgate.policy.types import SMALLEST_BAND, Content, HeldCache, Situation
from draftgate.state.speeds import BANDS, TrafficState

REMEMBERED = 4096  # conversations; this bounds the memory
USUAL_ANSWER = 300.0  # tokens, until answers have been counted
# Until it has been counted: the chance of another turn, for contexts up to each size in tokens.
GOES_ON = ((2048, 0.5), (8192, 0.7))
AGENT_GOES_ON = 0.85  # with tools, or deeper than those
PRIOR_VISITS = 3.0  # turns that those guesses count as, so that the traffic soon outweighs them
MOST_VISITS = 200.0  # turns; then the counts are halved, so that they follow the traffic
LONG_PAUSE = 600.0  # seconds after which half of the conversations that go on have done so

Stage = tuple[bool, bool, int]  # has tools, is a follow-up, band


def band_index(context: float) -> int:
    return min(BANDS - 1, (max(0, int(context) - 1) // SMALLEST_BAND).bit_length())


def stage_of(situation: Situation) -> Stage:
    return situation.tools, situation.turn > 0, band_index(situation.context)


@dataclass(slots=True)
class Conversation:
    stage: Stage
    turn: int
    context: int
    tick: int
    answer: int = 0
    counted: bool = False  # its latest turn has been counted as a visit to its stage
    moved_to: str | None = None  # the backend that got its cache by hand-off
    runs: dict[str, int] = field(default_factory=dict)  # by profile


@dataclass(slots=True)
class _Counts:
    visits: float = 0.0
    onward: dict[int, float] = field(default_factory=dict)  # next turns, by band


class Traffic:
    def __init__(self) -> None:
        self.tick = 0  # requests so far: the policy's measure of age
        self.gap = 1.0  # requests from one turn of a conversation to its next
        self.load = 1.0  # requests running at a time, on average
        self.deepest = 0  # band
        self._answers = dict.fromkeys(CONTENTS, (0.0, 0.0))  # fading count and sum
        self._usual = dict.fromkeys(CONTENTS, USUAL_ANSWER)
        self._growth: dict[int, float] = {}  # new prompt tokens in a follow-up, by band
        self._counts: dict[Stage, _Counts] = {}
        self._conversations: OrderedDict[int, Conversation] = OrderedDict()
        self._open: deque[tuple[int, Conversation]] = deque()

    def conversation(self, key: int) -> Conversation | None:
        return self._conversations.get(key)

    def answer(self, content: Content) -> float:
        """Mean length in tokens."""
        return self._usual[content]

    def growth(self, band: int) -> float:
        return self._growth.get(band, min(1500.0, SMALLEST_BAND * 2**band / 8))

    def begin(self, situation: Situation, load: int) -> None:
        self.tick += 1
        self.load += (load - self.load) / min(self.tick, 100)
        stage = stage_of(situation)
        self.deepest = max(self.deepest, stage[2])
        known = self._conversations.pop(situation.conversation, None)
        if known is None:
            known = Conversation(stage, 0, 0, self.tick)
        elif situation.turn > known.turn:
            self._went_on(known, situation, stage[2])
        else:
            self._count(known)
        known.stage, known.turn, known.context = stage, situation.turn, situation.context
        known.tick, known.counted = self.tick, False
        self._conversations[situation.conversation] = known
        if len(self._conversations) > REMEMBERED:
            self._conversations.popitem(last=False)
        # A turn counts once it has been followed or is overdue; sooner, all would seem the last.
        self._open.append((self.tick, known))
        while self.tick - self._open[0][0] > 3 * self.gap + 1:
            tick, overdue = self._open.popleft()
            if overdue.tick == tick:
                self._count(overdue)

    def _went_on(self, known: Conversation, situation: Situation, band: int) -> None:
        self._count(known)
        onward = self._counts[known.stage].onward
        reached = max(band, known.stage[2])
        onward[reached] = onward.get(reached, 0.0) + 1
        self.gap += 0.1 * (min(self.tick - known.tick, 64) - self.gap)
        grown = max(0, situation.context - known.context - known.answer)
        self._growth[band] = self.growth(band) + 0.15 * (grown - self.growth(band))

    def _count(self, known: Conversation) -> None:
        counts = self._counts.setdefault(known.stage, _Counts())
        counts.visits += not known.counted
        known.counted = True
        if counts.visits > MOST_VISITS:
            counts.visits /= 2
            counts.onward = {band: count / 2 for band, count in counts.onward.items()}

    def add_answer(self, content: Content, tokens: int) -> None:
        count, total = self._answers[content]
        self._answers[content] = count * 0.99 + 1, total * 0.99 + tokens
        self._average_answers()

    def _average_answers(self) -> None:
        counts, totals = zip(*self._answers.values(), strict=True)
        overall = (sum(totals) + USUAL_ANSWER) / (sum(counts) + 1)
        for content, (count, total) in self._answers.items():
            self._usual[content] = max(1.0, (total + 20 * overall) / (count + 20))

    def onward(self, stage: Stage) -> dict[int, float]:
        """The chance that the next turn comes in each band. The rest is the chance of none."""
        tools, follow_up, band = stage
        chat = [chance for size, chance in GOES_ON if band <= band_index(size) and not tools]
        goes_on = chat[0] if chat else AGENT_GOES_ON
        if not follow_up:  # where first turns seldom go on, neither will one of a new size
            firsts = [c for (t, later, _), c in self._counts.items() if t == tools and not later]
            followed = sum([sum(counts.onward.values()) for counts in firsts])
            goes_on *= min(1.0, (2 * followed + 1) / (sum([c.visits for c in firsts]) + 1))
        climbs = min(1.0, 2 * (self.growth(band) + USUAL_ANSWER) / (SMALLEST_BAND << band))
        counts = self._counts.get(stage) or _Counts()
        weights = dict(counts.onward)
        for reached, share in ((band, 1 - climbs), (min(band + 1, BANDS - 1), climbs)):
            weights[reached] = weights.get(reached, 0.0) + PRIOR_VISITS * goes_on * share
        total = max(counts.visits + PRIOR_VISITS, sum(weights.values()) / 0.98)
        return {reached: weight / total for reached, weight in weights.items() if weight}

    def will_return(self, held: HeldCache) -> float:
        """The chance that a cache is asked for again."""
        known = self._conversations.get(held.conversation)
        stage = known.stage if known else (False, held.turn > 0, band_index(held.tokens))
        goes_on = sum(self.onward(stage).values())
        passed_over = (self.tick - known.tick) / (2 * self.gap) if known else 0.0
        still = goes_on / (1 + passed_over**3 + (held.idle_seconds / LONG_PAUSE) ** 2)
        return still / (still + 1 - goes_on)

    def export(self) -> dict[str, Any]:
        stages = self._counts.items()
        return {
            "gap": [[self.gap]],
            "answers": [list(sums) for sums in self._answers.values()],
            "growth": [list(item) for item in self._growth.items()],
            "stages": [
                [*map(int, stage), counts.visits, *(counts.onward.get(b, 0) for b in range(BANDS))]
                for stage, counts in stages
            ],
        }

    @classmethod
    def restore(cls, state: TrafficState, tick: int) -> Self:
        traffic = cls()
        traffic.tick = tick
        for (gap,) in state.gap:
            traffic.gap = gap
        traffic._answers |= dict(zip(CONTENTS, state.answers, strict=False))
        traffic._average_answers()
        traffic._growth |= dict(state.growth)
        for tools, follow_up, band, visits, *next_ in state.stages:
            band = min(band, BANDS - 1)
            onward = {b: count for b, count in enumerate(next_) if count and b >= band}
            traffic._counts[tools > 0, follow_up > 0, int(band)] = _Counts(visits, onward)
            traffic.deepest = max(traffic.deepest, int(band), *onward)
        return traffic
