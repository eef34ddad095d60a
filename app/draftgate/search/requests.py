"""Requests that can be replayed, and how a few are drawn for a round."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean

from draftgate.policy.types import Content, Situation
from draftgate.state.search import Kind

KEPT = 96  # requests whose bodies stay in memory
WINDOW = 256  # requests that describe the traffic
DEPTHS = (2048, 8192, 32_768)  # tokens; the edges of the bands of context
SHORTEST_ANSWER = 8  # tokens; fewer have no speed to speak of
LONG_ANSWER = 256  # tokens; a first look prefers answers that are no longer
DEEP = 4096  # tokens; reading such a prompt again is most of what its replay costs
FEWEST, MOST = 3, 8  # requests in a round
MOST_IF_DEEP = 16
PASS_SECONDS = 30.0  # of decode, past which a round takes fewer requests


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """A request that has been served, or a stand-in for one, whose times are a guess or 0."""

    body: object  # what the driver needs to send it again; None where it cannot be
    situation: Situation
    read: int  # prompt tokens that the user's command would have had to read
    answer: int  # tokens
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    streams: int = 1  # requests that ran at a time, this one included

    @property
    def conversation(self) -> int:
        return self.situation.conversation

    @property
    def is_replayable(self) -> bool:
        return self.body is not None and self.answer >= SHORTEST_ANSWER

    @property
    def is_deep(self) -> bool:
        """Those that ran side by side are not, as each needs a conversation of its own."""
        return self.situation.context > DEEP and self.streams == 1

    @property
    def pace(self) -> float:
        return self.decode_seconds / max(1, self.answer - 1)

    @property
    def kind(self) -> Kind:
        depth, content = self.situation.context, list(Content).index(self.situation.content)
        return bisect_left(DEPTHS, depth), content, (self.streams - 1).bit_length()


class Recent:
    """The latest traffic. One half may choose a candidate, and only the other can confirm it."""

    def __init__(self) -> None:
        self.window: deque[Request] = deque(maxlen=WINDOW)  # without their bodies
        self._kept: dict[Request, bool] = {}  # oldest first, with whether it is held out
        self._random = Random(0)

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, request: Request) -> None:
        self.window.append(without_body(request))
        # An n-gram drafter would know the answer to a request that was sent twice.
        if not request.is_replayable or _place(request) in map(_place, self._kept):
            return
        if len(self._kept) == KEPT:
            self.forget(self._random.choice(list(self._kept)))
        # The halves stay level, and a coin keeps traffic that alternates from parting by kind.
        lead = 2 * sum(self._kept.values()) - len(self._kept)
        self._kept[request] = lead < 0 if lead else self._random.random() < 0.5

    def half(self, *, held_out: bool) -> list[Request]:
        return [request for request, side in self._kept.items() if side == held_out]

    def forget(self, request: Request) -> None:
        self._kept.pop(request, None)

    def keep_latest(self, count: int) -> None:
        self._kept = dict(list(self._kept.items())[-count:])

    def is_like(self, requests: Iterable[Request]) -> bool:
        """Whether these are mostly deep where the traffic is, and shallow where it is not."""
        return _is_mostly_deep(requests) == _is_mostly_deep(self.window)

    @property
    def reading(self) -> float:
        """Prompt tokens read for each token generated."""
        return sum([r.read for r in self.window]) / max(1, sum([r.answer for r in self.window]))

    @property
    def decode_over_prefill(self) -> float:
        prefill = sum([request.prefill_seconds for request in self.window])
        return (
            sum([request.decode_seconds for request in self.window]) / prefill if prefill else 0.0
        )


def without_body(request: Request) -> Request:
    return replace(request, body=None)


def round_size(requests: Sequence[Request]) -> int:
    """Answers are replayed whole, so where they are long a round has fewer.

    Where reading the prompts takes long, a few more answers add little to that.
    """
    seconds = fmean([request.decode_seconds / request.streams for request in requests])
    if not seconds:
        return MOST
    read_pace = sum([r.prefill_seconds for r in requests]) / max(1, sum([r.read for r in requests]))
    reading = read_pace * max([request.situation.context for request in requests])
    return max(
        FEWEST, min(MOST, int(PASS_SECONDS / seconds)), min(MOST_IF_DEEP, int(reading / seconds))
    )


def draw(requests: Sequence[Request], random: Random) -> list[Request]:
    """A random few. The deep ones all come from one conversation, which is then read once."""
    shuffled = random.sample(requests, len(requests))
    drawn = shuffled[: round_size(requests)]
    deep = [request for request in drawn if request.is_deep]
    if not deep:
        return drawn
    turns = [r for r in shuffled if r.conversation == deep[0].conversation and r not in drawn]
    others = [request for request in deep if request.conversation != deep[0].conversation]
    return [request for request in drawn if request not in others] + turns[: len(others)]


def draw_first_look(
    halves: Sequence[Sequence[Request]], random: Random
) -> list[list[Request]] | None:
    """The fewest of each half. The deep ones are early turns of one conversation.

    One short read then serves both halves. None where there is no such conversation.
    """
    drawn = [random.sample(half, min(FEWEST, len(half))) for half in halves]
    if not any(request.is_deep for request in drawn[0]):
        return None
    deep = [sorted((r for r in half if r.is_deep), key=_depth) for half in halves]
    for key in dict.fromkeys(request.conversation for request in deep[0]):
        early = [[r for r in half if r.conversation == key][: 2 * FEWEST] for half in deep]
        turns = [sorted(some, key=lambda r: max(r.answer, LONG_ANSWER)) for some in early]
        if min(map(len, turns)) >= FEWEST:
            shallow = [[r for r in some if not r.is_deep] for some in drawn]
            return [(some + more)[:FEWEST] for some, more in zip(shallow, turns, strict=True)]
    return None


def in_order(requests: Sequence[Request]) -> list[Request]:
    """Each conversation's turns in a row, so that its prefix is read once.

    That also keeps an answer from an n-gram drafter, since later turns quote it.
    """
    return sorted(requests, key=lambda request: (request.streams, *_place(request)))


def _is_mostly_deep(requests: Iterable[Request]) -> bool:
    return sum([r.answer if r.is_deep else -r.answer for r in requests]) > 0


def _depth(request: Request) -> int:
    return request.situation.context


def _place(request: Request) -> tuple[int, int]:
    return request.conversation, request.situation.turn
