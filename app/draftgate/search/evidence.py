"""What replays have shown: candidates compared on the same requests, with the noise of it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple, Self

from draftgate.policy import stored
from draftgate.policy.types import Observation
from draftgate.search.candidates import OFF, Candidate
from draftgate.search.lengths import Curve
from draftgate.search.requests import Kind

FEWEST_TOKENS = 4  # of a run that has a speed
LONG_READ = 256  # prompt tokens; fewer time the overhead, not the prefill
PATIENCE = 4.0  # times as long as the quickest run of its request, after which a replay is given up
# Standard deviations, in the log of time.
RUN_NOISE = 0.1  # between two runs of a request, until enough pairs tell
TEXT_NOISE = 0.1  # by how much one conversation may favour one drafter over another
READ_NOISE = 0.02  # of one source's prefill over another's, in a round
STEP_NOISE = 0.03  # of time a step, on a steady machine
UNCHECKED_DRIFT = 0.08  # of the machine, until the round's first candidate has run again


@dataclass(frozen=True, slots=True)
class Run:
    read: float
    read_seconds: float
    tokens: float
    seconds: float
    drafted: float
    accepted: float

    @classmethod
    def of(cls, seen: Observation | None) -> Self | None:
        if not seen or not seen.teaches or seen.generated < FEWEST_TOKENS:
            return None
        if not (
            0 < seen.decode_seconds < stored.LARGEST and 0 <= seen.prefill_seconds < stored.LARGEST
        ):
            return None
        reading = seen.prompt_tokens, seen.prefill_seconds
        accepted = min(seen.accepted, seen.drafted)
        return cls(*reading, seen.generated - 1, seen.decode_seconds, seen.drafted, accepted)

    @property
    def pace(self) -> float:
        return self.seconds / self.tokens

    def steps(self, length: int | None = None) -> float:
        """Where every step drafts `length` tokens, that gives the better count."""
        if length and self.drafted:
            return self.drafted / length
        return max(1.0, self.tokens - self.accepted)


Runs = dict[int, Run | None]  # by the request's place in the round; None where it told nothing


@dataclass(slots=True)
class Round:
    """Some candidates on the same few requests. The first runs again last, to show any drift."""

    reference: Candidate
    kinds: list[Kind]  # of each request
    conversations: list[int]  # of each request
    runs: dict[Candidate, Runs] = field(default_factory=dict)
    again: Runs = field(default_factory=dict)
    drift: float = UNCHECKED_DRIFT

    def of(self, candidate: Candidate) -> dict[int, Run]:
        return {place: run for place, run in self.runs.get(candidate, {}).items() if run}

    def close(self, length: int | None) -> None:
        """Time a step hardly depends on the text, so a change in it is the machine's."""
        first = self.of(self.reference)
        pairs = [(first[place], run) for place, run in self.again.items() if run and place in first]
        if pairs:
            before, after = (_step_seconds(runs, length) for runs in zip(*pairs, strict=True))
            self.drift = max(0.0, abs(math.log(after / before)) - STEP_NOISE)

    def undrafted(self, candidate: Candidate) -> dict[int, tuple[Run, Run]]:
        """Its runs that drafted nothing, each beside the same request with speculation off."""
        off = self.of(OFF)
        own = self.of(candidate).items()
        return {place: (run, off[place]) for place, run in own if not run.drafted and place in off}

    def paces(self, candidate: Candidate, undrafted_cost: float) -> dict[int, float]:
        """A run that drafted nothing did the work of `off`, whatever its own time says."""
        paces = {place: run.pace for place, run in self.of(candidate).items()}
        for place, (_, off) in self.undrafted(candidate).items():
            paces[place] = off.pace * undrafted_cost
        return paces

    def read_pace(self, source: str) -> float | None:
        """Seconds a prompt token. Length and p-min have no part in it, so their runs are pooled."""
        runs = [run for c in self.runs if c.source == source for run in self.of(c).values()]
        timed = [run for run in runs if run.read >= LONG_READ] or runs
        if not (read := sum([run.read for run in timed])):
            return None
        pace = sum([run.read_seconds for run in timed]) / read
        if source == OFF.source or any(run.drafted for run in runs):
            return pace
        return max(pace, self.read_pace(OFF.source) or 0.0)  # as in `_undrafted_cost`

    def export(self) -> dict[str, Any]:
        places = zip(self.kinds, self.conversations, strict=True)
        return {
            "reference": self.reference.key,
            "drift": [[self.drift]],
            "requests": [[*kind, conversation] for kind, conversation in places],
            "runs": {
                candidate.key: [[place, *astuple(run)] for place, run in self.of(candidate).items()]
                for candidate in self.runs
            },
        }

    @classmethod
    def restore(cls, data: Any) -> Self:
        requests = stored.rows(data, "requests", 3, limit=1000)
        found = cls(
            Candidate.from_key(data.get("reference")),
            [(int(band), int(content)) for band, content, _ in requests],
            [-abs(int(key)) for *_, key in requests],  # apart from those since the restart
        )
        for (drift,) in stored.rows(data, "drift", 1, limit=1):
            stored.require(drift >= 0, "drift")
            found.drift = drift
        for key in stored.mapping(data, "runs"):
            runs = found.runs[Candidate.from_key(key)] = {}
            for place, *numbers in stored.rows(data["runs"], key, 7, limit=len(requests)):
                run = runs[int(place)] = Run(*numbers)
                sound = min(numbers) >= 0 and run.tokens >= 1 and run.seconds > 1e-9
                stored.require(sound and place in range(len(requests)), "runs")
        return found


