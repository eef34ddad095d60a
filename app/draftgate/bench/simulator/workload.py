"""Seeded traffic. Every strategy gets the same requests, with the same luck."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, count
from random import Random
from typing import NamedTuple

from draftgate.bench.simulator.scenario import OFF, Scenario, Workload
from draftgate.policy.types import Content, Situation

LONGEST_CONTEXT = 128 * 1024
LONGEST_ANSWER = 8000
MEDIAN_ANSWER = 300
PHASE = 50  # requests with one number of clients
TOPIC_CHANGE = 0.1  # the chance that a turn's content is drawn anew
DRAFT_NOISE, OFF_NOISE = 0.25, 0.05
SHARED = 0.5  # of that variance, within a conversation
COMMON = 0.5  # of that variance, among drafters
SHARED_HARDNESS = 0.35  # of the variance of a text's hardness, within a conversation
STRETCH = 32  # tokens of an answer that are equally hard to draft
STRETCH_NOISE = 0.25


@dataclass(frozen=True, slots=True)
class Kind:
    turns: tuple[int, int]
    first_prompt: int
    growth: tuple[int, int]
    code: float


CHAT = Kind((1, 4), 150, (20, 200), 0.3)
AGENT = Kind((5, 40), 3000, (200, 4000), 0.8)


class Dice(NamedTuple):
    """Standard normals that are drawn for each run."""

    step: float = 0.0
    sampling: float = 0.0


@dataclass(slots=True)
class Request:
    situation: Situation  # all that the policy is told
    fresh: int  # prompt tokens that no turn before has seen
    answer: int
    code: bool
    luck: dict[str, float]  # by profile: a factor on its time
    efforts: list[float]  # of a drafter, up to the start of each stretch; `answer` in all
    index: int = 0
    clients: int = 1
    hardness: float = 0.0  # of its answer for a head, as a standard normal
    dice: Dice = Dice()  # noqa: RUF009
    pause: float = 0.0  # seconds from the last answer until it is sent
    aside: bool = False  # its client does not wait for it
    day: int = 0

    def effort(self, tokens: float) -> float:
        stretch = min(int(tokens // STRETCH), len(self.efforts) - 2)
        start, end = self.efforts[stretch : stretch + 2]
        length = min(STRETCH, self.answer - stretch * STRETCH)
        return start + (end - start) * (tokens - stretch * STRETCH) / length

    def tokens(self, effort: float) -> float:
        stretch = min(bisect_right(self.efforts, effort), len(self.efforts) - 1) - 1
        start, end = self.efforts[stretch : stretch + 2]
        length = min(STRETCH, self.answer - stretch * STRETCH)
        return stretch * STRETCH + length * (effort - start) / (end - start)


class Text:
    """One conversation's luck, part of which all its turns share."""

    def __init__(self, scenario: Scenario, seed: int, key: int) -> None:
        self._scenario, self._random = scenario, Random(f"noise {seed} {key}")
        self._shared = _draws(scenario, self._random)
        self._hardness = self._random.gauss(0, math.sqrt(SHARED_HARDNESS)) if scenario.head else 0.0

    def request(
        self, situation: Situation, fresh: int, answer: int, code: bool, random: Random
    ) -> Request:
        luck, gauss = _luck(self._shared, _draws(self._scenario, self._random)), self._random.gauss
        request = Request(situation, fresh, answer, code, luck, _efforts(answer, random))
        if self._scenario.head:
            request.hardness = gauss(self._hardness, math.sqrt(1 - SHARED_HARDNESS))
            request.dice = Dice(gauss(), gauss())
        return request


def generate(scenario: Scenario, workload: Workload, seed: int) -> list[Request]:
    order, keys = Random(seed), count(1)
    open_: list[Iterator[Request]] = []
    requests: list[Request] = []
    while len(requests) < scenario.requests:
        clients = scenario.clients[len(requests) // PHASE % len(scenario.clients)]
        width = max(workload.interleaved, clients)
        while len(open_) < width:
            open_.append(_conversation(scenario, workload, next(keys), seed))
        slot = order.randrange(width)
        if request := next(open_[slot], None):
            request.index, request.clients = len(requests), clients
            requests.append(request)
        else:
            del open_[slot]
    return requests


def _conversation(scenario: Scenario, workload: Workload, key: int, seed: int) -> Iterator[Request]:
    random, text = Random(f"{seed} {key}"), Text(scenario, seed, key)
    agent = random.random() < workload.agents
    kind = AGENT if agent else CHAT
    turns = 1 if workload.prompt else random.randint(*kind.turns)
    fresh = workload.prompt or round(kind.first_prompt * random.lognormvariate(0, 0.5)) + 1
    context, code = fresh, random.random() < kind.code
    for turn in range(turns):
        drawn = round(MEDIAN_ANSWER * random.lognormvariate(0, 1))
        answer = workload.answer or max(1, min(LONGEST_ANSWER, drawn))
        if turn and context + answer > LONGEST_CONTEXT:
            return
        seems_code = code == (random.random() < scenario.guess)
        tools = agent and scenario.tools
        content = Content.TOOL if tools else Content.CODE if seems_code else Content.PROSE
        rescuable = not (random.random() < scenario.unrescuable and agent)
        situation = Situation(key, context, turn, content, tools=tools, rescuable=rescuable)
        yield text.request(situation, fresh, answer, code, random)
        fresh = random.randint(*kind.growth)
        context += answer + fresh
        if random.random() < TOPIC_CHANGE:
            code = random.random() < kind.code


def _draws(scenario: Scenario, random: Random) -> dict[str, float]:
    """A standard normal for each profile. Drafters tend to be lucky together."""
    common = random.gauss(0, math.sqrt(COMMON))
    return {
        name: random.gauss() if name == OFF else random.gauss(common, math.sqrt(1 - COMMON))
        for name in scenario.profiles
    }


def _luck(shared: dict[str, float], own: dict[str, float]) -> dict[str, float]:
    luck = {}
    for name in shared:
        spread = OFF_NOISE if name == OFF else DRAFT_NOISE
        draw = math.sqrt(SHARED) * shared[name] + math.sqrt(1 - SHARED) * own[name]
        luck[name] = math.exp(spread * draw - spread**2 / 2)  # one, on average
    return luck


def _efforts(answer: int, random: Random) -> list[float]:
    parts = [
        min(STRETCH, answer - start) * random.lognormvariate(0, STRETCH_NOISE)
        for start in range(0, answer, STRETCH)
    ]
    scale = answer / sum(parts)
    return [0.0, *accumulate(part * scale for part in parts)]
