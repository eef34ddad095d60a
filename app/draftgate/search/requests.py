"""The recent traffic: what it is like, and a few requests of it to replay."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from random import Random

from draftgate.policy.types import Content, Situation

KEPT = 96  # requests that can be replayed
WINDOW = 256  # requests that they are drawn from, and that describe the traffic
DEPTHS = (2048, 8192, 32_768)  # the edges of bands of context
SHORTEST_ANSWER = 8  # tokens; fewer have no speed to speak of
READ_BUDGET = 16_384  # prompt tokens that a visit reads beyond its first conversation

Kind = tuple[int, int]  # band of context, content


@dataclass(frozen=True, slots=True)
class Request:
    id: Hashable
    situation: Situation
    read: int  # prompt tokens that were not cached when it was served
    answer: int  # tokens

    @property
    def kind(self) -> Kind:
        situation = self.situation
        return bisect_left(DEPTHS, situation.context), list(Content).index(situation.content)


class Recent:
    def __init__(self) -> None:
        self.kept: deque[Request] = deque(maxlen=KEPT)
        self.window: deque[Request] = deque(maxlen=WINDOW)
        self._random = Random(0)  # every nth request would miss half of traffic that alternates

    def add(self, request: Request, replayable: bool) -> None:
        self.window.append(request)
        if not replayable or request.answer < SHORTEST_ANSWER:
            return
        if len(self.kept) == KEPT and self._random.random() > KEPT / WINDOW:
            return
        # An n-gram drafter would know the answer to a request that was sent twice.
        if _place(request) not in map(_place, self.kept):
            self.kept.append(request)


def _place(request: Request) -> tuple[int, int]:
    return request.situation.conversation, request.situation.turn


def reading(requests: Sequence[Request]) -> float:
    """Prompt tokens read for each token generated."""
    return sum([r.read for r in requests]) / max(1, sum([r.answer for r in requests]))


def distance(some: Iterable[Kind], others: Iterable[Kind]) -> float:
    """The share of one mix of requests that would have to change to make it the other."""
    first, second = Counter(some), Counter(others)
    sizes = first.total() or 1, second.total() or 1
    return 1 - sum([min(first[kind] / sizes[0], second[kind] / sizes[1]) for kind in first])


def sample(requests: Sequence[Request], count: int) -> list[Request]:
    """Turns of few conversations, each in order, so that a visit reads every prefix once.

    The order also keeps an answer from an n-gram drafter: later turns quote it.
    """
    shuffled = Random(len(requests)).sample(requests, len(requests))
    depths: dict[int, int] = {}
    for request in shuffled:
        key = request.situation.conversation
        depths[key] = max(depths.get(key, 0), request.situation.context)
    # The conversation with the most turns to give is read whatever it costs.
    turns = Counter(request.situation.conversation for request in shuffled)
    chosen, budget = {turns.most_common(1)[0][0]}, READ_BUDGET
    picked = []
    for request in shuffled:
        key = request.situation.conversation
        if key not in chosen and depths[key] <= budget:
            chosen.add(key)
            budget -= depths[key]
        if key in chosen:
            picked.append(request)
    return sorted(picked[:count], key=_place)