def _step_seconds(runs: Sequence[Run], length: int | None = None) -> float:
    return sum([run.seconds for run in runs]) / sum([run.steps(length) for run in runs])


def _undrafted_cost(rounds: Sequence[Round], candidate: Candidate) -> float:
    """Its time over off's where it drafted nothing. That can count against it, but never for it.

    The runs are pooled: bounding each would count all of the machine's noise against it.
    """
    pairs = [pair for round_ in rounds for pair in round_.undrafted(candidate).values()]
    if not pairs:
        return 1.0
    return max(1.0, sum([own.pace for own, _ in pairs]) / sum([off.pace for _, off in pairs]))


class Gap(NamedTuple):
    """The log of one candidate's total time over another's."""

    size: float
    noise: float  # standard error
    requests: int


def gap(rounds: Sequence[Round], one: Candidate, other: Candidate, reading: float) -> Gap | None:
    """On the requests that both ran, with `reading` prompt tokens for each token generated."""
    pairs: list[tuple[float, float]] = []
    conversations: dict[int, float] = defaultdict(float)  # tokens of each
    drifts, decoding = [], 0.0
    own_cost, their_cost = _undrafted_cost(rounds, one), _undrafted_cost(rounds, other)
    for round_ in rounds:
        own, theirs = round_.of(one), round_.of(other)
        if not (places := sorted(own.keys() & theirs.keys())):
            continue
        drifts.append(round_.drift * len(places))
        own_read, their_read = round_.read_pace(one.source), round_.read_pace(other.source)
        if own_read is None or their_read is None:
            own_read = their_read = own_read or their_read or 0.0
        own_pace, their_pace = round_.paces(one, own_cost), round_.paces(other, their_cost)
        for place in places:
            tokens = min(own[place].tokens, theirs[place].tokens)
            pairs.append(
                (
                    tokens * (own_pace[place] + reading * own_read),
                    tokens * (their_pace[place] + reading * their_read),
                )
            )
            decoding += tokens * own_pace[place]
            conversations[round_.conversations[place]] += tokens
    if not pairs:
        return None
    count, total = len(pairs), sum([seconds for seconds, _ in pairs])
    ratio = total / sum([seconds for _, seconds in pairs])
    scatter = sum([((mine - ratio * its) / total) ** 2 for mine, its in pairs])
    shares = [tokens / sum(conversations.values()) for tokens in conversations.values()]
    # Within one conversation, the scatter cannot show what its text favours.
    text = sum([(share * TEXT_NOISE * _unlikeness(one, other)) ** 2 for share in shares])
    decoding /= total  # the noise of decode counts only for that share of the time
    variance = max(text * decoding**2, scatter * count / max(1, count - 1))
    variance += 2 * (decoding * RUN_NOISE / count) ** 2
    if one.source != other.source:
        variance += ((1 - decoding) * READ_NOISE) ** 2 / len(drifts)
    variance += sum([(drift / count) ** 2 for drift in drifts])
    return Gap(math.log(ratio), math.sqrt(variance), count)


def _unlikeness(one: Candidate, other: Candidate) -> float:
    """From 0 to 1. Easy text favours a long draft, as it may favour another source."""
    if one.source != other.source:
        return 1.0
    return min(1.0, abs(math.log((one.length or 1) / (other.length or 1))))


def runs_of(rounds: Sequence[Round], candidate: Candidate) -> list[Run]:
    return [run for round_ in rounds for run in round_.of(candidate).values()]


def curve(rounds: Sequence[Round], candidate: Candidate) -> Curve | None:
    """Its source's speed at every length, from this one. None if it has drafted nothing."""
    runs, length = runs_of(rounds, candidate), candidate.length
    if not length or not (drafted := sum([run.drafted for run in runs])):
        return None
    step_over_off = None
    for round_ in rounds:
        own, off = round_.of(candidate), round_.of(OFF)
        if places := sorted(own.keys() & off.keys()):
            step = _step_seconds([own[place] for place in places], length)
            step_over_off = step / _step_seconds([off[place] for place in places])
    return Curve.through(length, sum([run.accepted for run in runs]) / drafted, step_over_off)
