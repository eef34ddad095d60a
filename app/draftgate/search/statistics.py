"""How much faster one config is than another, and how sure that is. Pure functions."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from draftgate.state.search import Comparison, Side

Z95 = 2.0  # standard errors on each side of a 95% interval
RUN_NOISE = 0.1  # in the log of time: of one request's ratio, for as long as few are known


class Pair(NamedTuple):
    """One request's seconds on two configs."""

    conversation: int
    own: float
    other: float


class Gap(NamedTuple):
    """The log of one config's total time over another's. Below 0, the first is faster."""

    size: float
    error: float  # standard error
    requests: int

    def reversed(self) -> "Gap":
        return self._replace(size=-self.size)

    def leads(self, margin: float, errors: float) -> bool:
        return -self.size > max(margin, errors * self.error)

    def speed_up(self) -> tuple[float, float, float]:
        """As a ratio, with the ends of its 95% interval."""
        ratio, spread = math.exp(-self.size), math.exp(Z95 * self.error)
        return ratio, ratio / spread, ratio * spread


class Sample(NamedTuple):
    """Two sides on the requests that both ran in one round."""

    conversations: list[int]
    tokens: list[float]
    own: Side
    other: Side
    drift: float

    @classmethod
    def of(cls, comparison: Comparison) -> "Sample":
        c = comparison
        return cls(c.conversations, c.tokens, c.own, c.command, c.drift)

    @classmethod
    def between(cls, one: Comparison, other: Comparison) -> "Sample":
        """Two candidates of one round."""
        places = [place for place in one.places if place in other.places]
        own, theirs = ([c.places.index(place) for place in places] for c in (one, other))
        first, second = (
            c.own.model_copy(update={"paces": [c.own.paces[n] for n in rows]})
            for c, rows in ((one, own), (other, theirs))
        )
        # The command ran beside both, and shows how the machine changed from one to the other.
        steps = [c.command.seconds / c.command.steps for c in (one, other) if c.command.seconds]
        moved = 2 * math.log(max(steps) / min(steps)) if steps else 0.0
        conversations, tokens = [one.conversations[n] for n in own], [one.tokens[n] for n in own]
        return cls(conversations, tokens, first, second, math.hypot(one.drift, other.drift, moved))

    def pairs(self, reading: float) -> list[Pair]:
        """With `reading` prompt tokens for each token generated."""
        own, other = reading * self.own.read_pace, reading * self.other.read_pace
        rows = zip(self.conversations, self.tokens, self.own.paces, self.other.paces, strict=True)
        return [Pair(key, tokens * (a + own), tokens * (b + other)) for key, tokens, a, b in rows]


def gap(samples: Sequence[Sample], reading: float, text_noise: float) -> Gap | None:
    """For traffic to come, in conversations that nobody has seen.

    `text_noise` is by how much, in the log of decode time, one conversation may favour a side.
    The requests of a conversation share that, so more of them do not make it smaller.
    """
    pairs = [pair for sample in samples for pair in sample.pairs(reading)]
    if not pairs:
        return None
    total, conversations = _seconds(pairs), by_conversation(pairs)
    decode_share = _seconds([pair for sample in samples for pair in sample.pairs(0)]) / total
    shares = [_seconds([each]) / total for each in conversations]
    text = sum([(share * text_noise * decode_share) ** 2 for share in shares])
    variance = max(text, scatter(conversations), scatter(pairs))
    variance += (decode_share * RUN_NOISE / len(pairs)) ** 2
    variance += sum([(_seconds(s.pairs(reading)) / total * s.drift / 2) ** 2 for s in samples])
    return Gap(_log_ratio(pairs), math.sqrt(variance), len(pairs))


def scatter(pairs: Sequence[Pair]) -> float:
    """The variance of the log of the ratio of sums, from how far the pairs disagree."""
    count, own, other = len(pairs), sum([p.own for p in pairs]), sum([p.other for p in pairs])
    squares = sum([(pair.own / own - pair.other / other) ** 2 for pair in pairs])
    return squares * count / max(1, count - 1)


def jackknife(pairs: Sequence[Pair]) -> float:
    """The same from leaving out each pair in turn, which errs on the wide side."""
    count, own, other = len(pairs), sum([p.own for p in pairs]), sum([p.other for p in pairs])
    if count < 2:
        return 0.0
    # One pair may outweigh the rest by more than a float can tell.
    without = [math.log(max(own - p.own, 1e-12) / max(other - p.other, 1e-12)) for p in pairs]
    mean = sum(without) / count
    return sum([(each - mean) ** 2 for each in without]) * (count - 1) / count


def by_conversation(pairs: Iterable[Pair]) -> list[Pair]:
    sums: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for pair in pairs:
        sums[pair.conversation][0] += pair.own
        sums[pair.conversation][1] += pair.other
    return [Pair(key, own, other) for key, (own, other) in sums.items()]


def _log_ratio(pairs: Sequence[Pair]) -> float:
    return math.log(sum([pair.own for pair in pairs]) / sum([pair.other for pair in pairs]))


def _seconds(pairs: Sequence[Pair]) -> float:
    return sum([pair.own + pair.other for pair in pairs])
