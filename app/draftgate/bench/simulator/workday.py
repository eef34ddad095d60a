"""Days of a coding agent's traffic, with its pauses, after published traces."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from random import Random

from draftgate.bench.simulator.scenario import Scenario, Workload
from draftgate.bench.simulator.workload import AGENT, LONGEST_ANSWER, TOPIC_CHANGE, Request, Text
from draftgate.policy.types import Content, Situation

HOUR = 3600.0
# Assumed.
SESSIONS, TURNS = 4, (20, 100)
BETWEEN_SESSIONS, NIGHT = HOUR, 14 * HOUR
SIDE_CHANCE, SIDE_PROMPT, SIDE_ANSWER = 0.1, 450, 20
# Log-normal, through the reported 20% over 60 s and 7% over 300 s.
MEDIAN_GAP, GAP_SIGMA = 7.1, 2.54
LONGEST_CONTEXT = 160_000  # then the agent starts over from a summary
REREAD = (5000, 25_000)  # tokens, where a client has changed its history


@dataclass(frozen=True, slots=True)
class Regime:
    """Pairs are a log-normal's median and sigma, in tokens."""

    first_prompt: tuple[int, float]
    read: tuple[int, float]
    answer: tuple[int, float]
    reread_chance: float


PLAIN = Regime((15_000, 0.2), (220, 1.3), (122, 0.95), 0.085)
THINKING = Regime((32_000, 0.1), (400, 1.2), (660, 1.0), 0.0)


def generate(scenario: Scenario, workload: Workload, seed: int) -> list[Request]:
    random, keys = Random(f"workday {seed}"), count(1)
    regime = THINKING if workload.thinking else PLAIN
    requests: list[Request] = []
    for session in range(SESSIONS * (workload.days or 1)):
        day, first = session // SESSIONS, len(requests)
        for request in _session(scenario, regime, random, keys, seed):
            request.index, request.day = len(requests), day
            requests.append(request)
        requests[first].pause = BETWEEN_SESSIONS if session % SESSIONS else NIGHT if day else 0.0
    return requests


def _session(
    scenario: Scenario, regime: Regime, random: Random, keys: Iterator[int], seed: int
) -> Iterator[Request]:
    def draw(size: tuple[int, float]) -> int:
        return math.ceil(size[0] * random.lognormvariate(0, size[1]))

    context, code = LONGEST_CONTEXT, random.random() < AGENT.code
    for _ in range(random.randint(*TURNS)):
        fresh, answer = draw(regime.read), min(LONGEST_ANSWER, draw(regime.answer))
        context += fresh
        if context + answer > LONGEST_CONTEXT:
            key, turns = next(keys), count()
            text = Text(scenario, seed, key)
            context = fresh = draw(regime.first_prompt)
        elif random.random() < regime.reread_chance:
            fresh = min(context, fresh + random.randint(*REREAD))
        rescuable = random.random() >= scenario.unrescuable
        situation = Situation(
            key, context, next(turns), Content.TOOL, tools=True, rescuable=rescuable
        )
        request = text.request(situation, fresh, answer, code, random)
        request.pause = min(BETWEEN_SESSIONS, MEDIAN_GAP * random.lognormvariate(0, GAP_SIGMA))
        yield request
        context += answer
        if random.random() < TOPIC_CHANGE:
            code = random.random() < AGENT.code
        if random.random() < SIDE_CHANCE:
            aside = Situation(next(keys), SIDE_PROMPT)
            own = Text(scenario, seed, aside.conversation)
            request = own.request(aside, SIDE_PROMPT, SIDE_ANSWER, False, random)
            request.aside = True
            yield request
